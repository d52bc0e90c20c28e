"""Kernels on a feature-major float64 copy of a few points. Each is compiled once, whatever the type of the input."""

import math
from collections.abc import Callable

import numpy as np
from numba import types

from xpmeans._backends.cpu.compiler import LANES, TILE_CENTERS, inline_function, kernel
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.simd import F64, Buffer, CodeGenerator, Value, Variable, concat_values, simd_intrinsic
from xpmeans._utils.array_api import Array

ROWS_PER_STEP = max(8, 2 * LANES)
POINTS_PER_STEP = TILE_CENTERS // 2  # their accumulators take half of the vector registers
NEIGHBOR, SQ_DIST = range(2)


def transpose_points(points: Array) -> Array:
    """Return the transpose of `points` (n_points, n_features) in float64, padded with zeros to `ROWS_PER_STEP`."""
    n_points, n_features = points.shape
    # An odd number of blocks maps the columns to different cache sets.
    values = allocate_aligned((n_features, (-(-n_points // ROWS_PER_STEP) | 1) * ROWS_PER_STEP), np.float64)
    values[:, n_points:] = 0
    values[:, :n_points] = points.T
    return values


def _compute_sq_distances(
    code: CodeGenerator, values: Buffer, first: Value, points: list[Value], load_value: Callable[[Value, Value], Value]
) -> list[Value]:
    """Return, for each of `points`, its squared distances to the `ROWS_PER_STEP` points of `values` from `first`.

    `load_value(point, column)` loads a coordinate.
    """
    totals = [Variable(code.constant(0, F64, ROWS_PER_STEP)) for _ in points]
    with code.loop(0, values.shape[0]) as column:
        block = values.load(column, first, lanes=ROWS_PER_STEP)
        for point, total in zip(points, totals, strict=True):
            difference = block - load_value(point, column)
            total.value = difference.fma(difference, total.value)
    return [total.value for total in totals]


@simd_intrinsic(types.float64)
def _add_seed(
    code: CodeGenerator,
    values: Buffer,
    weights: Buffer,
    seed: Value,
    is_first: Value,
    potentials: Buffer,
    block_sums: Buffer,
    source: Value,
    target: Value,
) -> Value:
    """Write to `target` the potential that results from adding the point `seed` to `source`. Return its sum."""
    total = Variable(code.constant(0, F64))
    with code.loop(0, block_sums.shape[1]) as block:
        first = block * ROWS_PER_STEP
        [sq_dist] = _compute_sq_distances(code, values, first, [seed], lambda point, column: values.load(column, point))
        costs = sq_dist * weights.load(first, lanes=ROWS_PER_STEP)
        costs = is_first.where(costs, costs.min(potentials.load(source, first, lanes=ROWS_PER_STEP)))
        potentials.store(costs, target, first)
        block_sums.store(costs.sum(), target, block)
        total.value += block_sums.load(target, block)
    return total.value


@inline_function
def _search_cdf(costs: Array, index: int, start: int, stop: int, remainder: float) -> tuple[int, float]:
    """Return the positive entry of `costs[index, start:stop]` that contains `remainder`, and the offset within it."""
    selected, offset = start, remainder
    for position in range(start, stop):
        if costs[index, position] > 0:
            selected, offset = position, remainder
            remainder -= costs[index, position]
            if remainder < 0:
                break
    return selected, offset


@kernel
def select_seeds(
    values: Array, weights: Array, quantiles: Array, total: float, potentials: Array, block_sums: Array, seeds: Array
) -> int:
    """Run greedy k-means++. Return the number of seeds, which is below `len(seeds)` if the cost reaches zero.

    values : (n_features, n_padded), from `transpose_points`.
    weights : (n_padded,) float64, zero in the padding. `total` is their sum.
    quantiles : (n_seeds, n_local_trials) float64 in [0, 1). The first seed uses only the last of its row.
    potentials : (3, n_padded) float64 scratch, whose first row must equal `weights`.
    block_sums : (3, n_padded // ROWS_PER_STEP) float64 scratch, whose first row must hold the sums of `weights`.
    seeds : (n_seeds,) intp, output.
    """
    source = np.intp(0)
    for step in range(len(seeds)):
        best, spare = (source + 1) % 3, (source + 2) % 3
        min_total = np.inf
        for trial in range(0 if step else quantiles.shape[1] - 1, quantiles.shape[1]):
            block, offset = _search_cdf(
                block_sums, source, np.intp(0), block_sums.shape[1], quantiles[step, trial] * total
            )
            row, _ = _search_cdf(potentials, source, block * ROWS_PER_STEP, (block + 1) * ROWS_PER_STEP, offset)
            new_total = _add_seed(values, weights, row, step == 0, potentials, block_sums, source, spare)
            if new_total < min_total:
                seeds[step], min_total, best, spare = row, new_total, spare, best
        source, total = best, min_total
        if not total > 0:
            return step + 1
    return len(seeds)


@simd_intrinsic()
def _scan_points(
    code: CodeGenerator, queries: Buffer, first: Value, start: Value, points: Buffer, results: Buffer
) -> None:
    """Find the nearest other point for the `ROWS_PER_STEP` queries from `first`, one per lane."""
    own_indices = concat_values([code.constant(lane, F64) for lane in range(ROWS_PER_STEP)]) + (start + first).to(F64)
    results.store(own_indices, NEIGHBOR, first)
    results.store(code.constant(math.inf, F64, ROWS_PER_STEP), SQ_DIST, first)
    with code.loop(0, points.shape[0], POINTS_PER_STEP) as first_point:
        indices = [(first_point + offset).min(points.shape[0] - 1) for offset in range(POINTS_PER_STEP)]
        blocks = _compute_sq_distances(code, queries, first, indices, points.load)
        for index, sq_dist in zip(indices, blocks, strict=True):
            neighbors, min_sq_dist = (results.load(field, first, lanes=ROWS_PER_STEP) for field in (NEIGHBOR, SQ_DIST))
            is_nearer = (sq_dist < min_sq_dist) & own_indices.not_equals(index.to(F64))
            with code.if_then(is_nearer.to_bitmask().not_equals(0)):
                results.store(is_nearer.where(index.to(F64), neighbors), NEIGHBOR, first)
                results.store(is_nearer.where(sq_dist, min_sq_dist), SQ_DIST, first)


@kernel
def find_nearest_neighbors(queries: Array, n_queries: int, start: int, points: Array, results: Array) -> None:
    """Find the nearest other point of the `n_queries` points from `start`. Ties go to the lowest index.

    queries : (n_features, n_padded), from `transpose_points` for those points.
    points : (n_points, n_features) float64.
    results : (2, n_padded) float64, output: the rows `NEIGHBOR` and `SQ_DIST`.
    """
    for first in range(0, n_queries, ROWS_PER_STEP):
        _scan_points(queries, first, start, points, results)
