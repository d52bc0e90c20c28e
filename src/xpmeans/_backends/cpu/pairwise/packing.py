"""Packing rows for pairwise distances: tiled, transposed and converted to the compute dtype."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import load_values
from xpmeans._backends.cpu.simd import F64, I64, Buffer, CodeGenerator, Value, Variable, simd_intrinsic

# Rows per tile. The distances between two tiles fit in the L1 cache.
TILE_SIZE = 32
TRANSPOSE_SIZE = 8  # the side of a block that is transposed in registers


class RowSelection(NamedTuple):
    """Some rows of a matrix.

    X : (n_samples, n_features), from `as_kernel_array`.
    row_indices : (length,) intp; or empty for consecutive rows from `start`.
    start, length : int.
    """

    X: Any
    row_indices: Any
    start: int
    length: int


class RowTransform(NamedTuple):
    """The transform that packing applies to a stored row.

    scale : float, multiplies every value.
    normalize : bool, whether the row is scaled to unit norm.
    origin : (n_features,) float64, subtracted last, for the GEMM formula; otherwise None.
    """

    scale: Any
    normalize: Any
    origin: Any


class Panel(NamedTuple):
    """Packed rows. The last row is repeated to fill its tile.

    values : (n_tiles, n_features rounded up to TRANSPOSE_SIZE, TILE_SIZE), in the compute dtype.
    sq_norms : (n_rows,) squared norms of `values`, for the GEMM formula.
    inverse_norms : (n_rows,) float64 normalization factors, or ones. Zero for a zero row.
    row_indices : (n_rows,) intp, the indices in the source matrix.
    staging : (TILE_SIZE, padded n_features), one tile before it is transposed.
    """

    values: Any
    sq_norms: Any
    inverse_norms: Any
    row_indices: Any
    staging: Any


def allocate_panel(n_rows: int, n_features: int, dtype: type[np.generic]) -> Panel:
    """Allocate a `Panel` for at least `n_rows` rows."""
    n_tiles = -(-n_rows // TILE_SIZE)
    width = -(-n_features // TRANSPOSE_SIZE) * TRANSPOSE_SIZE
    # An odd stride spreads the rows over the cache sets.
    n_rows = n_tiles * TILE_SIZE
    staging = allocate_aligned((TILE_SIZE, width | TRANSPOSE_SIZE), dtype)
    values = allocate_aligned((n_tiles, width, TILE_SIZE), dtype)
    return Panel(values, np.empty(n_rows, dtype), np.empty(n_rows), np.empty(n_rows, np.intp), staging)


def _transpose_8x8(vectors: list[Value]) -> list[Value]:
    """Transpose eight vectors of eight lanes, with three rounds of shuffles that are fast on every CPU."""

    def shuffle_pairs(vectors: list[Value], stride: int, patterns: tuple[list[int], list[int]]) -> list[Value]:
        return [
            vectors[i & ~stride].shuffle(patterns[bool(i & stride)], vectors[i | stride]) for i in range(TRANSPOSE_SIZE)
        ]

    vectors = shuffle_pairs(vectors, 1, ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]))
    vectors = shuffle_pairs(vectors, 2, ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]))
    vectors = shuffle_pairs(vectors, 4, ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]))
    return [vectors[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]


def transpose_block(
    code: CodeGenerator, source: Buffer, shape: tuple[Value | int, Value | int], target: Buffer, *target_index: Value
) -> None:
    """Transpose the leading `shape` of `source`, rounded up to TRANSPOSE_SIZE, into `target[*target_index]`."""
    with code.loop(0, shape[1], TRANSPOSE_SIZE) as column, code.loop(0, shape[0], TRANSPOSE_SIZE) as row:
        for i, vector in enumerate(
            _transpose_8x8([source.load(row + i, column, lanes=TRANSPOSE_SIZE) for i in range(TRANSPOSE_SIZE)])
        ):
            target.store(vector, *target_index, column + i, row)


def sum_squares(code: CodeGenerator, count: Value, load: Any) -> Value:
    """Return the float64 sum of the squares of `count` values, which `load(first, lanes)` provides."""
    totals = {lanes: Variable(code.constant(0, F64, lanes)) for lanes in (32, 8, None)}

    def accumulate(first: Value, lanes: int | None) -> None:
        value = load(first, lanes)
        totals[lanes].value = value.fma(value, totals[lanes].value)

    code.vector_loop(count, (32, 8), accumulate)
    return (totals[32].value.reduce_to(8) + totals[8].value).sum() + totals[None].value


def load_scaled_values(X: Buffer, transform: RowTransform, row_index: Value, column: Value, lanes: int | None) -> Value:
    """Load one value of `X`, or `lanes` adjacent values, as float64 times `transform.scale`."""
    return load_values(X, row_index, column, F64, lanes) * transform.scale


def compute_inverse_norm(code: CodeGenerator, count: Value, load: Callable[[Value, int | None], Value]) -> Value:
    """Return the inverse norm of `count` values, which `load(first, lanes)` provides; 0 for a zero or subnormal norm.

    If their squares overflow or underflow, they are rescaled and summed again.
    """

    def compute_scaled_norm(scale: Value | float) -> Value:
        return sum_squares(code, count, lambda index, lanes: load(index, lanes) * scale).call_intrinsic("sqrt")

    scale = Variable(code.constant(1, F64))
    norm = Variable(compute_scaled_norm(1.0))
    with code.if_then((norm.value < 2.0**-400) | (norm.value.min(2.0**400).equals(2.0**400))):
        scale.value = (norm.value < 1.0).where(code.constant(2.0**600, F64), 2.0**-600)
        norm.value = compute_scaled_norm(scale.value)
    # No finite factor can scale a subnormal norm to 1.
    return (norm.value <= scale.value * 2.0**-1023).where(code.constant(0, F64), scale.value / norm.value)


def emit_row_inverse_norm(code: CodeGenerator, X: Buffer, row_index: Value) -> Value:
    """Return the inverse norm of `X[row_index]`."""
    return compute_inverse_norm(code, X.shape[1], lambda index, lanes: load_values(X, row_index, index, F64, lanes))


_compute_row_inverse_norm = simd_intrinsic(types.float64)(emit_row_inverse_norm)


@kernel
def compute_inverse_norms(X: Any, start: int, stop: int, inverse_norms: Any) -> None:
    """Compute the inverse norms of rows `start:stop`.

    X : (n_samples, n_features), from `as_kernel_array`.
    inverse_norms : (n_samples,) float64, output; 0 for a zero row.
    """
    for row in range(start, stop):
        inverse_norms[row] = _compute_row_inverse_norm(X, row)


@simd_intrinsic(types.intp)
def _pack_tile(code: CodeGenerator, X: Buffer, transform: RowTransform, panel: Panel, tile: Value) -> Value:
    """Pack one tile of `panel` from its `row_indices`. Return the binary exponent of the largest scaled value."""
    n_features = X.shape[1]
    element = panel.values.element
    # Magnitudes are compared as integers, because float comparisons assume no NaN. NaN has the highest bit pattern.
    max_magnitudes = {lanes: Variable(code.constant(0, I64, lanes)) for lanes in (TRANSPOSE_SIZE, None)}
    with code.loop(0, TILE_SIZE) as row:
        row_index = panel.row_indices.load(tile * TILE_SIZE + row)
        inverse_norm = Variable(code.constant(1, F64))
        with code.if_then(transform.normalize):
            inverse_norm.value = emit_row_inverse_norm(code, X, row_index)
        panel.inverse_norms.store(inverse_norm.value, tile * TILE_SIZE + row)

        def stage_values(column: Value, lanes: int | None) -> None:
            # Prefetch the probable next tile while this one is processed.
            if lanes:
                X.prefetch(row_index + TILE_SIZE, column)
            value = load_scaled_values(X, transform, row_index, column, lanes)
            max_magnitudes[lanes].value = max_magnitudes[lanes].value.max(value.call_intrinsic("fabs").bitcast(I64))
            value *= inverse_norm.value
            value = value if transform.origin is None else value - transform.origin.load(column, lanes=lanes)
            panel.staging.store(value.to(element), row, column)

        code.vector_loop(n_features, (TRANSPOSE_SIZE,), stage_values)
    transpose_block(code, panel.staging, (TILE_SIZE, n_features), panel.values, tile)
    if transform.origin is not None:
        sq_norms = Variable(code.constant(0, F64, TILE_SIZE))
        with code.loop(0, n_features) as column:
            values = panel.values.load(tile, column, 0, lanes=TILE_SIZE).to(F64)
            sq_norms.value = values.fma(values, sq_norms.value)
        panel.sq_norms.store(sq_norms.value.to(element), tile * TILE_SIZE)
    return (
        max_magnitudes[TRANSPOSE_SIZE].value.reduce_to(1, Value.max)[0].max(max_magnitudes[None].value) >> 52
    ) - 1022


@inline_function
def pack_rows(rows: RowSelection, first: int, count: int, transform: RowTransform, panel: Panel) -> int:
    """Pack `count` of `rows`, from offset `first`. Return the binary exponent of the largest scaled value."""
    max_exponent = -1022
    for tile in range((count + TILE_SIZE - 1) // TILE_SIZE):
        for slot in range(tile * TILE_SIZE, (tile + 1) * TILE_SIZE):
            index = first + min(slot, count - 1)
            panel.row_indices[slot] = rows.row_indices[np.uintp(index)] if len(rows.row_indices) else rows.start + index
        max_exponent = max(max_exponent, _pack_tile(rows.X, transform, panel, tile))
    return max_exponent
