"""The notice that explains a long wait for the compiler.

No kernel module imports this one, so a change here does not invalidate the disk cache.
"""

import math
import threading
import time
from contextlib import suppress

from numba.core import event

from xpmeans._backends.cpu.dispatcher import KernelDispatcher
from xpmeans._utils.progress import is_interactive, print_notice

NOTICE_DELAY_SECONDS = 2.0
MAX_GAP_SECONDS = 2.0  # between two compilations that count as one wait
NOTICE = (
    "xpmeans: compiling kernels for this CPU. They are cached, so later runs skip this; "
    "`xpmeans compile` does it ahead of time."
)


class CompileNotice(event.Listener):
    """Prints `NOTICE` once in interactive use, when consecutive compilations have taken `NOTICE_DELAY_SECONDS`.

    Numba sends no event for a cache hit, and holds its compiler lock during each one. LLVM can run for seconds between
    two events, so a timer prints the notice. It exits before that lock is released, and hence before any `fork`.
    """

    def __init__(self) -> None:
        self.is_enabled = True
        self._depth = 0  # a kernel's callees compile within its own compilation
        self._wait_seconds = 0.0
        self._start_time = 0.0
        self._end_time = -math.inf
        self._timer: threading.Timer | None = None

    def on_start(self, compilation: event.Event) -> None:
        if not isinstance(compilation.data["dispatcher"], KernelDispatcher):
            return
        self._depth += 1
        if self._depth > 1:
            return
        self._start_time = time.monotonic()
        if self._start_time - self._end_time > MAX_GAP_SECONDS:
            self._wait_seconds = 0.0
        if self.is_enabled and is_interactive():
            timer = threading.Timer(NOTICE_DELAY_SECONDS - self._wait_seconds, self._print_notice)
            with suppress(RuntimeError):  # the interpreter is finalizing, or the process may start no more threads
                timer.start()
                self._timer = timer

    def on_end(self, compilation: event.Event) -> None:
        if not isinstance(compilation.data["dispatcher"], KernelDispatcher):
            return
        self._depth -= 1
        if self._depth:
            return
        self._end_time = time.monotonic()
        self._wait_seconds += self._end_time - self._start_time
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
            self._timer = None

    def _print_notice(self) -> None:
        self.is_enabled = False
        print_notice(NOTICE)


COMPILE_NOTICE = CompileNotice()
event.register("numba:compile", COMPILE_NOTICE)
