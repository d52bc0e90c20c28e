"""Random swap with Hartigan's method (Hartigan and Wong, Applied Statistics 1979), on a float64 copy of a sample.

Costs are per unit of weight. A row moves if its insertion cost in another cluster is below its removal gain in its own.
Distances are recomputed only for clusters that changed, so a trial costs little more than the clusters it affects.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.compiler import LANES, inline_function, kernel
from xpmeans._backends.cpu.local_search.transposed import ROWS_PER_STEP, transpose_points
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.simd import F64, I64, Buffer, CodeGenerator, Value, Variable, concat_values, simd_intrinsic
from xpmeans._utils.array_api import Array

CENTERS_PER_STEP = 8
FLOAT64_LANES = LANES // 2
MAX_PASSES = 64
# A trial stops early once its cost increase exceeds this multiple of the gain of its last pass.
EARLY_STOP_RATIO = 10.0
MIN_WEIGHT = 2.0**-100  # replaces a weight of zero
MAX_COST_RATIO = 1 - 2.0**-30  # a smaller gain could be rounding error

# Fields of a row: its label, an upper bound on its removal gain, and a lower bound on its insertion cost in any other
# cluster.
LABEL, REMOVAL_GAIN, INSERTION_COST = range(3)
# Fields of a cluster: its weight, its row count, whether it changed since its distances were computed, and its mean
# from CENTER on.
WEIGHT, COUNT, CHANGED, CENTER = range(4)


class TransposedSample(NamedTuple):
    """A feature-major float64 copy of the rows.

    values : (n_features, n_samples padded to ROWS_PER_STEP).
    weights : (n_samples padded to ROWS_PER_STEP,), positive.
    max_weight : float, the largest of `weights`.
    """

    values: Any
    weights: Any
    max_weight: Any


class SwapState(NamedTuple):
    """The current partition, and scratch for the trials.

    buffer : float64 memory of `rows` and `clusters`, so that one copy saves or restores both.
    rows : (3, n_samples padded to ROWS_PER_STEP) float64.
    clusters : (CENTER + n_features, n_clusters padded to CENTERS_PER_STEP) float64.
    n_clusters : int.
    snapshot : `buffer` as of the last accepted trial.
    queue : (padded n_samples + 8,) int32, the rows to examine.
    cost_change : (2,) float64: the cost change of the current trial, and the sum of the magnitudes of its terms.
    """

    buffer: Any
    rows: Any
    clusters: Any
    n_clusters: Any
    snapshot: Any
    queue: Any
    cost_change: Any


def transpose_sample(points: Array, weights: Array | None) -> TransposedSample:
    """Copy `points` (n_samples, n_features) and their `weights` into a `TransposedSample`."""
    values = transpose_points(points)
    padded_weights = allocate_aligned(values.shape[1:], np.float64)
    padded_weights[len(points) :] = 1
    padded_weights[: len(points)] = 1 if weights is None else np.maximum(weights, MIN_WEIGHT)
    return TransposedSample(values, padded_weights, float(padded_weights[: len(points)].max()))


def allocate_state(sample: TransposedSample, n_clusters: int) -> SwapState:
    """Return an uninitialized `SwapState`."""
    n_features, n_padded = sample.values.shape
    buffer, snapshot = allocate_aligned(
        (2, 3 * n_padded + (CENTER + n_features) * -(-n_clusters // CENTERS_PER_STEP) * CENTERS_PER_STEP), np.float64
    )
    rows = buffer[: 3 * n_padded].reshape(3, -1)
    clusters = buffer[3 * n_padded :].reshape(CENTER + n_features, -1)
    return SwapState(buffer, rows, clusters, n_clusters, snapshot, np.empty(n_padded + 8, np.int32), np.zeros(2))


def create_state(sample: TransposedSample, labels: Array, n_clusters: int) -> SwapState:
    """Return a `SwapState` with the given `labels` and empty clusters, which `run_swap_trials` fills."""
    state = allocate_state(sample, n_clusters)
    state.buffer[:] = 0
    state.rows[LABEL, : len(labels)] = labels
    state.rows[LABEL, len(labels) :] = -1
    state.rows[INSERTION_COST] = np.inf
    state.clusters[CHANGED] = 1
    return state


def _update_cluster(
    code: CodeGenerator, sample: TransposedSample, state: SwapState, row: Value, cluster: Value, sign: int
) -> None:
    """Add `row` to `cluster` (`sign` 1) or remove it (`sign` -1), updating the weight, the count and the mean."""
    clusters = state.clusters
    weight = sample.weights.load(row) * sign
    count = clusters.load(COUNT, cluster) + sign
    cluster_weight = (clusters.load(WEIGHT, cluster) + weight).max(MIN_WEIGHT)
    fraction = count.equals(0).where(code.constant(0, F64), weight / cluster_weight).max(-(2.0**30))
    for field, value in (WEIGHT, count.min(1) * cluster_weight), (COUNT, count), (CHANGED, code.constant(1, F64)):
        clusters.store(value, field, cluster)
    with code.loop(0, sample.values.shape[0]) as column:
        center = clusters.load(column + CENTER, cluster)
        clusters.store((sample.values.load(column, row) - center).fma(fraction, center), column + CENTER, cluster)


@simd_intrinsic()
def init_clusters(code: CodeGenerator, sample: TransposedSample, state: SwapState) -> None:
    """Add every row to the cluster of its label."""
    with code.loop(0, state.rows.shape[1]) as row:
        label = state.rows.load(LABEL, row)
        with code.if_then(label.not_equals(-1)):
            _update_cluster(code, sample, state, row, label.to_integer(), 1)


@simd_intrinsic()
def _try_move_row(code: CodeGenerator, sample: TransposedSample, state: SwapState, row: Value, force: Value) -> None:
    """Compute the exact removal gain and insertion cost of `row`. Move it if that lowers the cost, or if `force`."""
    clusters = state.clusters
    weight = sample.weights.load(row)
    label = state.rows.load(LABEL, row)
    lane_indices = concat_values([code.constant(lane, F64) for lane in range(CENTERS_PER_STEP)])
    min_cost, best_cluster, assigned_sq_dist = (
        Variable(code.constant(value, F64, CENTERS_PER_STEP)) for value in (math.inf, 0, 0)
    )
    with code.loop(0, state.n_clusters, CENTERS_PER_STEP) as first:
        sq_dist = Variable(code.constant(0, F64, CENTERS_PER_STEP))
        index = lane_indices + first.to(F64)
        with code.loop(0, sample.values.shape[0]) as column:
            difference = clusters.load(column + CENTER, first, lanes=CENTERS_PER_STEP) - sample.values.load(column, row)
            sq_dist.value = difference.fma(difference, sq_dist.value)
        cluster_weight = clusters.load(WEIGHT, first, lanes=CENTERS_PER_STEP)
        insertion_cost = sq_dist.value * (cluster_weight / (cluster_weight + weight))
        is_better = (insertion_cost < min_cost.value) & index.not_equals(label) & (index < state.n_clusters.to(F64))
        min_cost.value, best_cluster.value = (
            is_better.where(insertion_cost, min_cost.value),
            is_better.where(index, best_cluster.value),
        )
        assigned_sq_dist.value = index.equals(label).where(sq_dist.value, assigned_sq_dist.value)
    insertion_cost = min_cost.value.reduce_to(1, Value.min)[0]
    source = label.to_integer()
    cluster_weight = clusters.load(WEIGHT, source)
    can_leave = (weight < cluster_weight * MAX_COST_RATIO) & clusters.load(COUNT, source).not_equals(1)
    removal_gain = can_leave.where(assigned_sq_dist.value.sum() * (cluster_weight / (cluster_weight - weight)), 0.0)
    state.rows.store(removal_gain, REMOVAL_GAIN, row)
    state.rows.store(insertion_cost, INSERTION_COST, row)
    with code.if_then(force | (insertion_cost < removal_gain * MAX_COST_RATIO)):
        target = min_cost.value.equals(insertion_cost).where(best_cluster.value, math.inf).reduce_to(1, Value.min)[0]
        state.rows.store(target, LABEL, row)
        state.cost_change.store(
            concat_values([insertion_cost - removal_gain, insertion_cost + removal_gain]).fma(
                weight, state.cost_change.load(0, lanes=2)
            ),
            0,
        )
        _update_cluster(code, sample, state, row, source, -1)
        _update_cluster(code, sample, state, row, target.to_integer(), 1)


@simd_intrinsic()
def _update_row_bounds(code: CodeGenerator, sample: TransposedSample, state: SwapState) -> None:
    """Update every row's removal gain and insertion cost bounds for the clusters that changed."""
    clusters = state.clusters
    rows = state.rows
    one = code.constant(1, F64)
    with code.loop(0, state.n_clusters) as cluster, code.if_then(clusters.load(CHANGED, cluster).not_equals(0)):
        clusters.store(code.constant(0, F64), CHANGED, cluster)
        # Bounds on W / (W - w) and W / (W + w), for cluster weight W and row weight w, that need no division per row.
        cluster_weight = clusters.load(WEIGHT, cluster).max(MIN_WEIGHT**2)
        removal_slope = one / (cluster_weight - sample.max_weight).max(cluster_weight * 2.0**-30).max(2.0**-60)
        insertion_slope = one / cluster_weight * -1
        min_factor = cluster_weight / (cluster_weight + sample.max_weight)
        with code.loop(0, rows.shape[1], ROWS_PER_STEP) as first:
            sq_dist = Variable(code.constant(0, F64, ROWS_PER_STEP))
            with code.loop(0, sample.values.shape[0]) as column:
                difference = sample.values.load(column, first, lanes=ROWS_PER_STEP) - clusters.load(
                    column + CENTER, cluster
                )
                sq_dist.value = difference.fma(difference, sq_dist.value)
            # One register at a time: AVX2 would pack and unpack the masks of a longer vector.
            for lane in range(0, ROWS_PER_STEP, FLOAT64_LANES):
                index = first + lane
                lane_sq_dist = sq_dist.value.shuffle(range(lane, lane + FLOAT64_LANES))
                weight = sample.weights.load(index, lanes=FLOAT64_LANES)
                label, removal_gain, insertion_cost = (
                    rows.load(field, index, lanes=FLOAT64_LANES) for field in (LABEL, REMOVAL_GAIN, INSERTION_COST)
                )
                is_member = label.equals(cluster.to(F64))
                rows.store(
                    is_member.where(lane_sq_dist * weight.fma(removal_slope, 1), removal_gain), REMOVAL_GAIN, index
                )
                new_cost = is_member.where(
                    code.constant(math.inf, F64), lane_sq_dist * weight.fma(insertion_slope, 1).max(min_factor)
                )
                rows.store(new_cost.min(insertion_cost), INSERTION_COST, index)


