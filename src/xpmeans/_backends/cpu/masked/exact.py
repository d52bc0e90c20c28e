"""Float64 distances that omit each row's NaN."""

import math
from collections.abc import Callable

from numba import types

from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.rows import (
    DenseRows,
    _sum_sq_differences,
    get_stored_dtype,
    get_stored_index,
    load_row_values,
)
from xpmeans._backends.cpu.simd import F64, Buffer, CodeGenerator, Value, simd_intrinsic
from xpmeans._utils.array_api import Array


class MaskedRows(DenseRows):
    """Rows for which the kernels of `cluster_stats` compile the statistics that omit NaN."""


def is_present(rows: DenseRows, values: Value) -> Value:
    """Test whether `values`, from `load_row_values`, are not NaN. It loads a float16 NaN as at least 2**16."""
    limit = 2.0**16 if get_stored_dtype(rows.X).itemsize == 2 else math.inf
    magnitudes = values.call_intrinsic("fabs")
    return values.wrap(values.builder.fcmp_ordered("<", *magnitudes.broadcast_with(limit)))  # `<` assumes no NaN


def sum_present_sq_differences(
    code: CodeGenerator,
    rows: DenseRows,
    row: Value,
    points: Buffer,
    point: Value,
    callback: Callable[[Value, Value, Value], None] = lambda column, difference, mask: None,
) -> Value:
    """Like `_sum_sq_differences`, with a difference of 0 for NaN. `callback` also receives the mask of the values."""
    stored_index = get_stored_index(rows, row)

    def mask_difference(column: Value, difference: Value) -> None:
        mask = is_present(rows, load_row_values(rows, stored_index, column, F64, difference.lanes))
        difference.raw = mask.where(difference, 0.0).raw  # in place: the caller squares `difference` afterwards
        callback(column, difference, mask)

    return _sum_sq_differences(code, rows, row, points, point, mask_difference)


@simd_intrinsic(types.float64)
def compute_masked_sq_dist(code: CodeGenerator, rows: DenseRows, row: Value, centers: Buffer, center: Value) -> Value:
    """Return the squared distance, in scaled units, from `row` to `centers[center]` over the features of `row`."""
    return sum_present_sq_differences(code, rows, row, centers, center)


@kernel
def compute_sq_distances(rows: DenseRows, start: int, centers: Array, labels: Array, out: Array) -> None:
    """Compute the squared distances from the rows from `start` to all centers, or to their own.

    centers : (n_clusters, n_features) float64, in scaled units.
    labels : (n_samples,) int32; or empty for all centers.
    out : (n_rows, 1) float64 with `labels`, and otherwise (n_rows, n_clusters); output.
    """
    for i in range(len(out)):
        first_center = labels[start + i] if len(labels) else 0
        for j in range(out.shape[1]):
            out[i, j] = compute_masked_sq_dist(rows, start + i, centers, first_center + j)
