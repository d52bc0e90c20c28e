"""Kernels that find the c minimizing the weighted sum of |x - c|**p, for all clusters and features in one launch.

A *segment* is one feature of one cluster: consecutive values in rows that were sorted by cluster and packed. One
program reduces it in a fixed order, so the result is the same in every run.
"""

import numpy as np
import triton
import triton.language as tl

from xpmeans._backends.array_api import lp_centers
from xpmeans._backends.cuda import compiler
from xpmeans._backends.cuda.common import INFINITY
from xpmeans._backends.cuda.norms import (
    INTEGER_POWERS,
    MIN_DIVISOR,
    PackedRows,
    get_padded_length,
    raise_to_integer,
    select_norm_kind,
)
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._utils.array_api import Array

EPS = tl.constexpr(2.0**-52)
TOLERANCE = tl.constexpr(EPS.value**lp_centers.TOLERANCE_EXPONENT)
MAX_STEPS = tl.constexpr(lp_centers.MAX_NEWTON_STEPS)


def minimize_segments(
    gpu: Gpu, x: PackedRows, weights: Array, segments: Array, p: float, initial_centers: Array
) -> Array:
    """Return (3, n_clusters, n_features): the minimizers, the costs at `initial_centers`, and those at the minimizers.

    The costs are terms for `aggregate_costs`.

    weights : (n_rows,) positive.
    segments : (n_clusters, 2) int64: each cluster's first row in `x`, and its positive number of rows.
    initial_centers : (n_clusters, n_features).
    """
    results = gpu.xp.empty((3, *initial_centers.shape), dtype=gpu.xp.float64, device=gpu.device)
    n_segments = int(np.prod(initial_centers.shape))
    arguments = *x, weights, segments, x.n_features, n_segments, gpu.to_contiguous(initial_centers), results
    if p == 1:
        compiler.launch(gpu, find_medians, n_segments, *arguments, ROWS=1, BLOCK=1024)
    else:
        compiler.launch(
            gpu, run_newton, n_segments, *arguments, float(p), NORM_KIND=select_norm_kind(p), ROWS=1, BLOCK=512
        )
    return results


