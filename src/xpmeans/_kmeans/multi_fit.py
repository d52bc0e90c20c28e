"""Fits and predictions for many problems. Small problems run in batches, and each large one is an ordinary fit."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.matrix_views import take_rows
from xpmeans._backends.metric import Metric
from xpmeans._backends.problem_batch import LloydRuns
from xpmeans._execution.dataset import ONLY_ZERO_ROWS_MESSAGE
from xpmeans._kmeans.fit_config import Effort, InitSpec, KMeansConfig
from xpmeans._kmeans.fitting import fit_kmeans
from xpmeans._kmeans.inference import predict_nearest_labels
from xpmeans._kmeans.multi.batching import RaggedProblems, estimate_work, plan_batches
from xpmeans._kmeans.multi.finalize import BatchPartition, compact_centers, finalize_batch
from xpmeans._kmeans.multi.loading import InvalidProblemError, LabelCollector, LoadedBatch, ProblemSource
from xpmeans._kmeans.multi.search import BatchSearch, SearchOptions
from xpmeans._kmeans.univariate import solve_univariate_problems
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._utils.parallel import ThreadPool, split_range
from xpmeans._utils.progress import NO_LISTENER, Progress, StepListener
from xpmeans._validation.errors import RowValueError
from xpmeans._validation.parameters import Resources

# A problem is large if its copy would take too much memory, or if on the CPU it gains from bounds and from threads.
MAX_BATCHED_VALUES = 2**21
MAX_BATCHED_WORK: dict[Effort, int] = {"fast": 2**30, "plain": 2**28, "refined": 2**28, "thorough": 2**25}
# It also gains from threads if there are so few problems that it has this fraction of the total work.
MAX_BATCHED_WORK_FRACTION = 1 / 6
MIN_THREADED_WORK = 2**24
MAX_FAST_UNIVARIATE_WORK = 2**13  # rows times clusters; above it, iterations are several times faster than the optimum
MAX_CONCURRENT_WORK = 2**31  # of a large problem that runs beside others; after Ctrl-C, those run to their end


class MultiResult(NamedTuple):
    """The attributes of `MultiKMeans`. The arrays have the input's array type and are on its device."""

    centers: Array
    labels: Array  # (n_rows,)
    inertia: Array
    n_iter: Array
    converged: Array
    cluster_counts: Array
    device: str
    fell_back: bool


def fit_problems(problems: RaggedProblems, config: KMeansConfig, listener: StepListener = NO_LISTENER) -> MultiResult:
    """Cluster each problem. An array `config.init` is a validated NumPy array, with NaN for the missing centers."""
    source = ProblemSource(problems, config.n_clusters, config.metric, config.resources)
    return _MultiFit(source, config, listener).run()


def predict_problems(
    problems: RaggedProblems, centers: Array, center_indices: Array, metric: Metric, resources: Resources
) -> Array:
    """Return the labels (n_rows,). Problem `p` has the centers `centers[center_indices[p]]`, a NumPy array."""
    source = ProblemSource(problems, centers.shape[1], metric, resources)
    collector = LabelCollector(source)

    def predict_batch(problem_indices: Array) -> None:
        batch_centers, counts, label_map = compact_centers(centers[center_indices[problem_indices]])
        loaded = source.load_batch(problem_indices, batch_centers)
        loaded.batch.assign_labels(loaded.units.scale_centers(batch_centers), counts, with_costs=False)
        collector.add_labels(problem_indices, loaded.get_labels(label_map, label_map[:, 0]))

    def predict_large(problem: int, resources: Resources) -> None:
        labels = _predict_large(source.get_problem(problem)[0], centers[center_indices[problem]], metric, resources)
        collector.add_labels(np.array([problem]), labels)

    with source.activate():
        _map_problems(source, centers.shape[1], "plain", predict_batch, predict_large)
        return source.to_input_namespace(collector.get_labels())


def _predict_large(X: Array, centers: Array, metric: Metric, resources: Resources) -> Array:
    """Return the labels of one problem, whose `centers` (n_clusters, n_features) may have rows of NaN."""
    used_clusters = np.flatnonzero(~np.isnan(centers[:, 0])).astype(np.int32)
    labels = predict_nearest_labels(X, centers[used_clusters], resources, metric)
    return labels if len(used_clusters) == len(centers) else used_clusters[to_numpy(labels)]


