"""Globally optimal centers for data with one feature. The dynamic program is serial, so it runs on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.dispatch import solve_sorted_univariate
from xpmeans._backends.sharded import mark_row_independent
from xpmeans._execution.dataset import Dataset
from xpmeans._utils.array_api import Array, move_array, to_numpy
from xpmeans._utils.parallel import run_interruptibly, split_range

MIN_INTERRUPTIBLE_VALUES = 2**21  # a problem of this size takes long enough to delay Ctrl-C

Histogram = tuple[Array, Array]  # NumPy arrays of the ascending distinct values and of their total weights


def solve_univariate_problems(values: Array, weights: Array | None, offsets: Array, n_clusters: int) -> Array:
    """Return the optimal centers (n_problems, n_clusters) in float64, as `solve_sorted_univariate` does.

    The problems are padded to the largest one, so they should have similar sizes.

    values : (n_values,) finite NumPy array, in any units and order.
    weights : (n_values,) non-negative NumPy array with a finite sum, or None for unit weights.
    offsets : (n_problems + 1,) NumPy array. Problem `i` is `values[offsets[i]:offsets[i + 1]]`, which is not empty.
    """
    sizes = np.diff(offsets)
    columns = np.arange(sizes.max())
    is_padding = columns >= sizes[:, None]
    padded_values = np.take(values, offsets[:-1, None] + columns, mode="clip").astype(np.float64, copy=False)
    padded_values[is_padding] = np.inf
    if weights is None:
        padded_values.sort()
        return solve_sorted_univariate(padded_values, 1.0 - is_padding, n_clusters)
    order = np.argsort(padded_values, stable=True)  # the order of equal values must not depend on the padding
    padded_weights = np.take(weights, offsets[:-1, None] + order, mode="clip").astype(np.float64, copy=False)
    padded_weights[is_padding] = 0
    return solve_sorted_univariate(np.take_along_axis(padded_values, order, axis=1), padded_weights, n_clusters)


def find_optimal_centers(dataset: Dataset, backend: Backend, n_clusters: int, max_distinct_values: int) -> Array | None:
    """Return the globally optimal centers (n_clusters, 1) in scaled units, or None if the method does not apply.

    It needs one feature, the Euclidean metric, and at most `max_distinct_values` distinct values, counted by shard.
    """
    if backend.n_features != 1 or backend.p != 2 or backend.scaling.is_cosine:
        return None
    dataset.validate_sample(backend)
    shards = backend.shards
    histograms = shards.map_lazy(_compute_histogram, max_distinct_values)
    n_values = sum(shards.gather_results(_count_values, histograms))
    if n_values > max_distinct_values:
        return None
    centers = _run_on_values(n_values, _solve_histograms, shards.gather_results(_get_histogram, histograms), n_clusters)
    return move_array(centers, backend.xp, backend.device, backend.compute_dtype)


def _run_on_values[T](n_values: int, task: Callable[..., T], *arguments: Any) -> T:
    """Return `task(*arguments)`, from another thread if processing `n_values` values would delay Ctrl-C."""
    return run_interruptibly(task, *arguments) if n_values >= MIN_INTERRUPTIBLE_VALUES else task(*arguments)


def _solve_histograms(histograms: list[Histogram], n_clusters: int) -> Array:
    """Return the optimal centers (n_clusters, 1) of the union of `histograms`, which may be overwritten."""
    values, weights = _merge_histograms(histograms)
    return solve_sorted_univariate(values[None, :], weights[None, :], n_clusters)[0, :, None]


def _compute_histogram(backend: Backend, max_distinct_values: int) -> Histogram:
    """Return the histogram of one shard, or that of its first rows if they exceed `max_distinct_values`."""
    histograms: list[Histogram] = []
    for chunk in split_range(backend.n_samples, max_distinct_values // 2):
        values = to_numpy(backend.get_scaled_rows(chunk))[:, 0].astype(np.float64, copy=False)
        weights = None if backend.weights is None else to_numpy(backend.weights[chunk])
        histogram = _run_on_values(len(values), _sum_weights_by_value, values, weights)
        histograms = [_merge_histograms([*histograms, histogram])]
        if len(histograms[0][0]) > max_distinct_values:
            break
    return _merge_histograms(histograms)


@mark_row_independent
def _count_values(backend: Backend, histogram: Histogram) -> int:
    return len(histogram[0])


@mark_row_independent
def _get_histogram(backend: Backend, histogram: Histogram) -> Histogram:
    return histogram


def _merge_histograms(histograms: list[Histogram]) -> Histogram:
    if len(histograms) == 1:
        return histograms[0]
    values, weights = (np.concatenate([np.empty(0), *(entry[part] for entry in histograms)]) for part in (0, 1))
    return _sum_weights_by_value(values, weights)


def _sum_weights_by_value(values: Array, weights: Array | None) -> Histogram:
    if weights is None:
        distinct_values, counts = np.unique(values, return_counts=True)
        return distinct_values, counts.astype(np.float64)
    has_weight = weights > 0  # the other rows must not count toward `max_distinct_values`
    distinct_values, inverse = np.unique(values[has_weight], return_inverse=True)
    return distinct_values, np.bincount(inverse, weights[has_weight]).astype(np.float64, copy=False)
