"""The seeding, local search and iterations of each `effort`, for a batch of problems.

Budgets depend only on the padded size, `n_clusters` and `n_features`, and all problems use the same random draws. A
problem's result therefore does not depend on its batch, or on its index.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xpmeans._backends.problem_batch import ClusterCosts, LloydOptions, LloydRuns, ProblemBatch, SeedingOptions
from xpmeans._kmeans.fit_config import Effort, KMeansConfig
from xpmeans._kmeans.initialization.tails import MIN_TAIL_COST_RATIO, MIN_TAIL_INERTIA_FRACTION
from xpmeans._kmeans.local_search.random_swap import choose_swap_sample_size, choose_trial_count
from xpmeans._utils.array_api import Array, make_safe_divisor
from xpmeans._validation.parameters import RandomGenerator

STEP_SIZE = 1.9  # over-relaxation, which about halves the number of iterations
SEEDING_ROWS_PER_CENTER = 8
SAMPLE_ROWS_PER_CENTER = 32
MIN_SAMPLE_SIZE = 512
N_ITER_PER_ROUND = 6
N_SAMPLE_ITER = 4
N_FAST_ITER = 6  # on all rows; "fast" then has about the inertia of 25 plain iterations from random rows
MAX_LOW_DIM_FEATURES = 32
MIN_MERGED_INERTIA_FRACTION = 0.3  # the excess cost that indicates merged groups, even without distant rows
MAX_RETRIES = 8
MIN_RETRY_GAIN = 0.02  # as a fraction of the inertia; a retry that gains less is the problem's last one


class SearchBudget(NamedTuple):
    """The amount of local search for one effort."""

    n_relocation_rounds: int
    swap_factor: float  # multiplies the number of swap trials of a default `KMeans` fit
    n_swap_runs: int  # each but the first starts by relocating centers, even if that raises the inertia
    min_trials_per_cluster: int  # with fewer swap trials, the relocation rounds run before them


SEARCH_BUDGETS = {"refined": SearchBudget(6, 0.25, 1, 2), "thorough": SearchBudget(40, 1, 12, 4)}


class SearchOptions(NamedTuple):
    """The parameters of a search, named as in `KMeans`."""

    effort: Effort
    by_distance: bool  # whether `init` is "k-means++", and not "random"
    n_init: int
    max_iter: int
    tol: float
    seed: int
    is_weighted: bool  # a uniform subsample could then miss the rows that matter

    @classmethod
    def from_config(cls, config: KMeansConfig, *, is_weighted: bool) -> SearchOptions:
        """Return the options for `config`, with a seed from its generator."""
        seed = 0 if config.rng is None else draw_seed(config.rng)
        by_distance = config.init.kind != "random"
        return cls(config.effort, by_distance, config.n_init, config.max_iter, config.tol, seed, is_weighted)


def draw_seed(rng: RandomGenerator) -> int:
    """Draw a value for `SearchOptions.seed`."""
    return int(rng.random() * 2**53)


def select_by_problem[T: tuple[Array, ...]](mask: Array, if_true: T, if_false: T) -> T:
    """Return the named tuple of arrays that has the entries of `if_true` for the problems in `mask`."""
    return type(if_true)(
        *(
            np.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, old)
            for new, old in zip(if_true, if_false, strict=True)
        )
    )


def _count_misplaced_centers(costs: ClusterCosts, counts: Array) -> Array:
    """Return how many centers of each problem to relocate for distant rows: 0, unless those rows cost much.

    It is the number of clusters whose cost exceeds that of typical rows by more than the removal of a center would add.
    """
    inertia = costs.costs.sum(axis=1)
    mean_costs = inertia / make_safe_divisor(costs.weights.sum(axis=1), np)
    excess_costs = costs.costs - costs.weights * mean_costs[:, None]
    is_valid = np.arange(costs.costs.shape[1]) < counts[:, None]
    is_costly = excess_costs > 2 * np.where(is_valid, costs.removal_costs, np.inf).min(axis=1, keepdims=True)
    has_tail = costs.max_sq_dist > MIN_TAIL_COST_RATIO * mean_costs
    min_excess = np.where(has_tail, MIN_TAIL_INERTIA_FRACTION, MIN_MERGED_INERTIA_FRACTION) * inertia
    return np.minimum(is_costly.sum(axis=1), counts // 2) * ((excess_costs * is_costly).sum(axis=1) > min_excess)


class BatchSearch:
    """Finds centers for the problems of `batch`, of which problem `p` has `counts[p]` of up to `n_clusters`."""

    def __init__(self, batch: ProblemBatch, counts: Array, n_clusters: int, options: SearchOptions) -> None:
        self._batch = batch
        self._counts = counts
        self._n_clusters = n_clusters
        self._options = options
        self._rng = np.random.default_rng(options.seed)

    def run_from_centers(self, centers: Array) -> LloydRuns:
        """Run Lloyd's algorithm from `centers`; under "fast", a few over-relaxed iterations."""
        return self._batch.run_lloyd(centers, self._counts, self._get_lloyd_options())

    def _get_lloyd_options(self) -> LloydOptions:
        """Return the options of the final iterations."""
        options = LloydOptions(self._options.max_iter, float(self._options.tol))
        if self._options.effort == "fast":
            n_iter = min(options.max_iter, N_FAST_ITER + (self._batch.n_features <= MAX_LOW_DIM_FEATURES))
            options = LloydOptions(n_iter, options.tol, STEP_SIZE)
        return options

    def run_restarts(self) -> tuple[LloydRuns, Array]:
        """Do `n_init` runs. Return each problem's first with the lowest inertia, and where its iterations started."""
        best_starts = self._initialize_centers()
        best = self.run_from_centers(best_starts)
        if self._options.n_init > 1:
            best_inertia = self._assign_labels(best.centers).costs.sum(axis=1)
            for _ in range(self._options.n_init - 1):
                starts = self._initialize_centers()
                runs = self.run_from_centers(starts)
                inertia = self._assign_labels(runs.centers).costs.sum(axis=1)
                is_better = inertia < best_inertia
                best = select_by_problem(is_better, runs, best)
                best_starts = np.where(is_better[:, None, None], starts, best_starts)
                best_inertia = np.minimum(inertia, best_inertia)
        return best, best_starts

    def retry_for_distant_rows(self, runs: LloydRuns, costs: ClusterCosts) -> LloydRuns | None:
        """Relocate centers in the problems whose `costs` reveal rows that the samples of "fast" missed.

        Return the better runs, or None if no problem needs a retry, in which case the batch's labels are unchanged.
        """
        n_relocations = _count_misplaced_centers(costs, self._counts)
        if not n_relocations.any():
            return None
        for _ in range(MAX_RETRIES):
            counts = self._counts * (n_relocations > 0)  # the other problems are skipped
            options = self._options._replace(effort="refined", seed=draw_seed(self._rng))
            search = BatchSearch(self._batch, counts, self._n_clusters, options)
            starts = search._relocate_centers(self._batch, runs.centers, costs, n_relocations)
            new_runs = self._batch.run_lloyd(starts, counts, self._get_lloyd_options())
            new_costs = search._assign_labels(new_runs.centers)
            inertia = costs.costs.sum(axis=1)
            gains = np.where(counts > 0, inertia - new_costs.costs.sum(axis=1), 0)
            runs, costs = select_by_problem(gains > 0, new_runs, runs), select_by_problem(gains > 0, new_costs, costs)
            n_relocations = _count_misplaced_centers(costs, self._counts) * (gains > MIN_RETRY_GAIN * inertia)
            if not n_relocations.any():
                break
        return runs

    def _initialize_centers(self) -> Array:
        """Return the centers from which the final iterations start."""
        effort = self._options.effort
        if effort == "plain" or self._n_clusters == 1:
            return self._seed_centers(self._batch)
        return self._initialize_fast() if effort == "fast" else self._run_local_search(SEARCH_BUDGETS[effort])

    def _initialize_fast(self) -> Array:
        """Seed on a subsample, and iterate on larger ones."""
        k = self._n_clusters
        sample_size = max(SAMPLE_ROWS_PER_CENTER * k, MIN_SAMPLE_SIZE)
        centers = self._seed_centers(self._draw_subsample(max(SEEDING_ROWS_PER_CENTER * k, MIN_SAMPLE_SIZE // 2)))
        if k < 8 or self._batch.n_features > MAX_LOW_DIM_FEATURES:
            # Greedy seeding seldom misplaces a center here. Each iteration has a new sample, because in many dimensions
            # a row's own term in a mean keeps it in that cluster.
            for _ in range(2 if 2 * sample_size <= self._batch.padded_size or k >= 8 else 0):
                centers = self._iterate(self._draw_subsample(sample_size), centers, 1)
            return centers
        sample = self._draw_subsample(sample_size)
        centers = self._iterate(sample, centers, N_SAMPLE_ITER)
        centers = self._relocate_centers(sample, centers, sample.assign_labels(centers, self._counts), k // 4)
        return self._iterate(sample, centers, N_SAMPLE_ITER)

    def _run_local_search(self, budget: SearchBudget) -> Array:
        """Run rounds of relocation, then swap trials. Small problems need only the trials, if the batch has them."""
        batch = self._batch
        k = self._n_clusters
        size = batch.padded_size
        n_trials = 0
        if batch.has_swap_trials and choose_swap_sample_size(size, batch.n_features, k) == size:
            n_trials = max(1, choose_trial_count(size, batch.n_features, k, size, budget.swap_factor, 1))
        centers = self._seed_centers(batch)
        if n_trials < budget.min_trials_per_cluster * k:
            n_rounds = budget.n_relocation_rounds * (1 if n_trials else 2)

            def relocate_and_iterate(centers: Array, costs: ClusterCosts, progress: float) -> Array:
                return self._iterate(batch, self._relocate_centers(batch, centers, costs, k / 5 * (1 - progress) ** 2))

            centers = self._keep_improvements(self._iterate(batch, centers), n_rounds, relocate_and_iterate)
        if not n_trials:
            return centers

        def relocate_and_swap(centers: Array, costs: ClusterCosts, _: float) -> Array:
            count = 1 + self._rng.random() ** 2 * k
            return self._run_swap_trials(self._relocate_centers(batch, centers, costs, count), n_trials)

        return self._keep_improvements(
            self._run_swap_trials(centers, n_trials), budget.n_swap_runs - 1, relocate_and_swap
        )

    def _keep_improvements(
        self, centers: Array, n_rounds: int, propose: Callable[[Array, ClusterCosts, float], Array]
    ) -> Array:
        """Call `propose(centers, costs, fraction of the rounds done)`. Each problem keeps what lowers its inertia."""
        if not n_rounds:
            return centers
        costs = self._assign_labels(centers)
        for round_index in range(n_rounds):
            proposal = propose(centers, costs, round_index / n_rounds)
            proposal_costs = self._assign_labels(proposal)
            is_better = proposal_costs.costs.sum(axis=1) < costs.costs.sum(axis=1)
            centers = np.where(is_better[:, None, None], proposal, centers)
            costs = select_by_problem(is_better, proposal_costs, costs)
        return centers

    def _assign_labels(self, centers: Array) -> ClusterCosts:
        return self._batch.assign_labels(centers, self._counts)

    def _run_swap_trials(self, centers: Array, n_trials: int) -> Array:
        batch = self._batch
        means = batch.run_swap_trials(centers, self._counts, self._rng.random((n_trials, 2)))
        if not batch.rows.is_cosine:
            return means
        norms = np.linalg.norm(means, axis=2, keepdims=True) / batch.scales[:, None, None]
        return np.divide(means, norms, out=centers.copy(), where=norms > 0)

    def _draw_subsample(self, size: int) -> ProblemBatch:
        """Return a stratified sample of `size` rows of each problem, or all rows if those are not many more."""
        batch = self._batch
        if 2 * size > batch.padded_size or self._options.is_weighted:
            return batch
        quantiles = (np.arange(size) + self._rng.random(size)) / size
        sizes = batch.rows.sizes[:, None]
        return batch.select_rows(np.minimum((quantiles * sizes).astype(np.intp), sizes - 1))

    def _iterate(self, batch: ProblemBatch, centers: Array, n_iter: int = N_ITER_PER_ROUND) -> Array:
        options = LloydOptions(min(n_iter, self._options.max_iter), 0.0, STEP_SIZE)
        return batch.run_lloyd(centers, self._counts, options).centers

    def _seed_centers(self, batch: ProblemBatch) -> Array:
        centers = np.zeros((batch.n_problems, self._n_clusters, batch.n_features))
        return self._replace_centers(batch, centers, np.zeros_like(self._counts), by_distance=self._options.by_distance)

    def _relocate_centers(self, batch: ProblemBatch, centers: Array, costs: ClusterCosts, count: Array) -> Array:
        """Replace `count` centers of each problem by greedy k-means++, mostly those that cost least to remove."""
        is_valid = np.arange(self._n_clusters) < self._counts[:, None]
        scores = costs.removal_costs * self._rng.uniform(0.5, 1, self._n_clusters)
        order = np.argsort(np.where(is_valid, -scores, np.inf), axis=1, kind="stable")
        centers = centers[np.arange(batch.n_problems)[:, None], order]
        kept_counts = np.maximum(self._counts - np.maximum(1, count).astype(np.intp), np.minimum(self._counts, 1))
        return self._replace_centers(batch, centers, kept_counts, by_distance=True)

    def _replace_centers(self, batch: ProblemBatch, centers: Array, kept_counts: Array, *, by_distance: bool) -> Array:
        """Return `centers` with new seeds from `kept_counts` on."""
        k = self._n_clusters
        is_high_dim = self._options.effort == "fast" and batch.n_features > MAX_LOW_DIM_FEATURES
        draws = self._rng.random((k, (4 if is_high_dim or k < 32 else 8) if by_distance else 1))
        options = SeedingOptions(draws, by_distance, excludes_own_cost=batch is not self._batch or is_high_dim)
        seeds = batch.get_scaled_rows(batch.choose_seeds(centers, kept_counts, self._counts, options))
        return np.where((np.arange(k) < kept_counts[:, None])[:, :, None], centers, seeds)
