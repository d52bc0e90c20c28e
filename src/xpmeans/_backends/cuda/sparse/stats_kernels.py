"""Kernels for the cluster statistics of CSR rows. `kernels` describes the arguments that hold the rows.

An *entry* is a row that joins a cluster or, with a negated weight, leaves one. Results are bitwise reproducible:
floats are added in a fixed order, and atomic additions are in 64-bit fixed point.

clusters : (n_entries,) int32, the cluster of each entry.
signed_weights : (n_entries,) float64.
shift_points : (n_clusters, n_features) float64, the points from which deviations are measured.
stats : (n_clusters, FIRST_SUM + n_features) float64, with the columns named in `types`.
multipliers : (n_clusters, 2) float64 powers of two, which convert weighted deviations and weights to fixed point.
fixed_sums : (n_clusters, 2 * n_features + 1) int64. Per feature, the weighted deviations of the stored values; per
    feature with a nonzero shift point, the weight of the entries that store it; and the weight of all entries.
"""

import triton
import triton.language as tl

from xpmeans._backends.cuda.cluster_stats import COUNT, FIRST_SUM, SQ_MAGNITUDE, SQ_SUM, WEIGHT, WEIGHT_MAGNITUDE
from xpmeans._backends.cuda.sparse.kernels import get_block_range, load_row_ranges, load_stored_values

MIN_DISTANCE = tl.constexpr(2.0**-500)  # exceeds every deviation whose square underflows


