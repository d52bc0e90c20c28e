"""Cluster names, exemplars, rules, separation and stability, compared with pandas and brute force."""

import ast
import json
import os
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs
from sklearn.metrics import silhouette_score

import xpmeans
from xpmeans._cli import main
from xpmeans._cli.worker import start_worker
from xpmeans.tables._explanations import exemplars, rules, separation, stability

QUOTED_NAMES = ["a b", "`", "a``b`", "it's", 'x"y', "@k", "class", "1st", "a\\", "含糖率 (%)", "密度", "a#b", "True", 7]
UNRESOLVABLE_NAMES = ["a\nb", "a\tb", "a\u2028b", "inf", "\N{MICRO SIGN}g"]
SPECIAL_CATEGORIES = ["it's", 'a "b"', "'\"", "`x`", "@k", "a\nb", "a\u2028b", "end\\", "' or True or '", "青绿"]


def make_shops(sizes=(60, 40, 20), cluster_std=1.0):
    X, groups = make_blobs(sizes, centers=[[0, 0, 0], [9, 0, 3], [4, 9, 9]], cluster_std=cluster_std, random_state=0)
    table = pd.DataFrame((X + 20).round(2), columns=["sales", "visits", "age"])
    return table.assign(shop=[f"Shop {index}" for index in range(len(X))]), groups


def assert_rules_match_query(result, table, weights=None, min_score=0.0):
    weights = np.ones(len(table)) if weights is None else np.asarray(weights)
    assert result.rules["cluster"].tolist() == list(range(result.k))
    for cluster, rule, precision, recall in result.rules.itertuples(index=False):
        is_match = table.index.isin(table.query(rule).index)
        is_member = result.labels == cluster
        hits = weights[is_match & is_member].sum()
        assert_allclose([precision, recall], [hits / weights[is_match].sum(), hits / weights[is_member].sum()])
        assert min(precision, recall) >= min_score
        tree = ast.parse(re.sub(r"`(``|[^`])*`(?= [<>=!in]|\.)", "x", rule).replace("@Timestamp", "x"))
        assert (
            sum(
                isinstance(node, ast.Compare) or getattr(node, "attr", "") in ("isna", "notna")
                for node in ast.walk(tree)
            )
            <= 3
        )


def test_rules_use_round_thresholds_and_only_necessary_conditions():
    table = pd.DataFrame({"spend": [103.7, 151.2, 488.1, 512.9, 1290.4, 1333.3] * 5, "noise": np.arange(30) % 5 / 1e3})
    result = xpmeans.cluster(table, k=3, scale=None)
    assert set(result.rules["rule"]) == {"spend <= 300", "spend > 300 and spend <= 1000", "spend > 1000"}


@pytest.mark.parametrize("name", QUOTED_NAMES, ids=ascii)
def test_rule_quotes_any_column_name(name):
    table = pd.DataFrame({name: [0.1, 0.2, 0.3, 5.1, 5.2], "other": [1.0, 1.1, 1.0, 1.1, 1.0]})
    assert_rules_match_query(xpmeans.cluster(table, k=2, scale=None), table, min_score=1)


def test_rules_avoid_names_that_pandas_cannot_resolve():
    values = np.array([0.1, 0.2, 0.3, 5.1, 5.2])
    table = pd.DataFrame(dict.fromkeys([*UNRESOLVABLE_NAMES, "a b!", "a_b!"], values) | {"a": [1, 2, 4.5, 4, 6.0]})
    assert_rules_match_query(xpmeans.cluster(table, k=2), table, min_score=0.5)


def test_rule_for_file_refers_to_header_with_line_break_by_its_name_in_result(tmp_path):
    table = pd.DataFrame({"annual\nspend": [0.1, 0.2, 0.3, 5.1, 5.2]})
    table.to_csv(tmp_path / "table.csv", index=False)
    result = xpmeans.cluster(tmp_path / "table.csv", k=2)
    assert_rules_match_query(result, table.set_axis(result.columns, axis=1), min_score=1)


