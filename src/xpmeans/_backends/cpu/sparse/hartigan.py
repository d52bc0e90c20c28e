"""Hartigan's method on CSR rows.

A sparse row dominates its own center in its rare columns, so Lloyd's algorithm seldom reassigns it. Hartigan's
criterion excludes that contribution, and a move needs no pass over the features.
"""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.compiler import LANES, inline_function, kernel
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.sparse.csr import CsrRows, get_row_extent, multiply_row, prefetch_row
from xpmeans._backends.types import HartiganResult
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range

UNASSIGNED = -1
INITIAL_SPLIT_ROWS = 256
# Below this fraction of the rows' squared norms, a cost from dot products has too few significant digits.
MIN_RELATIVE_COST = 2.0**-24
MIN_REMAINING_WEIGHT = 2.0**-16  # the weight that must remain in a cluster, relative to the row that leaves
WORK_PER_CALL = 2**28  # multiply-adds; Ctrl-C is handled between calls


class ClusterSums(NamedTuple):
    """The sufficient statistics of the clusters, float64 in bound units.

    sums : (n_features, padded n_clusters), the weighted sums of the rows.
    sq_norms : (n_clusters,), the squared norms of the sums.
    weights : (n_clusters,).
    dots : (padded n_clusters,) scratch, one row's dot products with the sums.
    """

    sums: Any
    sq_norms: Any
    weights: Any
    dots: Any


class RowStates(NamedTuple):
    """The state of each row.

    weights : (n_rows,) float64, positive.
    sq_norms : (n_rows,) float64, in bound units; zero until a pass has visited the row.
    labels : (n_rows,) int, or UNASSIGNED.
    """

    weights: Any
    sq_norms: Any
    labels: Any


