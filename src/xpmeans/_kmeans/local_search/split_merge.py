"""Coarse local search: merge the clusters with the lowest removal costs, and use their centers to split others.

It follows Ismkhan's I-k-means-+ (Pattern Recognition 2018), and relocates fewer centers after a failed round, as
Fritzke's breathing k-means does. A proposal takes a few passes with one distance per row, independent of n_clusters.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._execution.dataset import Dataset
from xpmeans._kmeans.assignment import assign_nearest
from xpmeans._kmeans.cluster_stats import compute_row_costs, summarize_clusters
from xpmeans._kmeans.initialization import sampling
from xpmeans._kmeans.initialization.kmeans_plusplus import compute_joint_gains
from xpmeans._kmeans.iteration import LloydResult
from xpmeans._kmeans.local_search.splits import (
    ClusterSplits,
    compute_ward_costs,
    split_clusters,
    split_selected_clusters,
)
from xpmeans._utils.array_api import Array, make_safe_divisor, matmul, scatter, to_numpy
from xpmeans._utils.parallel import split_range
from xpmeans._utils.row_batches import map_row_batches
from xpmeans._validation.parameters import RandomGenerator

# Multiplies a split's estimated gain: after the neighbors adapt, a removal costs less and a split gains more.
GAIN_FACTOR = 3.0
# Limits what that factor adds, in mean cluster costs: no neighbor can adapt to the removal of a well-separated cluster.
MAX_ADDED_GAIN = 2.0
HIGH_COST_RATIO = 8  # of a high-cost cluster's cost to the mean cluster cost
MAX_FREE_ROUNDS = 16
MIN_FREE_ROUND_GAIN = 0.1  # per relocated center, as a fraction of the mean cluster cost
MIN_MEAN_NORM = 2**-4  # of a cluster of unit vectors; limits the correction of its gain
MAX_CLUSTERS_FOR_GRAM = 2048
CENTERS_PER_RELOCATION = 8  # a round relocates at most one in this many centers
# From this many dense clusters, only the costliest are split: the children of all would take ten copies of the centers.
MIN_CLUSTERS_FOR_PARTIAL_SPLITS = 1024
MAX_SPLIT_FRACTION = 0.25
# A relocation separates distinct groups of rows if its net gain, relative to the mean cluster cost, exceeds the first
# value and is an outlier among the gains; or if it exceeds the second value.
MIN_SEPARATING_GAIN, CERTAIN_SEPARATING_GAIN = 0.125, 1.5
OUTLYING_GAIN_RATIO = 8


class RelocationStats(NamedTuple):
    """What a split-merge proposal changed."""

    n_relocated: int
    separates_groups: bool  # a cluster held distinct groups of rows, so another round may find more


class MergeQueue:
    """Selects centers to relocate in order of ascending removal cost.

    It skips centers that are locked, such as merge targets, and centers whose merge target was relocated.
    """

    def __init__(self, removal_costs: Array, merge_targets: Array) -> None:
        order = removal_costs.argsort(kind="stable")
        self._queue = zip(order.tolist(), removal_costs[order].tolist(), merge_targets[order].tolist(), strict=True)
        self.last_removal_cost = 0.0  # of the last relocated center
        self.locked = set[int]()
        self.relocations = dict[int, int]()  # center index -> index of its new position among the candidates

    def try_relocate(self, candidate_index: int, gain: float) -> bool:
        """Relocate the next center to a candidate position. Return False if none has a removal cost below `gain`."""
        for center, removal_cost, target in self._queue:
            if center in self.locked or target in self.relocations:
                continue
            if removal_cost >= gain:
                break
            self.last_removal_cost = removal_cost
            self.locked.update((center, target))
            self.relocations[center] = candidate_index
            return True
        return False

    def apply_relocations(self, backend: Backend, centers: Array, candidates: Array) -> Array:
        """Return a copy of `centers` with the relocated ones replaced by their rows of `candidates`."""
        center_indices = sorted(self.relocations)
        new_centers = _take_rows(backend, candidates, np.array([self.relocations[index] for index in center_indices]))
        return scatter(centers, backend.to_device_indices(np.array(center_indices)), new_centers, xp=backend.xp)


def run_split_merge(
    dataset: Dataset,
    backend: Backend,
    best: LloydResult,
    n_rounds: int,
    refine: Callable[[Array], LloydResult],
    rng: RandomGenerator,
    on_round: Callable[[], Any],
    *,
    has_distant_rows: bool = False,
) -> LloydResult:
    """Improve `best` in `n_rounds` rounds, plus up to `MAX_FREE_ROUNDS` rounds with a large gain.

    `refine` runs a few Lloyd iterations from given centers on the rows of `backend`, which `best` also refers to.
    With `has_distant_rows`, centers are first relocated to costly rows even if no cluster has a high cost.
    """
    n_clusters = best.centers.shape[0]
    # With sparse rows, rounds dominate the time, and their cost does not depend on the number of relocations.
    max_relocations = -(-n_clusters // (3 if backend.is_sparse else CENTERS_PER_RELOCATION))
    for _ in range(MAX_FREE_ROUNDS):
        centers = _split_high_cost_clusters(
            dataset, backend, best, max_relocations, 0 if has_distant_rows else HIGH_COST_RATIO, rng
        )
        if centers is None:
            break
        target_inertia = best.inertia * (1 - MIN_FREE_ROUND_GAIN / CENTERS_PER_RELOCATION)
        pending = [centers]
        del centers  # so that `refine` can free them
        best = min(best, refine(pending.pop()), key=lambda result: result.inertia)
        if not best.inertia < target_inertia:
            break
    n_free_rounds = MAX_FREE_ROUNDS
    while n_rounds and max_relocations:
        centers, (n_relocated, separates_groups) = propose_split_merge(
            dataset, backend, best, max_relocations, rng, GAIN_FACTOR
        )
        if not n_relocated:
            break
        pending = [centers]
        del centers
        candidate = refine(pending.pop())
        has_large_gain = candidate.inertia < best.inertia * (1 - MIN_FREE_ROUND_GAIN * n_relocated / n_clusters)
        if n_free_rounds and has_large_gain:
            n_free_rounds -= 1
        else:
            n_rounds -= 1
            on_round()
        # Separating two groups gives a large gain, unless the less promising relocations have canceled it.
        if not candidate.inertia < best.inertia or (separates_groups and not has_large_gain):
            max_relocations = n_relocated // 2
        if candidate.inertia < best.inertia:
            best = candidate
        del candidate  # a rejected one would hold its centers through the next round
    return best


def propose_split_merge(
    dataset: Dataset,
    backend: Backend,
    current: LloydResult,
    max_relocations: int,
    rng: RandomGenerator,
    gain_factor: float,
) -> tuple[Array, RelocationStats]:
    """Pair the cheapest merges with the best splits while `gain_factor * gain` exceeds the removal cost.

    No cluster is in two pairs. Return the new centers and the statistics of the pairs.
    """
    centers = current.centers
    n_clusters = centers.shape[0]
    if n_clusters < MIN_CLUSTERS_FOR_PARTIAL_SPLITS or backend.is_sparse:
        clusters, splits = np.arange(n_clusters), split_clusters(backend, centers, current.labels, rng)
        weights = splits.weights
    else:
        summary = summarize_clusters(backend, centers, current.labels)
        weights, costs = summary.weights.copy(), summary.costs.copy()
        del summary  # its statistics may be as large as the centers
        clusters = np.lexsort((-weights, -costs))[: min(2 * max_relocations, int(MAX_SPLIT_FRACTION * n_clusters))]
        splits = split_selected_clusters(dataset, backend, current, clusters, rng)
    queue = MergeQueue(*compute_removal_costs(dataset, backend, centers, weights, rng))
    if backend.scaling.is_cosine:  # gains are distances between means, and removal costs between unit vectors
        mean_norm = 1 - current.inertia / backend.scaling.scale**2 / (2 * weights.sum())
        gain_factor /= max(mean_norm, MIN_MEAN_NORM) ** 2
    removal_costs = np.full(len(clusters), math.inf)  # of the center that each split receives
    expected_gains = gain_factor * splits.gains
    if not backend.scaling.is_cosine:
        expected_gains = np.minimum(expected_gains, splits.gains + MAX_ADDED_GAIN * current.inertia / n_clusters)
    order = (-splits.gains).argsort(kind="stable")
    for index, cluster, gain in zip(
        order.tolist(), clusters[order].tolist(), expected_gains[order].tolist(), strict=True
    ):
        if cluster in queue.locked:
            continue
        queue.locked.add(cluster)
        if len(queue.relocations) == 2 * max_relocations:
            break
        if not queue.try_relocate(len(clusters) + index, gain):
            break
        queue.relocations[cluster] = index  # the split cluster's own center becomes its first child
        removal_costs[index] = queue.last_removal_cost
    if not queue.relocations:
        return centers, RelocationStats(0, separates_groups=False)
    separates_groups = _has_separating_split(splits, removal_costs, current.inertia / n_clusters)
    stats = RelocationStats(len(queue.relocations) // 2, separates_groups)
    return queue.apply_relocations(backend, centers, splits.child_centers), stats


def compute_lower_quartile(values: Array, weights: Array) -> float:
    """Return the weighted lower quartile of a NumPy vector. `np.quantile` would take 3% of a small fit's time."""
    order = values.argsort()
    cdf = weights[order].cumsum()
    return values[order[cdf.searchsorted(cdf[-1] / 4)]]


