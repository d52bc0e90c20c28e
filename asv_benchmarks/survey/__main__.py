"""Time every public call against the fastest installed baseline, and print a table with the lowest speedups first."""

import argparse
import json
import re
import sys
from functools import partial
from pathlib import Path

from tqdm import tqdm

from .cases import CASES, COMMON_CALLS
from .inputs import SHAPES, generate_inputs
from .report import Result, format_compact_table, format_speedup_table
from .timing import BenchmarkRunner, Timing


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m asv_benchmarks.survey", description=__doc__)
    parser.add_argument("calls", nargs="?", default="", type=re.compile, help="a regular expression for the call names")
    parser.add_argument(
        "--sizes", nargs="*", choices=SHAPES, default=list(SHAPES), help="pass none to only print --results"
    )
    parser.add_argument("--results", type=Path, help="append JSON lines to this file, and include its earlier results")
    parser.add_argument(
        "--repeat-for", type=float, default=0.03, metavar="SECONDS", help="how long to repeat a fast call"
    )
    parser.add_argument("--common", action="store_true", help="only the calls in the manual's table")
    parser.add_argument("--compact", action="store_true", help="a row for each call, and a column for each size")
    args = parser.parse_args()
    if not any(map(args.calls.search, CASES)):
        parser.error(f"no call matches {args.calls.pattern!r}; the calls are: {'; '.join(CASES)}")
    return args


def read_results(path: Path | None) -> list[Result]:
    """Read a JSON Lines file of results. A missing file gives an empty list."""
    lines = path.read_text().splitlines() if path and path.exists() else []
    return [Result(*fields, [Timing(*timing) for timing in timings]) for *fields, timings in map(json.loads, lines)]


def main() -> None:
    args = parse_arguments()
    results = read_results(args.results)
    selected_cases = [CASES[name] for name in (COMMON_CALLS if args.common else CASES) if args.calls.search(name)]
    runs = [(case.adapt_to_size(size), size) for size in args.sizes for case in selected_cases if size in case.shapes]
    with BenchmarkRunner(args.repeat_for) as runner:
        for case, size in tqdm(runs, disable=None, leave=False):
            shape = case.shapes[size]
            timings = runner.run_case(case, partial(generate_inputs, shape, case.interface), (shape, case.interface))
            results.append(Result(case.name, size, shape, timings))
            if args.results:
                with args.results.open("a") as file:
                    print(json.dumps(results[-1]), file=file)
    latest_results = {(result.call, result.size): result for result in results}.values()
    print((format_compact_table if args.compact else format_speedup_table)(latest_results))
    sys.exit(any(result.xpmeans_timing.error for result in latest_results))


if __name__ == "__main__":
    main()
