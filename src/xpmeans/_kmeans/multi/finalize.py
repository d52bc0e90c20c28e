"""The last step for a batch, by the rules of `_kmeans.finalize`: exact labels, no avoidable empty cluster, an order."""

from typing import NamedTuple

import numpy as np

from xpmeans._backends.problem_batch import ClusterCosts
from xpmeans._kmeans.multi.loading import LoadedBatch
from xpmeans._kmeans.multi.search import select_by_problem
from xpmeans._utils.array_api import Array


class BatchPartition(NamedTuple):
    """The clusters of some problems, in the input's units."""

    centers: Array  # (n_problems, n_clusters, n_features) NumPy; NaN for the unused clusters
    labels: Array  # (n_rows,) int32 on the compute device
    inertia: Array  # (n_problems,) NumPy
    initial_costs: ClusterCosts | None = None  # of the centers given to `finalize_batch`, in their order and units


def compact_centers(centers: Array) -> tuple[Array, Array, Array]:
    """Move the rows of NaN in `centers` (n_problems, n_clusters, n_features) last, as copies of the first center.

    Also return each problem's number of other centers, and the original index (n_problems, n_clusters) of each center.
    """
    is_unused = np.isnan(centers[:, :, 0])
    order = np.argsort(is_unused, axis=1, kind="stable")
    counts = centers.shape[1] - is_unused.sum(axis=1)
    sources = np.where(np.arange(centers.shape[1]) < counts[:, None], order, order[:, :1])
    return centers[np.arange(len(centers))[:, None], sources], counts, order


def finalize_batch(loaded: LoadedBatch, centers: Array, counts: Array, cluster_indices: Array | None) -> BatchPartition:
    """Round the scaled `centers` and label every row.

    `cluster_indices` (n_problems, n_clusters) has each center's index in the result. If it is None, clusters are sorted
    by descending weight.
    """
    batch, units, _ = loaded
    n_problems, n_clusters, _ = centers.shape
    problems = np.arange(n_problems)[:, None]
    clusters = np.broadcast_to(np.arange(n_clusters), centers.shape[:2])
    centers = units.unscale_centers(centers)
    costs = initial_costs = batch.assign_labels(units.scale_centers(centers), counts)
    label_map = clusters  # from the batch's labels to the current order
    keep_order = cluster_indices is not None
    result_indices = clusters if cluster_indices is None else cluster_indices
    while True:
        is_used = costs.weights > 0
        is_filled = _fill_empty_cluster(loaded, centers, ~is_used & (clusters < counts[:, None]), costs)
        order = np.lexsort((result_indices, ~is_used)) if keep_order else _argsort_clusters(centers, costs.weights)
        order[is_filled] = clusters[0]
        used_counts = np.where(is_filled, counts, is_used.sum(axis=1))
        # A tie goes to the lowest index, and a row of zero weight may belong to a cluster that is now dropped.
        is_stale = is_filled | (used_counts < counts) | (costs.has_ties & (order != clusters).any(axis=1))
        counts = used_counts
        centers, result_indices = centers[problems, order], result_indices[problems, order]
        label_map = np.where(is_stale[:, None], clusters, np.argsort(order, axis=1)[problems, label_map])
        if not is_stale.any():
            break
        costs = costs._replace(weights=costs.weights[problems, order])
        costs = select_by_problem(is_stale, batch.assign_labels(units.scale_centers(centers), counts * is_stale), costs)
    centers[clusters >= counts[:, None]] = np.nan
    if keep_order:
        centers[problems, result_indices] = centers.copy()
        label_map = result_indices[problems, label_map]
    first_labels = result_indices[:, 0] * keep_order
    return BatchPartition(
        centers, loaded.get_labels(label_map, first_labels), units.unscale_costs(costs.costs.sum(axis=1)), initial_costs
    )


def _fill_empty_cluster(loaded: LoadedBatch, centers: Array, is_empty: Array, costs: ClusterCosts) -> Array:
    """Move each problem's first empty cluster to its farthest row, in `centers`. Return the mask of those problems."""
    batch, units, _ = loaded
    is_filled = is_empty.any(axis=1) & (costs.max_sq_dist > 0)
    if is_filled.any():
        rows = batch.get_scaled_rows(costs.farthest_positions[:, None])
        rounded_rows = units.unscale_centers(rows)
        # Under cosine, a row's distance to its center may be a rounding error that no other center would reduce.
        is_filled &= 2 * np.sum((rows - units.scale_centers(rounded_rows)) ** 2, axis=(1, 2)) < costs.max_sq_dist
        if units.is_cosine:
            eps = batch.xp.finfo(batch.compute_dtype).eps
            is_filled &= costs.max_sq_dist > (4 * float(eps) * batch.scales) ** 2
        centers[is_filled, is_empty.argmax(axis=1)[is_filled]] = rounded_rows[is_filled, 0]
    return is_filled


def _argsort_clusters(centers: Array, weights: Array) -> Array:
    """Return each problem's order by descending weight, then lexicographically by center."""
    problems = np.arange(len(centers))[:, None]
    order = np.argsort(centers[:, :, 0], axis=1, kind="stable")
    order = order[problems, np.argsort(-weights[problems, order], axis=1, kind="stable")]
    sorted_weights, first_columns = weights[problems, order], centers[problems, order, 0]
    is_tied = (sorted_weights[:, 1:] == sorted_weights[:, :-1]) & (first_columns[:, 1:] == first_columns[:, :-1])
    if (has_tie := (is_tied & (sorted_weights[:, 1:] > 0)).any(axis=1)).any():
        order[has_tie] = np.lexsort((*np.moveaxis(centers[has_tie], 2, 0)[::-1], -weights[has_tie]))
    return order