def _has_separating_split(splits: ClusterSplits, removal_costs: Array, mean_cost: float) -> bool:
    """Return whether a split's gain, net of its entry of `removal_costs`, shows that it separates distinct groups."""
    weights, _, gains = splits
    net_gains = gains - removal_costs
    if not mean_cost or (max_net_gain := net_gains.max()) <= MIN_SEPARATING_GAIN * mean_cost:
        return False
    if max_net_gain > CERTAIN_SEPARATING_GAIN * mean_cost:
        return True
    # The gain must be an outlier both in total and per unit of weight.
    is_separating = net_gains > MIN_SEPARATING_GAIN * mean_cost
    is_separating &= gains > OUTLYING_GAIN_RATIO * compute_lower_quartile(gains, weights)
    if not is_separating.any():
        return False
    unit_gains = gains / make_safe_divisor(weights, np)
    return bool(unit_gains[is_separating].max() > OUTLYING_GAIN_RATIO / 2 * compute_lower_quartile(unit_gains, weights))


def _split_high_cost_clusters(
    dataset: Dataset,
    backend: Backend,
    current: LloydResult,
    max_relocations: int,
    min_cost_ratio: float,
    rng: RandomGenerator,
) -> Array | None:
    """If a cluster costs `min_cost_ratio` times the mean, relocate centers to the rows with the largest gains.

    Such a cluster may hold many unrelated groups, like the rare values of a category, and a split separates only one.
    Return None if no center is relocated.
    """
    centers = current.centers
    if centers.shape[0] <= min_cost_ratio:
        return None
    summary = summarize_clusters(backend, centers, current.labels)
    if not summary.costs.max() > min_cost_ratio * summary.costs.mean():
        return None
    costs = compute_row_costs(backend, centers, current.labels)
    indices = sampling.sample_distinct(backend, costs, 8 * max_relocations, rng)
    gains = to_numpy(compute_joint_gains(backend, costs, indices))
    queue = MergeQueue(*compute_removal_costs(dataset, backend, centers, summary.weights, rng))
    for candidate_index in np.argsort(-gains, kind="stable")[:max_relocations].tolist():
        if not queue.try_relocate(candidate_index, gains[candidate_index]):
            break
    if not queue.relocations:
        return None
    return queue.apply_relocations(backend, centers, backend.get_scaled_rows(backend.all_rows, indices))