@triton.jit
def list_entries(
    rows: tl.tensor,
    n_rows: tl.tensor,
    labels: tl.tensor,
    old_labels: tl.tensor,
    weights: tl.tensor,
    n_entries: tl.tensor,
    entry_rows: tl.tensor,
    clusters: tl.tensor,
    signed_weights: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Fill `entry_rows` (n_entries,) int64, `clusters` and `signed_weights`.

    The first `n_rows` entries join `labels`, (n_samples,) int32. If `n_entries` is twice `n_rows`, the others leave
    `old_labels`, (n_rows,) int32. `weights` is (n_samples,) float64.
    """
    entry = get_block_range(tl.program_id(0), ROWS)
    is_valid = entry < n_entries
    is_leaving = is_valid & (entry >= n_rows)
    position = tl.where(is_leaving, entry - n_rows, entry)
    row = tl.load(rows + position, is_valid, 0)
    cluster = tl.where(is_leaving, tl.load(old_labels + position, is_leaving, 0), tl.load(labels + row))
    weight = tl.load(weights + row)
    tl.store(entry_rows + entry, row, is_valid)
    tl.store(clusters + entry, cluster, is_valid)
    tl.store(signed_weights + entry, tl.where(is_leaving, -weight, weight), is_valid)


@triton.jit
def _compute_multiplier(magnitude: tl.tensor) -> tl.tensor:
    """Return the largest power of two, up to 2**1022, that keeps `magnitude` (float64, not negative) below 2**61."""
    biased_exponent = tl.minimum(1023 + 61 + 1022 - (magnitude.to(tl.int64, bitcast=True) >> 52), 1023 + 1022)
    return (biased_exponent << 52).to(tl.float64, bitcast=True)


@triton.jit
def sum_entries(
    clusters: tl.tensor,
    signed_weights: tl.tensor,
    sq_dist: tl.tensor,
    n_entries: tl.tensor,
    n_clusters: tl.tensor,
    n_features: tl.tensor,
    stats: tl.tensor,
    multipliers: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill `multipliers` and the columns of `stats` before `FIRST_SUM`.

    `sq_dist` (n_entries,) float64 holds the squared distances to the shift points. Each program scans all entries for
    its `ROWS` clusters, which needs neither a sort nor atomics.
    """
    cluster = get_block_range(tl.program_id(0), ROWS)[:, None]
    weight_sum = tl.zeros((ROWS, COLUMNS), tl.float64)
    square_sum = weight_sum
    abs_weight_sum = weight_sum
    abs_square_sum = weight_sum
    count = tl.zeros((ROWS, COLUMNS), tl.int32)
    for first_entry in range(0, n_entries, COLUMNS):
        entry = first_entry + tl.arange(0, COLUMNS)[None, :] + tl.zeros_like(cluster)
        is_member = tl.load(clusters + entry, entry < n_entries, -1) == cluster
        weight = tl.load(signed_weights + entry, is_member, 0.0)
        entry_sq_dist = tl.load(sq_dist + entry, is_member, 0.0)
        weight_sum += weight
        square_sum += weight * entry_sq_dist
        abs_weight_sum += tl.abs(weight)
        abs_square_sum += tl.abs(weight) * entry_sq_dist
        count += (weight > 0).to(tl.int32) - (weight < 0).to(tl.int32)
    is_valid = cluster < n_clusters
    abs_weight = tl.sum(abs_weight_sum, 1, keep_dims=True)
    abs_squares = tl.sum(abs_square_sum, 1, keep_dims=True)
    output = stats + cluster * (FIRST_SUM + n_features)
    tl.store(output + WEIGHT, tl.sum(weight_sum, 1, keep_dims=True), is_valid)
    tl.store(output + SQ_SUM, tl.sum(square_sum, 1, keep_dims=True), is_valid)
    tl.store(output + COUNT, tl.sum(count, 1, keep_dims=True).to(tl.float64), is_valid)
    tl.store(output + WEIGHT_MAGNITUDE, abs_weight, is_valid)
    tl.store(output + SQ_MAGNITUDE, abs_squares, is_valid)
    # By Cauchy-Schwarz, this bounds the sum of |weight * deviation| in every feature.
    max_deviation_sum = tl.sqrt(abs_weight) * (tl.sqrt(abs_squares) + MIN_DISTANCE)
    tl.store(multipliers + 2 * cluster, _compute_multiplier(max_deviation_sum), is_valid)
    tl.store(multipliers + 2 * cluster + 1, _compute_multiplier(abs_weight), is_valid)


@triton.jit
def _round_to_integer(value: tl.tensor) -> tl.tensor:
    return tl.floor(value + 0.5).to(tl.int64)


@triton.jit
def accumulate_deviations(
    indices: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    entry_rows: tl.tensor,
    n_entries: tl.tensor,
    clusters: tl.tensor,
    signed_weights: tl.tensor,
    shift_points: tl.tensor,
    n_features: tl.tensor,
    multipliers: tl.tensor,
    fixed_sums: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add the entries, whose rows are `entry_rows` (n_entries,) int64, to `fixed_sums`."""
    entry = get_block_range(tl.program_id(0), ROWS)[:, None]
    weight = tl.load(signed_weights + entry, entry < n_entries, 0.0)
    is_active = weight != 0
    cluster = tl.load(clusters + entry, is_active, 0).to(tl.int64)
    row = tl.load(entry_rows + entry, is_active, 0)
    start, length, inverse_norm = load_row_ranges(starts, stops, inverse_norms, row, is_active)
    multiplier = tl.load(multipliers + 2 * cluster)
    fixed_weight = _round_to_integer(weight * tl.load(multipliers + 2 * cluster + 1))
    output = fixed_sums + cluster * (2 * n_features + 1)
    tl.atomic_add(output + 2 * n_features, fixed_weight, is_active, sem="relaxed")
    fixed_weights = tl.broadcast_to(fixed_weight, (ROWS, COLUMNS))
    for first_offset in range(0, tl.max(length), COLUMNS):
        offset = first_offset + tl.arange(0, COLUMNS)[None, :]
        is_stored = offset < length
        column, value = load_stored_values(indices, values, start + offset, is_stored, inverse_norm, scale)
        shift_point = tl.load(shift_points + cluster * n_features + column, is_stored, 0.0)
        deviation = _round_to_integer(weight * (value - shift_point) * multiplier)
        tl.atomic_add(output + column, deviation, is_stored, sem="relaxed")
        tl.atomic_add(output + n_features + column, fixed_weights, shift_point != 0, sem="relaxed")


@triton.jit
def convert_sums(
    fixed_sums: tl.tensor,
    multipliers: tl.tensor,
    shift_points: tl.tensor,
    n_clusters: tl.tensor,
    n_features: tl.tensor,
    stats: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Fill the columns of `stats` from `FIRST_SUM` on. Each program processes `SIZE` elements of `shift_points`."""
    element = get_block_range(tl.program_id(0), SIZE)
    cluster = element // n_features
    column = element - cluster * n_features
    is_valid = cluster < n_clusters
    sums = fixed_sums + cluster * (2 * n_features + 1)
    stored_sum = tl.load(sums + column, is_valid, 0).to(tl.float64) / tl.load(multipliers + 2 * cluster, is_valid, 1.0)
    # An entry that does not store the feature deviates by `-shift_point`. The weight of those entries
    # is subtracted in integers, which is exact.
    fixed_weight = tl.load(sums + 2 * n_features, is_valid, 0) - tl.load(sums + n_features + column, is_valid, 0)
    unstored_weight = fixed_weight.to(tl.float64) / tl.load(multipliers + 2 * cluster + 1, is_valid, 1.0)
    result = stored_sum - unstored_weight * tl.load(shift_points + element, is_valid, 0.0)
    tl.store(stats + cluster * (FIRST_SUM + n_features) + FIRST_SUM + column, result, is_valid)
