"""The kernels' compiler pipeline, against the interpreter and against Numba's default pipeline."""

import gc
import itertools
from typing import Any, NamedTuple

import numba
import numpy as np
import pytest

import oracle
from xpmeans import KMeans
from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._backends.cpu.dispatcher import USES_JIT_PIPELINE


class Operands(NamedTuple):
    matrix: Any
    scalars: Any
    absent: Any = None


@kernel
def sum_ranges(start, stop, step):
    total = 0
    last = -99
    for last in range(start, stop, step):
        for inner in range(last):
            total += inner
        if last == 5:
            break
    for position, value in enumerate(range(start, stop)):
        total += position * value
    return total, last


@kernel
def call_sum_ranges(stop):
    return sum_ranges(0, np.int32(stop), 2)[0]


@inline_function
def reverse_row(matrix, row):
    for column in range(matrix.shape[1] // 2):
        matrix[row, column], matrix[row, -1 - column] = matrix[row, -1 - column], matrix[row, column]


@kernel
def update_matrix(operands):
    row, factor, flag = operands.scalars
    reverse_row(operands.matrix, row)
    operands.matrix[0, -1] = factor * len(operands.matrix) if flag else 0
    return operands.matrix[np.uintp(1), 0]


@kernel
def compute_extrema(first, second, count):
    return min(first, second), max(first, second), max(count, second, 1), int(count / 4)


@kernel
def sum_last_row_bytes(words):
    bytes_view = words.view(np.uint8)
    total = 0
    for value in bytes_view[-1]:
        total += value
    return total, bytes_view.shape[1]


def test_range_loops_match_the_interpreter():
    for limits in itertools.product((-4, 0, 3, 9), (-5, 0, 3, 8), (-3, -1, 1, 2)):
        assert sum_ranges(*limits) == sum_ranges.py_func(*limits)


def test_invalid_integer_arguments_raise():
    with pytest.raises(ValueError, match="must not be zero"):
        sum_ranges(0, 5, 0)
    with pytest.raises(OverflowError):
        sum_ranges(0, 2**70, 1)


@pytest.mark.parametrize("select", [np.s_[:], np.s_[::-2, 1::2]])
@pytest.mark.parametrize("row", [1, -1])
def test_nested_tuples_and_strided_arrays_are_updated_in_place(select, row):
    actual, expected = (np.arange(48, dtype=np.int16).reshape(6, 8) for _ in range(2))
    expected[select][row] = expected[select][row, ::-1].copy()
    expected[select][0, -1] = int(2.5 * len(expected[select]))
    result = update_matrix(Operands(actual[select], (np.int32(row), np.float32(2.5), True)))
    np.testing.assert_array_equal(actual, expected)
    assert result == expected[select][1, 0]


def test_scalar_builtins_match_the_default_pipeline():
    reference = numba.njit(compute_extrema.py_func)
    for first, second in itertools.product((-1.5, 0.1, np.nan), repeat=2):
        arguments = np.float32(first), second, -7
        assert repr(compute_extrema(*arguments)) == repr(reference(*arguments))


def test_view_changes_the_length_of_the_last_axis():
    words = np.arange(1000, 1006, dtype=np.int32).reshape(2, 3)
    assert sum_last_row_bytes(words) == (words.view(np.uint8)[-1].sum(), 12)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_compilation_restores_the_garbage_collector_state(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        assert kernel(lambda value: value + 1)(1) == 2
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


@pytest.mark.skipif(not USES_JIT_PIPELINE, reason="the default pipeline compiles an entry point for each kernel")
def test_kernel_that_is_only_called_by_kernels_gets_no_entry_point():
    assert call_sum_ranges(6) == sum_ranges.py_func(0, 6, 2)[0]
    assert all("int32" not in str(signature) for signature in sum_ranges.signatures)


def test_other_numba_release_gives_the_same_fit_with_the_default_pipeline():
    program = """
        import sys, numba
        numba.__version__ = "0.999.0"
        import oracle, xpmeans
        model = xpmeans.KMeans(9, random_state=0).fit(oracle.make_hard_data("noise", 500, 11))
        assert "xpmeans._backends.cpu.jit" not in sys.modules
        print((model.cluster_centers_.tolist(), model.labels_.tolist(), model.inertia_))
    """
    model = KMeans(9, random_state=0).fit(oracle.make_hard_data("noise", 500, 11))
    expected = model.cluster_centers_.tolist(), model.labels_.tolist(), model.inertia_
    assert oracle.run_python(program).strip() == str(expected)
