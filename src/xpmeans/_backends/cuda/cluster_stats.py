"""Cluster statistics that are bitwise identical on every run, by a counting sort and a segmented sum.

An *entry* is a row that joins or leaves a cluster. Entries are sorted into *buckets*, in no fixed order within one.
Only integer addition is associative, so each bucket is summed in a fixed-point format that just holds its largest
term times its size. A scale for each bucket keeps one huge row from reducing the precision of other clusters.

A cluster has `2**copy_bits` buckets, so that few clusters do not make atomics contend.

buckets : (bucket_count, BUCKET_SIZE) int64, zero between passes.
integers : (bucket_count, SCALAR_COUNT + D) int64, zero between passes.
reassigned_rows : (n_rows,) int32.
entry_squares : (2 * n_rows,) float64 weighted squared deviations, at `2 * row + is_leaving`.
entries : (2 * n_rows,) int64, sorted: the bucket in the high half, and `2 * row + is_leaving` in the low half.
"""

import triton
import triton.language as tl

from xpmeans._backends import types
from xpmeans._backends.cuda.common import ENTRY_COUNT, HALTED, REASSIGNED_COUNT, is_last_program, load_values

WEIGHT = tl.constexpr(types.WEIGHT_COLUMN)
SQ_SUM = tl.constexpr(types.SQ_SUM_COLUMN)
COUNT = tl.constexpr(types.COUNT_COLUMN)
WEIGHT_MAGNITUDE = tl.constexpr(types.WEIGHT_MAGNITUDE_COLUMN)
SQ_MAGNITUDE = tl.constexpr(types.SQ_MAGNITUDE_COLUMN)
FIRST_SUM = tl.constexpr(types.FIRST_SUM_COLUMN)
# After the scalar columns of `types`, two more hold the rounding residuals of WEIGHT and SQ_SUM, times FRACTION_SCALE.
# Without them, a million small terms beside one outlier could vanish from the inertia.
SCALAR_COUNT = tl.constexpr(8)
FRACTION_SCALE = tl.constexpr(2.0**30)
SIZE, CURSOR, MAX_WEIGHT, MAX_SQUARE, BUCKET_SIZE = (tl.constexpr(index) for index in range(5))


