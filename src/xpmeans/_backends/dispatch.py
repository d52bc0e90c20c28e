"""Backend selection, and the kernel shortcuts for small NumPy and SciPy input. `gpu_dispatch` covers GPUs.

Kernel modules are imported on first use, because importing Numba is slow.
"""

import math
import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

import array_api_compat as compat
import numpy as np

from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.array_api.masked import MaskedBackend
from xpmeans._backends.array_api.minkowski import MinkowskiBackend
from xpmeans._backends.array_api.problem_batch import ArrayApiProblemBatch
from xpmeans._backends.base import Backend
from xpmeans._backends.matrix_views import NormalizedView, get_namespace_and_device, unwrap_views
from xpmeans._backends.metric import Metric, compute_inverse_norms
from xpmeans._backends.problem_batch import BatchRows, ProblemBatch
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._utils.array_api import Array, Namespace, get_widest_float
from xpmeans._utils.parallel import ThreadPool, split_range

if TYPE_CHECKING:
    from xpmeans._backends.cpu.small_lloyd import SmallLloydResult
    from xpmeans._backends.cpu.transport.solver import TransportSolver

# Up to this n_samples * n_features * n_centers, a problem is too small to wait for the SIMD kernels to compile. The
# choice depends only on the shape, so that a seed always gives the same result.
MAX_WORK_FOR_BRUTE_FORCE = 2**12
# Within either limit, searching directly is faster than setting up a backend.
MAX_ROWS_FOR_DIRECT_SEARCH = 16
MAX_WORK_FOR_DIRECT_SEARCH = 2**19
# The same for a whole fit from given centers, as n_samples * n_centers * (n_features + 16), and the values of a copy.
MAX_WORK_FOR_DIRECT_LLOYD = 2**19
MAX_VALUES_FOR_DIRECT_LLOYD = 2**16
# The same for a distance matrix, counting the rows of the shorter operand.
MAX_ROWS_FOR_DIRECT_DISTANCES = 1024
# Low-dimensional sparse rows with up to this n_rows * n_features are converted to one dense array.
MAX_DENSIFIED_VALUES = 2**18
# The shapes that a single pass reads without a row-major copy. Fewer values do not justify compiling another kernel.
MAX_FEATURES_FOR_STRIDED_PASS = 256
MIN_VALUES_FOR_STRIDED_PASS = 2**17
_NATIVE_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}


def is_array_api_forced() -> bool:
    """Return whether the environment variable `XPMEANS_BACKEND` selects the Array API backend for all input.

    It is read at each call. Raise `ValueError` unless it is unset, "auto" or "array_api".
    """
    setting = os.environ.get("XPMEANS_BACKEND") or "auto"
    if setting not in ("auto", "array_api"):
        raise ValueError(f"The environment variable XPMEANS_BACKEND must be 'auto' or 'array_api', got {setting!r}.")
    return setting == "array_api"


def _can_use_cpu_kernels(X: Array) -> bool:
    """Return whether the Numba kernels are enabled and can read the type of `X`."""
    return not is_array_api_forced() and isinstance(X, np.ndarray | SparseView)


def _should_densify(source: SparseView, n_rows: int) -> bool:
    """Return whether `n_rows` rows of `source` are faster to process as one dense array."""
    return source.device == "cpu" and source.is_effectively_dense and n_rows * source.shape[1] <= MAX_DENSIFIED_VALUES


def kernels_detect_invalid_rows(X: Array, n_centers: int) -> bool:
    """Return whether `assign_labels` raises `ValueRangeError` for invalid rows, so that `X` needs no prior scan."""
    if is_array_api_forced():
        return False
    return isinstance(X, np.ndarray) and X.dtype.char in "fd" and X.size * n_centers > MAX_WORK_FOR_BRUTE_FORCE


def should_copy_to_c_order(X: Array, *, is_single_pass: bool) -> bool:
    """Return whether a row-major copy of `X` speeds up the kernels enough to justify making it.

    Kernels read any layout, but random access to a contiguous row is several times faster. A single sequential pass
    can read the columns of a data frame in place, and would not amortize a copy.
    """
    if not isinstance(X, np.ndarray) or X.flags.c_contiguous or is_array_api_forced():
        return False
    return not (
        is_single_pass and X.shape[1] <= MAX_FEATURES_FOR_STRIDED_PASS and X.size >= MIN_VALUES_FOR_STRIDED_PASS
    )


