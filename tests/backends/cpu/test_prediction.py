"""`predict` with the packed centers that are cached between calls."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oracle
from xpmeans import KMeans
from xpmeans._backends.cpu import prediction


@pytest.fixture
def X():
    return np.random.default_rng(0).standard_normal((3000, 9))


def test_predict_reuses_the_packed_centers_until_they_are_modified_in_place(X):
    model = KMeans.from_centers(X[:20])
    model.predict(X)
    entry = prediction._last_entry
    model.predict(X[::-1].copy())
    assert prediction._last_entry is entry is not None
    model.cluster_centers_[7, 3] += 2
    assert_array_equal(model.predict(X), oracle.find_nearest_centers(X, model.cluster_centers_))
    model.cluster_centers_[7, 3] = np.nan
    with pytest.raises(ValueError, match=r"cluster_centers_ .*NaN"):
        model.predict(X)


def test_equal_centers_are_not_shared_between_metrics_or_dtypes(X):
    centers = X[:20] / np.linalg.norm(X[:20], axis=1, keepdims=True) * np.arange(1, 21)[:, None]
    euclidean, cosine = KMeans.from_centers(centers), KMeans.from_centers(centers, metric="cosine")
    cosine.cluster_centers_ = centers
    for rows in X, X.astype(np.float32):
        assert_array_equal(euclidean.predict(rows), oracle.find_nearest_centers(rows, centers))
    assert_array_equal(cosine.predict(X), (X @ centers.T / np.arange(1, 21)).argmax(axis=1))


@pytest.mark.parametrize(("n_features", "n_distinct", "n_copies"), [(9, 20, 1), (259, 40, 1), (259, 2, 20)])
def test_cosine_predict_handles_zero_extreme_and_invalid_rows(n_features, n_distinct, n_copies):
    X = np.random.default_rng(0).standard_normal((3000, n_features))
    # Copies of the centers make the int8 stage, which also computes the norms, skip most rows.
    model = KMeans.from_centers(np.tile(X[:n_distinct], (n_copies, 1)), metric="cosine")
    expected = (X @ model.cluster_centers_[:n_distinct].T).argmax(axis=1)
    X[5], X[6], X[7], expected[5] = 0, X[6] * 1e300, X[7] * 1e-300, 0
    assert_array_equal(model.predict(X), expected)
    for value, name in (np.inf, "infinity"), (np.nan, "NaN"):
        X[2500, 4] = value
        with pytest.raises(ValueError, match=f"{name} at row 2500, column 4"):
            model.predict(X)


def test_rows_far_outside_the_range_of_the_centers_get_exact_labels(X):
    model = KMeans.from_centers(X[:20])
    X[100:] *= 1e9
    assert_array_equal(model.predict(X), oracle.find_nearest_centers(X, model.cluster_centers_))


def test_concurrent_calls_with_different_models_are_independent(X):
    models = [KMeans.from_centers(X[start : start + 20]) for start in (0, 0, 20, 40)]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda model: model.predict(X), models * 8))
    for model, labels in zip(models * 8, results, strict=True):
        assert_array_equal(labels, oracle.find_nearest_centers(X, model.cluster_centers_))


def test_cache_does_not_keep_the_rows_alive(X):
    rows = X.copy()
    KMeans.from_centers(rows[:20]).predict(rows)
    reference = weakref.ref(rows)
    del rows
    gc.collect()
    assert reference() is None


def test_strided_rows_are_read_in_place_without_the_columns_between():
    table = np.random.default_rng(0).standard_normal((20_001, 14))
    table[:, 1::2] = np.nan
    X = table[::-1, ::2]
    assert_array_equal(KMeans.from_centers(X[:5]).predict(X), oracle.find_nearest_centers(X, X[:5]))


def test_neighbor_queries_see_centers_that_were_modified_in_place(X):
    model = KMeans.from_centers(X[:20])
    for _ in range(2):
        model.cluster_centers_[3] += 1
        sq_distances = oracle.compute_sq_distances(X, model.cluster_centers_)
        distances, indices = model.find_nearest_centers(X, 3)
        assert_array_equal(indices, np.argsort(sq_distances, axis=1)[:, :3])
        assert distances == pytest.approx(np.sqrt(np.sort(sq_distances, axis=1)[:, :3]))


@pytest.mark.parametrize("n_neighbors", [2, 130])
@pytest.mark.parametrize("method", ["find_nearest_centers", "find_nearest_samples"])
def test_neighbor_queries_reject_invalid_rows_without_a_prior_scan(X, method, n_neighbors):
    model = KMeans.from_centers(X[:140])
    X[2999, 8] = np.nan
    with pytest.raises(ValueError, match="NaN at row 2999, column 8"):
        getattr(model, method)(X, n_neighbors)


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("n_neighbors", [3, 8, 11])
def test_neighbors_of_long_float32_rows_are_exact_with_ties_and_far_from_the_origin(offset, n_neighbors):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((200, 259)) + offset
    # Rows are constant along the features and most centers are permutations, so their costs differ only by rounding.
    values[100:] = values[100:, :1]
    values[1:12] = [rng.permutation(values[0]) for _ in range(11)]
    X = values.astype(np.float32)
    distances, indices = KMeans.from_centers(X[:21]).find_nearest_centers(X, n_neighbors)
    reference = KMeans.from_centers(X[:21].astype(np.float64)).find_nearest_centers(X, n_neighbors)[1]
    assert_array_equal(indices, reference)
    expected = np.sqrt(np.sort(oracle.compute_sq_distances(X, X[:21]), axis=1)[:, :n_neighbors])
    assert distances == pytest.approx(expected, rel=1e-7)
