"""Kernels for the sufficient statistics of clusters, and the center update that uses them."""

import numpy as np
from numba import types

from xpmeans._backends.cpu.compiler import inline_function, kernel, reduction_kernel
from xpmeans._backends.cpu.masked.exact import MaskedRows, sum_present_sq_differences
from xpmeans._backends.cpu.rows import (
    DenseRows,
    _sum_sq_differences,
    compute_exact_sq_dist,
    get_stored_index,
    prefetch_row,
)
from xpmeans._backends.cpu.simd import F64, I64, Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._backends.types import (
    COUNT_COLUMN,
    FIRST_SUM_COLUMN,
    SQ_MAGNITUDE_COLUMN,
    SQ_SUM_COLUMN,
    WEIGHT_COLUMN,
    WEIGHT_MAGNITUDE_COLUMN,
)
from xpmeans._utils.array_api import Array

N_BLOCK_ENTRIES = 1024
PREFETCH_DISTANCE = 16  # rows
MAX_CACHED_CENTER_VALUES = 2**15  # these stay in the L2 cache
MIN_FEATURES_FOR_ROW_PREFETCH = 8  # shorter rows share cache lines
OWNER_SHIFT = 2  # four adjacent clusters belong to one part, so that threads rarely share a cache line


@simd_intrinsic(types.intp)
def _find_changed_labels(
    code: CodeGenerator, start: Value, stop: Value, labels: Buffer, previous_labels: Buffer, row_indices: Buffer
) -> Value:
    """List the rows of `start:stop` where `labels` differs from `previous_labels`, and return their number."""
    count = Variable(code.constant(0, I64))

    def append_changed(slot: Value, lanes: int | None) -> None:
        row_indices.append_indices(
            count,
            slot,
            labels.load(start + slot, lanes=lanes).not_equals(previous_labels.load(start + slot, lanes=lanes)),
        )

    code.vector_loop(stop - start, (8,), append_changed)
    return count.value


@kernel
def find_reassigned_rows(
    start: int, stop: int, labels: Array, previous_labels: Array, row_indices: Array, source_labels: Array
) -> int:
    """List the rows of `start:stop` whose label changed, and return their number.

    labels : (n_samples,) int32.
    previous_labels : (n_samples,) int32, updated to equal `labels`.
    row_indices : (stop - start + 8,) int32, output, relative to `start`.
    source_labels : (stop - start + 8,) int32, output: the previous label of each listed row.
    """
    count = _find_changed_labels(start, stop, labels, previous_labels, row_indices)
    for i in range(count):
        row = np.uintp(start + row_indices[i])
        source_labels[i], previous_labels[row] = previous_labels[row], labels[row]
    return count


@simd_intrinsic(types.float64)
def _accumulate_values(
    code: CodeGenerator,
    rows: DenseRows,
    row: Value,
    weight: Value,
    sign: Value,
    shift_points: Buffer,
    cluster: Value,
    totals: Buffer,
) -> Value:
    """Add `sign` times the per-feature terms of `row` to `totals[cluster]`. Return the unweighted squared deviation."""
    signed_weight = weight * sign

    def add_term(block: int, column: Value, term: Value) -> None:
        index = rows.X.shape[1] * block + column + FIRST_SUM_COLUMN
        totals.store(totals.load(cluster, index, lanes=term.lanes) + term, cluster, index)

    def add_masked_terms(column: Value, deviation: Value, mask: Value) -> None:
        presence = mask.where(code.constant(1, F64), 0.0)
        terms = deviation * signed_weight, presence * signed_weight, presence * sign, presence * weight
        for block, term in enumerate(terms):  # `array_api/center_update.py` defines these blocks of columns
            add_term(block, column, term)

    if isinstance(rows, MaskedRows):
        return sum_present_sq_differences(code, rows, row, shift_points, cluster, add_masked_terms)
    return _sum_sq_differences(
        code, rows, row, shift_points, cluster, lambda column, deviation: add_term(0, column, deviation * signed_weight)
    )


@simd_intrinsic()
def _prefetch_row_end(code: CodeGenerator, rows: DenseRows, row: Value) -> None:
    """Prefetch the last value of `row`. A short row often spans one more cache line than `prefetch_row` covers."""
    rows.X.prefetch(get_stored_index(rows, row), rows.X.shape[1] - 1)


