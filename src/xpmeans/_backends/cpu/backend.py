"""The CPU backend for NumPy arrays: each method gets its workspace and calls a Numba kernel.

The base class documents the methods.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, SupportsInt

import numpy as np

from xpmeans._backends.array_api.neighbors import NeighborSearch
from xpmeans._backends.array_api.pairwise import PairwiseDistances
from xpmeans._backends.base import LocalSearchKernels
from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.cpu import cluster_stats, distances, kmeans_plusplus, momentum
from xpmeans._backends.cpu.assignment import fused_argmin
from xpmeans._backends.cpu.assignment.cascade import FLOAT32_STAGE, CascadeCenters
from xpmeans._backends.cpu.assignment_backend import CpuAssignmentBackend, allocate_row_indices, get_row_arguments
from xpmeans._backends.cpu.block_accumulator import CpuBlockAccumulator, choose_block_rows
from xpmeans._backends.cpu.executor import MAX_CHUNK_ROWS
from xpmeans._backends.cpu.local_search.backend import CpuDenseLocalSearch
from xpmeans._backends.cpu.neighbors import selection
from xpmeans._backends.cpu.neighbors.search import CpuNeighborSearch
from xpmeans._backends.cpu.pairwise.distances import CpuPairwiseDistances
from xpmeans._backends.cpu.rows import NO_ROW_INDICES, NO_WEIGHTS
from xpmeans._backends.executor import BlockAccumulator
from xpmeans._backends.matrix_views import unwrap_views
from xpmeans._backends.metric import Metric
from xpmeans._backends.types import FIRST_SUM_COLUMN, SAMPLING_BLOCK_ROWS, Assignment, CenterUpdate, SeedingPotential
from xpmeans._utils.array_api import Array, DType
from xpmeans._utils.parallel import split_range

MIN_VALUES_FOR_COST_KERNEL = 2**21  # fewer do not justify compiling a kernel that omits the sums
MIN_VALUES_FOR_MOMENTUM_KERNEL = 2**14  # of the rows; fewer do not justify compiling it
MIN_UPDATE_CHUNK_VALUES = 2**14  # of the centers; about 40 microseconds after a pass has evicted them
REASSIGNMENT_WORK = 512  # the multiply-adds that take as long as moving one value between two clusters' sums


class CpuBackend(CpuAssignmentBackend):
    """Runs the backend operations on dense NumPy rows with Numba kernels, on a thread pool."""

    @cached_property
    def cost_model(self) -> CostModel:
        # Partial sums of long rows would cost more than the few rows that an iteration reassigns.
        has_costly_sums = self.n_features >= 64 and self.n_samples * self.n_features >= MIN_VALUES_FOR_COST_KERNEL
        return CostModel.from_rows(
            self,
            skips_groups=True,
            can_cache_rows=self._can_scan_int16_rows,
            relative_swap_cost=1.0,
            min_large_cluster_count=512,  # enough for the threads' sets of clusters to have similar sizes
            min_in_place_cluster_count=48 if has_costly_sums else math.inf,
        )

    @property
    def local_search(self) -> LocalSearchKernels:
        return CpuDenseLocalSearch(self)

    @property
    def _kernel_weights(self) -> Array:
        """The sample weights, or an empty array if there are none."""
        return NO_WEIGHTS if self.weights is None else self.weights

    def full(self, shape: int | tuple[int, ...], value: float, dtype: DType | None = None) -> Array:
        # The pages of a large `np.zeros` are mapped by the threads that first use them, and not by the caller.
        return (
            super().full(shape, value, dtype)
            if value
            else np.zeros(shape, self.compute_dtype if dtype is None else dtype)
        )

    # Distances

    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        sq_dist = np.empty(chunk.stop - chunk.start)
        distances.compute_assigned_distances(self._rows, np.ascontiguousarray(centers), labels, chunk.start, sq_dist)
        return sq_dist

    def create_neighbor_search(self, centers: Array) -> NeighborSearch:
        return CpuNeighborSearch(
            self, centers, self._rows, self._transform, self._thread_pool.n_threads, self._get_workspace
        )

    def select_smallest(self, values: Array, count: int) -> Array:
        return selection.select_smallest(values, count)

    def create_pairwise_distances(self, metric: Metric, dtype: DType, rows: Array | None = None) -> PairwiseDistances:
        X = unwrap_views(self.X)[0] if rows is None else rows
        return CpuPairwiseDistances(X, self.scaling, metric, dtype, self.working_memory, self._thread_pool)

    # Cluster statistics

    def find_reassigned_rows(self, chunk: slice, labels: Array, accumulated: Assignment) -> tuple[Array, Array, Any]:
        row_indices = allocate_row_indices(chunk)
        source_labels = allocate_row_indices(chunk)
        count = cluster_stats.find_reassigned_rows(
            chunk.start, chunk.stop, labels, accumulated.labels, row_indices, source_labels
        )
        return row_indices[:count], source_labels[:count], count

    def accumulate_cluster_stats(
        self,
        chunk: slice,
        shift_points: Array,
        labels: Array,
        rows: Array | None = None,
        old_labels: Array | None = None,
    ) -> Array:
        totals = np.zeros((len(shift_points), FIRST_SUM_COLUMN + self.n_features))
        shift_points = np.ascontiguousarray(shift_points)
        old_labels = NO_ROW_INDICES if old_labels is None else old_labels
        cluster_stats.accumulate_cluster_stats(
            self._rows, self._kernel_weights, shift_points, *get_row_arguments(chunk, rows), labels, old_labels, totals
        )
        return totals

    def accumulate_reassigned_rows(
        self, chunk: slice, shift_points: Array, labels: Array, accumulated: Assignment, stats: Array
    ) -> tuple[Array, SupportsInt]:
        if not self.cost_model.updates_stats_in_place(len(shift_points)):
            return super().accumulate_reassigned_rows(chunk, shift_points, labels, accumulated, stats)
        inputs = self._rows, self._kernel_weights, np.ascontiguousarray(shift_points)

        def accumulate_batch(batch: slice) -> int:
            rows, old_labels, count = self.find_reassigned_rows(batch, labels, accumulated)
            n_parts = self.executor.count_parts(count * REASSIGNMENT_WORK * (self.n_features + 16))

            def accumulate_part(part: int) -> None:
                entries = np.empty(cluster_stats.N_BLOCK_ENTRIES + 1, np.intp)
                cluster_stats.accumulate_cluster_part(
                    *inputs, batch.start, rows, labels, old_labels, stats, n_parts, part, entries
                )

            self.executor.run_tasks(accumulate_part, list(range(n_parts)))
            return count

        batch_rows = min(MAX_CHUNK_ROWS, 2**27 // self.n_features)  # short enough for a prompt Ctrl-C
        return stats, sum(map(accumulate_batch, split_range(chunk.stop, batch_rows, start=chunk.start)))

    def create_block_accumulator(self, n_clusters: int) -> BlockAccumulator | None:
        shape = self.n_samples, self.n_features, n_clusters
        if block_rows := choose_block_rows(*shape):
            return CpuBlockAccumulator(self._rows, self._kernel_weights, self.executor, shape, block_rows)
        return None

    def accumulate_cluster_costs(self, chunk: slice, centers: Array, labels: Array) -> Array:
        is_dense = isinstance(unwrap_views(self.X)[0], np.ndarray)
        has_many_values = self.n_samples * self.n_features >= MIN_VALUES_FOR_COST_KERNEL
        if not (is_dense and (has_many_values or self.cost_model.has_large_centers(len(centers)))):
            return super().accumulate_cluster_costs(chunk, centers, labels)
        totals = np.zeros((len(centers), FIRST_SUM_COLUMN))
        cluster_stats.accumulate_cluster_costs(
            self._rows, self._kernel_weights, np.ascontiguousarray(centers), chunk.start, chunk.stop, labels, totals
        )
        return totals

    def update_centers(self, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
        centers = np.empty(shift_points.shape)
        is_stale = np.empty(len(shift_points), np.bool_)
        previous_centers = np.ascontiguousarray(previous_centers)
        ratio = self.max_cancellation_ratio

        def update_chunk(chunk: slice) -> tuple[int, int, float, float, float]:
            inputs = stats[chunk], shift_points[chunk], previous_centers[chunk]
            return cluster_stats.update_centers(*inputs, ratio, centers[chunk], is_stale[chunk])

        return CenterUpdate(
            centers, is_stale, *map(sum, zip(*self._map_center_chunks(update_chunk, len(centers)), strict=True))
        )

    def _map_center_chunks[T](self, task: Callable[[slice], T], n_clusters: int) -> list[T]:
        """Return `task` of each chunk of the centers. The chunks depend only on the shape, as any rounding must."""
        n_chunks = min(16, n_clusters * self.n_features // MIN_UPDATE_CHUNK_VALUES)
        if n_chunks <= 1:
            return [task(slice(0, n_clusters))]
        return self.executor.run_tasks(task, split_range(n_clusters, -(-n_clusters // n_chunks)))

    def extrapolate_centers(self, means: Array, previous_means: Array, centers: Array) -> Array:
        if self.n_samples * self.n_features < MIN_VALUES_FOR_MOMENTUM_KERNEL or self.scaling.is_cosine:
            return super().extrapolate_centers(means, previous_means, centers)
        extrapolated = np.empty(means.shape)
        arrays = *map(np.ascontiguousarray, (means, previous_means, centers)), extrapolated
        self._map_center_chunks(
            lambda chunk: momentum.extrapolate_centers(*arrays, chunk.start, chunk.stop), len(centers)
        )
        return extrapolated

    # k-means++

    def create_potential(self) -> SeedingPotential:
        potential = super().create_potential()
        potential.candidate_masks = np.full(
            self.n_samples, 0xFF, np.uint8
        )  # the first center is the nearest to every row
        return potential

    def sample_candidates(self, potential: SeedingPotential, quantiles: Array) -> Array:
        sampled_rows = np.empty(len(quantiles), np.intp)
        kmeans_plusplus.sample_candidates(
            potential.sq_dist, self._kernel_weights, potential.block_sums, quantiles, sampled_rows
        )
        return sampled_rows

    def compute_candidate_gains(self, chunk: slice, packed: CascadeCenters, potential: SeedingPotential) -> Array:
        gains = np.zeros(len(packed.centers))
        inputs = self._rows, self._kernel_weights, *packed.get_packed(FLOAT32_STAGE), chunk.start, chunk.stop
        argmin_workspace = self._get_workspace(fused_argmin.allocate_workspace, self.n_features)
        gain_workspace = self._get_workspace(
            kmeans_plusplus.allocate_workspace, len(packed.get_packed(FLOAT32_STAGE)[1].sq_norms)
        )
        kmeans_plusplus.compute_candidate_gains(
            *inputs, potential.sq_dist, potential.candidate_masks, argmin_workspace, gain_workspace, gains
        )
        return gains

    def add_center(
        self, chunk: slice, packed: CascadeCenters, candidate: int | None, potential: SeedingPotential
    ) -> float:
        center_args = packed.centers, candidate or 0, candidate is None
        state = potential.sq_dist, potential.candidate_masks, potential.block_sums
        row_indices = self._get_workspace(np.empty, SAMPLING_BLOCK_ROWS + 8, np.intp)
        return kmeans_plusplus.add_center(
            self._rows, self._kernel_weights, *center_args, chunk.start, chunk.stop, *state, row_indices
        )
