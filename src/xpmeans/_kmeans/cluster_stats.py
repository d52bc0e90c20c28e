"""Sufficient statistics of the clusters, updated incrementally, and the costs of a labeling."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, SupportsInt

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.cancellation import MAX_RECOMPUTATIONS
from xpmeans._backends.executor import BlockAccumulator
from xpmeans._backends.matrix_views import get_namespace_and_device
from xpmeans._backends.metric import aggregate_costs
from xpmeans._backends.types import (
    COUNT_COLUMN,
    FIRST_SUM_COLUMN,
    SQ_SUM_COLUMN,
    WEIGHT_COLUMN,
    Assignment,
    CenterUpdate,
)
from xpmeans._kmeans.assignment import Assigner, ChunkwiseAssigner
from xpmeans._utils.array_api import Array, assign_at, to_numpy
from xpmeans._utils.row_batches import map_row_batches, split_rows_into_batches

MIN_ROWS_FOR_PARALLEL_COPY = 2**18


class ClusterStats:
    """Per-cluster sums of the rows' deviations from a shift point. Updates read only the reassigned rows.

    Shift points start at zero, which gives the textbook sums. Those lose precision for a cluster with a small variance
    far from the origin, and after a huge row or weight has been added and removed. Such a stale cluster is recomputed
    from its rows with its mean as the shift point, so the center of identical rows is exactly that row.
    """

    def __init__(self, backend: Backend, labels: Array, n_clusters: int) -> None:
        self._backend = backend
        self._n_clusters = n_clusters
        self._accumulated = Assignment(labels if backend.shards.is_remote else copy_labels(backend, labels))
        self._shift_points = backend.full((n_clusters, backend.n_features), 0)
        self._totals = backend.shards.sum_results(accumulate_stats, self._shift_points, labels)

    def update_labels(self, labels: Array) -> SupportsInt:
        """Update the statistics to new `labels`. Return the number of reassigned rows, possibly as a device scalar."""
        if not self._backend.shards.is_remote:
            return self._update_chunk(self._backend.all_rows, labels)
        deltas = self._backend.shards.sum_results(_compute_stat_deltas, self._shift_points, labels, self.labels)
        self._totals = self._totals + deltas[:-1, :]
        self._accumulated.labels = labels
        return int(deltas[-1, 0])

    def _update_chunk(self, chunk: slice, labels: Array) -> SupportsInt:
        self._totals, n_reassigned = self._backend.accumulate_reassigned_rows(
            chunk, self._shift_points, labels, self._accumulated, self._totals
        )
        return n_reassigned

    @cached_property
    def _block_accumulator(self) -> BlockAccumulator | None:
        return self._backend.create_block_accumulator(self._n_clusters)

    def assign_and_update(self, assigner: Assigner, centers: Array) -> tuple[Array, SupportsInt]:
        """Return the labels for `centers` and the result of `update_labels`, from a single pass if that is faster."""
        if not (isinstance(assigner, ChunkwiseAssigner) and (self._block_accumulator or self._backend.is_streamed)):
            labels = assigner.assign(centers)
            return labels, self.update_labels(labels)
        accumulator = self._block_accumulator
        counts: list[SupportsInt] = []

        def accumulate_chunk(chunk: slice, labels: Array) -> None:
            if accumulator:
                counts.append(accumulator.accumulate_chunk(chunk, self._shift_points, labels, self._accumulated.labels))
            else:
                counts.append(self._update_chunk(chunk, labels))

        labels = assigner.assign(centers, accumulate_chunk, accumulator)
        if accumulator:
            accumulator.add_blocks(self._totals)
        return labels, sum(map(int, counts))

    def compute_centers(self, previous_centers: Array) -> CenterUpdate:
        """Compute the new centers. An empty cluster keeps its row of `previous_centers`."""
        # No variable refers to the first update, so that a recomputation can free its centers.
        return self.recompute_stale_clusters(
            self._backend.update_centers(self._totals, self._shift_points, previous_centers), previous_centers
        )

    def recompute_stale_clusters(self, update: CenterUpdate, previous_centers: Array) -> CenterUpdate:
        """Accumulate the stale clusters of `update` again around their means, and return the corrected update."""
        backend = self._backend
        for _ in range(MAX_RECOMPUTATIONS):
            if not update.n_stale:
                break
            is_stale = update.is_stale
            # Other backends keep the old array: a shard to recompute a lost result, and sparse rows to cache its norms.
            in_place = backend.cost_model.updates_stats_in_place(self._n_clusters)
            self._shift_points = _replace_rows(backend, self._shift_points, is_stale, update.centers, in_place=in_place)
            del update
            if in_place:
                self._totals = _reaccumulate_in_place(backend, self._shift_points, self.labels, is_stale, self._totals)
            else:
                totals = backend.shards.sum_results(
                    _accumulate_selected_clusters, self._shift_points, self.labels, is_stale
                )
                self._totals = _replace_rows(backend, self._totals, is_stale, totals, in_place=False)
            update = backend.update_centers(self._totals, self._shift_points, previous_centers)
        return update

    def compute_mean_variance(self, update: CenterUpdate) -> float:
        """Return the mean of the feature variances. As in scikit-learn, sample weights are ignored."""
        backend = self._backend
        xp = backend.xp
        if backend.weights is not None:
            return compute_mean_feature_variance(backend)
        fractions = self._totals[:, WEIGHT_COLUMN, None] / backend.n_samples
        reference = update.centers[int(xp.argmax(fractions[:, 0])), :]
        batches = split_rows_into_batches(update.centers.shape)

        def iter_offsets() -> Iterator[tuple[Array, Array]]:
            return ((fractions[batch, :], update.centers[batch, :] - reference) for batch in batches)

        mean = sum(xp.sum(weights * offsets, axis=0) for weights, offsets in iter_offsets())
        variance = sum(float(xp.sum(weights * (offsets - mean) ** 2)) for weights, offsets in iter_offsets())
        return (update.updated_inertia / backend.n_samples + variance) / backend.n_features

    @property
    def state(self) -> tuple[Array, Array]:
        """What the labels do not determine: the shift points, and the totals with their rounding errors."""
        return self._shift_points, self._totals

    @state.setter
    def state(self, state: tuple[Array, Array]) -> None:
        self._shift_points, self._totals = state

    @property
    def labels(self) -> Array:
        """(n_samples,) the labels that the statistics reflect."""
        return self._accumulated.labels

    @property
    def is_empty(self) -> Array:
        """(n_clusters,) bool: the cluster has no row of positive weight."""
        return self._totals[:, COUNT_COLUMN] == 0


def _replace_rows(backend: Backend, matrix: Array, mask: Array, new_rows: Array, *, in_place: bool) -> Array:
    """Return `matrix` with the rows in `mask` (n_rows,) taken from `new_rows`, which has the same shape."""
    if in_place and isinstance(matrix, np.ndarray):
        np.copyto(matrix, new_rows, where=mask[:, None])  # reads only those rows
        return matrix
    return map_row_batches(
        lambda old, new, is_replaced: backend.xp.where(is_replaced[:, None], new, old),
        matrix,
        new_rows,
        mask,
        out=matrix if in_place else None,
    )


def copy_labels(backend: Backend, labels: Array) -> Array:
    """Return a copy of `labels`. Threads share the page faults of a large one."""
    if backend.n_samples < MIN_ROWS_FOR_PARALLEL_COPY or not isinstance(labels, np.ndarray):
        return backend.xp.asarray(labels, copy=True)
    copy = np.empty_like(labels)
    backend.executor.map_chunks(lambda chunk: np.copyto(copy[chunk], labels[chunk]), 1)
    return copy


def accumulate_stats(backend: Backend, shift_points: Array, labels: Array) -> Array:
    """Return the sufficient statistics of all rows, with one row per cluster."""
    if backend.cost_model.updates_stats_in_place(shift_points.shape[0]):
        stats = backend.full((shift_points.shape[0], backend.n_stat_columns), 0)
        no_labels = Assignment(backend.full(backend.n_samples, -1, backend.xp.int32))
        return backend.accumulate_reassigned_rows(backend.all_rows, shift_points, labels, no_labels, stats)[0]
    return backend.executor.sum_chunks(
        lambda chunk: backend.accumulate_cluster_stats(chunk, shift_points, labels), shift_points.shape[0]
    )


def _reaccumulate_in_place(backend: Backend, shift_points: Array, labels: Array, mask: Array, stats: Array) -> Array:
    """Return `stats`, which it overwrites, with the clusters in `mask` accumulated again from their rows."""
    xp = backend.xp
    stats = _replace_rows(backend, stats, mask, xp.broadcast_to(backend.full(1, 0), stats.shape), in_place=True)
    accumulated = Assignment(map_row_batches(lambda batch: xp.where(xp.take(mask, batch), -1, batch), labels))
    return backend.accumulate_reassigned_rows(backend.all_rows, shift_points, labels, accumulated, stats)[0]


def _accumulate_selected_clusters(backend: Backend, shift_points: Array, labels: Array, mask: Array) -> Array:
    """Like `accumulate_stats`, but valid only for the clusters in `mask`."""
    n_clusters = shift_points.shape[0]
    return backend.executor.sum_chunks(
        lambda chunk: backend.accumulate_selected_cluster_stats(chunk, shift_points, labels, mask), n_clusters
    )


def _accumulate_costs(backend: Backend, centers: Array, labels: Array) -> Array:
    """Like `accumulate_stats` around `centers`, but without the columns from `FIRST_SUM_COLUMN` on."""
    xp = backend.xp
    if backend.cost_model.updates_stats_in_place(centers.shape[0]):
        return backend.executor.sum_chunks(
            lambda chunk: xp.asarray(
                backend.accumulate_cluster_costs(chunk, centers, labels)[:, :FIRST_SUM_COLUMN], copy=True
            ),
            1 + centers.shape[0] * FIRST_SUM_COLUMN // backend.n_stat_columns,
        )
    return backend.executor.sum_chunks(
        lambda chunk: backend.accumulate_cluster_costs(chunk, centers, labels), centers.shape[0]
    )[:, :FIRST_SUM_COLUMN]  # shards of different sizes may use kernels with different numbers of columns


def _compute_stat_deltas(backend: Backend, shift_points: Array, labels: Array, previous_labels: Array) -> Array:
    """Return the change of the statistics, with the number of reassigned rows as an extra last row.

    It modifies no argument, so a lost shard recomputes a bitwise identical result.
    """
    accumulated = Assignment(backend.xp.asarray(previous_labels, copy=True))
    deltas = backend.full((shift_points.shape[0], backend.n_stat_columns), 0)
    deltas, n_reassigned = backend.accumulate_reassigned_rows(
        backend.all_rows, shift_points, labels, accumulated, deltas
    )
    return backend.xp.concat([deltas, backend.full((1, deltas.shape[1]), int(n_reassigned))])


def _create_zero_labels(backend: Backend) -> Array:
    return backend.full(backend.n_samples, 0, backend.xp.int32)


def compute_mean_feature_variance(backend: Backend) -> float:
    """Return the mean of the unweighted feature variances, from a pass over all rows."""
    with backend.ignore_weights():
        stats = ClusterStats(backend, backend.shards.map_lazy(_create_zero_labels), 1)
        return stats.compute_mean_variance(stats.compute_centers(backend.full((1, backend.n_features), 0)))


class ClusterSummary(NamedTuple):
    """The cost and weight of each cluster, in scaled units. A vector leaves the device only when it is read."""

    stats: Array  # the cluster statistics' leading columns, from `prefetch`
    inertia: float

    @property
    def costs(self) -> Array:
        """(n_clusters,) NumPy array."""
        return to_numpy(self.stats[:, SQ_SUM_COLUMN])

    @property
    def weights(self) -> Array:
        """(n_clusters,) NumPy array."""
        return to_numpy(self.stats[:, WEIGHT_COLUMN])

    @property
    def n_empty(self) -> int:
        """The number of clusters without a row of positive weight."""
        return int(get_namespace_and_device(self.stats)[0].count_nonzero(self.stats[:, COUNT_COLUMN] == 0))

    @property
    def is_empty(self) -> Array:
        """(n_clusters,) NumPy bool array."""
        return to_numpy(self.stats[:, COUNT_COLUMN] == 0) if self.n_empty else np.zeros(self.stats.shape[0], bool)

    def permute(self, order: Array) -> ClusterSummary:
        """Return the summary whose cluster `i` is cluster `order[i]`. `order` is a NumPy array."""
        xp, device = get_namespace_and_device(self.stats)
        return ClusterSummary(xp.take(self.stats, xp.asarray(order, device=device), axis=0), self.inertia)


def summarize_clusters(backend: Backend, centers: Array, labels: Array) -> ClusterSummary:
    """Compute the costs of `labels` against `centers` from direct differences, not from incremental statistics."""
    stats = backend.prefetch(backend.shards.sum_results(_accumulate_costs, centers, labels)[:, : COUNT_COLUMN + 1])
    # float32 statistics come from a matrix product, and are too imprecise for the inertia.
    if backend.compute_dtype == backend.xp.float64 and backend.p == 2:
        xp = get_namespace_and_device(stats)[0]
        inertia = float(xp.sum(xp.sort(stats[:, SQ_SUM_COLUMN])))  # sorted, to be independent of the cluster order
    else:
        shard_costs = backend.shards.gather_results(_compute_shard_cost, centers, labels)
        inertia = (
            shard_costs[0] if len(shard_costs) == 1 else aggregate_costs(np.array(shard_costs), None, backend.p, np)
        )
    return ClusterSummary(stats, inertia)


def _compute_shard_cost(backend: Backend, centers: Array, labels: Array) -> float:
    return aggregate_costs(compute_row_sq_distances(backend, centers, labels), backend.weights, backend.p, backend.xp)


def compute_row_sq_distances(backend: Backend, centers: Array, labels: Array) -> Array:
    """Return each row's squared distance to its assigned center, (n_samples,)."""
    sq_dist = backend.empty(backend.n_samples, backend.compute_dtype)

    def fill_chunk(chunk: slice) -> None:
        nonlocal sq_dist
        values = backend.compute_assigned_distances(chunk, centers, labels)
        sq_dist = values if chunk == backend.all_rows else assign_at(sq_dist, chunk, values)

    backend.executor.map_chunks(fill_chunk, 1)
    return sq_dist


def compute_row_costs(backend: Backend, centers: Array, labels: Array) -> Array:
    """Return each row's weighted contribution to the inertia, (n_samples,)."""
    costs = compute_row_sq_distances(backend, centers, labels)
    if backend.weights is not None:
        costs *= backend.weights
    return costs
