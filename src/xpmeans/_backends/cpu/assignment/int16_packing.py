"""Packing centers for `cached_argmin` and `grouped_argmin`, into arrays that successive passes reuse."""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.assignment.quantization import (
    QuantizedRows,
    allocate_quantized_rows,
    count_words,
    quantize_row,
)
from xpmeans._backends.cpu.assignment.quantized_bounds import RELATIVE_ERROR, SCALE, SQ_NORM, count_padded_centers
from xpmeans._backends.cpu.compiler import LANES, kernel
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import DenseRows
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._backends.types import CenterGroups
from xpmeans._utils.array_api import Array

_SQ_NORM_FACTOR = 1 - RELATIVE_ERROR


class Int16Buffers(NamedTuple):
    """The arrays of an `Int16Centers` and a `GroupedCenters`. Without groups, `tiles` and `tile_terms` are empty."""

    quantized: QuantizedRows
    terms: Any
    tiles: Any
    tile_terms: Any


def allocate_buffers(shape: tuple[int, int], groups: CenterGroups | None) -> Int16Buffers:
    """Allocate an `Int16Buffers` for centers of `shape`, in which every center has infinite cost."""
    n_clusters, n_features = shape
    n_padded = count_padded_centers(n_clusters)
    n_groups, group_size = (0, 1) if groups is None else groups.members.shape
    width = min(group_size, LANES)
    n_steps = -(-n_features // (2 * LANES // width))
    terms, tile_terms = np.zeros((2, n_padded), np.float32), np.zeros((2, n_groups * group_size), np.float32)
    terms[SQ_NORM] = tile_terms[SQ_NORM] = np.inf
    quantized = allocate_quantized_rows(n_padded, count_words(n_features, max(LANES, 8)))
    tiles = allocate_aligned((n_groups * group_size // width, n_steps, LANES), np.int32)
    return Int16Buffers(quantized, terms, tiles, tile_terms)


@kernel
def pack_groups(
    centers: Array, transform: ApproxTransform, members: Array, start: int, stop: int, shifts: Array, out: Int16Buffers
) -> float:
    """Quantize the centers of groups `start:stop` into `out`, and return their largest scale.

    centers : (n_clusters, n_features) float64, in scaled units.
    transform : from `derive_center_transform`.
    members : (n_groups, group_size) int32, as in `CenterGroups`.
    shifts : (n_clusters,) float32, zero for a center that `out` already holds; or empty.
    """
    rows = DenseRows(centers, 1.0, None, None)
    quantized, terms, tiles, tile_terms = out
    int16_values = quantized.words.view(np.int16)
    group_size = members.shape[1]
    width = min(group_size, LANES)
    words_per_step = LANES // width
    max_scale = np.float32(0)
    for position in range(start * group_size, stop * group_size):
        center = np.intp(members[position // group_size, position % group_size])
        if center == len(centers):
            break
        if not len(shifts) or shifts[center] != 0:
            quantize_row(rows, transform, center, quantized, int16_values, center)
            terms[SQ_NORM, center] = quantized.rounded_sq_norms[center] * _SQ_NORM_FACTOR
            terms[SCALE, center] = quantized.scales[center] * np.float32(-2)
            if len(tiles):
                tile_terms[SQ_NORM, position] = terms[SQ_NORM, center]
                tile_terms[SCALE, position] = terms[SCALE, center]
                tile = np.uintp(position // width)
                for word in range(words_per_step):
                    lane = np.uintp(position % width * words_per_step + word)
                    for step in range(tiles.shape[1]):
                        tiles[tile, step, lane] = quantized.words[center, np.uintp(step * words_per_step + word)]
        max_scale = max(max_scale, quantized.scales[center])
    return float(max_scale)
