"""Array stores on disk or in object storage, such as Zarr arrays and HDF5 datasets, read one block at a time."""

import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from xpmeans._backends.sharded import SendFunction, Shard, ShardCall, ShardedMatrix, ShardSpec, create_placeholder
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._utils.parallel import ThreadExecutor, count_available_cores, split_range
from xpmeans._validation import loading
from xpmeans._validation.arrays import check_matrix, check_numeric_dtype, check_weights
from xpmeans._validation.errors import offset_error_rows
from xpmeans._validation.sources.files import FileShards
from xpmeans._validation.sources.netcdf import NetcdfStore

TARGET_BLOCK_BYTES = 2**23
MAX_BLOCK_BYTES = 2**28
MIN_BLOCK_ROWS_PER_CENTER = 4  # with fewer, packing the centers and summing their statistics take most of a pass
COPIES_PER_BLOCK = 4  # in memory while a block is fetched, decompressed and processed


def is_array_store(X: Any) -> bool:
    """Return whether `X` is read in blocks. A small netCDF variable or file-backed xarray object is loaded instead."""
    if loading.is_xarray(X) or isinstance(X, NetcdfStore):
        return loading.count_unloaded_bytes(X) > loading.MAX_LOAD_BYTES
    return loading.is_stored_or_lazy(X)


