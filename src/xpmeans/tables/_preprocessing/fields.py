"""The columns of a table as `Field` objects, each with an inferred type and lazily parsed values."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xpmeans._utils.array_api import Array
from xpmeans._utils.formatting import MAX_LISTED_ITEMS
from xpmeans._utils.parallel import ThreadPool
from xpmeans.tables._formatting import format_count, format_examples, format_names, quote_text
from xpmeans.tables._parsing.categories import (
    ParsedCategories,
    cast_to_string,
    decode_column,
    encode_as_dictionary,
    parse_categories,
)
from xpmeans.tables._parsing.cell_formats import OPPOSITE_SEPARATOR, detect_format, detect_formats, normalize_text
from xpmeans.tables._parsing.numbers import (
    ParsedNumbers,
    is_numeric,
    is_text,
    parse_numbers,
    sample_cells,
    try_parse_numbers_fast,
)
from xpmeans.tables._preprocessing.column_stats import ColumnStats, InvalidCells
from xpmeans.tables._readers import Table

MAX_INVALID_FRACTION = 0.1  # of the non-missing cells of a numeric column
# With more invalid cells than that, a column is still numeric if they are a few tokens among many distinct numbers.
MAX_DISTINCT_INVALID_TOKENS = 3
MIN_DISTINCT_NUMBERS = 11
# Fewer integers than this among numbers with three decimals may be manual entries, and are not evidence.
MIN_UNAMBIGUOUS_FRACTION = 0.05
MAX_ROWS_FOR_SINGLE_THREAD = 100_000  # up to this size, threads would only contend for the GIL
STRING_PARSING_COST = 10  # per cell, relative to a cell of a numeric type
CENSORED_VALUE_PATTERN = r"^\s*[<>≤≥].*\d|\d\pL*\+\s*$"  # as in "<0.5" and "100+"
WEAK_HINT = "?"  # the ambiguous separator may be a thousands separator, but the evidence is inconclusive

FieldKind = Literal["number", "text", "date", "other", "empty"]


class MissingValueCodes(NamedTuple):
    """The user-defined codes for a missing value."""

    tokens: tuple[str, ...] = ()  # every code, as normalized text
    numbers: tuple[float, ...] = ()  # the codes that parse as numbers

    @classmethod
    def from_codes(cls, codes: Any) -> MissingValueCodes:
        """Build from the `missing` parameter: None, one string or number, or an iterable of them."""
        codes = [] if codes is None else [codes] if isinstance(codes, str | Real) else list(codes)
        if not codes:
            return cls()
        tokens = [str(code).removesuffix(".0") if isinstance(code, Real) else str(code) for code in codes]
        values = parse_numbers(pa.chunked_array([tokens], pa.string())).values
        return cls(tuple(map(normalize_text, tokens)), tuple(values[~np.isnan(values)].tolist()))


@dataclass(eq=False)
class Field:
    """One column of a `Table`. Its type and parsed values are computed on first use and cached."""

    table: Table
    position: int
    missing_codes: MissingValueCodes
    assumed_decimal: str = ""  # the decimal separator for ambiguous cells; "" infers it from the column
    target_unit: str | None = None  # the unit of the model or the sample that the numbers must match
    target_categories: Collection[str | None] | None = None  # the categories of the model that the cells must match

    @property
    def name(self) -> str:
        """The column's unique name."""
        return self.table.column_names[self.position]

    @cached_property
    def cells(self) -> pa.ChunkedArray:
        """The cells of the data rows, without dictionary encoding."""
        return decode_column(self.table.get_column(self.position))

    @cached_property
    def kind(self) -> FieldKind:
        """The inferred type of the column. For strings, it is the type that most cells have."""
        cells = self.cells
        if cells.null_count == len(cells):
            return "empty"
        if pa.types.is_temporal(cells.type):
            return "date"
        if not (is_text(cells) or is_numeric(cells) or pa.types.is_boolean(cells.type)):
            return "other"
        if pa.types.is_dictionary(self.table.raw_columns[self.position].type) or pa.types.is_boolean(cells.type):
            return "text"
        if is_text(cells) and not self._fast_path_numbers:
            format_codes, formats = detect_formats(sample_cells(self._masked_cells))
            kind_counts = Counter[str]()
            for cell_format, count in zip(formats, np.bincount(format_codes).tolist(), strict=True):
                kind_counts[cell_format.kind] += count
            if max(kind_counts["date"], kind_counts["text"]) > 4 * kind_counts["number"]:
                return "date" if kind_counts["date"] > kind_counts["text"] else "text"
        if not self.n_present:
            return "text" if len(self.numbers.invalid_rows) else "empty"
        return "number" if self._are_invalid_cells_tolerable() else "text"

    @cached_property
    def numbers(self) -> ParsedNumbers:
        """The cells parsed as numbers, with NaN for the user-defined missing-value codes."""
        cells = self._masked_cells
        if not (is_text(cells) or is_numeric(cells)):
            cells = cells.cast(pa.int8()) if pa.types.is_boolean(cells.type) else cast_to_string(cells)
        numbers = self._fast_path_numbers or parse_numbers(cells, self.assumed_decimal, self.target_unit)
        if self.missing_codes.numbers:
            missing_codes = np.array(
                self.missing_codes.numbers, np.float32 if pa.types.is_float32(cells.type) else np.float64
            )
            values = np.where(np.isin(numbers.values, missing_codes), np.nan, numbers.values)
            return numbers._replace(values=values, is_known_finite=False)
        return numbers

    @cached_property
    def present_values(self) -> Array:
        """The parsed numbers that are not NaN."""
        values = self.numbers.values
        return values if self.numbers.is_known_finite else values[~np.isnan(values)]

    @cached_property
    def stats(self) -> ColumnStats:
        """Statistics of `present_values`. In the sample of a streamed file, the scan sets those of the whole file."""
        return ColumnStats.from_values(self.present_values, len(self.cells))

    @cached_property
    def invalid_cells(self) -> InvalidCells:
        """The count and first examples of the cells that do not parse as numbers. Set by the scan like `stats`."""
        invalid_rows = self.numbers.invalid_rows
        return InvalidCells(len(invalid_rows), self._format_examples(invalid_rows) if len(invalid_rows) else ())

    @property
    def decimal_separator(self) -> str:
        """The assumed or detected decimal separator, or "" if it is unknown."""
        return self.assumed_decimal or self.numbers.detected_decimal

    @property
    def n_present(self) -> int:
        """The number of cells that hold a valid number."""
        return len(self.present_values)

    @cached_property
    def dictionary_encoded(self) -> pa.DictionaryArray:
        """The cells as dictionary-encoded strings."""
        return encode_as_dictionary(self.cells)

    @cached_property
    def categories(self) -> ParsedCategories:
        """The cells parsed as categories."""
        declared_names = self.target_categories or ()
        if self.target_categories is None and pa.types.is_dictionary(self.table.raw_columns[self.position].type):
            declared_names = self.dictionary_encoded.dictionary.to_pylist()
        return parse_categories(self.dictionary_encoded, self.missing_codes.tokens, declared_names)

    def set_decimal(self, decimal: str) -> None:
        """Set the decimal separator for ambiguous cells, and invalidate the cached numbers."""
        self.assumed_decimal = decimal
        self._invalidate_numbers()

    def set_target_unit(self, unit: str) -> None:
        """Convert the numbers to `unit` from now on, if they are text and their units allow it."""
        if unit != self.target_unit and is_text(self.cells):
            numbers = self.numbers
            self.target_unit = unit
            has_own_conversion = numbers.converted_units or len(numbers.invalid_rows)
            if numbers.unit not in ("", unit) or has_own_conversion:
                self._invalidate_numbers()

    def set_missing_numbers(self, missing_codes: MissingValueCodes) -> None:
        """Treat these codes, which are all numbers, as missing from now on. Plain numbers are not parsed again."""
        self.missing_codes = missing_codes
        self._invalidate(Field.kind, Field.categories, Field.numbers, Field.present_values, Field.stats)

    def _invalidate_numbers(self) -> None:
        """Discard the cached numbers, and everything that is computed from them."""
        self._invalidate(
            Field._fast_path_numbers, Field.numbers, Field.present_values, Field.stats, Field.invalid_cells
        )

    def _invalidate(self, *cached_properties: Any) -> None:
        """Discard the values of `cached_properties`."""
        for descriptor in cached_properties:
            vars(self).pop(descriptor.attrname, None)

    def describe_cells(self, row_indices: Array) -> str:
        """Describe the cells at `row_indices` for a message, as in "'abc' in row 3"."""
        return format_examples(self._format_examples(row_indices), len(row_indices))

    def _format_examples(self, row_indices: Array) -> tuple[str, ...]:
        """Return "<value> in row <number>" for the first few of `row_indices`."""
        example_indices = row_indices[:MAX_LISTED_ITEMS]
        values = (quote_text(self.cells[index].as_py()) for index in example_indices.tolist())
        row_numbers = self.table.get_row_numbers(example_indices)
        return tuple(f"{value} in row {row_number}" for value, row_number in zip(values, row_numbers, strict=True))

    @cached_property
    def _fast_path_numbers(self) -> ParsedNumbers | None:
        """The parsed numbers if the column consists of plain float literals, otherwise None."""
        return try_parse_numbers_fast(self._masked_cells, self.assumed_decimal)

    @cached_property
    def _masked_cells(self) -> pa.ChunkedArray:
        """The cells, with null for the user-defined missing-value codes that are not numbers."""
        tokens = [token for token in self.missing_codes.tokens if detect_format(token).kind != "number"]
        if not (tokens and is_text(self.cells)):
            return self.cells
        is_missing = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(self.cells)), pa.array(tokens, self.cells.type))
        return pc.if_else(is_missing, None, self.cells)

    def _are_invalid_cells_tolerable(self) -> bool:
        """Return whether the column counts as numeric despite its invalid cells."""
        invalid_rows = self.numbers.invalid_rows
        n_invalid = len(invalid_rows)
        if n_invalid <= max(1, MAX_INVALID_FRACTION * (n_invalid + self.n_present)) or is_numeric(self.cells):
            return True
        # Among measurements, a repeated token denotes a missing value. Among 1, 2 and "3+" it is a category.
        n_tokens = pc.count_distinct(self.cells.take(invalid_rows)).as_py()
        return (
            n_tokens <= MAX_DISTINCT_INVALID_TOKENS
            and len(self.cells.drop_null().unique()) - n_tokens >= MIN_DISTINCT_NUMBERS
        )


