"""Operations that the Array API standard lacks: writes that JAX accepts, scatter, and transfers between namespaces."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import array_api_compat as compat
import array_api_compat.numpy as compat_numpy
import numpy as np

type Array = Any
type DType = Any
type Namespace = Any

DLPACK_CPU = 1
DLPACK_CUDA = 2
MAX_UPLOAD_BYTES = 2**25  # per host-to-device copy


def assign_at(array: Array, index: Any, values: Array) -> Array:
    """Return `array` with `array[index] = values`. It is modified in place, unless its library is immutable (JAX)."""
    if compat.is_jax_array(array):
        return array.at[index].set(values)
    array[index] = values
    return array


def scatter(array: Array, indices: Array, values: Array, *, xp: Namespace, axis: int = 0) -> Array:
    """Return a copy of a vector or matrix with `values` at the ascending, non-empty `indices` along `axis`."""
    # The portable path below allocates several index arrays of the length of the axis.
    if isinstance(array, np.ndarray) or compat.is_cupy_array(array):
        array = array.copy()
        array.swapaxes(0, axis)[indices] = values.swapaxes(0, axis)
        return array
    all_indices = xp.arange(array.shape[axis], dtype=indices.dtype, device=compat.device(array))
    value_indices = xp.searchsorted(indices, all_indices) % indices.shape[0]
    is_replaced = xp.take(indices, value_indices) == all_indices
    is_replaced = is_replaced[:, None] if array.ndim == 2 and axis == 0 else is_replaced
    return xp.where(is_replaced, xp.take(values, value_indices, axis=axis), array)


def make_safe_divisor(values: Array, xp: Namespace) -> Array:
    """Return `values` with 1 for each entry that is not positive: a safe divisor where those quotients are unused."""
    return xp.where(values > 0, values, 1)


def deduplicate_sorted(sorted_values: Array, xp: Namespace) -> Array:
    """Return the unique values of a sorted, non-empty vector."""
    tail = sorted_values[1:] if sorted_values.shape[0] > 1 else sorted_values[:0]
    return xp.concat([sorted_values[:1], tail[tail != sorted_values[: tail.shape[0]]]])


def argsort_labels(labels: Array, n_labels: int, xp: Namespace) -> Array:
    """Return the stable argsort of `labels` in [0, n_labels). NumPy radix-sorts 16-bit keys, ten times faster."""
    return xp.argsort(xp.astype(labels, xp.int16) if n_labels < 2**15 else labels, stable=True)


def sum_segments(values: Array | None, segment_ids: Array, n_segments: int, xp: Namespace) -> Array:
    """Return the sum of the integer `values` for each segment, (n_segments,), or the counts if `values` is None.

    Integer sums do not depend on the order of summation.
    """
    if isinstance(segment_ids, np.ndarray):
        return np.bincount(segment_ids, values, n_segments).astype(np.int64)
    order = xp.argsort(segment_ids)
    all_ids = xp.arange(n_segments + 1, dtype=segment_ids.dtype, device=compat.device(segment_ids))
    prefix_sums = xp.searchsorted(xp.take(segment_ids, order), all_ids)
    if values is not None:
        prefix_sums = xp.take(xp.cumulative_sum(xp.take(values, order), include_initial=True), prefix_sums)
    return prefix_sums[1:] - prefix_sums[:n_segments]


def matmul(left: Array, right: Array, xp: Namespace) -> Array:
    """Return `left @ right` at the full precision of the operands, which is not JAX's default on accelerators."""
    return xp.matmul(left, right, **({"precision": "highest"} if compat.is_jax_namespace(xp) else {}))


def to_c_contiguous(array: Array) -> Array:
    """Return a NumPy array in C order, and others unchanged. NumPy's summation order depends on the memory layout."""
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array


def is_on_host(array: Array) -> bool:
    """Return whether `array` is in host memory, where NumPy can view it without a copy."""
    if compat.is_torch_array(array):
        return array.device.type == "cpu"
    if compat.is_jax_array(array):
        return [device.platform for device in array.devices()] == ["cpu"]
    return isinstance(array, np.ndarray)


