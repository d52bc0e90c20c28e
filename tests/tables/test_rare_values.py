"""`cluster` on columns with mostly one value, and the selection and reporting of outliers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

import xpmeans


def make_table():
    X, groups = make_blobs(300, centers=[[0, 0, 0], [8, 0, 8], [0, 8, 8]], random_state=0)
    return pd.DataFrame(X, columns=["a", "b", "c"]), groups


@pytest.mark.parametrize("values", [[7.5, 1.5], [40, 95, 150, 210, 900, 1200], [1] * 12 + [2] * 2], ids=len)
def test_few_nonzero_values_do_not_become_clusters(values):
    table, groups = make_table()
    table["refunds"] = np.pad(values, (0, len(table) - len(values)))
    result = xpmeans.cluster(table)
    assert adjusted_rand_score(groups, result.labels) == 1
    assert any("mostly one value have less weight" in note and "'refunds'" in note for note in result.notes)


def test_outlier_fraction_compares_directions_under_the_cosine_metric():
    X, _ = make_blobs(200, centers=[[20, 0, 0], [0, 20, 0]], random_state=0)
    X[:10] *= np.geomspace(3, 100, 10)[:, None]
    X[[50, 60]] = [[0, 0, 20], [0, 0, -20]]
    result = xpmeans.cluster(X, 2, scale=None, metric="cosine", outliers=0.01)
    assert np.flatnonzero(result.outliers).tolist() == [50, 60]


def test_too_few_fitted_rows_error_counts_outliers_and_zero_weights():
    table = {"x": [*np.linspace(1.05, 2, 12), 100], "w": [0] + [1] * 12}
    with pytest.raises(ValueError, match=r"11 rows, without 1 row of weight 0, without 1 outlier\. Pass outliers=None"):
        xpmeans.cluster(table, 12, weights="w")
    with pytest.raises(ValueError, match=r"has 1 row, without 12 rows of weight 0\.$"):
        xpmeans.cluster(table | {"w": [1] + [0] * 12}, weights="w")


@pytest.mark.parametrize(("mean", "std", "n_columns"), [(2000, 300, 1), (2000, 300, 3), (5000, 300, 3)])
def test_wide_distant_group_is_a_cluster(mean, std, n_columns):
    rng = np.random.default_rng(0)
    X = rng.normal(50, 3, (1000, 3))
    X[:30, :n_columns] = rng.normal(mean, std, (30, n_columns))
    result = xpmeans.cluster(X, 2)
    assert not result.outliers.any()
    assert result.labels.tolist() == [1] * 30 + [0] * 970


def test_summary_does_not_call_an_outlier_split_a_continuum():
    result = xpmeans.cluster({"x": [1.5] * 99 + [100]})
    assert result.sizes == [99, 1]
    assert "The clusters only separate a few outliers from the other rows (silhouette 0.99)" in " ".join(
        str(result).split()
    )
    assert "continuum" not in " ".join([str(result), *result.notes])