def map_fields[T](function: Callable[[Field], T], fields: Sequence[Field], cell_cost: int = 1) -> list[T]:
    """Apply `function` to each field, in threads if the row count times the relative `cell_cost` is large."""
    table = fields[0].table
    with ThreadPool(table.n_threads if cell_cost * table.n_rows > MAX_ROWS_FOR_SINGLE_THREAD else 1) as pool:
        return pool.run_chunks(function, fields)


def parse_fields(
    table: Table, missing: MissingValueCodes, decimal: str | None, default_decimal: str = ""
) -> list[Field]:
    """Return a `Field` for each column, and record the decimal separators in `table.decimal_separators`.

    `decimal` is the user's decimal separator. `default_decimal` applies if no column of `table` implies one.
    """
    fields = [
        Field(table, position, missing, table.decimal_separators.get(position, decimal or ""))
        for position in range(len(table.raw_columns))
    ]
    map_fields(lambda field: field.kind, fields, 1 if table.source_kind == "typed" else STRING_PARSING_COST)
    numeric_fields = [field for field in fields if field.kind == "number"]
    _resolve_ambiguous_decimals(numeric_fields, default_decimal)
    table.decimal_separators |= {
        field.position: field.decimal_separator for field in numeric_fields if field.decimal_separator
    }
    return fields


