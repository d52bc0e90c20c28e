"""Conversion of a column of equal-length vectors to a matrix. The column's library is never imported here."""

import sys
from typing import Any

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._validation.errors import RowValueError
from xpmeans._validation.row_lists import try_stack_rows

ARROW_LIST_PREFIXES = "list<", "large_list<", "fixed_size_list<", "list_view<", "large_list_view<"


def is_arrow_vector_type(arrow_type: Any) -> bool:
    """Return whether an Arrow type is a list of numbers or booleans, or an extension type stored as one."""
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    return str(arrow_type).startswith(ARROW_LIST_PREFIXES) and is_arrow_number_type(arrow_type.value_type)


def is_arrow_number_type(arrow_type: Any) -> bool:
    """Return whether an Arrow type has an equivalent numeric or boolean NumPy dtype."""
    types = sys.modules["pyarrow"].types
    return types.is_floating(arrow_type) or types.is_integer(arrow_type) or types.is_boolean(arrow_type)


def is_vector_column(value: Any) -> bool:
    """Return whether `value` is an Arrow, Polars or pandas column, or an array of objects, that holds vectors."""
    if type(value).__module__.startswith("pyarrow"):
        return hasattr(value, "null_count") and is_arrow_vector_type(value.type)
    if not (isinstance(value, np.ndarray) or hasattr(type(value), "to_numpy")) or len(value.shape) != 1:
        return False
    dtype = value.dtype
    if hasattr(dtype, "pyarrow_dtype"):
        return is_arrow_vector_type(dtype.pyarrow_dtype)
    if hasattr(dtype, "inner"):  # a list or an array type of Polars
        return not dtype.inner.is_nested()
    return isinstance(dtype, np.dtype) and dtype.kind == "O" and any(map(_is_vector, value))


def get_vector_length(column: Any) -> int:
    """Return the length of the first vector of a non-empty column that has no missing vector."""
    return len(getattr(column, "iloc", column)[0])


def convert_vector_column(column: Any, name: str, length: int | None = None) -> Array:
    """Return a column that satisfies `is_vector_column` as a NumPy matrix, with NaN for null values.

    The result is a view if the values are contiguous and not null. A missing vector, or one whose length differs from
    `length` (by default that of the first), raises `RowValueError` for the argument `name`.
    """
    if not len(column):
        return np.empty((0, length or 0))
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        column = sys.modules["pyarrow"].array(column)
    if hasattr(column, "type") and hasattr(column, "null_count"):
        return _convert_arrow_column(column, name, length)
    if hasattr(column.dtype, "inner"):
        return _convert_polars_column(column, name, length)
    rows = column.tolist()
    if (matrix := try_stack_rows(rows)) is not None and length in (None, matrix.shape[1]):
        return matrix
    _check_lengths(np.array([len(row) if _is_vector(row) else np.nan for row in rows]), name, length)
    return np.array(rows)


def _is_vector(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 1


def _check_lengths(lengths: Array, name: str, expected_length: int | None) -> int:
    """Return the common value of `lengths` (n_rows,), which has NaN for a missing vector."""
    expected = lengths[0] if expected_length is None else expected_length
    if (is_invalid := lengths != expected).any():
        row = int(is_invalid.argmax())
        if np.isnan(lengths[row]):
            raise RowValueError(name, "no vector", (row,), "drop the rows whose vector is missing.")
        problem = f"a vector of length {lengths[row]:.0f}"
        raise RowValueError(name, problem, (row,), f"expected length {expected:.0f}, which every vector must have.")
    return int(expected)


def _convert_arrow_column(column: Any, name: str, length: int | None) -> Array:
    """Convert an Arrow array or chunked array. `flatten` respects the offset of a slice, and `values` does not."""
    chunks = [getattr(chunk, "storage", chunk) for chunk in getattr(column, "chunks", [column]) if len(chunk)]
    if hasattr(chunks[0].type, "list_size") and not column.null_count:
        lengths = np.array([chunks[0].type.list_size])
    else:
        lengths = np.concatenate([chunk.value_lengths().to_numpy(zero_copy_only=False) for chunk in chunks])
    length = _check_lengths(lengths, name, length)
    blocks = []
    for chunk in chunks:
        values = chunk.flatten()
        if values.null_count and not sys.modules["pyarrow"].types.is_floating(values.type):
            values = values.cast("float64", safe=False)
        blocks.append(values.to_numpy(zero_copy_only=False).reshape(len(chunk), length))
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _convert_polars_column(column: Any, name: str, length: int | None) -> Array:
    """Convert a Polars series of lists or arrays."""
    is_list = not hasattr(column.dtype, "size")
    lengths = column.list.len().to_numpy() if is_list else np.array([column.dtype.size])
    lengths = np.where(column.is_null().to_numpy(), np.nan, lengths) if column.null_count() else lengths
    length = _check_lengths(lengths, name, length)
    values = column.explode() if length else column.explode()[:0]
    if "Int128" in str(values.dtype):  # NumPy has no such dtype
        values = values.cast(float)
    return values.to_numpy().reshape(len(column), length)
