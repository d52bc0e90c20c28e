"""The supervised indices, which compare a labeling with a reference."""

from collections import Counter
from itertools import combinations
from math import comb

import array_api_strict
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

import oracle
from xpmeans import metrics
from xpmeans._encoding.labels import encode_labels

SKLEARN_SCORE_NAMES = ["rand_score", "adjusted_rand_score", "fowlkes_mallows_score", "normalized_mutual_info_score"]
LABEL_PAIRS = st.lists(st.tuples(st.integers(-2, 3), st.integers(0, 4)), max_size=40)


def count_pairs_brute_force(true, pred):
    pair_types = Counter((true[i] == true[j], pred[i] == pred[j]) for i, j in combinations(range(len(true)), 2))
    return pair_types[True, True], pair_types[False, True], pair_types[True, False], pair_types[False, False]


@given(rows=LABEL_PAIRS, average=st.sampled_from(["arithmetic", "geometric", "min", "max"]))
def test_counts_match_brute_force_and_scores_match_sklearn(rows, average):
    true, pred = np.array(rows, int).reshape(-1, 2).T
    a, b, c, _ = counts = count_pairs_brute_force(true, pred)
    assert metrics.pair_counts(true, pred) == counts
    assert metrics.pair_jaccard_score(true, pred) == (a / (a + b + c) if a + b + c else 1)
    for name in SKLEARN_SCORE_NAMES:
        options = {"average_method": average} if "mutual" in name else {}
        expected = getattr(sklearn.metrics, name)(true, pred, **options)
        assert getattr(metrics, name)(true, pred, **options) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    "convert_labels",
    [
        lambda x: [[None, 1, "1", (1, 2), frozenset()][i] for i in x],
        lambda x: [[1, 2**70, "1", 1.5, -3][i] for i in x],
        lambda x: (x * 63 - 128).astype("i1"),
        lambda x: np.uint64(2**64 - 1) - x.astype("u8"),
        lambda x: x * 10**15,
        lambda x: x / 4,
        lambda x: x.astype("f2")[:, None],
        lambda x: x.astype("M8[D]"),
        lambda x: np.array(list("甲乙丙丁戊"))[x],
        lambda x: pd.Series(x.astype(str), dtype="category", index=np.arange(len(x))[::-1]),
        lambda x: pl.Series(x.astype(str)),
        lambda x: iter(x.tolist()),
    ],
)
def test_pair_counts_are_invariant_to_label_values(convert_labels):
    true, pred = np.random.default_rng(0).integers(5, size=(2, 60))
    assert metrics.pair_counts(convert_labels(true), pred) == count_pairs_brute_force(true, pred)


def test_pair_counts_accept_mixed_device_and_host_labels(xp):
    true, pred = np.random.default_rng(0).integers(80, size=(2, 300), dtype="i4")
    for labels in (xp.asarray(true), xp.asarray(pred)), (true, xp.asarray(pred)), (xp.asarray(true), pred.tolist()):
        assert metrics.pair_counts(*labels) == count_pairs_brute_force(true, pred)


def test_labels_are_not_copied_to_host(transfers):
    labels = np.random.default_rng(0).integers(9, size=(2, 2000))
    true, pred = (array_api_strict.asarray(x, device=array_api_strict.Device("device1")) for x in labels)
    assert metrics.adjusted_rand_score(true, pred) == metrics.adjusted_rand_score(*labels)
    assert max(transfers) < 100


def test_counts_are_exact_and_memory_is_linear_with_many_rows_and_labels():
    n = 600_000
    rows = np.arange(n)
    assert metrics.pair_counts(rows % 2, rows % 3) == (
        a := 6 * comb(n // 6, 2),
        b := 3 * comb(n // 3, 2) - a,
        c := 2 * comb(n // 2, 2) - a,
        comb(n, 2) - a - b - c,
    )
    assert metrics.pair_counts(rows // 2, rows // 3)[:3] == (n // 3, n - n // 3, n // 2 - n // 3)
    assert oracle.measure_peak_bytes(lambda: metrics.rand_score(rows // 2, rows // 3)) < 100 * n


@pytest.mark.parametrize(
    ("true", "message"),
    [
        ([0, 1], "labels_true has length 2, but labels_pred has length 3"),
        (np.array([0, np.nan, 1]), "labels_true contains NaN at row 1"),
        (["a", "b", float("nan")], "labels_true contains NaN at row 2"),
        ([0, 1, float("inf")], "labels_true contains infinity at row 2"),
        (pd.array(["a", None, "b"], "string"), "labels_true contains NaN at row 1"),
        (np.ma.masked_equal([0, 1, 2], 2), "masked entry at row 2"),
        (np.eye(3), r"must be 1D: shape is \(3, 3\)"),
        ([[0, 1], [1, 1], [2, 2]], r"must be 1D: shape is \(3, 2\)"),
        ([[0, 1], [1], [2, 2]], "must be 1D, with a hashable label"),
        ("abc", "must be a sequence"),
        (None, "must be a sequence"),
    ],
)
def test_invalid_labels_raise_value_error(true, message):
    with pytest.raises(ValueError, match=message):
        metrics.rand_score(true, [0, 1, 1])


@pytest.mark.parametrize("n_classes", [3, 1500])  # 1500 classes cause hash collisions
@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        lambda strings: np.array(strings, "S"),
        lambda strings: np.array(strings, ">U9").repeat(2)[::2],
        pd.Series,
        pd.Index,
        lambda strings: pd.Categorical(strings, [*sorted(set(strings), reverse=True), "unused"]),
    ],
)
def test_encoding_of_long_string_vectors_matches_numpy_unique(convert, n_classes):
    rng = np.random.default_rng(0)
    strings = rng.choice(rng.integers(10**8, size=n_classes).astype(str), 3000).tolist()
    actual = encode_labels(convert(strings))
    expected = np.unique_all(strings)
    assert actual.classes.astype(str).tolist() == expected.values.tolist()
    assert actual.codes.tolist() == expected.inverse_indices.tolist()
    assert actual.sizes.tolist() == expected.counts.tolist()


@pytest.mark.parametrize("dtype", ["str", "string", "category", "Int64"])
def test_missing_value_error_reports_row_in_long_series(dtype):
    labels = pd.Series([1, 2] * 400 + [None, 1], dtype=object).astype(dtype)
    with pytest.raises(ValueError, match="labels_true contains NaN at row 800"):
        metrics.rand_score(labels, np.zeros(802))


def test_list_of_array_scalars_is_compared_by_value(xp):
    labels = xp.asarray([0, 0, 1, 1])
    assert metrics.pair_counts([labels[i] for i in range(4)], [5, 5, 5, 7]) == (1, 2, 1, 2)
