"""Top-k search that fuses the low-precision distance GEMM with the selection, and then reranks by exact costs.

As in `fused_argmin`, each SIMD lane holds a different row. A *key* is the bit pattern of a float32 lower bound on a
cost, whose low bits are replaced by a code for the center. Sorting networks keep each row's lowest keys, without
branches. The code of a center is the list length plus its offset in the current panel. After a panel, the listed
centers are written to a table, and their codes become their ranks in that table.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.fused_argmin import BLOCK_BYTES, SQ_NORM, ArgminWorkspace, compute_tile_costs
from xpmeans._backends.cpu.assignment.packing import PackedCenters
from xpmeans._backends.cpu.assignment.tile_quantization import QuantizedTiles
from xpmeans._backends.cpu.compiler import LANES, TILE_CENTERS, TILE_ROWS, inline_function, kernel
from xpmeans._backends.cpu.low_precision import OUT_OF_RANGE, compute_row_term
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.neighbors.product_costs import (
    MIN_COST_RATIO,
    ProductCenters,
    compute_product_costs,
    has_near_tie,
)
from xpmeans._backends.cpu.neighbors.row_tiles import allocate_row_tiles, load_row_tile
from xpmeans._backends.cpu.neighbors.selection import insert_neighbor
from xpmeans._backends.cpu.rows import (
    EXACT_LANES,
    DenseRows,
    compute_exact_sq_dist,
    get_stored_index,
    load_row_values,
    prefetch_row,
    sum_exact_lanes,
)
from xpmeans._backends.cpu.simd import (
    F32,
    F64,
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
from xpmeans._utils.array_api import Array

CODE_MASK = 2**10 - 1  # leaves 13 bits of the mantissa
MAX_PANEL_CENTERS = 512  # a list may be as long, without exceeding `CODE_MASK`
EMPTY_KEY = 0x7F800000 | CODE_MASK  # an infinite cost


class TopKWorkspace(NamedTuple):
    """Per-thread scratch for a block of row tiles. `list_length` is a multiple of TILE_CENTERS.

    rows, quantized : the transformed rows, from `allocate_row_tiles`.
    keys : (n_tiles, list_length + 1, TILE_ROWS) int32, each row's lowest keys in ascending order. The last one has no
        valid code: it only bounds the centers that are not listed.
    listed_centers : (2, n_rows, list_length) int32, the tables of the previous and the current panel, by its parity.
    costs, centers : (1, list_length) float64 and int32, the reranked candidates of one row.
    """

    rows: ArgminWorkspace
    quantized: QuantizedTiles
    keys: Any
    listed_centers: Any
    costs: Any
    centers: Any


def allocate_workspace(n_features: int, list_length: int) -> TopKWorkspace:
    """Allocate a `TopKWorkspace` for lists of at least `list_length` candidates."""
    rows, quantized = allocate_row_tiles(n_features)
    list_length = -(-list_length // TILE_CENTERS) * TILE_CENTERS
    keys = allocate_aligned((len(rows.tiles), list_length + 1, TILE_ROWS), np.int32)
    listed_centers = np.empty((2, len(rows.row_indices), list_length), np.int32)
    reranked = np.empty((1, list_length)), np.empty((1, list_length), np.int32)
    return TopKWorkspace(rows, quantized, keys, listed_centers, *reranked)


def _merge_sorted(first: list[Value], second: list[Value]) -> list[Value]:
    """Merge two lists of vectors that ascend in every lane, by Batcher's odd-even network. Lengths are a power of 2."""
    if len(first) == 1:
        return [first[0].min(second[0]), first[0].max(second[0])]
    even = _merge_sorted(first[::2], second[::2])
    odd = _merge_sorted(first[1::2], second[1::2])
    pairs = (_merge_sorted([left], [right]) for left, right in zip(odd[:-1], even[1:], strict=True))
    return [even[0], *(key for pair in pairs for key in pair), odd[-1]]


def _sort_keys(keys: list[Value]) -> list[Value]:
    """Sort a list of vectors in every lane."""
    half = len(keys) // 2
    return _merge_sorted(_sort_keys(keys[:half]), _sort_keys(keys[half:])) if half else keys


