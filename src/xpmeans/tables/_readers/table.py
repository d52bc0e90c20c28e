"""The in-memory `Table`, the options for reading one, and its size limits."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from xpmeans._utils.array_api import Array

MAX_FILE_BYTES = 5 * 10**9
MAX_CELLS = 500 * 10**6
MAX_COLUMNS = 16_384

SourceKind = Literal["typed", "text", "sheet"]  # data frame, array, Parquet or npy; delimited text; worksheet


class ReadOptions(NamedTuple):
    """The user's options for reading a file. An option that is None is detected."""

    header: int | bool | None = None  # a row number from 1, True for the first non-empty row, or False for no header
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None


@dataclass(eq=False)
class Table:
    """An in-memory table: a whole source, or a batch or a sample of a streamed file.

    `n_rows`, `get_first_batch` and `map_batches` match `BatchReader`, with the table as the only batch.
    """

    source_name: str  # names the source in messages
    raw_columns: list[pa.ChunkedArray]  # for a text file or a worksheet: strings, including the non-data rows
    header_values: Sequence[Any] | None  # as in the source: possibly empty, repeated or not strings
    data_row_indices: Array  # ascending indices into `raw_columns`
    row_offset: int = 0  # for a batch: the index of its first row in the file
    header_row_index: int | None = None  # index into `raw_columns`
    column_codes: Sequence[str] = ()  # alternative column names, from a row of codes above the header
    source_kind: SourceKind = "typed"
    separator: str = ""
    notes: list[str] = field(default_factory=list)
    omission_notes: list[str] = field(default_factory=list)  # the `notes` about skipped content that may be data
    decimal_separators: dict[int, str] = field(default_factory=dict)  # by column position, where known
    index: Table | None = None  # a data frame's named index, which is written to the output but is not data
    source_row_indices: Array | None = None  # for a sample: the indices of its rows in the file
    # Rewrites the source file in its own format with one more column: a string or null for each row of `raw_columns`.
    write_with_column: Callable[[BinaryIO, pa.Array], None] | None = None
    n_threads: int | None = None  # for all processing of this table
    workbook_suffix: str = ""  # the file extension that a rewritten workbook requires
    shard_sizes: Sequence[tuple[str, int]] = ()  # if the source is several files: the name and row count of each
    original: Table | None = None  # this table before its vector columns were expanded
    frame_view: Any = None  # while it exists, pandas copies the memory of `raw_columns` before the caller modifies it

    @cached_property
    def column_names(self) -> list[str]:
        """A unique, non-empty name for each column."""
        header_names = [" ".join(str(value).split()) for value in self.header_values or [""] * len(self.raw_columns)]
        unique_names = []
        used_names = set(header_names)
        name_counts = Counter[str]()
        for position, name in enumerate(header_names):
            name_counts[name] += 1
            if not name or name_counts[name] > 1:
                candidates = generate_name_candidates(name or f"column {position + 1}")
                name = next(candidate for candidate in candidates if candidate not in used_names)
            unique_names.append(name)
            used_names.add(name)
        return unique_names

    @property
    def n_rows(self) -> int:
        """The number of data rows."""
        return len(self.data_row_indices)

    @property
    def row_slice(self) -> slice:
        """The range of the file's data rows that this table holds."""
        return slice(self.row_offset, self.row_offset + self.n_rows)

    def get_first_batch(self) -> Table:
        """Return the table itself, its only batch."""
        return self

    def map_batches[T](self, function: Callable[[Table], T], positions: Collection[int] | None = None) -> Iterator[T]:
        """Yield `function` of the table itself. `positions` is ignored, because all columns are in memory."""
        yield function(self)

    def add_omission_note(self, note: str) -> None:
        """Add a note about skipped content that may be data."""
        self.notes.append(note)
        self.omission_notes.append(note)

    def get_column(self, position: int) -> pa.ChunkedArray:
        """Return the cells of the data rows in the column at `position`."""
        return select_rows(self.raw_columns[position], self.data_row_indices)

    def get_row_numbers(self, row_indices: Array) -> list[int]:
        """Convert indices of data rows to source row numbers: from 1 in text files and worksheets, otherwise from 0."""
        source_indices = self.data_row_indices if self.source_row_indices is None else self.source_row_indices
        return (source_indices[row_indices] + self.row_offset + (self.source_kind != "typed")).tolist()


def select_rows(cells: pa.ChunkedArray, row_indices: Array) -> pa.ChunkedArray:
    """Return the cells at the ascending `row_indices`, without a copy if the indices are consecutive."""
    if len(row_indices) and row_indices[-1] - row_indices[0] + 1 == len(row_indices):
        return cells.slice(row_indices[0], len(row_indices))
    # `take` would first concatenate the chunks, which can overflow 32-bit offsets.
    mask = np.zeros(len(cells), bool)
    mask[row_indices] = True
    return cells.filter(mask)


def get_string_bytes(strings: pa.Array) -> pa.Buffer:
    """Return the concatenated bytes of an unsliced `large_string` array, such as the output of an Arrow kernel."""
    _, offsets_buffer, data_buffer = strings.buffers()
    return data_buffer[: np.frombuffer(offsets_buffer, np.int64)[len(strings)]]


def generate_name_candidates(name: str) -> Iterator[str]:
    """Yield candidates for a unique column name: name, name_2, name_3 and so on."""
    yield name
    yield from (f"{name}_{number}" for number in range(2, MAX_COLUMNS + 3))


def check_shape_limits(source_name: str, n_rows: int, n_columns: int, max_cells: int = MAX_CELLS) -> None:
    """Raise `ValueError` if a table has more than `MAX_COLUMNS` columns or `max_cells` cells."""
    if n_columns > MAX_COLUMNS or n_rows * n_columns > max_cells:
        limit = f"{MAX_COLUMNS:,} columns" if n_columns > MAX_COLUMNS else f"{max_cells:,} cells"
        raise ValueError(
            f"{source_name} has {n_rows:,} rows and {n_columns:,} columns, and the limit is {limit}. "
            "Delete unused rows or columns, or pass the values to KMeans as an array."
        )


def check_byte_limit(source_name: str, n_bytes: int, max_bytes: int = MAX_FILE_BYTES) -> None:
    """Raise `ValueError` if `n_bytes` exceeds `max_bytes`."""
    if n_bytes > max_bytes:
        raise ValueError(
            f"{source_name} has a size of {n_bytes / 1e9:,.1f} GB, and the limit is {max_bytes / 1e9:g} GB. Save it as "
            "Parquet, which has no limit; or cluster a subset of the rows, and label the rest with the saved model."
        )
