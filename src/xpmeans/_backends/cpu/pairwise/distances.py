"""Pairwise distances for NumPy rows. Results do not depend on the thread count or on `working_memory`.

The base class documents the methods.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice

import numpy as np

from xpmeans._backends.array_api.pairwise import TOLERANCE, LabeledRows, PairwiseDistances
from xpmeans._backends.cpu.pairwise import microkernel
from xpmeans._backends.cpu.pairwise.block_loop import ClusterSumSink, ExtremaSink, MatrixSink, Sink, run_block_loop
from xpmeans._backends.cpu.pairwise.packing import TILE_SIZE, RowSelection, RowTransform
from xpmeans._backends.cpu.power import as_exponent
from xpmeans._backends.cpu.rows import as_kernel_array
from xpmeans._backends.metric import Metric
from xpmeans._backends.scaling import Scaling, compute_gemm_error
from xpmeans._utils.array_api import Array, DType
from xpmeans._utils.parallel import ThreadPool, split_range

MIN_FEATURES_FOR_GEMM = 32
# From this work per pair, transposing one triangle of a symmetric matrix is faster than computing it.
MIN_PAIR_WORK_FOR_SYMMETRY = 48
FLOAT32_RECOMPUTE_THRESHOLD = 2**-5
POWER_COSTS = {int: 8, float: 64}  # by exponent type, relative to a multiply-add
MIN_TASK_WORK = 2**22
MAX_TASK_WORK = 2**30
MAX_RESIDENT_BYTES = 2**21
MAX_CACHED_WORKSPACE_ROWS = 256
MAX_CACHED_WORKSPACE_FEATURES = 64
MAX_TASKS_PER_BATCH = 256
DIRECT_FORMULAS: dict[float, Callable[[int], microkernel.Formula]] = {
    1: microkernel.ManhattanFormula,
    2: microkernel.DirectFormula,
    math.inf: microkernel.ChebyshevFormula,
}
CONSECUTIVE_ROWS = np.empty(0, np.intp)

# The scaling for rows whose range was not scanned. It is valid if the largest value has one of these binary exponents.
DEFAULT_SCALING = Scaling.from_max_abs(2.0**24, has_float64=True, rows_fit_float32=True)
DEFAULT_SCALING_EXPONENTS = range(-16, 33)


def try_compute_distance_matrix(
    X: Array, Y: Array | None, metric: Metric, dtypes: tuple[DType, DType], working_memory: int, n_threads: int | None
) -> Array | None:
    """Return the distance matrix without first scanning the value range, or None if a value is out of range.

    `dtypes` are the compute dtype and the output dtype.
    """
    with ThreadPool.from_memory_budget(working_memory, X.shape[1], n_threads) as thread_pool, np.errstate(all="ignore"):
        distances, max_exponent = CpuPairwiseDistances(
            X, DEFAULT_SCALING, metric, dtypes[0], working_memory, thread_pool
        ).compute_matrix_and_exponent(Y, dtypes[1])
    return distances if max_exponent in DEFAULT_SCALING_EXPONENTS else None


def run_in_batches[Item, T](
    thread_pool: ThreadPool, task: Callable[[Item], T], items: Iterable[Item], working_memory: int, result_bytes: int
) -> Iterator[T]:
    """Yield `task(item)` in order, in parallel batches whose results fit in a quarter of `working_memory`."""
    items = iter(items)
    batch_size = max(1, min(MAX_TASKS_PER_BATCH, working_memory // 4 // max(1, result_bytes)))
    while batch := list(islice(items, batch_size)):
        yield from thread_pool.run_chunks(task, batch)


class CpuPairwiseDistances(PairwiseDistances):
    """Pairwise distances and their reductions, computed by `run_block_loop`."""

    def __init__(
        self, X: Array, scaling: Scaling, metric: Metric, dtype: DType, working_memory: int, thread_pool: ThreadPool
    ) -> None:
        n_features = X.shape[1]
        float32_scale = scaling.scale * scaling.bound_scale
        self._uses_powers = metric.p not in (1, 2, math.inf)
        is_high_dimensional = n_features >= MIN_FEATURES_FOR_GEMM
        # Differences of float32 rows lose no precision, but their squares would underflow if the rows had to be scaled
        # down. Rounded unit vectors do lose precision, which only the recomputation in the GEMM formula restores.
        use_float32 = (
            dtype == np.float32
            and float32_scale >= 1
            and not self._uses_powers
            and (is_high_dimensional or not metric.is_cosine)
        )
        super().__init__(X, float32_scale if use_float32 else scaling.scale, metric, working_memory)
        self._thread_pool = thread_pool
        self._compute_dtype = np.float32 if use_float32 else np.float64
        self._uses_gemm = metric.p == 2 and is_high_dimensional and (metric.is_cosine or not use_float32)
        self._transform = RowTransform(self.scale, metric.is_cosine, self.origin if self._uses_gemm else None)
        relative_cost = POWER_COSTS[type(as_exponent(metric.p))] if self._uses_powers else 1
        self._rows = as_kernel_array(X)
        self._pair_work = (n_features + 16) * relative_cost
        self._workspaces: dict[int, microkernel.PairwiseWorkspace] = {}

    @property
    def block_rows(self) -> int:
        """The rows per block: enough blocks to share among threads, but each with at least `MIN_TASK_WORK`."""
        min_rows, max_rows = (math.isqrt(work // self._pair_work) for work in (MIN_TASK_WORK, MAX_TASK_WORK))
        return -(-min(max(min_rows, len(self.X) // 8), max_rows + 1, 2048) // TILE_SIZE) * TILE_SIZE

    def run_tasks[Item, T](
        self, task: Callable[[Item], T], items: Iterable[Item], result_bytes: int = 0
    ) -> Iterator[T]:
        return run_in_batches(self._thread_pool, task, items, self.working_memory, result_bytes)

    def compute_matrix(self, others: Array | None, dtype: DType) -> Array:
        return self.compute_matrix_and_exponent(others, dtype)[0]

    def compute_matrix_and_exponent(self, others: Array | None, dtype: DType) -> tuple[Array, int]:
        """Return the distance matrix and the binary exponent of the largest input value (hundreds for NaN or inf)."""
        X = self._rows
        Y = self._rows if others is None else as_kernel_array(others)
        distances = np.empty((len(X), len(Y)), dtype)
        factors = (1 / self.scale,) * self.metric.degree + (1.0, 1.0)
        is_symmetric = others is None and self._pair_work >= MIN_PAIR_WORK_FOR_SYMMETRY

        def fill_block(block: tuple[slice, slice]) -> int:
            rows, columns = block
            x = _select_consecutive_rows(X, rows)
            y = _select_consecutive_rows(Y, columns)
            x_sink = MatrixSink(distances, (rows.start, columns.start), factors[:2])
            y_sink = MatrixSink(distances if is_symmetric else distances[:0], (columns.start, rows.start), factors[:2])
            # The shorter side is resident, because resident tiles need not be full.
            operands = (x, y, x_sink, y_sink) if x.length < min(y.length, TILE_SIZE) else (y, x, y_sink, x_sink)
            return self._run_block_loop(
                *operands, is_symmetric=is_symmetric and rows == columns, is_same_matrix=others is None
            )

        max_exponent = max(
            self._thread_pool.run_chunks(fill_block, self._split_matrix(len(X), len(Y), is_symmetric=is_symmetric))
        )
        return distances, max_exponent - math.frexp(self.scale)[1] + 1

    def _split_matrix(self, n_rows: int, n_columns: int, *, is_symmetric: bool) -> list[tuple[slice, slice]]:
        """Split the output matrix into (rows, columns) blocks, one per task; only the upper triangle if symmetric."""
        work = (n_rows + 8) * (n_columns + 8) * self._pair_work
        if work <= MIN_TASK_WORK:
            return [(slice(0, n_rows), slice(0, n_columns))]
        if is_symmetric:
            blocks = split_range(n_rows, self.block_rows)
            return [(rows, columns) for i, rows in enumerate(blocks) for columns in blocks[i:]]
        n_pairs = min(max(work // 16, MIN_TASK_WORK), MAX_TASK_WORK) // self._pair_work
        # Whole rows of the output are fastest to write, but each task repacks its columns.
        height = min(n_rows, max(n_pairs // (n_columns + 8), min(768, math.isqrt(n_pairs))))
        width = n_columns if height * n_columns <= n_pairs else n_pairs // (height + 8)
        return [
            (rows, columns)
            for rows in split_range(n_rows, height, TILE_SIZE)
            for columns in split_range(n_columns, width, TILE_SIZE)
        ]

    def sum_by_group(self, first: LabeledRows, second: Array) -> Array:
        sink = _create_sum_sink(first, len(second))
        self._run_block_loop(
            self._select_rows(first.rows), self._select_rows(second), sink, sink._replace(out=sink.out[:0])
        )
        return sink.out[:, : len(second)]

    def sum_by_group_symmetric(self, first: LabeledRows, second: LabeledRows) -> tuple[Array, Array]:
        sinks = _create_sum_sink(first, len(second.rows)), _create_sum_sink(second, len(first.rows))
        self._run_block_loop(
            self._select_rows(first.rows), self._select_rows(second.rows), *sinks, is_symmetric=first is second
        )
        sums = sinks[0].out[:, : len(second.rows)], sinks[1].out[:, : len(first.rows)]
        return (sums[0] + sums[1],) * 2 if first is second else sums

    def compute_separation_and_diameter(self, first: LabeledRows, second: LabeledRows) -> tuple[float, float]:
        extrema = np.array([[np.inf], [0]], self._compute_dtype).repeat(TILE_SIZE, axis=1)
        padded_group_ids = second.group_ids[:, 0].take(np.arange(len(second.rows) + TILE_SIZE), mode="clip")
        sink = ExtremaSink(extrema, np.ascontiguousarray(first.group_ids[:, 0]), padded_group_ids)
        self._run_block_loop(
            self._select_rows(first.rows), self._select_rows(second.rows), sink, None, is_symmetric=first is second
        )
        return float(extrema[0].min()), float(extrema[1].max())

    def _select_rows(self, row_indices: Array) -> RowSelection:
        """Return the `RowSelection` of the given rows of `X`."""
        return RowSelection(self._rows, np.ascontiguousarray(row_indices, np.intp), 0, len(row_indices))

    def _run_block_loop(
        self,
        resident: RowSelection,
        streamed: RowSelection,
        *sinks: Sink | None,
        is_symmetric: bool = False,
        is_same_matrix: bool = True,
    ) -> int:
        """Call `run_block_loop` with this metric's formula and this thread's workspace."""
        formula = self._choose_formula(is_same_matrix=is_same_matrix)
        return run_block_loop(
            formula,
            self._transform,
            resident,
            streamed,
            is_symmetric,
            self._get_thread_workspace(resident.length),
            *sinks,
        )

    def _choose_formula(self, *, is_same_matrix: bool) -> microkernel.Formula:
        """Return the formula and the epilogue for the metric."""
        metric = self.metric
        epilogue = microkernel.EPILOGUE_NONE
        if metric.is_cosine:
            epilogue = microkernel.EPILOGUE_COSINE_SELF if is_same_matrix else microkernel.EPILOGUE_COSINE
        elif metric.p == 2 and not metric.is_squared:
            epilogue = microkernel.EPILOGUE_SQRT
        if self._uses_gemm:
            float64_threshold = compute_gemm_error(self.X.shape[1], 2**-53) / TOLERANCE
            return microkernel.GemmFormula(
                epilogue, FLOAT32_RECOMPUTE_THRESHOLD if self._compute_dtype is np.float32 else float64_threshold
            )
        if self._uses_powers:
            return microkernel.MinkowskiFormula(epilogue, as_exponent(metric.p))
        return DIRECT_FORMULAS[metric.p](epilogue)

    def _get_thread_workspace(self, n_resident: int) -> microkernel.PairwiseWorkspace:
        """Return this thread's workspace, which holds at most `MAX_RESIDENT_BYTES` of resident rows."""
        n_features = self.X.shape[1]
        thread_id = threading.get_ident()
        n_bytes = MAX_RESIDENT_BYTES if self.working_memory >= 2**26 else MAX_RESIDENT_BYTES // 4
        n_resident = max(1, min(n_resident, n_bytes // (np.dtype(self._compute_dtype).itemsize * (n_features + 16))))
        if n_resident <= MAX_CACHED_WORKSPACE_ROWS and n_features <= MAX_CACHED_WORKSPACE_FEATURES:
            return _get_cached_workspace(thread_id, n_features, self._compute_dtype)
        if thread_id not in self._workspaces or len(self._workspaces[thread_id].resident.row_indices) < n_resident:
            self._workspaces[thread_id] = microkernel.allocate_workspace(n_resident, n_features, self._compute_dtype)
        return self._workspaces[thread_id]


@lru_cache(16)
def _get_cached_workspace(thread_id: int, n_features: int, dtype: type[np.generic]) -> microkernel.PairwiseWorkspace:
    """Return a small workspace that is cached across calls: allocating it takes a third of a small call's time."""
    return microkernel.allocate_workspace(MAX_CACHED_WORKSPACE_ROWS, n_features, dtype)


def _select_consecutive_rows(X: Array, chunk: slice) -> RowSelection:
    """Return the `RowSelection` of `X[chunk]`."""
    return RowSelection(X, CONSECUTIVE_ROWS, chunk.start, chunk.stop - chunk.start)


def _create_sum_sink(labeled_rows: LabeledRows, n_others: int) -> ClusterSumSink:
    """Return a zeroed sink for the distance sums from each cluster of `labeled_rows` to `n_others` rows."""
    group_ids = np.ascontiguousarray(labeled_rows.group_ids)
    is_run_end = np.ones(len(labeled_rows.group_ids), np.bool_)
    np.any(group_ids[1:] != group_ids[:-1], axis=1, out=is_run_end[:-1])
    return ClusterSumSink(
        np.zeros((labeled_rows.n_groups, -(-n_others // TILE_SIZE) * TILE_SIZE + 8)), group_ids, is_run_end
    )
