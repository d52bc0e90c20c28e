"""Approximate labels from int16 copies of one problem's tiles, which x86 multiplies about twice as fast as float32."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.fused_argmin import (
    BEST,
    SCALE,
    SQ_NORM,
    ArgminWorkspace,
    finalize_tile,
    scan_center_tiles,
)
from xpmeans._backends.cpu.assignment.packing import PackedCenters
from xpmeans._backends.cpu.assignment.quantization import QUANTIZED_NORM, ROUNDING_BIAS
from xpmeans._backends.cpu.compiler import LANES, TILE_CENTERS, TILE_ROWS, inline_function
from xpmeans._backends.cpu.low_precision import compute_cost_error
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.simd import F32, I32, Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._backends.error_bounds import ApproxTransform

HAS_INT16_PRODUCTS = LANES >= 8
# An ambiguous row may keep its approximate label only if its squared distance is this many times the error bound.
MIN_COST_TO_ERROR_RATIO = 4


class QuantizedTiles(NamedTuple):
    """The int16 copies, two features per word. `center_words` is empty if they are not used.

    row_words : (n_tiles of the batch, n_words, TILE_ROWS) int32. Their scales are in the workspace's SCALE row.
    center_words : (n_center_tiles, n_words, TILE_CENTERS) int32.
    center_scales : (n_center_tiles * TILE_CENTERS,) float32.
    relative_error : float32, as in `ApproxTransform`.
    """

    row_words: Any
    center_words: Any
    center_scales: Any
    relative_error: Any


def is_quantized_faster(n_clusters: int, n_features: int) -> bool:
    """Return whether int16 products save more time than quantizing takes."""
    return HAS_INT16_PRODUCTS and n_clusters >= 24 and n_features >= 16


def allocate_tiles(n_slots: int, n_clusters: int, n_features: int, relative_error: np.float32) -> QuantizedTiles:
    """Allocate `QuantizedTiles`."""
    n_words, n_center_tiles = -(-n_features // 2), -(-n_clusters // TILE_CENTERS)
    return QuantizedTiles(
        allocate_aligned((n_slots // TILE_ROWS, n_words, TILE_ROWS), np.int32),
        np.empty((n_center_tiles, n_words, TILE_CENTERS), np.int32),
        np.empty(n_center_tiles * TILE_CENTERS, np.float32),
        relative_error,
    )


def _quantize_lanes(
    code: CodeGenerator, tiles: Buffer, tile: Value, n_features: Value, words: Buffer, scales: Buffer, lanes: int
) -> None:
    """Quantize the vector in each of the `lanes` of `tiles[tile]`, as `quantization` describes."""
    sq_norm = Variable(code.constant(2.0**-100, F32, lanes))
    with code.loop(0, n_features) as column:
        values = tiles.load(tile, column, 0, lanes=lanes)
        sq_norm.value = values.fma(values, sq_norm.value)
    scale = sq_norm.value.call_intrinsic("sqrt") * (1 / QUANTIZED_NORM)
    scales.store(scale, tile * lanes)
    inverse_scale = code.constant(1, F32) / scale
    with code.loop(0, n_features, 2) as column:
        low = tiles.load(tile, column, 0, lanes=lanes)
        high = (column + 1 < n_features).where(tiles.load(tile, (column + 1).min(n_features - 1), 0, lanes=lanes), 0.0)
        low, high = (values.fma(inverse_scale, ROUNDING_BIAS).bitcast(I32) for values in (low, high))
        words.store((low & 0xFFFF) | (high << 16), tile, column >> 1, 0)


@simd_intrinsic()
def _quantize_rows(
    code: CodeGenerator, tiles: Buffer, tile: Value, n_features: Value, words: Buffer, scales: Buffer
) -> None:
    _quantize_lanes(code, tiles, tile, n_features, words, scales, TILE_ROWS)


@simd_intrinsic()
def quantize_centers(code: CodeGenerator, tiles: Buffer, n_tiles: Value, quantized: QuantizedTiles) -> None:
    """Quantize the first `n_tiles` float32 `tiles` of a `PackedCenters`."""
    with code.loop(0, n_tiles) as tile:
        _quantize_lanes(
            code, tiles, tile, tiles.shape[1], quantized.center_words, quantized.center_scales, TILE_CENTERS
        )


@simd_intrinsic(types.intp)
def _find_imprecise_rows(
    code: CodeGenerator, transform: ApproxTransform, workspace: ArgminWorkspace, tile: Value
) -> Value:
    """Return a bitmask of the rows that are very near their centers, relative to their distance from the origin."""
    sq_norm, best = (workspace.stats.load(field, tile * TILE_ROWS, lanes=TILE_ROWS) for field in (SQ_NORM, BEST))
    return (sq_norm + best < compute_cost_error(transform, sq_norm, sq_norm) * MIN_COST_TO_ERROR_RATIO).to_bitmask()


@inline_function
def try_label_tile(
    transform: ApproxTransform,
    packed: PackedCenters,
    workspace: ArgminWorkspace,
    quantized: QuantizedTiles,
    tile: int,
    is_first: bool,
) -> bool:
    """Label the rows of `tile` approximately, after quantizing them if `is_first`. Return whether that suffices."""
    if is_first:
        _quantize_rows(workspace.tiles, tile, packed.tiles.shape[1], quantized.row_words, workspace.stats[SCALE])
    centers = PackedCenters(
        packed.centers, quantized.center_words, packed.sq_norms, packed.max_sq_norm, quantized.center_scales
    )
    rows = ArgminWorkspace(workspace.row_indices, quantized.row_words, workspace.stats, workspace.labels)
    scan_center_tiles(centers, 0, len(packed.sq_norms) // TILE_CENTERS, rows, tile, None)
    shift, scale, sq_bound_scale, _, underflow_error = transform
    coarse_transform = ApproxTransform(shift, scale, sq_bound_scale, quantized.relative_error, underflow_error)
    ambiguous_mask = finalize_tile(coarse_transform, centers, rows, tile, False)
    return not ambiguous_mask & _find_imprecise_rows(coarse_transform, rows, tile)
