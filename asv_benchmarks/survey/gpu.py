"""Time the calls other than a dense Euclidean `KMeans.fit` on a GPU and on the CPU, and compare their results.

Each case is sized for 0.2 to 1 second on 16 cores. The first call on each device is not timed: it compiles kernels.
"""

import argparse
import cProfile
import pstats
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from xpmeans import (
    BisectingKMeans,
    KMeans,
    MiniBatchKMeans,
    MixedKMeans,
    MultiKMeans,
    choose_k,
    distances,
    kmeans_plusplus,
    metrics,
)
from xpmeans._backends import device
from xpmeans._utils.array_api import Array, to_numpy

N_FEATURES = 64  # the same in all cases, since the kernels are compiled for each value
FLOAT64_RTOL = 1e-9
FLOAT32_RTOL = 1e-5
LOCAL_MINIMUM_RTOL = 0.05  # for results that depend on different random draws


class Case(NamedTuple):
    """The same call on the GPU and on the CPU. Both return a number or an array."""

    run_on_gpu: Callable[[], Any]
    run_on_cpu: Callable[[], Any]
    tolerance: float  # on the largest difference, relative to the largest value
    gpu_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    run_flash_kmeans: Callable[[], Any] | None = None  # the same work in that library, whose result is not compared


class Inputs:
    """Generates data on the GPU. `scale` multiplies every number of rows."""

    def __init__(self, scale: float) -> None:
        self.gpu = device.find_gpu(None)
        self._scale = scale

    def scale_rows(self, n_rows: int) -> int:
        return max(300, int(n_rows * self._scale))

    def make_blobs(self, n_rows: int, n_blobs: int = 64) -> tuple[Array, Array]:
        """Overlapping Gaussian blobs in float32, and each row's blob."""
        xp = self.gpu.xp
        n_rows = self.scale_rows(n_rows)
        rng = getattr(xp, "random", np.random).default_rng(0)
        means, noise = (
            xp.asarray(rng.standard_normal((size, N_FEATURES), dtype=np.float32), device=self.gpu.device)
            for size in (n_blobs, n_rows)
        )
        labels = xp.asarray(rng.integers(0, n_blobs, n_rows, dtype=np.int32), device=self.gpu.device)
        return noise + xp.take(means, labels, axis=0) / 2, labels


def build_case(call: Callable[..., Any], *gpu_arrays: Array, tolerance: float = FLOAT32_RTOL) -> Case:
    return Case(partial(call, *gpu_arrays), partial(call, *map(to_numpy, gpu_arrays)), tolerance)


def fit_from_first_rows(X: Array, weights: Array = None, *, k: int = 64, max_iter: int = 10, **options: Any) -> float:
    """The inertia after a fixed number of iterations, which is the same on all devices up to rounding."""
    options.setdefault("init", X[:k, :])
    return KMeans(k, max_iter=max_iter, tol=0, **options).fit(X, sample_weight=weights).inertia_


def fit_default(X: Array, *, estimator: Any = KMeans, k: int = 64, **options: Any) -> float:
    return estimator(k, random_state=0, **options).fit(X).inertia_


def build_fit(inputs: Inputs, n_rows: int, **options: Any) -> Case:
    return build_case(partial(fit_from_first_rows, **options), inputs.make_blobs(n_rows)[0])


def build_default_fit(inputs: Inputs, n_rows: int, **options: Any) -> Case:
    return build_case(partial(fit_default, **options), inputs.make_blobs(n_rows)[0], tolerance=LOCAL_MINIMUM_RTOL)


def build_partial_fit(inputs: Inputs) -> Case:
    def fit_batches(X: Array) -> float:
        model = MiniBatchKMeans(256, init=X[:256, :], reassignment_ratio=0)
        size = X.shape[0] // 32
        for start in range(0, 32 * size, size):
            model.partial_fit(X[start : start + max(size, 256 * (start == 0)), :])
        return model.inertia_

    return build_case(fit_batches, inputs.make_blobs(2_000_000)[0])


def build_mixed(inputs: Inputs) -> Case:
    X, labels = map(to_numpy, inputs.make_blobs(400_000))
    pandas = import_module("pandas")
    table = pandas.DataFrame(X[:, :12]).rename(columns=str)
    for n_categories in (3, 7, 16):
        table[f"category_{n_categories}"] = pandas.Categorical(labels % n_categories)
    fit = partial(fit_default, table, estimator=MixedKMeans, k=32)
    return Case(partial(fit, device="cuda"), partial(fit, device="cpu"), LOCAL_MINIMUM_RTOL)


