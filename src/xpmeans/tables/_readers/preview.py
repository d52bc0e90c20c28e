"""The first rows of a text file or worksheet, and the column formats that layout detection infers from them.

A column of mostly numbers or mostly dates is called a value column. The other columns are text columns.
"""

from collections import Counter
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from xpmeans._utils.array_api import Array
from xpmeans.tables._parsing.cell_formats import detect_format
from xpmeans.tables._parsing.numbers import parse_numbers, try_parse_numbers_fast
from xpmeans.tables._readers.table import select_rows

PREVIEW_CELLS = 20_000
MIN_PREVIEW_ROWS = 12
MAX_PREVIEW_ROWS = 200
MAX_CELLS_FOR_COLUMN_FORMAT = 32  # as informative as thousands
MAX_COMPARED_COLUMNS = 20  # whose values are compared with a candidate header or total
EMPTY_KINDS = ("blank", "missing")  # the `CellFormat` kinds of a cell without a value


class ColumnFormat(NamedTuple):
    """The predominant format of a value column."""

    kind: Literal["number", "date"]
    unit: str


class Row:
    """A non-empty row, with its cells classified against the formats of the value columns."""

    def __init__(self, index: int, cells: list[str], column_formats: dict[int, ColumnFormat]) -> None:
        self.index = index
        self.cells = cells  # stripped, with "" for null
        self._column_formats = column_formats

    @cached_property
    def nonempty_positions(self) -> list[int]:
        """The positions of the non-empty cells."""
        return [position for position, cell in enumerate(self.cells) if cell]

    @cached_property
    def matching_positions(self) -> list[int]:
        """The positions of the value columns in which the cell has the column's kind, and its unit or none."""
        return [
            position
            for position, (kind, unit) in self._column_formats.items()
            if (cell_format := detect_format(self.cells[position])).kind == kind and cell_format.unit in (unit, "")
        ]

    @cached_property
    def mismatching_positions(self) -> list[int]:
        """The positions of the value columns in which the cell is neither matching, blank nor a missing value."""
        positions = sorted(self._column_formats.keys() - self.matching_positions)
        return [position for position in positions if detect_format(self.cells[position]).kind not in EMPTY_KINDS]

    @property
    def number_positions(self) -> list[int]:
        """The subset of `matching_positions` in columns of numbers."""
        return [position for position in self.matching_positions if self._column_formats[position].kind == "number"]


class TablePreview:
    """The first non-empty rows of string columns, and the formats of the value columns.

    Attributes
    ----------
    columns : all the rows of the columns that are inspected.
    rows : the first non-empty rows.
    body_rows : the second half of `rows`, which is assumed to be below any title and header.
    column_formats : the format of each value column, by position.
    median_nonempty_count : the median number of non-empty cells in `body_rows`.
    """

    def __init__(self, columns: list[pa.ChunkedArray], nonempty_indices: Array) -> None:
        self.columns = columns
        n_rows = np.clip(PREVIEW_CELLS // len(columns), MIN_PREVIEW_ROWS, MAX_PREVIEW_ROWS)
        self._row_indices = nonempty_indices[:n_rows]
        row_cells = self._read_cells(self._row_indices)
        body_start = len(row_cells) // 2
        formats = map(_detect_column_format, zip(*row_cells[body_start:], strict=True))
        self.column_formats = {
            position: column_format for position, column_format in enumerate(formats) if column_format
        }
        self.rows = self._build_rows(self._row_indices, row_cells)
        self.body_rows = self.rows[body_start:]
        nonempty_counts = sorted(len(row.cells) - row.cells.count("") for row in self.body_rows)
        self.median_nonempty_count = nonempty_counts[len(nonempty_counts) // 2]

    def get_rows(self, row_indices: Array) -> list[Row]:
        """Return the non-empty rows at the ascending `row_indices`, which may extend past the preview."""
        preview_indices = self._row_indices.searchsorted(row_indices)
        if preview_indices[-1] < len(self.rows):
            return [self.rows[index] for index in preview_indices.tolist()]
        return self._build_rows(row_indices, self._read_cells(row_indices))

    def _read_cells(self, row_indices: Array) -> list[list[str]]:
        """Return the stripped cells of the rows at the ascending `row_indices`, row by row."""
        window = slice(row_indices[0], row_indices[-1] + 1)
        columns = [select_rows(column[window], row_indices - window.start).to_pylist() for column in self.columns]
        return [[cell.strip() if cell else "" for cell in row] for row in zip(*columns, strict=True)]

    def _build_rows(self, row_indices: Array, row_cells: list[list[str]]) -> list[Row]:
        """Return a `Row` for each index and its list of cells."""
        pairs = zip(row_indices.tolist(), row_cells, strict=True)
        return [Row(index, cells, self.column_formats) for index, cells in pairs]


def parse_strings(strings: list[str]) -> Array:
    """Parse `strings` as one numeric column: float64, with NaN for a string that is not a number."""
    cells = pa.chunked_array([strings], pa.string())
    return (try_parse_numbers_fast(cells, "") or parse_numbers(cells)).values


def _detect_column_format(cells: tuple[str, ...]) -> ColumnFormat | None:
    """Return the format that at least half of the last non-missing `cells` share, or None for a text column."""
    all_formats = map(detect_format, reversed(cells))
    formats = (cell_format for cell_format in all_formats if cell_format.kind not in EMPTY_KINDS)
    counts = Counter(
        (cell_format.kind, cell_format.unit) for cell_format in islice(formats, MAX_CELLS_FOR_COLUMN_FORMAT)
    )
    kind, unit = max(counts, key=lambda key: (counts[key], key[0] != "text"), default=("text", ""))
    return ColumnFormat(kind, unit) if kind in ("number", "date") and 2 * counts[kind, unit] >= counts.total() else None
