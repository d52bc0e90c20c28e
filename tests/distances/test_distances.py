"""`pairwise_distances` and `vdm`."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import oracle
from xpmeans.distances import pairwise_distances, vdm

METRICS = ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine"]


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 2, 8, 31, 32, 45, 140])),
    kind=st.sampled_from(list(oracle.HARD_DATA_GENERATORS)),
    metric=st.sampled_from(METRICS),
    p=st.floats(1, 9),
)
@pytest.mark.parametrize(("dtype", "rtol"), [("f8", 1e-9), ("f4", 1e-5)])
def test_distances_match_brute_force_for_any_shape_and_data(dtype, rtol, shape, kind, metric, p):
    X, Y = np.split(oracle.make_hard_data(kind, shape[0] + shape[1], shape[2]).astype(dtype), shape[:1])
    distances = pairwise_distances(X, Y, metric=metric, p=p)
    assert distances.dtype == dtype
    expected = oracle.compute_distances(X, Y, metric, p)
    assert_allclose(distances, expected, rtol=rtol, atol=1e-19 if metric == "cosine" else 0)


@pytest.mark.parametrize("n_features", [3, 40])
@pytest.mark.parametrize("metric", METRICS)
def test_large_matrix_matches_scipy_and_is_symmetric_and_independent_of_resources(metric, n_features):
    X = oracle.make_hard_data("duplicates", 1100, n_features)
    options = {"p": 2.5} if metric == "minkowski" else {}
    distances = pairwise_distances(X, metric=metric, **options)
    expected = cdist(X[:99], X, metric.replace("manhattan", "cityblock"), **options)
    assert_allclose(distances[:99], expected, rtol=1e-9, atol=1e-14)
    assert_array_equal(distances, distances.T)
    assert not distances.diagonal().any()
    assert_array_equal(distances, pairwise_distances(X, X.copy(), metric, n_threads=3, working_memory="9MB", **options))


@pytest.mark.parametrize("n_features", [4, 50])
def test_near_duplicates_far_from_origin_are_accurate_on_input_device(xp, n_features):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1e3, 1e3, (30, n_features)).repeat(3, axis=0) + rng.normal(0, 1e-3, (90, n_features))
    rows = xp.asarray(X)
    distances = pairwise_distances(rows, rows[:70, :], working_memory="100kB")
    assert (type(distances), distances.device) == (type(rows), rows.device)
    expected = oracle.compute_distances(rows, rows[:70, :])
    assert_allclose(oracle.to_float64(distances), expected, rtol=1e-9 if xp.has_float64 else 1e-6)


@pytest.mark.parametrize("scale", [1e-300, 1e-30, 1e-7, 1e13, 1e300])
@pytest.mark.parametrize("metric", ["euclidean", "minkowski", "cosine"])
def test_distances_are_accurate_when_squares_overflow_or_underflow(metric, scale):
    for dtype, rtol in ("f8", 1e-9), ("f4", 1e-5):
        if dtype == "f8" or 1e-31 < scale < 1e31:
            X = oracle.make_hard_data("noise", 40, 33)
            distances = pairwise_distances((X * scale).astype(dtype), metric=metric, p=30)
            expected = oracle.compute_distances(X, X, metric, 30)
            assert_allclose(distances / (1 if metric == "cosine" else scale), expected, rtol=rtol)


def test_extreme_float32_value_does_not_affect_other_distances():
    X = oracle.make_hard_data("noise", 20, 3).astype("f4") / 1000
    X[0, 0] = 3e38
    assert_allclose(pairwise_distances(X), oracle.compute_distances(X, X), rtol=1e-6)


def test_minkowski_with_large_p_equals_chebyshev():
    X = oracle.make_hard_data("noise", 20, 5) * 1e3
    for p in 1e9, 1e300, np.inf:
        expected = oracle.compute_distances(X, X, "chebyshev")
        assert_allclose(pairwise_distances(X, metric="minkowski", p=p), expected, rtol=1e-8)


def test_cosine_ignores_row_norms_and_is_one_for_zero_rows():
    X = np.array([[1e-300, 0], [0, 1e9], [0, 0], [-3, 0]])
    expected = np.array([[0, 1, 1, 2], [1, 0, 1, 1], [1, 1, 0, 1], [2, 1, 1, 0.0]])
    assert_allclose(pairwise_distances(X, metric="cosine"), expected, rtol=1e-15)
    assert_allclose(pairwise_distances(X, X.copy(), metric="cosine"), expected + np.diag([0, 0, 1, 0]), rtol=1e-15)


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda X: X.astype("u1"), "f8"),
        (lambda X: X.astype(">f2"), "f4"),
        (lambda X: np.asfortranarray(X, "f4"), "f4"),
        (lambda X: X.tolist(), "f8"),
        (lambda X: pd.DataFrame(X).astype("Int64"), "f8"),
    ],
)
def test_distances_accept_other_dtypes_and_layouts(convert, dtype):
    X, Y = np.split(np.random.default_rng(0).integers(256, size=(50, 9)), [30])
    distances = pairwise_distances(convert(X), convert(Y))
    assert distances.dtype == dtype
    assert_allclose(distances, oracle.compute_distances(X, Y), rtol=1e-6)


def test_mixed_float32_and_float64_input_gives_float64():
    X = np.float32([[1], [2]])
    Y = np.array([[1 + 1e-12]])
    for rows in X, np.tile(X, 2)[:, :1]:
        assert_allclose(pairwise_distances(rows, Y), oracle.compute_distances(X, Y), rtol=1e-9)


def test_peak_memory_stays_within_working_memory_for_large_y():
    X = np.ones((2, 64), "u1")
    Y = np.ones((200_000, 64), "u1")
    assert oracle.measure_peak_bytes(lambda: pairwise_distances(X, Y, working_memory="4MB")) < 4e6 + 8 * len(X) * len(Y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": [[0, 1], [2, np.nan]]}, "X has NaN at row 1, column 1"),
        ({"Y": np.float64([[np.inf, 0]])}, "Y has infinity at row 0, column 0"),
        ({"X": np.full((3, 40), np.nan), "metric": "cosine"}, "X has NaN at row 0"),
        ({"Y": np.ones((2, 3))}, "Y has 3 features, but X has 2"),
        ({"X": pd.DataFrame({"a": [1], "b": [2]}), "Y": pd.DataFrame({"b": [2], "a": [1]})}, "in a different order"),
        ({"X": pd.DataFrame({"day": pd.Categorical(pd.to_datetime(["2020-01-01"]))})}, "Column 'day' of X has dtype"),
        ({"X": np.ones(3)}, "X must be a 2D array"),
        ({"Y": np.ones((0, 2))}, "Y is empty"),
        ({"metric": "minkowski", "p": 0.5}, "p must be a number of at least 1, not 0.5"),
        ({"metric": "minkowski", "p": np.nan}, "p must be"),
        ({"metric": "euclid"}, "metric must be one of .*'euclidean'"),
    ],
)
def test_invalid_input_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        pairwise_distances(**{"X": np.eye(2), **arguments})


@given(rows=st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 3)), min_size=1), p=st.sampled_from([1, 2, 3]))
def test_vdm_matches_formula(rows, p):
    values, groups = zip(*rows, strict=True)
    group_fractions = {
        a: [Fraction(rows.count((a, i)), values.count(a)) for i in range(4)] for a in sorted(set(values))
    }
    expected = [
        [float(sum(abs(x - y) ** p for x, y in zip(a, b, strict=True))) for b in group_fractions.values()]
        for a in group_fractions.values()
    ]
    categories, matrix = vdm(values, groups, p)
    assert categories.tolist() == list(group_fractions)
    assert_allclose(matrix, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", "b"], [0]), "values has length 2, but groups has length 1"),
        ((pd.Series(["a", None]), [0, 1]), "values contains NaN at row 1"),
        ((["a"], [0], 0.5), "p must be a number of at least 1"),
        ((["a"], [0], np.inf), "p must be finite"),
        (([], []), "values is empty"),
    ],
)
def test_invalid_vdm_input_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        vdm(*arguments)
