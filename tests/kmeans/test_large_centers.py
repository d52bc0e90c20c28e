"""Fits whose centers are so large that statistics are updated in place, and few copies of the centers exist."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import oracle
from xpmeans import KMeans, solvers

N_CLUSTERS, N_FEATURES = 512, 256  # the smallest shape that counts as large

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_rows(n_samples, n_features=N_FEATURES):
    """Return low-rank rows, of which several iterations reassign some."""
    rng = np.random.default_rng(0)
    return (rng.normal(size=(n_samples, 3)) @ rng.normal(size=(3, n_features))).astype(np.float32)


@pytest.mark.parametrize("offset", [0, 1e5])  # far from the origin, every cluster is stale and is accumulated again
def test_in_place_statistics_give_the_weighted_means(offset):
    X = make_rows(1200).astype(np.float64) + offset
    weights = np.random.default_rng(1).integers(4, size=len(X)).astype(np.float64)
    weights[:N_CLUSTERS] += 1
    model = KMeans(N_CLUSTERS, init=X[:N_CLUSTERS], tol=0).fit(X, sample_weight=weights)
    assert model.n_iter_ > 2
    oracle.assert_exact_model(model, X, weights)
    assert_allclose(model.cluster_centers_, oracle.compute_cluster_means(X, model.labels_, weights), 1e-13, 1e-11)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_score_of_many_values_is_the_weighted_inertia(convert):
    X = make_rows(2**13)
    X[np.abs(X) < 4] = 0
    weights = np.arange(len(X)) % 3
    expected = weights @ oracle.compute_sq_distances(X, X[:3]).min(axis=1)
    assert_allclose(-KMeans.from_centers(X[:3]).score(convert(X), sample_weight=weights), expected, 1e-9)


def test_results_do_not_depend_on_threads_memory_or_algorithm():
    X = make_rows(4000).astype(np.float64)
    expected = solvers.lloyd(X, X[:N_CLUSTERS], max_iter=5, n_threads=1)
    result = solvers.yinyang(X, X[:N_CLUSTERS], max_iter=5, n_threads=3, working_memory="40MB")
    assert_array_equal(result.centers, expected.centers)
    assert result.inertia == expected.inertia


@pytest.mark.parametrize("options", [{"algorithm": "lloyd"}, {"algorithm": "hamerly", "metric": "cosine"}])
def test_fit_and_predict_hold_six_copies_of_the_centers(options):
    X = make_rows(3000)
    model = KMeans(2048, init=X[:2048], max_iter=3, working_memory="1MB", **options)
    assert oracle.measure_peak_bytes(lambda: model.fit(X).predict(X)) < 2e6 + 6 * 8 * 2048 * N_FEATURES


def test_gpu_fit_of_large_centers_matches_the_cpu(simulated_gpu, monkeypatch):
    """Any centers count as large here, because the interpreter is too slow for the real threshold."""
    for name in "accumulation", "backend":
        monkeypatch.setattr(f"xpmeans._backends.cuda.{name}.MIN_LARGE_CENTER_VALUES", 1)
    monkeypatch.setattr("xpmeans._utils.row_batches.MIN_LARGE_VALUES", 1)
    monkeypatch.setattr("xpmeans._utils.row_batches.MAX_N_BATCHES", 2)
    X = make_rows(64, 32).astype(np.float64)
    initial_centers = X[:40].copy()
    options = {"init": initial_centers, "max_iter": 2, "algorithm": "elkan"}
    model = KMeans(40, device="cuda", **options).fit(X)
    assert model.device_ == "cuda:0"
    oracle.assert_exact_model(model, X)
    assert_allclose(model.cluster_centers_, KMeans(40, device="cpu", **options).fit(X).cluster_centers_, 1e-12, 1e-12)
    assert_array_equal(initial_centers, X[:40])
