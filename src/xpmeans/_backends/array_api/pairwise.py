"""Pairwise distances and their reductions in the pure Array API. The docstrings are the contract for every backend.

Distances are accurate to nine digits in float64, and to six in float32 (five for cosine), however close two rows are.
A row's distance to itself is zero. Under cosine, a zero row is at distance 1 from every other row.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from xpmeans._backends.euclidean import compute_sq_distances, estimate_median_point
from xpmeans._backends.matrix_views import get_namespace_and_device, take_rows
from xpmeans._backends.metric import COSINE_ZERO_THRESHOLD, Metric, compute_minkowski_distances, normalize_rows
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array, DType, assign_at
from xpmeans._utils.parallel import split_range

TOLERANCE = 1e-9  # on the relative error of a squared Euclidean distance


class LabeledRows(NamedTuple):
    """A subset of the rows, labeled by one or more labelings. Fastest if rows with equal labels are adjacent.

    rows : (n_rows,) indices, in any order.
    group_ids : (n_rows, n_labelings) int32 in [0, n_groups): the row's group under each labeling. Different labelings
        use disjoint ids.
    """

    rows: Array
    group_ids: Array
    n_groups: int


class PairwiseDistances:
    """Distances under `metric` between the rows of `X` (n_samples, n_features), which is in input units.

    Rows are multiplied by `scale`, a power of two, before distances are computed. Only `compute_matrix` converts its
    result back to input units.
    """

    # The n_pairs * n_features that can be computed in the time that it takes to prune one cluster.
    min_work_for_pruning = 0

    def __init__(self, X: Array, scale: float, metric: Metric, working_memory: int) -> None:
        self.X = X
        self.metric = metric
        self.working_memory = working_memory
        self.scale = 1.0 if metric.is_cosine else scale
        self.xp, self.device = get_namespace_and_device(X)
        self.compute_dtype = array_api.get_widest_float(self.xp, self.device)

    @property
    def block_rows(self) -> int:
        """The side of the square block of distances that one task should compute."""
        max_rows = 512 if self.device == "cpu" else 8192
        max_values = self.working_memory // 128
        return max(32, min(max_rows, math.isqrt(max_values), max_values // self.X.shape[1]))

    def run_tasks[Item, T](
        self, task: Callable[[Item], T], items: Iterable[Item], result_bytes: int = 0
    ) -> Iterator[T]:
        """Yield `task(item)` for each of `items`, in order, consuming them lazily.

        A backend may run a few tasks concurrently; `result_bytes` is the size of one result.
        """
        return map(task, items)

    def compute_matrix(self, Y: Array | None, dtype: DType) -> Array:
        """Return the distances (n_samples, n_others) of `dtype` to `Y` (n_others, n_features); None means `X`.

        `Y` and the result are in input units.
        """
        xp = self.xp
        others = self.X if Y is None else Y
        matrix = xp.empty((self.X.shape[0], others.shape[0]), dtype=dtype, device=self.device)
        block_width = min(self.block_rows, others.shape[0])

        def fill_chunk(chunk: slice) -> None:
            nonlocal matrix
            points = self._get_scaled_rows(self.X, chunk)
            for columns in split_range(others.shape[0], block_width):
                block = self._compute_distances(points, self._get_scaled_rows(others, columns))
                if Y is None:
                    block = self._zero_self_distances(block, self._to_indices(chunk), self._to_indices(columns))
                for _ in range(self.metric.degree):  # `scale**2` could overflow
                    block = block / self.scale
                matrix = assign_at(matrix, (chunk, columns), xp.astype(block, dtype))

        deque(self.run_tasks(fill_chunk, split_range(self.X.shape[0], self._choose_chunk_rows(block_width))), maxlen=0)
        return matrix

    def sum_by_group(self, labeled: LabeledRows, query_rows: Array) -> Array:
        """Return the sum of the distances from each group to each of `query_rows`: (labeled.n_groups, n_queries).

        `query_rows` (n_queries,) are indices into `X`. `labeled` may have more than `block_rows` rows.
        """
        chunks = split_range(labeled.rows.shape[0], self.block_rows)
        subsets = (LabeledRows(labeled.rows[chunk], labeled.group_ids[chunk, :], labeled.n_groups) for chunk in chunks)
        return sum(self._sum_block_by_group(subset, self._compute_block(subset.rows, query_rows)) for subset in subsets)

    def sum_by_group_symmetric(self, first: LabeledRows, second: LabeledRows) -> tuple[Array, Array]:
        """Return `sum_by_group(first, second.rows)` and `sum_by_group(second, first.rows)` from one block of distances.

        `first` and `second` may be the same object.
        """
        block = self._compute_block(first.rows, second.rows)
        return self._sum_block_by_group(first, block), self._sum_block_by_group(second, block.T)

    def compute_separation_and_diameter(self, first: LabeledRows, second: LabeledRows) -> tuple[float, float]:
        """Return the minimum distance between different groups, and the maximum distance within a group.

        Both range over the pairs of a row of `first` and a row of `second`, which have a single labeling. Without such
        pairs they are infinity and zero, respectively.
        """
        xp = self.xp
        block = self._compute_block(first.rows, second.rows)
        is_same_group = first.group_ids == second.group_ids.T
        between_groups = xp.where(is_same_group, xp.full_like(block[:1, :1], math.inf), block)
        return float(xp.min(between_groups)), float(xp.max(block * xp.astype(is_same_group, block.dtype)))

    @cached_property
    def origin(self) -> Array:
        """A central point (n_features,) of the scaled rows. Subtracting it reduces cancellation in the GEMM form."""
        return estimate_median_point(lambda chunk: self._get_scaled_rows(self.X, chunk), self.X.shape, self.xp)

    def _choose_chunk_rows(self, block_width: int) -> int:
        """Return the number of rows per task in `compute_matrix`."""
        return max(self.block_rows, self.block_rows**2 // (block_width + self.X.shape[1]))

    def _get_scaled_rows(self, X: Array, rows: slice | Array) -> Array:
        """Return `X[rows] * scale` as a dense array of `compute_dtype`, normalized to unit length under cosine."""
        block = X[rows, :] if isinstance(rows, slice) else take_rows(X, slice(0, X.shape[0]), rows)
        points = array_api.to_c_contiguous(self.xp.astype(block, self.compute_dtype)) * self.scale
        return normalize_rows(points, self.xp) if self.metric.is_cosine else points

    def _compute_block(self, rows: Array, columns: Array) -> Array:
        """Return the scaled distances (n_rows, n_columns) between two lists of indices into `X`."""
        block = self._compute_distances(self._get_scaled_rows(self.X, rows), self._get_scaled_rows(self.X, columns))
        return self._zero_self_distances(block, rows, columns)

    def _compute_distances(self, points: Array, others: Array) -> Array:
        """Return the distances (n_points, n_others) under `metric` between two results of `_get_scaled_rows`."""
        xp = self.xp
        block = self._compute_difference_norms(points, others)
        if not self.metric.is_cosine:
            return xp.sqrt(block) if self.metric.p == 2 and not self.metric.is_squared else block
        one = xp.ones_like(block[:1, :1])
        both_nonzero = self._find_nonzero_rows(points)[:, None] & self._find_nonzero_rows(others)
        return xp.where(
            both_nonzero, xp.minimum(block / 2, 2 * one) * xp.astype(block > COSINE_ZERO_THRESHOLD, block.dtype), one
        )

    def _find_nonzero_rows(self, points: Array) -> Array:
        """Return a bool mask (n_points,) of the rows that have a nonzero value."""
        return self.xp.any(points, axis=1)

    def _compute_difference_norms(self, points: Array, others: Array) -> Array:
        """Return the p-norm of every difference, (n_points, n_others). For p = 2, return its square."""
        batch_bytes = 16 * self.block_rows**2
        if self.metric.p == 2:
            return compute_sq_distances(points, others, self.origin, TOLERANCE, batch_bytes, self.xp)
        return compute_minkowski_distances(points, others, self.metric.p, batch_bytes, self.xp)

    def _zero_self_distances(self, block: Array, rows: Array, columns: Array) -> Array:
        """Zero the entries of `block` that pair a row with itself. Only cosine needs it, for zero rows."""
        return block * self.xp.astype(rows[:, None] != columns, block.dtype) if self.metric.is_cosine else block

    def _sum_block_by_group(self, labeled: LabeledRows, block: Array) -> Array:
        """Sum the rows of `block` (n_rows, n_columns) by their groups in `labeled`: (n_groups, n_columns)."""
        xp = self.xp
        groups = xp.astype(self._to_indices(slice(0, labeled.n_groups)), xp.int32)
        membership = groups[:, None] == labeled.group_ids[:, 0]
        for labeling in range(1, labeled.group_ids.shape[1]):
            membership |= groups[:, None] == labeled.group_ids[:, labeling]
        return array_api.matmul(xp.astype(membership, self.compute_dtype), block, xp)

    def _to_indices(self, chunk: slice) -> Array:
        return self.xp.arange(chunk.start, chunk.stop, device=self.device)
