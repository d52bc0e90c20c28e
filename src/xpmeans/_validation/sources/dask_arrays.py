"""Dask arrays. Each pass is one small graph on the active scheduler: a task for each block, and a tree reduction."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import cached_property, reduce
from itertools import accumulate
from typing import Any
from uuid import uuid4

import dask
import dask.array.core as da  # graph-based arrays, even if "array.query-planning" is enabled
import numpy as np
from dask.base import get_scheduler
from dask.core import flatten
from dask.task_spec import DataNode, Task, TaskRef

from xpmeans._backends.sharded import (
    DeferredValue,
    SendFunction,
    Shard,
    ShardCall,
    ShardedMatrix,
    ShardedValues,
    ShardSpec,
    create_placeholder,
)
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.arrays import (
    check_matrix,
    check_numeric_dtype,
    check_weights,
    check_weights_shape,
    is_device_array,
)
from xpmeans._validation.errors import offset_error_rows
from xpmeans._validation.loading import is_dask_collection, unwrap_dask_collection

REDUCTION_FAN_IN = 8
MAX_INLINE_CALL_BYTES = 2**18  # a larger call is sent once to each worker, instead of with each task


def _convert_to_graph_array(collection: Any) -> Any:
    """Convert a Dask collection to a graph-based array. Query planning arrays lack `to_delayed` and unknown sizes."""
    collection = unwrap_dask_collection(collection)
    if hasattr(type(collection), "to_dask_array"):
        collection = collection.to_dask_array()
    if isinstance(collection, da.Array):
        return collection
    if not hasattr(collection, "expr"):
        return da.asarray(collection)
    optimized = collection.optimize()
    name = next(flatten(optimized.__dask_keys__()))[0]
    return da.Array(dict(optimized.__dask_graph__()), name, optimized.chunks, meta=optimized._meta)


class DaskSource(ShardedMatrix):
    """The rows of a Dask array, rechunked so that every block has all the columns."""

    def __init__(self, X: Any) -> None:
        self.source = X = _convert_to_graph_array(X)
        check_numeric_dtype(X.dtype, "X", "; convert it with .astype(float)")
        X = X.copy().compute_chunk_sizes() if any(map(math.isnan, X.shape[1:])) else X
        placeholder = create_placeholder(X.dtype, [1 if math.isnan(size) else size for size in X.shape])
        self.dtype = check_matrix(placeholder).dtype
        self.n_features = X.shape[1]
        self._X = X.astype(self.dtype) if X.numblocks[1] == 1 else X.rechunk({1: -1}).astype(self.dtype)

    @cached_property
    def _sized_array(self) -> Any:
        """The array with known chunk sizes. Finding them may compute every block, so only a fit asks for it."""
        X = self._X.copy().compute_chunk_sizes() if math.isnan(self._X.shape[0]) else self._X
        check_matrix(create_placeholder(X.dtype, X.shape))
        return X

    @property
    def block_sizes(self) -> Sequence[int]:  # type: ignore[override]
        """The row counts of the non-empty blocks."""
        return [int(size) for size in self._sized_array.chunks[0] if size]

    @property
    def prototype(self) -> Array:
        """An array on the device of the blocks."""
        return self._X._meta if is_device_array(self._X._meta) else super().prototype

    @contextmanager
    def open_shards(
        self, make_shard: Callable[[ShardSpec], Shard], weights: Array | None, memory: int, n_threads: int | None
    ) -> Iterator[SendFunction]:
        """Create one shard for each block, and yield the function that runs a call on them. `memory` is per worker."""
        X = self._sized_array
        scheduler = get_scheduler(collections=[self._X])
        arrays = [X] if weights is None else [X, self._align_weights(weights)]
        client = getattr(scheduler, "__self__", None)
        n_workers = max(1, len(client.nthreads())) if client else 1
        memory_per_row = memory * n_workers / X.shape[0]
        shards = [
            make_shard(ShardSpec(first_row, size, math.ceil(min(memory, memory_per_row * size)), n_threads or 1))
            for first_row, size in zip(self.block_offsets, self.block_sizes, strict=False)
        ]
        session = DaskSession(scheduler, client, arrays, shards)
        try:
            session.prepare_blocks()
            yield session.send_call
        finally:
            session.release_futures()

    def map_blocks(self, task: Callable[..., Array], like: Array, memory: int, n_threads: int | None) -> Array:
        """Return a lazy Dask array of the results of `task` on every block."""
        X = self._X
        meta = _create_empty_like(X._meta, like.dtype, (0,) * like.ndim)
        layout: dict[str, Any] = {"drop_axis": 1} if like.ndim == 1 else {"chunks": (X.chunks[0], like.shape[1:])}
        block_task = _BlockTask(task, like, list(accumulate(X.chunks[0], initial=0)), n_threads or 1)
        # A separate node, so that the graph contains the centers once.
        task_node = dask.delayed(block_task, name=f"xpmeans-centers-{uuid4().hex}")
        return da.map_blocks(_map_block, X, task_node, dtype=like.dtype, meta=meta, **layout)

    def get_labels(self, gather_labels: Callable[[], Array], task: Callable[..., Array]) -> Array:
        """Return lazy labels. They are built on the user's graph, so that they keep no memory of the fit alive."""
        return DaskSource(self._sized_array).map_blocks(task, np.empty(0, np.int32), 0, None)

    def _align_weights(self, weights: Any) -> Any:
        """Return `weights` as a Dask array with the same row chunks as the matrix."""
        X = self._sized_array
        if not is_dask_collection(weights):
            return da.from_array(to_numpy(check_weights(weights, X.shape[0])), X.chunks[:1], name=False)
        weights = _convert_to_graph_array(weights)
        weights = weights.copy().compute_chunk_sizes() if any(map(math.isnan, weights.shape)) else weights
        check_weights_shape(weights.shape, X.shape[0])
        return weights.rechunk(X.chunks[:1])


