"""The CUDA backend for CSR rows. `Backend` documents the methods.

The host waits for the device in `update_centers`, and for the lengths of the row lists in `find_reassigned_rows` and
`update_bounds`.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from xpmeans._backends.array_api.backend import ArrayApiBackend, ArrayApiLocalSearch
from xpmeans._backends.array_api.neighbors import ExactMatrixSearch, NeighborSearch
from xpmeans._backends.array_api.pairwise import PairwiseDistances
from xpmeans._backends.base import Backend, LocalSearchKernels
from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.cuda import compiler
from xpmeans._backends.cuda.iteration import CenterUpdates
from xpmeans._backends.cuda.launch import LaunchQueue
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.cuda.selection import select_smallest
from xpmeans._backends.cuda.sparse import kernels, stats_kernels
from xpmeans._backends.cuda.sparse.matrix import (
    CENTERS_PER_TILE,
    PER_CENTER_OPTIONS,
    PER_VALUE_OPTIONS,
    CsrMatrix,
    PackedCenters,
    count_blocks,
    launch_over_rows,
)
from xpmeans._backends.executor import ChunkExecutor, FixedChunkExecutor
from xpmeans._backends.matrix_views import NormalizedView, unwrap_views
from xpmeans._backends.metric import Metric, compute_inverse_norms
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._backends.types import (
    FIRST_SUM_COLUMN,
    Assignment,
    CenterGroups,
    CenterUpdate,
    HartiganResult,
    SeedingPotential,
)
from xpmeans._utils.array_api import Array, DType, move_array, to_numpy

MAX_ROWS_PER_SUM = 2**21  # independent of `working_memory`, which must not change a sum's rounding
SCRATCH_BYTES_PER_ROW = 64  # in `map_chunks`; mostly the temporaries of `update_bounds`
ASSIGNMENT_OPTIONS = {"ROWS": 8, "CENTERS": CENTERS_PER_TILE}
type BackendFactory = Callable[[Array, Array | None, Scaling, int], Backend]


class CudaSparseBackend(ArrayApiBackend):
    """Euclidean k-means kernels for CSR rows on `gpu`.

    `build_host_backend(X, weights, scaling, working_memory)` returns the CPU backend that runs `run_hartigan`.
    """

    def __init__(
        self,
        X: Array,
        weights: Array | None,
        scaling: Scaling,
        working_memory: int,
        gpu: Gpu,
        build_host_backend: BackendFactory = ArrayApiBackend,
    ) -> None:
        super().__init__(X, weights, scaling, working_memory)
        source = unwrap_views(X)[0]
        self.values_per_row = source.matrix.nnz // source.shape[0] + 1
        self.is_sparse = not source.is_effectively_dense
        self._gpu = gpu
        self._build_host_backend = build_host_backend
        self._matrix = CsrMatrix(gpu, X, scaling.scale)

    @cached_property
    def cost_model(self) -> CostModel:
        """One lower bound per row, and no distances between dense centers, which cost more than they save."""
        return CostModel.from_rows(self, memory_for_bounds=0, min_rows_per_center_for_half_distances=math.inf)

    @cached_property
    def executor(self) -> ChunkExecutor:
        return FixedChunkExecutor(self, max(256, self.working_memory // 4 // SCRATCH_BYTES_PER_ROW), MAX_ROWS_PER_SUM)

    @property
    def local_search(self) -> LocalSearchKernels:
        return CudaSparseLocalSearch(self)

    def get_scaled_rows(self, chunk: slice, rows: Array | None = None) -> Array:
        return self._matrix.densify_rows(self._matrix.select_rows(chunk, rows))

    # Assignment and distances

    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> PackedCenters:
        return PackedCenters(self._gpu, centers, self.scaling.bound_scale)

    def assign_labels(
        self, chunk: slice, packed: PackedCenters, assignment: Assignment, rows: Array | None = None
    ) -> None:
        matrix = self._matrix
        rows = matrix.select_rows(chunk, rows)
        thresholds = self.empty(rows.shape[0], self.xp.float32)
        if assignment.upper_bounds is None or assignment.lower_bounds is None:
            # Never accessed, but of the same types, so that one compiled kernel serves both cases.
            bounds = thresholds, self.empty((1, 1), self.xp.float32), 0, 0
        else:
            bounds = assignment.upper_bounds, assignment.lower_bounds, *assignment.lower_bounds.shape
        centers = self.scaling.bound_scale, packed.transposed, packed.norms, packed.n_centers
        arguments = *centers, assignment.labels, thresholds
        matrix.launch(kernels.assign_labels, rows, *arguments, *bounds, **ASSIGNMENT_OPTIONS)
        matrix.launch(
            kernels.rerank_candidates, rows, *arguments, packed.centers, self.n_features, **ASSIGNMENT_OPTIONS
        )

    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        return self._matrix.compute_sq_distances(
            self._matrix.select_rows(chunk), self.pack_centers(centers), labels[chunk]
        )

    def create_neighbor_search(self, centers: Array) -> NeighborSearch:
        matrix = self._matrix
        packed = self.pack_centers(centers)
        return ExactMatrixSearch(
            self, centers, lambda chunk, rows: matrix.compute_sq_distances(matrix.select_rows(chunk, rows), packed).T
        )

    def select_smallest(self, values: Array, count: int) -> Array:
        return select_smallest(self._gpu, values, count)

    def create_pairwise_distances(self, metric: Metric, dtype: DType, X: Array | None = None) -> PairwiseDistances:
        if metric.p != 2 or X is not None:
            return super().create_pairwise_distances(metric, dtype, X)
        return CudaSparsePairwiseDistances(
            unwrap_views(self.X)[0], self.scaling.scale, metric, self.working_memory, self._gpu
        )

    # Cluster statistics

    @cached_property
    def _unit_weights(self) -> Array:
        return self.full(self.n_samples, 1)

    def _list_entries(self, rows: Array, labels: Array, old_labels: Array | None) -> tuple[Array, Array, Array]:
        """Return the rows, clusters and signed weights of the entries that `stats_kernels` describes."""
        xp = self.xp
        n_rows = rows.shape[0]
        n_entries = n_rows if old_labels is None else 2 * n_rows
        entries = (
            self.empty(n_entries, xp.int64),
            self.empty(n_entries, xp.int32),
            self.empty(n_entries, self.compute_dtype),
        )
        weights = self._unit_weights if self.weights is None else self.weights
        inputs = map(self._gpu.to_contiguous, (labels, labels if old_labels is None else old_labels, weights))
        arguments = rows, n_rows, *inputs, n_entries, *entries
        launch_over_rows(self._gpu, stats_kernels.list_entries, n_entries, *arguments, ROWS=512)
        return entries

    def accumulate_cluster_stats(
        self,
        chunk: slice,
        shift_points: Array,
        labels: Array,
        rows: Array | None = None,
        old_labels: Array | None = None,
    ) -> Array:
        gpu = self._gpu
        n_clusters, n_features = shift_points.shape
        rows = self._matrix.select_rows(chunk, rows)
        if not rows.shape[0]:
            return self.full((n_clusters, FIRST_SUM_COLUMN + n_features), 0)
        entry_rows, clusters, weights = self._list_entries(rows, labels, old_labels)
        packed = self.pack_centers(shift_points)
        sq_dist = self._matrix.compute_sq_distances(entry_rows, packed, clusters)

        stats = self.empty((n_clusters, FIRST_SUM_COLUMN + n_features), self.compute_dtype)
        multipliers = self.empty(2 * n_clusters, self.compute_dtype)
        arguments: tuple[Any, ...]
        arguments = clusters, weights, sq_dist, entry_rows.shape[0], n_clusters, n_features, stats, multipliers
        launch_over_rows(gpu, stats_kernels.sum_entries, n_clusters, *arguments, **PER_CENTER_OPTIONS)

        fixed_sums = self.xp.zeros(n_clusters * (2 * n_features + 1), dtype=self.xp.int64, device=self.device)
        arguments = clusters, weights, packed.centers, n_features, multipliers, fixed_sums
        self._matrix.launch(stats_kernels.accumulate_deviations, entry_rows, *arguments, **PER_VALUE_OPTIONS)

        arguments = fixed_sums, multipliers, packed.centers, n_clusters, n_features, stats
        n_programs = count_blocks(n_clusters * n_features, 1024)
        compiler.launch(gpu, stats_kernels.convert_sums, n_programs, *arguments, warps=8, SIZE=1024)
        return stats

    def update_centers(self, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
        options = {"D": self.n_features, "DIMS": PER_CENTER_OPTIONS["COLUMNS"]}
        options |= {name: PER_CENTER_OPTIONS[name] for name in ("ROWS", "warps")}
        updates = CenterUpdates(LaunchQueue(self._gpu), shift_points.shape, self.max_cancellation_ratio, options)
        return updates.compute_update(stats, shift_points, previous_centers)

    # k-means++

    def compute_candidate_gains(self, chunk: slice, packed: PackedCenters, potential: SeedingPotential) -> Array:
        xp = self.xp
        current = potential.sq_dist[chunk]
        gains = current - xp.minimum(
            current, self._matrix.compute_sq_distances(self._matrix.select_rows(chunk), packed)
        )
        return xp.sum(gains if self.weights is None else gains * self.weights[chunk], axis=1)

    def _compute_sq_dist_to_candidate(self, chunk: slice, packed: PackedCenters, candidate: int) -> Array:
        labels = self.full(chunk.stop - chunk.start, candidate, self.xp.int32)
        return self._matrix.compute_sq_distances(self._matrix.select_rows(chunk), packed, labels)


class CudaSparseLocalSearch(ArrayApiLocalSearch):
    _backend: CudaSparseBackend

    def assign_two_centers(self, rows: Array, centers: Array) -> tuple[Array, Array]:
        backend = self._backend
        rows = backend._matrix.select_rows(backend.all_rows, rows)
        sq_dist = backend._matrix.compute_sq_distances(rows, backend.pack_centers(centers))
        return sq_dist[1, :] < sq_dist[0, :], backend.xp.minimum(sq_dist[0, :], sq_dist[1, :])

    def run_hartigan(self, seed_rows: Array, n_clusters: int) -> HartiganResult | None:
        """Hartigan's method is serial, so it runs on a host copy of the rows, which are a small sample."""
        backend = self._backend
        source, subset, inverse_norms = unwrap_views(backend.X)
        X = (source if subset is None else source.select_rows(subset)).to_host()
        X = X if inverse_norms is None else NormalizedView(X, to_numpy(backend._matrix.inverse_norms))
        weights = None if backend.weights is None else to_numpy(backend.weights)
        host_backend = backend._build_host_backend(X, weights, backend.scaling, backend.working_memory)
        result = host_backend.local_search.run_hartigan(to_numpy(seed_rows), n_clusters)
        return (
            None if result is None else result._replace(centers=move_array(result.centers, backend.xp, backend.device))
        )


