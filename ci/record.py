"""Record the tracked benchmarks of some commits in asv_results/. Run it on an idle machine, with .venv's Python."""

import argparse
import json
import math
import platform
import subprocess
import sys
from itertools import product
from pathlib import Path

from asv.machine import Machine

ROOT = Path(__file__).resolve().parent.parent
RESULTS_DIRECTORY = ROOT / "asv_results"
SHAPE_PATTERN = "'(pixels|descriptors|images)'"
TRACKED_PATTERNS = [
    rf"kmeans\.Defaults\.(time_fit|time_predict|track_inertia)\({SHAPE_PATTERN}, 'float32', 'cpu'\)",
    rf"kmeans\.Iterations\.time_fit\({SHAPE_PATTERN}, 'float32', 'auto', 'cpu'\)",
]


def prune_benchmark_index() -> None:
    """Remove the cases without results from benchmarks.json, since asv would draw an empty graph for each."""
    cases: dict[str, list[tuple[str, ...]]] = {}
    for path in RESULTS_DIRECTORY.glob("*/*-*.json"):
        for name, (values, params, *_) in json.loads(path.read_text())["results"].items():
            pairs = zip(product(*params), values or [], strict=False)
            cases.setdefault(name, []).extend(case for case, value in pairs if value and not math.isnan(value))
    suite = json.loads((RESULTS_DIRECTORY / "benchmarks.json").read_text())
    pruned_suite = {"version": suite["version"]}
    for name in sorted(cases.keys() & suite.keys()):
        params = [list(dict.fromkeys(column)) for column in zip(*cases[name], strict=True)]
        pruned_suite[name] = suite[name] | {"params": params}
    (RESULTS_DIRECTORY / "benchmarks.json").write_text(json.dumps(pruned_suite, indent=4))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("machine", help="a name for the hardware, which is published instead of the host name")
parser.add_argument("commits", nargs="+")
args = parser.parse_args()
# Newest first, since asv loads the whole suite with the first commit, and old commits lack names that it imports.
hashes = subprocess.check_output(["git", "rev-list", "--no-walk", *args.commits], cwd=ROOT, text=True)
machine = Machine.get_defaults() | {"machine": args.machine, "os": platform.system()}
Machine.load(machine_name=args.machine, **machine)  # also saves the description
options = ["--no-pull", "--launch-method=forkserver", "--attribute=repeat=3", f"--machine={args.machine}"]
command = [
    sys.executable,
    "-m",
    "asv",
    "run",
    *options,
    *(f"--bench={pattern}" for pattern in TRACKED_PATTERNS),
    "HASHFILE:-",
]
subprocess.run(command, cwd=ROOT, input=hashes, text=True, check=True)
prune_benchmark_index()
