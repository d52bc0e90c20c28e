"""scikit-learn's checks for every estimator, and the table of supported combinations in the docs."""

import re
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.utils.estimator_checks import check_estimator

import oracle
import xpmeans

DOCS_PAGE = (Path(__file__).parents[2] / "docs" / "family.md").read_text(encoding="utf-8")
TABLE_ROWS = re.findall(r"^\| `(\w+\(.*\))` \| (.*) \|$", DOCS_PAGE, re.MULTILINE)
X = oracle.make_blobs([20, 15, 10], 3)[0]
# For each column of the table: constructor parameters, arguments of `fit`, and the text of the error if unsupported.
TABLE_COLUMNS = [
    ({}, {"X": pd.DataFrame(X)}, ""),
    ({}, {"X": sparse.csr_array(X)}, "sparse X"),
    ({}, {"X": X, "sample_weight": np.arange(len(X))}, "sample_weight"),
    ({"min_size": 12}, {"X": X}, "Size limits"),
]


def test_docs_table_lists_every_estimator():
    assert {constructor_call.partition("(")[0] for constructor_call, _ in TABLE_ROWS} == {
        name for name in xpmeans.__all__ if "KMeans" in name
    }


@pytest.mark.parametrize(
    ("constructor_call", "cells"), TABLE_ROWS, ids=[constructor_call for constructor_call, _ in TABLE_ROWS]
)
def test_docs_table_matches_behavior(constructor_call, cells):
    model = eval(f"xpmeans.{constructor_call}", {"xpmeans": xpmeans, "centers": X[:1]})
    model.set_params(n_clusters=3, random_state=0)
    groups = {"groups": np.zeros(len(X), int)} if isinstance(model, xpmeans.MultiKMeans) else {}
    efforts = [{"effort": name} for name in ("fast", "plain", "refined")] if "effort" in model.get_params() else [{}]
    for (cell, (options, arguments, message)), effort in product(
        zip(cells.split(" | "), TABLE_COLUMNS, strict=True), efforts
    ):
        if cell == "-":
            assert not options.keys() <= model.get_params().keys()
            continue
        estimator = type(model)(**model.get_params() | options | effort)
        if cell == "yes":
            assert len(set(estimator.fit(**arguments, **groups).labels_)) == 3
            assert len(set(estimator.predict(arguments["X"], **groups))) == 3
            continue
        with pytest.raises(ValueError, match=message) as exception_info:
            estimator.fit(**arguments, **groups)
        assert re.search(
            r"metric=|Size limits|MixedKMeans|MultiKMeans", str(exception_info.value).replace(message, "", 1)
        )


@pytest.mark.parametrize(
    "constructor_call",
    [
        "KMeans(metric='cosine')",
        "KMeans(metric='manhattan')",
        "MiniBatchKMeans()",
        "BisectingKMeans()",
        "MixedKMeans()",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_sklearn_estimator_checks_pass(constructor_call):
    expected_failures = {
        f"check_sample_weight_equivalence_on_{kind}_data": "also fails in scikit-learn" for kind in ("dense", "sparse")
    }
    results = check_estimator(
        eval(f"xpmeans.{constructor_call}"), expected_failed_checks=expected_failures, on_fail=None
    )
    assert [(result["check_name"], result["exception"]) for result in results if result["status"] == "failed"] == []
    assert len(results) > 40


def test_mixed_kmeans_runs_on_gpu(simulated_gpu):
    rows = [[0, "a"], [1, "a"], [2, "b"], [50, "c"], [52, "c"]]
    model = xpmeans.MixedKMeans(2, categorical_metric="overlap", effort="plain", device="cuda", random_state=0)
    model.fit(rows)
    assert (model.device_, model.cluster_centers_.tolist()) == ("cuda:0", [[1, "a"], [51, "c"]])
