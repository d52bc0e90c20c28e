"""Selecting the rows that are excluded from the scaling and the fit, and the note that lists them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._utils.formatting import MAX_LISTED_ITEMS
from xpmeans._utils.parallel import ThreadPool, split_range
from xpmeans.tables._formatting import (
    escape_unprintable,
    format_count,
    format_examples,
    format_names,
    quote_text,
    truncate_name,
)
from xpmeans.tables._preprocessing.features import MAX_SCALED_MAGNITUDE, Feature, NumericFeature, scale_columns
from xpmeans.tables._preprocessing.fields import Field
from xpmeans.tables._preprocessing.outlier_bounds import UNIT_FACTORS, compute_outlier_bounds
from xpmeans.tables._preprocessing.parsed_source import ParsedSource
from xpmeans.tables._preprocessing.quantiles import resample_evenly
from xpmeans.tables._preprocessing.row_names import read_cells, read_row_names
from xpmeans.tables._preprocessing.scaling import ColumnShape

MAX_GROSS_FRACTION = 0.25
MAX_SENTINEL_FRACTION = 0.1
EXTREME_FRACTION = 0.05  # of a column, at each end
# A value's share of a distance falls with the number of features, so above this number the margins grow.
MAX_FEATURES_AT_BASE_MARGIN = 25
REFERENCE_SIZE_LIMITS = 512, 2048
TARGET_DISTANCE_COUNT = 2**24  # rows x reference rows, within those limits
MIN_NEIGHBORS = 3
MAX_NEIGHBOR_FRACTION = 0.05  # a larger group is never isolated, whatever the fraction of outliers
DISTANCE_CHUNK_ROWS = 256


class Outliers(NamedTuple):
    """The outliers of a table, and the features that make them outliers."""

    mask: Array  # (n_rows,) bool
    listed_rows: Array  # the ascending indices of the few most extreme outliers
    feature_indices: Array  # the most extreme feature of each of `listed_rows`
    fields: list[Field]  # the features with an extreme value in any outlier

    @classmethod
    def from_ranking(cls, rows: Array, feature_indices: Array, fields: list[Field]) -> Outliers | None:
        """Build from the outliers' indices by descending score, and every row's most extreme feature."""
        mask = np.zeros(len(feature_indices), bool)
        mask[rows] = True
        listed_rows = np.sort(rows[:MAX_LISTED_ITEMS])
        return cls(mask, listed_rows, feature_indices[listed_rows], fields) if len(rows) else None


def find_gross_outliers(parsed: ParsedSource, shapes: dict[Field, ColumnShape]) -> Outliers | None:
    """Return the rows with a value far outside its column's distribution, or None if there is none."""
    bounds = _find_exceeded_bounds(shapes)
    if not bounds:
        return None
    feature_fields = parsed.selection.feature_fields
    index_by_field = {field: index for index, field in enumerate(feature_fields)}
    scores = np.zeros(parsed.source.n_rows)
    feature_indices = np.zeros(len(scores), np.int16)

    def score_batch(row_slice: slice, batch_fields: list[Field]) -> list[Field]:
        extreme_fields = []
        for (field, (low, high)), batch_field in zip(bounds.items(), batch_fields, strict=True):
            values = batch_field.numbers.values
            is_extreme = (values < low) | (values > high)
            if parsed.weights is not None:
                is_extreme &= parsed.weights[row_slice] > 0
            if len(rows := np.flatnonzero(is_extreme)):
                extreme_fields.append(field)
                excess = _compute_excess(values[rows], low, high, shapes[field])
                is_largest = excess > scores[row_slice][rows]
                scores[row_slice][rows[is_largest]] = excess[is_largest]
                feature_indices[row_slice][rows[is_largest]] = index_by_field[field]
        return extreme_fields

    extreme_fields = set[Field]().union(*parsed.map_batches(score_batch, list(bounds)))
    rows = _select_highest_scores(scores, scores > 0, None, MAX_GROSS_FRACTION * len(scores))
    return Outliers.from_ranking(rows, feature_indices, [field for field in bounds if field in extreme_fields])


