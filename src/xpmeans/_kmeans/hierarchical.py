"""Initial centers for many clusters: a few coarse clusters, and then each one's share of the centers.

A pass at either level takes O(sqrt(n_clusters)) distances per row.
"""

import math
from functools import partial

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._kmeans.context import FitContext
from xpmeans._kmeans.initialization import coreset, sampling
from xpmeans._kmeans.initialization.coreset import compute_assignment_costs
from xpmeans._kmeans.iteration import LloydResult
from xpmeans._kmeans.local_search.split_merge import compute_lower_quartile
from xpmeans._kmeans.local_search.splits import split_selected_clusters
from xpmeans._kmeans.multi.subproblems import SubproblemResult, fit_subproblems
from xpmeans._utils.array_api import Array, argsort_labels, make_safe_divisor, move_array, to_numpy

# Times sqrt(n_clusters). Coarse passes use faster kernels than fine ones, and ignore no border: on embeddings, 6 gives
# 0.8% less inertia than 2 in the same time.
COARSE_COUNT_FACTOR = 6
COARSE_ROWS_PER_CENTER = 64
N_ITERATIONS = 4  # at each level
# The optimal share of a region is its cost to the power D / (D + 2), for an intrinsic dimension D.
SHARE_EXPONENT = 0.8
MAX_VARIANCE_RATIO = 3  # of a costly cluster to the lower quartile
N_PROBED_CLUSTERS = 128
# Clusters hold distinct groups if the 97th percentile of the cost fractions that their splits explain exceeds both
# limits. On embeddings it is about 0.1 and twice the median; on separated blobs, from 0.2 and 3 times the median.
MAX_EXPLAINED_FRACTION = 0.13
MAX_EXPLAINED_FRACTION_RATIO = 2.3
MIN_FEATURES_FOR_RANDOM_SEEDS = 24


def fit_hierarchically(context: FitContext, backend: Backend) -> tuple[LloydResult, bool]:
    """Cluster the rows of the unsharded `backend`. A label is the nearest center within the row's coarse cluster.

    Also return whether random seeds sufficed at the fine level. On embeddings they are as good as k-means++, in a fifth
    of the time. They are not with few features, or if they leave distinct groups of rows in one cluster.
    """
    context.progress.start_stage("Seeding", 2, "level")
    coarse_centers = _fit_coarse_centers(context, backend)
    n_coarse = coarse_centers.shape[0]
    assignment = compute_assignment_costs(backend, coarse_centers)
    coarse_labels = to_numpy(assignment.labels)
    sizes = np.bincount(coarse_labels, minlength=n_coarse)
    costs = np.bincount(coarse_labels, to_numpy(assignment.costs), n_coarse)
    del assignment
    context.progress.advance()

    counts = allocate_centers(costs, sizes, context.n_clusters)
    first_centers = np.cumsum(counts) - counts
    order = argsort_labels(coarse_labels, n_coarse, np)
    offsets = np.cumulative_sum(sizes, include_initial=True)
    max_iter = min(N_ITERATIONS, context.config.max_iter)
    fit = partial(
        fit_subproblems, backend, backend.to_device_indices(order), offsets, counts, context.rng, max_iter=max_iter
    )

    def draw_seeds() -> Array:
        parents = np.repeat(np.arange(n_coarse), counts)
        quantiles = (np.arange(len(parents)) - first_centers[parents] + context.rng.random(len(parents))) / counts[
            parents
        ]
        row_indices = order[offsets[parents] + sampling.convert_to_indices(quantiles, sizes[parents])]
        parent_centers = backend.xp.take(coarse_centers, backend.to_device_indices(parents), axis=0)
        return _create_seeds(backend, row_indices, parent_centers)

    def merge_subproblems(fine: SubproblemResult) -> LloydResult:
        labels = first_centers.astype(np.int32)[coarse_labels]
        labels[order] += to_numpy(fine.labels)
        inertia = float(backend.xp.sum(fine.inertia))
        return LloydResult(fine.centers, move_array(labels, backend.xp, backend.device), inertia, [], converged=False)

    def fit_from_random_seeds() -> LloydResult | None:
        fine = fit(initial_centers=draw_seeds())
        result = merge_subproblems(fine)
        weights, costs = to_numpy(fine.cluster_weights), to_numpy(fine.cluster_costs)
        return result if _is_homogeneous(context, backend, result, weights, costs) else None

    random_result = fit_from_random_seeds() if backend.n_features >= MIN_FEATURES_FOR_RANDOM_SEEDS else None
    result = random_result or merge_subproblems(fit())
    context.progress.finish_stage()
    return result, random_result is not None


