"""The benchmark survey runs, and its baselines compute the same values as xpmeans. Timings are not checked."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


def run_survey(*args):
    command = [sys.executable, "-m", "asv_benchmarks.survey", *args]
    return subprocess.run(command, cwd=Path(__file__).parents[1], check=True, capture_output=True, text=True).stdout


def test_survey_appends_to_earlier_results_and_sorts_by_speedup(tmp_path):
    earlier_results = [
        ["no_baseline", "large", [9, 2, 3], [["xpmeans", 0.5, None, None]]],
        ["slower", "large", [9, 2, 3], [["xpmeans", 1e3, 11, None], ["slow", 5, 1, None], ["fast", 0.001, 10, None]]],
    ]
    results_path = tmp_path / "results.jsonl"
    results_path.write_text("".join(json.dumps(result) + "\n" for result in earlier_results))

    table = run_survey(
        r"^(rand_score|calinski_harabasz_score \[pandas\])$", "--sizes", "small", "--results", results_path
    )

    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    slower_row, *measured_rows, no_baseline_row = rows
    assert slower_row == ["slower", "large", "9", "1,000,000", "fast", "1", "0.00x", "+10.00%"]
    assert no_baseline_row == ["no_baseline", "large", "9", "500", "", "", "", ""]
    assert sorted(row[0] for row in measured_rows) == ["calinski_harabasz_score [pandas]", "rand_score"]
    for row in measured_rows:
        _, _, _, xpmeans_ms, baseline, baseline_ms, speedup, score_difference = (cell.replace(",", "") for cell in row)
        assert (baseline, score_difference) == ("sklearn", "same")
        assert float(speedup[:-1]) == pytest.approx(float(baseline_ms) / float(xpmeans_ms), rel=0.06, abs=0.01)
    assert len(results_path.read_text().splitlines()) == 4
