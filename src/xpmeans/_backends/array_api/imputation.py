"""Nearest-neighbor imputation in the pure Array API, for the steps that need complete rows."""

import math

import array_api_compat as compat

from xpmeans._utils.array_api import Array, Namespace, make_safe_divisor, matmul, scatter
from xpmeans._utils.parallel import split_range

MIN_DONORS = 64
MAX_DONORS = 1024
MAX_DONOR_VALUES = 2**18
MAX_BATCH_DISTANCES = 2**18


def select_donor_rows(shape: tuple[int, int], max_count: int = MAX_DONORS) -> slice:
    """Return evenly spaced rows of a matrix of `shape`, few enough to compare every incomplete row with."""
    return slice(0, shape[0], -(-shape[0] // max(MIN_DONORS, min(max_count, MAX_DONORS, MAX_DONOR_VALUES // shape[1]))))


def compute_present_medians(points: Array, xp: Namespace) -> Array:
    """Return the median (n_features,) of each column of `points` without its NaN, or 0 if it has only NaN."""
    is_missing = xp.isnan(points)
    counts = xp.count_nonzero(~is_missing, axis=0)
    ascending = xp.sort(xp.where(is_missing, math.inf, points), axis=0, stable=False)
    return xp.where(counts > 0, xp.take_along_axis(ascending, counts[None, :] // 2, axis=0)[0, :], 0.0)


class NeighborImputer:
    """Replaces each NaN by the value of the nearest of `donors` (n_donors, n_features) that has the feature.

    Unlike a mean or a cluster's center, a donor's value neither blurs clusters nor creates them. A row without
    values gets the donors' medians, and a feature that no donor has is replaced by 0.
    """

    def __init__(self, donors: Array, xp: Namespace) -> None:
        self._xp = xp
        self._donors = donors
        self._origin = compute_present_medians(donors, xp)
        is_missing = xp.isnan(donors)
        self._presence = xp.astype(~is_missing, donors.dtype)
        self._is_available = xp.any(~is_missing, axis=0)
        offsets = xp.where(is_missing, 0.0, donors - self._origin)
        self._unit = float(xp.max(xp.abs(offsets))) or 1.0  # keeps the squares in range
        offsets /= self._unit
        sq_offsets = offsets * offsets
        variances = xp.sum(sq_offsets, axis=0) / make_safe_divisor(xp.sum(self._presence, axis=0), xp)
        # The expected squared distance over a row's features, less the row's norm, is [row, presence] @ coefficients.
        self._coefficients = xp.concat([-2 * offsets, xp.where(is_missing, variances, sq_offsets)], axis=1).T

    def impute(self, points: Array) -> Array:
        """Return a copy of the floating-point `points` (n_points, n_features) without NaN."""
        batches = split_range(points.shape[0], MAX_BATCH_DISTANCES // self._donors.shape[0])
        return self._xp.concat([self._impute_batch(points[batch, :]) for batch in batches] or [points])

    def _impute_batch(self, points: Array) -> Array:
        xp = self._xp
        is_missing = xp.isnan(points)
        offsets = xp.where(is_missing, 0.0, (points - self._origin) / self._unit)
        terms = xp.concat([offsets, xp.astype(~is_missing, points.dtype)], axis=1)
        has_no_donor = xp.all(is_missing, axis=1, keepdims=True) | ~self._is_available
        points = xp.where(is_missing & has_no_donor, self._origin, points)
        # Each round takes values from the nearest donor that has any of the features that a row still lacks.
        for _ in range(points.shape[1]):
            rows = xp.nonzero(xp.any(xp.isnan(points), axis=1))[0]
            if not rows.shape[0]:
                break
            incomplete = xp.take(points, rows, axis=0)
            is_missing = xp.isnan(incomplete)
            is_useful = matmul(xp.astype(is_missing, points.dtype), self._presence.T, xp) > 0
            costs = matmul(xp.take(terms, rows, axis=0), self._coefficients, xp)
            max_cost = float(xp.finfo(costs.dtype).max)  # also replaces the overflow of a row far beyond the donors
            costs = xp.where(is_useful, xp.where(costs < max_cost, costs, max_cost), math.inf)
            values = xp.take(self._donors, xp.argmin(costs, axis=1), axis=0)
            points = scatter(points, rows, xp.where(is_missing, values, incomplete), xp=xp)
        return points


def impute_from_neighbors(points: Array) -> Array:
    """Return a copy of the floating-point `points` (n_points, n_features), with NaN imputed from its own rows."""
    xp = compat.array_namespace(points)
    return NeighborImputer(points[select_donor_rows(points.shape), :], xp).impute(points)
