"""Detection of a cell's format: blank, missing value, number, date or text.

The format depends only on the cell's digit pattern: its text with every digit replaced by 9, except a 0 directly
before "." or ",". A million cells have a few dozen distinct patterns, so each pattern is classified once.
"""

import re
import unicodedata
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from xpmeans._utils.array_api import Array
from xpmeans.tables._parsing.units import CURRENCY_PATTERN, TIME_UNIT_FLAGS, get_unit_family

MISSING_TOKENS = frozenset(
    [
        *["", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", "\N{EM DASH}" * 2, ".", "..", "...", "?", "/", "\\n"],
        *["na", "n/a", "n.a.", "n.a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "n.d.", "k.a.", "null", "(null)"],
        *["missing", "(blank)", "no data", "空", "缺失"],
        *["#div/9!", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#spill!", "#calc!"],
    ]
)
# The additional tokens are valid categories in a categorical column.
NUMERIC_MISSING_TOKENS = MISSING_TOKENS | {"none", "nil", "unknown", "无", "未知"}
# The hyphen comes last, so that it does not form a range in a character class.
MINUS_SIGNS = "\N{MINUS SIGN}\N{EN DASH}-"
# Status letters after a space, as in Eurostat's "125 b" (break in the series) and ": c" (confidential).
FLAG_PATTERN = r"\s+(?:[bcdefnprsuzEP]|[bdeprsu]{2,3})\s*"
FOOTNOTE_MARK_PATTERN = r"\*{1,3}|[†‡]|\([a-z]\)|\[[a-z]\]"
NUMBER_REGEX = re.compile(
    rf"(?P<prefix>\s*\(?[+{MINUS_SIGNS}]?\s?(?:(?P<currency>{CURRENCY_PATTERN})\s*\(?[+{MINUS_SIGNS}]?)?)"
    r"(?P<digits>[09]+(?:(?:[.,]|['\u2019 \xa0\u202f\u2009](?=[09]))[09]*)*|[.,][09]+)(?P<exponent>[eE][+-]?[09]+)?"
    rf"(?P<suffix>\)?\s*(?P<unit>(?:[^\W\d_]|[%‰°℃℉㎎-㏆]|{CURRENCY_PATTERN})(?:[^\W\d_]|[$/²³%]){{0,7}}"
    rf"(?:\.?\s?(?:{CURRENCY_PATTERN}))?)?"  # a currency after a magnitude, as in "5 Mio. €"
    rf"[{MINUS_SIGNS}]?\)?\s*)"
    rf"(?P<footnote>(?:{FOOTNOTE_MARK_PATTERN})\s*)?"
)
# Captures the thousands separator and the decimal separator.
GROUPED_DIGITS_REGEX = re.compile(
    r"(?:9[09]{0,2}|9[09]?(?:,9[09])+(?=,))(\D)9[09]{2}(?:\1[09]{3})*(?:(?!\1)([.,])[09]*)?"
)
MONTH_PATTERN = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_REGEX = re.compile(
    r"(?:9{1,4}([-/.])9{1,2}\1[9]{1,4}|9{4}[-/]99|9{4}年9+月(?:9+日)?"
    rf"|(?:9+\.?[- ])?{MONTH_PATTERN}[- ]9+(?:,? 9+)?"
    r"|9{1,2}:99)(?:[t :.,].*)?"
)
OPPOSITE_SEPARATOR = {".": ",", ",": "."}
MAX_NUMBER_OR_DATE_LENGTH = 80  # characters
_DIGIT_TRANSLATION = bytes.maketrans(b"012345678\xff", b"9999999990")


class CellFormat(NamedTuple):
    """The kind of a cell and, for a number, what is needed to convert it."""

    kind: Literal["blank", "missing", "number", "date", "text"]
    prefix_length: int = 0  # bytes before the digits
    suffix_length: int = 0  # bytes after the digits
    is_negative: bool = False
    thousands_separator: str = ""
    decimal_separator: str = ""
    is_ambiguous: bool = False  # whether `decimal_separator` could be a thousands separator instead, as in 1,234
    unit: str = ""  # the `get_unit_family` of `written_unit`, for comparing cells; "" for a status letter
    written_unit: str = ""
    may_be_flag: bool = False  # whether `written_unit` could be a statistical flag or a footnote mark

    @property
    def implied_decimal(self) -> str:
        """The decimal separator that this format proves to be in use, or "" if it proves none."""
        if self.is_ambiguous:
            return ""
        return self.decimal_separator or OPPOSITE_SEPARATOR.get(self.thousands_separator, "")


def normalize_text(text: str) -> str:
    """Normalize `text` for comparison: apply NFKC and case folding, and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def detect_format(text: str | None) -> CellFormat:
    """Detect the format of one cell. None is a blank cell."""
    return _classify_pattern(_to_digit_pattern((text or "").encode()).decode())


def detect_formats(cells: pa.Array) -> tuple[Array, list[CellFormat]]:
    """Return each cell's index into the distinct formats, and those formats. `cells` has the type `large_string`."""
    validity_buffer, offsets_buffer, data_buffer = cells.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int64)[: cells.offset + len(cells) + 1]
    start = offsets[cells.offset]  # a slice shares the data buffer of the whole column
    pattern_offsets = pa.py_buffer(np.maximum(offsets - start, 0))
    pattern_data = pa.py_buffer(_to_digit_pattern(data_buffer[start : offsets[-1]].to_pybytes()))
    buffers = [validity_buffer, pattern_offsets, pattern_data]
    patterns = pa.Array.from_buffers(cells.type, len(cells), buffers, offset=cells.offset).dictionary_encode("encode")
    code_by_format = dict[CellFormat, int]()
    pattern_codes = [
        code_by_format.setdefault(_classify_pattern(pattern or ""), len(code_by_format))
        for pattern in patterns.dictionary.to_pylist()
    ]
    return np.array(pattern_codes, np.int32).take(patterns.indices.to_numpy()), list(code_by_format)


def _to_digit_pattern(text: bytes) -> bytes:
    """Replace every digit of UTF-8 `text` by 9, except a 0 directly before "." or ","."""
    return text.replace(b"0.", b"\xff.").replace(b"0,", b"\xff,").translate(_DIGIT_TRANSLATION)


@lru_cache(2**14)
def _classify_pattern(pattern: str) -> CellFormat:
    """Return the format of the cells that have this digit pattern."""
    stripped = pattern.strip()
    if not stripped:
        return CellFormat("blank")
    if len(stripped) > MAX_NUMBER_OR_DATE_LENGTH:
        return CellFormat("text")
    normalized = normalize_text(pattern)
    if normalized in NUMERIC_MISSING_TOKENS or re.fullmatch(
        rf"(?:{CURRENCY_PATTERN})\s*-|:(?:{FLAG_PATTERN})?", stripped
    ):
        return CellFormat("missing")
    if (match := NUMBER_REGEX.fullmatch(pattern)) and (number_format := _build_number_format(match)):
        return number_format
    return CellFormat("date" if DATE_REGEX.fullmatch(normalized.replace("0", "9")) else "text")


def _build_number_format(match: re.Match[str]) -> CellFormat | None:
    """Return the format for a match of `NUMBER_REGEX`, or None if its signs or separators are inconsistent."""
    prefix, digits, suffix = match.group("prefix", "digits", "suffix")
    n_negative_signs = sum(map((prefix + suffix).count, f"({MINUS_SIGNS}"))
    if prefix.count("(") != suffix.count(")") or n_negative_signs > 1:
        return None
    ungrouped_match = re.fullmatch(r"[09]*([.,]?)[09]*", digits)
    grouped_match = None if match["exponent"] else GROUPED_DIGITS_REGEX.fullmatch(digits)
    if ungrouped_match:
        thousands_separator = ""
        decimal_separator = ungrouped_match[1]
    elif grouped_match:
        thousands_separator, decimal_separator = grouped_match.groups("")
    else:
        return None
    footnote = match["footnote"] or ""
    unit = (match["currency"] or "") + re.sub(r"\.?\s|\.(?=.)", "", match["unit"] or "")
    is_status_letter = not match["currency"] and bool(re.fullmatch(FLAG_PATTERN, suffix))
    written_unit = unit or footnote.strip()
    return CellFormat(
        "number",
        prefix_length=len(prefix.encode()),
        suffix_length=len((suffix + footnote).encode()),
        is_negative=bool(n_negative_signs),
        thousands_separator=thousands_separator,
        decimal_separator=decimal_separator,
        is_ambiguous=bool(ungrouped_match and grouped_match),
        unit="" if is_status_letter and unit not in TIME_UNIT_FLAGS else get_unit_family(written_unit),
        written_unit=written_unit,
        may_be_flag=is_status_letter or written_unit != unit,
    )
