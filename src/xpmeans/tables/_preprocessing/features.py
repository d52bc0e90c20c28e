"""Imputation, scaling and encoding of the feature columns, shared by fitting and prediction."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np

from xpmeans._encoding.encoders import (
    FILL_BLOCK_VALUES,
    MIN_FILL_BLOCK_ROWS,
    CategoricalEncoder,
    NumericEncoder,
    embed_columns,
)
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool, split_range
from xpmeans.tables._formatting import quote_text
from xpmeans.tables._parsing.categories import get_category_key, get_category_value
from xpmeans.tables._preprocessing.fields import Field, check_numbers_unambiguous
from xpmeans.tables._preprocessing.skew import LogTransform

# An outlier is clipped to this many times the spread, so that its square and those of the other rows are both in range.
MAX_SCALED_MAGNITUDE = 1e100
IN_PLACE_CHUNK_ROWS = 2**15  # one column of a chunk stays in the cache


@dataclass
class NumericFeature:
    """A numeric column that is used as a feature."""

    name: str
    position: int  # column index in the fitted table
    unit: str  # such as "$" or "%"; "" for none
    encoder: NumericEncoder  # its `mean` is in the original units; `offset` and `spread` apply after `transform`
    transform: LogTransform | None = None
    is_sparse: bool = False  # whether its spread was raised; only for the notes, so it is not saved

    def read_column(self, field: Field) -> tuple[Array, Array | None]:
        """Return the values, and the mask of the missing ones, which are NaN, or None if none is missing."""
        values = field.numbers.values
        return values, None if field.n_present == len(values) else np.isnan(values)

    def configure_field(self, field: Field) -> None:
        """Make a column of new rows parse to the fitted unit."""
        field.set_target_unit(self.unit)

    def scale_values(self, values: Array, out: Array | None = None) -> Array:
        """Transform and scale values in the column's original units."""
        offset = self.encoder.offset
        spread = self.encoder.spread
        with np.errstate(over="ignore"):
            out = np.subtract(self.transform.apply(values) if self.transform else values, offset, out=out)
            if (offset, spread) == (0, 1):
                return out
            out /= spread
        return out.clip(-MAX_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE, out=out)

    def unscale_values(self, scaled_values: Array) -> Array:
        """Convert scaled values back to the column's original units."""
        values = scaled_values * self.encoder.spread + self.encoder.offset
        return self.transform.invert(values) if self.transform else values

    def check_compatible(self, field: Field) -> None:
        """Raise `ValueError` unless a column of new rows holds unambiguous numbers in the fitted unit."""
        if field.kind in ("other", "date") or (len(field.numbers.invalid_rows) > 1 and not field.n_present):
            first_cell = field.describe_cells(np.arange(1))
            raise ValueError(f"Column {quote_text(field.name)} must hold numbers, but has {first_cell}.")
        check_numbers_unambiguous(field)
        unit = field.numbers.unit
        if field.n_present and unit != self.unit:
            # Numbers without a unit are accepted, unless they look like fractions and the other side is in percent.
            unitless_magnitude = abs(self.encoder.mean) if unit else abs(field.present_values).max()
            if (unit and self.unit) or ("%" in (unit, self.unit) and 0 < unitless_magnitude <= 1):
                actual = f"in {quote_text(unit)}" if unit else "fractions"
                expected = f"in {quote_text(self.unit)}" if self.unit else "fractions"
                quoted_name = quote_text(field.name)
                raise ValueError(f"The values of {quoted_name} are {actual}, but the model's were {expected}.")