def compute_removal_costs(
    dataset: Dataset, backend: Backend, centers: Array, weights: Array, rng: RandomGenerator
) -> tuple[Array, Array]:
    """Return the cost of merging each cluster into a neighbor, and that neighbor's index.

    The cluster `weights` and both results are (n_clusters,) NumPy arrays.
    """
    nearest = None if backend.shards.is_remote else backend.local_search.find_center_neighbors(centers)
    targets, sq_dist = nearest or _find_merge_targets(dataset, backend, centers, weights, rng)
    # Of two mutual neighbors the lighter must be removed first: the heavier may be the target of many other centers.
    tie_breakers = np.where(weights > weights[targets], 1 + 2.0**-16, 1.0)
    return compute_ward_costs(weights, weights[targets], sq_dist) * tie_breakers, targets


def _find_merge_targets(
    dataset: Dataset, backend: Backend, centers: Array, weights: Array, rng: RandomGenerator
) -> tuple[Array, Array]:
    """Return each center's cheapest merge target among `_find_neighbors`, and its squared distance."""
    xp = backend.xp
    neighbors = _find_neighbors(dataset, backend, centers, rng)

    def compute_sq_distances(batch: Array, targets: Array) -> Array:
        return compute_sq_norms(batch - xp.take(centers, targets, axis=0), xp)

    sq_dist = np.stack(
        [to_numpy(map_row_batches(compute_sq_distances, centers, backend.to_device_indices(row))) for row in neighbors]
    )
    choices = compute_ward_costs(weights, weights[neighbors], sq_dist).argmin(axis=0)
    return np.choose(choices, neighbors), np.choose(choices, sq_dist)


