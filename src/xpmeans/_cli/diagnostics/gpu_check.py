"""Checks of GPU results against the CPU, and benchmarks against other libraries, as rows of a Markdown table."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.cuda.self_test import RowFormat
from xpmeans._backends.gpu_dispatch import SparseFormat, check_kernels
from xpmeans._cli.diagnostics.baselines import Baseline, find_installed_baselines
from xpmeans._kmeans.assignment import Algorithm
from xpmeans._kmeans.fit_config import InitSpec, KMeansConfig
from xpmeans._kmeans.fitting import Result, fit_kmeans
from xpmeans._utils.array_api import Array, move_array
from xpmeans._validation.parameters import Resources

type Outcome = tuple[str, bool]  # a message, and whether the check passed

# (dtype, n_features): one case for each code path in the kernels.
KERNEL_CASES = [("uint8", 3), ("float64", 16), ("float16", 20), ("float32", 128), ("float64", 200), ("float32", 768)]
# (n_samples, n_features, n_clusters, offset from the origin)
FIT_CASES = [(200_000, 3, 64, 1e4), (50_000, 128, 300, 100.0), (10_000, 768, 64, 10.0)]
FIT_ALGORITHMS: tuple[Algorithm, ...] = ("lloyd", "hamerly", "yinyang")
# (n_samples, n_features, n_clusters)
BENCHMARK_CASES = [(2**18, 128, 1024), (2**20, 128, 4096), (2**19, 256, 16384), (10**6, 768, 4096), (10**7, 8, 64)]
MAX_ITER = 25

TABLE_HEADER = "| Check | Data | Result |\n|---|---|---|"


class CheckResult(NamedTuple):
    """The result of one check. `str` formats it as a table row."""

    name: str
    data_description: str
    message: str
    passed: bool

    def __str__(self) -> str:
        return f"| {self.name} | {self.data_description} | {'' if self.passed else 'FAILED: '}{self.message} |"


def run_gpu_checks(gpu: Gpu, *, include_benchmarks: bool) -> Iterator[CheckResult]:
    """Check the kernels, check complete fits, and optionally run the benchmarks. Yield each result when it is ready."""
    for dtype, n_features in KERNEL_CASES:
        row_format = RowFormat(np.dtype(dtype), n_features, weighted=dtype == "float64", is_cosine=dtype == "float16")
        yield _run_check("kernels", f"{n_features} features, {dtype}", partial(_compare_kernels, gpu, row_format))
    sparse_format = SparseFormat(np.dtype(np.float32), np.dtype(np.int32))
    yield _run_check("kernels", "sparse, float32", partial(_compare_kernels, gpu, sparse_format))
    for n_samples, n_features, n_clusters, offset in FIT_CASES:
        X = _make_blobs(n_samples, n_features, n_clusters) + np.float32(offset)
        description = f"{_format_shape(n_samples, n_features, n_clusters)}, offset {offset:g}"
        for algorithm in FIT_ALGORITHMS:
            yield _run_check(f"fit, {algorithm}", description, partial(_compare_fits, gpu, X, n_clusters, algorithm))
    if include_benchmarks:
        for shape in BENCHMARK_CASES:
            yield _run_check("time", _format_shape(*shape), partial(_run_benchmark, gpu, *shape))


def _run_check(name: str, data_description: str, check: Callable[[], Outcome]) -> CheckResult:
    """Call `check`. Any exception is reported as a failure, so that the remaining checks still run."""
    try:
        return CheckResult(name, data_description, *check())
    except Exception as error:
        return CheckResult(name, data_description, _format_error_cell(error), passed=False)


def _format_error_cell(error: Exception) -> str:
    """Format the type of `error` and the last 300 characters of its message for a Markdown table cell."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}".replace("|", "\\|")


def _format_shape(n_samples: int, n_features: int, n_clusters: int) -> str:
    return f"{n_samples:,} x {n_features}, k={n_clusters}"


