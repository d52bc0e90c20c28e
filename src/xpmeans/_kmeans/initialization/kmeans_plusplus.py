"""Selecting rows as initial centers. Random numbers are generated on the host, so all devices draw the same ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpmeans._backends import dispatch
from xpmeans._backends.base import Backend
from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._backends.problem_batch import BatchRows, ProblemBatch, SeedingOptions
from xpmeans._backends.types import SAMPLING_BLOCK_ROWS
from xpmeans._kmeans.assignment import assign_nearest
from xpmeans._kmeans.cluster_stats import compute_row_costs
from xpmeans._kmeans.initialization import sampling
from xpmeans._utils.array_api import Array, assign_at, deduplicate_sorted, sum_segments, to_numpy
from xpmeans._validation.parameters import RandomGenerator

MAX_DRAWS_PER_CALL = 256  # the Array API backend materializes a block of rows per draw
# In n_samples * (n_features + 16). Fewer values do not justify its kernels, and more are faster on several threads.
MIN_BATCH_SOLVER_VALUES, MAX_BATCH_SOLVER_VALUES = 2**17, 2**21
MAX_BATCH_SOLVER_WORK = 2**31  # times the number of candidates; short enough for a prompt Ctrl-C
MIN_RESOLVED_SQ_DIST_RATIO = 2.0**-32  # to the largest; float32 then has 8 bits of the distance


def select_plusplus_rows(backend: Backend, n_clusters: int, rng: RandomGenerator, n_local_trials: int | None) -> Array:
    """Like `run_greedy_plusplus`, but use the solver for many problems on a NumPy array of medium size.

    It makes no Python call per seed, and is twice as fast. A fit does not use it, to compile fewer kernels.
    """
    X = backend.X
    n_local_trials = n_local_trials or _choose_trial_count(n_clusters)
    n_values = backend.n_samples * (backend.n_features + 16)
    if (
        isinstance(X, np.ndarray)
        and X.dtype in (np.float32, np.float64)
        and dispatch.uses_cpu_problem_batch(backend.xp)
        and MIN_BATCH_SOLVER_VALUES < n_values <= MAX_BATCH_SOLVER_VALUES
        and n_values * n_clusters * n_local_trials <= MAX_BATCH_SOLVER_WORK
    ):
        options = SeedingOptions(
            _draw_quantiles(n_clusters, n_local_trials, rng), by_distance=True, excludes_own_cost=False
        )
        no_centers = np.empty((1, n_clusters, backend.n_features))
        batch = create_single_problem_batch(backend)
        indices = batch.choose_seeds(no_centers, np.zeros(1, np.intp), np.array([n_clusters]), options)[0]
        # The last seed is a sample by cost, so its distance shows whether float32 resolves the remaining cost.
        seeds = backend.get_scaled_rows(backend.all_rows, indices)
        sq_dist = compute_sq_norms(seeds[:-1] - seeds[-1], np)
        if n_clusters == 1 or sq_dist.min() > MIN_RESOLVED_SQ_DIST_RATIO * sq_dist.max():
            return indices
    return run_greedy_plusplus(backend, n_clusters, rng, n_local_trials=n_local_trials)


def create_single_problem_batch(backend: Backend) -> ProblemBatch:
    """Return the solver for many problems, with the NumPy rows of `backend` as its only problem."""
    n_samples = backend.n_samples
    rows = BatchRows(backend.X, np.arange(n_samples), np.array([n_samples]), backend.weights, backend.scaling.is_cosine)
    batch = dispatch.create_problem_batch(rows)
    batch.set_scalings([backend.scaling], np.zeros(1, np.intp))
    return batch


def _choose_trial_count(n_clusters: int) -> int:
    return 2 + int(math.log(n_clusters))


def _draw_quantiles(n_clusters: int, n_local_trials: int, rng: RandomGenerator) -> Array:
    """Draw the quantiles (n_clusters, n_local_trials) of all candidates. Those of the first seed are all equal."""
    draws = rng.random(1 + (n_clusters - 1) * n_local_trials)
    return np.concatenate([draws[:1].repeat(n_local_trials - 1), draws]).reshape(n_clusters, n_local_trials)


def run_greedy_plusplus(
    backend: Backend,
    n_clusters: int,
    rng: RandomGenerator,
    on_seeds: Callable[[int], Any] = lambda count: None,
    n_local_trials: int | None = None,
) -> Array:
    """Return the (n_clusters,) row indices of greedy k-means++ (Arthur and Vassilvitskii, SODA 2007).

    Each step samples `n_local_trials` candidates in proportion to cost, and keeps the one that lowers the total most.
    """
    xp = backend.xp
    n_local_trials = n_local_trials or _choose_trial_count(n_clusters)
    if backend.local_search.can_select_seeds(n_clusters * n_local_trials):
        indices = backend.local_search.select_seeds(_draw_quantiles(n_clusters, n_local_trials, rng))
        on_seeds(indices.shape[0])
        return _pad_by_repetition(backend, indices, n_clusters)
    potential = backend.create_potential()
    seed_indices = []
    for step in range(n_clusters):
        indices = backend.sample_candidates(potential, rng.random(n_local_trials if step else 1))
        candidates = backend.pack_centers(backend.get_scaled_rows(backend.all_rows, indices))
        best = None
        if step:
            gains = backend.executor.sum_chunks(
                partial(backend.compute_candidate_gains, packed=candidates, potential=potential)
            )
            best = int(xp.argmax(gains))
        seed_indices.append(indices[best or 0])
        on_seeds(1)
        if len(seed_indices) == n_clusters:
            break
        if (
            not backend.executor.sum_chunks(
                partial(backend.add_center, packed=candidates, candidate=best, potential=potential)
            )
            > 0
        ):
            break
    return _pad_by_repetition(backend, xp.stack(seed_indices), n_clusters)


def run_batched_plusplus(
    backend: Backend,
    n_clusters: int,
    rng: RandomGenerator,
    on_seeds: Callable[[int], Any],
    n_local_trials: int,
    growth_rate: float,
) -> Array:
    """Return the (n_clusters,) row indices of a greedy k-means++ that adds a batch of seeds per pass.

    Batches let `assign_labels` run at full throughput. Each has about `growth_rate` times as many seeds as exist.
    """
    xp = backend.xp
    seed_indices = [backend.sample_candidates(backend.create_potential(), rng.random(1))]
    n_seeds = 1
    _, costs = _assign_to_rows(backend, seed_indices[0])
    while n_seeds < n_clusters:
        # Dropping duplicate seeds synchronizes with the host, so an asynchronous backend draws all its batches first.
        batches: list[tuple[Array, Array, Array]] = []
        n_drawn = n_seeds
        while n_drawn < n_clusters and (backend.is_asynchronous or not batches):
            max_batch_size = (n_clusters - n_drawn) * (1 if n_local_trials == 1 else growth_rate)
            # While few of the clusters have a seed, even a larger batch rarely puts two seeds in one of them.
            is_early = n_local_trials == 1 and 16 * n_drawn <= n_clusters
            batch_size = math.ceil(min(n_drawn * growth_rate * (3 if is_early else 1), max_batch_size))
            # Stratified draws rarely repeat a row, which would take a further pass to replace.
            quantiles = sampling.draw_stratified_quantiles(batch_size * n_local_trials, rng)
            indices = sampling.sample_by_cost(backend, costs, quantiles)
            if not indices.shape[0]:
                return _pad_by_repetition(backend, xp.concat(seed_indices), n_clusters)
            if n_local_trials > 1 and (indices := deduplicate_sorted(indices, xp)).shape[0] > batch_size:
                gains = compute_joint_gains(backend, costs, indices)
                indices = xp.take(indices, xp.argsort(-gains, stable=True)[:batch_size])
            labels, new_costs = _assign_to_rows(backend, indices)
            batches.append((indices, xp.take(labels, indices), xp.take(costs, indices)))
            costs = xp.minimum(costs, new_costs)
            n_drawn += indices.shape[0]
        indices, labels, drawn_costs = map(xp.concat, zip(*batches, strict=True))
        positions = backend.to_device_indices(np.concatenate([np.arange(batch[0].shape[0]) for batch in batches]))
        new_indices = indices[(xp.astype(labels, positions.dtype) == positions) & (drawn_costs > 0)]
        seed_indices.append(new_indices)
        if not new_indices.shape[0]:
            break
        n_seeds += new_indices.shape[0]
        on_seeds(new_indices.shape[0])
    return _pad_by_repetition(backend, xp.concat(seed_indices), n_clusters)


def _assign_to_rows(backend: Backend, center_indices: Array) -> tuple[Array, Array]:
    """Return each row's label and weighted cost, with the rows at `center_indices` as centers."""
    centers = backend.get_scaled_rows(backend.all_rows, center_indices)
    labels = assign_nearest(backend, centers)
    return labels, compute_row_costs(backend, centers, labels)


