"""The Calinski-Harabasz and Davies-Bouldin indices, which compare within-cluster and between-cluster dispersion."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import combinations_with_replacement, groupby, islice
from typing import Any, Literal

from xpmeans._backends.array_api.pairwise import TOLERANCE, LabeledRows
from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._backends.metric import EUCLIDEAN
from xpmeans._utils.array_api import Array, make_safe_divisor
from xpmeans._utils.parallel import split_range
from xpmeans._validation.parameters import check_choice
from xpmeans.metrics._blocks import split_into_blocks
from xpmeans.metrics._labeled_data import Clustering, evaluate_index

MIN_UNMERGED_ROWS = 128  # smaller clusters share a task
MAX_CENTROID_DISTANCES_PER_CHUNK = 2**20
MAX_VALUES_FOR_DIRECT_DIFFERENCES = 2**13  # up to this size, subtraction is faster than setting up a distance matrix


def calinski_harabasz_score(
    X: Any,
    labels: Any,
    *,
    device: str | None = None,
    working_memory: int | str | None = None,
    n_threads: int | None = None,
) -> float:
    """Compute the Calinski-Harabasz index: the ratio of between-cluster to within-cluster variance.

    The score is at least 0, and higher is better. As in scikit-learn, it is 1 if the within-cluster variance is 0.

    Parameters
    ----------
    X : array or data frame of shape (n_samples, n_features)
    labels : sequence of shape (n_samples,)
        Hashable labels, with 2 to n_samples - 1 distinct values.
    device, working_memory, n_threads : optional
        See `KMeans`.

    Examples
    --------
    >>> calinski_harabasz_score([[0], [2], [10], [12]], [0, 0, 1, 1])
    50.0
    """
    return evaluate_index(compute_calinski_harabasz, X, labels, device, working_memory, n_threads, is_quadratic=False)


def davies_bouldin_score(
    X: Any,
    labels: Any,
    spread: Literal["centroid", "pairwise"] = "centroid",
    *,
    device: str | None = None,
    working_memory: int | str | None = None,
    n_threads: int | None = None,
) -> float:
    """Compute the Davies-Bouldin index: the mean similarity of each cluster to its most similar cluster.

    The similarity of two clusters is the sum of their spreads divided by the distance between their centroids. The
    score is at least 0, and lower is better. As in scikit-learn, clusters with equal centroids are not compared.

    Parameters
    ----------
    X : array or data frame of shape (n_samples, n_features)
    labels : sequence of shape (n_samples,)
        Hashable labels, with 2 to n_samples - 1 distinct values.
    spread : {"centroid", "pairwise"}, default="centroid"
        "centroid" is the mean distance from a cluster's rows to its centroid, as in scikit-learn. "pairwise" is the
        mean distance between two of its rows, as in textbooks, and takes time quadratic in the cluster size.
    device, working_memory, n_threads : optional
        See `KMeans`.

    Examples
    --------
    >>> X, labels = [[0], [2], [10], [12]], [0, 0, 1, 1]
    >>> davies_bouldin_score(X, labels), davies_bouldin_score(X, labels, spread="pairwise")
    (0.2, 0.4)
    """
    is_pairwise = check_choice("spread", spread, ("centroid", "pairwise")) == "pairwise"
    compute_index = partial(compute_davies_bouldin, pairwise_spread=is_pairwise)
    return evaluate_index(compute_index, X, labels, device, working_memory, n_threads, is_quadratic=is_pairwise)


def compute_calinski_harabasz(clustering: Clustering) -> float:
    """Compute `calinski_harabasz_score` for validated input."""
    within_dispersion = clustering.within_dispersion
    if not within_dispersion > 0:
        return 1.0
    xp = clustering.backend.xp
    centroids = clustering.centroids
    sizes = clustering.float_sizes
    # Offsets from the largest cluster's centroid avoid cancellation far from the origin.
    offsets = centroids - centroids[int(clustering.sizes.argmax()), :] + clustering.centroid_residuals
    offsets -= xp.sum(offsets * (sizes / xp.sum(sizes))[:, None], axis=0)
    between_dispersion = float(xp.sum(sizes * compute_sq_norms(offsets, xp)))
    k = clustering.n_clusters
    return between_dispersion / within_dispersion * (clustering.n_observations - k) / (k - 1)


def compute_davies_bouldin(clustering: Clustering, *, pairwise_spread: bool = False) -> float:
    """Compute `davies_bouldin_score` for validated input."""
    backend = clustering.backend
    xp = backend.xp
    spreads = _compute_mean_pairwise_distances(clustering) if pairwise_spread else clustering.compute_mean_radii()
    rtol = max(TOLERANCE, 8 * backend.eps)
    use_residuals = bool(xp.any(xp.abs(clustering.centroid_residuals) > rtol * spreads[:, None]))
    if use_residuals and not pairwise_spread:
        spreads = clustering.compute_mean_radii(use_residuals=True)
    # Centroids count as equal if they differ only by the rounding error of their sums. The rows are taken as exact.
    error_bounds = backend.eps * (spreads + xp.max(xp.abs(clustering.centroids), axis=1))
    max_similarities = []
    for chunk, distances in _iter_centroid_distances(clustering, use_residuals=use_residuals):
        is_distinct = distances > error_bounds[:, None] + error_bounds[chunk]
        distances = xp.where(is_distinct, distances, backend.full(1, math.inf))
        max_similarities.append(xp.max((spreads[:, None] + spreads[chunk]) / distances, axis=0))
    return float(xp.sum(xp.concat(max_similarities))) / clustering.n_clusters


def _compute_mean_pairwise_distances(clustering: Clustering) -> Array:
    """Return the mean distance between two rows of each cluster, of shape (n_clusters,); 0 for a singleton."""
    pairwise = clustering.create_pairwise()
    xp = clustering.backend.xp
    order = xp.argsort(clustering.codes, stable=True)
    sorted_codes = xp.take(clustering.codes, order)
    min_unmerged_rows = MIN_UNMERGED_ROWS if order.shape[0] > pairwise.block_rows else pairwise.block_rows
    blocks = split_into_blocks(clustering.sizes, pairwise.block_rows, min_unmerged_rows)
    block_groups = [
        [block.get_labeled_rows(order, sorted_codes) for block in group]
        for _, group in groupby(blocks, lambda block: block.clusters)
    ]

    def sum_within_clusters(block_pair: tuple[LabeledRows, LabeledRows]) -> Array:
        first: LabeledRows = block_pair[0]
        second: LabeledRows = block_pair[1]
        sums = pairwise.sum_by_group_symmetric(first, second)[0]
        if first.n_groups > 1:
            clusters = xp.arange(first.n_groups, dtype=second.group_ids.dtype, device=pairwise.device)
            sums = sums * xp.astype(clusters[:, None] == second.group_ids[:, 0], sums.dtype)
        return xp.sum(sums, axis=1) * (1 if first is second else 2)

    block_pairs = (pair for group in block_groups for pair in combinations_with_replacement(group, 2))
    partial_sums = pairwise.run_tasks(sum_within_clusters, block_pairs)
    totals = xp.concat([sum(islice(partial_sums, math.comb(len(group) + 1, 2))) for group in block_groups])
    sizes = clustering.float_sizes
    return totals / make_safe_divisor(sizes * (sizes - 1), xp) * (clustering.backend.scaling.scale / pairwise.scale)


def _iter_centroid_distances(clustering: Clustering, *, use_residuals: bool) -> Iterator[tuple[slice, Array]]:
    """Yield each chunk of the centroids, and its distances from all centroids, of shape (n_clusters, chunk_size)."""
    backend = clustering.backend
    n_clusters = clustering.n_clusters
    centroids = clustering.centroids
    residuals = clustering.centroid_residuals
    chunk_size = min(MAX_CENTROID_DISTANCES_PER_CHUNK, backend.working_memory // 64) // n_clusters
    if use_residuals or n_clusters**2 * backend.n_features <= MAX_VALUES_FOR_DIRECT_DIFFERENCES:
        for chunk in split_range(n_clusters, chunk_size // backend.n_features):
            differences = (centroids[:, None, :] - centroids[chunk, :]) + (residuals[:, None, :] - residuals[chunk, :])
            yield chunk, backend.xp.sqrt(backend.xp.sum(differences * differences, axis=2))
    else:
        pairwise = clustering.create_backend(centroids).create_pairwise_distances(EUCLIDEAN, backend.compute_dtype)
        for chunk in split_range(n_clusters, chunk_size):
            yield chunk, pairwise.compute_matrix(pairwise.X[chunk, :], backend.compute_dtype) * backend.scaling.scale
