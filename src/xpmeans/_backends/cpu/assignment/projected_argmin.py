"""Nearest-center search among many centers, most of which a lower bound from short codes prunes. See `projection`.

A row gets a score for every center. The int16 costs of a few centers with the lowest scores then give an upper bound on
its distance, and only the centers whose scores are within that bound get a cost too. Exact distances rerank near ties.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from xpmeans._backends.cpu.assignment.projection import (
    BIAS,
    BLOCK_ROWS,
    CODE_SQ_NORM,
    ENCODING_ERROR,
    HALF_SQ_NORM,
    SCORE_SHIFT,
    SCORE_STEP,
    EncodedCenters,
    allocate_encoded_block,
    encode_block,
)
from xpmeans._backends.cpu.assignment.quantization import (
    allocate_quantized_rows,
    count_words,
    multiply_add_words,
    multiply_words,
    quantize_rows,
)
from xpmeans._backends.cpu.assignment.tile_products import LANE_OFFSETS, TILE_HEIGHT, TILE_WIDTH, multiply_tile
from xpmeans._backends.cpu.compiler import HAS_VNNI, LANES, kernel
from xpmeans._backends.cpu.low_precision import (
    OUT_OF_RANGE,
    compute_cost_error,
    compute_lower_bound,
    compute_row_term,
    compute_upper_bound,
    is_out_of_range,
    sqrt_round_down,
    sqrt_round_up,
)
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import (
    NO_BOUNDS,
    NO_ROW_INDICES,
    DenseRows,
    compute_exact_sq_dist,
    get_stored_dtype,
    get_stored_index,
)
from xpmeans._backends.cpu.simd import F32, I16, I32, I64, CodeGenerator, Value, Variable, concat_values, simd_intrinsic
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._backends.scaling import ValueRangeError
from xpmeans._backends.types import Assignment, CenterGroups
from xpmeans._utils.array_api import Array

MAX_SCORE = 2**15 - 1  # also that of the padding, and of a center that has become a candidate
# The first candidates include the best center of each of this many subsets, and are about twice as many. Their upper
# bound leaves 1.3 times as many centers as the true distance does; that of the single best center leaves 3 times.
N_INITIAL_SUBSETS = 4
SCAN_WIDTH = 64  # the scores that are compared at a time
PANEL_CENTERS = 256  # their scores are scanned only if the minimum is within the threshold
PANEL_SHIFT = int(math.log2(PANEL_CENTERS // TILE_WIDTH))
BATCH_CENTERS = 4  # the candidates whose costs are computed together
EXACT_DISTANCE_WORK = 4  # in candidates
_X86_NARROW_INTRINSICS = {16: "llvm.x86.avx512.packssdw.512", 8: "llvm.x86.avx2.packssdw"}


class ProjectedArgminWorkspace(NamedTuple):
    """Per-thread scratch for a block of rows.

    quantized : `QuantizedRows` of the block.
    block : its `EncodedBlock`.
    scores : (BLOCK_ROWS, padded n_positions) int16.
    min_scores : (n_panels, BLOCK_ROWS * TILE_WIDTH) int16, for each row the lane-wise minima of a panel's `scores`.
    panels : (n_panels + 1,) int64, the panels that may hold new candidates.
    masks : (2, padded n_positions / SCAN_WIDTH + 1) int64: bitmasks of new candidates, and the first position of each.
    candidates : (n_positions + BATCH_CENTERS,) int32, of one row.
    costs : (n_positions + BATCH_CENTERS,) float32, of the candidates.
    group_bounds : (n_positions + LANES,) float32, one row's lower bounds.
    total_candidates : (1,) int64, the count over all rows so far, plus EXACT_DISTANCE_WORK for each exact distance.
    """

    quantized: Any
    block: Any
    scores: Any
    min_scores: Any
    panels: Any
    masks: Any
    candidates: Any
    costs: Any
    group_bounds: Any
    total_candidates: Any


def allocate_workspace(n_positions: int, n_features: int) -> ProjectedArgminWorkspace:
    """Allocate a `ProjectedArgminWorkspace`."""
    n_panels = -(-n_positions // PANEL_CENTERS)
    # An odd number of cache lines spreads the rows over the cache sets.
    scores = allocate_aligned((BLOCK_ROWS, n_panels * PANEL_CENTERS + 32), np.int16)
    scores.fill(MAX_SCORE)
    return ProjectedArgminWorkspace(
        quantized=allocate_quantized_rows(BLOCK_ROWS, count_words(n_features, LANES)),
        block=allocate_encoded_block(),
        scores=scores,
        min_scores=allocate_aligned((n_panels, BLOCK_ROWS * TILE_WIDTH), np.int16),
        panels=np.empty(n_panels + 1, np.int64),
        masks=np.empty((2, n_panels * PANEL_CENTERS // SCAN_WIDTH + 1), np.int64),
        candidates=np.empty(n_positions + BATCH_CENTERS, np.int32),
        costs=np.empty(n_positions + BATCH_CENTERS, np.float32),
        group_bounds=np.empty(n_positions + LANES, np.float32),
        total_candidates=np.zeros(1, np.int64),
    )


@simd_intrinsic()
def _compute_scores(
    code: CodeGenerator,
    packed: EncodedCenters,
    part: Value,
    workspace: ProjectedArgminWorkspace,
    rows: DenseRows,
    next_row: Value,
) -> None:
    """Score one of BLOCK_ROWS parts of the centers while prefetching `next_row`. This is the hot loop."""
    n_tiles = packed.code_tiles.shape[0]
    start, stop = ((n_tiles * index) >> int(math.log2(BLOCK_ROWS)) for index in (part, part + 1))
    min_scores = workspace.min_scores.with_row_length(BLOCK_ROWS * TILE_WIDTH)
    next_row = get_stored_index(rows, next_row)
    values_per_line = 64 // get_stored_dtype(rows.X).itemsize
    prefetched_column = Variable(code.constant(0, I64))
    ones = code.constant(1, I16, 2 * LANES).bitcast_lanes(I32)
    with code.loop(start, stop) as tile:
        with code.if_then(prefetched_column.value < rows.X.shape[1]):
            for line in range(8):
                rows.X.prefetch(next_row, prefetched_column.value + line * values_per_line)
            prefetched_column.value += 8 * values_per_line
        panel = tile >> PANEL_SHIFT
        with code.if_then(tile.equals(panel << PANEL_SHIFT)):
            min_scores.store(code.constant(MAX_SCORE, I16, BLOCK_ROWS * TILE_WIDTH), panel, 0)
        with code.loop(0, BLOCK_ROWS, TILE_HEIGHT) as slot:

            def load_terms(field: int) -> list[Value]:
                return [packed.terms.load(tile, field, offset, lanes=LANES) for offset in LANE_OFFSETS]

            if HAS_VNNI:
                initial = list(map(Value.__add__, load_terms(BIAS), load_terms(HALF_SQ_NORM), strict=True))
            else:
                initial = [bias.bitcast_lanes(I16) for bias in load_terms(BIAS)]
            for i, sums in enumerate(
                multiply_tile(code, workspace.block.codes, slot, packed.code_tiles, tile, initial)
            ):
                low, high = (
                    (total if HAS_VNNI else multiply_words(total.bitcast_lanes(I32), ones) + half_sq_norm)
                    >> SCORE_SHIFT
                    for total, half_sq_norm in zip(sums, load_terms(HALF_SQ_NORM), strict=True)
                )
                scores = low.call_function(_X86_NARROW_INTRINSICS[LANES], ir.VectorType(I16, TILE_WIDTH), high)
                workspace.scores.store(scores, slot + i, tile * TILE_WIDTH)
                index = panel, (slot + i) * TILE_WIDTH
                min_scores.store(min_scores.load(*index, lanes=TILE_WIDTH).min(scores), *index)


@simd_intrinsic(types.intp)
def _get_initial_threshold(code: CodeGenerator, workspace: ProjectedArgminWorkspace, slot: Value) -> Value:
    """Return a score that only a few centers reach for the row in `slot`."""
    minima = Variable(code.constant(MAX_SCORE, I16, TILE_WIDTH))
    with code.loop(0, workspace.min_scores.shape[0]) as panel:
        minima.value = minima.value.min(workspace.min_scores.load(panel, slot * TILE_WIDTH, lanes=TILE_WIDTH))
    return minima.value.reduce_to(N_INITIAL_SUBSETS, Value.min).reduce_to(1, Value.max)[0].min(MAX_SCORE - 1).to(I64)


@simd_intrinsic(types.intp)
def _compute_threshold(
    code: CodeGenerator, packed: EncodedCenters, workspace: ProjectedArgminWorkspace, slot: Value, sq_dist: Value
) -> Value:
    """Return the highest score that a center within the squared distance `sq_dist` of the row in `slot` can have."""
    sq_norm, error = (workspace.block.stats.load(slot, field) for field in (CODE_SQ_NORM, ENCODING_ERROR))
    code_distance = sqrt_round_up(sq_dist).fma(packed.projection.scale, error + packed.max_error).min(1024.0)
    # Truncation lowers the score by less than 1, and so does rounding.
    return (
        ((code_distance * code_distance - sq_norm).fma(0.5 / SCORE_STEP, 2.0))
        .to_integer()
        .max(-MAX_SCORE)
        .min(MAX_SCORE)
    )


@simd_intrinsic()
def _bound_pruned_centers(
    code: CodeGenerator,
    packed: EncodedCenters,
    workspace: ProjectedArgminWorkspace,
    slot: Value,
    n_groups: Value,
    n_members: Value,
) -> None:
    """Fill `group_bounds` with the lower bounds of the row in `slot` on its distances to the pruned centers.

    Each group has `n_members` positions; a single group has that many vectors of them.
    """
    sq_norm, error = (workspace.block.stats.load(slot, field) for field in (CODE_SQ_NORM, ENCODING_ERROR))
    inverse_scale = code.constant(1, F32) / packed.projection.scale
    is_single = n_groups.equals(1)
    stride = is_single.where(code.constant(LANES, I64), n_groups)  # a single group fills the lanes with its members
    with code.loop(0, stride, LANES) as group:
        minima = Variable(code.constant(MAX_SCORE, I16, LANES))
        with code.loop(0, n_members) as member:
            minima.value = minima.value.min(workspace.scores.load(slot, member * stride + group, lanes=LANES))
        with code.if_then(is_single):
            minima.value = minima.value.reduce_to(1, Value.min).repeat(LANES)
        code_distances = sqrt_round_down(minima.value.to(F32).fma(2.0 * SCORE_STEP, sq_norm))
        workspace.group_bounds.store((code_distances - (error + packed.max_error)).max(0.0) * inverse_scale, group)


@simd_intrinsic(types.intp)
def _append_candidates(
    code: CodeGenerator,
    packed: EncodedCenters,
    workspace: ProjectedArgminWorkspace,
    slot: Value,
    threshold: Value,
    n_candidates: Value,
) -> Value:
    """Append the centers whose score is at most `threshold`, and return the new number of candidates."""
    n_panels, n_masks = (Variable(code.constant(0, I64)) for _ in range(2))
    total = Variable(n_candidates)
    # Which centers qualify is unpredictable, so list the nonzero masks without branching and expand them afterward.
    with code.loop(0, workspace.min_scores.shape[0]) as panel:
        minima = workspace.min_scores.load(panel, slot * TILE_WIDTH, lanes=TILE_WIDTH)
        workspace.panels.append_indices(n_panels, panel, (minima <= threshold.to(I16)).to_bitmask().not_equals(0))
    with code.loop(0, n_panels.value) as panel_index:
        panel_start = workspace.panels.load(panel_index) * PANEL_CENTERS
        for first in (panel_start + offset for offset in range(0, PANEL_CENTERS, SCAN_WIDTH)):
            mask = (workspace.scores.load(slot, first, lanes=SCAN_WIDTH) <= threshold.to(I16)).to_bitmask()
            workspace.masks.store(mask, 0, n_masks.value)
            workspace.masks.store(first, 1, n_masks.value)
            n_masks.value += mask.not_equals(0).to(I64, signed=False)
            total.value += mask.call_intrinsic("ctpop")
    index = Variable(code.constant(0, I64))
    with code.loop(n_candidates, total.value) as count:
        mask = workspace.masks.load(0, index.value)
        remaining = mask & (mask - 1)
        position = workspace.masks.load(1, index.value) + (mask - remaining - 1).call_intrinsic("ctpop")
        center = packed.center_indices.load(position)
        workspace.candidates.store(center.repeat(BATCH_CENTERS), count)  # pads the last batch
        workspace.scores.store(code.constant(MAX_SCORE, I16), slot, position)
        workspace.masks.store(remaining, 0, index.value)
        index.value += remaining.equals(0).to(I64, signed=False)
        for word in range(0, 64, 16):
            packed.quantized.words.prefetch(center, word)
    return total.value


@simd_intrinsic(types.float32)
def _compute_candidate_costs(
    code: CodeGenerator,
    transform: ApproxTransform,
    packed: EncodedCenters,
    workspace: ProjectedArgminWorkspace,
    slot: Value,
    start: Value,
    stop: Value,
) -> Value:
    """Compute the costs of candidates `start:stop`, and return an upper bound on the lowest squared distance."""
    rows, centers = workspace.quantized, packed.quantized
    row_sq_norm = rows.sq_norms.load(slot)
    min_upper = Variable(code.constant(math.inf, F32, BATCH_CENTERS))
    with code.loop(start, stop, BATCH_CENTERS) as first:
        batch = workspace.candidates.load(first, lanes=BATCH_CENTERS)
        indices = [workspace.candidates.load(first + i) for i in range(BATCH_CENTERS)]
        sums = [Variable(code.constant(0, I32, LANES)) for _ in indices]
        with code.loop(0, rows.words.shape[1], LANES) as word:
            row_words = rows.words.load(slot, word, lanes=LANES)
            for total, center in zip(sums, indices, strict=True):
                total.value = multiply_add_words(total.value, row_words, centers.words.load(center, word, lanes=LANES))
        products = concat_values([total.value for total in sums]).reduce_groups(Value.__add__, BATCH_CENTERS, LANES)
        sq_norms = centers.sq_norms.gather(batch)
        costs = (products.to(F32) * centers.scales.gather(batch)).fma(
            rows.scales.load(slot) * -2.0, sq_norms - sq_norms * transform.relative_error
        ) + compute_row_term(transform, row_sq_norm)
        workspace.costs.store(costs, first)
        min_upper.value = min_upper.value.min(costs + compute_cost_error(transform, row_sq_norm, sq_norms))
    return min_upper.value.reduce_to(1, Value.min)[0]


@kernel
def _assign_rows(
    rows: DenseRows,
    transform: ApproxTransform,
    packed: EncodedCenters,
    start: int,
    count: int,
    row_indices: Array,
    labels: Array,
    upper: Array,
    lower: Array,
    group_indices: Array,
    workspace: ProjectedArgminWorkspace,
) -> int:
    """Assign `count` rows to their exact nearest centers. Return the number of rows with a tie, or `OUT_OF_RANGE`.

    transform : from `add_quantization_error`.
    row_indices : (count,) int32, relative to `start`; or empty for consecutive rows from `start`.
    labels : (n_samples,) int32, output.
    upper : (n_samples,) float32 distance bounds, output; or empty if no bounds are kept.
    lower : (n_groups, n_samples) float32 distance bounds, output if `upper` is not empty.
    group_indices : (n_clusters,) int32, the group of each center; or empty for a single group.
    """
    candidates, costs = workspace.candidates, workspace.costs
    group_bounds = workspace.group_bounds
    n_members = -(-len(packed.center_indices) // (len(lower) if len(lower) > 1 else LANES))
    n_ties = 0
    for offset in range(0, count, BLOCK_ROWS):
        for slot in range(BLOCK_ROWS):
            index = min(offset + slot, count - 1)
            row = start + (row_indices[index] if len(row_indices) else index)
            quantize_rows(rows, transform, row, np.intp(1), row_indices[:0], workspace.quantized, row - slot)
            if is_out_of_range(workspace.quantized.sq_norms[slot]):
                return OUT_OF_RANGE
        encode_block(transform.relative_error, packed.projection, workspace.quantized, workspace.block)
        for part in range(BLOCK_ROWS):
            index = min(offset + BLOCK_ROWS + part, count - 1)
            _compute_scores(packed, part, workspace, rows, start + (row_indices[index] if len(row_indices) else index))
        for slot in range(min(BLOCK_ROWS, count - offset)):
            row = start + (row_indices[offset + slot] if len(row_indices) else offset + slot)
            best = np.float32(np.inf)
            n_candidates = 0
            scanned_threshold = -MAX_SCORE - 2
            threshold = _get_initial_threshold(workspace, slot)
            while scanned_threshold < threshold:  # at most twice, because `best` only decreases
                first = n_candidates
                if threshold < MAX_SCORE:
                    n_candidates = _append_candidates(packed, workspace, slot, threshold, first)
                else:  # the row is too far from the centers for the scores to prune any
                    first, n_candidates = 0, len(packed.centers)
                    for i in range(len(candidates)):
                        candidates[i] = min(i, n_candidates - 1)
                best = min(best, _compute_candidate_costs(transform, packed, workspace, slot, first, n_candidates))
                scanned_threshold, threshold = threshold, _compute_threshold(packed, workspace, slot, best)
            n_finalists = label = 0
            for i in range(n_candidates):
                n_finalists += costs[i] <= best
                label += candidates[i] * (costs[i] <= best)
            min_sq_dist = second_sq_dist = np.inf
            for i in range(n_candidates if n_finalists > 1 else 0):
                if costs[i] <= best:
                    sq_dist = compute_exact_sq_dist(rows, row, packed.centers, candidates[i])
                    second_sq_dist = min(second_sq_dist, max(min_sq_dist, sq_dist))
                    if sq_dist < min_sq_dist or (sq_dist == min_sq_dist and candidates[i] < label):
                        label, min_sq_dist = candidates[i], sq_dist
            n_ties += n_finalists > 1 and min_sq_dist == second_sq_dist
            workspace.total_candidates[0] += n_candidates + EXACT_DISTANCE_WORK * (n_finalists - 1)
            labels[row] = label
            if len(upper):
                upper[row] = compute_upper_bound(best)
                _bound_pruned_centers(packed, workspace, slot, len(lower), n_members)
                for i in range(n_candidates):
                    group = group_indices[candidates[i]] if len(group_indices) else 0
                    bound = np.float32(np.inf) if candidates[i] == label else compute_lower_bound(costs[i])
                    group_bounds[group] = min(group_bounds[group], bound)
                for group in range(len(lower)):
                    lower[group, row] = group_bounds[group]
    return n_ties


def assign_labels(
    rows: DenseRows,
    transform: ApproxTransform,
    packed: EncodedCenters,
    groups: CenterGroups | None,
    row_arguments: tuple[int, int, Array],
    state: Assignment,
    workspace: ProjectedArgminWorkspace,
) -> bool:
    """Write exact labels and any bounds to `state`, and return whether any row had a tie.

    `row_arguments` are the `start`, `count` and `row_indices` of `_assign_rows`. Raises `ValueRangeError`.
    """
    bounds = (NO_BOUNDS, NO_BOUNDS[None]) if state.lower_bounds is None else (state.upper_bounds, state.lower_bounds)
    group_indices = NO_ROW_INDICES if groups is None else groups.group_indices
    n_ties = _assign_rows(rows, transform, packed, *row_arguments, state.labels, *bounds, group_indices, workspace)
    if n_ties == OUT_OF_RANGE:
        raise ValueRangeError
    return n_ties > 0
