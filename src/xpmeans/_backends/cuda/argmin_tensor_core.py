"""Nearest centers on tensor cores. The product and the minimum are fused, so no matrix of distances exists.

A cost (see `packing`) becomes an int32 *key*: its float32 bits, with the slot's position within the tile in the lowest
ones. An integer minimum then finds the position too. Negative costs sort in reverse, which is harmless: they precede
all others, and two of them make the row ambiguous.

A tile's columns are reduced in four *lanes*, which are the four threads that hold a row of the accumulator. So the
loop over tiles exchanges nothing between threads.
"""

import triton
import triton.language as tl

from xpmeans._backends.cuda.common import (
    ACTIVE_COUNT,
    HALTED,
    MIN_UPPER_BOUND,
    get_tile_rows,
    locate_tile,
    store_bounds,
)
from xpmeans._backends.cuda.packing import (
    ERROR,
    ROW_STATS_SIZE,
    SCALE,
    SLOT_ALIGNMENT,
    TERM,
    choose_scale,
    compute_error,
    count_slots,
    flag_out_of_range,
    invert_scale,
    load_transformed,
    round_to_float16,
)
from xpmeans._backends.cuda.rerank import ALL_RANGES, append_ambiguous

MAX_KEY = tl.constexpr(0x7F000000)  # above every real center's
POSITION_BITS_ERROR = tl.constexpr(2.0**-15)  # of a float32 whose lowest 8 bits are replaced


@triton.jit
def _multiply_tiles(rows: tl.tensor, centers: tl.tensor, WIDTH: tl.constexpr, DIMS: tl.constexpr) -> tl.tensor:
    """Return (ROWS, CENTERS) dot products. An operand is a tile of vectors, or pointers to their first DIMS columns."""
    if WIDTH == DIMS:
        if rows.dtype.is_ptr():
            rows = tl.load(rows)
        if centers.dtype.is_ptr():
            centers = tl.load(centers)
        products = tl.dot(rows, tl.trans(centers))
    else:
        products = tl.zeros((rows.shape[0], centers.shape[0]), tl.float32)
        for column in range(0, WIDTH, DIMS):
            products = tl.dot(tl.load(rows + column), tl.trans(tl.load(centers + column)), products)
    return products


