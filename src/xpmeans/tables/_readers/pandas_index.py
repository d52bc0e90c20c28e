"""The index that pandas stores in an Arrow table or a Parquet file, as columns or as a range in the metadata."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from xpmeans.tables._parsing.cell_formats import normalize_text
from xpmeans.tables._readers.table import Table

GENERATED_NAME_REGEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def find_index_fields(schema: pa.Schema) -> list[str]:
    """Return the names of the fields that hold index levels, unless they are the only fields."""
    # Selecting columns leaves the metadata unchanged, so it may name fields that are absent.
    levels = _read_metadata(schema).get("index_columns", ())
    names = [level for level in levels if isinstance(level, str) and schema.get_field_index(level) >= 0]
    return names if len(names) < len(schema) else []


def split_index(arrow_table: pa.Table) -> tuple[pa.Table, dict[str, pa.ChunkedArray]]:
    """Return the data columns of `arrow_table`, and its index levels by name."""
    field_names = find_index_fields(arrow_table.schema)
    metadata = _read_metadata(arrow_table.schema)
    # A level that shares its name with a column is stored in a field with a generated name.
    names_by_field = {column.get("field_name"): column.get("name") for column in metadata.get("columns", ())}
    levels = dict[str, pa.ChunkedArray]()
    for field_name in field_names:
        name = str(names_by_field.get(field_name) or field_name)
        levels[field_name if name in levels else name] = arrow_table[field_name]
    for level in metadata.get("index_columns", ()):
        if (values := _parse_range(level, len(arrow_table))) and level.get("name") is not None:
            levels[str(level["name"])] = pa.chunked_array([np.arange(values.start, values.stop, values.step)])
    return arrow_table.drop_columns(field_names) if field_names else arrow_table, levels


def slice_metadata(schema: pa.Schema, rows: slice, n_rows: int) -> dict[bytes, bytes] | None:
    """Return the schema metadata for `rows` of a file of `n_rows`, with a range index narrowed to those rows."""
    if not (metadata := _read_metadata(schema)):
        return schema.metadata
    levels = []
    for level in metadata["index_columns"]:
        if isinstance(level, str):
            levels.append(level)
        elif values := _parse_range(level, n_rows):
            levels.append(level | {"start": values[rows].start, "stop": values[rows].stop})
    return schema.metadata | {b"pandas": json.dumps(metadata | {"index_columns": levels}).encode()}


def move_index_to_columns(table: Table, names: Collection[str]) -> Table:
    """Return `table` with the index levels in the normalized `names` as its last columns. Columns take precedence."""
    if (index := table.index) is None or table.header_values is None:
        return table
    missing_names = set(names).difference(map(normalize_text, table.column_names))
    levels = dict(zip(index.column_names, index.raw_columns, strict=True))
    moved_levels = {name: levels.pop(name) for name in index.column_names if normalize_text(name) in missing_names}
    if not moved_levels:
        return table
    return replace(
        table,
        raw_columns=[*table.raw_columns, *moved_levels.values()],
        header_values=[*table.header_values, *moved_levels],
        index=replace(index, raw_columns=list(levels.values()), header_values=list(levels)) if levels else None,
    )


def _read_metadata(schema: pa.Schema) -> dict[str, Any]:
    """Return the pandas metadata of `schema`, or an empty dict if it is absent or malformed."""
    try:
        metadata = schema.pandas_metadata
        has_valid_columns = all(isinstance(column, dict) for column in metadata["columns"])
        return metadata if isinstance(metadata["index_columns"], list) and has_valid_columns else {}
    except ValueError, TypeError, KeyError:
        return {}


def _parse_range(level: Any, n_rows: int) -> range | None:
    """Return the values of a range index; None for another `level`, or if filtering or appending changed `n_rows`."""
    try:
        values = range(level["start"], level["stop"], level["step"])
    except ValueError, TypeError, KeyError:
        return None
    return values if len(values) == n_rows else None
