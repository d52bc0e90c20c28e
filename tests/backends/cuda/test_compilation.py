"""Compilation of the CUDA kernels for real architectures, without a GPU."""

import json
import pkgutil
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

import oracle

pytest.importorskip("triton", reason="Triton is not installed")

from xpmeans._backends import cuda
from xpmeans._backends.cuda import compiler

TENSOR_INSTRUCTION = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
# Compiling a kernel takes about a second, so only the tensor-core kernels are compiled for every architecture.
CASES = {
    80: ["f4:128:argmin_tensor_core"],
    89: ["f8:200:argmin_tensor_core"],
    90: [
        "u1:3:argmin_low_dim",
        "f8:128",
        "f2:200:argmin_tensor_core",
        "f4:768:argmin_tensor_core",
        "f4:other",
        "batch:128:argmin_tensor_core:rerank:seeding",
        "batch:3:argmin_low_dim",
    ],
    100: ["f4:256:argmin_tensor_core"],
}


def list_kernels():
    """Return the qualified names of the Triton functions that no other Triton function calls."""
    modules = [
        import_module(module_info.name) for module_info in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")
    ]
    functions = {value.fn for module in modules for value in vars(module).values() if hasattr(value, "arg_names")}
    called = {name for function in functions for name in function.__code__.co_names}
    return {f"{function.__module__}.{function.__name__}" for function in functions if function.__name__ not in called}


@pytest.mark.parametrize(
    "architecture", [pytest.param(number, marks=() if number == 90 else pytest.mark.slow) for number in CASES]
)
def test_every_kernel_compiles_without_spills_and_uses_tensor_cores(architecture):
    program = f"import compile_for_gpu; compile_for_gpu.main({architecture}, {CASES[architecture]})"
    builds = [json.loads(line) for line in oracle.run_python(program, TRITON_INTERPRET="0").splitlines()]
    expected = {name for name in list_kernels() if architecture == 90 or "argmin_tensor_core" in name}
    assert {build["kernel"] for build in builds} == expected
    assert [build for build in builds if build["spilled"] or build["spare_shared"] < 0] == []
    for build in builds:
        if "argmin_tensor_core" in build["kernel"]:
            assert {TENSOR_INSTRUCTION[architecture], "cp.async"} <= set(build["instructions"]), build


def test_arguments_reach_cupy_typed_and_followed_by_two_null_pointers(monkeypatch):
    calls = []
    variants = []
    matrix = np.zeros((4, 4), np.float16)
    gpu = SimpleNamespace(get_numpy_dtype=lambda array: array.dtype, get_address=lambda array: 32 + array.ndim % 2)
    loaded = (lambda *arguments, **options: calls.append((arguments, options)), 999)
    monkeypatch.setattr(compiler, "_load_kernel", lambda gpu, variant: variants.append(variant) or loaded)
    compiler.launch(gpu, "kernel", 7, matrix, matrix[0] > 0, None, 3, 0.5, np.int32(2), np.float32(1), warps=8, ROWS=16)
    assert variants[0][1:] == (("*fp16!", "*u8", "constexpr", "i64", "fp64", "i32", "fp32"), (("ROWS", 16),), 8, 1, 255)
    (grid, block, arguments), options = calls[0]
    assert (grid, block, options) == ((7,), (256,), {"shared_mem": 999})
    assert [(x.dtype.char, x.item()) for x in arguments[2:]] == [
        ("l", 3),
        ("d", 0.5),
        ("i", 2),
        ("f", 1),
        *[("L", 0)] * 2,
    ]
