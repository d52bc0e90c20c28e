"""Splitting of row ranges into chunks, and a thread pool that runs a task on each chunk."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property
from itertools import count
from typing import Any, ClassVar, Self

from xpmeans._utils.workers import PollFunction, WorkerTeam, count_running_workers

MIN_THREAD_SCRATCH_BYTES = 2**20
REGIONS_BEFORE_POLLING = 64  # fewer parallel regions in a process would not amortize loading the polling kernel

_region_counter = count()


def split_range(stop: int, chunk_size: int, multiple: int = 1, *, start: int = 0) -> list[slice]:
    """Split [start, stop) into slices of `chunk_size`, rounded up to a `multiple`. The last slice may be shorter."""
    step = -(-max(1, chunk_size) // multiple) * multiple
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def count_available_cores() -> int:
    """Return the number of cores that CPU affinity, the cgroup quota and `OMP_NUM_THREADS` allow this process."""
    omp_limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    n_cores = _count_cores(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0)
    return min(n_cores, int(omp_limit)) if omp_limit.isdecimal() and int(omp_limit) > 0 else n_cores


@cache
def _count_cores(affinity_size: int) -> int:
    """Return joblib's core count. Reading the cgroup takes as long as a small call, so `affinity_size` keys a cache."""
    try:
        import joblib  # slow to import, and small calls never get here
    except RuntimeError:  # it registers an exit hook, which fails once the main thread has exited
        return os.process_cpu_count() or 1
    return joblib.cpu_count()


class ThreadExecutor(ThreadPoolExecutor):
    """A `ThreadPoolExecutor` that still accepts tasks after the main thread has exited.

    Python stops the workers of every executor at that point, although other threads and exit hooks may still run. Each
    task then gets a thread of its own, and `submit` blocks while `n_threads` of them are running.
    """

    def __init__(self, n_threads: int) -> None:
        super().__init__(n_threads, "xpmeans")
        self._fallback_threads: deque[threading.Thread] = deque(maxlen=n_threads)
        self._is_closed = False  # by `shutdown`, not by the exit of the main thread

    def submit[**P, T](self, task: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedule `task(*args, **kwargs)` and return its future."""
        try:
            return super().submit(task, *args, **kwargs)
        except RuntimeError as error:
            if self._is_closed or "cannot schedule new futures" not in str(error):
                raise
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run_task() -> None:
            try:
                future.set_result(task(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        if len(self._fallback_threads) == self._fallback_threads.maxlen:
            self._fallback_threads[0].join()
        thread = threading.Thread(target=run_task, name="xpmeans")
        try:
            thread.start()
        except RuntimeError:  # the interpreter is finalizing
            run_task()
        else:
            self._fallback_threads.append(thread)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop accepting tasks. With `wait`, return only after the running ones have finished."""
        self._is_closed = True
        super().shutdown(wait, cancel_futures=cancel_futures)
        while wait and self._fallback_threads:
            self._fallback_threads.pop().join()


def run_interruptibly[T](task: Callable[..., T], *args: Any) -> T:
    """Return `task(*args)`, a long call that releases the GIL. After Ctrl-C it finishes in the background."""
    executor = ThreadExecutor(1)
    try:
        return executor.submit(task, *args).result()
    finally:
        executor.shutdown(wait=False)


# Starting threads takes a tenth of a short call, so the most recent team is kept for reuse, by its thread count.
_IDLE_TEAMS: dict[int, WorkerTeam] = {}


def _stop_idle_teams() -> None:
    """Stop the idle threads before a fork: Python warns if threads are alive, and the child does not inherit them."""
    for n_threads in list(_IDLE_TEAMS):
        if team := _IDLE_TEAMS.pop(n_threads, None):
            team.stop_workers(wait=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_idle_teams, after_in_child=_IDLE_TEAMS.clear)


class ThreadPool:
    """A thread pool for one call at a time. Threads start on first use; `n_threads=None` means the available cores."""

    # `_backends/cpu/executor.py` installs the loader of a kernel here. Without one, idle threads block at once.
    poll_function_loader: ClassVar[Callable[[], PollFunction] | None] = None

    def __init__(self, n_threads: int | None, max_threads: int = 2**16) -> None:
        self._requested_threads = n_threads
        self._max_threads = max_threads
        self._team: WorkerTeam | None = None

    @classmethod
    def from_memory_budget(cls, working_memory: int, n_features: int, n_threads: int | None) -> Self:
        """Return a pool whose threads' scratch buffers fit in an eighth of `working_memory`."""
        return cls(n_threads, working_memory // 8 // max(MIN_THREAD_SCRATCH_BYTES, 512 * n_features))

    @cached_property
    def n_threads(self) -> int:
        """The number of threads, including the calling thread."""
        return max(1, min(self._requested_threads or count_available_cores(), self._max_threads))

    @cached_property
    def _core_count(self) -> int:
        return count_available_cores()

    def run_chunks[Chunk, T](self, task: Callable[[Chunk], T], chunks: Sequence[Chunk]) -> list[T]:
        """Return `task(chunk)` for each chunk, in order. The caller also runs chunks; Ctrl-C acts between them."""
        if len(chunks) <= 1 or self.n_threads == 1:
            return [task(chunk) for chunk in chunks]
        self._team = team = self._team or _IDLE_TEAMS.pop(self.n_threads, None) or WorkerTeam(self.n_threads)
        return team.run_chunks(task, chunks, self._get_poll_function())

    def _get_poll_function(self) -> PollFunction | None:
        if ThreadPool.poll_function_loader is None or next(_region_counter) < REGIONS_BEFORE_POLLING:
            return None
        # With more threads than cores, polling would use up the CPU quota of those that have work.
        return ThreadPool.poll_function_loader() if count_running_workers() < self._core_count else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Keep the team for reuse. After an exception, stop it without waiting for running tasks."""
        team = self._team
        self._team = None
        if team is not None and error_type is None:
            _IDLE_TEAMS.clear()
            _IDLE_TEAMS[self.n_threads] = team
        elif team is not None:
            team.stop_workers()
