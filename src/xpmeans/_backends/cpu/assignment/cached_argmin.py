"""Nearest-center search over the cached int16 rows, against all centers, for repeated passes.

As in `fused_argmin`, each SIMD lane holds a different row. A pass reads a half or a quarter of the input's bytes and
does not depend on its type, so it is compiled once. The costs of a tile of rows are kept: they give a lower bound for
each group of centers, and the few candidates of an ambiguous row.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.fused_argmin import Top2, transpose_4x4
from xpmeans._backends.cpu.assignment.quantization import QuantizedRows, count_words, multiply_add_words
from xpmeans._backends.cpu.assignment.quantized_bounds import (
    SCALE,
    SQ_NORM,
    Int16Centers,
    bound_closer_cost,
    bound_distance_above,
    bound_distance_below,
    count_padded_centers,
)
from xpmeans._backends.cpu.compiler import LANES, TILE_CENTERS, TILE_ROWS, kernel
from xpmeans._backends.cpu.low_precision import OUT_OF_RANGE, compute_row_term, exceeds_max_sq_norm
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import DenseRows, compute_exact_sq_dist, prefetch_row
from xpmeans._backends.cpu.simd import (
    F32,
    I32,
    I64,
    Buffer,
    CodeGenerator,
    Value,
    Variable,
    concat_values,
    simd_intrinsic,
)
from xpmeans._utils.array_api import Array

WORDS_PER_LINE = 16
PREFETCH_WORDS = 2048
PREFETCH_PAIRS = 6
GRACE_ROWS = 1024  # added to the row count in the limit on candidates, so that a few rows do not trigger it
BEST, SECOND, THRESHOLD = range(2, 5)
ROW, CENTER = range(2)
NO_GROUPS = np.empty((0, 0), np.int32)


class CachedArgminWorkspace(NamedTuple):
    """Per-thread scratch for one tile of rows. Costs are without the row term.

    row_indices : (TILE_ROWS,) intp.
    words : (n_words, TILE_ROWS) int32, the transposed rows.
    stats : (5, TILE_ROWS) float32: SQ_NORM, SCALE, the BEST and the SECOND cost, and the candidates' THRESHOLD.
    labels : (TILE_ROWS,) int32.
    costs : (n_padded, TILE_ROWS) float32, infinite for the padding of `Int16Centers`.
    """

    row_indices: Any
    words: Any
    stats: Any
    labels: Any
    costs: Any


def allocate_workspace(n_clusters: int, n_features: int) -> CachedArgminWorkspace:
    """Allocate a `CachedArgminWorkspace`."""
    costs = allocate_aligned((count_padded_centers(n_clusters), TILE_ROWS))
    costs[n_clusters:] = np.inf
    words = allocate_aligned((count_words(n_features), TILE_ROWS), np.int32)
    labels = allocate_aligned((TILE_ROWS,), np.int32)
    return CachedArgminWorkspace(np.empty(TILE_ROWS, np.intp), words, allocate_aligned((5, TILE_ROWS)), labels, costs)


def allocate_pairs(n_rows: int, n_clusters: int, max_pairs_per_row: float) -> Array:
    """Allocate the `pairs` of `find_candidates`, whose last tile may exceed the limit."""
    return np.empty((2, int(max_pairs_per_row * (n_rows + GRACE_ROWS)) + TILE_ROWS * n_clusters + 2), np.int32)


def _for_each_row(code: CodeGenerator, workspace: CachedArgminWorkspace, is_consecutive: Value, emit: Any) -> None:
    """Call `emit(row, slot, lanes)` once for a tile of consecutive rows, and otherwise in a scalar loop."""
    with code.if_then(is_consecutive):
        emit(workspace.row_indices.load(0), 0, TILE_ROWS)
    with code.loop(0, is_consecutive.where(code.constant(0, I64), TILE_ROWS)) as slot:
        emit(workspace.row_indices.load(slot), slot, None)


@simd_intrinsic()
def _select_rows(
    code: CodeGenerator,
    workspace: CachedArgminWorkspace,
    start: Value,
    row_indices: Buffer,
    offset: Value,
    count: Value,
) -> None:
    """Set `workspace.row_indices` to the tile at `offset` of the `count` rows. A partial tile repeats its last row."""
    indices = (concat_values([code.constant(slot, I64) for slot in range(TILE_ROWS)]) + offset).min(count - 1)
    workspace.row_indices.store(indices + start, 0)
    with code.loop(0, row_indices.shape[0].equals(0).where(code.constant(0, I64), TILE_ROWS)) as slot:
        workspace.row_indices.store(row_indices.load((offset + slot).min(count - 1)).to(I64) + start, slot)


@simd_intrinsic(types.boolean)
def _load_tile(
    code: CodeGenerator, cached: QuantizedRows, n_words: Value, workspace: CachedArgminWorkspace, is_consecutive: Value
) -> Value:
    """Transpose the selected rows into `workspace`. Return whether all of them are finite and in range."""
    with code.loop(0, TILE_ROWS, LANES) as first:
        rows = [workspace.row_indices.load(first + lane) for lane in range(LANES)]
        with code.loop(0, n_words, 8) as word:
            # Each 256 bits of the eight vectors hold an 8 x 8 block.
            vectors = [concat_values([cached.words.load(row, word, lanes=8) for row in rows[i::8]]) for i in range(8)]
            for offset, (low, high) in enumerate(
                zip(transpose_4x4(vectors[:4]), transpose_4x4(vectors[4:]), strict=True)
            ):
                for half in (0, 4):
                    lanes = [lane // 8 * 8 + half + lane % 4 + lane % 8 // 4 * LANES for lane in range(LANES)]
                    workspace.words.with_row_length(TILE_ROWS).store(
                        low.shuffle(lanes, high), word + (half + offset), first
                    )

    def copy_stats(row: Value, slot: Value | int, lanes: int | None) -> None:
        workspace.stats.store(cached.rounded_sq_norms.load(row, lanes=lanes), SQ_NORM, slot)
        workspace.stats.store(cached.scales.load(row, lanes=lanes), SCALE, slot)

    _for_each_row(code, workspace, is_consecutive, copy_stats)
    return exceeds_max_sq_norm(workspace.stats.load(SQ_NORM, 0, lanes=TILE_ROWS)).to_bitmask().equals(0)


@simd_intrinsic()
def _scan_centers(
    code: CodeGenerator,
    cached: QuantizedRows,
    packed: Int16Centers,
    n_words: Value,
    workspace: CachedArgminWorkspace,
    start: Value,
    row_indices: Buffer,
    next_offset: Value,
    rows_per_tile: Value,
    words_per_step: Value,
) -> None:
    """Store the costs of the tile's rows, their two lowest, and their labels. This is the hot loop.

    Loading overlaps with the arithmetic: the TILE_ROWS rows at `next_offset` are prefetched, `words_per_step` in each
    step if they are consecutive, and otherwise `rows_per_tile` for each tile of centers.
    """
    infinity = code.constant(math.inf, F32, TILE_ROWS)
    tile_top2, offset_top2 = (Top2(code, infinity, infinity) for _ in range(2))
    min_by_offset = [Variable(infinity) for _ in range(TILE_CENTERS)]
    row_words = workspace.words.with_row_length(TILE_ROWS)
    prefetch_word, prefetch_index = Variable(code.constant(0, I64)), Variable(next_offset)
    with code.loop(0, packed.centers.shape[0], TILE_CENTERS) as first:
        stop = (prefetch_index.value + rows_per_tile).min(next_offset + TILE_ROWS).min(row_indices.shape[0])
        with (
            code.loop(prefetch_index.value, stop) as index,
            code.loop(0, n_words + (WORDS_PER_LINE - 8), WORDS_PER_LINE) as word,
        ):
            cached.words.prefetch(start + row_indices.load(index).to(I64), word)
        prefetch_index.value = stop
        sums = [[Variable(code.constant(0, I32, LANES)) for _ in range(0, TILE_ROWS, LANES)] for _ in min_by_offset]
        with code.loop(0, n_words) as word:
            cached.words.prefetch(start + next_offset, prefetch_word.value)
            prefetch_word.value += words_per_step
            rows = [row_words.load(word, slot, lanes=LANES) for slot in range(0, TILE_ROWS, LANES)]
            for offset, totals in enumerate(sums):
                center = packed.words.load(first + offset, word).repeat(LANES)
                for total, words in zip(totals, rows, strict=True):
                    total.value = multiply_add_words(total.value, words, center)
        row_scales = workspace.stats.load(SCALE, 0, lanes=TILE_ROWS)
        tile_minimum = infinity
        for offset, (totals, minimum) in enumerate(zip(sums, min_by_offset, strict=True)):
            sq_norm, scale = (packed.terms.load(field, first + offset) for field in (SQ_NORM, SCALE))
            costs = (concat_values([total.value for total in totals]).to(F32) * scale).fma(row_scales, sq_norm)
            workspace.costs.with_row_length(TILE_ROWS).store(costs, first + offset, 0)
            minimum.value = minimum.value.min(costs)
            tile_minimum = tile_minimum.min(costs) if offset else costs
        tile_top2.update(tile_minimum, first.to(I32))
    for offset, minimum in enumerate(min_by_offset):
        offset_top2.update(minimum.value, code.constant(offset, I32))
    workspace.stats.store(tile_top2.best.value, BEST, 0)
    workspace.stats.store(tile_top2.second.value.min(offset_top2.second.value), SECOND, 0)
    workspace.labels.store(tile_top2.index.value + offset_top2.index.value, 0)


@simd_intrinsic(types.intp)
def _store_results(
    code: CodeGenerator,
    packed: Int16Centers,
    workspace: CachedArgminWorkspace,
    labels: Buffer,
    upper: Buffer,
    lower: Buffer,
    is_consecutive: Value,
) -> Value:
    """Store the tile's labels, thresholds and bounds on all centers. Return a bitmask of the ambiguous rows."""
    stats = workspace.stats
    sq_norm, scale, best, second = (stats.load(field, 0, lanes=TILE_ROWS) for field in (SQ_NORM, SCALE, BEST, SECOND))
    row_term = compute_row_term(packed.error, sq_norm)
    upper_bound = bound_distance_above(packed.error, best + row_term, sq_norm, scale)
    threshold = bound_closer_cost(packed.error, best + row_term, upper_bound, sq_norm, scale) - row_term
    stats.store(threshold, THRESHOLD, 0)
    is_ambiguous = second <= threshold
    with_bounds = upper.shape[0].not_equals(0)
    with code.if_then(with_bounds):
        stats.store(upper_bound, BEST, 0)
        # The label of an ambiguous row may change, so its lower bound covers every center.
        stats.store(bound_distance_below(packed.error, is_ambiguous.where(best, second) + row_term, scale), SECOND, 0)

    def store_row(row: Value, slot: Value | int, lanes: int | None) -> None:
        labels.store(workspace.labels.load(slot, lanes=lanes), row)
        with code.if_then(with_bounds):
            upper.store(stats.load(BEST, slot, lanes=lanes), row)
            lower.store(stats.load(SECOND, slot, lanes=lanes), 0, row)

    _for_each_row(code, workspace, is_consecutive, store_row)
    return is_ambiguous.to_bitmask()


