"""The splits of bisecting k-means: 2-means on a sample of each leaf, then an exact assignment of its rows."""

from collections.abc import Callable
from typing import NamedTuple

from xpmeans._backends.base import Backend
from xpmeans._backends.types import TwoMeansOptions
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.host_samples import HostSampler
from xpmeans._kmeans.assignment import LloydAssigner, create_assigner
from xpmeans._kmeans.cluster_stats import compute_row_costs
from xpmeans._kmeans.context import FitContext
from xpmeans._kmeans.finalize import finalize_labels
from xpmeans._kmeans.fit_config import KMeansConfig
from xpmeans._kmeans.initialization import sampling
from xpmeans._kmeans.initialization.coreset import AssignmentCosts
from xpmeans._kmeans.iteration import LloydResult, run_lloyd
from xpmeans._utils.array_api import Array, move_array, to_numpy
from xpmeans._utils.parallel import split_range
from xpmeans._utils.progress import Progress
from xpmeans._validation.parameters import RandomGenerator

DENSE_SAMPLE_SIZE = 4096  # rows on which the split of a larger cluster is computed
SPARSE_SAMPLE_SIZE = 2**13  # sparse rows are not copied, and their means need more rows
N_LOCAL_TRIALS = 4  # pairs of seeds that the backend may choose from in each of the `n_init` runs
MAX_COPIED_VALUES = 2**20  # in the sample of one leaf
MAX_DRAWS_PER_ROW = 4  # in the importance sample of a small cluster
MIN_PARALLEL_WORK = 2**14  # per leaf, in values read; less does not cover the Python calls


class Leaf(NamedTuple):
    """A cluster in the priority queue."""

    priority: float  # the lowest is split first
    key: int  # unique, so it breaks ties; 0 for the root
    row_indices: Array
    center: Array  # (1, n_features)
    cost: float = 0.0  # not computed for the root
    tail_costs: Array | None = None  # (n_rows,) the weighted row costs, if they have a heavy tail


class Bisection(NamedTuple):
    """A split of one cluster into two children."""

    centers: Array  # (2, n_features), unrounded; the rows are assigned to `round_centers` of them
    is_second_child: Array  # (n_rows,) bool
    row_costs: Array  # (n_rows,) weighted


def bisect_leaves[T](
    dataset: Dataset, backend: Backend, leaves: list[Leaf], config: KMeansConfig, finish: Callable[[Leaf, Bisection], T]
) -> list[T | None]:
    """Split each of `leaves` in two, and return `finish(leaf, bisection)`. Large leaves are split concurrently.

    The result is None for a leaf whose rows of positive weight are all identical.
    """
    results: list[T | None] = [None] * len(leaves)
    if config.init.is_builtin:
        # The random draws are serial, so that the results do not depend on the threads.
        tasks = [(leaf, *_prepare_two_means(backend, leaf, config)) for leaf in leaves]

        def run_task(task: tuple[Leaf, Array, TwoMeansOptions]) -> T | None:
            bisection = _bisect_with_hartigan(dataset, backend, *task)
            return None if bisection is None else finish(task[0], bisection)

        work = sum(leaf.row_indices.shape[0] for leaf in leaves) * (backend.values_per_row + 16)
        is_parallel = work >= MIN_PARALLEL_WORK * len(leaves)
        results = backend.executor.run_tasks(run_task, tasks) if is_parallel else list(map(run_task, tasks))
    for index, leaf in enumerate(leaves):
        if results[index] is None and leaf.row_indices.shape[0] > 1:
            bisection = _bisect_with_lloyd(dataset, select_leaf_rows(dataset, backend, leaf), leaf.tail_costs, config)
            results[index] = None if bisection is None else finish(leaf, bisection)
    return results


def select_leaf_rows(dataset: Dataset, backend: Backend, leaf: Leaf) -> Backend:
    if leaf.row_indices.shape[0] == backend.n_samples:
        return backend
    return dataset.select_rows(backend, leaf.row_indices, take_weights(backend, leaf.row_indices))


def take_weights(backend: Backend, indices: Array) -> Array | None:
    return None if backend.weights is None else backend.xp.take(backend.weights, indices)


def _prepare_two_means(backend: Backend, leaf: Leaf, config: KMeansConfig) -> tuple[Array, TwoMeansOptions]:
    """Draw the sample of `leaf` and its seeds. Return the sample's row indices, and the options for its 2-means."""
    assert config.rng is not None
    indices, weights = _sample_leaf_rows(backend, leaf, take_weights(backend, leaf.row_indices), config.rng)
    quantiles = config.rng.random((config.n_init, N_LOCAL_TRIALS, 2))
    return indices, TwoMeansOptions(quantiles, config.init.kind != "random", config.max_iter, config.tol, weights)


def _bisect_with_hartigan(
    dataset: Dataset, backend: Backend, leaf: Leaf, sample_indices: Array, options: TwoMeansOptions
) -> Bisection | None:
    """Split `leaf` with the backend's 2-means. Return None if the backend has none, or a child has zero weight."""
    if sample_indices.shape[0] < 2:
        return None
    centers = _fit_two_means(dataset, backend, sample_indices, leaf.center, options)
    if centers is None:
        return None
    weights = take_weights(backend, leaf.row_indices)
    is_second, sq_dist = assign_two_centers(dataset, backend, leaf.row_indices, dataset.round_centers(centers))
    weighted_is_second = is_second if weights is None else is_second[weights > 0]
    if not 0 < int(backend.xp.count_nonzero(weighted_is_second)) < weighted_is_second.shape[0]:
        return None
    return Bisection(centers, is_second, sq_dist if weights is None else sq_dist * weights)


