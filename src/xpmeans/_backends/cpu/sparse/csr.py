"""Kernels for CSR rows and dense centers. Their time is proportional to the number of stored values."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.compiler import LANES, inline_function, kernel
from xpmeans._backends.cpu.low_precision import compute_lower_bound, compute_upper_bound
from xpmeans._backends.cpu.pairwise.packing import compute_inverse_norm
from xpmeans._backends.cpu.simd import (
    F32,
    F64,
    I64,
    Buffer,
    CodeGenerator,
    Value,
    Variable,
    concat_values,
    simd_intrinsic,
)
from xpmeans._utils.array_api import Array

# A squared distance from dot products loses only a few bits if it exceeds this fraction of the center's squared norm.
CANCELLATION_THRESHOLD = 1 / 16
MAX_ACCUMULATORS = 8  # vectors that fit in registers
PADDING_SQ_DIST = 2.0**120  # larger than any squared distance in bound units
# Maps (stored values in scaled units, their index, their lane count) to the terms of a sum.
Term = Callable[[Value, Value, int | None], Value]


class CsrRows(NamedTuple):
    """A CSR input matrix as kernels take it.

    indptr, indices, data : SciPy's CSR arrays.
    subset_indices : (n_samples,) indices of the stored rows that form a subset; or empty for all rows.
    inverse_norms : (n_stored_rows,) float64 factors that normalize each stored row; or empty.
    scale : float, the factor from input units to scaled units.
    bound_scale : float, the factor from scaled units to bound units.
    """

    indptr: Any
    indices: Any
    data: Any
    subset_indices: Any
    inverse_norms: Any
    scale: Any
    bound_scale: Any


class CsrPackedCenters(NamedTuple):
    """Centers with a lazy scale factor each, so that scaling a center needs no pass over its features.

    centers : (n_clusters, n_features) float64, in scaled units, before the factors.
    factors : (n_clusters,) float64.
    sq_norms : (n_clusters, 2) float64 high and low parts of the squared norms, before the factors.
    tiles : (n_features, n_clusters rounded up to LANES) float32, in bound units; or empty if no float32 pass is needed.
    """

    centers: Any
    factors: Any
    sq_norms: Any
    tiles: Any


class CsrWorkspace(NamedTuple):
    """Per-thread scratch. Each array is (n_clusters rounded up to LANES,) float32, in bound units.

    sq_norms : the squared norms of the centers.
    factors : -2 times the factors of the centers.
    lower, upper : bounds on the squared distances of one row.
    """

    sq_norms: Any
    factors: Any
    lower: Any
    upper: Any


@inline_function
def get_row_extent(rows: CsrRows, row: int) -> tuple[Any, Any, float]:
    """Return the start and the stop of `row` in `rows.data`, and its normalization factor (1 if there is none)."""
    stored_index = np.uintp(rows.subset_indices[np.uintp(row)] if len(rows.subset_indices) else row)
    inverse_norm = rows.inverse_norms[stored_index] if len(rows.inverse_norms) else 1.0
    return np.uintp(rows.indptr[stored_index]), np.uintp(rows.indptr[stored_index + np.uintp(1)]), inverse_norm


@simd_intrinsic()
def _prefetch_range(code: CodeGenerator, rows: CsrRows, first: Value, stop: Value) -> None:
    """Prefetch up to 256 stored values from `first`, and their column indices."""
    with code.loop(first, stop.min(first + 256), 8) as index:
        rows.data.prefetch(index)
        rows.indices.prefetch(index)


@inline_function
def prefetch_row(rows: CsrRows, row: int) -> None:
    """Prefetch `row`: the hardware prefetcher cannot predict indexed access."""
    first, stop, _ = get_row_extent(rows, row)
    _prefetch_range(rows, first, stop)


def _add_two_sum(high: Any, low: Any, term: Any) -> tuple[Any, Any]:
    """Add `term` to the double-double (`high`, `low`) by Knuth's TwoSum: `low` accumulates the rounding errors."""
    total = high + term
    rounded_term = total - high
    return total, low + ((high - (total - rounded_term)) + (term - rounded_term))


add_compensated = inline_function(_add_two_sum)


