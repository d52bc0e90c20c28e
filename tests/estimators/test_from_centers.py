"""Models that are built from given centers, and their conversion to scikit-learn's class."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError

from xpmeans import KMeans, MiniBatchKMeans
from xpmeans._utils.array_api import to_numpy

X = np.random.default_rng(0).normal(size=(60, 3))
CENTERS = X[:5] * 2


@pytest.mark.parametrize(("metric", "scipy_metric"), [("euclidean",) * 2, ("cosine",) * 2, ("manhattan", "cityblock")])
def test_from_centers_predicts_the_nearest_center(metric, scipy_metric):
    model = KMeans.from_centers(CENTERS, metric=metric)
    expected = cdist(X, CENTERS, scipy_metric)
    assert_array_equal(model.predict(X), expected.argmin(axis=1))
    assert_allclose(model.transform(X), expected, atol=1e-12)
    assert (model.n_clusters, model.n_features_in_, len(model.get_feature_names_out())) == (5, 3, 5)


def test_from_centers_keeps_the_array_type(xp):
    centers = xp.asarray(CENTERS)
    fitted_centers = KMeans.from_centers(centers, metric="cosine").cluster_centers_
    assert (type(fitted_centers), fitted_centers.device) == (type(centers), centers.device)
    assert_allclose(to_numpy(fitted_centers), CENTERS / np.linalg.norm(CENTERS, axis=1, keepdims=True), rtol=1e-6)


def test_from_centers_copies_and_converts_its_input():
    centers = CENTERS.astype(np.float32)
    model = KMeans.from_centers(centers)
    centers[:] = 0
    assert_array_equal(model.cluster_centers_, CENTERS.astype(np.float32), strict=True)
    assert KMeans.from_centers(np.eye(2, dtype=np.uint8)).cluster_centers_.dtype == np.float64
    assert_array_equal(KMeans.from_centers(scipy.sparse.csr_array(CENTERS)).cluster_centers_, CENTERS)
    assert KMeans.from_centers(pd.DataFrame(CENTERS, columns=list("abc"))).feature_names_in_.tolist() == list("abc")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fitted_cosine_centers_are_not_normalized_again(dtype):
    centers = KMeans(20, metric="cosine", init=X[:20]).fit(X.astype(dtype)).cluster_centers_
    assert_array_equal(KMeans.from_centers(centers, metric="cosine").cluster_centers_, centers, strict=True)


def test_partial_fit_continues_from_given_centers():
    expected = MiniBatchKMeans(5, init=CENTERS, random_state=0).partial_fit(X)
    model = MiniBatchKMeans.from_centers(CENTERS, random_state=0).partial_fit(X)
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)


@pytest.mark.parametrize(
    ("centers", "parameters", "message"),
    [
        ([1.0, 2.0], {}, "centers must be a 2D array"),
        ([[1.0, np.nan]], {}, "centers has NaN at row 0, column 1"),
        ([[1.0], [0.0]], {"metric": "cosine"}, "Row 1 of centers is zero"),
        ([[1.0]], {"n_clusters": 2}, "n_clusters=2, but centers has 1 rows"),
        ([[1.0]], {"metric": "hamming"}, "metric must be one of"),
        ([[1.0]], {"n_threads": 0}, "n_threads must be"),
    ],
)
def test_from_centers_rejects_invalid_arguments(centers, parameters, message):
    with pytest.raises(ValueError, match=message):
        KMeans.from_centers(centers, **parameters)


@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans])
def test_as_sklearn_gives_the_same_results(estimator):
    frame = pd.DataFrame(X, columns=list("abc"))
    model = estimator(5, init=CENTERS).fit(frame)
    converted = model.as_sklearn()
    assert type(converted) is sklearn.cluster.KMeans
    assert_array_equal(converted.predict(frame), model.labels_)
    assert_allclose(converted.transform(frame), model.transform(frame), atol=1e-7)
    assert converted.score(frame) == pytest.approx(-model.inertia_)
    assert converted.feature_names_in_.tolist() == list("abc")
    assert not np.shares_memory(converted.cluster_centers_, model.cluster_centers_)


def test_as_sklearn_requires_a_fitted_euclidean_model():
    with pytest.raises(NotFittedError):
        KMeans().as_sklearn()
    for metric in "cosine", "manhattan", "minkowski":
        with pytest.raises(ValueError, match=f"this model's is {metric}"):
            KMeans.from_centers(CENTERS, metric=metric, p=3).as_sklearn()
