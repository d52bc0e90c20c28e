"""Estimation of silhouettes from a stratified sample, for inputs that are too large to score exactly."""

from typing import Any

import numpy as np

from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.arrays import compute_finite_max_abs
from xpmeans.metrics._silhouette import compute_row_silhouettes
from xpmeans.plot._clusters import ClusterInfo, sample_stratified_rows

# Silhouettes rarely have a standard deviation above 0.25, so the sample mean has a standard error below 0.004.
N_SAMPLED_ROWS = 5_000
MIN_SAMPLED_ROWS_PER_CLUSTER = 30
# Each sampled row is compared with this many reference rows. That bounds the time, and mean distances converge with
# far fewer rows.
N_REFERENCE_ROWS = 100_000
MIN_REFERENCE_ROWS_PER_CLUSTER = 200


def sample_silhouettes(X: Any, clusters: ClusterInfo, **options: Any) -> tuple[Array, Array]:
    """Return the silhouettes and the cluster codes of a sample that includes rows of every cluster.

    `options` are those of `xpmeans.metrics.silhouette_samples`.
    """
    n_reference_rows = max(N_REFERENCE_ROWS, MIN_REFERENCE_ROWS_PER_CLUSTER * len(clusters.sizes))
    is_on_host = isinstance(X, np.ndarray) or hasattr(X, "tocsr")
    if len(clusters.codes) > n_reference_rows and is_on_host and options.get("metric") != "precomputed":
        if isinstance(X, np.ndarray):
            compute_finite_max_abs(X, "X")  # validate before subsampling, so that an error gives the row's index in X
        row_indices = sample_stratified_rows(clusters, n_reference_rows, min_per_cluster=MIN_REFERENCE_ROWS_PER_CLUSTER)
        X = X[row_indices]
        clusters = ClusterInfo.from_labels(clusters.codes[row_indices])
    row_indices = sample_stratified_rows(clusters, N_SAMPLED_ROWS, min_per_cluster=MIN_SAMPLED_ROWS_PER_CLUSTER)
    return to_numpy(compute_row_silhouettes(X, clusters.codes, row_indices, **options)), clusters.codes[row_indices]


def compute_mean_silhouette(silhouettes: Array, codes: Array, clusters: ClusterInfo) -> float:
    """Return the mean silhouette, weighting each cluster by its full size rather than by its size in the sample."""
    return float(np.average(np.bincount(codes, silhouettes) / np.bincount(codes), weights=clusters.sizes))
