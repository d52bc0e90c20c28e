"""The CPU backend for SciPy sparse rows. The base class documents the methods."""

import math
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.array_api.minibatch import RunningMeans
from xpmeans._backends.array_api.neighbors import NeighborSearch
from xpmeans._backends.array_api.pairwise import PairwiseDistances
from xpmeans._backends.base import LocalSearchKernels
from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.cpu.assignment_backend import get_kernel_outputs, get_row_arguments
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.cpu.compiler import LANES
from xpmeans._backends.cpu.executor import SparseThreadedExecutor
from xpmeans._backends.cpu.local_search.backend import CpuLocalSearch
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.pairwise.distances import CONSECUTIVE_ROWS
from xpmeans._backends.cpu.rows import NO_WEIGHTS
from xpmeans._backends.cpu.sparse import cluster_stats, csr
from xpmeans._backends.cpu.sparse.hartigan import SparseHartigan
from xpmeans._backends.cpu.sparse.neighbors import SparseNeighborSearch
from xpmeans._backends.cpu.sparse.pairwise import SparsePairwiseDistances
from xpmeans._backends.matrix_views import unwrap_views
from xpmeans._backends.metric import Metric
from xpmeans._backends.types import FIRST_SUM_COLUMN, Assignment, CenterGroups, HartiganResult, TwoMeansOptions
from xpmeans._utils.array_api import Array, DType, argsort_labels, make_safe_divisor
from xpmeans._utils.parallel import split_range

MIN_VALUES_FOR_THREADS = 2**17  # stored values from which the clusters are divided among threads
# Converts `tol` to the minimum relative gain of a Hartigan pass: the shifts of sparse means are mostly noise.
HARTIGAN_TOL_FACTOR = 10


