"""The environment variable `XPMEANS_BACKEND`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import oracle
from xpmeans import KMeans, distances
from xpmeans._backends import dispatch


@pytest.fixture
def X():
    return np.random.default_rng(0).standard_normal((300, 6))


def test_setting_is_read_at_each_call(monkeypatch):
    monkeypatch.delenv("XPMEANS_BACKEND", raising=False)
    assert not dispatch.is_array_api_forced()
    monkeypatch.setenv("XPMEANS_BACKEND", "array_api")
    assert dispatch.is_array_api_forced()
    monkeypatch.setenv("XPMEANS_BACKEND", "auto")
    assert not dispatch.is_array_api_forced()


@pytest.mark.parametrize("setting", ["numba", "ARRAY_API", " "])
def test_invalid_setting_raises_value_error(monkeypatch, X, setting):
    monkeypatch.setenv("XPMEANS_BACKEND", setting)
    message = f"XPMEANS_BACKEND must be 'auto' or 'array_api', got {setting!r}"
    with pytest.raises(ValueError, match=message):
        KMeans(3).fit(X)
    with pytest.raises(ValueError, match=message):
        distances.pairwise_distances(X[:5])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_array_api_backend_matches_the_kernels(monkeypatch, X, convert, metric):
    models = []
    transformed = []
    for setting in "auto", "array_api":
        monkeypatch.setenv("XPMEANS_BACKEND", setting)
        models.append(KMeans(4, init=X[:4], metric=metric, tol=0).fit(convert(X)))
        transformed.append(models[-1].transform(convert(X)))
    assert_array_equal(*(model.labels_ for model in models))
    assert_allclose(*(model.cluster_centers_ for model in models))
    assert_allclose(*transformed)


def test_array_api_backend_rejects_nan(monkeypatch, X):
    monkeypatch.setenv("XPMEANS_BACKEND", "array_api")
    model = KMeans(4, random_state=0).fit(X)
    X[2, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 2, column 1"):
        model.predict(X)


def test_array_api_backend_never_imports_numba():
    program = """
        import sys, numpy as np, xpmeans
        from scipy import sparse
        from xpmeans._backends.dispatch import load_cpu_kernels
        load_cpu_kernels()
        X = np.random.default_rng(0).standard_normal((300, 6))
        for rows in X, np.asfortranarray(X), sparse.random_array((300, 400), density=0.05, format="csr", rng=0):
            for metric in "euclidean", "cosine":
                model = xpmeans.KMeans(4, metric=metric, random_state=0).fit(rows)
                assert (model.predict(rows[:3]) == model.labels_[:3]).all()
                assert model.transform(rows[:3]).shape == (3, 4)
            xpmeans.MiniBatchKMeans(4, random_state=0).fit(rows)
            xpmeans.BisectingKMeans(4, random_state=0).fit(rows)
            xpmeans.metrics.silhouette_score(rows, model.labels_)
            xpmeans.metrics.dunn_score(rows, model.labels_)
            for metric in "euclidean", "cosine", "manhattan":
                assert xpmeans.distances.pairwise_distances(rows[:9], rows[:5], metric).shape == (9, 5)
        xpmeans.KMeans(4, metric="manhattan", random_state=0).fit(X)
        print("numba" in sys.modules)
    """
    assert oracle.run_python(program, XPMEANS_BACKEND="array_api").strip() == "False"
