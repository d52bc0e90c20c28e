"""Run the scripts in examples/, and the manual's examples that are not doctests."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parent.parent
CODE_BLOCK_PATTERN = re.compile(r"^(?:<!-- not run: ([^\n]+) -->\n)? *```(\S*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
NON_EXECUTABLE_LANGUAGES = "text", "json", "{eval-rst}"


def find_executable_blocks(page):
    """Return (language, code) for each fenced block of `page`, except doctests and blocks marked as not run."""
    return [
        (language, code)
        for skip_reason, language, code in CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))
        if not (skip_reason or language in NON_EXECUTABLE_LANGUAGES or code.startswith(">>>"))
    ]


PAGES = [page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if find_executable_blocks(page)]


@pytest.fixture
def manual_directory(monkeypatch, tmp_path):
    """A working directory with examples/ and the input files that the manual assumes, and with xpmeans on PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("examples").symlink_to(ROOT / "examples")
    rows = np.random.default_rng(0).normal(size=(90, 3)) + np.repeat(8 * np.eye(3), 30, axis=0)
    table = pd.DataFrame(rows, columns=["points", "rebounds", "assists"])
    table.to_csv("players.csv", index=False)
    table[:5].to_csv("newcomers.csv", index=False)
    table.to_parquet("events.parquet")
    np.save("more.npy", rows)


@pytest.mark.filterwarnings("ignore::xpmeans.DeviceFallbackWarning")
@pytest.mark.usefixtures("manual_directory")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_of_a_page_run_in_order(page):
    variables = {}
    for language, code in find_executable_blocks(page):
        failure_message = f"{code}\nIf it cannot run in a test, put <!-- not run: the reason --> on the line above it."
        assert language in ("sh", "python"), failure_message
        if language == "python":
            exec(compile(code, f"an example in {page.name}", "exec"), variables)
        else:
            assert "pip install" not in code, failure_message  # it would change the environment under test
            assert subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=False).returncode == 0, (
                failure_message
            )


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    """A function that runs an example script, checks that it saved a figure, and returns its global variables."""

    def run_script(name):
        variables = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
        assert pyplot.imread(tmp_path / f"{name}.png").std() > 0
        return variables

    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    yield run_script
    pyplot.close("all")


def test_three_groups_example_selects_k_3_by_elbow_and_silhouette(run_example):
    variables = run_example("three_groups")
    assert (
        variables["choice"].picks["elbow"] == variables["choice"].picks["silhouette"] == variables["choice"].best_k == 3
    )
    assert [text.get_text() for text in variables["elbow_ax"].get_legend().texts] == [
        "Elbow: k = 3",
        "Recommended: k = 3",
    ]


def test_irises_example_prints_the_expected_scores(run_example, capsys):
    run_example("irises")
    stdout = capsys.readouterr().out
    assert "a=3075, b=744, c=600, d=6756" in stdout
    values = [float(line.split()[1]) for line in stdout.splitlines() if line.startswith(" ")]
    assert values == [0.880, 0.730, 0.821, 0.696, 0.758, 0.553, 0.099, 0.662, 561.628]


def test_players_example_reports_centers_in_input_units(run_example):
    assert run_example("players")["result"].centers["points"].round().tolist() == [7, 22, 10]


def test_thirty_groups_example_recovers_every_group(run_example):
    variables = run_example("thirty_groups")
    assert (variables["success_counts"]["xpmeans"], variables["choice"].best_k) == (20, 30)