def get_cuda_index(array: Array) -> int | None:
    """Return the index of the CUDA device that holds `array`, or None if it is not on one."""
    if compat.is_cupy_array(array):
        return array.device.id
    device_type, index = (None, None) if is_on_host(array) else array.__dlpack_device__()
    return index if device_type == DLPACK_CUDA else None


def to_numpy(array: Array) -> Array:
    """Return `array` as a NumPy array: a view if it is in host memory, otherwise a copy."""
    if isinstance(array, np.ndarray | np.generic):
        return array
    if compat.is_cupy_array(array):
        return array.get()
    if compat.is_torch_array(array):
        return array.numpy(force=True)
    if compat.is_jax_array(array):
        return np.asarray(array)
    default_device = compat.array_namespace(array).__array_namespace_info__().default_device()
    return np.from_dlpack(compat.to_device(array, default_device))


def move_array(array: Array, xp: Namespace, device: Any, dtype: DType | None = None) -> Array:
    """Return `array` in the namespace `xp`, on `device` and optionally as `dtype`. It is copied only if necessary."""
    if type(array) is np.ndarray and xp is compat_numpy:
        return array if dtype is None else array.astype(dtype, copy=False)
    changes_namespace = compat.array_namespace(array) is not xp
    if (
        changes_namespace
        and get_cuda_index(array) is not None
        and get_cuda_index(xp.empty(0, device=device)) is not None
    ):
        array = xp.from_dlpack(array)  # shares the memory, and synchronizes the current streams of both libraries
        changes_namespace = False
    if changes_namespace:
        array = _convert_from_numpy(to_numpy(array), xp, device, dtype)
    elif compat.device(array) != device:
        array = _copy_to_device(array, device)
    return array if dtype is None else xp.astype(array, dtype, copy=False)


def _convert_from_numpy(array: Array, xp: Namespace, device: Any, dtype: DType | None) -> Array:
    """Return a NumPy array in the namespace `xp` and on `device`. Large arrays are uploaded in chunks."""
    if compat.is_numpy_namespace(xp):
        return array
    if (
        array.nbytes > MAX_UPLOAD_BYTES
        and len(array) > 1
        and not (compat.is_jax_namespace(xp) or compat.is_torch_namespace(xp))
    ):
        # CuPy stages an upload in a pinned buffer of the same size, and does not free that buffer.
        rows_per_chunk = max(1, MAX_UPLOAD_BYTES // array[0].nbytes)
        result = xp.empty(array.shape, dtype=_convert_from_numpy(array[:1], xp, device, dtype).dtype, device=device)
        for start in range(0, len(array), rows_per_chunk):
            chunk = slice(start, min(start + rows_per_chunk, len(array)))
            result[chunk, ...] = _convert_from_numpy(array[chunk], xp, device, dtype)
        return result
    # Other libraries reject non-native byte orders and negative strides, and PyTorch warns about read-only memory.
    requirements: Any = "CW" if compat.is_torch_namespace(xp) else "C"
    return xp.asarray(np.require(array, array.dtype.newbyteorder("="), requirements), dtype=dtype, device=device)


def _copy_to_device(array: Array, device: Any) -> Array:
    """Copy `array` to another device of its own library."""
    if not compat.is_cupy_array(array):
        return compat.to_device(array, device)
    # CuPy enqueues the copy on the destination's stream, which is not ordered with the source's stream.
    array.device.synchronize()
    copy = compat.to_device(array, device)
    device.synchronize()
    return copy


def activate_array_device(array: Any) -> AbstractContextManager[Any]:
    """Return a context that makes the GPU of a CuPy array current. CuPy computes on the current device."""
    return array.device if compat.is_cupy_array(array) else nullcontext()


def get_widest_float(xp: Namespace, device: Any) -> DType:
    """Return float64, or float32 if `device` lacks float64 (Apple GPUs, and JAX by default)."""
    if compat.is_numpy_namespace(xp) or compat.is_cupy_namespace(xp):
        return xp.float64
    return xp.__array_namespace_info__().dtypes(device=device).get("float64", xp.float32)


@cache
def get_float_limits(xp: Namespace, dtype: DType) -> tuple[float, float]:
    """Return the machine epsilon and the smallest normal number of a floating-point `dtype`."""
    info = xp.finfo(dtype)
    return float(info.eps), float(info.smallest_normal)