@simd_intrinsic()
def _store_group_bounds(
    code: CodeGenerator,
    packed: Int16Centers,
    members: Buffer,
    workspace: CachedArgminWorkspace,
    ambiguous_mask: Value,
    lower: Buffer,
    is_consecutive: Value,
) -> None:
    """Store the tile's lower bound for each group. The costs of the unambiguous rows' own centers become infinite."""
    costs = workspace.costs.with_row_length(TILE_ROWS)
    with code.loop(0, TILE_ROWS) as slot:
        is_ambiguous = ((ambiguous_mask >> slot) & 1).not_equals(0)
        center = is_ambiguous.where(packed.centers.shape[0], workspace.labels.load(slot).to(I64))
        costs.store(code.constant(math.inf, F32), center, slot)
    sq_norm, scale = (workspace.stats.load(field, 0, lanes=TILE_ROWS) for field in (SQ_NORM, SCALE))
    row_term = compute_row_term(packed.error, sq_norm)
    with code.loop(0, members.shape[0]) as group:
        minimum = Variable(code.constant(math.inf, F32, TILE_ROWS))
        with code.loop(0, members.shape[1]) as member:
            minimum.value = minimum.value.min(costs.load(members.load(group, member), 0, lanes=TILE_ROWS))
        workspace.stats.store(bound_distance_below(packed.error, minimum.value + row_term, scale), SECOND, 0)
        lower.prefetch(group, workspace.row_indices.load(0) + 4 * TILE_ROWS)
        _for_each_row(
            code,
            workspace,
            is_consecutive,
            lambda row, slot, lanes: lower.store(workspace.stats.load(SECOND, slot, lanes=lanes), group, row),
        )


