"""The nearest centers of each row, and the nearest rows of each center, of a validated matrix."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import array_api_compat as compat
import numpy as np

from xpmeans._backends.array_api.neighbors import Neighbors, NeighborSearch, convert_to_distances, select_neighbors
from xpmeans._backends.base import Backend
from xpmeans._backends.device import HOST
from xpmeans._backends.dispatch import try_find_neighbors_directly
from xpmeans._backends.metric import EUCLIDEAN, Metric
from xpmeans._backends.scaling import ValueRangeError
from xpmeans._backends.sharded import ShardedMatrix
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.missing_values import run_with_nan_policy
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.assignment import assign_nearest
from xpmeans._kmeans.inference import (
    CENTERS_ATTRIBUTE,
    allows_direct_kernels,
    get_block_distance_dtype,
    map_over_blocks,
    try_run_host_pass,
)
from xpmeans._utils.array_api import Array, DType, assign_at, move_array
from xpmeans._utils.parallel import split_range
from xpmeans._validation.arrays import check_matrix
from xpmeans._validation.parameters import Resources, check_integer

CENTERS_PER_PASS = 1024  # of `find_nearest_samples`; it keeps the batches of rows long, and the partial results small
MAX_PARTIAL_RESULTS = 64


def find_nearest_centers(
    X: Array, centers: Array, n_neighbors: Any, resources: Resources, metric: Metric
) -> tuple[Array, Array]:
    """Return the distances and the int32 indices of each row's nearest centers, both (n_samples, n_neighbors)."""
    n_neighbors = _check_n_neighbors(n_neighbors, centers.shape[0], "centers")
    if isinstance(X, ShardedMatrix):
        dtype = get_block_distance_dtype(X, centers)
        meta = np.empty((0, 2 * n_neighbors), dtype if centers.shape[0] <= 2**24 else np.float64)
        task = partial(_find_block_neighbors, n_neighbors, meta.dtype)
        columns = map_over_blocks(task, X, meta, centers, resources, metric)
        return columns[:, :n_neighbors].astype(dtype), columns[:, n_neighbors:].astype(np.int32)
    if allows_direct_kernels(resources, metric) and (results := try_find_neighbors_directly(X, centers, n_neighbors)):
        return results

    def search_host_rows(backend: Backend, scaled_centers: Array) -> tuple[Array, Array]:
        dtype = np.float32 if X.itemsize == centers.itemsize == 4 else np.float64
        return _search_rows(backend, scaled_centers, n_neighbors, dtype, _require_scan)

    if metric == EUCLIDEAN and (results := try_run_host_pass(search_host_rows, X, centers, resources, metric)):
        return results

    def search_dataset(dataset: Dataset) -> tuple[Array, Array]:
        validated_centers = _check_centers(dataset, centers)
        results = dataset.run_without_scan(
            lambda backend: _search_rows(
                backend,
                dataset.scale_centers(validated_centers),
                n_neighbors,
                dataset.result_dtype,
                dataset.validate_sample,
            )
        )
        return dataset.to_input_namespace(results[0]), dataset.to_input_namespace(results[1])

    return run_with_nan_policy(partial(run_task, search_dataset, X, None, centers.shape[0], resources, None), metric)


