"""Detection of the rows of a text file or worksheet that aggregate other rows: totals, subtotals and averages."""

import re
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xpmeans._utils.array_api import Array
from xpmeans.tables._parsing.cell_formats import normalize_text
from xpmeans.tables._parsing.numbers import parse_numbers
from xpmeans.tables._readers.preview import MAX_COMPARED_COLUMNS, Row, TablePreview, parse_strings
from xpmeans.tables._readers.table import select_rows

MAX_SUMMARY_ROWS = 6  # at the bottom of the table
MAX_GROUP_TOTAL_COLUMNS = 4  # that are summed to verify the totals of groups
# These words are also names of firms and people, so the values of such a row are checked.
TOTAL_LABEL_PATTERN = "totals?|sum|summe|gesamt|insgesamt|totale|totaal|somme|suma|toplam|razem|итого|всего|계|計"
SUMMARY_LABEL_PATTERN = (
    "grand total|count|average|avg|mean|median|durchschnitt|mittelwert|moyenne|promedio|ortalama|среднее"
    "|合计|总计|平均|平均值|合計|總計|総計|합계|총계|평균"
)
SUBTOTAL_LABEL_PATTERN = "sub-?totals?|sous-total|zwischensumme|小计|小計|소계"
LABELED_TOTAL_RTOL = 0.005
UNLABELED_TOTAL_RTOL = 1e-4
MIN_UNLABELED_TOTAL_TERMS = 5
MIN_DISTINCTIVE_TOTAL = 1000  # a smaller integer may equal the sum of one column by chance


def find_summary_rows(preview: TablePreview, row_indices: Array) -> Array:
    """Return the indices of totals and averages in the first or the last few rows, and of subtotals anywhere."""
    first_row = preview.get_rows(row_indices[:1])[0]
    last_rows = preview.get_rows(row_indices[-MAX_SUMMARY_ROWS:])
    # The subtotal labels of a pivot table end in "Total", but so do some product names.
    is_pivot_table = any(normalize_text(cell) == "grand total" for row in last_rows for cell in row.cells)
    is_data = np.ones(len(row_indices), bool)
    text_columns = [column for position, column in enumerate(preview.columns) if position not in preview.column_formats]
    for column in text_columns[:2]:
        is_data &= ~_compute_subtotal_mask(preview, select_rows(column, row_indices), row_indices, is_pivot_table)

    # A column is summed only if the sample allows a total, so ordinary rows cost nothing that grows with the table.
    sample_rows = {
        row.index: row for row in [first_row, *preview.body_rows, *last_rows] if row.index >= first_row.index
    }
    sample_offsets = row_indices.searchsorted(list(sample_rows)).clip(max=len(row_indices) - 1)
    positions = _get_number_positions(preview)[:MAX_COMPARED_COLUMNS]
    sample = np.zeros((len(sample_rows), len(positions)))
    for sample_column, position in zip(sample.T, positions, strict=True):
        sample_column[:] = np.nan_to_num(parse_strings([row.cells[position] for row in sample_rows.values()]))

    # Top to bottom, because a total covers only the data rows above it. The first row covers those below it.
    for row in [*last_rows, first_row]:
        offset = int(row_indices.searchsorted(row.index))
        is_term = is_data.copy()
        is_term[offset : None if offset else 1] = False
        if not row.number_positions or np.count_nonzero(is_term) < 2:
            continue
        label_kind = _classify_label(preview, row)
        is_summary = label_kind == "summary"
        if not is_summary:
            has_total_label = label_kind == "total"
            if has_total_label:
                pairs = [(position, parse_strings([row.cells[position]])[0]) for position in row.number_positions]
            else:
                values = sample[list(sample_rows).index(row.index)]
                is_large = _exceeds_terms(values, sample[is_term[sample_offsets]], len(row_indices))
                pairs = [(positions[index], values[index]) for index in np.flatnonzero(is_large)]
            candidates = [
                (value, _parse_column(preview, position, row_indices[is_term])) for position, value in pairs if value
            ]
            is_summary = _is_total(candidates, len(row.number_positions), has_total_label)
        is_data[offset] &= not is_summary
    return row_indices[~is_data]


def _get_number_positions(preview: TablePreview) -> list[int]:
    """Return the positions of the columns of numbers."""
    return [position for position, column_format in preview.column_formats.items() if column_format.kind == "number"]


def _parse_column(preview: TablePreview, position: int, row_indices: Array) -> Array:
    """Return the numbers at `row_indices` in the column at `position`, with 0 for any other cell."""
    return np.nan_to_num(parse_numbers(select_rows(preview.columns[position], row_indices)).values, posinf=0, neginf=0)


def _classify_label(preview: TablePreview, row: Row) -> Literal["summary", "total", "other"]:
    """Classify the first text cell of `row`. With "total" or "other", the values of the row have to be checked."""
    position = min(set(row.nonempty_positions) - set(row.matching_positions), default=None)
    if position is None:
        return "other"
    label = normalize_text(row.cells[position]).rstrip(": ")
    is_summary = re.fullmatch(SUMMARY_LABEL_PATTERN, label)
    if not (is_summary or re.search(rf"\b({TOTAL_LABEL_PATTERN})\b", label)):
        return "other"
    if any(normalize_text(other.cells[position]) == label for other in preview.rows if other.index != row.index):
        return "other"  # a category, such as a rating of "average"
    if not is_summary:
        return "total"
    has_row_names = len({other.cells[position] for other in preview.body_rows}) == len(preview.body_rows)
    is_row_name = position == row.nonempty_positions[0] and (position in preview.column_formats or has_row_names)
    return "summary" if is_row_name else "total"