def create_cpu_backend(
    X: Array, weights: Array | None, scaling: Scaling, working_memory: int, n_centers: int, thread_pool: ThreadPool
) -> Backend:
    """Return a Numba backend for NumPy or SciPy input, and the Array API backend for other input or if forced."""
    source = unwrap_views(X)[0]
    if not _can_use_cpu_kernels(source):
        return ArrayApiBackend(X, weights, scaling, working_memory)
    if isinstance(source, SparseView):
        if not _should_densify(source, X.shape[0]):
            from xpmeans._backends.cpu.sparse.backend import CpuSparseBackend

            return CpuSparseBackend(X, weights, scaling, working_memory, thread_pool)
        X = X[0 : X.shape[0], :]
    from xpmeans._backends.cpu import backend, brute_force

    is_small = math.prod(X.shape) * n_centers <= MAX_WORK_FOR_BRUTE_FORCE
    backend_class = brute_force.BruteForceBackend if is_small else backend.CpuBackend
    return backend_class(X, weights, scaling, working_memory, thread_pool)


def uses_cpu_problem_batch(xp: Namespace) -> bool:
    """Return whether `create_problem_batch` uses the Numba kernels for rows in the namespace `xp`."""
    return compat.is_numpy_namespace(xp) and not is_array_api_forced()


def create_problem_batch(rows: BatchRows) -> ProblemBatch:
    """Return the solver for a batch of small problems, on the device of `rows.X`."""
    if not uses_cpu_problem_batch(get_namespace_and_device(rows.X)[0]):
        return ArrayApiProblemBatch(rows)
    from xpmeans._backends.cpu.multi.batch import CpuProblemBatch

    return CpuProblemBatch(rows)


def create_backend_for_norm(backend: Backend, p: float) -> Backend:
    """Return the backend for the `p`-norm on the rows of the Euclidean `backend`, which is itself if `p` is 2."""
    if p == 2:
        return backend
    if type(backend) is ArrayApiBackend:
        return MinkowskiBackend(backend, p)
    if backend.device != "cpu":
        from xpmeans._backends.cuda.minkowski import create_minkowski_backend

        return create_minkowski_backend(backend, p)
    from xpmeans._backends.cpu.minkowski.backend import CpuMinkowskiBackend

    return CpuMinkowskiBackend(backend, p)


def create_masked_backend(
    X: Array, weights: Array | None, scaling: Scaling, working_memory: int, thread_pool: ThreadPool
) -> Backend:
    """Return a backend for dense rows with NaN: Numba kernels for NumPy input, and otherwise the Array API."""
    if not _can_use_cpu_kernels(unwrap_views(X)[0]):
        return MaskedBackend(X, weights, scaling, working_memory)
    from xpmeans._backends.cpu.masked.backend import CpuMaskedBackend

    return CpuMaskedBackend(X, weights, scaling, working_memory, thread_pool)


def load_cpu_kernels() -> None:
    """Import and initialize Numba ahead of the first fit, unless the Array API backend is forced."""
    if is_array_api_forced():
        return
    import_module("xpmeans._backends.cpu.brute_force")
    try_find_neighbors_directly(np.zeros((1, 1)), np.zeros((1, 1)), 1)


