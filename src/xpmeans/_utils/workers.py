"""Persistent worker threads, and the parallel regions that they run.

A region of a Lloyd iteration can take under 100 microseconds per thread, which is what a few futures and two wake-ups
cost. A thread therefore polls a flag without the GIL for a short time before it blocks on its queue. The flags only end
the polling: the queues alone carry the work, so a missed flag costs time and nothing else.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Flags = NDArray[np.int64]
# (awaited_flag, published_flags): release the GIL, set `published_flags`, and poll `awaited_flag` (1,) until it is set
# or a timeout expires. Flags are set without the GIL, so that the threads that see them find it free.
type PollFunction = Callable[[Flags, Flags], None]

_NO_FLAGS = np.zeros(0, np.int64)
_SET_FLAG = np.ones(1, np.int64)
_RUNNING_WORKERS: set[_Worker] = set()


class _Region:
    """One call of `WorkerTeam.run_chunks`. Share `i` is chunk `i`, followed by any chunks that are still pending.

    A thread thus starts with the same chunk in every pass, whose rows may still be in its core's cache.
    """

    def __init__(self, task: Callable[[Any], Any], chunks: Sequence[Any], n_shares: int) -> None:
        self.task: Any = task
        self.chunks = chunks
        self.context = copy_context()  # carries NumPy's floating-point error settings
        self.results: list[Any] = [None] * len(chunks)
        self.errors: dict[int, BaseException] = {}
        # Each of these containers has an atomic pop, also in a build without the GIL.
        self.unclaimed_shares = dict.fromkeys(range(1, n_shares), True)
        self.pending_indices = deque(range(n_shares, len(chunks)))
        self.countdown = list(range(n_shares))
        self.completion_queue: SimpleQueue[None] = SimpleQueue()
        self.completion_flag = np.zeros(1, np.int64)

    def run_share(self, index: int, caught_type: type[BaseException]) -> bool:
        """Run share `index`, and record an error of `caught_type`. Return whether it was the last share to finish."""
        try:
            # A chunk before a failed one still runs, so that the raised error does not depend on the timing.
            while not self.errors or index < min(self.errors.copy()):
                self.results[index] = self.task(self.chunks[index])
                try:
                    index = self.pending_indices.popleft()
                except IndexError:
                    break
        except caught_type as error:
            self.errors[index] = error
        return not self.countdown.pop()


class _Worker(threading.Thread):
    """Runs share `index` of each region in its queue, until it receives None."""

    def __init__(self, index: int, flag: Flags) -> None:
        # Python joins other threads before the exit hooks, which may still fit.
        super().__init__(name=f"xpmeans_{index}", daemon=True)
        self.queue: SimpleQueue[tuple[_Region, PollFunction | None] | None] = SimpleQueue()
        self._index = index
        self._flag = flag

    def run(self) -> None:
        while message := self.queue.get():
            region, poll_flag = message
            published_flags = _NO_FLAGS
            if region.unclaimed_shares.pop(self._index, False) and region.context.copy().run(
                region.run_share, self._index, BaseException
            ):
                region.completion_queue.put(None)
                published_flags = region.completion_flag
            del message, region
            self._flag[0] = not self.queue.empty()
            if poll_flag:
                poll_flag(self._flag, published_flags)
        _RUNNING_WORKERS.discard(self)

    def request_stop(self) -> None:
        """Make the thread exit after its current share."""
        self.queue.put(None)
        self._flag[0] = 1


class WorkerTeam:
    """Up to `n_threads - 1` workers, which start on first use and exit when the team is unreferenced."""

    def __init__(self, n_threads: int) -> None:
        self._workers: list[_Worker] = []
        self._flags = np.zeros(n_threads, np.int64)
        self._start_lock = threading.Lock()

    def run_chunks[Chunk, T](
        self, task: Callable[[Chunk], T], chunks: Sequence[Chunk], poll_flag: PollFunction | None
    ) -> list[T]:
        """Return `task(chunk)` for each chunk, or raise the error of the first failed one. Tasks may call it too.

        The caller runs the share of any worker that has not started it, so a busy or missing worker blocks nothing.
        """
        n_shares = min(len(self._flags), len(chunks))
        if len(self._workers) < n_shares - 1:
            self._start_workers(n_shares - 1)
        region = _Region(task, chunks, n_shares)
        try:
            for worker in self._workers[: n_shares - 1]:
                worker.queue.put((region, poll_flag))
            if poll_flag:
                poll_flag(_SET_FLAG, self._flags[1:n_shares])
            is_complete = region.run_share(0, Exception)
            for index in range(n_shares - 1, 0, -1):
                if region.unclaimed_shares.pop(index, False):
                    is_complete = region.run_share(index, Exception)
            if not is_complete:
                if poll_flag and region.completion_queue.empty():
                    poll_flag(region.completion_flag, _NO_FLAGS)
                region.completion_queue.get()
        except BaseException:  # Ctrl-C does not wait for the chunks that are running
            region.unclaimed_shares.clear()
            region.pending_indices.clear()
            raise
        # The region may still be in the queue of a worker, where it must not keep the task's arrays alive.
        results, errors = region.results, region.errors
        region.task, region.chunks, region.results, region.errors = None, (), [], {}
        try:
            if errors:
                raise errors[min(errors)]
        finally:
            errors.clear()  # the traceback refers to this frame
        return results

    def _start_workers(self, worker_count: int) -> None:
        with self._start_lock:
            for index in range(len(self._workers) + 1, worker_count + 1):
                worker = _Worker(index, self._flags[index : index + 1])
                try:
                    worker.start()
                except RuntimeError:  # the interpreter is finalizing, or the process is at its thread limit
                    return
                self._workers.append(worker)
                _RUNNING_WORKERS.add(worker)

    def stop_workers(self, *, wait: bool = False) -> None:
        """Make the workers exit after their current shares. With `wait`, return only after they have exited."""
        workers, self._workers = self._workers, []
        _stop_workers(workers, wait=wait)

    __del__ = stop_workers


def count_running_workers() -> int:
    """Return the number of worker threads of all teams in this process."""
    return len(_RUNNING_WORKERS)


def _stop_workers(workers: list[_Worker], *, wait: bool) -> None:
    for worker in workers:
        worker.request_stop()
    for worker in workers if wait else ():
        worker.join()


# After Ctrl-C a worker may still be in a kernel, whose arrays the finalization of the interpreter would free.
atexit.register(lambda: _stop_workers(list(_RUNNING_WORKERS), wait=True))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_RUNNING_WORKERS.clear)
