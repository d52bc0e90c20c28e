"""The kernels of greedy k-means++.

A row's *candidate mask* is a byte with bit `candidate % 8` set if that candidate may be closer than the row's nearest
center.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.fused_argmin import SQ_NORM, ArgminWorkspace, compute_tile_costs, load_tile
from xpmeans._backends.cpu.assignment.packing import PackedCenters
from xpmeans._backends.cpu.compiler import TILE_CENTERS, TILE_ROWS, kernel, reduction_kernel
from xpmeans._backends.cpu.low_precision import bound_center_sq_norm, compute_cost_error, compute_row_term
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import DenseRows, compute_exact_sq_dist, prefetch_row
from xpmeans._backends.cpu.simd import (
    F32,
    F64,
    I8,
    I32,
    I64,
    Buffer,
    CodeGenerator,
    Value,
    Variable,
    concat_values,
    simd_intrinsic,
)
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._backends.types import SAMPLING_BLOCK_ROWS
from xpmeans._utils.array_api import Array


class GainWorkspace(NamedTuple):
    """Per-thread scratch for a tile of rows.

    sq_dist : (TILE_ROWS,) float32, in bound units.
    weights : (TILE_ROWS,) float32.
    candidate_masks : (TILE_ROWS,) uint8.
    gains : (n_padded_candidates, 8) float64 partial sums, in bound units.
    """

    sq_dist: Any
    weights: Any
    candidate_masks: Any
    gains: Any


def allocate_workspace(n_padded_candidates: int) -> GainWorkspace:
    """Allocate a `GainWorkspace` for the candidates, including the padding of their last tile."""
    candidate_masks = np.empty(TILE_ROWS, np.uint8)
    return GainWorkspace(
        allocate_aligned((TILE_ROWS,)),
        allocate_aligned((TILE_ROWS,)),
        candidate_masks,
        allocate_aligned((n_padded_candidates, 8), np.float64),
    )


@simd_intrinsic()
def _load_row_fields(
    code: CodeGenerator,
    sq_dist: Buffer,
    weights: Buffer,
    transform: ApproxTransform,
    first: Value,
    n_rows: Value,
    argmin_workspace: ArgminWorkspace,
    workspace: GainWorkspace,
) -> None:
    """Load the indices, distances and weights of `n_rows` rows from `first`. The padding gets a weight of zero."""
    slots = concat_values([code.constant(slot, I64) for slot in range(TILE_ROWS)])
    argmin_workspace.row_indices.store(slots.min(n_rows - 1) + first, 0)
    workspace.weights.store((slots < n_rows).where(code.constant(1, F32), 0.0), 0)
    workspace.sq_dist.store(code.constant(0, F32, TILE_ROWS), 0)

    def load_fields(slot: Value, lanes: int | None) -> None:
        workspace.sq_dist.store((sq_dist.load(first + slot, lanes=lanes) * transform.sq_bound_scale).to(F32), slot)
        with code.if_then(weights.shape[0].not_equals(0)):
            workspace.weights.store(weights.load(first + slot, lanes=lanes).to(F32), slot)

    code.vector_loop(n_rows, (TILE_ROWS,), load_fields)


@simd_intrinsic()
def _store_masks(
    code: CodeGenerator, workspace: GainWorkspace, first: Value, n_rows: Value, candidate_masks: Buffer
) -> None:
    """Copy the candidate masks of a tile to those of `n_rows` rows from `first`."""
    code.vector_loop(
        n_rows,
        (TILE_ROWS,),
        lambda slot, lanes: candidate_masks.store(workspace.candidate_masks.load(slot, lanes=lanes), first + slot),
    )


@simd_intrinsic(types.intp)
def _accumulate_tile_gains(
    code: CodeGenerator,
    transform: ApproxTransform,
    packed: PackedCenters,
    argmin_workspace: ArgminWorkspace,
    workspace: GainWorkspace,
) -> Value:
    """Accumulate the gains of the first tile of rows. Return a bitmask of the rows left out as too imprecise."""
    sq_norm = argmin_workspace.stats.load(SQ_NORM, 0, lanes=TILE_ROWS)
    sq_dist = workspace.sq_dist.load(0, lanes=TILE_ROWS)
    weights = workspace.weights.load(0, lanes=TILE_ROWS)
    is_precise = compute_cost_error(transform, sq_norm, bound_center_sq_norm(sq_norm, sq_dist)) < sq_dist * 0.02
    weights = is_precise.where(weights, 0.0)
    threshold = sq_dist - compute_row_term(transform, sq_norm)
    candidate_masks = Variable(code.constant(0, I32, TILE_ROWS))
    with code.loop(0, packed.tiles.shape[0]) as center_tile:
        for center_offset, cost in enumerate(
            compute_tile_costs(code, packed, center_tile, argmin_workspace, code.constant(0, I32))
        ):
            candidate = center_tile * TILE_CENTERS + center_offset
            bit = code.constant(1, I32) << (candidate & 7).to(I32)
            candidate_masks.value = (cost <= threshold).where(candidate_masks.value | bit, candidate_masks.value)
            gains = ((threshold - cost).max(0.0) * weights).reduce_to(8)
            workspace.gains.store(workspace.gains.load(candidate, 0, lanes=8) + gains.to(F64), candidate, 0)
    workspace.candidate_masks.store(candidate_masks.value.to(I8), 0)
    return (is_precise.equals(0) & candidate_masks.value.not_equals(0)).to_bitmask()


@kernel
def compute_candidate_gains(
    rows: DenseRows,
    weights: Array,
    transform: ApproxTransform,
    packed: PackedCenters,
    start: int,
    stop: int,
    sq_dist: Array,
    candidate_masks: Array,
    argmin_workspace: ArgminWorkspace,
    workspace: GainWorkspace,
    gains: Array,
) -> None:
    """Add to `gains` how much each candidate in `packed` would reduce the potential of rows `start:stop`.

    weights : (n_samples,) float64; or empty for unit weights.
    sq_dist : (n_samples,) float64, to the nearest chosen center.
    candidate_masks : (n_samples,) uint8, output.
    gains : (n_candidates,) float64, updated in place.
    """
    for candidate in range(len(workspace.gains)):
        for lane in range(8):
            workspace.gains[candidate, lane] = 0
    for first in range(start, stop, TILE_ROWS):
        n_rows = min(TILE_ROWS, stop - first)
        _load_row_fields(sq_dist, weights, transform, first, n_rows, argmin_workspace, workspace)
        load_tile(rows, transform, argmin_workspace, 0)
        imprecise_mask = _accumulate_tile_gains(transform, packed, argmin_workspace, workspace)
        _store_masks(workspace, first, n_rows, candidate_masks)
        for slot in range(n_rows if imprecise_mask else 0):
            row = first + slot
            if imprecise_mask >> slot & 1 and sq_dist[row] > 0:
                for candidate in range(len(gains)):
                    if candidate_masks[row] >> (candidate & 7) & 1:
                        reduction = sq_dist[row] - compute_exact_sq_dist(rows, row, packed.centers, candidate)
                        gains[candidate] += max(reduction, 0.0) * (weights[row] if len(weights) else 1.0)
    for candidate in range(len(gains)):
        for lane in range(8):
            gains[candidate] += workspace.gains[candidate, lane] / transform.sq_bound_scale


@simd_intrinsic(types.intp)
def _find_masked_rows(
    code: CodeGenerator, candidate_masks: Buffer, bit: Value, first: Value, n_rows: Value, row_indices: Buffer
) -> Value:
    """List those of `n_rows` rows from `first` whose candidate mask has `bit` set, and return their number."""
    count = Variable(code.constant(0, I64))

    def append_masked(slot: Value, lanes: int | None) -> None:
        row_indices.append_indices(
            count, first + slot, (candidate_masks.load(first + slot, lanes=lanes) & bit.to(I8)).not_equals(0)
        )

    code.vector_loop(n_rows, (16,), append_masked)
    return count.value


@reduction_kernel
def add_center(
    rows: DenseRows,
    weights: Array,
    candidates: Array,
    candidate: int,
    is_first: bool,
    start: int,
    stop: int,
    sq_dist: Array,
    candidate_masks: Array,
    block_sums: Array,
    row_indices: Array,
) -> float:
    """Update the potential of rows `start:stop` for the new center `candidates[candidate]`, and return its sum.

    weights : (n_samples,) float64; or empty for unit weights.
    candidates : (n_candidates, n_features) float64, in scaled units.
    sq_dist : (n_samples,) float64, updated in place where the candidate's mask bit is set; overwritten if `is_first`.
    candidate_masks : (n_samples,) uint8, from `compute_candidate_gains`.
    block_sums : (n_blocks,) float64, the weighted sum of `sq_dist` per block of rows, updated in place.
    row_indices : intp scratch for one block of rows, plus 8.
    """
    total = 0.0
    for first in range(start, stop, SAMPLING_BLOCK_ROWS):
        n_rows = min(SAMPLING_BLOCK_ROWS, stop - first)
        count = _find_masked_rows(candidate_masks, 1 << (candidate & 7), first, n_rows, row_indices)
        for i in range(count):  # the block's rows load in parallel, instead of one per distance
            prefetch_row(rows, row_indices[i])
        for i in range(count):
            row = np.uintp(row_indices[i])
            sq_dist[row] = min(
                compute_exact_sq_dist(rows, row, candidates, candidate), np.inf if is_first else sq_dist[row]
            )
        if count:
            block_sum = 0.0
            for slot in range(n_rows):
                row = np.uintp(first + slot)
                block_sum += sq_dist[row] * (weights[row] if len(weights) else 1.0)
            block_sums[first // SAMPLING_BLOCK_ROWS] = block_sum
        total += block_sums[first // SAMPLING_BLOCK_ROWS]
    return total


@kernel
def sample_candidates(
    sq_dist: Array, weights: Array, block_sums: Array, uniform_draws: Array, sampled_rows: Array
) -> None:
    """Sample rows with probability proportional to `weights * sq_dist`, by inverting the cumulative sum.

    sq_dist : (n_samples,) float64.
    weights : (n_samples,) float64; or empty for unit weights.
    block_sums : (n_blocks,) float64, the weighted sum of `sq_dist` per block of rows.
    uniform_draws : (n_candidates,) float64 in [0, 1).
    sampled_rows : (n_candidates,) intp, output.
    """
    total = 0.0
    for block in range(len(block_sums)):
        total += block_sums[block]
    for i in range(len(uniform_draws)):
        target = uniform_draws[i] * total
        selected_block = 0
        preceding_sum = 0.0
        cumulative_sum = 0.0
        for block in range(len(block_sums)):
            if block_sums[block] > 0:
                selected_block = block
                preceding_sum = cumulative_sum
                cumulative_sum += block_sums[block]
                if cumulative_sum > target:
                    break
        sampled_rows[i], remainder = selected_block * SAMPLING_BLOCK_ROWS, target - preceding_sum
        for row in range(
            selected_block * SAMPLING_BLOCK_ROWS, min((selected_block + 1) * SAMPLING_BLOCK_ROWS, len(sq_dist))
        ):
            cost = sq_dist[row] * (weights[row] if len(weights) else 1.0)
            if cost > 0:
                sampled_rows[i] = row
                remainder -= cost
                if remainder < 0:
                    break
