"""The search for the free centers of a fit whose first centers are fixed.

Seeding is k-means++ that continues from the fixed centers. If many centers are free, an ordinary fast search replaces
it, and the fixed centers displace some of its result. The local search is breathing k-means (Fritzke, 2020): add
centers where the cost is high, iterate, and remove as many free centers of low utility. Unlike a split or a swap, an
added center can take rows from a fixed cluster without moving its center.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._execution.dataset import Dataset
from xpmeans._kmeans.assignment import create_assigner
from xpmeans._kmeans.cluster_stats import summarize_clusters
from xpmeans._kmeans.context import FitContext, Initialization
from xpmeans._kmeans.fast_search import initialize_fast
from xpmeans._kmeans.fit_config import Effort, InitSpec, KMeansConfig
from xpmeans._kmeans.initialization import coreset, sampling
from xpmeans._kmeans.initialization.coreset import Subsample, compute_assignment_costs
from xpmeans._kmeans.initialization.kmeans_plusplus import compute_joint_gains
from xpmeans._kmeans.iteration import run_lloyd
from xpmeans._kmeans.local_search.neighborhoods import is_large_problem
from xpmeans._kmeans.local_search.over_relaxation import OverRelaxedAssigner
from xpmeans._kmeans.local_search.split_merge import MergeQueue, compute_removal_costs
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.centers import check_given_centers

N_LOCAL_TRIALS = 4  # candidate rows for each new center
SEEDING_GROWTH_RATE = 0.25  # the size of a batch of seeds, relative to the number of earlier seeds
N_FAST_FINAL_ITERATIONS = 8
N_FAST_FINAL_ITERATIONS_IF_LARGE = 2
DISPLACEMENT_ROWS_PER_CENTER = 32
MIN_FREE_ROUND_GAIN = 0.1  # per added center, as a fraction of the mean cluster cost
MAX_FREE_ROUNDS = 16
MAX_CHEAP_PASS_WORK = 2**22  # rows x clusters x features up to which the search gets `CHEAP_ROUND_FACTOR` more rounds
CHEAP_ROUND_FACTOR = 3
IMMOVABLE_WEIGHT = 2.0**60  # with this weight, Ward's distance is the cost of a merge that does not move the center


class SearchBudget(NamedTuple):
    """The amount of search for one effort."""

    rows_per_center: int
    n_rounds: int
    n_iter_per_run: int


SEARCH_BUDGETS: dict[Effort, SearchBudget] = {
    "fast": SearchBudget(rows_per_center=128, n_rounds=1, n_iter_per_run=2),
    "plain": SearchBudget(rows_per_center=64, n_rounds=0, n_iter_per_run=0),
    "refined": SearchBudget(rows_per_center=256, n_rounds=4, n_iter_per_run=5),
    "thorough": SearchBudget(rows_per_center=1024, n_rounds=40, n_iter_per_run=12),
}


class Solution(NamedTuple):
    """Centers after Lloyd iterations on the rows of the search."""

    centers: Array  # (n_centers, n_features), the fixed ones first
    labels: Array  # (n_rows,)
    weights: Array  # (n_centers,) NumPy
    inertia: float


def add_fixed_centers(config: KMeansConfig, fixed_centers: Any, n_features: int) -> KMeansConfig:
    """Validate the parameter `fixed_centers`, and return `config` with them. Its `init` then gives all centers."""
    if fixed_centers is None or getattr(fixed_centers, "shape", None) == (0, n_features):
        return config
    fixed = to_numpy(check_given_centers(fixed_centers, "fixed_centers", config.metric))
    n_free = config.n_clusters - len(fixed)
    if n_free < 0:
        raise ValueError(f"fixed_centers has {len(fixed)} rows, but n_clusters={config.n_clusters} must include them.")
    if fixed.shape[1] != n_features:
        raise ValueError(f"fixed_centers has {fixed.shape[1]} features, but X has {n_features}.")

    def complete_centers(value: Any) -> Array:
        centers = to_numpy(check_given_centers(value, "init", config.metric))
        if centers.shape not in ((n_free, n_features), (config.n_clusters, n_features)):
            raise ValueError(
                f"init has shape {centers.shape}; with fixed_centers, it must have {n_features} columns, and "
                f"{n_free} rows for the free clusters or {config.n_clusters} rows for all."
            )
        return np.concatenate([fixed, centers[len(centers) - n_free :]])

    init = config.init
    if init.is_array:
        init = InitSpec("array", complete_centers(init.value))
    elif not init.is_builtin:
        seed = init.value
        init = InitSpec("callable", lambda X, _, **kw: complete_centers(seed(X, n_free, **kw)) if n_free else fixed)
    return replace(config, init=init, fixed_centers=fixed)


def register_fixed_centers(dataset: Dataset, fixed_centers: Array) -> Array:
    """Round `fixed_centers` to the result's dtype, include them in the scaling, and return them on the device."""
    if dataset.result_dtype == dataset.compute_device.xp.float32:
        if not np.isfinite(rounded := fixed_centers.astype(np.float32)).all():
            raise ValueError(f"fixed_centers reach {abs(fixed_centers).max():g}, too large for the float32 result.")
        fixed_centers = rounded
    return dataset.check_second_matrix(fixed_centers, "fixed_centers")


