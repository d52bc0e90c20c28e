"""The Dunn index (Dunn, J. Cybernetics 1974), with triangle-inequality pruning."""

import math
from collections.abc import Iterable
from typing import Any

from xpmeans._backends.array_api.pairwise import LabeledRows, PairwiseDistances
from xpmeans._kmeans.cluster_stats import compute_row_sq_distances
from xpmeans._utils.array_api import Array, Namespace, to_numpy
from xpmeans._utils.parallel import split_range
from xpmeans.metrics._blocks import split_into_blocks
from xpmeans.metrics._labeled_data import Clustering, evaluate_index

ROUNDING_MARGIN = 1 + 2**-14  # factor that covers the rounding error of a radius or a distance
MIN_ROWS_FOR_PRUNING = 64  # for smaller clusters, computing the radii costs more than pruning saves


def dunn_score(
    X: Any,
    labels: Any,
    *,
    device: str | None = None,
    working_memory: int | str | None = None,
    n_threads: int | None = None,
) -> float:
    """Compute the Dunn index: the minimum distance between rows of different clusters over the maximum diameter.

    The score is at least 0, and higher is better. It is 0 if two clusters share a point, and otherwise infinity if
    every cluster has a diameter of 0.

    Parameters
    ----------
    X : array or data frame of shape (n_samples, n_features)
    labels : sequence of shape (n_samples,)
        Hashable labels, with 2 to n_samples - 1 distinct values.
    device, working_memory, n_threads : optional
        See `KMeans`.

    Examples
    --------
    >>> dunn_score([[0], [2], [10], [11]], [0, 0, 1, 1])
    4.0
    """
    return evaluate_index(_compute_dunn, X, labels, device, working_memory, n_threads, is_quadratic=True)


def _compute_dunn(clustering: Clustering) -> float:
    """Compute `dunn_score` for validated input."""
    pairwise = clustering.create_pairwise()
    if clustering.backend.n_samples <= pairwise.block_rows:
        all_rows = clustering.get_labeled_rows()
        separation, diameter = pairwise.compute_separation_and_diameter(all_rows, all_rows)
    else:
        extrema = _find_extrema(clustering, pairwise)
        separation = extrema.separation
        diameter = extrema.diameter
    if diameter:
        return separation / diameter
    return math.inf if separation else 0.0


