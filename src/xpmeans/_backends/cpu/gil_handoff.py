"""Makes a thread that returns from a kernel spin briefly for the GIL, instead of sleeping.

A task holds the GIL for a few microseconds between its kernels. CPython puts a thread that finds it held to sleep, and
waking that thread takes 20 to 100 microseconds. A kernel therefore acquires a process-wide lease before the GIL, and
releases it after the GIL. The lease is only a hint, which expires: Python code also releases the GIL by other means.
"""

import ctypes

from llvmlite import binding, ir
from numba.core import cgutils

LEASE_NS = 50_000  # longer than a task's Python code between two kernels

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_EXPIRY_SYMBOL = "xpmeans_gil_lease_expiry"  # an int64 time in nanoseconds; 0 if no thread has the lease
_expiry_storage = (ctypes.c_int64 * 16)()  # the expiry is in the middle, so that it shares no cache line
binding.add_symbol(_EXPIRY_SYMBOL, ctypes.addressof(_expiry_storage) + 64)


def emit_call(builder: ir.IRBuilder, name: str, result_type: ir.Type, *arguments: ir.Value) -> None:
    """Emit a call of the external function `name`, and ignore its result."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_pauses(builder: ir.IRBuilder, count: int) -> None:
    """On x86, emit `count` spin-wait hints, which leave the execution units to the core's other hardware thread."""
    for _ in range(count if builder.module.triple.startswith("x86") else 0):
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


def emit_clock_read(builder: ir.IRBuilder) -> ir.Value:
    """Emit a read of the monotonic clock, in nanoseconds. It does not need the GIL."""
    time_slot = cgutils.alloca_once(builder, _I64)
    emit_call(builder, "PyTime_MonotonicRaw", _I32, time_slot)
    return builder.load(time_slot)


def _get_expiry_pointer(module: ir.Module) -> ir.GlobalVariable:
    return module.globals.get(_EXPIRY_SYMBOL) or ir.GlobalVariable(module, _I64, _EXPIRY_SYMBOL)


def emit_lease_release(builder: ir.IRBuilder) -> None:
    """Emit the release of the lease, whichever thread has it. The GIL must have just been released."""
    builder.store_atomic(_I64(0), _get_expiry_pointer(builder.module), "monotonic", 8)


def emit_lease_acquire(builder: ir.IRBuilder) -> None:
    """Emit a loop that ends when this thread has the lease, or when that of another thread has expired."""
    pointer = _get_expiry_pointer(builder.module)
    test_block, acquire_block, wait_block, end_block = (builder.append_basic_block() for _ in range(4))
    builder.branch(test_block)
    builder.position_at_end(test_block)
    now = emit_clock_read(builder)
    expiry = builder.load_atomic(pointer, "monotonic", 8)
    builder.cbranch(cgutils.is_null(builder, expiry), acquire_block, wait_block)
    builder.position_at_end(acquire_block)
    exchange = builder.cmpxchg(pointer, _I64(0), builder.add(now, _I64(LEASE_NS)), "monotonic")
    builder.cbranch(builder.extract_value(exchange, 1), end_block, test_block)
    builder.position_at_end(wait_block)
    emit_pauses(builder, 4)
    builder.cbranch(builder.icmp_signed("<", now, expiry), test_block, end_block)
    builder.position_at_end(end_block)
