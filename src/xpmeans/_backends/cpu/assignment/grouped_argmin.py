"""Nearest-center search over only the center groups that a row's lower bounds cannot prune (Yinyang and Elkan).

The SIMD lanes hold the centers of a group, a few features each, so any eight rows fill a tile. For most groups a row
only gets a new lower bound; a center that may be closer than the assigned one is compared with it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.quantization import QuantizedRows, make_accumulator, multiply_words
from xpmeans._backends.cpu.assignment.quantized_bounds import (
    SCALE,
    SQ_NORM,
    bound_distance_above,
    bound_distance_below,
    compute_distance_above,
    compute_distance_below,
    compute_max_cost,
)
from xpmeans._backends.cpu.compiler import LANES, inline_function, kernel
from xpmeans._backends.cpu.low_precision import compute_lower_bound, compute_row_term, compute_upper_bound
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import DenseRows, compute_exact_sq_dist
from xpmeans._backends.cpu.simd import F32, I64, Buffer, CodeGenerator, Value, Variable, concat_values, simd_intrinsic
from xpmeans._utils.array_api import Array

# Eight independent accumulators saturate two multiply-add units, and their row addresses still fit in registers.
BATCH_ROWS = 8
# A block of rows stays in the L2 cache while all groups are processed.
BLOCK_BYTES = 3 * 2**17
MAX_BLOCK_ROWS = 1024
PREFETCH_WORDS = 256
ROW_TERM, LOWER, UPPER = range(2, 5)


class GroupedCenters(NamedTuple):
    """Quantized centers, by index and in tiles. A position is an index into the flattened `members`.

    centers, words, terms, error, sq_bound_scale : as in `Int16Centers`.
    tiles : (n_tiles, n_steps, LANES) int32; in one step, each center of a tile has LANES / width words.
    tile_terms : (2, n_positions) float32, `terms` by position. Padding has infinite cost.
    members : (n_groups, group_size) int32 center indices.
    group_indices : (n_clusters,) int32 group indices.
    """

    centers: Any
    words: Any
    terms: Any
    error: Any
    sq_bound_scale: Any
    tiles: Any
    tile_terms: Any
    members: Any
    group_of: Any


class GroupedArgminWorkspace(NamedTuple):
    """Per-thread scratch for a block of consecutive rows. A slot is a row's offset in the block.

    stats : (5, n_slots) float32: the row's SQ_NORM, SCALE and ROW_TERM; the LOWER and UPPER bounds on the distance
        to its assigned center.
    exact_sq_dist : (n_slots,) float64, to the assigned center; -1 until it is needed.
    active_slots : (n_slots + 2 * BATCH_ROWS,) int32, the rows for which the current group is not pruned.
    costs : (tiles_per_group, BATCH_ROWS, width) float32, of the last batch, without the ROW_TERM.
    tile_lanes : a tuple whose length is the tile width, which makes the width a compile-time constant.
    """

    stats: Any
    exact_sq_dist: Any
    active_slots: Any
    costs: Any
    tile_lanes: Any


def count_block_rows(n_features: int) -> int:
    """Return the number of rows in a block: about `BLOCK_BYTES` of int16 features."""
    return min(MAX_BLOCK_ROWS, max(16, BLOCK_BYTES // (2 * n_features) // 16 * 16))


def allocate_workspace(n_features: int, group_size: int) -> GroupedArgminWorkspace:
    """Allocate a `GroupedArgminWorkspace` for groups of `group_size` centers."""
    n_slots = count_block_rows(n_features)
    width = min(group_size, LANES)
    active_slots = np.zeros(n_slots + 2 * BATCH_ROWS, np.int32)
    costs = allocate_aligned((group_size // width, BATCH_ROWS, width))
    return GroupedArgminWorkspace(allocate_aligned((5, n_slots)), np.empty(n_slots), active_slots, costs, (0,) * width)


@simd_intrinsic(types.float32)
def _compute_assigned_dot(
    code: CodeGenerator, row_words: Buffer, row: Value, next_row: Value, center_words: Buffer, label: Value
) -> Value:
    """Return the integer dot product of `row` and center `label`, while prefetching `next_row`."""
    sums = {lanes: make_accumulator(code, lanes) for lanes in (LANES, min(LANES, 8))}

    def accumulate(word: Value, lanes: Any) -> None:
        if lanes:  # rows are padded to whole vectors
            row_words.prefetch(next_row, word)
            sums[lanes].value += multiply_words(
                row_words.load(row, word, lanes=lanes), center_words.load(label, word, lanes=lanes)
            )

    code.vector_loop(row_words.shape[1].min(center_words.shape[1]), tuple(sums), accumulate)
    narrowest = sums[min(sums)].value
    return (narrowest + sums[LANES].value.reduce_to(narrowest.lanes) if LANES > 8 else narrowest).sum().to(F32)


@simd_intrinsic()
def _compute_assigned_costs(
    code: CodeGenerator,
    centers: GroupedCenters,
    quantized: QuantizedRows,
    first: Value,
    workspace: GroupedArgminWorkspace,
    n_slots: Value,
) -> None:
    """Complete `workspace.stats` for `n_slots` rows, and tighten their UPPER bounds.

    On entry, ROW_TERM holds the assigned center's squared norm and LOWER its scaled dot product with the row.
    """
    with code.loop(0, n_slots, LANES) as slot:
        sq_norm, scale = (
            array.load(first + slot, lanes=LANES) for array in (quantized.rounded_sq_norms, quantized.scales)
        )
        center_sq_norm, product, upper_bound = (
            workspace.stats.load(field, slot, lanes=LANES) for field in (ROW_TERM, LOWER, UPPER)
        )
        row_term = compute_row_term(centers.error, sq_norm)
        cost = product.fma(scale, center_sq_norm) + row_term
        lower_bound = bound_distance_below(centers.error, cost, scale)
        upper_bound = upper_bound.min(bound_distance_above(centers.error, cost, sq_norm, scale))
        for field, value in enumerate((sq_norm, scale, row_term, lower_bound, upper_bound)):
            workspace.stats.store(value, field, slot)


@simd_intrinsic(types.intp)
def _find_active_slots(
    code: CodeGenerator, lower: Buffer, group: Value, first: Value, n_slots: Value, workspace: GroupedArgminWorkspace
) -> Value:
    """List the slots whose lower bound for `group` does not exceed their UPPER bound, and return their number."""
    count = Variable(code.constant(0, I64))

    def append_active(slot: Value, lanes: int | None) -> None:
        lower.prefetch(group + 2, first + slot)
        bound = lower.load(group, first + slot, lanes=lanes)
        upper_bound = workspace.stats.load(UPPER, slot, lanes=lanes)
        workspace.active_slots.append_indices(count, slot, bound <= upper_bound)

    code.vector_loop(n_slots, (16,), append_active)
    # A partial last batch repeats its last row.
    workspace.active_slots.store(workspace.active_slots.load((count.value - 1).max(0)).repeat(BATCH_ROWS), count.value)
    return count.value


@simd_intrinsic(types.intp)
def _update_group_bounds(
    code: CodeGenerator,
    row_words: Buffer,
    centers: GroupedCenters,
    group: Value,
    labels: Buffer,
    lower: Buffer,
    workspace: GroupedArgminWorkspace,
    batch_start: Value,
) -> Value:
    """Recompute the lower bounds for `group` of one batch of active rows.

    `row_words`, `labels` and `lower` (this group's bounds) all start at slot 0. Return a bitmask of the rows for which
    the group may hold a closer center.
    """
    width = len(workspace.tile_lanes)
    words_per_step = LANES // width
    n_tiles = workspace.costs.shape[0]
    slots = [workspace.active_slots.load(batch_start + i).to(I64) for i in range(BATCH_ROWS)]
    assigned = concat_values([labels.load(slot).repeat(width) for slot in slots])
    scales = concat_values([workspace.stats.load(SCALE, slot).repeat(width) for slot in slots])
    min_costs = Variable(code.constant(math.inf, F32, BATCH_ROWS * width))
    with code.loop(0, n_tiles) as tile:
        center_tile = group * n_tiles + tile
        sums = [make_accumulator(code, LANES) for _ in slots]
        with code.loop(0, centers.tiles.shape[1]) as step:
            words = centers.tiles.load(center_tile, step, 0, lanes=LANES)
            for slot, total in zip(slots, sums, strict=True):
                total.value += multiply_words(
                    words, row_words.load(slot, step * words_per_step, lanes=words_per_step).repeat(width)
                )
        sq_norm, scale = (
            centers.tile_terms.load(i, center_tile * width, lanes=width).repeat(BATCH_ROWS) for i in (SQ_NORM, SCALE)
        )
        product = (
            concat_values([total.value for total in sums])
            .reduce_groups(Value.__add__, BATCH_ROWS * width, LANES)
            .to(F32)
        )
        is_assigned = centers.members.load(group, tile * width, lanes=width).repeat(BATCH_ROWS).equals(assigned)
        costs = is_assigned.where(code.constant(math.inf, F32), (product * scale).fma(scales, sq_norm))
        workspace.costs.store(costs, tile, 0, 0)
        min_costs.value = min_costs.value.min(costs)
    terms, row_scales, upper_bound = (
        concat_values([workspace.stats.load(field, slot) for slot in slots]) for field in (ROW_TERM, SCALE, UPPER)
    )
    min_cost = min_costs.value.reduce_groups(Value.min, BATCH_ROWS, LANES) + terms
    bounds = bound_distance_below(centers.error, min_cost, row_scales)
    for i, slot in enumerate(slots):
        lower.store(bounds[i], slot)
    return (bounds <= upper_bound).to_bitmask()


@inline_function
def _rerank_group(
    rows: DenseRows,
    centers: GroupedCenters,
    group: int,
    labels: Array,
    lower: Array,
    row: int,
    workspace: GroupedArgminWorkspace,
    active_index: int,
) -> bool:
    """Compare each candidate center of `group` with the assigned center of `row`. Return whether two were tied.

    The farther center of each comparison updates the lower bound of its own group.
    """
    width = len(workspace.tile_lanes)
    stats = workspace.stats
    slot = np.uint32(workspace.active_slots[active_index])
    has_tie = False
    lower[group, row] = np.inf
    min_rejected_cost = np.float32(np.inf)
    error, scale = centers.error, stats[SCALE, slot]
    max_cost = compute_max_cost(error, stats[UPPER, slot], scale)
    for member in range(centers.members.shape[1]):
        cost = workspace.costs[member // width, active_index % BATCH_ROWS, member % width] + stats[ROW_TERM, slot]
        if cost > max_cost:
            min_rejected_cost = min(min_rejected_cost, cost)
            continue
        center = centers.members[group, member]
        assigned = labels[row]
        lower_bound = compute_distance_below(error, cost, scale)
        upper_bound = compute_distance_above(error, cost, stats[SQ_NORM, slot], scale)
        is_closer = upper_bound < stats[LOWER, slot]
        sq_dist = -1.0
        if not is_closer and lower_bound <= stats[UPPER, slot]:
            if workspace.exact_sq_dist[slot] < 0:
                workspace.exact_sq_dist[slot] = compute_exact_sq_dist(rows, row, centers.centers, assigned)
                stats[LOWER, slot] = compute_lower_bound(workspace.exact_sq_dist[slot] * centers.sq_bound_scale)
                stats[UPPER, slot] = compute_upper_bound(workspace.exact_sq_dist[slot] * centers.sq_bound_scale)
            sq_dist = compute_exact_sq_dist(rows, row, centers.centers, center)
            has_tie |= sq_dist == workspace.exact_sq_dist[slot]
            is_closer = sq_dist < workspace.exact_sq_dist[slot] or (
                sq_dist == workspace.exact_sq_dist[slot] and center < assigned
            )
            lower_bound = compute_lower_bound(sq_dist * centers.sq_bound_scale)
            upper_bound = compute_upper_bound(sq_dist * centers.sq_bound_scale)
        if is_closer:
            labels[row], workspace.exact_sq_dist[slot], center = center, sq_dist, assigned
            stats[LOWER, slot], stats[UPPER, slot], lower_bound = lower_bound, upper_bound, stats[LOWER, slot]
            max_cost = compute_max_cost(error, upper_bound, scale)
        lower[centers.group_of[center], row] = min(lower[centers.group_of[center], row], lower_bound)
    lower[group, row] = min(lower[group, row], compute_distance_below(error, min_rejected_cost, scale))
    return has_tie


@kernel
def assign_labels(
    rows: DenseRows,
    quantized: QuantizedRows,
    base_row: int,
    centers: GroupedCenters,
    start: int,
    row_indices: Array,
    labels: Array,
    upper: Array,
    lower: Array,
    workspace: GroupedArgminWorkspace,
) -> bool:
    """Reassign rows whose bounds are valid for `centers`, and tighten the bounds. Return whether any row had a tie.

    quantized : the quantized rows, starting at row `base_row`.
    row_indices : (n_active,) ascending int32, relative to `start`.
    labels : (n_samples,) int32, updated in place.
    upper : (n_samples,) float32, updated in place.
    lower : (n_groups, n_samples) float32, updated in place.
    """
    stats = workspace.stats
    end = 0
    lookahead = 1 + PREFETCH_WORDS // quantized.words.shape[1]
    has_tie = False
    while end < len(row_indices):
        begin = end
        first = start + row_indices[end]
        n_slots = 0
        for slot in range(len(workspace.exact_sq_dist)):
            stats[ROW_TERM, slot] = stats[LOWER, slot] = 0
            stats[UPPER, slot], workspace.exact_sq_dist[slot] = -np.inf, -1
        while end < len(row_indices) and row_indices[end] - row_indices[begin] < len(workspace.exact_sq_dist):
            row = start + row_indices[end]
            next_row = start + row_indices[min(end + lookahead, len(row_indices) - 1)]
            label = np.uint32(labels[np.uintp(row)])
            row_slot = np.uintp(row - first)
            product = _compute_assigned_dot(quantized.words, row - base_row, next_row - base_row, centers.words, label)
            stats[ROW_TERM, row_slot], stats[LOWER, row_slot] = (
                centers.terms[SQ_NORM, label],
                centers.terms[SCALE, label] * product,
            )
            stats[UPPER, row_slot] = upper[np.uintp(row)]
            end = end + 1
            n_slots = row - first + 1
        _compute_assigned_costs(centers, quantized, first - base_row, workspace, n_slots)
        row_words = quantized.words[first - base_row :]
        for group in range(len(lower)):
            count = _find_active_slots(lower, group, first, n_slots, workspace)
            for batch_start in range(0, count, BATCH_ROWS):
                candidate_mask = _update_group_bounds(
                    row_words, centers, group, labels[first:], lower[group, first:], workspace, batch_start
                )
                for i in range(min(BATCH_ROWS, count - batch_start) if candidate_mask else 0):
                    if candidate_mask >> i & 1:
                        row = first + workspace.active_slots[batch_start + i]
                        has_tie |= _rerank_group(rows, centers, group, labels, lower, row, workspace, batch_start + i)
        for i in range(begin, end):
            upper[np.uintp(start + row_indices[i])] = stats[UPPER, np.uintp(row_indices[i] - row_indices[begin])]
    return has_tie
