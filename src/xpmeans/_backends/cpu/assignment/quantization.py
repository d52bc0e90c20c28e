"""Quantization of rows and centers to int16: half the bytes of float32 and, on x86, half the instructions.

Each transformed vector is scaled to the same norm and rounded. By the Cauchy-Schwarz inequality no dot product then
overflows 32 bits, and the rounding adds only a fixed fraction of the two squared norms to the error of a cost, as
float32 rounding does. A *word* is an int32 that holds consecutive quantized features.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from xpmeans._backends.cpu.compiler import HAS_VNNI, LANES, kernel
from xpmeans._backends.cpu.low_precision import load_transformed_values
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import NO_ROW_INDICES, DenseRows, as_kernel_array, get_stored_dtype, get_stored_index
from xpmeans._backends.cpu.simd import F32, I16, I32, I64, Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._backends.error_bounds import ApproxTransform, derive_center_transform, replace_relative_error
from xpmeans._utils.array_api import Array

QUANTIZED_NORM = 32_000.0  # below 2**15 by a margin for the error of a float32 norm
ROUNDING_BIAS = 1.5 * 2**23  # adding it puts the nearest integer in the low bits of a float32
_X86_INT16_DOT_INTRINSICS = {16: "llvm.x86.avx512.pmaddw.d.512", 8: "llvm.x86.avx2.pmadd.wd"}


class QuantizedRows(NamedTuple):
    """Rows or centers quantized to int16.

    words : (n_rows + 1, n_words) int32, two features per word, zero-padded. The extra row lets a load overrun.
    sq_norms : (n_rows + LANES,) float32 squared norms before rounding.
    scales : (n_rows + LANES,) float32 factors from the integers to bound units.
    rounded_sq_norms : (n_rows + LANES,) float32 squared norms after rounding.
    """

    words: Any
    sq_norms: Any
    scales: Any
    rounded_sq_norms: Any


def add_quantization_error(transform: ApproxTransform) -> ApproxTransform:
    """Return `transform` with an error bound that also covers rounding each feature by up to half a step."""
    return replace_relative_error(
        transform, float(transform.relative_error) + 1.1 * math.sqrt(len(transform.shift)) / QUANTIZED_NORM
    )


def count_words(n_features: int, multiple: int = 8) -> int:
    """Return the row stride in words for `n_features` int16 values, rounded up to `multiple`."""
    n_words = -(-n_features // (2 * multiple)) * multiple
    # A stride of a multiple of 256 words would map all rows to a few cache sets.
    return n_words + 16 if n_words % 256 == 0 else n_words


def allocate_quantized_rows(n_rows: int, n_words: int) -> QuantizedRows:
    """Allocate a `QuantizedRows` for `n_rows` rows of `n_words` words."""
    return QuantizedRows(allocate_aligned((n_rows + 1, n_words), np.int32), *np.zeros((3, n_rows + LANES), np.float32))


def quantize_centers(centers: Array, transform: ApproxTransform, n_slots: int, n_words: int) -> QuantizedRows:
    """Quantize `centers` into `n_slots` rows. `transform` is that of the rows, after `add_quantization_error`."""
    out = allocate_quantized_rows(n_slots, n_words)
    quantize_rows(
        DenseRows(as_kernel_array(centers), 1.0),
        derive_center_transform(transform),
        0,
        len(centers),
        NO_ROW_INDICES,
        out,
        0,
    )
    return out


def multiply_words(left: Value, right: Value) -> Value:
    """Multiply two vectors of words feature by feature. Adjacent lanes of the result belong to the same dot product."""
    n_words = left.lanes
    left = left.bitcast_lanes(I16)
    right = right.bitcast_lanes(I16)
    # NEON has a widening multiply-add, with one lane per feature
    if LANES < 8:
        return left.to(I32) * right.to(I32)
    return left.call_function(_X86_INT16_DOT_INTRINSICS[n_words], ir.VectorType(I32, n_words), right)


def multiply_add_words(total: Value, left: Value, right: Value) -> Value:
    """Return `total + multiply_words(left, right)`. Only for x86, where each word gives one lane."""
    if not HAS_VNNI:
        return total + multiply_words(left, right)
    return total.call_function(f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", total.raw.type, left, right)


def make_accumulator(code: CodeGenerator, n_words: int) -> Variable:
    """Return a zero accumulator for the results of `multiply_words` on `n_words` words."""
    return Variable(code.constant(0, I32, 2 * n_words if LANES < 8 else n_words))


@simd_intrinsic()
def quantize_row(
    code: CodeGenerator,
    rows: DenseRows,
    transform: ApproxTransform,
    row: Value,
    out: QuantizedRows,
    int16_values: Buffer,
    slot: Value,
) -> None:
    """Quantize `row` into `slot` of `out`. `int16_values` is `out.words` viewed as int16."""
    row = get_stored_index(rows, row)
    n_features = rows.X.shape[1]
    next_row = row + (n_features < 256).where(code.constant(8, I64), 1)
    sums = {lanes: Variable(code.constant(0, F32, lanes)) for lanes in (4 * LANES, 8, None)}
    rounded_sums = {lanes: Variable(code.constant(0, I32, lanes)) for lanes in sums}

    def accumulate_sq_norm(column: Value, lanes: int | None) -> None:
        value = load_transformed_values(rows, transform, row, column, lanes)
        sums[lanes].value = value.fma(value, sums[lanes].value)

    def quantize_values(column: Value, lanes: int | None) -> None:
        for lookahead in range(0, lanes or 0, 64 // get_stored_dtype(rows.X).itemsize):
            rows.X.prefetch(next_row, column + lookahead)
        rounded = load_transformed_values(rows, transform, row, column, lanes).fma(inverse_scale, ROUNDING_BIAS)
        int16_values.store(rounded.bitcast(I32).to(I16), slot, column)
        integers = rounded.bitcast(I32).to(I16).to(I32)
        rounded_sums[lanes].value += integers * integers

    def add_lanes(totals: dict[int | None, Variable]) -> Value:
        return (totals[4 * LANES].value.reduce_to(8) + totals[8].value).sum() + totals[None].value

    code.vector_loop(n_features, (4 * LANES, 8), accumulate_sq_norm)
    sq_norm = add_lanes(sums)
    scale = (sq_norm + transform.underflow_error).call_intrinsic("sqrt") * (1 / QUANTIZED_NORM)
    inverse_scale = code.constant(1, F32) / scale
    with code.loop(n_features & -16, out.words.shape[1] * 2, 16) as column:
        int16_values.store(code.constant(0, I16, 16), slot, column)
    code.vector_loop(n_features, (4 * LANES, 8), quantize_values)
    out.sq_norms.store(sq_norm, slot)
    out.scales.store(scale, slot)
    out.rounded_sq_norms.store(add_lanes(rounded_sums).to(F32) * scale * scale, slot)


@kernel
def quantize_rows(
    rows: DenseRows,
    transform: ApproxTransform,
    start: int,
    count: int,
    row_indices: Array,
    out: QuantizedRows,
    base_row: int,
) -> None:
    """Quantize `count` rows into `out`, whose slot 0 corresponds to row `base_row`.

    row_indices : (count,) int32, relative to `start`; or empty for consecutive rows from `start`.
    """
    int16_values = out.words.view(np.int16)
    for i in range(count):
        row = start + (row_indices[i] if len(row_indices) else i)
        quantize_row(rows, transform, row, out, int16_values, row - base_row)