def compute_joint_gains(backend: Backend, costs: Array, candidate_indices: Array) -> Array:
    """Return each candidate row's reduction of the weighted `costs` if all candidates became centers.

    A row's reduction counts only for its nearest candidate, so candidates that are close together share their gain.
    """
    xp = backend.xp
    labels, new_costs = _assign_to_rows(backend, candidate_indices)
    reductions = costs - xp.minimum(costs, new_costs)
    int_gains = sum_segments(sampling.quantize_weights(backend, reductions), labels, candidate_indices.shape[0], xp)
    gains = xp.astype(int_gains, backend.compute_dtype)
    return gains / (float(xp.sum(gains)) or 1.0) * xp.sum(reductions)


def select_random_rows(backend: Backend, n_clusters: int, rng: RandomGenerator) -> Array:
    """Return (n_clusters,) row indices, sampled without replacement in proportion to the sample weights."""
    xp = backend.xp
    potential = backend.create_potential()
    seed_indices: list[int] = []
    while len(seed_indices) < n_clusters and xp.any(potential.block_sums > 0):
        draws = backend.sample_candidates(
            potential, rng.random(min(n_clusters - len(seed_indices), MAX_DRAWS_PER_CALL))
        )
        for index in dict.fromkeys(to_numpy(draws).tolist()):
            seed_indices.append(index)
            block = index // SAMPLING_BLOCK_ROWS
            chunk = slice(block * SAMPLING_BLOCK_ROWS, min((block + 1) * SAMPLING_BLOCK_ROWS, backend.n_samples))
            potential.sq_dist = assign_at(potential.sq_dist, index, 0.0)
            potential.block_sums = assign_at(
                potential.block_sums, block, backend.compute_block_sums(potential.sq_dist, chunk)[0]
            )
    return _pad_by_repetition(backend, xp.asarray(seed_indices, device=backend.device), n_clusters)


def _pad_by_repetition(backend: Backend, seed_indices: Array, n_clusters: int) -> Array:
    """Repeat `seed_indices` to length `n_clusters` if there were too few rows. The duplicate clusters stay empty."""
    if seed_indices.shape[0] == n_clusters:
        return seed_indices
    return backend.xp.take(seed_indices, backend.arange(n_clusters) % seed_indices.shape[0])
