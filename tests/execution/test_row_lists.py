"""Lists of rows are converted as `np.asarray` converts them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xpmeans import KMeans
from xpmeans._validation.row_lists import MIN_ROWS, try_stack_rows

INTEGERS = st.integers(-(2**63), 2**63 - 1)


@settings(max_examples=30)
@given(st.data(), st.sampled_from([st.floats(), INTEGERS, st.floats() | INTEGERS]), st.integers(1, 3))
def test_numbers_match_asarray(data, values, n_features):
    row = st.lists(values, min_size=n_features, max_size=n_features)
    rows = data.draw(st.lists(row | row.map(tuple), min_size=1, max_size=4)) * MIN_ROWS
    np.testing.assert_array_equal(try_stack_rows(rows), np.asarray(rows), strict=True)


@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("u1", "f4"), ("i8", ">f8")])
def test_vectors_match_asarray(dtypes):
    rows = [np.arange(6, dtype=dtype)[index::2] for index, dtype in enumerate(dtypes)] * MIN_ROWS
    np.testing.assert_array_equal(try_stack_rows(rows), np.asarray(rows), strict=True)


@pytest.mark.parametrize(
    "last_row", [[1.0], [1, 2, 3], [1, None], [1, "2"], [1, 2**70 * 1j], [1, [2]], {1.0, 2.0}, 1.0]
)
def test_other_lists_are_left_to_asarray(last_row):
    assert try_stack_rows([[0.0, 1.0]] * MIN_ROWS + [last_row]) is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0.0, 1.0], [2.0, np.complex128(1j)]], "Complex data"),
        ([np.zeros(2), np.zeros(1), np.zeros(3)], "rectangular"),
        ([np.zeros(2), np.zeros((2, 1))], "rectangular"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_invalid_rows_are_rejected(rows, message):
    with pytest.raises(ValueError, match=message):
        KMeans(1).fit(rows * MIN_ROWS)


def test_long_column_of_vectors_reports_the_row_of_another_length():
    column = pd.Series([np.array([0.0, 1.0])] * MIN_ROWS + [np.array([4.0, 5.0])])
    assert KMeans(2, random_state=0).fit(column).cluster_centers_.tolist() == [[0, 1], [4, 5]]
    column[7] = np.zeros(3)
    with pytest.raises(ValueError, match="length 3 at row 7"):
        KMeans(2).fit(column)
