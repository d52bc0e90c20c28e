"""The training table of `MixedKMeans`: its embedding as a matrix, and the projection of centers onto categories."""

import math
from typing import NamedTuple

import numpy as np

from xpmeans._encoding.columns import Column
from xpmeans._encoding.encoders import CategoricalEncoder, NumericEncoder, embed_columns, get_column_slices
from xpmeans._encoding.labels import EncodedLabels, cross_tabulate
from xpmeans._execution.dataset import Dataset
from xpmeans._utils.array_api import Array, move_array, to_numpy
from xpmeans._validation.arrays import check_matrix
from xpmeans.distances._value_difference import compute_vdm_matrix

ColumnEncoders = list[NumericEncoder | CategoricalEncoder]


class EmbeddedTable(NamedTuple):
    """The encoder of each column, and the column's imputed numbers or category codes."""

    encoders: ColumnEncoders
    values: list[Array]
    weights: Array | None  # (n_samples,)
    p: float

    @classmethod
    def from_columns(
        cls, columns: list[Column], is_categorical: list[bool], weights: Array | None, column_weight: float, p: float
    ) -> EmbeddedTable:
        """Fit an encoder to each column. Categorical columns use the overlap metric, weighted by `column_weight`."""
        column_encoders: ColumnEncoders = []
        values = []
        for column, column_is_categorical in zip(columns, is_categorical, strict=True):
            if column_is_categorical:
                encoded = column.encode_categories()
                column_encoders.append(CategoricalEncoder.from_overlap(encoded.classes, column_weight, p))
                values.append(encoded.codes)
            else:
                encoder = NumericEncoder.from_column(column, weights)
                column_encoders.append(encoder)
                values.append(encoder.read_column(column))
        return cls(column_encoders, values, weights, p)

    def apply_vdm(self, groups: EncodedLabels, column_weight: float) -> EmbeddedTable:
        """Return a copy whose categorical columns use the value difference metric over `groups`."""
        column_encoders = [
            CategoricalEncoder.from_vdm(encoder.categories, codes, groups, self.weights, column_weight, self.p)
            if isinstance(encoder, CategoricalEncoder)
            else encoder
            for encoder, codes in zip(self.encoders, self.values, strict=True)
        ]
        return EmbeddedTable(column_encoders, self.values, self.weights, self.p)

    def standardize_columns(self) -> EmbeddedTable:
        """Return a copy with p=2 and the overlap metric, in which all columns have comparable scales.

        The mean squared difference between two rows of a numeric column is 1, like that between two categories.
        """
        column_encoders = list(self.encoders)
        values = list(self.values)
        for j, encoder in enumerate(self.encoders):
            if isinstance(encoder, CategoricalEncoder):
                column_encoders[j] = CategoricalEncoder.from_overlap(encoder.categories, 1, 2)
            else:
                centered = values[j] / (abs(values[j]).max() or 1)
                centered -= np.average(centered, weights=self.weights)
                values[j] = centered / (math.sqrt(2 * np.average(centered**2, weights=self.weights)) or 1)
        return EmbeddedTable(column_encoders, values, self.weights, 2)

    def to_matrix(self) -> Array:
        """Return the embedding as a validated dense or sparse matrix."""
        return check_matrix(embed_columns(self.encoders, self.values, self.p), sparse=True)

    def decode_centers(self, centers: Array, labels: Array) -> list[Array]:
        """Convert centers projected by `CategoryProjection` to table columns: numbers, or categories as objects."""
        columns = []
        column_slices = get_column_slices(self.encoders)
        for encoder, values, column_slice in zip(self.encoders, self.values, column_slices, strict=True):
            if isinstance(encoder, CategoricalEncoder):
                counts = cross_tabulate(labels, values, (len(centers), len(encoder.categories)), self.weights)
                columns.append(encoder.decode_centers(centers[:, column_slice], counts).astype(object))
            else:
                columns.append(centers[:, column_slice.start])
        return columns


class _CategoricalColumn(NamedTuple):
    encoder: CategoricalEncoder
    codes: Array  # (n_samples,)
    matrix_slice: slice
    costs: Array | None  # (n_categories, n_categories) VDM distances; None for the overlap metric


class CategoryProjection:
    """Projects each center onto the category with the lowest total cost, in every categorical column."""

    def __init__(self, table: EmbeddedTable, n_clusters: int) -> None:
        self._weights = table.weights
        self._n_clusters = n_clusters
        self._columns: list[_CategoricalColumn] = []
        column_slices = get_column_slices(table.encoders)
        for encoder, codes, column_slice in zip(table.encoders, table.values, column_slices, strict=True):
            if isinstance(encoder, CategoricalEncoder):
                costs = None if encoder.vdm_vectors is None else compute_vdm_matrix(encoder.vdm_vectors[:-1], table.p)
                self._columns.append(_CategoricalColumn(encoder, codes, column_slice, costs))
        self._labels: Array = None
        self._counts: list[Array] = []  # (n_clusters, n_categories) per column

    def __call__(self, dataset: Dataset, centers: Array, labels: Array) -> Array:
        """Return the projected `centers`. Both input and output are in scaled units."""
        self._update_counts(to_numpy(labels))
        host_centers = to_numpy(dataset.unscale_centers(centers))
        for column, counts in zip(self._columns, self._counts, strict=True):
            best_codes = counts.argmax(axis=1) if column.costs is None else (counts @ column.costs).argmin(axis=1)
            is_nonempty = counts.any(axis=1, keepdims=True)
            np.copyto(host_centers[:, column.matrix_slice], column.encoder.to_vectors(best_codes), where=is_nonempty)
        return dataset.scale_centers(move_array(host_centers, dataset.compute_device.xp, dataset.compute_device.device))

    def _update_counts(self, labels: Array) -> None:
        """Update the category counts of each cluster; without weights, only for the reassigned rows."""
        previous_labels = self._labels
        self._labels = labels.copy()
        if previous_labels is None or self._weights is not None:  # weighted updates would accumulate rounding error
            self._counts = [
                cross_tabulate(labels, column.codes, (self._n_clusters, len(column.encoder.categories)), self._weights)
                for column in self._columns
            ]
            return
        reassigned = np.flatnonzero(labels != previous_labels)
        for column, counts in zip(self._columns, self._counts, strict=True):
            np.add.at(counts, (labels[reassigned], column.codes[reassigned]), 1)
            np.subtract.at(counts, (previous_labels[reassigned], column.codes[reassigned]), 1)