def _split_into_blocks(store: Any, row_bytes: int, min_rows: int) -> list[slice]:
    """Return the row ranges of the blocks: whole storage chunks, unless one chunk exceeds `MAX_BLOCK_BYTES`."""
    n_rows = store.shape[0]
    max_rows = max(1, MAX_BLOCK_BYTES // row_bytes)
    target_bytes = max(TARGET_BLOCK_BYTES, min(min_rows, max_rows) * row_bytes)
    try:
        chunk_shape = (
            store.encoding.get("chunksizes") if loading.is_xarray(store) else loading.get_storage(store).chunks
        )
    except NotImplementedError:  # a Zarr array with a rectilinear chunk grid
        bounds = [0]
        for stop in accumulate(store.read_chunk_sizes[0]):
            if stop == n_rows or (stop - bounds[-1]) * row_bytes >= target_bytes:
                bounds += [*range(bounds[-1] + max_rows, stop, max_rows), stop]
        return list(starmap(slice, pairwise(bounds)))
    rows_per_chunk = chunk_shape[0] if chunk_shape else 1
    chunks_per_block = max(1, target_bytes // (rows_per_chunk * row_bytes))
    return split_range(n_rows, min(chunks_per_block * rows_per_chunk, max_rows))


class StoreSource(ShardedMatrix):
    """The rows of an array store. Reader threads overlap I/O with computation.

    A block consists of whole storage chunks, so that a pass decompresses each chunk once.
    """

    def __init__(self, store: Any, min_block_rows: int = 1) -> None:
        check_numeric_dtype(store.dtype, "X")
        placeholder = check_matrix(create_placeholder(store.dtype, store.shape))
        self.source = store
        self.dtype = placeholder.dtype
        self.n_features = placeholder.shape[1]
        row_bytes = store.dtype.itemsize * self.n_features
        self._block_slices = _split_into_blocks(store, row_bytes, min_block_rows)
        self.block_sizes = [rows.stop - rows.start for rows in self._block_slices]
        self._block_bytes = max(self.block_sizes) * row_bytes

    def resize_blocks(self, n_centers: int) -> ShardedMatrix:
        return StoreSource(self.source, MIN_BLOCK_ROWS_PER_CENTER * n_centers)

    @contextmanager
    def open_shards(
        self, make_shard: Callable[[ShardSpec], Shard], weights: Array | None, memory: int, n_threads: int | None
    ) -> Iterator[SendFunction]:
        """Create one shard for each block, and yield the function that runs a call on them in reader threads."""
        n_samples = self.shape[0]
        weights = None if weights is None else to_numpy(check_weights(weights, n_samples))
        n_readers, threads_per_reader = self._allocate_threads(memory, n_threads)
        # Half of `memory` is for the blocks being processed, and half for the distance bounds of all shards.
        shards = [
            make_shard(ShardSpec(rows.start, size, math.ceil(memory / 2 * size / n_samples), threads_per_reader))
            for rows, size in zip(self._block_slices, self.block_sizes, strict=True)
        ]

        def send_call(call: ShardCall, shard_args: dict[int, tuple[Any, ...]], *, add: bool = False) -> Any:
            def run_shard(index: int) -> Any:
                rows = self._block_slices[index]
                shard = shards[index]
                if shard.needs_rows(call):
                    block = self._read_block(rows)
                else:
                    block = create_placeholder(self.dtype, (self.block_sizes[index], self.n_features))
                return shard.run(block, None if weights is None else weights[rows], call, shard_args[index])

            # `buffersize` bounds the memory of pending results.
            results = readers.map(run_shard, shard_args, buffersize=2 * n_readers)
            return reduce(operator.add, results) if add else results

        with self._open_reader_pool(n_readers) as readers:
            try:
                yield send_call
            finally:
                shards.clear()

    def map_blocks(self, task: Callable[..., Array], like: Array, memory: int, n_threads: int | None) -> Array:
        """Run `task` on every block, and return the concatenated results as a NumPy array."""
        results = np.empty((self.shape[0], *like.shape[1:]), like.dtype)
        n_readers, threads_per_reader = self._allocate_threads(memory, n_threads)

        def process_block(rows: slice) -> None:
            with offset_error_rows(rows.start):
                results[rows] = task(self._read_block(rows), n_threads=threads_per_reader)

        with self._open_reader_pool(n_readers) as readers:
            deque(readers.map(process_block, self._block_slices, buffersize=2 * n_readers), maxlen=0)
        return results

    def _allocate_threads(self, memory: int, n_threads: int | None) -> tuple[int, int]:
        """Return the number of blocks to process concurrently, and the number of compute threads for each."""
        n_cores = n_threads or count_available_cores()
        max_readers = n_cores + (n_threads is None)  # by default, one extra reader waits for I/O
        max_blocks_in_memory = memory // 2 // COPIES_PER_BLOCK // self._block_bytes
        n_readers = max(1, min(max_readers, len(self._block_slices), max_blocks_in_memory))
        return n_readers, max(1, n_cores // n_readers)

    def _read_block(self, rows: slice) -> Array:
        """Read `rows` from the store. Read errors become an `OSError` that names the store and the row range."""
        if isinstance(self.source, FileShards):  # its errors name the file
            return self.source[rows]
        try:
            return loading.load_array(self.source[rows]).astype(self.dtype, copy=False)
        except MemoryError:
            raise
        except Exception as error:  # each codec and file system has its own exception types
            storage = loading.get_storage(self.source)
            file = None if loading.is_xarray(storage) else getattr(storage, "file", None)
            name = f"{storage.name} in {file.filename}" if file else getattr(storage, "store_path", storage)
            cause = f"{type(error).__name__}: {error}"
            raise OSError(f"Rows {rows.start} to {rows.stop - 1} of {name} cannot be read ({cause}).") from error

    @contextmanager
    def _open_reader_pool(self, n_threads: int) -> Iterator[ThreadExecutor]:
        """Yield a thread pool. On an exception or Ctrl-C, pending tasks are canceled.

        Running tasks are awaited after a `ValueError`, and always for netCDF, which can crash if the caller closes a
        file during a read.
        """
        pool = ThreadExecutor(n_threads)
        try:
            yield pool
        except BaseException as error:
            should_wait = isinstance(error, ValueError) or isinstance(self.source, NetcdfStore)
            pool.shutdown(wait=should_wait, cancel_futures=True)
            raise
        pool.shutdown()
