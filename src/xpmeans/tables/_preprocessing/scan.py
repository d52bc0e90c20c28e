"""Passes over a streamed file. The first collects a sample of its rows, and exact statistics of its numbers."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xpmeans._utils.array_api import Array
from xpmeans.tables._parsing.categories import cast_to_string
from xpmeans.tables._parsing.numbers import is_numeric, is_text
from xpmeans.tables._preprocessing.column_roles import HEAD_ROWS, MAX_CATEGORY_LIMIT
from xpmeans.tables._preprocessing.column_stats import ColumnStats, InvalidCells
from xpmeans.tables._preprocessing.fields import Field, MissingValueCodes, parse_fields
from xpmeans.tables._readers import BatchReader, Table, TableSource

MIN_SAMPLE_ROWS = 500
MAX_SAMPLE_ROWS = 50_000
TARGET_SAMPLE_CELLS = 2**22


class ScanResult(NamedTuple):
    """A parsed sample of a streamed file."""

    fields: list[Field]  # the sample's columns; numeric ones carry the whole file's statistics and invalid cells
    random_rows: Array | slice  # selects the rows of `fields` that were drawn at random


def scan_file(
    batches: BatchReader, missing_codes: MissingValueCodes, decimal: str | None, default_decimal: str = ""
) -> ScanResult:
    """Read all batches, to collect a sample and the statistics of the numeric columns.

    The sample is the first rows, which reveal a row counter, the rows of `sample_row_indices`, and the rows that
    `_DistinctValueTracker` finds. `decimal` is the user's decimal separator; `default_decimal` applies if the file
    shows none.
    """
    first_batch = batches.get_first_batch()
    n_columns = len(first_batch.raw_columns)
    random_rows = sample_row_indices(batches.n_rows, n_columns)
    planned_rows = np.union1d(np.arange(min(HEAD_ROWS, len(random_rows))), random_rows)
    trackers = [_DistinctValueTracker() for _ in range(n_columns)]
    accumulator = _StatsAccumulator()

    def parse_batch(batch: Table) -> tuple[Table, list[Field]]:
        fields = [Field(batch, position, missing_codes) for position in range(n_columns)]
        return batch, _precompute_stats(fields, [field.position for field in fields if is_numeric(field.cells)])

    cells_by_batch = list[list[pa.ChunkedArray]]()
    row_indices_by_batch = []
    for batch, fields in batches.map_batches(parse_batch):
        start, stop = planned_rows.searchsorted([batch.row_slice.start, batch.row_slice.stop])
        new_value_rows = [
            row for tracker, field in zip(trackers, fields, strict=True) for row in tracker.find_new_value_rows(field)
        ]
        rows = np.union1d(planned_rows[start:stop] - batch.row_offset, np.array(new_value_rows, int))
        if len(rows):
            cells_by_batch.append([_take_cells(field, rows) for field in fields])
            row_indices_by_batch.append(rows + batch.row_offset)
        accumulator.add_batch(fields)
    columns = [
        pa.chunked_array([chunk for cells in column_cells for chunk in cells.chunks])
        for column_cells in zip(*cells_by_batch, strict=True)
    ]
    row_indices = np.concatenate(row_indices_by_batch)
    sample = replace(
        first_batch,
        raw_columns=columns,
        data_row_indices=np.arange(len(row_indices)),
        source_row_indices=row_indices,
        index=None,
        n_threads=batches.n_threads,
    )
    fields = parse_fields(sample, missing_codes, decimal, default_decimal)
    # Numbers that are stored as text need a second pass, with the decimal separators detected in the sample.
    if text_positions := [field.position for field in fields if field.kind == "number" and not is_numeric(field.cells)]:

        def parse_text_numbers(batch: Table) -> list[Field]:
            text_fields = _parse_batch_like_sample([fields[position] for position in text_positions], batch)
            return _precompute_stats(text_fields, range(len(text_fields)))

        for batch_fields in batches.map_batches(parse_text_numbers, text_positions):
            accumulator.add_batch(batch_fields)
    for position, column_stats in accumulator.column_stats.items():
        fields[position].stats = column_stats
        fields[position].invalid_cells = accumulator.invalid_cells[position]
    return ScanResult(fields, np.flatnonzero(np.isin(row_indices, random_rows)))


def sample_row_indices(n_rows: int, n_columns: int) -> Array:
    """Return the sorted indices of a random sample of rows.

    They depend on neither `random_state` nor the batch size, so neither can change the column selection.
    """
    sample_size = min(n_rows, MAX_SAMPLE_ROWS, max(MIN_SAMPLE_ROWS, TARGET_SAMPLE_CELLS // n_columns))
    if sample_size == n_rows:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, sample_size, replace=False, shuffle=False))


def map_field_batches[T](
    source: TableSource, function: Callable[[slice, list[Field]], T], fields: list[Field]
) -> Iterator[T]:
    """Yield `function(row_slice, batch_fields)` for each batch of `source`, parsed in the same way as `fields`.

    `fields` are those of a loaded table, which is a single batch, or of a streamed file's sample.
    """

    def process_batch(batch: Table) -> T:
        if batch is source:
            batch_fields = fields
        elif any(is_text(field.cells) and field.kind == "number" for field in fields):
            batch_fields = _parse_batch_like_sample(fields, batch)
        else:
            batch_fields = [Field(batch, field.position, field.missing_codes) for field in fields]
        return function(batch.row_slice, batch_fields)

    return source.map_batches(process_batch, {field.position for field in fields})


def _parse_batch_like_sample(sample_fields: list[Field], batch: Table) -> list[Field]:
    """Return the columns of `batch` for `sample_fields`, with their decimal separators, units and missing codes."""
    sample_field = sample_fields[0]
    decimal_separators = sample_field.table.decimal_separators
    batch.decimal_separators = dict(decimal_separators)
    distinct_separators = set(decimal_separators.values())
    default_decimal = distinct_separators.pop() if len(distinct_separators) == 1 else ""
    batch_fields = parse_fields(batch, sample_field.missing_codes, None, default_decimal)
    for field in sample_fields:
        if field.kind == "number":
            batch_fields[field.position].set_target_unit(field.numbers.unit)
    return [batch_fields[field.position] for field in sample_fields]


def _precompute_stats(fields: list[Field], indices: Collection[int]) -> list[Field]:
    """Compute and cache the statistics of the fields at `indices`, in the calling thread. Return `fields`."""
    for index in indices:
        _ = fields[index].stats
    return fields


def _take_cells(field: Field, rows: Array) -> pa.ChunkedArray:
    """Return the cells at `rows`. A dictionary-encoded column stays so, without the batch's unused categories."""
    cells = field.cells.take(rows)
    return cells.dictionary_encode() if pa.types.is_dictionary(field.table.raw_columns[field.position].type) else cells


