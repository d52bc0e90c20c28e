"""Packing centers into float32 tiles for `fused_argmin`, `rerank` and `kmeans_plusplus`."""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.compiler import TILE_CENTERS, kernel
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._utils.array_api import Array


class PackedCenters(NamedTuple):
    """Transformed centers in tiles. The padding of the last tile has infinite cost.

    centers : (n_clusters, n_features) float64, in scaled units.
    tiles : (n_tiles, n_features, TILE_CENTERS) float32, -2 times the transformed centers; or (n_tiles, n_words,
        TILE_CENTERS) int32 with two int16 features per word.
    sq_norms : (n_tiles * TILE_CENTERS,) float32 squared norms minus their error bound.
    max_sq_norm : float32, the largest squared norm.
    scales : float32 per center, the factor from int16 `tiles` to the float32 values; None for float32 `tiles`.
    """

    centers: Any
    tiles: Any
    sq_norms: Any
    max_sq_norm: Any
    scales: Any = None


def pack_centers(centers: Array, transform: ApproxTransform) -> PackedCenters:
    """Transform float64 `centers` (n_clusters, n_features) and pack them into float32 tiles."""
    n_tiles = -(-len(centers) // TILE_CENTERS)
    tiles = np.zeros((n_tiles, centers.shape[1], TILE_CENTERS), np.float32)
    sq_norms = np.empty(n_tiles * TILE_CENTERS, np.float32)
    return PackedCenters(centers, tiles, sq_norms, np.float32(fill_tiles(centers, transform, tiles, sq_norms)))


@kernel
def fill_tiles(centers: Array, transform: ApproxTransform, tiles: Array, sq_norms: Array) -> float:
    """Fill the arrays of a `PackedCenters` and return the largest squared norm.

    centers : (n_clusters, n_features) float64, in scaled units.
    tiles : (n_tiles, n_features, TILE_CENTERS) float32, output.
    sq_norms : (n_tiles * TILE_CENTERS,) float32, output.
    """
    bound_scale = np.sqrt(transform.sq_bound_scale)
    max_sq_norm = 0.0
    for center in range(len(centers)):
        sq_norm = 0.0
        for column in range(centers.shape[1]):
            value = centers[center, column] * bound_scale + transform.shift[column]
            tiles[center // TILE_CENTERS, column, center % TILE_CENTERS] = -2 * value
            sq_norm += value * value
        sq_norms[center] = sq_norm * (1.0 - transform.relative_error)
        max_sq_norm = max(max_sq_norm, sq_norm)
    for center in range(len(centers), len(sq_norms)):
        sq_norms[center] = np.inf
    return max_sq_norm
