"""Preprocessing of a loaded table into feature columns, with a note for every automatic decision."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.metric import Metric
from xpmeans._utils.array_api import Array
from xpmeans._utils.formatting import format_list
from xpmeans.tables._formatting import format_count, format_names, quote_text
from xpmeans.tables._preprocessing.column_selection import ColumnSelection
from xpmeans.tables._preprocessing.features import (
    CategoricalFeature,
    Feature,
    NumericFeature,
    build_feature_matrix,
    read_feature_columns,
    select_column_rows,
)
from xpmeans.tables._preprocessing.fields import Field, build_number_notes, map_fields
from xpmeans.tables._preprocessing.options import PreprocessOptions, Scale
from xpmeans.tables._preprocessing.outliers import Outliers, build_outlier_note, find_gross_outliers, find_isolated_rows
from xpmeans.tables._preprocessing.parsed_source import ParsedSource
from xpmeans.tables._preprocessing.quality_checks import build_missing_value_notes, build_numeric_column_notes
from xpmeans.tables._preprocessing.row_names import read_row_names
from xpmeans.tables._preprocessing.scaling import estimate_shapes, fit_features
from xpmeans.tables._readers import Table, TableSource

DISTINCT_CHECK_ROWS = 1000
STANDARD_SCALE_NOTE = (
    "Each numeric feature was scaled to mean 0 and standard deviation 1, so that all have equal weight."
)
SCALE_NOTES: dict[Scale | None, str] = {
    "auto": STANDARD_SCALE_NOTE,
    "standard": STANDARD_SCALE_NOTE,
    "minmax": "Each numeric feature was scaled to the range from 0 to 1.",
    "robust": "Each numeric feature was scaled to median 0 and interquartile range 1.",
    None: "The features were not scaled, so those with the largest variance dominate the distances.",
}


class Preprocessing(NamedTuple):
    """The fitted features of a table, and the rows that they were fitted to."""

    features: list[Feature]  # categorical features use the overlap metric: two categories are at distance 1
    outliers: Outliers | None
    is_included: Array | None  # (n_rows,) bool: not an outlier, and of positive weight; None if all rows are
    impute: bool  # whether a missing number becomes its column's mean, or stays NaN

    def split_rows(self, row_slice: slice, has_value: Array | None) -> tuple[Array | None, Array | None]:
        """Return the masks of a batch's rows that are fitted (None for all), and only labeled (None for none)."""
        if self.is_included is None:
            return has_value, None
        is_included = self.is_included[row_slice]
        return (is_included, ~is_included) if has_value is None else (has_value & is_included, has_value & ~is_included)