@simd_intrinsic()
def compute_compensated_sq_norm(code: CodeGenerator, centers: Buffer, center: Value, sq_norms: Buffer) -> None:
    """Store the squared norm of `centers[center]` in `sq_norms[center]`, as high and low parts."""
    sums = {lanes: [Variable(code.constant(0, F64, lanes)) for _ in range(2)] for lanes in (16, None)}

    def accumulate(lanes: int | None, term: Value) -> None:
        high, low = sums[lanes]
        high.value, low.value = _add_two_sum(high.value, low.value, term)

    def add_square(column: Value, lanes: int | None) -> None:
        value = centers.load(center, column, lanes=lanes)
        accumulate(lanes, value * value)

    code.vector_loop(centers.shape[1], (16,), add_square)
    for lane in range(16):
        accumulate(None, sums[16][0].value[lane])
    sq_norms.store(sums[None][0].value, center, 0)
    sq_norms.store(sums[None][1].value + sums[16][1].value.sum(), center, 1)


@kernel
def _compute_compensated_sq_norms(centers: Array, sq_norms: Array) -> None:
    """Compute squared norms to about 28 digits, so that subtracting a row's columns from one loses little.

    centers : (n_clusters, n_features) float64.
    sq_norms : (n_clusters, 2) float64, output: the high and low parts.
    """
    for center in range(len(centers)):
        compute_compensated_sq_norm(centers, center, sq_norms)


def attach_sq_norms(centers: Array, sq_norms: Array | None = None) -> CsrPackedCenters:
    """Return `centers` packed without tiles. `sq_norms`, if given, are from an earlier call for the same centers."""
    centers = np.ascontiguousarray(centers)
    if sq_norms is None:
        _compute_compensated_sq_norms(centers, sq_norms := np.empty((len(centers), 2)))
    return CsrPackedCenters(centers, np.ones(len(centers)), sq_norms, np.empty((0, 0), np.float32))


def _sum_over_row(
    code: CodeGenerator, rows: CsrRows, first: Value, stop: Value, inverse_norm: Value, term: Term
) -> Value:
    """Return the float64 sum of `term` over the stored values `first:stop`, in scaled units."""
    totals = {lanes: Variable(code.constant(0, F64, lanes)) for lanes in (8, None)}

    def accumulate(offset: Value, lanes: int | None) -> None:
        value = rows.data.load(first + offset, lanes=lanes).to(F64) * inverse_norm * rows.scale
        totals[lanes].value += term(value, first + offset, lanes)

    code.vector_loop(stop - first, (8,), accumulate)
    return totals[8].value.sum() + totals[None].value


@simd_intrinsic(types.float64)
def compute_row_sq_norm(code: CodeGenerator, rows: CsrRows, first: Value, stop: Value, inverse_norm: Value) -> Value:
    """Return the squared norm of the stored values `first:stop`, in scaled units."""
    return _sum_over_row(code, rows, first, stop, inverse_norm, lambda value, *_: value * value)


@simd_intrinsic(types.float64)
def _compute_partial_sq_dist(
    code: CodeGenerator,
    rows: CsrRows,
    first: Value,
    stop: Value,
    inverse_norm: Value,
    packed: CsrPackedCenters,
    center: Value,
) -> Value:
    """Return |x - c|² - |c|² for the row with the stored values `first:stop`."""
    minus_twice_factor = packed.factors.load(center) * -2.0

    def compute_term(value: Value, index: Value, lanes: int | None) -> Value:
        coordinates = [packed.centers.load(center, rows.indices.load(index + lane)) for lane in range(lanes or 1)]
        return value * (concat_values(coordinates) if lanes else coordinates[0]).fma(minus_twice_factor, value)

    return _sum_over_row(code, rows, first, stop, inverse_norm, compute_term)


@inline_function
def _get_center_sq_norm(packed: CsrPackedCenters, center: int) -> float:
    """Return the squared norm of `center`, including its factor."""
    return packed.sq_norms[center, 0] * packed.factors[center] ** 2


@inline_function
def _compute_exact_sq_dist(rows: CsrRows, row: int, packed: CsrPackedCenters, center: int) -> float:
    """Return a squared distance from direct differences in the row's columns and the center's squares elsewhere."""
    first, stop, inverse_norm = get_row_extent(rows, row)
    stored_sum = high = low = 0.0
    for index in range(first, stop):
        coordinate = packed.centers[np.uintp(center), np.uintp(rows.indices[index])]
        difference = rows.data[index] * inverse_norm * rows.scale - coordinate * packed.factors[center]
        stored_sum += difference * difference
        high, low = add_compensated(high, low, coordinate * coordinate)
    unstored_sum = (packed.sq_norms[center, 0] - high) + (packed.sq_norms[center, 1] - low)
    sq_factor = packed.factors[center] ** 2
    # Too few significant digits are left: sum the other columns directly.
    if (stored_sum or unstored_sum) and stored_sum + unstored_sum * sq_factor < 2.0**-70 * high * sq_factor:
        unstored_sum = 0.0
        index = first
        for column, coordinate in enumerate(packed.centers[center]):
            if index < stop and rows.indices[index] == column:
                index += np.uintp(1)
            else:
                unstored_sum += coordinate * coordinate
    return stored_sum + max(unstored_sum, 0.0) * sq_factor


