"""Time one of the survey's calls against every installed baseline, on larger shapes or on .npy files."""

import argparse
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from .data import SHAPES, make_rows
from .survey.cases import CASES
from .survey.inputs import Inputs
from .survey.report import Result, format_markdown_table, format_milliseconds
from .survey.timing import BenchmarkRunner

CASE_NAMES = {
    "defaults": "KMeans.fit",
    "fast": "KMeans.fit, fast",
    "same-start": "KMeans.fit, given centers",
    "predict": "KMeans.predict",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m asv_benchmarks.peers", description=__doc__)
    parser.add_argument("benchmark", choices=CASE_NAMES)
    parser.add_argument("files", nargs="*", metavar="FILE.npy:K")
    args = parser.parse_args()
    case = CASES[CASE_NAMES[args.benchmark]]
    files = (file.rpartition(":") for file in args.files)
    datasets = [(Path(path).stem, np.load(path), int(k)) for path, _, k in files]
    datasets = datasets or [
        (name, make_rows(n_samples, n_features, "float32"), k) for name, (n_samples, n_features, k) in SHAPES.items()
    ]
    with BenchmarkRunner(repeat_seconds=1.0) as runner:
        results = [
            Result(case.name, name, (*X.shape, k), runner.run_case(case, partial(Inputs, X, k), inputs_key=index))
            for index, (name, X, k) in enumerate(datasets)
        ]
    header = "Data", *(timing.library for timing in results[0].timings), "Speedup", "Inertia difference"
    rows = (
        [row.size, *map(format_milliseconds, row.timings), row.speedup_text, row.score_difference_text]
        for row in results
    )
    print(format_markdown_table(header, rows))
    if all(row.speedup_text for row in results):
        print(f"\nTimes are in ms. Geometric mean speedup: {geometric_mean(row.speedup for row in results):.1f}x")


if __name__ == "__main__":
    main()
