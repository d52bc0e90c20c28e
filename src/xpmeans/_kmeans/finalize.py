"""Post-processing of a Lloyd run: exact labels, no avoidable empty cluster, and a deterministic cluster order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._kmeans.assignment import Assigner, create_single_pass_assigner
from xpmeans._kmeans.cluster_stats import ClusterSummary, summarize_clusters
from xpmeans._kmeans.empty_clusters import find_farthest_rows
from xpmeans._utils.array_api import Array, assign_at, scatter, to_numpy
from xpmeans._utils.row_batches import map_row_batches

CenterRounding = Callable[[Array], Array]  # to the nearest centers that the result's dtype represents


class Partition(NamedTuple):
    """Rounded centers with their exact labels, in scaled units."""

    centers: Array  # (n_clusters, n_features)
    labels: Array  # (n_samples,)
    summary: ClusterSummary
    has_no_ties: bool  # no row has two nearest centers; False if unknown
    unrounded_centers: Array  # kept because under cosine, rounding `centers` again could change them


def finalize_labels(
    backend: Backend, assigner: Assigner, unrounded_centers: Array, round_centers: CenterRounding, n_fixed: int = 0
) -> Partition:
    """Round the centers and label every row, relocating empty clusters to far rows until none can be filled.

    The loop terminates: each round lowers one row's cost and raises none, or leaves the rounded centers unchanged.
    The first `n_fixed` clusters are never relocated.
    """
    xp = backend.xp
    centers = map_row_batches(round_centers, unrounded_centers)
    while True:
        labels = assigner.assign(centers)
        summary = summarize_clusters(backend, centers, labels)
        empty_clusters = n_fixed + np.flatnonzero(summary.is_empty[n_fixed:])
        n_empty = len(empty_clusters)
        previous_centers = centers
        if n_empty and (indices := find_farthest_rows(backend, centers, labels, n_empty)).shape[0]:
            rows = backend.get_scaled_rows(backend.all_rows, indices)
            assigned_centers = xp.take(centers, backend.shards.take_row_values(labels, indices), axis=0)
            # Under cosine, a row's distance to its center may be a rounding error that no other center would reduce.
            improved = xp.nonzero(
                compute_sq_norms(rows - round_centers(rows), xp) < compute_sq_norms(rows - assigned_centers, xp)
            )[0]
            if improved.shape[0]:
                relocated = backend.to_device_indices(empty_clusters[: improved.shape[0]])
                unrounded_centers = scatter(unrounded_centers, relocated, xp.take(rows, improved, axis=0), xp=xp)
                centers = map_row_batches(round_centers, unrounded_centers)
        if centers is previous_centers or xp.all(centers == previous_centers):
            return Partition(centers, labels, summary, assigner.has_no_ties, unrounded_centers)


def sort_clusters_by_weight(
    backend: Backend, partition: Partition, round_centers: CenterRounding, n_fixed: int = 0
) -> Partition:
    """Sort the clusters after the first `n_fixed` by descending weight, and those of equal weight by coordinates.

    A row tied between two centers goes to the lower index, so sorting can change the weights. The loop terminates
    because such rows move only to a cluster of at least the same weight.
    """
    while True:
        weights = partition.summary.weights[n_fixed:]
        sort_keys = np.concatenate([float(weights.max(initial=0)) + np.arange(n_fixed, 0.0, -1), weights])
        order = argsort_clusters(backend, partition.centers, sort_keys)
        if (order == np.arange(len(order))).all():
            return partition
        if partition.has_no_ties:
            return _permute_clusters(backend, partition, order)
        centers = backend.xp.take(partition.unrounded_centers, backend.to_device_indices(order), axis=0)
        partition = finalize_labels(backend, create_single_pass_assigner(backend), centers, round_centers, n_fixed)


def _permute_clusters(backend: Backend, partition: Partition, order: Array) -> Partition:
    """Make cluster `order[i]` of a partition without ties cluster `i`. Overwrites `partition.labels`."""
    xp = backend.xp
    labels = partition.labels
    label_map = xp.asarray(np.argsort(order).astype(np.int32), device=backend.device)

    def relabel_chunk(chunk: slice) -> None:
        nonlocal labels
        labels = assign_at(labels, chunk, xp.take(label_map, labels[chunk]))

    backend.executor.map_chunks(relabel_chunk, 1)
    indices = backend.to_device_indices(order)
    return Partition(
        centers=xp.take(partition.centers, indices, axis=0),
        labels=labels,
        summary=partition.summary.permute(order),
        has_no_ties=True,
        unrounded_centers=xp.take(partition.unrounded_centers, indices, axis=0),
    )


def argsort_clusters(backend: Backend, centers: Array, weights: Array) -> Array:
    """Return the order by descending weight, then lexicographically by center. Reads only columns that break a tie.

    `weights` and the result are (n_clusters,) NumPy arrays.
    """
    xp = backend.xp
    order = np.arange(centers.shape[0])
    ranks = np.zeros(centers.shape[0])
    keys = -weights
    is_first_tie = True
    while True:
        permutation = np.lexsort((keys, ranks))
        order = order[permutation]
        keys = keys[permutation]
        differs_from_next = (ranks[1:] != ranks[:-1]) | (keys[1:] != keys[:-1])
        if differs_from_next.all():
            return order
        ranks = np.cumulative_sum(differs_from_next, include_initial=True)
        if is_first_tie:  # the first column nearly always breaks the ties
            is_first_tie = False
            keys = to_numpy(centers[:, 0])[order]
            continue
        tied = np.flatnonzero(~differs_from_next)
        left, right = (xp.take(centers, backend.to_device_indices(order[tied + offset]), axis=0) for offset in (0, 1))
        is_different = to_numpy(left != right)
        if not is_different.any():
            return order
        # Each run of equal rank continues with the first column in which any of its centers differ.
        columns = np.full_like(order, centers.shape[1] - 1)
        has_difference = is_different.any(axis=1)
        np.minimum.at(columns, ranks[tied[has_difference]], is_different.argmax(axis=1)[has_difference])
        flat_indices = backend.to_device_indices(order * centers.shape[1] + columns[ranks])
        keys = to_numpy(xp.take(xp.reshape(centers, (-1,)), flat_indices))
