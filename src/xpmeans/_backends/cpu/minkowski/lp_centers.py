"""Kernels for the one-dimensional Lp centers of `array_api.lp_centers`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from xpmeans._backends.array_api.lp_centers import MAX_NEWTON_STEPS, TOLERANCE_EXPONENT
from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._backends.cpu.power import compute_power
from xpmeans._backends.cpu.rows import DenseRows, get_stored_index, load_row_values, prefetch_row
from xpmeans._backends.cpu.simd import F64, I64, Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._utils.array_api import Array

EPS = 2.0**-52
VECTOR_WIDTH = 8
FLOAT64_TUPLE_4 = types.UniTuple(types.float64, 4)


@simd_intrinsic()
def _copy_row(
    code: CodeGenerator, rows: DenseRows, row: Value, first_column: Value, values: Buffer, slot: Value
) -> None:
    """Copy the features of `row` from `first_column` on into `values[:, slot]`, in scaled units."""
    stored_index = get_stored_index(rows, row)
    with code.loop(0, values.shape[0]) as column:
        values.store(load_row_values(rows, stored_index, first_column + column, F64) * rows.scale, column, slot)


@kernel
def copy_columns(rows: DenseRows, row_indices: Array, first_column: int, values: Array) -> None:
    """Copy consecutive features of some rows, transposed and in scaled units.

    row_indices : (n_rows,) integer.
    values : (n_columns, n_rows) float64, output for the features from `first_column`.
    """
    for slot, row in enumerate(row_indices):
        prefetch_row(rows, row_indices[min(slot + 8, len(row_indices) - 1)])
        _copy_row(rows, row, first_column, values, slot)


def _compute_weighted_sums(
    code: CodeGenerator, values: Buffer, weights: Buffer, n_sums: int, compute_terms: Callable[..., list[Value]]
) -> list[Value]:
    """Return the weighted sums of the `n_sums` results of `compute_terms(value, index)`."""
    totals = {lanes: [Variable(code.constant(0, F64, lanes)) for _ in range(n_sums)] for lanes in (VECTOR_WIDTH, None)}

    def accumulate(index: Value, lanes: int | None) -> None:
        for total, term in zip(totals[lanes], compute_terms(values.load(index, lanes=lanes), index), strict=True):
            total.value = term.fma(weights.load(index, lanes=lanes), total.value)

    code.vector_loop(values.shape[0], (VECTOR_WIDTH,), accumulate)
    return [
        vector_total.value.sum() + scalar_total.value
        for vector_total, scalar_total in zip(totals[VECTOR_WIDTH], totals[None], strict=True)
    ]


def _make_tuple(code: CodeGenerator, sums: list[Value]) -> Value:
    """Pack four float64 scalars into a tuple that a kernel can unpack."""
    return sums[0].wrap(code.context.make_tuple(code.builder, FLOAT64_TUPLE_4, [value.raw for value in sums]))


@simd_intrinsic(types.float64)
def _sum_absolute_deviations(code: CodeGenerator, values: Buffer, weights: Buffer, center: Value) -> Value:
    """Return the weighted sum of `abs(values - center)`."""
    return _compute_weighted_sums(code, values, weights, 1, lambda value, _: [(value - center).call_intrinsic("fabs")])[
        0
    ]


@simd_intrinsic(FLOAT64_TUPLE_4)
def _find_values_in_range(
    code: CodeGenerator, values: Buffer, weights: Buffer, low: Value, high: Value, indices: Buffer
) -> Value:
    """Write the indices of the values in [`low`, `high`] to `indices`.

    Return the weight below `low`, the weight up to `high`, the total weight and the number of indices.
    """
    count = Variable(code.constant(0, I64))
    one = code.constant(1, F64)

    def compute_terms(value: Value, index: Value) -> list[Value]:
        indices.append_indices(count, index, (value < low).equals(0) & (value <= high))
        return [(value < low).where(one, 0.0), (value <= high).where(one, 0.0), one]

    return _make_tuple(code, [*_compute_weighted_sums(code, values, weights, 3, compute_terms), count.value.to(F64)])


@inline_function
def _quickselect_weighted(values: Array, weights: Array, indices: Array, target_weight: float) -> float:
    """Return the value at which the cumulative weight of `values[indices]` reaches `target_weight`.

    If it equals `target_weight` exactly, return the midpoint to the next value. `indices` is overwritten.
    """
    count = len(indices)
    next_value = np.inf
    iteration = 0
    while True:
        iteration += 1
        pivot = values[indices[iteration * 2654435761 % count]]
        weight_below = 0.0
        weight_equal = 0.0
        min_above = np.inf
        for i in range(count):
            value = values[np.uintp(indices[i])]
            weight = weights[np.uintp(indices[i])]
            weight_below = weight_below + weight * (value < pivot)
            weight_equal = weight_equal + weight * (value == pivot)
            min_above = min(min_above, value if value > pivot else np.inf)
        is_below = weight_below > 0 and target_weight <= weight_below
        if not is_below and (target_weight <= weight_below + weight_equal or min_above == np.inf):
            min_above = min(min_above, next_value)
            return (
                (pivot + min_above) / 2
                if target_weight >= weight_below + weight_equal and min_above < np.inf
                else pivot
            )
        next_value, target_weight, n_kept = (
            (pivot, target_weight, 0) if is_below else (next_value, target_weight - weight_below - weight_equal, 0)
        )
        for i in range(count):
            value, indices[n_kept] = values[np.uintp(indices[i])], indices[i]
            n_kept += value < pivot if is_below else value > pivot
        count = n_kept


@kernel
def compute_medians(values: Array, weights: Array, indices: Array, centers: Array, costs: Array) -> None:
    """Compute the weighted median of each set of values.

    A median moves little between iterations, so the search starts in a narrow range around the previous one.

    values : (n_sets, n_values) float64.
    weights : (n_values,) float64, positive.
    indices : (n_values + 8,) int32 scratch.
    centers : (n_sets,) float64, the previous centers; overwritten with the medians.
    costs : (2, n_sets) float64, output: each set's cost before and after, as `array_api.lp_centers` defines it.
    """
    total = 0.0
    for weight in weights:
        total += weight
    for i, previous in enumerate(centers):
        costs[0, i] = _sum_absolute_deviations(values[i], weights, previous)
        initial_radius = 2 * costs[0, i] / total / np.sqrt(len(weights))
        for radius in (initial_radius, 8 * initial_radius, np.inf):
            weight_below, weight_up_to, total_weight, count = _find_values_in_range(
                values[i], weights, previous - radius, previous + radius, indices
            )
            if 2 * weight_below < total_weight < 2 * weight_up_to:
                centers[i] = _quickselect_weighted(
                    values[i], weights, indices[: int(count)], total_weight / 2 - weight_below
                )
                break
        costs[1, i] = _sum_absolute_deviations(values[i], weights, centers[i])


@simd_intrinsic(FLOAT64_TUPLE_4)
def _compute_derivative_sums(
    code: CodeGenerator, values: Buffer, weights: Buffer, center: Value, inverse_unit: Value, exponent: Value
) -> Value:
    """Return the weighted sums of |x|**`exponent` times 1, x, |x| and x², for x = (value - center) * `inverse_unit`."""

    def compute_terms(value: Value, _: Value) -> list[Value]:
        offset = (value - center) * inverse_unit
        curvature = compute_power(code, magnitude := (offset.call_intrinsic("fabs") + EPS * EPS).min(1.0), exponent)
        return [curvature, curvature * offset, curvature * magnitude, curvature * offset * offset]

    return _make_tuple(code, _compute_weighted_sums(code, values, weights, 4, compute_terms))


@simd_intrinsic(types.float64)
def _compute_signed_max(code: CodeGenerator, values: Buffer, sign: Value) -> Value:
    """Return the maximum of `sign * values`."""
    maxima = {lanes: Variable(code.constant(-np.inf, F64, lanes)) for lanes in (2 * VECTOR_WIDTH, None)}

    def update_max(index: Value, lanes: int | None) -> None:
        maxima[lanes].value = maxima[lanes].value.max(values.load(index, lanes=lanes) * sign)

    code.vector_loop(values.shape[0], (2 * VECTOR_WIDTH,), update_max)
    return maxima[2 * VECTOR_WIDTH].value.reduce_to(1, Value.max)[0].max(maxima[None].value)


@kernel
def minimize_by_newton(values: Array, weights: Array, p: float, exponent: Any, centers: Array, costs: Array) -> None:
    """Compute the Lp center of each set of values by Newton's method, safeguarded by bisection.

    values : (n_sets, n_values) float64.
    weights : (n_values,) float64, positive.
    exponent : `as_exponent(p - 2)`.
    centers : (n_sets,) float64, the initial estimates; overwritten with the minimizers.
    costs : (2, n_sets) float64, output: each set's cost before and after, as `array_api.lp_centers` defines it.
    """
    for i, center in enumerate(centers):
        min_value = -_compute_signed_max(values[i], -1.0)
        max_value = _compute_signed_max(values[i], 1.0)
        low = min_value
        high = max_value
        last_step = 2 * (max_value - min_value)
        for n_steps in range(MAX_NEWTON_STEPS):
            unit = max(max_value - center, center - min_value, 2.0**-1000)
            curvature, negative_gradient, scale, cost = _compute_derivative_sums(
                values[i], weights, center, 1 / unit, exponent
            )
            centers[i], costs[1, i] = center, (unit * cost ** (1 / p)) ** min(p, 2.0)
            costs[0, i] = costs[0, i] if n_steps else costs[1, i]
            if not min_value <= center <= max_value:
                center = min(max(center, min_value), max_value)
                continue
            low = center if negative_gradient > 0 else low
            high = center if negative_gradient < 0 else high
            is_bracket_tight = high - low <= max(EPS**TOLERANCE_EXPONENT * unit, 2 * EPS * abs(center))
            if is_bracket_tight or abs(negative_gradient) <= EPS**TOLERANCE_EXPONENT * scale:
                break
            step = unit * negative_gradient / ((p - 1) * curvature)
            step = step if low < center + step < high and 2 * abs(step) < last_step else (low + high) / 2 - center
            center = center + step
            last_step = abs(step)
