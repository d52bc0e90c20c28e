"""Packing centers into integer tiles for `quantized_argmin`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from xpmeans._backends.cpu.assignment.dominant_axes import find_dominant_axes
from xpmeans._backends.cpu.assignment.tile_quantization import (
    FIRST_COORDINATE,
    GROUP_ROWS,
    SEGMENT_FEATURES,
    SQ_NORM,
    ZERO_POINT,
    QuantizedTiles,
    allocate_tiles,
    compute_axes_error,
    quantize_group,
    uses_segments,
)
from xpmeans._backends.cpu.compiler import LANES, TILE_CENTERS, kernel
from xpmeans._backends.cpu.rows import DenseRows, as_kernel_array
from xpmeans._backends.cpu.simd import F32, I8, I16, I32, Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._backends.error_bounds import ApproxTransform, derive_center_transform
from xpmeans._utils.array_api import Array


class QuantizedCenters(NamedTuple):
    """Quantized centers in tiles. The padding of the last tile has infinite cost.

    centers : (n_clusters, n_features) float64, in scaled units.
    tiles : of TILE_CENTERS centers. SQ_NORM excludes its error, and the other stats include the factor 2 of 2x·c: it is
        negative in the SCALE and the coordinates.
    bias_corrections : (n_tiles, n_segments, TILE_CENTERS) int32, cancels the rows' ZERO_POINT in a segment's products.
    axes : (n_axes, padded n_features) float32, from `find_dominant_axes`.
    relative_error : float32, that of the transform plus that of the axes.
    """

    centers: Any
    tiles: QuantizedTiles
    bias_corrections: Any
    axes: Any
    relative_error: Any


def pack_centers(centers: Array, transform: ApproxTransform, dtype: type[np.integer[Any]]) -> QuantizedCenters:
    """Quantize float64 `centers` (n_clusters, n_features) to `dtype` (uint8 or int16) and pack them into tiles."""
    n_clusters, n_features = centers.shape
    n_tiles = -(-n_clusters // TILE_CENTERS)
    transform = derive_center_transform(transform)
    axes = find_dominant_axes(centers, transform)
    packed = QuantizedCenters(
        centers,
        allocate_tiles(n_tiles, TILE_CENTERS, n_features, dtype),
        np.zeros((n_tiles, -(-n_features // SEGMENT_FEATURES), TILE_CENTERS), np.int32),
        axes,
        np.float32(float(transform.relative_error) + compute_axes_error(len(axes), n_features)),
    )
    center_indices = np.minimum(np.arange(n_tiles * TILE_CENTERS + GROUP_ROWS), n_clusters - 1)
    _fill_tiles(DenseRows(as_kernel_array(centers), 1.0), transform, center_indices, np.zeros(1, dtype), packed)
    return packed


@contextmanager
def loop_over_segments(
    code: CodeGenerator, packed: QuantizedCenters, element: ir.Type
) -> Iterator[tuple[Any, tuple[Any, Value]]]:
    """Emit a loop over the segments, and yield each segment's index and its range of words."""
    n_words = packed.tiles.words.shape[1]
    if not uses_segments(element):
        yield 0, (0, n_words)
        return
    with code.loop(0, packed.bias_corrections.shape[1]) as segment:
        yield segment, (segment * (SEGMENT_FEATURES // 4), ((segment + 1) * (SEGMENT_FEATURES // 4)).min(n_words))


@simd_intrinsic()
def _quantize_centers(
    code: CodeGenerator,
    centers: DenseRows,
    transform: ApproxTransform,
    center_indices: Buffer,
    zero: Buffer,
    packed: QuantizedCenters,
) -> None:
    """Implement `_fill_tiles`."""
    words, stats, _ = packed.tiles
    with code.loop(0, stats.shape[1], GROUP_ROWS) as slot:
        quantize_group(
            code, centers, transform, packed.axes, center_indices, slot, packed.tiles, TILE_CENTERS, zero.element, 0
        )
        factors = code.constant(1, F32) - packed.relative_error, -2.0, 2.0, 2.0
        for index, factor in enumerate(factors):
            stats.store(stats.load(index, slot, lanes=GROUP_ROWS) * factor, index, slot)
        with code.loop(FIRST_COORDINATE, packed.axes.shape[0] + FIRST_COORDINATE) as field:
            stats.store(stats.load(field, slot, lanes=GROUP_ROWS) * -2.0, field, slot)
    with code.loop(centers.X.shape[0], stats.shape[1]) as slot:
        stats.store(code.constant(math.inf, F32), SQ_NORM, slot)
    if zero.element != I8:
        return
    with code.loop(0, words.shape[0]) as tile, loop_over_segments(code, packed, I8) as (segment, word_range):
        totals = Variable(code.constant(0, I32, 4 * TILE_CENTERS))
        with code.loop(*word_range) as word:
            totals.value += words.load(tile, word, 0, lanes=TILE_CENTERS).bitcast_lanes(I8).to(I32)
        n_sums, element = (2 * TILE_CENTERS, I16) if uses_segments(I8) else (TILE_CENTERS, I32)
        corrections = totals.value.reduce_groups(Value.__add__, n_sums, LANES) * -ZERO_POINT
        packed.bias_corrections.store(corrections.to(element), tile, segment, 0)


@kernel
def _fill_tiles(
    centers: DenseRows, transform: ApproxTransform, center_indices: Array, zero: Array, packed: QuantizedCenters
) -> None:
    """Quantize `centers`, float64 (n_clusters, n_features), to the dtype of `zero` and store them in `packed`.

    center_indices : (n_tiles * TILE_CENTERS + GROUP_ROWS,) intp, the center of each slot.
    """
    _quantize_centers(centers, transform, center_indices, zero, packed)
