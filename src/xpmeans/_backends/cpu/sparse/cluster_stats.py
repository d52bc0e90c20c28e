"""Kernels that add CSR rows to the sufficient statistics or the mini-batch centers of their clusters."""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._backends.cpu.simd import CodeGenerator, Value, simd_intrinsic
from xpmeans._backends.cpu.sparse.csr import (
    CsrPackedCenters,
    CsrRows,
    add_compensated,
    compute_compensated_sq_norm,
    compute_row_sq_norm,
    compute_sq_dist,
    get_row_extent,
    prefetch_row,
)
from xpmeans._backends.types import (
    COUNT_COLUMN,
    FIRST_SUM_COLUMN,
    SQ_MAGNITUDE_COLUMN,
    SQ_SUM_COLUMN,
    WEIGHT_COLUMN,
    WEIGHT_MAGNITUDE_COLUMN,
)
from xpmeans._utils.array_api import Array

MIN_CENTER_FACTOR = 2.0**-10  # keeps the squares of a center's stored values in range


class ClusterMembers(NamedTuple):
    """Rows sorted by cluster, so that each center stays in the cache.

    row_indices : (n_members,) intp.
    weights : (n_members,) float64.
    indptr : (n_clusters + 1,) integer, the offsets of each cluster in those arrays.
    """

    row_indices: Any
    weights: Any
    indptr: Any


@simd_intrinsic()
def _prefetch_center_columns(
    code: CodeGenerator, rows: CsrRows, first: Value, stop: Value, packed: CsrPackedCenters, center: Value
) -> None:
    """Prefetch the features of `center` at the columns of the stored values `first:stop`."""
    with code.loop(first, stop) as index:
        packed.tiles.prefetch(rows.indices.load(index), center)
        packed.centers.prefetch(center, rows.indices.load(index))


@inline_function
def _get_member_extent(rows: CsrRows, members: ClusterMembers, member: int) -> tuple[Any, Any, float]:
    """Return `get_row_extent` for a member, and prefetch the next member."""
    prefetch_row(rows, members.row_indices[min(member + 1, len(members.row_indices) - 1)])
    return get_row_extent(rows, members.row_indices[member])


@kernel
def accumulate_cluster_stats(
    rows: CsrRows,
    members: ClusterMembers,
    cluster_range: tuple[int, int],
    shift_points: CsrPackedCenters,
    totals: Array,
    shifted_weights: Array,
) -> None:
    """Add the members of the clusters in `cluster_range` to `totals`. A negative weight removes a row.

    Rows are added as stored, and the shift point is subtracted at the end. That would cancel for a row near its shift
    point, so such a row adds its deviations instead, and records its weight in `shifted_weights`.

    cluster_range : (start, stop).
    totals : (n_clusters, FIRST_SUM_COLUMN + n_features) float64, updated in place.
    shifted_weights : (n_features,) float64 scratch, initially zero.
    """
    for cluster in range(cluster_range[0], cluster_range[1]):
        sums = totals[cluster, FIRST_SUM_COLUMN:]
        shift_point = shift_points.centers[cluster]
        is_shifted = shift_points.sq_norms[cluster, 0] > 0
        for member in range(members.indptr[cluster], members.indptr[cluster + 1]):
            weight = members.weights[member]
            first, stop, inverse_norm = _get_member_extent(rows, members, member)
            if is_shifted:
                sq_dist, is_near = compute_sq_dist(rows, members.row_indices[member], shift_points, cluster)
            else:
                sq_dist = compute_row_sq_norm(rows, first, stop, inverse_norm)
                is_near = False
            for index in range(first, stop):
                column = np.uintp(rows.indices[index])
                deviation = rows.data[index] * inverse_norm * rows.scale
                if is_near:
                    deviation -= shift_point[column]
                    shifted_weights[column] += weight
                sums[column] += weight * deviation
            totals[cluster, WEIGHT_COLUMN] += weight
            totals[cluster, SQ_SUM_COLUMN] += weight * sq_dist
            totals[cluster, COUNT_COLUMN] += np.sign(weight)
            totals[cluster, WEIGHT_MAGNITUDE_COLUMN] += abs(weight)
            totals[cluster, SQ_MAGNITUDE_COLUMN] += abs(weight) * sq_dist
        weight = totals[cluster, WEIGHT_COLUMN]
        for feature in range(len(sums) if is_shifted and totals[cluster, WEIGHT_MAGNITUDE_COLUMN] else 0):
            sums[feature] -= (weight - shifted_weights[feature]) * shift_point[feature]
            shifted_weights[feature] = 0


@kernel
def rescale_center(packed: CsrPackedCenters, center: int, multiplier: float, bound_scale: float) -> None:
    """Multiply the stored values of `center` by `multiplier`, and update its tiles and its squared norm."""
    values = packed.centers[center]
    for column in range(len(values)):
        values[column] *= multiplier
        packed.tiles[column, center] = values[column] * bound_scale
    compute_compensated_sq_norm(packed.centers, center, packed.sq_norms)


@kernel
def update_minibatch_centers(
    rows: CsrRows,
    members: ClusterMembers,
    cluster_range: tuple[int, int],
    decay: Array,
    packed: CsrPackedCenters,
    sq_dist: Array,
) -> None:
    """Replace each center in `cluster_range` by `decay` times itself plus the weighted sum of its members.

    cluster_range : (start, stop).
    decay : (n_clusters,) float64.
    sq_dist : (n_samples,) float64, output: each member's squared distance to its center before the update.
    """
    for center in range(cluster_range[0], cluster_range[1]):
        for member in range(members.indptr[center], members.indptr[center + 1]):
            first, stop, _ = _get_member_extent(rows, members, member)
            _prefetch_center_columns(rows, first, stop, packed, center)
            sq_dist[members.row_indices[member]] = compute_sq_dist(rows, members.row_indices[member], packed, center)[0]
        packed.factors[center] *= decay[center]
        if packed.factors[center] < MIN_CENTER_FACTOR:
            rescale_center(packed, center, packed.factors[center], rows.bound_scale)
            packed.factors[center] = 1.0
        values = packed.centers[center]
        high = packed.sq_norms[center, 0]
        low = packed.sq_norms[center, 1]
        for member in range(members.indptr[center], members.indptr[center + 1]):
            first, stop, inverse_norm = get_row_extent(rows, members.row_indices[member])
            step = members.weights[member] / packed.factors[center]
            for index in range(first, stop):
                column = np.uintp(rows.indices[index])
                old = values[column]
                new = values[column] = old + rows.data[index] * inverse_norm * rows.scale * step
                packed.tiles[column, center] = new * rows.bound_scale
                high, low = add_compensated(high, low, new * new)
                high, low = add_compensated(high, low, -(old * old))
        packed.sq_norms[center, 0], packed.sq_norms[center, 1] = add_compensated(high, 0.0, low)
