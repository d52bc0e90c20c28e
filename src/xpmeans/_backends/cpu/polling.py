"""The kernel with which an idle thread polls for work before it blocks. `_utils/workers.py` describes the protocol."""

from collections.abc import Callable
from functools import cache

import numpy as np
from llvmlite import ir
from numba import types

from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.gil_handoff import emit_call, emit_clock_read, emit_pauses
from xpmeans._backends.cpu.simd import CodeGenerator, Value, simd_intrinsic
from xpmeans._utils.array_api import Array

POLL_TIMEOUT_NS = 1_000_000  # exceeds the serial part of most iterations
PAUSES_PER_POLL = 32  # about a microsecond
POLLS_PER_YIELD = 16


@simd_intrinsic(types.int64)
def _pause_and_read_clock(code: CodeGenerator, should_yield: Value) -> Value:
    """Pause, let any other runnable thread use this core if `should_yield`, and return the time in nanoseconds.

    The calls are opaque to LLVM, so it cannot hoist the load of a flag out of a loop that makes them.
    """
    emit_pauses(code.builder, PAUSES_PER_POLL)
    with code.if_then(should_yield):
        emit_call(code.builder, "sched_yield", ir.IntType(32))
    return Value(code.builder, emit_clock_read(code.builder))


@kernel
def poll_flag(awaited_flag: Array, published_flags: Array) -> None:
    """Set `published_flags`, and return when `awaited_flag` is set or after `POLL_TIMEOUT_NS`. It requires POSIX.

    awaited_flag : (1,) int64.
    published_flags : (n_flags,) int64, output.
    """
    for index in range(len(published_flags)):
        published_flags[index] = 1
    deadline_ns = _pause_and_read_clock(False) + POLL_TIMEOUT_NS
    poll_count = 0
    while not awaited_flag[0] and _pause_and_read_clock(poll_count % POLLS_PER_YIELD == 0) < deadline_ns:
        poll_count += 1


@cache
def load_poll_function() -> Callable[..., None]:
    """Return `poll_flag` after compiling it, so that no idle worker compiles during a fork or an exit."""
    flag = np.ones(1, np.int64)
    poll_flag(flag, flag)
    return poll_flag
