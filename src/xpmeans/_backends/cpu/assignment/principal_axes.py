"""Approximate principal axes by subspace iteration, on the calling backend's threads."""

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment.tile_products import TILE_HEIGHT, TILE_WIDTH, compute_products, pack_tiles
from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.executor import ThreadedExecutor
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.simd import F32, Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._utils.array_api import Array

N_POWER_ITERATIONS = 2
MIN_REMAINING_FRACTION = 0.1  # of a row's squared norm, for one pass of orthogonalization to be accurate


@simd_intrinsic(types.float32)
def _compute_dot(code: CodeGenerator, vectors: Buffer, row: Value, other_row: Value) -> Value:
    """Return the dot product of two rows of `vectors`, whose length is a multiple of TILE_WIDTH."""
    total = Variable(code.constant(0, F32, TILE_WIDTH))
    with code.loop(0, vectors.shape[1], TILE_WIDTH) as column:
        left, right = (vectors.load(index, column, lanes=TILE_WIDTH) for index in (row, other_row))
        total.value = left.fma(right, total.value)
    return total.value.sum()


@simd_intrinsic()
def _combine_rows(code: CodeGenerator, vectors: Buffer, row: Value, coefficients: Buffer) -> None:
    """Replace `vectors[row]` by the linear combination of the rows up to and including it."""
    with code.loop(0, vectors.shape[1], TILE_WIDTH) as column:
        total = Variable(code.constant(0, F32, TILE_WIDTH))
        with code.loop(0, row + 1) as index:
            total.value = vectors.load(index, column, lanes=TILE_WIDTH).fma(coefficients.load(index), total.value)
        vectors.store(total.value, row, column)


@kernel
def _orthonormalize_rows(vectors: Array, coefficients: Array) -> None:
    """Apply Gram-Schmidt to float32 `vectors` (n_vectors, a multiple of TILE_WIDTH). A dependent row becomes zero.

    coefficients : (n_vectors,) float32 scratch.
    """
    for row in range(len(vectors)):
        # A pass that removes most of a row leaves its rounding errors behind, which a second pass removes.
        is_orthogonal = False
        for _ in range(2):
            initial_sq_norm = _compute_dot(vectors, row, row)
            for previous in range(row):
                coefficients[previous] = -_compute_dot(vectors, row, previous)
            coefficients[row] = 1
            _combine_rows(vectors, row, coefficients)
            sq_norm = _compute_dot(vectors, row, row)
            is_orthogonal = sq_norm > MIN_REMAINING_FRACTION * initial_sq_norm + 1e-30
            if is_orthogonal:
                break
        factor = np.float32(1 / np.sqrt(sq_norm) if is_orthogonal else 0)
        for column in range(vectors.shape[1]):
            vectors[row, column] *= factor


def find_principal_axes(points: Array, n_axes: int, executor: ThreadedExecutor) -> Array:
    """Return float32 rows (n_axes, n_features), each leading subset of which spans most of the variance of `points`.

    The rows are orthonormal, except that those beyond the rank of `points` are zero.

    points : (n_points, n_features) centered, with norms of about 1. The first `n_axes` start the iteration.
    n_axes : a multiple of TILE_HEIGHT, at most `n_points`.
    """
    padded = np.zeros([-(-size // TILE_WIDTH) * TILE_WIDTH for size in points.shape], np.float32)
    padded[: len(points), : points.shape[1]] = points
    point_tiles, feature_tiles = pack_tiles(padded), pack_tiles(padded.T)
    axes = allocate_aligned((n_axes, padded.shape[1]))
    axes[:] = padded[:n_axes]

    def multiply_by_covariance(blocks: slice) -> None:
        rows = slice(blocks.start * TILE_HEIGHT, blocks.stop * TILE_HEIGHT)
        axes[rows] = compute_products(compute_products(axes[rows], point_tiles), feature_tiles)

    for _ in range(N_POWER_ITERATIONS):
        executor.run_tasks(multiply_by_covariance, [slice(i, i + 2) for i in range(0, n_axes // TILE_HEIGHT, 2)])
        _orthonormalize_rows(axes, np.empty(n_axes, np.float32))
    return axes[:, : points.shape[1]]
