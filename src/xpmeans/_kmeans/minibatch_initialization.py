"""The initial centers of mini-batch k-means, and the refit that finds the outliers that its batches miss."""

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._execution.dataset import Dataset
from xpmeans._kmeans.assignment import assign_nearest, create_single_pass_assigner
from xpmeans._kmeans.cluster_stats import compute_row_costs, summarize_clusters
from xpmeans._kmeans.context import FitContext
from xpmeans._kmeans.finalize import Partition, finalize_labels
from xpmeans._kmeans.fit_config import KMeansConfig
from xpmeans._kmeans.initialization.coreset import AssignmentCosts
from xpmeans._kmeans.initialization.tails import MIN_TAIL_COST_RATIO, MIN_TAIL_INERTIA_FRACTION
from xpmeans._kmeans.iteration import LloydResult
from xpmeans._kmeans.local_search.split_merge import propose_split_merge
from xpmeans._kmeans.minibatch_config import MiniBatchConfig
from xpmeans._kmeans.minibatch_sampling import sample_distinct_rows
from xpmeans._utils.array_api import Array, move_array, scatter, sum_segments, to_numpy
from xpmeans._utils.progress import Progress

CORESET_ROWS_PER_CLUSTER = 512
# Initialization runs Lloyd iterations on its sample if the sample is large enough.
N_INIT_ITERATIONS = 4
MIN_INIT_ROWS_PER_CLUSTER = 16
MIN_INIT_ROWS = 512  # with fewer rows, those iterations would take longer than the batches
MAX_GREEDY_INIT_WORK = 2**26  # multiply-adds per iteration up to which greedy k-means++ and split-merge are cheap
MAX_DEGENERATE_CLUSTER_SIZE = 2  # rows of the sample
FAST_INIT_COUNT_FACTOR = 0.5  # discounts the counts of `_init_centers_fast`, whose centers overfit their sample


def create_init_context(dataset: Dataset, backend: Backend, config: MiniBatchConfig) -> FitContext:
    """Return the context for seeding and short Lloyd runs on samples of `backend`."""
    init_config = KMeansConfig(
        n_clusters=config.n_clusters,
        init=config.init,
        resources=config.resources,
        rng=config.rng,
        max_iter=N_INIT_ITERATIONS,
        tol=0,
        algorithm="lloyd",
        metric=config.metric,
    )
    return FitContext(dataset, backend, init_config, Progress(enabled=False))


def select_initial_centers(
    context: FitContext, user_centers: list[Array | None], config: MiniBatchConfig
) -> tuple[Array, Array]:
    """Initialize once per item of `user_centers`, and return the centers with the lowest inertia on a new sample.

    Also return the number of rows that each center represents: one batch has too few rows to estimate a
    high-dimensional or sparse mean.
    """
    candidates = [
        _init_centers(context, config)
        if centers is None
        else (context.dataset.scale_centers(centers), np.zeros(config.n_clusters))
        for centers in user_centers
    ]
    if len(candidates) > 1:
        sample = context.draw_subsample(context.backend, config.init_size).backend
        candidates.sort(key=lambda item: summarize_clusters(sample, item[0], assign_nearest(sample, item[0])).inertia)
    return candidates[0]


def _init_centers(context: FitContext, config: MiniBatchConfig) -> tuple[Array, Array]:
    """Return initial centers from a sample of `init_size` rows, and the number of rows that each represents."""
    k = config.n_clusters
    method = config.init.kind
    sample = context.draw_subsample(context.backend, config.init_size).backend
    if hartigan := context.init_with_hartigan(sample, method, n_extra_centers=k):
        return hartigan.centers, hartigan.weight_fractions * sample.n_samples
    if k == 1 or sample.n_samples < max(MIN_INIT_ROWS, MIN_INIT_ROWS_PER_CLUSTER * k):
        return context.seed_centers(sample, method, greedy=True), np.zeros(k)
    # Mini-batch steps never fix a misplaced center, and fixing it on the sample is cheap.
    if sample.n_samples * k * sample.values_per_row > MAX_GREEDY_INIT_WORK:
        return _init_centers_fast(context, sample, config)
    return _refine_best_centers(context, sample, [context.seed_centers(sample, method, greedy=True)]), np.zeros(k)


