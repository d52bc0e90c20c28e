"""Labels of rows with NaN: float32 differences with one row per SIMD lane, and float64 for the ambiguous rows.

Rows and centers are shifted by a common origin and rounded to float32, with unit roundoff u. Over the features of a
row x, that changes its distance r to a center c by at most u (|x| + |c|) <= u (2 |x| + r). The subtractions, the sum
and the square root change it by at most (n_features + 4) u r / 2.
"""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.compiler import LANES, TILE_ROWS, TILE_VECTORS, kernel
from xpmeans._backends.cpu.masked.exact import compute_masked_sq_dist, is_present
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import DenseRows, get_stored_dtype, get_stored_index, load_row_values, prefetch_row
from xpmeans._backends.cpu.simd import F32, F64, I32, CodeGenerator, Variable, concat_values, simd_intrinsic
from xpmeans._backends.scaling import MIN_UPPER_BOUND, ROUND_DOWN, ROUND_UP
from xpmeans._utils.array_api import Array

BLOCK_CENTERS = 4  # the centers whose costs stay in registers
PADDING_COST = 2.0**126
UNIT_ROUNDOFF = 2.0**-24


class MaskedCenters(NamedTuple):
    """The centers as the kernel takes them.

    centers : (n_clusters, n_features) float64, in scaled units.
    origin : (n_features,) float64, in scaled units.
    bound_scale : the factor from scaled units to bound units.
    negated : (n_padded_clusters, n_features) float32, `origin - centers` in bound units.
    initial_costs : (n_padded_clusters,) float32: 0, or `PADDING_COST` for the padding.
    """

    centers: Array
    origin: Array
    bound_scale: Any
    negated: Array
    initial_costs: Array


class Workspace(NamedTuple):
    """One thread's buffers for a tile of rows.

    tile : (n_features, 2, TILE_ROWS) float32: the shifted values, which are 0 for NaN, and masks of 1 or 0.
    rows, labels : (TILE_ROWS,) intp and int32.
    bounds : (2, TILE_ROWS) float32, the upper and lower bounds.
    """

    tile: Array
    rows: Array
    labels: Array
    bounds: Array