@simd_intrinsic(types.intp)
def _append_candidates(
    code: CodeGenerator,
    workspace: CachedArgminWorkspace,
    start: Value,
    n_clusters: Value,
    ambiguous_mask: Value,
    pairs: Buffer,
    n_pairs: Value,
) -> Value:
    """Append the candidates of the row in the lowest slot of `ambiguous_mask`, and return the new `n_pairs`."""
    slot = ((ambiguous_mask - 1) - (ambiguous_mask & (ambiguous_mask - 1))).call_intrinsic("ctpop")
    threshold = workspace.stats.load(THRESHOLD, slot)
    count = Variable(n_pairs)
    with code.loop(0, n_clusters) as center:
        pairs.store(center.to(I32), CENTER, count.value)
        cost = workspace.costs.with_row_length(TILE_ROWS).load(center, slot)
        count.value += (cost <= threshold).to(I64, signed=False)
    with code.loop(n_pairs, count.value) as index:
        pairs.store((workspace.row_indices.load(slot) - start).to(I32), ROW, index)
    return count.value


@kernel
def find_candidates(
    cached: QuantizedRows,
    packed: Int16Centers,
    members: Array,
    start: int,
    count: int,
    row_indices: Array,
    labels: Array,
    upper: Array,
    lower: Array,
    workspace: CachedArgminWorkspace,
    pairs: Array,
    max_pairs_per_row: float,
) -> tuple[int, int]:
    """Assign up to `count` rows, and list the candidate centers of the ambiguous ones for `rerank_pairs`.

    members : (n_groups, group_size) int32, as in `CenterGroups`; or `NO_GROUPS`.
    row_indices : (count,) int32, relative to `start`; or empty for consecutive rows from `start`.
    labels : (n_samples,) int32, output.
    upper : (n_samples,) float32, output; or empty if no bounds are kept.
    lower : (n_groups, n_samples) float32, output unless `upper` is empty. One row for `NO_GROUPS`.
    pairs : from `allocate_pairs`, output: the ROW, relative to `start`, and the CENTER of each candidate, ascending.

    Stop early if there are over `max_pairs_per_row` candidates per row. Return the number of rows that were processed,
    or `OUT_OF_RANGE`, and the number of pairs.
    """
    n_clusters, n_features = packed.centers.shape
    n_words = (n_features + 1) // 2
    n_center_tiles = (n_clusters + TILE_CENTERS - 1) // TILE_CENTERS
    rows_per_tile = (TILE_ROWS + n_center_tiles - 1) // n_center_tiles
    words_per_step = (
        0 if len(row_indices) else (TILE_ROWS * cached.words.shape[1] - 1) // (n_center_tiles * n_words) + 1
    )
    lookahead = max(TILE_ROWS, PREFETCH_WORDS // cached.words.shape[1])
    n_pairs = 0
    for offset in range(0, count, TILE_ROWS):
        if n_pairs > max_pairs_per_row * (offset + GRACE_ROWS):
            return offset, n_pairs
        is_consecutive = len(row_indices) == 0 and offset + TILE_ROWS <= count
        _select_rows(workspace, start, row_indices, offset, count)
        if not _load_tile(cached, n_words, workspace, is_consecutive):
            return OUT_OF_RANGE, 0
        _scan_centers(
            cached, packed, n_words, workspace, start, row_indices, offset + lookahead, rows_per_tile, words_per_step
        )
        ambiguous_mask = _store_results(packed, workspace, labels, upper, lower, is_consecutive)
        if len(members):
            _store_group_bounds(packed, members, workspace, ambiguous_mask, lower, is_consecutive)
        ambiguous_mask &= (1 << min(count - offset, TILE_ROWS)) - 1
        while ambiguous_mask:
            n_pairs = _append_candidates(workspace, start, n_clusters, ambiguous_mask, pairs, n_pairs)
            ambiguous_mask &= ambiguous_mask - 1
    return count, n_pairs


@kernel
def rerank_pairs(rows: DenseRows, centers: Array, start: int, pairs: Array, n_pairs: int, labels: Array) -> bool:
    """Assign each row in the first `n_pairs` of `pairs` to its nearest candidate. Return whether any row had a tie.

    centers : (n_clusters, n_features) float64, in scaled units.
    labels : (n_samples,) int32, updated in place.
    """
    has_tie = False
    best = second = np.inf
    for i in range(n_pairs):
        row = np.uintp(start + pairs[ROW, i])
        prefetch_row(rows, start + pairs[ROW, min(i + PREFETCH_PAIRS, n_pairs - 1)])
        sq_dist = compute_exact_sq_dist(rows, row, centers, pairs[CENTER, i])
        labels[row] = pairs[CENTER, i] if sq_dist < best else labels[row]
        best, second = min(best, sq_dist), min(second, max(best, sq_dist))
        if i + 1 == n_pairs or pairs[ROW, i + 1] != pairs[ROW, i]:
            has_tie |= best == second
            best = second = np.inf
    return has_tie