class _BlockTask:
    """The arguments that all blocks share in `map_blocks`. Not a dataclass or tuple, which Dask would traverse."""

    def __init__(
        self, function: Callable[..., Array], empty_result: Array, first_rows: list[float], n_threads: int
    ) -> None:
        self.function = function
        self.empty_result = empty_result
        self.first_rows = first_rows  # NaN after a block of unknown size
        self.n_threads = n_threads


def _create_empty_like(block: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """Return an uninitialized array on the device of `block`. It has no mask, even if `block` has one."""
    return np.empty(shape, dtype) if isinstance(block, np.ndarray) else np.empty_like(block, dtype, shape=shape)


def _map_block(block: Array, task: _BlockTask, block_id: tuple[int, ...] = (0,)) -> Array:
    """Run `task` on one block. Dask supplies `block_id`."""
    if not block.shape[0]:
        return _create_empty_like(block, task.empty_result.dtype, task.empty_result.shape)
    with offset_error_rows(task.first_rows[block_id[0]], block_id[0]):
        return task.function(block, n_threads=task.n_threads)


class DaskSession:
    """Runs calls on the shards of `arrays`: the matrix and, optionally, the weights.

    With a distributed `client`, the blocks are persisted, and each shard is on the worker that has its block.
    With a local scheduler, every pass recomputes the blocks.
    """

    def __init__(self, scheduler: Any, client: Any, arrays: list[Any], shards: list[Shard]) -> None:
        self._scheduler = scheduler
        self._client = client
        self._arrays = arrays
        self._shards: list[Any] = shards
        self._input_graph: dict[Any, Any] = {}
        self._futures: list[Any] = []

    def prepare_blocks(self) -> None:
        """Persist the non-empty blocks and the shards on the cluster, or collect the graph that computes the blocks."""
        nonempty_indices = [index for index, size in enumerate(self._arrays[0].chunks[0]) if size]
        blocks_by_array = [array.to_delayed().ravel()[nonempty_indices].tolist() for array in self._arrays]
        if self._client:
            blocks_by_array = [self._client.compute(blocks, optimize_graph=False) for blocks in blocks_by_array]
            token = uuid4().hex
            keys = [f"xpmeans-shard-{token}-{index}" for index in range(len(nonempty_indices))]
            self._shards = self._client.map(_colocate_shard, blocks_by_array[0], self._shards, key=keys)
            self._futures = [future for futures in (*blocks_by_array, self._shards) for future in futures]
            self._shards = [TaskRef(key) for key in keys]
        else:
            self._input_graph = {
                key: task for blocks in blocks_by_array for key, task in blocks[0].__dask_graph__().items()
            }
        # For each shard, the first two items are its block and its weights or None.
        self._shard_inputs = [
            [TaskRef(block.key) for block in blocks] + [None] for blocks in zip(*blocks_by_array, strict=True)
        ]

    def send_call(self, call: ShardCall, shard_args: dict[int, tuple[Any, ...]], *, add: bool = False) -> Any:
        """Run `call` on the selected shards, each with its extra arguments. Return the results, or their sum."""
        token = uuid4().hex
        graph: dict[Any, Any] = {}
        call_node: Any = call
        if self._client and _count_array_bytes(call) > MAX_INLINE_CALL_BYTES:
            key = f"xpmeans-call-{token}"
            graph[key] = DataNode(key, call)
            call_node = TaskRef(key)
        keys: list[Any] = [(f"xpmeans-{call.task.__name__.strip('_')}-{token}", index) for index in shard_args]
        for key, (index, arguments) in zip(keys, shard_args.items(), strict=True):
            block, weights = self._shard_inputs[index][:2]
            graph[key] = Task(
                key, _run_shard, self._shards[index], block, weights, call_node, _OpaqueArguments(arguments)
            )
        if add:
            keys = _add_tree_reduction(graph, keys, token)
        try:
            results = self._scheduler(graph if self._client else self._input_graph | graph, keys)
        except CancelledError as error:
            raise RuntimeError(
                "Blocks of X were lost or canceled. A worker may have died while it held scattered data, which "
                "cannot be recomputed."
            ) from error
        return results[0] if add else list(results)

    def release_futures(self) -> None:
        """Release the futures now, because a traceback may reference them. Canceling would affect the user's blocks."""
        for future in self._futures:
            future.release()
        self._shards.clear()


class _OpaqueArguments:
    """Wraps a tuple, so that Dask does not search it for keys and tasks."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments


def _add_tree_reduction(graph: dict[Any, Any], keys: list[Any], token: str) -> list[Any]:
    """Add tasks to `graph` that sum the results of `keys`. Return a list with the key of the total."""
    level = 0
    while len(keys) > 1:
        level += 1
        groups = [keys[start : start + REDUCTION_FAN_IN] for start in range(0, len(keys), REDUCTION_FAN_IN)]
        keys = [(f"xpmeans-sum-{token}", level, index) for index in range(len(groups))]
        graph |= {key: Task(key, _sum_results, *map(TaskRef, group)) for key, group in zip(keys, groups, strict=True)}
    return keys


def _colocate_shard(block: Array, shard: Shard) -> Shard:
    """Return `shard`. The dependency on `block` makes the scheduler put it on the worker that has the block."""
    return shard


def _run_shard(shard: Shard, block: Array, weights: Array | None, call: ShardCall, extra: _OpaqueArguments) -> Any:
    return shard.run(block, weights, call, extra.arguments)


def _sum_results(*results: Array) -> Array:
    return reduce(operator.add, results)


def _count_array_bytes(argument: Any) -> int:
    """Return the total size of the arrays in a call or one of its arguments, recursively."""
    if isinstance(argument, ShardCall | DeferredValue):
        return sum(map(_count_array_bytes, argument.arguments))
    return argument.nbytes if isinstance(argument, np.ndarray | ShardedValues) else 0
