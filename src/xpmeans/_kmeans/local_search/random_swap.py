"""Fine-grained local search: swap one center at a time for a row, and refine with Hartigan's method.

This is Fränti's random swap (Journal of Big Data 2018) with non-uniform sampling. Centers with a low removal cost and
rows with a high cost are more likely to be chosen, as in Lattanzi and Sohler (ICML 2019).
"""

import math
from collections.abc import Callable
from typing import Any

from xpmeans._backends.base import Backend
from xpmeans._backends.types import SwapResult
from xpmeans._kmeans.assignment import assign_nearest
from xpmeans._kmeans.cluster_stats import summarize_clusters
from xpmeans._kmeans.initialization import sampling
from xpmeans._utils.array_api import Array
from xpmeans._validation.parameters import RandomGenerator

# A round is the trials between two updates of the sampling weights.
TRIALS_PER_INITIAL_ROUND = 8
MIN_TRIALS_PER_ROUND = 32
MAX_FAILED_TRIALS_PER_CENTER = 8
MAX_WORK_PER_ROUND = 2**25  # Ctrl-C takes effect only between rounds
MAX_COPIED_VALUES = 2**19  # the copy of the rows does not count toward `working_memory`


def choose_swap_sample_size(n_rows: int, n_features: int, n_clusters: int) -> int:
    """Return how many of `n_rows` to search on: all, a sample, or 0 if the search would overfit the sample."""
    max_rows = MAX_COPIED_VALUES // n_features
    if n_rows <= min(max_rows, 2**13):
        return n_rows
    sample_size = min(max_rows, 2**12)
    return sample_size if sample_size >= 128 * n_clusters else 0


def _estimate_trial_work(n_rows: int, n_features: int, n_clusters: int) -> float:
    """Return the work of one trial, in approximate nanoseconds of the CPU kernel."""
    return n_rows * (16 + n_features * (1 + n_clusters / 20))


def choose_trial_count(
    n_rows: int, n_features: int, n_clusters: int, n_samples: int, budget_factor: float, relative_cost: float
) -> int:
    """Return how many trials on `n_rows` rows are within the budget of a fit of `n_samples` rows.

    `relative_cost` is the backend's time per trial relative to the CPU kernel's.
    """
    if not n_rows:
        return 0
    trial_work = _estimate_trial_work(n_rows, n_features, n_clusters) * relative_cost
    if n_rows == n_samples:
        work_budget = n_clusters * (160_000 + n_samples * (2 + n_features / 16))
        return int(budget_factor * min(8 + 16 * n_clusters, work_budget / trial_work))
    # On a sample, the budget is a few passes over all rows, and the initial refinement costs as much as ten trials.
    work_budget = budget_factor * n_clusters * n_samples * (1 + n_features / 16)
    return int(min(budget_factor * 4 * n_clusters, work_budget / trial_work - 10))


def run_random_swap(
    backend: Backend, centers: Array, n_trials: int, rng: RandomGenerator, on_trials: Callable[[int], Any]
) -> Array:
    """Return the best centers found in `n_trials` trials. A stalled search restarts with some centers replaced."""
    xp = backend.xp
    n_clusters = centers.shape[0]
    best_centers = centers
    best_inertia = math.inf
    while True:
        result, n_trials = _search_until_stalled(backend, centers, n_trials, rng, on_trials)
        if n_trials <= 0 and best_inertia == math.inf:
            return result.centers
        inertia = summarize_clusters(backend, result.centers, result.labels).inertia
        if inertia < best_inertia:
            best_centers = result.centers
            best_inertia = inertia
        if n_trials <= 0 or not inertia:
            return best_centers
        n_replaced = 1 + int(rng.random() ** 2 * n_clusters)
        row_indices = sampling.sample_weighted(backend, result.row_costs, rng.random(n_replaced))
        kept_indices = backend.to_device_indices(rng.permutation(n_clusters)[row_indices.shape[0] :])
        kept_centers = xp.take(best_centers, kept_indices, axis=0)
        centers = xp.concat([kept_centers, backend.get_scaled_rows(backend.all_rows, row_indices)])


def _search_until_stalled(
    backend: Backend, centers: Array, n_trials: int, rng: RandomGenerator, on_trials: Callable[[int], Any]
) -> tuple[SwapResult, int]:
    """Run rounds of trials until too many fail in a row. Return the result and the number of remaining trials."""
    xp = backend.xp
    n_clusters = centers.shape[0]
    no_indices = backend.arange(0)
    result = backend.local_search.run_swap_trials(assign_nearest(backend, centers), n_clusters, no_indices, no_indices)
    n_failed = 0
    # The short initial rounds fix misplaced centers, and are not counted while they succeed. Later rounds sample by
    # distance instead of squared distance, so that dense regions are also tried.
    n_free_rounds = n_clusters
    exponent = 1.0
    max_round_size = math.ceil(
        MAX_WORK_PER_ROUND / _estimate_trial_work(backend.n_samples, backend.n_features, n_clusters)
    )
    while n_trials > 0 and n_failed < MAX_FAILED_TRIALS_PER_CENTER * n_clusters:
        is_initial_round = exponent == 1
        round_size = TRIALS_PER_INITIAL_ROUND if is_initial_round else max(MIN_TRIALS_PER_ROUND, n_failed // 2)
        round_size = min(n_trials, max_round_size, round_size)
        scores = result.row_costs**exponent * (1.0 if backend.weights is None else backend.weights ** (1 - exponent))
        added_rows = sampling.sample_weighted(backend, scores, rng.random(round_size))
        if not added_rows.shape[0]:
            return result, 0
        ranks = backend.to_device_indices((rng.random(round_size) ** (4 * exponent) * n_clusters).astype(int))
        removed_centers = xp.take(xp.argsort(result.removal_costs), ranks)
        previous = result
        result = backend.local_search.run_swap_trials(previous.labels, n_clusters, removed_centers, added_rows)
        if (
            is_initial_round
            and n_free_rounds
            and xp.sum(result.row_costs) < xp.sum(previous.row_costs) * (1 - 0.5 / n_clusters)
        ):
            n_free_rounds -= 1
            continue
        on_trials(round_size)
        n_trials -= round_size
        exponent = 0.5
        n_failed = n_failed + round_size if xp.all(result.labels == previous.labels) else 0
    return result, n_trials