@dataclass(eq=False)
class PreprocessedTable:
    """A table's selected features and their values. `StreamedTable` overrides the methods that read rows.

    A row with a value in any feature is valid, and is fitted, unless it is an outlier or has weight 0. Those rows are
    unfitted: they are labeled afterwards.
    """

    parsed: ParsedSource
    preprocessing: Preprocessing
    columns: list[Array]  # for each feature, (n_valid_rows,) values or category codes
    valid_rows: Array | slice  # selects the valid rows from all rows
    unfitted_columns: list[Array]  # like `columns`
    unfitted_rows: Array  # ascending indices
    notes: list[str]

    @property
    def source(self) -> TableSource:
        """The loaded table, or the streamed file."""
        return self.parsed.source

    @property
    def selection(self) -> ColumnSelection:
        """The columns that are clustered or profiled."""
        return self.parsed.selection

    @property
    def features(self) -> list[Feature]:
        """The scaling and encoding of each feature."""
        return self.preprocessing.features

    @property
    def n_rows(self) -> int:
        """The number of valid rows."""
        return len(self.columns[0])

    @property
    def table(self) -> Table:
        """The table that the columns were selected from: all rows, or a streamed file's sample."""
        return self.parsed.table

    @property
    def categorical_mask(self) -> list[bool]:
        """Whether each feature is categorical."""
        return [isinstance(feature, CategoricalFeature) for feature in self.features]

    @property
    def row_weights(self) -> Array | None:
        """The weights of all rows, or None if the table has none."""
        return self.parsed.weights

    @cached_property
    def weights(self) -> Array | None:
        """The weights of the valid rows, or None if the table has none."""
        return None if self.row_weights is None else self.row_weights[self.valid_rows]

    @cached_property
    def outliers(self) -> Array:
        """Whether each of all rows is an outlier."""
        outliers = self.preprocessing.outliers
        return outliers.mask if outliers else np.zeros(self.source.n_rows, bool)

    def build_matrix(self) -> Any:
        """Return the scaled and encoded feature matrix of the valid rows, for the Euclidean distance."""
        return build_feature_matrix(self.features, self.columns, p=2, n_threads=self.table.n_threads)

    def build_unfitted_matrix(self, features: list[Feature], p: float) -> Any:
        """Return the feature matrix of the unfitted rows, with the category encoders of the fitted `features`."""
        return build_feature_matrix(features, self.unfitted_columns, p, self.table.n_threads)

    def map_batches[T](self, function: Callable[[slice, list[Field]], T], fields: list[Field]) -> Iterator[T]:
        """Yield `function(row_slice, batch_fields)` for each batch of rows. A loaded table is a single batch."""
        return self.parsed.map_batches(function, fields)

    def get_row_numbers(self, row_indices: Array) -> list[int]:
        """Convert indices into all rows to the row numbers that messages show."""
        return self.parsed.get_row_numbers(row_indices)

    def get_row_names(self, row_indices: Array) -> list[str | None] | None:
        """Return the names of the rows at these indices into all rows, or None if no column identifies the rows."""
        return read_row_names(self.parsed, row_indices)

    def count_distinct_rows(self, limit: int) -> int:
        """Return the number of distinct valid rows, or `limit` if there are more."""
        if any(len(np.unique(column[: DISTINCT_CHECK_ROWS + 2 * limit])) >= limit for column in self.columns):
            return limit
        group_ids = np.zeros(self.n_rows, np.intp)  # equal for rows that are equal in the columns so far
        for column in self.columns:
            values, codes = np.unique(column, return_inverse=True)
            distinct_groups, group_ids = np.unique(group_ids * len(values) + codes, return_inverse=True)
            if len(distinct_groups) >= limit:
                break
        return min(len(distinct_groups), limit)


def fit_preprocessing(parsed: ParsedSource, options: PreprocessOptions, metric: Metric) -> Preprocessing:
    """Find the outliers, and fit the features to the other rows."""
    scale = options.scale
    is_included = None if parsed.weights is None or parsed.weights.all() else parsed.weights > 0

    def exclude_rows(outliers: Outliers | None) -> Array | None:
        if outliers is None:
            return is_included
        return ~outliers.mask if is_included is None else is_included & ~outliers.mask

    outliers = None
    shapes = None
    if options.outliers is not None:
        shapes = estimate_shapes(parsed, is_included, scale)
        outliers = find_gross_outliers(parsed, shapes)
    if isinstance(options.outliers, float):  # its distances need a scaling that no gross outlier has distorted
        features = fit_features(parsed, exclude_rows(outliers), scale)
        outliers = find_isolated_rows(parsed, features, options.outliers, is_cosine=metric.is_cosine)
    is_included = exclude_rows(outliers)
    features = fit_features(parsed, is_included, scale, None if outliers else shapes)
    impute = options.nan_policy == "impute" or len(parsed.numeric_fields) < len(features)
    return Preprocessing(features, outliers, is_included, impute)


