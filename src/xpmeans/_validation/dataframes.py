"""Detection and conversion of pandas, Polars and Dask data frames.

narwhals identifies the library. It is imported on the first data frame, so array input never loads it. Values are read
with the library's own `to_numpy`: narwhals' takes no `dtype` or `na_value`, and it rejects duplicate column names.
"""

import math
from numbers import Number
from typing import Any, Literal

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._validation.vector_columns import get_vector_length, is_vector_column

type DataFrameLibrary = Literal["pandas", "polars", "dask"]

NUMERIC_KINDS = "biufc"  # values of `np.dtype.kind`
MAX_DENSIFIED_VALUES = 2**24  # a larger data frame of sparse columns becomes a sparse matrix
_TEMPORAL_PREFIXES = ("date", "time", "duration", "period")
_LIBRARY_BY_TYPE: dict[type, DataFrameLibrary | None] = {}


def get_dataframe_library(X: Any) -> DataFrameLibrary | None:
    """Return the library of the data frame `X`, or None for other input. "pandas" includes Modin and cuDF.

    Polars lazy frames and Arrow tables give None.
    """
    # Query the type: on an instance these attributes are computed, and a column can shadow any name.
    input_type = type(X)
    if not (hasattr(input_type, "columns") and hasattr(input_type, "dtypes")):
        return None
    if input_type not in _LIBRARY_BY_TYPE:
        _LIBRARY_BY_TYPE[input_type] = _detect_library(X)
    return _LIBRARY_BY_TYPE[input_type]


def _detect_library(X: Any) -> DataFrameLibrary | None:
    from narwhals import dependencies

    if dependencies.is_pandas_like_dataframe(X):
        return "pandas"
    if dependencies.is_polars_dataframe(X):
        return "polars"
    return "dask" if dependencies.is_dask_dataframe(X) else None


def is_dataframe(X: Any) -> bool:
    """Return whether `X` is a pandas, Polars or Dask data frame."""
    return get_dataframe_library(X) is not None


def is_dask_dataframe(X: Any) -> bool:
    """Return whether `X` is a Dask data frame."""
    return get_dataframe_library(X) == "dask"


def is_lazy_frame(X: Any) -> bool:
    """Return whether `X` is a query that has no shape until `collect` is called, such as a Polars `LazyFrame`."""
    return hasattr(type(X), "collect_schema") and not hasattr(X, "shape")


def get_schema_source(X: Any) -> Any:
    """Return an object with the columns of `X` that needs no computation.

    That is a Dask frame's empty pandas frame, a placeholder for a column of vectors, and otherwise `X`.
    """
    if is_vector_column(X):
        return np.empty((1, get_vector_length(X)))
    return X._meta if is_dask_dataframe(X) else X


def estimate_dataframe_bytes(frame: Any) -> int:
    """Return the approximate size of a pandas or Dask data frame in memory."""
    return len(frame) * sum(getattr(dtype, "itemsize", 8) for dtype in frame.dtypes)


def check_column_dtype(column: Any, dtype: Any, name: str) -> None:
    """Raise `ValueError` if `dtype`, that of `column` in the argument `name`, is temporal.

    Temporal values would be converted silently, to counts of a unit that the user did not choose.
    """
    if _is_native_numeric(dtype):
        return
    value_dtype = getattr(getattr(dtype, "categories", None), "dtype", _get_dense_dtype(dtype))
    if str(value_dtype).lower().startswith(_TEMPORAL_PREFIXES):
        raise ValueError(f"Column {column!r} of {name} has dtype {dtype}; convert it to a numeric dtype or drop it.")


def is_int128(dtype: Any) -> bool:
    """Return whether `dtype` is, or contains, a 128-bit integer type of Polars, which has no NumPy equivalent."""
    return hasattr(dtype, "is_integer") and "Int128" in str(dtype)


def is_sparse_dtype(dtype: Any) -> bool:
    """Return whether `dtype` is a `SparseDtype` of pandas."""
    return hasattr(dtype, "fill_value")


def _get_dense_dtype(dtype: Any) -> Any:
    """Return the dtype of the values of a sparse `dtype`, and any other `dtype` unchanged."""
    return dtype.subtype if is_sparse_dtype(dtype) else dtype