def _fit_two_means(
    dataset: Dataset, backend: Backend, indices: Array, parent_center: Array, options: TwoMeansOptions
) -> Array | None:
    """Call the backend's `fit_two_means`. Hartigan's method is serial, so a GPU's sample goes to the CPU kernel."""
    if not HostSampler.is_applicable(dataset, backend):
        return backend.local_search.fit_two_means(indices, parent_center, options)
    sample = HostSampler(dataset).select_rows(backend, indices, None)
    options = options._replace(weights=to_numpy(options.weights))
    centers = sample.local_search.fit_two_means(sample.arange(sample.n_samples), to_numpy(parent_center), options)
    return None if centers is None else move_array(centers, backend.xp, backend.device)


def assign_two_centers(dataset: Dataset, backend: Backend, indices: Array, centers: Array) -> tuple[Array, Array]:
    """Return whether each row at `indices` is nearer to the second center, and its squared distance to the nearer."""
    if not HostSampler.is_applicable(dataset, backend):
        return backend.local_search.assign_two_centers(indices, centers)
    # A GPU uses its kernel for exact distances. Not through `map_chunks`, which may first pack the rows.
    subset = backend if indices.shape[0] == backend.n_samples else dataset.select_rows(backend, indices, None)
    zero_labels = backend.full(indices.shape, 0, backend.xp.int32)
    chunks = split_range(indices.shape[0], backend.working_memory // (32 * backend.n_features), 256)
    sq_dists = (
        [subset.compute_assigned_distances(chunk, centers[i : i + 1, :], zero_labels) for i in range(2)]
        for chunk in chunks
    )
    first, second = map(backend.xp.concat, zip(*sq_dists, strict=True))
    return second < first, backend.xp.minimum(first, second)


def _sample_leaf_rows(backend: Backend, leaf: Leaf, weights: Array | None, rng: RandomGenerator) -> tuple[Array, Array]:
    """Return the indices of the rows of `leaf` on which to compute a split, and their positive weights."""
    xp = backend.xp
    indices = leaf.row_indices
    n_rows = indices.shape[0]
    size = max(DENSE_SAMPLE_SIZE, min(2**14, 2**17 // backend.n_features), n_rows // 16)
    size = SPARSE_SAMPLE_SIZE if backend.is_sparse else min(size, max(2**8, MAX_COPIED_VALUES // backend.n_features))
    if leaf.tail_costs is not None:
        # Unlike in a coreset, duplicate draws are not merged: `fit_two_means` ignores the weights when it draws seeds.
        fractions = 1 / n_rows if weights is None else weights / xp.sum(weights)
        scores = fractions + leaf.tail_costs / xp.sum(leaf.tail_costs)
        quantiles = sampling.draw_stratified_quantiles(min(size, MAX_DRAWS_PER_ROW * n_rows), rng)
        positions = sampling.sample_weighted(backend, scores, quantiles)
        fractions = fractions if weights is None else xp.take(fractions, positions)
        return xp.take(indices, positions), fractions / xp.take(scores, positions)
    if n_rows <= size and weights is not None:
        return indices[weights > 0], weights[weights > 0] / xp.max(weights)
    if weights is not None:
        quantiles = sampling.draw_stratified_quantiles(size, rng)
        indices = xp.take(indices, sampling.sample_weighted(backend, weights, quantiles))
    elif n_rows > size:
        indices = xp.take(indices, backend.to_device_indices(sampling.draw_stratified_indices(size, n_rows, rng)))
    return indices, backend.full(indices.shape[0], 1)


def _bisect_with_lloyd(
    dataset: Dataset, backend: Backend, tail_costs: Array | None, config: KMeansConfig
) -> Bisection | None:
    """Split the rows of `backend` with the best of `n_init` Lloyd runs on a sample. Return None if a child is empty."""
    context = FitContext(dataset, backend, config, Progress(enabled=False))
    if tail_costs is None or backend.n_samples <= DENSE_SAMPLE_SIZE:
        sample = context.draw_subsample(backend, DENSE_SAMPLE_SIZE).backend
    else:
        labels = backend.full(backend.n_samples, 0, backend.xp.int32)
        assignment = AssignmentCosts(backend, 1, labels, tail_costs, float(backend.xp.sum(tail_costs)))
        sample = context.draw_coreset(assignment, DENSE_SAMPLE_SIZE)

    def run_two_means() -> LloydResult:
        if config.init.is_builtin:
            centers = context.seed_centers(sample, config.init.kind if tail_costs is None else "k-means++")
        else:
            rows = dataset.to_input_namespace(dataset.unscale_centers(sample.get_scaled_rows(sample.all_rows)))
            centers = config.init.value(rows, 2, random_state=config.rng)
            centers = dataset.scale_centers(dataset.check_centers(centers, "The result of init"))
        assigner = create_assigner(config.algorithm, sample, 2, config.max_iter)
        return run_lloyd(sample, assigner, centers, max_iter=config.max_iter, tol=config.tol)

    centers = min((run_two_means() for _ in range(config.n_init)), key=lambda result: result.inertia).centers
    return refine_split(dataset, backend, centers, 0 if sample is backend else config.max_iter)


def refine_split(dataset: Dataset, backend: Backend, centers: Array, max_iter: int) -> Bisection | None:
    """Run up to two Lloyd iterations from `centers` on all rows of `backend`. Return None if a child is empty."""
    if max_iter:
        centers = run_lloyd(backend, LloydAssigner(backend), centers, max_iter=min(2, max_iter), tol=0).centers
    partition = finalize_labels(backend, LloydAssigner(backend), centers, dataset.round_centers)
    if partition.summary.n_empty:
        return None
    row_costs = compute_row_costs(backend, partition.centers, partition.labels)
    return Bisection(partition.unrounded_centers, partition.labels == 1, row_costs)
