"""Finding the column that identifies the rows, and reading the cells of a few rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xpmeans._utils.array_api import Array
from xpmeans.tables._parsing.categories import cast_to_string
from xpmeans.tables._preprocessing.fields import Field, MissingValueCodes
from xpmeans.tables._preprocessing.parsed_source import ParsedSource
from xpmeans.tables._readers import Table
from xpmeans.tables._readers.table import select_rows

INSPECTED_ROWS = 500
MIN_BLOCKS = 5
MIN_PRESENT_FRACTION = 0.5
MIN_DISTINCT_FRACTION = 0.25  # a name may repeat, for example once for each year
MAX_MEAN_NAME_LENGTH = 60  # characters; longer cells are comments


def read_row_names(parsed: ParsedSource, row_indices: Array) -> list[str | None] | None:
    """Return the name of each of the rows, or None if neither a column nor an index level identifies them."""
    index = parsed.source.get_first_batch().index
    index_fields = (
        [Field(index, level, MissingValueCodes()) for level in range(len(index.raw_columns))] if index else []
    )
    ranks = {field: _rank_as_name(field) for field in (*index_fields, *parsed.selection.identifying_fields)}
    if not any(ranks.values()):
        return None
    field = max(ranks, key=ranks.__getitem__)
    if field.table is parsed.source and _has_merged_cells(_format_names(field.cells[:INSPECTED_ROWS])):
        named_rows = np.flatnonzero(pc.not_equal(cast_to_string(field.cells), "").fill_null(fill_value=False))
        row_indices = named_rows[named_rows.searchsorted(row_indices, side="right") - 1]

    def take_names(batch: Table, rows: Array) -> list[Any]:
        table = batch.index if batch.index and field in index_fields else batch
        return _format_names(_take_cells(table, field, rows))

    return _map_rows(parsed, row_indices, take_names, None if field in index_fields else {field.position})


def read_cells(parsed: ParsedSource, fields: list[Field], row_indices: Array) -> dict[Field, list[Any]]:
    """Return the unparsed cells of each of `fields` in the rows."""

    def take_rows(batch: Table, rows: Array) -> list[Any]:
        return list(zip(*(_take_cells(batch, field, rows).to_pylist() for field in fields), strict=True))

    rows = _map_rows(parsed, row_indices, take_rows, {field.position for field in fields})
    return {field: [row[index] for row in rows] for index, field in enumerate(fields)}


def _rank_as_name(field: Field) -> int:
    """Return 3 for a column of words, 2 for codes with letters, 1 for numbers, and 0 if it cannot name the rows."""
    if field.kind in ("other", "empty"):
        return 0
    cells = _format_names(field.cells[:INSPECTED_ROWS])
    names = [cell for cell in cells if cell]
    if (
        (len(names) < MIN_PRESENT_FRACTION * len(cells) and not _has_merged_cells(cells))
        or len(set(names)) < max(2, MIN_DISTINCT_FRACTION * len(names))
        or sum(map(len, names)) > MAX_MEAN_NAME_LENGTH * len(names)
    ):
        return 0

    def most_names_have(is_match: Callable[[str], bool]) -> bool:
        return 2 * sum(any(map(is_match, name)) for name in names) > len(names)

    return 1 if not most_names_have(str.isalpha) else 2 if most_names_have(str.isdigit) else 3


def _has_merged_cells(names: list[str | None]) -> bool:
    """Return whether a name is written only in the first row of each of several equally long blocks."""
    rows = [row for row, name in enumerate(names) if name]
    return len(rows) >= MIN_BLOCKS and rows[1] > 1 and rows == list(range(0, len(names), rows[1]))


def _format_names(cells: pa.ChunkedArray) -> list[str | None]:
    """Return the cells as stripped text, with None for the empty ones."""
    return [(cell or "").strip() or None for cell in cast_to_string(cells).to_pylist()]


def _take_cells(table: Table, field: Field, rows: Array) -> pa.ChunkedArray:
    """Return the cells of `table` in the column of `field`, at the ascending, distinct `rows`."""
    return select_rows(
        (field if field.table is table else Field(table, field.position, field.missing_codes)).cells, rows
    )


def _map_rows(
    parsed: ParsedSource, row_indices: Array, take: Callable[[Table, Array], list[Any]], positions: set[int] | None
) -> list[Any]:
    """Return a value for each of `row_indices`, from `take(batch, rows_in_batch)`. Reading stops at the last row."""
    rows, inverse = np.unique(row_indices, return_inverse=True)

    def take_from_batch(batch: Table) -> list[Any]:
        start, stop = rows.searchsorted([batch.row_slice.start, batch.row_slice.stop])
        return take(batch, rows[start:stop] - batch.row_offset) if start < stop else []

    values = list[Any]()
    for batch_values in parsed.source.map_batches(take_from_batch, positions):
        values += batch_values
        if len(values) == len(rows):
            break
    return [values[index] for index in inverse.tolist()]
