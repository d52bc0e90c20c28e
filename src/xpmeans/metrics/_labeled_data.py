"""A dataset with cluster labels: the validated input of every internal validity index."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from xpmeans._backends.array_api.pairwise import LabeledRows, PairwiseDistances
from xpmeans._backends.base import Backend
from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._backends.metric import EUCLIDEAN, Metric
from xpmeans._backends.types import FIRST_SUM_COLUMN, WEIGHT_COLUMN, CenterUpdate
from xpmeans._encoding.labels import EncodedLabels, encode_row_labels
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.assignment import create_single_pass_assigner
from xpmeans._kmeans.cluster_stats import ClusterStats, compute_row_sq_distances
from xpmeans._utils.array_api import Array, make_safe_divisor, move_array, sum_segments, to_numpy
from xpmeans._utils.parallel import split_range
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.parameters import resolve_resources

MAX_BATCH_VALUES = 2**16


@dataclass
class Clustering:
    """A dataset, its cluster labels, and cached per-cluster statistics. Points and distances are in scaled units."""

    dataset: Dataset
    backend: Backend
    codes: Array  # (n_samples,) int32 cluster indices, on the device
    sizes: Array  # (n_clusters,) NumPy integers; positive, except after `from_centers` and `apply_weights`
    is_weighted: bool = False

    @classmethod
    def from_labels(cls, dataset: Dataset, backend: Backend, labels: EncodedLabels) -> Clustering:
        """Copy the encoded `labels` to the device or shards of `backend`."""
        codes = backend.shards.distribute_row_values(
            move_array(labels.codes, backend.xp, backend.device, backend.xp.int32)
        )
        return cls(dataset, backend, codes, to_numpy(labels.sizes))

    @classmethod
    def from_centers(cls, dataset: Dataset, backend: Backend, centers: Array) -> Clustering:
        """Assign each row to the nearest of the scaled `centers`. Clusters may be empty."""
        codes = create_single_pass_assigner(backend).assign(centers)
        return cls(
            dataset, backend, codes, to_numpy(backend.shards.sum_results(_count_cluster_sizes, codes, centers.shape[0]))
        )

    def apply_weights(self) -> Clustering:
        """Return a copy that uses the backend's weights, in which a row counts as `count_observations` rows.

        Only the Calinski-Harabasz index, the centroid Davies-Bouldin index and `SilhouetteEvaluator` support it.
        """
        arguments = self.codes, self.n_clusters, self.unit_weight
        sizes = to_numpy(self.backend.shards.sum_results(_count_cluster_observations, *arguments))
        return replace(self, sizes=sizes, is_weighted=True)

    @property
    def unit_weight(self) -> float:
        """The scaled weight of a row whose `sample_weight` is 1."""
        return 1 / self.dataset.unscale_weights(1.0)

    @property
    def n_observations(self) -> float:
        """The number of rows, or with weights the sum of `count_observations`."""
        return float(self.sizes.sum())

    @property
    def n_clusters(self) -> int:
        return len(self.sizes)

    @cached_property
    def float_sizes(self) -> Array:
        """The cluster sizes, or their scaled weights, in the compute dtype and on the device."""
        if self.is_weighted:
            return self._cluster_stats.state[1][:, WEIGHT_COLUMN]
        return self.backend.xp.asarray(self.sizes, dtype=self.backend.compute_dtype, device=self.backend.device)

    @property
    def centroids(self) -> Array:
        """The mean of each cluster, of shape (n_clusters, n_features)."""
        return self._center_update.centers

    @property
    def within_dispersion(self) -> float:
        """The sum of the squared distances from the rows to their centroids."""
        return self._center_update.updated_inertia

    @cached_property
    def centroid_residuals(self) -> Array:
        """The rounding error of `centroids`. It is significant for a compact cluster far from the origin."""
        shift_points, totals = self._cluster_stats.state
        mean_offsets = totals[:, FIRST_SUM_COLUMN:] / make_safe_divisor(totals[:, WEIGHT_COLUMN, None], self.backend.xp)
        return (shift_points - self.centroids) + mean_offsets

    def compute_mean_radii(self, *, use_residuals: bool = False) -> Array:
        """Return each cluster's mean distance to its centroid. `use_residuals` is more accurate, but slower."""
        args = self.centroids, self.centroid_residuals if use_residuals else None, self.codes
        if self.backend.shards.is_remote or self.is_weighted:
            return self.backend.shards.sum_results(_sum_radii_by_cluster, *args, self.is_weighted) / self.float_sizes
        radii = _compute_radii(self.backend, *args)
        if isinstance(radii, np.ndarray):
            return np.bincount(self.codes, radii, self.n_clusters) / self.float_sizes
        center_update: CenterUpdate = self._compute_cluster_means(self.create_backend(radii[:, None]))[0]
        return center_update.centers[:, 0]

    def create_backend(self, points: Array) -> Backend:
        """Create a backend whose rows are the scaled `points`, with the dataset's device and scaling."""
        return self.dataset.build_backend_for(points / self.backend.scaling.scale, None, self.backend.working_memory)

    def create_pairwise(self, metric: Metric = EUCLIDEAN) -> PairwiseDistances:
        """Create the pairwise distance kernels for the dataset's rows."""
        return self.backend.create_pairwise_distances(metric, self.dataset.result_dtype)

    def get_labeled_rows(self) -> LabeledRows:
        """Return all row indices and their labels as one block."""
        return LabeledRows(self.backend.arange(self.backend.n_samples), self.codes[:, None], self.n_clusters)

    @cached_property
    def _means_and_stats(self) -> tuple[CenterUpdate, ClusterStats]:
        return self._compute_cluster_means(self.backend)

    @property
    def _center_update(self) -> CenterUpdate:
        return self._means_and_stats[0]

    @property
    def _cluster_stats(self) -> ClusterStats:
        return self._means_and_stats[1]

    def _compute_cluster_means(self, backend: Backend) -> tuple[CenterUpdate, ClusterStats]:
        """Return the per-cluster means of the rows of `backend`, and their sufficient statistics."""
        stats = ClusterStats(backend, self.codes, self.n_clusters)
        return stats.compute_centers(backend.full((self.n_clusters, backend.n_features), 0)), stats


