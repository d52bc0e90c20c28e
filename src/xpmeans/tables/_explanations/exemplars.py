"""The most typical rows of each cluster."""

from typing import NamedTuple

import numpy as np

from xpmeans._backends.metric import Metric, compute_p_norms
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool, split_range
from xpmeans.tables._explanations.clustered_table import ClusteredTable
from xpmeans.tables._preprocessing.fields import Field

EXEMPLARS_PER_CLUSTER = 5
CHUNK_VALUES = 2**16
SAFE_SQUARE_RANGE = 1e-290, 1e290  # outside it, a sum of squares may have underflowed or overflowed


class Exemplar(NamedTuple):
    """A typical row. The field names are public: they are the column names of `TableClustering.exemplars`."""

    cluster: int
    row: int  # the position in the table, from 0
    name: str | None
    distance: float  # to the center, in the scaled features


def find_exemplars(table: ClusteredTable) -> list[Exemplar]:
    """Return the fitted rows nearest to their own center, sorted by cluster and distance, with ties to the first row.

    A missing value makes a row look nearer than it is, so rows with fewer missing values are selected first.
    """
    distances = _compute_center_distances(table)
    missing_counts = _count_missing_values(table)
    keys = distances if missing_counts is None else distances / (2 * distances.max() or 1) + missing_counts
    order = np.argsort(table.fit.labels.astype(np.min_scalar_type(table.k)), kind="stable")  # radix sort
    selected = list[Array]()
    for rows in np.split(order, np.cumsum(table.fitted_sizes)[:-1]):
        if len(rows) > EXEMPLARS_PER_CLUSTER:
            cluster_keys = keys[rows]
            rows = rows[cluster_keys <= np.partition(cluster_keys, EXEMPLARS_PER_CLUSTER)[EXEMPLARS_PER_CLUSTER]]
            rows = np.sort(rows[np.argsort(keys[rows], kind="stable")[:EXEMPLARS_PER_CLUSTER]])
        selected.append(rows[np.argsort(distances[rows], kind="stable")])
    indices = np.concatenate(selected)
    row_indices = table.to_row_indices(indices)
    names = table.dataset.get_row_names(row_indices) or [None] * len(indices)
    labels = table.fit.labels[indices]
    return list(map(Exemplar, labels.tolist(), row_indices.tolist(), names, distances[indices].tolist(), strict=True))


def _compute_center_distances(table: ClusteredTable) -> Array:
    """Return the distance from each fitted row to its center, over the values that the row has."""
    fit = table.fit
    n_rows, n_columns = fit.matrix.shape

    def compute_chunk(chunk: slice) -> Array:
        rows = fit.matrix[chunk]
        rows = np.asarray(rows) if isinstance(rows, np.ndarray) else rows.toarray()
        return _compute_paired_distances(rows, fit.scaled_centers.take(fit.labels[chunk], axis=0), fit.metric)

    with ThreadPool(table.resources["n_threads"]) as pool:
        return np.concatenate(pool.run_chunks(compute_chunk, split_range(n_rows, CHUNK_VALUES // n_columns)))


def _compute_paired_distances(rows: Array, centers: Array, metric: Metric) -> Array:
    """Return the distance between each of `rows` and the center at the same index. NaN is omitted."""
    if metric.is_cosine:  # the centers are unit vectors
        norms = compute_p_norms(rows, 2, np)
        return np.maximum(1 - np.einsum("ij,ij->i", rows / np.where(norms, norms, 1)[:, None], centers), 0)
    differences = rows - centers
    distances = np.empty(len(rows))
    is_pending = np.ones(len(rows), bool)
    if metric.p == 2:  # several times faster than the general norm
        sq_dist = np.einsum("ij,ij->i", differences, differences)
        distances = np.sqrt(sq_dist)
        is_pending = ~((sq_dist > SAFE_SQUARE_RANGE[0]) & (sq_dist < SAFE_SQUARE_RANGE[1]))
    if is_pending.any():
        distances[is_pending] = compute_p_norms(np.nan_to_num(differences[is_pending]), metric.p, np)
    return distances


def _count_missing_values(table: ClusteredTable) -> Array | None:
    """Return the number of missing numeric features in each fitted row, or None if no row has any."""
    if not (fields := table.incomplete_fields):
        return None

    def count_batch(_: slice, batch_fields: list[Field]) -> Array:
        return sum((np.isnan(field.numbers.values) for field in batch_fields), start=np.int16(0))

    return np.concatenate(list(table.dataset.map_batches(count_batch, fields)))[table.dataset.valid_rows]
