"""Kernel compilation and launch.

Triton only compiles. CuPy launches the cubins, so users need neither PyTorch nor a C compiler.
Triton caches compiled kernels on disk, in `TRITON_CACHE_DIR` or by default under the home directory.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from xpmeans._backends.cuda.runtime import Gpu

# Triton appends two scratch pointers to every kernel's parameters. These kernels use neither.
_NO_SCRATCH = np.uint64(0), np.uint64(0)
_TYPE_PREFIXES = {"f": "fp", "i": "i", "u": "u", "b": "u"}
_SCALAR_TYPES = {np.int32: "i32", np.int64: "i64", np.float32: "fp32", np.float64: "fp64", type(None): "constexpr"}
_NUMPY_TYPES = {int: np.int64, float: np.float64}


class KernelVariant(NamedTuple):
    """Everything that determines a kernel's machine code, except the architecture."""

    kernel: Any
    argument_types: tuple[str, ...]  # in Triton's notation; "!" after a pointer guarantees 16-byte alignment
    constants: tuple[tuple[str, int], ...]
    n_warps: int
    n_stages: int
    # Without an explicit limit, ptxas spills a few registers to fit one more block on a multiprocessor.
    max_registers: int = 255


class KernelLaunch(NamedTuple):
    """A kernel variant with its grid size and its runtime arguments."""

    variant: KernelVariant
    n_programs: int
    values: list[Any]


def bind_arguments(
    gpu: Gpu,
    kernel: Any,
    n_programs: int,
    *arguments: Any,
    warps: int = 4,
    stages: int = 1,
    registers: int = 255,
    **constants: int,
) -> KernelLaunch:
    """Build a launch of `kernel` with `n_programs` programs. `constants` are its `tl.constexpr` parameters.

    Python scalars are passed as 64-bit values, NumPy scalars with their own dtype, and None as a constant. Arrays are
    passed as pointers, so they must be C-contiguous.
    """
    values = [_NUMPY_TYPES[type(value)](value) if type(value) in _NUMPY_TYPES else value for value in arguments]
    # Only matrices benefit from vectorized loads, and each alignment hint adds a variant to compile.
    argument_types = [
        _SCALAR_TYPES.get(type(value))
        or _describe_pointer(gpu.get_numpy_dtype(value), value.ndim == 2 and not gpu.get_address(value) % 16)
        for value in values
    ]
    variant = KernelVariant(kernel, tuple(argument_types), tuple(constants.items()), warps, stages, registers)
    return KernelLaunch(variant, n_programs, values)


def launch(gpu: Gpu, kernel: Any, n_programs: int, *arguments: Any, **options: int) -> None:
    """Queue `kernel` on the current stream. The parameters are those of `bind_arguments`."""
    run_variant(gpu, *bind_arguments(gpu, kernel, n_programs, *arguments, **options))


def run_variant(gpu: Gpu, variant: KernelVariant, n_programs: int, values: list[Any]) -> None:
    """Queue `variant` on the current stream, compiling and loading it on first use."""
    function, shared_bytes = _load_kernel(gpu, variant)
    arguments = (*[value for value in values if value is not None], *_NO_SCRATCH)
    function((n_programs,), (32 * variant.n_warps,), arguments, shared_mem=shared_bytes)


@cache
def _describe_pointer(dtype: np.dtype[Any], is_aligned: bool) -> str:
    return f"*{_TYPE_PREFIXES[dtype.kind]}{8 * dtype.itemsize}{'!' * is_aligned}"


def compile_variant(variant: KernelVariant, architecture: int) -> CompiledKernel:
    """Compile `variant` without a GPU, and verify the calling convention, since CuPy does not check arguments."""
    argument_types = dict(zip(variant.kernel.arg_names, variant.argument_types, strict=False))
    none_arguments = {name: None for name, argument_type in argument_types.items() if argument_type == "constexpr"}
    constants = none_arguments | dict(variant.constants)
    signature = {name: argument_types.get(name, "constexpr").rstrip("!") for name in variant.kernel.arg_names}
    alignment_hints = {
        (i,): [["tt.divisibility", 16]]
        for i, argument_type in enumerate(variant.argument_types)
        if argument_type.endswith("!")
    }
    # Implicit FMA would round exact distances differently from the CPU kernels. Kernels opt in with `tl.fma`.
    options = {"num_warps": variant.n_warps, "num_stages": variant.n_stages, "enable_fp_fusion": False}
    options["maxnreg"] = variant.max_registers
    source = ASTSource(variant.kernel, signature, constants, alignment_hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    _check_calling_convention(compiled, variant)
    return compiled


def _check_calling_convention(compiled: CompiledKernel, variant: KernelVariant) -> None:
    """Raise `RuntimeError` unless `compiled` has the parameters and the block size that `run_variant` passes."""
    ptx = compiled.asm["ptx"]
    metadata = compiled.metadata
    parameter_bits = re.findall(r"\.param \.[a-z](\d+)", ptx.partition(f".entry {metadata.name}(")[2].partition(")")[0])
    expected_bits = [
        "64" if argument_type[0] == "*" else argument_type[-2:]
        for argument_type in variant.argument_types
        if argument_type != "constexpr"
    ]
    scratch_bytes = metadata.global_scratch_size + metadata.profile_scratch_size
    thread_counts = re.findall(r"\.reqntid (\d+)", ptx)
    has_expected_parameters = parameter_bits == [*expected_bits, "64", "64"] and scratch_bytes == 0
    has_expected_block = thread_counts == [str(32 * variant.n_warps)] and metadata.num_ctas == 1
    if not (has_expected_parameters and has_expected_block):
        raise RuntimeError(
            f"Triton {triton.__version__} compiled {metadata.name} with an unsupported calling convention"
        )


@cache
def _load_kernel(gpu: Gpu, variant: KernelVariant) -> tuple[Callable[..., None], int]:
    """Return the launch function of `variant` and its shared memory size in bytes."""
    compiled = compile_variant(variant, gpu.architecture)
    name = compiled.metadata.name
    shared_bytes = compiled.metadata.shared
    return gpu.load_kernel(compiled.metadata_group[f"{name}.cubin"], name, shared_bytes), shared_bytes
