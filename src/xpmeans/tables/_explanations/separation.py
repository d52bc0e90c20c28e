"""How well the clusters are separated, by the mean silhouette."""

import math
from typing import NamedTuple

import numpy as np

from xpmeans._backends.array_api.imputation import impute_from_neighbors
from xpmeans._utils.array_api import Array
from xpmeans.metrics import silhouette_samples
from xpmeans.tables._explanations.clustered_table import ClusteredTable, RowSample
from xpmeans.tables._preprocessing.features import build_feature_matrix

MAX_SAMPLE_ROWS = 10_000
MAX_PAIRWISE_WORK = 4 * 10**9  # rows x rows x columns


class ScaledSample(NamedTuple):
    """A sample that is small enough for all pairwise distances."""

    rows: RowSample
    matrix: Array  # (n_sampled_rows, n_encoded_columns), dense, with missing values imputed from the nearest rows


class Separation(NamedTuple):
    """The mean silhouette of the clusters."""

    silhouette: float  # NaN unless 1 < n_clusters < n_rows
    n_sampled_rows: int | None  # None if it is exact


def draw_scaled_sample(table: ClusteredTable) -> ScaledSample:
    """Return the fitted matrix, or a sample of its rows."""
    matrix = table.fit.matrix
    rows = table.draw_sample(min(MAX_SAMPLE_ROWS, math.isqrt(MAX_PAIRWISE_WORK // matrix.shape[1])))
    matrix = matrix[rows.matrix_indices]
    matrix = np.asarray(matrix) if isinstance(matrix, np.ndarray) else matrix.toarray()
    return ScaledSample(rows, impute_from_neighbors(matrix) if np.isnan(matrix).any() else matrix)


def get_chosen_separation(table: ClusteredTable) -> Separation | None:
    """Return the silhouette that the choice of k quotes, if any. A second estimate could contradict it."""
    if choice := table.fit.choice:
        silhouette = float(choice.scores["silhouette"][choice.ks.index(table.k)])
        if math.isfinite(silhouette):
            return Separation(silhouette, choice.silhouette_rows)
    return None


def compute_separation(table: ClusteredTable, sample: ScaledSample) -> Separation:
    """Return the weighted mean of the silhouettes in `sample`.

    Any two categories are at distance 1, as in the choice of k. Their fitted distances would favor the fitted clusters.
    """
    rows, matrix = sample
    if not 1 < np.count_nonzero(table.fitted_sizes) < len(rows.labels):
        return Separation(math.nan, None)
    dataset = table.dataset
    metric_options = table.summary.metric_options
    if any(dataset.categorical_mask):
        columns = [column[rows.matrix_indices] for column in dataset.columns]
        matrix = build_feature_matrix(dataset.features, columns, p=2, n_threads=1)
        metric_options = {}
    silhouettes = silhouette_samples(matrix, rows.labels, **metric_options, **table.resources)
    silhouette = float(np.average(silhouettes, weights=rows.weights))
    return Separation(silhouette, None if rows.is_complete else len(rows.labels))
