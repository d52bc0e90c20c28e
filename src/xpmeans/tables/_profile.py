"""The cluster profile: each cluster's means and category frequencies, compared with those of all rows.

The private functions use shifted labels (label + 1), so that index 0 holds the rows labeled -1.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from xpmeans._utils.array_api import Array
from xpmeans.tables._formatting import MAX_ROUNDING_ERROR
from xpmeans.tables._parsing.categories import cast_to_string
from xpmeans.tables._preprocessing.column_stats import ValueRange
from xpmeans.tables._preprocessing.fields import Field, map_fields
from xpmeans.tables._preprocessing.preparation import PreprocessedTable
from xpmeans.tables._summary import ProfileEntry

# The largest standard deviation of a 0/1 variable. With a category's own, one of two rows would always rank first.
MAX_INDICATOR_STD = 0.5


class NumericTotals(NamedTuple):
    """The non-missing values of one column in one batch, divided by `_get_sum_divisor`."""

    weights: Array  # (n_clusters + 1,) the total weight, or the row count, for each shifted label
    sums: Array  # (n_clusters + 1,)
    std: float | None = None  # over all labels; None if `Field.stats` applies


def compute_profile(
    dataset: PreprocessedTable, labels: Array, sizes: Array, weights: Array | None = None, outliers: Array | None = None
) -> list[ProfileEntry]:
    """Return an entry for each cluster and column, sorted by cluster and then by descending absolute effect.

    labels : (n_rows,) labels of all rows, including -1.
    sizes : (n_clusters,) number of rows with each label.
    weights : (n_rows,) row weights.
    outliers : (n_rows,) mask of the rows to leave out of every statistic.
    """
    selection = dataset.selection
    fields = [*selection.feature_fields, *selection.profile_only_fields]
    shifted_sizes = np.append(len(labels) - sizes.sum(), sizes)
    if weights is not None:
        weights = weights / weights.max()  # so that no product overflows
    if outliers is not None and outliers.any():
        weights = np.where(outliers, 0.0, 1.0 if weights is None else weights)

    def accumulate_batch(row_slice: slice, batch_fields: list[Field]) -> list[Any]:
        shifted_labels = labels[row_slice].astype(np.intp) + 1
        has_all_rows = len(shifted_labels) == len(labels)
        batch_sizes = shifted_sizes if has_all_rows else np.bincount(shifted_labels, minlength=len(shifted_sizes))
        batch_weights = None if weights is None else weights[row_slice]
        fields_by_batch_field = dict(zip(batch_fields, fields, strict=True))

        def accumulate_column(batch_field: Field) -> Any:
            field = fields_by_batch_field[batch_field]
            accumulate = _count_categories if field in selection.categorical_fields else _sum_numeric_values
            return accumulate(batch_field, field, shifted_labels, batch_sizes, batch_weights)

        return map_fields(accumulate_column, batch_fields)

    feature_fields = set(selection.feature_fields)
    entries = list[ProfileEntry]()
    for field, *batch_totals in zip(fields, *dataset.map_batches(accumulate_batch, fields), strict=True):
        if field in selection.categorical_fields:
            entries += _build_categorical_entries(field, sum(batch_totals), is_feature=field in feature_fields)
        else:
            entries += _build_numeric_entries(field, batch_totals, is_feature=field in feature_fields)
    return sorted(entries, key=lambda entry: (entry.cluster, -abs(entry.effect)))


def _sum_numeric_values(
    batch_field: Field, field: Field, shifted_labels: Array, sizes: Array, weights: Array | None
) -> NumericTotals:
    """Sum the non-missing values by shifted label. `batch_field` is `field` itself or one batch of it."""
    divisor = _get_sum_divisor(field)
    if weights is not None:
        is_included = (weights > 0) & ~np.isnan(batch_field.numbers.values)
        values = batch_field.numbers.values[is_included] / divisor
        weights = weights[is_included]
        shifted_labels = shifted_labels[is_included]
        sums = np.bincount(shifted_labels, values * weights, len(sizes))
        std = _compute_root_mean_square(values - sums.sum() / weights.sum(), weights) if len(values) else 0.0
        return NumericTotals(np.bincount(shifted_labels, weights, len(sizes)), sums, std)
    if batch_field.n_present < len(shifted_labels):
        shifted_labels = shifted_labels[~np.isnan(batch_field.numbers.values)]
        sizes = np.bincount(shifted_labels, minlength=len(sizes))
    values = batch_field.present_values if divisor == 1 else batch_field.present_values / divisor
    return NumericTotals(sizes, np.bincount(shifted_labels, values, len(sizes)))


def _get_sum_divisor(field: Field) -> float:
    """Return the power of two to divide a column's values by, so that their sum cannot overflow."""
    return 1.0 if abs(field.stats.mean) + field.stats.std < 1e290 else 2.0**40