@simd_intrinsic(types.intp)
def _fill_queue(code: CodeGenerator, state: SwapState, removed_cluster: Value) -> Value:
    """Queue the rows of `removed_cluster`, or if it is -1 those that may gain by moving. Return their number."""
    count = Variable(code.constant(0, I64))
    with code.loop(0, state.rows.shape[1], 8) as first:
        label, removal_gain, insertion_cost = (
            state.rows.load(field, first, lanes=8) for field in (LABEL, REMOVAL_GAIN, INSERTION_COST)
        )
        mask = (removed_cluster < 0).where(
            insertion_cost < removal_gain * MAX_COST_RATIO, label.equals(removed_cluster.to(F64))
        )
        state.queue.append_indices(count, first, mask)
    return count.value


@simd_intrinsic()
def _copy_buffer(code: CodeGenerator, source: Buffer, destination: Buffer) -> None:
    """Copy a one-dimensional array whose length is a multiple of 8."""
    with code.loop(0, source.shape[0], 8) as first:
        destination.store(source.load(first, lanes=8), first)


@kernel
def run_swap_trials(
    sample: TransposedSample, state: SwapState, removed_clusters: Array, inserted_rows: Array, is_initialized: bool
) -> bool:
    """Try each swap, and keep those that lower the cost. Return whether the last one was kept.

    A trial moves all rows out of one cluster, restarts that cluster at a row, and runs Hartigan's method.

    removed_clusters : (n_trials,) integer cluster indices.
    inserted_rows : (n_trials,) integer row indices.
    is_initialized : False for a result of `create_state`, on which Hartigan's method runs before the first trial.
    """
    if is_initialized:
        _copy_buffer(state.buffer, state.snapshot)
    else:
        init_clusters(sample, state)
    return try_swaps(sample, state, removed_clusters, inserted_rows, is_initialized - 1)


