"""2-means for bisecting k-means: Hartigan's method on a float32 copy of a sample, then an exact assignment."""

import numpy as np
from numba import types

from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._backends.cpu.rows import DenseRows, compute_exact_sq_dist, get_stored_index, load_row_values, prefetch_row
from xpmeans._backends.cpu.simd import F32, F64, Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._utils.array_api import Array

MAX_COST_RATIO = 1 - 2.0**-18  # a smaller gain could be rounding error
# The weight that must remain in a cluster, relative to the row that leaves: a removal amplifies the rounding error of
# the center.
MIN_REMAINING_WEIGHT = 2.0**-8
VECTOR_WIDTHS = 32, 4  # the same on every CPU, so that all of them round identically
# Offsets of center pairs in `centers`: the current pair is at 0, then that before the pass and that of the best trial.
PREVIOUS = 2
BEST_TRIAL = 4
MAX_TRIAL_STRIDE = 8
MIN_TRIAL_ROWS = 64
MAX_TRIAL_PASSES = 5


def pad_feature_count(n_features: int) -> int:
    """Return `n_features` rounded up to a multiple of 4."""
    return -(-n_features // 4) * 4


@simd_intrinsic()
def _copy_row(
    code: CodeGenerator, rows: DenseRows, row: Value, origin: Buffer, bound_scale: Value, points: Buffer, slot: Value
) -> None:
    """Store `row` minus `origin` in `points[slot]`, as zero-padded float32 in bound units."""

    def copy_values(column: Value, lanes: int | None) -> None:
        value = load_row_values(rows, get_stored_index(rows, row), column, F64, lanes) * rows.scale - origin.load(
            column, lanes=lanes
        )
        points.store((value * bound_scale).to(F32), slot, column)

    points.store(code.constant(0, F32, 4), slot, points.shape[1] - 4)
    code.vector_loop(rows.X.shape[1], (16, 4), copy_values)


@simd_intrinsic(types.float32)
def _compute_sq_dist(code: CodeGenerator, points: Buffer, slot: Value, centers: Buffer, label: Value) -> Value:
    """Return the float32 squared distance from `points[slot]` to `centers[label]`."""
    totals = {lanes: Variable(code.constant(0, F32, lanes)) for lanes in VECTOR_WIDTHS}

    def accumulate(column: Value, lanes: int | None) -> None:
        if lanes:
            difference = points.load(slot, column, lanes=lanes) - centers.load(label, column, lanes=lanes)
            totals[lanes].value = difference.fma(difference, totals[lanes].value)

    code.vector_loop(points.shape[1], VECTOR_WIDTHS, accumulate)
    return (totals[32].value.reduce_to(4) + totals[4].value).sum()


@simd_intrinsic()
def _move_center(
    code: CodeGenerator, points: Buffer, slot: Value, centers: Buffer, label: Value, fraction: Value
) -> None:
    """Move `centers[label]` toward `points[slot]` by `fraction` of their difference."""

    def interpolate(column: Value, lanes: int | None) -> None:
        if lanes:
            center = centers.load(label, column, lanes=lanes)
            centers.store(
                (points.load(slot, column, lanes=lanes) - center).fma(fraction.to(F32), center), label, column
            )

    code.vector_loop(points.shape[1], VECTOR_WIDTHS, interpolate)


@inline_function
def _init_centers(points: Array, stride: int, draws: Array, use_kmeans_plusplus: bool, centers: Array) -> None:
    """Set the zeroed centers at `PREVIOUS` to two of every `stride`-th row, distinct if any rows differ.

    The second is sampled as in k-means++ if `use_kmeans_plusplus`, and uniformly otherwise.
    """
    slots = range(0, len(points), stride)
    _move_center(points, int(draws[0] * len(slots)) * stride, centers, PREVIOUS, 1.0)
    second = int(draws[1] * len(slots)) * stride
    total = 0.0
    if use_kmeans_plusplus or not _compute_sq_dist(points, second, centers, PREVIOUS):
        for slot in slots:
            total += _compute_sq_dist(points, slot, centers, PREVIOUS)
        total *= draws[1]
        for slot in slots:
            sq_dist = _compute_sq_dist(points, slot, centers, PREVIOUS)
            second = slot if sq_dist and total >= 0 else second
            total = total - sq_dist
    _move_center(points, second, centers, PREVIOUS + 1, 1.0)


@inline_function
def _copy_center_pair(centers: Array, source: int, target: int) -> None:
    """Copy the two centers at offset `source` to offset `target`."""
    for label in range(2):
        for column in range(centers.shape[1]):
            centers[target + label, column] = centers[source + label, column]


@inline_function
def _run_hartigan(
    points: Array, stride: int, weights: Array, labels: Array, centers: Array, max_passes: int, tol: float
) -> float:
    """Run Hartigan's method on every `stride`-th row, from the centers at `PREVIOUS`.

    Return the approximate inertia, or infinity if a cluster is empty.
    """
    weight_1 = weight_0 = cost = 0.0
    for slot in range(0, len(points), stride):
        sq_dist_0 = _compute_sq_dist(points, slot, centers, PREVIOUS)
        sq_dist_1 = _compute_sq_dist(points, slot, centers, PREVIOUS + 1)
        label = labels[slot] = int(sq_dist_1 < sq_dist_0)
        weight = weights[slot]
        weight_1 = weight_1 + label * weight
        weight_0 = weight_0 + (1 - label) * weight
        cost += weight * min(sq_dist_0, sq_dist_1)
        _move_center(points, slot, centers, label, weight / (weight_1 if label else weight_0))
    if not (weight_1 and weight_0):
        return np.inf
    for _ in range(max_passes - 1):
        _copy_center_pair(centers, 0, PREVIOUS)
        cost = 0.0
        for slot in range(0, len(points), stride):
            label = labels[slot]
            weight = weights[slot]
            assigned_sq_dist = _compute_sq_dist(points, slot, centers, label)
            other_sq_dist = _compute_sq_dist(points, slot, centers, 1 - label)
            cost += weight * assigned_sq_dist
            source_weight, target_weight = (weight_1, weight_0) if label else (weight_0, weight_1)
            new_source_weight = source_weight - weight
            new_target_weight = target_weight + weight
            if (
                other_sq_dist * (target_weight * new_source_weight)
                < assigned_sq_dist * (source_weight * new_target_weight) * MAX_COST_RATIO
                and new_source_weight > MIN_REMAINING_WEIGHT * weight
            ):
                _move_center(points, slot, centers, label, -weight / new_source_weight)
                _move_center(points, slot, centers, 1 - label, weight / new_target_weight)
                labels[slot], (weight_1, weight_0) = (
                    1 - label,
                    (new_source_weight, new_target_weight) if label else (new_target_weight, new_source_weight),
                )
        sq_shift = _compute_sq_dist(centers, 0, centers, PREVIOUS) + _compute_sq_dist(centers, 1, centers, PREVIOUS + 1)
        if sq_shift <= tol * cost / ((weight_1 + weight_0) * points.shape[1]):
            break
    return cost


@kernel
def fit_two_means(
    rows: DenseRows,
    sample_indices: Array,
    bound_scale: float,
    draws: Array,
    use_kmeans_plusplus: bool,
    max_passes: int,
    tol: float,
    weights: Array,
    points: Array,
    labels: Array,
    centers: Array,
    best_centers: Array,
) -> None:
    """Run 2-means on a sample once per attempt, and keep the centers with the lowest inertia.

    sample_indices : (n_rows,) integer row indices.
    draws : (n_attempts, n_trials, 2) float64 in [0, 1), which select the initial centers of each trial.
    weights : (n_rows,) float64, positive.
    points : (n_rows, padded n_features) float32 scratch.
    labels : (n_rows,) intp scratch.
    centers : (BEST_TRIAL + 2, padded n_features) float32 scratch.
    best_centers : (3, n_features) float64. Rows 0 and 1 are the output; row 2 is an input, a point near the sample.
    """
    for slot in range(len(sample_indices)):
        prefetch_row(rows, sample_indices[min(slot + 4, len(sample_indices) - 1)])
        _copy_row(rows, sample_indices[slot], best_centers[2], bound_scale, points, slot)
    best_cost = np.inf
    stride = max(1, min(MAX_TRIAL_STRIDE, len(points) // MIN_TRIAL_ROWS))
    for attempt_draws in draws:
        # A poor split is already visible on a subsample, and a good one shortens the run on all rows.
        best_trial_cost = np.inf
        for trial_draws in attempt_draws:
            centers[:BEST_TRIAL] = 0
            _init_centers(points, stride, trial_draws, use_kmeans_plusplus, centers)
            cost = _run_hartigan(points, stride, weights, labels, centers, min(max_passes, MAX_TRIAL_PASSES), tol)
            if cost < best_trial_cost:
                best_trial_cost = cost
                _copy_center_pair(centers, 0, BEST_TRIAL)
        centers[:BEST_TRIAL] = 0
        if best_trial_cost < np.inf:
            _copy_center_pair(centers, BEST_TRIAL, PREVIOUS)
        else:
            _init_centers(points, 1, attempt_draws[0], use_kmeans_plusplus, centers)
        cost = _run_hartigan(points, 1, weights, labels, centers, max_passes, tol)
        for label in range(2 if cost < best_cost else 0):
            for column in range(best_centers.shape[1]):
                best_centers[label, column] = best_centers[2, column] + centers[label, column] / bound_scale
        best_cost = min(best_cost, cost)


@kernel
def assign_two_centers(rows: DenseRows, row_indices: Array, centers: Array, labels: Array, sq_dist: Array) -> None:
    """Assign rows to the nearer of two centers by exact distances.

    row_indices : (n_rows,) integer.
    centers : (2, n_features) float64, in scaled units.
    labels : (n_rows,) bool, output: whether center 1 is strictly nearer.
    sq_dist : (n_rows,) float64, output.
    """
    for i in range(len(row_indices)):
        prefetch_row(rows, row_indices[min(i + 4, len(row_indices) - 1)])
        sq_dist_0 = compute_exact_sq_dist(rows, row_indices[i], centers, 0)
        sq_dist_1 = compute_exact_sq_dist(rows, row_indices[i], centers, 1)
        labels[i], sq_dist[i] = sq_dist_1 < sq_dist_0, min(sq_dist_0, sq_dist_1)
