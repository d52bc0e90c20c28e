"""The backend in the pure Array API: the default implementation of `Backend`, and the reference for the others."""

import math
from typing import Any, NamedTuple, SupportsInt

from xpmeans._backends.array_api import local_search
from xpmeans._backends.array_api.center_update import compute_cluster_means
from xpmeans._backends.array_api.minibatch import RunningMeans
from xpmeans._backends.array_api.neighbors import NeighborSearch
from xpmeans._backends.array_api.pairwise import PairwiseDistances
from xpmeans._backends.base import Backend, LocalSearchKernels
from xpmeans._backends.euclidean import bound_sq_distances, compute_sq_distances, compute_sq_norms, find_nearest_centers
from xpmeans._backends.iteration_runner import IterationRunner
from xpmeans._backends.matrix_views import unwrap_views
from xpmeans._backends.metric import Metric
from xpmeans._backends.scaling import ROUND_DOWN, ROUND_UP
from xpmeans._backends.types import (
    SAMPLING_BLOCK_ROWS,
    Assignment,
    CenterGroups,
    CenterShift,
    CenterUpdate,
    SeedingPotential,
    SwapResult,
)
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array, DType, assign_at, scatter
from xpmeans._utils.parallel import split_range
from xpmeans._utils.row_batches import map_row_batches


class ArrayApiCenters(NamedTuple):
    """The packed centers of `ArrayApiBackend`, which needs no special layout."""

    centers: Array  # (n_clusters, n_features)
    groups: CenterGroups | None