def initialize_free_centers(fixed_centers: Array, context: FitContext, centers: Array | None) -> Initialization:
    """The effort preset of a fit with `fixed_centers`, which are a result of `register_fixed_centers`."""
    config = context.config
    backend = context.backend
    xp = backend.xp
    budget = SEARCH_BUDGETS[config.effort]
    # `scale_centers` would normalize them again under cosine, and change their last digits.
    fixed = xp.astype(fixed_centers, backend.compute_dtype) * backend.scaling.scale
    n_free = config.n_clusters - config.n_fixed
    if not n_free:
        return Initialization(fixed)
    if centers is not None:
        centers = xp.concat([fixed, centers[config.n_fixed :, :]])
        if config.effort == "plain":
            return Initialization(centers)
    size = coreset.limit_sample_size(
        budget.rows_per_center * max(config.n_clusters, 32), config.n_clusters, backend.values_per_row
    )
    has_many_free = is_large_problem(backend, n_free) and backend.n_samples >= config.n_clusters
    if centers is None and has_many_free and config.init.kind == "k-means++" and budget.n_rounds:
        centers = _displace_free_centers(context, fixed)
    sample = _draw_sample(context, fixed if centers is None else centers, size)
    if centers is None:
        centers = _seed_free_centers(context, sample.backend, fixed)
        if budget.n_rounds > 1 and backend.n_samples >= 3 * size:  # only now do the costs reveal small distant groups
            sample = _draw_sample(context, centers, size)
    labels = None
    if budget.n_rounds and not config.init.is_array:
        centers, labels, _, _ = _search_free_centers(context, sample.backend, centers, budget)
    if config.effort != "fast":
        return Initialization(centers)
    is_large = is_large_problem(sample.backend, config.n_clusters)
    n_iter = N_FAST_FINAL_ITERATIONS_IF_LARGE if is_large else N_FAST_FINAL_ITERATIONS
    assigner = context.create_neighborhood_assigner(sample.backend, centers, labels)
    return Initialization(centers, sample, n_iter, assigner and OverRelaxedAssigner(assigner))


def _displace_free_centers(context: FitContext, fixed: Array) -> Array:
    """Search without constraints, add the `fixed` centers, and remove as many of the others."""
    unconstrained = initialize_fast(replace(context, config=replace(context.config, fixed_centers=None)), None)
    assert unconstrained.sample is not None
    sample = context.draw_subsample(unconstrained.sample.backend, DISPLACEMENT_ROWS_PER_CENTER * context.n_clusters)
    centers = context.backend.xp.concat([fixed, unconstrained.centers])
    return _remove_surplus_centers(context, sample.backend, _refine_centers(context, sample.backend, 1, centers, None))[
        0
    ]


def _refine_centers(
    context: FitContext, backend: Backend, n_iter: int, centers: Array, labels: Array | None
) -> Solution:
    """Run `n_iter` iterations from `centers`. The rows' approximate `labels` speed up a large problem."""
    config = context.config
    assigner = context.create_neighborhood_assigner(backend, centers, labels)
    assigner = assigner or create_assigner(config.algorithm, backend, centers.shape[0], n_iter)
    result = run_lloyd(backend, assigner, centers, max_iter=min(n_iter, config.max_iter), tol=0, n_fixed=config.n_fixed)
    summary = summarize_clusters(backend, result.centers, result.labels)
    return Solution(result.centers, result.labels, summary.weights, summary.inertia)


def _draw_sample(context: FitContext, centers: Array, size: int) -> Subsample:
    """Return a coreset of about `size` rows for `centers`, or all rows if they are not many more."""
    if context.backend.n_samples < 3 * size:
        return Subsample(context.dataset.materialize(context.backend), 1.0)
    return coreset.draw_coreset(context.dataset, compute_assignment_costs(context.backend, centers), size, context.rng)


