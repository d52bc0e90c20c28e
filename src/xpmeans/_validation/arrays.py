"""Validation of arrays. Some messages keep scikit-learn's wording, which its estimator checks and user code match."""

import math
import sys
from typing import Any

import array_api_compat as compat
import numpy as np

from xpmeans._backends.sharded import ShardedMatrix
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._utils.array_api import Array, activate_array_device
from xpmeans._utils.parallel import ThreadPool, split_range
from xpmeans._validation.dataframes import NUMERIC_KINDS
from xpmeans._validation.errors import RowValueError
from xpmeans._validation.loading import check_loadable, load_array
from xpmeans._validation.vector_columns import convert_vector_column, is_vector_column

SCAN_CHUNK_ELEMENTS = 2**17  # a chunk is read twice, for its maximum and its minimum, so it must fit in the cache
MIN_CHUNKS_FOR_PARALLEL_SCAN = 16
ALL_WEIGHTS_ZERO_MESSAGE = "sample_weight is zero for every row; at least one weight must be positive."


def is_device_array(value: Any) -> bool:
    """Return whether `value` is an array of an eager Array API library other than NumPy."""
    return (
        not isinstance(value, np.ndarray | np.generic)
        and compat.is_array_api_obj(value)
        and hasattr(value, "__dlpack_device__")
    )


def check_real_array(value: Any, name: str) -> Array:
    """Convert the argument `name` to a dense array of booleans, integers or floats. Such an array is not copied."""
    if type(value) is np.ndarray and value.dtype.char in "fd":
        return value
    if hasattr(value, "nnz"):
        raise ValueError(f"{name} is sparse, but dense data is required; convert it with .toarray().")
    array = value if is_device_array(value) else _convert_to_numpy(value, name)
    xp = compat.array_namespace(array)
    if compat.is_torch_array(array):
        array = array.detach()
    if compat.is_jax_array(array) and (n_devices := len(array.devices())) > 1:
        raise ValueError(f"{name} is sharded over {n_devices} devices; gather it on one with jax.device_put.")
    if not isinstance(array, np.ndarray) and ("float8" in str(array.dtype) or "bfloat" in str(array.dtype)):
        with activate_array_device(array):  # NumPy lacks these dtypes, so it could neither view nor copy the array
            array = xp.astype(array, xp.float32)
    if xp.isdtype(array.dtype, "complex floating"):
        raise ValueError(f"Complex data not supported, and {name} has dtype {array.dtype}.")
    return array


def _convert_to_numpy(value: Any, name: str) -> Array:
    """Convert an array-like to a numeric NumPy array. Objects, strings and long doubles become float64."""
    if value is None:
        raise ValueError(f"{name} must be an array of numbers, not None.")
    check_loadable(value, name)
    try:
        array = load_array(value)
        if type(array) is not np.ndarray:
            mask = np.atleast_1d(np.ma.getmaskarray(array))
            position = np.unravel_index(mask.argmax(), mask.shape)
            description = f"a masked entry in problem {position[0]}," if mask.ndim == 3 else "a masked entry"
            raise RowValueError(name, description, position[-2:], "drop or fill missing values.")
        if array.dtype.kind == "O" and (pandas := sys.modules.get("pandas")):
            array = np.where(pandas.isna(array), np.nan, array)
        if array.dtype.kind in "OSUT" or (array.dtype.kind == "f" and array.itemsize > 8):
            array = array.astype(np.float64)
        elif array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # ml_dtypes, such as JAX's bfloat16
            array = array.astype(np.float32)
    except RowValueError:
        raise
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    check_numeric_dtype(array.dtype, name)
    return array


def check_numeric_dtype(dtype: np.dtype[Any], name: str, remedy: str = "") -> None:
    """Raise `ValueError` unless `dtype` is boolean or numeric. `remedy` is appended to the message."""
    if dtype.kind not in NUMERIC_KINDS:
        raise ValueError(f"{name} must hold numbers, but has dtype {dtype}{remedy}.")


def check_matrix(value: Any, name: str = "X", *, sparse: bool = False) -> Array:
    """Return `value` as a non-empty real 2D array. With `sparse`, a sparse matrix becomes `SparseView`."""
    if isinstance(value, SparseView | ShardedMatrix):
        return value
    if not (type(value) is np.ndarray and value.ndim == 2) and is_vector_column(value):
        value = convert_vector_column(value, name)
    is_sparse = sparse and hasattr(value, "tocsr")
    matrix = value if is_sparse else check_real_array(value, name)
    shape = tuple(matrix.shape)
    if len(shape) != 2:
        hint = " Reshape your data with .reshape(-1, 1) if it is one feature, or .reshape(1, -1) if it is one row."
        raise ValueError(f"{name} must be a 2D array, but has shape {shape}.{hint if len(shape) < 2 else ''}")
    for size, unit in zip(shape, ("sample", "feature"), strict=True):
        if size == 0:
            raise ValueError(f"{name} is empty: it has 0 {unit}(s) (shape={shape}) while a minimum of 1 is required.")
    return _convert_to_csr(matrix, name) if is_sparse else matrix


