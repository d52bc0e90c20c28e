"""Streaming of host rows that do not fit in GPU memory. A *window* is the block of rows in one device buffer."""

from concurrent.futures import Future
from typing import Any

import numpy as np

from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.matrix_views import MatrixView
from xpmeans._utils.array_api import Array, move_array, to_numpy
from xpmeans._utils.parallel import ThreadExecutor, split_range

MAX_WINDOW_BYTES = 2**30  # large enough that kernel time hides the launch overhead
COPY_BLOCK_BYTES = 2**23  # per asynchronous host-to-device copy


def choose_window_rows(n_features: int, itemsize: int, max_bytes: int = MAX_WINDOW_BYTES) -> int:
    """Return the rows per window of at most `max_bytes`: a power of two, at least 256, so that chunks align with it."""
    return 1 << max(8, (min(max_bytes, MAX_WINDOW_BYTES) // (n_features * itemsize)).bit_length() - 1)


class StreamedView(MatrixView):
    """A double-buffered GPU view of `host_rows`. While one window is in use, a thread uploads the next.

    A slice stays valid, for work queued on the current stream, until a slice of another window is requested.
    """

    window_rows: int

    def __init__(self, host_rows: Array, gpu: Gpu, window_rows: int) -> None:
        self.shape = host_rows.shape
        self.window_rows = window_rows
        self.xp = gpu.xp
        self.device = gpu.device
        self._host_rows = host_rows
        self._gpu = gpu
        shape = (min(window_rows, len(host_rows)), host_rows.shape[1])
        sample = move_array(host_rows[:1], gpu.xp, gpu.device)
        self.dtype = sample.dtype
        self._pinned_buffer = gpu.allocate_pinned(shape, host_rows.dtype.newbyteorder("="))
        self._current_buffer, self._next_buffer = (
            gpu.xp.empty(shape, dtype=sample.dtype, device=gpu.device) for _ in range(2)
        )
        self._upload_pool = ThreadExecutor(1)
        self._window_start: int | None = None  # the first row in `_current_buffer`
        self._pending_upload: tuple[int, Future[None]] = self._submit_upload(0)  # (first row, upload)

    def __getitem__(self, key: tuple[slice, slice]) -> Array:
        chunk = key[0]
        if chunk.step is not None:
            return move_array(self._host_rows[chunk], self.xp, self.device)
        window_start = chunk.start - chunk.start % self.window_rows
        if chunk.stop > window_start + self.window_rows:
            head = self.xp.asarray(self[chunk.start : window_start + self.window_rows, :], copy=True)
            return self.xp.concat([head, self[window_start + self.window_rows : chunk.stop, :]])
        if window_start != self._window_start:
            self._switch_window(window_start)
        return self._current_buffer[chunk.start - window_start : chunk.stop - window_start, :]

    def take(self, chunk: slice, rows: Array) -> Array:
        """Upload `rows` (n_rows,), which are indices relative to `chunk.start`, without changing the current window."""
        return move_array(self._host_rows[chunk][to_numpy(rows)], self.xp, self.device)

    def close(self) -> None:
        self._upload_pool.shutdown()  # the buffers must outlive the copy into them

    def _switch_window(self, window_start: int) -> None:
        """Make the window at row `window_start` current, and start prefetching the next one."""
        self._pending_upload[1].result()
        if self._pending_upload[0] != window_start:
            self._submit_upload(window_start)[1].result()
        self._current_buffer, self._next_buffer = self._next_buffer, self._current_buffer
        self._window_start = window_start
        next_start = window_start + self.window_rows
        self._pending_upload = self._submit_upload(next_start if next_start < self.shape[0] else 0)

    def _submit_upload(self, window_start: int) -> tuple[int, Future[None]]:
        """Start uploading the window at row `window_start` to `_next_buffer`. Returns that row and the future."""
        last_read_event = self._gpu.record_event()
        upload = self._upload_pool.submit(self._upload_window, window_start, self._next_buffer, last_read_event)
        return window_start, upload

    def _upload_window(self, window_start: int, buffer: Array, last_read_event: Any) -> None:
        """Copy a window to `buffer` after `last_read_event`. Each block uploads while the next is being staged."""
        rows = self._host_rows[window_start : window_start + self.window_rows]
        with self._gpu.activate(), self._gpu.open_copy_stream(after=last_read_event) as copy:
            for block in split_range(len(rows), COPY_BLOCK_BYTES // self._pinned_buffer[0].nbytes):
                np.copyto(self._pinned_buffer[block], rows[block])
                copy(buffer[block, :], self._pinned_buffer[block])
