"""The global optimum of k-means on one feature, by dynamic programming over the sorted values.

Optimal clusters are intervals, whose costs have the Monge property. With a penalty per cluster instead of a fixed
count, one sweep finds the optimum, and a search for the penalty that gives `n_clusters` takes a few sweeps (Aggarwal,
Schieber and Tokuyama, 1994; Grønlund et al., 2017). Memory is linear in the values, whatever `n_clusters` is.

A *boundary* `i` lies before the i-th distinct value. `sums` (n_distinct + 1, 3) has a row for each boundary: the prefix
sum of the weights, and that of the weighted values as a high and a low part. No sum of squares is formed, because its
cancellation would hide the structure of clusters that are narrow compared with the range of the values.
"""

import math
from typing import NamedTuple

import numpy as np

from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._utils.array_api import Array

MAX_VALUE_EXPONENT = 480  # values are scaled to below 2**480 and weights to a sum below 1, so that costs are finite
MIN_VALUES_FOR_BINNING = 2**17  # below this, binning takes longer than the sweeps that it saves
MIN_VALUES_PER_CLUSTER_FOR_BINNING = 1024
VALUES_PER_BIN = 128  # for each of the four spacings


class Scratch(NamedTuple):
    """The buffers of one thread."""

    sums: Array  # (n_values + 1, 3) float64
    predecessors: Array  # (n_values + 1,) int32: the start of the last cluster in the optimum up to each boundary
    candidates: Array  # (n_values + 1, 2) int32: a queue of boundaries, each with the first end at which it is best
    margins: Array  # (n_values + 1,) float64: the merge cost above which each candidate beats the previous one
    partitions: Array  # (3, n_clusters + 1) int32: the leading boundaries of the latest, a coarser and a finer optimum

    @classmethod
    def allocate(cls, n_values: int, n_clusters: int) -> Scratch:
        size = n_values + 1
        partitions = np.empty((3, n_clusters + 1), np.int32)
        return cls(
            np.empty((size, 3)), np.empty(size, np.int32), np.empty((size, 2), np.int32), np.empty(size), partitions
        )


@inline_function
def _sum_interval(sums: Array, start: int, stop: int) -> tuple[float, float]:
    """Return the weight and the weighted sum of the values between two boundaries."""
    first = np.uint64(start)  # unsigned indices need no wraparound test
    last = np.uint64(stop)
    return sums[last, 0] - sums[first, 0], (sums[last, 1] - sums[first, 1]) + (sums[last, 2] - sums[first, 2])


@inline_function
def _compute_merge_fraction(sums: Array, start: int, middle: int, stop: int) -> tuple[float, float]:
    """Return the numerator and the denominator of the cost that merging two adjacent intervals adds."""
    left_weight, left_sum = _sum_interval(sums, start, middle)
    right_weight, right_sum = _sum_interval(sums, middle, stop)
    difference = right_sum * left_weight - left_sum * right_weight
    return difference * difference, left_weight * right_weight * (left_weight + right_weight)


@inline_function
def _compute_merge_cost(sums: Array, start: int, middle: int, stop: int) -> float:
    """Return the cost that merging two adjacent intervals adds, which is 0 if either is empty."""
    numerator, denominator = _compute_merge_fraction(sums, start, middle, stop)
    return numerator / max(denominator, 1e-300)


@inline_function
def _exceeds_margin(sums: Array, start: int, middle: int, stop: int, margin: float) -> bool:
    """Return whether a last cluster that ends at `stop` is better started at `middle` than at `start`."""
    numerator, denominator = _compute_merge_fraction(sums, start, middle, stop)
    return numerator > margin * denominator


@kernel
def _solve_with_penalty(scratch: Scratch, n_distinct: int, penalty: float) -> int:
    """Minimize cost + `penalty` * clusters. Fill `scratch.predecessors`, and return the number of clusters.

    With f(i) the optimum up to boundary i, the margin between candidates a < b is f(b) - f(a) - cost(a, b). Only
    margins and increments of f are kept. They are at most `penalty`, so distant values do not affect their accuracy.
    """
    sums, predecessors, candidates, margins, _ = scratch
    head = tail = np.uint64(0)
    one = np.uint64(1)
    candidates[0, 0] = candidates[0, 1] = 0
    margin = 0.0  # between the last candidate and the current boundary
    for stop in range(1, n_distinct + 1):
        increment = penalty if stop == 1 else 0.0
        if head < tail and candidates[head + one, 1] <= stop:
            head += one
            increment = margins[head] - _compute_merge_cost(
                sums, candidates[head - one, 0], candidates[head, 0], stop - 1
            )
        predecessors[stop] = candidates[head, 0]
        increment += _compute_merge_cost(sums, candidates[head, 0], stop - 1, stop)
        margin += increment - _compute_merge_cost(sums, candidates[tail, 0], stop - 1, stop)
        winning_end = n_distinct  # the first end at which `stop` beats the last candidate is at most this
        has_replaced = False
        while head < tail and _exceeds_margin(sums, candidates[tail, 0], stop, candidates[tail, 1], margin):
            margin += margins[tail] - _compute_merge_cost(sums, candidates[tail - one, 0], candidates[tail, 0], stop)
            winning_end = candidates[tail, 1]
            has_replaced = True
            tail -= one
        last_candidate = candidates[tail, 0]
        if stop == n_distinct or not (has_replaced or _exceeds_margin(sums, last_candidate, stop, n_distinct, margin)):
            continue
        # An exponential search for that end. It is usually close to that of the replaced candidate, or of the last one.
        losing_end = max(stop, candidates[tail, 1])
        step = 2
        while winning_end - losing_end > 1:
            step = min(step, (winning_end - losing_end) >> 1)
            end = winning_end - step if has_replaced else losing_end + step
            if _exceeds_margin(sums, last_candidate, stop, end, margin):
                winning_end = end
            else:
                losing_end = end
            step *= 2
        tail += one
        candidates[tail, 0] = stop
        candidates[tail, 1] = winning_end
        margins[tail] = margin
        margin = 0.0
    n_clusters = 0
    while n_distinct > 0:
        n_distinct = predecessors[n_distinct]
        n_clusters += 1
    return n_clusters


