"""The float32 transform of rows, and the distance bounds that a low-precision cost proves.

A *cost* is a lower bound on a squared distance, in bound units. See `error_bounds` for the derivation.
"""

import numpy as np
from numba import types

from xpmeans._backends.cpu.rows import DenseRows, load_row_values
from xpmeans._backends.cpu.simd import F32, I32, CodeGenerator, Value, simd_intrinsic
from xpmeans._backends.error_bounds import RELATIVE_ERROR_FACTOR, UNDERFLOW_ERROR_FACTOR, ApproxTransform
from xpmeans._backends.scaling import MIN_UPPER_BOUND, ROUND_DOWN, ROUND_UP

# The status that a kernel returns for NaN, infinity, or a row so large that its squares might overflow.
OUT_OF_RANGE = -1
MAX_SQ_NORM = np.float32(2.0**110)


def transform_values(transform: ApproxTransform, stored: Value, shift: Value) -> Value:
    """Scale and shift `stored` values, already converted to the type of `shift`, to float32 in bound units."""
    return stored.fma(transform.scale.to(shift.element), shift).to(F32)


def load_transformed_values(
    rows: DenseRows, transform: ApproxTransform, stored_index: Value, column: Value, lanes: int | None
) -> Value:
    """Load one value, or `lanes` adjacent values, of the row at `stored_index` and apply `transform_values`."""
    return transform_values(
        transform,
        load_row_values(rows, stored_index, column, transform.shift.element, lanes),
        transform.shift.load(column, lanes=lanes),
    )


def compute_row_term(transform: ApproxTransform, sq_norm: Value) -> Value:
    """Return the term that a row adds to each of its costs: its squared norm minus the error bound."""
    return sq_norm - sq_norm.fma(transform.relative_error, transform.underflow_error)


def compute_cost_error(transform: ApproxTransform, row_sq_norm: Value, center_sq_norm: Value) -> Value:
    """Return the maximum amount by which a squared distance can exceed its cost."""
    return (row_sq_norm + center_sq_norm).fma(
        transform.relative_error * RELATIVE_ERROR_FACTOR, transform.underflow_error * UNDERFLOW_ERROR_FACTOR
    )


def bound_center_sq_norm(row_sq_norm: Value, cost: Value) -> Value:
    """Return an upper bound on a center's squared norm given its `cost`, from |c| <= |x| + |x - c| plus the error."""
    return (row_sq_norm + cost.max(0.0)) * 3.7


def exceeds_max_sq_norm(sq_norm: Value) -> Value:
    """Test whether `sq_norm` is NaN or at least `MAX_SQ_NORM`, as integers: float comparisons assume no NaN."""
    return ((sq_norm.bitcast(I32) & 0x7FFFFFFF) < int(MAX_SQ_NORM.view(np.int32))).equals(0)


@simd_intrinsic(types.boolean)
def is_out_of_range(code: CodeGenerator, sq_norm: Value) -> Value:
    """Return `exceeds_max_sq_norm(sq_norm)`; callable from kernels."""
    return exceeds_max_sq_norm(sq_norm)


def sqrt_round_up(sq_dist: Value) -> Value:
    """Return an upper bound on the square root of the float32 `sq_dist`."""
    return sq_dist.call_intrinsic("sqrt").fma(float(ROUND_UP), float(MIN_UPPER_BOUND))


def sqrt_round_down(sq_dist: Value) -> Value:
    """Return a lower bound on the square root of the float32 `sq_dist`, which may be negative."""
    return sq_dist.max(0.0).call_intrinsic("sqrt") * float(ROUND_DOWN)


@simd_intrinsic(types.float32)
def compute_upper_bound(code: CodeGenerator, sq_dist: Value) -> Value:
    """Return a float32 upper bound on a distance, given its square in bound units."""
    return sqrt_round_up(sq_dist.to(F32))


@simd_intrinsic(types.float32)
def compute_lower_bound(code: CodeGenerator, sq_dist: Value) -> Value:
    """Return a float32 lower bound on a distance, given its square in bound units.

    Distances below `MIN_UPPER_BOUND`, whose squares float32 rounds coarsely, give a bound of zero.
    """
    return sqrt_round_down(sq_dist.to(F32) - float(MIN_UPPER_BOUND) ** 2)
