"""The state of one fit, and the seeding and local search steps that the `effort` presets combine."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from xpmeans._backends.base import Backend
from xpmeans._backends.types import HartiganResult
from xpmeans._execution.dataset import Dataset
from xpmeans._kmeans.assignment import Assigner, assign_nearest, create_assigner
from xpmeans._kmeans.finalize import Partition
from xpmeans._kmeans.fit_config import InitKind, KMeansConfig
from xpmeans._kmeans.initialization import coreset, kmeans_plusplus, sampling
from xpmeans._kmeans.initialization.coreset import AssignmentCosts, Subsample, compute_assignment_costs
from xpmeans._kmeans.iteration import LloydResult, run_lloyd
from xpmeans._kmeans.local_search import random_swap, split_merge
from xpmeans._kmeans.local_search.neighborhoods import NeighborhoodAssigner, choose_group_count
from xpmeans._kmeans.local_search.over_relaxation import OverRelaxedAssigner
from xpmeans._kmeans.univariate import find_optimal_centers
from xpmeans._utils.array_api import Array, deduplicate_sorted, move_array
from xpmeans._utils.progress import Progress

# Up to this n_samples * n_clusters * n_features, greedy k-means++ adds one center per step, as scikit-learn's does.
MAX_SEQUENTIAL_SEEDING_WORK = 2**24
# With more clusters, a pass per local trial would cost as much as the Lloyd iterations, which bounds prune.
MAX_CLUSTERS_FOR_LOCAL_TRIALS = 4096
MAX_EXTRA_CENTERS = 256
MAX_SUBSAMPLE_ATTEMPTS = 5
MAX_INERTIA_RATIO = 1.5  # of all rows to the estimate from the subsample

LloydRunner = Callable[[Array, int], LloydResult]  # (centers, max_iter) -> result


class Initialization(NamedTuple):
    """The input of the final Lloyd run."""

    centers: Array
    sample: Subsample | None = None  # if set, the run uses these rows instead of all rows
    max_n_iter: int | None = None  # if set, the run has at most this many iterations
    sample_assigner: Assigner | None = None  # if set, it labels the `sample`, and may approximate
    # Receives the results on the sample and on all rows. Returns the input of another run if that may do much better.
    plan_retry: Callable[[Subsample, LloydResult, Partition], Initialization | None] | None = None


@dataclass
class FitContext:
    """The dataset, backend, configuration and progress bar of one fit."""

    dataset: Dataset
    backend: Backend  # over all rows; a method's `backend` argument may cover a subsample
    config: KMeansConfig
    progress: Progress
    is_k_sweep: bool = False  # the fits for adjacent k also improve this one

    def __post_init__(self) -> None:
        self.n_clusters = self.config.n_clusters
        self.rng: Any = self.config.rng  # None only for explicit centers, where nothing draws from it
        self.dataset.check_nonzero_rows(self.backend)

    @cached_property
    def optimal_centers(self) -> Array | None:
        """The globally optimal centers, if there is one feature and the dynamic program applies."""
        return find_optimal_centers(self.dataset, self.backend, self.n_clusters, self.config.max_distinct_values)

    def draw_subsample(self, backend: Backend, size: int) -> Subsample:
        """Draw about `size` rows of `backend` by sample weight, within the memory limit of a subsample."""
        size = coreset.limit_sample_size(size, self.n_clusters, backend.values_per_row)
        return coreset.draw_subsample(self.dataset, backend, size, self.rng)

    def draw_coreset(self, assignment: AssignmentCosts, size: int) -> Backend:
        """Return the backend of a coreset of up to `size` of the rows in `assignment`."""
        return coreset.draw_coreset(self.dataset, assignment, size, self.rng).backend

    def init_from_subsample(self, method: InitKind) -> tuple[Array, AssignmentCosts | None]:
        """Seed on a small subsample. Return the centers and, if they were computed, the costs of all rows.

        If the inertia of all rows far exceeds the estimate, the subsample missed outliers: retry on a coreset.
        """
        size = max(8 * self.n_clusters, 2**11)
        sample = self.draw_subsample(self.backend, size)
        if sample.backend.n_samples == self.backend.n_samples:
            return self.seed_centers(sample.backend, method), None
        for attempt in range(1, MAX_SUBSAMPLE_ATTEMPTS + 1):
            centers = self.seed_centers(sample.backend, method, greedy=attempt > 1)
            estimate = compute_assignment_costs(sample.backend, centers).inertia * sample.cost_scale
            assignment = compute_assignment_costs(self.backend, centers)
            is_accurate = assignment.inertia <= MAX_INERTIA_RATIO * estimate
            if is_accurate or method == "random" or attempt == MAX_SUBSAMPLE_ATTEMPTS:
                break
            sample = coreset.draw_coreset(self.dataset, assignment, 2 * size, self.rng)
        return centers, assignment

    def seed_centers(self, backend: Backend, method: InitKind, *, greedy: bool = False) -> Array:
        """Choose initial centers among the rows of `backend`, at random or by k-means++.

        Leave `greedy` off before a local search, which gains as much as greedy k-means++ does in less time.
        """
        k = self.n_clusters
        greedy = greedy or backend.is_sparse  # a random sparse row is often the nearest center of no other row
        self.dataset.validate_sample(backend)
        self.progress.start_stage("Seeding", k, "seed")
        work = backend.n_samples * k * backend.n_features
        if method == "random":
            indices = kmeans_plusplus.select_random_rows(backend, k, self.rng)
        elif k <= 12 or (greedy and (k <= 128 or work <= MAX_SEQUENTIAL_SEEDING_WORK)):
            indices = kmeans_plusplus.run_greedy_plusplus(backend, k, self.rng, self.progress.advance)
        elif not greedy and backend.local_search.can_select_seeds(k):
            n_trials = 4 if backend.local_search.can_select_seeds(4 * k) else 1
            indices = kmeans_plusplus.run_greedy_plusplus(backend, k, self.rng, self.progress.advance, n_trials)
        else:
            backend.cache_rows(k, k.bit_length())  # at least one pass for each doubling
            n_trials = 4 if greedy and k <= MAX_CLUSTERS_FOR_LOCAL_TRIALS else 1
            growth_rate = 0.125 if greedy else 1
            indices = kmeans_plusplus.run_batched_plusplus(
                backend, k, self.rng, self.progress.advance, n_trials, growth_rate
            )
        self.progress.finish_stage()
        return backend.get_scaled_rows(backend.all_rows, indices)

    def init_with_hartigan(self, backend: Backend, method: InitKind, n_extra_centers: int) -> HartiganResult | None:
        """Run Hartigan's method from more than `n_clusters` seeds, so that few true clusters lack a seed.

        Return None where it is not faster: for dense rows, one cluster, or too few rows.
        """
        k = self.n_clusters
        xp = backend.xp
        n_seeds = min(k + min(n_extra_centers, MAX_EXTRA_CENTERS), backend.n_samples // 4)
        if k == 1 or not backend.is_sparse or n_seeds < 2 * k:
            return None
        n_random = n_seeds if method == "random" else n_seeds // 4 + 1
        indices = kmeans_plusplus.select_random_rows(backend, n_random, self.rng)
        if method != "random":  # a single k-means++ round, because each round densifies its centers
            costs = compute_assignment_costs(backend, backend.get_scaled_rows(backend.all_rows, indices)).costs
            quantiles = sampling.draw_stratified_quantiles(n_seeds - indices.shape[0], self.rng)
            indices = xp.concat([indices, sampling.sample_weighted(backend, costs, quantiles)])
        indices = deduplicate_sorted(xp.sort(indices), xp)
        return backend.local_search.run_hartigan(indices, k) if indices.shape[0] > k else None

    def create_neighborhood_assigner(
        self, backend: Backend, centers: Array, labels: Array | None = None, *, start_from_pivots: bool = False
    ) -> Assigner | None:
        """Return a `NeighborhoodAssigner`, or None if comparing the rows with all centers is as fast.

        Without `labels`, it starts from an exact pass unless `start_from_pivots` is true.
        """
        if not choose_group_count(backend, self.n_clusters):
            return None
        if labels is None and not start_from_pivots:
            labels = assign_nearest(backend, centers)
        return NeighborhoodAssigner(self.dataset, backend, centers, labels, self.rng)

    def create_lloyd_runner(
        self,
        backend: Backend,
        expected_n_iter: int,
        assigner: Assigner | None = None,
        *,
        over_relax: bool = False,
        use_momentum: bool = False,
    ) -> LloydRunner:
        """Return a function for short Lloyd runs that share their bounds, `expected_n_iter` iterations in total."""
        config = self.config
        assigner = assigner or create_assigner(config.algorithm, backend, self.n_clusters, expected_n_iter)

        def run_iterations(centers: Array, n_iter: int) -> LloydResult:
            pending = [centers]
            del centers  # so that the loop can free them
            run_assigner = OverRelaxedAssigner(assigner) if over_relax else assigner
            return run_lloyd(
                backend,
                run_assigner,
                pending.pop(),
                max_iter=min(n_iter, config.max_iter),
                tol=0,
                momentum_start=1 if use_momentum else None,
            )

        return run_iterations

    def run_split_merge(
        self,
        backend: Backend,
        initial: LloydResult,
        n_rounds: int,
        refine: Callable[[Array], LloydResult],
        *,
        has_distant_rows: bool = False,
    ) -> LloydResult:
        """Call `split_merge.run_split_merge` with a progress bar."""
        self.progress.start_stage("Relocating", n_rounds, "round")
        pending = [initial]
        del initial  # so that the search can free its centers
        best = split_merge.run_split_merge(
            self.dataset,
            backend,
            pending.pop(),
            n_rounds,
            refine,
            self.rng,
            self.progress.advance,
            has_distant_rows=has_distant_rows,
        )
        self.progress.finish_stage()
        return best

    def run_random_swap(self, backend: Backend, centers: Array, n_trials: int) -> Array:
        """Call `random_swap.run_random_swap` with a progress bar. Trials are serial, so a GPU's rows go to the CPU."""
        self.progress.start_stage("Swapping", n_trials, "trial")
        serial_backend = self.dataset.build_cpu_backend(backend)
        centers = move_array(centers, serial_backend.xp, serial_backend.device)
        centers = random_swap.run_random_swap(serial_backend, centers, n_trials, self.rng, self.progress.advance)
        self.progress.finish_stage()
        return move_array(centers, backend.xp, backend.device)
