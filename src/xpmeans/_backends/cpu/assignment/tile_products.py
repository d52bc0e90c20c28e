"""Dot products of a few rows with a tile of vectors, in float32, int16 or int8. Each SIMD lane holds one vector.

A *word* is 32 bits of consecutive features. Unlike BLAS, these kernels start no threads, so they honor `n_threads`.
"""

import numpy as np

from xpmeans._backends.cpu.assignment.tile_quantization import multiply_add_integers
from xpmeans._backends.cpu.compiler import LANES, TILE_CENTERS, TILE_ROWS, kernel
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.simd import F32, Buffer, CodeGenerator, Value, Variable, concat_values, simd_intrinsic
from xpmeans._utils.array_api import Array

# Rows and vectors per tile: the transpose of the `fused_argmin` tile.
TILE_HEIGHT = TILE_CENTERS
TILE_WIDTH = TILE_ROWS
LANE_OFFSETS = range(0, TILE_WIDTH, LANES)  # of the SIMD vectors in a tile


def pack_tiles(words: Array) -> Array:
    """Return the rows of `words` (n_vectors, n_words) as tiles (n_tiles, n_words, TILE_WIDTH).

    `n_vectors` must be a multiple of TILE_WIDTH.
    """
    tiles = allocate_aligned((len(words) // TILE_WIDTH, words.shape[1], TILE_WIDTH), words.dtype.type)
    tiles[:] = words.reshape(len(tiles), TILE_WIDTH, -1).transpose(0, 2, 1)
    return tiles


def multiply_tile(
    code: CodeGenerator, rows: Buffer, first_row: Value, tiles: Buffer, tile: Value, initial: list[Value]
) -> list[list[Value]]:
    """Return, for each of TILE_HEIGHT `rows` from `first_row`, `initial` plus its dot products with the `tile`.

    The dtype of `rows` (float32, int16 or uint8) selects the arithmetic. `initial` has one vector per lane offset.
    """
    row_words = rows.view_as(tiles.element)
    sums = [list(map(Variable, initial)) for _ in range(TILE_HEIGHT)]
    with code.loop(0, tiles.shape[1]) as word:
        vectors = [tiles.load(tile, word, offset, lanes=LANES) for offset in LANE_OFFSETS]
        for i, totals in enumerate(sums):
            row = row_words.load(first_row + i, word).repeat(LANES)
            for total, vector in zip(totals, vectors, strict=True):
                if rows.element == F32:
                    total.value = row.fma(vector, total.value)
                else:
                    total.value = multiply_add_integers(total.value, row, vector, rows.element)
    return [[total.value for total in totals] for totals in sums]


@simd_intrinsic()
def store_products(code: CodeGenerator, rows: Buffer, n_rows: Value, tiles: Buffer, out: Buffer) -> None:
    """Store the dot products of `n_rows` float32 or int16 `rows`, a multiple of TILE_HEIGHT, with all `tiles`."""
    zeros = [code.constant(0, tiles.element, LANES) for _ in LANE_OFFSETS]
    with code.loop(0, tiles.shape[0]) as tile, code.loop(0, n_rows, TILE_HEIGHT) as first_row:
        for i, products in enumerate(multiply_tile(code, rows, first_row, tiles, tile, zeros)):
            out.store(concat_values(products), first_row + i, tile * TILE_WIDTH)


@kernel
def _store_all_products(rows: Array, tiles: Array, out: Array) -> None:
    """Fill `out` (n_rows, n_tiles * TILE_WIDTH), which has the dtype of `tiles`."""
    store_products(rows, len(rows), tiles, out)


def compute_products(rows: Array, tiles: Array) -> Array:
    """Return the dot products (n_rows, n_tiles * TILE_WIDTH) of C-contiguous `rows` with the vectors in `tiles`.

    `n_rows` must be a multiple of TILE_HEIGHT. int16 `rows` take int32 `tiles`, and give exact int32 products.
    """
    out = np.empty((len(rows), len(tiles) * TILE_WIDTH), tiles.dtype)
    _store_all_products(rows, tiles, out)
    return out
