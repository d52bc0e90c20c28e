"""The backend for a p-norm other than 2. Its distances come from `PairwiseDistances`, and need no exact reranking.

Where the `Backend` contract says squared distance, this backend uses the distance to the power min(p, 2). That
value has the same ordering, is suitable for k-means++, and cannot overflow. `aggregate_costs` turns it into a total.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple, SupportsInt

import numpy as np

from xpmeans._backends.array_api import lp_centers
from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.array_api.neighbors import ExactMatrixSearch, NeighborSearch
from xpmeans._backends.array_api.pairwise import PairwiseDistances
from xpmeans._backends.base import Backend
from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.executor import ChunkExecutor, ResizedChunkExecutor
from xpmeans._backends.metric import Metric, aggregate_costs, compute_p_norms
from xpmeans._backends.types import Assignment, CenterGroups, CenterUpdate
from xpmeans._utils.array_api import Array, DType
from xpmeans._utils.parallel import split_range

MAX_BLOCK_VALUES = 2**18  # the target size of the blocks that `compute_lp_center` copies


class MinkowskiCenters(NamedTuple):
    """The packed centers of `MinkowskiBackend`."""

    centers: Array  # (n_clusters, n_features)
    groups: CenterGroups | None
    pairwise: PairwiseDistances  # its `X` holds the centers, in input units


class MinkowskiBackend(ArrayApiBackend):
    """Wraps the Euclidean backend `base`, and replaces its distances and centers with those of the p-norm."""

    # `compute_lp_center` reads whole rows for each block of columns, so it takes at least this many columns at a time.
    _min_block_columns = 4

    def __init__(self, base: Backend, p: float) -> None:
        self.p = p
        self._base = base
        self._power = min(p, 2)
        super().__init__(base.X, base.weights, base.scaling, base.working_memory)

    @property
    def weights(self) -> Array | None:
        """The base backend's weights, shared so that the two backends cannot disagree."""
        return self._base.weights

    @weights.setter
    def weights(self, weights: Array | None) -> None:
        self._base.weights = weights

    @property
    def euclidean_backend(self) -> Backend:
        return self._base

    @cached_property
    def cost_model(self) -> CostModel:
        """Swap trials and half center distances use Euclidean formulas, so they are disabled."""
        return CostModel.from_rows(self, relative_swap_cost=math.inf, min_rows_per_center_for_half_distances=math.inf)

    @cached_property
    def executor(self) -> ChunkExecutor:
        n_samples, n_features = self.X.shape
        max_bytes = min(self.working_memory // 16, 4 * self.batch_bytes)
        return ResizedChunkExecutor(
            self._base.executor,
            lambda n_centers: split_range(n_samples, max_bytes // (32 * (n_centers + n_features)), 32),
        )

    # Distances

    def create_neighbor_search(self, centers: Array) -> NeighborSearch:
        scale = self.scaling.scale
        pairwise = self.create_pairwise_distances(Metric(self.p), self.compute_dtype, centers / scale)
        packed = MinkowskiCenters(centers, None, pairwise)
        return ExactMatrixSearch(
            self, centers, lambda chunk, rows: self._compute_distances(self.get_scaled_rows(chunk, rows), packed)
        )

    def select_smallest(self, values: Array, count: int) -> Array:
        return self._base.select_smallest(values, count)

    def create_pairwise_distances(self, metric: Metric, dtype: DType, X: Array | None = None) -> PairwiseDistances:
        return self._base.create_pairwise_distances(metric, dtype, X)

    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> MinkowskiCenters:
        return MinkowskiCenters(
            centers,
            groups,
            self.create_pairwise_distances(Metric(self.p), self.compute_dtype, centers / self.scaling.scale),
        )

    def _compute_distances(self, points: Array, packed: MinkowskiCenters) -> Array:
        """Return the p-norm distances (n_points, n_clusters). Both `points` and the result are in scaled units."""
        return packed.pairwise.compute_matrix(points / self.scaling.scale, self.compute_dtype).T * self.scaling.scale

    def _find_nearest_centers(
        self, points: Array, packed: MinkowskiCenters, *, with_bounds: bool
    ) -> tuple[Array, Array, Array]:
        xp = self.xp
        dist = self._compute_distances(points, packed)
        labels = xp.astype(xp.argmin(dist, axis=1), xp.int32)
        if not with_bounds:
            return labels, None, None
        dist *= dist  # in place; the bounds are on true squares for every p
        return labels, dist * (1 - self._relative_error), dist * (1 + self._relative_error)

    @property
    def _relative_error(self) -> float:
        """A bound on the relative rounding error of a squared p-norm."""
        return 4 * (self.n_features + 64) * self.eps

    def bound_sq_norms(self, vectors: Array) -> Array:
        return compute_p_norms(vectors, self.p, self.xp) ** 2 * (1 + self._relative_error)

    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        differences = self.get_scaled_rows(chunk) - self.xp.take(centers, labels[chunk], axis=0)
        return compute_p_norms(differences, self.p, self.xp) ** self._power

    def _compute_candidate_costs(self, batch: slice, packed: MinkowskiCenters) -> Array:
        return self._compute_distances(self.get_scaled_rows(batch), packed) ** self._power

    def _compute_sq_dist_to_candidate(self, chunk: slice, packed: MinkowskiCenters, candidate: int) -> Array:
        packed_candidate = self.pack_centers(packed.centers[candidate : candidate + 1, :])
        batches = self._split_into_batches(chunk.stop, 1, chunk.start)
        return self.xp.concat([self._compute_candidate_costs(batch, packed_candidate)[:, 0] for batch in batches])

    # Lp centers

    def compute_lp_centers(
        self, sorted_rows: Array, starts: Array, sizes: Array, previous_centers: Array
    ) -> tuple[Array, Array]:
        """Run `compute_lp_center` for several clusters. Cluster i is `sorted_rows[starts[i] : starts[i] + sizes[i]]`.

        `starts` and `sizes` are NumPy arrays (n_clusters,), and `previous_centers` is (n_clusters, n_features).
        Returns the centers (n_clusters, n_features), and the cost terms (2, n_clusters, n_features) as a NumPy array.
        """

        def process_cluster(index: int) -> tuple[Array, Array]:
            rows = sorted_rows[int(starts[index]) : int(starts[index] + sizes[index])]
            return self.compute_lp_center(rows, previous_centers[index, :])

        centers, costs = zip(*self.executor.run_tasks(process_cluster, list(range(len(starts)))), strict=True)
        return self.xp.stack(centers), np.stack(costs, axis=1)

    def compute_lp_center(self, rows: Array, previous_center: Array) -> tuple[Array, Array]:
        """Return the point (n_features,) that minimizes the cost of `rows` (n_rows,), and that cost's terms.

        `rows` are indices into all rows, and have positive weights. The terms are a NumPy array (2, n_features):
        `aggregate_costs` of its first row is the cost at `previous_center`, and of its second the cost at the result.
        """
        weights = None if self.weights is None else self.xp.take(self.weights, rows)
        blocks = split_range(self.n_features, max(self._min_block_columns, MAX_BLOCK_VALUES // rows.shape[0]))
        results = (
            self._compute_lp_center_block(rows, weights, columns, previous_center[columns]) for columns in blocks
        )
        coordinates, costs = zip(*results, strict=True)
        return self.xp.concat(coordinates), np.concatenate(costs, axis=1)

    def _compute_lp_center_block(
        self, rows: Array, weights: Array | None, columns: slice, previous_coordinates: Array
    ) -> tuple[Array, Array]:
        """Like `compute_lp_center` for `columns`: returns (n_columns,) coordinates and (2, n_columns) cost terms."""
        xp = self.xp
        batches = split_range(rows.shape[0], MAX_BLOCK_VALUES // self.n_features)
        blocks = (
            xp.asarray(self.get_scaled_rows(self.all_rows, rows[batch])[:, columns].T, copy=True) for batch in batches
        )
        values = xp.concat(list(blocks), axis=1)
        coordinates = lp_centers.minimize_lp_cost(values, weights, self.p, previous_coordinates, xp)
        deviations = (xp.abs(values - center[:, None]) for center in (previous_coordinates, coordinates))
        costs = np.zeros((2, values.shape[0]))
        costs[:, 0] = [aggregate_costs(deviation**self._power, weights, self.p, xp) for deviation in deviations]
        return coordinates, costs

    # Cluster statistics stay Euclidean: they count the rows, and guide the local search.

    def accumulate_cluster_stats(
        self, chunk: slice, shift_points: Array, labels: Array, rows: Any = None, old_labels: Array | None = None
    ) -> Array:
        return self._base.accumulate_cluster_stats(chunk, shift_points, labels, rows, old_labels)

    def accumulate_selected_cluster_stats(
        self, chunk: slice, shift_points: Array, labels: Array, is_selected: Array
    ) -> Array:
        return self._base.accumulate_selected_cluster_stats(chunk, shift_points, labels, is_selected)

    def accumulate_reassigned_rows(
        self, chunk: slice, shift_points: Array, labels: Array, accumulated: Assignment, stats: Array
    ) -> tuple[Array, SupportsInt]:
        return self._base.accumulate_reassigned_rows(chunk, shift_points, labels, accumulated, stats)

    def update_centers(self, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
        return self._base.update_centers(stats, shift_points, previous_centers)
