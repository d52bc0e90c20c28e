"""A 2-means split of each cluster, and the reduction of the inertia that it gives."""

from typing import NamedTuple

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._backends.types import FIRST_SUM_COLUMN, WEIGHT_COLUMN, ChildClusters
from xpmeans._execution.dataset import Dataset
from xpmeans._kmeans.cluster_stats import accumulate_stats, compute_row_costs, compute_row_sq_distances
from xpmeans._kmeans.initialization import sampling
from xpmeans._kmeans.iteration import LloydResult
from xpmeans._utils.array_api import Array, make_safe_divisor, to_numpy
from xpmeans._validation.parameters import RandomGenerator

N_SPLIT_ITERATIONS = 2


class ClusterSplits(NamedTuple):
    """A 2-means split of every cluster."""

    weights: Array  # (n_clusters,) NumPy: of the parent clusters
    child_centers: Array  # (2 * n_clusters, n_features): the children of cluster c are at c and n_clusters + c
    gains: Array  # (n_clusters,) NumPy: the reduction of the inertia


def split_clusters(backend: Backend, centers: Array, labels: Array, rng: RandomGenerator) -> ClusterSplits:
    """Run 2-means in every cluster, starting from the hyperplane through its center normal to a high-cost row."""
    children = _split_with_kernel(backend, centers, labels, np.arange(centers.shape[0]), rng)
    return _evaluate_splits(backend, children or _split_in_passes(backend, centers, labels, rng))


def split_selected_clusters(
    dataset: Dataset, backend: Backend, current: LloydResult, clusters: Array, rng: RandomGenerator
) -> ClusterSplits:
    """Like `split_clusters` for the NumPy indices `clusters`, of which at least one must have a row."""
    if children := _split_with_kernel(backend, current.centers, current.labels, clusters, rng):
        return _evaluate_splits(backend, children)
    xp = backend.xp
    label_map = np.full(current.centers.shape[0], -1, np.int32)
    label_map[clusters] = np.arange(len(clusters))
    labels = xp.take(xp.asarray(label_map, device=backend.device), current.labels)
    rows = xp.nonzero(labels >= 0)[0]
    subset = dataset.select_rows(backend, rows, None if backend.weights is None else xp.take(backend.weights, rows))
    centers = xp.take(current.centers, backend.to_device_indices(clusters), axis=0)
    return split_clusters(subset, centers, xp.take(labels, rows), rng)


def _split_with_kernel(
    backend: Backend, centers: Array, labels: Array, clusters: Array, rng: RandomGenerator
) -> ChildClusters | None:
    return backend.local_search.split_clusters(centers, labels, clusters, rng.random, N_SPLIT_ITERATIONS)


def _split_in_passes(backend: Backend, centers: Array, labels: Array, rng: RandomGenerator) -> ChildClusters:
    """Split all clusters at once, in passes over all rows, which every backend supports."""
    xp = backend.xp
    n_clusters = centers.shape[0]
    indices = sampling.sample_by_cost(backend, compute_row_costs(backend, centers, labels), rng.random(4 * n_clusters))
    # A cluster without a sampled row uses another cluster's; its cost is too low for the direction to matter.
    indices = xp.concat([indices, backend.arange(1)])
    indices = xp.take(indices, xp.argsort(xp.take(labels, indices), stable=True))
    first_positions = xp.searchsorted(xp.take(labels, indices), xp.astype(backend.arange(n_clusters), labels.dtype))
    offsets = (
        backend.get_scaled_rows(backend.all_rows, xp.take(indices, first_positions % indices.shape[0])) - centers
    ) / 8
    if backend.scaling.is_cosine:  # the hyperplane must contain the cluster's mean, a multiple of its center
        offsets -= (xp.vecdot(offsets, centers) / make_safe_divisor(xp.vecdot(centers, centers), xp))[:, None] * centers
    children = xp.concat([centers - offsets, centers + offsets])
    shift_points = xp.concat([centers, centers])
    if backend.is_sparse:  # sparse rows are fastest to accumulate without a shift
        shift_points = backend.full(shift_points.shape, 0)
    second_labels = labels + n_clusters
    for _ in range(N_SPLIT_ITERATIONS):
        is_second = compute_row_sq_distances(backend, children, second_labels) < compute_row_sq_distances(
            backend, children, labels
        )
        child_labels = xp.where(is_second, second_labels, labels)
        totals = accumulate_stats(backend, shift_points, child_labels)
        weights = totals[:, WEIGHT_COLUMN]
        if backend.omits_nan:
            children = backend.update_centers(totals, shift_points, shift_points).centers
        else:
            children = shift_points + totals[:, FIRST_SUM_COLUMN:] / make_safe_divisor(weights, xp)[:, None]
    sq_dist = compute_sq_norms(children[:n_clusters, :] - children[n_clusters:, :], xp)
    vectors = backend.prefetch(xp.reshape(xp.concat([weights, sq_dist]), (3, n_clusters)))
    first_weights, second_weights, sq_dist = (to_numpy(vectors[index, :]) for index in range(3))
    return ChildClusters(children, np.stack([first_weights, second_weights]), sq_dist)


def _evaluate_splits(backend: Backend, children: ChildClusters) -> ClusterSplits:
    """Compute the gain of each split. Under the cosine metric, also normalize the children, in place."""
    xp = backend.xp
    centers, (first_weights, second_weights), sq_distances = children
    if backend.scaling.is_cosine:
        centers *= (backend.scaling.scale / make_safe_divisor(xp.sqrt(xp.vecdot(centers, centers)), xp))[:, None]
    gains = compute_ward_costs(first_weights, second_weights, sq_distances)
    return ClusterSplits(first_weights + second_weights, centers, gains)


def compute_ward_costs(weights: Array, other_weights: Array, sq_dist: Array) -> Array:
    """Return the increase in inertia from merging pairs of clusters (Ward's distance)."""
    return weights * (other_weights / make_safe_divisor(weights + other_weights, np)) * sq_dist