@pytest.mark.parametrize(
    "categories",
    [
        SPECIAL_CATEGORIES,
        [True, False],
        pd.array([1, 2, None], "Int64"),
        [0.1, 2.5, np.nan],
        ["a", "b", None],
        pd.date_range("2020", periods=2),
    ],
    ids=["text", "bool", "nullable", "float", "missing", "timestamp"],
)
def test_rule_matches_any_category(categories):
    table = pd.DataFrame({"a `b`": pd.Series(categories).repeat(3).reset_index(drop=True), "c d": "x"})
    result = xpmeans.cluster(table, k=len(categories), categorical=list(table), categorical_metric="overlap", n_init=1)
    assert_rules_match_query(result, table, min_score=1)


def test_rules_for_file_list_merged_spellings_and_typed_codes(tmp_path):
    cities = ["Oslo", "Oslo", "oslo ", "Lima", "Lima", "Lima"] * 2
    pd.DataFrame({"city": cities, "zone": [1] * 6 + [2] * 6}).to_csv(tmp_path / "table.csv", index=False)
    result = xpmeans.cluster(tmp_path / "table.csv", k=4, categorical=["city", "zone"], categorical_metric="overlap")
    assert_rules_match_query(result, pd.read_csv(tmp_path / "table.csv"), min_score=1)


@pytest.mark.parametrize("dtype", ["float64", "float32", "Float64"])
def test_rule_scores_count_missing_values_and_sentinels_as_written(dtype):
    table = make_shops(cluster_std=2.5)[0].drop(columns="shop").round(1)
    table = table.mask(np.random.default_rng(0).random(table.shape) < 0.25).astype(dtype)
    table.loc[::9, "visits"] = -200
    table.loc[3] = None
    result = xpmeans.cluster(table, k=3, missing=[-200])
    assert result.labels[3] == -1
    assert result.rules["rule"].str.contains("isna").any()
    assert_rules_match_query(result, table, min_score=0.4)


@pytest.mark.parametrize("values", [[1e300, 2e300, 9e300], [1e-300, 2e-300, 9e-300], 1e15 + np.array([0.25, 0.5, 3])])
def test_rule_thresholds_separate_extreme_values(values):
    table = pd.DataFrame({"x": values})
    result = xpmeans.cluster(table, k=2, columns=["x"], scale="standard")
    assert_rules_match_query(result, table, min_score=1)


def test_rules_from_sample_are_scored_on_all_weighted_rows(monkeypatch):
    monkeypatch.setattr(rules, "SAMPLE_ROWS", 90)
    monkeypatch.setattr(rules, "MAX_RANKED_COLUMNS", 1)
    table, _ = make_shops((300, 200, 12), cluster_std=2.5)
    table["count"] = np.arange(len(table)) % 4
    table.loc[5, "visits"] = 1e9
    result = xpmeans.cluster(table, k=3, weights="count")
    assert result.outliers[5]
    assert_rules_match_query(result, table, table["count"], min_score=0.3)


def test_rule_refers_to_element_of_vector_column():
    table = pd.DataFrame({"my vector": [[1.0, 0.1], [1.0, 0.2], None, [1.1, 5.1], [1.0, 5.2], [1.1, 5.3]]})
    result = xpmeans.cluster(table, k=2, scale=None)
    assert result.rules["rule"][0] == "`my vector`.str[1] > 3"
    assert_rules_match_query(result, table, min_score=1)


def test_one_cluster_has_complete_rule_and_no_separation():
    table, _ = make_shops()
    result = xpmeans.cluster(table, k=1)
    assert_rules_match_query(result, table, min_score=1)
    assert (result.stability.tolist(), result.cluster_names) == ([1], ["Near the average"])
    assert np.isnan(result.silhouette)
    assert "Separation" not in repr(result)