class _RunningExtrema:
    """The minimum between-cluster and maximum within-cluster distance computed so far, in scaled units."""

    def __init__(self, clustering: Clustering, pairwise: PairwiseDistances) -> None:
        self.pairwise = pairwise
        self._clustering = clustering
        self.separation = math.inf
        self.diameter = 0.0

    def update(self, index_pairs: Iterable[tuple[Array, Array]]) -> None:
        """Include all distances between the two arrays of row indices in each pair. The first may have any length."""
        pairwise = self.pairwise
        to_scaled_units = self._clustering.backend.scaling.scale / pairwise.scale
        block_rows = pairwise.block_rows
        tasks = (
            (first_rows[chunk], second_rows)
            for first_rows, second_rows in index_pairs
            for chunk in split_range(first_rows.shape[0], block_rows**2 // max(second_rows.shape[0], block_rows // 8))
        )
        for separation, diameter in pairwise.run_tasks(
            lambda task: pairwise.compute_separation_and_diameter(*map(self._label_rows, task)), tasks
        ):
            self.separation = min(self.separation, separation * to_scaled_units)
            self.diameter = max(self.diameter, diameter * to_scaled_units)

    def _label_rows(self, row_indices: Array) -> LabeledRows:
        codes = self.pairwise.xp.take(self._clustering.codes, row_indices)
        return LabeledRows(row_indices, codes[:, None], self._clustering.n_clusters)


def _find_extrema(clustering: Clustering, pairwise: PairwiseDistances) -> _RunningExtrema:
    """Compare each cluster with itself and with all later clusters. Small clusters are batched, and not pruned."""
    backend = clustering.backend
    xp = backend.xp
    extrema = _RunningExtrema(clustering, pairwise)
    order = xp.argsort(clustering.codes, stable=True)
    work_per_row = backend.n_samples * (backend.n_features + 8)
    min_rows_for_pruning = max(MIN_ROWS_FOR_PRUNING, pairwise.min_work_for_pruning // work_per_row)
    for block in split_into_blocks(clustering.sizes, pairwise.block_rows, min_rows_for_pruning):
        if not extrema.separation:  # the Dunn index is 0, whatever the diameter
            break
        cluster = block.clusters.start
        remaining_rows = order[block.rows.start :]
        if clustering.sizes[cluster] < min_rows_for_pruning:
            extrema.update([(remaining_rows, order[block.rows])])
        elif block.starts_cluster:
            centroid = clustering.centroids[cluster : cluster + 1, :]
            radii = xp.take(
                xp.sqrt(compute_row_sq_distances(backend, centroid, xp.zeros_like(clustering.codes))), remaining_rows
            )
            _update_with_pruning(extrema, remaining_rows, radii, int(clustering.sizes[cluster]))
    return extrema


def _update_with_pruning(extrema: _RunningExtrema, row_indices: Array, radii: Array, cluster_size: int) -> None:
    """Update `extrema` with the distances from one cluster's rows, and skip pairs that cannot change it.

    By the triangle inequality, the distance between two rows is at most the sum of their radii, and at least the
    difference. So each shell (a chunk of the cluster, sorted by radius) is compared only with a range of radii.

    row_indices : (n_rows,) the `cluster_size` rows of the cluster, followed by rows of other clusters.
    radii : (n_rows,) distance of each of those rows from the cluster's centroid.
    """
    xp = extrema.pairwise.xp
    shell_size = max(256, extrema.pairwise.block_rows // 8)
    members, member_radii = _sort_by_radius(row_indices[:cluster_size], radii[:cluster_size], xp)
    is_candidate = radii <= (member_radii[-1] + extrema.separation) * ROUNDING_MARGIN
    is_candidate &= xp.arange(row_indices.shape[0], device=extrema.pairwise.device) >= cluster_size
    candidates, candidate_radii = _sort_by_radius(row_indices[is_candidate], radii[is_candidate], xp)

    # Start with the pairs that are most likely to be extreme, to tighten the bounds before pruning.
    outermost = members[max(0, cluster_size - shell_size) :]
    initial_pairs = [(outermost, outermost)]
    if candidates.shape[0]:
        start = max(0, min(int(xp.searchsorted(member_radii, candidate_radii[:1])[0]), cluster_size - shell_size))
        innermost = candidates[: min(shell_size, candidates.shape[0])]
        initial_pairs.append((innermost, members[start : min(start + shell_size, cluster_size)]))
    extrema.update(initial_pairs)

    shells = split_range(cluster_size, shell_size)
    inner_radii = member_radii[::shell_size]
    outer_radii = xp.concat([inner_radii, member_radii[cluster_size - 1 :]])[1:]
    starts = to_numpy(xp.searchsorted(member_radii, extrema.diameter / ROUNDING_MARGIN - outer_radii)).tolist()
    index_pairs = [
        (members[max(start, shell.start) :], members[shell])
        for shell, start in zip(shells, starts, strict=True)
        if start < cluster_size
    ]
    if candidates.shape[0]:
        min_radii = inner_radii / ROUNDING_MARGIN - extrema.separation * ROUNDING_MARGIN
        max_radii = (outer_radii + extrema.separation) * ROUNDING_MARGIN
        starts = to_numpy(xp.searchsorted(candidate_radii, min_radii)).tolist()
        stops = to_numpy(xp.searchsorted(candidate_radii, max_radii)).tolist()
        index_pairs += [
            (candidates[start:stop], members[shell])
            for shell, start, stop in zip(shells, starts, stops, strict=True)
            if start < stop
        ]
    extrema.update(index_pairs)


def _sort_by_radius(row_indices: Array, radii: Array, xp: Namespace) -> tuple[Array, Array]:
    """Return `row_indices` and `radii`, both in order of ascending radius."""
    order = xp.argsort(radii, stable=False)
    return xp.take(row_indices, order), xp.take(radii, order)
