"""Kernels that compute distances from CSR rows to dense centers, in time proportional to the stored values.

Arguments shared by several kernels, here and in `stats_kernels`:

indices : (nnz,) int32 or int64, the column of each stored value; ascending and distinct within a row.
values : (nnz,) float32 or float64.
starts, stops : (n_samples,) int32 or int64, the range of each row in `indices` and `values`.
inverse_norms : (n_samples,) float64. A value in scaled units is `value * inverse_norm * scale`.
rows : (n_rows,) int64, the rows to process. Each program takes `ROWS` of them.
centers : (n_centers, n_features) float64, in scaled units.
norms : (n_centers, 3) float64, from `compute_center_norms`.
transposed : (n_features, n_tiles * CENTERS) float32, the centers in bound units, padded with zeros.
"""

import triton
import triton.language as tl

from xpmeans._backends.cuda.common import INFINITY, MIN_UPPER_BOUND, ROUND_DOWN, ROUND_UP

MAX_SQ_BOUND = tl.constexpr(2.0**120)  # exceeds every squared distance in bound units
# Below this fraction of a center's squared norm, a double-double subtraction leaves too few correct digits.
MIN_RELATIVE_SQ_DIST = tl.constexpr(2.0**-70)


@triton.jit
def get_block_range(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def load_row_ranges(
    starts: tl.tensor, stops: tl.tensor, inverse_norms: tl.tensor, row: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the start (int64), length (int32) and factor of each row. A masked row has length 0."""
    start = tl.load(starts + row, mask, 0)
    length = tl.load(stops + row, mask, 0) - start
    return start.to(tl.int64), length.to(tl.int32), tl.load(inverse_norms + row, mask, 0.0)


@triton.jit
def load_stored_values(
    indices: tl.tensor, values: tl.tensor, index: tl.tensor, mask: tl.tensor, inverse_norm: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the columns (int64) and scaled values (float64) at `index`; zeros where masked."""
    column = tl.load(indices + index, mask, 0).to(tl.int64)
    return column, tl.load(values + index, mask, 0.0).to(tl.float64) * inverse_norm * scale


@triton.jit
def _add_compensated(high: tl.tensor, low: tl.tensor, term: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Knuth's TwoSum: `low` accumulates the rounding errors of `high`."""
    total = high + term
    rounded_term = total - high
    return total, low + ((high - (total - rounded_term)) + (term - rounded_term))


@triton.jit
def compute_center_norms(
    centers: tl.tensor,
    n_centers: tl.tensor,
    n_features: tl.tensor,
    norms: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill `norms` with each center's squared norm as a double-double (high, low), and its number of nonzeros."""
    center = get_block_range(tl.program_id(0), ROWS)[:, None]
    is_valid = center < n_centers
    high = tl.zeros((ROWS, COLUMNS), tl.float64)
    low = tl.zeros((ROWS, COLUMNS), tl.float64)
    nonzero_count = tl.zeros((ROWS, COLUMNS), tl.int32)
    for first_column in range(0, n_features, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        coordinate = tl.load(centers + center * n_features + column, is_valid & (column < n_features), 0.0)
        high, low = _add_compensated(high, low, coordinate * coordinate)
        nonzero_count += (coordinate != 0).to(tl.int32)
    # Rounded to multiples of ulp(pivot), the lanes add up exactly in any order (Rump, Ogita and Oishi, 2008).
    pivot = 2 * tl.sum(high, 1, keep_dims=True)
    rounded = (pivot + high) - pivot
    remainder = tl.sum((high - rounded) + low, 1, keep_dims=True)
    norm_high, norm_low = _add_compensated(tl.sum(rounded, 1, keep_dims=True), 0.0, remainder)
    tl.store(norms + 3 * center, norm_high, is_valid)
    tl.store(norms + 3 * center + 1, norm_low, is_valid)
    tl.store(norms + 3 * center + 2, tl.sum(nonzero_count, 1, keep_dims=True).to(tl.float64), is_valid)


@triton.jit
def transpose_centers(
    centers: tl.tensor,
    n_centers: tl.tensor,
    n_features: tl.tensor,
    bound_scale: tl.tensor,
    transposed: tl.tensor,
    CENTERS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill `transposed`. Each program writes a tile of `COLUMNS` features and `CENTERS` centers."""
    n_tiles = tl.cdiv(n_centers, CENTERS)
    center = get_block_range(tl.program_id(0) % n_tiles, CENTERS)[None, :]
    column = get_block_range(tl.program_id(0) // n_tiles, COLUMNS)[:, None]
    coordinate = tl.load(centers + center * n_features + column, (center < n_centers) & (column < n_features), 0.0)
    destination = transposed + column * (n_tiles * CENTERS) + center
    tl.store(destination, (coordinate * bound_scale).to(tl.float32), column < n_features)


@triton.jit
def densify_rows(
    indices: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    n_rows: tl.tensor,
    n_features: tl.tensor,
    dense: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the rows, in scaled units, into `dense`: (n_rows, n_features) float64 zeros."""
    position = get_block_range(tl.program_id(0), ROWS)[:, None]
    is_valid = position < n_rows
    start, length, inverse_norm = load_row_ranges(
        starts, stops, inverse_norms, tl.load(rows + position, is_valid, 0), is_valid
    )
    for first_offset in range(0, tl.max(length), COLUMNS):
        offset = first_offset + tl.arange(0, COLUMNS)[None, :]
        column, value = load_stored_values(indices, values, start + offset, offset < length, inverse_norm, scale)
        tl.store(dense + position * n_features + column, value, offset < length)


@triton.jit
def _compute_exact_sq_dist(
    indices: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    inverse_norm: tl.tensor,
    scale: tl.tensor,
    centers: tl.tensor,
    norms: tl.tensor,
    n_features: tl.tensor,
    center: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Return float64 squared distances of the shape of `mask`, to which the rows and `center` broadcast.

    As in the CPU kernels: direct differences in the row's columns, in order, plus the rest of the center's norm.
    """
    coordinates = centers + center * n_features
    center_nonzero_count = tl.load(norms + 3 * center + 2, mask, 0.0).to(tl.int32)
    stored_sum = tl.zeros(mask.shape, tl.float64)
    high = tl.zeros(mask.shape, tl.float64)
    low = tl.zeros(mask.shape, tl.float64)
    unvisited_count = center_nonzero_count
    for offset in tl.range(0, tl.max(length), loop_unroll_factor=4):
        column, value = load_stored_values(indices, values, start + offset, offset < length, inverse_norm, scale)
        coordinate = tl.load(coordinates + column, (offset < length) & (center_nonzero_count > 0), 0.0)
        difference = value - coordinate
        stored_sum += difference * difference
        high, low = _add_compensated(high, low, coordinate * coordinate)
        unvisited_count -= (coordinate != 0).to(tl.int32)
    unstored_sum = (tl.load(norms + 3 * center, mask, 0.0) - high) + (tl.load(norms + 3 * center + 1, mask, 0.0) - low)
    # The count keeps a center that equals its row, such as a k-means++ center, off the O(n_features) path below.
    unstored_sum = tl.where(unvisited_count > 0, tl.maximum(unstored_sum, 0.0), 0.0)
    has_cancelled = (unvisited_count > 0) & (stored_sum + unstored_sum < high * MIN_RELATIVE_SQ_DIST)
    if tl.max(has_cancelled.to(tl.int32)) > 0:
        unstored_sum = tl.where(has_cancelled, 0.0, unstored_sum)
        cursor = tl.zeros_like(length)
        for feature in range(n_features):
            is_stored = tl.load(indices + start + cursor, cursor < length, -1) == feature
            unstored_coordinate = tl.load(coordinates + feature, has_cancelled & ~is_stored, 0.0)
            unstored_sum += unstored_coordinate * unstored_coordinate
            cursor += is_stored.to(tl.int32)
    return stored_sum + unstored_sum


@triton.jit
def compute_sq_distances(
    indices: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    n_rows: tl.tensor,
    centers: tl.tensor,
    norms: tl.tensor,
    n_features: tl.tensor,
    labels: tl.tensor,
    has_labels: tl.tensor,
    sq_dist: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Fill `sq_dist` (float64) with exact squared distances.

    If `has_labels`, it is (n_rows,), from each row to its center in `labels`, (n_rows,) int32. Otherwise it is
    (n_centers, n_rows), and the grid covers the rows once per center.
    """
    n_blocks = tl.cdiv(n_rows, ROWS)
    output_row = tl.program_id(0) // n_blocks
    position = get_block_range(tl.program_id(0) % n_blocks, ROWS)
    is_valid = position < n_rows
    start, length, inverse_norm = load_row_ranges(
        starts, stops, inverse_norms, tl.load(rows + position, is_valid, 0), is_valid
    )
    center = output_row + tl.load(labels + position, is_valid & (has_labels != 0), 0)
    result = _compute_exact_sq_dist(
        indices, values, start, length, inverse_norm, scale, centers, norms, n_features, center, is_valid
    )
    tl.store(sq_dist + output_row * n_rows + position, result, is_valid)


@triton.jit
def _bound_sq_distances(
    indices: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    inverse_norm: tl.tensor,
    scale: tl.tensor,
    bound_scale: tl.tensor,
    transposed: tl.tensor,
    norms: tl.tensor,
    n_centers: tl.tensor,
    center: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return lower and upper bounds, (ROWS, CENTERS) float32 in bound units, on the squared distances.

    `start`, `length` and `inverse_norm` are (ROWS, 1), and `center` is (1, CENTERS).
    """
    stride = tl.cdiv(n_centers, center.shape[1]) * center.shape[1]
    input_to_bound_scale = scale * bound_scale
    products = tl.zeros((length.shape[0], center.shape[1]), tl.float32)
    squares = products
    max_length = tl.max(length)
    for offset in tl.range(0, max_length, loop_unroll_factor=4):
        column, value = load_stored_values(
            indices, values, start + offset, offset < length, inverse_norm, input_to_bound_scale
        )
        coordinates = tl.load(transposed + column * stride + center, offset < length, 0.0)
        products = tl.fma(tl.broadcast_to(value.to(tl.float32), products.shape), coordinates, products)
    # In the loop above, Triton would give the row norms another layout and repeat the loads for it.
    for first_offset in range(0, max_length, center.shape[1]):
        offsets = first_offset + tl.arange(0, center.shape[1])[None, :]
        row_values = load_stored_values(
            indices, values, start + offsets, offsets < length, inverse_norm, input_to_bound_scale
        )[1]
        squares += (row_values * row_values).to(tl.float32)
    row_norm = tl.sum(squares, 1, keep_dims=True)
    is_center = center < n_centers
    norm_sum = row_norm + (tl.load(norms + 3 * center, is_center, 0.0) * bound_scale * bound_scale).to(tl.float32)
    # `scaling.compute_gemm_error`, which holds below 0.09, plus a term for products that underflow.
    term_count = length.to(tl.float32)
    relative_error = (term_count + 16.0) * (2.1 * 2.0**-24)
    error = norm_sum * tl.where(relative_error < 0.09, relative_error, 4.0) + (term_count + 1.0) * 2.0**-90
    estimate = tl.where(is_center, norm_sum - 2 * products, MAX_SQ_BOUND)
    return estimate - error, estimate + error


@triton.jit
def _select_minimum(costs: tl.tensor, labels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the minimum of each row of `costs`, and the lowest label that attains it; both (ROWS, 1)."""
    minimum = tl.min(costs, 1, keep_dims=True)
    return minimum, tl.min(tl.where(costs == minimum, labels, 2**31 - 1), 1, keep_dims=True)


@triton.jit
def assign_labels(
    indices: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    n_rows: tl.tensor,
    bound_scale: tl.tensor,
    transposed: tl.tensor,
    norms: tl.tensor,
    n_centers: tl.tensor,
    labels: tl.tensor,
    thresholds: tl.tensor,
    upper_bounds: tl.tensor,
    lower_bounds: tl.tensor,
    n_groups: tl.tensor,
    n_samples: tl.tensor,
    ROWS: tl.constexpr,
    CENTERS: tl.constexpr,
) -> None:
    """Label the rows in float32, and store bounds that also hold after `rerank_candidates`.

    labels : (n_samples,) int32.
    thresholds : (n_rows,) float32. For an ambiguous row, an upper bound on the squared distance to its nearest
        center; otherwise -1.
    upper_bounds, lower_bounds : (n_samples,) and (n_groups, n_samples) float32; not accessed if `n_groups` is 0.
    """
    position = get_block_range(tl.program_id(0), ROWS)[:, None]
    is_valid = position < n_rows
    row = tl.load(rows + position, is_valid, 0)
    start, length, inverse_norm = load_row_ranges(starts, stops, inverse_norms, row, is_valid)
    best_low = tl.full((ROWS, CENTERS), INFINITY, tl.float32)
    second_low = best_low
    best_high = best_low
    best_center = tl.zeros((ROWS, CENTERS), tl.int32)
    for tile in range(tl.cdiv(n_centers, CENTERS)):
        center = (tile * CENTERS + tl.arange(0, CENTERS)[None, :]).to(tl.int32)
        low, high = _bound_sq_distances(
            indices, values, start, length, inverse_norm, scale, bound_scale, transposed, norms, n_centers, center
        )
        best_center = tl.where(low < best_low, center, best_center)
        second_low = tl.minimum(second_low, tl.maximum(low, best_low))
        best_low = tl.minimum(best_low, low)
        best_high = tl.minimum(best_high, high)
    min_low, label = _select_minimum(best_low, best_center)
    other_low = tl.min(tl.where(best_center == label, second_low, best_low), 1, keep_dims=True)
    min_high = tl.min(best_high, 1, keep_dims=True)
    is_ambiguous = other_low <= min_high
    tl.store(labels + row, label, is_valid)
    tl.store(thresholds + position, tl.where(is_ambiguous, min_high, -1.0), is_valid)
    tl.store(upper_bounds + row, tl.sqrt_rn(min_high) * ROUND_UP + MIN_UPPER_BOUND, is_valid & (n_groups > 0))
    lower_bound = tl.sqrt_rn(tl.maximum(tl.where(is_ambiguous, min_low, other_low), 0.0)) * ROUND_DOWN
    for group in range(n_groups):
        tl.store(lower_bounds + group * n_samples + row, lower_bound, is_valid)


@triton.jit
def rerank_candidates(
    indices: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    n_rows: tl.tensor,
    bound_scale: tl.tensor,
    transposed: tl.tensor,
    norms: tl.tensor,
    n_centers: tl.tensor,
    labels: tl.tensor,
    thresholds: tl.tensor,
    centers: tl.tensor,
    n_features: tl.tensor,
    ROWS: tl.constexpr,
    CENTERS: tl.constexpr,
) -> None:
    """Relabel the rows that `assign_labels` found ambiguous, by exact distances to the centers within `thresholds`.

    A separate kernel, so that its float64 registers do not lower the occupancy of `assign_labels`.
    """
    position = get_block_range(tl.program_id(0), ROWS)[:, None]
    threshold = tl.load(thresholds + position, position < n_rows, -1.0)
    is_ambiguous = threshold >= 0
    if tl.max(threshold) >= 0:
        row = tl.load(rows + position, is_ambiguous, 0)
        start, length, inverse_norm = load_row_ranges(starts, stops, inverse_norms, row, is_ambiguous)
        best_sq_dist = tl.full((ROWS, CENTERS), INFINITY, tl.float64)
        best_center = tl.zeros((ROWS, CENTERS), tl.int32)
        for tile in range(tl.cdiv(n_centers, CENTERS)):
            center = (tile * CENTERS + tl.arange(0, CENTERS)[None, :]).to(tl.int32)
            low, _ = _bound_sq_distances(
                indices, values, start, length, inverse_norm, scale, bound_scale, transposed, norms, n_centers, center
            )
            is_candidate = is_ambiguous & (low <= threshold)
            if tl.max(is_candidate.to(tl.int32)) > 0:
                sq_dist = _compute_exact_sq_dist(
                    indices,
                    values,
                    start,
                    length,
                    inverse_norm,
                    scale,
                    centers,
                    norms,
                    n_features,
                    center,
                    is_candidate,
                )
                is_closer = is_candidate & (sq_dist < best_sq_dist)
                best_center = tl.where(is_closer, center, best_center)
                best_sq_dist = tl.where(is_closer, sq_dist, best_sq_dist)
        tl.store(labels + row, _select_minimum(best_sq_dist, best_center)[1], is_ambiguous)