def find_nearest_samples(
    X: Array, centers: Array, n_neighbors: Any, resources: Resources, metric: Metric
) -> tuple[Array, Array]:
    """Return the distances and the indices of each center's nearest rows, both (n_clusters, n_neighbors)."""
    n_neighbors = _check_n_neighbors(n_neighbors, X.shape[0], "rows in X")
    if allows_direct_kernels(resources, metric) and (
        results := try_find_neighbors_directly(centers, X, n_neighbors, queries_are_rows=False)
    ):
        return results[0], results[1].astype(np.int64)

    def search_dataset(dataset: Dataset) -> tuple[Array, Array]:
        return dataset.run_without_scan(partial(search_backend, dataset, _check_centers(dataset, centers)))

    def search_backend(dataset: Dataset, validated_centers: Array, backend: Backend) -> tuple[Array, Array]:
        n_shards = len(X.block_sizes) if isinstance(X, ShardedMatrix) else 1
        scaled_centers = dataset.scale_centers(validated_centers)
        may_skip_scan = dataset.compute_device is HOST and metric == EUCLIDEAN and not isinstance(X, ShardedMatrix)
        if may_skip_scan and not backend.create_neighbor_search(scaled_centers).validates_rows(n_neighbors):
            dataset.validate_sample(backend)
        arguments = _search_shard, scaled_centers, n_neighbors

        def iter_shard_results() -> Iterable[Neighbors]:
            for shards in split_range(n_shards, _count_partial_results(backend, centers.shape[0], n_neighbors)):
                shard_args = [None] * shards.start + [()] * (shards.stop - shards.start)
                yield from map(Neighbors._make, backend.shards.gather_results(*arguments, shard_args=shard_args))

        costs, indices = _merge_neighbors(iter_shard_results(), n_neighbors)
        xp = compat.array_namespace(costs)
        if backend.omits_nan and xp.any(is_empty := costs[0, :] == xp.finfo(backend.compute_dtype).max):
            _check_n_neighbors(n_neighbors, int(xp.count_nonzero(~is_empty)), "rows in X that have a value")
        distances = convert_to_distances(backend, costs, dataset.result_dtype)
        return dataset.to_input_namespace(distances), dataset.to_input_namespace(indices)

    return run_with_nan_policy(partial(run_task, search_dataset, X, None, centers.shape[0], resources, None), metric)


def _check_n_neighbors(value: Any, count: int, unit: str) -> int:
    """Return `n_neighbors` as an int. Raises `ValueError` unless it is between 1 and `count`."""
    n_neighbors = check_integer("n_neighbors", value)
    if n_neighbors > count:
        raise ValueError(f"n_neighbors={n_neighbors} is greater than the number of {unit}, {count}.")
    return n_neighbors


def _check_centers(dataset: Dataset, centers: Array) -> Array:
    """Validate `centers` for a single pass over `dataset`, whose `result_dtype` becomes that of `transform`."""
    dataset.single_pass = True
    validated_centers = dataset.check_centers(centers, CENTERS_ATTRIBUTE)
    dataset.widen_result_dtype(check_matrix(centers, CENTERS_ATTRIBUTE))
    return validated_centers


def _get_excluded_row_mask(backend: Backend, chunk: slice) -> Array | None:
    """Return a mask of the rows of `chunk` that are zero under cosine or all NaN; None if `backend` has none."""
    return None if backend.weights is None else backend.weights[chunk] == 0


# The nearest centers


def _find_block_neighbors(
    n_neighbors: int, dtype: DType, block: Array, centers: Array, resources: Resources, metric: Metric
) -> Array:
    """Return the distances and the indices side by side in one array of `dtype`, as a sharded matrix maps to one."""
    results = find_nearest_centers(block, centers, n_neighbors, resources, metric)
    return compat.array_namespace(*results).concat([result.astype(dtype, copy=False) for result in results], axis=1)


def _require_scan(_: Backend) -> None:
    """Raise `ValueRangeError`, so that the call is repeated on a `Dataset`, which can validate the rows."""
    raise ValueRangeError