def _resolve_ambiguous_decimals(numeric_fields: list[Field], default_decimal: str) -> None:
    """Set the decimal separator of each field that has ambiguous cells, where it can be inferred."""
    hints = {field: _compute_decimal_hint(field) for field in numeric_fields if len(field.numbers.ambiguous_rows)}
    detected_decimals = {field.numbers.detected_decimal for field in numeric_fields} - {""}
    confirmed_decimals = detected_decimals or {default_decimal} - {""}
    table_decimals = confirmed_decimals or set(hints.values()) - {"", WEAK_HINT}
    for field, hint in hints.items():
        if decimal := _infer_decimal(field, hint, table_decimals, is_confirmed=bool(confirmed_decimals)):
            field.set_decimal(decimal)


def _get_ambiguous_separator(field: Field) -> str:
    """Return the separator, "." or ",", in the field's first ambiguous cell."""
    return detect_format(normalize_text(field.cells[field.numbers.ambiguous_rows[0]].as_py())).decimal_separator


def _compute_decimal_hint(field: Field) -> str:
    """Return the decimal separator suggested by a mix of cells such as 1.200 and 950, `WEAK_HINT`, or "" for none."""
    ambiguous_rows = field.numbers.ambiguous_rows
    if np.count_nonzero(field.present_values) - len(ambiguous_rows) < MIN_UNAMBIGUOUS_FRACTION * field.n_present:
        return ""
    # A format that pads to three decimals would also have written 950 as 950.000.
    has_trailing_zero = pc.any(pc.match_substring_regex(field.cells.take(ambiguous_rows), r"[.,]\d\d0")).as_py()
    return OPPOSITE_SEPARATOR[_get_ambiguous_separator(field)] if has_trailing_zero else WEAK_HINT


