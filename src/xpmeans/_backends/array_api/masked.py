"""The backend for rows with NaN, whose cost is the sum over the features that they have.

This is the objective of k-POD (Chi, Chi and Baraniuk, The American Statistician 2016), but both steps of an iteration
minimize it exactly. A center's shift bounds the change of every row's distance, so the assigners' bounds stay valid.
"""

import math
from functools import cached_property
from typing import Any

from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.array_api.imputation import NeighborImputer, compute_present_medians, select_donor_rows
from xpmeans._backends.array_api.neighbors import ExactMatrixSearch, NeighborSearch
from xpmeans._backends.array_api.pairwise import PairwiseDistances
from xpmeans._backends.base import Backend, LocalSearchKernels
from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.euclidean import (
    compute_direct_sq_distances,
    compute_sq_norms,
    find_nearest_centers,
    replace_nan_by_zero,
)
from xpmeans._backends.metric import NAN_EUCLIDEAN, Metric
from xpmeans._backends.types import SwapResult
from xpmeans._utils.array_api import Array, DType, assign_at

ORIGIN_SAMPLE_ROWS = 32


class MaskedBackend(ArrayApiBackend):
    """Omits each row's NaN from its distances and from the cluster statistics. Centers are always finite.

    `get_scaled_rows` imputes, because the algorithms use its rows as centers.
    """

    omits_nan = True

    @cached_property
    def cost_model(self) -> CostModel:
        """The distance between two centers may lie in features that a row lacks, so it prunes nothing."""
        return CostModel.from_rows(self, min_rows_per_center_for_half_distances=math.inf)

    @property
    def local_search(self) -> LocalSearchKernels:
        return MaskedLocalSearch(self)

    # Row access

    def read_points(self, chunk: slice, rows: Array | None = None) -> Array:
        return super().get_scaled_rows(chunk, rows)

    def get_scaled_rows(self, chunk: slice, rows: Array | None = None) -> Array:
        points = self.read_points(chunk, rows)
        return self._imputer.impute(points) if self.xp.any(self.xp.isnan(points)) else points

    @cached_property
    def _imputer(self) -> NeighborImputer:
        donor_rows = select_donor_rows(self.X.shape)
        donors = self.read_points(donor_rows)
        if self.weights is not None:
            donors = self.xp.where(self.weights[donor_rows, None] > 0, donors, math.nan)
        return NeighborImputer(donors, self.xp)

    @cached_property
    def origin(self) -> Array:
        step = max(1, self.n_samples // ORIGIN_SAMPLE_ROWS)
        return compute_present_medians(self.read_points(slice(0, self.n_samples, step)), self.xp)

    def create_complete_backend(self, points: Array) -> Backend:
        """Return a Euclidean backend for `points`, which are these rows in scaled units and without NaN."""
        return ArrayApiBackend(points / self.scaling.scale, self.weights, self.scaling, self.working_memory)

    # Distances

    def compute_sq_distances(self, chunk: slice, centers: Array) -> Array:
        """Return the squared distances (n_chunk_rows, n_clusters) from which the labels are determined."""
        return compute_direct_sq_distances(self.read_points(chunk), centers, self.batch_bytes, self.xp, omits_nan=True)

    def create_neighbor_search(self, centers: Array) -> NeighborSearch:
        return ExactMatrixSearch(
            self, centers, lambda chunk, rows: self.compute_sq_distances(chunk, centers)[... if rows is None else rows]
        )

    def create_pairwise_distances(self, metric: Metric, dtype: DType, X: Array | None = None) -> PairwiseDistances:
        if X is None:
            return MaskedPairwiseDistances(self)
        return super().create_pairwise_distances(metric, dtype, X)

    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        differences = self.read_points(chunk) - self.xp.take(centers, labels[chunk], axis=0)
        return compute_sq_norms(replace_nan_by_zero(differences, self.xp), self.xp)

    def _find_nearest_centers(self, points: Array, packed: Any, *, with_bounds: bool) -> tuple[Array, Array, Array]:
        arguments = points, packed.centers, lambda: self.origin, self.batch_bytes, self.xp
        return find_nearest_centers(*arguments, with_bounds=with_bounds, omits_nan=True)

    def _compute_candidate_costs(self, batch: slice, packed: Any) -> Array:
        return self.compute_sq_distances(batch, packed.centers)

    def _compute_sq_dist_to_candidate(self, chunk: slice, packed: Any, candidate: int) -> Array:
        center = packed.centers[candidate : candidate + 1, :]
        batches = self._split_into_batches(chunk.stop, 1, chunk.start)
        return self.xp.concat([self.compute_sq_distances(batch, center)[:, 0] for batch in batches])

    # Cluster statistics

    def _compute_stat_terms(self, deviations: Array, weights: Array, sign: int) -> list[Array]:
        xp = self.xp
        feature_weights = xp.where(xp.isnan(deviations), 0.0, weights)
        terms = super()._compute_stat_terms(replace_nan_by_zero(deviations, xp), weights, sign)
        return [*terms, sign * feature_weights, sign * xp.sign(feature_weights), feature_weights]


class MaskedPairwiseDistances(PairwiseDistances):
    """Supports only `compute_matrix`, from the rows of `backend` to finite points."""

    def __init__(self, backend: MaskedBackend) -> None:
        super().__init__(backend.X, backend.scaling.scale, NAN_EUCLIDEAN, backend.working_memory)
        self._backend = backend

    def compute_matrix(self, Y: Array | None, dtype: DType) -> Array:
        assert Y is not None
        backend = self._backend
        xp = self.xp
        centers = xp.astype(Y, self.compute_dtype) * self.scale
        matrix = backend.empty((backend.n_samples, Y.shape[0]), dtype)

        def fill_chunk(chunk: slice) -> None:
            nonlocal matrix
            for batch in backend._split_into_batches(chunk.stop, Y.shape[0], chunk.start):
                dist = xp.sqrt(backend.compute_sq_distances(batch, centers)) / self.scale
                matrix = assign_at(matrix, (batch, ...), xp.astype(dist, dtype, copy=False))

        backend.executor.map_chunks(fill_chunk, 8 * Y.shape[0])
        return matrix


class MaskedLocalSearch(LocalSearchKernels):
    def __init__(self, backend: MaskedBackend) -> None:
        self._backend = backend

    def run_swap_trials(
        self, labels: Array, n_clusters: int, removed_clusters: Array, new_center_rows: Array
    ) -> SwapResult:
        """Run the Euclidean trials on rows that are completed from their own centers.

        The cost of those rows equals the true cost for `labels`, and is at least the true cost for other partitions.
        """
        backend = self._backend
        xp = backend.xp
        shift_points = xp.tile(backend.origin, (n_clusters, 1))
        stats = backend.accumulate_cluster_stats(backend.all_rows, shift_points, labels)
        centers = backend.update_centers(stats, shift_points, shift_points).centers
        points = backend.read_points(backend.all_rows)
        complete = backend.create_complete_backend(xp.where(xp.isnan(points), xp.take(centers, labels, axis=0), points))
        return complete.local_search.run_swap_trials(labels, n_clusters, removed_clusters, new_center_rows)

    def assign_two_centers(self, rows: Array, centers: Array) -> tuple[Array, Array]:
        backend = self._backend
        points = backend.read_points(backend.all_rows, rows)
        sq_dist = compute_direct_sq_distances(points, centers, backend.batch_bytes, backend.xp, omits_nan=True)
        return sq_dist[:, 1] < sq_dist[:, 0], backend.xp.min(sq_dist, axis=1)
