"""Float64 p-norms of differences between rows: the tile function of the distance kernels, and the matrix kernel.

Operands are *packed*: scaled, converted to float64 and transposed to (n_features, stride), so that a warp reads one
feature of consecutive rows. The last row is repeated up to `stride`, so that loads need no mask.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from xpmeans._backends.cuda import compiler
from xpmeans._backends.cuda.first_use import is_close, make_test_rows
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.matrix_views import MatrixView, take_rows
from xpmeans._backends.metric import compute_p_norms
from xpmeans._utils.array_api import Array, move_array

PADDING = tl.constexpr(128)  # packed rows are padded to a multiple of this, which every tile dimension divides
# a tile of the distance matrix: each of 128 threads has 16 sums in one column
HEIGHT = 64
WIDTH = 32
MAX_INTEGER_P = 16  # the largest p for which powers are computed by multiplication
# The norm kinds, for which kernels are specialized: p = 2, p = 1, p = inf, other small integers, and any other p.
SQUARES, ABSOLUTES, MAXIMUM, INTEGER_POWERS, POWERS = (tl.constexpr(norm_kind) for norm_kind in range(5))
SELF_TEST_P_VALUES = 2.0, 1.0, math.inf, 3.0, 2.5  # a value of p for each norm kind, in the self-tests
MIN_DIVISOR = tl.constexpr(2.0**-1000)  # its reciprocal is finite


class PackedRows(NamedTuple):
    """Transposed rows. Unpacking the tuple gives the two kernel arguments that describe them."""

    values: Array  # (n_features, stride) float64
    n_rows: int

    @property
    def n_features(self) -> int:
        return self.values.shape[0]


def select_norm_kind(p: float) -> int:
    """Return the `NORM_KIND` constant that specializes a kernel for `p`."""
    powers = INTEGER_POWERS if p <= MAX_INTEGER_P and p == int(p) else POWERS
    return {2: SQUARES, 1: ABSOLUTES, math.inf: MAXIMUM}.get(p, powers).value


def pack_transposed(gpu: Gpu, X: Array, rows: slice | Array, scale: float) -> PackedRows:
    """Pack `X[rows] * scale`. `rows` is a slice or indices (n_rows,), which the kernel gathers if `X` is contiguous."""
    xp = gpu.xp
    indices = None
    if isinstance(rows, slice):
        X = X[rows, :]
    elif isinstance(X, MatrixView) or not gpu.is_contiguous(X):
        X = take_rows(X, slice(0, X.shape[0]), rows)
    else:
        indices = gpu.to_contiguous(xp.astype(rows, xp.int64, copy=False))
    n_rows = (X if indices is None else indices).shape[0]
    n_features = X.shape[1]
    n_row_tiles = -(-n_rows // PADDING.value)
    tile_features = 16
    values = xp.empty((n_features, n_row_tiles * PADDING.value), dtype=xp.float64, device=gpu.device)
    arguments = gpu.to_contiguous(X), indices, n_rows, n_features, float(scale), values
    n_programs = n_row_tiles * -(-n_features // tile_features)
    compiler.launch(gpu, pack_rows, n_programs, *arguments, HEIGHT=PADDING.value, WIDTH=tile_features)
    return PackedRows(values, n_rows)


def write_distances(
    gpu: Gpu,
    x: PackedRows,
    y: PackedRows,
    p: float,
    matrix: Array,
    *,
    offset: int = 0,
    is_squared: bool = False,
    divisor: float = 1.0,
) -> None:
    """Write the distances (x.n_rows, y.n_rows) to the block of `matrix` that starts at the flat index `offset`.

    The distances are divided by `divisor`, a power of two. For p = 2, they are then squared if `is_squared`.
    """
    n_programs = -(-x.n_rows // HEIGHT) * -(-y.n_rows // WIDTH)
    norm_arguments = x.n_features, float(p), np.int32(is_squared), 1 / divisor
    compiler.launch(
        gpu,
        fill_distances,
        n_programs,
        *x,
        *y,
        *norm_arguments,
        matrix,
        offset,
        matrix.shape[1],
        NORM_KIND=select_norm_kind(p),
        HEIGHT=HEIGHT,
        WIDTH=WIDTH,
    )


def compare_distances(gpu: Gpu, dtype: np.dtype[Any], matrix_dtype: np.dtype[Any], norm_kind: int) -> dict[str, bool]:
    """Self-test: compare `pack_transposed` and `write_distances` with NumPy."""
    X = make_test_rows(dtype, HEIGHT + 3)
    indices = np.arange(5)[::-1]
    p = SELF_TEST_P_VALUES[norm_kind]
    upload = partial(move_array, xp=gpu.xp, device=gpu.device)
    x, y = (pack_transposed(gpu, upload(X), rows, 4) for rows in (slice(0, len(X)), upload(indices)))
    write_distances(gpu, x, y, p, matrix := upload(np.zeros((len(X), len(indices)), matrix_dtype)), divisor=4)
    expected = compute_p_norms(X[:, None].astype(np.float64) - X[indices], p, np)
    return {f"distances for p={p}": is_close(matrix, expected, 1000 * float(np.finfo(matrix_dtype).eps))}


@triton.jit
def get_padded_length(n_rows: tl.tensor) -> tl.tensor:
    """Return the stride of `n_rows` packed rows."""
    return (n_rows + (PADDING - 1)) // PADDING * PADDING


@triton.jit
def raise_to_integer(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return `base ** exponent` for a scalar int32 `exponent` of at least 1."""
    power = base
    for _ in range(exponent - 1):
        power *= base
    return power


