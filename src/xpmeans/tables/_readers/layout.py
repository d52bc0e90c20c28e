"""Detection of the data rows of a text file or worksheet, among titles, header, units, totals and footnotes."""

import re
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xpmeans._utils.array_api import Array
from xpmeans.tables._formatting import format_count, format_numbered_items
from xpmeans.tables._parsing.cell_formats import detect_format, normalize_text
from xpmeans.tables._readers.header import (
    detect_header_row,
    find_secondary_header_rows,
    is_code_row,
    read_header_values,
    read_row,
)
from xpmeans.tables._readers.preview import Row, TablePreview
from xpmeans.tables._readers.summaries import find_summary_rows
from xpmeans.tables._readers.table import SourceKind, Table, select_rows

MAX_PREVIEW_COLUMNS = 128  # as informative as thousands
MAX_FOOTNOTE_ROWS = 40
SECONDARY_HEADER_REASON = "as part of the header"
UNITS_LABEL_REGEX = re.compile(r"-|units?|einheit|单位|[(\[].*")
FOOTNOTE_REGEX = re.compile(r"^[#*`(©]|[:\N{FULLWIDTH COLON}]")


def detect_layout(
    source_name: str, columns: list[pa.ChunkedArray], header: int | bool | None, source_kind: SourceKind
) -> Table:
    """Return a `Table` of the string `columns`, with its header, its data rows and notes on the skipped rows.

    `header` is as in `ReadOptions`.
    """
    nonempty_indices = _find_nonempty_rows(columns)
    if not len(nonempty_indices):
        raise ValueError(f"{source_name} is empty.")
    preview = TablePreview(columns[:MAX_PREVIEW_COLUMNS], nonempty_indices)
    if not preview.column_formats and len(columns) > MAX_PREVIEW_COLUMNS:
        preview = TablePreview(columns, nonempty_indices)
    header_row = _resolve_header_row(source_name, preview, nonempty_indices, header)
    if header_row:
        title_indices = nonempty_indices[nonempty_indices < header_row.index]
        data_indices = nonempty_indices[nonempty_indices > header_row.index]
    else:
        n_titles = 0 if header is False else _count_title_rows(preview)
        title_indices = nonempty_indices[:n_titles]
        data_indices = nonempty_indices[n_titles:]

    notes = [_build_skip_note(title_indices, "above the table")] if len(title_indices) else []
    if not header_row:
        notes.append("There is no header row, so the first row is data and the columns are numbered.")
    data_indices, skipped_indices_by_reason = _remove_non_data_rows(preview, header_row, data_indices)
    omission_notes = [_build_skip_note(indices, reason) for reason, indices in skipped_indices_by_reason.items()]
    notes += omission_notes
    if n_empty := len(columns[0]) - len(nonempty_indices) - nonempty_indices[0]:  # not counting leading empty rows
        notes.append(f"Skipped {format_count(n_empty, 'empty row')}.")

    header_values = None
    column_codes = []
    if header_row:
        secondary_indices = skipped_indices_by_reason.get(SECONDARY_HEADER_REASON, ())
        leading_indices = np.array([*title_indices, header_row.index, *secondary_indices])
        header_values = read_header_values(preview, columns, header_row.index, leading_indices)
        if len(title_indices) and is_code_row(preview, *preview.get_rows(title_indices[-1:])):
            column_codes = read_row(columns, title_indices[-1])
    return Table(
        source_name,
        columns,
        header_values,
        data_indices,
        header_row_index=header_row.index if header_row else None,
        column_codes=column_codes,
        source_kind=source_kind,
        notes=notes,
        omission_notes=omission_notes,
    )


def compute_blank_mask(cells: pa.ChunkedArray) -> Array:
    """Return a boolean mask of the string cells that are null or only whitespace."""
    return pc.utf8_is_space(cells).fill_null(True).to_numpy()


def _find_nonempty_rows(columns: list[pa.ChunkedArray]) -> Array:
    """Return the indices of the rows that have at least one non-blank cell."""
    n_rows = len(columns[0]) if columns else 0
    empty_indices = np.arange(n_rows)
    for column in columns:
        if len(empty_indices):
            empty_indices = empty_indices[compute_blank_mask(select_rows(column, empty_indices))]
    is_nonempty = np.ones(n_rows, bool)
    is_nonempty[empty_indices] = False
    return np.flatnonzero(is_nonempty)


