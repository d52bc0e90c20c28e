"""Plots of fitted models: their metrics, mixed tables and pipelines."""

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from sklearn.metrics import silhouette_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from xpmeans import KMeans, MixedKMeans, plot

matplotlib.use("Agg")

LABELS = np.arange(60) % 2
X = (np.random.default_rng(0).normal(size=(60, 2)) + 6 * np.eye(2)[LABELS]) * [10, 100]
TABLE = pd.DataFrame({"x": X[:, 0], "plan": np.array(["a", "b"])[LABELS], "y": X[:, 1]})


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_mean_silhouette(ax):
    return ax.lines[-1].get_xdata()[0]


def get_center_points(ax):
    return np.asarray(ax.collections[-1].get_offsets())


@pytest.mark.parametrize("options", [{"metric": "cosine"}, {"metric": "manhattan"}, {"metric": "minkowski", "p": 3}])
def test_silhouette_defaults_to_model_metric(options):
    model = KMeans(2, init=X[:2], **options).fit(X)
    assert_allclose(get_mean_silhouette(plot.silhouette(X, model)), silhouette_score(X, model.labels_, **options))
    overridden = plot.silhouette(X, model, metric="euclidean")
    assert_allclose(get_mean_silhouette(overridden), silhouette_score(X, model.labels_))


def test_scatter_scales_cosine_centers_to_their_rows():
    model = KMeans(2, init=X[:2], metric="cosine").fit(X)
    mean_norms = [[np.linalg.norm(X[model.labels_ == label], axis=1).mean()] for label in range(2)]
    assert_allclose(get_center_points(plot.scatter(X, model)), model.cluster_centers_ * mean_norms)


@pytest.mark.parametrize(
    "convert_table",
    [pd.DataFrame, lambda table: pl.DataFrame(table.to_dict("list")), lambda table: table.to_numpy().tolist()],
    ids=["pandas", "polars", "list"],
)
def test_scatter_of_mixed_model_uses_imputed_numeric_columns(convert_table):
    table = TABLE.assign(x=TABLE.x.mask(TABLE.index == 5))
    rows = convert_table(table)
    model = MixedKMeans(2, effort="plain", random_state=0).fit(rows)
    expected_centers = table[["x", "y"]].fillna(table.x.mean()).groupby(model.labels_).mean().to_numpy()
    assert_allclose(get_center_points(plot.scatter(rows, model)), expected_centers)
    assert_allclose(get_center_points(plot.scatter(rows, model, columns=[2, 0])), expected_centers[:, ::-1])
    with pytest.raises(ValueError, match="categorical"):
        plot.scatter(rows, model, columns=[0, 1])


def test_other_plots_of_mixed_model():
    model = MixedKMeans(2, categorical_metric="overlap", categorical_weight=2e4, effort="plain", random_state=0)
    model.fit(TABLE)
    embedding = np.column_stack([X, 100 * np.eye(2)[LABELS]])
    assert_allclose(get_mean_silhouette(plot.silhouette(TABLE, model)), silhouette_score(embedding, model.labels_))
    assert [text.get_text().splitlines()[0] for text in plot.radar(model).texts] == ["x", "y"]
    ax = plot.scatter(TABLE, model.labels_, columns=["x", "y"], centers=model.cluster_centers_)
    assert_allclose(get_center_points(ax), model.cluster_centers_[["x", "y"]])


def test_plots_of_pipeline():
    frame = TABLE[["x", "y"]]
    pipeline = make_pipeline(StandardScaler(), "passthrough", KMeans(2, effort="plain", random_state=0))
    with pytest.raises(ValueError, match="fit it first"):
        plot.silhouette(frame, pipeline)
    labels = pipeline.fit_predict(frame)
    assert [bar.get_width() for bar in plot.sizes(pipeline).patches] == [30, 30]
    expected_silhouette = silhouette_score(pipeline[0].transform(frame), labels)
    assert_allclose(get_mean_silhouette(plot.silhouette(frame, pipeline)), expected_silhouette)
    assert_allclose(get_center_points(plot.scatter(frame, pipeline)), frame.groupby(labels).mean())
    assert [text.get_text().splitlines()[0] for text in plot.radar(pipeline).texts] == ["x", "y"]
