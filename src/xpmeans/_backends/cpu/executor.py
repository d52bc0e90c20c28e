"""Executors that run chunks on a thread pool."""

import math
import operator
import os
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

from xpmeans._backends.cpu import polling
from xpmeans._backends.cpu.compiler import LANES, TILE_ROWS
from xpmeans._backends.executor import ChunkExecutor
from xpmeans._backends.row_source import RowSource
from xpmeans._backends.types import FIRST_SUM_COLUMN, SAMPLING_BLOCK_ROWS
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool, split_range

# Work is counted in multiply-adds. A chunk is long enough to amortize waking a thread, and short enough for a prompt
# Ctrl-C. Its duration is inversely proportional to the vector width.
MIN_CHUNK_WORK = 2**19 * LANES  # about 50 microseconds
BALANCED_CHUNK_WORK = 2**23 * LANES
MAX_CHUNK_WORK = 2**30
MAX_CHUNK_ROWS = 2**18  # limits the memory of the list of active rows
LABEL_WORK = 256  # per row: its label, bounds and statistics, which dominate with few features
FLOAT64_PASS_CENTERS = 32  # a task for one center converts each value to float64, which costs as much as these

if os.name == "posix":
    ThreadPool.poll_function_loader = polling.load_poll_function


@lru_cache(maxsize=64)  # every iteration needs the same chunks, and computing them is serial time
def _split_by_work(n_rows: int, work: int, row_multiple: int, max_threads: int) -> tuple[slice, ...]:
    """Split `n_rows` rows into chunks of nearly equal length, with the same number of chunks for each thread."""
    n_threads = min(max_threads, work // MIN_CHUNK_WORK)
    # More chunks than threads balance the load, but each one needs the GIL a few times.
    n_chunks = max(work / MAX_CHUNK_WORK, n_rows / MAX_CHUNK_ROWS, min(4 * n_threads, work / BALANCED_CHUNK_WORK))
    n_units = -(-n_rows // row_multiple)
    n_chunks = min(math.ceil(n_chunks / n_threads) * n_threads, n_units)
    starts = [index * n_units // n_chunks * row_multiple for index in range(n_chunks)]
    return tuple(map(slice, starts, [*starts[1:], n_rows], strict=True))


class ThreadedExecutor(ChunkExecutor):
    """Sizes chunks for dense rows."""

    _min_summed_values = 2**17
    _min_rows_per_result = 32

    def __init__(self, rows: RowSource, thread_pool: ThreadPool) -> None:
        super().__init__(rows)
        self.thread_pool = thread_pool
        self._values_per_row = rows.values_per_row

    def run_parallel[T](
        self, task: Callable[[slice], T], n_rows: int, work_per_row: int, row_multiple: int = TILE_ROWS
    ) -> list[T]:
        """Split `n_rows` rows at multiples of `row_multiple` by their work, and return `task` of each chunk."""
        work = n_rows * work_per_row
        if work < 2 * MIN_CHUNK_WORK:
            return [task(slice(0, n_rows))]
        return self.run_tasks(task, _split_by_work(n_rows, work, row_multiple, self.thread_pool.n_threads))

    def map_chunks[T](self, task: Callable[[slice], T], n_centers: int) -> list[T]:
        return self.map_aligned_chunks(task, n_centers, TILE_ROWS)

    def map_aligned_chunks[T](self, task: Callable[[slice], T], n_centers: int, row_multiple: int) -> list[T]:
        """Like `map_chunks` on dense rows, with chunks that start at multiples of `row_multiple`."""
        if n_centers == 1:
            work_per_row = self.estimate_row_work(FLOAT64_PASS_CENTERS)
        else:
            work_per_row = self.estimate_row_work(n_centers) + LABEL_WORK
        return self.run_parallel(task, self._n_samples, work_per_row, row_multiple)

    def estimate_row_work(self, n_centers: int) -> int:
        """Return the work of assigning one row to `n_centers` centers, in multiply-adds."""
        # Reading a row costs about as much as 16 more centers, and comparing a center as 4 more features.
        return (n_centers + 16) * (self._n_features + 4)

    def run_tasks[T](self, task: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        return self.thread_pool.run_chunks(task, items)

    def count_parts(self, work: int) -> int:
        """Return a power of two of tasks that balances `work` multiply-adds over the threads."""
        if work < 2 * MIN_CHUNK_WORK or self.thread_pool.n_threads == 1:
            return 1
        return 1 << min(self.thread_pool.n_threads - 1, work // MIN_CHUNK_WORK - 1).bit_length()

    def _sum_task_results(self, task: Callable[[slice], Array], chunks: Sequence[slice], n_results: int) -> Array:
        batch_size = max(1, self._working_memory // 8 // (8 * n_results * (FIRST_SUM_COLUMN + self._n_features)))
        batches = (self.run_tasks(task, chunks[batch]) for batch in split_range(len(chunks), batch_size))
        return reduce(operator.iadd, (result for batch in batches for result in batch))


class SparseThreadedExecutor(ThreadedExecutor):
    """Sizes chunks by their stored values."""

    def map_chunks[T](self, task: Callable[[slice], T], n_centers: int) -> list[T]:
        return self.run_parallel(task, self._n_samples, 8 * (n_centers + 32) * (self._values_per_row + 4))

    def sum_chunks(self, task: Callable[[slice], Array], n_results: int = 1) -> Array:
        """Sum the results of `task`, over chunks with more stored values than a dense result has entries."""
        n_chunks = self._n_samples * self._values_per_row // max(2**17, 4 * n_results * self._n_features)
        n_rows = -(-self._n_samples // 2 ** int(math.log2(min(16, max(1, n_chunks)))))
        # Accumulating the statistics sorts the rows of a chunk, which takes 80 bytes per row.
        n_rows = min(n_rows, max(2**16, n_results * self._n_features // 4))
        return self._sum_task_results(task, split_range(self._n_samples, n_rows, SAMPLING_BLOCK_ROWS), n_results)


class SingleChunkExecutor(ThreadedExecutor):
    """Runs all rows as one chunk, for very small problems."""

    def map_chunks[T](self, task: Callable[[slice], T], n_centers: int) -> list[T]:
        return [task(slice(0, self._n_samples))]

    def sum_chunks(self, task: Callable[[slice], Array], n_results: int = 1) -> Array:
        return task(slice(0, self._n_samples))
