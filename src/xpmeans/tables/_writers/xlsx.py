"""Writing labeled rows as a new xlsx workbook."""

import datetime
import math
import re
from typing import Any, BinaryIO

import pyarrow as pa

from xpmeans._utils.array_api import Array
from xpmeans.tables._formatting import quote_text
from xpmeans.tables._readers import Table
from xpmeans.tables._writers.columns import (
    build_header_row,
    build_label_cells,
    convert_to_list,
    format_cells,
    prepend_index_columns,
    split_into_chunks,
)

# Excel's limits.
MAX_SHEET_ROWS = 2**20
MAX_SHEET_COLUMNS = 2**14
MAX_CELL_CHARACTERS = 32_767
MAX_SIGNIFICANT_DIGITS = 15

CANONICAL_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.([0-9]+))?")
SWAP_POINT_AND_COMMA = str.maketrans(".,", ",.")
DATE_FORMATS = {datetime.datetime: "yyyy-mm-dd hh:mm:ss", datetime.date: "yyyy-mm-dd", datetime.time: "hh:mm:ss"}


class _RoundTripFloat(float):
    """A float that formats as its `repr`. XlsxWriter's 16 digits are one too few for a round trip."""

    def __format__(self, format_spec: str) -> str:
        return repr(self).removesuffix(".0")


def write_xlsx(table: Table, labels: Array, file: BinaryIO) -> None:
    """Write `table` and its `labels` to one worksheet. Text becomes a number only if it displays unchanged."""
    import xlsxwriter

    label_cells = build_label_cells(table, labels)
    is_typed = table.source_kind == "typed"
    row_offset = int(is_typed)  # only a typed table's cells lack the header row
    table = prepend_index_columns(table)
    if len(label_cells) + row_offset > MAX_SHEET_ROWS or len(table.raw_columns) >= MAX_SHEET_COLUMNS:
        limits = f"{MAX_SHEET_ROWS:,} rows and {MAX_SHEET_COLUMNS:,} columns"
        raise ValueError(f"{table.source_name} is too large for xlsx, which holds {limits}; write .csv or .parquet.")
    with xlsxwriter.Workbook(file, {"constant_memory": True, "use_zip64": True}) as workbook:
        sheet = workbook.add_worksheet()
        cell_formats = dict[str, Any]()

        def get_cell_format(number_format: str) -> Any:
            if number_format not in cell_formats:
                cell_formats[number_format] = workbook.add_format({"num_format": number_format})
            return cell_formats[number_format]

        def write_cell(row: int, column: int, value: Any, *, parse_number: bool) -> None:
            has_decimal_comma = parse_number and table.decimal_separators.get(column) == ","
            number_text = value.translate(SWAP_POINT_AND_COMMA) if has_decimal_comma else value
            if parse_number and (n_decimals := _count_decimal_places(number_text)) is not None:
                has_trailing_zero = n_decimals and value.endswith("0")
                cell_format = get_cell_format(f"0.{'0' * n_decimals}") if has_trailing_zero else None
                sheet.write_number(row, column, _RoundTripFloat(number_text), cell_format)
            elif isinstance(value, bool):
                sheet.write_boolean(row, column, value)
            elif isinstance(value, int | float) and math.isfinite(value) and _is_representable_number(value):
                sheet.write_number(row, column, _RoundTripFloat(value))
            elif type(value) in DATE_FORMATS and _is_representable_date(value):
                sheet.write_datetime(row, column, value, get_cell_format(DATE_FORMATS[type(value)]))
            elif len(text := str(value)) > MAX_CELL_CHARACTERS:
                raise ValueError(f"The cell {quote_text(text)} is too long for xlsx; write .csv or .parquet.")
            else:  # not `sheet.write`, which converts text to formulas and links
                sheet.write_string(row, column, text)

        if is_typed:
            for column, name in enumerate(build_header_row(table)):
                write_cell(0, column, name, parse_number=False)
        parse_numbers = [not is_typed or pa.types.is_decimal(cells.type) for cells in table.raw_columns] + [True]
        for chunk in split_into_chunks(table):
            columns = [_convert_to_python_values(cells[chunk]) for cells in (*table.raw_columns, label_cells)]
            for row, values in enumerate(zip(*columns, strict=True), chunk.start + row_offset):
                for column, value in enumerate(values):
                    if value is not None and value == value:  # nulls and NaNs stay blank
                        parse_number = parse_numbers[column] and row != table.header_row_index
                        write_cell(row, column, value, parse_number=parse_number)


def _convert_to_python_values(cells: pa.ChunkedArray) -> list[Any]:
    """Return cells as Python objects: decimals as strings, and timestamps as `datetime` where that is lossless."""
    values = convert_to_list(format_cells(cells) if pa.types.is_decimal(cells.type) else cells)
    if pa.types.is_timestamp(cells.type):  # those with nanosecond resolution are pandas Timestamps
        return [value.to_pydatetime() if getattr(value, "nanosecond", None) == 0 else value for value in values]
    return values


def _count_decimal_places(text: str) -> int | None:
    """Return the number of decimal places if a worksheet can store and display `text` as a number, else None."""
    if not (match := CANONICAL_NUMBER.fullmatch(text)) or text == "-0":
        return None
    n_digits = len(text.strip("-").replace(".", ""))
    is_exact = n_digits <= MAX_SIGNIFICANT_DIGITS or (match[1] and repr(float(text)) == text)
    return len(match[1] or "") if is_exact else None


def _is_representable_number(number: float) -> bool:
    """Return whether a cell can store `number` exactly. Integers are limited to 15 digits."""
    return isinstance(number, float) or abs(number) < 10**MAX_SIGNIFICANT_DIGITS


def _is_representable_date(value: Any) -> bool:
    """Return whether a cell can store a date or time: no time zone, after 1900, and in whole milliseconds."""
    has_microseconds = getattr(value, "microsecond", 0) % 1000
    return getattr(value, "tzinfo", None) is None and getattr(value, "year", 2000) > 1900 and not has_microseconds
