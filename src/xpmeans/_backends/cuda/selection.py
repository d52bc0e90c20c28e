"""`Backend.select_smallest` on a GPU: one pass over the values, with each row's lowest ones kept in registers."""

import numpy as np
import triton
import triton.language as tl

from xpmeans._backends.cuda import compiler
from xpmeans._backends.cuda.common import INFINITY
from xpmeans._backends.cuda.first_use import is_close, passes_self_test
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._utils.array_api import Array, move_array

MAX_COUNT = 32  # one selected value for each thread of a warp
TILE_ROWS = 4
TILE_COLUMNS = 128


def select_smallest(gpu: Gpu, values: Array, count: int) -> Array:
    """Implement `Backend.select_smallest`. Long selections, and rows that are hardly longer, are sorted instead."""
    if count <= MAX_COUNT < values.shape[1] and passes_self_test(gpu, compare_selection):
        return _launch_selection(gpu, values, count)
    return gpu.xp.argsort(values, axis=1, stable=True)[:, :count]


def _launch_selection(gpu: Gpu, values: Array, count: int) -> Array:
    """Return the int64 columns (n_rows, count) of the lowest entries of each row of the finite float64 `values`."""
    n_rows, n_columns = values.shape
    indices = gpu.allocate((n_rows, count), "int64")
    arguments = gpu.to_contiguous(values), n_rows, np.int32(n_columns), np.int32(count), indices
    options = {"ROWS": TILE_ROWS, "COLUMNS": TILE_COLUMNS, "SLOTS": MAX_COUNT}
    compiler.launch(gpu, select_columns, -(-n_rows // TILE_ROWS), *arguments, **options)
    return indices


def compare_selection(gpu: Gpu) -> dict[str, bool]:
    """Self-test: compare `select_columns` with a stable sort, on values with ties."""
    values = np.random.default_rng(0).integers(60, size=(TILE_ROWS + 1, TILE_COLUMNS + 70)).astype(np.float64)
    actual = _launch_selection(gpu, move_array(values, gpu.xp, gpu.device), 5)
    return {"select_smallest": is_close(actual, np.argsort(values, axis=1, stable=True)[:, :5])}


@triton.jit
def _find_first_minimum(values: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each row's minimum of `values`, and the lowest of the `columns` that have it. Both are (n_rows, 1)."""
    minimum = tl.min(values, 1, keep_dims=True)
    return minimum, tl.min(tl.where(values == minimum, columns, 2**31 - 1), 1, keep_dims=True)


@triton.jit
def select_columns(
    values: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    count: tl.tensor,
    indices: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Fill `indices` (n_rows, count) int64 with the columns of the lowest `values` (n_rows, n_columns) float64."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    slot = tl.arange(0, SLOTS)[None, :] + tl.zeros((ROWS, 1), tl.int32)
    # Negated, so that the first minimum is the entry to evict: the highest value, and of those the highest column.
    negated_values = tl.where(slot < count, -INFINITY, INFINITY).to(tl.float64)
    negated_columns = slot + 1
    for first in range(0, n_columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(values + row * n_columns + column, (row < n_rows) & (column < n_columns), INFINITY)
        has_inserted = tl.full((), 1, tl.int32)
        while has_inserted != 0:
            minimum, best_column = _find_first_minimum(tile, column)
            evicted_value, evicted_column = _find_first_minimum(negated_values, negated_columns)
            is_inserted = minimum + evicted_value < 0
            is_evicted = is_inserted & (negated_columns == evicted_column)
            negated_values = tl.where(is_evicted, -minimum, negated_values)
            negated_columns = tl.where(is_evicted, -best_column, negated_columns)
            tile = tl.where(column == best_column, INFINITY, tile)
            has_inserted = tl.max(is_inserted.to(tl.int32))
    selected = tl.where(slot < count, -negated_values, INFINITY)
    for rank in range(count):
        _, best_column = _find_first_minimum(selected, -negated_columns)
        tl.store(indices + row * count + rank, best_column.to(tl.int64), row < n_rows)
        selected = tl.where(-negated_columns == best_column, INFINITY, selected)
