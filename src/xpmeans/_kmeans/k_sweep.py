"""Fits for a sequence of values of n_clusters, each warm-started from the centers of the adjacent ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xpmeans._execution.dataset import Dataset
from xpmeans._execution.missing_values import run_with_nan_policy
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.assignment import create_single_pass_assigner
from xpmeans._kmeans.context import FitContext, Initialization
from xpmeans._kmeans.finalize import Partition, finalize_labels, sort_clusters_by_weight
from xpmeans._kmeans.fit_config import KMeansConfig
from xpmeans._kmeans.fitting import Result, RunResult, build_run_result, run_final_lloyd, select_best_run
from xpmeans._kmeans.local_search.split_merge import compute_removal_costs
from xpmeans._kmeans.local_search.splits import split_clusters
from xpmeans._kmeans.presets import EFFORT_PRESETS
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._utils.progress import Progress
from xpmeans._validation.arrays import check_enough_rows

N_TRIAL_ITERATIONS = 4  # within which a warm start from a larger k must beat the current result
MIN_SPLIT_SAMPLE_SIZE = 2**15  # rows of sharded data on which the splits are chosen
MIN_RELATIVE_GAIN = 1e-4  # a smaller gain indicates the same local minimum, slightly further converged


def sweep_k(
    X: Array, ks: Sequence[int], config: KMeansConfig, progress: Progress, sample_weight: Any = None
) -> list[Result]:
    """Return a result for each of the ascending `ks`, which replace `config.n_clusters`. Inertia never increases."""
    check_enough_rows(X, ks[-1])

    def sweep_dataset(dataset: Dataset) -> list[Result]:
        backend = dataset.build_backend()
        no_progress = Progress(enabled=False)
        # k = 1 has its own generator and initializes no other k, so that the others do not depend on its presence.
        configs = (
            replace(config, n_clusters=k, metric=dataset.metric, rng=config.rng if k > 1 else np.random.default_rng(0))
            for k in ks
        )
        contexts = [FitContext(dataset, backend, k_config, no_progress, is_k_sweep=True) for k_config in configs]
        progress.start_stage("Fitting", len(ks), "fit")
        runs = _fit_ascending(contexts, progress.advance)
        progress.finish_stage()
        progress.start_stage("Improving", len(ks) - 1, "fit")
        for i in reversed(range(len(ks) - 1)):
            runs[i] = _improve_from_larger_k(contexts[i], runs[i], runs[i + 1])
            progress.advance()
        progress.finish_stage()
        for i in range(1, len(ks)):
            runs[i] = _enforce_monotonic_inertia(contexts[i], runs[i], runs[i - 1])
        return [
            build_run_result(dataset, run.lloyd, sort_clusters_by_weight(backend, run.partition, dataset.round_centers))
            for run in runs
        ]

    run_sweep = partial(run_task, sweep_dataset, X, sample_weight, ks[-1], config.resources, config.rng)
    return run_with_nan_policy(run_sweep, config.metric, config.rng)


def _fit_ascending(contexts: list[FitContext], on_fit: Callable[[], None]) -> list[RunResult]:
    """Fit each k. One of its `n_init` runs splits the clusters of the previous k, if that is at least half as large."""
    runs: list[RunResult] = []
    for context in contexts:
        initialize = EFFORT_PRESETS[context.config.effort]
        initial_centers: list[Array | None] = [None] * context.config.n_init
        if runs and context.n_clusters > 2 and 2 * runs[-1].partition.centers.shape[0] >= context.n_clusters:
            initial_centers[0] = _init_by_splitting(context, runs[-1].partition)
        candidates = (run_final_lloyd(context, initialize(context, centers)) for centers in initial_centers)
        runs.append(min(candidates, key=lambda run: run.inertia))
        on_fit()
    return runs


def _init_by_splitting(context: FitContext, smaller: Partition) -> Array:
    """Return `n_clusters` centers, by splitting the clusters of `smaller` that have the largest gains."""
    backend = context.backend
    k = smaller.centers.shape[0]
    if backend.shards.is_remote:
        backend = context.draw_subsample(backend, max(256 * k, MIN_SPLIT_SAMPLE_SIZE)).backend
    labels = (
        smaller.labels if backend is context.backend else create_single_pass_assigner(backend).assign(smaller.centers)
    )
    splits = split_clusters(backend, smaller.centers, labels, context.rng)
    parents, unsplit = np.split(np.argsort(-to_numpy(splits.gains), kind="stable"), [context.n_clusters - k])
    indices = backend.to_device_indices(np.concatenate([parents, k + parents, 2 * k + unsplit]))
    return backend.xp.take(backend.xp.concat([splits.child_centers, smaller.centers]), indices, axis=0)


def _improve_from_larger_k(context: FitContext, run: RunResult, larger: RunResult) -> RunResult:
    """Try to improve `run` by starting from the centers of `larger` without those of the lowest removal cost."""
    backend = context.backend
    centers = larger.partition.centers
    if context.n_clusters == 1 or 2 * context.n_clusters < centers.shape[0]:
        return run
    weights = larger.partition.summary.weights
    costs, merge_targets = compute_removal_costs(context.dataset, backend, centers, weights, context.rng)
    order = np.argsort(costs, kind="stable")
    ranks = np.argsort(order)
    is_merge_target = np.isin(order, merge_targets[ranks < ranks[merge_targets]])  # of a cheaper center: removed last
    kept_indices = np.sort(order[np.argsort(is_merge_target, kind="stable")][-context.n_clusters :])
    centers = backend.xp.take(centers, backend.to_device_indices(kept_indices), axis=0)
    trial = context.create_lloyd_runner(backend, N_TRIAL_ITERATIONS)(centers, N_TRIAL_ITERATIONS)
    if not trial.inertia < run.inertia * (1 - MIN_RELATIVE_GAIN):
        return run
    return select_best_run(run, _run_from_centers(context, trial.centers))


def _enforce_monotonic_inertia(context: FitContext, run: RunResult, smaller: RunResult) -> RunResult:
    """If `run` is worse than `smaller`, replace it by `smaller` with extra centers on the farthest rows."""
    if run.inertia <= smaller.inertia:
        return run
    backend = context.backend
    centers = smaller.partition.unrounded_centers
    repeated_centers = backend.xp.take(centers, backend.arange(context.n_clusters) % centers.shape[0], axis=0)
    padded = finalize_labels(
        backend, create_single_pass_assigner(backend), repeated_centers, context.dataset.round_centers
    )
    refined = _run_from_centers(context, padded.centers)
    return select_best_run(refined, refined._replace(partition=padded))


def _run_from_centers(context: FitContext, centers: Array) -> RunResult:
    """Do a final Lloyd run from `centers`, without a local search."""
    n_iter = N_TRIAL_ITERATIONS if context.config.effort == "fast" else None
    return run_final_lloyd(context, Initialization(centers, max_n_iter=n_iter))