def preprocess_table(parsed: ParsedSource, options: PreprocessOptions, metric: Metric) -> PreprocessedTable:
    """Fit the features of a loaded table, and read their columns."""
    preprocessing = fit_preprocessing(parsed, options, metric)
    features = preprocessing.features
    fields = parsed.selection.feature_fields
    all_columns, has_value = read_feature_columns(features, fields, impute=preprocessing.impute)
    is_valid, is_unfitted = preprocessing.split_rows(slice(None), has_value)
    valid_rows = slice(None) if is_valid is None else is_valid
    for index, (feature, field) in enumerate(zip(features, fields, strict=True)):
        if isinstance(feature, CategoricalFeature) and is_valid is not None:  # keep only the valid rows' categories
            codes = np.flatnonzero(np.bincount(all_columns[index][valid_rows]))
            features[index] = CategoricalFeature.from_field(field, [feature.categories[code] for code in codes])
            all_columns[index] = features[index].read_column(field)[0]
    column_by_field = dict(zip(fields, all_columns, strict=True))
    columns = all_columns if is_valid is None else map_fields(lambda field: column_by_field[field][is_valid], fields)
    unfitted_rows = np.flatnonzero([] if is_unfitted is None else is_unfitted)
    unfitted_columns = select_column_rows(all_columns, unfitted_rows)
    notes = build_preprocessing_notes(parsed, preprocessing, options.scale, len(columns[0]) + len(unfitted_rows))
    return PreprocessedTable(parsed, preprocessing, columns, valid_rows, unfitted_columns, unfitted_rows, notes)


def build_preprocessing_notes(
    parsed: ParsedSource, preprocessing: Preprocessing, scale: Scale | None, n_labeled_rows: int
) -> list[str]:
    """Return the notes on reading, column selection, parsing, missing values, outliers, scaling and categories."""
    selection = parsed.selection
    feature_fields = selection.feature_fields
    numeric_features, categorical_features = selection.split_by_type(feature_fields)
    numeric_profiled, categorical_profiled = selection.split_by_type(selection.profile_only_fields)
    feature_names = format_names(field.name for field in feature_fields)
    notes = [
        *feature_fields[0].table.notes,
        f"Used {format_count(len(feature_fields), 'feature column')}: {feature_names}.",
        *selection.notes,
        *build_number_notes([*numeric_features, *numeric_profiled]),
    ]
    if missing_codes := feature_fields[0].missing_codes.tokens:
        notes.append(f"Treated {format_list(missing_codes)} as missing.")
    sparse_names = {feature.name for feature in preprocessing.features if getattr(feature, "is_sparse", False)}
    notes += build_missing_value_notes(numeric_features, n_labeled_rows, impute=preprocessing.impute)
    notes += build_numeric_column_notes(numeric_features, sparse_names)
    if preprocessing.outliers:
        notes.append(build_outlier_note(parsed, preprocessing.outliers))
    notes += _build_scaling_notes(preprocessing.features, scale)
    if categorical_features:
        categorical_names = format_names(field.name for field in categorical_features)
        notes.append(f"Treated {categorical_names} as categorical, and used MixedKMeans.")
    for field in (*categorical_features, *categorical_profiled):
        notes += _build_category_notes(field, is_feature=field in categorical_features)
    return notes


def _build_scaling_notes(features: list[Feature], scale: Scale | None) -> Iterator[str]:
    """Yield notes on the transforms and the scaling of the numeric features."""
    numeric_features = [feature for feature in features if isinstance(feature, NumericFeature)]
    if names := [feature.name for feature in numeric_features if feature.transform]:
        yield (
            f"Took the logarithm of {format_count(len(names), 'strongly skewed column')}, so that a few extreme values "
            f"do not dominate the distances: {format_names(names)}. Centers are in the original units."
        )
    if names := [feature.name for feature in numeric_features if feature.is_sparse]:
        yield (
            "Each numeric feature was scaled to mean 0 and standard deviation 1, except that columns with mostly one "
            f"value have less weight, so that their few other values do not become the clusters: {format_names(names)}."
        )
    elif numeric_features:
        yield SCALE_NOTES[scale]


def _build_category_notes(field: Field, *, is_feature: bool) -> Iterator[str]:
    """Yield notes on the merged spelling variants and the missing values of a categorical column."""
    _, categories, merged_variants = field.categories
    if merged_variants:
        merges = [f"{quote_text(variant)} as {quote_text(canonical)}" for variant, canonical in merged_variants]
        yield f"In {quote_text(field.name)}, read {format_list(merges)}."
    if is_feature and categories[-1] is None:
        yield f"In {quote_text(field.name)}, missing values are treated as a separate category."
