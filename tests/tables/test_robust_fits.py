"""`cluster` on skewed columns, outliers, row weights and missing values, loaded and streamed."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

import xpmeans
from xpmeans.tables._preprocessing import scan

N_ROWS = 300
FEATURES = ["spend", "visits", "tenure"]
GROUPS = np.repeat([0, 1, 2], [150, 100, 50])
OUTLIER_ROWS = [5, 77, 260]
FIT_VARIANTS = [{}, {"metric": "manhattan"}, {"metric": "cosine"}, {"columns": [*FEATURES, "plan"]}]


def make_customers():
    """Return three groups with a log-normal column, two normal ones, a category and two identifying columns."""
    noise = np.random.default_rng(0).normal(size=(3, N_ROWS))
    return pd.DataFrame(
        {
            "id": np.arange(N_ROWS) * 7 + 100,
            "spend": np.exp(4 + 1.5 * GROUPS + 0.3 * noise[0]),
            "visits": 50 + 12 * (GROUPS == 1) + noise[1],
            "tenure": 50 + 12 * (GROUPS == 2) + noise[2],
            "plan": np.array(["basic", "plus", "pro"])[GROUPS],
            "customer": [f"Firm {row}" for row in range(N_ROWS)],
        }
    )


def add_outliers(table):
    table = table.copy()
    for row, column, value in zip(OUTLIER_ROWS, ["visits", "spend", "visits"], [4e4, 9e12, -1e6], strict=True):
        table.loc[row, column] = value
    return table


def read_saved_columns(result, tmp_path):
    """Return the entries of "columns" in the saved model, by name."""
    result.save(tmp_path / "model.xpm")
    return {entry["name"]: entry for entry in json.loads((tmp_path / "model.xpm").read_text("utf-8"))["columns"]}


def test_auto_scale_matches_kmeans_on_the_documented_transform(tmp_path):
    table = make_customers()
    result = xpmeans.cluster(table, 3)
    transforms = {name: entry["transform"] for name, entry in read_saved_columns(result, tmp_path).items()}
    assert transforms["visits"] is transforms["tenure"] is None
    relative = (table["spend"] - transforms["spend"]["origin"]) / transforms["spend"]["width"]
    X = table[FEATURES].assign(spend=np.sign(relative) * np.log1p(abs(relative)))
    model = xpmeans.KMeans(3, random_state=0).fit(((X - X.mean()) / X.std(ddof=0)).to_numpy())
    assert_array_equal(result.labels, model.labels_)
    assert result.inertia == pytest.approx(model.inertia_)
    assert_allclose(result.centers, table[FEATURES].groupby(result.labels).mean())
    assert any("logarithm" in note and "'spend'" in note for note in result.notes)


@pytest.mark.parametrize(("factor", "shift"), [(1, 0), (-1, 0), (1, -1e6), (1e200, 0), (1e-200, 0)])
def test_auto_scale_separates_log_normal_groups_in_any_unit(factor, shift):
    spend = make_customers()["spend"].to_numpy() * factor + shift
    assert adjusted_rand_score(GROUPS, xpmeans.cluster({"spend": spend}, 3).labels) > 0.9
    assert adjusted_rand_score(GROUPS, xpmeans.cluster({"spend": spend}, 3, scale="standard").labels) < 0.7


def test_manhattan_centers_are_medians_in_original_units():
    table = make_customers()
    result = xpmeans.cluster(table, 3, metric="manhattan")
    assert_allclose(result.centers, table[FEATURES].groupby(result.labels).median(), rtol=0.01)


@pytest.mark.parametrize("sizes", [[850, 150], [970, 30], [940, 20, 20, 20]], ids=str)
def test_small_distant_groups_are_neither_transformed_nor_outliers(sizes):
    X, groups = make_blobs(sizes, centers=[[0, 0], [20, 20], [90, -50], [400, 30]][: len(sizes)], random_state=0)
    result = xpmeans.cluster(X, len(sizes))
    assert not result.outliers.any()
    assert result.inertia == xpmeans.cluster(X, len(sizes), scale="standard").inertia
    assert adjusted_rand_score(groups, result.labels) == 1


def test_ordinary_distributions_have_no_outliers():
    rng = np.random.default_rng(0)
    table = {
        "normal": rng.normal(size=2000),
        "log-normal": rng.lognormal(0, 2, 2000),
        "mostly zero": (rng.random(2000) < 0.08) * rng.lognormal(5, 1, 2000),
        "counts": rng.poisson(0.1, 2000),
        "rare flag": np.arange(2000) % 500 == 0,
    }
    table["rare flag"] = table["rare flag"].astype(int)
    assert not xpmeans.cluster(table, 2).outliers.any()


def test_rare_flag_does_not_become_a_cluster():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(N_ROWS, 2))).assign(complained=0)
    table.loc[::50, "complained"] = 1
    assert min(xpmeans.cluster(table, 4, scale="standard").sizes) == 6
    assert min(xpmeans.cluster(table, 4).sizes) > 40


@pytest.mark.parametrize("options", FIT_VARIANTS, ids=str)
def test_outliers_equal_deleted_rows_and_get_the_predicted_label(options, tmp_path):
    table = add_outliers(make_customers())
    table.loc[77, "plan"] = "legacy"  # a category that only an outlier has
    result = xpmeans.cluster(table, 3, **options)
    expected = xpmeans.cluster(table.drop(OUTLIER_ROWS), 3, **options)
    assert np.flatnonzero(result.outliers).tolist() == OUTLIER_ROWS
    assert_array_equal(result.labels[~result.outliers], expected.labels)
    assert result.inertia == pytest.approx(expected.inertia)
    pd.testing.assert_frame_equal(result.centers, expected.centers)
    assert result.sizes == np.bincount(result.labels).tolist()
    result.save(tmp_path / "model.xpm")
    assert_array_equal(xpmeans.load(tmp_path / "model.xpm").predict(table.drop(77)), np.delete(result.labels, 77))


def test_outliers_do_not_change_k_and_the_note_names_rows_and_columns(tmp_path):
    table = add_outliers(make_customers())
    result = xpmeans.cluster(table)
    assert result.k == 3
    (note,) = (note for note in result.notes if note.startswith("Found 3 outliers"))
    assert "row 5 ('Firm 5': 'visits' is 40000), row 77 ('Firm 77': 'spend' is 9e+12) and row 260" in note
    table.drop(columns="customer").to_csv(tmp_path / "in.csv", index=False)
    assert "row 7 ('135': 'visits' is 40000" in " ".join(xpmeans.cluster(tmp_path / "in.csv", 3).notes)
    assert "row 5 ('Firm 5'" in " ".join(xpmeans.cluster(table.set_index("customer"), 3).notes)
    assert "row 5 ('Firm 5'" in " ".join(xpmeans.cluster(pl.DataFrame(table.to_dict("list")), 3).notes)


def test_note_lists_the_most_extreme_outliers_with_the_name_of_their_merged_cell():
    table = make_customers().drop(columns="id")
    table["customer"] = table["customer"].where(table.index % 3 == 0)
    table.loc[10:19, "visits"] = 10.0 ** np.arange(4, 14)
    (note,) = (note for note in xpmeans.cluster(table, 3).notes if "10 outliers" in note)
    assert "'visits': row 12 ('Firm 12': 'visits' is 1e+06), row 13 ('Firm 12'" in note
    assert "row 19 ('Firm 18': 'visits' is 1e+13) and 2 more." in note


def test_one_row_with_a_large_weight_can_be_an_outlier():
    table = make_customers()[::5].assign(households=2000)
    table.loc[10, "tenure"] = 12_000
    assert np.flatnonzero(xpmeans.cluster(table, 3, weights="households").outliers).tolist() == [2]


def test_values_in_a_wrong_unit_are_outliers_and_not_a_group():
    table = make_customers()
    table.loc[::50, "visits"] *= 1000
    assert_array_equal(xpmeans.cluster(table, 3).outliers, table.index % 50 == 0)


def test_repeated_sentinel_in_one_column_is_an_outlier_and_not_a_group():
    table = make_customers()
    table.loc[::20, "tenure"] = -999
    assert_array_equal(xpmeans.cluster(table, 3).outliers, table["tenure"] == -999)


def test_labels_in_a_headerless_output_of_skewed_columns_are_recognized(tmp_path):
    np.savetxt(tmp_path / "in.csv", np.random.default_rng(0).lognormal(0, 2, (N_ROWS, 3)), delimiter=",")
    xpmeans.cluster(tmp_path / "in.csv", 4).write(tmp_path / "labeled.csv")
    assert len(xpmeans.cluster(tmp_path / "labeled.csv", 4).columns) == 3


@pytest.mark.parametrize("value", [1e30, -1e300, np.finfo(np.float64).max])
def test_outlier_of_any_magnitude_is_labeled(value):
    table = make_customers()[["visits", "tenure"]] / 100
    table.loc[9, "visits"] = value
    result = xpmeans.cluster(table, 3)
    assert np.flatnonzero(result.outliers).tolist() == [9]
    assert_allclose(result.centers, table.drop(9).groupby(np.delete(result.labels, 9)).mean())
    assert_array_equal(result.predict(table), result.labels)


@pytest.mark.parametrize(
    "options", [{"outliers": None}, {"outliers": 0}, {"scale": "standard"}, {"min_size": 1}], ids=str
)
def test_outliers_are_fitted_if_detection_is_off(options):
    result = xpmeans.cluster(add_outliers(make_customers()), 3, **options)
    assert not result.outliers.any()
    assert min(result.sizes) == 1


@pytest.mark.parametrize("options", [{}, {"scale": None}, {"columns": ["visits", "tenure", "plan"]}], ids=str)
def test_outlier_fraction_selects_the_isolated_rows(options):
    table = make_customers().drop(columns="spend")
    isolated_rows = [3, 120, 170, 200, 280, 299]
    # The first three are within the range of both columns.
    table.loc[isolated_rows, ["visits", "tenure"]] = [[62, 62], [57, 57], [61, 58], [30, 50], [50, 1e9], [50, 1e9]]
    table.loc[[10, 160], "visits"] = np.nan
    result = xpmeans.cluster(table, 3, outliers=0.02, **options)
    assert np.flatnonzero(result.outliers).tolist() == isolated_rows
    expected = xpmeans.cluster(table.drop(isolated_rows), 3, outliers=None, **options)
    pd.testing.assert_frame_equal(result.centers, expected.centers)


@pytest.mark.parametrize(
    "options", [*FIT_VARIANTS, {"scale": "robust"}, {"scale": "minmax"}, {"k": range(2, 6)}], ids=str
)
def test_weights_equal_repeated_rows(options):
    table = add_outliers(make_customers()).assign(count=np.arange(N_ROWS) % 4)
    table.loc[OUTLIER_ROWS, "count"] = 0 if "scale" in options else 1
    table.loc[::11, "tenure"] = np.nan
    options = {"k": 3} | options
    weighted = xpmeans.cluster(table, weights="count", **options)
    repeated = xpmeans.cluster(table.loc[table.index.repeat(table["count"])].drop(columns="count"), **options)
    assert weighted.labels.min() == 0
    assert_array_equal(weighted.labels.repeat(table["count"]), repeated.labels)
    assert weighted.inertia == pytest.approx(repeated.inertia)
    pd.testing.assert_frame_equal(weighted.centers, repeated.centers, rtol=0.01 if "metric" in options else 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "negative"}, "'negative', given as weights, has '-1' in row 4"),
        ({"weights": "incomplete"}, "has no value in row 4"),
        ({"weights": "customer"}, "has 'Firm 0' in row 0"),
        ({"weights": "zero"}, "is 0 in all 300 rows"),
        ({"weights": "vists"}, "Did you mean 'visits'"),
        ({"weights": "visits,tenure"}, "must name one column"),
        ({"weights": "visits", "columns": FEATURES}, "cannot also be listed in columns"),
        ({"weights": np.ones(N_ROWS)}, "must be the name of a column"),
        ({"outliers": 5}, "fraction below 0.5"),
        ({"outliers": True}, "outliers must be"),
        ({"outliers": 0.1, "max_size": 200}, "not supported with min_size or max_size"),
        ({"nan_policy": "drop"}, "nan_policy must be"),
        ({"k": range(4)}, "k must be"),
        ({"k": range(400, 10**12)}, "k=400 is too many clusters"),
        ({"k": 3, "criterion": "elbow"}, "k must be 'auto' or a range"),
        ({"criterion": "gap"}, "criterion must be"),
    ],
)
def test_invalid_option_raises_value_error(options, message):
    is_valid = np.arange(N_ROWS) != 4
    table = make_customers().assign(
        negative=np.where(is_valid, 1, -1), incomplete=np.where(is_valid, 1, np.nan), zero=0
    )
    with pytest.raises(ValueError, match=message):
        xpmeans.cluster(table, **options)


def test_missing_values_are_left_out_of_distances_in_fit_and_predict():
    X, groups = make_blobs(600, 8, centers=6, random_state=0)
    X[np.random.default_rng(0).random(X.shape) < 0.3] = np.nan
    result = xpmeans.cluster(X, 6)
    costs = np.nansum(((X[:, None] - result.centers.to_numpy()) / np.nanstd(X, axis=0)) ** 2, axis=2)
    assert_array_equal(result.labels, costs.argmin(axis=1))
    assert_array_equal(result.predict(X), result.labels)
    assert result.inertia == pytest.approx(costs.min(axis=1).sum())
    assert adjusted_rand_score(groups, result.labels) > 0.95
    assert adjusted_rand_score(groups, xpmeans.cluster(X, 6, nan_policy="impute").labels) < 0.9
    for options in {"metric": "manhattan"}, {"max_size": 110}:
        assert "imputed with the column mean" in " ".join(xpmeans.cluster(X, 6, **options).notes)


@pytest.mark.parametrize("options", [{}, {"outliers": 0.02}, {"metric": "manhattan"}, {"weights": "count"}], ids=str)
def test_streamed_file_matches_loaded(options, monkeypatch, tmp_path):
    monkeypatch.setattr(scan, "MAX_SAMPLE_ROWS", 500)
    table = pd.concat([make_customers()] * 3 + [add_outliers(make_customers())]).assign(count=np.arange(1200) % 4)
    table["customer"] = [f"Firm {row}" for row in range(len(table))]
    table.iloc[::9, 3] = np.nan
    table.drop(columns="id").set_index("customer").to_parquet(path := tmp_path / "in.parquet")
    loaded = xpmeans.cluster(path, 3, **options)
    streamed = xpmeans.cluster(path, 3, working_memory="40kB", **options)
    assert "was streamed" in streamed.notes[0]
    assert streamed.notes[1:] == loaded.notes
    assert streamed.outliers[[905, 977]].all()
    assert_array_equal(streamed.outliers, loaded.outliers)
    assert_array_equal(streamed.labels, loaded.labels)
    pd.testing.assert_frame_equal(streamed.centers, loaded.centers)
    assert_array_equal(streamed.predict(path, working_memory="40kB"), loaded.labels)
