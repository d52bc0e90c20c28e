"""Random swap for a batch of problems. It samples the trials as `_kmeans.local_search.random_swap` does."""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.compiler import TILE_ROWS, inline_function, kernel
from xpmeans._backends.cpu.local_search import random_swap
from xpmeans._backends.cpu.local_search.random_swap import (
    CENTER,
    CHANGED,
    INSERTION_COST,
    LABEL,
    MIN_WEIGHT,
    REMOVAL_GAIN,
    SwapState,
    TransposedSample,
)
from xpmeans._backends.cpu.multi.tiles import TiledProblems
from xpmeans._utils.array_api import Array

TRIALS_PER_ROUND = 8  # between two updates of the sampling weights


class SwapWorkspace(NamedTuple):
    """Scratch for one round of trials.

    cumulative_scores : (n_rows,) float64, by which rows are sampled.
    removal_costs : (n_clusters,) float64.
    removed_clusters, inserted_rows : (TRIALS_PER_ROUND,) intp.
    """

    cumulative_scores: Any
    removal_costs: Any
    removed_clusters: Any
    inserted_rows: Any


def allocate_workspace(n_rows: int, n_clusters: int) -> SwapWorkspace:
    """Allocate a `SwapWorkspace` for problems of up to this size."""
    return SwapWorkspace(np.empty(n_rows), np.empty(n_clusters), *np.empty((2, TRIALS_PER_ROUND), np.intp))


@inline_function
def _load_problem(problems: TiledProblems, problem: int, sample: TransposedSample, state: SwapState) -> float:
    """Copy the rows and labels of `problem`, in bound units, and empty the clusters. Return the largest weight."""
    start, size = problems.first_slots[problem], problems.sizes[problem]
    for index in range(len(state.buffer)):
        state.buffer[index] = 0
    max_weight = MIN_WEIGHT
    for position in range(len(sample.weights)):
        slot = start + min(position, size - 1)
        sample.weights[position] = max(problems.weights[slot], MIN_WEIGHT)
        max_weight = max(max_weight, sample.weights[position])
        state.rows[LABEL, position] = problems.workspace.labels[slot] if position < size else -1
        for column in range(len(sample.values)):
            sample.values[column, position] = problems.workspace.tiles[slot // TILE_ROWS, column, slot % TILE_ROWS]
    return max_weight


@inline_function
def _sample_trials(
    sample: TransposedSample, state: SwapState, size: int, draws: Array, is_early: bool, workspace: SwapWorkspace
) -> bool:
    """Choose rows with a high cost and clusters with a low removal cost; more strictly if `is_early`.

    Return False if every row is at its center.
    """
    scores, removal_costs = workspace.cumulative_scores, workspace.removal_costs[: state.n_clusters]
    for cluster in range(len(removal_costs)):
        removal_costs[cluster] = 0
    total = 0.0
    for row in range(size):
        gain, cost = state.rows[REMOVAL_GAIN, row], state.rows[INSERTION_COST, row]
        removal_costs[int(state.rows[LABEL, row])] += sample.weights[row] * max(cost - gain, 0.0)
        total += sample.weights[row] * (min(gain, cost) if is_early else np.sqrt(min(gain, cost)))
        scores[row] = total
    for trial in range(len(draws)):
        row = 0
        for other in range(size - 1):
            row += scores[other] <= draws[trial, 0] * total
        workspace.inserted_rows[trial] = row
        fraction = draws[trial, 1] * draws[trial, 1]
        rank = int((fraction * fraction if is_early else fraction) * len(removal_costs))
        for cluster, cost in enumerate(removal_costs):
            n_cheaper = 0
            for other, other_cost in enumerate(removal_costs):
                n_cheaper += (other_cost < cost) | ((other_cost == cost) & (other < cluster))
            if n_cheaper == rank:
                workspace.removed_clusters[trial] = cluster
                break
    return total > 0


@kernel
def run_swap_rounds(
    problems: TiledProblems,
    counts: Array,
    draws: Array,
    sample_buffer: TransposedSample,
    state_buffer: SwapState,
    workspace: SwapWorkspace,
    centers: Array,
) -> None:
    """Implement `ProblemBatch.run_swap_trials` from the current labels. `centers` is the output.

    `sample_buffer` and `state_buffer` are scratch for the largest problem.
    """
    buffer, rows, clusters, _, snapshot, queue, cost_change = state_buffer
    for problem in range(len(counts)):
        if counts[problem] < 2:
            continue
        state = SwapState(buffer, rows, clusters, counts[problem], snapshot, queue, cost_change)
        max_weight = _load_problem(problems, problem, sample_buffer, state)
        sample = TransposedSample(sample_buffer.values, sample_buffer.weights, max_weight)
        random_swap.init_clusters(sample, state)
        # The first round has no trials, and only runs Hartigan's method.
        for first in range(-TRIALS_PER_ROUND, len(draws), TRIALS_PER_ROUND):
            round_draws = draws[max(first, 0) : first + TRIALS_PER_ROUND]
            if len(round_draws):
                is_early = 3 * first < len(draws)
                if not _sample_trials(sample, state, problems.sizes[problem], round_draws, is_early, workspace):
                    break
            for row in range(rows.shape[1]):  # the bounds loosen with each accepted trial
                rows[INSERTION_COST, row] = np.inf
            for cluster in range(counts[problem]):
                clusters[CHANGED, cluster] = 1
            removed_clusters = workspace.removed_clusters[: len(round_draws)]
            random_swap.try_swaps(sample, state, removed_clusters, workspace.inserted_rows)
        for cluster in range(counts[problem]):
            for column in range(centers.shape[2]):
                value = clusters[CENTER + column, cluster] - problems.shifts[problem, column]
                centers[problem, cluster, column] = value / problems.bound_scales[problem]