@triton.jit
def _load_clusters(
    labels: tl.tensor, old_labels: tl.tensor, has_old_labels: tl.tensor, row: tl.tensor, is_valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the cluster that each row joins and the one that it leaves; -1 means no cluster."""
    return tl.load(labels + row, is_valid, -1), tl.load(old_labels + row, is_valid & (has_old_labels != 0), -1)


@triton.jit
def _load_weights(weights: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.full(row.shape, 1.0, tl.float64) if weights is None else tl.load(weights + row)


@triton.jit
def _get_bucket(cluster: tl.tensor, row: tl.tensor, copy_bits: tl.tensor) -> tl.tensor:
    return (cluster << copy_bits) + (row & (1 << copy_bits) - 1)


@triton.jit
def _update_maximum(maxima: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    bits = values.to(tl.int64, bitcast=True)  # non-negative floats sort as their bits do
    tl.atomic_max(maxima, bits, mask & (bits > tl.load(maxima, mask, 0)), sem="relaxed")


@triton.jit
def _add_to_buckets(
    buckets: tl.tensor, bucket: tl.tensor, weight: tl.tensor, square: tl.tensor, destination: tl.tensor
) -> None:
    """Store each entry's `square` at `destination`, and update its bucket's size and maxima."""
    mask = (bucket >= 0) & (weight > 0)
    record = buckets + bucket * BUCKET_SIZE
    tl.store(destination, square, mask)
    _update_maximum(record + MAX_WEIGHT, weight, mask)
    _update_maximum(record + MAX_SQUARE, square, mask)
    tl.atomic_add(record + SIZE, tl.full(bucket.shape, 1, tl.int64), mask, sem="relaxed")


@triton.jit
def count_entries(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    weights: tl.tensor,
    shift_points: tl.tensor,
    labels: tl.tensor,
    old_labels: tl.tensor,
    has_old_labels: tl.tensor,
    n_rows: tl.tensor,
    copy_bits: tl.tensor,
    bucket_count: tl.tensor,
    buckets: tl.tensor,
    reassigned_rows: tl.tensor,
    entry_squares: tl.tensor,
    reassigned_count: tl.tensor,
    status: tl.tensor,
    D: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """List the rows whose `labels` differ from `old_labels`, count their entries, and compute the bucket offsets.

    labels, old_labels : (n_rows,) int32.
    shift_points : (n_clusters, D) float64.
    reassigned_count : float64 counter, increased by the number of listed rows.
    """
    if tl.load(status + HALTED) != 0:
        return
    for block_start in range(tl.program_id(0) * BLOCK, n_rows, tl.num_programs(0) * BLOCK):
        block = block_start + tl.arange(0, BLOCK)
        block_labels, block_old_labels = _load_clusters(labels, old_labels, has_old_labels, block, block < n_rows)
        flags = (block_labels != block_old_labels).to(tl.int32)
        count = tl.sum(flags)
        if count > 0:
            block_list = reassigned_rows + tl.atomic_add(status + REASSIGNED_COUNT, count, sem="relaxed")
            tl.store(block_list + tl.cumsum(flags) - 1, block, flags != 0)
            tl.debug_barrier()
            for first in range(0, count, ROWS):
                position = first + tl.arange(0, ROWS)
                row = tl.load(block_list + tl.minimum(position, count - 1), volatile=True)
                new_cluster, old_cluster = _load_clusters(labels, old_labels, has_old_labels, row, position < count)
                new_squares = tl.zeros((ROWS, DIMS), tl.float64)
                old_squares = tl.zeros((ROWS, DIMS), tl.float64)
                for start in range(0, D, DIMS):
                    column = start + tl.arange(0, DIMS)[None, :]
                    values = load_values(x, inverse_norms, row[:, None].to(tl.int64), column, column < D, D)
                    values = values.to(tl.float64) * scale
                    new_squares = _add_squares(new_squares, values, shift_points, new_cluster, column, D)
                    old_squares = _add_squares(old_squares, values, shift_points, old_cluster, column, D)
                weight = _load_weights(weights, row)
                bucket = _get_bucket(new_cluster, row, copy_bits)
                _add_to_buckets(buckets, bucket, weight, weight * tl.sum(new_squares, 1), entry_squares + 2 * row)
                if has_old_labels != 0:
                    bucket = _get_bucket(old_cluster, row, copy_bits)
                    square = weight * tl.sum(old_squares, 1)
                    _add_to_buckets(buckets, bucket, weight, square, entry_squares + 2 * row + 1)
    if is_last_program(status):
        entry_count = tl.zeros((), tl.int32)
        for first_bucket in range(0, bucket_count, 1024):
            index = first_bucket + tl.arange(0, 1024)
            sizes = tl.load(buckets + index * BUCKET_SIZE + SIZE, index < bucket_count, 0, volatile=True).to(tl.int32)
            starts = entry_count + tl.cumsum(sizes) - sizes
            tl.store(buckets + index * BUCKET_SIZE + CURSOR, starts.to(tl.int64), sizes > 0)
            entry_count += tl.sum(sizes)
        tl.store(status + ENTRY_COUNT, entry_count)
        tl.atomic_add(reassigned_count, tl.load(status + REASSIGNED_COUNT, volatile=True).to(tl.float64), sem="relaxed")


@triton.jit
def _add_squares(
    squares: tl.tensor,
    values: tl.tensor,
    shift_points: tl.tensor,
    cluster: tl.tensor,
    column: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    cluster = cluster[:, None].to(tl.int64)
    deviations = values - tl.load(shift_points + cluster * D + column, (cluster >= 0) & (column < D), 0.0)
    return tl.fma(deviations, deviations, squares)


@triton.jit
def _scatter_entries(
    buckets: tl.tensor, entries: tl.tensor, bucket: tl.tensor, index: tl.tensor, has_weight: tl.tensor
) -> None:
    mask = (bucket >= 0) & has_weight
    ones = tl.full(bucket.shape, 1, tl.int64)
    position = tl.atomic_add(buckets + bucket * BUCKET_SIZE + CURSOR, ones, mask, sem="relaxed")
    tl.store(entries + position, bucket.to(tl.int64) << 32 | index, mask)


@triton.jit
def sort_entries(
    weights: tl.tensor,
    labels: tl.tensor,
    old_labels: tl.tensor,
    has_old_labels: tl.tensor,
    copy_bits: tl.tensor,
    buckets: tl.tensor,
    reassigned_rows: tl.tensor,
    entries: tl.tensor,
    status: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Fill `entries` in bucket order, and copy the reassigned rows' `labels` to `old_labels`."""
    count = tl.load(status + REASSIGNED_COUNT)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        position = first + tl.arange(0, ROWS)
        row = tl.load(reassigned_rows + position, position < count, 0)
        new_cluster, old_cluster = _load_clusters(labels, old_labels, has_old_labels, row, position < count)
        has_weight = _load_weights(weights, row) > 0
        _scatter_entries(buckets, entries, _get_bucket(new_cluster, row, copy_bits), 2 * row, has_weight)
        _scatter_entries(buckets, entries, _get_bucket(old_cluster, row, copy_bits), 2 * row + 1, has_weight)
        tl.store(old_labels + row, new_cluster, (position < count) & (has_old_labels != 0))


@triton.jit
def _compute_power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _load_exponents(buckets: tl.tensor, bucket: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the exponents of 2 that scale a bucket's weights, squares and deviations to sums below 2**62."""
    record = buckets + bucket * BUCKET_SIZE
    size = tl.load(record + SIZE).to(tl.int32)
    free_bits = 62 - (((size + 1).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126)
    weight = (tl.load(record + MAX_WEIGHT) >> 52).to(tl.int32) - 1022
    square = (tl.load(record + MAX_SQUARE) >> 52).to(tl.int32) - 1022
    # A weighted deviation is at most the geometric mean of its weight and its weighted square.
    exponents = free_bits - weight, free_bits - square, free_bits - (weight + square + 1 >> 1)
    return tl.minimum(exponents[0], 1000), tl.minimum(exponents[1], 1000), tl.minimum(exponents[2], 1000)


@triton.jit
def _round_to_integer(values: tl.tensor) -> tl.tensor:
    return (values + tl.where(values < 0, -0.5, 0.5).to(tl.float64)).to(tl.int64)


@triton.jit
def _is_weight_column(column: tl.tensor) -> tl.tensor:
    return (column == WEIGHT) | (column == WEIGHT_MAGNITUDE) | (column == FIRST_SUM + WEIGHT)


@triton.jit
def _compute_scalar_terms(weight: tl.tensor, square: tl.tensor, is_leaving: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Return the fixed-point terms (LANES, SCALAR_COUNT) int64 of already scaled (LANES, 1) values."""
    values = tl.where(_is_weight_column(column), weight, square)
    integer_part = _round_to_integer(values)
    terms = tl.where(
        column >= FIRST_SUM, _round_to_integer((values - integer_part.to(tl.float64)) * FRACTION_SCALE), integer_part
    )
    terms = tl.where(column == COUNT, 1, terms)
    return tl.where(is_leaving & (column != WEIGHT_MAGNITUDE) & (column != SQ_MAGNITUDE), -terms, terms)


@triton.jit
def _sum_runs(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    weights: tl.tensor,
    shift_points: tl.tensor,
    copy_bits: tl.tensor,
    buckets: tl.tensor,
    entry_squares: tl.tensor,
    entries: tl.tensor,
    integers: tl.tensor,
    count: tl.tensor,
    program: tl.tensor,
    program_count: tl.tensor,
    column: tl.tensor,
    D: tl.constexpr,
    LANES: tl.constexpr,
    SCALARS: tl.constexpr,
) -> None:
    """Each lane sums a run of consecutive entries in registers, and adds to `integers` where a bucket ends."""
    run_length = tl.maximum(tl.cdiv(count, program_count * LANES), 4)
    if program * LANES * run_length < count:
        first = (program * LANES + tl.arange(0, LANES)[:, None]) * run_length
        in_range = column < (SCALAR_COUNT if SCALARS else D)
        sums = tl.zeros((LANES, column.shape[1]), tl.int64)
        entry = tl.load(entries + first, first < count, 0)
        for step in range(run_length):
            has_next = (step + 1 < run_length) & (first + step + 1 < count)
            next_entry = tl.load(entries + first + step + 1, has_next, 0)
            bucket = (entry >> 32).to(tl.int32)
            index = entry & 0xFFFFFFFF
            row = index >> 1
            is_leaving = (index & 1) != 0
            weight = _load_weights(weights, row)
            weight_exponent, square_exponent, deviation_exponent = _load_exponents(buckets, bucket)
            mask = (first + step < count) & in_range
            if SCALARS:
                square = tl.load(entry_squares + index, first + step < count, 0.0) * _compute_power_of_two(
                    square_exponent
                )
                sums += _compute_scalar_terms(
                    weight * _compute_power_of_two(weight_exponent), square, is_leaving, column
                )
            else:
                shift_point = tl.load(shift_points + (bucket >> copy_bits).to(tl.int64) * D + column, mask, 0.0)
                deviations = load_values(x, inverse_norms, row, column, mask, D).to(tl.float64) * scale - shift_point
                terms = deviations * tl.where(is_leaving, -weight, weight)
                sums += _round_to_integer(terms * _compute_power_of_two(deviation_exponent))
            is_end = ~has_next | ((next_entry >> 32).to(tl.int32) != bucket)
            destination = integers + bucket.to(tl.int64) * (SCALAR_COUNT + D) + (0 if SCALARS else SCALAR_COUNT)
            tl.atomic_add(destination + column, sums, mask & is_end, sem="relaxed")
            sums = tl.where(is_end, 0, sums)
            entry = next_entry


@triton.jit
def sum_entries(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    weights: tl.tensor,
    shift_points: tl.tensor,
    copy_bits: tl.tensor,
    buckets: tl.tensor,
    entry_squares: tl.tensor,
    entries: tl.tensor,
    integers: tl.tensor,
    column_tile_count: tl.tensor,
    status: tl.tensor,
    D: tl.constexpr,
    DIMS: tl.constexpr,
    LANES: tl.constexpr,
    SCALAR_LANES: tl.constexpr,
) -> None:
    """Add the entries to `integers`. Each program sums either the scalar columns or one tile of DIMS features."""
    count = tl.load(status + ENTRY_COUNT)
    tile = tl.program_id(0) % (column_tile_count + 1)
    program = tl.program_id(0) // (column_tile_count + 1)
    program_count = tl.num_programs(0) // (column_tile_count + 1)
    scratch = copy_bits, buckets, entry_squares, entries, integers, count, program, program_count
    if tile == column_tile_count:
        scalar = tl.arange(0, SCALAR_COUNT)[None, :]
        _sum_runs(x, inverse_norms, scale, weights, shift_points, *scratch, scalar, D, SCALAR_LANES, True)
    else:
        column = tile * DIMS + tl.arange(0, DIMS)[None, :]
        _sum_runs(x, inverse_norms, scale, weights, shift_points, *scratch, column, D, LANES, False)


@triton.jit
def add_to_stats(
    n_clusters: tl.tensor,
    buckets: tl.tensor,
    integers: tl.tensor,
    stats: tl.tensor,
    status: tl.tensor,
    D: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    COPIES: tl.constexpr,
) -> None:
    """Add `integers` to the float64 `stats` (n_clusters, FIRST_SUM + D), and reset the scratch arrays."""
    cluster = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    is_valid = cluster < n_clusters
    bucket = tl.minimum(cluster, n_clusters - 1)[:, :, None] * COPIES + tl.arange(0, COPIES)[None, :, None]
    is_used = is_valid[:, :, None] & (tl.load(buckets + bucket * BUCKET_SIZE + SIZE) > 0)
    integers += bucket.to(tl.int64) * (SCALAR_COUNT + D)
    stats += cluster.to(tl.int64) * (FIRST_SUM + D)
    tl.store(status + REASSIGNED_COUNT, 0)
    tl.store(status + ENTRY_COUNT, 0)
    if tl.max(is_used.to(tl.int32)) > 0:
        weight_exponent, square_exponent, deviation_exponent = _load_exponents(buckets, bucket)
        scalar = tl.arange(0, SCALAR_COUNT)[None, None, :]
        integer_part = tl.load(integers + scalar, is_used & (scalar < FIRST_SUM), 0).to(tl.float64)
        fraction = tl.load(integers + FIRST_SUM + scalar, is_used & (scalar <= SQ_SUM), 0).to(tl.float64)
        exponent = tl.where(scalar == COUNT, 0, tl.where(_is_weight_column(scalar), weight_exponent, square_exponent))
        changes = tl.sum((integer_part + fraction * (1 / FRACTION_SCALE)) * _compute_power_of_two(-exponent), 1)
        scalar_column = tl.arange(0, SCALAR_COUNT)[None, :]
        tl.atomic_add(stats + scalar_column, changes, is_valid & (scalar_column < FIRST_SUM), sem="relaxed")
        for start in range(0, D, DIMS):
            column = start + tl.arange(0, DIMS)[None, :]
            sums = tl.load(integers + SCALAR_COUNT + column[:, None, :], is_used & (column < D)[:, None, :], 0)
            deviations = tl.sum(sums.to(tl.float64) * _compute_power_of_two(-deviation_exponent), 1)
            # One addition per address, so the order does not matter.
            tl.atomic_add(stats + FIRST_SUM + column, deviations, is_valid & (column < D), sem="relaxed")
        tl.debug_barrier()
        for start in range(0, SCALAR_COUNT + D, DIMS):
            cleared = start + tl.arange(0, DIMS)[None, None, :]
            tl.store(integers + cleared, 0, is_used & (cleared < SCALAR_COUNT + D))
        tl.debug_barrier()
        field = tl.arange(0, BUCKET_SIZE)[None, None, :]
        tl.store(buckets + bucket * BUCKET_SIZE + field, 0, is_used & (field < BUCKET_SIZE))
