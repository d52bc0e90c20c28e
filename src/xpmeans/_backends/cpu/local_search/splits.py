"""A 2-means split of each cluster. Clusters are processed one at a time, so their rows stay in the CPU cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import DenseRows, get_stored_index, load_row_values, prefetch_row
from xpmeans._backends.cpu.simd import F64, I64, Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._utils.array_api import Array

PREFETCH_DISTANCE = 6  # rows
VECTOR_WIDTHS = 16, 4
GOLDEN_RATIO = (1 + 5**0.5) / 2
# The rows of a workspace, after the two children's sums of deviations from the origin.
ORIGIN, NORMAL, N_VECTORS = range(2, 5)


class SplitProblems(NamedTuple):
    """The inputs and outputs for all clusters.

    sorted_rows : (n_rows,) intp, the indices of each chunk of rows, sorted by label.
    offsets : (n_chunks, n_labels + 2) intp, into `sorted_rows`, from `sort_rows_by_label`.
    labels : (n_clusters,) intp, the label of each cluster.
    max_size : int. A larger cluster is split on a stratified sample of this size.
    quantiles : (n_clusters,) float64 in [0, 1), which select the row toward which a cluster is split.
    children : (2, n_clusters, n_features) float64, output: the child means. `children[0]` must hold the centers.
    child_weights : (2, n_clusters) float64, output.
    sq_distances : (n_clusters,) float64, output: between the two children.
    """

    sorted_rows: Any
    offsets: Any
    labels: Any
    max_size: Any
    quantiles: Any
    children: Any
    child_weights: Any
    sq_distances: Any


def allocate_workspace(n_features: int, n_rows: int) -> tuple[Array, Array, Array]:
    """Allocate the scratch of one task: vectors aligned to cache lines, and the indices and costs of `n_rows` rows."""
    vectors = allocate_aligned((N_VECTORS, -(-n_features // 8) * 8), np.float64)
    return vectors, np.empty(n_rows, np.intp), np.empty(n_rows)


@kernel
def sort_rows_by_label(labels: Array, start: int, stop: int, offsets: Array, sorted_rows: Array) -> None:
    """Sort the rows `start:stop` by a stable counting sort.

    labels : (n_rows,) int32.
    offsets : (n_labels + 2,) intp zeros, output: label `i` has `sorted_rows[offsets[i] : offsets[i + 1]]`.
    sorted_rows : (n_rows,) intp, output in `start:stop`.
    """
    offsets[0] = start
    for row in range(start, stop):
        offsets[np.uintp(labels[row] + 2)] += 1
    for index in range(len(offsets) - 1):
        offsets[index + 1] += offsets[index]
    for row in range(start, stop):
        slot = np.uintp(labels[row] + 1)
        position = offsets[slot]
        offsets[slot] = position + 1
        sorted_rows[np.uintp(position)] = row


@simd_intrinsic(types.intp)
def _gather_rows(code: CodeGenerator, problems: SplitProblems, cluster: Value, row_indices: Buffer) -> Value:
    """Store the ascending indices of the rows of `cluster`, and return their number."""
    label = problems.labels.load(cluster)
    size = Variable(code.constant(0, I64))
    with (
        code.loop(0, problems.offsets.shape[0]) as chunk,
        code.loop(problems.offsets.load(chunk, label), problems.offsets.load(chunk, label + 1)) as position,
    ):
        row_indices.store(problems.sorted_rows.load(position), size.value)
        size.value += 1
    return size.value


@simd_intrinsic()
def _sample_rows(code: CodeGenerator, row_indices: Buffer, size: Value, count: Value, quantile: Value) -> None:
    """Move one of the first `size` indices from each of `count` equal strata to the front.

    The offsets within the strata are a Weyl sequence from `quantile`: a constant one could alias with periodic rows.
    """
    with code.loop(0, count) as stratum:
        phase = stratum.to(F64).fma(GOLDEN_RATIO, quantile)
        position = (phase - phase.to_integer().to(F64) + stratum.to(F64)) * (size.to(F64) / count.to(F64))
        row_indices.store(row_indices.load(position.to_integer().min(size - 1)), stratum)


def _sum_over_deviations(
    code: CodeGenerator, rows: DenseRows, row: Value, vectors: Buffer, get_factor: Callable[[Value, Value], Value]
) -> Value:
    """Return the sum over the columns of `deviation * get_factor(column, deviation)`, for `row - vectors[ORIGIN]`."""
    row = get_stored_index(rows, row)
    totals = {lanes: Variable(code.constant(0, F64, lanes)) for lanes in (*VECTOR_WIDTHS, None)}

    def accumulate(column: Value, lanes: int | None) -> None:
        values = load_row_values(rows, row, column, F64, lanes)
        deviation = values.fma(rows.scale, vectors.load(ORIGIN, column, lanes=lanes) * -1.0)
        totals[lanes].value = deviation.fma(get_factor(column, deviation), totals[lanes].value)

    code.vector_loop(rows.X.shape[1], VECTOR_WIDTHS, accumulate)
    wide, narrow, scalar = (total.value for total in totals.values())
    return (wide.reduce_to(narrow.lanes) + narrow).sum() + scalar


@simd_intrinsic(types.float64)
def _project_row(code: CodeGenerator, rows: DenseRows, row: Value, vectors: Buffer) -> Value:
    """Return the dot product of the deviation of `row` with `vectors[NORMAL]`."""
    return _sum_over_deviations(
        code, rows, row, vectors, lambda column, deviation: vectors.load(NORMAL, column, lanes=deviation.lanes)
    )


@simd_intrinsic(types.float64)
def _add_row(code: CodeGenerator, rows: DenseRows, row: Value, weight: Value, side: Value, vectors: Buffer) -> Value:
    """Add the weighted deviation of `row` to the sums of child `side`. Return its unweighted squared norm."""

    def add_deviation(column: Value, deviation: Value) -> Value:
        vectors.store(deviation.fma(weight, vectors.load(side, column, lanes=deviation.lanes)), side, column)
        return deviation

    return _sum_over_deviations(code, rows, row, vectors, add_deviation)


@simd_intrinsic()
def _start_cluster(code: CodeGenerator, problems: SplitProblems, cluster: Value, vectors: Buffer) -> None:
    """Set the origin to the center of `cluster`, and zero the sums."""
    with code.loop(0, problems.children.shape[2]) as column:
        vectors.store(problems.children.load(0, cluster, column), ORIGIN, column)
        for side in 0, 1:
            vectors.store(code.constant(0, F64), side, column)


@simd_intrinsic(types.float64)
def _update_children(code: CodeGenerator, problems: SplitProblems, cluster: Value, vectors: Buffer) -> Value:
    """Store the children's means and zero the sums. Return the squared norm of their difference.

    The first mean becomes the origin, and the difference the normal.
    """
    weights = [problems.child_weights.load(side, cluster) for side in (0, 1)]
    divisors = [weight.equals(0).where(weight + 1, weight) for weight in weights]
    sq_norms = {lanes: Variable(code.constant(0, F64, lanes)) for lanes in (8, None)}

    def update(column: Value, lanes: int | None) -> None:
        origin = vectors.load(ORIGIN, column, lanes=lanes)
        means = [origin + vectors.load(side, column, lanes=lanes) / divisors[side] for side in (0, 1)]
        for side, mean in enumerate(means):
            problems.children.store(mean, side, cluster, column)
            vectors.store(code.constant(0, F64, lanes), side, column)
        difference = means[1] - means[0]
        vectors.store(means[0], ORIGIN, column)
        vectors.store(difference, NORMAL, column)
        sq_norms[lanes].value = difference.fma(difference, sq_norms[lanes].value)

    code.vector_loop(problems.children.shape[2], (8,), update)
    return sq_norms[8].value.sum() + sq_norms[None].value


@kernel
def split_clusters(
    rows: DenseRows, weights: Array, problems: SplitProblems, first: int, last: int, n_iter: int, workspace: Any
) -> None:
    """Split the clusters `first:last` through their means, normal to a costly row, and do `n_iter` 2-means updates.

    weights : (n_samples,) float64; or empty for unit weights, which sampling requires.
    workspace : from `allocate_workspace`, for the largest of these clusters.
    """
    _, _, _, max_size, quantiles, _, child_weights, sq_distances = problems
    vectors, row_indices, cumulative_costs = workspace
    for cluster in range(first, last):
        full_size = _gather_rows(problems, cluster, row_indices)
        size = min(full_size, max_size)
        unit_weight = 1.0
        if size < full_size:
            _sample_rows(row_indices, full_size, size, quantiles[cluster])
            unit_weight = full_size / size
        _start_cluster(problems, cluster, vectors)
        threshold = 0.0
        for step in range(n_iter + 1):  # step 0 moves child 0 to the mean, and child 1 to the sampled row
            cost = first_weight = second_weight = 0.0
            for i in range(size):
                row = np.uintp(row_indices[np.uintp(i)])
                weight = weights[row] if len(weights) else unit_weight
                if step:
                    side = np.intp(_project_row(rows, row, vectors) > threshold)
                    _add_row(rows, row, weight, side, vectors)
                else:
                    side = np.intp(0)
                    prefetch_row(rows, row_indices[np.uintp(min(i + PREFETCH_DISTANCE, size - 1))])
                    cost += weight * _add_row(rows, row, weight, side, vectors)
                    cumulative_costs[np.uintp(i)] = cost
                first_weight += weight * (1 - side)
                second_weight += weight * side
            if cost > 0:
                sampled = 0
                while sampled < size - 1 and cumulative_costs[sampled] <= quantiles[cluster] * cost:
                    sampled += 1
                _add_row(rows, row_indices[sampled], 1.0, 1, vectors)
            child_weights[0, cluster], child_weights[1, cluster] = first_weight, second_weight
            sq_distances[cluster] = _update_children(problems, cluster, vectors)
            threshold = sq_distances[cluster] / 2 if step else 0.0