def _infer_decimal(field: Field, hint: str, table_decimals: set[str], *, is_confirmed: bool) -> str:
    """Return the likely decimal separator of a field with ambiguous cells, or "" if it cannot be inferred.

    `hint` is the field's `_compute_decimal_hint`. `table_decimals` are the decimal separators of the table's columns:
    detected or default ones if `is_confirmed`, otherwise only hints.
    """
    ambiguous_separator = _get_ambiguous_separator(field)
    column_separator = field.table.separator
    is_comma_confirmed = is_confirmed and table_decimals == {","}
    if field.numbers.unit in ("$", "£", "¥") and not is_comma_confirmed:
        return "."
    if column_separator == ",":  # decimal commas are rare in comma-separated files
        if is_comma_confirmed:
            return ","
        return "" if "," in (hint, *table_decimals) and not is_confirmed else "."
    if hint == OPPOSITE_SEPARATOR[ambiguous_separator]:
        return hint if table_decimals != {ambiguous_separator} else ""
    if len(table_decimals) == 1:
        return next(iter(table_decimals))
    return "." if ambiguous_separator == "." and column_separator != ";" and not hint else ""


def check_numbers_unambiguous(field: Field) -> None:
    """Raise `ValueError` if the field has conflicting units, censored values or an ambiguous decimal separator."""
    unit = field.numbers.unit
    # In a column without a unit, a single suffix is a typo, such as 1O, and is reported as an invalid cell.
    if len(conflicting_rows := field.numbers.conflicting_rows) > (0 if unit else 1):
        expected = f"the unit {quote_text(unit)}" if unit else "numbers without a unit"
        raise ValueError(
            f"Column {quote_text(field.name)} has {field.describe_cells(conflicting_rows)}, which cannot be converted "
            f"to {expected}. Write the column in one unit, or fit with the column in exclude (--exclude)."
        )
    # Censored values lie at an extreme of the column, so treating them as missing would bias the clusters.
    if len(invalid_rows := field.numbers.invalid_rows) > 1 and is_text(field.cells):
        is_censored = pc.match_substring_regex(field.cells.take(invalid_rows), CENSORED_VALUE_PATTERN).to_numpy()
        if len(censored_rows := invalid_rows[is_censored]) > 1:
            raise ValueError(
                f"Column {quote_text(field.name)} has {field.describe_cells(censored_rows)}, which are bounds, not "
                "values. Replace them with numbers, or fit with them in missing (--missing) to treat them as missing."
            )
    if len(ambiguous_rows := field.numbers.ambiguous_rows):
        example = field.describe_cells(ambiguous_rows[:1])
        raise ValueError(
            f"Column {quote_text(field.name)} has {example}, which is ambiguous: it could contain a decimal "
            "separator or a thousands separator. Set decimal (--decimal) to '.' or ','."
        )


