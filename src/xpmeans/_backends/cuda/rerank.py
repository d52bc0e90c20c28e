"""Exact labels for the rows that the low-precision pass leaves ambiguous.

`ambiguous` is (n_rows, RECORD_SIZE) int32. A record holds a row, its runner-up and its search scope. Most rows have
just two candidates, their provisional label and the runner-up. For the rest the runner-up is -1, and the slots are
divided into 32 equal ranges: only the ranges in the record's bit mask are searched again.
"""

import triton
import triton.language as tl

from xpmeans._backends.cuda.common import (
    ACTIVE_COUNT,
    AMBIGUOUS_COUNT,
    INFINITY,
    TIED,
    compute_exact_sq_dist,
    is_last_program,
    reserve_positions,
)
from xpmeans._backends.cuda.packing import SCALE, TERM, load_transformed

ROW, RUNNER_UP, THRESHOLD, RANGE_MASK, RECORD_SIZE = (tl.constexpr(index) for index in range(5))
ALL_RANGES = tl.constexpr(-1)
MAX_INDEX = tl.constexpr(2**31 - 1)


@triton.jit
def append_ambiguous(
    ambiguous: tl.tensor,
    status: tl.tensor,
    selected: tl.tensor,
    row: tl.tensor,
    runner_up: tl.tensor,
    threshold: tl.tensor,
    range_mask: tl.tensor,
) -> None:
    """Append the `selected` rows. A center is a candidate if its cost without the row's term is at most `threshold`."""
    record = ambiguous + reserve_positions(status + AMBIGUOUS_COUNT, selected).to(tl.int64) * RECORD_SIZE
    field = tl.arange(0, RECORD_SIZE)[None, :]
    scope = tl.where(field == THRESHOLD, threshold.to(tl.int32, bitcast=True)[:, None], range_mask[:, None])
    values = tl.where(field == ROW, row.to(tl.int32)[:, None], tl.where(field == RUNNER_UP, runner_up[:, None], scope))
    tl.store(record[:, None] + field, values, selected[:, None])