def _find_neighbors(dataset: Dataset, backend: Backend, centers: Array, rng: RandomGenerator) -> Array:
    """Return one or two near neighbors of each center, as (1 or 2, n_clusters) NumPy indices.

    For many centers on a CPU, each is the nearest center on the other side of a random bipartition. One of the two is
    the true nearest neighbor with probability 3/4, and `assign_labels` finds them without a full distance matrix.
    """
    xp = backend.xp
    n_clusters = centers.shape[0]
    if n_clusters**2 * backend.n_features <= 2**15:  # the full distance matrix is faster
        is_diagonal = backend.arange(n_clusters)[:, None] == backend.arange(n_clusters)
        sq_dist = xp.where(
            is_diagonal, backend.full((1, 1), np.inf), compute_sq_norms(centers[:, None, :] - centers, xp)
        )
        return to_numpy(xp.argmin(sq_dist, axis=1))[None, :]
    if backend.device != "cpu" and (n_clusters <= MAX_CLUSTERS_FOR_GRAM or backend.is_sparse):
        return _find_neighbors_by_gemm(backend, centers)[None, :]
    result = np.empty((2, n_clusters), np.int64)
    for neighbors in result:
        side_indices = np.array_split(rng.permutation(n_clusters), 2)
        side_centers = [_take_rows(backend, centers, indices) for indices in side_indices]
        for side in 0, 1:
            queries = dataset.build_backend_for(
                dataset.unscale_centers(side_centers[side]), None, backend.working_memory // 2
            )
            labels = to_numpy(assign_nearest(queries, side_centers[1 - side]))
            neighbors[side_indices[side]] = side_indices[1 - side][labels]
    return result


def _find_neighbors_by_gemm(backend: Backend, centers: Array) -> Array:
    """Return each center's nearest other center, up to the rounding of the GEMM form, in few kernel launches."""
    xp = backend.xp
    indices = backend.arange(centers.shape[0])
    shifted = centers - centers[0, :]
    half_sq_norms = compute_sq_norms(shifted, xp) / 2
    neighbors = []
    for batch in split_range(centers.shape[0], MAX_CLUSTERS_FOR_GRAM**2 // centers.shape[0]):
        costs = half_sq_norms - matmul(shifted[batch, :], shifted.T, xp)
        neighbors.append(to_numpy(xp.argmin(xp.where(indices[batch, None] == indices, np.inf, costs), axis=1)))
    return np.concatenate(neighbors)


def _take_rows(backend: Backend, array: Array, host_indices: Array) -> Array:
    return backend.xp.take(array, backend.to_device_indices(host_indices), axis=0)