@inline_function
def _compute_interval_cost(sums: Array, start: int, stop: int) -> float:
    cost = 0.0
    for middle in range(start + 1, stop):
        cost += _compute_merge_cost(sums, start, middle, middle + 1)
    return cost


@inline_function
def _estimate_penalty(sums: Array, n_distinct: int, n_clusters: int) -> float:
    """Estimate the cost that the last cluster saves, from the asymptotic cost of a quantizer (Panter and Dite)."""
    step = max(1, min(64, n_distinct // (4 * n_clusters)))
    total = 0.0
    for start in range(0, n_distinct - step, step):
        total += _compute_merge_cost(sums, start, start + step, min(start + 2 * step, n_distinct)) ** (1 / 3)
    return (total / n_clusters) ** 3 / 3


@kernel
def _find_boundaries(scratch: Scratch, n_distinct: int, n_clusters: int, penalty: float) -> float:
    """Write the boundaries of the optimal `n_clusters` <= `n_distinct` clusters to `scratch.partitions[0]`.

    The search starts at `penalty`, or at an estimate if that is 0. Returns the last penalty that it tried.
    """
    sums = scratch.sums
    partitions = scratch.partitions
    for index in range(n_clusters + 1):
        partitions[1, index] = n_distinct if index else 0
        partitions[2, index] = index
    # The optima that bracket `n_clusters`. Their costs are convex in the number of clusters.
    coarse_count, coarse_cost, coarse_penalty = 1, -1.0, math.inf
    fine_count, fine_cost, fine_penalty = n_distinct, 0.0, 0.0
    next_penalty = penalty if penalty > 0 else _estimate_penalty(sums, n_distinct, n_clusters)
    while coarse_count < n_clusters < fine_count:
        penalty = next_penalty
        is_secant = not fine_penalty < penalty < coarse_penalty
        if is_secant:
            coarse_cost = _compute_interval_cost(sums, 0, n_distinct) if coarse_cost < 0 else coarse_cost
            penalty = (coarse_cost - fine_cost) / (fine_count - coarse_count)
        count = _solve_with_penalty(scratch, n_distinct, penalty)
        is_inside = coarse_count < count < fine_count
        if is_secant and not is_inside:
            break  # both optima are optimal for this penalty
        cost = 0.0
        stop = n_distinct
        for index in range(count, 0, -1):
            if index <= n_clusters:
                partitions[1 if count <= n_clusters else 2, index] = stop
            if count != n_clusters:
                cost += _compute_interval_cost(sums, scratch.predecessors[stop], stop)
            stop = scratch.predecessors[stop]
        if count <= n_clusters:
            coarse_count, coarse_cost, coarse_penalty = count, cost, penalty
        else:
            fine_count, fine_cost, fine_penalty = count, cost, penalty
        # The cost falls about as 1 / count**2. A much smaller count suggests outliers, which inflated the penalty.
        slope = penalty if 2 * count > n_clusters else 2 * cost / count
        next_penalty = slope * (count / n_clusters) ** 3 if is_inside else 0.0
    # By the Monge property, the fine optimum can switch to the coarse one where a cluster is nested in one of that.
    offset = n_clusters - coarse_count
    has_switched = offset == 0
    partitions[0, 0] = 0
    for index in range(1, n_clusters + 1):
        coarse_boundary = partitions[1, max(0, index - offset)]
        has_switched |= partitions[2, index] <= coarse_boundary
        partitions[0, index] = coarse_boundary if has_switched else partitions[2, index]
    return penalty


@inline_function
def _compute_prefix_sums(values: Array, weights: Array, sums: Array) -> int:
    """Merge equal values in place, and fill `sums`. Return the number of distinct values of positive weight."""
    n_distinct = 0
    weight_sum = 0.0
    for index in range(len(values)):
        if weights[index] > 0:
            weight_sum += weights[index]
            if n_distinct and values[index] == values[n_distinct - 1]:
                weights[n_distinct - 1] += weights[index]
            else:
                values[n_distinct] = values[index]
                weights[n_distinct] = weights[index]
                n_distinct += 1
    if n_distinct == 0:
        return 0
    value_scale = 2.0 ** min(1000, MAX_VALUE_EXPONENT - math.frexp(max(-values[0], values[n_distinct - 1]))[1])
    weight_scale = 2.0 ** min(1000, -math.frexp(weight_sum)[1])
    # The sums run outward from the value nearest to zero, so that a large value does not swamp smaller ones.
    origin = min(max(0.0, values[0]), values[n_distinct - 1]) * value_scale
    n_negative = 0
    while n_negative < n_distinct and values[n_negative] < 0:
        n_negative += 1
    sums[n_negative, 0] = sums[n_negative, 1] = sums[n_negative, 2] = 0.0
    for direction in -1, 1:
        total_weight = high = low = 0.0
        boundary = n_negative
        while 0 <= boundary + direction <= n_distinct:
            index = min(boundary, boundary + direction)
            boundary += direction
            # The term uses the weight as the prefix sums represent it, which must not be zero.
            next_total = total_weight + max(weights[index] * weight_scale, total_weight * 2**-51, 2.0**-300)
            term = (next_total - total_weight) * (values[index] * value_scale - origin)
            total_weight = next_total
            next_high = high + term
            rounded_term = next_high - high
            low += (high - (next_high - rounded_term)) + (term - rounded_term)
            high = next_high
            sums[boundary, 0] = direction * total_weight
            sums[boundary, 1] = direction * high
            sums[boundary, 2] = direction * low
    return n_distinct


@kernel
def _solve_problems(values: Array, weights: Array, scratch: Scratch, penalties: Array, centers: Array) -> None:
    """The kernel of `compute_optimal_centers`.

    penalties : (n_problems,) float64: a guess of the penalty for the scaled values, or 0. Receives the final one.
    centers : (n_problems, n_clusters) float64, the output.
    """
    for problem in range(len(values)):
        n_distinct = _compute_prefix_sums(values[problem], weights[problem], scratch.sums)
        n_clusters = min(n_distinct, centers.shape[1])
        penalties[problem] = _find_boundaries(scratch, n_distinct, n_clusters, penalties[problem])
        for cluster in range(n_clusters, centers.shape[1]):
            centers[problem, cluster] = math.nan
        for cluster in range(n_clusters):
            start = scratch.partitions[0, cluster]
            stop = scratch.partitions[0, cluster + 1]
            total_weight = 0.0
            for index in range(start, stop):
                total_weight += weights[problem, index]
            half_reference = values[problem, (start + stop) // 2] / 2  # a difference of halves cannot overflow
            half_offset = 0.0
            for index in range(start, stop):
                half_offset += weights[problem, index] / total_weight * (values[problem, index] / 2 - half_reference)
            centers[problem, cluster] = values[problem, (start + stop) // 2] + half_offset + half_offset


def compute_optimal_centers(values: Array, weights: Array, n_clusters: int) -> Array:
    """Return the optimal centers (n_problems, n_clusters), ascending. Surplus centers repeat the last one.

    values : (n_problems, n_values) float64, ascending in each problem, and padded with infinity. Overwritten.
    weights : (n_problems, n_values) float64 with a finite sum. A value of weight zero is ignored. Overwritten.
    """
    n_problems, n_values = values.shape
    scratch = Scratch.allocate(n_values, n_clusters)
    centers = np.empty((n_problems, n_clusters))
    penalties = np.zeros(n_problems)
    min_size = max(MIN_VALUES_FOR_BINNING, MIN_VALUES_PER_CLUSTER_FOR_BINNING * n_clusters)
    for problem in np.flatnonzero(np.isfinite(values[:, min_size - 1 : min_size])):
        # The penalty of a binned copy nearly always holds for the values, which then need a single sweep.
        size = values[problem].searchsorted(np.inf)
        bins = _bin_values(values[problem, :size], weights[problem, :size], size // VALUES_PER_BIN)
        _solve_problems(*bins, scratch, penalties[problem:], centers)
    _solve_problems(values, weights, scratch, penalties, centers)
    return np.fmax.accumulate(centers, axis=1)


def _bin_values(values: Array, weights: Array, n_bins: int) -> tuple[Array, Array]:
    """Return the middle values and the weights of bins, both (1, at most 4 * `n_bins`).

    The edges are spaced evenly by rank and by value, and geometrically by rank from both ends for heavy tails.
    """
    fractions = np.arange(n_bins) / n_bins
    tail_ranks = len(values) ** fractions
    value_ranks = np.searchsorted(values, values[0] * (1 - fractions) + values[-1] * fractions)
    ranks = np.concatenate([fractions * len(values), tail_ranks, len(values) - tail_ranks, value_ranks])
    starts = np.unique(ranks.astype(np.intp).clip(max=len(values) - 1))
    middles = (starts + np.append(starts[1:], len(values))) // 2
    return values[None, middles], np.add.reduceat(weights, starts)[None, :]
