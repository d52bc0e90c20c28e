"""The transform and the error bounds of the low-precision pass, which runs in float32 or less.

Rows and centers are shifted to the origin, scaled to bound units and rounded. The error of the GEMM form is
subtracted from both squared norms in advance, so an *approximate cost* is a lower bound on the squared distance. An
outlying center therefore loosens only the bounds on its own distances.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.scaling import Scaling
from xpmeans._utils.array_api import Array

# The squared distance exceeds an approximate cost by at most
#     RELATIVE_ERROR_FACTOR * relative_error * (|x|² + |c|²) + UNDERFLOW_ERROR_FACTOR * underflow_error.
# That is twice the error, plus a margin that allows using the norms from which the error was already subtracted.
RELATIVE_ERROR_FACTOR = 2.2
UNDERFLOW_ERROR_FACTOR = 3.0
# `compute_gemm_error` is a valid bound only up to this value.
MAX_RELATIVE_ERROR = 0.09


class ApproxTransform(NamedTuple):
    """The affine map from an input row to its low-precision approximation, and the resulting error bounds."""

    shift: Any  # (n_features + 3,) the negated origin in bound units; float32 if that represents every row exactly
    scale: Any  # the factor from input units to bound units
    sq_bound_scale: Any  # the factor from squared scaled units to squared bound units
    relative_error: Any  # float32, relative to the sum of the two squared norms
    underflow_error: Any  # float32, absolute


def create_approx_transform(
    dtype: np.dtype[Any], origin: Array, scaling: Scaling, relative_error: float
) -> ApproxTransform:
    """Create the transform, on the host, for rows of `dtype` around `origin` (n_features,), in scaled units.

    `relative_error` is `compute_gemm_error` plus the error of any rounding to less than float32.
    """
    n_features = len(origin)
    scale = scaling.scale * scaling.bound_scale
    fits_float32 = np.can_cast(dtype, np.float32) and scale >= 2.0**-126
    shift = np.zeros(n_features + 3, np.float32 if fits_float32 else np.float64)
    shift[:n_features] = origin * -scaling.bound_scale
    underflow_error = np.float32(n_features * 2.0**-122)
    return replace_relative_error(
        ApproxTransform(shift, scale, scaling.bound_scale**2, None, underflow_error), relative_error
    )


def replace_relative_error(transform: ApproxTransform, relative_error: float) -> ApproxTransform:
    """Return a copy of `transform` with another `relative_error`."""
    if relative_error > MAX_RELATIVE_ERROR:
        # The bound does not hold for this many features. A huge absolute error makes every distance be recomputed.
        return ApproxTransform(*transform[:3], np.float32(MAX_RELATIVE_ERROR), np.float32(1e36))
    return ApproxTransform(*transform[:3], np.float32(relative_error), transform.underflow_error)


def derive_center_transform(transform: ApproxTransform) -> ApproxTransform:
    """Return the equivalent of `transform` for float64 rows that are already in scaled units, such as centers."""
    return transform._replace(shift=transform.shift.astype(np.float64), scale=math.sqrt(transform.sq_bound_scale))
