"""Subsamples and coresets, whose weighted cost estimates the cost of all rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

from xpmeans._backends.base import Backend
from xpmeans._backends.sharded import mark_row_independent
from xpmeans._execution.dataset import Dataset, get_backend_weights
from xpmeans._kmeans.assignment import assign_nearest
from xpmeans._kmeans.cluster_stats import compute_row_costs
from xpmeans._kmeans.initialization import sampling
from xpmeans._utils.array_api import Array, sum_segments
from xpmeans._validation.parameters import RandomGenerator

MAX_SAMPLE_VALUES = 2**28
SUM_CHUNK_FACTOR = 4  # a plain sum is too short a task on a chunk of the usual size


class Subsample(NamedTuple):
    """A sample of the rows, possibly weighted."""

    backend: Backend
    cost_scale: float  # converts a cost of the sample to an estimate for all rows


class AssignmentCosts(NamedTuple):
    """The labels and costs of the rows of `backend` under approximate centers."""

    backend: Backend
    n_clusters: int
    labels: Array  # (n_samples,)
    costs: Array  # (n_samples,) weighted
    inertia: float


def limit_sample_size(size: int, n_clusters: int, n_features: int) -> int:
    """Cap `size` so that a sample fits in the memory of one machine, even if the rows are distributed."""
    return min(size, max(16 * n_clusters, MAX_SAMPLE_VALUES // n_features))


def draw_subsample(dataset: Dataset, backend: Backend, size: int, rng: RandomGenerator) -> Subsample:
    """Draw about `size` rows in proportion to their sample weights. Return all rows if they are not many more."""
    if 3 * size > 2 * backend.n_samples:
        return Subsample(dataset.materialize(backend), 1.0)
    if backend.weights is not None:
        total_weight = sum(backend.shards.gather_results(_sum_weights))
        return _draw_importance_sample(dataset, backend, size, rng, _quantize_sample_weights, total_weight)
    indices = sampling.draw_stratified_indices(size, backend.n_samples, rng)
    return Subsample(dataset.select_rows(backend, backend.to_device_indices(indices), None), backend.n_samples / size)


def compute_assignment_costs(backend: Backend, centers: Array, labels: Array | None = None) -> AssignmentCosts:
    """Assign every row to its nearest center unless the `labels` are given, and compute its cost."""
    labels = backend.shards.map_lazy(assign_nearest, centers) if labels is None else labels
    costs = backend.shards.map_lazy(compute_row_costs, centers, labels)
    return AssignmentCosts(
        backend, centers.shape[0], labels, costs, sum(backend.shards.gather_results(_sum_values, costs))
    )


def draw_coreset(dataset: Dataset, assignment: AssignmentCosts, size: int, rng: RandomGenerator) -> Subsample:
    """Draw a weighted sample that keeps what a uniform one misses: small distant clusters, and heavy tails.

    40% of the draws are proportional to the rows' costs, 40% to their weights, and 20% are uniform over the clusters.
    """
    backend, n_clusters, labels, costs, inertia = assignment
    xp = backend.xp
    total_weight = 0.0 if backend.weights is None else sum(backend.shards.gather_results(_sum_weights))
    cluster_weights = xp.astype(
        backend.shards.sum_results(_sum_cluster_weights, labels, n_clusters, total_weight), backend.compute_dtype
    )
    base_scores = 1 / xp.sum(cluster_weights) + 1 / (2 * n_clusters * xp.maximum(cluster_weights, backend.full(1, 1)))
    return _draw_importance_sample(
        dataset, backend, size, rng, _quantize_sensitivities, labels, costs, base_scores, inertia, total_weight
    )


def _draw_importance_sample(
    dataset: Dataset,
    backend: Backend,
    size: int,
    rng: RandomGenerator,
    get_int_weights: Callable[..., Array],
    *args: Any,
) -> Subsample:
    """Draw `size` rows with `sample_chunkwise`, merge duplicates, and weight each row by its inverse probability."""
    xp = backend.xp
    quantiles = sampling.draw_stratified_quantiles(size, rng)
    draws, probabilities = sampling.sample_chunkwise(backend, quantiles, get_int_weights, *args)
    # Equal draws are adjacent. The padding makes both ends of `draws` a boundary.
    boundaries = xp.nonzero(xp.concat([draws[:1] - 1, draws]) != xp.concat([draws, draws[-1:] + 1]))[0]
    first_positions = boundaries[:-1]
    indices = xp.take(draws, first_positions)
    counts = xp.astype(boundaries[1:] - first_positions, backend.compute_dtype)
    weights = counts / (xp.take(probabilities, first_positions) * size)
    if backend.weights is not None:
        weights = weights * backend.shards.take_row_values(backend.shards.map_lazy(get_backend_weights), indices)
    max_weight = float(xp.max(weights))
    return Subsample(dataset.select_rows(backend, indices, weights / max_weight), max_weight)


# Tasks that run on each shard. `total_weight` is the sum of the sample weights of all shards, or 0 if there are none.


def _sum_values(backend: Backend, values: Array) -> float:
    chunks = sampling.get_sampling_chunks(backend, SUM_CHUNK_FACTOR)
    return sum(backend.executor.run_tasks(lambda chunk: float(backend.xp.sum(values[chunk])), chunks))


@mark_row_independent
def _sum_weights(backend: Backend) -> float:
    return _sum_values(backend, backend.weights)


def _quantize_sample_weights(backend: Backend, chunk: slice, total_weight: float) -> Array:
    assert backend.weights is not None
    return sampling.quantize_weights(backend, backend.weights[chunk], total_weight)


@mark_row_independent
def _sum_cluster_weights(backend: Backend, labels: Array, n_clusters: int, total_weight: float) -> Array:
    """Return each cluster's sum of quantized weights, or its row count if there are no weights."""

    def sum_chunk(chunk: slice) -> Array:
        int_weights = _quantize_sample_weights(backend, chunk, total_weight) + 1 if total_weight else None
        return sum_segments(int_weights, labels[chunk], n_clusters, backend.xp)

    return sum(backend.executor.run_tasks(sum_chunk, sampling.get_sampling_chunks(backend)))


def _quantize_sensitivities(
    backend: Backend, chunk: slice, labels: Array, costs: Array, base_scores: Array, inertia: float, total_weight: float
) -> Array:
    """Return a chunk's quantized sampling weights for `draw_coreset`. `base_scores` is per cluster and unit weight."""
    xp = backend.xp
    scores = xp.take(base_scores, labels[chunk])
    if backend.weights is not None:
        int_weights = _quantize_sample_weights(backend, chunk, total_weight) + 1
        scores *= xp.astype(int_weights, backend.compute_dtype) * xp.astype(
            backend.weights[chunk] > 0, backend.compute_dtype
        )
    return sampling.quantize_weights(backend, scores + costs[chunk] / (inertia or 1.0), 2.5)