def _search_rows(
    backend: Backend, centers: Array, n_neighbors: int, dtype: DType, validate_rows: Callable[[Backend], None]
) -> tuple[Array, Array]:
    """Return the results of `find_nearest_centers` on the device of `backend`, with distances of `dtype`.

    `validate_rows` is called if the search does not detect invalid rows itself.
    """
    xp = backend.xp
    distances = backend.empty((backend.n_samples, n_neighbors), dtype)
    indices = backend.empty((backend.n_samples, n_neighbors), xp.int32)

    def store_neighbors(chunk: slice, chunk_distances: Array, chunk_indices: Array) -> None:
        nonlocal distances, indices
        chunk_indices = move_array(chunk_indices, xp, backend.device, xp.int32)
        if (is_excluded := _get_excluded_row_mask(backend, chunk)) is not None:
            # A zero row is at cosine distance 1 from every center. A row without values has no neighbors.
            fill_indices = -1 if backend.omits_nan else xp.astype(backend.arange(n_neighbors), xp.int32)
            chunk_distances = xp.where(is_excluded[:, None], math.nan if backend.omits_nan else 1.0, chunk_distances)
            chunk_indices = xp.where(is_excluded[:, None], fill_indices, chunk_indices)
        distances = assign_at(distances, (chunk, ...), chunk_distances)
        indices = assign_at(indices, (chunk, ...), chunk_indices)

    if n_neighbors == 1 and backend.p == 2:  # the assignment kernels are faster
        labels = assign_nearest(backend, centers)

        def store_assigned(chunk: slice) -> None:
            costs = backend.compute_assigned_distances(chunk, centers, labels)
            store_neighbors(chunk, convert_to_distances(backend, costs[:, None], distances.dtype), labels[chunk, None])

        backend.executor.map_chunks(store_assigned, 16)
        return distances, indices
    search = backend.create_neighbor_search(centers)
    if not search.validates_rows(n_neighbors):
        validate_rows(backend)

    def search_batch(batch: slice) -> None:
        costs, batch_indices = search.find_centers(batch, n_neighbors)
        store_neighbors(batch, search.convert_to_distances(costs, distances.dtype), batch_indices)

    backend.executor.run_tasks(search_batch, search.split_rows(backend.n_samples, n_neighbors))
    return distances, indices


# The nearest rows


def _count_partial_results(backend: Backend, n_centers: int, n_neighbors: int) -> int:
    """Return how many results for `n_centers` centers may await merging."""
    return max(1, min(MAX_PARTIAL_RESULTS, backend.working_memory // (256 * n_centers * n_neighbors)))


def _merge_neighbors(results: Iterable[Neighbors], n_neighbors: int) -> Neighbors:
    """Merge the neighbors of the same queries among ascending ranges of rows."""
    pending: list[Neighbors] = []
    n_pending = 0
    for result in results:
        pending.append(result)
        n_pending += result.costs.shape[1]
        # Waiting until half of the columns can be dropped keeps the time near-linear, whatever `n_neighbors` is.
        if n_pending >= max(64, 2 * n_neighbors):
            pending = [select_neighbors(_concat_neighbors(pending, axis=1), n_neighbors)]
            n_pending = n_neighbors
    return select_neighbors(_concat_neighbors(pending, axis=1), n_neighbors)


def _concat_neighbors(results: list[Neighbors], axis: int) -> Neighbors:
    xp = compat.array_namespace(results[0].costs)
    return Neighbors(*(xp.concat(arrays, axis=axis) for arrays in zip(*results, strict=True)))


def _search_shard(backend: Backend, centers: Array, n_neighbors: int) -> tuple[Array, Array]:
    """Return the costs and the dataset-wide indices of each center's nearest rows in one shard."""
    results = [
        _search_all_rows(backend, backend.create_neighbor_search(centers[group, :]), n_neighbors)
        for group in split_range(centers.shape[0], CENTERS_PER_PASS)
    ]
    costs, indices = _concat_neighbors(results, axis=0)
    return costs, indices + backend.row_offset


def _search_all_rows(backend: Backend, search: NeighborSearch, n_neighbors: int) -> Neighbors:
    """Return the nearest rows of the centers of `search`."""

    def search_batch(batch: slice) -> Neighbors:
        is_excluded = _get_excluded_row_mask(backend, batch)
        offsets = None if is_excluded is None else backend.xp.astype(is_excluded, backend.compute_dtype) * offset
        costs, indices = search.find_rows(batch, min(n_neighbors, batch.stop - batch.start), offsets)
        xp = compat.array_namespace(indices)
        return Neighbors(costs, xp.astype(indices, xp.arange(0, device=compat.device(indices)).dtype) + batch.start)

    # A zero row is at squared distance 1 from every unit center, but cosine distance 1 corresponds to 2.
    offset = (
        backend.scaling.scale**2 if backend.scaling.is_cosine else float(backend.xp.finfo(backend.compute_dtype).max)
    )
    batches = search.split_rows(backend.n_samples, n_neighbors, queries_are_rows=False)
    n_tasks = _count_partial_results(backend, search.centers.shape[0], n_neighbors)
    results = (
        result
        for group in split_range(len(batches), n_tasks)
        for result in backend.executor.run_tasks(search_batch, batches[group])
    )
    return _merge_neighbors(results, n_neighbors)