def _count_cluster_sizes(backend: Backend, codes: Array, n_clusters: int) -> Array:
    """Count one shard's rows per cluster."""
    return sum_segments(None, codes, n_clusters, backend.xp)


def count_observations(backend: Backend, unit_weight: float) -> Array:
    """Return how many rows each row of a shard stands for: its `sample_weight`, but 1 if that is between 0 and 1."""
    assert backend.weights is not None
    return backend.xp.maximum(backend.weights / unit_weight, backend.xp.sign(backend.weights))


def _count_cluster_observations(backend: Backend, codes: Array, n_clusters: int, unit_weight: float) -> Array:
    return _sum_by_cluster(backend, count_observations(backend, unit_weight), codes, n_clusters)


def _compute_radii(backend: Backend, centroids: Array, residuals: Array | None, codes: Array) -> Array:
    """Return the Euclidean distance from each row to its centroid, corrected by `residuals` if they are given."""
    xp = backend.xp
    euclidean_backend: Backend = backend.euclidean_backend
    if residuals is None:
        return xp.sqrt(compute_row_sq_distances(euclidean_backend, centroids, codes))

    def compute_corrected_sq_dist(chunk: slice) -> Array:
        deviations = euclidean_backend.get_scaled_rows(chunk) - xp.take(centroids, codes[chunk], axis=0)
        return compute_sq_norms(deviations - xp.take(residuals, codes[chunk], axis=0), xp)

    chunks = split_range(euclidean_backend.n_samples, MAX_BATCH_VALUES // euclidean_backend.n_features)
    return xp.sqrt(xp.concat([compute_corrected_sq_dist(chunk) for chunk in chunks]))


def _sum_radii_by_cluster(
    backend: Backend, centroids: Array, residuals: Array | None, codes: Array, is_weighted: bool
) -> Array:
    """Sum one shard's distances to the centroids per cluster."""
    radii = _compute_radii(backend, centroids, residuals, codes)
    return _sum_by_cluster(backend, radii * backend.weights if is_weighted else radii, codes, centroids.shape[0])


def _sum_by_cluster(backend: Backend, values: Array, codes: Array, n_clusters: int) -> Array:
    sums = np.bincount(to_numpy(codes), to_numpy(values), n_clusters)
    return move_array(sums, backend.xp, backend.device, backend.compute_dtype)


def evaluate_index[T](
    compute_index: Callable[[Clustering], T],
    X: Any,
    labels: Any,
    device: str | None,
    working_memory: int | str | None,
    n_threads: int | None,
    *,
    is_quadratic: bool,
) -> T:
    """Validate the arguments of a validity index, and call `compute_index` on the selected device.

    `is_quadratic` means that the index compares all pairs of rows, so that `X` cannot stay sharded.
    """
    X = adapt_matrix(X, sharded=not is_quadratic)
    resources = resolve_resources(device, working_memory, n_threads)
    n_samples = X.shape[0]
    encoded_labels = encode_row_labels(labels, n_samples)
    n_clusters = encoded_labels.sizes.shape[0]
    if not 1 < n_clusters < n_samples:
        cause = "only one cluster" if n_clusters == 1 else "only singleton clusters"
        raise ValueError(  # callers match on scikit-learn's wording
            f"Number of labels is {n_clusters}. Valid values are 2 to n_samples - 1 (inclusive): labels has {cause}."
        )

    def compute_on_device(dataset: Dataset) -> T:
        return compute_index(Clustering.from_labels(dataset, dataset.build_backend(), encoded_labels))

    distances_per_row = n_samples if is_quadratic else 1  # the work estimate that selects the device
    return run_task(compute_on_device, X, None, distances_per_row, resources)
