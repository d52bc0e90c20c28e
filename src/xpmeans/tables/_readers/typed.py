"""Readers for sources with typed columns: data frames, arrays, Parquet and npy."""

import io
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from xpmeans._encoding.labels import is_missing
from xpmeans._utils.array_api import to_numpy
from xpmeans._validation.arrays import is_device_array
from xpmeans._validation.dataframes import is_dask_dataframe
from xpmeans._validation.loading import has_external_data, is_masked_sequence, is_stored_or_lazy, load_array
from xpmeans._validation.sources.npy import NPY_SIGNATURE
from xpmeans._validation.vector_columns import is_vector_column
from xpmeans.tables._readers.pandas_index import split_index
from xpmeans.tables._readers.table import Table, check_shape_limits


def is_parquet(content: bytes) -> bool:
    """Return whether `content` starts with the Parquet signature, and not with a CSV header that begins "PAR1"."""
    return content.startswith(b"PAR1") and not content[4:5].isalnum() and content[4:5] not in b",;\t"


def is_npy(content: bytes) -> bool:
    """Return whether `content` starts with the npy signature."""
    return content.startswith(NPY_SIGNATURE)


def read_parquet(source_name: str, content: bytes) -> Table:
    """Read a `Table` from the bytes of a Parquet file."""
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
        check_shape_limits(source_name, file.metadata.num_rows, len(file.schema_arrow))
        return convert_parquet_table(source_name, file.read())
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source_name} cannot be read as Parquet: {error}") from error


def convert_parquet_table(source_name: str, arrow_table: pa.Table) -> Table:
    """Convert an Arrow table that was read from Parquet to a `Table`, through pandas if its types require that."""
    if requires_pandas(arrow_table.schema):
        return convert_to_table(source_name, arrow_table.to_pandas())
    return _convert_arrow_table(source_name, arrow_table)


def requires_pandas(schema: pa.Schema) -> bool:
    """Return whether `schema` has pandas periods or intervals, which Arrow alone reads as plain numbers."""
    serialized_schema = schema.serialize().to_pybytes()
    return b"pandas.period" in serialized_schema or b"pandas.interval" in serialized_schema


