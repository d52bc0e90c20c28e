"""Nearest centers for rows with few features, where float16 would leave most rows ambiguous.

`x` is read once and in place. Each thread keeps a few rows in registers, and visits one center at a time in float32.
"""

import triton
import triton.language as tl

from xpmeans._backends.cuda.common import ACTIVE_COUNT, HALTED, INFINITY, get_tile_rows, locate_tile, store_bounds
from xpmeans._backends.cuda.packing import ERROR, TERM, compute_error, count_slots, flag_out_of_range, load_transformed
from xpmeans._backends.cuda.rerank import ALL_RANGES, append_ambiguous

MAX_FEATURES = 16


@triton.jit
def assign_low_dim(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    approx_scale: tl.tensor,
    approx_offset: tl.tensor,
    relative_error: tl.tensor,
    n_rows: tl.tensor,
    row_list: tl.tensor,
    is_listed: tl.tensor,
    center_values: tl.tensor,
    center_stats: tl.tensor,
    n_clusters: tl.tensor,
    labels: tl.tensor,
    upper_bounds: tl.tensor,
    lower_bounds: tl.tensor,
    group_count: tl.tensor,
    group_stride: tl.tensor,
    ambiguous: tl.tensor,
    status: tl.tensor,
    n_problems: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Like `argmin_tensor_core.assign_all_centers`, for float32 centers whose slots equal their indices."""
    count = tl.where(is_listed != 0, tl.load(status + ACTIVE_COUNT), n_rows)
    problem, first = locate_tile(n_rows, n_problems, ROWS)
    if (tl.load(status + HALTED) != 0) | (first >= count):
        return
    row, is_valid = get_tile_rows(row_list, is_listed != 0, count, first, ROWS)
    n_slots = count_slots(n_clusters, n_problems)
    first_slot = problem * n_clusters
    if n_problems is not None:
        row += problem * n_rows
        approx_offset += problem * D
        center_values += first_slot * WIDTH
        center_stats += first_slot
    sq_norm = tl.zeros((ROWS,), tl.float32)
    columns = ()
    for column in tl.static_range(D):
        values = load_transformed(x, inverse_norms, row, column, approx_scale, approx_offset, D)
        sq_norm = tl.fma(values, values, sq_norm)
        columns += (-2 * values,)  # type: ignore[assignment]
    flag_out_of_range(status, sq_norm)
    best = tl.full((ROWS,), INFINITY, tl.float32)
    second = best
    label = tl.zeros((ROWS,), tl.int32)
    for center in tl.range(n_clusters, loop_unroll_factor=2):
        cost = tl.load(center_stats + TERM * n_slots + center).broadcast_to((ROWS,))
        for column in tl.static_range(D):
            cost = tl.fma(columns[column], tl.load(center_values + center * WIDTH + column), cost)
        label = tl.where(cost < best, center, label)
        second = tl.minimum(second, tl.maximum(best, cost))
        best = tl.minimum(best, cost)
    row_error = compute_error(sq_norm, None, relative_error, D)
    row_term = sq_norm - row_error
    threshold = best + 2 * (row_error + tl.load(center_stats + ERROR * n_slots + label))
    is_ambiguous = second <= threshold
    tl.store(labels + row, label + first_slot.to(tl.int32), is_valid)
    sq_lower = tl.where(is_ambiguous, best, second) + row_term
    store_bounds(
        upper_bounds,
        lower_bounds,
        group_count,
        group_stride,
        row,
        is_valid,
        tl.maximum(threshold + row_term, 0.0),
        sq_lower,
    )
    all_ranges = tl.full((ROWS,), ALL_RANGES, tl.int32)
    append_ambiguous(ambiguous, status, is_valid & is_ambiguous, row, all_ranges, threshold + row_error, all_ranges)
