"""Lloyd's algorithm for a batch of problems: a compiled loop over the assignment and update kernels of `KMeans`."""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cancellation import MAX_CANCELLATION_RATIO, MAX_RECOMPUTATIONS
from xpmeans._backends.cpu.assignment.fused_argmin import BEST, SECOND, finalize_tile, scan_center_tiles
from xpmeans._backends.cpu.assignment.packing import PackedCenters, fill_tiles
from xpmeans._backends.cpu.cluster_stats import accumulate_cluster_stats, find_reassigned_rows, update_centers
from xpmeans._backends.cpu.compiler import TILE_CENTERS, TILE_ROWS, inline_function, kernel
from xpmeans._backends.cpu.multi.quantized import HAS_INT16_PRODUCTS, QuantizedTiles, quantize_centers, try_label_tile
from xpmeans._backends.cpu.multi.tiles import TiledProblems, compute_mean_variance, get_transform
from xpmeans._backends.cpu.rows import DenseRows, compute_exact_sq_dist
from xpmeans._backends.problem_batch import ClusterCosts, LloydOptions, LloydRuns
from xpmeans._backends.types import COUNT_COLUMN, FIRST_SUM_COLUMN
from xpmeans._utils.array_api import Array


class LloydWorkspace(NamedTuple):
    """Scratch for one problem at a time.

    center_tiles, sq_norms : as in `PackedCenters`.
    totals, shift_points, means, is_stale : as in `update_centers`.
    accumulated_labels : (n_slots of the batch,) int32, the labels that `totals` reflects.
    changed_rows, source_labels : (n_rows + 8,) int32, as in `find_reassigned_rows`.
    sq_dist : (n_rows,) float64.
    """

    center_tiles: Any
    sq_norms: Any
    totals: Any
    shift_points: Any
    means: Any
    is_stale: Any
    accumulated_labels: Any
    changed_rows: Any
    source_labels: Any
    sq_dist: Any
    quantized: QuantizedTiles


