"""Parsing of a column's cells as categories."""

import re
from collections import Counter
from collections.abc import Collection
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from xpmeans._utils.array_api import Array
from xpmeans.tables._parsing.cell_formats import MISSING_TOKENS, normalize_text
from xpmeans.tables._parsing.numbers import is_text

MAX_CASE_SENSITIVE_LENGTH = 3  # characters; in a short code case can be significant, as in the genotypes AA, Aa and aa
MAX_RARE_VARIANT_FRACTION = 0.1  # of the count of the most frequent variant
ZERO_FRACTION_REGEX = re.compile(r"(-?\d+)\.0+")
NUMBER_LITERAL_REGEX = re.compile(r"[+-]?\d+(?:(?:\.\d+)?(?:e[+-]?\d{1,3})?|,\d{1,2})")


class ParsedCategories(NamedTuple):
    """A column as integer codes and category names."""

    codes: Array  # (n_rows,) indices into `names`
    names: list[str | None]  # sorted, with None last if any value is missing
    merged_variants: list[tuple[str, str]]  # (variant, the more frequent variant that it was merged into)


def get_category_key(name: str) -> str:
    """Return the key that variants of a category name share: the normalized name without a trailing "." or ".0"."""
    key = normalize_text(name).removesuffix(".")
    return match[1] if (match := ZERO_FRACTION_REGEX.fullmatch(key)) else key


def get_category_value(name: str) -> Decimal | str:
    """Return a key that survives a change of data type: a number for "007", "2.50" or "True", else the name's key."""
    key = get_category_key(name)
    key = {"true": "1", "false": "0"}.get(key, key)
    return Decimal(key.replace(",", ".")) if NUMBER_LITERAL_REGEX.fullmatch(key) else key


def decode_column(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decode dictionary-encoded cells and Polars' string views, which few Arrow kernels support."""
    is_dictionary = pa.types.is_dictionary(cells.type)
    value_type = cells.type.value_type if is_dictionary else cells.type
    if pa.types.is_string_view(value_type):
        value_type = pa.large_string()
    if is_dictionary:
        chunks = [chunk.dictionary.cast(value_type).take(chunk.indices) for chunk in cells.chunks]
        return pa.chunked_array(chunks, value_type)
    return cells if value_type == cells.type else cells.cast(value_type)


def cast_to_string(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `cells` to `large_string`."""
    return cells.cast(pa.large_string())


def encode_as_dictionary(cells: pa.ChunkedArray) -> pa.DictionaryArray:
    """Dictionary-encode `cells` as strings, with null as a dictionary entry."""
    return (cells if is_text(cells) else cast_to_string(cells)).dictionary_encode("encode").combine_chunks()


def parse_categories(
    encoded_cells: pa.DictionaryArray, missing_tokens: Collection[str], declared_names: Collection[str | None] = ()
) -> ParsedCategories:
    """Assign a category code to each cell, merging variants that have the same `get_category_key`.

    `missing_tokens` are normalized strings that denote a missing value, in addition to `MISSING_TOKENS`.
    `declared_names` are known to be categories, even if they are in `MISSING_TOKENS`, as "NA" for North America is.
    """
    entry_indices = encoded_cells.indices.to_numpy()
    entries = [(entry or "").strip() for entry in encoded_cells.dictionary.to_pylist()]
    counts = Counter[str]()
    for variant, count in zip(entries, np.bincount(entry_indices, minlength=len(entries)).tolist(), strict=True):
        counts[variant] += count
    canonical_by_key = dict[str, str]()
    category_by_variant = dict[str, str | None]()
    merged_variants = []
    for variant in sorted(counts, key=lambda variant: (-counts[variant], variant)):
        normalized = normalize_text(variant)
        key = get_category_key(variant)
        is_default_token = normalized in MISSING_TOKENS and not (variant and variant in declared_names)
        if is_default_token or normalized in missing_tokens or key in missing_tokens:
            category_by_variant[variant] = None
            continue
        canonical = canonical_by_key.setdefault(key, variant)
        if canonical != variant and (
            len(variant) > MAX_CASE_SENSITIVE_LENGTH
            or key.isdecimal()
            or counts[variant] <= max(1, MAX_RARE_VARIANT_FRACTION * counts[canonical]) < counts[canonical]
        ):
            category_by_variant[variant] = canonical
            merged_variants.append((variant, canonical))
        else:
            category_by_variant[variant] = variant
    distinct_names = set(category_by_variant.values())
    names = sorted(distinct_names, key=lambda name: (name is None, get_category_key(name or ""), name))
    code_by_name = {name: code for code, name in enumerate(names)}
    entry_codes = np.array([code_by_name[category_by_variant[variant]] for variant in entries])
    return ParsedCategories(entry_codes.take(entry_indices), names, merged_variants)
