"""Many small fits on subsets of one backend's rows, for algorithms that divide a problem."""

from typing import NamedTuple

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.dispatch import create_problem_batch, uses_cpu_problem_batch
from xpmeans._backends.problem_batch import BatchRows
from xpmeans._kmeans.fit_config import Effort
from xpmeans._kmeans.multi.batching import BatchPlan, RaggedProblems, plan_batches
from xpmeans._kmeans.multi.search import BatchSearch, SearchOptions, draw_seed
from xpmeans._utils.array_api import Array, move_array, to_numpy
from xpmeans._utils.parallel import ThreadPool
from xpmeans._validation.parameters import RandomGenerator


class SubproblemResult(NamedTuple):
    """The clusters of all problems, problem after problem, in the backend's scaled units and on its device."""

    centers: Array  # (n_centers, n_features)
    cluster_weights: Array  # (n_centers,) zero for a center that its problem could not use
    cluster_costs: Array  # (n_centers,)
    labels: Array  # (n_rows,) int32, within each problem
    inertia: Array  # (n_problems,)


def fit_subproblems(
    backend: Backend,
    row_indices: Array,
    offsets: Array,
    cluster_counts: Array,
    rng: RandomGenerator,
    *,
    effort: Effort = "fast",
    max_iter: int = 8,
    tol: float = 1e-4,
    initial_centers: Array | None = None,
) -> SubproblemResult:
    """Fit `cluster_counts[p]` centers to the rows `row_indices[offsets[p] : offsets[p + 1]]`, for each problem `p`.

    The rows must be finite, and their indices non-decreasing within a problem. `offsets` and `cluster_counts` are NumPy
    arrays. The centers of an empty problem are zero, unless `initial_centers` (n_centers, n_features) are given.
    """
    weights = None if backend.weights is None else to_numpy(backend.weights).astype(np.float64, copy=False)
    problems = RaggedProblems(backend.X, to_numpy(row_indices).astype(np.intp), offsets.astype(np.intp), weights)
    sizes, counts = problems.sizes, cluster_counts.astype(np.intp)
    first_centers = np.cumulative_sum(counts, include_initial=True)
    centers = np.zeros((first_centers[-1], backend.n_features))
    if initial_centers is not None:
        centers[:] = to_numpy(initial_centers)
    cluster_weights, cluster_costs = np.zeros((2, len(centers)))
    inertia = np.zeros(len(sizes))
    labels = np.zeros(offsets[-1], np.int32)
    options = SearchOptions(effort, True, 1, max_iter, tol, draw_seed(rng), weights is not None)

    def fit_batch(plan: BatchPlan) -> None:
        indices, n_clusters = plan
        rows = problems.get_row_indices(indices)
        batch_weights = None if weights is None else weights[rows]
        batch = create_problem_batch(
            BatchRows(backend.X, rows, sizes[indices], batch_weights, backend.scaling.is_cosine)
        )
        batch.set_scalings([backend.scaling], np.zeros_like(indices))
        search = BatchSearch(batch, counts[indices], n_clusters, options)
        clusters = np.broadcast_to(np.arange(n_clusters), (len(indices), n_clusters))
        is_valid = clusters < counts[indices, None]
        center_indices = first_centers[indices, None] + clusters * is_valid
        runs = search.run_restarts()[0] if initial_centers is None else search.run_from_centers(centers[center_indices])
        costs = batch.assign_labels(runs.centers, counts[indices])
        centers[center_indices[is_valid]] = runs.centers[is_valid]
        cluster_weights[center_indices[is_valid]] = costs.weights[is_valid]
        cluster_costs[center_indices[is_valid]] = costs.costs[is_valid]
        inertia[indices] = costs.costs.sum(axis=1)
        labels[problems.get_entries(indices)] = to_numpy(batch.get_labels(clusters))

    n_threads = getattr(backend.executor, "thread_pool", ThreadPool(1)).n_threads
    uses_kernels = uses_cpu_problem_batch(backend.xp)
    plans, thread_pool = plan_batches(
        sizes, counts, backend.n_features, effort, backend.working_memory, n_threads, uses_kernels=uses_kernels
    )
    with thread_pool:
        thread_pool.run_chunks(fit_batch, plans)
    xp, device, dtype = backend.xp, backend.device, backend.compute_dtype
    return SubproblemResult(
        move_array(centers, xp, device, dtype),
        move_array(cluster_weights, xp, device, dtype),
        move_array(cluster_costs, xp, device, dtype),
        move_array(labels, xp, device),
        move_array(inertia, xp, device, dtype),
    )
