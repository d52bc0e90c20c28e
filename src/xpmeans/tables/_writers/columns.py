"""Helpers shared by the writers: the label column, the header row, and cells formatted as text."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range
from xpmeans.tables._parsing.categories import decode_column
from xpmeans.tables._parsing.cell_formats import normalize_text
from xpmeans.tables._readers import Table
from xpmeans.tables._readers.pandas_index import GENERATED_NAME_REGEX
from xpmeans.tables._readers.table import generate_name_candidates

CELLS_PER_CHUNK = 2**19


def get_label_column_name(table: Table) -> str:
    """Return the first of "cluster", "cluster_2", ... that is not a column of `table`."""
    existing_names = set(map(normalize_text, table.column_names))
    return next(name for name in generate_name_candidates("cluster") if name not in existing_names)


def build_label_name_notes(table: Table) -> list[str]:
    """Return a note if the label column cannot be named "cluster", and otherwise an empty list."""
    name = get_label_column_name(table)
    if name == "cluster":
        return []
    return [f"A column 'cluster' already exists, so the new labels are written as {name!r}."]


def prepend_index_columns(table: Table) -> Table:
    """Return `table` with its data frame index, if it has one, as the leading columns.

    An unnamed index is written as "index", or omitted if it holds integers, which only number the rows.
    """
    if (index := table.index) is None:
        return table
    names = ["index" if GENERATED_NAME_REGEX.fullmatch(name) else name for name in index.column_names]
    if names == ["index"] != index.column_names and pa.types.is_integer(index.raw_columns[0].type):
        return table
    names = replace(index, header_values=names).column_names  # unique
    return replace(
        table,
        raw_columns=[*index.raw_columns, *table.raw_columns],
        header_values=[*names, *table.column_names],
        decimal_separators={},
    )


def build_label_cells(table: Table, labels: Array) -> pa.Array:
    """Return the label column as text: the name in the header row, the labels in the data rows, and null elsewhere."""
    texts = pa.array([*map(str, range(-1, labels.max() + 1)), get_label_column_name(table), None], pa.large_string())
    indices = np.full(len(table.raw_columns[0]), len(texts) - 1)
    indices[table.data_row_indices] = labels + 1
    if table.header_row_index is not None:
        indices[table.header_row_index] = len(texts) - 2
    return texts.take(indices)


def build_header_row(table: Table) -> list[str]:
    """Return the output's column names: those of `table`, then that of the label column."""
    names = table.column_names if table.header_values is None else map(str, table.header_values)
    return [*names, get_label_column_name(table)]


def split_into_chunks(table: Table) -> list[slice]:
    """Split all rows of `table`, including non-data rows, into slices of about `CELLS_PER_CHUNK` cells."""
    return split_range(len(table.raw_columns[0]), 1 + CELLS_PER_CHUNK // len(table.raw_columns))


def format_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert cells to strings.

    Python's `str` is used where Arrow's cast would write a duration without its unit, or a large integral float with
    an exponent.
    """
    with suppress(pa.ArrowException):  # nested types, or bytes
        texts = decode_column(cells).cast(pa.large_string())
        if not (
            pa.types.is_duration(cells.type)
            or (pa.types.is_floating(cells.type) and pc.any(pc.match_substring(texts, "e+")).as_py())
        ):
            return texts
    values = convert_to_list(cells)
    return pa.chunked_array([[None if value is None else str(value) for value in values]], pa.large_string())


def convert_to_list(cells: pa.ChunkedArray) -> list[Any]:
    """Return cells as Python objects, with text for a date or duration outside Python's range, such as year 10000."""
    with suppress(OverflowError, ValueError):
        return cells.to_pylist()
    return list(map(_convert_scalar, decode_column(cells)))


def _convert_scalar(cell: pa.Scalar) -> Any:
    """Return `cell` as a Python object, or as text if it is out of range."""
    with suppress(OverflowError, ValueError):
        return cell.as_py()
    if pa.types.is_duration(cell.type):
        return f"{cell.value} {cell.type.unit}"
    if pa.types.is_nested(cell.type):
        return " ".join(pa.array([cell]).to_string(window=2**30, container_window=2**30).split())
    return cell.cast(pa.string()).as_py()