def find_isolated_rows(
    parsed: ParsedSource, features: list[Feature], fraction: float, *, is_cosine: bool
) -> Outliers | None:
    """Return the `fraction` of the total weight that is farthest from its nearest neighbors in a reference sample.

    Unlike the distance to a center, this score does not depend on k, so every k is fitted to the same rows. With
    `is_cosine`, only the rows' directions are compared.
    """
    fields = parsed.selection.feature_fields
    is_numeric = np.array([isinstance(feature, NumericFeature) for feature in features])
    reference = _draw_reference_rows(parsed, features)
    if is_cosine:
        reference = _normalize_rows(reference)
    # Centering avoids cancellation if the features are not scaled.
    means = np.ma.median(np.ma.masked_invalid(reference), axis=0).filled(0) * is_numeric
    reference -= means
    n_neighbors = min(
        len(reference), max(MIN_NEIGHBORS, math.ceil(min(fraction, MAX_NEIGHBOR_FRACTION) * len(reference)))
    )
    scores = np.empty(parsed.source.n_rows)
    feature_indices = np.empty(len(scores), np.int16)

    def score_batch(row_slice: slice, batch_fields: list[Field]) -> None:
        columns = _read_columns(features, batch_fields)

        def score_chunk(chunk: slice) -> None:
            rows = _scale_rows(features, columns, chunk)
            rows = (_normalize_rows(rows) if is_cosine else rows) - means
            sq_distances = _compute_sq_distances(rows, reference, is_numeric)
            sq_distances.partition(n_neighbors - 1, axis=1)
            is_empty = np.isnan(rows).all(axis=1)
            scores[row_slice][chunk] = np.where(is_empty, np.nan, sq_distances[:, :n_neighbors].sum(axis=1))
            feature_indices[row_slice][chunk] = np.nan_to_num(np.abs(rows) * is_numeric, nan=-1).argmax(axis=1)

        with ThreadPool(batch_fields[0].table.n_threads) as pool:
            pool.run_chunks(score_chunk, split_range(len(columns[0]), DISTANCE_CHUNK_ROWS))

    list(parsed.map_batches(score_batch, fields))
    is_candidate = ~np.isnan(scores) if parsed.weights is None else ~np.isnan(scores) & (parsed.weights > 0)
    total_weight = is_candidate.sum() if parsed.weights is None else parsed.weights[is_candidate].sum()
    rows = _select_highest_scores(scores, is_candidate, parsed.weights, fraction * total_weight)
    extreme_fields = [fields[index] for index in np.unique(feature_indices[rows]) if is_numeric[index]]
    return Outliers.from_ranking(rows, feature_indices, extreme_fields)


def build_outlier_note(parsed: ParsedSource, outliers: Outliers) -> str:
    """Return the note that counts the outliers, and lists the most extreme ones with their names and values."""
    n_outliers = int(outliers.mask.sum())
    rows = outliers.listed_rows
    fields = [parsed.selection.feature_fields[index] for index in outliers.feature_indices]
    cells = read_cells(parsed, list(dict.fromkeys(fields)), rows)
    names = read_row_names(parsed, rows) or [None] * len(rows)
    descriptions = []
    for index, (row_number, name, field) in enumerate(zip(parsed.get_row_numbers(rows), names, fields, strict=True)):
        details = [] if name is None else [quote_text(name)]
        if field in outliers.fields:
            details.append(f"{quote_text(field.name)} is {_format_cell(cells[field][index])}")
        descriptions.append(f"row {row_number} ({': '.join(details)})" if details else f"row {row_number}")
    cause = (
        f", with extreme values in {format_names(field.name for field in outliers.fields)}" if outliers.fields else ""
    )
    return (
        f"Found {format_count(n_outliers, 'outlier')}{cause}: {format_examples(descriptions, n_outliers)}. An "
        "outlier has the label of its nearest center, but affects neither the scaling, k nor the centers."
    )


def _format_cell(cell: Any) -> str:
    """Format a number, or the text that it was parsed from."""
    return f"{cell:.6g}" if isinstance(cell, float) else escape_unprintable(truncate_name(str(cell).strip()))


def _find_exceeded_bounds(shapes: dict[Field, ColumnShape]) -> dict[Field, tuple[float, float]]:
    """Return the outlier bounds of the features that have a value outside them."""
    margin_factor = math.sqrt(max(1, len(shapes) / MAX_FEATURES_AT_BASE_MARGIN))

    def compute_bounds(fields: Iterable[Field], unit_factors: tuple[float, ...]) -> dict[Field, tuple[float, float]]:
        return {
            field: (low, high)
            for field in fields
            for low, high in [_compute_original_bounds(field, shapes[field], margin_factor, unit_factors)]
            if field.stats.value_range.minimum < low or field.stats.value_range.maximum > high
        }

    bounds = compute_bounds(shapes, UNIT_FACTORS)
    group_bounds = compute_bounds(bounds, ())
    for field, (low, high) in bounds.items():
        if group_bounds.get(field) != (low, high):
            # A wrong unit affects few features. Rows that are extreme in most features are a cluster.
            is_scaled = (field.numbers.values < low) | (field.numbers.values > high)
            n_extreme = sum(_is_median_extreme(other.numbers.values[is_scaled], shapes[other].grid) for other in shapes)
            return group_bounds if n_extreme > max(1, len(shapes) / 2) else bounds
    return bounds


