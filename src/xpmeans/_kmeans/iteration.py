"""The Lloyd loop that all algorithms share: assign, update, relocate empty clusters, test for convergence."""

from collections.abc import Callable
from typing import NamedTuple, SupportsInt

from xpmeans._backends.base import Backend
from xpmeans._backends.iteration_runner import MomentumState
from xpmeans._backends.types import CenterUpdate
from xpmeans._kmeans.assignment import Assigner, ChunkwiseAssigner
from xpmeans._kmeans.center_update import (
    CenterProjection,
    apply_projection,
    create_cluster_stats,
    restore_fixed_centers,
)
from xpmeans._kmeans.cluster_stats import ClusterStats
from xpmeans._kmeans.empty_clusters import relocate_empty_clusters
from xpmeans._utils.array_api import Array


class IterationStats(NamedTuple):
    """One entry of the history, in scaled units."""

    inertia: float  # of the iteration's labels, against the centers before the update
    sq_shift: float  # summed over the centers
    n_reassigned: SupportsInt  # may be a device scalar, read only on demand


class LloydResult(NamedTuple):
    """The result of `run_lloyd`, in scaled units."""

    centers: Array  # (n_clusters, n_features)
    labels: Array  # (n_samples,) from which `centers` were computed
    inertia: float  # of `labels` against `centers`
    history: list[IterationStats]
    converged: bool


class LloydState(NamedTuple):
    """The state after an iteration, from which a run resumes with bitwise identical results."""

    previous_centers: Array  # that produced the iteration's labels
    cluster_stats: tuple[Array, Array]  # `ClusterStats.state`
    centers: Array
    history: list[IterationStats]
    sq_shift_threshold: float


def run_lloyd(
    backend: Backend,
    assigner: Assigner,
    centers: Array,
    *,
    max_iter: int,
    tol: float,
    project: CenterProjection | None = None,
    n_fixed: int = 0,
    momentum_start: int | None = None,
    on_iteration: Callable[[IterationStats], None] | None = None,
    resume_state: LloydState | None = None,
    on_state: Callable[[LloydState], None] | None = None,
    should_stop: Callable[[LloydResult], bool] | None = None,
) -> LloydResult:
    """Run Lloyd iterations until the summed squared center shift is at most `tol` times the mean feature variance.

    `project` is applied after every center update. `on_state` receives a value for `resume_state` after each
    iteration that the host synchronizes with, unless it is the last one or relocated an empty cluster.
    `should_stop` receives the result so far after every iteration, so a GPU then queues none ahead.
    The first `n_fixed` centers do not move; the result's `inertia` is then only a lower bound.

    Momentum builds up from the means of iteration `momentum_start`, counted from 1: rows are then assigned to
    extrapolated centers. If that raises the inertia, the iteration is repeated from the previous means.
    The tested shift is still that of one Lloyd update.
    """
    n_clusters = centers.shape[0]
    stats: ClusterStats | None = None
    labels: Array = None
    history: list[IterationStats] = []
    threshold = 0.0
    previous_means: Array | None = None  # set while momentum applies
    n_plain_iter = min(momentum_start or max_iter, max_iter)
    if resume_state:
        centers = resume_state.centers
        history = list(resume_state.history)
        threshold = resume_state.sq_shift_threshold
        stats = create_cluster_stats(backend, assigner.assign(resume_state.previous_centers), n_clusters)
        stats.state = resume_state.cluster_stats
        if len(history) >= n_plain_iter:
            update = stats.compute_centers(resume_state.previous_centers)
            previous_means = restore_fixed_centers(backend, update, resume_state.previous_centers, n_fixed).centers

    def run_iteration(centers: Array) -> tuple[CenterUpdate, SupportsInt]:
        nonlocal stats, labels
        if stats is None:
            labels = assigner.assign(centers)
            stats = create_cluster_stats(backend, labels, n_clusters, n_fixed)
            return stats.compute_centers(centers), backend.n_samples
        labels, n_reassigned = stats.assign_and_update(assigner, centers)
        return stats.compute_centers(centers), n_reassigned

    def record_iteration(entry: IterationStats) -> None:
        history.append(entry)
        if on_iteration:
            on_iteration(entry)

    # Other assigners and center updates synchronize with the host in every iteration.
    can_queue = isinstance(assigner, ChunkwiseAssigner) and not (project or n_fixed or backend.scaling.is_cosine)
    runner = backend.create_iteration_runner(n_clusters) if can_queue else None
    while True:
        needs_threshold = tol > 0 and not history
        if runner is None:
            update, n_reassigned = run_iteration(centers)
            assert stats is not None
        else:
            momentum = None if previous_means is None else MomentumState(previous_means, history[-1].inertia)
            n_remaining = (n_plain_iter if momentum is None else max_iter) - len(history)
            max_count = 1 if needs_threshold or should_stop else max(1, n_remaining)
            queued = runner.run_iterations(run_iteration, centers, max_count, threshold, momentum)
            *earlier_iterations, (update, n_reassigned) = zip(queued.updates, queued.reassigned_counts, strict=True)
            for earlier_update, earlier_count in earlier_iterations:
                record_iteration(IterationStats(earlier_update.inertia, earlier_update.sq_shift, earlier_count))
            assert stats is not None
            centers = queued.previous_centers
            previous_means = None if momentum is None else queued.previous_means
            update = stats.recompute_stale_clusters(update, centers)
        inertia = update.inertia
        if previous_means is not None and inertia > history[-1].inertia and backend.xp.any(centers != previous_means):
            centers, previous_means = previous_means, None
            continue
        if needs_threshold:
            threshold = tol * stats.compute_mean_variance(update)
        has_relocated = bool(update.n_empty) and relocate_empty_clusters(backend, stats, centers, labels, n_fixed)
        if has_relocated:
            del update  # frees its centers
            update = stats.compute_centers(centers)
        if project is not None:
            update = apply_projection(backend, update, centers, stats.labels, project)
        if n_fixed:
            update = restore_fixed_centers(backend, update, centers, n_fixed)
        record_iteration(IterationStats(inertia, update.sq_shift, n_reassigned))
        converged = update.sq_shift <= threshold
        is_last = converged or len(history) == max_iter
        if is_last or should_stop:
            result = LloydResult(update.centers, stats.labels, update.updated_inertia, history, converged)
            if (should_stop and should_stop(result)) or is_last:
                return result
        next_centers = update.centers
        if previous_means is not None and not has_relocated:
            next_centers = backend.extrapolate_centers(update.centers, previous_means, centers)
        if on_state and not has_relocated:
            on_state(LloydState(centers, stats.state, next_centers, history, threshold))
        centers = next_centers
        previous_means = update.centers if len(history) >= n_plain_iter else None
