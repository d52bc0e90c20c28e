"""The CUDA backend for dense rows. `Backend` documents the methods. Only `update_centers` waits for the device."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.array_api.pairwise import PairwiseDistances
from xpmeans._backends.cost_model import AutoAlgorithm, CostModel
from xpmeans._backends.cuda import rowwise, sampling
from xpmeans._backends.cuda.accumulation import MIN_LARGE_CENTER_VALUES, accumulate_chunk
from xpmeans._backends.cuda.assignment import ChunkData, NearestCenterSearch, PackedCenters, PackedRows, get_rows
from xpmeans._backends.cuda.common import TIED
from xpmeans._backends.cuda.first_use import passes_self_test
from xpmeans._backends.cuda.iteration import CenterUpdates, CudaIterationRunner
from xpmeans._backends.cuda.launch import LaunchQueue
from xpmeans._backends.cuda.pairwise import CudaPairwiseDistances
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.cuda.selection import select_smallest
from xpmeans._backends.cuda.self_test import RowFormat, compare_groups
from xpmeans._backends.cuda.streaming import StreamedView, choose_window_rows
from xpmeans._backends.cuda.tiles import MIN_GROUP_SIZE, Tiles, get_row_tile
from xpmeans._backends.executor import FixedChunkExecutor
from xpmeans._backends.iteration_runner import IterationRunner
from xpmeans._backends.matrix_views import MatrixView, NormalizedView, unwrap_views
from xpmeans._backends.metric import Metric
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.types import (
    FIRST_SUM_COLUMN,
    SAMPLING_BLOCK_ROWS,
    Assignment,
    CenterGroups,
    CenterShift,
    CenterUpdate,
    SeedingPotential,
)
from xpmeans._utils.array_api import Array, scatter

MAX_CHUNK_ROWS = 2**25  # keeps indices into a chunk's scratch within 32 bits
MAX_ACCUMULATED_ROWS = 2**23  # per launch: sorting takes 36 bytes per row, regardless of `working_memory`


class LazyNoTiesFlag:
    """Truthy if no row of the last pass has two nearest centers. Waits for the device only in `__bool__`."""

    def __init__(self, queue: LaunchQueue) -> None:
        self._queue = queue

    def __bool__(self) -> bool:
        return not self._queue.read_flag(TIED)


@dataclass(frozen=True, kw_only=True)
class CudaCostModel(CostModel):
    tiles: Tiles

    def choose_algorithm(self, n_clusters: int, n_iterations: int) -> AutoAlgorithm:
        """Bounds add launches, so they help only if a pass takes far longer. The threshold is an estimate."""
        work = self.n_samples * n_clusters * max(self.tiles.width, 64)
        if n_iterations <= 4 or work < 2**36:
            return "lloyd"
        return "yinyang" if self.tiles.uses_tensor_cores and n_clusters > self.tiles.max_group_size else "hamerly"


class CudaBackend(ArrayApiBackend):
    """Euclidean k-means kernels for dense rows that are resident on `gpu`, streamed to it, or behind a view."""

    is_asynchronous = True

    def __init__(self, X: Array, weights: Array | None, scaling: Scaling, working_memory: int, gpu: Gpu) -> None:
        super().__init__(X, weights, scaling, working_memory)
        self._gpu = gpu
        self._queue = LaunchQueue(gpu)
        self._source = X.source if isinstance(X, NormalizedView) else X
        self._inverse_norms = X.inverse_norms if isinstance(X, NormalizedView) else None
        self._itemsize = gpu.get_numpy_dtype(self._source).itemsize
        self._window_rows = getattr(X, "window_rows", None) or MAX_CHUNK_ROWS
        self.is_streamed = isinstance(self._source, StreamedView)
        self._is_resident = not isinstance(self._source, MatrixView) and gpu.is_contiguous(self._source)
        copy_bytes = self.n_samples * self.n_features * self._itemsize
        if not (self._is_resident or isinstance(self._source, MatrixView)) and copy_bytes <= working_memory // 2:
            self._source = gpu.to_contiguous(self._source)
            self._is_resident = True
            self.working_memory -= copy_bytes
        self._packed_rows: PackedRows | None = None
        self._packed_row_count = 0
        self._assigned_row_count = 0
        self._batch_updates: CenterUpdates | None = None

    @cached_property
    def _search(self) -> NearestCenterSearch:
        sample = self._source
        if self._inverse_norms is not None or not self._is_resident:
            sample = self._gpu.to_contiguous(self.X[0 : self.n_samples : max(1, self.n_samples // 32), :])
        return NearestCenterSearch(self._queue, self._gpu.get_numpy_dtype(self.X), sample, self.scaling)

    def _get_chunk_data(self, chunk: slice) -> ChunkData:
        """Return the chunk's rows as a C-contiguous array. For streamed rows, it is valid until the window changes."""
        values = get_rows(self._source, chunk) if self._is_resident else self._gpu.to_contiguous(self._source[chunk, :])
        return ChunkData(values, None if self._inverse_norms is None else get_rows(self._inverse_norms, chunk))

    def get_scaled_rows(self, chunk: slice, rows: Array | None = None) -> Array:
        if rows is None or not (self._is_resident and rows.shape[0]):
            return super().get_scaled_rows(chunk, rows)
        row_count = rows.shape[0]
        points = self._gpu.allocate((row_count, self.n_features), "float64")
        rows = self._gpu.to_contiguous(self.xp.astype(rows, self.xp.int64, copy=False))
        arguments = *self._get_chunk_data(chunk), self.scaling.scale, rows, row_count, points
        self._queue.launch_tiles(sampling.gather_rows, row_count, *arguments, **get_row_tile(self.n_features, 1024))
        return points

    def _get_weights(self, chunk: slice) -> Array | None:
        return None if self.weights is None else self._gpu.to_contiguous(get_rows(self.weights, chunk))

    # Of `working_memory`, packed rows get half, scratch a quarter, and bounds and their lists an eighth each.

    @cached_property
    def cost_model(self) -> CostModel:
        memory = self.working_memory // 8
        return CudaCostModel.from_rows(
            self,
            memory_for_bounds=memory,
            negligible_work=2**38,
            min_rows_per_center_for_half_distances=math.inf,  # the kernels do not use them
            min_large_cluster_count=MIN_LARGE_CENTER_VALUES / self.n_features,
            tiles=self._search.tiles,
        )

    @property
    def _can_keep_packed_rows(self) -> bool:
        return 0 < self._search.packed_row_bytes * self.n_samples <= self.working_memory // 2

    @cached_property
    def executor(self) -> FixedChunkExecutor:
        row_bytes = 24 + (0 if self._can_keep_packed_rows else self._search.packed_row_bytes)
        if not (self._is_resident or self.is_streamed):
            row_bytes += self.n_features * self._itemsize
        map_rows = 1 << max(8, (self.working_memory // 4 // row_bytes).bit_length() - 1)
        # Equal for streamed and resident rows, so that sums round identically, unless low memory shrinks the window.
        sum_rows = min(choose_window_rows(self.n_features, self._itemsize), MAX_ACCUMULATED_ROWS)
        return FixedChunkExecutor(self, min(map_rows, self._window_rows), min(sum_rows, self._window_rows))

    # Label assignment

    def choose_group_size(self, n_clusters: int, preferred_size: int) -> int:
        """A group is one tile of centers. With larger groups or low-dimensional rows, all centers share one bound."""
        size = MIN_GROUP_SIZE if preferred_size == 1 else self._search.tiles.max_group_size
        size = super().choose_group_size(n_clusters, size)
        row_format = RowFormat(
            self._gpu.get_numpy_dtype(self._source), self.n_features, False, self._inverse_norms is not None
        )
        can_skip = size < n_clusters and self._search.can_skip_groups(size)
        if can_skip and passes_self_test(self._gpu, compare_groups, CudaBackend, row_format, size):
            return size
        return 1 << n_clusters.bit_length()

    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> PackedCenters:
        n_clusters = centers.shape[0]
        exact = self._gpu.to_contiguous(centers) if self.cost_model.has_large_centers(n_clusters) else None
        return self._search.pack_centers(centers, self._search.allocate_centers(n_clusters, groups, exact))

    def repack_centers(self, packed: PackedCenters, centers: Array) -> PackedCenters:
        is_large = self.cost_model.has_large_centers(centers.shape[0])  # then `packed.exact` is not a copy
        return self.pack_centers(centers) if is_large else self._search.pack_centers(centers, packed)

    def repack_centers_with_shift(
        self, packed: PackedCenters | None, previous_centers: Array, centers: Array, groups: CenterGroups | None
    ) -> tuple[PackedCenters, CenterShift]:
        if self.cost_model.has_large_centers(centers.shape[0]):
            return super().repack_centers_with_shift(None, previous_centers, centers, groups)
        packed = packed or self.pack_centers(previous_centers)
        if packed.shift is None:
            n_clusters = centers.shape[0]
            if groups is not None:
                packed = self._search.allocate_centers(n_clusters, groups, packed.exact)
            group_count = 1 if groups is None else groups.members.shape[0]
            center_shifts, group_shifts = (self._gpu.allocate((size,), "float32") for size in (n_clusters, group_count))
            packed = packed._replace(shift=CenterShift(center_shifts, group_shifts, None))
        assert packed.shift is not None
        return self._search.pack_centers(centers, packed), packed.shift

    def assign_labels(
        self, chunk: slice, packed: PackedCenters, assignment: Assignment, rows: Any = None
    ) -> LazyNoTiesFlag:
        return self.reassign_active_rows(chunk, packed, assignment, None)

    def reassign_active_rows(
        self, chunk: slice, packed: PackedCenters, assignment: Assignment, shift: CenterShift | None
    ) -> LazyNoTiesFlag:
        search = self._search
        # Packing may load other windows of streamed rows, which invalidates earlier slices, so it comes first.
        packed_rows = self._get_packed_rows(chunk)
        search.assign(
            self._get_chunk_data(chunk), packed_rows, packed, search.slice_assignment(assignment, chunk), shift
        )
        return LazyNoTiesFlag(self._queue)

    def _get_packed_rows(self, chunk: slice) -> PackedRows | None:
        """Return the chunk's rows from a cache of all packed rows, or None if the cache does not fit in memory.

        Also returns None during the first pass if the kernel packs rows itself, since a single pass needs no cache.
        """
        search = self._search
        self._assigned_row_count += chunk.stop - chunk.start
        if self._packed_rows is None:
            is_first_pass = self._assigned_row_count <= self.n_samples
            if is_first_pass and search.tiles.pack_and_assign is not None:
                return None
            if not self._can_keep_packed_rows:
                return None
            self._packed_rows = search.allocate_rows(self.n_samples)
        if chunk.stop > self._packed_row_count:
            missing = slice(self._packed_row_count, chunk.stop)
            search.pack_rows(
                self._get_chunk_data(missing), PackedRows(*(array[missing, :] for array in self._packed_rows))
            )
            self._packed_row_count = chunk.stop
        return PackedRows(get_rows(self._packed_rows.values, chunk), get_rows(self._packed_rows.stats, chunk))

    # Distances

    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        return self._compute_sq_dist(chunk, self._gpu.to_contiguous(centers), get_rows(labels, chunk), 1)

    def _compute_sq_dist(self, chunk: slice, centers: Array, labels: Array, label_stride: int) -> Array:
        """Return the squared distances (n_chunk_rows,) from row i to `centers[labels[i * label_stride]]`."""
        n_rows = chunk.stop - chunk.start
        sq_dist = self._gpu.allocate((n_rows,), "float64")
        arguments = *self._get_chunk_data(chunk), self.scaling.scale, n_rows, centers, labels, label_stride, sq_dist
        rows = 64 if self.n_features >= 8 else 256
        self._queue.launch_tiles(rowwise.compute_assigned_sq_dist, n_rows, *arguments, D=self.n_features, ROWS=rows)
        return sq_dist

    def select_smallest(self, values: Array, count: int) -> Array:
        return select_smallest(self._gpu, values, count)

    def create_pairwise_distances(self, metric: Metric, dtype: Any, X: Array | None = None) -> PairwiseDistances:
        X = unwrap_views(self.X)[0] if X is None else X
        return CudaPairwiseDistances(X, self.scaling.scale, metric, self.working_memory, self._gpu)

    # Cluster statistics

    def accumulate_cluster_stats(
        self, chunk: slice, shift_points: Array, labels: Array, rows: Any = None, old_labels: Array | None = None
    ) -> Array:
        labels = get_rows(labels, chunk)
        if rows is not None:
            no_labels = self.xp.full_like(labels, -1)
            if not rows.shape[0]:
                return self._compute_stats(chunk, shift_points, no_labels, None)
            labels = scatter(no_labels, rows, self.xp.take(labels, rows), xp=self.xp)
            old_labels = None if old_labels is None else scatter(no_labels, rows, old_labels, xp=self.xp)
        return self._compute_stats(chunk, shift_points, labels, old_labels)

    def accumulate_selected_cluster_stats(
        self, chunk: slice, shift_points: Array, labels: Array, is_selected: Array
    ) -> Array:
        labels = get_rows(labels, chunk)
        return self._compute_stats(
            chunk, shift_points, self.xp.where(self.xp.take(is_selected, labels), labels, -1), None
        )

    def accumulate_cluster_costs(self, chunk: slice, centers: Array, labels: Array) -> Array:
        return self._compute_stats(chunk, centers, get_rows(labels, chunk), None, with_sums=False)

    def _compute_stats(
        self, chunk: slice, shift_points: Array, labels: Array, old_labels: Array | None, *, with_sums: bool = True
    ) -> Array:
        """Return new cluster statistics. `labels` and `old_labels` are (n_chunk_rows,), and -1 means no cluster."""
        stats = self._gpu.allocate((shift_points.shape[0], FIRST_SUM_COLUMN + self.n_features), "float64", zeroed=True)
        updates = self._batch_updates
        reassigned_count = updates.history if updates else self._queue.get_scratch("unused_count", (1, 1), "float64")
        inputs = (
            self._get_chunk_data(chunk),
            self.scaling.scale,
            self._get_weights(chunk),
            self._gpu.to_contiguous(shift_points),
        )
        accumulate_chunk(self._queue, *inputs, labels, old_labels, stats, reassigned_count, with_sums=with_sums)
        return stats

    def accumulate_reassigned_rows(
        self, chunk: slice, shift_points: Array, labels: Array, accumulated: Assignment, stats: Array
    ) -> tuple[Array, Any]:
        updates = self._batch_updates
        reassigned_count = updates.history if updates else self._gpu.allocate((1, 1), "float64", zeroed=True)
        shift_points = self._gpu.to_contiguous(shift_points)
        for summed in self.executor.summed_chunks:
            if chunk.start < summed.stop <= chunk.stop:
                inputs = self._get_chunk_data(summed), self.scaling.scale, self._get_weights(summed), shift_points
                clusters = get_rows(labels, summed), get_rows(accumulated.labels, summed)
                accumulate_chunk(self._queue, *inputs, *clusters, stats, reassigned_count)
        return stats, 0 if updates else reassigned_count[0, 0]

    def update_centers(self, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
        if self._batch_updates:
            return self._batch_updates.launch(stats, shift_points, previous_centers)
        updates = CenterUpdates(self._queue, shift_points.shape, self.max_cancellation_ratio)
        return updates.compute_update(stats, shift_points, previous_centers)

    def create_iteration_runner(self, n_clusters: int) -> IterationRunner | None:
        def set_active_updates(updates: CenterUpdates | None) -> None:
            self._batch_updates = updates

        if not self._is_resident:  # each pass then copies rows, which HALTED cannot skip
            return None
        if self.cost_model.has_large_centers(n_clusters):  # an iteration takes far longer than a synchronization
            return None
        updates = CenterUpdates(self._queue, (n_clusters, self.n_features), self.max_cancellation_ratio)
        return CudaIterationRunner(self._queue, updates, set_active_updates)

    # k-means++

    def compute_block_sums(self, sq_dist: Array, chunk: slice) -> Array:
        return self._sum_blocks(get_rows(sq_dist, chunk), self._get_weights(chunk))

    def _sum_blocks(self, costs: Array, weights: Array | None) -> Array:
        block_count = -(-costs.shape[0] // SAMPLING_BLOCK_ROWS)
        block_sums = self._gpu.allocate((block_count,), "float64")
        self._queue.launch_tiles(sampling.sum_blocks, block_count, costs, weights, costs.shape[0], block_sums, ROWS=4)
        return block_sums

    def create_potential(self) -> SeedingPotential:
        sq_dist = self.full(self.n_samples, 1)
        return SeedingPotential(sq_dist, self._sum_blocks(sq_dist, self._get_weights(self.all_rows)))

    def sample_candidates(self, potential: SeedingPotential, quantiles: Array) -> Array:
        return self._sample_rows(potential.sq_dist, self._get_weights(self.all_rows), potential.block_sums, quantiles)

    def sample_by_score(self, scores: Array, quantiles: Array) -> Array:
        scores = self._gpu.to_contiguous(scores)
        return self._sample_rows(scores, None, self._sum_blocks(scores, None), quantiles)

    def _sample_rows(self, costs: Array, weights: Array | None, block_sums: Array, quantiles: Array) -> Array:
        count = len(quantiles)
        rows = self._gpu.allocate((count,), "int64")
        draws = self.xp.asarray(quantiles, dtype=self.compute_dtype, device=self.device), np.int32(count), rows
        self._queue.launch_tiles(
            sampling.sample_rows, count, costs, weights, costs.shape[0], block_sums, *draws, ROWS=4
        )
        return rows

    def compute_candidate_gains(self, chunk: slice, packed: PackedCenters, potential: SeedingPotential) -> Array:
        n_rows = chunk.stop - chunk.start
        n_candidates = packed.exact.shape[0]
        options = get_row_tile(self.n_features, 2048, 32)
        gains = self._gpu.allocate((-(-n_rows // options["ROWS"]), n_candidates), "float64")
        inputs = *self._get_chunk_data(chunk), self._get_weights(chunk), n_rows, self._search.approx_scale
        candidates = packed.exact, np.int32(n_candidates), self.scaling.bound_scale
        arguments = *inputs, *candidates, get_rows(potential.sq_dist, chunk), gains
        self._queue.launch_tiles(rowwise.compute_candidate_gains, n_rows, *arguments, **options)
        return self.xp.sum(gains, axis=0)

    def _compute_sq_dist_to_candidate(self, chunk: slice, packed: PackedCenters, candidate: int) -> Array:
        return self._compute_sq_dist(chunk, packed.exact, self.full(1, candidate, self.xp.int32), 0)
