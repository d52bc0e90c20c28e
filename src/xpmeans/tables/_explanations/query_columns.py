"""Feature columns as `DataFrame.query` evaluates them, and conditions on them as query text.

A rule is scored as it is written. So a missing-value code such as -200 is a number here, and a category lists every
spelling that the fit merged.
"""

import keyword
import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from xpmeans._utils.array_api import Array
from xpmeans.tables._formatting import UNPRINTABLE_PATTERN, escape_unprintable
from xpmeans.tables._preprocessing.column_selection import ColumnSelection
from xpmeans.tables._preprocessing.fields import Field
from xpmeans.tables._readers import Table, TableSource
from xpmeans.tables._readers.vectors import find_vector_positions

# pandas splits a query at line separators, and resolves these names as constants or variables, even in backticks.
RESERVED_NAME_PATTERN = re.compile("[\u2028\u2029]|^[Ii]nf$|__pd_eval_local_")
BOOLEANS_BY_TEXT = {"true": True, "false": False}

type Operator = Literal["<=", ">", "in", "not in", "isna", "notna"]


@dataclass(eq=False)
class QueryColumn:
    """A feature column. Its values are numbers, or indices into `spellings`, with NaN for a missing value."""

    field: Field
    identifier: str  # the column's name in a query
    is_categorical: bool

    @property
    def spellings(self) -> dict[int, list[Any]]:
        """The distinct cell values of each category."""
        return self._encoded_categories[1]

    def read_values(self, batch_field: Field) -> Array:
        """Return the values of `batch_field`, which is `field` itself or one batch of it."""
        if self.is_categorical:  # categorical features are never streamed
            return self._encoded_categories[0]
        cells = batch_field.cells
        if pa.types.is_floating(cells.type):  # pandas compares in the column's own precision
            return cells.to_numpy()
        if batch_field.missing_codes.numbers:
            batch_field = replace(batch_field, missing_codes=batch_field.missing_codes._replace(numbers=()))
        return batch_field.numbers.values

    @cached_property
    def _encoded_categories(self) -> tuple[Array, dict[int, list[Any]]]:
        """The value of each row, and `spellings`."""
        encoded = self.field.cells.dictionary_encode("encode").combine_chunks()
        entry_indices = encoded.indices.to_numpy()
        entries = encoded.dictionary.to_pylist()
        if self.field.table.source_kind != "typed":
            entries = _convert_text_entries(entries)
        entry_codes = np.zeros(len(entries))
        entry_codes[entry_indices] = self.field.categories.codes
        spellings = dict[int, list[Any]]()
        for index, entry in enumerate(entries):
            if entry is None or (isinstance(entry, float) and math.isnan(entry)):
                entry_codes[index] = np.nan
            elif entry not in (literals := spellings.setdefault(int(entry_codes[index]), [])):
                literals.append(entry)
        return entry_codes.take(entry_indices), spellings


class Condition(NamedTuple):
    """A test of one column."""

    column: QueryColumn
    operator: Operator
    operand: Any = None  # a threshold, or a list of category codes
    includes_missing: bool = False  # adds "or isna" to a threshold

    @property
    def n_terms(self) -> int:
        """The number of elementary conditions in the text."""
        return 1 + self.includes_missing

    def evaluate(self, values: Array) -> Array:
        """Return the mask of the `values`, from `QueryColumn.read_values`, that pass."""
        match self.operator:
            case "<=":
                return ~(values > self.operand) if self.includes_missing else values <= self.operand
            case ">":
                return ~(values <= self.operand) if self.includes_missing else values > self.operand
            case "in" | "not in":
                return np.isin(values, self.operand, invert=self.operator == "not in")
        return np.isnan(values) == (self.operator == "isna")

    def format_query(self) -> str:
        """Return the condition as an expression for `DataFrame.query`."""
        name = self.column.identifier
        if self.operator in ("isna", "notna"):
            return f"{name}.{self.operator}()"
        if self.operator in ("<=", ">"):
            comparison = f"{name} {self.operator} {_format_literal(self.operand)}"
            return f"({comparison} or {name}.isna())" if self.includes_missing else comparison
        literals = [literal for code in self.operand for literal in self.column.spellings[code]]
        # With a nullable number, != would not match the missing values.
        if len(literals) == 1 and (self.operator == "in" or isinstance(literals[0], str)):
            return f"{name} {'==' if self.operator == 'in' else '!='} {_format_literal(literals[0])}"
        return f"{name} {self.operator} [{', '.join(map(_format_literal, literals))}]"