def _make_blobs(n_samples: int, n_features: int, n_clusters: int) -> Array:
    """Return deterministic float32 Gaussian clusters, of shape (n_samples, n_features)."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_samples, n_features), np.float32)
    X += rng.standard_normal((n_clusters, n_features), np.float32)[rng.integers(n_clusters, size=n_samples)]
    return X


def _fit_on_device(
    X: Array, initial_centers: Array, device: str, algorithm: Algorithm = "auto", max_iter: int = MAX_ITER
) -> Result:
    """Fit k-means with `tol=0`, and raise `RuntimeError` if the fit does not use the kernels of `device`."""
    config = KMeansConfig(
        n_clusters=initial_centers.shape[0],
        init=InitSpec("array", initial_centers),
        resources=Resources(device, None, None),
        algorithm=algorithm,
        max_iter=max_iter,
        tol=0,
    )
    result = fit_kmeans(X, config)
    if result.fell_back:
        raise RuntimeError(f"the fit fell back to {result.device} without the GPU kernels")
    return result


def _compare_kernels(gpu: Gpu, row_format: RowFormat | SparseFormat) -> Outcome:
    """Check that each GPU kernel matches the CPU on input of `row_format`."""
    matches = check_kernels(gpu, row_format)
    if mismatched_names := [name for name, is_match in matches.items() if not is_match]:
        return f"{', '.join(mismatched_names)} differ from the CPU", False
    return f"all {len(matches)} match the CPU", True


def _compare_fits(gpu: Gpu, X: Array, n_clusters: int, algorithm: Algorithm) -> Outcome:
    """Check that a GPU fit gives the labels and inertia of a CPU fit, and that a second run is bitwise identical."""
    expected = _fit_on_device(X, X[:n_clusters], "cpu")
    actual, rerun = (_fit_on_device(X, X[:n_clusters], f"cuda:{gpu.index}", algorithm) for _ in range(2))
    n_mismatches = np.count_nonzero(actual.labels != expected.labels)
    relative_error = abs(actual.inertia / expected.inertia - 1)
    is_reproducible = (
        actual.centers.tobytes() == rerun.centers.tobytes() and actual.history.tobytes() == rerun.history.tobytes()
    )
    message = (
        f"{n_mismatches} labels differ, relative inertia error {relative_error:.0e}; "
        f"a second run {'is identical' if is_reproducible else 'differs'}"
    )
    return message, not n_mismatches and relative_error < 1e-6 and is_reproducible


def _run_benchmark(gpu: Gpu, n_samples: int, n_features: int, n_clusters: int) -> Outcome:
    """Time one iteration, a complete fit and the baselines, with the data already on the GPU.

    The iteration time is the marginal cost of a Lloyd iteration, which prunes no distance computations.
    """
    device = f"cuda:{gpu.index}"
    with gpu.activate():
        X = move_array(_make_blobs(n_samples, n_features, n_clusters), gpu.xp, gpu.device)
        initial_centers = X[:n_clusters, :]
        run_fit = partial(_fit_on_device, X, initial_centers, device)
        fit_ms, result = _time_call(gpu, run_fit)
        short_fit_ms, _ = _time_call(gpu, partial(run_fit, "lloyd", 2))
        long_fit_ms, long_result = _time_call(gpu, partial(run_fit, "lloyd", 7))
        iteration_ms = (long_fit_ms - short_fit_ms) / max(1, long_result.n_iter - 2)
        messages = [f"one iteration {iteration_ms:.2f} ms", f"fit of {result.n_iter} iterations {fit_ms:.1f} ms"]
        for name, baseline in find_installed_baselines().items():
            messages.append(f"{name} {_time_baseline(gpu, baseline, X, initial_centers, result.n_iter, fit_ms)}")
    return "; ".join(messages), True


def _time_baseline(gpu: Gpu, baseline: Baseline, X: Array, initial_centers: Array, n_iter: int, fit_ms: float) -> str:
    """Return the baseline's time and its ratio to `fit_ms`, the time of xpmeans, or the error that it raised."""
    try:
        baseline_ms, _ = _time_call(gpu, baseline(X, initial_centers, n_iter))
    except Exception as error:  # an error in another library does not fail the GPU check
        return f"did not run ({_format_error_cell(error)})"
    return f"{baseline_ms:.1f} ms ({baseline_ms / fit_ms:.1f}x xpmeans)"


def _time_call(gpu: Gpu, function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the minimum time of three calls in milliseconds, which excludes compilation, and the last result."""
    times_ms = []
    for _ in range(3):
        gpu.synchronize()
        start_time = time.perf_counter()
        result = function()
        gpu.synchronize()
        times_ms.append(1e3 * (time.perf_counter() - start_time))
    return min(times_ms), result