@pytest.mark.parametrize(
    ("options", "scipy_options"),
    [({}, {}), ({"metric": "cosine"}, {"metric": "cosine"}), ({"metric": "manhattan"}, {"metric": "cityblock"})],
)
def test_exemplars_and_silhouette_match_brute_force(options, scipy_options, monkeypatch):
    monkeypatch.setattr(exemplars, "CHUNK_VALUES", 50)
    table, _ = make_shops()
    X = table.drop(columns="shop").to_numpy()
    result = xpmeans.cluster(table, k=3, scale=None, **options)
    distances = cdist(X, result.explainer.table.fit.scaled_centers, **scipy_options)[np.arange(len(X)), result.labels]
    expected = table.assign(cluster=result.labels, distance=distances).sort_values(["cluster", "distance"])
    expected = expected.groupby("cluster").head(5)
    assert result.exemplars["row"].tolist() == expected.index.tolist()
    assert result.exemplars["name"].tolist() == expected["shop"].tolist()
    assert_allclose(result.exemplars["distance"], expected["distance"], atol=1e-12)
    assert result.silhouette == pytest.approx(silhouette_score(X, result.labels, **scipy_options))
    assert min(result.stability) > 0.9


def test_exemplars_skip_incomplete_rows_and_keep_positions():
    table, _ = make_shops()
    table.loc[:40, ["sales", "visits"]] = np.nan
    table.loc[0, "age"] = np.nan
    result = xpmeans.cluster(table, k=3)
    assert result.exemplars["row"].min() > 40
    assert_array_equal(result.labels[result.exemplars["row"]], result.exemplars["cluster"])
    assert_array_equal(table["shop"][result.exemplars["row"]], result.exemplars["name"])


def test_best_jaccard_matches_set_arithmetic():
    rng = np.random.default_rng(0)
    labels, other_labels = rng.integers(5, size=(2, 40))
    weights = rng.random(40)

    def compute_jaccard(first, second):
        return weights[first & second].sum() / weights[first | second].sum()

    expected = [max(compute_jaccard(labels == i, other_labels == j) for j in range(5)) for i in range(5)]
    assert_allclose(stability.compute_best_jaccard(labels, other_labels, weights, 6), [*expected, np.nan])


def test_stability_tells_real_cluster_from_split_noise():
    X = np.random.default_rng(0).standard_normal((240, 6))
    X[:40] += 30
    result = xpmeans.cluster(X, k=5, scale=None)
    assert result.stability[result.labels[0]] > 0.95
    assert np.delete(result.stability, result.labels[0]).max() < 0.7
    assert f"cluster {result.labels[0]} is stable" in " ".join(repr(result).split())


@pytest.mark.parametrize("options", [{}, {"min_size": 5, "max_size": 1300}])
def test_samples_cover_small_cluster_and_weight_it_by_its_size(options, monkeypatch):
    monkeypatch.setattr(stability, "MAX_SAMPLE_ROWS", 200)
    monkeypatch.setattr(separation, "MAX_SAMPLE_ROWS", 400)
    X, _ = make_blobs([1200, 800, 8], centers=[[0, 0], [6, 0], [40, 40]], random_state=0)
    result = xpmeans.cluster(X, k=3, scale=None, **options)
    assert min(result.stability) > 0.9
    assert result.silhouette == pytest.approx(silhouette_score(X, result.labels), abs=0.015)
    assert result.exemplars["name"].isna().all()


def test_cluster_names_give_main_traits_and_are_unique():
    assert xpmeans.cluster(make_shops()[0], k=3).cluster_names == [
        "Low sales and age",
        "High sales",
        "Very high visits and age",
    ]
    yearly_values = np.repeat([10.0, 20.0], [6, 4])[:, None] + np.random.default_rng(0).random((10, 6))
    assert xpmeans.cluster(yearly_values, k=2).cluster_names == ["Low in every column", "High in every column"]
    names = xpmeans.cluster(np.linspace(0, 1, 40), k=8).cluster_names
    assert len(set(names)) == 8


