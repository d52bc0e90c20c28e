"""Backend selection for GPU arrays. The CUDA kernels are imported, compiled and self-tested on first use."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.array_api.problem_batch import ArrayApiProblemBatch
from xpmeans._backends.base import Backend
from xpmeans._backends.cuda import first_use
from xpmeans._backends.cuda.runtime import INSTALL_HINT, Gpu
from xpmeans._backends.cuda.self_test import RowFormat, compare_backends
from xpmeans._backends.dispatch import is_array_api_forced
from xpmeans._backends.matrix_views import MatrixView, NormalizedView, unwrap_views
from xpmeans._backends.problem_batch import BatchRows, ProblemBatch
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool, split_range

MIN_ARCHITECTURE = 80
MAX_FEATURES = 2**17  # above it, the error bound of a float32 product is too large to be valid


class SparseFormat(NamedTuple):
    """The dtypes of a CSR matrix's values and indices, for which the sparse kernels are compiled."""

    dtype: np.dtype[Any]
    index_dtype: np.dtype[Any]


class BatchFormat(NamedTuple):
    """The property of a batch of problems for which its kernels are compiled."""

    n_features: int


KernelFormat = RowFormat | SparseFormat | BatchFormat


def create_gpu_backend(
    X: Array,
    weights: Array | None,
    scaling: Scaling,
    working_memory: int,
    gpu: Gpu,
    report_fallback: Callable[[str], None],
) -> Backend:
    """Return the CUDA backend for `X` (n_samples, n_features), which is on `gpu`.

    If the kernels are unusable, pass the reason to `report_fallback` and return the Array API backend.
    """
    if is_array_api_forced():
        return ArrayApiBackend(X, weights, scaling, working_memory)
    source = unwrap_views(X)[0]
    row_format: RowFormat | SparseFormat
    if isinstance(source, SparseView):
        row_format = SparseFormat(source.matrix.dtype, source.matrix.indices.dtype)
    else:
        is_cosine = isinstance(X, NormalizedView)
        row_format = RowFormat(
            gpu.get_numpy_dtype(source if is_cosine else X), X.shape[1], weights is not None, is_cosine
        )
    if not _can_use_kernels(gpu, row_format, report_fallback):
        return ArrayApiBackend(X, weights, scaling, working_memory)
    if isinstance(source, SparseView):
        from xpmeans._backends.cuda.sparse.backend import CudaSparseBackend

        return CudaSparseBackend(X, weights, scaling, working_memory, gpu, _build_serial_sparse_backend)
    from xpmeans._backends.cuda.backend import CudaBackend

    return CudaBackend(X, weights, scaling, working_memory, gpu)


def create_gpu_problem_batch(rows: BatchRows, gpu: Gpu, report_fallback: Callable[[str], None]) -> ProblemBatch:
    """Return the solver for a batch of small problems on `gpu`. It falls back as `create_gpu_backend` does."""
    if is_array_api_forced() or not _can_use_kernels(gpu, BatchFormat(rows.X.shape[1]), report_fallback):
        return ArrayApiProblemBatch(rows)
    from xpmeans._backends.cuda.multi.batch import CudaProblemBatch

    return CudaProblemBatch(rows, gpu)


def _can_use_kernels(gpu: Gpu, row_format: KernelFormat, report_fallback: Callable[[str], None]) -> bool:
    if failure := find_kernel_failure(gpu, row_format):
        report_fallback(f"Using slower array operations on cuda:{gpu.index} instead of the CUDA kernels: {failure}")
    return not failure


def _build_serial_sparse_backend(X: Array, weights: Array | None, scaling: Scaling, working_memory: int) -> Backend:
    from xpmeans._backends.cpu.sparse.backend import CpuSparseBackend

    return CpuSparseBackend(X, weights, scaling, working_memory, ThreadPool(1))


def check_kernels(gpu: Gpu, row_format: KernelFormat) -> dict[str, bool]:
    """Run the self-test for `row_format`, and return whether each operation matches the Array API backend."""
    if isinstance(row_format, SparseFormat):
        from xpmeans._backends.cuda.sparse.self_test import check_sparse_kernels

        return check_sparse_kernels(gpu, *row_format)
    if isinstance(row_format, BatchFormat):
        from xpmeans._backends.cuda.multi.self_test import compare_batches

        return compare_batches(gpu, row_format.n_features)
    from xpmeans._backends.cuda.backend import CudaBackend

    return compare_backends(gpu, CudaBackend, row_format)