def _map_problems(
    source: ProblemSource,
    n_clusters: int,
    effort: Effort,
    process_batch: Callable[[Array], None],
    process_large: Callable[[int, Resources], None],
    run_chunks: Callable[[ThreadPool, Callable[[Any], None], list[Any]], object] = ThreadPool.run_chunks,
) -> None:
    """Call `process_batch` on the indices of each batch of small problems, and `process_large` on each other one."""
    sizes = source.problems.sizes
    resources = source.resources
    work = estimate_work(sizes, np.minimum(sizes, n_clusters), source.n_features)
    is_large = sizes * (source.n_features + 8) > MAX_BATCHED_VALUES * (1 if source.uses_kernels else 2)
    if source.uses_kernels:
        is_large |= work > min(MAX_BATCHED_WORK[effort], max(MIN_THREADED_WORK, MAX_BATCHED_WORK_FRACTION * work.sum()))
    counts = n_clusters * ~is_large
    plans, thread_pool = plan_batches(
        sizes,
        counts,
        source.n_features,
        effort,
        source.working_memory,
        resources.n_threads,
        uses_kernels=source.uses_kernels,
    )
    with thread_pool:
        run_chunks(thread_pool, lambda plan: process_batch(plan.problem_indices), plans)
    if not is_large.any():
        return
    # Separate fits use the cores better than the threads of one do, as far as their copies of the rows fit.
    n_threads = ThreadPool(resources.n_threads).n_threads
    n_concurrent = min(n_threads, int(is_large.sum()), source.working_memory // (32 * sizes.max() * source.n_features))
    if not (n_concurrent and source.uses_kernels and work.max() <= MAX_CONCURRENT_WORK):
        n_concurrent = 1
    resources = resources._replace(
        working_memory=int(source.working_memory // n_concurrent), n_threads=int(-(-n_threads // n_concurrent))
    )

    def process_and_locate_errors(problem: int) -> None:
        try:
            process_large(problem, resources)
        except RowValueError:
            source.check_finite()
            raise
        except ValueError as error:
            raise InvalidProblemError(str(error), problem) from error

    with ThreadPool(int(n_concurrent)) as thread_pool:
        run_chunks(thread_pool, process_and_locate_errors, np.flatnonzero(is_large).tolist())


class _MultiFit:
    """One call of `fit_problems`. Threads write the results of different problems."""

    def __init__(self, source: ProblemSource, config: KMeansConfig, listener: StepListener) -> None:
        self._source = source
        self._progress = Progress(enabled=False, listener=listener)
        self._config = config  # for `effort`, `n_init` and `max_iter`, see `_options`, which a callback can change
        n_problems = len(source.problems.offsets) - 1
        self._centers = np.full((n_problems, config.n_clusters, source.n_features), np.nan, source.result_dtype)
        self._inertia = np.empty(n_problems)
        self._n_iter = np.empty(n_problems, np.int32)
        self._converged = np.empty(n_problems, np.bool_)
        self._collector = LabelCollector(source)
        self._options = SearchOptions.from_config(config, is_weighted=source.problems.weights is not None)

    def run(self) -> MultiResult:
        source = self._source
        with source.activate():
            config = self._config
            run_chunks = self._run_in_steps if self._progress.listener.is_active else ThreadPool.run_chunks
            _map_problems(source, config.n_clusters, config.effort, self._fit_batch, self._fit_large, run_chunks)
            counts = np.sum(~np.isnan(self._centers[:, :, 0]), axis=1, dtype=np.int32)
            arrays = self._centers, self._collector.get_labels(), self._inertia, self._n_iter, self._converged, counts
            centers, labels, inertia, n_iter, converged, counts = map(source.to_input_namespace, arrays)
        fell_back = source.report_fallback.has_occurred
        return MultiResult(centers, labels, inertia, n_iter, converged, counts, source.device.name, fell_back)

    def _run_in_steps(self, thread_pool: ThreadPool, task: Callable[[Any], None], chunks: list[Any]) -> None:
        """Run one chunk per thread in each step, so that the listener is called on this thread."""
        progress = self._progress
        steps = split_range(len(chunks), thread_pool.n_threads)
        progress.start_stage("Fitting", len(steps), "batch")
        for step in steps:
            if progress.listener.has_stopped_any_run or progress.listener.has_stopped_fit:
                # Every problem needs centers, so the remaining ones get the cheapest fit.
                self._options = self._options._replace(effort="plain", n_init=1, max_iter=1)
                thread_pool.run_chunks(task, chunks[step.start :])
                break
            progress.start_step()
            thread_pool.run_chunks(task, chunks[step])
            progress.finish_step()
        progress.finish_stage()

    def _store_results(
        self, problem_indices: Array, partition: BatchPartition, n_iter: Array, converged: Array
    ) -> None:
        self._centers[problem_indices, : partition.centers.shape[1]] = partition.centers
        self._inertia[problem_indices] = partition.inertia
        self._n_iter[problem_indices] = n_iter
        self._converged[problem_indices] = converged
        self._collector.add_labels(problem_indices, partition.labels)

    def _fit_batch(self, problem_indices: Array) -> None:
        config = self._config
        initial_centers = original_indices = None
        if config.init.is_array:
            initial_centers, _, original_indices = compact_centers(config.init.value[problem_indices])
            limit = float(np.finfo(self._centers.dtype).max)  # an unused center is still rounded to the result's dtype
            initial_centers = initial_centers.astype(np.float64).clip(-limit, limit)
        loaded = self._source.load_batch(problem_indices, initial_centers)
        self._check_batch(loaded, problem_indices)
        n_clusters = config.n_clusters
        counts = np.full(len(problem_indices), n_clusters)
        if initial_centers is None:  # the search spends nothing on clusters that could have no row
            n_clusters = min(n_clusters, loaded.batch.padded_size)
            counts = np.minimum(counts, loaded.batch.rows.sizes)
        search = BatchSearch(loaded.batch, counts, n_clusters, self._options)
        may_retry = False
        if initial_centers is not None:  # a missing center is a duplicate, so it starts empty and is relocated
            runs = search.run_from_centers(loaded.units.scale_centers(initial_centers))
        elif self._should_solve_exactly(loaded.batch.padded_size):
            runs = self._solve_univariate(loaded, n_clusters)
        else:
            runs = search.run_restarts()[0]
            may_retry = self._options.effort == "fast"
        partition = finalize_batch(loaded, runs.centers, counts, original_indices)
        costs = partition.initial_costs
        if may_retry and costs and (retried_runs := search.retry_for_distant_rows(runs, costs)):
            runs = retried_runs
            partition = finalize_batch(loaded, runs.centers, counts, None)
        self._store_results(problem_indices, partition, runs.n_iter, runs.converged)

    def _check_batch(self, loaded: LoadedBatch, problem_indices: Array) -> None:
        """Raise `InvalidProblemError` for a problem that `KMeans` would reject."""
        batch = loaded.batch
        if batch.rows.weights is not None and loaded.is_zero_row is not None:
            has_weight = np.maximum.reduceat(batch.rows.weights, batch.offsets[:-1]) > 0
            if not has_weight.all():
                raise InvalidProblemError(ONLY_ZERO_ROWS_MESSAGE, int(problem_indices[has_weight.argmin()]))

    def _should_solve_exactly(self, padded_size: int) -> bool:
        """Return whether problems of this size get the dynamic program for one feature."""
        config = self._config
        effort = self._options.effort
        if self._source.n_features > 1 or config.metric.is_cosine or effort == "plain":
            return False
        return effort != "fast" or padded_size * config.n_clusters <= MAX_FAST_UNIVARIATE_WORK

    def _solve_univariate(self, loaded: LoadedBatch, n_clusters: int) -> LloydRuns:
        """Return the global optimum of each problem of a batch with one feature."""
        batch = loaded.batch
        X, row_indices, _, weights, _ = batch.rows
        values = to_numpy(take_rows(X, slice(0, X.shape[0]), batch.xp.asarray(row_indices, device=batch.device)))[:, 0]
        centers = solve_univariate_problems(values, weights, batch.offsets, n_clusters)
        is_done = np.ones(batch.n_problems, np.bool_)
        return LloydRuns(loaded.units.scale_centers(centers[:, :, None]), is_done.astype(np.intp), is_done)

    def _fit_large(self, problem: int, resources: Resources) -> None:
        config = self._config
        X, weights = self._source.get_problem(problem)
        n_clusters = min(config.n_clusters, X.shape[0])
        init = config.init
        original_indices = np.arange(n_clusters)
        if init.is_array:
            initial_centers, _, order = compact_centers(init.value[problem : problem + 1])
            original_indices = order[0, :n_clusters]
            init = InitSpec("array", initial_centers[0, :n_clusters])
        options = self._options
        problem_config = replace(
            config,
            n_clusters=n_clusters,
            init=init,
            resources=resources,
            rng=np.random.default_rng(options.seed),
            effort=options.effort,
            n_init=options.n_init,
            max_iter=options.max_iter,
            max_distinct_values=sys.maxsize,
        )
        result = fit_kmeans(X, problem_config, weights)
        centers = np.full(self._centers.shape[1:], np.nan, self._centers.dtype)
        centers[original_indices] = to_numpy(result.centers)
        labels = result.labels
        if result.n_empty:
            is_empty = np.bincount(to_numpy(labels), weights, n_clusters) == 0
            centers[original_indices[is_empty]] = np.nan
        if result.n_empty or (original_indices != np.arange(n_clusters)).any():
            labels = _predict_large(X, centers, config.metric, resources)
        partition = BatchPartition(centers[None], labels, result.inertia)
        self._store_results(np.array([problem]), partition, result.n_iter, result.converged)
