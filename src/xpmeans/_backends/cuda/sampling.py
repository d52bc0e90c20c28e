"""Kernels that sample rows in proportion to their costs, and gather them, without waiting for the host.

`costs` is (n_rows,) float64 and non-negative. `weights`, which multiply them, have the same shape or are None.
"""

import triton
import triton.language as tl

from xpmeans._backends import types
from xpmeans._backends.cuda.common import load_values

SAMPLING_BLOCK_ROWS = tl.constexpr(types.SAMPLING_BLOCK_ROWS)


@triton.jit
def _load_costs(costs: tl.tensor, weights: tl.tensor, row: tl.tensor, n_rows: tl.tensor) -> tl.tensor:
    values = tl.load(costs + row, row < n_rows, 0.0)
    if weights is not None:
        values *= tl.load(weights + row, row < n_rows, 0.0)
    return values


@triton.jit
def sum_blocks(
    costs: tl.tensor, weights: tl.tensor, n_rows: tl.tensor, block_sums: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Fill `block_sums` (ceil(n_rows / SAMPLING_BLOCK_ROWS),) float64. A program takes ROWS blocks."""
    block = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    values = _load_costs(
        costs, weights, block[:, None] * SAMPLING_BLOCK_ROWS + tl.arange(0, SAMPLING_BLOCK_ROWS)[None, :], n_rows
    )
    tl.store(block_sums + block, tl.sum(values, 1), block * SAMPLING_BLOCK_ROWS < n_rows)


@triton.jit
def _find_last_start(values: tl.tensor, starts: tl.tensor, targets: tl.tensor) -> tl.tensor:
    """Return the last position of a positive value whose interval starts at or before each target, or -1."""
    position = tl.arange(0, SAMPLING_BLOCK_ROWS)[None, :]
    return tl.max(tl.where((values > 0) & (starts <= targets[:, None]), position, -1), 1)


@triton.jit
def sample_rows(
    costs: tl.tensor,
    weights: tl.tensor,
    n_rows: tl.tensor,
    block_sums: tl.tensor,
    quantiles: tl.tensor,
    n_draws: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Fill `rows` (n_draws,) int64 with the rows at `quantiles` of the cumulative cost; 0 if all costs are zero."""
    draw = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), n_draws - 1)
    tl.store(rows + draw, find_quantile_rows(costs, weights, n_rows, block_sums, tl.load(quantiles + draw), ROWS))


@triton.jit
def find_quantile_rows(
    costs: tl.tensor,
    weights: tl.tensor,
    n_rows: tl.tensor,
    block_sums: tl.tensor,
    quantiles: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Return the int64 rows at the values `quantiles` (ROWS,) of the cumulative cost; 0 if all costs are zero."""
    position = tl.arange(0, SAMPLING_BLOCK_ROWS)
    block_count = tl.cdiv(n_rows, SAMPLING_BLOCK_ROWS).to(tl.int32)
    partial_sums = tl.zeros((SAMPLING_BLOCK_ROWS,), tl.float64)
    for first in range(0, block_count, SAMPLING_BLOCK_ROWS):
        partial_sums += tl.load(block_sums + first + position, first + position < block_count, 0.0)
    targets = quantiles * tl.sum(partial_sums)

    block = tl.zeros((ROWS,), tl.int32)
    remainders = targets
    running_sum = tl.zeros((), tl.float64)
    for first in range(0, block_count, SAMPLING_BLOCK_ROWS):
        sums = tl.load(block_sums + first + position, first + position < block_count, 0.0)
        starts = (running_sum + (tl.cumsum(sums) - sums))[None, :]
        index = _find_last_start(sums[None, :], starts, targets)
        start = tl.sum(tl.where(position[None, :] == index[:, None], starts, 0.0), 1)
        block = tl.where(index >= 0, first + index, block)
        remainders = tl.where(index >= 0, targets - start, remainders)
        running_sum += tl.sum(sums)
    first_row = block.to(tl.int64) * SAMPLING_BLOCK_ROWS
    values = _load_costs(costs, weights, first_row[:, None] + position[None, :], n_rows)
    # The first positive value's interval starts at exactly zero, so it is found if no other is.
    index = _find_last_start(values, tl.cumsum(values, 1) - values, remainders)
    return first_row + tl.maximum(index, 0)


@triton.jit
def gather_rows(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    points: tl.tensor,
    D: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fill `points` (row_count, D) float64 with the rows at the indices `rows`, in scaled units."""
    position = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), row_count - 1)[:, None]
    row = tl.load(rows + position).to(tl.int64)
    for start in range(0, D, DIMS):
        column = start + tl.arange(0, DIMS)[None, :]
        values = load_values(x, inverse_norms, row, column, column < D, D).to(tl.float64)
        tl.store(points + position * D + column, values * scale, column < D)
