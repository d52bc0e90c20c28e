"""Pairwise distances for SciPy sparse rows. The base class documents the methods."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.array_api.pairwise import TOLERANCE, PairwiseDistances
from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._backends.cpu.pairwise.distances import run_in_batches
from xpmeans._backends.cpu.sparse import csr
from xpmeans._backends.metric import Metric
from xpmeans._backends.scaling import Scaling, compute_gemm_error
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool


class CsrBlock(NamedTuple):
    """A scaled or normalized copy of some CSR rows.

    indptr : (n_rows + 1,) intp.
    indices : (n_stored_values,) intp.
    data : (n_stored_values,) float64.
    norm_terms : (n_rows,) float64, the sum of absolute values for p = 1, and of squares otherwise.
    """

    indptr: Any
    indices: Any
    data: Any
    norm_terms: Any


class InvertedIndex(NamedTuple):
    """A `CsrBlock` by column. The columns that it uses get ids from 1; id 0 stands for all other columns.

    column_ids : (n_features,) uint32, all zero between uses.
    indptr : (n_stored_values + 3,) uint32, offsets by column id.
    row_indices : (n_stored_values,) uint32.
    data : (n_stored_values,) float64.
    """

    column_ids: Any
    indptr: Any
    row_indices: Any
    data: Any


class SparsePairwiseDistances(PairwiseDistances):
    """Pairwise distances whose blocks of points are `CsrBlock`s, or NumPy arrays for dense rows when p = 2."""

    def __init__(
        self, X: Array, scaling: Scaling, metric: Metric, working_memory: int, thread_pool: ThreadPool
    ) -> None:
        super().__init__(X, scaling.scale, metric, working_memory)
        self._thread_pool = thread_pool
        self._thread_local = threading.local()

    @property
    def block_rows(self) -> int:
        return 256  # keeps a thread's scratch within the few megabytes that `ThreadPool` budgets

    def run_tasks[Item, T](
        self, task: Callable[[Item], T], items: Iterable[Item], result_bytes: int = 0
    ) -> Iterator[T]:
        return run_in_batches(self._thread_pool, task, items, self.working_memory, result_bytes)

    def _choose_chunk_rows(self, width: int) -> int:
        return min(8 * self.block_rows, self.block_rows**2 // width)

    def _get_scaled_rows(self, X: Array, rows: slice | Array) -> Any:
        from scipy.sparse import csr_array  # slow to import, but already loaded if the input is sparse

        if isinstance(X, np.ndarray) and self.metric.p == 2:  # usually centers
            return super()._get_scaled_rows(X, rows)
        matrix, rows = (
            (X.matrix, rows) if isinstance(X, SparseView) else (csr_array(X[rows].astype(float)), slice(None))
        )
        row_indices = np.arange(*rows.indices(matrix.shape[0])) if isinstance(rows, slice) else rows
        source_starts = matrix.indptr[row_indices]
        indptr = np.zeros(len(row_indices) + 1, np.intp)
        np.cumsum(matrix.indptr[row_indices + 1] - source_starts, out=indptr[1:])
        points = CsrBlock(
            indptr, np.empty(indptr[-1], np.intp), np.empty(indptr[-1]), np.full(len(row_indices), self.scale)
        )
        _copy_rows(source_starts, matrix.indices, matrix.data, points)
        if self.metric.is_cosine:
            csr.compute_inverse_norms(indptr, points.data, points.norm_terms)
        _scale_rows(points, self.metric.p == 1)
        return points

    def _find_nonzero_rows(self, points: Any) -> Array:
        return points.norm_terms > 0 if isinstance(points, CsrBlock) else super()._find_nonzero_rows(points)

    def _compute_difference_norms(self, points: CsrBlock, others: Any) -> Array:
        if isinstance(others, np.ndarray):
            return _compute_sq_distances_to_dense(points, others)
        if not hasattr(self._thread_local, "column_ids"):
            self._thread_local.column_ids = np.zeros(self.X.shape[1], np.uint32)
        count = len(others.data)
        max_row_length = max(np.diff(operand.indptr).max() for operand in (points, others))
        index = InvertedIndex(
            self._thread_local.column_ids, np.zeros(count + 3, np.uint32), np.empty(count, np.uint32), np.empty(count)
        )
        block = np.zeros((len(points.norm_terms), len(others.norm_terms)))
        _compute_block_distances(
            points, others, float(self.metric.p), compute_gemm_error(max_row_length, 2**-53) / TOLERANCE, index, block
        )
        return block


def _compute_sq_distances_to_dense(points: CsrBlock, others: Array) -> Array:
    """Return the squared distances (n_points, n_others) from sparse `points` to the dense rows `others`."""
    rows = csr.CsrRows(*points[:3], np.empty(0, np.intp), np.empty(0), 1.0, 1.0)
    packed = csr.attach_sq_norms(others)
    block = np.empty((len(others), len(points.norm_terms)))
    for other, sq_dist in enumerate(block):
        csr.compute_assigned_distances(rows, packed, np.full(len(sq_dist), other, np.int32), 0, sq_dist)
    return block.T


@kernel
def _copy_rows(source_starts: Array, indices: Array, data: Array, points: CsrBlock) -> None:
    """Copy rows of a CSR matrix into `points`, whose `indptr` is already filled.

    source_starts : (n_rows,) integer, the offset of each row in `indices` and `data`.
    indices, data : (n_stored_values,), the arrays of the source matrix.
    """
    for row, first in enumerate(source_starts):
        for offset in range(points.indptr[row + 1] - points.indptr[row]):
            source = np.uintp(first + offset)
            target = np.uintp(points.indptr[row] + offset)
            points.indices[target], points.data[target] = indices[source], data[source]


@kernel
def _scale_rows(points: CsrBlock, is_manhattan: bool) -> None:
    """Multiply each row by the factor in `points.norm_terms`, and replace that factor by the row's norm term."""
    for row, factor in enumerate(points.norm_terms):
        norm_term = 0.0
        for index in range(np.uintp(points.indptr[row]), np.uintp(points.indptr[row + 1])):
            value = points.data[index] = points.data[index] * factor
            norm_term += abs(value) if is_manhattan else value * value
        points.norm_terms[row] = norm_term