def _fit_coarse_centers(context: FitContext, backend: Backend) -> Array:
    """Return the coarse centers, fitted to a sample of the rows of `backend`."""
    n_coarse = min(COARSE_COUNT_FACTOR * math.isqrt(context.n_clusters), context.n_clusters // 4)
    sample = coreset.draw_subsample(context.dataset, backend, COARSE_ROWS_PER_CENTER * n_coarse, context.rng).backend
    context.dataset.validate_sample(sample)
    seeds = _create_seeds(
        sample, sampling.draw_stratified_indices(n_coarse, sample.n_samples, context.rng), sample.origin
    )
    run_iterations = context.create_lloyd_runner(sample, N_ITERATIONS, over_relax=True)
    return run_iterations(seeds, N_ITERATIONS).centers


def _create_seeds(backend: Backend, row_indices: Array, parent_centers: Array) -> Array:
    """Return points between the `parent_centers` and the rows at the NumPy `row_indices`.

    With many features, a center exactly on a row would be nearest to no other row.
    """
    seeds = backend.get_scaled_rows(backend.all_rows, backend.to_device_indices(row_indices))
    seeds -= parent_centers
    seeds *= min(1.0, max(0.25, math.sqrt(8 / backend.n_features)))
    seeds += parent_centers
    return seeds


def _is_homogeneous(context: FitContext, backend: Backend, result: LloydResult, weights: Array, costs: Array) -> bool:
    """Return whether the clusters are alike, in variance and in what a split explains of it.

    They are not if some hold one distinct group of rows and others several. `weights` and `costs` are NumPy arrays.
    """
    mean_costs = costs / make_safe_divisor(weights, np)
    quartile = compute_lower_quartile(mean_costs, weights)
    if np.any((costs > costs.mean()) & (mean_costs > MAX_VARIANCE_RATIO * quartile)):
        return False
    # The split of a light cluster explains much of its cost by chance.
    heavier_half = np.argsort(-weights, kind="stable")[: len(weights) // 2]
    clusters = heavier_half[:: max(1, len(heavier_half) // N_PROBED_CLUSTERS)]
    gains = split_selected_clusters(context.dataset, backend, result, clusters, context.rng).gains
    median, high = np.quantile(gains / make_safe_divisor(costs[clusters], np), [0.5, 0.97])
    return bool(high <= max(MAX_EXPLAINED_FRACTION, MAX_EXPLAINED_FRACTION_RATIO * median))


def allocate_centers(costs: Array, sizes: Array, n_clusters: int) -> Array:
    """Divide `n_clusters` among coarse clusters by their `costs`. All arrays are (n_coarse,) NumPy arrays.

    A non-empty cluster gets at least one center, and at most its size unless the `sizes` sum to less than `n_clusters`.
    """
    capacities = sizes * -(-n_clusters // sizes.sum())
    counts = np.minimum(sizes, 1)
    scores = (costs / (costs.max() or 1.0)) ** SHARE_EXPONENT
    while n_remaining := n_clusters - counts.sum():
        is_open = counts < capacities
        cdf = np.cumulative_sum(scores * is_open if scores[is_open].any() else is_open, include_initial=True)
        counts = np.minimum(capacities, counts + np.diff(np.rint(cdf / cdf[-1] * n_remaining)).astype(counts.dtype))
    return counts
