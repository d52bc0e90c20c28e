"""The reader for Excel workbooks."""

import datetime
import io
import math
import re
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from xpmeans.tables._formatting import format_names, quote_text
from xpmeans.tables._parsing.cell_formats import normalize_text
from xpmeans.tables._readers.layout import detect_layout
from xpmeans.tables._readers.table import ReadOptions, Table, check_byte_limit, check_shape_limits
from xpmeans.tables._readers.xlsx import XlsxSheet, parse_column_letters
from xpmeans.tables._readers.xlsx_cells import (
    apply_zero_padding,
    clear_placeholder_results,
    has_formulas_without_result,
)

MAX_UNCOMPRESSED_BYTES = 10**9
MAX_SHEET_CELLS = 25 * 10**6


def read_workbook(source_name: str, content: bytes, options: ReadOptions) -> Table:
    """Read one worksheet from the bytes of a workbook, as a `Table` of strings."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(content)) if content.startswith(b"PK") else None
        if archive:
            _check_archive(source_name, archive)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet_name, other_sheet_names = _select_sheet(source_name, workbook, options.sheet)
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
        rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        xlsx_sheet = archive and XlsxSheet.from_workbook(content, sheet_name)
        has_uncalculated_formulas = xlsx_sheet and rows and _correct_values(xlsx_sheet, rows)
    except (CalamineError, zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"{source_name} cannot be read as a workbook: {error}.") from error
    columns = list(zip(*rows, strict=True))
    string_columns = [pa.chunked_array([list(map(_format_cell, column))], pa.string()) for column in columns]
    table = detect_layout(source_name, string_columns, options.header, "sheet")
    if xlsx_sheet and not xlsx_sheet.is_template:
        table.write_with_column = xlsx_sheet.write_with_column
        table.workbook_suffix = ".xlsm" if xlsx_sheet.has_macros else ".xlsx"
    if has_uncalculated_formulas:
        table.add_omission_note(
            "Formulas without a saved result are treated as empty. "
            "Open and save the file in a spreadsheet application to calculate them."
        )
    for position, column in enumerate(columns):
        if any(type(value) is float and value % 1 for value in column):
            table.decimal_separators[position] = "."  # as `_format_cell` writes floats
    if other_sheet_names:
        note = f"Read the sheet {quote_text(sheet_name)}; the workbook also has {format_names(other_sheet_names)}."
        table.notes.insert(0, note)
    return table


def _check_archive(source_name: str, archive: zipfile.ZipFile) -> None:
    """Raise `ValueError` if `archive` is not a workbook, or exceeds the size limits.

    A sheet is loaded as a dense rectangle, so one cell in the last row and column costs as much as a full sheet.
    """
    if not any(member_name.startswith("xl/workbook") for member_name in archive.namelist()):
        raise ValueError(f"{source_name} is an archive, not an xlsx workbook; extract it, or save it as xlsx or CSV.")
    uncompressed_bytes = sum(member.file_size for member in archive.infolist())
    check_byte_limit(f"The uncompressed content of {source_name}", uncompressed_bytes, MAX_UNCOMPRESSED_BYTES)
    for member_name in archive.namelist():
        with archive.open(member_name) as member:
            prefix = member.read(4096)
            declared_corners = re.findall(rb'dimension ref="(?:\w+:)?([A-Z]+)(\d+)"', prefix)
            # The declared dimension includes cells that have only formatting, so measure the non-empty ones.
            if math.prod(_compute_sheet_shape(declared_corners)) > MAX_SHEET_CELLS:
                nonempty_cells = re.finditer(rb'<c r="([A-Z]+)(\d+)"[^>]*(?<!/)>', prefix + member.read())
                n_rows, n_columns = _compute_sheet_shape(cell.groups() for cell in nonempty_cells)
                check_shape_limits(f"A sheet of {source_name}", n_rows, n_columns, MAX_SHEET_CELLS)


def _compute_sheet_shape(references: Iterable[Sequence[bytes]]) -> tuple[int, int]:
    """Return (n_rows, n_columns) spanned by cell references such as (b"AB", b"12"), given in row order.

    Stops early once the shape exceeds `MAX_SHEET_CELLS`.
    """
    n_rows = 0
    last_column = b""
    for index, (column_letters, row_number) in enumerate(references):
        n_rows = int(row_number)
        last_column = max(last_column, column_letters, key=lambda letters: (len(letters), letters))
        if not index % 2**16 and n_rows * 26 ** (len(last_column) - 1) > MAX_SHEET_CELLS:
            break
    return n_rows, parse_column_letters(last_column)


def _correct_values(sheet: XlsxSheet, rows: list[list[Any]]) -> bool:
    """Clear placeholder results and apply zero padding in `rows`. Return whether any formula has no result."""
    workbook_xml, styles_xml, sheet_xml = sheet.read_xml()
    has_placeholders = clear_placeholder_results(workbook_xml, sheet_xml, rows)
    apply_zero_padding(styles_xml, sheet_xml, rows)
    return has_placeholders or has_formulas_without_result(sheet_xml)


def _select_sheet(source_name: str, workbook: CalamineWorkbook, requested_name: str | None) -> tuple[str, list[str]]:
    """Return the name of the sheet to read and, if none was requested, the names of the other visible sheets.

    The default is the largest visible sheet up to the first with at least 6 rows and 2 columns, to skip cover sheets.
    """
    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if requested_name is not None:
        names = [sheet.name for sheet in worksheets]
        for name in names:
            if normalize_text(name) == normalize_text(str(requested_name)):
                return name, []
        raise ValueError(f"{source_name} has no sheet {requested_name!r}. Available sheets: {format_names(names)}.")
    visible_names = [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    if not visible_names:
        raise ValueError(f"{source_name} has no visible worksheet.")
    selected_name = visible_names[0]
    if len(visible_names) == 1:
        return selected_name, []
    max_cell_count = 0
    for name in visible_names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        if (cell_count := sheet.height * sheet.width) > max_cell_count:
            selected_name = name
            max_cell_count = cell_count
        if sheet.width > 1 and sheet.height > 5:
            break
    return selected_name, [name for name in visible_names if name != selected_name]


def _format_cell(value: Any) -> str | None:
    """Convert a cell's value to a string, or to None if the cell is empty."""
    if type(value) is float:
        return repr(value).removesuffix(".0")
    if isinstance(value, CellError):
        return value.value
    if isinstance(value, datetime.timedelta):
        return f"{value // datetime.timedelta(hours=1)}:{value.seconds // 60 % 60:02}:{value.seconds % 60:02}"
    return str(value).upper() if isinstance(value, bool) else str(value) or None