def _exceeds_terms(values: Array, terms: Array, n_rows: int) -> Array:
    """Return for each column whether `values` is large enough to be the total of `n_rows` rows that include `terms`."""
    min_ratio = 2 if n_rows > 10 * len(terms) else 1
    return abs(values) > min_ratio * np.maximum(abs(terms).max(axis=0, initial=0), 0.9 * abs(terms.sum(axis=0)))


def _is_total(candidates: list[tuple[float, Array]], n_numbers: int, has_total_label: bool) -> bool:
    """Return whether enough of a row's `n_numbers` numbers are column sums. The others may be averages or ratios.

    Each of `candidates` is a nonzero number of the row, and the terms of its column.
    """
    errors = np.array([abs(terms.sum() / value - 1) for value, terms in candidates])
    if has_total_label or not candidates:
        return bool((errors <= LABELED_TOTAL_RTOL).any())
    is_exact = errors <= UNLABELED_TOTAL_RTOL
    if is_exact.sum() == n_numbers > 1:
        return len(candidates[0][1]) >= MIN_UNLABELED_TOTAL_TERMS
    has_enough_terms = np.array([np.count_nonzero(terms) >= MIN_UNLABELED_TOTAL_TERMS for _, terms in candidates])
    has_enough_terms &= [not _is_doubling_sequence(value, terms) for value, terms in candidates]
    # Multiples of 100, such as prices, also sum to one another by chance.
    is_distinctive = np.array([abs(value) >= MIN_DISTINCTIVE_TOTAL and value % 100 != 0 for value, _ in candidates])
    n_approximate = np.count_nonzero(has_enough_terms & (errors <= 10 * UNLABELED_TOTAL_RTOL))  # the terms are rounded
    return bool(n_approximate > 1 or (has_enough_terms & is_exact & is_distinctive).any())


def _is_doubling_sequence(value: float, terms: Array) -> bool:
    """Return whether `value` continues a sequence such as 1, 2, 4, 8, where each value is near the sum of the rest."""
    largest_terms = np.unique(terms)[-3:]
    return len(largest_terms) == 3 and np.allclose(largest_terms * [8, 4, 2], value, rtol=0.01)


def _compute_subtotal_mask(
    preview: TablePreview, labels: pa.ChunkedArray, row_indices: Array, is_pivot_table: bool
) -> Array:
    """Return a mask of the `row_indices` that are subtotals, given their `labels` in one text column."""

    def match_labels(cells: pa.ChunkedArray, pattern: str) -> Array:
        """Return a mask of the `cells` that contain `pattern`."""
        return pc.match_substring_regex(cells, pattern, ignore_case=True).fill_null(False).to_numpy()

    is_subtotal = np.zeros(len(labels), bool)
    pattern = rf"(^|\s)({SUBTOTAL_LABEL_PATTERN}|{TOTAL_LABEL_PATTERN}|합계|合计|合計)($|[\s:])"
    if not len(offsets := np.flatnonzero(match_labels(labels, pattern))):
        return is_subtotal
    pattern = rf"^\s*({SUBTOTAL_LABEL_PATTERN}{'|.* total' if is_pivot_table else ''}):?\s*$"
    is_subtotal[offsets] = match_labels(select_rows(labels, offsets), pattern)

    # A merged label has its value in its first row only. It is recognized by spanning as many rows as the others.
    starts = np.flatnonzero(labels.is_valid().to_numpy())
    spans = np.diff(starts, append=len(labels))
    if len(data_spans := spans[~is_subtotal[starts]]) > 1 and not np.ptp(data_spans):
        is_subtotal[starts[is_subtotal[starts] & (spans == data_spans[0]), None] + np.arange(data_spans[0])] = True

    # Labels such as "Total North" are subtotals if most of them hold the sum of the group above, or of that below.
    if len(offsets) > 1 and not is_subtotal[offsets].all():
        bounds = np.concatenate([[-1], offsets, [len(labels)]])
        for position in _get_number_positions(preview)[:MAX_GROUP_TOTAL_COLUMNS]:
            values = _parse_column(preview, position, row_indices)
            cumulative_sums = np.concatenate([[0], values.cumsum()])
            group_sums = cumulative_sums[bounds[1:]] - cumulative_sums[bounds[:-1] + 1]
            group_sums[(np.diff(bounds) < 3) | (group_sums == 0)] = np.nan
            for sums in group_sums[:-1], group_sums[1:]:
                is_sum = np.isclose(sums, values[offsets], rtol=LABELED_TOTAL_RTOL, atol=0)
                if 2 * is_sum.sum() > len(offsets):
                    is_subtotal[offsets[is_sum]] = True
    return is_subtotal
