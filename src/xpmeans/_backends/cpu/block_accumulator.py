"""The update of small cluster statistics inside the tasks that label the rows, so that an iteration is one region."""

from collections.abc import Callable

import numpy as np

from xpmeans._backends.cpu import cluster_stats
from xpmeans._backends.cpu.compiler import TILE_ROWS, kernel
from xpmeans._backends.cpu.executor import MAX_CHUNK_ROWS, ThreadedExecutor
from xpmeans._backends.cpu.rows import DenseRows
from xpmeans._backends.types import FIRST_SUM_COLUMN
from xpmeans._utils.array_api import Array

MIN_ROWS = 2**15
# The most values of partial sums for each number of blocks. Fewer blocks would limit the threads of the assignment.
MAX_VALUES_BY_BLOCK_COUNT = {64: 2**14, 32: 2**18}
BLOCK_SUM_WORK = 96  # the multiply-adds that take as long as adding one value that another core wrote
BATCH_ROWS = 4096  # whose reassigned rows are listed at a time


def choose_block_rows(n_samples: int, n_features: int, n_clusters: int) -> int | None:
    """Return the rows per block, or None if adding the blocks' partial sums would cost more than another region."""
    for n_blocks, max_values in MAX_VALUES_BY_BLOCK_COUNT.items():
        n_values = n_blocks * n_clusters * (FIRST_SUM_COLUMN + n_features)
        has_small_sums = n_values <= min(max_values, n_samples * (n_features + 8) // 32)
        if has_small_sums and MIN_ROWS <= n_samples <= n_blocks * MAX_CHUNK_ROWS:
            return -(-n_samples // (n_blocks * TILE_ROWS)) * TILE_ROWS
    return None


class CpuBlockAccumulator:
    """A `BlockAccumulator` for dense rows. Its blocks depend only on the shapes, and a chunk is a run of blocks."""

    def __init__(
        self, rows: DenseRows, weights: Array, executor: ThreadedExecutor, shape: tuple[int, int, int], block_rows: int
    ) -> None:
        """`shape` is (n_samples, n_features, n_clusters)."""
        self._inputs = rows, weights
        self._executor = executor
        n_samples, n_features, n_clusters = shape
        self._block_rows = block_rows
        self._block_totals = np.empty((-(-n_samples // block_rows), n_clusters, FIRST_SUM_COLUMN + n_features))

    def map_chunks[T](self, task: Callable[[slice], T], n_centers: int) -> list[T]:
        return self._executor.map_aligned_chunks(task, n_centers, self._block_rows)

    def accumulate_chunk(self, chunk: slice, shift_points: Array, labels: Array, accumulated_labels: Array) -> int:
        return cluster_stats.accumulate_reassigned_blocks(
            *self._inputs,
            shift_points,
            chunk.start,
            chunk.stop,
            self._block_rows,
            labels,
            accumulated_labels,
            np.empty((2, BATCH_ROWS + 8), np.int32),
            self._block_totals,
        )

    def add_blocks(self, stats: Array) -> None:
        blocks, flat_stats = self._block_totals.reshape(-1, stats.size), stats.reshape(-1, copy=False)
        self._executor.run_parallel(
            lambda chunk: _add_blocks(blocks, chunk.start, chunk.stop, flat_stats),
            stats.size,
            BLOCK_SUM_WORK * len(blocks),
        )


@kernel
def _add_blocks(blocks: Array, start: int, stop: int, totals: Array) -> None:
    """Add the sums of columns `start:stop` of `blocks` (n_blocks, n_values) to `totals`. Overwrites `blocks[0]`."""
    for block in range(1, len(blocks)):
        for column in range(start, stop):
            blocks[0, np.uintp(column)] += blocks[block, np.uintp(column)]
    for column in range(start, stop):
        totals[np.uintp(column)] += blocks[0, np.uintp(column)]