@inline_function
def compute_sq_dist(rows: CsrRows, row: int, packed: CsrPackedCenters, center: int) -> tuple[float, bool]:
    """Return the squared distance from `row` to `center`, and whether cancellation required the exact formula."""
    first, stop, inverse_norm = get_row_extent(rows, row)
    sq_norm = _get_center_sq_norm(packed, center)
    sq_dist = sq_norm + _compute_partial_sq_dist(rows, first, stop, inverse_norm, packed, center)
    is_near = sq_dist < CANCELLATION_THRESHOLD * sq_norm
    return _compute_exact_sq_dist(rows, row, packed, center) if is_near else sq_dist, is_near


@kernel
def transpose_centers(centers: Array, bound_scale: float, start: int, stop: int, tiles: Array) -> None:
    """Transpose features `start:stop` of the centers into `tiles`.

    centers : (n_clusters, n_features) float64, in scaled units.
    tiles : (n_features, n_clusters rounded up to LANES) float32, output in bound units, zero-padded.
    """
    for first in range(start, stop, 64):
        for center in range(tiles.shape[1]):
            for column in range(np.uintp(first), np.uintp(min(first + 64, stop))):
                tiles[column, center] = centers[center, column] * bound_scale if center < len(centers) else 0.0


def _emit_row_product(
    code: CodeGenerator, rows: CsrRows, first: Value, stop: Value, inverse_norm: Value, tiles: Buffer, dots: Buffer
) -> Value:
    """Store the product of a row, in bound units, and the matrix `tiles` in `dots`. Return the row's squared norm.

    The width of `tiles` is a multiple of the vector width, or 2 for float64.
    """
    element = tiles.element
    width = tiles.shape[1]
    row_sq_norm = Variable(code.constant(0, F64))
    vector_lanes = LANES if element == F32 else LANES // 2

    def multiply_columns(center: Value, lanes: int, n_vectors: int) -> None:
        n_chains = max(1, 4 // n_vectors)  # independent chains hide the multiply-add latency
        totals = [[Variable(code.constant(0, element, lanes)) for _ in range(n_vectors)] for _ in range(n_chains)]
        squares = {count: Variable(code.constant(0, F64, count)) for count in (max(2, n_chains), None)}

        def accumulate(offset: Value, count: int | None) -> None:
            values = (
                rows.data.load(first + offset, lanes=count).to(F64) * inverse_norm * (rows.scale * rows.bound_scale)
            )
            squares[count].value = values.fma(values, squares[count].value)
            for chain in range(count or 1):
                value = values.to(element)[chain] if count else values.to(element)
                column = rows.indices.load(first + offset + chain)
                for i, total in enumerate(totals[chain % n_chains]):
                    total.value = tiles.load(column, center + i * lanes, lanes=lanes).fma(value, total.value)

        code.vector_loop(stop - first, (max(2, n_chains),), accumulate)
        row_sq_norm.value = squares[max(2, n_chains)].value.sum() + squares[None].value
        for i, chains in enumerate(zip(*totals, strict=True)):
            dots.store(reduce(Value.__add__, (total.value for total in chains)), center + i * lanes)

    with code.loop(0, width, MAX_ACCUMULATORS * vector_lanes) as center:
        n_remaining = (width - center).min(MAX_ACCUMULATORS * vector_lanes)
        shapes = [(vector_lanes, n_vectors) for n_vectors in range(1, MAX_ACCUMULATORS + 1)]
        for lanes, n_vectors in shapes + ([(2, 1)] if element == F64 and vector_lanes > 2 else []):
            with code.if_then(n_remaining.equals(lanes * n_vectors)):
                multiply_columns(center, lanes, n_vectors)
    return row_sq_norm.value


multiply_row = simd_intrinsic(types.float64)(_emit_row_product)


def allocate_workspace(packed: CsrPackedCenters) -> CsrWorkspace:
    """Allocate a `CsrWorkspace` for the tiles of `packed`."""
    return CsrWorkspace(*np.empty((4, packed.tiles.shape[1]), np.float32))


@inline_function
def _init_workspace(workspace: CsrWorkspace, packed: CsrPackedCenters, bound_scale: float) -> None:
    """Copy the squared norms and the factors of the centers into `workspace`."""
    for center in range(len(workspace.sq_norms)):
        workspace.sq_norms[center], workspace.factors[center] = PADDING_SQ_DIST, 0.0
    for center, inverse_norm in enumerate(packed.factors):
        workspace.sq_norms[center], workspace.factors[center] = (
            _get_center_sq_norm(packed, center) * bound_scale * bound_scale,
            -2 * inverse_norm,
        )


@simd_intrinsic(types.float32)
def _bound_sq_distances(
    code: CodeGenerator,
    rows: CsrRows,
    first: Value,
    stop: Value,
    inverse_norm: Value,
    tiles: Buffer,
    workspace: CsrWorkspace,
) -> Value:
    """Fill `workspace.lower` and `workspace.upper` for one row, and return the smallest upper bound."""
    row_sq_norm = _emit_row_product(code, rows, first, stop, inverse_norm, tiles, workspace.lower).to(F32)
    count = (stop - first).to(F32)
    # The GEMM error bound, plus the rounding of the factors. Each product may also underflow, and is then multiplied by
    # up to 2**51.
    error = (count + 16.0) * (2.1 * 2.0**-24)
    underflow = (count + 1.0) * 2.0**-90
    error = (error < 0.09).where(error, 4.0)
    min_upper = Variable(code.constant(np.inf, F32, LANES))
    with code.loop(0, tiles.shape[1], LANES) as center:
        sq_norms = workspace.sq_norms.load(center, lanes=LANES) + row_sq_norm
        estimate = workspace.lower.load(center, lanes=LANES).fma(workspace.factors.load(center, lanes=LANES), sq_norms)
        workspace.lower.store(estimate - (margin := sq_norms.fma(error, underflow)), center)
        workspace.upper.store(estimate + margin, center)
        min_upper.value = min_upper.value.min(estimate + margin)
    return min_upper.value.reduce_to(1, Value.min)[0]


@simd_intrinsic(types.float32)
def _find_min_above(code: CodeGenerator, lower: Buffer, threshold: Value) -> Value:
    """Return the smallest value of `lower` that exceeds `threshold`."""
    minimum = Variable(code.constant(PADDING_SQ_DIST, F32, LANES))
    with code.loop(0, lower.shape[0], LANES) as center:
        costs = lower.load(center, lanes=LANES)
        minimum.value = (costs <= threshold).where(minimum.value, minimum.value.min(costs))
    return minimum.value.reduce_to(1, Value.min)[0]


@simd_intrinsic(types.intp)
def _find_unique_candidate(code: CodeGenerator, lower: Buffer, threshold: Value) -> Value:
    """Return the index of the only value of `lower` that is at most `threshold`, or -1 if there are several."""
    count = Variable(code.constant(0, I64))
    index = Variable(code.constant(0, I64))
    with code.loop(0, lower.shape[0], LANES) as center:
        candidate_mask = (lower.load(center, lanes=LANES) <= threshold).to_bitmask()
        count.value += candidate_mask.call_intrinsic("ctpop")
        index.value = candidate_mask.equals(0).where(index.value, center + (candidate_mask - 1).call_intrinsic("ctpop"))
    return count.value.equals(1).where(index.value, -1)


@inline_function
def _rerank_exact(
    rows: CsrRows, row: int, packed: CsrPackedCenters, lower: Array, threshold: float
) -> tuple[int, float, bool]:
    """Rerank the centers whose `lower` bound is at most `threshold`.

    Return the nearest, the second-lowest squared distance in bound units, and whether the two are tied.
    """
    label = 0
    best = np.inf
    second = np.inf
    for center in range(len(packed.centers)):
        cost = _compute_exact_sq_dist(rows, row, packed, center) if lower[center] <= threshold else np.inf
        label, best, second = (center, cost, best) if cost < best else (label, best, min(second, cost))
    return label, second * rows.bound_scale * rows.bound_scale, best == second


@kernel
def assign_labels(
    rows: CsrRows,
    packed: CsrPackedCenters,
    start: int,
    count: int,
    row_indices: Array,
    labels: Array,
    upper: Array,
    lower: Array,
    workspace: CsrWorkspace,
) -> bool:
    """Assign `count` rows to their nearest centers, reranking near ties exactly. Return whether any row had a tie.

    row_indices : (count,) int32, relative to `start`; or empty for consecutive rows from `start`.
    labels : (n_samples,) int32, output.
    upper, lower : (n_samples,) float32 distance bounds, output; or empty if no bounds are kept.
    """
    _init_workspace(workspace, packed, rows.bound_scale)
    has_tie = False
    for i in range(count):
        row = np.uintp(start + (row_indices[i] if len(row_indices) else i))
        first, stop, inverse_norm = get_row_extent(rows, row)
        min_upper = _bound_sq_distances(rows, first, stop, inverse_norm, packed.tiles, workspace)
        label = _find_unique_candidate(workspace.lower, min_upper)
        second = np.inf
        if label < 0:
            label, second, is_tied = _rerank_exact(rows, row, packed, workspace.lower, min_upper)
            has_tie |= is_tied
        labels[row] = label
        if len(upper):
            upper[row] = compute_upper_bound(np.float64(min_upper))
            lower[row] = compute_lower_bound(min(second, _find_min_above(workspace.lower, min_upper)))
    return has_tie


@kernel
def estimate_sq_distances(
    rows: CsrRows, packed: CsrPackedCenters, start: int, workspace: CsrWorkspace, out: Array
) -> None:
    """Compute squared distances to all centers with a relative error of at most 1e-3.

    out : (n_rows, n_clusters) float64, output for the rows from `start`, in scaled units.
    """
    _init_workspace(workspace, packed, rows.bound_scale)
    from_bound = 1 / rows.bound_scale
    for i in range(len(out)):
        first, stop, inverse_norm = get_row_extent(rows, start + i)
        _bound_sq_distances(rows, first, stop, inverse_norm, packed.tiles, workspace)
        for center in range(out.shape[1]):
            lower = workspace.lower[center]
            upper = workspace.upper[center]
            is_imprecise = upper - lower > 1e-3 * lower
            out[i, center] = (
                _compute_exact_sq_dist(rows, start + i, packed, center)
                if is_imprecise
                else upper * from_bound * from_bound
            )


@kernel
def compute_assigned_distances(
    rows: CsrRows, packed: CsrPackedCenters, labels: Array, start: int, sq_dist: Array
) -> None:
    """Compute the squared distance from each row to its assigned center.

    labels : (n_samples,) int32.
    sq_dist : (n_rows,) float64, output for the rows from `start`.
    """
    for i in range(len(sq_dist)):
        sq_dist[i] = compute_sq_dist(rows, start + i, packed, labels[start + i])[0]


@kernel
def assign_two_centers(
    rows: CsrRows, row_indices: Array, packed: CsrPackedCenters, labels: Array, sq_dist: Array
) -> None:
    """Assign rows to the nearer of the two centers in `packed`.

    row_indices : (n_rows,) integer.
    labels : (n_rows,) bool, output: whether center 1 is strictly nearer.
    sq_dist : (n_rows,) float64, output.
    """
    for i, row in enumerate(row_indices):
        prefetch_row(rows, row_indices[min(i + 2, len(row_indices) - 1)])
        sq_dist_0 = compute_sq_dist(rows, row, packed, 0)[0]
        sq_dist_1 = compute_sq_dist(rows, row, packed, 1)[0]
        if abs(sq_dist_0 - sq_dist_1) <= 2.0**-24 * sq_dist_0:
            sq_dist_0 = _compute_exact_sq_dist(rows, row, packed, 0)
            sq_dist_1 = _compute_exact_sq_dist(rows, row, packed, 1)
        labels[i], sq_dist[i] = sq_dist_1 < sq_dist_0, min(sq_dist_0, sq_dist_1)


@simd_intrinsic(types.float64)
def _compute_row_inverse_norm(code: CodeGenerator, data: Buffer, first: Value, stop: Value) -> Value:
    """Return the inverse norm of `data[first:stop]`."""
    return compute_inverse_norm(code, stop - first, lambda index, lanes: data.load(first + index, lanes=lanes).to(F64))


@kernel
def compute_inverse_norms(indptr: Array, data: Array, inverse_norms: Array) -> None:
    """Compute the inverse norm of each row of a CSR matrix.

    indptr : (n_rows + 1,) integer.
    data : (n_stored_values,) float.
    inverse_norms : (n_rows,) float64, output; 0 for a zero row.
    """
    for row in range(len(inverse_norms)):
        inverse_norms[row] = _compute_row_inverse_norm(data, indptr[row], indptr[row + 1])
