"""Mini-batch k-means (Sculley, WWW 2010), with scikit-learn's center reassignment and early stopping."""

import math
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from xpmeans._backends.array_api.minibatch import RunningMeans, SphericalRunningMeans
from xpmeans._backends.base import Backend
from xpmeans._backends.device import HOST
from xpmeans._backends.metric import normalize_rows
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.host_samples import HostSampler
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.assignment import create_single_pass_assigner
from xpmeans._kmeans.center_update import compute_sq_shift
from xpmeans._kmeans.cluster_stats import compute_mean_feature_variance
from xpmeans._kmeans.finalize import finalize_labels, sort_clusters_by_weight
from xpmeans._kmeans.fitting import Result, build_result, build_snapshot, get_user_centers
from xpmeans._kmeans.inference import CENTERS_ATTRIBUTE
from xpmeans._kmeans.initialization.coreset import compute_assignment_costs, draw_subsample
from xpmeans._kmeans.minibatch_config import MiniBatchConfig, MiniBatchState
from xpmeans._kmeans.minibatch_initialization import create_init_context, refit_if_heavy_tailed, select_initial_centers
from xpmeans._kmeans.minibatch_sampling import create_batch_sampler, sample_distinct_rows
from xpmeans._utils.array_api import Array, make_safe_divisor, move_array, to_numpy
from xpmeans._utils.progress import NO_LISTENER, Progress, ResultGetter, StepListener
from xpmeans._validation.arrays import check_enough_rows

# Multiplied by a batch's weight in the smoothed cost: if that weight is large, smaller gains are noise.
MIN_RELATIVE_GAIN = 0.08
REASSIGNMENT_INTERVAL = 10  # rows per cluster
# Of a center's squared distance to the others to the mean row cost. Neighboring clusters typically have a lower ratio.
MIN_ISOLATION_RATIO = 4
WARMUP_ROWS_PER_CLUSTER = 1024
# Rows x clusters x features up to which a batch takes a CPU less time than its launches and transfers take a GPU.
MAX_HOST_BATCH_WORK = 2**26


def fit_minibatch(
    X: Array, config: MiniBatchConfig, sample_weight: Any, listener: StepListener = NO_LISTENER
) -> tuple[Result, MiniBatchState]:
    """Cluster the validated matrix `X` from random batches. Also return the state for `partial_fit_minibatch`."""
    k = config.n_clusters
    check_enough_rows(X, k)
    progress = Progress(enabled=config.verbose, listener=listener)

    def fit_dataset(dataset: Dataset) -> tuple[Result, MiniBatchState]:
        user_centers = [get_user_centers(dataset, X, k, config.init, config.rng) for _ in range(config.n_init)]
        backend = dataset.build_backend()
        batch_work = min(config.batch_size, backend.n_samples) * (k + 64) * (backend.n_features + 16)
        runs_on_host = batch_work <= MAX_HOST_BATCH_WORK and HostSampler.is_applicable(dataset, backend)
        batch_source = HostSampler(dataset) if runs_on_host else dataset
        context = create_init_context(batch_source, backend, config)
        centers, row_counts = select_initial_centers(context, user_centers, config)
        state = MiniBatchState(row_counts * dataset.unscale_weights(_compute_mean_weight(backend)))
        means = _create_running_means(backend, centers, state, on_host=runs_on_host)

        def get_snapshot() -> tuple[Result, MiniBatchState]:
            return build_snapshot(dataset, move_array(means.centers, backend.xp, backend.device)), deepcopy(state)

        converged = _run_batches(batch_source, backend, means, state, config, progress, get_snapshot)
        centers = move_array(means.centers, backend.xp, backend.device)
        partition = finalize_labels(backend, create_single_pass_assigner(backend), centers, dataset.round_centers)
        if not config.init.is_array:
            partition = refit_if_heavy_tailed(dataset, context, partition, config)
            partition = sort_clusters_by_weight(backend, partition, dataset.round_centers)
        summary = partition.summary
        weights = summary.weights.astype(np.float64)
        state.counts = weights * (state.counts.sum() / weights.sum())
        state.count_factors = None  # the clusters were renumbered
        if config.metric.is_cosine:  # unit vectors at a mean squared distance s from their direction average 1 - s / 2
            mean_costs = summary.costs / backend.scaling.scale**2 / make_safe_divisor(weights, np)
            state.mean_norms = np.maximum(0, 1 - mean_costs / 2)
        labels = dataset.export_labels(partition.labels) if config.compute_labels else None
        result = build_result(dataset, partition.unrounded_centers, labels, summary.inertia, summary.n_empty, converged)
        return result, state

    with closing(progress):
        return run_task(fit_dataset, X, sample_weight, k, config.resources, config.rng, config.metric)


