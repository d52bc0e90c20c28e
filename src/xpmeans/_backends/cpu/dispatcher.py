"""A Numba dispatcher whose compilation is safe under Ctrl-C, `fork` and `NUMBA_DISABLE_JIT`."""

import ctypes
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numba
from llvmlite.binding import ffi
from numba.core import compiler_lock, config, event

# `jit` subclasses Numba's internals, so other releases compile the same kernels with Numba's slower default pipeline.
JIT_NUMBA_RELEASE = "0.68"
USES_JIT_PIPELINE = numba.__version__.startswith(f"{JIT_NUMBA_RELEASE}.")
if USES_JIT_PIPELINE:
    from xpmeans._backends.cpu.jit.pipeline import PipelineDispatcher as _BaseDispatcher
else:
    from numba.core.registry import CPUDispatcher as _BaseDispatcher  # type: ignore[no-redef]

# The underlying reentrant locks. Their Python wrappers can be interrupted between acquiring and entering the block.
_COMPILER_LOCK = compiler_lock.global_compiler_lock._lock
_LLVM_LOCK = ffi.lib._lock._lock
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: 0

if hasattr(os, "register_at_fork"):
    # A fork waits for a compilation in another thread, or the child would inherit locks that no thread releases.
    # The `before` hooks run in reverse order, so the compiler lock is acquired first, as in a compilation.
    for _lock in _LLVM_LOCK, _COMPILER_LOCK:
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class KernelDispatcher(_BaseDispatcher):
    """The callable that `numba.njit` returns. Calls with an already compiled signature run none of this code."""

    def _compile_for_args(self, *args: Any, **kwargs: Any) -> Any:
        """Compile the kernel for the types of `args`, or load it from the disk cache."""
        with _COMPILER_LOCK, _defer_sigint(), _enable_jit(), _pause_gc():
            return super()._compile_for_args(*args, **kwargs)


@contextmanager
def _enable_jit() -> Iterator[None]:
    """Override `NUMBA_DISABLE_JIT` within the block: kernels use LLVM intrinsics, which the interpreter cannot run."""
    was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
    try:
        yield
    finally:
        config.DISABLE_JIT = was_disabled


@contextmanager
def _pause_gc() -> Iterator[None]:
    """Disable garbage collection within the block: the compiler's many objects would trigger full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _defer_sigint() -> Iterator[None]:
    """Run the SIGINT handler only between compiler passes and at the end of the block.

    LLVM calls back into Python through ctypes, which discards a `KeyboardInterrupt` and leaves the kernel without its
    object code. The finalizers of llvmlite's objects discard it too.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pending_frames: list[FrameType | None] = []

    def run_pending_handlers() -> None:
        while pending_frames:
            handler(signal.SIGINT, pending_frames.pop())

    def record_signal(_: int, frame: FrameType | None) -> None:
        pending_frames.append(frame)

    # `signal.signal` also replaces a native handler that a library such as Polars has chained before Python's.
    native_action = ctypes.create_string_buffer(512)  # larger than `struct sigaction` on every platform
    _sigaction(signal.SIGINT, None, native_action)
    signal.signal(signal.SIGINT, record_signal)
    try:
        with event.install_listener("numba:run_pass", _PassListener(run_pending_handlers)):
            yield
    finally:
        if signal.getsignal(signal.SIGINT) is record_signal:  # the handler may have installed another one
            signal.signal(signal.SIGINT, handler)
            _sigaction(signal.SIGINT, native_action, None)
        run_pending_handlers()


class _PassListener(event.Listener):
    """Calls `callback` before each compiler pass."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def on_start(self, _: event.Event) -> None:
        self._callback()

    def on_end(self, _: event.Event) -> None:
        pass
