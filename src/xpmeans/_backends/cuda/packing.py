"""Kernels that convert rows and centers for the low-precision pass, and bound the error of that conversion.

A vector v is shifted by a central point of the data, scaled to bound units and, for tensor cores, rounded to float16
with a power-of-two scale of its own. Its *error* is its term of the error bound on every distance that involves it, and
its *term* is |v|² minus that error. So the *cost* `term(x) + term(c) - 2 x·c` is at most the squared distance, and at
least the squared distance minus `2 * (error(x) + error(c))`.

With r the rounding residual of each vector, 2 x·c changes by at most 2|r(x)||c| + 2|x||r(c)|. By the AM-GM
inequality, that splits into `|r(v)|² / BALANCE + BALANCE * |v|²` for each vector. Measuring r gives a bound 2.5 times
tighter than assuming the worst rounding.

Centers are stored in *slots*, padded to whole tiles. `slot_centers` gives each slot's center, or -1 for padding.
"""

import triton
import triton.language as tl

from xpmeans._backends.cuda.common import (
    HALTED,
    HAS_SPREAD,
    INFINITY,
    OUT_OF_RANGE,
    TIED,
    is_last_program,
    load_values,
    to_upper_bound,
)

# Tensor cores truncate their float32 sums (Fasi and others, PeerJ Computer Science 2021), so allow a whole unit.
UNIT_ROUNDOFF = 2**-23
BALANCE = tl.constexpr(2.0**-12)  # about the relative size of a typical residual
ERROR_MARGIN = tl.constexpr(1.01)  # covers the rounding of the error terms themselves
# Costs are divided by the row's scale. These two limits keep that quotient finite.
MIN_SCALE = tl.constexpr(2.0**-24)
MAX_SQ_NORM = tl.constexpr(2.0**100)
MIN_SPREAD = tl.constexpr(2.0**-20)
PADDING_TERM = tl.constexpr(1e38)
SLOT_ALIGNMENT = tl.constexpr(256)  # the widest tile of centers
TERM, SCALE, ERROR = (tl.constexpr(index) for index in range(3))
ROW_STATS_SIZE = tl.constexpr(4)
SAMPLE_SIZE = tl.constexpr(32)


@triton.jit
def count_slots(used_slots: tl.tensor, n_problems: tl.tensor) -> tl.tensor:
    """Return `n_slots`, the length of the packed arrays, if each problem has `used_slots`."""
    if n_problems is not None:
        used_slots *= n_problems
    return tl.cdiv(used_slots, SLOT_ALIGNMENT) * SLOT_ALIGNMENT