def _insert_keys(code: CodeGenerator, lists: Buffer, tile: Value, lane: int, keys: list[Value]) -> None:
    """Merge TILE_CENTERS vectors of `keys` into the `lists` of the rows from `lane` of `tile`."""
    length = lists.shape[1] - 1
    carried = [Variable(key) for key in _sort_keys(keys)]

    def merge_block(rank: Value) -> list[Value]:
        listed = [lists.load(tile, rank + i, lane, lanes=LANES) for i in range(TILE_CENTERS)]
        merged = _merge_sorted(listed, [key.value for key in carried])
        for i, key in enumerate(merged[:TILE_CENTERS]):
            lists.store(key, tile, rank + i, lane)
        return merged[TILE_CENTERS:]

    with code.loop(0, length - TILE_CENTERS, TILE_CENTERS) as rank:
        for variable, key in zip(carried, merge_block(rank), strict=True):
            variable.value = key
    # The last block is outside the loop, so that the comparisons of its unused results are eliminated.
    lowest_dropped = merge_block(length - TILE_CENTERS)[0]
    lists.store(lists.load(tile, length, lane, lanes=LANES).min(lowest_dropped), tile, length, lane)


@simd_intrinsic()
def _scan_panel(
    code: CodeGenerator,
    transform: ApproxTransform,
    packed: PackedCenters,
    start: Value,
    stop: Value,
    workspace: TopKWorkspace,
    tile: Value,
) -> None:
    """Merge the keys of center tiles `start:stop` into the lists of the rows of `tile`."""
    lists = workspace.keys
    length = lists.shape[1] - 1
    with code.if_then(start.equals(0)), code.loop(0, length + 1) as rank:
        lists.store(code.constant(EMPTY_KEY, I32, TILE_ROWS), tile, rank, 0)
    row_term = compute_row_term(transform, workspace.rows.stats.load(SQ_NORM, tile * TILE_ROWS, lanes=TILE_ROWS))
    with code.loop(start, stop) as center_tile:
        first_code = ((center_tile - start) * TILE_CENTERS + length).to(I32)
        # A negative bound is a negative integer too, so it precedes every positive one.
        keys = [
            (cost + row_term).bitcast(I32) & ~CODE_MASK | first_code + offset
            for offset, cost in enumerate(compute_tile_costs(code, packed, center_tile, workspace.rows, tile))
        ]
        for lane in range(0, TILE_ROWS, LANES):
            _insert_keys(code, lists, tile, lane, [key.shuffle(range(lane, lane + LANES)) for key in keys])


@simd_intrinsic(types.float32)
def _get_key_bound(code: CodeGenerator, key: Value) -> Value:
    """Return the lower bound on a cost that `key` holds, in bound units."""
    return (key.to(I32) & ~CODE_MASK).bitcast(F32)