@dataclass
class CategoricalFeature:
    """A categorical column that is used as a feature."""

    name: str
    position: int  # column index in the fitted table
    categories: list[str | None]  # None is the category of missing values
    encoder: CategoricalEncoder

    @classmethod
    def from_field(cls, field: Field, categories: list[str | None]) -> CategoricalFeature:
        """Build a one-hot feature in which any two categories are at Euclidean distance 1."""
        encoder = CategoricalEncoder.from_overlap(np.arange(len(categories)), column_weight=1, p=2)
        return cls(field.name, field.position, categories, encoder)

    def read_column(self, field: Field) -> tuple[Array, Array | None]:
        """Return indices into `categories`, and the mask of the missing values, or None if none is missing.

        An unseen category gets the index `len(categories)`.
        """
        field_codes, field_categories, _ = field.categories
        codes_by_name = {name: code for code, name in enumerate(self.categories)}
        code_map = [codes_by_name.get(name, len(codes_by_name)) for name in field_categories]
        for get_key in get_category_key, get_category_value:  # from the closest match to the loosest
            if len(codes_by_name) in code_map:
                codes_by_key = {get_key(name): code for name, code in codes_by_name.items() if name is not None}
                code_map = [
                    codes_by_key.get(get_key(name), code) if name and code == len(codes_by_name) else code
                    for name, code in zip(field_categories, code_map, strict=True)
                ]
        is_missing = field_codes == len(field_categories) - 1 if field_categories[-1] is None else None
        return np.array(code_map).take(field_codes), is_missing

    def configure_field(self, field: Field) -> None:
        """Make a column of new rows treat a name such as "NA" as a category if and only if the fit did."""
        field.target_categories = self.categories

    def check_compatible(self, field: Field) -> None:
        """Raise `ValueError` if a column of new rows has a type that cannot be read as categories."""
        if field.kind == "other":
            raise ValueError(f"Column {quote_text(field.name)} must hold categories, not {field.cells.type}.")


Feature = NumericFeature | CategoricalFeature


def read_feature_columns(
    features: list[Feature], fields: list[Field], *, impute: bool
) -> tuple[list[Array], Array | None]:
    """Return each feature's values or category codes, and the mask of the rows with any value, or None if all have one.

    A missing number is NaN, or with `impute` the column's mean.
    """
    columns = []
    missing_masks = []
    for feature, field in zip(features, fields, strict=True):
        column, is_missing = feature.read_column(field)
        if impute and is_missing is not None and isinstance(feature, NumericFeature):
            column = np.where(is_missing, feature.encoder.mean, column)
        columns.append(column)
        if is_missing is not None:
            missing_masks.append(is_missing)
    if len(missing_masks) < len(features) or not (is_empty := reduce(np.logical_and, missing_masks)).any():
        return columns, None
    return columns, ~is_empty


def select_column_rows(columns: list[Array], is_selected: Array | None) -> list[Array]:
    """Return `columns` in the rows of the mask `is_selected`, or in all rows if it is None."""
    return columns if is_selected is None else [column[is_selected] for column in columns]


def scale_columns(features: list[Feature], columns: list[Array], rows: Array | slice) -> list[Array]:
    """Return each feature's scaled numbers, or its category codes, in `rows`."""
    return [
        feature.scale_values(column[rows]) if isinstance(feature, NumericFeature) else column[rows]
        for feature, column in zip(features, columns, strict=True)
    ]


def build_feature_matrix(
    features: list[Feature], columns: list[Array], p: float, n_threads: int | None, order: Literal["C", "F"] = "C"
) -> Any:
    """Scale and encode `columns` into a float64 matrix, for the Minkowski distance of order `p`.

    Many categories give a sparse matrix. `n_threads` and `order` apply only if all features are numeric, a case that
    is several times faster here than in the general encoder.
    """
    numeric_features = [feature for feature in features if isinstance(feature, NumericFeature)]
    if len(numeric_features) < len(features):
        encoders = [
            NumericEncoder(0.0) if isinstance(feature, NumericFeature) else feature.encoder for feature in features
        ]
        return embed_columns(encoders, scale_columns(features, columns, slice(None)), p)
    matrix = np.empty((len(columns[0]), len(features)), order=order)

    def scale_chunk(chunk: slice) -> None:
        block = matrix[chunk].T if order == "F" else np.empty((len(features), chunk.stop - chunk.start))
        for feature, column, out in zip(numeric_features, columns, block, strict=True):
            feature.scale_values(column[chunk], out)
        if order == "C":
            matrix[chunk] = block.T

    chunk_rows = IN_PLACE_CHUNK_ROWS if order == "F" else max(MIN_FILL_BLOCK_ROWS, FILL_BLOCK_VALUES // len(features))
    with ThreadPool(n_threads) as pool:
        pool.run_chunks(scale_chunk, split_range(len(matrix), chunk_rows))
    return matrix


def expand_labels(labels: Array, rows: Array | slice | None, n_rows: int) -> Array:
    """Return (n_rows,) int32 labels: `labels` at `rows`, and -1 elsewhere. None selects all rows."""
    all_labels = np.full(n_rows, -1, np.int32)
    all_labels[slice(None) if rows is None else rows] = labels
    return all_labels
