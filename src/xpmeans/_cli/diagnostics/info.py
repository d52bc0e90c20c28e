"""Descriptions of the software and hardware, for bug reports."""

import platform
from importlib import metadata

import numpy as np

from xpmeans._backends.cuda.runtime import Gpu, NoGpuError, count_gpus, find_gpu
from xpmeans._backends.cuda.self_test import RowFormat
from xpmeans._backends.gpu_dispatch import find_kernel_failure
from xpmeans._utils.parallel import count_available_cores
from xpmeans._version import __version__

PACKAGES = "numpy", "numba", "array-api-compat", "scikit-learn", "cupy", "cupy-cuda12x", "cupy-cuda13x", "triton"


def describe_software() -> list[str]:
    """Return lines with the platform, the installed package versions and the CPU compilation target."""
    from xpmeans._backends.cpu.compiler import describe_target  # imports Numba

    package_versions = [
        f"{name} {distribution.version}"
        for name in PACKAGES
        for distribution in list(metadata.distributions(name=name))[:1]
    ]
    return [
        f"xpmeans {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}",
        ", ".join(package_versions),
        f"CPU: {describe_target()}, {count_available_cores()} thread(s)",
    ]


def describe_gpu(gpu: Gpu) -> str:
    """Return a line with the GPU's model, compute capability, free memory and driver version."""
    with gpu.activate():
        capability = f"compute capability {gpu.architecture / 10}"
        free_memory = f"{gpu.get_free_bytes() / 1e9:.1f} GB free"
    return f"cuda:{gpu.index}: {gpu.model}, {capability}, {free_memory}, driver for CUDA {gpu.driver}"


def describe_gpus() -> list[str]:
    """Return a status line for each GPU, or one line with the reason why none is available."""
    try:
        return [_describe_gpu_status(index) for index in range(count_gpus())] or ["GPU: none found"]
    except NoGpuError as error:
        return [f"GPU: none usable. {error}"]


def _describe_gpu_status(index: int) -> str:
    """Describe GPU `index` and the result of the kernel self-test, or the reason why it is not usable."""
    try:
        gpu = find_gpu(index)
    except NoGpuError as error:
        return f"cuda:{index}: not usable. {error}"
    failure = find_kernel_failure(gpu, RowFormat(np.dtype(np.float32), 32, weighted=False))
    status = f"usable without the kernels: {failure}" if failure else "the kernels pass the self-test"
    return f"{describe_gpu(gpu)}; {status}"
