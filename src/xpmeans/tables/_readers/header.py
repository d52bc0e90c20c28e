"""Detection of the header row of a text file or worksheet."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from xpmeans._utils.array_api import Array
from xpmeans.tables._parsing.cell_formats import detect_format
from xpmeans.tables._parsing.units import is_unit_name
from xpmeans.tables._readers.preview import MAX_COMPARED_COLUMNS, Row, TablePreview, parse_strings

MIN_YEAR = 1800
MAX_YEAR = 2100
MAX_HEADER_ROWS = 4
MIN_COMPARED_ROWS = 8
DIGIT_REGEX = re.compile(r"\d")
CODE_REGEX = re.compile(r"[A-Za-z]{1,3}\d\d\w*", re.ASCII)  # two digits exclude names such as CO2
MIN_DISTINCT_NAME_FRACTION = 0.9  # units and group names repeat more often


def detect_header_row(preview: TablePreview) -> Row | None:
    """Return the best header candidate above the first data row, or None if the table has no header."""
    if not preview.column_formats:
        return _detect_header_of_text_table(preview)
    candidates = list[Row]()
    for row, next_row in zip(preview.rows, [*preview.rows[1:], None], strict=True):
        if not candidates and next_row and _is_numeric_group_row(preview, row, next_row):
            continue
        if _is_header_candidate(preview, row, is_first=not candidates):
            candidates.append(row)
        elif (
            row.matching_positions
            and not row.mismatching_positions
            and (
                len(row.nonempty_positions) >= preview.median_nonempty_count
                or any(_is_complete_header(preview, candidate) for candidate in candidates)
            )
        ):
            break  # the first data row
    # The first header cell is often blank, above the row names, so position 0 is excluded.
    dense_positions = {
        position for position in range(1, len(preview.columns)) if all(row.cells[position] for row in preview.body_rows)
    }

    def score_candidate(row: Row) -> tuple[int, int]:
        """Prefer distinct and complete names: a row of group names has repeated or empty cells."""
        distinct_names = {row.cells[position] for position in preview.column_formats} - {""}
        return len(distinct_names), len(dense_positions.intersection(row.nonempty_positions))

    for row, next_row in pairwise(candidates):
        if _is_code_row_above_names(preview, row, next_row):
            return next_row
    return max(candidates, key=score_candidate, default=None)


def find_secondary_header_rows(header_row: Row, preview: TablePreview, row_indices: Array) -> Array:
    """Return the leading `row_indices` whose rows continue the header: names below codes, or column numbers."""
    header_names = {header_row.cells[position] for position in preview.column_formats} - {""}
    has_groups = len(header_names) < len(preview.column_formats)
    n_header_rows = 0
    for row in preview.get_rows(row_indices[: MAX_HEADER_ROWS - 1]):
        cells = [row.cells[position] for position in row.mismatching_positions]
        names = [cell for cell in cells if detect_format(cell).kind == "text" and cell[0] not in "<>"]
        # One or two words, or one repeated word, may be the remarks of a data row, such as "absent".
        has_names = len(names) > max(2 - has_groups, 4 * len(row.matching_positions)) and len(set(names)) > 1
        is_numbering = len(row.cells) > 3 and row.cells == [str(position + 1) for position in range(len(row.cells))]
        if not (has_names or ((has_groups or is_numbering) and _is_numeric_header(preview, row, is_numbering))):
            break
        n_header_rows += 1
    return row_indices[:n_header_rows]


def read_header_values(
    preview: TablePreview, columns: list[pa.ChunkedArray], header_index: int, leading_indices: Array
) -> list[str]:
    """Return the cells of the row at `header_index`, combined with a second header row if they are not unique.

    `leading_indices` are those of the title and header rows. Two rows are combined only if one has numbers, as in
    "2023 Sales": saved models refer to the columns below two rows of text by numbered names, such as "Sales_2".
    """
    values = read_row(columns, header_index)
    if len(leading_indices) < 2 or header_index not in leading_indices[-2:]:
        return values
    upper, lower = preview.get_rows(leading_indices[-2:])
    names = [values[position] for position in preview.column_formats]
    if not (upper.number_positions or lower.number_positions) or len(set(names) - {""}) == len(names):
        return values
    # A merged cell has its value in its first column only.
    groups: Iterator[str] = accumulate(read_row(columns, upper.index), lambda previous, cell: cell or previous)
    return [
        " ".join(dict.fromkeys(parts)).strip() for parts in zip(groups, read_row(columns, lower.index), strict=True)
    ]


def read_row(columns: list[pa.ChunkedArray], index: int) -> list[str]:
    """Return the stripped cells of all `columns` at `index`."""
    return [(column[index].as_py() or "").strip() for column in columns]


def is_code_row(preview: TablePreview, row: Row) -> bool:
    """Return whether `row` has codes such as "LB011001" in most value columns, and no other text in them."""
    cells = [row.cells[position] for position in preview.column_formats if row.cells[position]]
    return 2 * len(cells) > len(preview.column_formats) and all(map(CODE_REGEX.fullmatch, cells))


def _is_code_row_above_names(preview: TablePreview, row: Row, next_row: Row) -> bool:
    """Return whether `row` has a code for each value column, and `next_row` a name instead of a unit."""
    names = {next_row.cells[position] for position in next_row.mismatching_positions}
    if 2 * sum(map(is_unit_name, names)) >= len(names):
        return False
    return len(names) >= max(2, MIN_DISTINCT_NAME_FRACTION * len(preview.column_formats)) and is_code_row(preview, row)


def _is_numeric_group_row(preview: TablePreview, row: Row, next_row: Row) -> bool:
    """Return whether the numbers in `row` label groups of the columns that `next_row` names, as years often do."""
    if len(next_row.mismatching_positions) <= max(1, len(next_row.matching_positions)) or row.mismatching_positions:
        return False
    labels = {row.cells[position] for position in row.number_positions}
    return 0 < 2 * len(labels) <= len(preview.column_formats) and _is_complete_header(preview, next_row)


def _detect_header_of_text_table(preview: TablePreview) -> Row | None:
    """Return the first full row, or None if at least half of its cells recur in their columns, as categories do."""
    candidate = next(
        row for row in preview.rows if len(row.nonempty_positions) + (not row.cells[0]) >= preview.median_nonempty_count
    )
    other_rows = [row for row in preview.rows if row.cells != candidate.cells]
    n_recurring = sum(
        any(row.cells[position] == candidate.cells[position] for row in other_rows)
        for position in candidate.nonempty_positions
    )
    return candidate if 2 * n_recurring < len(candidate.nonempty_positions) else None


def _is_complete_header(preview: TablePreview, row: Row) -> bool:
    """Return whether `row` names every value column after position 0, and is at most one cell short of a data row."""
    return (
        all(row.cells[position] for position in preview.column_formats if position)
        and len(row.nonempty_positions) + 1 >= preview.median_nonempty_count
    )


def _is_header_candidate(preview: TablePreview, row: Row, is_first: bool) -> bool:
    """Return whether `row` could be the header, as opposed to a title, a metadata line or data."""
    n_nonempty = len(row.nonempty_positions)
    if 2 * n_nonempty < preview.median_nonempty_count:
        return False
    if row.nonempty_positions == [0] and preview.median_nonempty_count > 1:
        return False
    if n_nonempty <= 2 and row.cells[0].endswith(":"):  # export metadata, such as "Rows:,12"
        return False
    return len(row.mismatching_positions) > len(row.matching_positions) or _is_numeric_header(preview, row, is_first)


def _is_numeric_header(preview: TablePreview, row: Row, is_expected: bool) -> bool:
    """Return whether the numbers in `row` are column names: years, time points, or a data frame's 0, 1, 2.

    If `is_expected` is true, as for the first row of a table, weaker evidence is sufficient.
    """
    positions = row.number_positions
    data_rows = [body_row for body_row in preview.body_rows if body_row is not row]
    if len(positions) + len(row.mismatching_positions) < 2 or not data_rows:
        return False
    cells = [row.cells[position] for position in positions]
    if any(cell_format.kind != "number" or cell_format.is_negative for cell_format in map(detect_format, cells)):
        return False
    names = parse_strings(cells)
    # A sequence may repeat, once for each group of columns.
    sequence = names[: len(set(names))]
    steps = np.diff(sequence)
    is_periodic = len(names) and (np.resize(sequence, len(names)) == names).all()
    if not (is_periodic and ((steps > 0).all() or (steps < 0).all())):
        return False
    are_years = _are_years(names)
    is_evenly_spaced = len(set(steps.round(6))) == 1
    is_range_index = is_evenly_spaced and steps[0] == 1 and (names[0] == 0 or (names[0] == 1 and len(sequence) > 3))
    is_regular = is_range_index or (is_evenly_spaced and len(sequence) > 3)
    if not (are_years or is_regular or (is_expected and len(sequence) > 2)):
        return False

    columns = []
    for position in positions[:MAX_COMPARED_COLUMNS]:
        values = parse_strings([data_row.cells[position] for data_row in data_rows])
        columns.append(values[~np.isnan(values)])
    if are_years:
        return not any(map(_are_years, columns))
    are_names_outliers = all(
        len(values) and abs(name - np.median(values)) > 2 * np.ptp(values)
        for name, values in zip(names, columns, strict=False)
    )
    is_data_fractional = all((values != values.round()).any() for values in columns)
    if is_range_index and (is_data_fractional or len(sequence) > 7 or not row.cells[0]):
        return True
    return (is_regular and are_names_outliers) or (is_expected and _count_header_traits(preview, row, names) > 1)


def _count_header_traits(preview: TablePreview, row: Row, names: Array) -> int:
    """Count the independent ways in which `row`, with the monotonic numbers `names`, differs from the rows below it."""
    rows_below = [other for other in preview.rows if other.index > row.index]
    if len(rows_below) < MIN_COMPARED_ROWS or len(names) < 3:
        return 0
    names = names[:MAX_COMPARED_COLUMNS]
    positions = row.number_positions[:MAX_COMPARED_COLUMNS]
    values = np.column_stack([parse_strings([other.cells[position] for other in rows_below]) for position in positions])
    steps = np.diff(values).round(6)
    is_evenly_spaced = not np.ptp(np.diff(names).round(6)) and np.ptp(steps, axis=1).all()
    # By chance, 4 numbers are monotonic once in 12 rows, and 6 numbers once in 360.
    is_order_rare = len(names) > 5 and not ((steps > 0).all(axis=1) | (steps < 0).all(axis=1)).any()
    minima, maxima = np.fmin.reduce(values), np.fmax.reduce(values)
    margins = 0.1 * (maxima - minima)  # the first row of sorted data is just outside the range of the others
    is_outside_range = ((names < minima - margins) | (names > maxima + margins)).all()
    is_only_integer_row = not (names % 1).any() and not (values % 1 == 0).all(axis=1).any()
    # Row names such as "S12" have a number, and the name of their column does not.
    has_column_name = (
        0 not in preview.column_formats
        and not DIGIT_REGEX.search(row.cells[0])
        and all(DIGIT_REGEX.search(other.cells[0]) for other in rows_below)
    )
    return sum(map(bool, [is_evenly_spaced, is_order_rare, is_outside_range, is_only_integer_row, has_column_name]))


def _are_years(values: Array) -> bool:
    """Return whether `values` is non-empty and has only integers from `MIN_YEAR` to `MAX_YEAR`."""
    return bool(len(values) and MIN_YEAR <= values.min() <= values.max() <= MAX_YEAR and not (values % 1).any())