def _refine_best_centers(context: FitContext, sample: Backend, candidates: list[Array]) -> Array:
    """Run Lloyd iterations on `sample` from each set of centers in `candidates`, then split-merge on the best."""
    run_iterations = context.create_lloyd_runner(sample, 4 * N_INIT_ITERATIONS)

    def refine_centers(centers: Array) -> LloydResult:
        return run_iterations(centers, N_INIT_ITERATIONS)

    initial = min(map(refine_centers, candidates), key=lambda result: result.inertia)
    return context.run_split_merge(sample, initial, 2, refine_centers).centers


def refit_if_heavy_tailed(
    dataset: Dataset, context: FitContext, partition: Partition, config: MiniBatchConfig
) -> Partition:
    """If `partition` leaves a heavy tail, which uniform batches rarely draw, refit on a coreset and keep the better."""
    backend = context.backend
    k = config.n_clusters
    if k == 1 or backend.n_samples <= config.batch_size:
        return partition
    inertia = partition.summary.inertia
    costs = backend.shards.map_lazy(compute_row_costs, partition.centers, partition.labels)
    threshold = MIN_TAIL_COST_RATIO * inertia / float(partition.summary.weights.sum())
    if not sum(backend.shards.gather_results(_sum_tail_costs, costs, threshold)) > MIN_TAIL_INERTIA_FRACTION * inertia:
        return partition
    size = max(config.init_size, min(CORESET_ROWS_PER_CLUSTER * k, MAX_GREEDY_INIT_WORK // (k * backend.n_features)))
    sample = context.draw_coreset(AssignmentCosts(backend, k, partition.labels, costs, inertia), size)
    candidates = [
        move_array(partition.centers, sample.xp, sample.device),
        context.seed_centers(sample, "k-means++", greedy=True),
    ]
    centers = move_array(_refine_best_centers(context, sample, candidates), backend.xp, backend.device)
    refit = finalize_labels(backend, create_single_pass_assigner(backend), centers, dataset.round_centers)
    return refit if refit.summary.inertia < inertia else partition


def _sum_tail_costs(backend: Backend, costs: Array, threshold: float) -> float:
    """Return the total of a shard's weighted `costs` that exceed `threshold` per unit of weight."""
    return float(backend.xp.sum(costs[costs > (threshold if backend.weights is None else threshold * backend.weights)]))


def _init_centers_fast(context: FitContext, sample: Backend, config: MiniBatchConfig) -> tuple[Array, Array]:
    """Seed, relocate degenerate clusters and split-merge on part of `sample`, then iterate once on all of it."""
    xp = sample.xp
    k = config.n_clusters
    subset = context.draw_subsample(sample, MIN_INIT_ROWS_PER_CLUSTER * k).backend
    run_iterations = context.create_lloyd_runner(subset, 2)
    result = run_iterations(context.seed_centers(context.draw_subsample(subset, 8 * k).backend, config.init.kind), 1)
    centers = result.centers
    sizes = to_numpy(sum_segments(None, result.labels, k, xp))
    # The batches would reassign these centers much later.
    degenerate = np.flatnonzero(sizes <= MAX_DEGENERATE_CLUSTER_SIZE)[: None if config.reassignment_ratio else 0]
    if len(degenerate):
        indices = sample_distinct_rows(subset, len(degenerate), config.rng)
        assigned_centers = xp.take(centers, xp.take(result.labels, indices), axis=0)
        # A center exactly on a high-dimensional row would be nearest to no other row.
        new_centers = assigned_centers + (subset.get_scaled_rows(subset.all_rows, indices) - assigned_centers) / 8
        centers = scatter(centers, subset.to_device_indices(degenerate[: indices.shape[0]]), new_centers, xp=xp)
    if (max_relocations := -(-k // 3) - len(degenerate)) > 0:
        result = run_iterations(centers, 1) if len(degenerate) else result
        centers, _ = propose_split_merge(context.dataset, subset, result, max_relocations, config.rng, gain_factor=1.5)
    result = context.create_lloyd_runner(sample, 1)(centers, 1)
    return result.centers, to_numpy(sum_segments(None, result.labels, k, xp)) * FAST_INIT_COUNT_FACTOR
