"""Detection of a strongly skewed column, and the shifted logarithm that suits it."""

import math
from typing import NamedTuple

import numpy as np

from xpmeans._utils.array_api import Array

MIN_SKEWNESS = 1.0  # the conventional limit of "highly skewed" (Bulmer, 1979)
MIN_STANDARD_ERRORS = 3  # by which the skewness must differ from 0; it matters below 54 values
TRIMMED_FRACTION = 0.005  # at each end, so that a few values cannot decide
MIN_DISTINCT_VALUES = 8
GRID_STRIDE = 3  # the likelihoods use every third quantile
# A smaller width would turn a column with many zeros into an indicator of zero.
MIN_WIDTH_QUANTILE = 0.1
N_CANDIDATE_WIDTHS = 10
GROUP_COUNT_LIMITS = 6, 12
MIN_VALUES_PER_GROUP = 8  # within those limits; more groups would fit single values
MIN_LIKELIHOOD_GAIN = 0.08  # per value; mixtures of normal distributions gain less


class LogTransform(NamedTuple):
    """The increasing function `sign(u) * log(1 + |u|)` of `u = (x - origin) / width`, defined for every x.

    It is linear within `width` of `origin`, which is the end of the column opposite to its tail.
    """

    origin: float
    width: float

    def apply(self, values: Array) -> Array:
        """Return the transformed `values` in a new array. NaN is preserved."""
        deviations = values - self.origin
        result = np.abs(deviations)
        result += self.width  # dividing by it could overflow, and log1p is slower
        np.log(result, out=result)
        result -= math.log(self.width)
        return np.copysign(result, deviations, out=result)

    def invert(self, values: Array) -> Array:
        """Convert transformed `values` back to the original units."""
        with np.errstate(over="ignore"):
            return self.origin + self.width * np.copysign(np.expm1(np.abs(values)), values)


def fit_log_transform(grid: Array, n_values: float) -> LogTransform | None:
    """Return the transform of a strongly skewed column, or None. `grid` is the quantile grid of its `n_values` values.

    Small distant groups also cause skewness, and a logarithm would blur them. So, as in Box and Cox (1964), the
    candidates are compared by likelihood, here under the model of k-means: a few normal groups of equal variance.
    """
    n_trimmed = int(TRIMMED_FRACTION * len(grid))
    values = grid[n_trimmed : len(grid) - n_trimmed]
    value_range = float(values[-1]) - float(values[0])
    if not 0 < value_range < math.inf:
        return None
    distances = (values - values[0]) / value_range
    deviations = distances - distances.sum() / len(distances)
    squares = deviations * deviations
    skewness = (squares * deviations).sum() * math.sqrt(len(values)) / squares.sum() ** 1.5
    if abs(skewness) < max(MIN_SKEWNESS, MIN_STANDARD_ERRORS * math.sqrt(6 / n_values)):
        return None
    if skewness < 0:
        distances = (values[-1] - values[::-1]) / value_range
    if np.count_nonzero(np.diff(distances)) + 1 < MIN_DISTINCT_VALUES:
        return None
    width = _select_width(distances, n_values)
    return LogTransform(float(values[0 if skewness > 0 else -1]), width * value_range) if width else None


def _select_width(distances: Array, n_values: float) -> float | None:
    """Return the most likely width for `distances`, which ascend from 0 to 1, or None if no transform is as good."""
    positive_distances = distances[distances > 0]
    min_width = positive_distances[int(MIN_WIDTH_QUANTILE * len(positive_distances))]
    widths = min_width ** np.linspace(1, 0, N_CANDIDATE_WIDTHS)
    distances = distances[GRID_STRIDE // 2 :: GRID_STRIDE]
    logs = np.log(widths[:, None] + distances)
    max_groups = int(np.clip(n_values / MIN_VALUES_PER_GROUP, *GROUP_COUNT_LIMITS))
    likelihoods = _compute_group_likelihoods(np.vstack([distances, logs]), max_groups, math.log(n_values) / n_values)
    gains = likelihoods[1:] - logs.mean(axis=1) - likelihoods[0]  # the logarithm's derivative is exp(-logs)
    return float(widths[gains.argmax()]) if gains.max() >= MIN_LIKELIHOOD_GAIN else None


def _compute_group_likelihoods(values: Array, max_groups: int, group_penalty: float) -> Array:
    """Return the mean log-likelihood, up to a constant, of each row of ascending `values` in its best number of groups.

    Each step makes the split that most reduces the within-group sum of squares. Each further group costs
    `group_penalty`, as in the Bayesian information criterion.
    """
    n_rows, n_values = values.shape
    deviations = values - values.mean(axis=1, keepdims=True)
    sums = np.cumulative_sum(deviations, axis=1, include_initial=True)
    sq_sums = (deviations * deviations).sum(axis=1)
    min_sq_sums = 1e-12 * sq_sums + np.finfo(np.float64).tiny  # the rounding error of the subtractions
    rows = np.arange(n_rows)
    cuts = np.arange(1, n_values)  # a cut is the index of a group's first value
    starts = np.zeros((n_rows, n_values - 1), np.intp)  # of the group around each cut
    stops = np.full_like(starts, n_values)
    costs = np.zeros(n_rows)  # the entropy of the groups, and their penalties
    likelihoods = -0.5 * np.log(np.maximum(sq_sums, min_sq_sums))
    for _ in range(max_groups - 1):
        left_counts = cuts - starts
        right_counts = stops - cuts
        left_sums = sums[:, 1:-1] - sums[rows[:, None], starts]
        right_sums = sums[rows[:, None], stops] - sums[:, 1:-1]
        differences = left_sums * right_counts - right_sums * left_counts  # 0 at a cut that has been made
        reductions = differences**2 / np.maximum(left_counts * right_counts * (left_counts + right_counts), 1)
        best = reductions.argmax(axis=1)
        sq_sums = sq_sums - reductions[rows, best]
        counts = np.array([left_counts[rows, best], right_counts[rows, best]])
        costs += group_penalty - (counts * np.log(np.maximum(counts, 1) / counts.sum(axis=0))).sum(axis=0) / n_values
        likelihoods = np.maximum(likelihoods, -0.5 * np.log(np.maximum(sq_sums, min_sq_sums)) - costs)
        best_cuts = cuts[best, None]
        starts = np.where(cuts >= best_cuts, np.maximum(starts, best_cuts), starts)
        stops = np.where(cuts < best_cuts, np.minimum(stops, best_cuts), stops)
    return likelihoods