def _convert_to_csr(matrix: Any, name: str) -> SparseView:
    """Return `matrix` in canonical, contiguous CSR format with float32 or float64 values. `matrix` is not modified."""
    csr = matrix.tocsr()
    check_real_array(csr.data[:0], name)  # rejects complex values
    if csr.dtype not in (np.float32, np.float64):
        csr = csr.astype(np.float64)
    if not all(array.flags.c_contiguous for array in (csr.data, csr.indices, csr.indptr)):
        csr = csr.copy()  # SciPy accepts strided views, but the kernels use vector loads
    if not csr.has_canonical_format:
        csr = csr.copy() if csr is matrix else csr
        csr.sum_duplicates()
    return SparseView(csr)


def check_enough_rows(X: Array, n_clusters: int) -> None:
    """Raise `ValueError` if `X` has fewer than `n_clusters` rows."""
    if X.shape[0] < n_clusters:
        raise ValueError(f"n_samples={X.shape[0]} should be >= n_clusters={n_clusters}.")


def compute_finite_max_abs(matrix: Array, name: str, thread_pool: ThreadPool | None = None) -> float:
    """Return an upper bound on `abs(matrix)`, or raise `RowValueError` for the first NaN or infinity.

    The bound is the maximum for floats, and the limit of the dtype for integers and booleans.
    """
    if isinstance(matrix, SparseView):
        return _compute_sparse_max_abs(matrix, name)
    is_numpy = isinstance(matrix, np.ndarray)
    xp = np if is_numpy else compat.array_namespace(matrix)
    if not (matrix.dtype.kind == "f" if is_numpy else xp.isdtype(matrix.dtype, "real floating")):
        return 1.0 if matrix.dtype == xp.bool else float(xp.iinfo(matrix.dtype).max) + 1
    chunks = split_range(matrix.shape[0], SCAN_CHUNK_ELEMENTS * (1 if is_numpy else 2**8) // matrix.shape[1])

    def scan_chunk(chunk: slice) -> float:
        block = matrix[chunk, :]
        if is_numpy and block.dtype == np.float16:
            # NumPy compares float16 slowly. Without the sign bit, the bit patterns sort like the values, with NaN last.
            return float((block.view(np.uint16) & 0x7FFF).max().view(np.float16))
        if is_numpy:
            return max(float(block.max()), -float(block.min()))
        return float(xp.max(xp.abs(block))) if xp.all(xp.isfinite(block)) else math.nan  # JAX's max can drop NaN

    if thread_pool and is_numpy and len(chunks) >= MIN_CHUNKS_FOR_PARALLEL_SCAN:
        chunk_maxima = thread_pool.run_chunks(scan_chunk, chunks)
    else:
        chunk_maxima = list(map(scan_chunk, chunks))
    for chunk, max_abs in zip(chunks, chunk_maxima, strict=True):
        if not math.isfinite(max_abs):
            row, column = (int(indices[0]) for indices in xp.nonzero(~xp.isfinite(matrix[chunk, :])))
            row += chunk.start
            raise _build_non_finite_error(name, (row, column), is_nan=bool(xp.isnan(matrix[row, column])))
    return max(chunk_maxima)


def _compute_sparse_max_abs(sparse_rows: SparseView, name: str) -> float:
    """Return the largest stored magnitude, or raise `RowValueError` for the first NaN or infinity."""
    values = sparse_rows.matrix.data[: sparse_rows.matrix.nnz]
    max_abs = max(float(values.max()), -float(values.min())) if len(values) else 0.0
    if not math.isfinite(max_abs):
        csr = sparse_rows.to_host().matrix
        index = int(np.isfinite(csr.data).argmin())
        position = csr.indptr.searchsorted(index, "right") - 1, csr.indices[index]
        raise _build_non_finite_error(name, position, is_nan=bool(np.isnan(csr.data[index])))
    return max_abs


def _build_non_finite_error(name: str, position: tuple[Any, ...], *, is_nan: bool) -> RowValueError:
    alternative = ", or cluster with KMeans(nan_policy='omit')" if is_nan and name == "X" else ""
    return RowValueError(name, "NaN" if is_nan else "infinity", position, f"drop or fill such values{alternative}.")


def check_weights(sample_weight: Any, n_samples: int, *, allow_all_zero: bool = False) -> Array:
    """Return `sample_weight` as an array of shape (n_samples,) of finite, non-negative values. Scalars broadcast."""
    weights = check_real_array(sample_weight, "sample_weight")
    xp = compat.array_namespace(weights)
    weights = xp.broadcast_to(weights, (n_samples,)) if weights.ndim == 0 else weights
    check_weights_shape(tuple(weights.shape), n_samples)
    if weights.dtype != xp.bool and xp.any(is_invalid := ~xp.isfinite(weights) | (weights < 0)):
        row = int(xp.nonzero(is_invalid)[0][0])
        value = str(float(weights[row])).replace("nan", "NaN").replace("inf", "infinity")
        raise RowValueError("sample_weight", value, (row,), "weights must be finite and non-negative.")
    if not (allow_all_zero or xp.any(weights)):
        raise ValueError(ALL_WEIGHTS_ZERO_MESSAGE)
    return weights


def check_weights_shape(shape: tuple[int, ...], n_samples: int) -> None:
    """Raise `ValueError` unless `shape`, that of `sample_weight`, is (n_samples,)."""
    if shape != (n_samples,):
        raise ValueError(f"sample_weight has shape {shape}; expected ({n_samples},), one weight for each row of X.")