@triton.jit
def estimate_offset(
    x: tl.tensor,
    n_rows: tl.tensor,
    approx_scale: tl.tensor,
    approx_offset: tl.tensor,
    D: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Fill `approx_offset` (D,) with each column's negated median over `SAMPLE_SIZE` rows, times `approx_scale`."""
    column = tl.program_id(0) * DIMS + tl.arange(0, DIMS)
    row = tl.arange(0, SAMPLE_SIZE).to(tl.int64) * n_rows // SAMPLE_SIZE
    sample = tl.load(x + row[None, :] * D + column[:, None], column[:, None] < D, 0).to(tl.float64)
    rank = tl.sum((sample[:, None, :] < sample[:, :, None]).to(tl.int32), 2)
    median = tl.max(tl.where(rank <= SAMPLE_SIZE // 2, sample, -INFINITY), 1)
    tl.store(approx_offset + column, (-median * approx_scale).to(approx_offset.dtype.element_ty), column < D)


@triton.jit
def load_transformed(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    approx_scale: tl.tensor,
    approx_offset: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """Return `x[row, column] * approx_scale + approx_offset` in float32 bound units, and zero beyond column `D`.

    The arithmetic uses the dtype of `approx_scale`.
    """
    values = load_values(x, inverse_norms, row, column, column < D, D).to(approx_scale.dtype)
    return (values * approx_scale + tl.load(approx_offset + column, column < D, 0).to(approx_scale.dtype)).to(
        tl.float32
    )


@triton.jit
def choose_scale(max_abs: tl.tensor) -> tl.tensor:
    """Return the power of two by which `max_abs` must be divided to lie in [2**14, 2**15)."""
    power = (max_abs.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.maximum(power * 2.0**-14, MIN_SCALE)


@triton.jit
def invert_scale(scale: tl.tensor) -> tl.tensor:
    """Return the exact reciprocal of `scale`, a float32 power of two."""
    return (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def round_to_float16(values: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return `values / scale` as float16, and the squared residuals in the units of `values`."""
    rounded = (values * invert_scale(scale)[:, None]).to(tl.float16)
    residuals = tl.fma(rounded.to(tl.float32), -scale[:, None], values)
    return rounded, residuals * residuals


@triton.jit
def compute_error(sq_norm: tl.tensor, sq_residual: tl.tensor, relative_error: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Return a vector's error. `sq_residual` is None for float32 vectors. The last term covers underflow of squares."""
    error = sq_norm * relative_error
    if sq_residual is not None:
        error += (sq_residual * (1 / BALANCE) + sq_norm * BALANCE) * ERROR_MARGIN
    return error + D * 2.0**-112


@triton.jit
def flag_out_of_range(status: tl.tensor, sq_norm: tl.tensor) -> None:
    """Set OUT_OF_RANGE if any `sq_norm` exceeds `MAX_SQ_NORM` or is NaN."""
    tl.store(status + OUT_OF_RANGE + tl.zeros(sq_norm.shape, tl.int32), 1, ~(sq_norm <= MAX_SQ_NORM))


@triton.jit
def _pack_vectors(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    row: tl.tensor,
    approx_scale: tl.tensor,
    approx_offset: tl.tensor,
    relative_error: tl.tensor,
    destination: tl.tensor,
    status: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    DIMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Write the rows to the pointers `destination` (ROWS,). Returns their terms, scales and errors."""
    squares = tl.zeros((row.shape[0], DIMS), tl.float32)
    max_abs = tl.zeros(squares.shape, tl.float32)
    for start in range(0, WIDTH, DIMS):
        column = start + tl.arange(0, DIMS)[None, :]
        values = load_transformed(x, inverse_norms, row[:, None], column, approx_scale, approx_offset, D)
        squares = tl.fma(values, values, squares)
        max_abs = tl.maximum(max_abs, tl.abs(values))
        if destination.dtype.element_ty == tl.float32:
            tl.store(destination[:, None] + column, values)
    sq_norm = tl.sum(squares, 1)
    flag_out_of_range(status, sq_norm)
    if destination.dtype.element_ty == tl.float32:
        scale = tl.full(row.shape, 1.0, tl.float32)
        error = compute_error(sq_norm, None, relative_error, D)
    else:
        scale = choose_scale(tl.max(max_abs, 1))
        sq_residuals = tl.zeros(squares.shape, tl.float32)
        for start in range(0, WIDTH, DIMS):
            column = start + tl.arange(0, DIMS)[None, :]
            rounded, added = round_to_float16(
                load_transformed(x, inverse_norms, row[:, None], column, approx_scale, approx_offset, D), scale
            )
            tl.store(destination[:, None] + column, rounded)
            sq_residuals += added
        error = compute_error(sq_norm, tl.sum(sq_residuals, 1), relative_error, D)
    return sq_norm - error, scale, error


@triton.jit
def pack_rows(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    n_rows: tl.tensor,
    approx_scale: tl.tensor,
    approx_offset: tl.tensor,
    relative_error: tl.tensor,
    row_values: tl.tensor,
    row_stats: tl.tensor,
    status: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fill `row_values` (n_rows, WIDTH) float16 and `row_stats` (n_rows, ROW_STATS_SIZE) float32."""
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), n_rows - 1)
    destination = row_values + row * WIDTH
    term, scale, error = _pack_vectors(
        x, inverse_norms, row, approx_scale, approx_offset, relative_error, destination, status, D, WIDTH, DIMS
    )
    field = tl.arange(0, ROW_STATS_SIZE)[None, :]
    stats = tl.where(field == TERM, term[:, None], tl.where(field == SCALE, scale[:, None], error[:, None]))
    tl.store(row_stats + row[:, None] * ROW_STATS_SIZE + field, stats)


@triton.jit
def pack_centers(
    centers: tl.tensor,
    n_clusters: tl.tensor,
    input_scale: tl.tensor,
    bound_scale: tl.tensor,
    approx_offset: tl.tensor,
    relative_error: tl.tensor,
    slot_centers: tl.tensor,
    is_grouped: tl.tensor,
    exact_centers: tl.tensor,
    center_values: tl.tensor,
    center_stats: tl.tensor,
    center_shifts: tl.tensor,
    group_shifts: tl.tensor,
    group_count: tl.tensor,
    group_size: tl.tensor,
    status: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Pack `centers` (n_clusters, D), which `input_scale` converts to scaled units. The grid covers all `n_slots`.

    slot_centers : (n_slots,) int32; read if `is_grouped`, and otherwise filled in.
    exact_centers : (n_clusters, D) float64, overwritten with the centers in scaled units.
    center_values : (n_slots, WIDTH) float16 or float32.
    center_stats : (3, n_slots) float32. SCALE includes the factor -2.
    center_shifts, group_shifts : (n_clusters,) and (group_count,) float32 bounds on the distance from the previous
        `exact_centers`. Not written if `group_count` is 0.
    """
    if tl.load(status + HALTED) != 0:
        return
    n_slots = tl.num_programs(0) * ROWS
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    center = tl.where(is_grouped != 0, tl.load(slot_centers + slot), tl.where(slot < n_clusters, slot, -1))
    tl.store(slot_centers + slot, center, is_grouped == 0)
    is_valid = center >= 0
    row = tl.maximum(center, 0).to(tl.int64)
    destination = center_values + slot.to(tl.int64) * WIDTH
    term, scale, error = _pack_vectors(
        centers,
        None,
        row,
        input_scale * bound_scale,
        approx_offset,
        relative_error,
        destination,
        status,
        D,
        WIDTH,
        DIMS,
    )
    tl.store(center_stats + TERM * n_slots + slot, tl.where(is_valid, term, PADDING_TERM))
    tl.store(center_stats + SCALE * n_slots + slot, tl.where(is_valid, -2 * scale, 0.0))
    tl.store(center_stats + ERROR * n_slots + slot, error)
    tl.store(status + HAS_SPREAD + tl.zeros((ROWS,), tl.int32), 1, term > MIN_SPREAD)

    sq_shifts = tl.zeros((ROWS, DIMS), tl.float64)
    for start in range(0, WIDTH, DIMS):
        column = start + tl.arange(0, DIMS)[None, :]
        offset = row[:, None] * D + column
        mask = is_valid[:, None] & (column < D)
        values = tl.load(centers + offset, mask, 0).to(tl.float64) * input_scale
        differences = (values - tl.load(exact_centers + offset, mask & (group_count > 0), 0.0)) * bound_scale
        sq_shifts += differences * differences
        tl.debug_barrier()  # a small tile is replicated over threads, and all must have read it
        tl.store(exact_centers + offset, values, mask)
    tl.store(status + TIED, 0)
    if group_count > 0:
        tl.store(center_shifts + row, to_upper_bound(tl.sum(sq_shifts, 1).to(tl.float32)), is_valid)
        if is_last_program(status):
            _reduce_group_shifts(center_shifts, slot_centers, group_shifts, group_count, group_size)


@triton.jit
def _reduce_group_shifts(
    center_shifts: tl.tensor,
    slot_centers: tl.tensor,
    group_shifts: tl.tensor,
    group_count: tl.tensor,
    group_size: tl.tensor,
) -> None:
    """Fill `group_shifts` (group_count,) with the maximum of `center_shifts` over each group's slots."""
    for first_group in range(0, group_count, 16):
        group = first_group + tl.arange(0, 16)
        largest = tl.zeros((16, 128), tl.float32)
        for first_member in range(0, group_size, 128):
            member = first_member + tl.arange(0, 128)[None, :]
            mask = (group < group_count)[:, None] & (member < group_size)
            center = tl.load(slot_centers + group[:, None] * group_size + member, mask, -1, volatile=True)
            largest = tl.maximum(largest, tl.load(center_shifts + center, center >= 0, 0.0, volatile=True))
        tl.store(group_shifts + group, tl.max(largest, 1), group < group_count)
