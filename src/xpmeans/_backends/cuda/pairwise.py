"""`PairwiseDistances` on a GPU. High-dimensional Euclidean distances and group sums use cuBLAS via the base class."""

import math
from functools import partial

import numpy as np
import triton
import triton.language as tl

from xpmeans._backends.array_api.pairwise import LabeledRows, PairwiseDistances
from xpmeans._backends.cuda import compiler
from xpmeans._backends.cuda.common import INFINITY
from xpmeans._backends.cuda.first_use import is_close, make_test_rows, passes_self_test
from xpmeans._backends.cuda.norms import (
    HEIGHT,
    SELF_TEST_P_VALUES,
    SQUARES,
    WIDTH,
    PackedRows,
    compare_distances,
    compute_norm_tile,
    pack_transposed,
    select_norm_kind,
    write_distances,
)
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.metric import Metric
from xpmeans._utils.array_api import Array, DType, matmul, move_array
from xpmeans._utils.parallel import split_range

# From this many features, the GEMM form saves more time than its accuracy check on each block costs.
MIN_FEATURES_FOR_GEMM = 256
ROWS_PER_PROGRAM = 16 * HEIGHT  # of `reduce_separation_and_diameter`
FLOAT64 = np.dtype(np.float64)


class CudaPairwiseDistances(PairwiseDistances):
    """Computes distances from direct differences in float64 kernels, where that is faster than the GEMM form."""

    min_work_for_pruning = 2**32

    def __init__(self, X: Array, scale: float, metric: Metric, working_memory: int, gpu: Gpu) -> None:
        super().__init__(X, scale, metric, working_memory)
        self.gpu = gpu
        self._norm_kind = select_norm_kind(metric.p)
        self._uses_gemm = metric.p == 2 and X.shape[1] >= MIN_FEATURES_FOR_GEMM

    def compute_matrix(self, Y: Array | None, dtype: DType) -> Array:
        others = self.X if Y is None else Y
        matrix_dtype = self._get_numpy_dtype(dtype)
        if not (self._uses_direct_kernel(self.X, matrix_dtype) and self._uses_direct_kernel(others, matrix_dtype)):
            return super().compute_matrix(Y, dtype)
        matrix = self.xp.empty((self.X.shape[0], others.shape[0]), dtype=dtype, device=self.device)
        max_rows = max(256, min(self.working_memory // 8, 2**28) // (8 * others.shape[1]))
        write = partial(
            write_distances,
            self.gpu,
            p=self.metric.p,
            matrix=matrix,
            is_squared=self.metric.is_squared,
            divisor=self.scale,
        )
        for rows in split_range(self.X.shape[0], max_rows):
            x = self._pack(self.X, rows)
            for columns in split_range(others.shape[0], max_rows):
                write(x, self._pack(others, columns), offset=rows.start * others.shape[0] + columns.start)
        return matrix

    def sum_by_group(self, labeled: LabeledRows, query_rows: Array) -> Array:
        # With few `query_rows`, a block can have more rows in the same memory, which saves launches.
        block_width = query_rows.shape[0] + labeled.n_groups + self.X.shape[1]
        n_rows = max(self.block_rows, self.block_rows**2 // block_width)
        batches = (
            LabeledRows(labeled.rows[indices], labeled.group_ids[indices, :], labeled.n_groups)
            for indices in split_range(labeled.rows.shape[0], n_rows)
        )
        return sum(self._sum_block_by_group(batch, self._compute_block(batch.rows, query_rows)) for batch in batches)

    def compute_separation_and_diameter(self, first: LabeledRows, second: LabeledRows) -> tuple[float, float]:
        if self.metric.is_squared or not (
            self._uses_direct_kernel(self.X)
            and passes_self_test(self.gpu, compare_separation_and_diameter, self._norm_kind)
        ):
            return super().compute_separation_and_diameter(first, second)
        x = self._pack(self.X, first.rows)
        y = self._pack(self.X, second.rows)
        return compute_separation_and_diameter(self.gpu, x, first.group_ids, y, second.group_ids, self.metric.p)

    def _compute_block(self, rows: Array, columns: Array) -> Array:
        if not self._uses_direct_kernel(self.X):
            return super()._compute_block(rows, columns)
        return self._compute_packed_block(
            self._pack(self.X, rows), self._pack(self.X, columns), is_squared=self.metric.is_squared
        )

    def _compute_difference_norms(self, points: Array, others: Array) -> Array:
        if self._uses_gemm or not passes_self_test(self.gpu, compare_distances, FLOAT64, FLOAT64, self._norm_kind):
            return super()._compute_difference_norms(points, others)
        x, y = (pack_transposed(self.gpu, operand, slice(0, operand.shape[0]), 1) for operand in (points, others))
        return self._compute_packed_block(x, y, is_squared=True)

    def _sum_block_by_group(self, labeled: LabeledRows, block: Array) -> Array:
        if not passes_self_test(self.gpu, compare_membership):
            return super()._sum_block_by_group(labeled, block)
        return matmul(build_membership(self.gpu, labeled), block, self.xp)

    def _uses_direct_kernel(self, X: Array, matrix_dtype: np.dtype[np.generic] = FLOAT64) -> bool:
        """Return whether the kernels compute final distances of `matrix_dtype` directly from the input rows `X`."""
        if self._uses_gemm or self.metric.is_cosine:
            return False
        return passes_self_test(
            self.gpu, compare_distances, self._get_numpy_dtype(X.dtype), matrix_dtype, self._norm_kind
        )

    def _get_numpy_dtype(self, dtype: DType) -> np.dtype[np.generic]:
        return self.gpu.get_numpy_dtype(self.xp.empty(0, dtype=dtype, device=self.device))

    def _pack(self, X: Array, rows: slice | Array) -> PackedRows:
        return pack_transposed(self.gpu, X, rows, self.scale)

    def _compute_packed_block(self, x: PackedRows, y: PackedRows, *, is_squared: bool) -> Array:
        """Return the distances (x.n_rows, y.n_rows) in `compute_dtype`. For p = 2, they are squared if `is_squared`."""
        block = self.xp.empty((x.n_rows, y.n_rows), dtype=self.compute_dtype, device=self.device)
        write_distances(self.gpu, x, y, self.metric.p, block, is_squared=is_squared)
        return block


def compute_separation_and_diameter(
    gpu: Gpu, x: PackedRows, x_groups: Array, y: PackedRows, y_groups: Array, p: float
) -> tuple[float, float]:
    """Return the minimum distance between groups and the maximum within one, without storing the distances.

    `x_groups` and `y_groups` are (n_rows, n_labelings) int32 group ids, of which only the first column is used.
    """
    n_programs = -(-x.n_rows // ROWS_PER_PROGRAM) * -(-y.n_rows // WIDTH)
    partials = gpu.xp.empty((n_programs, 2), dtype=gpu.xp.float64, device=gpu.device)
    operands = *x, gpu.to_contiguous(x_groups[:, 0]), *y, gpu.to_contiguous(y_groups[:, 0])
    arguments = *operands, x.n_features, float(p), partials
    compiler.launch(
        gpu,
        reduce_separation_and_diameter,
        n_programs,
        *arguments,
        NORM_KIND=select_norm_kind(p),
        PROGRAM_ROWS=ROWS_PER_PROGRAM,
        HEIGHT=HEIGHT // 2,
        WIDTH=WIDTH,
    )
    minima, maxima = gpu.fetch(partials).T
    return float(minima.min()), float(maxima.max())


def build_membership(gpu: Gpu, labeled: LabeledRows) -> Array:
    """Return the indicator matrix (n_groups, n_rows) float64: 1 where the row is in the group, otherwise 0."""
    n_rows, n_labelings = labeled.group_ids.shape
    xp = gpu.xp
    membership = xp.zeros((labeled.n_groups, n_rows), dtype=xp.float64, device=gpu.device)
    group_ids = gpu.to_contiguous(xp.reshape(labeled.group_ids, (-1,)))
    compiler.launch(
        gpu, fill_membership, -(-n_rows * n_labelings // 512), group_ids, n_rows, n_labelings, membership, SIZE=512
    )
    return membership


def compare_separation_and_diameter(gpu: Gpu, norm_kind: int) -> dict[str, bool]:
    """Self-test: compare `compute_separation_and_diameter` with `PairwiseDistances` on the CPU."""
    X = np.random.default_rng(0).random((HEIGHT + 3, 3))
    p = SELF_TEST_P_VALUES[norm_kind]
    labeled = LabeledRows(np.arange(len(X)), np.arange(len(X), dtype=np.int32)[:, None] % 3, 3)
    upload = partial(move_array, xp=gpu.xp, device=gpu.device)
    operand = pack_transposed(gpu, upload(X), slice(0, len(X)), 1), upload(labeled.group_ids)
    expected = PairwiseDistances(X, 1, Metric(p), 2**24).compute_separation_and_diameter(labeled, labeled)
    return {
        "separation_and_diameter": all(
            map(math.isclose, compute_separation_and_diameter(gpu, *operand, *operand, p), expected, strict=True)
        )
    }


def compare_membership(gpu: Gpu) -> dict[str, bool]:
    """Self-test: compare `build_membership` with NumPy."""
    group_ids = make_test_rows(np.dtype(np.int32), 200) + np.arange(3, dtype=np.int32) * 6
    actual = build_membership(gpu, LabeledRows(None, move_array(group_ids, gpu.xp, gpu.device), 18))
    return {"membership": is_close(actual, (np.arange(18)[:, None, None] == group_ids).any(axis=2))}


@triton.jit
def fill_membership(
    group_ids: tl.tensor, n_rows: tl.tensor, n_labelings: tl.tensor, membership: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Store 1 in `membership` (n_groups, n_rows) float64 for each of `group_ids` (n_rows * n_labelings,) int32."""
    entry = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    is_valid = entry < n_rows * n_labelings
    group_id = tl.load(group_ids + entry, is_valid, 0)
    tl.store(membership + group_id * n_rows + entry // n_labelings, tl.full((SIZE,), 1, tl.float64), is_valid)


@triton.jit
def reduce_separation_and_diameter(
    x: tl.tensor,
    n_x: tl.tensor,
    x_groups: tl.tensor,
    y: tl.tensor,
    n_y: tl.tensor,
    y_groups: tl.tensor,
    n_features: tl.tensor,
    p: tl.tensor,
    partials: tl.tensor,
    NORM_KIND: tl.constexpr,
    PROGRAM_ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Reduce the distances from `PROGRAM_ROWS` rows of `x` to `WIDTH` rows of `y` in each program.

    x, y : packed rows. Their padding repeats the last row, which changes neither result.
    x_groups, y_groups : (n_x,) and (n_y,) int32 groups.
    partials : (n_programs, 2) float64, overwritten with the minimum distance between groups and the maximum within one.
    """
    program = tl.program_id(0).to(tl.int64)
    n_column_tiles = (n_y + WIDTH - 1) // WIDTH
    start = program // n_column_tiles * PROGRAM_ROWS
    column = program % n_column_tiles * WIDTH + tl.arange(0, WIDTH)[None, :]
    column_group = tl.load(y_groups + tl.minimum(column, n_y - 1))
    minima = tl.full((HEIGHT, WIDTH), INFINITY, tl.float64)
    maxima = tl.zeros((HEIGHT, WIDTH), tl.float64)
    for first in range(start, tl.minimum(start + PROGRAM_ROWS, n_x), HEIGHT):
        row = first + tl.arange(0, HEIGHT)[:, None]
        total = compute_norm_tile(x + row, n_x, y + column, n_y, n_features, p, NORM_KIND, HEIGHT, WIDTH)
        same_group = tl.load(x_groups + tl.minimum(row, n_x - 1)) == column_group
        minima = tl.where(same_group, minima, tl.minimum(minima, total))
        maxima = tl.where(same_group, tl.maximum(maxima, total), maxima)
    minimum = tl.min(minima)
    maximum = tl.max(maxima)
    if NORM_KIND == SQUARES:
        minimum = tl.sqrt(minimum)
        maximum = tl.sqrt(maximum)
    tl.store(partials + 2 * program, minimum)
    tl.store(partials + 2 * program + 1, maximum)