class _StatsAccumulator:
    """The statistics and invalid cells of numeric columns, by column position, merged over batches."""

    def __init__(self) -> None:
        self.column_stats = dict[int, ColumnStats]()
        self.invalid_cells = dict[int, InvalidCells]()

    def add_batch(self, fields: list[Field]) -> None:
        """Merge the fields whose statistics `_precompute_stats` has cached."""
        for field in fields:
            if "stats" in vars(field):
                position = field.position
                self.column_stats[position] = self.column_stats.get(position, ColumnStats()) + field.stats
                self.invalid_cells[position] = self.invalid_cells.get(position, InvalidCells()) + field.invalid_cells


class _DistinctValueTracker:
    """Finds the first row of each distinct value of a column, until there are enough to infer the column's role.

    With these rows, the sample is empty or constant only if the column is, and contains all its categories.
    """

    def __init__(self) -> None:
        self._seen_values = set[Any]()

    def find_new_value_rows(self, field: Field) -> list[int]:
        """Return the first row of each value in this batch that no earlier batch had; two in all for numbers."""
        cells = field.cells
        seen_values = self._seen_values
        if is_numeric(cells):
            rows = list[int]()
            while len(seen_values) < 2:
                values = field.numbers.values
                is_new = ~np.isnan(values) & ~np.isin(values, [*seen_values])
                if not is_new.any():
                    break
                rows.append(int(is_new.argmax()))
                seen_values.add(values[rows[-1]])
            return rows
        if len(seen_values) > MAX_CATEGORY_LIMIT + 1:
            return []
        cells = cast_to_string(cells if is_text(cells) or pa.types.is_boolean(cells.type) else cells.is_valid())
        new_values = [
            value for value in cells.unique()[: MAX_CATEGORY_LIMIT + 2].to_pylist() if value not in seen_values
        ]
        if not new_values:
            return []
        seen_values.update(new_values)
        return pc.index_in(pa.array(new_values, cells.type), cells.combine_chunks()).to_pylist()