class SparseHartigan:
    """A partition of rows with positive `weights`, initialized with one cluster for each distinct row in `seeds`."""

    def __init__(self, rows: CsrRows, weights: Array, seeds: Array, n_features: int, row_length: int) -> None:
        self._rows = rows
        self._n_features = n_features
        self._row_length = row_length
        self._members = RowStates(weights, np.zeros(len(weights)), np.full(len(weights), UNASSIGNED))
        self._members.labels[seeds] = np.arange(len(seeds))
        self._recompute_sums(len(seeds))
        if len(seeds) == 2:
            self._init_balanced_split()

    def _init_balanced_split(self) -> None:
        """Split a sample evenly between two clusters: a mean of more sparse rows is nearer to every row."""
        sample = np.flatnonzero(self._members.labels == UNASSIGNED)[
            :: max(1, len(self._members.labels) // INITIAL_SPLIT_ROWS)
        ]
        _compute_split_scores(self._rows, sample, self._clusters, scores := np.empty(len(sample)))
        self._members.labels[sample[scores.argsort(kind="stable")]] = 2 * np.arange(len(sample)) >= len(sample)
        self._recompute_sums(2)

    def _recompute_sums(self, n_clusters: int) -> None:
        """Recompute the statistics of `n_clusters` clusters from the labels."""
        vector_lanes = LANES // 2
        sums = allocate_aligned(
            (self._n_features, 2 if n_clusters == 2 else -(-n_clusters // vector_lanes) * vector_lanes), np.float64
        )
        sums[:] = 0
        self._clusters = ClusterSums(sums, np.zeros(n_clusters), np.zeros(n_clusters), np.empty(sums.shape[1]))
        _accumulate_sums(self._rows, self._members, self._clusters)

    def run_passes(self, max_passes: int, tol: float) -> bool:
        """Assign and move rows until a pass lowers the cost by at most `tol` times the cost.

        Return False if the rows are too far from the origin, relative to their spread, for a reliable result.
        """
        # `cost` is in bound units.
        self.cost = np.inf
        row_work = (len(self._clusters.sq_norms) + 16) * self._row_length
        for _ in range(max_passes):
            for chunk in split_range(len(self._members.labels), WORK_PER_CALL // row_work):
                _move_rows(self._rows, self._members, chunk.start, chunk.stop, self._clusters)
            total = np.sum(self._members.weights * self._members.sq_norms)
            previous_cost = self.cost
            self.cost = total - np.sum(self._clusters.sq_norms / self._clusters.weights)
            if not self.cost > MIN_RELATIVE_COST * total:
                return False
            if previous_cost - self.cost <= tol * self.cost:
                break
        return True

    def merge_clusters(self, n_clusters: int) -> None:
        """Merge clusters by Ward's criterion until `n_clusters` remain. Call `run_passes` first."""
        weights = self._clusters.weights
        products = np.zeros((len(weights),) * 2)
        label_map = np.arange(len(weights))
        for chunk in split_range(self._n_features, WORK_PER_CALL // products.size):
            _accumulate_gram_matrix(self._clusters.sums[chunk], products)
        while (surplus := len(weights) - n_clusters) > 0:
            mean_products = products / (weights * weights[:, None])
            sq_norms = mean_products.diagonal()
            indices = np.arange(len(weights))
            costs = (sq_norms + sq_norms[:, None] - (mean_products + mean_products.T)) / (
                1 / weights + 1 / weights[:, None]
            )
            costs[indices, indices] = np.inf
            nearest = costs.argmin(axis=1)
            mutual_nearest = indices[(nearest[nearest] == indices) & (indices < nearest)]
            # Merge only some pairs per round, because a merged cluster may be the cheapest to merge again.
            targets = mutual_nearest[
                np.argsort(costs[mutual_nearest, nearest[mutual_nearest]], kind="stable")[: -(-surplus // 3)]
            ]
            sources = nearest[targets]
            remaining = np.delete(indices, nearest[targets])
            for array in weights, products, products.T:
                array[targets] += array[sources]
            indices[sources] = targets
            weights = weights[remaining]
            products = products[remaining][:, remaining]
            label_map = remaining.searchsorted(indices)[label_map]
        self._members.labels[:] = label_map[self._members.labels]
        self._recompute_sums(n_clusters)

    @property
    def result(self) -> HartiganResult:
        """The centers, their fractions of the weight, and the cost relative to that of a single cluster."""
        sums, sq_norms, weights, _ = self._clusters
        between_cluster_cost = np.sum(sq_norms / weights) - np.sum(np.einsum("ij->i", sums) ** 2) / weights.sum()
        return HartiganResult(
            self.centers, weights / weights.sum(), self.cost / (self.cost + max(between_cluster_cost, 0))
        )

    @property
    def centers(self) -> Array:
        """The cluster means, (n_clusters, n_features) in scaled units."""
        sums, _, weights, _ = self._clusters
        return np.divide(sums.T[: len(weights)], weights[:, None] * self._rows.bound_scale, order="C")


@inline_function
def _add_row(rows: CsrRows, row: int, weight: float, clusters: ClusterSums, cluster: int) -> None:
    """Add `row` with `weight` to the statistics of `cluster`. A negative weight removes it."""
    first, stop, inverse_norm = get_row_extent(rows, row)
    sq_norm_change = 0.0
    for index in range(first, stop):
        position = np.uintp(rows.indices[index]), np.uintp(cluster)
        value = weight * (rows.data[index] * inverse_norm * (rows.scale * rows.bound_scale))
        old = clusters.sums[position]
        clusters.sums[position], sq_norm_change = old + value, sq_norm_change + value * (2 * old + value)
    clusters.sq_norms[cluster] += sq_norm_change
    clusters.weights[cluster] += weight


@kernel
def _accumulate_sums(rows: CsrRows, members: RowStates, clusters: ClusterSums) -> None:
    """Add every assigned row to the statistics of its cluster."""
    for row, label in enumerate(members.labels):
        if label != UNASSIGNED:
            _add_row(rows, row, members.weights[row], clusters, label)


@kernel
def _accumulate_gram_matrix(sums: Array, products: Array) -> None:
    """Add `sums.T @ sums` to `products`, skipping zeros: most clusters have no value in most columns.

    sums : (n_columns, padded n_clusters) float64.
    products : (n_clusters, n_clusters) float64, updated in place.
    """
    for column in range(len(sums)):
        for cluster in range(len(products)):
            value = sums[column, cluster]
            for other in range(len(products) if value else 0):
                products[cluster, other] += value * sums[column, other]


@inline_function
def _find_best_cluster(rows: CsrRows, members: RowStates, row: int, weight: float, clusters: ClusterSums) -> int:
    """Return the cluster whose cost `row` increases least, and store the row's squared norm."""
    prefetch_row(rows, min(row + 2, len(members.labels) - 1))
    first, stop, inverse_norm = get_row_extent(rows, row)
    members.sq_norms[row] = multiply_row(rows, first, stop, inverse_norm, clusters.sums, clusters.dots)
    source = members.labels[row]
    best = 0
    min_cost = np.inf
    for cluster, cluster_weight in enumerate(clusters.weights):
        new_weight = cluster_weight - weight if cluster == source else cluster_weight + weight
        if cluster == source and new_weight <= MIN_REMAINING_WEIGHT * weight:
            return source
        cost = (
            members.sq_norms[row] * cluster_weight
            - 2 * clusters.dots[cluster]
            + clusters.sq_norms[cluster] / cluster_weight
        ) / new_weight
        if cost < min_cost:
            best = cluster
            min_cost = cost
    return best


@kernel
def _compute_split_scores(rows: CsrRows, row_indices: Array, clusters: ClusterSums, scores: Array) -> None:
    """Compute a score that increases as a row is nearer to the mean of cluster 1 than to that of cluster 0.

    row_indices : (n_rows,) integer.
    scores : (n_rows,) float64, output.
    """
    for i, row in enumerate(row_indices):
        first, stop, inverse_norm = get_row_extent(rows, row)
        multiply_row(rows, first, stop, inverse_norm, clusters.sums, clusters.dots)
        scores[i] = clusters.dots[1] / clusters.weights[1] - clusters.dots[0] / clusters.weights[0]


@kernel
def _move_rows(rows: CsrRows, members: RowStates, start: int, stop: int, clusters: ClusterSums) -> None:
    """Move each of rows `start:stop` to its best cluster, updating `members` and `clusters` in place."""
    for row in range(start, stop):
        source = members.labels[row]
        weight = members.weights[row]
        best = members.labels[row] = _find_best_cluster(rows, members, row, weight, clusters)
        if best != source:
            _add_row(rows, row, weight, clusters, best)
        if source not in (best, UNASSIGNED):
            _add_row(rows, row, -weight, clusters, source)