@triton.jit
def rerank_exact(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    approx_scale: tl.tensor,
    approx_offset: tl.tensor,
    exact_centers: tl.tensor,
    center_values: tl.tensor,
    center_stats: tl.tensor,
    slot_centers: tl.tensor,
    n_slots: tl.tensor,
    used_slots: tl.tensor,
    range_size: tl.tensor,
    ambiguous: tl.tensor,
    labels: tl.tensor,
    status: tl.tensor,
    problem_rows: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    DIMS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    CENTERS: tl.constexpr,
) -> None:
    """Overwrite `labels` (n_rows,) int32 of the ambiguous rows, and empty the lists. `packing` describes the centers.

    Bounds need no update: those of an ambiguous row hold whichever candidate wins. `problem_rows` is the number of rows
    of each problem, or None if there is only one.
    """
    count = tl.load(status + AMBIGUOUS_COUNT)
    # Pairs start from the last program and searches from the first, so that short lists share no program.
    for first in range((tl.num_programs(0) - 1 - tl.program_id(0)) * PAIRS, count, tl.num_programs(0) * PAIRS):
        pairs = ambiguous + tl.minimum(first + tl.arange(0, PAIRS), count - 1).to(tl.int64) * RECORD_SIZE
        _compare_pairs(x, inverse_norms, scale, exact_centers, pairs, labels, status, D)
    used_ranges = ((1 << tl.cdiv(used_slots, range_size).to(tl.int64)) - 1).to(tl.int32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        records = ambiguous + tl.minimum(first + tl.arange(0, ROWS), count - 1).to(tl.int64) * RECORD_SIZE
        row = tl.load(records + ROW).to(tl.int64)
        threshold = tl.load(records + THRESHOLD).to(tl.float32, bitcast=True)
        needs_search = tl.load(records + RUNNER_UP) < 0
        range_mask = tl.where(needs_search, tl.load(records + RANGE_MASK) & used_ranges, 0)
        first_slot = tl.zeros((ROWS, 1), tl.int32)
        row_offset = approx_offset
        if problem_rows is not None:
            problem = row.to(tl.int32) // problem_rows
            first_slot = problem[:, None] * used_slots
            row_offset = approx_offset + problem.to(tl.int64)[:, None, None] * D
        best = tl.full((ROWS,), INFINITY, tl.float64)
        label = tl.zeros((ROWS,), tl.int32)
        tie_count = tl.zeros((ROWS,), tl.int32)
        while tl.max((range_mask != 0).to(tl.int32)) > 0:
            range_start = tl.maximum(_find_lowest_bit(range_mask), 0)[:, None] * range_size
            range_end = tl.where(range_mask[:, None] != 0, tl.minimum(range_start + range_size, used_slots), 0)
            for offset in range(0, range_size, CENTERS):
                slot = range_start + offset + tl.arange(0, CENTERS)[None, :]
                center = tl.load(slot_centers + (first_slot + slot), slot < range_end, -1)
                slot = first_slot + tl.where(slot < range_end, slot, 0)
                products = _multiply_by_slots(
                    x, inverse_norms, row, approx_scale, row_offset, center_values, slot, D, WIDTH, DIMS
                )
                center_scale = tl.load(center_stats + SCALE * n_slots + slot)
                cost = products * center_scale + tl.load(center_stats + TERM * n_slots + slot)
                center = tl.where(cost <= threshold[:, None], center, -1)
                if tl.max(center) >= 0:
                    rows = tl.ravel(tl.broadcast_to(row[:, None], center.shape))
                    candidate = tl.ravel(center)
                    sq_dist = compute_exact_sq_dist(
                        x, inverse_norms, rows, scale, exact_centers, candidate, candidate >= 0, D, 8
                    )
                    best, label, tie_count = _merge_best(best, label, tie_count, sq_dist.reshape(center.shape), center)
            range_mask &= range_mask - 1
        tl.store(labels + row, label, needs_search)
        tl.store(status + TIED + tl.zeros((ROWS,), tl.int32), 1, tie_count > 1)
    if is_last_program(status):
        tl.store(status + AMBIGUOUS_COUNT, 0)
        tl.store(status + ACTIVE_COUNT, 0)


@triton.jit
def _compare_pairs(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    centers: tl.tensor,
    records: tl.tensor,
    labels: tl.tensor,
    status: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Relabel the rows of `records` that have exactly two candidates, by their float64 distances."""
    row = tl.load(records + ROW).to(tl.int64)
    runner_up = tl.load(records + RUNNER_UP)
    is_pair = runner_up >= 0
    label = tl.maximum(tl.load(labels + row, is_pair, 0), 0)  # a row that is out of range may have chosen padding
    sq_dist = compute_exact_sq_dist(x, inverse_norms, row, scale, centers, label, is_pair, D, 16)
    other_sq_dist = compute_exact_sq_dist(x, inverse_norms, row, scale, centers, runner_up, is_pair, D, 16)
    is_tied = is_pair & (other_sq_dist == sq_dist)
    tl.debug_barrier()  # every thread must have read the provisional label
    tl.store(labels + row, runner_up, is_pair & ((other_sq_dist < sq_dist) | (is_tied & (runner_up < label))))
    tl.store(status + TIED + tl.zeros(row.shape, tl.int32), 1, is_tied)


@triton.jit
def _find_lowest_bit(bits: tl.tensor) -> tl.tensor:
    """Return the index of the lowest set bit, from the exponent of its float32 value."""
    return ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127


@triton.jit
def _multiply_by_slots(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    row: tl.tensor,
    approx_scale: tl.tensor,
    approx_offset: tl.tensor,
    center_values: tl.tensor,
    slot: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """Return the float32 dot products of `row` (ROWS,) with the packed centers in `slot` (ROWS, CENTERS)."""
    products = tl.zeros((slot.shape[0], slot.shape[1], DIMS), tl.float32)
    for start in range(0, WIDTH, DIMS):
        column = start + tl.arange(0, DIMS)[None, None, :]
        values = tl.load(center_values + slot[:, :, None].to(tl.int64) * WIDTH + column).to(tl.float32)
        products = tl.fma(
            values,
            load_transformed(x, inverse_norms, row[:, None, None], column, approx_scale, approx_offset, D),
            products,
        )
    return tl.sum(products, 2)


@triton.jit
def _merge_best(
    best: tl.tensor, label: tl.tensor, tie_count: tl.tensor, sq_dist: tl.tensor, center: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each row's minimum squared distance so far, the lowest center that attains it, and how many do."""
    minimum = tl.minimum(best, tl.min(tl.where(center >= 0, sq_dist, INFINITY), 1))
    is_minimum = (center >= 0) & (sq_dist == minimum[:, None])
    label = tl.minimum(tl.where(best == minimum, label, MAX_INDEX), tl.min(tl.where(is_minimum, center, MAX_INDEX), 1))
    return minimum, label, tl.where(best == minimum, tie_count, 0) + tl.sum(is_minimum.to(tl.int32), 1)