def pack_centers(centers: Array, origin: Array, bound_scale: float) -> MaskedCenters:
    """Convert `centers` (n_clusters, n_features), which are in scaled units like `origin` (n_features,)."""
    n_padded = -(-len(centers) // BLOCK_CENTERS) * BLOCK_CENTERS
    negated = np.zeros((n_padded, centers.shape[1]), np.float32)
    negated[: len(centers)] = (origin - centers) * bound_scale
    initial_costs = np.zeros(n_padded, np.float32)
    initial_costs[len(centers) :] = PADDING_COST
    return MaskedCenters(np.ascontiguousarray(centers), origin, bound_scale, negated, initial_costs)


def allocate_workspace(n_features: int) -> Workspace:
    return Workspace(
        allocate_aligned((n_features, 2, TILE_ROWS)),
        np.empty(TILE_ROWS, np.intp),
        np.empty(TILE_ROWS, np.int32),
        np.empty((2, TILE_ROWS), np.float32),
    )


@simd_intrinsic()
def _transpose_tile(code: CodeGenerator, rows: DenseRows, packed: MaskedCenters, workspace: Workspace) -> None:
    """Fill `workspace.tile` from the rows in `workspace.rows`."""
    lanes = min(LANES, 8)  # each row's address takes a register
    element = F32 if get_stored_dtype(rows.X).char in "ef" else F64
    with code.loop(0, TILE_ROWS, lanes) as slot:
        stored_indices = [get_stored_index(rows, workspace.rows.load(slot + lane)) for lane in range(lanes)]
        with code.loop(0, rows.X.shape[1]) as column:
            values = concat_values([load_row_values(rows, index, column, element) for index in stored_indices])
            mask = is_present(rows, values)
            shifted = values.to(F64).fma(rows.scale, packed.origin.load(column) * -1.0) * packed.bound_scale
            workspace.tile.store(mask.where(shifted.to(F32), 0.0), column, 0, slot)
            workspace.tile.store(mask.where(code.constant(1, F32), 0.0), column, 1, slot)


@simd_intrinsic()
def _label_tile(code: CodeGenerator, packed: MaskedCenters, workspace: Workspace) -> None:
    """Write the approximate labels of the tile, and bounds on the distances to those centers and to the others."""
    tile = workspace.tile
    n_features = tile.shape[0]
    slots = [vector * LANES for vector in range(TILE_VECTORS)]
    best_costs, second_costs = ([Variable(code.constant(PADDING_COST, F32, LANES)) for _ in slots] for _ in range(2))
    labels = [Variable(code.constant(0, I32, LANES)) for _ in slots]
    with code.loop(0, packed.negated.shape[0], BLOCK_CENTERS) as first_center:
        centers = [first_center + offset for offset in range(BLOCK_CENTERS)]
        costs = [[Variable(packed.initial_costs.load(center).repeat(LANES)) for _ in slots] for center in centers]
        with code.loop(0, n_features) as column:
            operands = [[tile.load(column, plane, slot, lanes=LANES) for plane in range(2)] for slot in slots]
            for center, center_costs in zip(centers, costs, strict=True):
                negated = packed.negated.load(center, column)
                for cost, (values, masks) in zip(center_costs, operands, strict=True):
                    difference = masks.fma(negated, values)
                    cost.value = difference.fma(difference, cost.value)
        for center, center_costs in zip(centers, costs, strict=True):
            for cost, best, second, label in zip(center_costs, best_costs, second_costs, labels, strict=True):
                label.value = (cost.value < best.value).where(center.to(I32), label.value)
                second.value = second.value.min(cost.value.max(best.value))
                best.value = best.value.min(cost.value)
    relative_error = (n_features + 16).to(F32) * UNIT_ROUNDOFF
    for slot, best, second, label in zip(slots, best_costs, second_costs, labels, strict=True):
        sq_norm = Variable(code.constant(0, F32, LANES))
        with code.loop(0, n_features) as column:
            values = tile.load(column, 0, slot, lanes=LANES)
            sq_norm.value = values.fma(values, sq_norm.value)
        underflow_error = n_features.to(F32) * float(MIN_UPPER_BOUND)
        error = sq_norm.value.call_intrinsic("sqrt").fma(4 * UNIT_ROUNDOFF, underflow_error)
        best_dist, second_dist = (cost.value.call_intrinsic("sqrt") for cost in (best, second))
        workspace.bounds.store(best_dist.fma(relative_error, best_dist + error), 0, slot)
        workspace.bounds.store(second_dist - second_dist.fma(relative_error, error), 1, slot)
        workspace.labels.store(label.value, slot)


@kernel
def assign_labels(
    rows: DenseRows,
    packed: MaskedCenters,
    start: int,
    count: int,
    row_indices: Array,
    labels: Array,
    upper: Array,
    lower: Array,
    workspace: Workspace,
) -> bool:
    """Write the exact labels of `count` rows, and their bounds. Return whether any row had a tie.

    row_indices : (count,) int32, relative to `start`; or empty for consecutive rows from `start`.
    labels : (n_samples,) int32, output.
    upper, lower : (n_samples,) float32, outputs; or empty if no bounds are kept.
    """
    has_tie = False
    for first in range(0, count, TILE_ROWS):
        for slot in range(TILE_ROWS):
            i = np.uintp(min(first + slot, count - 1))
            workspace.rows[slot] = start + (row_indices[i] if len(row_indices) else np.intp(i))
            i = np.uintp(min(first + slot + TILE_ROWS, count - 1))
            prefetch_row(rows, start + (row_indices[i] if len(row_indices) else np.intp(i)))
        _transpose_tile(rows, packed, workspace)
        _label_tile(packed, workspace)
        for slot in range(min(TILE_ROWS, count - first)):
            row = np.uintp(workspace.rows[slot])
            label = workspace.labels[slot]
            upper_bound = workspace.bounds[0, slot]
            lower_bound = workspace.bounds[1, slot]
            if not upper_bound < lower_bound:
                best_cost = second_cost = np.inf
                for center in range(len(packed.centers)):
                    cost = compute_masked_sq_dist(rows, row, packed.centers, center)
                    label = np.int32(center) if cost < best_cost else label
                    second_cost = min(second_cost, max(cost, best_cost))
                    best_cost = min(best_cost, cost)
                has_tie |= best_cost == second_cost
                upper_bound = np.float32(np.sqrt(best_cost) * packed.bound_scale) * ROUND_UP + MIN_UPPER_BOUND
                lower_bound = np.float32(np.sqrt(second_cost) * packed.bound_scale) * ROUND_DOWN - MIN_UPPER_BOUND
            labels[row] = label
            if len(upper):
                upper[row] = upper_bound
                lower[row] = max(lower_bound, np.float32(0))
    return has_tie
