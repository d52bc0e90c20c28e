"""Selection of the device on which a call runs."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import array_api_compat as compat
import array_api_compat.numpy as numpy_namespace

from xpmeans._backends.cuda.runtime import Gpu, NoGpuError, find_gpu
from xpmeans._backends.sparse_matrix import get_stored_values
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array, Namespace

# The n_samples * n_features * n_centers from which device="auto" selects a GPU. One pass of this size takes tens of
# milliseconds on a CPU.
MIN_WORK_FOR_AUTO_GPU = 2**33


class Device(NamedTuple):
    """An array namespace and one of its devices."""

    xp: Namespace
    device: Any  # the namespace's own device object
    name: str  # "cpu", "cuda:0", or another library's name for its device
    gpu: Gpu | None = None  # set if the computation uses CuPy

    def activate(self) -> AbstractContextManager[Any]:
        """Make this the current device. CuPy computes on its current device, regardless of where the arrays are."""
        return nullcontext() if self.gpu is None else self.gpu.activate()


HOST = Device(numpy_namespace, "cpu", "cpu")


def get_array_device(array: Array) -> Device:
    """Return the namespace and device of `array`."""
    if compat.is_numpy_array(array):
        return HOST
    device = compat.device(array)
    gpu_index = array_api.get_cuda_index(array)
    in_host_memory = array.__dlpack_device__()[0] == array_api.DLPACK_CPU
    name = f"cuda:{gpu_index}" if gpu_index is not None else "cpu" if in_host_memory else str(device)
    return Device(compat.array_namespace(array), device, name)


def validate_device(device: Any) -> str | None:
    """Return the `device` parameter unchanged, or raise `ValueError` if it is invalid."""
    if device is not None and not (isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:\d+)?", device)):
        raise ValueError(f"device must be None, 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    return device


def find_input_gpu(X: Array, device: str | None) -> Gpu | None:
    """Return the GPU that holds dense `X`, if it is usable and `device` selects no other device; otherwise None."""
    gpu_index = None if get_stored_values(X) is not X else array_api.get_cuda_index(X)
    if gpu_index is None or device not in (None, "auto", "cuda", f"cuda:{gpu_index}"):
        return None
    try:
        return find_gpu(gpu_index)
    except NoGpuError:
        return None


def select_device(X: Array, device: str | None, n_centers: int, on_fallback: Callable[[str], None]) -> Device:
    """Select the device for computing on `X`. If `device` cannot be used, call `on_fallback` with the reason."""
    if validate_device(device) == "cpu":
        return HOST
    values = get_stored_values(X)
    if array_api.is_on_host(values):
        # PyTorch and JAX host arrays are viewed as NumPy arrays, so that they can use the CPU kernels.
        input_device = HOST
        input_gpu_index = None
    else:
        input_device = get_array_device(values)
        input_gpu_index = array_api.get_cuda_index(values)
    is_gpu_faster = (
        device == "auto"
        and input_device is HOST
        and values is X
        and X.shape[0] * X.shape[1] * n_centers >= MIN_WORK_FOR_AUTO_GPU
    )
    if device in (None, "auto") and input_gpu_index is None and not is_gpu_faster:
        return input_device
    gpu_index = int(device.removeprefix("cuda:")) if device and ":" in device else input_gpu_index
    try:
        gpu = find_gpu(gpu_index)
    except NoGpuError as reason:
        if input_gpu_index is not None and gpu_index == input_gpu_index:
            on_fallback(f"Running on {input_device.name} without xpmeans' kernels, which is slower: {reason}")
            return input_device
        on_fallback(f"device={device!r} is not usable, so this call runs on the CPU: {reason}")
        return HOST
    return Device(gpu.xp, gpu.device, f"cuda:{gpu.index}", gpu)
