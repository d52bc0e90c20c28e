"""The float32 tiles of a batch of problems, each in its own bound units. They are loaded once for all passes.

A *slot* is the index of a row in the tiles. Each problem starts a new tile, and pads its last one with its last row.
"""

import math
from typing import Any, NamedTuple

from numba import types

from xpmeans._backends.cpu.assignment.fused_argmin import ArgminWorkspace, load_tile
from xpmeans._backends.cpu.compiler import TILE_ROWS, inline_function, kernel
from xpmeans._backends.cpu.rows import DenseRows
from xpmeans._backends.cpu.simd import (
    F32,
    F64,
    I32,
    I64,
    Buffer,
    CodeGenerator,
    Value,
    Variable,
    concat_values,
    simd_intrinsic,
)
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._utils.array_api import Array


class TiledProblems(NamedTuple):
    """The problems of a batch as kernels take them.

    sizes : (n_problems,) intp, the numbers of rows.
    first_slots : (n_problems + 1,) intp, multiples of TILE_ROWS.
    weights : (n_slots,) float64; zero in the padding.
    workspace : the tiles, stored row indices and labels of all slots.
    scales, bound_scales : (n_problems,) float64, as in `Scaling`.
    shifts : (n_problems, n_features + 3), as in `ApproxTransform`, in the dtype of the rows.
    relative_error, underflow_error : as in `ApproxTransform`.
    """

    sizes: Any
    first_slots: Any
    weights: Any
    workspace: ArgminWorkspace
    scales: Any
    bound_scales: Any
    shifts: Any
    relative_error: Any
    underflow_error: Any


@inline_function
def get_transform(problems: TiledProblems, problem: int) -> ApproxTransform:
    """Return the transform of the rows of `problem`."""
    bound_scale = problems.bound_scales[problem]
    return ApproxTransform(
        problems.shifts[problem],
        problems.scales[problem] * bound_scale,
        bound_scale * bound_scale,
        problems.relative_error,
        problems.underflow_error,
    )


@simd_intrinsic(types.float64)
def compute_mean_variance(code: CodeGenerator, problems: TiledProblems, problem: Value) -> Value:
    """Return the mean of the unweighted feature variances of `problem`, in scaled units, to float32 precision."""
    tiles = problems.workspace.tiles
    size, first_slot = problems.sizes.load(problem), problems.first_slots.load(problem)
    n_features = problems.shifts.shape[1] - 3
    lanes = concat_values([code.constant(lane, I32) for lane in range(TILE_ROWS)])
    scatter = Variable(code.constant(0, F64))
    with code.loop(0, n_features) as column:
        sums, sq_sums = (Variable(code.constant(0, F32, TILE_ROWS)) for _ in range(2))
        with code.loop(0, size, TILE_ROWS) as first:
            values = tiles.load((first_slot + first) >> int(math.log2(TILE_ROWS)), column, 0, lanes=TILE_ROWS)
            values = (lanes < (size - first).to(I32)).where(values, 0.0)
            sums.value += values
            sq_sums.value = values.fma(values, sq_sums.value)
        total = sums.value.sum().to(F64)
        scatter.value += (sq_sums.value.sum().to(F64) - total * total / size.to(F64)).max(0.0)
    bound_scale = problems.bound_scales.load(problem)
    return scatter.value / (size * n_features).to(F64) / bound_scale / bound_scale


@simd_intrinsic(types.float64)
def _find_max_abs(code: CodeGenerator, X: Buffer, row_indices: Buffer, start: Value, stop: Value) -> Value:
    """Return the largest magnitude in some rows. Without the sign, bit patterns sort like values, with NaN last."""
    bits = I32 if X.element == F32 else I64
    maxima = {lanes: Variable(code.constant(0, bits, lanes)) for lanes in (16, 4, None)}
    with code.loop(start, stop) as index:
        row = row_indices.load(index)

        def update_maximum(column: Value, lanes: int | None) -> None:
            magnitude = X.load(row, column, lanes=lanes, element=bits) & (2 ** (bits.width - 1) - 1)
            maxima[lanes].value = maxima[lanes].value.max(magnitude)

        code.vector_loop(X.shape[1], (16, 4), update_maximum)
    vector_maximum = maxima[16].value.reduce_to(4, Value.max).max(maxima[4].value).reduce_to(1, Value.max)[0]
    return vector_maximum.max(maxima[None].value).bitcast(X.element).to(F64)


@kernel
def compute_max_abs(X: Array, row_indices: Array, offsets: Array, max_abs: Array) -> None:
    """Compute the largest magnitude of each problem.

    X : (n_stored_rows, n_features) float32 or float64, in C order.
    row_indices : (n_rows,) intp. Problem `p` has `row_indices[offsets[p] : offsets[p + 1]]`.
    max_abs : (n_problems,) float64, output.
    """
    for problem in range(len(max_abs)):
        max_abs[problem] = _find_max_abs(X, row_indices, offsets[problem], offsets[problem + 1])


@kernel
def load_tiles(X: Array, row_indices: Array, weights: Array, problems: TiledProblems) -> None:
    """Fill the `weights`, `shifts` and `workspace` of `problems`, except the labels.

    X, row_indices : as in `compute_max_abs`.
    weights : (n_rows,) float64; or empty for unit weights.
    """
    stored_rows = problems.workspace.row_indices
    offset = 0
    for problem, size in enumerate(problems.sizes):
        start, stop = problems.first_slots[problem], problems.first_slots[problem + 1]
        for position in range(stop - start):
            index = offset + min(position, size - 1)
            stored_rows[start + position] = row_indices[index]
            problems.weights[start + position] = (position < size) * (weights[index] if len(weights) else 1.0)
        offset += size
        transform = get_transform(problems, problem)
        for column in range(X.shape[1]):  # the origin is the median of three rows
            first = X[stored_rows[start], column]
            middle = X[stored_rows[start + size // 2], column]
            last = X[stored_rows[stop - 1], column]
            transform.shift[column] = max(min(first, middle), min(max(first, middle), last)) * -transform.scale
        for tile in range(start // TILE_ROWS, stop // TILE_ROWS):
            load_tile(DenseRows(X, 1.0, None, None), transform, problems.workspace, tile)


@kernel
def map_labels(problems: TiledProblems, label_map: Array, labels: Array) -> None:
    """Implement `ProblemBatch.get_labels`. `labels` (n_rows,) int32 is the output."""
    index = 0
    for problem, size in enumerate(problems.sizes):
        for slot in range(problems.first_slots[problem], problems.first_slots[problem] + size):
            labels[index] = label_map[problem, problems.workspace.labels[slot]]
            index += 1
