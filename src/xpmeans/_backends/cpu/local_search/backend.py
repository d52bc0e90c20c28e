"""The local search operations of the CPU backend. The base class documents the methods."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from xpmeans._backends.base import LocalSearchKernels
from xpmeans._backends.cpu.assignment_backend import CpuAssignmentBackend
from xpmeans._backends.cpu.local_search import random_swap, splits, transposed, two_means
from xpmeans._backends.cpu.local_search.speculative_trials import run_trials_speculatively
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import NO_WEIGHTS
from xpmeans._backends.types import ChildClusters, SwapResult, TwoMeansOptions
from xpmeans._utils.array_api import Array

# Limits on the multiply-adds of the float64 kernels, above which the low-precision assignment kernels are faster.
MAX_SEEDING_WORK = 2**24
MAX_NEIGHBOR_WORK = 2**28
MAX_SEEDING_VALUES = 2**17  # the copy of the rows must fit in the L2 cache
MIN_NEIGHBOR_WORK = 2**12  # less does not justify compiling a kernel
MAX_SPLIT_TASK_WORK = 2**32  # about 0.2 seconds, for a prompt Ctrl-C
MIN_SPLIT_SAMPLE_SIZE = 2**9
MIN_SPECULATIVE_TRIAL_VALUES = 2**15  # a trial then takes about 100 microseconds, and amortizes waking a thread


class CpuLocalSearch(LocalSearchKernels):
    """Runs the operations that need no kernel for the type of the rows, and 2-means."""

    def __init__(self, backend: CpuAssignmentBackend) -> None:
        self._backend = backend

    def run_swap_trials(
        self, labels: Array, n_clusters: int, removed_clusters: Array, new_center_rows: Array
    ) -> SwapResult:
        backend = self._backend
        n_samples = backend.n_samples
        sample = self._get_transposed_sample()
        state = random_swap.create_state(sample, labels, n_clusters)
        is_parallel = (
            n_samples * (backend.n_features + 8) >= MIN_SPECULATIVE_TRIAL_VALUES
            and backend.executor.thread_pool.n_threads > 1
        )
        serial_trials = slice(0 if is_parallel else None)
        random_swap.run_swap_trials(
            sample, state, removed_clusters[serial_trials], new_center_rows[serial_trials], False
        )
        if is_parallel:
            run_trials_speculatively(sample, state, removed_clusters, new_center_rows, backend.executor)
        labels, removal_gains, insertion_costs = state.rows[:, :n_samples]
        labels = labels.astype(np.int32)
        weights = sample.weights[:n_samples]
        removal_costs = np.bincount(labels, weights * np.maximum(insertion_costs - removal_gains, 0), n_clusters)
        centers = state.clusters[random_swap.CENTER :, :n_clusters].T.copy()
        return SwapResult(labels, centers, weights * np.minimum(removal_gains, insertion_costs), removal_costs)

    def _get_transposed_sample(self) -> random_swap.TransposedSample:
        """Return the feature-major copy of the rows, which the backend keeps."""
        backend = self._backend
        key = random_swap.TransposedSample
        if key not in backend._workspaces:
            points = backend.get_scaled_rows(backend.all_rows)
            backend._workspaces[key] = random_swap.transpose_sample(points, backend.weights)
        return backend._workspaces[key]

    def find_center_neighbors(self, centers: Array) -> tuple[Array, Array] | None:
        n_clusters, n_features = centers.shape
        if not MIN_NEIGHBOR_WORK < n_clusters**2 * n_features <= MAX_NEIGHBOR_WORK:
            return None
        centers = np.ascontiguousarray(centers)
        neighbors, sq_dist = np.empty(n_clusters, np.intp), np.empty(n_clusters)

        def search_chunk(chunk: slice) -> None:
            n_queries = chunk.stop - chunk.start
            queries = transposed.transpose_points(centers[chunk])
            results = np.empty((2, queries.shape[1]))
            transposed.find_nearest_neighbors(queries, n_queries, chunk.start, centers, results)
            neighbors[chunk], sq_dist[chunk] = results[:, :n_queries]

        center_work = 8 * n_clusters * (n_features + 4)
        self._backend.executor.run_parallel(search_chunk, n_clusters, center_work, transposed.ROWS_PER_STEP)
        return neighbors, sq_dist

    def fit_two_means(self, rows: Array, parent_center: Array, options: TwoMeansOptions) -> Array | None:
        backend = self._backend
        best_centers = np.tile(parent_center, (3, 1))
        width = two_means.pad_feature_count(backend.n_features)
        # The buffer is reused, because the page faults of a new one would cost as much as the passes.
        buffer = backend._get_workspace(allocate_aligned, (max(2**16, 1 << (len(rows) * width - 1).bit_length()),))
        points = buffer[: len(rows) * width].reshape(-1, width)
        scratch = points, np.empty(len(rows), np.intp), np.empty((two_means.BEST_TRIAL + 2, width), np.float32)
        two_means.fit_two_means(backend._rows, rows, backend.scaling.bound_scale, *options, *scratch, best_centers)
        return best_centers[:2]

    def assign_two_centers(self, rows: Array, centers: Array) -> tuple[Array, Array]:
        backend = self._backend
        labels = np.empty(len(rows), np.bool_)
        sq_dist = np.empty(len(rows))

        def assign_chunk(chunk: slice) -> None:
            two_means.assign_two_centers(backend._rows, rows[chunk], centers, labels[chunk], sq_dist[chunk])

        backend.executor.run_parallel(assign_chunk, len(rows), 32 * (backend.n_features + 16))
        return labels, sq_dist


class CpuDenseLocalSearch(CpuLocalSearch):
    """Adds the operations for dense rows that are too many for the brute-force backend."""

    def can_select_seeds(self, n_candidates: int) -> bool:
        backend = self._backend
        n_values = backend.n_samples * (backend.n_features + 4)
        return n_values <= MAX_SEEDING_VALUES and n_values * n_candidates <= MAX_SEEDING_WORK

    def select_seeds(self, quantiles: Array) -> Array:
        backend = self._backend
        values = self._get_transposed_sample().values
        potentials = allocate_aligned((4, values.shape[1]), np.float64)
        potentials[:2, backend.n_samples :] = 0
        potentials[:2, : backend.n_samples] = 1 if backend.weights is None else backend.weights
        weights = potentials[0]
        block_sums = np.tile(weights.reshape(-1, transposed.ROWS_PER_STEP).sum(axis=1), (3, 1))
        seeds = np.empty(len(quantiles), np.intp)
        total = block_sums[0].sum()
        return seeds[: transposed.select_seeds(values, weights, quantiles, total, potentials[1:], block_sums, seeds)]

    def split_clusters(
        self, centers: Array, labels: Array, clusters: Array, draw_quantiles: Callable[[int], Array], n_iter: int
    ) -> ChildClusters | None:
        backend = self._backend
        n_features = backend.n_features
        row_indices, offsets = np.empty(len(labels), np.intp), np.zeros(len(centers) + 2, np.intp)
        splits.sort_rows_by_label(labels, offsets, row_indices)
        starts = offsets[clusters]
        full_sizes = offsets[clusters + 1] - starts
        # One task splits a whole cluster, so a very large one is sampled, unless that could miss a heavy row.
        max_size = len(labels)
        if backend.weights is None:
            max_size = max(len(labels) // 16, 4 * len(labels) // len(centers), MIN_SPLIT_SAMPLE_SIZE)
        sizes = np.minimum(full_sizes, max_size)
        row_work = 64 * (n_features + 32)
        if int(sizes.max()) * row_work > MAX_SPLIT_TASK_WORK:
            return None
        sampled_clusters = (full_sizes > max_size).nonzero()[0].tolist()
        for index in sampled_clusters:
            members = row_indices[starts[index] :][: full_sizes[index]]
            positions = (np.arange(max_size) + draw_quantiles(max_size)) * (len(members) / max_size)
            members[:max_size] = members.take(positions.astype(np.intp), mode="clip")
        problems = splits.SplitProblems(
            row_indices,
            starts,
            starts + sizes,
            draw_quantiles(len(clusters)),
            np.empty(len(labels)),
            np.empty((2, len(clusters), n_features)),
            np.empty((2, len(clusters))),
            np.empty(len(clusters)),
        )
        centers.take(clusters, axis=0, out=problems.children[0], mode="clip")  # the default mode would copy twice
        weights = NO_WEIGHTS if backend.weights is None else backend.weights

        def split_range(bounds: tuple[int, int]) -> None:
            splits.split_clusters(
                backend._rows, weights, problems, *bounds, n_iter, splits.allocate_workspace(n_features)
            )

        # A cluster goes to the part that contains its middle row. The parts do not affect the result.
        midpoints = sizes.cumsum() - sizes // 2
        n_rows = int(sizes.sum())
        n_parts = max(backend.executor.count_parts(n_rows * row_work), n_rows * row_work // MAX_SPLIT_TASK_WORK + 1)
        bounds = midpoints.searchsorted(np.arange(1, n_parts) * n_rows // n_parts)
        backend.executor.run_tasks(split_range, list(pairwise(sorted({0, *bounds.tolist(), len(clusters)}))))
        for index in sampled_clusters:
            problems.child_weights[:, index] *= full_sizes[index] / max_size
        return ChildClusters(problems.children.reshape(-1, n_features), problems.child_weights, problems.sq_distances)