@inline_function
def _get_key(workspace: TopKWorkspace, slot: int, rank: int) -> int:
    """Return the key at `rank` in the list of the row in `slot`."""
    return workspace.keys[np.uintp(slot) // np.uintp(TILE_ROWS), np.uintp(rank), np.uintp(slot & (TILE_ROWS - 1))]


def _emit_centers(
    code: CodeGenerator, workspace: TopKWorkspace, slot: Value, ranks: list[Value], panel: Value, panel_centers: Value
) -> Value:
    """Return the int32 vector of the centers at `ranks` in the list of the row in `slot`, after the scan of `panel`."""
    length = workspace.listed_centers.shape[2].to(I32)
    tile = slot >> TILE_ROWS.bit_length() - 1
    codes = concat_values([workspace.keys.load(tile, rank, slot & TILE_ROWS - 1) for rank in ranks]) & CODE_MASK
    centers = Variable(codes + ((panel * panel_centers).to(I32) - length))
    with code.if_then(panel.not_equals(0)):
        old_ranks = codes.min(length - 1)
        listed = [workspace.listed_centers.load((panel + 1) & 1, slot, old_ranks[i]) for i in range(len(ranks))]
        centers.value = (codes < length).where(concat_values(listed), centers.value)
    return centers.value


@simd_intrinsic(types.intp)
def _decode_center(
    code: CodeGenerator, workspace: TopKWorkspace, slot: Value, rank: Value, panel: Value, panel_centers: Value
) -> Value:
    """Return the result of `_emit_centers` for one `rank`."""
    return _emit_centers(code, workspace, slot, [rank], panel, panel_centers)[0].to(I64)


def _compute_exact_sq_distances(
    code: CodeGenerator, rows: DenseRows, row: Value, later_row: Value, points: Buffer, center_indices: Value
) -> Value:
    """Return the vector of `compute_exact_sq_dist` for several centers, with the same order of summation.

    The row is converted once, and the independent sums hide the latency of the additions. `later_row` is prefetched.
    """
    centers = [center_indices[lane].to(I64, signed=False) for lane in range(center_indices.lanes)]
    row, later_row = get_stored_index(rows, row), get_stored_index(rows, later_row)
    n_features = rows.X.shape[1]
    n_vectorized = n_features & -EXACT_LANES
    totals = Variable(code.constant(0, F64, len(centers)))
    with code.if_then(n_vectorized.not_equals(0)):
        lane_sums = [Variable(code.constant(0, F64, EXACT_LANES)) for _ in centers]
        with code.loop(0, n_vectorized, EXACT_LANES) as column:
            if rows.X.array_type.layout == "C":
                rows.X.prefetch(later_row, column)
            values = load_row_values(rows, row, column, F64, EXACT_LANES) * rows.scale
            for lane_sum, center in zip(lane_sums, centers, strict=True):
                difference = values - points.load(center, column, lanes=EXACT_LANES)
                lane_sum.value += difference * difference
        totals.value = sum_exact_lanes(concat_values([lane_sum.value for lane_sum in lane_sums]))
    with code.loop(n_vectorized, n_features) as column:
        coordinates = concat_values([points.load(center, column) for center in centers])
        difference = coordinates - load_row_values(rows, row, column, F64) * rows.scale
        totals.value += difference * difference
    return totals.value


@simd_intrinsic(types.boolean)
def _rerank_block(
    code: CodeGenerator,
    rows: DenseRows,
    packed: PackedCenters,
    product_centers: ProductCenters | None,
    offsets: Buffer,
    workspace: TopKWorkspace,
    slot: Value,
    rank: Value,
    panel: Value,
    panel_centers: Value,
) -> Value:
    """Store TILE_CENTERS listed centers from `rank` with their exact costs. Return whether those strictly ascend."""
    ranks = [rank + i for i in range(TILE_CENTERS)]
    # The last center replaces the padding, which the caller ignores.
    centers = _emit_centers(code, workspace, slot, ranks, panel, panel_centers).min(
        (packed.centers.shape[0] - 1).to(I32)
    )
    workspace.centers.store(centers, 0, rank)
    block_rows = workspace.rows.row_indices
    row = block_rows.load(slot)
    # If the rows are consecutive, those that `load_row_tile` will wait for are read from memory in the meantime.
    is_consecutive = (block_rows.load(TILE_ROWS - 1) - block_rows.load(0)).equals(TILE_ROWS - 1)
    later_row = is_consecutive.where(row + block_rows.shape[0] + TILE_ROWS, row)
    if product_centers is None:
        costs = Variable(_compute_exact_sq_distances(code, rows, row, later_row, packed.centers, centers))
    else:
        stored_rows = get_stored_index(rows, row), get_stored_index(rows, later_row)
        estimates, is_precise = compute_product_costs(code, rows, *stored_rows, product_centers, centers)
        costs = Variable(estimates)
        with code.if_then(is_precise.equals(0)):
            costs.value = _compute_exact_sq_distances(code, rows, row, later_row, packed.centers, centers)
    with code.if_then(offsets.shape[0].not_equals(0)):
        costs.value += offsets.gather(centers)
    workspace.costs.store(costs.value, 0, rank)
    is_ascending = costs.value.shuffle([0, *range(TILE_CENTERS - 1)]) < costs.value
    return is_ascending.to_bitmask().equals(2**TILE_CENTERS - 2)


@simd_intrinsic()
def _copy_neighbors(
    code: CodeGenerator, workspace: TopKWorkspace, costs: Buffer, indices: Buffer, position: Value
) -> None:
    """Copy the first reranked candidates to row `position` of `costs` and `indices`."""

    def copy_values(rank: Value, lanes: int | None) -> None:
        costs.store(workspace.costs.load(0, rank, lanes=lanes), position, rank)
        indices.store(workspace.centers.load(0, rank, lanes=lanes), position, rank)

    code.vector_loop(costs.shape[1], (TILE_CENTERS,), copy_values)


@inline_function
def _close_panel(workspace: TopKWorkspace, tile: int, panel: int, panel_centers: int) -> None:
    """Write the listed centers of the rows of `tile` to the table of `panel`, and replace their codes by ranks."""
    for lane in range(TILE_ROWS):
        slot = tile * TILE_ROWS + lane
        for rank in range(workspace.listed_centers.shape[2]):
            center = _decode_center(workspace, slot, rank, panel, panel_centers)
            workspace.listed_centers[np.uintp(panel & 1), np.uintp(slot), rank] = center
            workspace.keys[np.uintp(tile), rank, lane] = _get_key(workspace, slot, rank) & ~CODE_MASK | rank


@kernel
def find_neighbors(
    rows: DenseRows,
    transform: ApproxTransform,
    packed: PackedCenters,
    product_centers: ProductCenters | None,
    offsets: Array,
    start: int,
    row_indices: Array,
    positions: Array,
    is_last_stage: bool,
    workspace: TopKWorkspace,
    costs: Array,
    indices: Array,
) -> int:
    """Find the exact lowest costs of some rows. Return the number of ambiguous rows, or `OUT_OF_RANGE`.

    product_centers : if not None, costs may be estimates, and near ties are ambiguous; not for the last stage.
    offsets : (n_clusters,) float64, added to the squared distances and bounded in `packed.sq_norms`; or empty.
    row_indices : (n_queries,) int32, relative to `start`; or empty for consecutive rows from `start`.
    positions : int32, the ascending queries to process. Its first entries are overwritten with the ambiguous ones.
    is_last_stage : whether an ambiguous row is resolved by its exact costs for all centers.
    costs, indices : (n_queries, n_neighbors) float64 and int32, output.
    """
    n_center_tiles = len(packed.tiles)
    n_neighbors = costs.shape[1]
    length = workspace.listed_centers.shape[2]
    panel_tiles = max(1, min(MAX_PANEL_CENTERS, BLOCK_BYTES // (4 * packed.tiles.shape[1])) // TILE_CENTERS)
    panel_centers = panel_tiles * TILE_CENTERS
    last_panel = (n_center_tiles - 1) // panel_tiles
    block_rows = workspace.rows.row_indices
    best_costs = workspace.costs
    best_centers = workspace.centers
    n_clusters = len(packed.centers)
    n_reranked = min(n_clusters, (n_neighbors + TILE_CENTERS - 1) // TILE_CENTERS * TILE_CENTERS)
    bound_factor = transform.sq_bound_scale * MIN_COST_RATIO
    n_ambiguous = 0
    for first in range(0, len(positions), len(block_rows)):
        n_rows = min(len(block_rows), len(positions) - first)
        n_tiles = (n_rows + TILE_ROWS - 1) // TILE_ROWS
        for slot in range(n_tiles * TILE_ROWS):
            position = positions[np.uintp(first + min(slot, n_rows - 1))]
            block_rows[slot] = start + (row_indices[np.uintp(position)] if len(row_indices) else position)
        for slot in range(n_rows if len(row_indices) else 0):
            prefetch_row(rows, block_rows[slot])
        for panel in range(last_panel + 1):
            for tile in range(n_tiles):
                if panel == 0 and not load_row_tile(rows, transform, packed, workspace.rows, workspace.quantized, tile):
                    return OUT_OF_RANGE
                panel_stop = min((panel + 1) * panel_tiles, n_center_tiles)
                _scan_panel(transform, packed, panel * panel_tiles, panel_stop, workspace, tile)
                if panel < last_panel:
                    _close_panel(workspace, tile, panel, panel_centers)
        for slot in range(n_rows):
            position = positions[np.uintp(first + slot)]
            for rank in range(0, n_neighbors, TILE_CENTERS):
                is_ascending = _rerank_block(
                    rows, packed, product_centers, offsets, workspace, slot, rank, last_panel, panel_centers
                )
                if rank or not is_ascending:
                    for i in range(rank, min(rank + TILE_CENTERS, n_reranked)):
                        insert_neighbor(best_costs, best_centers, 0, i, best_costs[0, i], best_centers[0, i])
            # The further listed centers follow while their bounds allow; if that is not enough, all centers do.
            rank = n_reranked
            n_scanned = -1
            while n_scanned < n_clusters:
                if n_scanned >= 0:
                    center = rank = n_scanned
                    n_scanned += 1
                elif best_costs[0, np.uintp(n_neighbors - 1)] * bound_factor < _get_key_bound(
                    _get_key(workspace, slot, rank)
                ):
                    if product_centers is not None and has_near_tie(best_costs, min(rank, n_neighbors + 1)):
                        positions[n_ambiguous] = position
                        n_ambiguous += 1
                    break
                elif rank < length:
                    center = _decode_center(workspace, slot, rank, last_panel, panel_centers)
                elif is_last_stage:
                    n_scanned = 0
                    continue
                else:
                    positions[n_ambiguous] = position
                    n_ambiguous += 1
                    break
                cost = compute_exact_sq_dist(rows, block_rows[slot], packed.centers, center)
                cost += offsets[np.uintp(center)] if len(offsets) else 0.0
                insert_neighbor(best_costs, best_centers, 0, min(rank, length), cost, center)
                rank += 1
            _copy_neighbors(workspace, costs, indices, position)
    return n_ambiguous
