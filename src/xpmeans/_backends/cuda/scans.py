"""Passes over dense rows that run before a `Scaling`, and therefore a backend, exists."""

import numpy as np

from xpmeans._backends import metric
from xpmeans._backends.cuda import compiler, rowwise
from xpmeans._backends.cuda.first_use import is_close, make_test_rows
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.cuda.tiles import get_row_tile
from xpmeans._utils.array_api import Array, move_array, to_numpy


def compute_max_abs(gpu: Gpu, matrix: Array) -> float:
    """Return the largest magnitude in a C-contiguous float `matrix`, or infinity if it contains NaN."""
    size = matrix.shape[0] * matrix.shape[1]
    partial_maxima = gpu.allocate((min(-(-size // 4096), 1024),), "float64")
    compiler.launch(
        gpu, rowwise.compute_max_abs, partial_maxima.shape[0], matrix, size, partial_maxima, warps=8, BLOCK=4096
    )
    return float(gpu.fetch(partial_maxima).max())


def compute_inverse_norms(gpu: Gpu, matrix: Array) -> Array:
    """Return the reciprocal of each row's 2-norm, (n_rows,) float64. It is 0 for a zero row."""
    n_rows = matrix.shape[0]
    options = get_row_tile(matrix.shape[1], 1024)
    inverse_norms = gpu.allocate((n_rows,), "float64")
    arguments = gpu.to_contiguous(matrix), n_rows, inverse_norms
    compiler.launch(gpu, rowwise.compute_inverse_norms, -(-n_rows // options["ROWS"]), *arguments, **options)
    return inverse_norms


def compare_max_abs(gpu: Gpu, dtype: np.dtype[np.generic]) -> dict[str, bool]:
    """Self-test: check `compute_max_abs` on finite values and on NaN."""
    rows = -make_test_rows(dtype, 3000)
    rows[2000, 1] = -9
    finite = compute_max_abs(gpu, move_array(rows, gpu.xp, gpu.device))
    rows[2999, 2] = np.nan
    return {"max_abs": (finite, compute_max_abs(gpu, move_array(rows, gpu.xp, gpu.device))) == (9, np.inf)}


def compare_inverse_norms(gpu: Gpu, dtype: np.dtype[np.generic], n_features: int) -> dict[str, bool]:
    """Self-test: compare `compute_inverse_norms` with NumPy."""
    rows = np.resize(make_test_rows(dtype, 101), (37, n_features))
    rows[5] = 0
    inverse_norms = to_numpy(compute_inverse_norms(gpu, move_array(rows, gpu.xp, gpu.device)))
    return {"inverse_norms": is_close(inverse_norms, metric.compute_inverse_norms(rows.astype(np.float64), np))}
