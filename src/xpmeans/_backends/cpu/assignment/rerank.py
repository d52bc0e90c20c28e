"""Reranking the rows that the float32 pass leaves ambiguous, by exact distances to their candidate centers."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.fused_argmin import (
    BEST,
    SECOND,
    SQ_NORM,
    ArgminWorkspace,
    compute_tile_costs,
    load_tile,
)
from xpmeans._backends.cpu.assignment.packing import PackedCenters
from xpmeans._backends.cpu.compiler import TILE_CENTERS, TILE_ROWS, kernel
from xpmeans._backends.cpu.low_precision import compute_lower_bound, compute_row_term, compute_upper_bound
from xpmeans._backends.cpu.rows import DenseRows, compute_exact_sq_dist
from xpmeans._backends.cpu.simd import F32, I32, I64, Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._utils.array_api import Array


class RerankWorkspace(NamedTuple):
    """Per-thread scratch for a tile of rows.

    best_sq_dist : (TILE_ROWS,) float64, the lowest exact squared distance so far.
    candidate_pairs : (TILE_ROWS * TILE_CENTERS + 8,) int32, `slot + TILE_ROWS * center_offset` for each pair whose
        exact distance is needed.
    """

    best_sq_dist: Any
    candidate_pairs: Any


def allocate_workspace() -> RerankWorkspace:
    """Allocate a `RerankWorkspace`."""
    return RerankWorkspace(np.empty(TILE_ROWS), np.empty(TILE_ROWS * TILE_CENTERS + 8, np.int32))


@simd_intrinsic(types.intp)
def _find_candidate_pairs(
    code: CodeGenerator,
    transform: ApproxTransform,
    packed: PackedCenters,
    center_tile: Value,
    workspace: ArgminWorkspace,
    candidate_pairs: Buffer,
) -> Value:
    """List the (row, center) pairs of `center_tile` whose cost is at most the row's BEST, and return their number.

    The other pairs update the row's SECOND cost.
    """
    sq_norm, threshold, second = (workspace.stats.load(field, 0, lanes=TILE_ROWS) for field in (SQ_NORM, BEST, SECOND))
    count = Variable(code.constant(0, I64))
    for center_offset, partial_cost in enumerate(
        compute_tile_costs(code, packed, center_tile, workspace, code.constant(0, I32))
    ):
        cost = partial_cost + compute_row_term(transform, sq_norm)
        with code.if_then((cost <= threshold).to_bitmask().not_equals(0)):
            candidate_pairs.append_indices(count, code.constant(center_offset * TILE_ROWS, I64), cost <= threshold)
        second = second.min((cost <= threshold).where(code.constant(math.inf, F32), cost))
    workspace.stats.store(second, SECOND, 0)
    return count.value


@kernel
def rerank_exact(
    rows: DenseRows,
    transform: ApproxTransform,
    packed: PackedCenters,
    start: int,
    row_indices: Array,
    labels: Array,
    upper: Array,
    lower: Array,
    workspace: ArgminWorkspace,
    rerank_workspace: RerankWorkspace,
) -> bool:
    """Replace the provisional labels and bounds of `fused_argmin.assign_labels` by exact ones.

    row_indices : (n_ambiguous,) int32, relative to `start`.
    labels : (n_samples,) int32, updated in place.
    upper, lower : (n_samples,) float32 distance bounds, output; or empty if no bounds are kept.

    Return whether any two distances were equal.
    """
    best_sq_dist = rerank_workspace.best_sq_dist
    stats = workspace.stats
    has_tie = False
    for offset in range(0, len(row_indices), TILE_ROWS):
        n_rows = min(TILE_ROWS, len(row_indices) - offset)
        for slot in range(TILE_ROWS):
            row = workspace.row_indices[slot] = start + row_indices[offset + min(slot, n_rows - 1)]
            stats[BEST, slot], stats[SECOND, slot] = -np.inf, np.inf
            if slot < n_rows:
                workspace.labels[slot] = labels[row]
                best_sq_dist[slot] = compute_exact_sq_dist(rows, row, packed.centers, labels[row])
                stats[BEST, slot] = best_sq_dist[slot] * transform.sq_bound_scale
        load_tile(rows, transform, workspace, 0)
        for center_tile in range(len(packed.tiles)):
            for i in range(
                _find_candidate_pairs(transform, packed, center_tile, workspace, rerank_workspace.candidate_pairs)
            ):
                pair = rerank_workspace.candidate_pairs[i]
                slot = pair % TILE_ROWS
                center = center_tile * TILE_CENTERS + pair // TILE_ROWS
                row = workspace.row_indices[slot]
                if center == workspace.labels[slot]:  # the provisional label, whose distance is computed above
                    continue
                sq_dist = compute_exact_sq_dist(rows, row, packed.centers, center)
                has_tie |= sq_dist == best_sq_dist[slot]
                if sq_dist < best_sq_dist[slot] or (sq_dist == best_sq_dist[slot] and center < labels[row]):
                    labels[row], best_sq_dist[slot], sq_dist = center, sq_dist, best_sq_dist[slot]
                stats[SECOND, slot] = min(stats[SECOND, slot], sq_dist * transform.sq_bound_scale)
        for slot in range(n_rows if len(upper) else 0):
            upper[workspace.row_indices[slot]] = compute_upper_bound(best_sq_dist[slot] * transform.sq_bound_scale)
            lower[workspace.row_indices[slot]] = compute_lower_bound(stats[SECOND, slot])
    return has_tie
