"""The supported metrics, and overflow-safe norms in the pure Array API."""

import math
from typing import NamedTuple

from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._utils.array_api import Array, Namespace, make_safe_divisor
from xpmeans._utils.parallel import split_range


class Metric(NamedTuple):
    """A distance derived from the p-norm of a difference.

    Cosine distance is half the squared 2-norm of the difference between unit vectors.
    """

    p: float
    is_squared: bool = False
    is_cosine: bool = False
    omits_nan: bool = False  # whether a row may have NaN, which adds nothing to its distances

    @property
    def degree(self) -> int:
        """The degree of homogeneity: scaling the points by `s` scales the distances by `s**degree`."""
        return 0 if self.is_cosine else 2 if self.is_squared else 1


# Squared distances between unit vectors up to this value are rounding error, and count as zero.
COSINE_ZERO_THRESHOLD = 2.0**-100
EUCLIDEAN = Metric(2.0)
NAN_EUCLIDEAN = Metric(2.0, omits_nan=True)
METRICS = {
    "euclidean": EUCLIDEAN,
    "sqeuclidean": Metric(2.0, is_squared=True),
    "manhattan": Metric(1.0),
    "chebyshev": Metric(math.inf),
    "cosine": Metric(2.0, is_squared=True, is_cosine=True),
}


def _divide_by_max_abs(points: Array, xp: Namespace) -> tuple[Array, Array, Array]:
    """Divide each row by its largest magnitude, so that its squared norm cannot overflow or underflow.

    Returns the divided rows, the largest magnitudes (n_points,), and the divided rows' norms (1 for a zero row).
    """
    max_abs = xp.max(xp.abs(points), axis=1)
    ratios = points / make_safe_divisor(max_abs, xp)[:, None]
    return ratios, max_abs, make_safe_divisor(xp.sqrt(compute_sq_norms(ratios, xp)), xp)


def normalize_rows(points: Array, xp: Namespace) -> Array:
    """Return `points` (n_points, n_features) with each row scaled to unit length. Zero rows stay zero."""
    ratios, _, norms = _divide_by_max_abs(points, xp)
    return ratios / norms[:, None]


def compute_inverse_norms(points: Array, xp: Namespace) -> Array:
    """Return the reciprocal of each row's 2-norm, (n_points,). It is 0 for a zero row, or if it would overflow."""
    _, max_abs, norms = _divide_by_max_abs(points, xp)
    inverse_norms = 1 / norms / make_safe_divisor(max_abs, xp)
    return xp.where((max_abs > 0) & xp.isfinite(inverse_norms), inverse_norms, xp.zeros_like(inverse_norms))


def compute_p_norms(vectors: Array, p: float, xp: Namespace) -> Array:
    """Return the p-norms of `vectors` along the last axis, for 1 <= p <= inf."""
    magnitudes = xp.abs(vectors)
    if p == 1:
        return xp.sum(magnitudes, axis=-1)
    max_abs = xp.max(magnitudes, axis=-1)
    if p == math.inf:
        return max_abs
    ratios = magnitudes / make_safe_divisor(max_abs, xp)[..., None]  # at most 1, so their powers cannot overflow
    return max_abs * xp.sum(ratios**p, axis=-1) ** (1 / p)


def aggregate_costs(costs: Array, weights: Array | None, p: float, xp: Namespace) -> float:
    """Combine `costs`, which are distances to the power min(p, 2), into a total of the same kind.

    The total is the weighted p-norm of the distances, to the power min(p, 2). Unlike the sum of their p-th powers,
    it cannot overflow. Totals can be aggregated again.
    """
    if p <= 2:
        return float(xp.sum(costs if weights is None else costs * weights))
    costs = costs if weights is None else costs * weights ** (2 / p)
    return float(compute_p_norms(xp.reshape(costs, (-1,)), p / 2, xp))


def compute_minkowski_distances(points: Array, others: Array, p: float, batch_bytes: int, xp: Namespace) -> Array:
    """Return the p-norm of every difference, (n_points, n_others), with about `batch_bytes` of temporaries."""
    batches = split_range(points.shape[0], batch_bytes // (16 * math.prod(others.shape)))
    return xp.concat([compute_p_norms(points[batch, None, :] - others, p, xp) for batch in batches])
