"""A complete k-means fit: initialize, run Lloyd's algorithm, keep the best run, and convert it to the user's units."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends import dispatch
from xpmeans._backends.base import Backend
from xpmeans._backends.metric import Metric
from xpmeans._backends.momentum import benefits_from_momentum
from xpmeans._backends.sharded import ShardedMatrix
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.missing_values import run_with_nan_policy
from xpmeans._execution.runner import run_task
from xpmeans._kmeans import restarts
from xpmeans._kmeans.assignment import create_assigner, create_single_pass_assigner
from xpmeans._kmeans.checkpoint import Checkpoint
from xpmeans._kmeans.context import FitContext, Initialization
from xpmeans._kmeans.finalize import Partition, finalize_labels, sort_clusters_by_weight
from xpmeans._kmeans.fit_config import InitSpec, KMeansConfig
from xpmeans._kmeans.fixed_centers import initialize_free_centers, register_fixed_centers
from xpmeans._kmeans.inference import allows_direct_kernels, predict_block_labels
from xpmeans._kmeans.initialization.coreset import Subsample
from xpmeans._kmeans.iteration import IterationStats, LloydResult, LloydState, run_lloyd
from xpmeans._kmeans.presets import EFFORT_PRESETS
from xpmeans._kmeans.size_constraints import SizeConstrainedAssigner
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._utils.progress import NO_LISTENER, Progress, StepListener
from xpmeans._validation.arrays import check_enough_rows, check_matrix, check_weights
from xpmeans._validation.parameters import RandomGenerator

MOMENTUM_START = 4  # a run that converges within a few iterations would only overshoot
HISTORY_DTYPE = np.dtype([("inertia", np.float64), ("shift", np.float64), ("moved", np.int64)])
EMPTY_HISTORY = np.empty(0, HISTORY_DTYPE)


@dataclass(frozen=True)
class Result:
    """The result of a fit. `centers` and `labels` have the input's array type and are on its device.

    `inertia`, `n_iter`, `converged`, `history` and `device` correspond to the attributes of `KMeans`. `n_empty` is the
    number of clusters with zero weight. `fell_back` is True if the requested device or its kernels were not usable.
    """

    centers: Array  # (n_clusters, n_features)
    labels: Array  # (n_samples,) int32: the exact nearest center of each row
    inertia: float
    n_iter: int
    converged: bool  # False if `max_iter` ended the run
    history: Array  # (n_iter,) NumPy records: inertia, squared center shift, number of reassigned rows
    n_empty: int  # positive only if there are fewer distinct rows than clusters
    device: str  # where the fit ran
    fell_back: bool


class RunResult(NamedTuple):
    """The result of one of the `n_init` runs, in scaled units."""

    lloyd: LloydResult
    partition: Partition

    @property
    def inertia(self) -> float:
        return self.partition.summary.inertia


def fit_kmeans(
    X: Array,
    config: KMeansConfig,
    sample_weight: Any = None,
    checkpoint_path: Any = None,
    listener: StepListener = NO_LISTENER,
) -> Result:
    """Cluster the validated matrix `X`. Clusters are sorted by weight unless `config.init` is an array."""
    check_enough_rows(X, config.n_clusters - config.n_fixed)
    if checkpoint_path is not None and (config.size_constraints or config.metric.p != 2):
        raise ValueError("checkpoint requires the Euclidean or cosine metric, and no min_size or max_size.")
    if checkpoint_path is not None and config.metric.omits_nan:
        raise ValueError("checkpoint is not supported with nan_policy='omit'.")
    if _is_small_lloyd_fit(X, config):
        config = config if config.effort == "plain" else replace(config, effort="plain")  # a sample saves no time
        is_observed = checkpoint_path is not None or listener.is_active or config.verbose
        if not is_observed and (result := _try_fit_directly(X, config, sample_weight)):
            return result

    def fit_with_metric(metric: Metric) -> Result:
        with closing(Progress(enabled=config.verbose, listener=listener)) as progress:
            metric_config = config if metric == config.metric else replace(config, metric=metric)
            task = partial(_fit_dataset, X, metric_config, checkpoint_path, progress)
            return run_task(task, X, sample_weight, config.n_clusters, config.resources, config.rng, metric)

    return run_with_nan_policy(fit_with_metric, config.metric, config.rng)


def _is_small_lloyd_fit(X: Array, config: KMeansConfig) -> bool:
    """Return whether the fit runs unconstrained Euclidean iterations from given centers, on a small host array."""
    return (
        config.init.is_array
        and allows_direct_kernels(config.resources, config.metric)
        and not (config.size_constraints or config.project_centers or config.n_fixed)
        and dispatch.is_direct_lloyd_faster(X, config.n_clusters)
    )


def _try_fit_directly(X: Array, config: KMeansConfig, sample_weight: Any) -> Result | None:
    """Fit without a backend or bounds. Return None for any input that needs the general code, or its error messages."""
    weights = None if sample_weight is None else to_numpy(check_weights(sample_weight, len(X)))
    centers = config.init.value
    centers = check_matrix(centers, "init") if isinstance(centers, list) else centers
    if type(centers) is not np.ndarray or centers.dtype.kind not in "fiu":
        return None
    if centers.shape != (config.n_clusters, X.shape[1]):
        return None
    fit = dispatch.try_run_lloyd_directly(X, weights, centers, config.max_iter, config.tol)
    if fit is None:
        return None
    history = np.empty(len(fit.history), HISTORY_DTYPE)
    history["inertia"], history["shift"], history["moved"] = fit.history.T
    return Result(fit.centers, fit.labels, fit.inertia, len(history), fit.converged, history, 0, "cpu", fell_back=False)


def _fit_dataset(X: Array, config: KMeansConfig, checkpoint_path: Any, progress: Progress, dataset: Dataset) -> Result:
    """Create the backend and fit, without a separate validation pass over `X` if possible."""
    # The scaling must cover the user's centers, so they are collected before the backend is created.
    user_centers = [
        get_user_centers(dataset, X, config.n_clusters, config.init, config.rng) for _ in range(config.n_init)
    ]
    initialize = EFFORT_PRESETS[config.effort]
    if config.fixed_centers is not None:
        initialize = partial(initialize_free_centers, register_fixed_centers(dataset, config.fixed_centers))
    if checkpoint_path is None and restarts.is_applicable(dataset, X, config):
        initialize, user_centers = restarts.initialize_from_best_restart, [None]
    task = partial(_fit_best_run, dataset, config, initialize, user_centers, checkpoint_path, progress)
    if config.size_constraints or config.n_fixed or checkpoint_path is not None:
        return task(dataset.build_backend())
    return dataset.run_without_scan(task)


def _fit_best_run(
    dataset: Dataset,
    config: KMeansConfig,
    initialize: Callable[[FitContext, Array | None], Initialization],
    user_centers: list[Array | None],
    checkpoint_path: Any,
    progress: Progress,
    backend: Backend,
) -> Result:
    """Do one run per item of `user_centers` (None: built-in seeding), and return the first with the lowest inertia."""
    context = FitContext(dataset, backend, config, progress)
    checkpoint = None if checkpoint_path is None else Checkpoint(checkpoint_path, backend, config, user_centers)
    runs: list[RunResult] = []

    def initialize_run(centers: Array | None) -> Initialization:
        return initialize(context, None if centers is None else dataset.scale_centers(centers))

    for run_index, centers in enumerate(user_centers):
        progress.prefix = f"Run {run_index + 1} of {len(user_centers)}: " if len(user_centers) > 1 else ""
        if checkpoint is None or config.effort == "fast":  # "fast" finishes within two passes
            runs.append(run_final_lloyd(context, initialize_run(centers)))
        else:
            if checkpoint.has_run(run_index):
                checkpoint.restore_rng(run_index)
            else:
                checkpoint.add_run(run_index, initialize_run(centers).centers)
            centers, state = checkpoint.load_run(run_index)
            runs.append(
                run_final_lloyd(context, Initialization(centers), state, partial(checkpoint.save_if_due, run_index))
            )
        runs = [select_best_run(*runs)]  # frees the other run's labels
        if progress.listener.has_stopped_fit:
            break
    lloyd, partition = runs.pop()
    if not config.init.is_array:
        partition = sort_clusters_by_weight(backend, partition, dataset.round_centers, config.n_fixed)
    result = build_run_result(dataset, lloyd, partition, is_size_constrained=config.size_constraints is not None)
    if config.n_fixed:
        result = replace(result, n_empty=int(partition.summary.is_empty[config.n_fixed :].sum()))
    if checkpoint:
        checkpoint.delete()
    return result


def select_best_run(*runs: RunResult) -> RunResult:
    """Return the first of `runs` with the lowest inertia."""
    return min(runs, key=lambda run: run.inertia)


def run_final_lloyd(
    context: FitContext,
    initialization: Initialization,
    resume_state: LloydState | None = None,
    on_state: Callable[[LloydState], None] | None = None,
) -> RunResult:
    """Run the Lloyd iterations that `history_` reports, then label all rows. See `run_lloyd` for the last arguments."""
    config = context.config
    dataset = context.dataset
    progress = context.progress
    project = config.project_centers and partial(config.project_centers, dataset)
    sample = None if config.size_constraints or project else initialization.sample
    sample_assigner = initialization.sample_assigner if sample else None
    backend, cost_scale = sample = sample or Subsample(context.backend, 1.0)
    cost_scale **= min(1, 2 / backend.p)  # for p > 2, a total cost is a p/2-norm and not a sum
    max_iter = min(initialization.max_n_iter or config.max_iter, config.max_iter)

    def report_iteration(stats: IterationStats) -> None:
        progress.advance(inertia=dataset.unscale_costs([stats.inertia * cost_scale])[0], moved=int(stats.n_reassigned))

    def scale_history(result: LloydResult) -> list[IterationStats]:
        return [stats._replace(inertia=stats.inertia * cost_scale) for stats in result.history]

    def report_step(result: LloydResult) -> bool:
        should_stop = progress.finish_step(
            lambda: build_snapshot(dataset, result.centers, result.converged, scale_history(result))
        )
        if not (should_stop or result.converged or len(result.history) == max_iter):
            progress.start_step()
        return should_stop

    progress.start_stage("Iterating", max_iter, "it")
    progress.start_step()
    assigner = (
        SizeConstrainedAssigner(backend, config.n_clusters, config.size_constraints)
        if config.size_constraints
        else sample_assigner or create_assigner(config.algorithm, backend, config.n_clusters, max_iter)
    )
    plan_retry = None if config.size_constraints else initialization.plan_retry
    # `run_lloyd` receives the only reference to the initial centers, so that it can free them.
    pending_centers = [initialization.centers]
    del initialization
    if project:  # so that the history starts from feasible centers
        pending_centers = [run_lloyd(backend, assigner, *pending_centers, max_iter=1, tol=0, project=project).centers]
    progress.advance(len(resume_state.history) if resume_state else 0)
    use_momentum = config.allows_momentum and benefits_from_momentum(backend, config.n_clusters)
    result = run_lloyd(
        backend,
        assigner,
        pending_centers.pop(),
        max_iter=max_iter,
        tol=config.tol,
        project=project,
        n_fixed=config.n_fixed,
        momentum_start=MOMENTUM_START if use_momentum else None,
        on_iteration=report_iteration if progress.enabled else None,
        resume_state=resume_state,
        on_state=on_state,
        should_stop=report_step if progress.listener.is_active else None,
    )
    progress.finish_stage()
    history = scale_history(result)
    if backend is not context.backend or sample_assigner:
        assigner = create_single_pass_assigner(context.backend)
    del sample_assigner  # it may hold a copy of the centers
    if progress.listener.has_stopped_run or progress.listener.has_stopped_fit:
        plan_retry = None
    result = result if plan_retry else result._replace(labels=None)
    partition = finalize_labels(context.backend, assigner, result.centers, dataset.round_centers, config.n_fixed)
    run = RunResult(result._replace(labels=None, history=history), partition)
    retry = plan_retry(sample, result, partition) if plan_retry else None
    return select_best_run(run, run_final_lloyd(context, retry)) if retry else run


def get_user_centers(
    dataset: Dataset, X: Array, n_clusters: int, init: InitSpec, rng: RandomGenerator | None
) -> Array | None:
    """Return the validated centers of an array or callable `init`, in the user's units; None for built-in seeding."""
    if init.is_builtin:
        return None
    if init.is_array:
        return dataset.check_centers(init.value, "init")
    if isinstance(X, np.ndarray):
        X = X.view()
        X.flags.writeable = False
    X = X.matrix if isinstance(X, SparseView) else X.source if isinstance(X, ShardedMatrix) else X
    return dataset.check_centers(init.value(X, n_clusters, random_state=rng), "The result of init")