class RowSelection(NamedTuple):
    matrix: CsrMatrix
    rows: Array  # from `CsrMatrix.select_rows`


class CudaSparsePairwiseDistances(PairwiseDistances):
    """Euclidean and cosine distances. The rows of `X` stay sparse; those of the other side are densified by block."""

    def __init__(self, X: SparseView, scale: float, metric: Metric, working_memory: int, gpu: Gpu) -> None:
        super().__init__(X, scale, metric, working_memory)
        self._gpu = gpu
        rows: Array = X
        if metric.is_cosine:
            xp = self.xp
            inverse_norms = [
                compute_inverse_norms(xp.astype(block, self.compute_dtype), xp) for block in X.iter_padded_values()
            ]
            rows = NormalizedView(X, xp.concat(inverse_norms))
        self._matrix = CsrMatrix(gpu, rows, self.scale)

    def _choose_chunk_rows(self, block_width: int) -> int:
        return max(self.block_rows, min(2**24, self.working_memory // 128) // block_width)

    def _get_scaled_rows(self, X: Array, rows: slice | Array) -> Any:
        if X is not self.X:
            return super()._get_scaled_rows(X, rows)
        matrix = self._matrix
        selection = (rows, None) if isinstance(rows, slice) else (slice(0, matrix.n_samples), rows)
        return RowSelection(matrix, matrix.select_rows(*selection))

    def _find_nonzero_rows(self, points: Any) -> Array:
        if isinstance(points, RowSelection):
            return self.xp.take(points.matrix.inverse_norms, points.rows) > 0
        return super()._find_nonzero_rows(points)

    def _compute_difference_norms(self, points: RowSelection, others: Any) -> Array:
        dense = others.matrix.densify_rows(others.rows) if isinstance(others, RowSelection) else others
        return points.matrix.compute_sq_distances(points.rows, PackedCenters(self._gpu, dense)).T
