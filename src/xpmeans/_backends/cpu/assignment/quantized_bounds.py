"""Distance bounds from the int16 copies of rows and centers, for `cached_argmin` and `grouped_argmin`.

Integer products are exact, so with the norms of the rounded vectors x' and c', a cost is |x' - c'|² up to a few float32
roundings. By the triangle inequality, |x - c| is within |x - x'| + |c - c'| of |x' - c'|. The error of a squared
distance is thus proportional to the distance, which separates close centers even if they are far from the origin.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.quantization import QUANTIZED_NORM
from xpmeans._backends.cpu.compiler import TILE_CENTERS
from xpmeans._backends.cpu.low_precision import bound_center_sq_norm, compute_cost_error, sqrt_round_down, sqrt_round_up
from xpmeans._backends.cpu.simd import CodeGenerator, Value, simd_intrinsic
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._backends.scaling import compute_gemm_error

SQ_NORM, SCALE = range(2)
# Converting and scaling the integer sums rounds no more often than a float32 product of four features.
RELATIVE_ERROR = np.float32(compute_gemm_error(4, 2**-24))


class QuantizationError(NamedTuple):
    """The error terms of a cost, all float32.

    relative_error, underflow_error : of the arithmetic, as in `ApproxTransform`.
    relative_residual : an upper bound on |x - x'| / |x|.
    max_center_norm : the largest norm to which a center was scaled.
    """

    relative_error: Any
    underflow_error: Any
    relative_residual: Any
    max_center_norm: Any


class Int16Centers(NamedTuple):
    """Quantized centers, padded with at least one center of infinite cost and to whole tiles.

    centers : (n_clusters, n_features) float64, in scaled units.
    words : (n_padded + 1, n_words) int32, as in `QuantizedRows`. `n_words` is a multiple of LANES.
    terms : (2, n_padded) float32: the rounded center's SQ_NORM minus its error, and -2 times the SCALE.
    error : `QuantizationError`.
    sq_bound_scale : as in `ApproxTransform`.
    """

    centers: Any
    words: Any
    terms: Any
    error: Any
    sq_bound_scale: Any


def count_padded_centers(n_clusters: int) -> int:
    """Return the `n_padded` of `Int16Centers`."""
    return (n_clusters // TILE_CENTERS + 1) * TILE_CENTERS


def create_quantization_error(n_features: int, transform: ApproxTransform, max_scale: float) -> QuantizationError:
    """Return the error terms for centers that were quantized with `transform`, at scales of up to `max_scale`."""
    # Each feature is rounded by up to half a step. The extra 10% covers float32 rounding and second-order terms.
    relative_residual = np.float32(0.55 * math.sqrt(n_features) / QUANTIZED_NORM)
    return QuantizationError(
        RELATIVE_ERROR, transform.underflow_error, relative_residual, np.float32(max_scale * QUANTIZED_NORM)
    )


def _bound_residuals(error: QuantizationError, distance: Value, row_scale: Value) -> Value:
    """Return an upper bound on |x - x'| + |c - c'| for a center at about `distance`, from |c| <= |x| + |x - c|."""
    row_norm = row_scale * QUANTIZED_NORM
    return ((row_norm + distance).min(error.max_center_norm) + row_norm) * error.relative_residual


def _bound_arithmetic_error(error: Any, cost: Value, row_sq_norm: Value) -> Value:
    """Return the maximum amount by which |x' - c'|² can exceed its `cost`, which includes the row term."""
    return compute_cost_error(error, row_sq_norm, bound_center_sq_norm(row_sq_norm, cost))


def bound_distance_above(error: QuantizationError, cost: Value, row_sq_norm: Value, row_scale: Value) -> Value:
    """Return an upper bound on the distance whose `cost` includes the row term."""
    distance = sqrt_round_up(cost + _bound_arithmetic_error(error, cost, row_sq_norm))
    return distance + _bound_residuals(error, distance, row_scale)


def bound_distance_below(error: QuantizationError, cost: Value, row_scale: Value) -> Value:
    """Return a lower bound on every distance whose cost, with the row term, is at least `cost`. It may be negative."""
    distance = sqrt_round_down(cost)
    return distance - _bound_residuals(error, distance, row_scale)


def bound_cost(error: QuantizationError, distance: Value, row_scale: Value) -> Value:
    """Return an upper bound on the cost, with the row term, of every center within `distance`."""
    rounded_distance = distance + _bound_residuals(error, distance, row_scale)
    return rounded_distance * rounded_distance


def bound_closer_cost(
    error: QuantizationError, cost: Value, distance: Value, row_sq_norm: Value, row_scale: Value
) -> Value:
    """Return an upper bound on the cost of any center that is at least as close as the one at `cost` and `distance`.

    Rounding a row changes the difference of two costs by 2 (x - x')·(c1 - c2), which is small if the centers are much
    shorter than the rows, as in noisy data. Rounding a center changes its cost by at most about 2 |x - c| |c - c'|.
    """
    max_residual = error.max_center_norm * error.relative_residual
    window = (row_scale.fma(QUANTIZED_NORM, distance) + max_residual) * (max_residual * 4.0)
    return (cost + window + _bound_arithmetic_error(error, cost, row_sq_norm)).min(
        bound_cost(error, distance, row_scale)
    )


@simd_intrinsic(types.float32)
def compute_distance_above(code: CodeGenerator, error: Any, cost: Value, row_sq_norm: Value, row_scale: Value) -> Value:
    """Return `bound_distance_above`; callable from kernels."""
    return bound_distance_above(error, cost, row_sq_norm, row_scale)


@simd_intrinsic(types.float32)
def compute_distance_below(code: CodeGenerator, error: Any, cost: Value, row_scale: Value) -> Value:
    """Return `bound_distance_below`; callable from kernels."""
    return bound_distance_below(error, cost, row_scale)


@simd_intrinsic(types.float32)
def compute_max_cost(code: CodeGenerator, error: Any, distance: Value, row_scale: Value) -> Value:
    """Return `bound_cost`; callable from kernels."""
    return bound_cost(error, distance, row_scale)
