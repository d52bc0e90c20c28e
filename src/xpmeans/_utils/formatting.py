"""Formatting of lists and scores in messages."""

from collections.abc import Iterable
from typing import Any

MAX_LISTED_ITEMS = 8
# The limits of Kaufman and Rousseeuw (Finding Groups in Data, 1990) for a weak and for a reasonable structure.
MIN_SEPARATED_SILHOUETTE = 0.25
MIN_WELL_SEPARATED_SILHOUETTE = 0.5


def format_list(items: Iterable[Any], max_items: int = MAX_LISTED_ITEMS) -> str:
    """Format non-empty `items` as "a, b and c". Two or more items beyond `max_items` become "and 5 more"."""
    texts = list(map(str, items))
    *leading, last = texts
    if len(texts) > max_items + 1:
        leading = texts[:max_items]
        last = f"{len(texts) - max_items:,} more"
    return f"{', '.join(leading)} and {last}" if leading else last


def describe_separation(silhouette: float, *, is_structured: bool = True) -> str:
    """Describe clusters by their silhouette score. Without structure, a high score is due to skew, not to gaps."""
    silhouette = round(silhouette, 2)  # as it is shown next to the words
    if silhouette >= MIN_WELL_SEPARATED_SILHOUETTE and is_structured:
        return "well separated"
    return "moderately separated" if silhouette >= MIN_SEPARATED_SILHOUETTE else "overlapping"