class ArrayApiBackend(Backend):
    """Runs on any Array API namespace. Other backends subclass it, and override what they can do faster.

    `Backend` documents the methods. The others here are steps of those methods, which a subclass may replace too.
    """

    @property
    def local_search(self) -> LocalSearchKernels:
        return ArrayApiLocalSearch(self)

    def _split_into_batches(self, stop: int, n_centers: int, start: int = 0) -> list[slice]:
        """Split `range(start, stop)` into batches whose temporaries for `n_centers` centers take `_batch_bytes`."""
        return split_range(stop, max(16, self.batch_bytes // (32 * (n_centers + self.n_features))), start=start)

    def read_points(self, chunk: slice, rows: Array | None = None) -> Array:
        """Return `get_scaled_rows(chunk, rows)`, but with any NaN that the backend would impute there."""
        return self.get_scaled_rows(chunk, rows)

    def _take_weights(self, chunk: slice, rows: Array) -> Array:
        """Return the weights (n_rows,) of `rows`, which are relative to `chunk`; ones if there are no weights."""
        return self.full(rows.shape, 1) if self.weights is None else self.xp.take(self.weights[chunk], rows)

    # Label assignment

    def choose_group_size(self, n_clusters: int, preferred_size: int) -> int:
        max_group_count = max(1, self.cost_model.memory_for_bounds // (4 * self.n_samples))
        group_size = preferred_size
        while group_size * max_group_count < n_clusters:
            group_size *= 2
        return group_size

    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> Any:
        return ArrayApiCenters(centers, groups)

    def repack_centers(self, packed: Any, centers: Array) -> Any:
        return self.pack_centers(centers)

    def repack_centers_with_shift(
        self, packed: Any, previous_centers: Array, centers: Array, groups: CenterGroups | None
    ) -> tuple[Any, CenterShift]:
        xp = self.xp
        shifts = self.compute_center_shifts(previous_centers, centers)
        del previous_centers  # frees them before packing
        if groups is None:
            shift = self._create_ungrouped_shift(centers, shifts, xp.max(shifts, keepdims=True))
            return self.repack_centers(packed, centers), shift
        padded_shifts = xp.concat([shifts, xp.zeros_like(shifts[:1])])
        member_shifts = xp.reshape(xp.take(padded_shifts, xp.reshape(groups.members, (-1,))), groups.members.shape)
        shift = CenterShift(shifts, xp.max(member_shifts, axis=1), xp.zeros_like(shifts))
        return self.pack_centers(centers, groups), shift

    def _create_ungrouped_shift(self, centers: Array, shifts: Array, max_shift: Array) -> CenterShift:
        """Return the `CenterShift` of one group of `centers`, from `shifts` (n_clusters,) and `max_shift` (1,)."""
        if self.n_samples >= self.cost_model.min_rows_per_center_for_half_distances * centers.shape[0]:
            half_distances = self.compute_half_center_distances(centers)
        else:
            half_distances = self.xp.zeros_like(shifts)
        return CenterShift(shifts, max_shift, half_distances)

    def compute_center_shifts(self, previous_centers: Array, centers: Array) -> Array:
        sq_shifts = map_row_batches(lambda new, old: self.bound_sq_norms(new - old), centers, previous_centers)
        return self.scaling.compute_upper_bound(sq_shifts, self.xp)

    def reassign_active_rows(self, chunk: slice, packed: Any, assignment: Assignment, shift: CenterShift) -> Any:
        return self.assign_labels(chunk, packed, assignment, self.update_bounds(chunk, assignment, shift))

    def assign_labels(self, chunk: slice, packed: Any, assignment: Assignment, rows: Array | None = None) -> Any:
        xp = self.xp
        if rows is not None and rows.shape[0] == 0:
            return None

        def write_rows(array: Array, values: Array) -> Array:
            values = values if rows is None else scatter(array[..., chunk], rows, values, xp=xp, axis=-1)
            return assign_at(array, (..., chunk), values)

        labels, sq_lower, sq_upper = self._find_nearest_centers(
            self.read_points(chunk, rows), packed, with_bounds=assignment.upper_bounds is not None
        )
        assignment.labels = write_rows(assignment.labels, labels)
        if assignment.upper_bounds is None:
            return None
        assignment.upper_bounds = write_rows(
            assignment.upper_bounds, self.scaling.compute_upper_bound(xp.min(sq_upper, axis=1), xp)
        )
        is_assigned = self.arange(packed.centers.shape[0]) == labels[:, None]
        sq_lower_others = xp.permute_dims(xp.where(is_assigned, self.full((1, 1), math.inf), sq_lower), (1, 0))
        if packed.groups is None:
            sq_lower_by_group = xp.min(sq_lower_others, axis=0, keepdims=True)
        else:
            members = packed.groups.members
            padded = xp.concat([sq_lower_others, xp.full_like(sq_lower_others[:1, :], math.inf)])
            sq_lower_by_member = xp.take(padded, xp.reshape(members, (-1,)), axis=0)
            sq_lower_by_group = xp.min(xp.reshape(sq_lower_by_member, (*members.shape, -1)), axis=1)
        assignment.lower_bounds = write_rows(
            assignment.lower_bounds, self.scaling.compute_lower_bound(sq_lower_by_group, xp)
        )
        return None

    def _find_nearest_centers(self, points: Array, packed: Any, *, with_bounds: bool) -> tuple[Array, Array, Array]:
        """Return exact labels (n_rows,), and lower and upper bounds (n_rows, n_clusters) on the squared distances.

        The bounds may be None unless `with_bounds` is true.
        """
        return find_nearest_centers(
            points, packed.centers, lambda: self.origin, self.batch_bytes, self.xp, with_bounds=with_bounds
        )

    def update_bounds(self, chunk: slice, assignment: Assignment, shift: CenterShift) -> Array:
        """Loosen the chunk's bounds in `assignment` by `shift`, and return the rows whose label may have changed.

        The result is (n_active,) ascending indices relative to `chunk`.
        """
        xp = self.xp
        assert assignment.upper_bounds is not None
        assert assignment.lower_bounds is not None
        labels = assignment.labels[chunk]
        upper_bounds = (assignment.upper_bounds[chunk] + xp.take(shift.per_center, labels)) * float(ROUND_UP)
        lower_bounds = (assignment.lower_bounds[:, chunk] - shift.per_group[:, None]) * float(ROUND_DOWN)
        assignment.upper_bounds = assign_at(assignment.upper_bounds, chunk, upper_bounds)
        assignment.lower_bounds = assign_at(assignment.lower_bounds, (..., chunk), lower_bounds)
        # Within half the distance to the nearest other center, the triangle inequality rules out every other center.
        thresholds = xp.maximum(xp.min(lower_bounds, axis=0), xp.take(shift.half_center_distances, labels))
        # Equality counts as active: a tie goes to the lowest index, which may be another center.
        return xp.nonzero(thresholds <= upper_bounds)[0]

    def compute_half_center_distances(self, centers: Array) -> Array:
        """Return a lower bound on half the distance from each center to the nearest other center.

        `centers` is (n_clusters, n_features), and the result is (n_clusters,) in bound units.
        """
        xp = self.xp
        indices = self.arange(centers.shape[0])
        min_sq_dists = []
        for batch in self._split_into_batches(centers.shape[0], centers.shape[0]):
            sq_lower, _ = bound_sq_distances(centers[batch, :], centers, self.origin, xp)
            is_diagonal = indices[batch, None] == indices
            min_sq_dists.append(xp.min(xp.where(is_diagonal, self.full((1, 1), math.inf), sq_lower), axis=1))
        return self.scaling.compute_lower_bound(xp.concat(min_sq_dists), xp) / 2

    # Distances

    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        return compute_sq_norms(self.get_scaled_rows(chunk) - self.xp.take(centers, labels[chunk], axis=0), self.xp)

    def bound_sq_norms(self, vectors: Array) -> Array:
        """Return an upper bound (n_vectors,) on the squared norms of `vectors` (n_vectors, n_features)."""
        # In float32, the rounding error of the sum exceeds what `Scaling.compute_upper_bound` covers.
        return self.xp.vecdot(vectors, vectors) * (1 + (self.n_features + 2) * self.eps)

    def create_neighbor_search(self, centers: Array) -> NeighborSearch:
        return NeighborSearch(self, centers)

    def select_smallest(self, values: Array, count: int) -> Array:
        return self.xp.argsort(values, axis=1, stable=True)[:, :count]

    def create_pairwise_distances(self, metric: Metric, dtype: DType, X: Array | None = None) -> PairwiseDistances:
        return PairwiseDistances(
            unwrap_views(self.X)[0] if X is None else X, self.scaling.scale, metric, self.working_memory
        )

    # Cluster statistics. They have shape (n_clusters, FIRST_SUM_COLUMN + n_features); `types` defines the columns.

    def find_reassigned_rows(self, chunk: slice, labels: Array, accumulated: Assignment) -> tuple[Array, Array, int]:
        """Find the chunk's rows where `labels` (n_samples,) differs from `accumulated.labels`, and update the latter.

        Returns their ascending indices (n_rows,) relative to `chunk`, their old labels (n_rows,), and `n_rows`.
        """
        rows = self.xp.nonzero(labels[chunk] != accumulated.labels[chunk])[0]
        old_labels = self.xp.take(accumulated.labels[chunk], rows)
        accumulated.labels = assign_at(accumulated.labels, chunk, labels[chunk])
        return rows, old_labels, rows.shape[0]

    def accumulate_cluster_stats(
        self,
        chunk: slice,
        shift_points: Array,
        labels: Array,
        rows: Array | None = None,
        old_labels: Array | None = None,
    ) -> Array:
        xp = self.xp
        n_clusters = shift_points.shape[0]
        stats = self.full((n_clusters, self.n_stat_columns), 0)
        rows = self.arange(chunk.stop - chunk.start) if rows is None else rows
        for batch in self._split_into_batches(rows.shape[0], n_clusters):
            points = self.read_points(chunk, rows[batch])
            weights = self._take_weights(chunk, rows[batch])[:, None]
            signed_labels = [(1, xp.take(labels[chunk], rows[batch]))]
            if old_labels is not None:
                signed_labels.append((-1, old_labels[batch]))
            for sign, clusters in signed_labels:
                columns = self._compute_stat_terms(points - xp.take(shift_points, clusters, axis=0), weights, sign)
                membership = xp.astype(self.arange(n_clusters)[:, None] == clusters, self.compute_dtype)
                stats += array_api.matmul(membership, xp.concat(columns, axis=1), xp)
        return stats

    def _compute_stat_terms(self, deviations: Array, weights: Array, sign: int) -> list[Array]:
        """Return the column blocks that rows with `weights` (n_rows, 1) add to their clusters' statistics."""
        costs = weights * compute_sq_norms(deviations, self.xp)[:, None]
        signed_weights = sign * weights
        return [signed_weights, sign * costs, self.xp.sign(signed_weights), weights, costs, signed_weights * deviations]

    def accumulate_selected_cluster_stats(
        self, chunk: slice, shift_points: Array, labels: Array, is_selected: Array
    ) -> Array:
        return self.accumulate_cluster_stats(
            chunk, shift_points, labels, self.xp.nonzero(self.xp.take(is_selected, labels[chunk]))[0]
        )

    def accumulate_cluster_costs(self, chunk: slice, centers: Array, labels: Array) -> Array:
        return self.accumulate_cluster_stats(chunk, centers, labels)

    def accumulate_reassigned_rows(
        self, chunk: slice, shift_points: Array, labels: Array, accumulated: Assignment, stats: Array
    ) -> tuple[Array, SupportsInt]:
        reassigned_counts = []

        def accumulate_subchunk(subchunk: slice) -> Array:
            rows, old_labels, n_reassigned = self.find_reassigned_rows(subchunk, labels, accumulated)
            reassigned_counts.append(n_reassigned)
            return self.accumulate_cluster_stats(subchunk, shift_points, labels, rows, old_labels)

        stats += self.executor.sum_chunks(accumulate_subchunk, shift_points.shape[0])
        return stats, sum(reassigned_counts)

    def create_iteration_runner(self, n_clusters: int) -> IterationRunner | None:
        return None

    def update_centers(self, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
        return compute_cluster_means(self, stats, shift_points, previous_centers)

    def create_running_means(self, centers: Array) -> RunningMeans:
        return RunningMeans(centers, self.xp)

    # k-means++

    def create_potential(self) -> SeedingPotential:
        sq_dist = self.full(self.n_samples, 1)
        chunks = split_range(self.n_samples, 256 * SAMPLING_BLOCK_ROWS)
        return SeedingPotential(sq_dist, self.xp.concat([self.compute_block_sums(sq_dist, chunk) for chunk in chunks]))

    def compute_block_sums(self, sq_dist: Array, chunk: slice) -> Array:
        xp = self.xp
        costs = sq_dist[chunk] if self.weights is None else sq_dist[chunk] * self.weights[chunk]
        tail_start = costs.shape[0] // SAMPLING_BLOCK_ROWS * SAMPLING_BLOCK_ROWS
        sums = [xp.sum(xp.reshape(costs[:tail_start], (-1, SAMPLING_BLOCK_ROWS)), axis=1)] if tail_start else []
        return xp.concat(sums if tail_start == costs.shape[0] else [*sums, xp.sum(costs[tail_start:], keepdims=True)])

    def sample_candidates(self, potential: SeedingPotential, quantiles: Array) -> Array:
        xp = self.xp
        block_cdf = xp.cumulative_sum(potential.block_sums, include_initial=True)
        targets = xp.asarray(quantiles, dtype=self.compute_dtype, device=self.device) * block_cdf[-1]
        blocks = self._search_cdf(potential.block_sums[None, :], block_cdf[None, 1:], targets)
        rows = blocks[:, None] * SAMPLING_BLOCK_ROWS + self.arange(min(SAMPLING_BLOCK_ROWS, self.n_samples))
        wrapped_rows = xp.reshape(rows % self.n_samples, (-1,))
        costs = xp.take(potential.sq_dist, wrapped_rows) * self._take_weights(self.all_rows, wrapped_rows)
        costs = xp.reshape(costs, rows.shape) * xp.astype(rows < self.n_samples, self.compute_dtype)
        remainders = targets - xp.take(block_cdf, blocks)
        return blocks * SAMPLING_BLOCK_ROWS + self._search_cdf(costs, xp.cumulative_sum(costs, axis=1), remainders)

    def _search_cdf(self, costs: Array, cdf: Array, targets: Array) -> Array:
        """Return for each of `targets` (n_draws,) the first index with a positive cost and `cdf > target`.

        `costs` and its cumulative sum `cdf` are (n_draws, n_items) or (1, n_items). If rounding leaves no such index,
        the result is the last index with a positive cost.
        """
        xp = self.xp
        indices = self.arange(costs.shape[1])
        is_positive = costs > 0
        last_positive = xp.max(xp.where(is_positive, indices, xp.zeros_like(indices)), axis=1, keepdims=True)
        return xp.min(xp.where(is_positive & (cdf > targets[:, None]), indices, last_positive), axis=1)

    def sample_by_score(self, scores: Array, quantiles: Array) -> Array | None:
        return None

    def compute_candidate_gains(self, chunk: slice, packed: Any, potential: SeedingPotential) -> Array:
        xp = self.xp
        gains = self.full(packed.centers.shape[0], 0)
        for batch in self._split_into_batches(chunk.stop, gains.shape[0], chunk.start):
            differences = potential.sq_dist[batch, None] - self._compute_candidate_costs(batch, packed)
            row_gains = xp.maximum(differences, self.full((1, 1), 0))
            gains += xp.sum(row_gains if self.weights is None else row_gains * self.weights[batch, None], axis=0)
        return gains

    def _compute_candidate_costs(self, batch: slice, packed: Any) -> Array:
        """Return the approximate squared distances (n_batch_rows, n_candidates) to the candidates in `packed`."""
        return compute_sq_distances(
            self.get_scaled_rows(batch), packed.centers, self.origin, 1e-3, self.batch_bytes, self.xp
        )

    def add_center(self, chunk: slice, packed: Any, candidate: int | None, potential: SeedingPotential) -> Array:
        sq_dist = self._compute_sq_dist_to_candidate(chunk, packed, candidate or 0)
        sq_dist = sq_dist if candidate is None else self.xp.minimum(sq_dist, potential.sq_dist[chunk])
        potential.sq_dist = assign_at(potential.sq_dist, chunk, sq_dist)
        block_sums = self.compute_block_sums(potential.sq_dist, chunk)
        first_block = chunk.start // SAMPLING_BLOCK_ROWS
        blocks = slice(first_block, first_block + block_sums.shape[0])
        potential.block_sums = assign_at(potential.block_sums, blocks, block_sums)
        return self.xp.sum(block_sums)

    def _compute_sq_dist_to_candidate(self, chunk: slice, packed: Any, candidate: int) -> Array:
        """Return the exact squared distances (n_chunk_rows,) to the center with index `candidate` in `packed`."""
        center = packed.centers[candidate, :]
        batches = self._split_into_batches(chunk.stop, 1, chunk.start)
        return self.xp.concat([compute_sq_norms(self.get_scaled_rows(batch) - center, self.xp) for batch in batches])


class ArrayApiLocalSearch(LocalSearchKernels):
    def __init__(self, backend: ArrayApiBackend) -> None:
        self._backend = backend

    def run_swap_trials(
        self, labels: Array, n_clusters: int, removed_clusters: Array, new_center_rows: Array
    ) -> SwapResult:
        backend = self._backend
        points = backend.get_scaled_rows(backend.all_rows) - backend.origin
        weights = backend.full(backend.n_samples, 1) if backend.weights is None else backend.weights
        result = local_search.run_swap_trials(
            points, weights, labels, n_clusters, removed_clusters, new_center_rows, backend.batch_bytes, backend.xp
        )
        return result._replace(centers=result.centers + backend.origin)

    def assign_two_centers(self, rows: Array, centers: Array) -> tuple[Array, Array]:
        backend = self._backend
        xp = backend.xp
        masks = []
        sq_dists = []
        for batch in backend._split_into_batches(rows.shape[0], 2):
            points = backend.get_scaled_rows(backend.all_rows, rows[batch])
            labels = backend._find_nearest_centers(points, ArrayApiCenters(centers, None), with_bounds=False)[0]
            masks.append(labels == 1)
            sq_dists.append(compute_sq_norms(points - xp.take(centers, labels, axis=0), xp))
        return xp.concat(masks), xp.concat(sq_dists)