@cache
def find_kernel_failure(gpu: Gpu, row_format: KernelFormat) -> str | None:
    """Return why the kernels are unusable for `row_format`, or None. The first call compiles and self-tests them."""
    if gpu.architecture < MIN_ARCHITECTURE:
        return f"the kernels need compute capability 8.0 or later, and the {gpu.model} has {gpu.architecture / 10}."
    if not isinstance(row_format, SparseFormat) and row_format.n_features > MAX_FEATURES:
        return f"the dense kernels support at most {MAX_FEATURES} features, and X has {row_format.n_features}."
    try:
        matches = check_kernels(gpu, row_format)
    except ImportError as error:
        return f"Triton cannot be imported ({error}). It runs on Linux only. {INSTALL_HINT}"
    except MemoryError:
        raise
    except Exception as error:  # from Triton, ptxas or the driver
        return f"the kernels failed to compile or load ({type(error).__name__}: {error}). {INSTALL_HINT}"
    failures = [name for name, is_match in matches.items() if not is_match]
    if failures:
        return f"the kernels failed the self-test ({', '.join(failures)}). Please report `xpmeans check-gpu`'s output."
    return None


# Fast paths. Each returns None if it does not apply; the general path then reports any error.


def _import_scans(gpu: Gpu) -> Any:
    """Return the module `cuda.scans`, or None if its kernels cannot be used."""
    if is_array_api_forced() or gpu.architecture < MIN_ARCHITECTURE:
        return None
    try:
        return import_module("xpmeans._backends.cuda.scans")
    except ImportError:
        return None


def compute_max_abs(gpu: Gpu, matrix: Array) -> float | None:
    """Return the largest magnitude in `matrix`, or None unless it is a C-contiguous array of finite floats."""
    if isinstance(matrix, MatrixView) or not gpu.is_contiguous(matrix):
        return None
    dtype = gpu.get_numpy_dtype(matrix)
    scans = _import_scans(gpu)
    if scans is None or dtype.kind != "f" or first_use.find_failures(gpu, scans.compare_max_abs, dtype):
        return None
    return max_abs if (max_abs := scans.compute_max_abs(gpu, matrix)) < np.inf else None


def normalize_on_gpu(gpu: Gpu, X: Array) -> NormalizedView | None:
    """Return a view of `X` with rows of unit length, or None if `X` is sparse or the kernel is unusable."""
    scans = None if isinstance(X, SparseView) else _import_scans(gpu)
    if scans is None or first_use.find_failures(gpu, scans.compare_inverse_norms, gpu.get_numpy_dtype(X), X.shape[1]):
        return None
    is_resident = not isinstance(X, MatrixView) and gpu.is_contiguous(X)
    chunks = split_range(X.shape[0], X.shape[0] if is_resident else 2**22 // X.shape[1])
    return NormalizedView(X, gpu.xp.concat([scans.compute_inverse_norms(gpu, X[chunk, :]) for chunk in chunks]))


def label_resident_rows(gpu: Gpu, X: Array, centers: Array) -> Array | None:
    """Return the Euclidean labels (n_samples,) of dense `X` on `gpu`, in its array type, without creating a dataset."""
    if is_array_api_forced():
        return None
    xp = compat.array_namespace(X)
    try:
        with gpu.activate():
            rows, centers = (array_api.move_array(array, gpu.xp, gpu.device) for array in (X, centers))
            if not gpu.is_contiguous(rows) or centers.shape[1:] != rows.shape[1:] or not centers.shape[0]:
                return None
            row_format = RowFormat(gpu.get_numpy_dtype(rows), rows.shape[1], weighted=False)
            if gpu.get_numpy_dtype(centers).kind != "f" or find_kernel_failure(gpu, row_format):
                return None
            from xpmeans._backends.cuda.prediction import predict_labels

            labels = predict_labels(gpu, rows, centers)
            return labels if labels is None or xp is gpu.xp else array_api.move_array(labels, xp, compat.device(X))
    except MemoryError:
        return None
