"""Nesterov momentum for Lloyd's iterations, with an adaptive restart per center (O'Donoghue and Candès, 2015)."""

from xpmeans._backends.metric import normalize_rows
from xpmeans._backends.row_source import RowSource
from xpmeans._utils.array_api import Array
from xpmeans._utils.row_batches import map_row_batches

MOMENTUM = 0.875
# With fewer rows per center, the labels stop changing within tens of iterations, and momentum delays that.
MIN_ROWS_PER_CENTER = 256


def benefits_from_momentum(rows: RowSource, n_clusters: int) -> bool:
    """Return whether momentum shortens a run on `rows`. Sparse rows count by their stored values."""
    return rows.p == 2 and rows.n_samples * rows.values_per_row >= MIN_ROWS_PER_CENTER * n_clusters * rows.n_features


def extrapolate_centers(rows: RowSource, means: Array, previous_means: Array, centers: Array) -> Array:
    """Return the centers for the next assignment, after the assignment to `centers` gave `means`.

    A center continues along the path of its means, unless the update from `centers` pointed backward.
    """
    xp = rows.xp

    def extrapolate(means: Array, previous_means: Array, centers: Array) -> Array:
        velocities = means - previous_means
        is_aligned = xp.sum(velocities * (means - centers), axis=1, keepdims=True) > 0
        extrapolated = means + MOMENTUM * velocities
        if rows.scaling.is_cosine:
            extrapolated = normalize_rows(extrapolated, xp) * rows.scaling.scale
        return xp.where(is_aligned, extrapolated, means)

    return map_row_batches(extrapolate, means, previous_means, centers)
