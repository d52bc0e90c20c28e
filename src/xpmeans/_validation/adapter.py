"""The input adapter: the one place that converts any supported input to a matrix. Call it once for each argument."""

import os
from typing import Any

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._validation.arrays import check_matrix
from xpmeans._validation.dataframes import (
    convert_dask_dataframe,
    convert_dataframe,
    estimate_dataframe_bytes,
    get_dataframe_library,
    is_dask_dataframe,
    should_stay_sparse,
)
from xpmeans._validation.loading import check_loadable, get_storage, is_dask_collection, is_netcdf_variable
from xpmeans._validation.sources.files import SHARD_SUFFIXES
from xpmeans._validation.sources.netcdf import NetcdfStore
from xpmeans._validation.sources.stores import StoreSource, is_array_store


def adapt_matrix(X: Any, name: str = "X", *, sharded: bool = False) -> Array:
    """Convert an array, sparse matrix, nested list or data frame to a non-empty numeric matrix.

    Returns a dense array or a `SparseView`. With `sharded`, a Dask collection or an array store is not loaded, and the
    result is a `ShardedMatrix`. `name` is the argument's name in error messages. Values are not checked for finiteness.
    """
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.char in "fd":  # fast path for the common case
        return X
    library = get_dataframe_library(X)
    if library == "dask" and sharded:
        return _build_dask_source(convert_dask_dataframe(X, name))
    if library == "dask":
        convert_dataframe(X._meta_nonempty, name)  # reject invalid dtypes before computing anything
        X = load_into_memory(X, name)
    if library == "pandas" and should_stay_sparse(X):
        return check_matrix(X.sparse.to_coo(), name, sparse=True)
    if library is not None:
        return check_matrix(convert_dataframe(X, name), name)
    _check_container(X, name)
    if is_netcdf_variable(X):
        X = NetcdfStore(X)
    if sharded and type(X) is not np.ndarray:
        if is_dask_collection(X):
            return _build_dask_source(X)
        if is_array_store(X):
            return StoreSource(X)
    return check_matrix(X, name, sparse=True)


def load_into_memory(X: Any, name: str = "X") -> Any:
    """Return a Dask data frame as a pandas one, and other input unchanged. Raises if `X` is too large to load."""
    if is_dask_dataframe(X):
        check_loadable(X, name, estimate_dataframe_bytes(X))
        return X.compute()
    check_loadable(X, name)
    return X


def _build_dask_source(X: Any) -> Array:
    from xpmeans._validation.sources.dask_arrays import DaskSource  # Dask is an optional dependency

    return DaskSource(X)


def _check_container(X: Any, name: str) -> None:
    """Raise `ValueError` for a path, a group of arrays (HDF5, Zarr, netCDF, xarray), or a closed HDF5 file."""
    if isinstance(X, os.PathLike) or (isinstance(X, str) and X.endswith(SHARD_SUFFIXES)):
        raise ValueError(f"{name} is a path; pass xpmeans.open_shards({os.fspath(X)!r}) for npy or Parquet files.")
    if hasattr(X, "require_group") or hasattr(type(X), "createVariable") or hasattr(type(X), "data_vars"):
        raise ValueError(f"{name} is a file or a group of arrays; pass one of them, such as {name}['name'].")
    if type(X).__module__.startswith("h5py") and not get_storage(X).id.valid:
        raise ValueError(f"{name} is in an HDF5 file that has been closed.")
