"""Greedy k-means++ on the tiles of a batch, by direct differences in float32."""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.compiler import TILE_ROWS, inline_function, kernel
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.multi.tiles import TiledProblems
from xpmeans._backends.cpu.simd import F32, F64, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._backends.problem_batch import SeedingOptions
from xpmeans._utils.array_api import Array

GROUP_SIZE = 4  # candidates per pass over the tiles
MAX_SQ_DIST = 2.0**104  # exceeds every squared distance in bound units


class SeedingWorkspace(NamedTuple):
    """Scratch for one problem. A step reads one potential, and writes one per candidate to the other half of them.

    candidates : (GROUP_SIZE, n_features) float32, in bound units.
    positions : (2 * n_trials,) intp, the candidate row of each potential.
    potentials : (2 * n_trials, n_slots) float32, each row's weighted squared distance to its nearest center.
    cumulative : (2 * n_trials, n_tiles + 1) float64, the sums of the potentials before each tile.
    """

    candidates: Any
    positions: Any
    potentials: Any
    cumulative: Any


def allocate_workspace(n_slots: int, n_features: int, n_trials: int) -> SeedingWorkspace:
    """Allocate a `SeedingWorkspace` for problems of up to `n_slots` slots."""
    n_potentials = 2 * -(-n_trials // GROUP_SIZE) * GROUP_SIZE
    return SeedingWorkspace(
        np.empty((GROUP_SIZE, n_features), np.float32),
        np.zeros(n_potentials, np.intp),
        allocate_aligned((n_potentials, n_slots)),
        np.zeros((n_potentials, n_slots // TILE_ROWS + 1)),
    )


@simd_intrinsic()
def _update_potentials(
    code: CodeGenerator,
    problems: TiledProblems,
    first_tile: Value,
    n_tiles: Value,
    workspace: SeedingWorkspace,
    source: Value,
    first_target: Value,
    is_cumulative: Value,
    by_distance: Value,
    is_half_group: Value,
) -> None:
    """Write the potential that results from adding each candidate, or the first half of them, to `source`.

    If `is_cumulative`, each includes the earlier candidates. Unless `by_distance`, all nonzero distances are equal.
    """
    min_sq_dist = by_distance.where(code.constant(0, F32), MAX_SQ_DIST)
    for size, is_selected in (GROUP_SIZE // 2, is_half_group), (GROUP_SIZE, is_half_group.equals(0)):
        with code.if_then(is_selected), code.loop(0, n_tiles) as tile:
            sums = [Variable(code.constant(0, F32, TILE_ROWS)) for _ in range(size)]
            with code.loop(0, workspace.candidates.shape[1]) as column:
                values = problems.workspace.tiles.load(first_tile + tile, column, 0, lanes=TILE_ROWS)
                for candidate, total in enumerate(sums):
                    difference = values - workspace.candidates.load(candidate, column)
                    total.value = difference.fma(difference, total.value)
            weights = problems.weights.load((first_tile + tile) * TILE_ROWS, lanes=TILE_ROWS).to(F32)
            previous = workspace.potentials.load(source, tile * TILE_ROWS, lanes=TILE_ROWS)
            for candidate, total in enumerate(sums):
                target = first_target + candidate
                potential = previous.min(
                    total.value.equals(0).where(total.value, total.value.max(min_sq_dist)) * weights
                )
                previous = is_cumulative.where(potential, previous)
                workspace.potentials.store(potential, target, tile * TILE_ROWS)
                total_cost = workspace.cumulative.load(target, tile) + potential.sum().to(F64)
                workspace.cumulative.store(total_cost, target, tile + 1)


@inline_function
def _sample_position(workspace: SeedingWorkspace, source: int, n_tiles: int, draw: float) -> int:
    """Sample a row in proportion to the potential `source`. Return the row of the last center if that is zero."""
    remainder = draw * workspace.cumulative[source, n_tiles]
    tile = 0
    while n_tiles > 1:
        half = n_tiles >> 1
        tile += half if workspace.cumulative[source, tile + half] <= remainder else 0
        n_tiles -= half
    remainder -= workspace.cumulative[source, tile]
    selected = workspace.positions[source]
    for position in range(tile * TILE_ROWS, (tile + 1) * TILE_ROWS):
        cost = workspace.potentials[source, np.uintp(position)]
        selected = position if cost > 0 else selected
        remainder -= cost
        if remainder < 0:
            break
    return selected


@kernel
def choose_seeds(
    problems: TiledProblems,
    centers: Array,
    kept_counts: Array,
    counts: Array,
    options: SeedingOptions,
    workspace: SeedingWorkspace,
    positions: Array,
) -> None:
    """Implement `ProblemBatch.choose_seeds`. `positions` (n_problems, n_clusters) intp is the output."""
    draws, by_distance, excludes_own_cost = options
    candidates = workspace.candidates
    n_trials = draws.shape[1]
    half = len(workspace.positions) // 2
    for problem in range(len(counts)):
        start = problems.first_slots[problem]
        first_tile = start // TILE_ROWS
        n_tiles = problems.first_slots[problem + 1] // TILE_ROWS - first_tile
        for position in range(n_tiles * TILE_ROWS):
            workspace.potentials[0, position] = problems.weights[start + position] * MAX_SQ_DIST
        n_kept = kept_counts[problem]
        source = 0
        # Without kept centers, a step with an infinitely distant one computes the sums of the weights.
        cluster = 0 if n_kept else -1
        while cluster < counts[problem]:
            is_kept = cluster < n_kept
            target = half if source < half else 0
            for first in range(0, 1 if is_kept else n_trials, GROUP_SIZE):
                for i in range(GROUP_SIZE):
                    position = 0
                    if is_kept:
                        center = max(0, min(cluster + i, n_kept - 1))
                        for column in range(candidates.shape[1]):
                            value = centers[problem, center, column] * problems.bound_scales[problem]
                            candidates[i, column] = value + problems.shifts[problem, column] if n_kept else 2.0**52
                    else:
                        draw = draws[cluster - n_kept, min(first + i, n_trials - 1)]
                        position = _sample_position(workspace, source, n_tiles, draw)
                        tile, lane = first_tile + position // TILE_ROWS, position % TILE_ROWS
                        for column in range(candidates.shape[1]):
                            candidates[i, column] = problems.workspace.tiles[tile, column, lane]
                    workspace.positions[target + first + i] = position
                is_half_group = not is_kept and n_trials - first <= GROUP_SIZE // 2
                _update_potentials(
                    problems,
                    first_tile,
                    n_tiles,
                    workspace,
                    source,
                    target + first,
                    is_kept,
                    by_distance,
                    is_half_group,
                )
            if is_kept:
                source = target + GROUP_SIZE - 1
                cluster = min(cluster + GROUP_SIZE, n_kept)
                continue
            best = target
            min_cost = np.inf
            for trial in range(target, target + n_trials):
                cost = workspace.cumulative[trial, n_tiles]
                if excludes_own_cost and cluster:
                    cost += workspace.potentials[source, workspace.positions[trial]]
                if cost < min_cost:
                    best = trial
                    min_cost = cost
            source = best
            positions[problem, cluster] = workspace.positions[source]
            cluster += 1