def partial_fit_minibatch(
    X: Array,
    config: MiniBatchConfig,
    sample_weight: Any,
    previous_centers: Array | None,
    previous_state: MiniBatchState | None,
) -> tuple[Result, MiniBatchState]:
    """Take one step with all of `X` as the batch. The last two arguments are None for the first step.

    Without `compute_labels`, the result has no labels, and its inertia is from before the step.
    """
    if previous_state is None:
        check_enough_rows(X, config.n_clusters)

    def fit_dataset(dataset: Dataset) -> tuple[Result, MiniBatchState]:
        if previous_state is None:
            user_centers = [get_user_centers(dataset, X, config.n_clusters, config.init, config.rng)]
            backend = dataset.build_backend()
            context = create_init_context(dataset, backend, config)
            centers, row_counts = select_initial_centers(context, user_centers, config)
            state = MiniBatchState(np.zeros_like(row_counts))
        else:
            centers = dataset.check_second_matrix(previous_centers, CENTERS_ATTRIBUTE)
            backend = dataset.build_backend()
            centers = dataset.scale_centers(centers)
            state = replace(previous_state)
        means = _create_running_means(backend, centers, state)
        inertia = _run_step(dataset, backend, dataset.unscale_weights(1.0), means, state, config)
        if not config.compute_labels:
            return build_result(dataset, means.centers, None, inertia), state
        assignment = compute_assignment_costs(backend, dataset.round_centers(means.centers))
        return build_result(dataset, means.centers, dataset.export_labels(assignment.labels), assignment.inertia), state

    return run_task(fit_dataset, X, sample_weight, config.n_clusters, config.resources, config.rng, config.metric)


def _create_running_means(
    backend: Backend, centers: Array, state: MiniBatchState, *, on_host: bool = False
) -> RunningMeans:
    """Return the center state for batches of `backend`, which are copied to the host if `on_host`."""
    is_cosine = backend.scaling.is_cosine
    xp = HOST.xp if on_host else backend.xp
    if is_cosine:  # the centers of a local search need not be normalized
        centers = normalize_rows(centers, xp) * backend.scaling.scale
    means = RunningMeans(centers, xp) if on_host else backend.create_running_means(centers)
    if not is_cosine:
        return means
    return SphericalRunningMeans(means, np.ones(len(state.counts)) if state.mean_norms is None else state.mean_norms)


def _compute_mean_weight(backend: Backend) -> float:
    return 1.0 if backend.weights is None else sum(backend.shards.gather_results(_sum_weights)) / backend.n_samples


def _sum_weights(backend: Backend) -> float:
    return float(backend.xp.sum(backend.weights))


