"""Nearest-center search for high-dimensional rows, with 8-bit or 16-bit integer dot products.

With x' and c' the quantized vectors, |x·c - x'·c'| <= |x - x'| |c| + |x'| |c - c'|. This bound typically leaves one or
two candidate centers per row, which exact distances rerank. If a few axes hold most of the centers' variance, as the
brightness does in image patches, the coordinates on them stay in float32, and the bound applies to the far shorter
remainders. As in `fused_argmin`, each SIMD lane holds a different row.
"""

import math
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.quantization import multiply_words
from xpmeans._backends.cpu.assignment.quantized_centers import QuantizedCenters, loop_over_segments
from xpmeans._backends.cpu.assignment.tile_quantization import (
    FIRST_COORDINATE,
    GROUP_ROWS,
    NORM_BOUND,
    RESIDUAL_NORM,
    SCALE,
    SQ_NORM,
    ZERO_POINT,
    QuantizedTiles,
    allocate_tiles,
    multiply_add_integers,
    quantize_group,
    uses_segments,
)
from xpmeans._backends.cpu.compiler import LANES, TILE_CENTERS, TILE_ROWS, kernel
from xpmeans._backends.cpu.low_precision import (
    OUT_OF_RANGE,
    bound_center_sq_norm,
    compute_cost_error,
    compute_lower_bound,
    compute_row_term,
    compute_upper_bound,
    exceeds_max_sq_norm,
)
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import DenseRows, compute_exact_sq_dist, get_stored_dtype
from xpmeans._backends.cpu.simd import (
    F32,
    I8,
    I16,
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

WORDS_PER_STEP = 16 // LANES  # of the hot loop, which is unrolled on AVX2; the padded number of words is even
PANEL_CENTERS = 256  # whose costs are stored at a time
MAX_CANDIDATES = 32  # of one row
MAX_PAIRS = MAX_CANDIDATES * TILE_ROWS
# Once the reranking has taken as long as the next cascade stage needs for MAX_EXCESS_ROWS more rows than were labeled,
# ROWS_TO_SKIP rows are passed on to that stage.
MAX_EXCESS_ROWS = 64
ROWS_TO_SKIP = 2048
UPPER, SECOND = range(2)
COUNT, LABEL = range(2)


class QuantizedArgminWorkspace(NamedTuple):
    """Per-thread scratch for a tile of rows. A *pair* is a row and a center that may be its nearest.

    zero : (1,) uint8 or int16, whose dtype selects the kernel's variant.
    row_indices : (TILE_ROWS + GROUP_ROWS,) intp, the rows of the tile and those that follow.
    tile : the quantized rows.
    costs : (PANEL_CENTERS, TILE_ROWS) float32 lower bounds for one panel of centers, without the row term.
    bounds : (2, TILE_ROWS) float32 in the units of `costs`: the UPPER bound of the nearest center, and the SECOND
        cost, which is the lowest outside the pairs.
    masks : (PANEL_CENTERS + 1,) int64, a center's offset in the panel times 2**32, plus the bitmask of its pairs.
    pairs, pair_costs : (MAX_PAIRS,) intp, `center * TILE_ROWS + slot`, and float32.
    candidates : (2, TILE_ROWS) int32, the COUNT of each row's pairs and its LABEL.
    sq_distances : (2, TILE_ROWS) float64, the two lowest exact squared distances of each reranked row.
    """

    zero: Any
    row_indices: Any
    tile: QuantizedTiles
    costs: Any
    bounds: Any
    masks: Any
    pairs: Any
    pair_costs: Any
    candidates: Any
    sq_distances: Any


def allocate_workspace(n_features: int, dtype: type[np.integer[Any]]) -> QuantizedArgminWorkspace:
    """Allocate a workspace for rows quantized to `dtype` (uint8 or int16)."""
    return QuantizedArgminWorkspace(
        zero=np.zeros(1, dtype),
        row_indices=np.empty(TILE_ROWS + GROUP_ROWS, np.intp),
        tile=allocate_tiles(1, TILE_ROWS, n_features, dtype),
        costs=allocate_aligned((PANEL_CENTERS, TILE_ROWS)),
        bounds=np.empty((2, TILE_ROWS), np.float32),
        masks=np.empty(PANEL_CENTERS + 1, np.int64),
        pairs=np.empty(MAX_PAIRS, np.intp),
        pair_costs=np.empty(MAX_PAIRS, np.float32),
        candidates=np.empty((2, TILE_ROWS), np.int32),
        sq_distances=np.empty((2, TILE_ROWS)),
    )


@simd_intrinsic(types.boolean)
def _quantize_rows(
    code: CodeGenerator, rows: DenseRows, transform: ApproxTransform, axes: Buffer, workspace: QuantizedArgminWorkspace
) -> Value:
    """Quantize the rows of the tile, and return whether all of them are finite and in range."""
    tile, element = workspace.tile, workspace.zero.element
    with code.loop(0, TILE_ROWS, GROUP_ROWS) as slot:
        quantize_group(code, rows, transform, axes, workspace.row_indices, slot, tile, TILE_ROWS, element, ZERO_POINT)
    return exceeds_max_sq_norm(tile.stats.load(SQ_NORM, 0, lanes=TILE_ROWS)).to_bitmask().equals(0)


def _multiply_tiles(
    code: CodeGenerator,
    rows: DenseRows,
    packed: QuantizedCenters,
    center_tile: Value,
    workspace: QuantizedArgminWorkspace,
) -> list[Value]:
    """Return, for each center of `center_tile`, its integer dot products with the rows. This is the hot loop."""
    element = workspace.zero.element
    row_words, center_words = workspace.tile.words.view_as(I32), packed.tiles.words.view_as(I32)
    offsets = range(0, TILE_ROWS, LANES)
    # If the rows are consecutive, the next tile is prefetched at an even rate during the products with all centers.
    first_row, next_row = (workspace.row_indices.load(slot) for slot in (0, TILE_ROWS))
    n_center_tiles, n_words, _ = center_words.shape
    bytes_per_word = code.constant(TILE_ROWS * get_stored_dtype(rows.X).itemsize * 32 // element.width, F32)
    step = (bytes_per_word / n_center_tiles.to(F32)).min(64 / WORDS_PER_STEP).call_intrinsic("ceil").to_integer()
    step = (next_row - first_row).equals(TILE_ROWS).where(step, 0)
    sums = [[Variable(code.constant(0, I32, LANES)) for _ in offsets] for _ in range(TILE_CENTERS)]
    with loop_over_segments(code, packed, element) as (segment, word_range):
        corrections = [packed.bias_corrections.load(center_tile, segment, i).repeat(LANES) for i in range(TILE_CENTERS)]
        accumulator_type = I16 if uses_segments(element) else I32
        segment_sums = [[Variable(value.bitcast_lanes(accumulator_type)) for _ in offsets] for value in corrections]
        with code.loop(*word_range, WORDS_PER_STEP) as first_word:
            if rows.subset_indices is None and rows.X.array_type.layout == "C":
                rows.X.view_as(I8).prefetch(next_row + GROUP_ROWS, (center_tile * n_words + first_word) * step)
            for word in (first_word + i for i in range(WORDS_PER_STEP)):
                vectors = [row_words.load(0, 0, word * TILE_ROWS + offset, lanes=LANES) for offset in offsets]
                for i, totals in enumerate(segment_sums):
                    center = center_words.load(center_tile, 0, word * TILE_CENTERS + i).repeat(LANES)
                    for total, vector in zip(totals, vectors, strict=True):
                        total.value = multiply_add_integers(total.value, vector, center, element)
        ones = code.constant(1, I16, 2 * LANES).bitcast_lanes(I32)
        for total, segment_sum in zip(chain(*sums), chain(*segment_sums), strict=True):
            words = segment_sum.value.bitcast_lanes(I32)
            total.value += multiply_words(words, ones) if uses_segments(element) else words
    return [concat_values([total.value for total in totals]) for totals in sums]


def _bound_tile_costs(
    code: CodeGenerator,
    packed: QuantizedCenters,
    center_tile: Value,
    products: list[Value],
    workspace: QuantizedArgminWorkspace,
) -> Value:
    """Store the lower bounds on the costs of `center_tile`, and return each row's lowest upper bound."""
    row_stats = workspace.tile.stats.with_row_length(TILE_ROWS)
    first = center_tile * TILE_CENTERS

    def load_center_stat(field: Value | int, offset: int) -> Value:
        return packed.tiles.stats.load(field, first + offset)

    scale = row_stats.load(SCALE, 0, lanes=TILE_ROWS)
    estimates = [
        Variable((product.to(F32) * load_center_stat(SCALE, i)).fma(scale, load_center_stat(SQ_NORM, i)))
        for i, product in enumerate(products)
    ]
    with code.loop(FIRST_COORDINATE, packed.axes.shape[0] + FIRST_COORDINATE) as field:
        coordinates = row_stats.load(field, 0, lanes=TILE_ROWS)
        for i, estimate in enumerate(estimates):
            estimate.value = coordinates.fma(load_center_stat(field, i), estimate.value)
    norm, residual = (row_stats.load(field, 0, lanes=TILE_ROWS) for field in (NORM_BOUND, RESIDUAL_NORM))
    costs = workspace.costs.with_row_length(TILE_ROWS)
    min_upper = workspace.bounds.load(UPPER, 0, lanes=TILE_ROWS)
    for i, estimate in enumerate(estimates):
        error = residual.fma(load_center_stat(NORM_BOUND, i), norm * load_center_stat(RESIDUAL_NORM, i))
        costs.store(estimate.value - error, (first & PANEL_CENTERS - 1) + i, 0)
        min_upper = min_upper.min(estimate.value + error)
    return min_upper


def _append_pairs(
    code: CodeGenerator,
    workspace: QuantizedArgminWorkspace,
    first: Value,
    n_centers: Value,
    threshold: Value,
    n_pairs: Variable,
) -> None:
    """Append the pairs of the panel at center `first` that are within `threshold`, unless they exceed MAX_PAIRS.

    The other centers update the SECOND cost. Which centers qualify is unpredictable, so no branch depends on it.
    """
    costs, masks = workspace.costs.with_row_length(TILE_ROWS), workspace.masks
    second = Variable(workspace.bounds.load(SECOND, 0, lanes=TILE_ROWS))
    first_pair = n_pairs.value
    index = Variable(code.constant(0, I64))
    with code.loop(0, n_centers) as offset:
        cost = costs.load(offset, 0, lanes=TILE_ROWS)
        second.value = second.value.min((cost <= threshold).where(code.constant(math.inf, F32), cost))
        mask = (cost <= threshold).to_bitmask()
        masks.store(offset << 32 | mask, index.value)
        index.value += mask.not_equals(0).to(I64, signed=False)
        n_pairs.value += mask.call_intrinsic("ctpop")
    workspace.bounds.store(second.value, SECOND, 0)
    index.value = code.constant(0, I64)
    with code.loop(first_pair, (n_pairs.value <= MAX_PAIRS).where(n_pairs.value, 0)) as pair:
        mask = masks.load(index.value)
        remaining = mask & mask - 1
        offset, slot = mask >> 32, (mask - remaining - 1).call_intrinsic("ctpop")
        workspace.pairs.store((first + offset) * TILE_ROWS + slot, pair)
        workspace.pair_costs.store(costs.load(offset, slot), pair)
        masks.store(remaining, index.value)
        index.value += remaining.to(I32).equals(0).to(I64, signed=False)


def _filter_pairs(code: CodeGenerator, workspace: QuantizedArgminWorkspace, n_pairs: Value, max_count: Value) -> Value:
    """Count each row's pairs within its final UPPER bound, and store one as its LABEL.

    Keep the pairs of the rows whose COUNT is from 2 to `max_count`, and return their number.
    """
    pairs = workspace.pairs
    bounds, candidates = (buffer.with_row_length(TILE_ROWS) for buffer in (workspace.bounds, workspace.candidates))
    n_kept = Variable(code.constant(0, I64))
    with code.loop(0, n_pairs) as index:
        pair, cost = pairs.load(index), workspace.pair_costs.load(index)
        slot = pair & TILE_ROWS - 1
        is_kept = cost <= bounds.load(UPPER, slot)
        bounds.store(bounds.load(SECOND, slot).min(is_kept.where(code.constant(math.inf, F32), cost)), SECOND, slot)
        candidates.store(candidates.load(COUNT, slot) + is_kept.to(I32, signed=False), COUNT, slot)
        pairs.store(pair, n_kept.value)
        n_kept.value += is_kept.to(I64, signed=False)
    n_reranked = Variable(code.constant(0, I64))
    with code.loop(0, n_kept.value) as index:
        pair = pairs.load(index)
        slot = pair & TILE_ROWS - 1
        candidates.store((pair >> TILE_ROWS.bit_length() - 1).to(I32), LABEL, slot)
        count = candidates.load(COUNT, slot).to(I64)
        pairs.store(pair, n_reranked.value)
        n_reranked.value += (count.not_equals(1) & (count <= max_count)).to(I64, signed=False)
    return n_reranked.value


@simd_intrinsic(types.intp)
def _find_candidates(
    code: CodeGenerator,
    rows: DenseRows,
    transform: ApproxTransform,
    packed: QuantizedCenters,
    workspace: QuantizedArgminWorkspace,
    max_count: Value,
) -> Value:
    """Fill `workspace.candidates` and `workspace.bounds`, which then include the row term.

    Return the number of pairs to rerank. If the pairs exceed MAX_PAIRS, every COUNT is zero.
    """
    transform = transform._replace(relative_error=packed.relative_error)
    bounds = workspace.bounds
    n_clusters = packed.centers.shape[0]
    sq_norm = workspace.tile.stats.load(SQ_NORM, 0, lanes=TILE_ROWS)

    def compute_threshold() -> Value:
        upper = bounds.load(UPPER, 0, lanes=TILE_ROWS)
        return upper + compute_cost_error(transform, sq_norm, bound_center_sq_norm(sq_norm, upper + sq_norm))

    bounds.store(code.constant(math.inf, F32, 2 * TILE_ROWS), 0, 0)
    workspace.candidates.store(code.constant(0, I32, TILE_ROWS), COUNT, 0)
    n_pairs = Variable(code.constant(0, I64))
    with code.loop(0, n_clusters, PANEL_CENTERS) as first:
        n_centers = (n_clusters - first).min(PANEL_CENTERS)
        with code.loop(first, first + n_centers, TILE_CENTERS) as center:
            center_tile = center >> TILE_CENTERS.bit_length() - 1
            products = _multiply_tiles(code, rows, packed, center_tile, workspace)
            bounds.store(_bound_tile_costs(code, packed, center_tile, products, workspace), UPPER, 0)
        _append_pairs(code, workspace, first, n_centers, compute_threshold(), n_pairs)
    bounds.store(compute_threshold(), UPPER, 0)
    n_reranked = _filter_pairs(code, workspace, (n_pairs.value <= MAX_PAIRS).where(n_pairs.value, 0), max_count)
    for field in UPPER, SECOND:
        bounds.store(bounds.load(field, 0, lanes=TILE_ROWS) + compute_row_term(transform, sq_norm), field, 0)
    return n_reranked


@kernel
def assign_labels(
    rows: DenseRows,
    transform: ApproxTransform,
    packed: QuantizedCenters,
    start: int,
    count: int,
    row_indices: Array,
    labels: Array,
    upper: Array,
    lower: Array,
    workspace: QuantizedArgminWorkspace,
    ambiguous_rows: Array,
) -> int:
    """Assign `count` rows to their nearest centers, except those with an exact tie or too many candidates.

    row_indices : (count,) int32, relative to `start`; or empty for consecutive rows from `start`.
    labels : (n_samples,) int32, output. Ambiguous rows get no label.
    upper, lower : (n_samples,) float32 distance bounds, output; or empty if no bounds are kept.
    ambiguous_rows : (count + 8,) int32, output: the unassigned rows, relative to `start`.

    Return the number of ambiguous rows, or `OUT_OF_RANGE`.
    """
    tile_rows, candidates, sq_distances = workspace.row_indices, workspace.candidates, workspace.sq_distances
    max_count = min(MAX_CANDIDATES, 3 + len(packed.centers) // 8)
    row_budget = 2 + len(packed.centers) // 16  # the exact distances that take as long as a row in the next stage
    n_ambiguous = n_skipped = excess = 0
    for offset in range(0, count, TILE_ROWS):
        n_rows = min(TILE_ROWS, count - offset)
        for slot in range(TILE_ROWS + GROUP_ROWS):
            index = np.uintp(min(offset + slot, count - 1))
            tile_rows[slot] = start + (np.intp(row_indices[index]) if len(row_indices) else np.intp(index))
        n_pairs = 0
        # The next stage needs the inverse norms of skipped rows too.
        needs_rows = offset >= n_skipped or rows.inverse_norms is not None
        if needs_rows and not _quantize_rows(rows, transform, packed.axes, workspace):
            return OUT_OF_RANGE
        if offset < n_skipped:
            for slot in range(TILE_ROWS):
                candidates[COUNT, slot] = 0
        else:
            n_pairs = _find_candidates(rows, transform, packed, workspace, max_count)
        for slot in range(TILE_ROWS):
            sq_distances[0, slot] = sq_distances[1, slot] = np.inf
        for i in range(n_pairs):
            center, pair_slot = divmod(np.uintp(workspace.pairs[i]), np.uintp(TILE_ROWS))
            sq_dist = compute_exact_sq_dist(rows, tile_rows[pair_slot], packed.centers, center)
            best = sq_distances[0, pair_slot]
            candidates[LABEL, pair_slot] = np.int32(center) if sq_dist < best else candidates[LABEL, pair_slot]
            sq_distances[0, pair_slot] = min(best, sq_dist)
            sq_distances[1, pair_slot] = min(sq_distances[1, pair_slot], max(best, sq_dist))
        excess += n_pairs
        for slot in range(n_rows):
            row = np.uintp(tile_rows[slot])
            best, second = sq_distances[0, slot], sq_distances[1, slot]
            if (candidates[COUNT, slot] == 1) + (best < second) == 0:
                ambiguous_rows[n_ambiguous] = tile_rows[slot] - start
                n_ambiguous += 1
                excess += 2 * row_budget
                continue
            labels[row] = candidates[LABEL, slot]
            if len(upper):
                upper[row] = compute_upper_bound(min(workspace.bounds[UPPER, slot], best * transform.sq_bound_scale))
                lower[row] = compute_lower_bound(min(workspace.bounds[SECOND, slot], second * transform.sq_bound_scale))
        excess = 0 if offset < n_skipped else max(0, excess - n_rows * row_budget)
        if excess > MAX_EXCESS_ROWS * row_budget:
            n_skipped = offset + ROWS_TO_SKIP
    return n_ambiguous
