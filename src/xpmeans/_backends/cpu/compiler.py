"""Numba compilation: the decorators, their options, and the register tile shape for the host CPU."""

import contextlib
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba.core import codegen, config

from xpmeans._backends.cpu.disk_cache import KernelCache, hash_module_sources
from xpmeans._backends.cpu.dispatcher import KernelDispatcher

_CPU_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

# A tile is TILE_VECTORS vectors of LANES rows by TILE_CENTERS centers. Its accumulators must fit in the vector
# registers: AVX-512 and NEON have 32, AVX2 has 16.
LANES, TILE_CENTERS = (16, 8) if "+avx512bw" in _CPU_FEATURES else (8, 4) if "+avx2" in _CPU_FEATURES else (4, 8)
HAS_VNNI = LANES >= 8 and ("+avx512vnni" if LANES == 16 else "+avxvnni") in _CPU_FEATURES  # 8-bit dot products
TILE_VECTORS = 2
TILE_ROWS = LANES * TILE_VECTORS

# Kernels allocate nothing, so they need no reference counting; disabling it halves their compile time.
_JIT_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def describe_target() -> str:
    """Return a description of the instruction set and the CPU model that the kernels are compiled for."""
    instruction_set = {
        16: "AVX-512",
        8: "AVX2",
        4: "NEON" if platform.machine() in ("aarch64", "arm64") else "128-bit",
    }[LANES]
    return f"{instruction_set}{' VNNI' * HAS_VNNI} kernels for {config.CPU_NAME or binding.get_host_cpu_name()}"


def kernel(function: Callable[..., Any], *, fastmath: bool | set[str] = False) -> Callable[..., Any]:
    """Decorator: compile a serial function on first call. It releases the GIL and is cached on disk where possible."""
    function.__qualname__ += f"_{hash_module_sources(function.__module__)}"
    compiled = KernelDispatcher(function, targetoptions=_JIT_OPTIONS | {"fastmath": fastmath})
    with contextlib.suppress(RuntimeError, OSError):  # no cache directory is writable
        compiled._cache = KernelCache(function)
    return compiled


def reduction_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator: a `kernel` whose sums may be reassociated for vectorization. The order is the same on every run."""
    return kernel(function, fastmath={"reassoc", "nsz"})


def inline_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator: compile a function that only kernels call. Inlining avoids passing every field of every array."""
    return KernelDispatcher(function, targetoptions=_JIT_OPTIONS | {"no_cpython_wrapper": True, "forceinline": True})