@inline_function
def _add_row(
    rows: DenseRows, row: np.uintp, weight: float, sign: float, shift_points: Array, cluster: np.uint32, totals: Array
) -> None:
    """Add `row` to the statistics of `cluster` if `sign` is 1, and subtract it if `sign` is -1."""
    weighted_sq_dist = weight * _accumulate_values(rows, row, weight, sign, shift_points, cluster, totals)
    totals[cluster, WEIGHT_COLUMN] += sign * weight
    totals[cluster, SQ_SUM_COLUMN] += sign * weighted_sq_dist
    totals[cluster, COUNT_COLUMN] += sign
    totals[cluster, WEIGHT_MAGNITUDE_COLUMN] += weight
    totals[cluster, SQ_MAGNITUDE_COLUMN] += weighted_sq_dist


@kernel
def accumulate_cluster_stats(
    rows: DenseRows,
    weights: Array,
    shift_points: Array,
    start: int,
    count: int,
    row_indices: Array,
    labels: Array,
    source_labels: Array,
    totals: Array,
) -> None:
    """Add `count` rows to the statistics of their clusters, and subtract them from those of their source clusters.

    weights : (n_samples,) float64; or empty for unit weights.
    shift_points : (n_clusters, n_features) float64, the points that deviations are relative to.
    row_indices : (count,) int32, relative to `start`; or empty for consecutive rows from `start`.
    labels : (n_samples,) int32.
    source_labels : (count,) int32, the cluster that each row left; or empty.
    totals : (n_clusters, n_stat_columns) float64, updated in place.
    """
    for i in range(-PREFETCH_DISTANCE if len(row_indices) else 0, count):
        if len(row_indices) and i + PREFETCH_DISTANCE < count:
            later_row = start + row_indices[np.uintp(i + PREFETCH_DISTANCE)]
            prefetch_row(rows, later_row)
            _prefetch_row_end(rows, later_row)
        if i < 0:
            continue
        row = np.uintp(start + (row_indices[np.uintp(i)] if len(row_indices) else i))
        weight = weights[row] if len(weights) else 1.0
        if weight == 0:
            continue
        cluster = np.uint32(labels[row])
        sign = 1.0
        while True:
            _add_row(rows, row, weight, sign, shift_points, cluster, totals)
            if sign < 0 or not len(source_labels):
                break
            cluster = np.uint32(source_labels[np.uintp(i)])
            sign = -1.0