def build_weights(inputs: Inputs) -> Case:
    X = inputs.make_blobs(2_000_000)[0]
    return build_case(partial(fit_from_first_rows, k=256), X, inputs.gpu.xp.abs(X[:, 0]))


def build_inference(inputs: Inputs, n_rows: int, method: str, estimator: Any = KMeans, **options: Any) -> Case:
    X = inputs.make_blobs(n_rows)[0]
    model = estimator(128, max_iter=2, tol=0, random_state=0, **options).fit(to_numpy(X[: min(4096, X.shape[0]), :]))
    return build_case(getattr(model, method), X)


def build_nearest_centers(inputs: Inputs) -> Case:
    X = inputs.make_blobs(1_000_000)[0]
    model = KMeans.from_centers(to_numpy(X[:256, :]))
    return build_case(lambda X: model.find_nearest_centers(X, 8)[0], X)


def build_multi(inputs: Inputs, n_problems: int, n_rows: int, k: int, n_iter: int | None = None) -> Case:
    """`n_iter` iterations from each problem's first rows, or a default fit. `scale` applies to the total of rows."""
    X = inputs.make_blobs(n_problems * n_rows)[0]
    n_rows = min(n_rows, X.shape[0])
    X = inputs.gpu.xp.reshape(X[: X.shape[0] // n_rows * n_rows, :], (-1, n_rows, N_FEATURES))

    def fit(X: Array) -> float:
        options = {"init": X[:, :k, :], "max_iter": n_iter, "tol": 0} if n_iter else {"random_state": 0}
        return float(to_numpy(MultiKMeans(k, **options).fit(X).inertia_).sum())

    case = build_case(fit, X, tolerance=FLOAT32_RTOL if n_iter else LOCAL_MINIMUM_RTOL)
    if not (n_iter and find_spec("flash_kmeans")):
        return case
    rows = import_module("torch").from_dlpack(X).half()  # as in that library's own benchmarks
    fit_batch = import_module("flash_kmeans").batch_kmeans_Euclid
    centers = rows[:, :k].contiguous()
    return case._replace(
        run_flash_kmeans=partial(fit_batch, rows, k, max_iters=n_iter, tol=0.0, init_centroids=centers)
    )


def build_plusplus(inputs: Inputs) -> Case:
    def compute_mean_square(X: Array) -> float:
        """Near ties between candidates may select other rows, so only the centers' mean square is compared."""
        return float(np.square(to_numpy(kmeans_plusplus(X, 64, random_state=0)[0])).mean())

    return build_case(compute_mean_square, inputs.make_blobs(1_000_000)[0], tolerance=LOCAL_MINIMUM_RTOL)


def build_choose_k(inputs: Inputs) -> Case:
    X = inputs.make_blobs(500_000, n_blobs=6)[0]
    return build_case(lambda X: choose_k(X, range(2, 10), random_state=0).best_k, X, tolerance=0)


def build_score(inputs: Inputs, n_rows: int, score_function: Callable[..., float], n_blobs: int = 64) -> Case:
    return build_case(score_function, *inputs.make_blobs(n_rows, n_blobs))


def build_adjusted_rand(inputs: Inputs) -> Case:
    xp = inputs.gpu.xp
    rows = xp.arange(inputs.scale_rows(50_000_000), dtype=xp.int32, device=inputs.gpu.device)
    return build_case(metrics.adjusted_rand_score, rows % 100, rows % 150, tolerance=FLOAT64_RTOL)


def build_pairwise(inputs: Inputs, metric: str) -> Case:
    return build_case(partial(distances.pairwise_distances, metric=metric), inputs.make_blobs(16_000)[0])


def build_sparse(inputs: Inputs) -> Case:
    """Rows like TF-IDF vectors: Zipf-distributed terms, shifted by topic, at unit length."""
    rng = np.random.default_rng(0)
    n_rows = inputs.scale_rows(100_000)
    n_terms = 2**14
    row_length = 64
    ranks = (n_terms ** rng.random((n_rows, row_length), np.float32)).astype(np.int32)
    terms = (ranks + 97 * rng.integers(0, 32, (n_rows, 1), np.int32) * (ranks > 16)) % n_terms
    indptr = np.arange(n_rows + 1, dtype=np.int32) * row_length
    values = np.log1p(ranks, dtype=np.float32).ravel()
    X = import_module("scipy.sparse").csr_matrix((values, terms.ravel(), indptr), (n_rows, n_terms))
    X.sum_duplicates()
    X = import_module("sklearn.preprocessing").normalize(X)
    fit = partial(fit_from_first_rows, init=X[:64].toarray())
    return Case(partial(fit, inputs.gpu.to_csr_matrix(X)), partial(fit, X), FLOAT32_RTOL)


def build_torch(inputs: Inputs, dtype: str) -> Case:
    torch = import_module("torch")
    X = torch.from_dlpack(inputs.make_blobs(2_000_000)[0]).to(getattr(torch, dtype))
    fit = partial(fit_from_first_rows, k=256)
    return Case(partial(fit, X), partial(fit, X.cpu()), FLOAT32_RTOL)


def build_host_input(inputs: Inputs) -> Case:
    fit = partial(fit_from_first_rows, to_numpy(inputs.make_blobs(2_000_000)[0]), k=256)
    return Case(partial(fit, device="cuda"), partial(fit, device="cpu"), FLOAT32_RTOL)


def build_streaming(inputs: Inputs) -> Case:
    @contextmanager
    def limit_pool() -> Iterator[None]:
        pool = import_module("cupy").get_default_memory_pool()
        pool.free_all_blocks()
        pool.set_limit(pool.total_bytes() + 3 * X.nbytes // 4)
        try:
            yield
        finally:
            pool.set_limit(0)

    X = to_numpy(inputs.make_blobs(2_000_000)[0])
    fit = partial(fit_from_first_rows, X, k=min(1024, len(X) // 4), max_iter=5)
    return Case(partial(fit, device="cuda"), partial(fit, device="cpu"), FLOAT32_RTOL, limit_pool)


def build_dask(inputs: Inputs, *, with_search: bool) -> Case:
    X = inputs.make_blobs(2_000_000)[0]
    fit = partial(fit_default, k=128) if with_search else partial(fit_from_first_rows, k=256, init=to_numpy(X[:256, :]))
    # 4 blocks for the GPU and 16 for the CPU, whose blocks each get one thread.
    on_gpu, on_cpu = (
        import_module("dask.array").from_array(array, (-(-X.shape[0] // n_blocks), -1), name=False, asarray=False)
        for array, n_blocks in ((X, 4), (to_numpy(X), 16))
    )
    return Case(partial(fit, on_gpu), partial(fit, on_cpu), LOCAL_MINIMUM_RTOL if with_search else FLOAT32_RTOL)


CASES: dict[str, Callable[[Inputs], Case]] = {
    "minibatch": partial(build_default_fit, n_rows=2_000_000, estimator=MiniBatchKMeans, k=256),
    "minibatch_large": partial(build_default_fit, n_rows=2_000_000, estimator=MiniBatchKMeans, k=256, batch_size=2**14),
    "partial_fit": build_partial_fit,
    "bisecting": partial(build_default_fit, n_rows=2_000_000, estimator=BisectingKMeans, k=128),
    "bisecting_predict": partial(build_inference, n_rows=2_000_000, method="predict", estimator=BisectingKMeans),
    "mixed": build_mixed,
    "cosine": partial(build_fit, n_rows=2_000_000, k=256, metric="cosine"),
    "manhattan": partial(build_fit, n_rows=500_000, metric="manhattan"),
    "manhattan_default": partial(build_default_fit, n_rows=200_000, k=32, metric="manhattan"),
    "minkowski": partial(build_fit, n_rows=100_000, max_iter=5, metric="minkowski", p=3),
    "minkowski_fractional": partial(build_fit, n_rows=50_000, k=32, max_iter=3, metric="minkowski", p=1.5),
    "size_limits": lambda inputs: build_fit(inputs, 500_000, max_iter=5, max_size=inputs.scale_rows(500_000) // 50),
    "weights": build_weights,
    "transform": partial(build_inference, n_rows=2_000_000, method="transform"),
    "score": partial(build_inference, n_rows=8_000_000, method="score"),
    "find_nearest_centers": build_nearest_centers,
    "multi": partial(build_multi, n_problems=32, n_rows=16_384, k=256, n_iter=25),
    "multi_default": partial(build_multi, n_problems=32, n_rows=16_384, k=256),
    "multi_tiny": partial(build_multi, n_problems=2_000, n_rows=150, k=4),
    "kmeans_plusplus": build_plusplus,
    "choose_k": build_choose_k,
    "silhouette": partial(build_score, n_rows=80_000, score_function=metrics.silhouette_score),
    "davies_bouldin": partial(build_score, n_rows=8_000_000, score_function=metrics.davies_bouldin_score),
    "calinski_harabasz": partial(build_score, n_rows=8_000_000, score_function=metrics.calinski_harabasz_score),
    "dunn": partial(build_score, n_rows=80_000, score_function=metrics.dunn_score),
    "adjusted_rand": build_adjusted_rand,
    "pairwise": partial(build_pairwise, metric="euclidean"),
    "pairwise_manhattan": partial(build_pairwise, metric="manhattan"),
    "sparse": build_sparse,
    "torch_float32": partial(build_torch, dtype="float32"),
    "torch_float16": partial(build_torch, dtype="float16"),
    "torch_bfloat16": partial(build_torch, dtype="bfloat16"),
    "host_input": build_host_input,
    "streaming": build_streaming,
    "dask": partial(build_dask, with_search=False),
    "dask_search": partial(build_dask, with_search=True),
}


def time_call(call: Callable[[], Any], synchronize: Callable[[], None]) -> tuple[Any, float, float]:
    """Call twice. Return the result, the second call's seconds, and the first call's seconds."""
    seconds = []
    for _ in range(2):
        result = None  # frees the previous result before the timed call
        start = time.perf_counter()
        result = call()
        synchronize()
        seconds.append(time.perf_counter() - start)
    return result, seconds[1], seconds[0]


def measure_difference(actual: Any, expected: Any) -> float:
    """Return the largest difference divided by the largest value, over about 4,096 evenly spaced rows."""
    if not np.isscalar(expected):
        step = max(1, expected.shape[0] // 4096)
        actual, expected = (to_numpy(array[::step, ...]).astype(np.float64) for array in (actual, expected))
    return float(np.max(np.abs(actual - expected)) / np.max(np.abs(expected)))


def run_case(name: str, inputs: Inputs, n_profile_lines: int) -> bool:
    """Print the case's line. Returns whether the results agree."""
    case = CASES[name](inputs)
    with case.gpu_context():
        actual, gpu_seconds, first_gpu_seconds = time_call(case.run_on_gpu, inputs.gpu.synchronize)
    expected, cpu_seconds, first_cpu_seconds = time_call(case.run_on_cpu, inputs.gpu.synchronize)
    difference = measure_difference(actual, expected)
    status = "agrees" if difference <= case.tolerance else "DIFFERS"
    print(
        f"{name:22} GPU {gpu_seconds:7.4f} s  CPU {cpu_seconds:7.4f} s  CPU/GPU {cpu_seconds / gpu_seconds:6.2f}  "
        f"{status} ({difference:.1e})  first calls {first_gpu_seconds:.1f} s, {first_cpu_seconds:.1f} s",
        flush=True,
    )
    if case.run_flash_kmeans:
        flash_seconds = time_call(case.run_flash_kmeans, inputs.gpu.synchronize)[1]
        print(f"{name:22} flash-kmeans {flash_seconds:7.4f} s  flash-kmeans/GPU {flash_seconds / gpu_seconds:6.2f}")
    if n_profile_lines and 2 * gpu_seconds > cpu_seconds:
        with case.gpu_context(), cProfile.Profile() as profile:
            case.run_on_gpu()
        pstats.Stats(profile).sort_stats("cumulative").print_stats("xpmeans", n_profile_lines)
    return difference <= case.tolerance


def raise_timeout(*_: object) -> None:
    raise TimeoutError("The case exceeded --timeout.")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m asv_benchmarks.survey.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every number of rows")
    parser.add_argument("--timeout", type=int, default=60, metavar="SECONDS", help="for each case; 0 for none")
    parser.add_argument("--profile", type=int, default=0, metavar="LINES", help="profile lines to print if CPU/GPU < 2")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; the cases are: {', '.join(CASES)}")
    inputs = Inputs(arguments.scale)
    n_failed = 0
    signal.signal(signal.SIGALRM, raise_timeout)
    for name in arguments.names or CASES:
        signal.alarm(arguments.timeout)
        try:
            n_failed += not run_case(name, inputs, arguments.profile)
        except Exception:
            n_failed += 1
            print(f"{name:22} FAILED\n{traceback.format_exc()}", flush=True)
        finally:
            signal.alarm(0)
    return int(n_failed > 0)


if __name__ == "__main__":
    sys.exit(main())
