"""Kernels that apply triangle-inequality bounds: they select rows and center groups, and merge the results.

`upper_bounds` is (n_rows,) float32. `lower_bounds` is (group_count, n_rows) float32, with `group_stride` elements
between groups. `center_shifts` (n_clusters,) and `group_shifts` (group_count,) are float32.
"""

import triton
import triton.language as tl

from xpmeans._backends.cuda.argmin_tensor_core import POSITION_BITS_ERROR
from xpmeans._backends.cuda.common import (
    ACTIVE_COUNT,
    HALTED,
    INFINITY,
    MIN_UPPER_BOUND,
    ROUND_DOWN,
    ROUND_UP,
    reserve_positions,
    to_lower_bound,
    to_upper_bound,
)
from xpmeans._backends.cuda.packing import ERROR, ROW_STATS_SIZE, SLOT_ALIGNMENT, TERM
from xpmeans._backends.cuda.rerank import append_ambiguous

PRUNED = tl.constexpr(-1)  # in `second_costs`: no group is compared with this row
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _loosen_upper_bounds(
    labels: tl.tensor, upper_bounds: tl.tensor, center_shifts: tl.tensor, row: tl.tensor, is_valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Add the assigned center's shift to each row's upper bound. Returns the labels and the new bounds."""
    label = tl.load(labels + row, is_valid, 0)
    return label, (tl.load(upper_bounds + row, is_valid, 0.0) + tl.load(center_shifts + label)) * ROUND_UP


@triton.jit
def _loosen_lower_bounds(lower_bounds: tl.tensor, shift: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (tl.load(lower_bounds, mask, INFINITY) - shift) * ROUND_DOWN


@triton.jit
def filter_rows(
    n_rows: tl.tensor,
    labels: tl.tensor,
    upper_bounds: tl.tensor,
    lower_bounds: tl.tensor,
    group_count: tl.tensor,
    group_stride: tl.tensor,
    center_shifts: tl.tensor,
    group_shifts: tl.tensor,
    row_list: tl.tensor,
    status: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Loosen the bounds by the shifts, and append the rows whose label may change to `row_list` (n_rows,) int32."""
    if tl.load(status + HALTED) != 0:
        return
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_valid = row < n_rows
    _, upper_bound = _loosen_upper_bounds(labels, upper_bounds, center_shifts, row, is_valid)
    tl.store(upper_bounds + row, upper_bound, is_valid)
    nearest = tl.full((ROWS,), INFINITY, tl.float32)
    for group in range(group_count):
        bound = _loosen_lower_bounds(lower_bounds + group * group_stride + row, tl.load(group_shifts + group), is_valid)
        tl.store(lower_bounds + group * group_stride + row, bound, is_valid)
        nearest = tl.minimum(nearest, bound)
    # Equality counts as active: a tie goes to the lowest index, which may be another center.
    is_active = is_valid & (nearest <= upper_bound)
    tl.store(row_list + reserve_positions(status + ACTIVE_COUNT, is_active), row, is_active)


@triton.jit
def filter_groups(
    n_rows: tl.tensor,
    labels: tl.tensor,
    upper_bounds: tl.tensor,
    lower_bounds: tl.tensor,
    group_count: tl.tensor,
    group_stride: tl.tensor,
    center_shifts: tl.tensor,
    group_shifts: tl.tensor,
    center_groups: tl.tensor,
    row_lists: tl.tensor,
    list_lengths: tl.tensor,
    segment_rows: tl.tensor,
    second_costs: tl.tensor,
    status: tl.tensor,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Loosen the bounds by the shifts, and list each row for every group that may hold a nearer center.

    A listed row is listed for its own center's group too, which makes its upper bound tight again.

    row_lists : (group_count, n_rows) int32. Every segment of `segment_rows` rows has a list for each group, which
        starts at the segment's first row.
    list_lengths : (n_segments, group_count) int32, zero on entry.
    second_costs : (n_rows,) int32, set to PRUNED or to infinity.
    """
    if tl.load(status + HALTED) != 0:
        return
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_valid = row < n_rows
    label, upper_bound = _loosen_upper_bounds(labels, upper_bounds, center_shifts, row, is_valid)
    assigned_group = tl.load(center_groups + label)
    nearest = tl.full((GROUPS, ROWS), INFINITY, tl.float32)
    for first in range(0, group_count, GROUPS):
        group = first + tl.arange(0, GROUPS)[:, None]
        shift = tl.load(group_shifts + group, group < group_count, 0.0)
        mask = (group < group_count) & is_valid[None, :]
        nearest = tl.minimum(
            nearest, _loosen_lower_bounds(lower_bounds + group * group_stride + row[None, :], shift, mask)
        )
    is_active = tl.min(nearest, 0) <= upper_bound
    tl.debug_barrier()  # `upper_bounds` may be read in two layouts
    tl.store(upper_bounds + row, upper_bound, is_valid)
    tl.store(second_costs + row, tl.where(is_active, INFINITY_BITS, PRUNED), is_valid)

    segment = tl.program_id(0) * ROWS // segment_rows
    for first in range(0, group_count, GROUPS):
        groups = first + tl.arange(0, GROUPS)
        group = groups[:, None]
        shift = tl.load(group_shifts + group, group < group_count, 0.0)
        mask = (group < group_count) & is_valid[None, :]
        bound = _loosen_lower_bounds(lower_bounds + group * group_stride + row[None, :], shift, mask)
        is_listed = mask & ((bound <= upper_bound[None, :]) | ((group == assigned_group[None, :]) & is_active[None, :]))
        tl.store(lower_bounds + group * group_stride + row[None, :], bound, mask)
        flags = is_listed.to(tl.int32)
        counts = tl.sum(flags, 1)
        offsets = tl.atomic_add(list_lengths + segment * group_count + groups, counts, counts > 0, sem="relaxed")
        position = segment * segment_rows + offsets[:, None] + tl.cumsum(flags, 1) - 1
        tl.store(row_lists + group.to(tl.int64) * n_rows + position, row[None, :], is_listed)


@triton.jit
def merge_groups(
    n_rows: tl.tensor,
    row_stats: tl.tensor,
    center_stats: tl.tensor,
    slot_centers: tl.tensor,
    range_size: tl.tensor,
    labels: tl.tensor,
    upper_bounds: tl.tensor,
    lower_bounds: tl.tensor,
    group_count: tl.tensor,
    group_stride: tl.tensor,
    second_costs: tl.tensor,
    ambiguous: tl.tensor,
    status: tl.tensor,
    ROWS: tl.constexpr,
    CENTERS: tl.constexpr,
) -> None:
    """Label the active rows from the results of `assign_by_group` in `lower_bounds` and `second_costs`.

    A pruned group's bound exceeds the row's upper bound, so only groups that were compared can hold a candidate.
    """
    if tl.load(status + HALTED) != 0:
        return
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    second_bits = tl.load(second_costs + row, row < n_rows, PRUNED)
    is_active = second_bits != PRUNED
    best = tl.full((ROWS,), INFINITY, tl.float32)
    second = best
    third = best
    best_group = tl.zeros((ROWS,), tl.int32)
    second_group = best_group
    for group in tl.range(group_count, loop_unroll_factor=8):
        bound = tl.load(lower_bounds + group * group_stride + row, is_active, INFINITY)
        third = tl.minimum(third, tl.maximum(second, bound))
        second_group = tl.where(bound < best, best_group, tl.where(bound < second, group, second_group))
        second = tl.minimum(second, tl.maximum(best, bound))
        best_group = tl.where(bound < best, group, best_group)
        best = tl.minimum(best, bound)

    n_slots = tl.cdiv(group_count * CENTERS, SLOT_ALIGNMENT) * SLOT_ALIGNMENT
    slot = best_group * CENTERS + (best.to(tl.int32, bitcast=True) & CENTERS - 1)
    row_error = tl.load(row_stats + row * ROW_STATS_SIZE + ERROR, is_active, 0.0)
    dist = tl.where(is_active, best + 4 * MIN_UPPER_BOUND, 0.0) * (1 + 3 * POSITION_BITS_ERROR)
    sq_limit = dist * dist + 2 * (row_error + tl.load(center_stats + ERROR * n_slots + slot, is_active, 0.0))
    limit = tl.minimum(to_upper_bound(sq_limit), tl.load(upper_bounds + row, is_active, 0.0))
    # The minimum over the compared groups' second bounds. It is no tighter than needed, since that group is compared
    # again as soon as its own bound fails.
    within_group = to_lower_bound(tl.maximum(second_bits, 0).to(tl.float32, bitcast=True))
    is_ambiguous = is_active & (tl.minimum(second, within_group) <= limit)
    needs_search = is_active & (tl.minimum(third, within_group) <= limit)
    second_slot = second_group * CENTERS + (second.to(tl.int32, bitcast=True) & CENTERS - 1)
    runner_up = tl.load(slot_centers + second_slot, is_ambiguous & ~needs_search, -1)
    range_mask = 1 << best_group * CENTERS // range_size
    range_mask |= tl.where(second <= limit, 1 << second_group * CENTERS // range_size, 0)
    if tl.max((is_active & (third <= limit)).to(tl.int32)) > 0:
        for group in tl.range(group_count, loop_unroll_factor=8):
            bound = tl.load(lower_bounds + group * group_stride + row, needs_search, INFINITY)
            range_mask |= tl.where(bound <= limit, 1 << group * CENTERS // range_size, 0)
    threshold = sq_limit - tl.load(row_stats + row * ROW_STATS_SIZE + TERM, is_ambiguous, 0.0) + row_error
    append_ambiguous(ambiguous, status, is_ambiguous, row, runner_up, threshold, range_mask)
    tl.debug_barrier()  # the bounds may have been read in several layouts
    tl.store(labels + row, tl.load(slot_centers + slot, is_active, 0), is_active)
    tl.store(upper_bounds + row, limit, is_active)
    tl.store(lower_bounds + best_group * group_stride + row, within_group, is_active & ~is_ambiguous)