@kernel
def accumulate_reassigned_blocks(
    rows: DenseRows,
    weights: Array,
    shift_points: Array,
    start: int,
    stop: int,
    block_rows: int,
    labels: Array,
    previous_labels: Array,
    scratch: Array,
    block_totals: Array,
) -> int:
    """Compute the change of the statistics in each block of `start:stop`, and return the number of reassigned rows.

    start : a multiple of `block_rows`.
    previous_labels : (n_samples,) int32, updated to equal `labels`.
    scratch : (2, batch_rows + 8) int32.
    block_totals : (n_blocks, n_clusters, n_stat_columns) float64, output.
    """
    row_indices, source_labels = scratch[0], scratch[1]
    batch_rows = len(row_indices) - 8
    total_count = 0
    for block_start in range(start, stop, block_rows):
        block_stop = min(block_start + block_rows, stop)
        totals = block_totals[block_start // block_rows]
        for cluster in range(totals.shape[0]):
            for column in range(totals.shape[1]):
                totals[cluster, column] = 0
        for first in range(block_start, block_stop, batch_rows):
            count = find_reassigned_rows(
                first, min(first + batch_rows, block_stop), labels, previous_labels, row_indices, source_labels
            )
            accumulate_cluster_stats(
                rows, weights, shift_points, first, count, row_indices, labels, source_labels, totals
            )
            total_count += count
    return total_count


@kernel
def accumulate_cluster_part(
    rows: DenseRows,
    weights: Array,
    shift_points: Array,
    start: int,
    row_indices: Array,
    labels: Array,
    source_labels: Array,
    totals: Array,
    n_parts: int,
    part: int,
    entries: Array,
) -> None:
    """Like `accumulate_cluster_stats`, but update only one of `n_parts` sets of clusters, a power of two.

    Threads can therefore share `totals`. Each cluster receives its rows in order, whatever `n_parts` is.

    source_labels : (len(row_indices),) int32; -1 for a row that was in no cluster.
    entries : (N_BLOCK_ENTRIES + 1,) intp scratch.
    """
    for first in range(0, len(row_indices), N_BLOCK_ENTRIES // 2):
        # An entry is twice an index into `row_indices`, plus 1 for the subtraction from the source cluster.
        count = 0
        for i in range(first, min(first + N_BLOCK_ENTRIES // 2, len(row_indices))):
            entries[count] = 2 * i
            count += labels[start + row_indices[i]] >> OWNER_SHIFT & n_parts - 1 == part
            entries[count] = 2 * i + 1
            count += (source_labels[i] >> OWNER_SHIFT & n_parts - 1 == part) & (source_labels[i] >= 0)
        for position in range(count):
            prefetch_row(rows, start + row_indices[entries[min(position + PREFETCH_DISTANCE, count - 1)] >> 1])
            index, is_removal = entries[position] >> 1, entries[position] & 1
            row = np.uintp(start + row_indices[index])
            weight = weights[row] if len(weights) else 1.0
            cluster = np.uint32(source_labels[index] if is_removal else labels[row])
            if weight != 0:
                _add_row(rows, row, weight, 1.0 - 2 * is_removal, shift_points, cluster, totals)


@kernel
def accumulate_cluster_costs(
    rows: DenseRows, weights: Array, centers: Array, start: int, stop: int, labels: Array, totals: Array
) -> None:
    """Add rows `start:stop` to the weights, the costs and the counts in `totals` (n_clusters, FIRST_SUM_COLUMN)."""
    center_rows = DenseRows(centers, 1.0, None, None)
    has_uncached_centers = centers.size > MAX_CACHED_CENTER_VALUES
    has_long_rows = centers.shape[1] >= MIN_FEATURES_FOR_ROW_PREFETCH
    for index in range(start, stop):
        row = np.uintp(index)  # unsigned indices need no test for wraparound
        if has_uncached_centers:
            prefetch_row(center_rows, labels[min(index + 2, stop - 1)])
        elif has_long_rows:
            prefetch_row(rows, min(index + PREFETCH_DISTANCE, stop - 1))
        weight = weights[row] if len(weights) else 1.0
        if weight != 0:
            cluster = np.uint32(labels[row])
            cost = weight * compute_exact_sq_dist(rows, row, centers, cluster)
            totals[cluster, WEIGHT_COLUMN] += weight
            totals[cluster, SQ_SUM_COLUMN] += cost
            totals[cluster, COUNT_COLUMN] += 1


@reduction_kernel
def update_centers(
    totals: Array,
    shift_points: Array,
    previous_centers: Array,
    max_cancellation_ratio: float,
    centers: Array,
    is_stale: Array,
) -> tuple[int, int, float, float, float]:
    """Compute the cluster means from `totals`. Return the remaining fields of a `CenterUpdate`.

    totals : (n_clusters, FIRST_SUM_COLUMN + n_features) float64, from `accumulate_cluster_stats`.
    shift_points, previous_centers : (n_clusters, n_features) float64.
    max_cancellation_ratio : the factor by which an accumulated magnitude may exceed its net sum.
    centers : (n_clusters, n_features) float64, output. An empty cluster keeps its previous center.
    is_stale : (n_clusters,) bool, output: whether cancellation may have made the statistics inaccurate.
    """
    n_stale = n_empty = 0
    inertia = total_scatter = total_shift = 0.0
    for cluster in range(len(totals)):
        is_stale[cluster] = False
        if totals[cluster, COUNT_COLUMN] <= 0:
            n_empty += 1
            for column in range(centers.shape[1]):
                centers[cluster, column] = previous_centers[cluster, column]
            continue
        weight = totals[cluster, WEIGHT_COLUMN]
        divisor = weight if weight > 0 else 1.0
        explained = sq_shift = 0.0
        for column in range(centers.shape[1]):
            total = totals[cluster, np.uintp(FIRST_SUM_COLUMN + column)]
            offset = total / divisor
            explained += total * offset
            centers[cluster, column] = shift_points[cluster, column] + offset
        for column in range(centers.shape[1]):
            shift = centers[cluster, column] - previous_centers[cluster, column]
            sq_shift += shift * shift
        scatter = totals[cluster, SQ_SUM_COLUMN] - explained
        if (
            totals[cluster, SQ_MAGNITUDE_COLUMN] > max_cancellation_ratio * scatter
            or totals[cluster, WEIGHT_MAGNITUDE_COLUMN] > max_cancellation_ratio * weight
        ):
            is_stale[cluster] = True
            n_stale += 1
        inertia += scatter + weight * sq_shift
        total_scatter += scatter
        total_shift += sq_shift
    return n_stale, n_empty, inertia, total_scatter, total_shift
