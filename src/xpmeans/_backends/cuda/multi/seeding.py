"""Greedy k-means++ in all problems of a batch, with two launches per step and no synchronization.

Step 0 has no candidates, and only sums the initial costs. The kernels share these arrays:

weights : (n_problems, n_rows) float64.
trial_costs : (n_problems, TRIALS, n_rows) float64, each row's cost if the trial's candidate becomes a center.
block_sums : (n_problems, TRIALS, n_blocks) float64, their weighted sums over blocks of SAMPLING_BLOCK_ROWS rows.
candidates : (n_problems, TRIALS) int32 positions.
best_trials : (n_problems,) int32, the trial that the previous step chose.
"""

import numpy as np
import triton
import triton.language as tl

from xpmeans._backends.cuda.common import INFINITY, locate_tile
from xpmeans._backends.cuda.launch import LaunchQueue
from xpmeans._backends.cuda.norms import SQUARES, PackedRows, compute_norm_tile
from xpmeans._backends.cuda.sampling import SAMPLING_BLOCK_ROWS, find_quantile_rows
from xpmeans._backends.problem_batch import SeedingOptions
from xpmeans._utils.array_api import Array, move_array

TRIALS = tl.constexpr(8)  # with fewer draws per step, the last one is repeated


def supports_options(options: SeedingOptions) -> bool:
    """Return whether `sample_seeds` supports `options`. Unless `by_distance`, it has no distances to rank trials by."""
    return options.draws.shape[1] <= (TRIALS.value if options.by_distance else 1)


