"""The units in which backends compute, and the rounding error of a squared distance in the GEMM form."""

import math
from typing import NamedTuple

import numpy as np

from xpmeans._utils.array_api import Array, Namespace

# These factors cover the two or three float32 roundings of any single step that computes or updates a bound.
ROUND_UP = np.float32(1 + 2**-21)
ROUND_DOWN = np.float32(1 - 2**-21)
# Added to upper bounds, in bound units, so that underflow cannot make one too small.
MIN_UPPER_BOUND = np.float32(2**-62)


class ValueRangeError(ArithmeticError):
    """A row is not finite, or far exceeds the `max_abs` for which the `Scaling` was created."""


class Scaling(NamedTuple):
    """Power-of-two scale factors that prevent overflow and underflow of squares. Multiplying by them is exact.

    Centers, sums and costs are in *scaled units*: input units times `2**exponent`. The largest value is as large as
    sums of squares allow, which maximizes the range left for small values. Bounds and low-precision distances are
    in *bound units*: scaled units times `bound_scale`.
    """

    exponent: int
    bound_scale: float
    is_cosine: bool = False  # whether the rows are normalized to unit length, so that the centers must be too

    @classmethod
    def from_max_abs(cls, max_abs: float, *, has_float64: bool, rows_fit_float32: bool) -> Scaling:
        """Create the scaling for input values whose magnitude is at most `max_abs`."""
        max_exponent = math.frexp(max_abs)[1]
        exponent = min(472 - max_exponent, 1000) if has_float64 else min(24 - max_exponent, 126)
        bound_exponent = min(40 - max_exponent, 126 if rows_fit_float32 else 1000)
        return cls(exponent, 2.0 ** (bound_exponent - exponent))

    @property
    def scale(self) -> float:
        """The factor from input units to scaled units."""
        return 2.0**self.exponent

    def compute_upper_bound(self, sq_dist: Array, xp: Namespace) -> Array:
        """Convert squared distances in scaled units to float32 distances in bound units, rounding up."""
        return xp.astype(xp.sqrt(sq_dist) * (self.bound_scale * float(ROUND_UP)), xp.float32) + float(MIN_UPPER_BOUND)

    def compute_lower_bound(self, sq_dist: Array, xp: Namespace) -> Array:
        """Convert squared distances in scaled units to float32 distances in bound units, rounding down.

        Negative values of `sq_dist` give zero.
        """
        dist = xp.sqrt(xp.where(sq_dist > 0, sq_dist, xp.zeros_like(sq_dist)))
        return xp.astype(dist * (self.bound_scale * float(ROUND_DOWN)), xp.float32)


def compute_gemm_error(n_features: int, unit_roundoff: float) -> float:
    """Return an `e` such that |x|² + |c|² - 2x·c is within `e * (|x|² + |c|²)` of the true squared distance.

    Here x and c are shifted by a common point and then rounded. The dot product and the row's norm each add at
    most `n_features` roundings of twice that size, in any order of summation. The 12 covers the rounding of x and c
    and the arithmetic on the bound itself; the 2.1 covers the second-order terms while `e` is below 0.09.
    """
    return 2.1 * (n_features + 12) * unit_roundoff
