"""Nearest-center search that fuses the distance GEMM with the argmin, so the distance matrix is never stored.

Each SIMD lane holds a different row, so the running minimum needs no shuffles.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.packing import PackedCenters
from xpmeans._backends.cpu.assignment.quantization import (
    QUANTIZED_NORM,
    ROUNDING_BIAS,
    count_words,
    multiply_add_words,
    quantize_centers,
)
from xpmeans._backends.cpu.compiler import HAS_VNNI, LANES, TILE_CENTERS, TILE_ROWS, TILE_VECTORS, kernel
from xpmeans._backends.cpu.low_precision import (
    OUT_OF_RANGE,
    bound_center_sq_norm,
    compute_cost_error,
    compute_row_term,
    exceeds_max_sq_norm,
    sqrt_round_down,
    sqrt_round_up,
    transform_values,
)
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import (
    DenseRows,
    get_stored_dtype,
    get_stored_index,
    load_row_values,
    load_values,
    prefetch_row,
)
from xpmeans._backends.cpu.simd import (
    F32,
    I8,
    I32,
    Buffer,
    CodeGenerator,
    Value,
    Variable,
    concat_values,
    simd_intrinsic,
)
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._utils.array_api import Array

# A block of rows and a panel of centers, each of this size, fit in the L2 cache together.
BLOCK_BYTES = 2**17
MAX_BLOCK_ROWS = 256
SQ_NORM, BEST, SECOND, SCALE = range(4)


class ArgminWorkspace(NamedTuple):
    """Per-thread scratch for a block of row tiles.

    row_indices : (n_rows,) intp, the rows of the block.
    tiles : (n_tiles, n_features rounded up to 4, TILE_ROWS) float32, the transformed and transposed rows.
    stats : (4, n_rows) float32, indexed by SQ_NORM, BEST, SECOND and SCALE. `finalize_tile` converts the costs at BEST
        and SECOND to bounds.
    labels : (n_rows,) int32.
    """

    row_indices: Any
    tiles: Any
    stats: Any
    labels: Any


def allocate_workspace(n_features: int) -> ArgminWorkspace:
    """Allocate an `ArgminWorkspace` for about `BLOCK_BYTES` of rows."""
    n_tiles = max(1, min(MAX_BLOCK_ROWS, BLOCK_BYTES // (4 * n_features)) // TILE_ROWS)
    n_rows = n_tiles * TILE_ROWS
    tiles = allocate_aligned((n_tiles, -(-n_features // 4) * 4, TILE_ROWS))
    return ArgminWorkspace(
        np.empty(n_rows, np.intp), tiles, allocate_aligned((4, n_rows)), allocate_aligned((n_rows,), np.int32)
    )


def pack_int16_centers(centers: Array, transform: ApproxTransform) -> PackedCenters:
    """Quantize `centers` to int16 and pack them into tiles. `transform` is from `add_quantization_error`."""
    n_clusters, n_features = centers.shape
    n_padded = -(-len(centers) // TILE_CENTERS) * TILE_CENTERS
    out = quantize_centers(centers, transform, n_padded, count_words(n_features))
    words = out.words[:n_padded, : -(-n_features // 2)].reshape(n_padded // TILE_CENTERS, TILE_CENTERS, -1)
    sq_norms = out.sq_norms * (1 - transform.relative_error)
    max_sq_norm = out.sq_norms.max()
    sq_norms[n_clusters:] = np.inf
    return PackedCenters(centers, words.transpose(0, 2, 1).copy(), sq_norms, max_sq_norm, -2 * out.scales)


def transpose_4x4(vectors: list[Value]) -> list[Value]:
    """Transpose the 4 x 4 block in every 128 bits of four vectors, with eight shuffles that are fast on all CPUs."""

    def shuffle_pair(first: Value, second: Value, pattern: tuple[int, ...]) -> Value:
        lanes = [base + lane % 4 + lane // 4 * LANES for base in range(0, LANES, 4) for lane in pattern]
        return first.shuffle(lanes, second)

    pairs = [
        [shuffle_pair(vectors[i], vectors[i + 1], pattern) for i in (0, 2)] for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [shuffle_pair(low, high, pattern) for low, high in pairs for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]


def emit_tile_load(
    code: CodeGenerator, rows: DenseRows, transform: ApproxTransform, workspace: ArgminWorkspace, tile: Value
) -> Value:
    """Transform and transpose one tile of rows into `workspace` and store their squared norms.

    Return whether all of the rows are finite and in range.
    """
    X = rows.X
    element = transform.shift.element
    n_samples, n_features = X.shape
    with code.loop(0, TILE_ROWS, LANES) as first:
        slot = tile * TILE_ROWS + first
        n_loaded = Variable(code.constant(0, n_features.element))
        if X.array_type.layout != "F":
            indices = [get_stored_index(rows, workspace.row_indices.load(slot + lane)) for lane in range(LANES)]
            # The last load of four columns may overrun into the next row, which is safe unless it passes the end of X.
            n_loaded.value = n_features & -4
            if X.array_type.layout == "C":
                n_loaded.value = (indices[-1] + 3 < n_samples).where(n_features, n_loaded.value)
            is_consecutive = (indices[-1] - indices[0]).equals(LANES - 1)
            next_row = is_consecutive.where(indices[0] + TILE_ROWS, indices[0])
            with code.loop(0, n_loaded.value, 4) as column:
                # The hardware prefetcher cannot track this many rows, so prefetch the next tile in memory order.
                for lookahead in range(0, 4 * LANES, 64 // get_stored_dtype(X).itemsize):
                    X.prefetch(next_row, column * LANES + lookahead)
                shift = transform.shift.load(column, lanes=4).repeat(LANES // 4)
                vectors = [
                    concat_values([load_row_values(rows, row, column, element, 4) for row in indices[i::4]])
                    for i in range(4)
                ]
                for offset, values in enumerate(
                    transpose_4x4([transform_values(transform, vector, shift) for vector in vectors])
                ):
                    workspace.tiles.store(values, tile, column + offset, first)
        elif rows.subset_indices is None and rows.inverse_norms is None:
            # The row indices ascend, except that a partial tile repeats its last row.
            first_row, penultimate_row, last_row = (
                workspace.row_indices.load(slot + lane) for lane in (0, LANES - 2, LANES - 1)
            )
            n_loaded.value = ((last_row - first_row).equals(LANES - 1) & (penultimate_row < last_row)).where(
                n_features, 0
            )
            with code.loop(0, n_loaded.value) as column:
                X.prefetch(first_row + 4 * TILE_ROWS, column)
                stored = load_values(X, first_row, column, element, LANES, order="F")
                workspace.tiles.store(
                    transform_values(transform, stored, transform.shift.load(column)), tile, column, first
                )
        with code.loop(n_loaded.value, n_features) as column, code.loop(0, LANES) as lane:
            stored = load_row_values(
                rows, get_stored_index(rows, workspace.row_indices.load(slot + lane)), column, element
            )
            workspace.tiles.store(
                transform_values(transform, stored, transform.shift.load(column)), tile, column, first + lane
            )
    sq_norms = {columns: Variable(code.constant(0, F32, (columns or 1) * TILE_ROWS)) for columns in (4, None)}

    def accumulate_sq_norms(column: Value, columns: int | None) -> None:
        values = workspace.tiles.load(tile, column, 0, lanes=(columns or 1) * TILE_ROWS)
        sq_norms[columns].value = values.fma(values, sq_norms[columns].value)

    code.vector_loop(n_features, (4,), accumulate_sq_norms)
    sq_norm = sq_norms[4].value.reduce_to(TILE_ROWS) + sq_norms[None].value
    workspace.stats.store(sq_norm, SQ_NORM, tile * TILE_ROWS)
    return exceeds_max_sq_norm(sq_norm).to_bitmask().equals(0)


load_tile = simd_intrinsic(types.boolean)(emit_tile_load)


@simd_intrinsic()
def quantize_tile(
    code: CodeGenerator, transform: ApproxTransform, packed: PackedCenters, workspace: ArgminWorkspace, tile: Value
) -> None:
    """Quantize a tile of rows to int16 in place if the centers are int16. See `quantization`."""
    if packed.scales is None:
        return
    scale = (
        workspace.stats.load(SQ_NORM, tile * TILE_ROWS, lanes=TILE_ROWS) + transform.underflow_error
    ).call_intrinsic("sqrt") * (1 / QUANTIZED_NORM)
    workspace.stats.store(scale, SCALE, tile * TILE_ROWS)
    inverse_scale = code.constant(1, F32) / scale
    with code.loop(0, packed.tiles.shape[1]) as word:
        # An odd last feature may be paired with any value: the centers have a zero there.
        low, high = (
            workspace.tiles.load(tile, word * 2 + i, 0, lanes=TILE_ROWS).fma(inverse_scale, ROUNDING_BIAS)
            for i in (0, 1)
        )
        workspace.tiles.store((low.bitcast(I32) & 0xFFFF) | (high.bitcast(I32) << 16), tile, word, 0)


def _compute_int16_tile_costs(
    code: CodeGenerator, packed: PackedCenters, center_tile: Value, workspace: ArgminWorkspace, tile: Value
) -> list[Value]:
    """Implement `compute_tile_costs` for int16 rows and centers."""
    sums = [[Variable(code.constant(0, I32, LANES)) for _ in range(TILE_VECTORS)] for _ in range(TILE_CENTERS)]
    row_words, center_words = workspace.tiles.view_as(I32), packed.tiles.view_as(I32)

    def accumulate_words(first_word: Value, n_words: int | None) -> None:
        for word in (first_word + i for i in range(n_words or 1)):
            rows = [row_words.load(tile, 0, word * TILE_ROWS + i * LANES, lanes=LANES) for i in range(TILE_VECTORS)]
            for center_offset, totals in enumerate(sums):
                center = center_words.load(center_tile, 0, word * TILE_CENTERS + center_offset).repeat(LANES)
                for total, words in zip(totals, rows, strict=True):
                    total.value = multiply_add_words(total.value, words, center)

    # With separate additions on AVX2, the loop's own instructions would exceed the CPU's dispatch width.
    code.vector_loop(packed.tiles.shape[1], (2,) if LANES == 8 and not HAS_VNNI else (), accumulate_words)
    first = center_tile * TILE_CENTERS
    scale = workspace.stats.load(SCALE, tile * TILE_ROWS, lanes=TILE_ROWS)
    products = [concat_values([total.value for total in totals]).to(F32) for totals in sums]
    return [
        (x * packed.scales.load(first + center_offset)).fma(scale, packed.sq_norms.load(first + center_offset))
        for center_offset, x in enumerate(products)
    ]


def compute_tile_costs(
    code: CodeGenerator, packed: PackedCenters, center_tile: Value, workspace: ArgminWorkspace, tile: Value
) -> list[Value]:
    """Return, for each center of `center_tile`, the vector of |c|² - 2x·c over a tile of rows. This is the hot loop."""
    if packed.scales is not None:
        return _compute_int16_tile_costs(code, packed, center_tile, workspace, tile)
    first = center_tile * TILE_CENTERS
    sums = [
        Variable(packed.sq_norms.load(first + center_offset).repeat(TILE_ROWS)) for center_offset in range(TILE_CENTERS)
    ]
    with code.loop(0, packed.tiles.shape[1]) as column:
        values = workspace.tiles.load(tile, column, 0, lanes=LANES * TILE_VECTORS)
        for center_offset, total in enumerate(sums):
            total.value = values.fma(packed.tiles.load(center_tile, column, center_offset), total.value)
    return [total.value for total in sums]


class Top2:
    """The two lowest costs seen for each row of a tile, and the index of the lowest."""

    def __init__(self, code: CodeGenerator, best: Value, second: Value) -> None:
        self.best, self.second, self.index = map(Variable, (best, second, code.constant(0, I32, TILE_ROWS)))

    def update(self, cost: Value, index: Value) -> None:
        """Include `cost`, whose index is `index`. Ties keep the earlier index."""
        self.index.value = (cost < self.best.value).where(index, self.index.value)
        self.second.value = self.second.value.min(self.best.value.max(cost))
        self.best.value = self.best.value.min(cost)


@simd_intrinsic()
def scan_center_tiles(
    code: CodeGenerator,
    packed: PackedCenters,
    start: Value,
    stop: Value,
    workspace: ArgminWorkspace,
    tile: Value,
    prefetch: tuple[Buffer, Value] | None,
) -> None:
    """Update the two lowest costs and the label of each row of `tile` over center tiles `start:stop`.

    The best center is identified by the best tile and the best offset within a tile, and every other center differs in
    its tile or its offset. So each cost enters only two running minima.

    prefetch : X, and how many of its bytes, from two tiles of rows ahead, to prefetch with each center tile.
    """
    slot = tile * TILE_ROWS
    infinity = code.constant(math.inf, F32, TILE_ROWS)
    previous_best, second = (
        start.equals(0).where(infinity, workspace.stats.load(field, slot, lanes=TILE_ROWS)) for field in (BEST, SECOND)
    )
    tile_top2 = Top2(code, previous_best, second)
    offset_top2 = Top2(code, infinity, infinity)
    min_by_offset = [Variable(infinity) for _ in range(TILE_CENTERS)]
    next_row = workspace.row_indices.load(slot) + 2 * TILE_ROWS
    with code.loop(start, stop) as center_tile:
        # On AVX2, the burst of prefetches in `load_tile` stalls for up to a fifth of the time.
        if prefetch is not None and LANES == 8 and prefetch[0].array_type.layout == "C":
            X, n_bytes = prefetch
            with code.loop(0, n_bytes, 64) as byte:
                X.view_as(I8).prefetch(next_row, center_tile * n_bytes + byte)
        costs = compute_tile_costs(code, packed, center_tile, workspace, tile)
        for minimum, cost in zip(min_by_offset, costs, strict=True):
            minimum.value = minimum.value.min(cost)
        tile_top2.update(concat_values(costs).reduce_to(TILE_ROWS, Value.min), (center_tile * TILE_CENTERS).to(I32))
    for offset, minimum in enumerate(min_by_offset):
        offset_top2.update(minimum.value, code.constant(offset, I32))
    new_labels = tile_top2.index.value + offset_top2.index.value
    labels = workspace.labels.load(slot, lanes=TILE_ROWS)
    workspace.stats.store(tile_top2.best.value, BEST, slot)
    workspace.stats.store(tile_top2.second.value.min(offset_top2.second.value), SECOND, slot)
    workspace.labels.store((tile_top2.best.value < previous_best).where(new_labels, labels), slot)


@simd_intrinsic(types.intp)
def finalize_tile(
    code: CodeGenerator,
    transform: ApproxTransform,
    packed: PackedCenters,
    workspace: ArgminWorkspace,
    tile: Value,
    with_bounds: Value,
) -> Value:
    """Convert the two lowest costs of each row of `tile` to bounds. Return a bitmask of the ambiguous rows."""
    slot = tile * TILE_ROWS
    sq_norm, best, second = (workspace.stats.load(field, slot, lanes=TILE_ROWS) for field in (SQ_NORM, BEST, SECOND))
    best = best + compute_row_term(transform, sq_norm)
    second = second + compute_row_term(transform, sq_norm)
    best_upper = Variable(
        best + compute_cost_error(transform, sq_norm, bound_center_sq_norm(sq_norm, best).min(packed.max_sq_norm))
    )
    with code.if_then((second <= best_upper.value).to_bitmask().not_equals(0)):
        # Gathering the best center's own norm is slower, but resolves most ambiguous rows.
        center_sq_norm = packed.sq_norms.gather(workspace.labels.load(slot, lanes=TILE_ROWS))
        best_upper.value = best + compute_cost_error(transform, sq_norm, center_sq_norm)
    with code.if_then(with_bounds):
        workspace.stats.store(sqrt_round_up(best_upper.value), BEST, slot)
        workspace.stats.store(sqrt_round_down(second), SECOND, slot)
    return (second <= best_upper.value).to_bitmask()


@kernel
def assign_labels(
    rows: DenseRows,
    transform: ApproxTransform,
    packed: PackedCenters,
    start: int,
    count: int,
    row_indices: Array,
    labels: Array,
    upper: Array,
    lower: Array,
    workspace: ArgminWorkspace,
    ambiguous_rows: Array,
) -> int:
    """Assign `count` rows to their nearest centers in low precision. Near ties get a provisional label.

    row_indices : (count,) int32, relative to `start`; or empty for consecutive rows from `start`.
    labels : (n_samples,) int32, output.
    upper, lower : (n_samples,) float32 distance bounds, output; or empty if no bounds are kept.
    ambiguous_rows : (count + 8,) int32, output: the near ties, relative to `start`.

    Return the number of ambiguous rows, or `OUT_OF_RANGE`.
    """
    n_center_tiles = len(packed.tiles)
    with_bounds = len(upper) > 0
    n_ambiguous = 0
    panel_tiles = max(1, BLOCK_BYTES // (4 * TILE_CENTERS * packed.tiles.shape[1]))
    row_bytes = 0 if len(row_indices) or rows.subset_indices is not None else rows.X.strides[0]
    prefetch_bytes = -(-TILE_ROWS * row_bytes // (64 * n_center_tiles)) * 64 if row_bytes >= 64 else 0
    for offset in range(0, count, len(workspace.row_indices)):
        # Too many rows are ambiguous in int16: leave the rest to the float32 stage.
        if packed.scales is not None and 4 * n_ambiguous > offset + 1024:
            for index in range(offset, count):
                ambiguous_rows[n_ambiguous + index - offset] = row_indices[index] if len(row_indices) else index
            return n_ambiguous + count - offset
        n_rows = min(len(workspace.row_indices), count - offset)
        n_tiles = (n_rows + TILE_ROWS - 1) // TILE_ROWS
        if len(row_indices):
            for slot in range(n_tiles * TILE_ROWS):
                workspace.row_indices[slot] = start + row_indices[np.uintp(offset + min(slot, n_rows - 1))]
                prefetch_row(rows, workspace.row_indices[slot])
        else:
            for slot in range(n_tiles * TILE_ROWS):
                workspace.row_indices[slot] = start + offset + min(slot, n_rows - 1)
        for first in range(0, n_center_tiles, panel_tiles):
            for tile in range(n_tiles):
                if first == 0:
                    if not load_tile(rows, transform, workspace, tile):
                        return OUT_OF_RANGE
                    quantize_tile(transform, packed, workspace, tile)
                stop = min(first + panel_tiles, n_center_tiles)
                scan_center_tiles(packed, first, stop, workspace, tile, (rows.X, prefetch_bytes))
        for tile in range(n_tiles):
            ambiguous_mask = finalize_tile(transform, packed, workspace, tile, with_bounds)
            for slot in range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, n_rows) if ambiguous_mask else 0):
                ambiguous_rows[n_ambiguous] = workspace.row_indices[slot] - start
                n_ambiguous += ambiguous_mask >> slot % TILE_ROWS & 1
        for slot in range(n_rows if len(row_indices) else 0):
            labels[np.uintp(workspace.row_indices[slot])] = workspace.labels[slot]
        for slot in range(0 if len(row_indices) else n_rows):
            labels[np.uintp(start + offset + slot)] = workspace.labels[slot]
        for slot in range(n_rows if with_bounds else 0):
            row = np.uintp(workspace.row_indices[slot])
            upper[row], lower[row] = workspace.stats[BEST, slot], workspace.stats[SECOND, slot]
    return n_ambiguous
