"""Executors run tasks over the shards of a dataset and over the chunks of a shard. They have no kernels.

A *shard* is a block of rows that is in memory at one time; an in-memory dataset is a single shard. A *chunk* is a
slice of a shard's rows that one task processes. A *batch* is a slice of a chunk that limits temporary arrays.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Protocol

from xpmeans._backends.row_source import RowSource
from xpmeans._backends.types import SAMPLING_BLOCK_ROWS
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range


class ShardExecutor:
    """Runs tasks on the single shard of an in-memory dataset. `sharded.RemoteShardExecutor` runs them on many.

    A task is called as `task(shard_backend, *args)`. It must be a plain function, not a closure, and must not modify
    `args`.
    """

    is_remote = False  # whether the shards are outside this backend

    def __init__(self, backend: RowSource) -> None:
        self._backend = backend

    def map_lazy(self, task: Callable[..., Any], *args: Any) -> Any:
        """Run `task` on every shard, possibly lazily, and leave each result on its shard.

        The return value is opaque: it can only be passed to further tasks, or to `take_row_values`.
        """
        return task(self._backend, *args)

    def gather_results[T](self, task: Callable[..., T], *args: Any, shard_args: Sequence[Any] | None = None) -> list[T]:
        """Run `task` on every shard, and return the results in shard order. They should be small.

        `shard_args` has one entry per shard: a tuple of further arguments, or None to skip that shard.
        """
        return [task(self._backend, *args, *extra_args) for extra_args in shard_args or [()] if extra_args is not None]

    def sum_results(self, task: Callable[..., Array], *args: Any) -> Array:
        """Run `task` on every shard, and return the elementwise sum of the resulting arrays."""
        return task(self._backend, *args)

    def distribute_row_values(self, values: Array) -> Any:
        """Convert `values` (n_samples,), in any namespace, to the form that `map_lazy` returns."""
        return array_api.move_array(values, self._backend.xp, self._backend.device)

    def take_row_values(self, values: Any, rows: Array) -> Array:
        """Return the entries (n_rows,) at indices `rows` of `values`, a per-row result of `map_lazy`."""
        return self._backend.xp.take(values, rows)


class ChunkExecutor:
    """Runs tasks over the chunks of one shard, in order. It keeps the shape of `rows`, and no reference to them."""

    # A chunk of `sum_chunks` has enough values to amortize its dispatch, and enough rows to amortize its result.
    _min_summed_values = 2**20
    _min_rows_per_result = 64

    def __init__(self, rows: RowSource) -> None:
        self._n_samples = rows.n_samples
        self._n_features = rows.n_features
        self._working_memory = rows.working_memory
        self._batch_bytes = rows.batch_bytes

    def map_chunks[T](self, task: Callable[[slice], T], n_centers: int) -> list[T]:
        """Call `task(chunk)` on chunks that cover the rows, and return the results in row order.

        Chunks are sized for a task that compares each row with `n_centers` centers. Their boundaries depend on
        `working_memory`, so the task's overall effect must not depend on them.
        """
        max_bytes = min(self._working_memory // 4, 16 * self._batch_bytes)
        chunks = split_range(self._n_samples, max_bytes // (48 * (n_centers + self._n_features)))
        return [task(chunk) for chunk in chunks]

    def sum_chunks(self, task: Callable[[slice], Array], n_results: int = 1) -> Array:
        """Return the sum of `task(chunk)` over chunks that cover the rows. Each result has `n_results` rows.

        The chunks and the order of summation depend only on the shapes, so the rounding is reproducible. Chunks
        start at multiples of `SAMPLING_BLOCK_ROWS`. A task's result may be overwritten.
        """
        min_chunk_rows = max(self._min_rows_per_result * n_results, self._min_summed_values // (self._n_features + 4))
        if self._n_samples < 2 * min_chunk_rows:
            return task(slice(0, self._n_samples))
        n_chunks = min(16, 1 << int(math.log2(self._n_samples // min_chunk_rows)))  # a power of two balances well
        chunk_rows = min(-(-self._n_samples // n_chunks), max(min_chunk_rows, 2**24 // (self._n_features + 16)))
        return self._sum_task_results(task, split_range(self._n_samples, chunk_rows, SAMPLING_BLOCK_ROWS), n_results)

    def run_tasks[T](self, task: Callable[[Any], T], items: list[Any]) -> list[T]:
        """Return `task(item)` for each of `items`, in order. A subclass may run the calls concurrently."""
        return [task(item) for item in items]

    def _sum_task_results(self, task: Callable[[slice], Array], chunks: Sequence[slice], n_results: int) -> Array:
        """Sum `task(chunk)` in the order of `chunks`, accumulating into the first result."""
        return reduce(operator.iadd, (task(chunk) for chunk in chunks))


class BlockAccumulator(Protocol):
    """Accumulates the change of the cluster statistics by blocks of rows, from concurrent tasks."""

    def map_chunks[T](self, task: Callable[[slice], T], n_centers: int) -> list[T]:
        """Like `ChunkExecutor.map_chunks`, with chunks that consist of whole blocks."""

    def accumulate_chunk(self, chunk: slice, shift_points: Array, labels: Array, accumulated_labels: Array) -> int:
        """Set the changes of the chunk's blocks, update `accumulated_labels`, and count the reassigned rows."""

    def add_blocks(self, stats: Array) -> None:
        """Add the changes of all blocks to `stats`, in place. The rounding does not depend on the chunks."""


class FixedChunkExecutor(ChunkExecutor):
    """Uses chunks of `map_rows` rows in `map_chunks` and of `sum_rows` rows in `sum_chunks`, whatever the task."""

    def __init__(self, rows: RowSource, map_rows: int, sum_rows: int) -> None:
        super().__init__(rows)
        self._map_chunks = split_range(rows.n_samples, map_rows)
        self.summed_chunks = split_range(rows.n_samples, sum_rows)

    def map_chunks[T](self, task: Callable[[slice], T], n_centers: int) -> list[T]:
        return [task(chunk) for chunk in self._map_chunks]

    def sum_chunks(self, task: Callable[[slice], Array], n_results: int = 1) -> Array:
        return self._sum_task_results(task, self.summed_chunks, n_results)


class ResizedChunkExecutor(ChunkExecutor):
    """Delegates to `base`, but takes the chunks of `map_chunks` from `split_rows(n_centers)`."""

    def __init__(self, base: ChunkExecutor, split_rows: Callable[[int], list[slice]]) -> None:
        self._base = base
        self._split_rows = split_rows

    def map_chunks[T](self, task: Callable[[slice], T], n_centers: int) -> list[T]:
        return self._base.run_tasks(task, self._split_rows(n_centers))

    def sum_chunks(self, task: Callable[[slice], Array], n_results: int = 1) -> Array:
        return self._base.sum_chunks(task, n_results)

    def run_tasks[T](self, task: Callable[[Any], T], items: list[Any]) -> list[T]:
        return self._base.run_tasks(task, items)
