"""Quantization of rows to 8-bit or 16-bit integers, directly into transposed tiles with one row per SIMD lane.

Rows are read in memory order, four at a time. The x86 pack instructions that narrow them also interleave them, so that
each 128 bits of the result hold the same word of the four rows.

Without VNNI, byte products accumulate in 16 bits, two lanes per int32 word, over one *segment* of features at a time.
Vectors are then scaled so that, by the Cauchy-Schwarz inequality, no lane's sum can overflow.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from xpmeans._backends.cpu.assignment.quantization import QUANTIZED_NORM, ROUNDING_BIAS, multiply_add_words
from xpmeans._backends.cpu.compiler import HAS_VNNI, LANES
from xpmeans._backends.cpu.low_precision import load_transformed_values
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.pairwise.packing import emit_row_inverse_norm
from xpmeans._backends.cpu.rows import DenseRows, get_stored_dtype, get_stored_index
from xpmeans._backends.cpu.simd import F32, I8, I16, I32, Buffer, CodeGenerator, Value, Variable, concat_values
from xpmeans._backends.error_bounds import ApproxTransform

# One operand must be unsigned, so ZERO_POINT is added to the bytes of rows. Without VNNI, a sum of two products
# saturates at 2**15, which lowers the largest quantized magnitude.
MAX_QUANTIZED_BYTE, ZERO_POINT = (127.0, 128) if HAS_VNNI else (90.0, 90)
SEGMENT_FEATURES = 64  # longer segments need coarser quantization and are no faster
# The largest norm of one lane's features in a segment, with a margin for their rounding.
MAX_SEGMENT_NORM = 2**7.5 - 0.5 * math.sqrt(SEGMENT_FEATURES / 2) - 0.1
GROUP_ROWS = 4
MIN_FEATURES = 16  # a row is read in vectors of this length, the last of which overlaps the previous one
MAX_AXES = 3
UNKNOWN_INVERSE_NORM = -1.0  # `quantize_group` replaces it, which saves a pass over the rows
SQ_NORM, SCALE, NORM_BOUND, RESIDUAL_NORM, FIRST_COORDINATE = range(5)
_X86_INT8_DOT_INTRINSICS = {16: "llvm.x86.avx512.pmaddubs.w.512", 8: "llvm.x86.avx2.pmadd.ub.sw"}


class QuantizedTiles(NamedTuple):
    """Vectors x as float32 coordinates on a few axes, and the quantized remainder y' of the exact remainder y.

    words : (n_tiles, padded n_words, tile width) int32, each with 2 or 4 features.
    stats : (FIRST_COORDINATE + MAX_AXES, n_tiles * tile width) float32: |x|² at SQ_NORM, the SCALE of `words`, a bound
        on |y| and |y'| at NORM_BOUND, one on |y - y'| at RESIDUAL_NORM, and the coordinates.
    values : (GROUP_ROWS, padded n_features) float32 scratch, whose padding is zero.
    """

    words: Any
    stats: Any
    values: Any


def pad_feature_count(n_features: int) -> int:
    """Return `n_features` rounded up to whole vectors."""
    return -(-n_features // LANES) * LANES


def allocate_tiles(n_tiles: int, width: int, n_features: int, dtype: type[np.integer[Any]]) -> QuantizedTiles:
    """Allocate `n_tiles` tiles of `width` vectors that are quantized to `dtype` (uint8 or int16)."""
    n_padded = pad_feature_count(n_features)
    values = allocate_aligned((GROUP_ROWS, n_padded))
    values[:, n_features:] = 0
    words = allocate_aligned((n_tiles, n_padded * dtype().itemsize // 4, width), np.int32)
    return QuantizedTiles(words, np.empty((FIRST_COORDINATE + MAX_AXES, n_tiles * width), np.float32), values)


def compute_axes_error(n_axes: int, n_features: int) -> float:
    """Return the addition to the relative error of a cost for splitting off the coordinates on `n_axes` unit vectors.

    For a unit vector u, the map from x to (u·x, x - (u·x) u) preserves distances. With u rounded to float32 and a dot
    product of `depth` roundings, the computed image is within η|x| of the exact one, where η is √2 (depth + 3) unit
    roundoffs. That changes a squared distance by at most 4η (|x|² + |c|²), and the coordinate's terms in the norms and
    in the cost add four more roundoffs.
    """
    depth = pad_feature_count(n_features) // LANES + 4
    return n_axes * 6 * (depth + 4) * 2.0**-24


def uses_segments(element: ir.Type) -> bool:
    """Return whether products of the integer type `element` accumulate in 16 bits, one segment at a time."""
    return element == I8 and not HAS_VNNI


def multiply_add_integers(total: Value, row_words: Value, center_words: Value, element: ir.Type) -> Value:
    """Add the word-wise dot products of `row_words` and `center_words` to `total`. `element` is I8 or I16."""
    if element != I8:
        return multiply_add_words(total, row_words, center_words)
    if HAS_VNNI:
        return total.call_function(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", total.raw.type, row_words, center_words)
    return total + row_words.bitcast_lanes(I8).call_function(
        _X86_INT8_DOT_INTRINSICS[LANES], total.raw.type, center_words.bitcast_lanes(I8)
    )


def _load_group(values: Buffer, column: Value) -> Value:
    """Return LANES values from `column` of each row of the group, in one vector."""
    return concat_values([values.load(i, column, lanes=LANES) for i in range(GROUP_ROWS)])


def _split_group(group: Value) -> list[Value]:
    """Return the vector of each row of the `group`."""
    return [group.shuffle(range(i * LANES, (i + 1) * LANES)) for i in range(GROUP_ROWS)]


def _broadcast_to_group(row_values: Value) -> Value:
    """Repeat each of GROUP_ROWS values LANES times."""
    return row_values.shuffle(lane // LANES for lane in range(GROUP_ROWS * LANES))


def _split_off_coordinates(code: CodeGenerator, values: Buffer, axes: Buffer, axis: Value) -> Value:
    """Subtract from the rows of `values` their projections on `axes[axis]`, and return their coordinates."""
    products = Variable(code.constant(0, F32, GROUP_ROWS * LANES))
    with code.loop(0, values.shape[1], LANES) as column:
        direction = axes.load(axis, column, lanes=LANES).repeat(GROUP_ROWS)
        products.value = _load_group(values, column).fma(direction, products.value)
    coordinates = products.value.reduce_groups(Value.__add__, GROUP_ROWS, LANES)
    factors = _broadcast_to_group(coordinates * -1.0)
    with code.loop(0, values.shape[1], LANES) as column:
        direction = axes.load(axis, column, lanes=LANES).repeat(GROUP_ROWS)
        for i, remainder in enumerate(_split_group(factors.fma(direction, _load_group(values, column)))):
            values.store(remainder, i, column)
    return coordinates


def _measure_group(
    code: CodeGenerator, transform: ApproxTransform, values: Buffer, element: ir.Type
) -> tuple[Value, Value]:
    """Return the squared norm of each row of `values`, and the smallest scale at which no product overflows."""
    n_padded = values.shape[1]
    max_magnitudes, squares = (Variable(code.constant(0, F32, GROUP_ROWS * LANES)) for _ in range(2))

    def accumulate_range(start: Value | int, stop: Value) -> None:
        with code.loop(start, stop, LANES) as column:
            group = _load_group(values, column)
            squares.value = group.fma(group, squares.value)
            if element == I8:
                max_magnitudes.value = max_magnitudes.value.max(group.call_intrinsic("fabs"))

    if uses_segments(element):
        sums, maxima = (Variable(code.constant(0, F32, 2 * GROUP_ROWS)) for _ in range(2))
        with code.loop(0, n_padded, SEGMENT_FEATURES) as first:
            squares.value = code.constant(0, F32, GROUP_ROWS * LANES)
            accumulate_range(first, n_padded.min(first + SEGMENT_FEATURES))
            word_squares = concat_values([row.reduce_to(4) for row in _split_group(squares.value)])
            lane_sq_norms = word_squares.reduce_groups(Value.__add__, 2 * GROUP_ROWS, LANES)
            sums.value += lane_sq_norms
            maxima.value = maxima.value.max(lane_sq_norms)
        sq_norms = sums.value.reduce_groups(Value.__add__, GROUP_ROWS, LANES)
        limited_sq_norms, max_norm = maxima.value.reduce_groups(Value.max, GROUP_ROWS, LANES), MAX_SEGMENT_NORM
    else:
        accumulate_range(0, n_padded)
        sq_norms = squares.value.reduce_groups(Value.__add__, GROUP_ROWS, LANES)
        limited_sq_norms, max_norm = sq_norms, QUANTIZED_NORM
    scales = (limited_sq_norms + transform.underflow_error).call_intrinsic("sqrt") * (1 / max_norm)
    if element == I8:
        scales = scales.max(max_magnitudes.value.reduce_groups(Value.max, GROUP_ROWS, LANES) * (1 / MAX_QUANTIZED_BYTE))
    return sq_norms, scales


def _pack_pair(first: Value, second: Value) -> Value:
    """Narrow two integer vectors to half their width. Each 128 bits get 64 from `first` and then 64 from `second`."""
    name, narrow = ("packssdw", I16) if first.element == I32 else ("packsswb", I8)
    intrinsic = f"llvm.x86.avx512.{name}.512" if LANES == 16 else f"llvm.x86.avx2.{name}"
    return first.call_function(intrinsic, ir.VectorType(narrow, 2 * first.lanes), second)


def _pack_words(integers: Value, element: ir.Type, zero_point: int) -> list[Value]:
    """Narrow the int32 vector of a group to `element`. Return its consecutive words, as vectors of GROUP_ROWS."""
    rows = _split_group(integers)
    pairs = _pack_pair(*rows[:2]), _pack_pair(*rows[2:])
    if element == I8:
        vectors = [(_pack_pair(*pairs) + zero_point).bitcast_lanes(I32)]
    else:
        first, second = (pair.bitcast_lanes(I32) for pair in pairs)
        even_lanes = [base + lane for base in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
        vectors = [first.shuffle((lane + parity for lane in even_lanes), second) for parity in (0, 1)]
    return [vector.shuffle(range(base, base + 4)) for base in range(0, LANES, 4) for vector in vectors]


def quantize_group(
    code: CodeGenerator,
    rows: DenseRows,
    transform: ApproxTransform,
    axes: Buffer | None,
    row_indices: Buffer,
    slot: Value,
    out: QuantizedTiles,
    width: int,
    element: ir.Type,
    zero_point: int,
) -> None:
    """Quantize GROUP_ROWS rows to `element`, into the slots from `slot` of the tiles `out` of `width` vectors.

    axes : (n_axes, padded n_features) float32 unit vectors, or None.
    row_indices : intp, the row of each slot. The next GROUP_ROWS rows are prefetched.
    """
    values = out.values
    n_features = rows.X.shape[1]
    with code.loop(0, GROUP_ROWS) as i:
        row = get_stored_index(rows, row_indices.load(slot + i))
        if rows.inverse_norms is not None:
            with code.if_then(rows.inverse_norms.load(row).equals(UNKNOWN_INVERSE_NORM)):
                rows.inverse_norms.store(emit_row_inverse_norm(code, rows.X, row), row)
        with code.loop(0, n_features, MIN_FEATURES) as first:
            column = first.min(n_features - MIN_FEATURES)
            values.store(load_transformed_values(rows, transform, row, column, MIN_FEATURES), i, column)
    sq_coordinates = Variable(code.constant(0, F32, GROUP_ROWS))
    if axes is not None:
        with code.loop(0, axes.shape[0]) as axis:
            coordinates = _split_off_coordinates(code, values, axes, axis)
            out.stats.store(coordinates, axis + FIRST_COORDINATE, slot)
            sq_coordinates.value = coordinates.fma(coordinates, sq_coordinates.value)
    sq_norms, scales = _measure_group(code, transform, values, element)
    inverse_scales = _broadcast_to_group(code.constant(1, F32) / scales)
    next_rows = [get_stored_index(rows, row_indices.load(slot + GROUP_ROWS + i)) for i in range(GROUP_ROWS)]
    sq_residuals = Variable(code.constant(0, F32, GROUP_ROWS * LANES))
    words = out.words
    with code.loop(0, values.shape[1], LANES) as column:
        for next_row in next_rows:
            for lookahead in range(0, LANES, 64 // get_stored_dtype(rows.X).itemsize):
                rows.X.prefetch(next_row, column + lookahead)
        group = _load_group(values, column)
        rounded = group.fma(inverse_scales, ROUNDING_BIAS)
        residuals = group.fma(inverse_scales, code.constant(ROUNDING_BIAS, F32) - rounded)
        sq_residuals.value = residuals.fma(residuals, sq_residuals.value)
        integers = rounded.bitcast(I32) - int(np.float32(ROUNDING_BIAS).view(np.int32))
        first_word = column >> (2 if element == I8 else 1)
        for offset, word in enumerate(_pack_words(integers, element, zero_point)):
            index = (first_word + offset) * width + (slot & width - 1)
            words.view_as(I32).store(word, slot >> width.bit_length() - 1, 0, index)
    # The extra 5% covers the rounding of these sums wherever `transform.relative_error` is valid.
    residuals = (
        sq_residuals.value.reduce_groups(Value.__add__, GROUP_ROWS, LANES).call_intrinsic("sqrt") * scales * 1.05
    )
    norms = (sq_norms + transform.underflow_error).call_intrinsic("sqrt")
    norm_bounds = norms.fma(transform.relative_error + 1.0, residuals)
    for field, stat in enumerate((sq_norms + sq_coordinates.value, scales, norm_bounds, residuals)):
        out.stats.store(stat, field, slot)
