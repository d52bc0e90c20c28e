"""Loading of array-likes into memory: Dask collections, xarray objects, array stores and netCDF variables."""

import math
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.dataframes import is_int128, is_lazy_frame
from xpmeans._validation.row_lists import try_stack_rows

MAX_LOAD_BYTES = 2**32  # the largest stored or lazy array that is loaded for a function that cannot stream it
STREAMING_HINT = " KMeans (Euclidean or cosine, without size limits), MiniBatchKMeans and choose_k can stream it."


def is_dask_collection(value: Any) -> bool:
    """Return whether `value` has a Dask graph. Every xarray object has the method, but it may return None."""
    return hasattr(type(value), "__dask_graph__") and (not is_xarray(value) or bool(value.chunks))


def is_xarray(value: Any) -> bool:
    """Return whether `value` is an xarray `DataArray`, `Variable` or `Dataset`."""
    return hasattr(type(value), "chunksizes")


def unwrap_dask_collection(value: Any) -> Any:
    """Return the Dask array inside an xarray object, and any other Dask collection unchanged."""
    return value.data if is_xarray(value) else value


def get_storage(value: Any) -> Any:
    """Return the dataset of an h5py view, such as the result of `astype`, and any other `value` unchanged."""
    return getattr(value, "_dset", value) if type(value).__module__.startswith("h5py") else value


def is_stored_or_lazy(value: Any) -> bool:
    """Return whether `value` is a chunked array whose values are on disk or not yet computed."""
    storage = get_storage(value)
    # Query the type first: Zarr's `chunks` raises `NotImplementedError` for a rectilinear chunk grid.
    is_chunked = hasattr(type(storage), "chunks") or hasattr(storage, "chunks")
    is_array = is_chunked and hasattr(value, "shape") and isinstance(getattr(value, "dtype", None), np.dtype)
    return is_array and not (is_xarray(value) and value._in_memory)


def is_netcdf_variable(value: Any) -> bool:
    """Return whether `value` is a variable of the netCDF4 library, which masks its fill values when it is read."""
    return hasattr(type(value), "chunking")


def has_external_data(value: Any) -> bool:
    """Return whether the values of `value` are in a file, a store or a Dask graph."""
    return is_netcdf_variable(value) or is_dask_collection(value) or is_stored_or_lazy(value)


def count_unloaded_bytes(value: Any) -> float:
    """Return the size of a stored or lazy array, and 0 for any other `value`."""
    if not is_stored_or_lazy(value):
        return 0
    if any(map(math.isnan, value.shape)) and hasattr(value, "compute_chunk_sizes"):
        value = value.copy().compute_chunk_sizes()  # one block at a time, without loading the whole array
    return math.prod(map(float, value.shape)) * value.dtype.itemsize


def check_loadable(value: Any, name: str, n_bytes: float = 0) -> None:
    """Raise `ValueError` if `value` is a lazy frame, or is stored or lazy and larger than `MAX_LOAD_BYTES`.

    `n_bytes` is the size of a `value` that is not an array.
    """
    if is_lazy_frame(value):
        raise ValueError(f"{name} is a lazy frame; pass {name}.collect().")
    if (n_bytes := n_bytes or count_unloaded_bytes(value)) > MAX_LOAD_BYTES:
        load_expression = f"{name}.compute()" if hasattr(value, "compute") else f"{name}[...]"
        hint = STREAMING_HINT if name == "X" else ""
        raise ValueError(
            f"{name} would have to be loaded whole, and has {n_bytes / 1e9:.1f} GB. If that fits in memory, pass "
            f"{load_expression}.{hint}"
        )


def is_masked_sequence(value: Any) -> bool:
    """Return whether `value` is a list or tuple of the rows of a masked array."""
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], np.ma.MaskedArray)


def fill_mask_with_nan(array: Array) -> Array:
    """Return a NumPy array with NaN for the masked entries of `array`. Integers become float64."""
    return np.ma.filled(array.astype(np.float64) if array.dtype.kind in "biu" else array, np.nan)


def load_array(value: Any) -> Array:
    """Return the array-like `value` as a NumPy array, or as a masked array if it has masked entries.

    `np.asarray` would drop the mask, and expose the fill values as data.
    """
    if type(value) is np.ndarray:
        return value
    if is_masked_sequence(value):
        value = np.ma.stack(value)
    elif isinstance(value, list | tuple):
        matrix = try_stack_rows(value)
        return np.asarray(value) if matrix is None else matrix
    elif is_dask_collection(value):
        value = unwrap_dask_collection(value).compute()  # `__array__` drops the mask
        value = to_numpy(value) if is_cupy_array(value) else value
    elif hasattr(type(value), "to_list") and is_int128(getattr(value, "dtype", None)):
        value = np.array(value.to_list(), object)
    array = np.asanyarray(value)
    return array if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array) else np.asarray(array)
