"""The options of the `cluster` and `choose-k` subcommands that control the preprocessing and k."""

import json

import numpy as np
import pandas as pd
import pytest

import xpmeans
from xpmeans._cli import main
from xpmeans._validation.criteria import CRITERIA

RNG = np.random.default_rng(0)
TABLES = {
    "groups": np.exp(RNG.normal(0, 0.15, (120, 2)) + np.array([[0, 0], [2, 0], [0, 2], [2, 2]]).repeat(30, axis=0)),
    "noise": RNG.lognormal(size=(120, 2)),
}


@pytest.fixture
def run_json(tmp_path, capsys):
    """Return a function that runs a subcommand on one of `TABLES`, with an outlier, a missing value and weights."""

    def run(command, table_name, *arguments):
        table = pd.DataFrame(TABLES[table_name], columns=["a", "b"]).assign(w=np.arange(120) % 3 + 1)
        table.loc[[3, 4], "a"] = 1e15, np.nan
        table.to_csv(tmp_path / "in.csv", index=False)
        assert main([command, str(tmp_path / "in.csv"), "--weights", "w", "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("table_name", TABLES)
def test_cluster_and_choose_k_agree(run_json, table_name, tmp_path):
    comparison = run_json("choose-k", table_name)
    result = xpmeans.cluster(tmp_path / "in.csv", weights="w")
    assert result.k == comparison["best_split_k"]
    assert result.choice.structured == comparison["structured"] == (table_name == "groups")
    assert comparison["best_k"] == (4 if table_name == "groups" else 1)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_every_criterion_of_choose_k_is_accepted(run_json, criterion):
    expected_k = run_json("choose-k", "groups", "-k", "3-5")["picks"].get(criterion, 4)
    assert run_json("cluster", "groups", "-k", "3-5", "--criterion", criterion)["k"] == expected_k


def test_range_and_criterion_select_k(run_json):
    comparison = run_json("choose-k", "groups", "-k", "5-7", "--criterion", "Calinski-Harabasz")
    assert comparison["ks"] == [5, 6, 7]
    expected_k = 5 + np.argmax(comparison["scores"]["calinski_harabasz"])
    assert comparison["best_k"] == expected_k
    assert run_json("cluster", "groups", "-k", "5-7", "--criterion", "calinski_harabasz")["k"] == expected_k


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ([], {}),
        (["--outliers", "5%"], {"outliers": 0.05}),
        (["--outliers", "None"], {"outliers": None}),
        (["--scale", "standard", "--nan-policy", "impute"], {"scale": "standard", "nan_policy": "impute"}),
    ],
)
def test_flags_match_parameters(run_json, arguments, options, tmp_path):
    summary = run_json("cluster", "groups", "-k", "4", *arguments)
    expected = xpmeans.cluster(tmp_path / "in.csv", 4, weights="w", **options)
    assert (summary["sizes"], summary["notes"]) == (expected.sizes, expected.notes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-k", "6-3"], "ascending range"), (["-k", "0-3"], "ascending range"), (["--outliers", "some"], "a fraction")],
)
def test_invalid_flag_value_is_a_usage_error(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["cluster", "in.csv", *arguments])
    assert message in capsys.readouterr().err
