"""Plots of rows with NaN, and of the label -1."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_blobs
from sklearn.metrics import silhouette_score

from xpmeans import KMeans, plot

COMPLETE_ROWS = make_blobs(300, 6, centers=3, random_state=0)[0]
ROWS = np.where(np.random.default_rng(0).random(COMPLETE_ROWS.shape) < 0.2, np.nan, COMPLETE_ROWS)
ROWS[7] = np.nan


@pytest.fixture
def model():
    yield KMeans(3, nan_policy="omit", random_state=0).fit(ROWS)
    plt.close("all")


def test_scatter_on_columns_draws_exactly_the_rows_that_have_both(model):
    ax = plot.scatter(ROWS, model.labels_, columns=[0, 1])
    is_drawn = ~np.isnan(ROWS[:, :2]).any(axis=1)
    points, centers = (np.asarray(collection.get_offsets()) for collection in ax.collections)
    assert_allclose(np.sort(points, axis=0), np.sort(ROWS[is_drawn, :2], axis=0))
    assert_allclose(centers, [ROWS[is_drawn & (model.labels_ == label), :2].mean(axis=0) for label in range(3)])


def test_principal_components_resemble_those_of_the_complete_rows(model):
    actual, expected = (np.asarray(plot.scatter(X, model).collections[0].get_offsets()) for X in (ROWS, COMPLETE_ROWS))
    assert len(actual) == len(ROWS) - 1
    assert_allclose(actual.std(axis=0), expected.std(axis=0), rtol=0.03)


def test_mean_silhouette_is_close_to_that_of_the_complete_rows(model):
    ax = plot.silhouette(ROWS, model)
    expected = silhouette_score(np.delete(COMPLETE_ROWS, 7, axis=0), np.delete(model.labels_, 7))
    assert ax.lines[-1].get_xdata()[0] == pytest.approx(expected, abs=0.02)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["0", "1", "2"]


@pytest.mark.parametrize("draw", [plot.scatter, plot.silhouette])
def test_rows_without_any_value_raise_value_error(draw):
    with pytest.raises(ValueError, match="no row to draw"):
        draw(np.full((4, 3), np.nan), [0, 0, 1, 1])
