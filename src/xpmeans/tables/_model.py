"""The fitted preprocessing and centers of a table, and prediction for new rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from xpmeans._backends.metric import Metric
from xpmeans._kmeans.inference import predict_nearest_labels
from xpmeans._utils.array_api import Array
from xpmeans._validation.arrays import check_matrix
from xpmeans._validation.parameters import Resources
from xpmeans.tables._formatting import format_count, format_names, quote_text
from xpmeans.tables._preprocessing.column_stats import InvalidCells
from xpmeans.tables._preprocessing.features import (
    Feature,
    NumericFeature,
    build_feature_matrix,
    expand_labels,
    read_feature_columns,
    select_column_rows,
)
from xpmeans.tables._preprocessing.fields import (
    Field,
    FieldLookup,
    MissingValueCodes,
    build_invalid_cells_note,
    parse_fields,
)
from xpmeans.tables._readers import Table


@dataclass(frozen=True)
class ColumnIssues:
    """Counts for the warnings about one column of new rows. The counts of batches combine with `+`."""

    invalid_cells: InvalidCells
    n_non_missing: int = 0
    n_unseen: int = 0  # rows with a category that the fit did not see

    def __add__(self, other: ColumnIssues) -> ColumnIssues:
        return ColumnIssues(
            self.invalid_cells + other.invalid_cells,
            self.n_non_missing + other.n_non_missing,
            self.n_unseen + other.n_unseen,
        )


class EncodedRows(NamedTuple):
    """New rows, scaled and encoded as in the fit."""

    matrix: Any  # the valid rows; None if there are none
    valid_rows: Array | None  # the mask of the rows that have a value in any feature; None if all have one
    n_rows: int  # including the invalid rows
    issues: list[ColumnIssues]  # for each feature


@dataclass(frozen=True, eq=False, repr=False)
class ModelState:
    """Everything that is needed to label new rows; the content of a saved model."""

    features: list[Feature]
    n_columns: int  # of the fitted table
    has_header: bool  # whether the fitted table had column names
    missing_codes: MissingValueCodes
    decimal_separator: str  # of the fitted table's numbers, if they were text and had one; otherwise ""
    metric: Metric  # unless it omits NaN, a missing number is imputed
    scaled_centers: Array  # (n_clusters, n_encoded_columns), in the coordinates of `build_feature_matrix`
    centers: dict[str, list[Any]]  # in original units, by feature name

    def predict_loaded_table(self, table: Table, decimal: str | None, resources: Resources) -> tuple[Array, list[str]]:
        """Return the labels of a table in memory, and notes on skipped rows, invalid cells and new categories."""
        fields = self.validate_fields(parse_fields(table, self.missing_codes, decimal, self.decimal_separator))
        rows = self.encode_rows(fields)
        labels = self.assign_labels(rows, resources)
        return labels, [*table.omission_notes, *self.build_issue_notes(fields, rows.issues, rows.n_rows)]

    def find_feature_fields(self, fields: list[Field]) -> list[Field]:
        """Return the field of each feature: by name, or by position if either table has no column names."""
        table = fields[0].table
        lookup = FieldLookup(fields)
        matches = [lookup.get_field(feature.name) for feature in self.features]
        if table.header_values is None or not (self.has_header or all(matches)):
            if len(fields) == self.n_columns:
                return [fields[feature.position] for feature in self.features]
            if len(fields) == len(self.features):
                return fields
            expected = " or ".join(map(str, dict.fromkeys([self.n_columns, len(self.features)])))
            raise ValueError(
                f"Without column names to match, {table.source_name} must have {expected} columns, "
                f"but has {len(fields)}."
            )
        if missing_names := [feature.name for feature, field in zip(self.features, matches, strict=True) if not field]:
            raise ValueError(
                f"The model needs {format_names(missing_names)}, missing from {table.source_name}. "
                f"{lookup.suggest_name(missing_names[0])}"
            )
        return [field for field in matches if field]

    def validate_fields(self, fields: list[Field]) -> list[Field]:
        """Return the field of each feature. Raise `ValueError` if its type or unit differs from the fit's."""
        feature_fields = self.find_feature_fields(fields)
        for feature, field in zip(self.features, feature_fields, strict=True):
            feature.configure_field(field)
            feature.check_compatible(field)
        return feature_fields

    def encode_rows(self, fields: list[Field]) -> EncodedRows:
        """Scale and encode new rows. `fields` has one field for each feature."""
        columns, valid_rows = read_feature_columns(self.features, fields, impute=not self.metric.omits_nan)
        columns = select_column_rows(columns, valid_rows)
        issues = [
            ColumnIssues(field.invalid_cells, field.n_present)
            if isinstance(feature, NumericFeature)
            else ColumnIssues(InvalidCells(), n_unseen=int((column == len(feature.categories)).sum()))
            for feature, field, column in zip(self.features, fields, columns, strict=True)
        ]
        table = fields[0].table
        matrix = None
        if len(columns[0]):
            # Prediction is a single pass, which reads column-major data as fast as row-major data.
            matrix = build_feature_matrix(self.features, columns, self.metric.p, table.n_threads, order="F")
            matrix = check_matrix(matrix, sparse=True)
        return EncodedRows(matrix, valid_rows, table.n_rows, issues)

    def assign_labels(self, rows: EncodedRows, resources: Resources) -> Array:
        """Return the index of each row's nearest center, or -1 for a row in which every feature is missing."""
        labels: Array = []
        if rows.matrix is not None:
            labels = predict_nearest_labels(rows.matrix, self.scaled_centers, resources, self.metric)
        return expand_labels(labels, rows.valid_rows, rows.n_rows)

    def build_issue_notes(self, fields: list[Field], issues: list[ColumnIssues], n_rows: int) -> Iterator[str]:
        """Yield a note for each feature that has invalid cells, no values, or unseen categories."""
        for feature, field, column_issues in zip(self.features, fields, issues, strict=True):
            if column_issues.invalid_cells.count:
                yield build_invalid_cells_note(field.name, column_issues.invalid_cells)
            elif isinstance(feature, NumericFeature) and not column_issues.n_non_missing and n_rows > 1:
                treatment = "left out of the distances" if self.metric.omits_nan else "imputed with the model's mean"
                yield f"Column {quote_text(field.name)} has no values, so it was {treatment}."
            elif n_unseen := column_issues.n_unseen:
                yield f"In {format_count(n_unseen, 'row')}, {quote_text(field.name)} has a category new to the model."
