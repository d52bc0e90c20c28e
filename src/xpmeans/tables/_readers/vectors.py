"""Expansion of a column of vectors into one numeric column for each element, such as "embedding[0]"."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from xpmeans._utils.array_api import Array
from xpmeans._validation.errors import RowValueError
from xpmeans._validation.vector_columns import convert_vector_column, is_arrow_vector_type
from xpmeans.tables._readers.batches import BatchLoader, BatchReader
from xpmeans.tables._readers.table import Table, check_shape_limits
from xpmeans.tables._readers.typed import convert_column


def find_vector_positions(table: Table) -> list[int]:
    """Return the positions of the columns that hold lists of numbers."""
    return [position for position, cells in enumerate(table.raw_columns) if is_arrow_vector_type(cells.type)]


def get_element_names(table: Table, position: int) -> list[str]:
    """Return the names of the elements of a vector column, whose first vector determines their number."""
    name = table.column_names[position]
    first_vector = next((cell for cell in table.raw_columns[position] if cell.is_valid), None)
    if first_vector is None or not (length := len(first_vector.as_py())):
        raise ValueError(f"The first rows of {table.source_name} have no values in the vector column {name!r}.")
    return [f"{name}[{index}]" for index in range(length)]


def expand_vector_columns(source: Table | BatchReader, names_by_position: dict[int, list[str]]) -> Table | BatchReader:
    """Return `source` with the named elements of some vector columns as columns. A null vector gives nulls.

    A vector's first element takes its position, and the others are appended, so the other columns do not move.
    """
    if not names_by_position:
        return source
    if isinstance(source, BatchReader):
        return ExpandedBatchReader(source, names_by_position)
    return _expand_table(source, names_by_position, 0)


def expand_named_vectors(source: Table | BatchReader, names: Collection[str]) -> Table | BatchReader:
    """Expand the vector columns whose elements are among `names`, the features of a model."""
    if not any(name.endswith("[0]") for name in names):
        return source
    table = source.get_first_batch()
    positions = [position for position in find_vector_positions(table) if f"{table.column_names[position]}[0]" in names]
    # The model's length applies, so that a vector of another length is an error instead of being truncated.
    names_by_position = {
        position: [name for name in names if name.rpartition("[")[0] == table.column_names[position]]
        for position in positions
    }
    return expand_vector_columns(source, names_by_position)


class ExpandedBatchReader(BatchReader):
    """Streams the batches of `original` with expanded vector columns."""

    original: BatchReader

    def __init__(self, original: BatchReader, names_by_position: dict[int, list[str]]) -> None:
        self.original = original
        self.source_name = original.source_name
        self.n_threads = original.n_threads
        self.n_rows = original.n_rows
        self.n_bytes = original.n_bytes
        self._names_by_position = names_by_position
        self._n_columns = len(original.get_first_batch().raw_columns)

    def iter_loaders(self, positions: Collection[int] | None) -> Iterator[tuple[int, BatchLoader]]:
        vector_positions = set(self._names_by_position)
        if positions and (max(positions) >= self._n_columns or not vector_positions.isdisjoint(positions)):
            positions = {position for position in positions if position < self._n_columns} | vector_positions
        for row_offset, load_batch in self.original.iter_loaders(positions):
            yield row_offset, partial(self._load_batch, load_batch, row_offset)

    def _load_batch(self, load_batch: BatchLoader, row_offset: int) -> Table:
        return _expand_table(load_batch(), self._names_by_position, row_offset)

    def check_unchanged(self) -> None:
        self.original.check_unchanged()


def _expand_table(table: Table, names_by_position: dict[int, list[str]], row_offset: int) -> Table:
    """Expand a whole table, or the batch that starts at `row_offset`."""
    columns = list(table.raw_columns)
    header_values = list(table.header_values or table.column_names)
    check_shape_limits(table.source_name, table.n_rows, len(columns) + sum(map(len, names_by_position.values())))
    for position, names in names_by_position.items():
        if pa.types.is_null(columns[position].type):  # this pass does not read the column
            elements = [columns[position]] * len(names)
        else:
            elements = list(map(convert_column, _read_vectors(table, position, len(names), row_offset).T))
        columns[position], header_values[position] = elements[0], names[0]
        columns += elements[1:]
        header_values += names[1:]
    return replace(table, raw_columns=columns, header_values=header_values, original=table)


def _read_vectors(table: Table, position: int, length: int, row_offset: int) -> Array:
    """Return a vector column as a column-major matrix of floats, with NaN for a null vector."""
    cells = table.raw_columns[position]
    valid_rows = np.flatnonzero(cells.is_valid())
    try:
        vectors = convert_vector_column(cells.drop_null() if cells.null_count else cells, "X", length)
    except RowValueError as error:
        row = row_offset + int(valid_rows[error.row])
        file_name = table.source_name
        for file_name, n_rows in table.shard_sizes:  # noqa: B007
            if row < n_rows:
                break
            row -= n_rows
        column_name = table.column_names[position]
        problem = f"{error.problem} at row {row}; {error.remedy}"
        raise ValueError(f"Column {column_name!r} of {file_name} has {problem}") from None
    matrix = np.full((len(cells), length), np.nan, np.result_type(vectors.dtype, np.float32), order="F")
    matrix[valid_rows if cells.null_count else slice(None)] = vectors
    return matrix
