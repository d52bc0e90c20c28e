"""Times xpmeans and the baselines of a case sequentially, with one process per library."""

import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from .cases import CASES, SIMPLE_BASELINES, SKLEARN_SCRIPT, XPMEANS, Case
from .inputs import Inputs
from .setups import Call

MAX_SECONDS_FOR_REPEATS = 1.0  # a baseline that takes longer is run only once
MAX_FAST_CALL_SECONDS = 0.05  # a baseline that takes less is also timed on one thread, which may be faster
MAX_FAST_CALL_ROWS = 1000  # a call on fewer rows counts as fast: only imports or system load can make it slow


class Timing(NamedTuple):
    """The minimum time and the score of one library, each averaged over the seeds."""

    library: str
    seconds: float | None = None
    score: float | None = None
    error: str | None = None


def get_library_name(module_key: str) -> str:
    display_names = {SIMPLE_BASELINES: "simple baseline", SKLEARN_SCRIPT: "sklearn script"}
    return display_names.get(module_key, module_key.partition(".")[0])


def measure_min_time(call: Call, repeat_seconds: float) -> tuple[float, Any]:
    """Repeat `call` for `repeat_seconds`, and at least once. Return the minimum time and the last result."""
    times = []
    deadline = time.perf_counter() + repeat_seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def wait_until_idle() -> None:
    """Wait for OpenMP and BLAS threads to stop spinning, since they would slow down the next measurement."""
    for _ in range(100):
        cpu_time = time.process_time()
        time.sleep(0.01)
        if time.process_time() - cpu_time < 0.002:
            return


def measure_library(name: str, module_key: str, make_inputs: Callable[..., Inputs], repeat_seconds: float) -> Timing:
    """Time one library on the case `name`. This runs in the library's worker process."""
    case = CASES[name]
    library = get_library_name(module_key)
    times = []
    results = []
    try:
        for seed in range(case.n_seeds):
            inputs = make_inputs(seed=seed)
            call = case.setups_by_module[module_key](import_module(module_key.split()[0]), inputs)
            seconds, result = measure_min_time(call, 0)  # may compile, import, or start threads
            is_small = inputs.rows.shape[0] < MAX_FAST_CALL_ROWS
            if (
                is_small
                or seconds < (MAX_FAST_CALL_SECONDS if seed else MAX_SECONDS_FOR_REPEATS)
                or (library == XPMEANS and not seed)
            ):
                seconds = min(seconds, measure_min_time(call, repeat_seconds / case.n_seeds)[0])
            if (is_small or seconds < MAX_FAST_CALL_SECONDS) and library != XPMEANS:
                with threadpool_limits(1):
                    seconds = min(seconds, measure_min_time(call, repeat_seconds / case.n_seeds)[0])
            times.append(seconds)
            results.append(result)
        score = fmean(case.scorer(inputs, result) for result in results) if case.scorer else None
        return Timing(library, fmean(times), score)
    finally:
        wait_until_idle()


def initialize_worker(library: str, working_directory: str) -> None:
    os.chdir(working_directory)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keeps the baselines' output out of the table
    if library != XPMEANS:
        warnings.simplefilter("ignore")
    features = np._core._multiarray_umath.__cpu_features__
    if library == "faiss" and features.get("AVX2"):
        # Its old OpenBLAS does not recognize new CPUs, and would fall back to slow code.
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if features["AVX512_SKX"] else "Haswell"


class BenchmarkRunner(ExitStack):
    """Owns the worker processes and their working directory. A fast call is repeated for `repeat_seconds`."""

    def __init__(self, repeat_seconds: float) -> None:
        super().__init__()
        self.repeat_seconds = repeat_seconds
        self.working_directory = self.enter_context(tempfile.TemporaryDirectory())
        self.processes: dict[str, ProcessPoolExecutor] = {}
        self.timings: dict[Hashable, Timing] = {}
        multiprocessing.set_forkserver_preload([__name__])  # saves each worker seconds of imports

    def run_case(self, case: Case, make_inputs: Callable[..., Inputs], inputs_key: Hashable) -> list[Timing]:
        """Time xpmeans, then each installed baseline. `make_inputs` takes a `seed`, and must be picklable.

        Cases with the same `inputs_key` have the same inputs, so a baseline that they share is timed only once.
        """
        timings = []
        for module_key, setup in case.setups_by_module.items():
            if find_spec(module_key.split()[0].partition(".")[0]):
                key = inputs_key, module_key, setup, case.scorer, case.n_seeds
                if key not in self.timings:
                    self.timings[key] = self._run_in_worker(case, module_key, make_inputs)
                timings.append(self.timings[key])
        return timings

    def _run_in_worker(self, case: Case, module_key: str, make_inputs: Callable[..., Inputs]) -> Timing:
        library = get_library_name(module_key)
        if library not in self.processes:
            pool = ProcessPoolExecutor(1, initializer=initialize_worker, initargs=(library, self.working_directory))
            self.processes[library] = self.enter_context(pool)
        try:
            args = case.name, module_key, make_inputs, self.repeat_seconds
            return self.processes[library].submit(measure_library, *args).result()
        except Exception as error:  # some baselines reject some input types
            if isinstance(error, BrokenExecutor):
                del self.processes[library]
            print(f"{case.name}: {library} failed: {error!r}", file=sys.stderr)
            return Timing(library, error=repr(error))
