"""Parsing of a column's cells as numbers."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xpmeans._utils.array_api import Array
from xpmeans.tables._parsing.cell_formats import CellFormat, detect_format, detect_formats
from xpmeans.tables._parsing.units import resolve_units

SAMPLE_SIZE = 1000  # cells
FAST_PATH_PROBE_SIZE = 8  # cells
FULL_WIDTH_PATTERN = r"[\x{ff01}-\x{ff5e}\x{ffe0}-\x{ffe6}]"
MAX_SINGLE_MAGNITUDE_RATIO = 100  # smallest value with the only suffix of a column, over the largest without it
STRING_TYPE_IDS = pa.string().id, pa.large_string().id
FLOAT64_CAST_OPTIONS = pc.CastOptions.unsafe(pa.float64())
EMPTY_INDICES = np.empty(0, np.intp)


class ParsedNumbers(NamedTuple):
    """A column as float64 values, with what parsing found out about its format."""

    values: Array  # (n_rows,) float64, with NaN for missing values and invalid cells
    invalid_rows: Array = EMPTY_INDICES  # indices of the cells that are neither missing nor a valid number
    unit: str = ""
    detected_decimal: str = ""  # the decimal separator that the cells imply, or ""
    # Indices of cells such as 1,234, whose separator was assumed to be the decimal one.
    ambiguous_rows: Array = EMPTY_INDICES
    has_thousands_separators: bool = False
    is_known_finite: bool = False  # if True, no value is NaN
    conflicting_rows: Array = EMPTY_INDICES  # the `invalid_rows` that hold a number in a unit that cannot be converted
    converted_units: tuple[str, ...] = ()  # the written units that were converted to `unit`
    ignored_flags: tuple[str, ...] = ()


def is_text(cells: pa.ChunkedArray) -> bool:
    """Return whether `cells` has the type `string` or `large_string`."""
    return cells.type.id in STRING_TYPE_IDS


def is_numeric(cells: pa.ChunkedArray) -> bool:
    """Return whether `cells` has a floating-point, integer or decimal type."""
    cell_type = cells.type
    return pa.types.is_floating(cell_type) or pa.types.is_integer(cell_type) or pa.types.is_decimal(cell_type)


def may_contain_bytes(cells: pa.ChunkedArray, byte_values: bytes) -> bool:
    """Return whether any of `byte_values` is in the data buffers of a string column.

    A slice shares its buffer with the neighboring cells, so it can give a false positive.
    """
    buffers = (chunk.buffers()[2].to_pybytes() for chunk in cells.chunks if len(chunk))
    return any(byte in buffer for buffer in buffers for byte in byte_values)


def sample_cells(cells: pa.ChunkedArray) -> pa.Array:
    """Return about `SAMPLE_SIZE` cells as `large_string`, from evenly spaced runs along the column."""
    if len(cells) > SAMPLE_SIZE:
        cells = cells.drop_null()
        stride = max(SAMPLE_SIZE, len(cells)) // 10
        runs = [cells.slice(start, SAMPLE_SIZE // 10) for start in range(0, len(cells), stride)]
        cells = pa.chunked_array([chunk for run in runs for chunk in run.chunks], cells.type)
    return _to_half_width_strings(cells)


def parse_numbers(cells: pa.ChunkedArray, decimal: str = "", target_unit: str | None = None) -> ParsedNumbers:
    """Convert a numeric or string column to float64.

    `decimal` is the decimal separator to assume in ambiguous cells such as 1,234; "" infers it from the other cells.
    Cells with a unit are converted to `target_unit` if all can be, and otherwise to a unit of the column's own.
    """
    if is_numeric(cells):
        return _mark_infinities_invalid(ParsedNumbers(_cast_to_float64(cells)))
    numbers = _try_parse_unformatted(cells, decimal)
    return _mark_infinities_invalid(numbers or _parse_formatted(_to_half_width_strings(cells), decimal, target_unit))


def try_parse_numbers_fast(cells: pa.ChunkedArray, decimal: str) -> ParsedNumbers | None:
    """Parse a string column of plain float literals with one cast; return None for any other column.

    Only the first few cells are inspected beforehand, because sampling would cost more than the cast.
    """
    if not is_text(cells) or decimal == ",":
        return None
    detected_decimal = ""
    for row_index in range(min(FAST_PATH_PROBE_SIZE, len(cells))):
        cell_format = detect_format(cells[row_index].as_py())
        if cell_format.kind not in ("number", "blank") or cell_format.decimal_separator == ",":
            return None
        if detected_decimal := cell_format.implied_decimal:
            break
    # A failing cast is slow, so a long column is tried on a prefix first.
    if len(cells) > 10 * SAMPLE_SIZE and not _try_cast_strings(cells[:SAMPLE_SIZE], detected_decimal):
        return None
    numbers = _try_cast_strings(cells, detected_decimal)
    return numbers and _mark_infinities_invalid(numbers)


def _mark_infinities_invalid(numbers: ParsedNumbers) -> ParsedNumbers:
    """Replace infinite values by NaN and add them to `invalid_rows`. Set `is_known_finite` if all are finite."""
    if np.count_nonzero(np.isfinite(numbers.values)) == len(numbers.values):
        return numbers._replace(is_known_finite=True)
    if not np.count_nonzero(is_infinite := np.isinf(numbers.values)):
        return numbers
    invalid_rows = np.union1d(numbers.invalid_rows, np.flatnonzero(is_infinite))
    return numbers._replace(values=np.where(is_infinite, np.nan, numbers.values), invalid_rows=invalid_rows)


def _cast_to_float64(cells: pa.ChunkedArray) -> Array:
    """Cast `cells` to a float64 NumPy array, with NaN for null."""
    if pa.types.is_decimal(cells.type):  # Arrow's direct conversion of decimals is not correctly rounded
        cells = cells.cast(pa.string())
    if cells.type != pa.float64():
        cells = pc.call_function("cast", [cells], FLOAT64_CAST_OPTIONS)
    return cells.to_numpy(zero_copy_only=False)


def _to_half_width_strings(cells: pa.ChunkedArray) -> pa.Array:
    """Return one contiguous `large_string` array, with full-width digits and signs converted to half-width."""
    strings = cells.cast(pa.large_string()).combine_chunks()
    # In UTF-8, every full-width character starts with 0xEF.
    if not len(strings) or strings.buffers()[2].to_pybytes().find(b"\xef") < 0:
        return strings
    # Normalizing every cell would turn 10² into 102.
    has_full_width = pc.match_substring_regex(strings, FULL_WIDTH_PATTERN)
    return pc.if_else(has_full_width, pc.utf8_normalize(strings, "NFKC"), strings)


def _try_parse_unformatted(cells: pa.ChunkedArray, decimal: str) -> ParsedNumbers | None:
    """Parse numbers without units or thousands separators, and missing values, with one cast.

    Returns None if a sample of `cells` has any other format, or if the cast of the whole column fails.
    """
    sample = sample_cells(cells)
    format_codes, formats = detect_formats(sample)
    detected_decimal = max((cell_format.implied_decimal for cell_format in formats), default="")
    expected_decimal = detected_decimal or "."
    if decimal not in ("", expected_decimal):
        return None
    if not all(_is_unformatted(cell_format, expected_decimal) for cell_format in formats):
        return None
    if any(is_missing_format := [cell_format.kind != "number" for cell_format in formats]):
        missing_tokens = sample.filter(np.array(is_missing_format)[format_codes]).drop_null().unique()
        if len(missing_tokens):
            cells = pc.if_else(pc.is_in(cells, missing_tokens.cast(cells.type)), None, cells)
    return _try_cast_strings(cells, detected_decimal)


def _is_unformatted(cell_format: CellFormat, decimal: str) -> bool:
    """Return whether the format is blank, missing, or only digits with an optional minus sign and `decimal`."""
    if cell_format.kind != "number":
        return cell_format.kind in ("blank", "missing")
    return (
        cell_format.decimal_separator in ("", decimal)
        and not cell_format.thousands_separator
        and not cell_format.suffix_length
        and cell_format.prefix_length <= cell_format.is_negative
    )


def _try_cast_strings(cells: pa.ChunkedArray, detected_decimal: str) -> ParsedNumbers | None:
    """Cast strings to float64. `detected_decimal` is the decimal separator that some cell implies, or "".

    Returns None if the cast fails, or if the cells contain "." although no decimal separator was detected.
    """
    with suppress(pa.ArrowInvalid):
        if detected_decimal == ",":
            cells = pa.chunked_array(map(_swap_periods_and_commas, cells.chunks), cells.type)
        values = _cast_to_float64(cells)
        if detected_decimal or not may_contain_bytes(cells, b"."):
            return ParsedNumbers(values, detected_decimal=detected_decimal)
    return None


def _swap_periods_and_commas(cells: pa.Array) -> pa.Array:
    """Return a copy of a string array with "." and "," exchanged."""
    validity_buffer, offsets_buffer, data_buffer = cells.buffers()
    swapped_data = pa.py_buffer(data_buffer.to_pybytes().translate(bytes.maketrans(b".,", b",.")))
    buffers = [validity_buffer, offsets_buffer, swapped_data]
    return pa.Array.from_buffers(cells.type, len(cells), buffers, offset=cells.offset)


def _parse_formatted(cells: pa.Array, decimal: str, target_unit: str | None) -> ParsedNumbers:
    """Parse `large_string` cells of any format, one format at a time. Cells in a conflicting unit become infinity."""
    format_codes, formats = detect_formats(cells)
    unit_counts = Counter[str]()
    decimal_counts = Counter[str]()
    for cell_format, count in zip(formats, np.bincount(format_codes).tolist(), strict=True):
        if cell_format.kind == "number":
            unit_counts[cell_format.written_unit] += count
            if cell_format.implied_decimal:
                decimal_counts[cell_format.implied_decimal] += count
    flags = {cell_format.written_unit for cell_format in formats if cell_format.may_be_flag}
    unit, factors = resolve_units(unit_counts, flags, target_unit)
    detected_decimal = max(decimal_counts, key=decimal_counts.__getitem__, default="")
    decimal = decimal or detected_decimal

    values = np.full(len(cells), np.nan)
    invalid_codes = []
    ambiguous_codes = []
    conflicting_rows = EMPTY_INDICES
    is_scaled = np.zeros(len(cells), bool)  # set if the column has only one suffix, and it is a magnitude
    has_thousands_separators = False
    for code, cell_format in enumerate(formats):
        if cell_format.kind == "number":
            if cell_format.is_ambiguous and not decimal:
                ambiguous_codes.append(code)
            elif cell_format.is_ambiguous and (separator := cell_format.decimal_separator) != decimal:
                cell_format = cell_format._replace(thousands_separator=separator, decimal_separator="")
            row_indices = np.flatnonzero(format_codes == code)
            converted = _convert_cells(cells.take(row_indices), cell_format)
            has_thousands_separators |= bool(cell_format.thousands_separator)
            if factor := factors.get(cell_format.written_unit):
                values[row_indices] = converted * factor
                if factor > 1 and not unit and target_unit is None and len(unit_counts) == 2 and "" in unit_counts:
                    is_scaled[row_indices] = True
            else:  # only zero is the same in every unit
                values[row_indices] = np.where(converted == 0, 0, np.inf)
                conflicting_rows = np.union1d(conflicting_rows, row_indices[converted != 0])
        elif cell_format.kind in ("date", "text"):
            invalid_codes.append(code)
    if is_scaled.any():
        largest_other_value = np.nanmax(np.abs(values[~is_scaled]))
        if np.abs(values[is_scaled]).min() > MAX_SINGLE_MAGNITUDE_RATIO * largest_other_value:
            if is_scaled.sum() == 1:  # a typo, such as 12k among 1.5
                values[is_scaled] = np.inf
                factors = {}
            elif largest_other_value:  # the other cells omit the suffix, as in 290 among 300 K
                unit = next(filter(None, unit_counts))
                values[is_scaled] /= factors[unit]
                factors = {}
    invalid_rows, ambiguous_rows = (
        np.flatnonzero(np.isin(format_codes, codes)) if codes else EMPTY_INDICES
        for codes in (invalid_codes, ambiguous_codes)
    )
    return ParsedNumbers(
        values,
        invalid_rows,
        unit,
        detected_decimal,
        ambiguous_rows,
        has_thousands_separators,
        conflicting_rows=conflicting_rows,
        converted_units=tuple(sorted(name for name, factor in factors.items() if name and factor != 1)),
        ignored_flags=() if unit else tuple(sorted(flag for flag in flags if factors.get(flag) == 1)),
    )


def _convert_cells(cells: pa.Array, cell_format: CellFormat) -> Array:
    """Convert `large_string` cells that all have the number format `cell_format` to float64."""
    if cell_format.prefix_length or cell_format.suffix_length:
        stop = -cell_format.suffix_length or 2**31
        digits = pc.binary_slice(cells.cast(pa.large_binary()), cell_format.prefix_length, stop)
        cells = digits.view(pa.large_string())
    if cell_format.thousands_separator:
        cells = pc.replace_substring(cells, cell_format.thousands_separator, "")
    if cell_format.decimal_separator == ",":
        cells = pc.replace_substring(cells, ",", ".")
    return _cast_to_float64(cells) * (-1 if cell_format.is_negative else 1)
