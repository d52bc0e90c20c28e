"""The `ProblemBatch` on a GPU. No count of launches or synchronizations depends on the number of problems.

The kernels read the float64 `points`, so one set of variants serves every dtype, metric and weighting. They see one
matrix of rows and one of centers: cluster `c` of problem `p` has the *flat label* `p * n_clusters + c`.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Self

from xpmeans._backends.array_api.problem_batch import ArrayApiProblemBatch, NearestCenters
from xpmeans._backends.cuda import norms, rowwise
from xpmeans._backends.cuda.accumulation import accumulate_chunk
from xpmeans._backends.cuda.assignment import ChunkData
from xpmeans._backends.cuda.launch import LaunchQueue
from xpmeans._backends.cuda.multi import seeding
from xpmeans._backends.cuda.multi.assignment import BOUND_SCALE, BatchNearestCenterSearch
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.problem_batch import BatchRows, SeedingOptions
from xpmeans._backends.types import FIRST_SUM_COLUMN, WEIGHT_COLUMN
from xpmeans._utils.array_api import Array


class CudaProblemBatch(ArrayApiProblemBatch):
    """Replaces each pass over the rows by kernels. `ArrayApiProblemBatch` documents the methods."""

    def __init__(self, rows: BatchRows, gpu: Gpu) -> None:
        super().__init__(rows)
        self._gpu = gpu
        self._queue = LaunchQueue(gpu)
        self._cached_slots: tuple[Array, Array] = None, None  # the last `is_valid`, and its `slot_centers`

    def _create_batch(self, rows: BatchRows) -> Self:
        return type(self)(rows, self._gpu)

    def _flatten_problems(self, array: Array) -> Array:
        """Merge the first two axes of `array`. The result is C-contiguous."""
        return self._gpu.to_contiguous(self.xp.reshape(array, (-1, *array.shape[2:])))

    @cached_property
    def _problem_indices(self) -> Array:
        return self.xp.arange(self.n_problems, dtype=self.xp.int32, device=self.device)[:, None]

    def _to_flat_labels(self, labels: Array, n_clusters: int) -> Array:
        return self._flatten_problems(labels + self._problem_indices * n_clusters)

    # Labels

    @cached_property
    def _search(self) -> BatchNearestCenterSearch:
        return BatchNearestCenterSearch(self._queue, self._gpu.to_contiguous(self.points), self.origins)

    def find_labels(self, centers: Array, is_valid: Array, bounds: tuple[Array, Array] | None = None) -> Array:
        if self._cached_slots[0] is not is_valid:  # all iterations of a run pass the same array
            self._cached_slots = is_valid, self._search.create_slot_centers(is_valid)
        flat_labels = self._search.assign(centers, self._cached_slots[1], bounds)
        return self.xp.reshape(flat_labels, (self.n_problems, -1)) % centers.shape[1]

    def find_nearest_centers(self, centers: Array, is_valid: Array) -> NearestCenters:
        xp = self.xp
        upper, lower = (self._gpu.allocate((self.n_problems * self.padded_size,), "float32") for _ in range(2))
        labels = self.find_labels(centers, is_valid, (upper, lower))
        upper, lower = (xp.reshape(xp.astype(bound, xp.float64), labels.shape) for bound in (upper, lower))
        has_gap = (lower > upper) & (xp.count_nonzero(is_valid, axis=1, keepdims=True) > 1)
        gaps = xp.where(has_gap, lower * lower - upper * upper, 0.0) * BOUND_SCALE**-2
        return NearestCenters(labels, gaps, xp.any(lower <= upper, axis=1))

    def _compute_assigned_distances(self, centers: Array, labels: Array) -> Array:
        x = self._flatten_problems(self.points)
        flat_labels = self._to_flat_labels(labels, centers.shape[1])
        sq_dist = self._gpu.allocate(x.shape[:1], "float64")
        arguments = x, None, 1.0, x.shape[0], self._flatten_problems(centers), flat_labels, 1, sq_dist
        options = {"D": self.n_features, "ROWS": 64 if self.n_features >= 8 else 256}
        self._queue.launch_tiles(rowwise.compute_assigned_sq_dist, x.shape[0], *arguments, **options)
        return self.xp.where(self.weights > 0, self.xp.reshape(sq_dist, labels.shape), 0.0)

    # Cluster statistics

    def _compute_stats(self, labels: Array, shift_points: Array, weights: Array, *, with_sums: bool) -> Array:
        """Return the statistics (n_problems, n_clusters, n_columns); only the weights are valid unless `with_sums`."""
        n_clusters = shift_points.shape[1]
        n_columns = FIRST_SUM_COLUMN + self.n_features
        stats = self._gpu.allocate((self.n_problems * n_clusters, n_columns), "float64", zeroed=True)
        accumulate_chunk(
            self._queue,
            ChunkData(self._flatten_problems(self.points), None),
            float(with_sums),  # a scale of 0 keeps the weighted squares finite for any `weights`
            self._flatten_problems(weights),
            self._flatten_problems(shift_points),
            self._to_flat_labels(labels, n_clusters),
            None,
            stats,
            self._queue.get_scratch("unused_count", (1, 1), "float64"),
            with_sums=with_sums,
            copy_bits=0,
        )
        return self.xp.reshape(stats, (self.n_problems, n_clusters, n_columns))

    def accumulate_deviations(self, labels: Array, shift_points: Array) -> tuple[Array, Array]:
        stats = self._compute_stats(labels, shift_points, self.weights, with_sums=True)
        return stats[:, :, WEIGHT_COLUMN : WEIGHT_COLUMN + 1], stats[:, :, FIRST_SUM_COLUMN:]

    def sum_by_cluster(self, labels: Array, n_clusters: int, get_terms: Callable[[slice], Array]) -> Array:
        """Sum each term as a weight, so that it has its own fixed-point scale. The terms must be non-negative."""
        zeros = self._gpu.allocate((self.n_problems, n_clusters, self.n_features), "float64", zeroed=True)
        sums = [
            self._compute_stats(labels, zeros, self.weights * term, with_sums=False)[:, :, WEIGHT_COLUMN]
            for term in self.xp.unstack(get_terms(slice(0, self.padded_size)), axis=2)
        ]
        return self.xp.stack(sums, axis=2)

    # k-means++

    def sample_seeds(self, sq_dist: Array, is_first: Array, n_steps: int, options: SeedingOptions) -> Array:
        if not seeding.supports_options(options):
            return super().sample_seeds(sq_dist, is_first, n_steps, options)
        x = self._flatten_problems(self.points)
        points = norms.pack_transposed(self._gpu, x, slice(0, x.shape[0]), 1)
        weights, is_first = self._gpu.to_contiguous(self.weights), self._flatten_problems(is_first)
        return seeding.sample_seeds(self._queue, points, weights, sq_dist, is_first, n_steps, options)
