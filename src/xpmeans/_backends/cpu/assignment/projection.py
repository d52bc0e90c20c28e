"""Short int8 codes of rows and centers, whose distances are lower bounds on the true distances.

A vector x is encoded by a sequence of maps, none of which increases the distance between two vectors:

1. Projection on a ball, so that the rounding errors of an outlier are bounded too.
2. x -> (Px, sqrt(|x|² - |Px|²)), for a matrix P of spectral norm at most 1. The last value is |Sx|, where
   S² = I - PᵀP, so by the triangle inequality it changes by at most |S(x - c)|. P need not be orthonormal.
3. Projection of each half of the code on a ball, and then on a box, so that the integer products cannot overflow.

The computed code is within a known *encoding error* of the exact image. In *code units*, therefore,
|x - c| >= |code(x) - code(c)| - error(x) - error(c). The choice of P and of the scale affects only the speed.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.assignment.quantization import (
    QUANTIZED_NORM,
    ROUNDING_BIAS,
    QuantizedRows,
    allocate_quantized_rows,
    count_words,
    multiply_add_words,
    quantize_rows,
)
from xpmeans._backends.cpu.assignment.tile_products import TILE_WIDTH, compute_products, pack_tiles, store_products
from xpmeans._backends.cpu.assignment.tile_quantization import MAX_QUANTIZED_BYTE, ZERO_POINT
from xpmeans._backends.cpu.compiler import HAS_VNNI, LANES, kernel
from xpmeans._backends.cpu.executor import ThreadedExecutor
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import NO_ROW_INDICES, DenseRows, as_kernel_array
from xpmeans._backends.cpu.simd import F32, I8, I32, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._backends.error_bounds import ApproxTransform, derive_center_transform
from xpmeans._backends.types import CenterGroups
from xpmeans._utils.array_api import Array

BLOCK_ROWS = 8  # encoded at a time
CODE_LENGTH_STEP = 16
MAX_CODE_LENGTH = 384
MAX_INPUT_NORM = 1024.0  # the radius of the first ball, in code units
# A score is stored as an int16, in units of SCORE_STEP. Without VNNI, the products of each half of a code, which is the
# first two or the last two bytes of every word, accumulate in 16 bits too.
SCORE_SHIFT = 2 if HAS_VNNI else 0
SCORE_STEP = 2**SCORE_SHIFT
MAX_HALF_NORM = math.sqrt(2**15 * SCORE_STEP) - 0.1
# The residual norm is far larger than the other values, so it is shifted, and spread over one byte of each half.
RESIDUAL_COLUMNS = (-3, -1)
RESIDUAL_OFFSET = 0.9 * MAX_QUANTIZED_BYTE
# Covers the float32 rounding of steps that are linear, or that act on values within MAX_INPUT_NORM, in code units.
ROUNDING_SLACK = 0.1
CODE_SQ_NORM, ENCODING_ERROR = range(2)
HALF_SQ_NORM, BIAS = range(2)


class Projection(NamedTuple):
    """The parameters of the encoding, for transformed vectors in bound units.

    axis_tiles : (n_tiles, n_words, TILE_WIDTH) int32 with two int16 features per word. The axes at the
        RESIDUAL_COLUMNS of a code, and those beyond its length, are zero.
    inverse_norm : float32, at most the reciprocal of the spectral norm of the axes. Their product is P.
    scale : float32, the factor from bound units to code units.
    code_length : int, a multiple of CODE_LENGTH_STEP.
    """

    axis_tiles: Any
    inverse_norm: Any
    scale: Any
    code_length: Any


class EncodedCenters(NamedTuple):
    """The codes of the centers in tiles, and their int16 copies. The padding has the highest possible score.

    The *score* of a center c for a row x is (|code(c)|² / 2 - code(x)·code(c)) / SCORE_STEP, rounded down and saturated
    to int16.

    centers : (n_clusters, n_features) float64, in scaled units.
    quantized : `QuantizedRows` of the centers.
    projection : `Projection`.
    center_indices : (n_positions,) int32, the center at each *position* of the tiles; `n_clusters` for padding. With
        groups, position p belongs to group `p % n_groups`.
    code_tiles : (n_tiles, code_length / 4, TILE_WIDTH) int32 words of the negated codes.
    terms : (n_tiles, 2, TILE_WIDTH) int32: HALF_SQ_NORM, and the BIAS that cancels the rows' ZERO_POINT. Without VNNI,
        a BIAS is an int16 for each half of the code.
    max_error : float32, the largest encoding error.
    """

    centers: Any
    quantized: Any
    projection: Any
    center_indices: Any
    code_tiles: Any
    terms: Any
    max_error: Any


class EncodedBlock(NamedTuple):
    """Per-thread scratch for BLOCK_ROWS vectors.

    products : (BLOCK_ROWS, MAX_CODE_LENGTH) int32, the dot products with the axes.
    codes : (BLOCK_ROWS, MAX_CODE_LENGTH) uint8, with ZERO_POINT added.
    stats : (BLOCK_ROWS, 2) float32: the exact CODE_SQ_NORM, and the ENCODING_ERROR.
    """

    products: Any
    codes: Any
    stats: Any


def allocate_encoded_block() -> EncodedBlock:
    """Allocate an `EncodedBlock`."""
    shape = BLOCK_ROWS, MAX_CODE_LENGTH
    return EncodedBlock(
        allocate_aligned(shape, np.int32), allocate_aligned(shape, np.uint8), allocate_aligned((BLOCK_ROWS, 2))
    )


def create_projection(axes: Array, code_length: int, typical_norm: float) -> Projection:
    """Return the projection on the leading orthonormal float32 rows `axes`.

    `typical_norm` is that of the transformed rows, in bound units.
    """
    n_axes = code_length - len(RESIDUAL_COLUMNS)
    n_padded = -(-code_length // TILE_WIDTH) * TILE_WIDTH
    # The Hartley transform spreads the variance evenly over the bytes of a code, which allows a finer quantization.
    indices = np.arange(n_axes)
    rotation = np.zeros((n_padded, n_axes), np.float32)
    waveform = math.sqrt(2 / n_axes) * QUANTIZED_NORM * np.sin(2 * math.pi / n_axes * indices + math.pi / 4)
    rotation[np.delete(np.arange(code_length), RESIDUAL_COLUMNS)] = waveform[np.outer(indices, indices) % n_axes]
    features = np.zeros((-(-axes.shape[1] // TILE_WIDTH) * TILE_WIDTH, n_axes), np.float32)
    features[: axes.shape[1]] = axes[:n_axes].T
    rotated = compute_products(rotation, pack_tiles(features))
    # Axes that are not quite orthogonal can give a longer row, whose products might overflow.
    rotated *= QUANTIZED_NORM / max(QUANTIZED_NORM, math.sqrt(np.einsum("ij,ij->i", rotated, rotated).max()))
    quantized = np.rint(rotated).astype(np.int16)
    axis_tiles = pack_tiles(quantized.view(np.int32)[:, : -(-axes.shape[1] // 2)])
    # By Gershgorin's theorem, no eigenvalue of the Gram matrix exceeds its largest absolute row sum.
    max_eigenvalue = max(1, np.abs(compute_products(quantized, axis_tiles)).sum(axis=1, dtype=np.int64).max())
    # As large as leaves most halves within their ball, and most values within their box.
    code_norm = min(MAX_HALF_NORM, MAX_QUANTIZED_BYTE / 3.25 * math.sqrt(code_length))
    inverse_norm = np.float32((1 - 2**-20) / math.sqrt(max_eigenvalue))
    return Projection(axis_tiles, inverse_norm, np.float32(code_norm / typical_norm), code_length)


@simd_intrinsic()
def _encode_row(
    code: CodeGenerator,
    relative_error: Value,
    projection: Projection,
    quantized: QuantizedRows,
    block: EncodedBlock,
    slot: Value,
) -> None:
    """Compute the code and the stats in `slot` of `block` from its products, and that row of `quantized`."""
    lanes = CODE_LENGTH_STEP
    length = projection.code_length
    step = (quantized.scales.load(slot) * projection.scale).min(MAX_INPUT_NORM / QUANTIZED_NORM)
    int_sq_norm = Variable(code.constant(0, I32, LANES))
    with code.loop(0, quantized.words.shape[1], LANES) as word:
        words = quantized.words.load(slot, word, lanes=LANES)
        int_sq_norm.value = multiply_add_words(int_sq_norm.value, words, words)
    sq_norm = int_sq_norm.value.sum().to(F32) * step * step

    def load_projected(column: Value) -> Value:
        return block.products.load(slot, column, lanes=lanes).to(F32) * (step * projection.inverse_norm)

    sq_sums = Variable(code.constant(0, F32, lanes))
    with code.loop(0, length, lanes) as column:
        values = load_projected(column)
        sq_sums.value = values.fma(values, sq_sums.value)
    byte_sq_norms = sq_sums.value.reduce_to(4)
    residual = (sq_norm - byte_sq_norms.sum()).max(0.0).call_intrinsic("sqrt")
    # An error of e in a square changes its root r by at most e / r, and by at most sqrt(e).
    sq_error = sq_norm.fma((MAX_CODE_LENGTH // lanes + 20) * 2.0**-23, 1e-12)
    residual_error = sq_error / residual.max(sq_error.call_intrinsic("sqrt"))
    zeros = code.constant(0, F32, lanes)
    residual_value = residual.fma(math.sqrt(1 / len(RESIDUAL_COLUMNS)), -RESIDUAL_OFFSET).repeat(lanes)
    residual_lanes = zeros.shuffle(
        [lanes if lane - lanes in RESIDUAL_COLUMNS else lane for lane in range(lanes)], residual_value
    )
    byte_sq_norms += (residual_lanes * residual_lanes).shuffle(range(lanes - 4, lanes))
    half_norms = (byte_sq_norms + byte_sq_norms.shuffle([1, 0, 3, 2])).call_intrinsic("sqrt")
    max_half_norm = (length.to(F32) * 0.5).call_intrinsic("sqrt").fma(-0.5, MAX_HALF_NORM)  # before rounding
    factors = (max_half_norm / half_norms.max(max_half_norm)).repeat(lanes // 4)

    code_sq_norm, sq_rounding_error = Variable(zeros), Variable(zeros)
    with code.loop(0, length, lanes) as column:
        values = (load_projected(column) + (column + lanes).equals(length).where(residual_lanes, zeros)) * factors
        values = values.max(-MAX_QUANTIZED_BYTE).min(MAX_QUANTIZED_BYTE)
        biased = values + (ROUNDING_BIAS + ZERO_POINT)
        block.codes.store(biased.bitcast(I32).to(I8), slot, column)
        rounded = biased - (ROUNDING_BIAS + ZERO_POINT)
        code_sq_norm.value = rounded.fma(rounded, code_sq_norm.value)
        sq_rounding_error.value = (values - rounded).fma(values - rounded, sq_rounding_error.value)
    # `relative_error` covers the int16 rounding of the row, and the error of the norm that selected `step`.
    input_error = step * QUANTIZED_NORM * relative_error
    error = sq_rounding_error.value.sum().call_intrinsic("sqrt") + residual_error + input_error + ROUNDING_SLACK
    block.stats.store(code_sq_norm.value.sum(), slot, CODE_SQ_NORM)
    block.stats.store(error, slot, ENCODING_ERROR)


@kernel
def encode_block(relative_error: float, projection: Projection, quantized: QuantizedRows, block: EncodedBlock) -> None:
    """Encode the first BLOCK_ROWS rows of `quantized`, whose number of words must be a multiple of LANES.

    `relative_error` is that of the transform with which they were quantized.
    """
    store_products(quantized.words.view(np.int16), BLOCK_ROWS, projection.axis_tiles, block.products)
    for slot in range(BLOCK_ROWS):
        _encode_row(relative_error, projection, quantized, block, slot)


@kernel
def _fill_tiles(
    relative_error: float,
    packed: EncodedCenters,
    start: int,
    stop: int,
    positions: Array,
    code_bytes: Array,
    block: EncodedBlock,
) -> float:
    """Encode the quantized centers `start:stop` into `packed`, and return their largest encoding error.

    positions : (n_clusters,) intp, the inverse of `packed.center_indices`.
    code_bytes : `packed.code_tiles` viewed as int8.
    """
    words, sq_norms, scales, rounded_sq_norms = packed.quantized
    max_error = 0.0
    for center in range(start, stop):
        slot = (center - start) % BLOCK_ROWS
        if slot == 0:
            rows = QuantizedRows(words[center:], sq_norms[center:], scales[center:], rounded_sq_norms[center:])
            encode_block(relative_error, packed.projection, rows, block)
        # The instruction that narrows two vectors of scores interleaves them in runs of four, which this undoes.
        tile, offset = positions[center] // TILE_WIDTH, positions[center] % TILE_WIDTH
        lane = offset // 4 % 2 * LANES + offset // 8 * 4 + offset % 4
        low_sum = high_sum = 0
        for column in range(packed.projection.code_length):
            value = block.codes[slot, column] - ZERO_POINT
            code_bytes[tile, column >> 2, 4 * lane + (column & 3)] = -value
            low_sum += 0 if column & 2 else ZERO_POINT * value
            high_sum += ZERO_POINT * value if column & 2 else 0
        packed.terms[tile, BIAS, lane] = low_sum + high_sum if HAS_VNNI else low_sum & 0xFFFF | high_sum << 16
        packed.terms[tile, HALF_SQ_NORM, lane] = int(block.stats[slot, CODE_SQ_NORM]) // 2
        max_error = max(max_error, block.stats[slot, ENCODING_ERROR])
    return max_error


def quantize_centers_in_parallel(
    centers: Array, transform: ApproxTransform, executor: ThreadedExecutor
) -> QuantizedRows:
    """Return the int16 copy of float64 `centers` that `encode_centers` takes."""
    n_clusters, n_features = centers.shape
    out = allocate_quantized_rows(n_clusters + BLOCK_ROWS, count_words(n_features, LANES))
    inputs = DenseRows(as_kernel_array(centers), 1.0), derive_center_transform(transform)
    executor.run_parallel(
        lambda chunk: quantize_rows(*inputs, chunk.start, chunk.stop - chunk.start, NO_ROW_INDICES, out, 0),
        n_clusters,
        32 * n_features,
    )
    return out


def encode_centers(
    centers: Array,
    quantized: QuantizedRows,
    transform: ApproxTransform,
    projection: Projection,
    groups: CenterGroups | None,
    executor: ThreadedExecutor,
) -> EncodedCenters:
    """Encode `centers`, whose int16 copy under `transform` is `quantized`."""
    n_clusters, n_features = centers.shape
    center_indices = np.arange(n_clusters, dtype=np.int32) if groups is None else groups.members.T.flatten()
    positions = np.argsort(center_indices, stable=True)
    n_tiles = -(-len(center_indices) // TILE_WIDTH)
    code_tiles = allocate_aligned((n_tiles, projection.code_length // 4, TILE_WIDTH), np.int32)
    terms = allocate_aligned((n_tiles, 2, TILE_WIDTH), np.int32)
    code_tiles.fill(0)
    terms[:, HALF_SQ_NORM], terms[:, BIAS] = 2**30, 0
    packed = EncodedCenters(centers, quantized, projection, center_indices, code_tiles, terms, np.float32(0))

    def encode_chunk(chunk: slice) -> float:
        code_bytes = code_tiles.view(np.int8)
        return _fill_tiles(
            transform.relative_error, packed, chunk.start, chunk.stop, positions, code_bytes, allocate_encoded_block()
        )

    errors = executor.run_parallel(encode_chunk, n_clusters, projection.code_length * (n_features // 2 + 128))
    return packed._replace(max_error=np.float32(max(errors)))
