"""The nearest points of a few queries, by exact distances alone. One kernel call does it all, without any setup."""

import math

import numpy as np
from numba import types

from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.rows import EXACT_LANES, as_kernel_array, load_values, sum_exact_lanes
from xpmeans._backends.cpu.simd import F64, I64, Buffer, CodeGenerator, Value, Variable, concat_values, simd_intrinsic
from xpmeans._utils.array_api import Array

GROUP_QUERIES = 4  # one per SIMD lane
# Within this range no significant square has overflowed or underflowed, so scaling would not change the result.
MIN_SQ_DIST = 2.0**-800
MAX_SQ_DIST_BITS = int(np.float64(2.0**800).view(np.int64))


def try_find_neighbors(queries: Array, points: Array, distances: Array, indices: Array) -> bool:
    """Fill the outputs of `_find_neighbors`. Return False if a value is non-finite or needs scaling."""
    workspace = np.empty((EXACT_LANES + 2 * indices.shape[1], GROUP_QUERIES))
    return _find_neighbors(
        np.ascontiguousarray(queries, np.float64), as_kernel_array(points), workspace, distances, indices
    )


def _compute_sq_distances(
    code: CodeGenerator, queries: Buffer, rows: list[Value], points: Buffer, point: Value, remainders: Buffer
) -> Value:
    """Return the squared distances from the `rows` of `queries` to `point`, rounded as by `compute_exact_sq_dist`.

    `remainders` has the transposed features of the rows that do not fill a vector.
    """
    n_vectorized = queries.shape[1] & -EXACT_LANES
    total = Variable(code.constant(0, F64, len(rows)))
    with code.if_then(n_vectorized.not_equals(0)):
        totals = Variable(code.constant(0, F64, len(rows) * EXACT_LANES))
        with code.loop(0, n_vectorized, EXACT_LANES) as column:
            values = concat_values([queries.load(row, column, lanes=EXACT_LANES) for row in rows])
            difference = values - load_values(points, point, column, F64, EXACT_LANES).repeat(len(rows))
            totals.value += difference * difference
        total.value = sum_exact_lanes(totals.value)
    with code.loop(n_vectorized, queries.shape[1]) as column:
        difference = remainders.load(column - n_vectorized, 0, lanes=len(rows)) - load_values(
            points, point, column, F64
        )
        total.value += difference * difference
    return total.value


@simd_intrinsic(types.boolean)
def _search_group(
    code: CodeGenerator, queries: Buffer, first: Value, points: Buffer, workspace: Buffer, n_neighbors: Value
) -> Value:
    """Fill `workspace` for the queries from `first`, and return whether no squared distance is NaN or too large."""
    workspace = workspace.with_row_length(GROUP_QUERIES)
    n_queries, n_features = queries.shape
    rows = [(first + lane).min(n_queries - 1) for lane in range(GROUP_QUERIES)]
    with code.loop(n_features & -EXACT_LANES, n_features) as column:
        workspace.store(concat_values([queries.load(row, column) for row in rows]), column & EXACT_LANES - 1, 0)
    slots = EXACT_LANES, n_neighbors * 2 + EXACT_LANES, 2
    with code.loop(*slots) as slot:
        workspace.store(code.constant(math.inf, F64, GROUP_QUERIES), slot, 0)
    # Magnitudes are compared as integers, because float comparisons assume no NaN.
    is_in_range = Variable(code.constant(0, I64, GROUP_QUERIES).equals(0))
    with code.loop(0, points.shape[0]) as point:
        sq_dist = Variable(code.constant(0, F64, GROUP_QUERIES))
        is_single = (first + 1).equals(n_queries)
        with code.if_then(is_single):
            sq_dist.value = _compute_sq_distances(code, queries, rows[:1], points, point, workspace).repeat(len(rows))
        with code.if_then(is_single.equals(0)):
            sq_dist.value = _compute_sq_distances(code, queries, rows, points, point, workspace)
        is_in_range.value &= sq_dist.value.call_intrinsic("fabs").bitcast(I64) < MAX_SQ_DIST_BITS
        carried = Variable(sq_dist.value), Variable(point.to(F64).repeat(GROUP_QUERIES))
        with code.loop(*slots) as slot:
            is_nearer = sq_dist.value < workspace.load(slot, 0, lanes=GROUP_QUERIES)
            for field, variable in enumerate(carried):
                previous = workspace.load(slot + field, 0, lanes=GROUP_QUERIES)
                workspace.store(is_nearer.where(variable.value, previous), slot + field, 0)
                variable.value = is_nearer.where(previous, variable.value)
    return is_in_range.value.to_bitmask().equals(2**GROUP_QUERIES - 1)


@kernel
def _find_neighbors(queries: Array, points: Array, workspace: Array, distances: Array, indices: Array) -> bool:
    """Find the nearest `points` of each query, with ties to the lowest index. Return whether all were in range.

    queries : (n_queries, n_features) float64.
    points : (n_points, n_features) float32 or float64, from `as_kernel_array`.
    workspace : (EXACT_LANES + 2 * n_neighbors, GROUP_QUERIES) float64: the last features of a group of queries, and
        then the squared distances and the indices of each rank.
    distances : (n_queries, n_neighbors) float32 or float64, output; or empty.
    indices : (n_queries, n_neighbors) int32, output.
    """
    for first in range(0, len(queries), GROUP_QUERIES):
        if not _search_group(queries, first, points, workspace, indices.shape[1]):
            return False
        for lane in range(min(GROUP_QUERIES, len(queries) - first)):
            query = np.uintp(first + lane)
            for rank in range(indices.shape[1]):
                sq_dist = workspace[np.uintp(EXACT_LANES + 2 * rank), lane]
                point = indices[query, rank] = np.int32(workspace[np.uintp(EXACT_LANES + 2 * rank + 1), lane])
                if len(distances):
                    distances[query, rank] = np.sqrt(sq_dist)
                for column in range(queries.shape[1] if sq_dist < MIN_SQ_DIST else 0):
                    if queries[query, column] != points[point, column]:
                        return False
    return True