def _compute_root_mean_square(values: Array, weights: Array) -> float:
    """Return the weighted root mean square of `values`, without overflow or underflow of the squares."""
    scale = ValueRange.from_values(values).safe_scale
    return math.sqrt(np.average(np.square(values / scale), weights=weights)) * scale


def _build_numeric_entries(field: Field, batches: list[NumericTotals], *, is_feature: bool) -> Iterator[ProfileEntry]:
    """Yield the mean of each cluster that has a value in the column."""
    name = field.name
    divisor = _get_sum_divisor(field)
    overall_mean = field.stats.mean
    std = field.stats.std
    cluster_weights = np.sum([batch.weights for batch in batches], axis=0)
    cluster_sums = np.sum([batch.sums for batch in batches], axis=0)
    if batches[0].std is not None and cluster_weights.any():
        moments = [(batch.weights.sum(), batch.sums.sum(), batch.std) for batch in batches if batch.weights.any()]
        weights, sums, stds = np.array(moments).T
        scaled_mean = float(sums.sum() / weights.sum())
        overall_mean = scaled_mean * divisor
        std = _compute_root_mean_square(np.hypot(stds, sums / weights - scaled_mean), weights) * divisor
        if std <= MAX_ROUNDING_ERROR * abs(overall_mean):  # the included rows are constant
            std = math.inf
    for cluster, (weight, total) in enumerate(
        zip(cluster_weights[1:].tolist(), cluster_sums[1:].tolist(), strict=True)
    ):
        if weight:
            mean = total / weight * divisor
            effect = (mean - overall_mean) / (std or 1.0)
            yield ProfileEntry(cluster, name, is_feature, None, mean, overall_mean, effect)


def _count_categories(
    batch_field: Field, field: Field, shifted_labels: Array, sizes: Array, weights: Array | None
) -> Array:
    """Return the total weight for each shifted label and category, shape (n_clusters + 1, n_categories + 1).

    `batch_field` is `field` itself or one batch of it. The last column counts the values that are absent from a
    streamed file's sample.
    """
    n_codes = len(field.categories.names) + 1
    cell_indices = shifted_labels * n_codes + get_category_codes(batch_field, field)
    return np.bincount(cell_indices, weights, len(sizes) * n_codes).reshape(-1, n_codes)


def get_category_codes(batch_field: Field, field: Field) -> Array:
    """Return the index in `field.categories.names` of each cell of `batch_field`, or their count for any other cell."""
    codes, categories, _ = field.categories
    if batch_field is field:
        return codes
    # Spelling variants are merged as in the sample.
    sample_indices = pc.index_in(cast_to_string(batch_field.cells), cast_to_string(field.cells).combine_chunks())
    return np.append(codes, len(categories))[sample_indices.fill_null(-1).to_numpy()]


def _build_categorical_entries(field: Field, counts: Array, *, is_feature: bool) -> Iterator[ProfileEntry]:
    """Yield each cluster's most over-represented category. `counts` comes from `_count_categories`."""
    categories = [category for category in field.categories.names if category is not None]
    overall_fractions = counts.sum(axis=0) / counts.sum()
    for cluster, cluster_counts in enumerate(counts[1:]):
        if len(codes := np.flatnonzero(cluster_counts[: len(categories)])):
            top_code = codes[(cluster_counts[codes] / cluster_counts.sum() - overall_fractions[codes]).argmax()]
            fraction = float(cluster_counts[top_code] / cluster_counts.sum())
            overall_fraction = float(overall_fractions[top_code])
            effect = (fraction - overall_fraction) / MAX_INDICATOR_STD
            category = categories[top_code]
            yield ProfileEntry(cluster, field.name, is_feature, category, fraction, overall_fraction, effect)