@triton.jit
def _find_two_smallest_keys(
    products: tl.tensor, row_term: tl.tensor, row_scale: tl.tensor, center_term: tl.tensor, center_scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return each lane's two smallest keys (ROWS, 4), of costs divided by `row_scale`. Position bits omit the lane."""
    CENTERS: tl.constexpr = products.shape[1]
    inverse = invert_scale(row_scale)
    terms = tl.fma(center_term[None, :], inverse[:, None], (row_term * inverse)[:, None])
    costs = tl.fma(products, center_scale[None, :], terms)
    # One instruction makes a key if only one of its operands is a compile-time constant. That is the position, without
    # the lane's two bits; so the mask is hidden from the compiler, behind a term that is always zero.
    cost_mask = -CENTERS | tl.num_programs(1) - 1
    keys = costs.to(tl.int32, bitcast=True) & cost_mask | (tl.arange(0, CENTERS) & -7)[None, :]
    keys = tl.reshape(keys, (products.shape[0], CENTERS // 8, 4, 2))
    smallest = tl.min(tl.min(keys, 1), 2)
    # The subtraction wraps the smallest key around to the largest unsigned value.
    excess = (keys + (-1 - smallest)[:, None, :, None]).to(tl.uint32, bitcast=True)
    return smallest, tl.min(tl.min(excess, 1), 2).to(tl.int32, bitcast=True) + smallest + 1


@triton.jit
def _decode_cost(key: tl.tensor, CENTERS: tl.constexpr) -> tl.tensor:
    """Return a lower bound on the cost encoded in `key`, or zero if that cost is negative."""
    return tl.maximum(key & -CENTERS, 0).to(tl.float32, bitcast=True)


@triton.jit
def _add_margin(key: tl.tensor, margin: tl.tensor) -> tl.tensor:
    return tl.fma(key.to(tl.float32, bitcast=True), 1 + 2.0**-8, margin).to(tl.int32, bitcast=True)


@triton.jit
def assign_all_centers(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    approx_scale: tl.tensor,
    approx_offset: tl.tensor,
    relative_error: tl.tensor,
    row_values: tl.tensor,
    row_stats: tl.tensor,
    n_rows: tl.tensor,
    row_list: tl.tensor,
    is_listed: tl.tensor,
    center_values: tl.tensor,
    center_stats: tl.tensor,
    slot_centers: tl.tensor,
    used_slots: tl.tensor,
    range_size: tl.tensor,
    labels: tl.tensor,
    upper_bounds: tl.tensor,
    lower_bounds: tl.tensor,
    group_count: tl.tensor,
    group_stride: tl.tensor,
    ambiguous: tl.tensor,
    status: tl.tensor,
    n_problems: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    CENTERS: tl.constexpr,
) -> None:
    """Label all `n_rows` rows, or those in `row_list` if `is_listed`, and append near ties to `ambiguous`.

    Each program processes one tile of rows from `row_values` and `row_stats`. If those are None, it packs the rows from
    `x` itself, which requires `WIDTH == DIMS`. With `n_problems`, `n_rows` and `used_slots` are those of each problem,
    `used_slots` is a multiple of CENTERS, and `approx_offset` is (n_problems, D).

    labels : (n_rows,) int32.
    upper_bounds, lower_bounds : (n_rows,) and (group_count, n_rows) float32.
    """
    count = tl.where(is_listed != 0, tl.load(status + ACTIVE_COUNT), n_rows)
    problem, first = locate_tile(n_rows, n_problems, ROWS)
    if (tl.load(status + HALTED) != 0) | (first >= count):
        return
    row, is_valid = get_tile_rows(row_list, is_listed != 0, count, first, ROWS)
    if n_problems is not None:
        first_slot = problem * (used_slots // CENTERS) * CENTERS  # shows the compiler that loads stay aligned
        row += problem * n_rows
        approx_offset += problem * D
        center_values += first_slot * WIDTH
        center_stats += first_slot
        slot_centers += first_slot
    column = tl.arange(0, DIMS)[None, :]
    if row_values is None:
        values = load_transformed(x, inverse_norms, row[:, None], column, approx_scale, approx_offset, D)
        sq_norm = tl.sum(values * values, 1)
        flag_out_of_range(status, sq_norm)
        row_scale = choose_scale(tl.max(tl.abs(values), 1))
        rows, sq_residuals = round_to_float16(values, row_scale)
        row_error = compute_error(sq_norm, tl.sum(sq_residuals, 1), relative_error, D)
        row_term = sq_norm - row_error
    else:
        rows = row_values + row[:, None] * WIDTH + column
        if WIDTH == DIMS:
            rows = tl.load(rows)
        row_term = tl.load(row_stats + row * ROW_STATS_SIZE + TERM)
        row_scale = tl.load(row_stats + row * ROW_STATS_SIZE + SCALE)
        row_error = tl.load(row_stats + row * ROW_STATS_SIZE + ERROR)

    # For each lane: the two best tiles' smallest keys, a bound on all other keys, and the ranges that hold a key
    # within `margin` of the best.
    n_slots = count_slots(used_slots, n_problems)
    margin = (8 * row_error * invert_scale(row_scale))[:, None]
    best = tl.full((ROWS, 4), MAX_KEY, tl.int32)
    second = best
    rest = best
    best_start = tl.zeros((ROWS, 4), tl.int32)
    second_start = best_start
    range_mask = best_start
    position = tl.arange(0, CENTERS)
    centers = center_values + (position[:, None] * WIDTH + column)
    range_end = range_size
    range_bit = tl.full((), 1, tl.int32)
    for start in range(0, used_slots, CENTERS):
        center_term = tl.load(center_stats + TERM * n_slots + start + position)
        center_scale = tl.load(center_stats + SCALE * n_slots + start + position)
        products = _multiply_tiles(rows, centers + tl.cast(start, tl.int64) * WIDTH, WIDTH, DIMS)
        smallest, next_smallest = _find_two_smallest_keys(products, row_term, row_scale, center_term, center_scale)
        range_bit = tl.where(start < range_end, range_bit, range_bit << 1)
        range_end = tl.where(start < range_end, range_end, range_end + range_size)
        range_mask = tl.where(best > _add_margin(smallest, margin), 0, range_mask)
        range_mask = tl.where(smallest > _add_margin(best, margin), range_mask, range_mask | range_bit)
        rest = tl.minimum(tl.minimum(rest, next_smallest), tl.maximum(second, smallest))
        second_start = tl.where(smallest < best, best_start, tl.where(smallest < second, start, second_start))
        second = tl.minimum(second, tl.maximum(best, smallest))
        best_start = tl.where(smallest < best, start, best_start)
        best = tl.minimum(best, smallest)

    lane = tl.arange(0, 4)[None, :]
    best_slot = best_start + (best & CENTERS - 1) + 2 * lane
    second_slot = second_start + (second & CENTERS - 1) + 2 * lane
    key = tl.min(best, 1)
    slot = tl.max(tl.where(best == key[:, None], best_slot, 0), 1)
    cost = _decode_cost(key, CENTERS) * row_scale
    limit = cost * (1 + 2 * POSITION_BITS_ERROR) + 2 * (row_error + tl.load(center_stats + ERROR * n_slots + slot))
    limit_key = ((limit * invert_scale(row_scale)).to(tl.int32, bitcast=True) | CENTERS - 1)[:, None]
    lane_counts = (
        (best <= limit_key).to(tl.int32) + (second <= limit_key).to(tl.int32) + tl.where(rest <= limit_key, 3, 0)
    )
    candidate_count = tl.sum(lane_counts, 1)
    slot_sum = tl.sum(tl.where(best <= limit_key, best_slot, 0) + tl.where(second <= limit_key, second_slot, 0), 1)
    runner_up = tl.load(slot_centers + slot_sum - slot, candidate_count == 2, -1)
    is_ambiguous = candidate_count > 1

    tl.store(labels + row, tl.load(slot_centers + slot), is_valid)
    other_key = tl.min(tl.minimum(tl.where(best_slot == slot[:, None], second, best), rest), 1)
    sq_lower = _decode_cost(tl.where(is_ambiguous, key, other_key), CENTERS) * row_scale
    store_bounds(upper_bounds, lower_bounds, group_count, group_stride, row, is_valid, limit, sq_lower)
    range_mask = tl.where(best <= limit_key, range_mask, 0)
    range_mask = tl.where((best < 0) | (limit_key > _add_margin(best, margin)), ALL_RANGES, range_mask)
    merged_mask = tl.zeros((ROWS,), tl.int32)
    for index in tl.static_range(4):
        merged_mask |= tl.sum(tl.where(lane == index, range_mask, 0), 1)
    append_ambiguous(
        ambiguous, status, is_valid & is_ambiguous, row, runner_up, limit - row_term + row_error, merged_mask
    )


@triton.jit
def _load_listed_rows(row_list: tl.tensor, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.load(row_list + tl.minimum(first + tl.arange(0, ROWS), count - 1))


@triton.jit
def assign_by_group(
    row_values: tl.tensor,
    row_stats: tl.tensor,
    n_rows: tl.tensor,
    row_lists: tl.tensor,
    list_lengths: tl.tensor,
    segment_rows: tl.tensor,
    center_values: tl.tensor,
    center_stats: tl.tensor,
    lower_bounds: tl.tensor,
    group_count: tl.tensor,
    group_stride: tl.tensor,
    second_costs: tl.tensor,
    WIDTH: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    CENTERS: tl.constexpr,
) -> None:
    """Compare one group of CENTERS slots with the rows that `bounds.filter_groups` listed for it in one segment.

    Programs with adjacent ids share a segment, so its rows stay in the L2 cache.

    lower_bounds : (group_count, n_rows) float32. Gets a bound for the group's nearest center, with its position
        in the lowest bits.
    second_costs : (n_rows,) int32, lowered to the float32 bits of the cost of the group's second nearest center.
    """
    count = tl.load(list_lengths + tl.program_id(0))
    if count == 0:
        return
    group = tl.program_id(0) % group_count
    row_list = row_lists + group.to(tl.int64) * n_rows + tl.program_id(0) // group_count * segment_rows
    n_slots = tl.cdiv(group_count * CENTERS, SLOT_ALIGNMENT) * SLOT_ALIGNMENT
    slot = group * CENTERS + tl.arange(0, CENTERS)
    column = tl.arange(0, DIMS)[None, :]
    centers = center_values + slot[:, None].to(tl.int64) * WIDTH + column
    if WIDTH == DIMS:
        centers = tl.load(centers)
    lower_bounds += group * group_stride
    # The compiler prefetches only a product's operands, so the loop itself loads the rows' statistics one tile ahead.
    row = _load_listed_rows(row_list, 0, count, ROWS)
    next_row = _load_listed_rows(row_list, ROWS, count, ROWS)
    row_term = tl.load(row_stats + row * ROW_STATS_SIZE + TERM)
    row_scale = tl.load(row_stats + row * ROW_STATS_SIZE + SCALE)
    for first in range(0, count, ROWS):
        later_row = _load_listed_rows(row_list, first + 2 * ROWS, count, ROWS)
        next_term = tl.load(row_stats + next_row * ROW_STATS_SIZE + TERM)
        next_scale = tl.load(row_stats + next_row * ROW_STATS_SIZE + SCALE)
        rows = row_values + _load_listed_rows(row_list, first, count, ROWS)[:, None].to(tl.int64) * WIDTH + column
        products = _multiply_tiles(rows, centers, WIDTH, DIMS)
        center_term = tl.load(center_stats + TERM * n_slots + slot)
        center_scale = tl.load(center_stats + SCALE * n_slots + slot)
        smallest, next_smallest = _find_two_smallest_keys(products, row_term, row_scale, center_term, center_scale)
        smallest |= 2 * tl.arange(0, 4)[None, :]
        key = tl.min(smallest, 1)
        next_key = tl.min(tl.where(smallest == key[:, None], next_smallest, smallest), 1)
        # The factor also covers the approximate root. Repeated rows at the list's end store the same values again.
        bound = tl.sqrt(_decode_cost(key, CENTERS) * row_scale) * (1 - 1.1 * POSITION_BITS_ERROR) - 2 * MIN_UPPER_BOUND
        bound_bits = bound.to(tl.int32, bitcast=True) & -CENTERS | key & CENTERS - 1
        tl.store(lower_bounds + row, bound_bits.to(tl.float32, bitcast=True))
        second_cost = _decode_cost(next_key, CENTERS) * row_scale
        tl.atomic_min(second_costs + row, second_cost.to(tl.int32, bitcast=True), sem="relaxed")
        row = tl.maximum(next_row, 0)  # Triton does not pipeline a loop that merely passes a value on
        next_row = later_row
        row_term = next_term
        row_scale = next_scale
    tl.debug_barrier()
    tl.store(list_lengths + tl.program_id(0), 0)