def build_run_result(
    dataset: Dataset, lloyd: LloydResult, partition: Partition, *, is_size_constrained: bool = False
) -> Result:
    """Convert a Lloyd run and its final partition to the user's units and array type."""
    history = _export_history(dataset, lloyd.history)
    centers = partition.unrounded_centers
    # Lazy labels get their own copy of the centers: they may be computed after the user modifies the model's.
    predict = partial(
        predict_block_labels,
        centers=dataset.unscale_centers(centers),
        resources=dataset.plan.requested_resources,
        metric=dataset.metric,
    )
    if is_size_constrained:
        labels = dataset.to_input_namespace(partition.labels)
    else:
        labels = dataset.export_fitted_labels(partition.labels, predict)
    summary = partition.summary
    return build_result(dataset, centers, labels, summary.inertia, summary.n_empty, lloyd.converged, history)


def build_snapshot(
    dataset: Dataset, centers: Array, converged: bool = False, history: Sequence[IterationStats] = ()
) -> Result:
    """Return the state of a fit in progress: `centers` is in scaled units, and there are no labels."""
    return build_result(dataset, centers, None, math.nan, 0, converged, _export_history(dataset, history))


def _export_history(dataset: Dataset, entries: Sequence[IterationStats]) -> Array:
    """Return the records of `history_`, in the user's units."""
    if not entries:
        return EMPTY_HISTORY
    history = np.empty(len(entries), HISTORY_DTYPE)
    inertias, sq_shifts, reassigned_counts = zip(*entries, strict=True)
    history["moved"] = [int(count) for count in reassigned_counts]
    history["inertia"] = dataset.unscale_costs(inertias)
    history["shift"] = dataset.unscale_sq_distances(sq_shifts)
    return history


def build_result(
    dataset: Dataset,
    centers: Array,
    labels: Array,
    inertia: float,
    n_empty: int = 0,
    converged: bool = True,
    history: Array = EMPTY_HISTORY,
) -> Result:
    """Build a `Result`. `centers` and `inertia` are in scaled units; the other arguments are already converted."""
    return Result(
        centers=dataset.to_input_namespace(dataset.unscale_centers(centers)),
        labels=labels,
        inertia=float(dataset.unscale_costs([inertia])[0]),
        n_iter=len(history),
        converged=converged,
        history=history,
        n_empty=n_empty,
        device=dataset.device_name,
        fell_back=dataset.plan.fallback_reporter.has_occurred,
    )
