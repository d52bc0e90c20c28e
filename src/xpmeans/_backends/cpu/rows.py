"""Zero-copy access to input rows of any dtype and memory layout, and exact float64 distances to them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from xpmeans._backends.cpu.simd import (
    F32,
    F64,
    I32,
    Buffer,
    CodeGenerator,
    Value,
    Variable,
    concat_values,
    simd_intrinsic,
)
from xpmeans._utils.array_api import Array

# The same on every CPU and in the Array API backend, so that all of them resolve near ties identically.
EXACT_LANES = 8
# Kernels take an empty array in place of None, so that each is compiled only once.
NO_WEIGHTS = np.empty(0)
NO_ROW_INDICES = np.empty(0, np.int32)
NO_BOUNDS = np.empty(0, np.float32)


class DenseRows(NamedTuple):
    """A dense input matrix as kernels take it.

    X : (n_stored_rows, n_features), from `as_kernel_array`.
    scale : float, the factor from input units to scaled units.
    subset_indices : (n_samples,) ascending indices into `X` if the rows are a view of a subset; otherwise None.
    inverse_norms : (n_stored_rows,) float64 factors that normalize each row of `X`, which is then read as float64; or
        None.
    """

    X: Any
    scale: Any
    subset_indices: Any = None
    inverse_norms: Any = None


def get_stored_index(rows: DenseRows, row: Value) -> Value:
    """Return the index of `row` in `rows.X`. A row that is only prefetched may be out of bounds."""
    return row if rows.subset_indices is None else rows.subset_indices.load(row.min(rows.subset_indices.shape[0] - 1))


def as_kernel_array(X: Array) -> Array:
    """Return a read-only view of `X`. A dtype that Numba lacks becomes a raw-bits record field named after it."""
    is_unsupported = X.dtype == np.float16 or not X.dtype.isnative
    view = X.view([(X.dtype.str, f"u{X.itemsize}")] if is_unsupported else X.dtype)
    view.flags.writeable = False
    return view


def get_stored_dtype(X: Buffer) -> np.dtype[Any]:
    """Return the original dtype of an array from `as_kernel_array`."""
    dtype = X.array_type.dtype
    return np.dtype(next(iter(dtype.fields)) if isinstance(dtype, types.Record) else dtype.name)


def load_values(
    X: Buffer, row: Value, column: Value, element: ir.Type, lanes: int | None = None, order: Literal["C", "F"] = "C"
) -> Value:
    """Load one value of `X`, or `lanes` adjacent values, converted to `element` (float32 or float64).

    The values are adjacent in a row, or in a column if both the layout of `X` and `order` are "F".
    """
    dtype = get_stored_dtype(X)
    bits_type = ir.IntType(8 * dtype.itemsize)
    if lanes and X.array_type.layout != order:
        raw = concat_values([X.load(row, column + lane, element=bits_type) for lane in range(lanes)])
    else:
        raw = X.load(row, column, lanes=lanes, element=bits_type)
    if not dtype.isnative:
        raw = raw.call_intrinsic("bswap")
    if dtype.kind == "b":
        return raw.to(I32, signed=False).min(1).to(element)
    if dtype.kind != "f":
        return raw.to(element, signed=dtype.kind == "i")
    # For float16, shift the sign, exponent and mantissa to their float32 positions, then correct the bias.
    if dtype.itemsize == 2:
        shifted = (raw.to(I32) << 13) & ~0x70000000
        return (shifted.bitcast(F32) * 2.0**112).to(element)
    return raw.bitcast(F32 if dtype.itemsize == 4 else F64).to(element)


def load_row_values(
    rows: DenseRows, stored_index: Value, column: Value, element: ir.Type, lanes: int | None = None
) -> Value:
    """Call `load_values` for the row at `stored_index` (from `get_stored_index`) and apply any normalization."""
    values = load_values(rows.X, stored_index, column, element, lanes)
    return values if rows.inverse_norms is None else values * rows.inverse_norms.load(stored_index)


def sum_exact_lanes(totals: Value) -> Value:
    """Return the sum of each `EXACT_LANES` consecutive lanes, added in the order of `compute_exact_sq_dist`."""
    n_sums = totals.lanes // EXACT_LANES
    while totals.lanes > n_sums:
        totals = totals.shuffle(range(0, totals.lanes, 2)) + totals.shuffle(range(1, totals.lanes, 2))
    return totals


def _sum_sq_differences(
    code: CodeGenerator,
    rows: DenseRows,
    row: Value,
    points: Buffer,
    point: Value,
    callback: Callable[[Value, Value], None] = lambda column, difference: None,
) -> Value:
    """Return the float64 squared distance from `row` to `points[point]`, passing each difference to `callback`."""

    def accumulate(total: Variable, column: Value, lanes: int | None) -> None:
        # The scale is a power of two, so fusing it is exact. The square is not fused, to match NumPy.
        scaled = load_row_values(rows, row, column, F64, lanes)
        difference = scaled.fma(rows.scale, points.load(point, column, lanes=lanes) * -1.0)
        callback(column, difference)
        total.value += difference * difference

    row = get_stored_index(rows, row)
    n_features = rows.X.shape[1]
    n_vectorized = n_features & -EXACT_LANES
    total = Variable(code.constant(0, F64))
    with code.if_then(code.constant(0, n_vectorized.element) < n_vectorized):
        totals = Variable(code.constant(0, F64, EXACT_LANES))
        with code.loop(0, n_vectorized, EXACT_LANES) as column:
            accumulate(totals, column, EXACT_LANES)
        # Adjacent lanes are added first, as in NumPy, but in a lane order that needs fewer shuffles.
        total.value = (totals.value.shuffle([0, 4, 2, 6]) + totals.value.shuffle([1, 5, 3, 7])).sum()
    with code.loop(n_vectorized, n_features) as column:
        accumulate(total, column, None)
    return total.value


@simd_intrinsic(types.float64)
def compute_exact_sq_dist(code: CodeGenerator, rows: DenseRows, row: Value, centers: Buffer, center: Value) -> Value:
    """Return the float64 squared distance, in scaled units, from `row` to `centers[center]`. It resolves near ties."""
    return _sum_sq_differences(code, rows, row, centers, center)


@simd_intrinsic()
def prefetch_row(code: CodeGenerator, rows: DenseRows, row: Value) -> None:
    """Prefetch up to eight cache lines of `row`: the hardware prefetcher cannot predict indexed access."""
    values_per_line = 64 // get_stored_dtype(rows.X).itemsize
    with code.loop(0, rows.X.shape[1].min(8 * values_per_line), values_per_line) as column:
        rows.X.prefetch(get_stored_index(rows, row), column)
