"""The initialization and local search of each `effort`. Budgets depend on the data's shape, never on elapsed time.

A preset takes the context and the initial centers in scaled units, or None to seed with the method in `config.init`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from xpmeans._backends.base import Backend
from xpmeans._kmeans.context import MAX_SEQUENTIAL_SEEDING_WORK, FitContext, Initialization
from xpmeans._kmeans.fast_search import initialize_fast
from xpmeans._kmeans.fit_config import Effort, InitKind
from xpmeans._kmeans.initialization.coreset import AssignmentCosts, compute_assignment_costs, limit_sample_size
from xpmeans._kmeans.iteration import LloydResult
from xpmeans._kmeans.local_search.neighborhoods import is_large_problem
from xpmeans._kmeans.local_search.random_swap import choose_swap_sample_size, choose_trial_count
from xpmeans._utils.array_api import Array

MAX_PROPORTIONAL_CORESET_VALUES = 2**23  # up to this size, a coreset grows with n_samples
MIN_ROWS_FOR_MOMENTUM = 2**10  # with fewer, extrapolating the centers takes as long as assigning the rows


class SearchBudget(NamedTuple):
    """The amount of local search for one effort."""

    coreset_rows_per_center: int
    n_split_merge_rounds: int  # before scaling to the data's shape
    n_iter_per_round: int
    swap_factor: float  # multiplies the default number of swap trials
    swap_factor_in_k_sweep: float
    # Stop after Hartigan's method if it leaves more of the variance: with overlapping clusters a search gains little.
    max_unexplained_variance: float = 1.0
    approximates_large_problems: bool = False  # by over-relaxation and neighborhoods


def initialize_plain(context: FitContext, centers: Array | None) -> Initialization:
    """Seed the centers, without a local search."""
    return Initialization(_seed_greedily(context, context.config.init.kind) if centers is None else centers)


def _seed_greedily(context: FitContext, method: InitKind) -> Array:
    """Return centers from greedy k-means++ or random rows, chosen from a coreset or subsample if the data is large."""
    backend = context.backend
    k = context.n_clusters
    size = max(64 * k, 2**14)
    if method == "random":
        if backend.n_samples * backend.values_per_row > MAX_SEQUENTIAL_SEEDING_WORK:
            backend = context.draw_subsample(backend, size).backend
    elif backend.n_samples * k * backend.n_features > MAX_SEQUENTIAL_SEEDING_WORK and backend.n_samples >= 3 * size:
        backend = _draw_coreset(context, *context.init_from_subsample(method), size)
    return context.seed_centers(context.dataset.materialize(backend), method, greedy=True)


def initialize_with_local_search(budget: SearchBudget, context: FitContext, centers: Array | None) -> Initialization:
    """Run split-merge and random swap within `budget`, on a coreset if there are many rows."""
    backend = context.backend
    k = context.n_clusters
    n_samples = backend.n_samples
    method = context.config.init.kind
    if k == 1:
        return Initialization(_seed_greedily(context, "random") if centers is None else centers)
    if (optimal_centers := context.optimal_centers) is not None:
        return Initialization(optimal_centers)
    proportional_size = min(n_samples // 32, MAX_PROPORTIONAL_CORESET_VALUES // backend.values_per_row)
    size = limit_sample_size(
        max(budget.coreset_rows_per_center * max(k, 32), proportional_size), k, backend.values_per_row
    )
    uses_coreset = n_samples >= 3 * size
    if centers is None and backend.is_sparse:
        subset = _draw_coreset(context, *context.init_from_subsample(method), size) if uses_coreset else backend
        if hartigan := context.init_with_hartigan(subset, method, n_extra_centers=3 * k):
            if hartigan.unexplained_variance_ratio > budget.max_unexplained_variance:
                return Initialization(hartigan.centers)
            centers = hartigan.centers
    if not backend.shards.is_remote:  # the final run needs the cache, and it spares the search two kernels
        backend.cache_rows(k, context.config.max_iter)
    assignment = None
    if centers is None:
        centers, assignment = context.init_from_subsample(method)
    backend = (
        _draw_coreset(context, centers, assignment, size) if uses_coreset else context.dataset.materialize(backend)
    )
    del assignment  # frees two arrays of length n_samples
    n_swap_rows = choose_swap_sample_size(backend.n_samples, backend.n_features, k)
    swap_factor = budget.swap_factor_in_k_sweep if context.is_k_sweep else budget.swap_factor
    relative_cost = context.dataset.get_relative_swap_cost(backend)
    n_trials = choose_trial_count(n_swap_rows, backend.n_features, k, n_samples, swap_factor, relative_cost)
    if n_swap_rows == backend.n_samples and n_trials >= 4 * k:  # enough trials to fix every misplaced center
        return Initialization(context.run_random_swap(backend, centers, n_trials))

    # With a relatively small coreset or many centers, a round is cheap compared with the final Lloyd run.
    n_rounds = budget.n_split_merge_rounds * min(4, max(n_samples // backend.n_samples, 3 if k >= 128 else 1))
    n_iter = budget.n_iter_per_round
    if backend.cost_model.is_dominated_by_centers(k):
        n_rounds = budget.n_split_merge_rounds + 1
        n_iter //= 2
    first_run_factor = 4.0 if uses_coreset else 2.0  # the length of the first run, relative to a later one
    if budget.approximates_large_problems and is_large_problem(backend, k):
        assigner = context.create_neighborhood_assigner(backend, centers)
        run_iterations = context.create_lloyd_runner(backend, 1, assigner, over_relax=True)  # bounds would not prune
        n_iter //= 2
    else:
        use_momentum = backend.p == 2 and not backend.is_sparse and backend.n_samples >= MIN_ROWS_FOR_MOMENTUM
        run_iterations = context.create_lloyd_runner(backend, 4 * n_rounds * n_iter, use_momentum=use_momentum)
        if use_momentum:  # it reaches a lower inertia in half of the iterations
            n_iter = 2 * n_iter // 3
            first_run_factor *= 0.75
    pending = [run_iterations(centers, int(first_run_factor * n_iter))]
    del centers  # the search gets the only reference to its start, and frees it

    def refine(proposal: Array) -> LloydResult:
        proposals = [proposal]
        del proposal  # likewise
        return run_iterations(proposals.pop(), n_iter)

    best = context.run_split_merge(backend, pending.pop(), n_rounds, refine)
    # Without a swap kernel, even tiny data gets few trials. They pay off through the Hartigan moves that precede them.
    if n_trials < (1 if relative_cost > 1 and n_swap_rows == n_samples else k):
        return Initialization(best.centers)
    # Swaps may overfit a small sample, so their result is evaluated on all rows of the search.
    subset = backend
    if n_swap_rows != backend.n_samples:
        subset = context.draw_coreset(compute_assignment_costs(backend, best.centers), n_swap_rows)
    candidate = run_iterations(context.run_random_swap(subset, best.centers, n_trials), n_iter)
    return Initialization((candidate if candidate.inertia < best.inertia else best).centers)


def _draw_coreset(context: FitContext, centers: Array, assignment: AssignmentCosts | None, size: int) -> Backend:
    """Draw a coreset of all rows for `centers`, reusing their `assignment` if it has been computed."""
    return context.draw_coreset(assignment or compute_assignment_costs(context.backend, centers), size)


REFINED_BUDGET = SearchBudget(
    coreset_rows_per_center=256,
    n_split_merge_rounds=2,
    n_iter_per_round=6,
    swap_factor=1,
    swap_factor_in_k_sweep=0.25,
    max_unexplained_variance=0.6,
    approximates_large_problems=True,
)
THOROUGH_BUDGET = SearchBudget(
    coreset_rows_per_center=1024,
    n_split_merge_rounds=20,
    n_iter_per_round=16,
    swap_factor=100,
    swap_factor_in_k_sweep=100,
)
EFFORT_PRESETS: dict[Effort, Callable[[FitContext, Array | None], Initialization]] = {
    "fast": initialize_fast,
    "plain": initialize_plain,
    "refined": partial(initialize_with_local_search, REFINED_BUDGET),
    "thorough": partial(initialize_with_local_search, THOROUGH_BUDGET),
}