def _run_batches(
    dataset: Dataset,
    backend: Backend,
    means: RunningMeans,
    state: MiniBatchState,
    config: MiniBatchConfig,
    progress: Progress,
    get_snapshot: ResultGetter,
) -> bool:
    """Update `means` and `state` for up to `max_iter` epochs. Return whether an early stopping criterion was met."""
    xp = dataset.compute_device.xp
    n_samples = backend.n_samples
    batch_size = min(config.batch_size, n_samples)
    sampler = create_batch_sampler(dataset, backend, batch_size, config.n_clusters, config.rng)
    threshold = config.tol and config.tol * compute_mean_feature_variance(backend)
    max_no_improvement = math.inf if config.max_no_improvement is None else config.max_no_improvement
    n_steps = config.max_iter * n_samples // batch_size
    smoothing = min(1.0, 2 * batch_size / (n_samples + 1))
    weight_scale = dataset.unscale_weights(_compute_mean_weight(backend))
    smoothed_cost = 0.0
    best_cost = math.inf
    n_no_improvement = 0
    # Until the centers have averaged enough rows, the smoothed cost mostly reflects the first batch.
    n_warmup_rows = min(n_samples, WARMUP_ROWS_PER_CLUSTER * config.n_clusters) - state.counts.sum() / weight_scale
    n_warmup_steps = max(2, n_warmup_rows // batch_size)
    progress.start_stage("Mini-batches", n_steps, "batch")
    converged = False
    for step in range(n_steps):
        progress.start_step()
        previous_centers = means.centers if threshold else None
        cost = _run_step(dataset, sampler.draw_batch(), weight_scale, means, state, config)
        is_within_tol = bool(threshold) and compute_sq_shift(means.centers, previous_centers, xp) <= threshold
        # Early batches have high costs. Decaying them slowly would look like continued improvement.
        smoothed_cost += (cost - smoothed_cost) * max(smoothing, min(1, 4 / (step + 3)))
        if smoothed_cost < best_cost * (1 - MIN_RELATIVE_GAIN * smoothing) or step < n_warmup_steps:
            best_cost = smoothed_cost
            n_no_improvement = 0
        else:
            n_no_improvement += 1
        progress.advance()
        converged = bool(step and (is_within_tol or n_no_improvement >= max_no_improvement))
        if progress.finish_step(get_snapshot) or converged:
            break
    progress.finish_stage()
    return converged


def _run_step(
    dataset: Dataset,
    batch: Backend,
    weight_scale: float,
    means: RunningMeans,
    state: MiniBatchState,
    config: MiniBatchConfig,
) -> float:
    """Update `means` and `state` with one batch, and return its cost before the update.

    `weight_scale` converts the weights of `batch` to the user's units.
    """
    cost, state.counts = means.update_from_batch(batch, state.counts, weight_scale)
    if isinstance(means, SphericalRunningMeans):
        state.mean_norms = means.mean_norms
    state.n_steps += 1
    state.n_rows_since_reassignment += batch.n_samples
    is_due = state.n_rows_since_reassignment >= REASSIGNMENT_INTERVAL * len(state.counts)
    if config.reassignment_ratio and (is_due or not state.counts.all()):
        state.n_rows_since_reassignment = 0
        _reassign_low_count_centers(dataset, batch, cost, means, state, config)
    return cost


def _reassign_low_count_centers(
    dataset: Dataset, batch: Backend, cost: float, means: RunningMeans, state: MiniBatchState, config: MiniBatchConfig
) -> None:
    """Move centers with a count below `reassignment_ratio` times the largest to random rows, at most half of the batch.

    The count of a center far from the others is first multiplied by a factor, because its removal would cost more.
    """
    counts = state.counts
    threshold = config.reassignment_ratio * counts.max()
    factors = np.ones(len(counts)) if state.count_factors is None else state.count_factors.copy()
    is_low = counts * factors < threshold
    if not (is_low.any() and _compute_mean_weight(batch)):  # under cosine, a batch may have only rows of zeros
        return
    if (is_candidate := is_low & (counts > 0)).any() and not is_low.all():
        factors[is_candidate] = _compute_count_factors(dataset, batch, cost, means.centers, is_candidate, ~is_low)
    state.count_factors = factors
    scores = counts * factors
    n_low = min(int(np.count_nonzero(scores < threshold)), batch.n_samples // 2, len(counts) - 1)
    if not n_low:
        return
    if batch.shards.is_remote:
        batch = draw_subsample(dataset, batch, n_low, config.rng).backend
    indices = sample_distinct_rows(batch, n_low, config.rng)
    reassigned, kept = np.split(np.argsort(scores, kind="stable"), [indices.shape[0]])
    means.replace_centers(batch.to_device_indices(np.sort(reassigned)), batch.get_scaled_rows(batch.all_rows, indices))
    # So that they are not reassigned again immediately.
    counts[reassigned] = max(counts[kept[n_low - len(reassigned) :]].min(), min(threshold, counts.max()))
    factors[reassigned] = 1


def _compute_count_factors(
    dataset: Dataset, batch: Backend, cost: float, centers: Array, is_candidate: Array, is_kept: Array
) -> Array:
    """Return a factor of at least 1 per candidate center, proportional to its squared distance to the kept centers.

    `cost` is the inertia of `batch`. The masks are (n_clusters,) NumPy arrays, and the result is a NumPy array.
    """
    candidates, kept = (
        batch.xp.take(centers, batch.to_device_indices(np.flatnonzero(mask)), axis=0)
        for mask in (is_candidate, is_kept)
    )
    queries = dataset.build_backend_for(dataset.unscale_centers(candidates), None, batch.working_memory // 2)
    sq_dist = to_numpy(compute_assignment_costs(queries, kept).costs).astype(np.float64)
    # The lower limit keeps the factors finite if every row of the batch equals its center.
    mean_cost = np.maximum(cost / (batch.n_samples * _compute_mean_weight(batch)), sq_dist * 2.0**-52)
    return np.maximum(1, sq_dist / make_safe_divisor(MIN_ISOLATION_RATIO * mean_cost, np))