def should_stay_sparse(frame: Any) -> bool:
    """Return whether `frame` is too large to densify, and all its columns are sparse numbers with fill value 0."""
    return math.prod(frame.shape) > MAX_DENSIFIED_VALUES and all(
        is_sparse_dtype(dtype)
        and dtype.subtype.kind in NUMERIC_KINDS
        and isinstance(dtype.fill_value, Number | np.bool_)
        and dtype.fill_value == 0
        for dtype in frame.dtypes
    )


def _is_native_numeric(dtype: Any) -> bool:
    """Return whether `dtype` is a numeric dtype of NumPy or Polars. pandas' extension dtypes are not."""
    if isinstance(dtype, np.dtype):
        return dtype.kind in NUMERIC_KINDS
    return hasattr(dtype, "is_numeric") and dtype.is_numeric()


def convert_dataframe(frame: Any, name: str) -> Array:
    """Return the values of a pandas or Polars data frame as a numeric NumPy matrix, with NaN for missing values.

    Raises `ValueError` that names the first column that is not numeric. `name` is the argument's name in messages.
    """
    is_pandas = get_dataframe_library(frame) == "pandas"
    column_dtypes = frame.dtypes.tolist() if is_pandas else frame.dtypes
    dtypes = set(column_dtypes)
    all_native = all(map(_is_native_numeric, dtypes))
    if not all_native:
        for column, dtype in zip(frame.columns, column_dtypes, strict=True):
            check_column_dtype(column, dtype, name)
    if 0 in frame.shape:
        return np.empty(frame.shape)
    try:
        values = _convert_pandas(frame, dtypes, all_native=all_native) if is_pandas else _convert_polars(frame, dtypes)
        return values if values.dtype.kind in NUMERIC_KINDS else values.astype(np.float64)
    except (TypeError, ValueError) as error:
        for column in frame.columns:
            try:
                np.asarray(frame[column], dtype=np.float64).reshape(len(frame))
            except (TypeError, ValueError) as cause:
                message = f"Column {column!r} of {name} is not numeric ({cause}); encode or drop it."
                if is_vector_column(frame[column]):
                    message = f"Column {column!r} of {name} holds vectors; pass {name}[{column!r}] to cluster them."
                raise ValueError(message) from error
        raise


def _convert_pandas(frame: Any, dtypes: set[Any], *, all_native: bool) -> Array:
    """Convert with an explicit dtype: pandas returns objects for nullable columns, and for booleans with numbers."""
    if all_native:
        return frame.to_numpy(np.result_type(*dtypes))
    all_float32 = {str(_get_dense_dtype(dtype)).lower() for dtype in dtypes} == {"float32"}
    return frame.to_numpy(np.float32 if all_float32 else np.float64, na_value=np.nan)


def _convert_polars(frame: Any, dtypes: set[Any]) -> Array:
    """Convert a Polars data frame. 128-bit integers become float64."""
    casts = {dtype: float for dtype in dtypes if is_int128(dtype) and dtype.is_integer()}
    return (frame.cast(casts) if casts else frame).to_numpy()


def convert_dask_dataframe(frame: Any, name: str) -> Array:
    """Return a lazy Dask array of the values of a Dask data frame. Invalid column dtypes raise immediately."""
    meta = convert_dataframe(frame._meta_nonempty, name)[:0]
    return frame.map_partitions(convert_dataframe, name, meta=meta)


def build_dataframe_like(template: Any, columns: list[Array]) -> Any:
    """Return the NumPy `columns` as a data frame with the type and column names of `template` (pandas or Polars)."""
    is_pandas = get_dataframe_library(template) == "pandas"

    def convert_column(column: Array) -> Any:
        # Lists let the library infer the dtype. pandas would infer float for integers with a None, and lose digits.
        keep_array = column.dtype.kind != "O" or (is_pandas and None in column.tolist())
        return column if keep_array else column.tolist()

    named_columns = dict(zip(template.columns, map(convert_column, columns), strict=True))
    return type(template)(named_columns) if is_pandas else type(template)(named_columns, strict=False)