class CpuSparseBackend(CpuBackend):
    """Runs the backend operations on CSR rows with Numba kernels."""

    _executor_type = SparseThreadedExecutor

    @cached_property
    def cost_model(self) -> CostModel:
        """One lower bound per row, since each stored value is multiplied with all centers at once."""
        return CostModel.from_rows(
            self, memory_for_bounds=0, relative_swap_cost=1.0, min_rows_per_center_for_half_distances=math.inf
        )

    @property
    def local_search(self) -> LocalSearchKernels:
        return CpuSparseLocalSearch(self)

    def _init_rows(self, X: Array) -> None:
        source, subset_indices, inverse_norms = unwrap_views(X)
        matrix = source.matrix
        scaling = self.scaling
        view_arrays = (
            CONSECUTIVE_ROWS if subset_indices is None else subset_indices,
            NO_WEIGHTS if inverse_norms is None else inverse_norms,
        )
        self._csr = csr.CsrRows(
            matrix.indptr, matrix.indices, matrix.data, *view_arrays, scaling.scale, scaling.bound_scale
        )
        self.values_per_row = matrix.nnz // matrix.shape[0] + 1
        self.is_sparse = not source.is_effectively_dense
        self._cached_sq_norms: tuple[Callable[[], Array], Array] = lambda: None, None

    def _map_cluster_ranges(
        self, task: Callable[..., Any], rows: Array, labels: Array, weights: Array, n_clusters: int
    ) -> None:
        """Run `task(csr_rows, members, cluster_range)` in parallel. Results do not depend on the thread count."""
        order = argsort_labels(labels, n_clusters, self.xp)
        members = cluster_stats.ClusterMembers(
            rows[order], weights[order], np.bincount(labels + 1, minlength=n_clusters + 1).cumsum()
        )
        n_chunks = 4 * self._thread_pool.n_threads if len(rows) * self.values_per_row >= MIN_VALUES_FOR_THREADS else 1
        self.executor.run_tasks(
            lambda chunk: task(self._csr, members, (chunk.start, chunk.stop)),
            split_range(n_clusters, -(-n_clusters // n_chunks)),
        )

    def _attach_sq_norms(self, centers: Array) -> csr.CsrPackedCenters:
        """Return `centers` with their squared norms, which are cached by identity.

        Every chunk of a pass uses the same centers, and center arrays are never modified.
        """
        cached_centers, sq_norms = self._cached_sq_norms
        packed = csr.attach_sq_norms(centers, sq_norms if cached_centers() is centers else None)
        self._cached_sq_norms = weakref.ref(centers), packed.sq_norms
        return packed

    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> Any:
        packed = self._attach_sq_norms(centers)
        width = -(-len(centers) // LANES) * LANES
        tiles = allocate_aligned((self.n_features, width))

        def transpose_chunk(chunk: slice) -> None:
            csr.transpose_centers(packed.centers, self.scaling.bound_scale, chunk.start, chunk.stop, tiles)

        self.executor.run_parallel(transpose_chunk, self.n_features, 64 * len(centers))
        return packed._replace(tiles=tiles)

    repack_centers_with_shift = ArrayApiBackend.repack_centers_with_shift

    def assign_labels(self, chunk: slice, packed: Any, assignment: Assignment, rows: Array | None = None) -> bool:
        return not csr.assign_labels(
            self._csr,
            packed,
            *get_row_arguments(chunk, rows),
            *get_kernel_outputs(assignment),
            csr.allocate_workspace(packed),
        )

    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        return self._compute_packed_distances(chunk, self._attach_sq_norms(centers), labels)

    def _compute_packed_distances(self, chunk: slice, packed: csr.CsrPackedCenters, labels: Array) -> Array:
        """Return the squared distance from each row of `chunk` to its assigned center in `packed`."""
        csr.compute_assigned_distances(
            self._csr, packed, labels, chunk.start, sq_dist := np.empty(chunk.stop - chunk.start)
        )
        return sq_dist

    def bound_sq_norms(self, vectors: Array) -> Array:
        return self._attach_sq_norms(vectors).sq_norms.sum(axis=1) * (1 + 4 * self.eps)

    def create_block_accumulator(self, n_clusters: int) -> None:
        return None

    def accumulate_cluster_stats(
        self,
        chunk: slice,
        shift_points: Array,
        labels: Array,
        rows: Array | None = None,
        old_labels: Array | None = None,
    ) -> Array:
        totals = np.zeros((len(shift_points), FIRST_SUM_COLUMN + self.n_features))
        packed = self._attach_sq_norms(shift_points)
        rows = np.arange(chunk.start, chunk.stop) if rows is None else rows.astype(np.intp) + chunk.start
        weights = np.ones(len(rows)) if self.weights is None else self.weights[rows]
        labels = labels[rows]
        if old_labels is not None:
            rows, labels, weights = map(np.concatenate, ((rows, rows), (labels, old_labels), (weights, -weights)))

        def accumulate(*args: Any) -> None:
            cluster_stats.accumulate_cluster_stats(*args, packed, totals, np.zeros(self.n_features))

        self._map_cluster_ranges(accumulate, rows, labels, weights, len(shift_points))
        return totals

    def create_running_means(self, centers: Array) -> RunningMeans:
        # The lazy scale factor rounds every column, and the error of a column far from zero would dominate the others.
        use_lazy_scaling = self.is_sparse and np.abs(centers).max() < 2**26 * np.abs(centers[1:] - centers[0]).max(
            initial=0
        )
        return SparseMiniBatchCenters(self, centers) if use_lazy_scaling else super().create_running_means(centers)

    def create_neighbor_search(self, centers: Array) -> NeighborSearch:
        return SparseNeighborSearch(self, centers, self._csr)

    def create_pairwise_distances(self, metric: Metric, dtype: DType, rows: Array | None = None) -> PairwiseDistances:
        X = unwrap_views(self.X)[0] if rows is None else rows
        return SparsePairwiseDistances(X, self.scaling, metric, self.working_memory, self._thread_pool)

    # k-means++

    compute_candidate_gains = ArrayApiBackend.compute_candidate_gains
    add_center = ArrayApiBackend.add_center

    def _split_into_batches(self, stop: int, n_centers: int, start: int = 0) -> list[slice]:
        return split_range(stop, self.batch_bytes // (32 * n_centers), start=start)

    def _compute_candidate_costs(self, batch: slice, packed: csr.CsrPackedCenters) -> Array:
        sq_dist = np.empty((batch.stop - batch.start, len(packed.centers)))
        csr.estimate_sq_distances(self._csr, packed, batch.start, csr.allocate_workspace(packed), sq_dist)
        return sq_dist

    def _compute_sq_dist_to_candidate(self, chunk: slice, packed: Any, candidate: int) -> Array:
        return self._compute_packed_distances(chunk, packed, np.full(chunk.stop, candidate, np.int32))


class CpuSparseLocalSearch(CpuLocalSearch):
    """Uses Hartigan's method, whose moves touch only a row's stored values."""

    _backend: CpuSparseBackend

    def _create_hartigan(self, rows: Array, weights: Array, seed_indices: Array) -> SparseHartigan:
        """Return a partition of `rows` with one cluster for each of `seed_indices`, which index into `rows`."""
        subset = self._backend._csr._replace(
            subset_indices=self._backend._csr.subset_indices[rows] if len(self._backend._csr.subset_indices) else rows
        )
        return SparseHartigan(subset, weights, seed_indices, self._backend.n_features, self._backend.values_per_row)

    def run_hartigan(self, seed_rows: Array, n_clusters: int) -> HartiganResult | None:
        weights = np.ones(self._backend.n_samples) if self._backend.weights is None else self._backend.weights
        rows = np.flatnonzero(weights)
        hartigan = self._create_hartigan(rows, weights[rows], rows.searchsorted(seed_rows))
        if not hartigan.run_passes(1, 0):
            return None
        hartigan.merge_clusters(n_clusters)
        return hartigan.result if hartigan.run_passes(2, 0) else None

    def fit_two_means(self, rows: Array, parent_center: Array, options: TwoMeansOptions) -> Array | None:
        def run_attempt(draws: Array) -> SparseHartigan | None:
            first = int(draws[0] * len(rows))
            sampling_weights = np.ones(len(rows))
            if options.use_kmeans_plusplus:
                sampling_weights = self.assign_two_centers(
                    rows, self._backend.get_scaled_rows(self._backend.all_rows, rows[[first, first]])
                )[1]
            sampling_weights[first] = 0
            if not (cumulative := sampling_weights.cumsum())[-1]:
                return None
            second = cumulative.searchsorted((1 - draws[1]) * cumulative[-1])
            hartigan = self._create_hartigan(rows, options.weights, np.array([first, second]))
            return hartigan if hartigan.run_passes(options.max_iter, HARTIGAN_TOL_FACTOR * options.tol) else None

        best = min(
            filter(None, map(run_attempt, options.uniform_draws[:, 0])),
            key=lambda hartigan: hartigan.cost,
            default=None,
        )
        return best.centers if best else None

    def assign_two_centers(self, rows: Array, centers: Array) -> tuple[Array, Array]:
        labels = np.empty(len(rows), np.bool_)
        sq_dist = np.empty(len(rows))
        packed = self._backend._attach_sq_norms(centers)

        def assign_chunk(chunk: slice) -> None:
            csr.assign_two_centers(self._backend._csr, rows[chunk], packed, labels[chunk], sq_dist[chunk])

        self._backend.executor.run_parallel(assign_chunk, len(rows), 64 * (self._backend.values_per_row + 4))
        return labels, sq_dist


class SparseMiniBatchCenters(RunningMeans):
    """Mini-batch centers that stay packed, so that a step updates only the columns that the batch uses."""

    def __init__(self, backend: CpuSparseBackend, centers: Array) -> None:
        self._packed = backend.pack_centers(centers.copy())
        self._bound_scale = backend.scaling.bound_scale

    @property
    def centers(self) -> Array:
        return self._packed.centers * self._packed.factors[:, None]

    def update_from_batch(self, batch: Any, counts: Array, weight_scale: float) -> tuple[float, Array]:
        packed = self._packed
        labels = np.empty(batch.n_samples, np.int32)
        sq_dist = np.empty(batch.n_samples)
        batch.executor.map_chunks(lambda chunk: batch.assign_labels(chunk, packed, Assignment(labels)), len(counts))
        weights = np.ones(len(labels)) if batch.weights is None else batch.weights
        new_counts = counts + np.bincount(labels, weights, len(counts)) * weight_scale
        divisors = make_safe_divisor(new_counts, np)
        step_sizes = weights * weight_scale / divisors[labels]
        decay = np.where(new_counts > 0, counts / divisors, 1)
        rows = np.arange(len(labels))
        batch._map_cluster_ranges(
            lambda *args: cluster_stats.update_minibatch_centers(*args, decay, packed, sq_dist),
            rows,
            labels,
            step_sizes,
            len(counts),
        )
        return float(np.sum(weights * sq_dist)), new_counts

    def replace_centers(self, clusters: Array, points: Array) -> None:
        self._packed.centers[clusters] = points
        self._packed.factors[clusters] = 1
        for cluster in clusters:
            cluster_stats.rescale_center(self._packed, cluster, 1.0, self._bound_scale)

    def compute_norms(self) -> Array:
        return np.sqrt(self._packed.sq_norms.sum(axis=1).clip(min=0)) * self._packed.factors

    def multiply_centers(self, factors: Array) -> None:
        self._packed.factors[:] *= factors
