"""`cluster`: column selection, numerical results, prediction and saved models."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import preprocessing
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

import xpmeans
from xpmeans import tables
from xpmeans._kmeans.parameters import KMeansParameters
from xpmeans.tables._fitting import SUPPORTED_OPTIONS, EstimatorOptions

N_ROWS = 90
X, TRUE_LABELS = make_blobs(N_ROWS, centers=[[0, 0], [10, 0], [0, 10]], random_state=0)
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"age": X[:, 0] + 40, "income": 1000 * X[:, 1], "town": np.array(["Aa", "Bb", "Cc"])[TRUE_LABELS]})
VERSION_1_MODEL = Path(__file__).parents[1] / "data" / "model_version_1.xpm"
SCALERS = {
    "standard": preprocessing.scale,
    "minmax": preprocessing.minmax_scale,
    "robust": preprocessing.robust_scale,
    None: np.asarray,
}


@pytest.mark.parametrize("scale", SCALERS)
def test_matches_kmeans_on_scaled_features_with_centers_in_original_units(scale):
    result = xpmeans.cluster(TABLE, 3, scale=scale)
    features = TABLE[["age", "income"]]
    model = xpmeans.KMeans(3, random_state=0).fit(SCALERS[scale](features))
    np.testing.assert_array_equal(result.labels, model.labels_)
    assert result.inertia == pytest.approx(model.inertia_)
    np.testing.assert_allclose(result.centers, features.groupby(result.labels).mean())
    assert result.sizes == np.bincount(result.labels).tolist()


def test_config_defaults_match_kmeans_defaults():
    other_defaults = {"n_clusters": 8, "copy_x": True, "fixed_centers": None}
    assert KMeansParameters()._asdict() | other_defaults == xpmeans.KMeans().get_params()


def test_estimator_options_type_lists_every_supported_option():
    assert EstimatorOptions.__optional_keys__ | {"random_state", "verbose"} == SUPPORTED_OPTIONS


@pytest.mark.parametrize(
    ("table", "expected_type"),
    [
        (X, pd.DataFrame),
        (TABLE, pd.DataFrame),
        (pl.DataFrame(X), pl.DataFrame),
        (pl.LazyFrame(X), pl.DataFrame),
        (pl.Series("x", X[:, 0]), pl.DataFrame),
        (pa.table(TABLE), pa.Table),
        (pa.record_batch(TABLE), pa.Table),
    ],
    ids=["array", "pandas", "polars", "polars lazy", "polars series", "arrow table", "arrow record batch"],
)
def test_result_frames_use_the_input_library(table, expected_type):
    result = xpmeans.cluster(table, 3)
    assert type(result.centers) is type(result.profile) is expected_type


@pytest.mark.parametrize("factor", [1e-200, 1e200])
def test_result_is_invariant_to_extreme_scale_factors(factor):
    expected = xpmeans.cluster(X, 3)
    result = xpmeans.cluster(X * factor, 3)
    np.testing.assert_array_equal(result.labels, expected.labels)
    np.testing.assert_allclose(result.centers / factor, expected.centers)


def test_auto_k_selects_k_and_reports_missing_cluster_structure():
    result = xpmeans.cluster(TABLE)
    assert result.k == result.choice.best_k == 3
    uniform_result = xpmeans.cluster(np.random.default_rng(1).uniform(size=(30, 2)))
    assert 2 <= uniform_result.k <= 8
    assert "no cluster structure" in " ".join(uniform_result.notes)
    assert xpmeans.cluster([[1], [1], [5], [5], [5], [5]]).sizes == [4, 2]


def test_auto_k_sweeps_a_sample_and_fits_all_rows(monkeypatch):
    monkeypatch.setattr("xpmeans.tables._fitting.SWEEP_SAMPLE_ROWS", 1024)
    X_large = make_blobs(3000, centers=[[0, 0], [10, 0], [0, 10]], random_state=0)[0]
    result = xpmeans.cluster(X_large)
    np.testing.assert_array_equal(result.labels, xpmeans.cluster(X_large, 3).labels)
    assert "on a sample of 1,024 rows" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("CustomerID", RNG.permutation(10**5)[:N_ROWS], "identifiers"),
        ("store_id", TRUE_LABELS + 7, "identifiers"),
        ("account", [f"{account:06}" for account in RNG.integers(9999, size=N_ROWS)], "identifiers"),
        ("card", RNG.integers(10**15, 10**16, N_ROWS), "identifiers"),
        ("x", RNG.permutation(N_ROWS) + 1, "row numbers"),
        ("排名", np.arange(N_ROWS) // 2 * 2 + 1, "row numbers"),
        ("remark", [f"a remark {row}" for row in range(N_ROWS)], "free text"),
        ("fee", 0.1, "same value"),
        ("blank", None, "no values"),
        ("when", "3 Jan 2020", "dates"),
        ("Order date", RNG.integers(44_000, 45_000, N_ROWS), "dates"),
        ("cluster", TRUE_LABELS, "previous clustering"),
    ],
)
def test_non_measurement_column_is_excluded_with_a_note(name, values, reason):
    result = xpmeans.cluster(TABLE.assign(**{name: values}), 3)
    assert result.columns == ["age", "income"]
    assert any(repr(name) in note and reason in note for note in result.notes)


@pytest.mark.parametrize("name", ["amount paid", "minutes_on_phone", "Number of visits", "NO", "lines of code"])
def test_measurement_with_identifier_like_name_is_a_feature(name):
    assert name in xpmeans.cluster(TABLE.assign(**{name: np.arange(N_ROWS) ** 2 * 37 % 4999}), 3).columns


def test_columns_are_selected_by_name_or_position():
    assert xpmeans.cluster(TABLE, 3, columns="INCOME, age").columns == ["income", "age"]
    assert xpmeans.cluster(TABLE, 3, columns=[1]).columns == xpmeans.cluster(TABLE, 3, exclude="age").columns
    assert xpmeans.cluster(pd.DataFrame(X), 3).columns == [0, 1]


def test_missing_value_code_shared_by_features_is_missing_by_default():
    table = pd.DataFrame(np.column_stack([X, X @ [1, 2]]) + 30, columns=["a", "b", "c"])
    for offset, name in enumerate(table):
        table.loc[[offset, offset + 10], name] = -200
    result = xpmeans.cluster(table, 3)
    np.testing.assert_allclose(result.centers, table.replace(-200, np.nan).groupby(result.labels).mean())
    np.testing.assert_array_equal(result.predict(table), result.labels)
    assert "Treated -200 as missing." in result.notes
    for literal in (
        xpmeans.cluster(table, 3, missing="NA"),
        xpmeans.cluster(table.assign(balance=np.linspace(-300, 300, N_ROWS) ** 3), 3),
        xpmeans.cluster(table.replace(-200, -1), 3),
    ):
        assert "looks like a missing-value code" in " ".join(literal.notes)


def test_missing_value_codes_are_detected_and_omitted_from_centers():
    table = TABLE.copy()
    table.loc[[3, 4], "age"] = -999
    table.loc[[4, 9], "income"] = np.nan
    assert "-999 looks like a missing-value code" in " ".join(xpmeans.cluster(table, 3).notes)
    assert "looks like a missing-value code" not in " ".join(xpmeans.cluster(TABLE, 3).notes)
    result = xpmeans.cluster(table, 3, missing=[-999])
    assert np.flatnonzero(result.labels < 0).tolist() == [4]
    expected_centers = table[result.columns].replace(-999, np.nan).groupby(result.labels).mean()
    np.testing.assert_allclose(result.centers, expected_centers.loc[0:])
    np.testing.assert_array_equal(result.predict(table), result.labels)


def test_profile_includes_non_feature_columns():
    result = xpmeans.cluster(TABLE, 3, columns=["age", "income"])
    profile = result.profile.set_index(["column", "cluster"]).sort_index()
    towns = profile.loc["town"]
    ages = TABLE["age"]
    assert towns["category"].tolist() == TABLE["town"].groupby(result.labels).first().tolist()
    assert (towns["value"] == 1).all()
    assert not towns["used"].any()
    expected_effects = (ages.groupby(result.labels).mean() - ages.mean()) / ages.std(ddof=0)
    np.testing.assert_allclose(profile.loc["age", "effect"], expected_effects)


def test_categorical_features_use_mixed_kmeans():
    assert adjusted_rand_score(TRUE_LABELS, xpmeans.cluster(TABLE[["town"]]).labels) == 1
    table = TABLE.assign(town=[" aa ", *TABLE["town"][1:]], zone=TRUE_LABELS * 10)
    result = xpmeans.cluster(table, 3, columns=["age", "town", "zone"], categorical=["zone"])
    assert sorted(result.centers["town"]) == ["Aa", "Bb", "Cc"]
    assert sorted(result.centers["zone"]) == ["0", "10", "20"]
    with pytest.warns(UserWarning, match="category new to the model"):
        result.predict(table.assign(town="Dd"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 91}, "has 90 rows"),
        ({"k": 4, "columns": ["town"]}, "only 3 distinct"),
        ({"k": 2.5}, "k must be"),
        ({"columns": ["incom"]}, "Did you mean 'income'"),
        ({"scale": "log"}, "scale must be"),
        ({"columns": ["town"], "metric": "cosine"}, "cosine is not supported"),
    ],
)
def test_invalid_option_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        xpmeans.cluster(TABLE, **options)


def test_missing_extra_raises_import_error_on_call(monkeypatch):
    monkeypatch.delitem(vars(tables), "cluster", raising=False)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    cluster = xpmeans.cluster
    with pytest.raises(ImportError, match=r"xpmeans\[tables\]"):
        cluster(TABLE)


def test_repr_and_html_escape_column_names(tmp_path):
    result = xpmeans.cluster(TABLE.rename(columns={"age": "<b>\x1b[2J年龄"}), 3)
    assert repr(result).startswith("3 clusters of 90 rows")
    assert "\x1b" not in repr(result)
    result.report(tmp_path / "page.html")
    for html in result._repr_html_(), (tmp_path / "page.html").read_text(encoding="utf-8"):
        assert "&lt;b&gt;" in html
        assert "年龄" in html


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metric": "cosine"},
        {"metric": "manhattan", "scale": "robust"},
        {"columns": ["town", "age"]},
        {"columns": ["town", "age"], "categorical_metric": "overlap", "p": 1},
    ],
    ids=str,
)
def test_loaded_model_predicts_the_fitted_labels(tmp_path, options):
    result = xpmeans.cluster(TABLE, 5, **options)
    result.save(tmp_path / "model.xpm")
    model = xpmeans.load(tmp_path / "model.xpm")
    TABLE.iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    for table in TABLE, tmp_path / "new.csv", TABLE.to_numpy():
        np.testing.assert_array_equal(model.predict(table), result.labels)
    pd.testing.assert_frame_equal(model.centers, result.centers)


def test_predict_reports_incompatible_input(tmp_path):
    result = xpmeans.cluster(TABLE, 3)
    with pytest.raises(ValueError, match="needs 'income'"):
        result.predict(TABLE[["age"]])
    with pytest.warns(UserWarning, match="'old' in row 1"):
        result.predict({"age": ["40", "old"], "income": [1, 2]})
    (tmp_path / "new.csv").write_text("who,age,income\na,40,1\nb,50,2\nc,45,0\nMean,45,1\n")
    with pytest.warns(UserWarning, match="Skipped row 5"):
        result.predict(tmp_path / "new.csv")
    with pytest.raises(ValueError, match="are fractions, but the model's were in '%'"):
        xpmeans.cluster({"share": ["5%", "60%", "70%"]}, 2).predict({"share": [0.6]})


def test_predict_uses_the_fitted_decimal_separator(tmp_path):
    (path := tmp_path / "a.tsv").write_text("a\tb\n1.100\t1\n1.300\t1\n8.000\t1\n9.000\t1\n")
    result = xpmeans.cluster(path, 2, decimal=",")
    assert result.predict(path).tolist() == result.labels.tolist() == [0, 0, 1, 1]


def test_version_1_model_loads():
    model = xpmeans.load(VERSION_1_MODEL)
    assert model.centers.to_dict("list") == {"size": [2.0, 21.0], "color": ["red", "blue"]}
    assert model.predict({"color": ["blue", "red", None], "size": [19, -1, -1]}).tolist() == [1, 0, -1]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:200], "truncated"),
        (lambda content: content[:5], "truncated"),
        (lambda content: b"\x80\x04K\x01.", "not a model"),
        (lambda content: content.replace(b'"version": 1', b'"version": 3'), "newer xpmeans"),
        (lambda content: json.dumps(json.loads(content) | {"vectors": [[1.0]]}).encode(), "are inconsistent"),
    ],
)
def test_invalid_model_file_raises_value_error(tmp_path, corrupt, message):
    (tmp_path / "model.xpm").write_bytes(corrupt(VERSION_1_MODEL.read_bytes()))
    with pytest.raises(ValueError, match=message):
        xpmeans.load(tmp_path / "model.xpm")


@pytest.mark.parametrize(("effort", "has_note"), [("plain", True), ("fast", False)])
def test_note_on_max_iter_is_omitted_for_the_fast_effort(effort, has_note):
    result = xpmeans.cluster(np.random.default_rng(0).random((500, 4)), k=9, effort=effort, max_iter=1)
    assert any("did not converge" in note for note in result.notes) == has_note
