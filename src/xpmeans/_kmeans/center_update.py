"""Center updates other than the arithmetic mean: spherical, Lp and projected centers."""

from collections.abc import Callable
from typing import SupportsInt

import numpy as np

from xpmeans._backends.array_api.minkowski import MinkowskiBackend
from xpmeans._backends.base import Backend
from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._backends.metric import aggregate_costs, normalize_rows
from xpmeans._backends.types import WEIGHT_COLUMN, CenterUpdate
from xpmeans._kmeans.cluster_stats import ClusterStats, compute_mean_feature_variance
from xpmeans._utils.array_api import (
    Array,
    Namespace,
    argsort_labels,
    make_safe_divisor,
    scatter,
    sum_segments,
    to_numpy,
)
from xpmeans._utils.row_batches import map_row_batches

CenterProjection = Callable[[Array, Array], Array]  # (centers in scaled units, labels) -> best feasible centers


def create_cluster_stats(backend: Backend, labels: Array, n_clusters: int, n_fixed: int = 0) -> ClusterStats:
    """Accumulate the statistics of `labels` in the class that updates centers under the backend's metric.

    The caller passes every update to `restore_fixed_centers` if `n_fixed` is positive.
    """
    if isinstance(backend, MinkowskiBackend):
        return LpUpdater(backend, labels, n_clusters, n_fixed)
    return (SphericalUpdater if backend.scaling.is_cosine else ClusterStats)(backend, labels, n_clusters)


def apply_projection(
    backend: Backend, update: CenterUpdate, previous_centers: Array, labels: Array, project: CenterProjection
) -> CenterUpdate:
    """Return `update` with projected centers and their shift.

    Its cost stays that of the unprojected centers: only a final run projects, and its inertia is recomputed at the end.
    """
    centers = project(update.centers, labels)
    return update._replace(centers=centers, sq_shift=compute_sq_shift(centers, previous_centers, backend.xp))


def restore_fixed_centers(
    backend: Backend, update: CenterUpdate, previous_centers: Array, n_fixed: int
) -> CenterUpdate:
    """Return `update` with the first `n_fixed` of `previous_centers`. Its `updated_inertia` may be too low."""
    is_fixed = (backend.arange(previous_centers.shape[0]) < n_fixed)[:, None]
    centers = map_row_batches(
        lambda new, old, mask: backend.xp.where(mask, old, new),
        update.centers,
        previous_centers,
        is_fixed,
        out=update.centers,
    )
    return update._replace(centers=centers, sq_shift=compute_sq_shift(centers, previous_centers, backend.xp))


def compute_sq_shift(centers: Array, previous_centers: Array, xp: Namespace) -> float:
    """Return the sum of the squared distances that the centers moved."""
    return float(xp.sum(map_row_batches(lambda new, old: compute_sq_norms(new - old, xp), centers, previous_centers)))


class CenterUpdater(ClusterStats):
    """Base of the updates that replace the means of `ClusterStats`, which still accumulates the rows."""

    def compute_mean_variance(self, update: CenterUpdate) -> float:
        """Use a separate pass, because the variance does not follow from these centers and costs."""
        return compute_mean_feature_variance(self._backend)


class SphericalUpdater(CenterUpdater):
    """Spherical k-means (Dhillon and Modha, Machine Learning 2001): the normalized mean, unless the mean is zero."""

    def compute_centers(self, previous_centers: Array) -> CenterUpdate:
        backend = self._backend
        xp = backend.xp
        unit_norm = backend.scaling.scale
        update = super().compute_centers(previous_centers)
        norms = xp.sqrt(map_row_batches(lambda means: compute_sq_norms(means, xp), update.centers))

        def normalize_means(means: Array, norms: Array, is_empty: Array, previous: Array) -> Array:
            centers = means * (unit_norm / make_safe_divisor(norms, xp))[:, None]
            has_direction = (norms > 0) & ~is_empty
            if xp.all(has_direction):
                return centers
            # Centers from the local search need not be normalized, and may be zero.
            fallback = xp.where(xp.any(previous, axis=1, keepdims=True), previous, backend.full((1, 1), 1))
            is_normalized = xp.abs(xp.sqrt(compute_sq_norms(previous, xp)) / unit_norm - 1) < 16 * backend.eps
            fallback = xp.where(is_normalized[:, None], previous, normalize_rows(fallback, xp) * unit_norm)
            return xp.where(has_direction[:, None], centers, fallback)

        inputs = update.centers, norms, self.is_empty, previous_centers
        centers = map_row_batches(normalize_means, *inputs, out=update.centers)
        cost = update.updated_inertia + float(xp.sum(self._totals[:, WEIGHT_COLUMN] * (unit_norm - norms) ** 2))
        return update._replace(
            centers=centers, updated_inertia=cost, sq_shift=compute_sq_shift(centers, previous_centers, xp)
        )


class LpUpdater(CenterUpdater):
    """Each coordinate minimizes the cluster's sum of |x - c|**p. Only clusters whose rows changed are recomputed."""

    _backend: MinkowskiBackend

    def __init__(self, backend: MinkowskiBackend, labels: Array, n_clusters: int, n_fixed: int) -> None:
        super().__init__(backend, labels, n_clusters)
        self._n_fixed = n_fixed
        self._is_dirty = np.ones(n_clusters, bool)
        self._costs = np.zeros((n_clusters, backend.n_features))
        self._last_centers: Array | None = None  # to which `_costs` refer

    def update_labels(self, labels: Array) -> SupportsInt:
        is_reassigned = labels != self.labels
        for new_or_old_labels in labels, self.labels:
            counts = sum_segments(None, new_or_old_labels[is_reassigned], self._n_clusters, self._backend.xp)
            self._is_dirty |= to_numpy(counts) > 0
        return super().update_labels(labels)

    def compute_centers(self, previous_centers: Array) -> CenterUpdate:
        backend = self._backend
        xp = backend.xp
        update = super().compute_centers(previous_centers)
        order = argsort_labels(self.labels, self._n_clusters, xp)
        order = order if backend.weights is None else order[xp.take(backend.weights, order) > 0]
        sizes = to_numpy(sum_segments(None, xp.take(self.labels, order), self._n_clusters, xp))
        offsets = sizes.cumsum() - sizes
        if self._last_centers is not None and previous_centers is not self._last_centers:  # they have been projected
            is_moved = to_numpy(xp.any(previous_centers != self._last_centers, axis=1))
            self._is_dirty[self._n_fixed :] |= is_moved[self._n_fixed :]
        dirty = np.flatnonzero(self._is_dirty & (sizes > 0))
        self._costs[sizes == 0] = 0
        previous_costs = self._costs.copy()
        centers = previous_centers
        if len(dirty):
            clusters = backend.to_device_indices(dirty)
            initial_centers = xp.take(previous_centers, clusters, axis=0)
            minimizers, costs = backend.compute_lp_centers(order, offsets[dirty], sizes[dirty], initial_centers)
            previous_costs[dirty], self._costs[dirty] = costs
            centers = scatter(previous_centers, clusters, minimizers, xp=xp)
        self._is_dirty[:] = False
        self._last_centers = centers
        self._costs[: self._n_fixed] = previous_costs[: self._n_fixed]  # these centers do not move to the minimizers
        return update._replace(
            centers=centers,
            inertia=aggregate_costs(previous_costs, None, backend.p, np),
            updated_inertia=aggregate_costs(self._costs, None, backend.p, np),
            sq_shift=compute_sq_shift(centers, previous_centers, xp),
        )
