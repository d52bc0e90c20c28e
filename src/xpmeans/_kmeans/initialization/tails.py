"""Detecting, from the costs of all rows, the outliers that a uniform sample would miss or underrepresent."""

import numpy as np

from xpmeans._kmeans.cluster_stats import ClusterSummary, compute_row_sq_distances, summarize_clusters
from xpmeans._kmeans.initialization.coreset import Subsample
from xpmeans._utils.array_api import Array, Namespace, make_safe_divisor

MIN_TAIL_COST_RATIO = 16  # of a row's squared distance to the mean; under 0.01% of a normal distribution exceeds it
MIN_TAIL_INERTIA_FRACTION = 0.05
MIN_REPRESENTATIVE_ROWS = 32  # sampled rows from which a search is sure to notice a distant group


def find_tail_rows(costs: Array, weights: Array | None, xp: Namespace) -> Array:
    """Return the indices of the rows far above the mean cost.

    costs : (n_rows,) squared distances, multiplied by `weights`.
    weights : (n_rows,), with a positive sum, or None.
    """
    inertia = float(xp.sum(costs))
    mean_costs = inertia / costs.shape[0] if weights is None else weights / xp.sum(weights) * inertia
    return xp.nonzero(costs > MIN_TAIL_COST_RATIO * mean_costs)[0]


def has_heavy_tail(costs: Array, weights: Array | None, xp: Namespace) -> bool:
    """Return whether the rows of `find_tail_rows` hold a significant fraction of the inertia."""
    indices = find_tail_rows(costs, weights, xp)
    return indices.shape[0] > 0 and bool(xp.sum(xp.take(costs, indices)) > MIN_TAIL_INERTIA_FRACTION * xp.sum(costs))


def has_unexplained_cost(
    sample: Subsample, centers: Array, labels: Array, summary: ClusterSummary, *, is_complete: bool
) -> bool:
    """Return whether a cluster costs far more than its typical rows predict, so that distant rows deserve a center.

    centers : (n_clusters, n_features), fitted to `sample`.
    labels : (n_sample_rows,) the labels of `sample`.
    summary : the clusters of all rows under `centers`.
    is_complete : whether `sample` has all rows.
    """
    backend = sample.backend
    xp = backend.xp
    n_clusters = centers.shape[0]
    total_cost = float(summary.costs.sum())
    min_excess = total_cost * min(1 / n_clusters, MIN_TAIL_INERTIA_FRACTION)
    sq_dist = compute_row_sq_distances(backend, centers, labels)
    weights = 1.0 if backend.weights is None else backend.weights
    is_distant = (sq_dist > MIN_TAIL_COST_RATIO * total_cost / float(summary.weights.sum())) & (
        sq_dist * weights > min_excess / (MIN_REPRESENTATIVE_ROWS * sample.cost_scale)
    )
    if is_complete and not xp.any(is_distant):
        return False
    # The distant rows go to an extra cluster, which is then ignored.
    typical = summarize_clusters(
        backend, xp.concat([centers, centers[:1, :]]), xp.where(is_distant, n_clusters, labels)
    )
    mean_costs = typical.costs[:-1] / make_safe_divisor(typical.weights[:-1], np)
    return bool((summary.costs - summary.weights * mean_costs).max() > min_excess)