def build_query_columns(selection: ColumnSelection, source: TableSource, *, is_file: bool) -> list[QueryColumn]:
    """Return the features that a rule may use.

    pandas cannot refer to some names, such as a repeated one or one with a line break. In a file, such a column goes by
    its name in the result. In a data frame, it is left out, unless that would leave no column.
    """
    fields = selection.feature_fields
    identifiers = _get_header_identifiers(fields[0].table)
    if source.original:
        identifiers = _add_vector_elements(identifiers, fields[0].table, source.original.get_first_batch())
    fields = [field for field in fields if _has_literals(field)] or fields
    if not is_file:
        fields = [field for field in fields if identifiers[field.position]] or fields
    return [
        QueryColumn(
            field,
            identifiers[field.position] or _quote_name(escape_unprintable(field.name)),
            field in selection.categorical_fields,
        )
        for field in fields
    ]


def _get_header_identifiers(table: Table) -> list[str | None]:
    """Return the query text of each name in the table's header, or None if pandas cannot resolve it."""
    names = list(map(str, table.header_values or table.column_names))
    # Inside backticks, pandas does not tell a space from an underscore.
    keys = [name if name.isidentifier() else f"`{name.replace(' ', '_')}" for name in names]
    key_counts = Counter(keys)
    return [
        _quote_name(name) if key_counts[key] == 1 and _is_resolvable(name) else None
        for name, key in zip(names, keys, strict=True)
    ]


def _add_vector_elements(identifiers: list[str | None], table: Table, original: Table) -> list[str | None]:
    """Return `identifiers` with `x.str[0]` for the column "x[0]" of `table`, if x is a vector column of `original`."""
    original_identifiers = _get_header_identifiers(original)
    vectors = {original.column_names[index]: original_identifiers[index] for index in find_vector_positions(original)}
    name_parts = (name.rpartition("[") for name in table.column_names)
    return [
        vectors[name] and f"{vectors[name]}.str[{suffix}" if name in vectors else identifier
        for identifier, (name, _, suffix) in zip(identifiers, name_parts, strict=True)
    ]


def _is_resolvable(name: str) -> bool:
    """Return whether a query can refer to a column `name`. Python normalizes identifiers, but pandas does not."""
    if name.isidentifier() and not unicodedata.is_normalized("NFKC", name):
        return False
    return bool(name) and not (UNPRINTABLE_PATTERN.search(name) or RESERVED_NAME_PATTERN.search(name))


def _quote_name(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name.replace('`', '``')}`"


def _has_literals(field: Field) -> bool:
    """Return whether the column's values can be written in a query. Dates, times and durations cannot."""
    return pa.types.is_timestamp(field.cells.type) or not pa.types.is_temporal(field.cells.type)


def _convert_text_entries(entries: list[str | None]) -> list[Any]:
    """Convert a file's distinct cells as `pandas.read_csv` does: to None, and to numbers or booleans if all are."""
    null_texts = {None, "None", "<NA>", *csv.ConvertOptions().null_values}
    texts = [entry for entry in entries if entry is not None and entry not in null_texts]
    for convert in int, float, lambda text: BOOLEANS_BY_TEXT[text.lower()], str:
        try:
            values_by_text: dict[str | None, Any] = {text: convert(text) for text in texts}
        except ValueError, KeyError:
            continue
        break
    return list(map(values_by_text.get, entries))


def _format_literal(value: Any) -> str:
    """Return a Python literal. Text is escaped, so it cannot end the literal or the line."""
    if isinstance(value, int | float):
        return repr(value).removesuffix(".0")
    if isinstance(value, datetime):
        return f"@Timestamp('{value}')"  # pandas predefines this variable
    literal = repr(str(value))
    # pandas takes any quote after a backslash as escaped.
    return f"{literal[:-3]}\\x5c{literal[-1]}" if str(value).endswith("\\") else literal