def sample_seeds(
    queue: LaunchQueue,
    points: PackedRows,
    weights: Array,
    sq_dist: Array,
    is_first: Array,
    n_steps: int,
    options: SeedingOptions,
) -> Array:
    """Implement `ArrayApiProblemBatch.sample_seeds` for `points`, which has the rows of all problems."""
    gpu = queue.gpu
    n_problems, n_rows = weights.shape
    n_blocks = -(-n_rows // SAMPLING_BLOCK_ROWS.value)
    draws = options.draws[:, np.minimum(np.arange(TRIALS.value), options.draws.shape[1] - 1)]
    draws = move_array(np.ascontiguousarray(draws), gpu.xp, gpu.device)
    trial_costs = gpu.allocate((n_problems, TRIALS.value, n_rows), "float64")
    trial_costs[:, 0, :] = sq_dist
    block_sums = gpu.allocate((n_problems, TRIALS.value, n_blocks), "float64")
    candidates = gpu.allocate((n_problems, TRIALS.value), "int32", zeroed=True)
    best_trials = gpu.allocate((n_problems,), "int32", zeroed=True)
    own_costs = gpu.allocate((n_problems, TRIALS.value), "float64", zeroed=True)
    seeds = gpu.allocate((n_problems, n_steps + 1), "int32")
    shared = weights, np.int32(n_rows), trial_costs, block_sums, candidates, best_trials
    trial_inputs = *points, points.n_features, np.int32(n_problems), is_first, np.int32(options.by_distance)
    selection_inputs = draws, np.int32(n_steps), np.int32(options.excludes_own_cost), own_costs, seeds
    for step in np.arange(n_steps + 1, dtype=np.int32):
        queue.launch(evaluate_trials, n_problems * n_blocks, *shared, step, *trial_inputs, warps=8, registers=128)
        queue.launch(select_trial, n_problems, *shared, step, *selection_inputs)
    return seeds


@triton.jit
def evaluate_trials(
    weights: tl.tensor,
    n_rows: tl.tensor,
    trial_costs: tl.tensor,
    block_sums: tl.tensor,
    candidates: tl.tensor,
    best_trials: tl.tensor,
    step: tl.tensor,
    points: tl.tensor,
    n_points: tl.tensor,
    n_features: tl.tensor,
    n_problems: tl.tensor,
    is_first: tl.tensor,
    by_distance: tl.tensor,
) -> None:
    """Overwrite one block of `trial_costs` and its `block_sums`. Unless `by_distance`, a positive cost is 1.

    points : the rows of all problems, from `norms.pack_transposed`.
    is_first : (n_problems,) bool, whether the problem has no center before step 1.
    """
    problem, first = locate_tile(n_rows, n_problems, SAMPLING_BLOCK_ROWS)
    position = first + tl.arange(0, SAMPLING_BLOCK_ROWS)[None, :]
    is_valid = position < n_rows
    trial = problem * TRIALS + tl.arange(0, TRIALS)[:, None]
    current = tl.load(
        trial_costs + (problem * TRIALS + tl.load(best_trials + problem)) * n_rows + position, is_valid, 0
    )
    current = tl.where((step == 1) & (tl.load(is_first + problem) != 0), INFINITY, current)
    points += problem * n_rows
    sq_dist = compute_norm_tile(
        points + tl.load(candidates + trial),
        n_points,
        points + tl.minimum(position, n_rows - 1),
        n_points,
        tl.where(step > 0, n_features, 0),
        2,
        SQUARES,
        TRIALS,
        SAMPLING_BLOCK_ROWS,
    )
    costs = tl.where(step > 0, tl.minimum(sq_dist, current), current)
    costs = tl.where((by_distance == 0) & (costs > 0), 1.0, costs)
    tl.debug_barrier()  # every thread must have read `current`
    tl.store(trial_costs + trial * n_rows + position, costs, is_valid)
    sums = tl.sum(costs * tl.load(weights + problem * n_rows + position, is_valid, 0.0), 1, keep_dims=True)
    tl.store(block_sums + trial * tl.cdiv(n_rows, SAMPLING_BLOCK_ROWS) + first // SAMPLING_BLOCK_ROWS, sums)


@triton.jit
def select_trial(
    weights: tl.tensor,
    n_rows: tl.tensor,
    trial_costs: tl.tensor,
    block_sums: tl.tensor,
    candidates: tl.tensor,
    best_trials: tl.tensor,
    step: tl.tensor,
    draws: tl.tensor,
    n_steps: tl.tensor,
    excludes_own_cost: tl.tensor,
    own_costs: tl.tensor,
    seeds: tl.tensor,
) -> None:
    """Store one problem's best candidate in `seeds` (n_problems, n_steps + 1), and sample the next candidates.

    draws : (n_steps or more, TRIALS) float64 in [0, 1).
    own_costs : (n_problems, TRIALS) float64, each candidate's weighted cost when it was sampled.
    """
    problem = tl.program_id(0).to(tl.int64)
    trial = problem * TRIALS + tl.arange(0, TRIALS)
    n_blocks = tl.cdiv(n_rows, SAMPLING_BLOCK_ROWS)
    partial_sums = tl.zeros((TRIALS, 32), tl.float64)
    for first in range(0, n_blocks, 32):
        block = first + tl.arange(0, 32)[None, :]
        partial_sums += tl.load(block_sums + trial[:, None] * n_blocks + block, block < n_blocks, 0.0)
    totals = tl.sum(partial_sums, 1) + tl.load(own_costs + trial, excludes_own_cost != 0, 0.0)
    best_trial = tl.argmin(totals, 0)
    best = problem * TRIALS + best_trial
    seed = tl.load(candidates + best)
    tl.store(best_trials + problem, best_trial)
    tl.store(seeds + problem * (n_steps + 1) + step, seed)
    if step < n_steps:
        costs = trial_costs + best * n_rows
        row_weights = weights + problem * n_rows
        quantiles = tl.load(draws + step * TRIALS + tl.arange(0, TRIALS))
        position = find_quantile_rows(costs, row_weights, n_rows, block_sums + best * n_blocks, quantiles, TRIALS)
        own_cost = tl.load(costs + position) * tl.load(row_weights + position)
        tl.debug_barrier()  # every thread must have read the previous candidates
        tl.store(candidates + trial, tl.where(own_cost > 0, position.to(tl.int32), seed))
        tl.store(own_costs + trial, own_cost)
