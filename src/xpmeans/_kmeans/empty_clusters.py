"""Relocating empty clusters to the rows that are farthest from their centers."""

import threading
from itertools import islice

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._kmeans.cluster_stats import ClusterStats, copy_labels
from xpmeans._utils.array_api import Array, scatter, to_numpy

FIRST_BATCH_ROWS = 2**12


def relocate_empty_clusters(
    backend: Backend, stats: ClusterStats, centers: Array, labels: Array, n_fixed: int = 0
) -> bool:
    """Move the farthest rows to the empty clusters in `stats`, as scikit-learn does. Return whether any row moved.

    `labels` is not modified: the assigner sees only a large center shift. The first `n_fixed` clusters may stay empty.
    """
    xp = backend.xp
    empty_clusters = xp.astype(xp.nonzero(stats.is_empty)[0], xp.int32)
    if n_fixed and not (empty_clusters := empty_clusters[empty_clusters >= n_fixed]).shape[0]:
        return False
    indices = find_farthest_rows(backend, centers, labels, empty_clusters.shape[0])
    if indices.shape[0]:
        stats.update_labels(
            backend.shards.map_lazy(_replace_labels, labels, indices, empty_clusters[: indices.shape[0]])
        )
    return bool(indices.shape[0])


def _replace_labels(backend: Backend, labels: Array, global_indices: Array, new_labels: Array) -> Array:
    """Return a shard's `labels` with `new_labels` at those `global_indices` that lie in the shard."""
    indices = global_indices - backend.row_offset
    is_local = (indices >= 0) & (indices < backend.n_samples)
    if not backend.xp.any(is_local):
        return labels
    if isinstance(labels, np.ndarray):
        labels = copy_labels(backend, labels)
        labels[indices[is_local]] = new_labels[is_local]
        return labels
    return scatter(labels, indices[is_local], new_labels[is_local], xp=backend.xp)


def find_farthest_rows(backend: Backend, centers: Array, labels: Array, max_count: int) -> Array:
    """Return the ascending indices of up to `max_count` rows of positive weight that are farthest from their centers.

    Only the first of equally distant rows is returned, so no two are identical, and none at distance zero. An empty
    result therefore means that there are no more distinct rows than non-empty clusters.
    """
    shard_results = backend.shards.gather_results(_find_farthest_in_shard, centers, labels, max_count)
    candidates = [item for result in shard_results for item in result.items()]
    index_by_sq_dist = dict(sorted(candidates, reverse=True))  # among ties the lowest index comes last, and is kept
    return backend.to_device_indices(np.array(sorted(islice(index_by_sq_dist.values(), max_count))))


def _find_farthest_in_shard(backend: Backend, centers: Array, labels: Array, max_count: int) -> dict[float, int]:
    """Map each of the `max_count` largest squared distances to the global index of the first row that has it."""
    xp = backend.xp
    lock = threading.Lock()
    index_by_sq_dist: dict[float, int] = {}
    threshold = (0.0, 0)  # the lowest item of `index_by_sq_dist`, once it has `max_count` items

    def search_batch(batch: slice) -> None:
        nonlocal index_by_sq_dist, threshold
        sq_dist = backend.compute_assigned_distances(batch, centers, labels)
        # A row at the threshold matters only if it precedes the row that is recorded for it.
        min_sq_dist, recorded_index = threshold
        is_eligible = sq_dist > min_sq_dist if recorded_index <= batch.start else sq_dist >= min_sq_dist
        indices = xp.nonzero(is_eligible if backend.weights is None else is_eligible & (backend.weights[batch] > 0))[0]
        if not indices.shape[0]:
            return
        values = xp.take(sq_dist, indices)
        order = xp.argsort(-values, stable=True)
        values = xp.take(values, order)
        is_first = values != xp.concat([xp.zeros_like(values[:1]), values[: values.shape[0] - 1]])
        values = values[is_first]
        indices = xp.take(indices, order)[is_first]
        top = slice(min(max_count, indices.shape[0]))
        with lock:
            for value, index in zip(to_numpy(values[top]).tolist(), to_numpy(indices[top]).tolist(), strict=True):
                index_by_sq_dist[value] = min(batch.start + index, index_by_sq_dist.get(value, backend.n_samples))
            index_by_sq_dist = dict(sorted(index_by_sq_dist.items())[-max_count:])
            threshold = min(index_by_sq_dist.items()) if len(index_by_sq_dist) == max_count else threshold

    def search_chunk(chunk: slice) -> None:
        # Sorting takes about 60 bytes per row. Small first batches raise the threshold, so that few rows are sorted.
        max_rows = max(2**13, backend.working_memory // 2**12)
        start, batch_rows = chunk.start, max_rows if backend.is_asynchronous else FIRST_BATCH_ROWS
        while start < chunk.stop:
            search_batch(slice(start, min(start + batch_rows, chunk.stop)))
            start, batch_rows = start + batch_rows, min(4 * batch_rows, max_rows)

    backend.executor.map_chunks(search_chunk, 1)
    return {value: backend.row_offset + index for value, index in index_by_sq_dist.items()}
