"""The search of `effort="fast"`: a few iterations on a uniform sample, and a retry if it missed distant rows."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from xpmeans._backends.base import Backend
from xpmeans._backends.dispatch import kernels_detect_invalid_rows
from xpmeans._execution.host_samples import HostSampler
from xpmeans._kmeans.assignment import Assigner, create_assigner
from xpmeans._kmeans.context import FitContext, Initialization, LloydRunner
from xpmeans._kmeans.finalize import Partition
from xpmeans._kmeans.hierarchical import fit_hierarchically
from xpmeans._kmeans.initialization import coreset
from xpmeans._kmeans.initialization.coreset import AssignmentCosts, Subsample, compute_assignment_costs
from xpmeans._kmeans.initialization.tails import has_unexplained_cost
from xpmeans._kmeans.iteration import LloydResult
from xpmeans._kmeans.local_search.neighborhoods import is_large_problem
from xpmeans._kmeans.local_search.over_relaxation import OverRelaxedAssigner
from xpmeans._kmeans.local_search.split_merge import propose_split_merge
from xpmeans._utils.array_api import Array, move_array, sum_segments

ROWS_PER_CENTER = 256
FINE_ROWS_PER_CENTER = 32
MAX_ITERATIONS = 16
# Divided by the values of at least 256 centers. Iterations are cheap for a product quantizer, and converge slowly.
CODEBOOK_ITERATION_BUDGET = 160 * 256
MAX_NEGLIGIBLE_ITERATIONS = 8
MAX_SUBSET_ITERATIONS = 4
MAX_SPLIT_MERGE_ROUNDS = 16
N_ITER_PER_ROUND = 2
GAIN_FACTOR = 1.5  # below that of `run_split_merge`, because no proposal is rejected
MAX_HOST_WORK = 2**26  # multiply-adds of an iteration that a CPU finishes before a GPU has synchronized a few times
MAX_CACHED_VALUES = 2**25  # of a sample; a pass over more is limited by the memory bandwidth
MIN_WARM_START_CLUSTER_SIZE = 8  # in the sample
MAX_RETRY_INERTIA_RATIO = 0.9  # a retry that gains less than this is the last one


class SearchResult(NamedTuple):
    """The centers from which the final iterations start."""

    centers: Array
    has_groups: bool  # whether the search found well-separated groups of rows


def initialize_fast(context: FitContext, centers: Array | None) -> Initialization:
    """Find centers on a sample, which the final run also uses. Explicit centers are not relocated."""
    sample = context.draw_subsample(context.backend, _choose_sample_size(context))
    if context.config.init.is_array:
        return _initialize_warm_start(context, sample, centers)
    backend = sample.backend
    n_iter = _choose_iteration_count(context, backend)
    if centers is None and is_large_problem(backend, context.n_clusters):
        centers, has_groups = _search_hierarchically(context, backend)
    else:
        centers, has_groups = _search_subset(context, backend, centers, n_iter)
    # A row that does not meet its own group's center would pull another one far away.
    assigner = context.create_neighborhood_assigner(backend, centers, start_from_pivots=not has_groups)
    return _plan_final_run(context, centers, sample, n_iter, assigner, math.inf)


def _choose_sample_size(context: FitContext) -> int:
    """Return the number of rows to train on. With few clusters, it is as many as take negligible time."""
    return max(ROWS_PER_CENTER * context.n_clusters, min(2**13, 2**20 // context.backend.n_features))


def _choose_iteration_count(context: FitContext, sample: Backend) -> int:
    """Return the number of iterations on `sample`, which is at least 2."""
    n_features = sample.n_features
    # Iterations are negligible next to labeling many more rows, or to the overhead of a small fit.
    n_negligible = max(
        2 * context.backend.n_samples // sample.n_samples,
        sample.cost_model.negligible_work // (sample.n_samples * context.n_clusters * (n_features + 4)),
    )
    n_for_codebook = CODEBOOK_ITERATION_BUDGET // (n_features * max(context.n_clusters, 256))
    return min(MAX_ITERATIONS, max(min(n_negligible, MAX_NEGLIGIBLE_ITERATIONS), n_for_codebook))


def _plan_final_run(
    context: FitContext,
    centers: Array,
    sample: Subsample,
    n_iter: int,
    assigner: Assigner | None,
    previous_inertia: float | None,
) -> Initialization:
    """Return the input of an over-relaxed final run. Unless `previous_inertia` is None, it may be retried."""
    backend = sample.backend
    if is_large_problem(backend, context.n_clusters) and backend.n_samples * backend.n_features > MAX_CACHED_VALUES:
        n_iter -= 1  # reading the rows takes most of a pass, and a large part of the fit
    if assigner or not backend.is_asynchronous:  # a GPU gains more from queuing the plain iterations
        exact_assigner = partial(create_assigner, context.config.algorithm, backend, context.n_clusters, n_iter)
        assigner = OverRelaxedAssigner(assigner or exact_assigner())
    plan_retry = None if previous_inertia is None else partial(_plan_retry, context, previous_inertia)
    return Initialization(centers, sample, n_iter, assigner, plan_retry)


def _validate_if_small(context: FitContext, backend: Backend) -> None:
    """Validate the rows of a sample that is about to be labeled, unless its kernels do that."""
    if not kernels_detect_invalid_rows(backend.X, context.n_clusters):
        context.dataset.validate_sample(backend)


def _search_subset(context: FitContext, sample: Backend, centers: Array | None, n_iter: int) -> SearchResult:
    """Seed unless there are `centers`, iterate and relocate misplaced centers, all on a part of `sample`."""
    k = context.n_clusters
    _validate_if_small(context, sample)
    size = max(sample.n_samples // min(n_iter + 1, 5), 8 * k, 2**10)
    if size * k * sample.n_features <= MAX_HOST_WORK and HostSampler.is_applicable(context.dataset, sample):
        context = replace(context, dataset=HostSampler(context.dataset), backend=sample)
    subset = context.draw_subsample(sample, size).backend
    _validate_if_small(context, subset)
    if centers is None:
        centers = context.seed_centers(context.draw_subsample(subset, 8 * k).backend, context.config.init.kind)
    has_groups = False
    if k > 1:
        n_iter = min(n_iter, MAX_SUBSET_ITERATIONS)
        run_iterations = context.create_lloyd_runner(subset, n_iter)
        current = run_iterations(move_array(centers, subset.xp, subset.device), n_iter)
        centers, has_groups = _relocate_centers(context, subset, current, -(-k // 3), run_iterations)
    return SearchResult(move_array(centers, sample.xp, sample.device), has_groups)


def _search_hierarchically(context: FitContext, sample: Backend) -> SearchResult:
    """Fit the hierarchy to a part of `sample`. Unless it is homogeneous, also relocate centers across its borders."""
    k = context.n_clusters
    subset = context.draw_subsample(sample, max(min(FINE_ROWS_PER_CENTER * k, sample.n_samples // 2), 8 * k)).backend
    current, is_homogeneous = fit_hierarchically(context, subset)
    if is_homogeneous:
        return SearchResult(current.centers, has_groups=False)
    assigner = context.create_neighborhood_assigner(subset, current.centers, current.labels)
    current = context.create_lloyd_runner(subset, 1, assigner)(current.centers, 1)
    # Further iterations follow only if there are separated groups, which the hierarchy may have scattered.
    return _relocate_centers(context, subset, current, k // 8, context.create_lloyd_runner(subset, N_ITER_PER_ROUND))


def _relocate_centers(
    context: FitContext, backend: Backend, current: LloydResult, max_relocations: int, run_iterations: LloydRunner
) -> SearchResult:
    """Do a split-merge step, and repeat it while it separates distinct groups of rows."""
    for round_index in range(MAX_SPLIT_MERGE_ROUNDS):
        centers, stats = propose_split_merge(
            context.dataset, backend, current, max_relocations, context.rng, GAIN_FACTOR
        )
        if not stats.separates_groups:
            return SearchResult(centers, has_groups=round_index > 0)
        del current
        current = run_iterations(centers, N_ITER_PER_ROUND)
    return SearchResult(current.centers, has_groups=True)


def _initialize_warm_start(context: FitContext, sample: Subsample, centers: Array) -> Initialization:
    """Iterate from explicit `centers`. If the `sample` underrepresents one of their clusters, use a coreset instead."""
    k = context.n_clusters
    backend = sample.backend
    _validate_if_small(context, backend)
    current = context.create_lloyd_runner(backend, 1)(centers, 1)  # the first step may be too long to over-relax
    is_complete = backend.n_samples == context.backend.n_samples
    if not is_complete and backend.xp.any(
        sum_segments(None, current.labels, k, backend.xp) < MIN_WARM_START_CLUSTER_SIZE
    ):
        sample = _draw_coreset(context, compute_assignment_costs(context.backend, centers))
        backend = sample.backend
        current = context.create_lloyd_runner(backend, 1)(centers, 1)
    n_iter = _choose_iteration_count(context, backend)
    assigner = context.create_neighborhood_assigner(backend, current.centers, current.labels)
    return _plan_final_run(context, current.centers, sample, n_iter, assigner, None)


def _draw_coreset(context: FitContext, assignment: AssignmentCosts) -> Subsample:
    """Draw a coreset as large as the uniform sample. Return all rows if they are not many more."""
    backend = context.backend
    size = coreset.limit_sample_size(_choose_sample_size(context), context.n_clusters, backend.values_per_row)
    if 3 * size > 2 * backend.n_samples:
        return Subsample(context.dataset.materialize(backend), 1.0)
    return coreset.draw_coreset(context.dataset, assignment, size, context.rng)


def _plan_retry(
    context: FitContext, previous_inertia: float, sample: Subsample, result: LloydResult, partition: Partition
) -> Initialization | None:
    """If the labeling of all rows reveals distant rows, relocate centers on a coreset, which includes those rows."""
    summary = partition.summary
    is_complete = sample.backend.n_samples == context.backend.n_samples
    if (
        context.n_clusters == 1
        or not 0 < summary.inertia < MAX_RETRY_INERTIA_RATIO * previous_inertia
        or not has_unexplained_cost(sample, partition.centers, result.labels, summary, is_complete=is_complete)
    ):
        return None
    centers = partition.centers
    sample = _draw_coreset(context, compute_assignment_costs(context.backend, centers, partition.labels))
    backend = sample.backend
    assigner = context.create_neighborhood_assigner(backend, centers)
    run_iterations = context.create_lloyd_runner(backend, 4 * N_ITER_PER_ROUND, assigner)
    initial = run_iterations(centers, 1)
    best = context.run_split_merge(
        backend, initial, 1, lambda proposal: run_iterations(proposal, N_ITER_PER_ROUND), has_distant_rows=True
    )
    n_iter = _choose_iteration_count(context, backend)
    return _plan_final_run(context, best.centers, sample, n_iter, assigner, summary.inertia)
