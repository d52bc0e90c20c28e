"""Split a table into numeric and categorical columns, which may have missing values."""

from collections.abc import Iterable
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from narwhals.dependencies import is_polars_dataframe

from xpmeans._encoding.labels import EncodedLabels, encode_factorized, encode_labels, factorize_labels, is_missing
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.adapter import load_into_memory
from xpmeans._validation.arrays import check_matrix, is_device_array
from xpmeans._validation.dataframes import check_column_dtype, is_dataframe, is_int128, is_sparse_dtype
from xpmeans._validation.loading import is_masked_sequence, load_array
from xpmeans._validation.vector_columns import is_vector_column

CATEGORICAL_DTYPE_PREFIXES = "cat", "enum", "bool", "string", "large_string"


class Column(NamedTuple):
    """One column of a table, as NumPy arrays."""

    name: Any  # the column index, if the table has no names
    values: Array  # numbers with NaN for missing values, or objects with None
    has_categorical_dtype: bool
    value_indices: Array | None = None  # if not None, the column is `values[value_indices]`

    @property
    def n_rows(self) -> int:
        return len(self.values if self.value_indices is None else self.value_indices)

    @property
    def is_numeric(self) -> bool:
        """Whether the dtype is numeric, or every non-missing object is a real number other than a bool."""
        if self.has_categorical_dtype or self.values.dtype.kind != "O":
            return not self.has_categorical_dtype
        value_types = set(map(type, self.values.tolist())) - {type(None)}
        return all(issubclass(value_type, Real | Decimal) for value_type in value_types) and bool not in value_types

    def to_float(self) -> Array:
        """Return the column as float64, with NaN for missing values. Raise `ValueError` for text or infinity."""
        try:
            values = np.asarray(self.values, np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Column {self.name!r} of X is not numeric ({error}); add it to categorical.") from error
        values = values if self.value_indices is None else values.take(self.value_indices)
        if np.isinf(values).any():
            raise ValueError(f"X has infinity at row {np.isinf(values).argmax()}, column {self.name!r}.")
        return values

    def encode_categories(self) -> EncodedLabels:
        """Encode the column as integer codes. Missing values form the category None."""
        values = self.values
        if values.dtype.kind == "f" and np.isnan(values).any():
            values = np.where(np.isnan(values), np.array(None), values)
        description = f"Column {self.name!r} of X"
        if self.value_indices is None:
            return encode_labels(values, description)
        return encode_factorized(values, self.value_indices, description)


def split_into_columns(X: Any) -> list[Column]:
    """Validate a data frame, a dense array or a nested list, and split it into columns."""
    if hasattr(type(X), "nnz"):
        raise ValueError("MixedKMeans does not support sparse X; pass a data frame or a dense array, or use KMeans.")
    X = load_into_memory(X)
    if is_dataframe(X):
        _check_shape(X.shape)
        if is_polars_dataframe(X):
            return [_convert_series(series.name, series, is_polars=True) for series in X.get_columns()]
        return [_convert_series(name, series, is_polars=False) for name, series in X.items()]
    if is_vector_column(X):
        X = check_matrix(X)
    if is_device_array(X):
        X = to_numpy(check_matrix(X))
    # Without dtype=object, NumPy converts the numbers in a list to strings if the list also has strings.
    table = load_array(X) if hasattr(X, "__array__") or is_masked_sequence(X) else np.asarray(X, object)
    is_categorical = table.dtype.kind in "bSUT"
    if isinstance(table, np.ma.MaskedArray):
        table = np.where(np.ma.getmaskarray(table), np.nan if table.dtype.kind == "f" else np.array(None), table.data)
    if table.dtype.kind in "OSUT":
        _check_shape(table.shape)
    else:
        check_matrix(table)
    return [_convert_array(j, table[:, j], is_categorical=is_categorical) for j in range(table.shape[1])]


def resolve_categorical_mask(columns: list[Column], categorical: Any) -> list[bool]:
    """Convert the `categorical` parameter ("auto", a mask, or column names or indices) to a mask over `columns`."""
    if isinstance(categorical, str) and categorical == "auto":
        return [not column.is_numeric for column in columns]
    is_collection = isinstance(categorical, Iterable) and not isinstance(categorical, str)
    items = list(categorical) if is_collection else [categorical]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != len(columns):
            raise ValueError(f"categorical is a mask of length {len(items)}, but X has {len(columns)} columns.")
        return [bool(item) for item in items]
    column_names = [column.name for column in columns]
    mask = [False] * len(columns)
    for item in items:
        if item in column_names:
            mask[column_names.index(item)] = True
        elif isinstance(item, Integral) and -len(columns) <= int(item) < len(columns):
            mask[int(item)] = True
        else:
            raise ValueError(f"categorical has {item!r}, which is neither the name nor the index of a column of X.")
    return mask


def _check_shape(shape: tuple[int, ...]) -> None:
    """Raise `ValueError` unless `shape` is that of a non-empty matrix."""
    check_matrix(np.broadcast_to(0.0, shape))


def _convert_series(name: Any, series: Any, *, is_polars: bool) -> Column:
    """Convert a pandas or Polars series to a `Column`."""
    series = series.sparse.to_dense() if is_sparse_dtype(series.dtype) else series
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc":
        return _convert_array(name, series.to_numpy(), is_categorical=dtype.kind == "b")
    check_column_dtype(name, dtype, "X")
    is_categorical = str(dtype).lower().startswith(CATEGORICAL_DTYPE_PREFIXES) or str(dtype) == "str"
    if is_polars:
        # With nulls, `np.asarray` would convert integers to floats.
        needs_objects = series.has_nulls() or is_int128(dtype)
        array = np.fromiter(series.to_list(), object, len(series)) if needs_objects else np.asarray(series)
        return _convert_array(name, array, is_categorical=is_categorical)
    values, value_indices = (is_categorical and factorize_labels(series)) or (series, None)
    return Column(name, values.to_numpy(object, na_value=None), is_categorical, value_indices)


def _convert_array(name: Any, values: Array, *, is_categorical: bool) -> Column:
    """Convert a NumPy vector to a `Column`. Missing objects become None."""
    if values.ndim != 1:
        raise ValueError(f"Column {name!r} of X has several values per row; unnest or drop it.")
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: column {name!r} of X has dtype {values.dtype}.")
    if values.dtype.kind == "O":
        values = np.fromiter((None if is_missing(value) else value for value in values), object, len(values))
    return Column(name, values, is_categorical)
