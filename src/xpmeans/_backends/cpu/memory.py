"""Cache-aligned allocation for kernel workspaces."""

import ctypes
import math

import numpy as np

from xpmeans._utils.array_api import Array


def allocate_aligned(shape: tuple[int, ...], dtype: type[np.generic] = np.float32) -> Array:
    """Return an uninitialized array aligned to a cache line: a vector that spans two lines loads at half the rate."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(n_bytes + 64, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # several times as fast as NumPy's attributes
    return np.ndarray(shape, dtype, buffer, -address % 64)
