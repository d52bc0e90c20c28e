"""Data quality notes: undeclared missing-value codes, missing values, low-cardinality columns and tiny clusters."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._utils.formatting import MAX_LISTED_ITEMS, format_list
from xpmeans.tables._formatting import format_count, format_examples, format_names, quote_text
from xpmeans.tables._preprocessing.column_stats import ColumnStats
from xpmeans.tables._preprocessing.fields import Field

MAX_LOW_CARDINALITY = 3
MIN_ROWS_FOR_CARDINALITY_CHECK = 30
MAX_TINY_CLUSTER_FRACTION = 0.005
MAX_TINY_CLUSTER_NOTES = 3
MIN_COLUMNS_PER_SHARED_CODE = 3
COMMON_MEASUREMENT_RANGE = -1, 100  # a code such as -1 or 99 may be a real value in several columns


def find_shared_missing_codes(fields: Sequence[Field]) -> list[str]:
    """Return the suspected missing-value codes that repeat in several numeric `fields`, and can be a value in none."""
    suspects = [dict(_find_suspected_missing_codes(field.stats)) for field in fields]
    column_counts = Counter(code for counts in suspects for code, count in counts.items() if count > 1)

    def is_plausible_value(code: str) -> bool:
        ranges = [field.stats.value_range for field, counts in zip(fields, suspects, strict=True) if code not in counts]
        bounds = [COMMON_MEASUREMENT_RANGE, *((value_range.minimum, value_range.maximum) for value_range in ranges)]
        return any(minimum <= float(code) <= maximum for minimum, maximum in bounds)

    codes = [code for code, count in column_counts.items() if count >= MIN_COLUMNS_PER_SHARED_CODE]
    return [code for code in codes if not is_plausible_value(code)]


def build_numeric_column_notes(fields: Sequence[Field], sparse_names: Collection[str]) -> Iterator[str]:
    """Yield notes on values that look like missing-value codes, and on columns that look like category codes."""
    locations_by_code = dict[str, list[str]]()
    for field in fields:
        for code, count in _find_suspected_missing_codes(field.stats):
            locations_by_code.setdefault(code, []).append(_format_row_count(field, count))
    for code, locations in locations_by_code.items():
        yield (
            f"{code} looks like a missing-value code in {format_list(locations)}, but was used as a number. "
            f"If it is one, pass it in missing (--missing={code})."
        )
    if names := [field.name for field in fields if field.name not in sparse_names and _has_low_cardinality(field)]:
        yield (
            f"Only two or three distinct integers occur in {format_names(names)}. Such columns were used as numbers, "
            "and tend to dominate the clustering; exclude any that are category codes."
        )


def build_missing_value_notes(fields: Sequence[Field], n_labeled_rows: int, *, impute: bool) -> Iterator[str]:
    """Yield a note with the number of missing values in each numeric feature, if there are any."""
    missing_counts = [(field, n_labeled_rows - field.stats.value_range.count) for field in fields]
    if locations := [_format_row_count(field, count) for field, count in missing_counts if count]:
        treatment = "imputed with the column mean" if impute else "left out of the distances"
        yield (
            f"Missing values were {treatment} in {format_list(locations)}. The reported centers use only the "
            "non-missing values."
        )


def build_cluster_notes(
    labels: Array, sizes: Sequence[int], get_row_numbers: Callable[[Array], list[int]]
) -> Iterator[str]:
    """Yield notes that list the rows labeled -1, and the rows of tiny clusters."""

    def format_rows(label: int) -> str:
        rows = np.flatnonzero(labels == label)
        listed_rows = rows[:MAX_LISTED_ITEMS] if len(rows) > MAX_LISTED_ITEMS + 1 else rows
        return f"{'row' if len(rows) == 1 else 'rows'} {format_examples(get_row_numbers(listed_rows), len(rows))}"

    n_labeled = sum(sizes)
    if n_unlabeled := len(labels) - n_labeled:
        row_count = format_count(n_unlabeled, "row")
        yield f"Assigned the label -1 to {row_count} with every feature missing: {format_rows(-1)}."
    max_tiny_size = min(max(2, MAX_TINY_CLUSTER_FRACTION * n_labeled), n_labeled / len(sizes) / 10)
    tiny_clusters = [cluster for cluster, size in enumerate(sizes) if 0 < size <= max_tiny_size]
    for cluster in tiny_clusters[:MAX_TINY_CLUSTER_NOTES]:
        row_count = format_count(sizes[cluster], "row")
        yield f"Cluster {cluster} has only {row_count}, which may be outliers or errors: {format_rows(cluster)}."


def _format_row_count(field: Field, count: int) -> str:
    """Return a column name with a row count, such as "'age' (3 rows)"."""
    return f"{quote_text(field.name)} ({format_count(count, 'row')})"


def _find_suspected_missing_codes(column_stats: ColumnStats) -> Iterator[tuple[str, int]]:
    """Yield (code, count) for a minimum or maximum that is a common code, such as -999, and is an outlier."""
    for code, others in column_stats.ranges_without_sentinel.items():
        if others.minimum < others.maximum:
            count = column_stats.value_range.count - others.count
            distance = max(others.minimum - code, code - others.maximum)
            is_only_negative = code < 0 <= others.minimum and (
                code < -1 or (count > 1 and others.maximum > MAX_LOW_CARDINALITY)
            )
            if is_only_negative or distance > (others.maximum - others.minimum) * (0.25 if count > 1 else 1):
                yield f"{code:.12g}", count


def _has_low_cardinality(field: Field) -> bool:
    """Return whether a numeric column holds only two or three distinct integers. `field` may hold a sample of it."""
    values = field.present_values
    value_range = field.stats.value_range
    if not value_range.has_integer_bounds:
        return False
    head_values = np.unique(values[:1000])
    return bool(
        len(values) >= MIN_ROWS_FOR_CARDINALITY_CHECK
        and 1 < len(head_values) <= MAX_LOW_CARDINALITY
        and (head_values % 1 == 0).all()
        and len(np.union1d(values, [value_range.minimum, value_range.maximum])) <= MAX_LOW_CARDINALITY
    )