@inline_function
def _build_index(index: InvertedIndex, points: CsrBlock) -> None:
    """Fill the zeroed inverted `index` from `points`, by counting sort."""
    n_used = 0
    for column in points.indices:
        existing_id = index.column_ids[np.uintp(column)]
        n_used += existing_id == 0
        column_id = index.column_ids[np.uintp(column)] = existing_id if existing_id else np.uint32(n_used)
        index.indptr[np.uintp(column_id + 2)] += 1
    for column_id in range(n_used + 2):
        index.indptr[column_id + 1] += index.indptr[column_id]
    for row in range(len(points.norm_terms)):
        for source in range(np.uintp(points.indptr[row]), np.uintp(points.indptr[row + 1])):
            next_id = np.uintp(index.column_ids[np.uintp(points.indices[source])] + 1)
            target = index.indptr[next_id]
            index.row_indices[target], index.data[target], index.indptr[next_id] = row, points.data[source], target + 1


@inline_function
def _accumulate_overlaps(points: CsrBlock, row: int, index: InvertedIndex, is_manhattan: bool, overlaps: Array) -> None:
    """Add to `overlaps` half of what shared columns subtract from the norm terms of `row` and each indexed row."""
    for source in range(np.uintp(points.indptr[row]), np.uintp(points.indptr[row + 1])):
        value = points.data[source]
        column_id = index.column_ids[np.uintp(points.indices[source])]
        for position in range(np.uintp(index.indptr[column_id]), np.uintp(index.indptr[np.uintp(column_id + 1)])):
            other = index.data[position]
            overlaps[index.row_indices[position]] += (
                (abs(value) + abs(other) - abs(value - other)) / 2 if is_manhattan else value * other
            )


@inline_function
def _sum_difference_powers(x: CsrBlock, row: int, y: CsrBlock, other: int, p: float, unit: float) -> float:
    """Return the sum of (|difference| / `unit`)**`p` by merging two rows; for infinite `p`, the largest term."""
    i = x.indptr[row]
    j = y.indptr[other]
    total = 0.0
    while i < x.indptr[row + 1] or j < y.indptr[other + 1]:
        in_x = i < x.indptr[row + 1] and (j == y.indptr[other + 1] or x.indices[i] <= y.indices[j])
        in_y = j < y.indptr[other + 1] and (i == x.indptr[row + 1] or y.indices[j] <= x.indices[i])
        difference = abs((x.data[i] if in_x else 0.0) - (y.data[j] if in_y else 0.0)) / unit
        total = (
            max(total, difference)
            if p == math.inf
            else total + (difference * difference if p == 2 else difference if p == 1 else difference**p)
        )
        i = i + in_x
        j = j + in_y
    return total


@inline_function
def _compute_direct_distance(x: CsrBlock, row: int, y: CsrBlock, other: int, p: float) -> float:
    """Return the `p`-norm distance between two rows by direct differences; squared if `p` is 2."""
    if p in (1.0, 2.0, math.inf):
        return _sum_difference_powers(x, row, y, other, p, 1.0)
    # Dividing by the largest difference keeps the powers from overflowing.
    max_difference = _sum_difference_powers(x, row, y, other, math.inf, 1.0)
    return (
        max_difference * _sum_difference_powers(x, row, y, other, p, max_difference) ** (1 / p)
        if max_difference
        else 0.0
    )


@kernel
def _compute_block_distances(
    x: CsrBlock, y: CsrBlock, p: float, recompute_threshold: float, index: InvertedIndex, out: Array
) -> None:
    """Compute the `p`-norm distances between the rows of `x` and `y`; squared if `p` is 2.

    recompute_threshold : a distance below this fraction of the two norm terms is recomputed by direct differences.
    index : zeroed scratch for the inverted index of `y`.
    out : (n_x_rows, n_y_rows) float64, initially zero.
    """
    _build_index(index, y)
    for row in range(len(out)):
        distances = out[row]
        norm_term = x.norm_terms[row]
        n_imprecise = len(y.norm_terms)
        if p in (1.0, 2.0):
            _accumulate_overlaps(x, row, index, p == 1, distances)
            for other in range(len(distances)):
                distances[other] = norm_term + y.norm_terms[other] - 2 * distances[other]
                n_imprecise -= distances[other] >= recompute_threshold * (norm_term + y.norm_terms[other])
        for other in range(len(distances) if n_imprecise else 0):
            if distances[other] <= recompute_threshold * (norm_term + y.norm_terms[other]):
                distances[other] = _compute_direct_distance(x, row, y, other, p)
    for column in y.indices:
        index.column_ids[np.uintp(column)] = 0