def _resolve_header_row(
    source_name: str, preview: TablePreview, nonempty_indices: Array, header: int | bool | None
) -> Row | None:
    """Return the row that the `header` option selects, or the detected header row if it is None."""
    if header is None:
        return detect_header_row(preview)
    if isinstance(header, bool):
        return preview.rows[0] if header else None
    if header - 1 not in nonempty_indices:
        raise ValueError(f"header={header} is invalid: row {header} of {source_name} is empty or does not exist.")
    return preview.get_rows(np.array([header - 1]))[0]


def _count_title_rows(preview: TablePreview) -> int:
    """Count the leading rows that have a single text cell, in a table without a header."""
    for index, row in enumerate(preview.rows):
        if not (_has_single_cell(preview, row) and detect_format("".join(row.cells)).kind == "text"):
            return index
    return 0


def _has_single_cell(preview: TablePreview, row: Row) -> bool:
    """Return whether `row` has one non-empty cell, while the data rows have several."""
    return len(row.nonempty_positions) == 1 < preview.median_nonempty_count


def _remove_non_data_rows(
    preview: TablePreview, header_row: Row | None, row_indices: Array
) -> tuple[Array, dict[str, Array]]:
    """Return `row_indices` without units, footnotes, summaries and repeated headers, and those rows by reason."""
    finders = {"as footnotes": _find_footnote_rows, "as totals or summaries of other rows": find_summary_rows}
    if header_row:
        finders = {
            "as units": _find_units_row,
            SECONDARY_HEADER_REASON: partial(find_secondary_header_rows, header_row),
            **finders,
            "as duplicates of the header": partial(_find_repeated_headers, header_row),
        }
    skipped_indices_by_reason = {}
    for reason, find_rows in finders.items():
        if len(row_indices) and len(skipped_indices := find_rows(preview, row_indices)):
            skipped_indices_by_reason[reason] = skipped_indices
            row_indices = row_indices[~np.isin(row_indices, skipped_indices)]
    return row_indices, skipped_indices_by_reason


def _build_skip_note(row_indices: Array, reason: str) -> str:
    """Return the note that the rows at `row_indices` were skipped for `reason`."""
    return f"Skipped {format_numbered_items('row', (row_indices + 1).tolist())} {reason}."


def _find_units_row(preview: TablePreview, row_indices: Array) -> Array:
    """Return the first of `row_indices` if that row lists units, and otherwise an empty array.

    A units row has no number, and no row name in the text columns.
    """
    row = preview.get_rows(row_indices[:1])[0]
    if row.matching_positions or not preview.column_formats or len(row.cells) == 1:
        return row_indices[:0]
    labels = (row.cells[position] for position in row.nonempty_positions if position not in preview.column_formats)
    if not all(UNITS_LABEL_REGEX.fullmatch(normalize_text(label)) for label in labels):
        return row_indices[:0]
    has_only_dashes = {row.cells[position] for position in row.nonempty_positions} == {"-"}
    units = [row.cells[position] for position in row.mismatching_positions]
    has_units = bool(units) and not any(unit[0] in "<>" for unit in units)  # "<0.5" is a censored value
    return row_indices[:1] if has_only_dashes or has_units else row_indices[:0]


def _find_footnote_rows(preview: TablePreview, row_indices: Array) -> Array:
    """Return the indices of the trailing text-only rows, from the first that cannot be data with missing values."""
    if preview.get_rows(row_indices[-1:])[0].matching_positions:
        return row_indices[:0]
    footnotes_start = len(row_indices)
    last_rows = preview.get_rows(row_indices[-MAX_FOOTNOTE_ROWS:])
    for offset, row in zip(range(len(row_indices) - 1, 0, -1), reversed(last_rows), strict=False):
        text = "".join(row.cells)
        is_text_line = _has_single_cell(preview, row) or (row.cells[0].endswith(":") and not row.matching_positions)
        if not is_text_line or detect_format(text).kind != "text":
            break
        follows_empty_row = row_indices[offset - 1] < row.index - 1
        if row.mismatching_positions or FOOTNOTE_REGEX.search(text) or follows_empty_row:
            footnotes_start = offset
    return row_indices[footnotes_start:]


def _find_repeated_headers(header_row: Row, preview: TablePreview, row_indices: Array) -> Array:
    """Return the indices of the rows that equal `header_row`, as in concatenated files."""
    # A data row could equal a header that consists of numbers.
    if not header_row.mismatching_positions and (header_row.matching_positions or not header_row.nonempty_positions):
        return row_indices[:0]
    for position in header_row.nonempty_positions:
        if len(row_indices):
            column = preview.columns[position]
            is_equal = pc.equal(select_rows(column, row_indices), column[header_row.index])
            row_indices = row_indices[is_equal.fill_null(False).to_numpy()]
    return row_indices