def _is_median_extreme(values: Array, grid: Array) -> bool:
    """Return whether the median of the `values` that are not NaN is in a tail of the quantile `grid`."""
    values = np.sort(values[~np.isnan(values)])
    n_tail = int(EXTREME_FRACTION * len(grid))
    return bool(len(values) and len(grid)) and not grid[n_tail] <= values[len(values) // 2] <= grid[-1 - n_tail]


def _compute_original_bounds(
    field: Field, shape: ColumnShape, margin_factor: float, unit_factors: tuple[float, ...]
) -> tuple[float, float]:
    """Return a column's outlier bounds in its original units."""
    if not shape.n_values:
        return -math.inf, math.inf
    grid = shape.grid
    for sentinel in field.stats.ranges_without_sentinel:  # a repeated -999 would pass for a compact group
        if np.count_nonzero(grid == sentinel) <= MAX_SENTINEL_FRACTION * len(grid):
            grid = grid[grid != sentinel]
    if not shape.transform:
        return compute_outlier_bounds(grid, shape.n_values, margin_factor, unit_factors)
    bounds = compute_outlier_bounds(shape.transform.apply(grid), shape.n_values, margin_factor, ())
    low, high = shape.transform.invert(np.array(bounds)).tolist()
    return low, high


def _compute_excess(values: Array, low: float, high: float, shape: ColumnShape) -> Array:
    """Return the distance of `values` from the middle of the bounds, relative to their width, after any transform."""
    values = np.append(values, [low, high])
    if shape.transform:
        values = shape.transform.apply(values)
    with np.errstate(over="ignore", invalid="ignore"):
        excess = np.abs((values[:-2] - values[-2]) / (values[-1] - values[-2]) - 0.5)
    return np.fmax(excess, 0.5)  # an infinite bound gives NaN


def _select_highest_scores(scores: Array, is_candidate: Array, weights: Array | None, max_weight: float) -> Array:
    """Return the indices of the candidates by descending score, until their total weight is nearest `max_weight`."""
    rows = np.flatnonzero(is_candidate)
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    row_weights = np.ones(len(rows)) if weights is None else weights[rows]
    return rows[np.cumsum(row_weights) - row_weights / 2 <= max_weight]


def _read_columns(features: list[Feature], fields: list[Field]) -> list[Array]:
    """Return each feature's numbers or category codes, with NaN for the missing values."""
    results = (feature.read_column(field) for feature, field in zip(features, fields, strict=True))
    return [column if is_missing is None else np.where(is_missing, np.nan, column) for column, is_missing in results]


def _scale_rows(features: list[Feature], columns: list[Array], rows: Array | slice) -> Array:
    """Return the scaled numbers and the category codes of `rows`, of shape (n_selected_rows, n_features)."""
    block = np.array(scale_columns(features, columns, rows), np.float64)
    return block.T.clip(-MAX_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE)  # also the features that are not scaled


def _normalize_rows(rows: Array) -> Array:
    """Divide each non-zero row by the root mean square of its values that are not NaN."""
    is_present = ~np.isnan(rows)
    mean_squares = np.sum(rows * rows, axis=1, where=is_present) / np.maximum(is_present.sum(axis=1), 1)
    return rows / np.sqrt(np.where(mean_squares > 0, mean_squares, 1))[:, None]


def _draw_reference_rows(parsed: ParsedSource, features: list[Feature]) -> Array:
    """Return scaled rows of the sample, drawn in proportion to their weights."""
    rows = np.random.default_rng(0).permutation(np.arange(parsed.table.n_rows)[parsed.sample_rows])
    size = min(len(rows), int(np.clip(TARGET_DISTANCE_COUNT // parsed.source.n_rows, *REFERENCE_SIZE_LIMITS)))
    weights = None if parsed.weights is None else parsed.weights[parsed.get_row_indices(rows)]
    rows = resample_evenly(rows, weights if weights is not None and weights.any() else None, size)
    return _scale_rows(features, _read_columns(features, parsed.selection.feature_fields), rows)


def _compute_sq_distances(rows: Array, reference: Array, is_numeric: Array) -> Array:
    """Return the mean squared difference of each row and reference row, over the features that both have.

    Two categories differ by 1. A pair without a common feature is infinitely distant.
    """
    row_mask = ~np.isnan(rows)
    reference_mask = ~np.isnan(reference)
    left = np.where(row_mask & is_numeric, rows, 0)
    right = np.where(reference_mask & is_numeric, reference, 0)
    is_complete = row_mask.all() and reference_mask.all()
    if is_complete:
        left_terms = left, (left**2).sum(axis=1), np.ones(len(left))
        right_terms = -2 * right, np.ones(len(right)), (right**2).sum(axis=1)
    else:
        left_terms = left, left**2, row_mask
        right_terms = -2 * right, reference_mask, right**2
    sums = np.column_stack(left_terms) @ np.column_stack(right_terms).T
    for index in np.flatnonzero(~is_numeric):
        sums += np.abs(rows[:, index, None] - reference[:, index]) > 0
    if is_complete:
        return np.divide(sums, len(is_numeric), out=sums)
    counts = row_mask.astype(np.float64) @ reference_mask.T
    return np.divide(sums, counts, out=np.full_like(sums, np.inf), where=counts > 0)