@inline_function
def try_swaps(
    sample: TransposedSample, state: SwapState, removed_clusters: Array, inserted_rows: Array, first_trial: int = -1
) -> bool:
    """Implement `run_swap_trials` for a `state` whose clusters are filled. Trial -1 only runs Hartigan's method."""
    cost_change = state.cost_change
    is_accepted = False
    for trial in range(first_trial, len(removed_clusters)):
        cost_change[0] = cost_change[1] = 0.0
        for n_passes in range(MAX_PASSES):
            previous_change = cost_change[0]
            is_swap_pass = n_passes == 0 and trial >= 0
            _update_row_bounds(sample, state)
            count = _fill_queue(state, removed_clusters[trial] if is_swap_pass else -1)
            if is_swap_pass:  # the insertion cost in an empty cluster is zero
                state.queue[count] = inserted_rows[trial]
            for index in range(count + is_swap_pass):
                _try_move_row(sample, state, state.queue[index], is_swap_pass and index < count)
            if not count + is_swap_pass or (
                n_passes > 1 and cost_change[0] > EARLY_STOP_RATIO * (previous_change - cost_change[0])
            ):
                break
        is_accepted = trial < 0 or cost_change[0] < cost_change[1] * (MAX_COST_RATIO - 1)
        _copy_buffer(state.buffer if is_accepted else state.snapshot, state.snapshot if is_accepted else state.buffer)
    return is_accepted