def create_normalized_view(X: Array, thread_pool: ThreadPool) -> NormalizedView:
    """Return a view of `X` whose nonzero rows have unit norm. Only the inverse norms are allocated."""
    xp, device = get_namespace_and_device(X)
    if device != "cpu" or not _can_use_cpu_kernels(X):
        compute_dtype = get_widest_float(xp, device)
        chunks = split_range(X.shape[0], 2**20 // X.shape[1])
        blocks = X.iter_padded_values() if isinstance(X, SparseView) else (X[chunk, :] for chunk in chunks)
        return NormalizedView(
            X, xp.concat([compute_inverse_norms(xp.astype(block, compute_dtype), xp) for block in blocks])
        )
    inverse_norms = np.empty(X.shape[0])
    if isinstance(X, SparseView):
        from xpmeans._backends.cpu.sparse import csr

        csr.compute_inverse_norms(X.matrix.indptr, X.matrix.data, inverse_norms)
    else:
        from xpmeans._backends.cpu.pairwise import packing
        from xpmeans._backends.cpu.rows import as_kernel_array

        view = as_kernel_array(X)
        chunks = split_range(len(X), 2**20 // X.shape[1])
        thread_pool.run_chunks(
            lambda chunk: packing.compute_inverse_norms(view, chunk.start, chunk.stop, inverse_norms), chunks
        )
    return NormalizedView(X, inverse_norms)


def create_transport_solver(n_rows: int, n_clusters: int, n_slots: int, limits: tuple[int, int]) -> TransportSolver:
    """Return the solver for size limits. Its shortest paths are serial, so every backend runs these CPU kernels."""
    from xpmeans._backends.cpu.transport.solver import TransportSolver

    return TransportSolver(n_rows, n_clusters, n_slots, limits)


def solve_sorted_univariate(values: Array, weights: Array, n_clusters: int) -> Array:
    """Return the optimal centers of problems with one feature; see `univariate.compute_optimal_centers`.

    The algorithm is serial and has no Array API version, so every backend runs this CPU kernel.
    """
    from xpmeans._backends.cpu import univariate

    return univariate.compute_optimal_centers(values, weights, n_clusters)


def try_find_neighbors_directly(
    queries: Array, points: Array, n_neighbors: int, *, with_distances: bool = True, queries_are_rows: bool = True
) -> tuple[Array, Array] | None:
    """Return the Euclidean distances and int32 indices of the nearest `points`, or None if a backend is needed.

    Both are (n_queries, n_neighbors), except that the distances are empty unless `with_distances`. Without
    `queries_are_rows`, the queries are the centers, and the points may be too many for one thread.
    """
    if not isinstance(queries, (np.ndarray, SparseView)) or not isinstance(points, np.ndarray):
        return None
    if points.ndim != 2 or queries.shape[1:] != points.shape[1:]:
        return None
    if points.dtype not in _NATIVE_FLOATS or queries.dtype.kind not in "biuf":
        return None
    n_queries, n_features = queries.shape
    has_few_rows = queries_are_rows and max(n_queries, n_neighbors) <= MAX_ROWS_FOR_DIRECT_SEARCH
    if not has_few_rows and n_queries * len(points) * (n_features + 8 + 8 * n_neighbors) > MAX_WORK_FOR_DIRECT_SEARCH:
        return None
    if isinstance(queries, SparseView):
        if not _should_densify(queries, n_queries):
            return None
        queries = queries[:, :]
    if is_array_api_forced():
        return None
    is_float32 = not with_distances or (queries.dtype.kind == "f" and queries.itemsize <= 4)
    distances = np.empty((n_queries * with_distances, n_neighbors), points.dtype if is_float32 else np.float64)
    indices = np.empty((n_queries, n_neighbors), np.int32)
    return (distances, indices) if _load_direct_search()(queries, points, distances, indices) else None


@cache
def _load_direct_search() -> Callable[[Array, Array, Array, Array], bool]:
    """Return `direct.try_find_neighbors`. An import statement would take a tenth of a small call."""
    from xpmeans._backends.cpu.neighbors import direct

    return direct.try_find_neighbors


def try_run_cached_pass[T](
    task: Callable[[Backend, Array], T],
    X: Array,
    centers: Array,
    metric: Metric,
    working_memory: int,
    n_threads: int | None,
) -> T | None:
    """Run `task` on NumPy rows that the kernels read in place, or return None; see `prediction.try_run_pass`."""
    if type(X) is not np.ndarray or type(centers) is not np.ndarray or metric.p != 2 or metric.omits_nan:
        return None
    if X.shape[1:] != centers.shape[1:] or centers.dtype.char not in "fd":
        return None
    if not kernels_detect_invalid_rows(X, len(centers)) or should_copy_to_c_order(X, is_single_pass=True):
        return None
    from xpmeans._backends.cpu import prediction

    return prediction.try_run_pass(task, X, centers, working_memory, n_threads, is_cosine=metric.is_cosine)


def is_direct_lloyd_faster(X: Array, n_centers: int) -> bool:
    """Return whether `X` is so small that `try_run_lloyd_directly` is faster than iterations on a backend."""
    return (
        isinstance(X, np.ndarray)
        and len(X) * n_centers * (X.shape[1] + 16) <= MAX_WORK_FOR_DIRECT_LLOYD
        and X.size <= MAX_VALUES_FOR_DIRECT_LLOYD
        and not is_array_api_forced()
    )


def try_run_lloyd_directly(
    X: Array, weights: Array | None, centers: Array, max_iter: int, tol: float
) -> SmallLloydResult | None:
    """Run a whole Euclidean fit in one kernel; see `small_lloyd.try_run_lloyd`."""
    from xpmeans._backends.cpu import small_lloyd

    return small_lloyd.try_run_lloyd(X, weights, centers, max_iter, tol)


def try_compute_distances_directly(
    X: Array, Y: Array | None, metric: Metric, working_memory: int, n_threads: int | None, *, use_float64: bool = False
) -> Array | None:
    """Return the distance matrix between `X` and `Y` (default `X`) if either has few rows, or else None.

    For such shapes, scanning the value range and setting up a backend would take as long as the distances.
    """
    if is_array_api_forced():
        return None
    operands = X, X if Y is None else Y
    if not all(
        type(array) is np.ndarray and array.dtype.char in "fd" and array.flags.c_contiguous for array in operands
    ):
        return None
    if X.shape[1:] != operands[1].shape[1:] or min(len(X), len(operands[1])) > MAX_ROWS_FOR_DIRECT_DISTANCES:
        return None
    from xpmeans._backends.cpu.pairwise.distances import try_compute_distance_matrix

    output_dtype = np.float32 if X.itemsize == operands[1].itemsize == 4 else np.float64
    compute_dtype = np.float64 if use_float64 else output_dtype
    return try_compute_distance_matrix(X, Y, metric, (compute_dtype, output_dtype), working_memory, n_threads)
