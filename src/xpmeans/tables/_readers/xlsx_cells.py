"""Corrections to the cell values of a worksheet, from parts of its XML that calamine does not report."""

import re
from collections import defaultdict
from typing import Any
from xml.etree import ElementTree

from xpmeans.tables._readers.xlsx import iter_sheet_cells, parse_column_letters

FULL_CALCULATION_REGEX = re.compile(rb"""\bfullCalcOnLoad=["'](?:1|true)""")
FORMULA_TAG_REGEX = re.compile(rb"<(?:\w+:)?f\b(?P<attributes>[^>]*)>")
EMPTY_RESULT_REGEX = re.compile(rb"</f>(?:<v\s*/>|<v></v>)?</c>")
ZERO_RESULT_REGEX = re.compile(rb"f>\s*<(?:\w+:)?v>0</")
ARRAY_RANGE_REGEX = re.compile(rb"""(?=.*\bt=["']array).*\bref=["']\w+:(?P<column>[A-Z]+)(?P<row>\d+)""")
STYLE_INDEX_REGEX = re.compile(rb"""\ss=["'](\d+)""")
ZERO_PADDED_FORMAT_REGEX = re.compile(r"00+(?:-0+)*")


def has_formulas_without_result(sheet_xml: bytes) -> bool:
    """Return whether any formula has no cached result, as in a workbook that a program generated."""
    formula_ends = (match.start() for match in EMPTY_RESULT_REGEX.finditer(sheet_xml))
    return any(b't="str"' not in sheet_xml[sheet_xml.rfind(b"<c ", 0, end) : end] for end in formula_ends)


def clear_placeholder_results(workbook_xml: bytes, sheet_xml: bytes, rows: list[list[Any]]) -> bool:
    """Empty, in `rows`, the formulas whose cached 0 is a placeholder. Return whether there are any.

    A library that cannot calculate stores 0 and sets `fullCalcOnLoad`, which a spreadsheet application removes. Its
    caller may supply results, so the zeros are real in a column where any formula has another result.
    """
    if not (FULL_CALCULATION_REGEX.search(workbook_xml) and ZERO_RESULT_REGEX.search(sheet_xml)):
        return False
    formula_rows_by_column = defaultdict[int, list[list[Any]]](list)
    for row_index, position, cell in iter_sheet_cells(sheet_xml):
        if formula_tag := FORMULA_TAG_REGEX.search(cell[0]):
            array_range = ARRAY_RANGE_REGEX.match(formula_tag["attributes"])  # only its first cell has the formula
            row_stop = int(array_range["row"]) if array_range else row_index + 1
            column_stop = parse_column_letters(array_range["column"]) if array_range else position + 1
            for column in range(position, min(column_stop, len(rows[0]))):
                formula_rows_by_column[column] += rows[row_index:row_stop]
    has_placeholders = False
    for column, formula_rows in formula_rows_by_column.items():
        if all(row[column] == "" or _is_zero(row[column]) for row in formula_rows):
            for row in formula_rows:
                has_placeholders |= row[column] != ""
                row[column] = ""
    return has_placeholders


def _is_zero(value: Any) -> bool:
    """Return whether `value` is a cached 0, which calamine converts to midnight or a zero duration in a date format."""
    return not isinstance(value, bool) and (value == 0 or str(value) in ("00:00:00", "0:00:00"))


def apply_zero_padding(styles_xml: bytes, sheet_xml: bytes, rows: list[list[Any]]) -> None:
    """Replace, in `rows`, each integer that has a zero-padded number format by the string that it displays as.

    A postal code such as 00501 is often stored as the number 501 with the format "00000", or "00000-0000".
    """
    if not (formats_by_style := _find_zero_padded_styles(styles_xml)):
        return
    for row_index, position, cell in iter_sheet_cells(sheet_xml):
        style = STYLE_INDEX_REGEX.search(cell["attributes"])
        number_format = formats_by_style.get(int(style[1]) if style else 0)
        if number_format and row_index < len(rows) and position < len(rows[0]):
            value = rows[row_index][position]
            if type(value) in (int, float) and value.is_integer():
                rows[row_index][position] = _format_zero_padded(int(value), number_format)


def _find_zero_padded_styles(styles_xml: bytes) -> dict[int, str]:
    """Return the number format of each cell style that pads with zeros, by style index."""
    if not re.search(rb"""Code=["']00""", styles_xml):
        return {}
    styles = ElementTree.fromstring(styles_xml)
    formats_by_id = {
        element.get("numFmtId"): re.sub(r'[\\"]|;@$', "", element.get("formatCode", ""))
        for element in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    formats = (formats_by_id.get(style.get("numFmtId"), "") for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return {index: code for index, code in enumerate(formats) if ZERO_PADDED_FORMAT_REGEX.fullmatch(code)}


def _format_zero_padded(value: int, number_format: str) -> str:
    """Format `value` with a `number_format` of zeros and hyphens. The first group takes any excess digits."""
    first_group, *other_groups = number_format.split("-")
    remainder = abs(value)
    suffix = ""
    for group in reversed(other_groups):
        remainder, digits = divmod(remainder, 10 ** len(group))
        suffix = f"-{digits:0{len(group)}}{suffix}"
    return f"{'-' * (value < 0)}{remainder:0{len(first_group)}}{suffix}"
