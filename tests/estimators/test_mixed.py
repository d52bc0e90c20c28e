"""`MixedKMeans` on tables with numeric and categorical columns."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from xpmeans import KMeans, MixedKMeans
from xpmeans.distances import vdm


def make_table(n_towns=6):
    """Return a data frame with a numeric, a string and a boolean column, and the true group of each row."""
    rng = np.random.default_rng(0)
    groups = rng.integers(3, size=400)
    towns = np.where(rng.random(400) < 0.7, groups, rng.integers(n_towns, size=400))
    columns = {"x": rng.normal(groups, 0.5), "town": [f"镇{i}" for i in towns], "owner": rng.random(400) < groups / 3}
    return pd.DataFrame(columns), groups


def compute_costs(table, centers, groups, p, weight):
    """Return the cost of every row for every center, (n_rows, n_clusters), from the decoded centers alone."""
    total = np.abs(table["x"].to_numpy()[:, None] - centers["x"].to_numpy()) ** p
    for name in "town", "owner":
        categories = sorted(set(table[name]))
        dissimilarities = 1 - np.eye(len(categories)) if groups is None else vdm(table[name], groups, p)[1]
        codes = ([categories.index(value) for value in frame[name]] for frame in (table, centers))
        total += weight * dissimilarities[np.ix_(*codes)]
    return total


@pytest.mark.parametrize(("p", "n_towns"), [(2, 6), (1, 6), (3, 6), (2, 10**6)])
@pytest.mark.parametrize("metric", ["vdm", "overlap"])
def test_labels_and_inertia_match_decoded_centers(monkeypatch, metric, p, n_towns):
    monkeypatch.setattr("xpmeans._encoding.encoders.MAX_DENSE_WIDTH", 50)
    table, groups = make_table(n_towns)
    model = MixedKMeans(4, categorical_metric=metric, p=p, categorical_weight=0.7, tol=0, random_state=0)
    model.fit(table, groups)
    groups = groups if metric == "vdm" else None
    expected = compute_costs(table, model.cluster_centers_, groups, p, 0.7)
    assert_allclose(model.transform(table) ** p, expected, atol=1e-12)
    assert_allclose(expected[np.arange(400), model.labels_], expected.min(axis=1))
    assert model.inertia_ == pytest.approx(expected.min(axis=1).sum()) == -model.score(table)
    assert_array_equal(model.predict(table), model.labels_)
    assert (np.diff(model.history_["inertia"]) <= 1e-9).all()
    for town in table["town"].unique()[:6]:  # no other category lowers the cost of a cluster
        modified_centers = model.cluster_centers_.assign(town=town)
        modified_costs = compute_costs(table, modified_centers, groups, p, 0.7)[np.arange(400), model.labels_]
        assert (np.bincount(model.labels_, modified_costs - expected.min(axis=1)) >= -1e-9).all()


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table.astype({"town": "category", "x": "Float64", "owner": "boolean"}),
        lambda table: pl.DataFrame({name: table[name].tolist() for name in table}),
        lambda table: table.to_numpy(),
        lambda table: table.to_numpy().tolist(),
    ],
)
def test_all_table_types_give_same_fit(convert):
    table, _ = make_table()
    expected, actual = (MixedKMeans(3, random_state=0).fit(X) for X in (table, convert(table)))
    assert actual.categorical_.tolist() == [False, True, True]
    assert np.asarray(actual.cluster_centers_, object).tolist() == expected.cluster_centers_.to_numpy().tolist()
    assert hasattr(actual.cluster_centers_, "columns") == hasattr(convert(table), "columns")


@pytest.mark.parametrize("categorical", [["zip"], "zip", [-1], [False, True]])
def test_numeric_column_can_be_declared_categorical(categorical):
    table = pd.DataFrame({"x": [0.0, 0.1, 0.2, 0.1, 0.1], "zip": [1, 1, 1, 900, 2]})
    assert MixedKMeans(1, categorical=categorical).fit(table).cluster_centers_["zip"].tolist() == [1]


def test_missing_and_unseen_values_match_documentation():
    rows = [[0, "a"], [2, "a"], [None, "a"], [10, None], [12, float("nan")]]
    groups = [0, 0, 0, 1, 1]
    model = MixedKMeans(2, categorical_metric="overlap", init="random", random_state=0).fit(rows)
    assert model.cluster_centers_.tolist() == [[pytest.approx(8 / 3), "a"], [11, None]]
    assert_allclose(model.transform([[11, pd.NA], [11, "new"], [np.nan, None]])[:, 1] ** 2, [0, 1, 25], atol=1e-12)
    model.set_params(categorical_metric="vdm").fit(rows, groups)
    assert model.transform([[11, "new"]])[0, 1] ** 2 == pytest.approx(2 * 0.6**2)


def test_sample_weight_affects_center_category():
    model = MixedKMeans(1, categorical_metric="overlap").fit([["a"], ["a"], ["b"]], sample_weight=[1, 1, 5])
    assert (model.cluster_centers_.tolist(), model.inertia_) == ([["b"]], pytest.approx(2))


@pytest.mark.parametrize("y", [None, [0, 0, 1, 1, 1, 0]])
def test_zero_weight_rows_are_ignored(y):
    rows = [[0, "a"], [1, "a"], [None, "b"], [10, "b"], [11, "b"], [1e6, "b"]]
    weighted = MixedKMeans(2, random_state=0).fit(rows, y, sample_weight=[1, 1, 1, 1, 1, 0])
    filtered = MixedKMeans(2, random_state=0).fit(rows[:5], y and y[:5])
    assert_allclose(weighted.transform(rows[:5]), filtered.transform(rows[:5]))


def test_decimals_are_numeric_and_large_integer_categories_are_exact():
    columns = {"price": [Decimal(i) for i in (1, 2, 3, 100)], "id": [2**60 + 1, 2**60 + 1, 2**60, None]}
    for table in pl.DataFrame(columns), pd.DataFrame(columns, dtype=object):
        centers = MixedKMeans(2, categorical_metric="overlap", categorical=["id"]).fit(table).cluster_centers_
        assert (centers["price"].to_list(), centers["id"].to_list()) == ([2, 100], [2**60 + 1, None])
        assert MixedKMeans(1).fit(table).categorical_.tolist() == [False, False]


def test_numeric_table_matches_kmeans():
    X = np.random.default_rng(0).normal(size=(200, 3))
    assert_array_equal(
        MixedKMeans(4, random_state=0).fit(X).cluster_centers_, KMeans(4, random_state=0).fit(X).cluster_centers_
    )


@pytest.mark.parametrize(
    ("options", "X", "y", "message"),
    [
        ({"categorical": ["tonw"]}, pd.DataFrame({"town": ["a", "b"]}), None, "categorical has 'tonw'"),
        ({"categorical": []}, pd.DataFrame({"town": ["a", "b"]}), None, "Column 'town' of X is not numeric"),
        ({}, pd.DataFrame({"day": pd.to_datetime(["2020-01-01"])}), None, "Column 'day' of X has dtype"),
        ({}, [[np.inf, "a"]], None, "infinity at row 0, column 0"),
        ({}, [["a"], ["b"]], [0], "y has length 1, but X has 2 rows"),
        ({}, [["a"]] * 2000, np.arange(2000), "at most 1024 groups"),
        ({}, np.arange(5000).astype(str)[:, None], None, "has 5000 categories"),
        ({"categorical": [True]}, [[1, "a"]], None, "mask of length 1, but X has 2"),
        ({}, pd.DataFrame({"z": [1j]}), None, "Complex data"),
        ({}, pl.DataFrame({"at": [{"x": 1, "y": 2}]}), None, "Column 'at' of X has several values"),
        ({"categorical": []}, pd.DataFrame({"bin": pd.cut([1, 2], 2)}), None, "Column 'bin' of X is not numeric"),
        ({"categorical_weight": 0}, [["a"]], None, "categorical_weight must be"),
    ],
)
def test_invalid_input_error_names_cause(options, X, y, message):
    with pytest.raises(ValueError, match=message):
        MixedKMeans(1, **options).fit(X, y)


@pytest.mark.parametrize("dtype", ["str", "string", "category"])
def test_string_dtypes_with_missing_values_match_object_dtype(dtype):
    table = pd.concat([make_table()[0]] * 2, ignore_index=True).astype({"town": object})
    table.loc[::3, "town"] = None
    typed = table.astype({"town": dtype})
    expected, actual = (MixedKMeans(3, random_state=0).fit(X) for X in (table, typed))
    assert actual.cluster_centers_.equals(expected.cluster_centers_)
    assert_array_equal(actual.transform(typed[::-1]), expected.transform(table[::-1]))


@pytest.mark.parametrize(
    ("fitted_values", "new_values"),
    [
        ([10, 20], [10.0, 20.0, np.nan]),
        ([10.0, 20.0], pd.array([10, 20, None], "Int64")),
        ([False, True], [0, 1]),
        ([0, 1], pd.array([False, True, None], "boolean")),
        (pd.Categorical(["EMEA", "NA"]), ["EMEA", "NA"]),
    ],
)
def test_predict_matches_equal_categories_of_other_dtype(fitted_values, new_values):
    model = MixedKMeans(2, categorical=["code"], categorical_metric="overlap", effort="plain", random_state=0)
    model.fit(pd.DataFrame({"code": fitted_values}))
    assert model.cluster_centers_["code"].notna().all()
    assert (model.transform(pd.DataFrame({"code": new_values}))[[0, 1], model.labels_] == 0).all()


@pytest.mark.parametrize(("categorical_metric", "n_towns"), [("vdm", 6), ("overlap", 6), ("overlap", 300)])
def test_predict_uses_assigned_centers(categorical_metric, n_towns):
    table, _ = make_table(n_towns)
    model = MixedKMeans(3, categorical_metric=categorical_metric, random_state=0).fit(table)
    expected = model.transform(table)[:, ::-1]
    model.cluster_centers_ = model.cluster_centers_.iloc[::-1]
    assert_allclose(model.transform(table), expected, atol=1e-7)
    assert_array_equal(model.predict(table), expected.argmin(axis=1))