def _seed_free_centers(context: FitContext, backend: Backend, fixed: Array) -> Array:
    """Return `fixed`, followed by rows of `backend` that the method in `config.init` selects."""
    config = context.config
    n_free = config.n_clusters - config.n_fixed
    xp = backend.xp
    if config.init.kind == "random":
        free_context = replace(context, config=replace(config, n_clusters=n_free, fixed_centers=None))
        return xp.concat([fixed, free_context.seed_centers(backend, "random")])
    batches = [fixed]
    costs = None
    n_seeds = 0
    while n_seeds < n_free:
        new_costs = compute_assignment_costs(backend, batches[-1]).costs
        costs = new_costs if costs is None else xp.minimum(costs, new_costs)
        count = min(n_free - n_seeds, max(1, int(SEEDING_GROWTH_RATE * n_seeds)))
        batches.append(_select_rows_by_gain(context, backend, costs, count, N_LOCAL_TRIALS * count))
        n_seeds += batches[-1].shape[0]
    return xp.concat(batches)


def _select_rows_by_gain(context: FitContext, backend: Backend, costs: Array, count: int, n_candidates: int) -> Array:
    """Sample `n_candidates` rows by their `costs`, and return the `count` (or fewer) that would lower them most.

    If all costs are zero, return copies of one row, whose clusters stay empty.
    """
    xp = backend.xp
    indices = sampling.sample_distinct(backend, costs, n_candidates, context.rng)
    if not indices.shape[0]:
        indices = backend.to_device_indices(np.zeros(count, int))
    elif indices.shape[0] > count:
        gains = compute_joint_gains(backend, costs, indices)
        indices = xp.sort(xp.take(indices, xp.argsort(-gains, stable=True)[:count]))
    return backend.get_scaled_rows(backend.all_rows, indices)


def _search_free_centers(context: FitContext, backend: Backend, centers: Array, budget: SearchBudget) -> Solution:
    """Return the best result of the rounds in `budget`, and of up to `MAX_FREE_ROUNDS` rounds with a large gain."""
    config = context.config
    refine_centers = partial(_refine_centers, context, backend, budget.n_iter_per_run)
    n_free = config.n_clusters - config.n_fixed
    is_cheap = backend.n_samples * config.n_clusters * backend.values_per_row <= MAX_CHEAP_PASS_WORK
    n_rounds = budget.n_rounds * (CHEAP_ROUND_FACTOR if is_cheap else 1)
    n_free_rounds = MAX_FREE_ROUNDS
    count = max_count = max(min(n_free, 4), math.ceil(n_free / 8))
    n_min_candidates = config.n_clusters // 2  # so that a cluster of twice the mean cost has a candidate
    best = refine_centers(centers, None)
    context.progress.start_stage("Relocating", n_rounds, "round")
    while n_rounds and best.inertia:
        costs = compute_assignment_costs(backend, best.centers, best.labels).costs
        added = _select_rows_by_gain(context, backend, costs, count, max(N_LOCAL_TRIALS * count, n_min_candidates))
        enlarged = refine_centers(backend.xp.concat([best.centers, added]), best.labels)
        candidate = refine_centers(*_remove_surplus_centers(context, backend, enlarged))
        if n_free_rounds and candidate.inertia < best.inertia * (1 - MIN_FREE_ROUND_GAIN * count / config.n_clusters):
            n_free_rounds -= 1
        else:
            n_rounds -= 1
            context.progress.advance()
        if candidate.inertia < best.inertia:
            best = candidate
        else:
            count = count // 2 or max_count
    context.progress.finish_stage()
    return best


def _remove_surplus_centers(context: FitContext, backend: Backend, solution: Solution) -> tuple[Array, Array]:
    """Merge the free clusters with the lowest removal costs into their neighbors, to leave `n_clusters`.

    Return the remaining centers, and the labels of the rows.
    """
    xp = backend.xp
    label_map = np.arange(len(solution.weights))
    n_fixed = context.config.n_fixed
    centers = solution.centers
    weights = solution.weights.astype(np.float64)
    weights[:n_fixed] = IMMOVABLE_WEIGHT
    while n_surplus := centers.shape[0] - context.n_clusters:
        costs, targets = compute_removal_costs(context.dataset, backend, centers, weights, context.rng)
        queue = MergeQueue(costs, targets)
        queue.locked.update(range(n_fixed))
        # If the cheap centers are neighbors, the next pass removes more of them, instead of this one a useful center.
        max_cost = math.nextafter(2 * np.sort(costs[n_fixed:])[n_surplus - 1], math.inf)
        while len(queue.relocations) < n_surplus and queue.try_relocate(0, max_cost):
            pass
        removed = list(queue.relocations)
        np.add.at(weights, targets[removed], weights[removed])
        kept = np.delete(np.arange(len(weights)), removed)
        new_labels = np.searchsorted(kept, np.arange(len(weights)))
        new_labels[removed] = new_labels[targets[removed]]
        label_map = new_labels[label_map]
        centers = xp.take(centers, backend.to_device_indices(kept), axis=0)
        weights = weights[kept]
    return centers, xp.take(xp.asarray(label_map.astype(np.int32), device=backend.device), solution.labels)
