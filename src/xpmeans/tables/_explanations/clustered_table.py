"""A preprocessed table with its fit, and samples of its rows."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.device import select_device
from xpmeans._utils.array_api import Array
from xpmeans._utils.sampling import sample_by_cluster
from xpmeans.tables._fitting import TableFit
from xpmeans.tables._formatting import truncate_name
from xpmeans.tables._preprocessing.fields import Field
from xpmeans.tables._preprocessing.preparation import PreprocessedTable
from xpmeans.tables._summary import ClusteringSummary

MIN_SAMPLED_ROWS_PER_CLUSTER = 20

# Takes a field of one batch and the field of the table that it belongs to. Returns a value for each row of the batch.
type ColumnReader = Callable[[Field, Field], Array]


class RowSample(NamedTuple):
    """A sample of the fitted rows, in input order. Every array is (n_sampled_rows,)."""

    matrix_indices: Array  # indices into the fitted matrix
    row_indices: Array  # indices into all rows of the table
    labels: Array
    weights: Array  # the row weights, rescaled so that each cluster has its share of the total weight
    is_complete: bool  # whether it has every fitted row
    is_uniform: bool  # whether the rows are unweighted and no cluster is oversampled, so that `weights` can be ignored


@dataclass(frozen=True, eq=False)
class ClusteredTable:
    """The inputs of every explanation. The fitted rows exclude outliers and rows without a value or a weight."""

    dataset: PreprocessedTable
    fit: TableFit
    summary: ClusteringSummary
    fit_options: dict[str, Any]

    @property
    def k(self) -> int:
        """The number of clusters."""
        return self.summary.k

    @cached_property
    def resources(self) -> dict[str, Any]:
        """The user's resource options, without a GPU that is not usable: the fit has already warned about that."""
        resources = self.summary.resources
        fallback_reasons = list[str]()
        select_device(np.empty((1, 1)), resources["device"], self.k, fallback_reasons.append)
        return resources | {"device": "cpu"} if fallback_reasons else resources

    @cached_property
    def fitted_sizes(self) -> Array:
        """The number of fitted rows in each cluster."""
        return np.bincount(self.fit.labels, minlength=self.k)

    @cached_property
    def incomplete_fields(self) -> list[Field]:
        """The numeric features that have missing values."""
        selection = self.dataset.selection
        numeric_fields, _ = selection.split_by_type(selection.feature_fields)
        return [field for field in numeric_fields if field.stats.value_range.count < field.stats.n_rows]

    @property
    def has_nan(self) -> bool:
        """Whether the fitted matrix may hold NaN."""
        return self.fit.metric.omits_nan and bool(self.incomplete_fields)

    def to_row_indices(self, matrix_indices: Array) -> Array:
        """Convert indices into the fitted matrix to indices into all rows of the table."""
        valid_rows = self.dataset.valid_rows
        return matrix_indices if isinstance(valid_rows, slice) else np.flatnonzero(valid_rows)[matrix_indices]

    def draw_sample(self, n_rows: int) -> RowSample:
        """Return a deterministic sample of about `n_rows` fitted rows, in which small clusters are oversampled."""
        sizes = self.fitted_sizes
        n_fitted_rows = len(self.fit.labels)
        n_rows = max(n_rows, MIN_SAMPLED_ROWS_PER_CLUSTER * self.k)
        if is_complete := n_fitted_rows <= n_rows:
            indices = np.arange(n_fitted_rows)
        else:
            indices = sample_by_cluster(self.fit.labels, sizes, n_rows, min_per_cluster=MIN_SAMPLED_ROWS_PER_CLUSTER)
        labels = self.fit.labels[indices]
        counts = np.bincount(labels, minlength=self.k)
        weights = sizes[labels] / counts[labels]
        is_uniform = is_complete or bool((counts <= sizes * (n_rows / n_fitted_rows) + 1).all())
        if (row_weights := self.dataset.weights) is not None:
            weights *= row_weights[indices] / row_weights.max()
            is_uniform = False
        return RowSample(indices, self.to_row_indices(indices), labels, weights, is_complete, is_uniform)

    def format_row_names(self, row_indices: Array, names: list[str | None] | None = None) -> list[str]:
        """Return each row's name, or else its number as messages show it. `names` is read unless it is given."""
        if names is None:
            names = self.dataset.get_row_names(row_indices) or [None for _ in row_indices]
        names = _remove_shared_key_parts(names)
        return [
            f"row {number}" if not name else f"#{name}" if name.isdecimal() else truncate_name(name)
            for name, number in zip(names, self.dataset.get_row_numbers(row_indices), strict=True)
        ]

    def read_rows(self, fields: list[Field], row_indices: Array, read_column: ColumnReader) -> list[Array]:
        """Return each field's values at the ascending `row_indices`. A streamed file is read once."""

        def read_batch(row_slice: slice, batch_fields: list[Field]) -> list[Array]:
            start, stop, _ = row_slice.indices(len(self.summary.labels))
            indices = row_indices[slice(*row_indices.searchsorted([start, stop]))] - start
            return [read_column(*pair)[indices] for pair in zip(batch_fields, fields, strict=True)]

        return list(map(np.concatenate, zip(*self.dataset.map_batches(read_batch, fields), strict=True)))

    def rank_columns(self, fields: list[Field]) -> list[Field]:
        """Sort `fields` by descending between-cluster variance, in standard deviations."""
        variances = dict.fromkeys((field.name for field in fields), 0.0)
        for entry in self.summary.profile_entries:
            if entry.column in variances:
                variances[entry.column] += self.summary.sizes[entry.cluster] * entry.effect**2
        return sorted(fields, key=lambda field: -variances[field.name])


def _remove_shared_key_parts(names: list[str | None]) -> list[str | None]:
    """Remove the leading comma-separated parts that all names share, as in "GDP,EUR,AT" and "GDP,EUR,DK"."""
    distinct_names = list(set(filter(None, names)))
    if len(distinct_names) <= 2:
        return names
    prefix_length = os.path.commonprefix(distinct_names).rfind(",") + 1  # noqa: RUF071, these are not paths
    return [name and name[prefix_length:].strip() for name in names]
