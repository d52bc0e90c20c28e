"""The nearest rows of each center, in one pass over the tiles of `fused_argmin`.

Each center has a sorted list of its nearest rows so far. Only a row whose lower bound is within the last cost of that
list needs an exact distance, and in a random order of n rows, that happens O(log n) times per list entry.
"""

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.fused_argmin import SQ_NORM, ArgminWorkspace, compute_tile_costs
from xpmeans._backends.cpu.assignment.packing import PackedCenters
from xpmeans._backends.cpu.assignment.tile_quantization import GROUP_ROWS, QuantizedTiles
from xpmeans._backends.cpu.compiler import TILE_CENTERS, TILE_ROWS, kernel
from xpmeans._backends.cpu.low_precision import compute_row_term
from xpmeans._backends.cpu.neighbors.row_tiles import load_row_tile
from xpmeans._backends.cpu.neighbors.selection import insert_neighbor
from xpmeans._backends.cpu.rows import DenseRows, compute_exact_sq_dist
from xpmeans._backends.cpu.simd import I64, Buffer, CodeGenerator, Value, simd_intrinsic
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._utils.array_api import Array


@simd_intrinsic(types.boolean)
def _mask_candidates(
    code: CodeGenerator,
    transform: ApproxTransform,
    packed: PackedCenters,
    center_tile: Value,
    workspace: ArgminWorkspace,
    thresholds: Buffer,
    masks: Buffer,
) -> Value:
    """Store, for each center of `center_tile`, the bitmask of the rows within its threshold. Return whether any is."""
    row_term = compute_row_term(transform, workspace.stats.load(SQ_NORM, 0, lanes=TILE_ROWS))
    union = code.constant(0, I64)
    for offset, cost in enumerate(compute_tile_costs(code, packed, center_tile, workspace, code.constant(0, I64))):
        mask = (cost + row_term <= thresholds.load(center_tile * TILE_CENTERS + offset)).to_bitmask()
        masks.store(mask, offset)
        union |= mask
    return union.not_equals(0)


@kernel
def find_nearest_rows(
    rows: DenseRows,
    transform: ApproxTransform,
    packed: PackedCenters,
    offsets: Array,
    start: int,
    count: int,
    workspace: ArgminWorkspace,
    quantized: QuantizedTiles,
    thresholds: Array,
    masks: Array,
    costs: Array,
    indices: Array,
) -> bool:
    """Insert `count` rows from `start` into the centers' lists. Return whether all are finite and in range.

    offsets : (count,) non-negative float64, added to the squared distances; or empty.
    thresholds : (n_tiles * TILE_CENTERS,) float32, each list's last cost in bound units; -inf for the padding.
    masks : (TILE_CENTERS,) int64 scratch.
    costs, indices : (n_clusters, n_neighbors) float64 and int32, the lists. An empty entry has an infinite cost.
    """
    n_neighbors = costs.shape[1]
    for first in range(0, count, TILE_ROWS):
        n_rows = min(TILE_ROWS, count - first)
        for slot in range(TILE_ROWS + GROUP_ROWS):
            workspace.row_indices[slot] = start + min(first + slot, count - 1)
        if not load_row_tile(rows, transform, packed, workspace, quantized, 0):
            return False
        for center_tile in range(len(packed.tiles)):
            if not _mask_candidates(transform, packed, center_tile, workspace, thresholds, masks):
                continue
            for offset in range(TILE_CENTERS):
                center = center_tile * TILE_CENTERS + offset
                for slot in range(n_rows if masks[offset] else 0):
                    if masks[offset] >> slot & 1:
                        cost = compute_exact_sq_dist(rows, start + first + slot, packed.centers, center)
                        cost += offsets[np.uintp(first + slot)] if len(offsets) else 0.0
                        insert_neighbor(costs, indices, center, n_neighbors, cost, first + slot)
                        # Rounding is monotonic, so no float32 lower bound on a smaller cost exceeds the result.
                        thresholds[center] = costs[center, n_neighbors - 1] * transform.sq_bound_scale
    return True