def allocate_workspace(
    n_slots: int, max_size: int, n_clusters: int, n_features: int, quantized: QuantizedTiles
) -> LloydWorkspace:
    """Allocate a `LloydWorkspace` for a batch of `n_slots` slots, whose problems have up to `max_size` rows."""
    n_tiles = -(-n_clusters // TILE_CENTERS)
    return LloydWorkspace(
        np.zeros((n_tiles, n_features, TILE_CENTERS), np.float32),
        np.empty(n_tiles * TILE_CENTERS, np.float32),
        np.empty((n_clusters, FIRST_SUM_COLUMN + n_features)),
        np.empty((n_clusters, n_features)),
        np.empty((n_clusters, n_features)),
        np.empty(n_clusters, np.bool_),
        np.zeros(n_slots, np.int32),
        np.empty(max_size + 8, np.int32),
        np.empty(max_size + 8, np.int32),
        np.empty(max_size),
        quantized,
    )


@inline_function
def _assign_labels(
    rows: DenseRows, problems: TiledProblems, problem: int, centers: Array, is_first: bool, workspace: LloydWorkspace
) -> bool:
    """Label the rows of `problem`: exactly, unless `workspace.quantized` is in use. Return whether any had a tie."""
    transform = get_transform(problems, problem)
    n_tiles = (len(centers) + TILE_CENTERS - 1) // TILE_CENTERS
    tiles, sq_norms = workspace.center_tiles, workspace.sq_norms[: n_tiles * TILE_CENTERS]
    packed = PackedCenters(centers, tiles, sq_norms, np.float32(fill_tiles(centers, transform, tiles, sq_norms)), None)
    is_approximate = len(workspace.quantized.center_words) > 0
    quantize_centers(tiles, n_tiles * is_approximate, workspace.quantized)
    has_tie = False
    for tile in range(problems.first_slots[problem] // TILE_ROWS, problems.first_slots[problem + 1] // TILE_ROWS):
        if HAS_INT16_PRODUCTS:  # noqa: SIM102  Numba removes the branch only if its condition is a constant
            if is_approximate and try_label_tile(
                transform, packed, problems.workspace, workspace.quantized, tile, is_first
            ):
                continue
        scan_center_tiles(packed, 0, n_tiles, problems.workspace, tile, None)
        ambiguous_mask = finalize_tile(transform, packed, problems.workspace, tile, False)
        slot = tile * TILE_ROWS
        while ambiguous_mask:
            min_sq_dist = np.inf
            for center in range(len(centers) if ambiguous_mask & 1 else 0):
                sq_dist = compute_exact_sq_dist(rows, slot, centers, center)
                has_tie |= sq_dist == min_sq_dist
                if sq_dist < min_sq_dist:
                    problems.workspace.labels[slot] = center
                    min_sq_dist = sq_dist
            ambiguous_mask >>= 1
            slot += 1
    return has_tie


@inline_function
def _update_means(
    rows: DenseRows, problems: TiledProblems, problem: int, centers: Array, is_first: bool, workspace: LloydWorkspace
) -> tuple[int, int]:
    """Update the statistics to the labels, as `ClusterStats` does, and compute `workspace.means`.

    Return the numbers of reassigned rows and of empty clusters.
    """
    start, size = problems.first_slots[problem], problems.sizes[problem]
    weights, labels = problems.weights, problems.workspace.labels
    totals, shift_points, means = workspace.totals[: len(centers)], workspace.shift_points, workspace.means
    changed_rows, is_stale = workspace.changed_rows, workspace.is_stale
    count = n_reassigned = n_sources = find_reassigned_rows(
        start, start + size, labels, workspace.accumulated_labels, changed_rows, workspace.source_labels
    )
    n_stale = int(is_first)
    for _ in range(MAX_RECOMPUTATIONS):
        if n_stale:
            for cluster in range(len(totals)):
                is_stale[cluster] |= is_first
                for column in range(totals.shape[1] if is_stale[cluster] else 0):
                    totals[cluster, column] = 0
                for column in range(means.shape[1] if is_stale[cluster] else 0):
                    shift_points[cluster, column] = 0 if is_first else means[cluster, column]
            count = n_sources = 0
            for position in range(size):
                changed_rows[np.uintp(count)] = position
                count += is_stale[np.uint32(labels[np.uintp(start + position)])]
        source_labels = workspace.source_labels[:n_sources]
        accumulate_cluster_stats(rows, weights, shift_points, start, count, changed_rows, labels, source_labels, totals)
        n_stale, n_empty, _, _, _ = update_centers(
            totals, shift_points, centers, MAX_CANCELLATION_RATIO, means, is_stale
        )
        is_first = False
        if not n_stale:
            break
    return n_reassigned, n_empty


@inline_function
def _relocate_empty_clusters(
    rows: DenseRows, problems: TiledProblems, problem: int, centers: Array, n_empty: int, workspace: LloydWorkspace
) -> None:
    """Relabel the farthest rows with the empty clusters, by the rules of `empty_clusters.relocate_empty_clusters`."""
    start, labels = problems.first_slots[problem], problems.workspace.labels
    sq_dist = workspace.sq_dist[: problems.sizes[problem]]
    for position in range(len(sq_dist)):
        slot = start + position
        sq_dist[position] = compute_exact_sq_dist(rows, slot, centers, labels[slot]) * (problems.weights[slot] > 0)
    limit = np.inf
    for _ in range(n_empty):
        farthest = -1
        max_sq_dist = 0.0
        for position in range(len(sq_dist)):
            if max_sq_dist < sq_dist[position] < limit:
                farthest = position
                max_sq_dist = sq_dist[position]
        if farthest < 0:
            break
        limit = max_sq_dist
        sq_dist[farthest] = -1
    cluster = 0
    for position in range(len(sq_dist)):
        if sq_dist[position] < 0:
            while workspace.totals[cluster, COUNT_COLUMN] > 0:
                cluster += 1
            labels[start + position] = cluster
            cluster += 1


@inline_function
def _move_centers(centers: Array, step_size: float, norm: float, workspace: LloydWorkspace) -> float:
    """Move `centers` by `step_size` times their distance to the means, and scale them to `norm` unless it is zero.

    Return the sum of the squared shifts.
    """
    sq_shift = 0.0
    targets = workspace.means
    for cluster in range(len(centers)):
        sq_norm = 0.0
        for column in range(centers.shape[1] if norm or step_size != 1 else 0):
            targets[cluster, column] += (step_size - 1) * (targets[cluster, column] - centers[cluster, column])
            sq_norm += targets[cluster, column] ** 2
        if norm and not (sq_norm and workspace.totals[cluster, COUNT_COLUMN] > 0):
            continue
        factor = norm / np.sqrt(sq_norm) if norm else 1.0
        for column in range(centers.shape[1]):
            sq_shift += (targets[cluster, column] * factor - centers[cluster, column]) ** 2
            centers[cluster, column] = targets[cluster, column] * factor
    return sq_shift


@inline_function
def _accumulate_costs(
    rows: DenseRows, problems: TiledProblems, problem: int, centers: Array, out: ClusterCosts
) -> None:
    """Add the rows of `problem` to `out`, after `_assign_labels`."""
    start, stats = problems.first_slots[problem], problems.workspace.stats
    sq_bound_scale = problems.bound_scales[problem] ** 2
    for position in range(problems.sizes[problem]):
        slot = np.uintp(start + position)
        label, weight = np.uint32(problems.workspace.labels[slot]), problems.weights[slot]
        sq_dist = compute_exact_sq_dist(rows, slot, centers, label)
        out.weights[problem, label] += weight
        out.costs[problem, label] += weight * sq_dist
        out.removal_costs[problem, label] += weight * min(stats[SECOND, slot] - stats[BEST, slot], 2.0**110)
        if sq_dist > out.max_sq_dist[problem] and weight > 0:
            out.max_sq_dist[problem] = sq_dist
            out.farthest_positions[problem] = position
    for cluster in range(len(centers)):
        out.removal_costs[problem, cluster] /= sq_bound_scale


@kernel
def run_lloyd(
    X: Array,
    problems: TiledProblems,
    counts: Array,
    options: LloydOptions,
    is_cosine: bool,
    with_costs: bool,
    workspace: LloydWorkspace,
    runs: LloydRuns,
    costs: ClusterCosts,
) -> None:
    """Implement `ProblemBatch.run_lloyd`, or `assign_labels` if `options.max_iter` is 0. The two share their code.

    X : as in `load_tiles`.
    runs : its centers are updated in place. The other fields, and `costs`, are outputs and must be zero.
    """
    max_iter, tol, step_size = options
    for problem in range(len(counts)):
        rows = DenseRows(X, problems.scales[problem], problems.workspace.row_indices, None)
        centers = runs.centers[problem, : counts[problem]]
        threshold = tol * compute_mean_variance(problems, problem) if tol else 0.0
        is_within_tol = False
        for iteration in range(max(1, max_iter) if len(centers) else 0):
            costs.has_ties[problem] = _assign_labels(rows, problems, problem, centers, not iteration, workspace)
            if not max_iter:
                if with_costs:
                    _accumulate_costs(rows, problems, problem, centers, costs)
                break
            for has_relocated in range(2):
                is_first = not (iteration or has_relocated)
                n_reassigned, n_empty = _update_means(rows, problems, problem, centers, is_first, workspace)
                if not n_empty or has_relocated:
                    break
                _relocate_empty_clusters(rows, problems, problem, centers, n_empty, workspace)
            is_last = is_within_tol or iteration == max_iter - 1 or (iteration > 0 and not n_reassigned)
            step = 1.0 if is_last or has_relocated else step_size
            sq_shift = _move_centers(centers, step, is_cosine * problems.scales[problem], workspace)
            runs.n_iter[problem] = iteration + 1
            is_within_tol = sq_shift <= threshold
            if is_within_tol and step == 1:  # a longer step leaves the centers off their means
                runs.converged[problem] = True
                break
