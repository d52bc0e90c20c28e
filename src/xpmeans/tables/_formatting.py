"""Formatting of names, counts, numbers and profile entries for messages and reports."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from xpmeans._utils.formatting import format_list
from xpmeans.tables._summary import ProfileEntry

MAX_QUOTED_LENGTH = 40
MAX_NAME_LENGTH = 80
MIN_NOTABLE_EFFECT = 0.3  # in standard deviations
MAX_ENTRIES_PER_DESCRIPTION = 3
MAX_ROUNDING_ERROR = 1e-13  # relative to the largest value; a smaller value is printed as zero
# Control characters, bidirectional overrides, and code points that UTF-8 or XML cannot encode.
UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_unprintable(text: str) -> str:
    """Replace tabs and line breaks with spaces, and other unprintable characters with backslash escapes."""
    return UNPRINTABLE_PATTERN.sub(lambda match: " " if match[0] in "\t\n\r" else ascii(match[0])[1:-1], text)


def truncate_name(name: str) -> str:
    """Limit `name` to `MAX_NAME_LENGTH` characters. The middle is elided, since names often differ only at the ends."""
    half_length = MAX_NAME_LENGTH // 2
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[:half_length]}…{name[1 - half_length :]}"


def truncate_end(text: str, max_length: int) -> str:
    """Limit `text` to `max_length` characters by replacing its end with an ellipsis."""
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def quote_text(text: Any) -> str:
    """Truncate and quote `text`. Control characters are escaped, so that a terminal does not interpret them."""
    return repr(truncate_end(str(text), MAX_QUOTED_LENGTH))


def format_names(names: Iterable[Any]) -> str:
    """Quote and join `names`, as in "'a', 'b' and 'c'"."""
    return format_list(map(quote_text, names))


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_examples(examples: Iterable[Any], total_count: int) -> str:
    """Join `examples` and the number of items that they omit from `total_count`, as in "a, b and 5 more"."""
    items = list(examples)
    if total_count > len(items):
        items.append(f"{total_count - len(items):,} more")
    return format_list(items)


def format_numbered_items(noun: str, numbers: Sequence[Any]) -> str:
    """Format `numbers` after the singular or plural of `noun`, as in "row 3" or "rows 3 and 5"."""
    return f"{noun}{'' if len(numbers) == 1 else 's'} {format_list(numbers)}"


def format_numbers(values: Sequence[float]) -> list[str]:
    """Format `values` with a common precision: three significant digits of the largest, and two of their range.

    A much smaller value gets more decimals, so that it keeps two significant digits, or three if two would make it
    look equal to another value.
    """
    max_abs = max(map(abs, values))
    if not max_abs:
        return ["0"] * len(values)
    value_range = max(values) - min(values)
    exponent = math.floor(math.log10(max_abs))
    range_exponent = math.floor(math.log10(min(value_range, max_abs) or max_abs))
    n_digits = min(12, max(3, exponent - range_exponent + 2))
    if not -5 <= exponent < 15:
        return [f"{value:z.{n_digits - 1}e}" for value in values]
    thousands_separator = "," if max_abs >= 1e4 else ""  # four-digit values may be years
    common_decimals = max(0, n_digits - exponent - 1)

    def format_value(value: float, min_digits: int) -> str:
        n_decimals = common_decimals
        if abs(value) > MAX_ROUNDING_ERROR * max_abs:
            value_exponent = math.floor(math.log10(abs(value)))
            if value_exponent < -5:
                return f"{value:.{min_digits - 1}e}"
            n_decimals = max(n_decimals, min_digits - value_exponent - 1)
        return f"{value:z{thousands_separator}.{n_decimals}f}"

    texts = [format_value(value, 2) for value in values]
    if len(set(texts)) < len(set(values)):
        longer_texts = [format_value(value, 3) for value in values]
        return max(texts, longer_texts, key=lambda candidates: len(set(candidates)))
    return texts


def format_cell_values(values: Sequence[float]) -> list[str]:
    """Like `format_numbers`, but without trailing zeros, for values that occur in the table, such as counts."""
    texts = format_numbers(values)
    return [text.rstrip("0").removesuffix(".") if "." in text and "e" not in text else text for text in texts]


def format_center_values(values: Sequence[Any]) -> list[str]:
    """Format the centers' values in one numeric or categorical column."""
    if all(isinstance(value, float) for value in values):
        return format_numbers(values)
    return ["(no value)" if value is None else str(value) for value in values]


def format_percentage(fraction: float) -> str:
    """Format `fraction` as an integer percentage, without rounding it to 0% or 100%."""
    return "<1%" if 0 < fraction < 0.005 else ">99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"


def format_profile_values(entry: ProfileEntry) -> tuple[str, str]:
    """Format the cluster's value and the overall value: means, or the percentages of a category."""
    values = [entry.value, entry.overall]
    value, overall = format_numbers(values) if entry.category is None else map(format_percentage, values)
    return value, overall


def describe_profile_entry(entry: ProfileEntry) -> str:
    """Return a phrase such as "low income (mean 4,178; overall 12,964)" or "city: Oslo (90%; overall 30%)"."""
    value, overall = format_profile_values(entry)
    if entry.category is not None:
        return f"{entry.column}: {entry.category} ({value}; overall {overall})"
    return f"{'high' if entry.effect > 0 else 'low'} {entry.column} (mean {value}; overall {overall})"


def describe_cluster(profile: Sequence[ProfileEntry], cluster: int) -> str:
    """Describe the notable profile entries of `cluster` in one line. `profile` must list the largest effect first."""
    notable_entries = [
        entry for entry in profile if entry.cluster == cluster and abs(entry.effect) >= MIN_NOTABLE_EFFECT
    ]
    description = ", ".join(map(describe_profile_entry, notable_entries[:MAX_ENTRIES_PER_DESCRIPTION]))
    return description or "near the overall mean in every column"
