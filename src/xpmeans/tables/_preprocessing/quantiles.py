"""Weighted quantiles of a column. Integer weights give the same results as repeated rows."""

import numpy as np

from xpmeans._utils.array_api import Array

GRID_SIZE = 1000


def resample_evenly(values: Array, weights: Array | None, size: int) -> Array:
    """Return the `values` at the midpoints of `size` intervals of equal weight. The total weight must be positive."""
    fractions = (np.arange(size) + 0.5) / size
    if weights is None:
        return values[(fractions * len(values)).astype(np.intp)]
    cumulative_weights = np.cumsum(weights)
    return values[cumulative_weights.searchsorted(fractions * cumulative_weights[-1], side="right")]


def compute_quantile_grid(values: Array, weights: Array | None) -> Array:
    """Return `GRID_SIZE` evenly spaced quantiles of the non-empty `values`. Each is one of the values."""
    return resample_evenly(*_sort_values(values, weights), GRID_SIZE)


def compute_quartiles(values: Array, weights: Array | None) -> list[float]:
    """Return the lower quartile, the median and the upper quartile, interpolated linearly as in NumPy."""
    if weights is None:
        return np.percentile(values, [25, 50, 75]).tolist()
    values, weights = _sort_values(values, weights)
    # A value with weight w occupies w consecutive ranks, so the smallest weight must be at least 1.
    counts = weights / min(1, weights.min())
    last_ranks = np.cumsum(counts) - 1
    ranks = np.column_stack([last_ranks - (counts - 1), last_ranks]).reshape(-1)
    return np.interp(last_ranks[-1] * np.array([0.25, 0.5, 0.75]), ranks, values.repeat(2)).tolist()


def _sort_values(values: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return `values` in ascending order, and their `weights` or None."""
    if weights is None:
        return np.sort(values), None
    order = np.argsort(values, kind="stable")
    return values[order], weights[order]
