"""The center update of mini-batch k-means. The docstrings are the contract that every backend implements."""

from typing import TYPE_CHECKING

import array_api_compat as compat
import numpy as np

from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._backends.types import FIRST_SUM_COLUMN, SQ_SUM_COLUMN, WEIGHT_COLUMN, Assignment
from xpmeans._utils.array_api import Array, Namespace, move_array, scatter, to_numpy

if TYPE_CHECKING:
    from xpmeans._backends.base import Backend

MIN_MEAN_NORM = 2.0**-20  # of unit vectors; the direction of a shorter mean is mostly rounding error


class RunningMeans:
    """Centers that are the weighted means of all the rows assigned to them in the batches so far."""

    def __init__(self, centers: Array, xp: Namespace) -> None:
        self._xp = xp
        self._centers = centers

    @property
    def centers(self) -> Array:
        """The current centers (n_clusters, n_features) in scaled units. Later updates do not modify this array."""
        return self._centers

    def update_from_batch(self, backend: Backend, counts: Array, weight_scale: float) -> tuple[float, Array]:
        """Assign the rows of a batch, and move each center to the mean of its earlier rows and its new ones.

        backend : the backend that holds the batch.
        counts : (n_clusters,) NumPy array, the total weight that each center has averaged so far.
        weight_scale : the amount that a row of weight 1 adds to `counts`.

        Returns the batch's inertia before the update, and the new counts.
        """
        centers = self._centers
        stats = backend.shards.sum_results(_accumulate_nearest_rows, centers)
        host_stats = to_numpy(stats[:, :FIRST_SUM_COLUMN]).astype(np.float64, copy=False)
        counts = counts + host_stats[:, WEIGHT_COLUMN] * weight_scale
        learning_rates = move_array(
            weight_scale / np.where(counts > 0, counts, 1), self._xp, backend.device, backend.compute_dtype
        )
        self._centers = centers + stats[:, FIRST_SUM_COLUMN:] * learning_rates[:, None]
        return float(host_stats[:, SQ_SUM_COLUMN].sum()), counts

    def replace_centers(self, clusters: Array, new_centers: Array) -> None:
        """Set the centers at the ascending indices `clusters` (n_new,) to `new_centers` (n_new, n_features)."""
        self._centers = scatter(self._centers, clusters, new_centers, xp=self._xp)

    def compute_norms(self) -> Array:
        """Return the norm of each center, as a float64 NumPy array (n_clusters,)."""
        return np.sqrt(to_numpy(compute_sq_norms(self._centers, self._xp)), dtype=np.float64)

    def multiply_centers(self, factors: Array) -> None:
        """Multiply each center by its entry of the NumPy array `factors` (n_clusters,)."""
        centers = self._centers
        self._centers = centers * move_array(factors, self._xp, compat.device(centers), centers.dtype)[:, None]


class SphericalRunningMeans(RunningMeans):
    """Centers that are the directions of the running means of unit vectors.

    means : the backend's own running means, which this object normalizes after every update.
    mean_norms : (n_clusters,) NumPy array, the norm of each mean before it was normalized, from 0 to 1. The earlier
        rows of a cluster sum to `count * mean_norm` times its center, so that product is their weight in an update.
    """

    def __init__(self, means: RunningMeans, mean_norms: Array) -> None:
        self._means = means
        self.mean_norms = mean_norms

    @property
    def centers(self) -> Array:
        return self._means.centers

    def update_from_batch(self, backend: Backend, counts: Array, weight_scale: float) -> tuple[float, Array]:
        sum_norms = counts * self.mean_norms
        cost, total_weights = self._means.update_from_batch(backend, sum_norms, weight_scale)
        counts = counts + (total_weights - sum_norms)
        unit_norm = backend.scaling.scale
        norms = self._means.compute_norms() / unit_norm
        has_direction = norms > MIN_MEAN_NORM
        self._means.multiply_centers(1 / np.where(has_direction, norms, 1))
        if len(canceled := np.flatnonzero(~has_direction)):  # any unit vector has the same cost
            directions = backend.full((len(canceled), backend.n_features), unit_norm / backend.n_features**0.5)
            self._means.replace_centers(backend.to_device_indices(canceled), directions)
        self.mean_norms = np.divide(norms * total_weights, counts, out=np.ones(len(counts)), where=counts > 0)
        return cost, counts

    def replace_centers(self, clusters: Array, new_centers: Array) -> None:
        self._means.replace_centers(clusters, new_centers)


def _accumulate_nearest_rows(backend: Backend, centers: Array) -> Array:
    """Assign the rows of `backend` to `centers`, and return the cluster statistics around those."""
    n_clusters = centers.shape[0]
    assignment = Assignment(backend.empty(backend.n_samples, backend.xp.int32))
    packed = backend.pack_centers(centers)
    backend.executor.map_chunks(lambda chunk: backend.assign_labels(chunk, packed, assignment), n_clusters)
    return backend.executor.sum_chunks(
        lambda chunk: backend.accumulate_cluster_stats(chunk, centers, assignment.labels), n_clusters
    )
