"""Vectorized float64 exponentiation. LLVM would call the C library's `pow` once per lane."""

import math

import numpy as np

from xpmeans._backends.cpu.simd import F64, I64, CodeGenerator, Value, Variable

ROUNDING_BIAS = 1.5 * 2**52  # adding it puts the nearest integer in the low bits of a float64
MIN_EXPONENT = -1000.0
MAX_INTEGER_EXPONENT = 12
# Series for log2((1 + s) / (1 - s)) / s in s², and for 2**f, accurate to about 1e-14 on the reduced ranges.
LOG2_COEFFICIENTS = [2 / math.log(2) / (2 * i + 1) for i in range(9)]
EXP2_COEFFICIENTS = [math.log(2) ** i / math.factorial(i) for i in range(12)]


def as_exponent(number: float) -> float:
    """Return `number` as an int if `compute_power` is faster by repeated multiplication, and as a float otherwise."""
    return int(number) if number in range(1, MAX_INTEGER_EXPONENT + 1) else float(number)


def compute_power(code: CodeGenerator, base: Value, exponent: Value) -> Value:
    """Return `base ** exponent` for a non-negative `base` and a result that does not overflow.

    A base or a result below 2**-1000 may be treated as 2**-1000.
    """
    if not exponent.is_float:
        product = Variable(base)
        with code.loop(1, exponent):
            product.value *= base
        return product.value
    bits = base.max(2.0**MIN_EXPONENT).bitcast(I64)
    binary_exponent = (bits - _get_float_bits(math.sqrt(0.5))) >> 52
    mantissa = (bits - (binary_exponent << 52)).bitcast(F64)  # within a factor √2 of 1
    s = (mantissa - 1.0) / (mantissa + 1.0)
    logarithm = s.fma(
        _evaluate_polynomial(s * s, LOG2_COEFFICIENTS),
        (binary_exponent + _get_float_bits(ROUNDING_BIAS)).bitcast(F64) - ROUNDING_BIAS,
    )
    log2_result = (logarithm * exponent).max(MIN_EXPONENT)
    biased_integer = log2_result + ROUNDING_BIAS
    fraction = _evaluate_polynomial(log2_result - (biased_integer - ROUNDING_BIAS), EXP2_COEFFICIENTS)
    return (fraction.bitcast(I64) + (biased_integer.bitcast(I64) << 52)).bitcast(F64)


def _evaluate_polynomial(x: Value, coefficients: list[float]) -> Value:
    """Evaluate a polynomial by Horner's method. `coefficients` are in ascending order of degree."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total


def _get_float_bits(number: float) -> int:
    """Return the bit pattern of a float64 as an integer."""
    return int(np.float64(number).view(np.int64))