def build_number_notes(fields: Sequence[Field]) -> Iterator[str]:
    """Yield notes on the separators, units and invalid cells of these numeric fields."""
    if names := [field.name for field in fields if field.decimal_separator == ","]:
        yield f"Commas were parsed as decimal separators in {format_names(names)}."
    if names := [field.name for field in fields if field.numbers.has_thousands_separators]:
        yield f"Thousands separators were removed in {format_names(names)}."
    for unit in dict.fromkeys(field.numbers.unit for field in fields if field.numbers.unit):
        names = [field.name for field in fields if field.numbers.unit == unit]
        yield f"The values of {format_names(names)} have the unit {quote_text(unit)}."
    for field in fields:
        if units := field.numbers.converted_units:
            target = quote_text(field.numbers.unit) if field.numbers.unit else "plain numbers"
            yield f"In {quote_text(field.name)}, values in {format_names(units)} were converted to {target}."
    if names := [field.name for field in fields if field.numbers.ignored_flags]:
        flags = sorted({flag for field in fields for flag in field.numbers.ignored_flags})
        yield f"Ignored the flags after numbers ({format_names(flags)}) in {format_names(names)}."
    for field in fields:
        if field.invalid_cells.count:
            yield build_invalid_cells_note(field.name, field.invalid_cells)


def build_invalid_cells_note(column_name: str, invalid_cells: InvalidCells) -> str:
    """Return the note that reports the invalid cells of a numeric column."""
    count = format_count(invalid_cells.count, "cell")
    examples = format_examples(invalid_cells.examples, invalid_cells.count)
    quoted_name = quote_text(column_name)
    return f"Column {quoted_name} has {count} with an invalid number or unit, treated as missing: {examples}."


class FieldLookup:
    """Looks up fields by exact name or code, and otherwise ignoring case, whitespace and underscores."""

    def __init__(self, fields: list[Field]) -> None:
        self._fields = fields
        self._field_by_name = {field.name: field for field in fields}
        self._field_by_code = dict(zip(fields[0].table.column_codes, fields, strict=False))

    @cached_property
    def _fields_by_key(self) -> dict[str, list[Field]]:
        """The fields, grouped by `_get_lookup_key` of their names."""
        fields_by_key = dict[str, list[Field]]()
        for field in self._fields:
            fields_by_key.setdefault(_get_lookup_key(field.name), []).append(field)
        return fields_by_key

    def get_field(self, name: str) -> Field | None:
        """Return the field that `name` matches, or None if it matches none or several."""
        if field := self._field_by_name.get(name) or self._field_by_code.get(name):
            return field
        matches = self._fields_by_key.get(_get_lookup_key(name), [])
        return matches[0] if len(matches) == 1 else None

    def suggest_name(self, name: str) -> str:
        """Return a sentence that suggests the column closest to `name`, or lists the columns if none is close."""
        if close_keys := difflib.get_close_matches(_get_lookup_key(name), self._fields_by_key, n=1):
            return f"Did you mean {self._fields_by_key[close_keys[0]][0].name!r}?"
        return f"Available columns: {format_names(self._field_by_name)}."

    def find_fields(self, selectors: Any) -> list[Field]:
        """Return the distinct fields that one selector, or an iterable of them, refers to.

        A selector is a position, a name, or a string of comma-separated names.
        """
        if isinstance(selectors, str) or not isinstance(selectors, Iterable):
            selectors = [selectors]
        return list(dict.fromkeys(field for selector in selectors for field in self._resolve_selector(selector)))

    def _resolve_selector(self, selector: Any) -> list[Field]:
        """Return the fields that one selector refers to. Raise `ValueError` for an unknown column."""
        if field := self.get_field(str(selector)):
            return [field]
        if isinstance(selector, Integral) and not isinstance(selector, bool) and 0 <= int(selector) < len(self._fields):
            return [self._fields[int(selector)]]
        names = re.split("[,\N{FULLWIDTH COMMA}]", str(selector))
        for stop in range(len(names) - 1, 0, -1):  # longest prefix first, because a name may contain commas
            if field := self.get_field(",".join(names[:stop])):
                return [field, *self._resolve_selector(",".join(names[stop:]))]
        source_name = self._fields[0].table.source_name
        raise ValueError(f"There is no column {names[0]!r} in {source_name}. {self.suggest_name(names[0])}")


def _get_lookup_key(name: str) -> str:
    """Return `name` normalized, without whitespace and underscores."""
    return re.sub(r"[\s_]", "", normalize_text(name))