def read_npy(source_name: str, content: bytes) -> Table:
    """Read a `Table` from the bytes of an npy file. Pickled objects raise `ValueError`."""
    try:
        array = np.load(io.BytesIO(content), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise ValueError(f"{source_name} cannot be read as an array of numbers or strings: {error}.") from error
    return convert_to_table(source_name, array)


def convert_to_table(source_name: str, source: Any) -> Table:
    """Convert a data frame, series, mapping of columns, array or sequence of rows to a `Table`."""
    if hasattr(source, "collect") and hasattr(source, "collect_schema"):  # a lazy data frame
        source = source.collect()
    if is_dask_dataframe(source):
        source = source.compute()
    if _is_data_array(source):  # its Arrow export has a row for each element
        return _convert_data_array(source_name, source)
    if isinstance(source, pa.Array | pa.ChunkedArray) and is_vector_column(source):
        source = pa.table({"vector": source})
    if hasattr(source, "to_frame"):
        source = source.to_frame()
    if hasattr(source, "iloc"):
        return _convert_pandas_frame(source_name, source)
    if hasattr(source, "__arrow_c_stream__"):
        try:
            return _convert_arrow_table(source_name, pa.table(source))
        except pa.ArrowException as error:
            raise ValueError(
                f"A column of {source_name} has a type that Arrow does not support ({error}); cast or drop it."
            ) from error
    if isinstance(source, Mapping):
        return _build_table(
            source_name, list(source), [_copy_column(_load_array(values)) for values in source.values()]
        )
    if hasattr(source, "nnz"):
        raise ValueError("A sparse matrix is not a table; pass it to KMeans or choose_k.")
    return _convert_array(source_name, source)


def _convert_pandas_frame(source_name: str, frame: Any) -> Table:
    """Convert column by column, because pandas' Arrow export raises on mixed types and duplicate names."""
    check_shape_limits(source_name, *frame.shape)
    names = _flatten_names(frame.columns)
    table = _build_table(source_name, names, [convert_column(series) for _, series in frame.items()])
    table.index = _convert_pandas_index(source_name, frame.index)
    table.frame_view = frame.copy(deep=False)
    return table


def _convert_pandas_index(source_name: str, index: Any) -> Table | None:
    """Return the levels of `index` as a `Table`, or None for unnamed integers, which only number the rows."""
    if all(name is None for name in index.names) and index.dtype.kind in "iu":
        return None
    return convert_to_table(source_name, index.to_frame(index=False).rename(columns={0: "index"}))


def _is_data_array(source: Any) -> bool:
    """Return whether `source` is an xarray `DataArray`, without importing xarray."""
    return isinstance(source, getattr(sys.modules.get("xarray"), "DataArray", ()))


def _convert_data_array(source_name: str, array: Any) -> Table:
    """Convert a 1-D or 2-D xarray `DataArray`. The coordinates of its dimensions are the index and the column names."""
    table = _convert_array(source_name, array)
    row_index, *column_indexes = map(array.indexes.get, array.dims)
    if row_index is not None:
        table.index = _convert_pandas_index(source_name, row_index)
    if array.ndim == 1 and array.name is not None and not array.dtype.names:
        table.header_values = [array.name]
    elif array.ndim == 2 and column_indexes[0] is not None:
        table.header_values = _flatten_names(column_indexes[0])
    return table


def _flatten_names(columns: Any) -> list[Any]:
    """Return the labels of a pandas column index, with the levels of a `MultiIndex` joined by spaces."""
    return [" ".join(map(str, name)) if isinstance(name, tuple) else name for name in columns]


def _load_array(source: Any) -> Any:
    """Return a stored or lazy array, or a list of masked rows, as a NumPy array. Return other input unchanged."""
    is_masked_matrix = is_masked_sequence(source) and source[0].ndim == 1
    return load_array(source) if is_masked_matrix or has_external_data(source) or _is_data_array(source) else source


def _convert_array(source_name: str, source: Any) -> Table:
    """Convert a 1-D, 2-D or structured array on any device, or a sequence of rows, to a `Table`."""
    if is_stored_or_lazy(source) and len(source.shape) == 2:
        check_shape_limits(source_name, *source.shape)  # before it is loaded
    array = _load_array(source)
    if is_device_array(array):
        array = to_numpy(array)
    if not isinstance(array, np.ndarray):
        array = np.array(array, None if hasattr(array, "__array__") else object)
    if isinstance(array, np.matrix):
        array = np.asarray(array)
    if (names := array.dtype.names) and array.ndim == 1:
        return _build_table(source_name, names, [_copy_column(array[name]) for name in names])
    is_ragged = array.ndim == 1 and array.dtype == object and any(map(np.ndim, array[:100]))
    if array.ndim not in (1, 2) or is_ragged:
        actual = f"has shape {array.shape}" if array.ndim else f"is a {type(source).__name__}"
        raise ValueError(f"Expected a path, a data frame or rows of equal length, but {source_name} {actual}.")
    if array.ndim == 1:
        array = array[:, None]
    check_shape_limits(source_name, *array.shape)
    return _build_table(source_name, None, [_copy_column(values) for values in array.T])


def _convert_arrow_table(source_name: str, arrow_table: pa.Table) -> Table:
    """Wrap the columns of an Arrow table in a `Table`, without a copy. A stored pandas index is not data."""
    check_shape_limits(source_name, *arrow_table.shape)
    arrow_table, levels = split_index(arrow_table)
    table = _build_table(source_name, arrow_table.column_names, arrow_table.columns)
    if levels:
        table.index = _build_table(source_name, list(levels), list(levels.values()))
    return table


def _build_table(source_name: str, header_values: Any, columns: list[pa.ChunkedArray]) -> Table:
    """Return a `Table` whose rows are all data. Raise `ValueError` if `columns` is empty or their lengths differ."""
    if not columns:
        raise ValueError(f"{source_name} has no columns.")
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"The columns of {source_name} differ in length.")
    return Table(source_name, columns, header_values, np.arange(len(columns[0])))


def _copy_column(values: Any) -> pa.ChunkedArray:
    """Return `convert_column(values)` in its own memory, because the caller may modify `values` later."""
    is_shared = values.flags.c_contiguous if isinstance(values, np.ndarray) else hasattr(values, "iloc")
    return convert_column(values.copy() if is_shared else values)


def convert_column(values: Any) -> pa.ChunkedArray:
    """Convert a 1-D array, series or sequence to Arrow, with null for missing values.

    Values of mixed types, or of a type that Arrow does not support, become strings.
    """
    dtype = getattr(values, "dtype", None)
    if hasattr(dtype, "fill_value"):  # a sparse pandas column, which Arrow rejects
        values = np.asarray(values)
        dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        if hasattr(values, "iloc"):
            values = values.to_numpy()
        if dtype.itemsize > 8 or not dtype.isnative:
            values = values.astype(np.float64 if dtype.itemsize > 8 else dtype.newbyteorder("="))
        if type(values) is np.ndarray and values.ndim == 1 and not np.isnan(values.min(initial=0)):
            return pa.chunked_array([pa.array(values)])  # Arrow's own NaN check takes several times as long
    elif str(getattr(getattr(dtype, "categories", None), "dtype", dtype)).startswith(("period", "interval")):
        values = values.astype(str).where(values.notna())
    try:
        cells = pa.array(values.astype(str) if getattr(dtype, "kind", "") == "S" else values, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError:
        strings = [None if value is None or is_missing(value) else str(value) for value in values]
        cells = pa.array(strings, pa.large_string())
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
