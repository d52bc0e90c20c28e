"""Kernels that process each of `n_rows` consecutive rows independently, with one program per `ROWS` rows."""

import triton
import triton.language as tl

from xpmeans._backends.cuda.common import INFINITY, compute_exact_sq_dist, load_values


@triton.jit
def _get_rows(n_rows: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the program's int64 row indices and validity mask. Invalid entries repeat the last row."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(row, n_rows - 1), row < n_rows


@triton.jit
def compute_max_abs(values: tl.tensor, size: tl.tensor, partial_maxima: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Fill `partial_maxima` (num_programs,) float64 from the magnitudes of `size` floats. NaN counts as infinity."""
    max_abs = tl.zeros((BLOCK,), tl.float64 if values.dtype.element_ty == tl.float64 else tl.float32)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < size:
        index = start + tl.arange(0, BLOCK)
        magnitudes = tl.abs(tl.load(values + index, index < size, 0.0)).to(max_abs.dtype)
        max_abs = tl.maximum(max_abs, tl.where(magnitudes < INFINITY, magnitudes, INFINITY))
        start += tl.num_programs(0) * BLOCK
    tl.store(partial_maxima + tl.program_id(0), tl.max(max_abs).to(tl.float64))


@triton.jit
def compute_inverse_norms(
    x: tl.tensor, n_rows: tl.tensor, inverse_norms: tl.tensor, D: tl.constexpr, DIMS: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Fill `inverse_norms` (n_rows,) float64. Rows are first divided by their largest magnitude, to avoid overflow."""
    row, is_valid = _get_rows(n_rows, ROWS)
    magnitudes = tl.zeros((ROWS, DIMS), tl.float64)
    for start in range(0, D, DIMS):
        column = start + tl.arange(0, DIMS)[None, :]
        values = load_values(x, None, row[:, None], column, column < D, D).to(tl.float64)
        magnitudes = tl.maximum(magnitudes, tl.abs(values))
    max_abs = tl.max(magnitudes, 1)
    inverse = 1 / tl.maximum(max_abs, tl.full((), 2.0**-1022, tl.float64))
    squares = tl.zeros((ROWS, DIMS), tl.float64)
    for start in range(0, D, DIMS):
        column = start + tl.arange(0, DIMS)[None, :]
        ratios = load_values(x, None, row[:, None], column, column < D, D).to(tl.float64) * inverse[:, None]
        squares = tl.fma(ratios, ratios, squares)
    inverse_norm = inverse / tl.sqrt(tl.sum(squares, 1))
    tl.store(inverse_norms + row, tl.where(inverse_norm < INFINITY, inverse_norm, 0.0), is_valid)


@triton.jit
def compute_assigned_sq_dist(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    n_rows: tl.tensor,
    centers: tl.tensor,
    labels: tl.tensor,
    label_stride: tl.tensor,
    sq_dist: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fill `sq_dist` (n_rows,) float64. With a `label_stride` of 0, every row has the first label."""
    row, is_valid = _get_rows(n_rows, ROWS)
    label = tl.load(labels + row * label_stride)
    tl.store(
        sq_dist + row, compute_exact_sq_dist(x, inverse_norms, row, scale, centers, label, is_valid, D, 4), is_valid
    )


@triton.jit
def compute_candidate_gains(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    weights: tl.tensor,
    n_rows: tl.tensor,
    approx_scale: tl.tensor,
    candidates: tl.tensor,
    candidate_count: tl.tensor,
    bound_scale: tl.tensor,
    sq_dist: tl.tensor,
    gains: tl.tensor,
    D: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fill `gains` (num_programs, candidate_count) float64. `candidates` are rows of `x`, in float64 scaled units.

    Differences between rows lose no precision, so they use the dtype of `approx_scale`, which holds the rows exactly.
    """
    row, is_valid = _get_rows(n_rows, ROWS)
    current = tl.load(sq_dist + row, is_valid, 0.0)
    for candidate in range(candidate_count):
        squares = tl.zeros((ROWS, DIMS), approx_scale.dtype)
        for start in range(0, D, DIMS):
            column = start + tl.arange(0, DIMS)[None, :]
            values = load_values(x, inverse_norms, row[:, None], column, column < D, D).to(approx_scale.dtype)
            point = tl.load(candidates + candidate * D + column, column < D, 0.0) * bound_scale
            differences = values * approx_scale - point.to(approx_scale.dtype)
            squares = tl.fma(differences, differences, squares)
        row_gains = tl.maximum(current - tl.sum(squares, 1).to(tl.float64) * (1 / (bound_scale * bound_scale)), 0.0)
        if weights is not None:
            row_gains *= tl.load(weights + row)
        tl.store(gains + tl.program_id(0).to(tl.int64) * candidate_count + candidate, tl.sum(row_gains))