@triton.jit
def _locate_segments(
    x: tl.tensor,
    n_rows: tl.tensor,
    weights: tl.tensor,
    segments: tl.tensor,
    n_features: tl.tensor,
    n_segments: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the index, value pointer, weight pointer and length of this program's segments, each (ROWS, 1)."""
    index = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], n_segments - 1)
    start = tl.load(segments + index // n_features * 2)
    length = tl.load(segments + index // n_features * 2 + 1)
    return index, x + index % n_features * get_padded_length(n_rows) + start, weights + start, length


@triton.jit
def _load_block(
    values: tl.tensor, weights: tl.tensor, length: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load `BLOCK` values and weights. Beyond a segment's end, return its last value with weight zero."""
    position = first + tl.arange(0, BLOCK)[None, :]
    return tl.load(values + tl.minimum(position, length - 1)), tl.load(weights + position, position < length, 0.0)


@triton.jit
def _split_at(
    values: tl.tensor, weights: tl.tensor, length: tl.tensor, pivot: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the weight of the values up to `pivot`, the maximum of those values, and the minimum of the others."""
    total = tl.zeros((ROWS, BLOCK), tl.float64)
    below = total - INFINITY
    above = total + INFINITY
    for first in range(0, tl.max(length), BLOCK):
        value, weight = _load_block(values, weights, length, first, BLOCK)
        is_below = value <= pivot
        total += tl.where(is_below, weight, 0.0)
        below = tl.where(is_below & (value > below), value, below)
        above = tl.where(is_below | (value >= above), above, value)
    return tl.sum(total, 1, keep_dims=True), tl.max(below, 1, keep_dims=True), tl.min(above, 1, keep_dims=True)


@triton.jit
def _find_range(
    values: tl.tensor, weights: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the total weight, summed in the order of `_split_at`, and the minimum and maximum value."""
    infinity = tl.full((ROWS, 1), INFINITY, tl.float64)
    total, maximum, _ = _split_at(values, weights, length, infinity, ROWS, BLOCK)
    return total, _split_at(values, weights, length, -infinity, ROWS, BLOCK)[2], maximum


@triton.jit
def find_medians(
    x: tl.tensor,
    n_rows: tl.tensor,
    all_weights: tl.tensor,
    segments: tl.tensor,
    n_features: tl.tensor,
    n_segments: tl.tensor,
    initial_centers: tl.tensor,
    results: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute exact weighted medians by bisection over the values. `minimize_segments` describes the arrays."""
    index, values, weights, length = _locate_segments(x, n_rows, all_weights, segments, n_features, n_segments, ROWS)
    total, low, high = _find_range(values, weights, length, ROWS, BLOCK)
    successor = high  # the next value if exactly half of the weight is at most `high`, otherwise `high`
    while tl.max((low < high).to(tl.int32)) > 0:
        pivot = (low + high) / 2
        weight, below, above = _split_at(values, weights, length, tl.where(pivot < high, pivot, low), ROWS, BLOCK)
        has_half = 2 * weight >= total
        successor = tl.where(has_half, tl.where(2 * weight == total, above, below), successor)
        low = tl.where(has_half, low, above)
        high = tl.where(has_half, below, high)
    median = (high + successor) / 2
    initial_center = tl.load(initial_centers + index)
    cost_before = tl.zeros((ROWS, BLOCK), tl.float64)
    cost_after = tl.zeros((ROWS, BLOCK), tl.float64)
    for first in range(0, tl.max(length), BLOCK):
        value, block_weights = _load_block(values, weights, length, first, BLOCK)
        cost_before += block_weights * tl.abs(value - initial_center)
        cost_after += block_weights * tl.abs(value - median)
    tl.store(results + index, median)
    tl.store(results + n_segments + index, tl.sum(cost_before, 1, keep_dims=True))
    tl.store(results + 2 * n_segments + index, tl.sum(cost_after, 1, keep_dims=True))


@triton.jit
def run_newton(
    x: tl.tensor,
    n_rows: tl.tensor,
    all_weights: tl.tensor,
    segments: tl.tensor,
    n_features: tl.tensor,
    n_segments: tl.tensor,
    initial_centers: tl.tensor,
    results: tl.tensor,
    p: tl.tensor,
    NORM_KIND: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run the safeguarded Newton iteration of `array_api.lp_centers`. `minimize_segments` describes the arrays."""
    index, values, weights, length = _locate_segments(x, n_rows, all_weights, segments, n_features, n_segments, ROWS)
    _, minimum, maximum = _find_range(values, weights, length, ROWS, BLOCK)
    low = minimum
    high = maximum
    last_step = 2 * (maximum - minimum)
    center = tl.load(initial_centers + index)
    n_steps = tl.zeros((), tl.int32)
    n_active = tl.full((), 1, tl.int32)
    while n_active > 0:
        unit = tl.maximum(tl.maximum(maximum - center, center - minimum), tl.full((), MIN_DIVISOR, tl.float64))
        zeros = tl.zeros((ROWS, BLOCK), tl.float64)
        inverse = 1.0 / unit
        curvatures = zeros
        slopes = zeros
        magnitudes = zeros
        costs = zeros
        for first in range(0, tl.max(length), BLOCK):
            value, weight = _load_block(values, weights, length, first, BLOCK)
            offset = (value - center) * inverse
            dist = tl.minimum(tl.abs(offset) + EPS * EPS, 1.0)
            if NORM_KIND == INTEGER_POWERS:
                weight *= raise_to_integer(dist, p.to(tl.int32) - 2)
            else:
                weight *= tl.exp((p - 2) * tl.log(dist))
            curvatures += weight
            slopes += weight * offset
            magnitudes += weight * dist
            costs += weight * offset * offset
        slope = tl.sum(slopes, 1, keep_dims=True)
        cost = unit * tl.exp(tl.log(tl.sum(costs, 1, keep_dims=True)) / p)
        cost = tl.where(p > 2, cost * cost, tl.exp(p * tl.log(cost)))
        tl.store(results + index, center)
        tl.store(results + 2 * n_segments + index, cost)
        if n_steps == 0:
            tl.store(results + n_segments + index, cost)

        in_range = (minimum <= center) & (center <= maximum)  # only an initial center can be outside
        low = tl.where(in_range & (slope > 0), center, low)
        high = tl.where(in_range & (slope < 0), center, high)
        converged = high - low <= tl.maximum(TOLERANCE * unit, 2 * EPS * tl.abs(center))
        converged = in_range & (converged | (tl.abs(slope) <= TOLERANCE * tl.sum(magnitudes, 1, keep_dims=True)))
        step = unit * slope / ((p - 1) * tl.sum(curvatures, 1, keep_dims=True))
        accepted = (low < center + step) & (center + step < high) & (2 * tl.abs(step) < last_step)
        step = tl.where(converged, 0.0, tl.where(accepted, step, (low + high) / 2 - center))
        center = tl.where(in_range, center + step, tl.minimum(tl.maximum(center, minimum), maximum))
        last_step = tl.where(in_range, tl.abs(step), last_step)
        n_steps += 1
        n_active = tl.sum(tl.where(converged | (n_steps == MAX_STEPS), 0, 1))
