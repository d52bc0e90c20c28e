"""The center update in the pure Array API. It reads no rows, so the driver of a sharded fit runs it too."""

from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._backends.row_source import RowSource
from xpmeans._backends.types import (
    COUNT_COLUMN,
    FIRST_SUM_COLUMN,
    SQ_MAGNITUDE_COLUMN,
    SQ_SUM_COLUMN,
    WEIGHT_COLUMN,
    WEIGHT_MAGNITUDE_COLUMN,
    CenterUpdate,
)
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array


def compute_cluster_means(rows: RowSource, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
    """Implement `Backend.update_centers` in the namespace and the precision of `rows`."""
    if rows.omits_nan:
        return _compute_masked_means(rows, stats, shift_points, previous_centers)
    xp = rows.xp
    cluster_weights = stats[:, WEIGHT_COLUMN]
    sums = stats[:, FIRST_SUM_COLUMN:]
    is_nonempty = stats[:, COUNT_COLUMN] > 0
    offsets = sums / array_api.make_safe_divisor(cluster_weights, xp)[:, None]
    centers = xp.where(is_nonempty[:, None], shift_points + offsets, previous_centers)
    inertias = (stats[:, SQ_SUM_COLUMN] - xp.sum(sums * offsets, axis=1)) * xp.astype(is_nonempty, rows.compute_dtype)
    is_stale = is_nonempty & (
        (stats[:, SQ_MAGNITUDE_COLUMN] > rows.max_cancellation_ratio * inertias)
        | (stats[:, WEIGHT_MAGNITUDE_COLUMN] > rows.max_cancellation_ratio * cluster_weights)
    )
    sq_shifts = compute_sq_norms(centers - previous_centers, xp)
    previous_inertias = inertias + cluster_weights * sq_shifts
    return _build_update(rows, centers, is_stale, is_nonempty, previous_inertias, inertias, sq_shifts)


def _compute_masked_means(rows: RowSource, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
    """Compute the mean of each feature's present values: in the cluster, or if it has none, in all clusters.

    After the sums, `stats` has three more blocks of `n_features` columns, over the rows that have the feature: their
    weight, their count, and the accumulated magnitude of their weight.
    """
    xp = rows.xp
    blocks = xp.reshape(stats[:, FIRST_SUM_COLUMN:], (stats.shape[0], -1, rows.n_features))
    sums, weights, counts, weight_magnitudes = xp.unstack(blocks, axis=1)
    has_values = counts > 0
    is_nonempty = stats[:, COUNT_COLUMN] > 0
    weights = xp.where(has_values, weights, 0.0)
    offsets = xp.where(has_values, sums / array_api.make_safe_divisor(weights, xp), 0.0)
    centers = shift_points + offsets
    if not xp.all(has_values):
        fractions = weights / array_api.make_safe_divisor(xp.sum(weights, axis=0), xp)
        centers = xp.where(has_values, centers, xp.sum(fractions * centers, axis=0))
        centers = xp.where(is_nonempty[:, None], centers, previous_centers)
    inertias = xp.where(is_nonempty, stats[:, SQ_SUM_COLUMN] - xp.sum(sums * offsets, axis=1), 0.0)
    is_stale = is_nonempty & (
        (stats[:, SQ_MAGNITUDE_COLUMN] > rows.max_cancellation_ratio * inertias)
        | xp.any(has_values & (weight_magnitudes > rows.max_cancellation_ratio * weights), axis=1)
    )
    sq_shifts = (centers - previous_centers) ** 2
    previous_inertias = inertias + xp.sum(weights * sq_shifts, axis=1)
    return _build_update(rows, centers, is_stale, is_nonempty, previous_inertias, inertias, xp.sum(sq_shifts, axis=1))


def _build_update(rows: RowSource, centers: Array, is_stale: Array, is_nonempty: Array, *terms: Array) -> CenterUpdate:
    """Sum the flags and the `terms` (n_clusters,) of the last three fields of `CenterUpdate`."""
    xp = rows.xp
    flags = xp.astype(is_stale, rows.compute_dtype), xp.astype(~is_nonempty, rows.compute_dtype)
    totals = xp.sum(xp.stack([*flags, *terms]), axis=1)
    n_stale, n_empty, previous_inertia, inertia, sq_shift = (float(totals[index]) for index in range(5))
    return CenterUpdate(centers, is_stale, int(n_stale), int(n_empty), previous_inertia, inertia, sq_shift)