@triton.jit
def compute_norm_tile(
    x: tl.tensor,
    n_x: tl.tensor,
    y: tl.tensor,
    n_y: tl.tensor,
    n_features: tl.tensor,
    p: tl.tensor,
    NORM_KIND: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the (HEIGHT, WIDTH) float64 p-norms of the differences, squared for p = 2.

    `x` and `y` point to the first features of packed rows and broadcast to that shape. `n_x` and `n_y` are the row
    counts of their arrays.
    """
    x_stride = get_padded_length(n_x)
    y_stride = get_padded_length(n_y)
    total = tl.zeros((HEIGHT, WIDTH), tl.float64)
    if NORM_KIND == SQUARES:
        for feature in range(n_features):
            difference = tl.load(x + feature * x_stride) - tl.load(y + feature * y_stride)
            total = tl.fma(difference, difference, total)
    elif NORM_KIND == ABSOLUTES:
        for feature in range(n_features):
            total += tl.abs(tl.load(x + feature * x_stride) - tl.load(y + feature * y_stride))
    else:
        for feature in range(n_features):
            total = tl.maximum(total, tl.abs(tl.load(x + feature * x_stride) - tl.load(y + feature * y_stride)))
    if NORM_KIND >= INTEGER_POWERS:
        # Relative to the largest difference, so that no power overflows.
        max_abs = tl.maximum(total, tl.full((), MIN_DIVISOR, tl.float64))
        total = tl.zeros((HEIGHT, WIDTH), tl.float64)
        if NORM_KIND == INTEGER_POWERS:
            inverse = 1.0 / max_abs
            for feature in range(n_features):
                difference = tl.load(x + feature * x_stride) - tl.load(y + feature * y_stride)
                total += raise_to_integer(tl.abs(difference) * inverse, p.to(tl.int32))
        else:
            for feature in range(n_features):
                difference = tl.load(x + feature * x_stride) - tl.load(y + feature * y_stride)
                total += tl.exp(p * tl.log(tl.abs(difference) / max_abs))
        total = max_abs * tl.exp(tl.log(total) / p)
    return total


@triton.jit
def pack_rows(
    x: tl.tensor,
    indices: tl.tensor,
    n_rows: tl.tensor,
    n_features: tl.tensor,
    scale: tl.tensor,
    packed: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Fill `packed` (n_features, stride) float64.

    x : (any, n_features) of any real type.
    indices : (n_rows,) int64 rows of `x`, or None for its first `n_rows`.
    """
    program = tl.program_id(0).to(tl.int64)
    n_column_tiles = (n_features + WIDTH - 1) // WIDTH
    position = program // n_column_tiles * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    feature = program % n_column_tiles * WIDTH + tl.arange(0, WIDTH)[None, :]
    row = tl.minimum(position, n_rows - 1)
    if indices is not None:
        row = tl.load(indices + row)
    values = tl.load(x + row * n_features + feature, feature < n_features).to(tl.float64)
    tl.store(packed + feature * get_padded_length(n_rows) + position, values * scale, feature < n_features)


@triton.jit
def fill_distances(
    x: tl.tensor,
    n_x: tl.tensor,
    y: tl.tensor,
    n_y: tl.tensor,
    n_features: tl.tensor,
    p: tl.tensor,
    is_squared: tl.tensor,
    output_scale: tl.tensor,
    matrix: tl.tensor,
    offset: tl.tensor,
    stride: tl.tensor,
    NORM_KIND: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Fill an (n_x, n_y) block of `matrix` with the norms times `output_scale`, squared if p = 2 and `is_squared`.

    x, y : packed rows.
    matrix : (any, stride) float32 or float64. The block starts at the flat `offset`.
    """
    program = tl.program_id(0).to(tl.int64)
    n_column_tiles = (n_y + WIDTH - 1) // WIDTH
    row = program // n_column_tiles * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = program % n_column_tiles * WIDTH + tl.arange(0, WIDTH)[None, :]
    total = compute_norm_tile(x + row, n_x, y + column, n_y, n_features, p, NORM_KIND, HEIGHT, WIDTH)
    if NORM_KIND == SQUARES:
        if is_squared != 0:
            total *= output_scale  # the square of `output_scale` may be out of range
        else:
            total = tl.sqrt(total)
    is_valid = (row < n_x) & (column < n_y)
    tl.store(matrix + offset + row * stride + column, (total * output_scale).to(matrix.dtype.element_ty), is_valid)