def test_streamed_file_gets_explanations_of_loaded_file(tmp_path):
    table, _ = make_shops((3000, 2000, 1000), cluster_std=2)
    table.loc[::7, "age"] = np.nan
    table.to_parquet(tmp_path / "shops.parquet", row_group_size=1000)
    streamed = xpmeans.cluster(tmp_path / "shops.parquet", k=3, working_memory="100KB")
    assert "streamed" in streamed.notes[0]
    pd.testing.assert_frame_equal(streamed.exemplars, xpmeans.cluster(table, k=3).exemplars, atol=1e-6)
    assert_rules_match_query(streamed, table, min_score=0.8)


def test_explanations_are_lazy_and_have_input_frame_type():
    table = pl.from_pandas(make_shops()[0])
    result = xpmeans.cluster(table, k=3, n_threads=1)
    assert not {"exemplars", "stability", "separation"} & vars(result.explainer).keys()
    assert not result.explainer._rules_by_cluster
    result.explainer.get_rules([1])  # must not change the other rules
    other = xpmeans.cluster(table, k=3, n_threads=3)
    assert result.rules.equals(other.rules)
    assert result.exemplars.equals(other.exemplars)
    assert_array_equal(result.stability, other.stability)


def test_terminal_json_and_notebook_show_same_explanations(tmp_path, capsys):
    table, _ = make_shops()
    table["shop"] += " <b>\x1b"
    table.loc[5, "visits"] = 1e9
    table.to_csv(tmp_path / "shops.csv", index=False)
    result = xpmeans.cluster(tmp_path / "shops.csv", k=3)
    assert main(["cluster", str(tmp_path / "shops.csv"), "-k", "3", "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert output["rules"] == result.rules.to_dict("records")
    assert output["exemplars"] == result.exemplars.to_dict("records")
    assert (output["cluster_names"], output["outliers"]) == (result.cluster_names, [5])
    assert (output["stability"], output["silhouette"]) == (result.stability.tolist(), result.silhouette)
    text = repr(result)
    for expected in *result.rules["rule"], *result.cluster_names, "are well separated", "every cluster is stable":
        assert expected in " ".join(text.split())  # lines wrap at the terminal's width
    assert result.exemplars["name"][0].replace("\x1b", "\\x1b") in text
    assert "<b>" not in result._repr_html_()
    assert "every cluster is stable" in result._repr_html_()


def test_displayed_names_omit_shared_parts_of_composite_key():
    result = xpmeans.cluster({"key": ["GDP,EUR,AT", "GDP,EUR,DK", "GDP,EUR,AL"], "value": [130.0, 131.0, 30.0]}, k=2)
    assert result.exemplars["name"][2] == "GDP,EUR,AL"
    assert "Typical    AL\n" in repr(result)


def test_separation_quotes_silhouette_of_choice():
    result = xpmeans.cluster(np.random.default_rng(0).random((150, 1)), k=range(2, 4))
    assert result.silhouette == result.choice.scores["silhouette"][result.choice.ks.index(result.k)] > 0.5
    assert "well separated" not in repr(result)
    assert "no gaps" in repr(result)


def test_worker_runs_calls_in_child_process_and_falls_back_if_it_fails():
    with start_worker("no_such_module") as call_function:
        assert call_function(os.getpid) == os.getpid()
    with start_worker("this") as call_function:  # it prints on import, which must not reach the pipe
        worker_pid = call_function(os.getpid)
        assert worker_pid != os.getpid()
        with pytest.raises(ValueError, match="invalid literal"):
            call_function(int, "x")
        assert call_function(len, bytes(10**6)) == 10**6
    with pytest.raises(ProcessLookupError):
        os.kill(worker_pid, 0)
