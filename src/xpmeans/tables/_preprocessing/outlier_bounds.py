"""The range of a column outside which a value is a gross outlier."""

import math

import numpy as np

from xpmeans._utils.array_api import Array

# Each margin puts the bounds of a normal distribution at 5 to 6 standard deviations.
DECILE_MARGIN = 1.85  # times the range from the 10th to the 90th percentile
PERCENTILE_MARGIN = 0.8  # times the range from the 1st to the 99th percentile
STD_MARGIN = 5.6  # times the standard deviation within that range
MIN_MARGIN_STEPS = 3  # in a column of counts or ratings, the next values are no outliers
# A distant group is a cluster if it has this many rows, but at least 1% and at most 5% are required.
MIN_GROUP_ROWS = 5
GROUP_FRACTION_LIMITS = 0.01, 0.05
MAX_GROUP_WIDTH = 2  # relative to the range of the inliers
MAX_DISTANT_GROUP_WIDTH = 1000  # likewise; values of another quantity, such as timestamps, are wider
MAX_WIDTH_TO_GAP_RATIO = 2  # uniformly scattered values have a ratio of 8
UNIT_FACTORS = 1e2, 1e3, 1e6  # such as cents among dollars, or grams among kilograms


def compute_outlier_bounds(
    grid: Array, n_values: int, margin_factor: float, unit_factors: tuple[float, ...] = UNIT_FACTORS
) -> tuple[float, float]:
    """Return the lowest and highest values that are not outliers.

    `grid` is the quantile grid of the column's `n_values` values, after any transform. The deciles, which outliers
    cannot move, select the inliers. The bounds come from their percentiles, which adapt to heavy tails. A wide group
    is not a cluster if division by one of `unit_factors` puts it among the inliers.
    """
    mode = grid[len(grid) // 2]
    is_mode = grid == mode
    # If most values are equal, the others determine the spread.
    values = grid[~is_mode] if len(grid) < 2 * np.count_nonzero(is_mode) < 2 * len(grid) else grid
    decile = len(values) // 10
    low = float(min(mode, values[decile]))
    high = float(max(mode, values[-1 - decile]))
    group_fraction = min(max(MIN_GROUP_ROWS / n_values, GROUP_FRACTION_LIMITS[0]), GROUP_FRACTION_LIMITS[1])
    # A row occupies an integer number of grid points, so the count is slightly reduced. One row is never a group.
    group_size = math.ceil(len(grid) * max(0.95 * group_fraction, 1.5 / n_values))
    while 0 < high - low < math.inf:
        margin = DECILE_MARGIN * margin_factor * (high - low)
        start = values.searchsorted(low - margin)
        stop = values.searchsorted(high + margin, side="right")
        group_low = _find_group_end(-values[:start][::-1], -high, -low, group_size, unit_factors)
        group_high = _find_group_end(values[stop:], low, high, group_size, unit_factors)
        if (-group_low, group_high) == (low, high):
            return _compute_percentile_bounds(values[start:stop], low, high, margin_factor)
        low = -group_low
        high = group_high
    return -math.inf, math.inf


def _find_group_end(tail: Array, low: float, high: float, group_size: int, unit_factors: tuple[float, ...]) -> float:
    """Return the end of the last compact group in the ascending `tail` above `high`, or `high` if there is none.

    A group is compact if it is about as narrow as the inliers from `low` to `high`, or wider but separated by a gap.
    """
    if len(tail) < group_size:
        return high
    inlier_range = high - low
    decile = len(tail) // 10
    start = float(tail[decile])
    end = float(tail[-1 - decile])
    has_wrong_unit = any(0 < low <= (start / 2 + end / 2) / factor <= high for factor in unit_factors)
    # A few scattered values can be close together by chance, so they need a larger gap.
    max_width = (start - high) * min(MAX_WIDTH_TO_GAP_RATIO, len(tail) / group_size)
    if end - start <= min(max_width, MAX_DISTANT_GROUP_WIDTH * inlier_range) and not has_wrong_unit:
        return end
    with np.errstate(over="ignore", invalid="ignore"):
        ends = tail[group_size - 1 :]
        return float(ends[ends - tail[: len(ends)] <= MAX_GROUP_WIDTH * inlier_range].max(initial=high))


def _compute_percentile_bounds(inliers: Array, low: float, high: float, margin_factor: float) -> tuple[float, float]:
    """Return bounds around the central 98% of the ascending `inliers`, and around `low` and `high`."""
    percentile = len(inliers) // 100
    central = inliers[percentile : len(inliers) - percentile]
    low = min(low, float(central[0]))
    high = max(high, float(central[-1]))
    unit_values = (central - low) / (high - low)  # their squares cannot overflow
    mean = float(unit_values.mean())
    std_margin = STD_MARGIN * margin_factor * float(unit_values.std())
    steps = np.diff(unit_values)
    margin = max(PERCENTILE_MARGIN * margin_factor, MIN_MARGIN_STEPS * float(steps[steps > 0].min(initial=1)))
    return (
        low + (high - low) * min(-margin, mean - std_margin),
        low + (high - low) * max(1 + margin, mean + std_margin),
    )
