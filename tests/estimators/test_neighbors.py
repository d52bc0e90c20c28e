"""`find_nearest_centers` and `find_nearest_samples`."""

import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import oracle
from xpmeans import KMeans, MiniBatchKMeans
from xpmeans._kmeans import neighbors
from xpmeans._validation.sources import stores


def assert_neighbors(result, matrix, *, is_order_exact=True, rtol=1e-9):
    """Compare with a stable sort of each row of `matrix`. Unless `is_order_exact`, near ties may be in any order."""
    distances, indices = oracle.to_float64(result[0]), oracle.to_float64(result[1]).astype(int)
    expected = np.argsort(matrix, axis=1, stable=True)[:, : indices.shape[1]]
    assert (np.diff(np.sort(indices, axis=1), axis=1) > 0).all()
    if is_order_exact:
        assert_array_equal(indices, expected)
    assert_allclose(np.take_along_axis(matrix, indices, 1), np.take_along_axis(matrix, expected, 1), rtol, rtol / 100)
    assert_allclose(distances, np.take_along_axis(matrix, expected, 1), rtol, rtol / 100)


def assert_both_queries(model, X, matrix, n_neighbors, **options):
    result = model.find_nearest_centers(X, n_neighbors)
    assert_neighbors(result, matrix, **options)
    assert_array_equal(oracle.to_float64(result[1])[:, 0], oracle.to_float64(model.predict(X)))
    assert_neighbors(model.find_nearest_samples(X, n_neighbors), matrix.T, **options)


@given(
    kind=st.sampled_from(list(oracle.HARD_DATA_GENERATORS)),
    n_samples=st.integers(140, 700),
    n_features=st.sampled_from([1, 3, 17, 70]),
    n_clusters=st.sampled_from([1, 5, 13, 150, 1100]),
    n_neighbors=st.sampled_from([1, 2, 8, 9, 40, 140]),
)
def test_neighbors_equal_brute_force(kind, n_samples, n_features, n_clusters, n_neighbors):
    rows = oracle.make_hard_data(kind, n_samples + n_clusters, n_features)
    X, centers = rows[:n_samples], rows[n_samples:]
    matrix = np.sqrt(oracle.compute_sq_distances(X, centers))
    assert_both_queries(KMeans.from_centers(centers), X, matrix, min(n_neighbors, n_clusters))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_every_backend_finds_the_neighbors(xp, metric):
    rows = oracle.make_hard_data("ties", 48, 3) * 0.5
    X, centers = rows[:12], rows[12:] + np.eye(3)[0]
    X[4] = 0
    model = KMeans.from_centers(centers, metric=metric)
    matrix = oracle.compute_distances(X, centers, metric)
    options = {"is_order_exact": metric != "cosine", "rtol": 1e-9 if xp.has_float64 else 1e-5}
    device_rows = xp.asarray(X)
    results = model.find_nearest_centers(device_rows, 3), model.find_nearest_samples(device_rows, 12)
    assert_neighbors(results[0], matrix, **options)
    assert_neighbors(results[1], matrix.T, **options)
    assert {type(array) for result in results for array in result} == {type(device_rows)}


@pytest.mark.parametrize("n_neighbors", [1, 4])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_rows(metric, n_neighbors):
    X = sparse.random_array((300, 500), density=0.006, format="csr", rng=0)  # some rows are zero
    centers = sparse.random_array((20, 500), density=0.05, rng=1).toarray()
    matrix = oracle.compute_distances(X.toarray(), centers, metric)
    assert_both_queries(KMeans.from_centers(centers, metric=metric), X, matrix, n_neighbors, is_order_exact=False)


def test_sparse_rows_on_a_gpu(gpu):
    X = sparse.random_array((9, 100), density=0.05, format="csr", rng=0)
    centers = np.random.default_rng(0).random((3, 100))
    model = KMeans.from_centers(centers, device="cuda")
    assert_neighbors(model.find_nearest_centers(X, 2), oracle.compute_distances(X.toarray(), centers))


def test_a_zero_row_is_at_cosine_distance_one():
    X = np.tile([[0.0, 0], [-1, 0], [1, 5], [0, 0]], (400, 1))  # row 2 is at 0.8, beyond a Euclidean zero row
    model = KMeans.from_centers([[1.0, 0], [0, -1]], metric="cosine")
    distances, indices = model.find_nearest_samples(X, 2)
    assert indices[0].tolist() == [2, 6]
    assert_allclose(model.find_nearest_samples(X[[1, 0]], 2)[0][0], [1, 2])
    distances, indices = model.find_nearest_centers(X, 2)
    assert (distances[0].tolist(), indices[0].tolist()) == ([1, 1], [0, 1])


@pytest.mark.parametrize("n_neighbors", [1, 3])
def test_missing_values_are_omitted(n_neighbors):
    X = oracle.make_hard_data("noise", 60, 4)
    model = KMeans.from_centers(X[:7] + 1, nan_policy="omit")
    X[::3, 1] = X[0] = np.nan
    matrix = np.sqrt(np.nansum((X[1:, None] - model.cluster_centers_) ** 2, axis=2))
    distances, indices = model.find_nearest_centers(X, n_neighbors)
    assert_neighbors((distances[1:], indices[1:]), matrix)
    assert np.isnan(distances[0]).all()
    assert (indices[0] == -1).all()
    distances, indices = model.find_nearest_samples(X, n_neighbors)
    assert_neighbors((distances, indices - 1), matrix.T)
    with pytest.raises(
        ValueError, match="n_neighbors=60 is greater than the number of rows in X that have a value, 59"
    ):
        model.find_nearest_samples(X, 60)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_squares_may_be_out_of_range(scale):
    X = oracle.make_hard_data("noise", 200, 5)
    distances, indices = KMeans.from_centers(X[:30] * scale).find_nearest_centers(X * scale, 3)
    assert_neighbors((distances / scale, indices), oracle.compute_distances(X, X[:30]))


@pytest.mark.parametrize("center_dtype", [np.float32, np.float64])
def test_distances_are_those_of_transform(center_dtype):
    X = oracle.make_hard_data("noise", 400, 6).astype(np.float32)
    model = MiniBatchKMeans.from_centers(X[:20].astype(center_dtype))
    distances, indices = model.find_nearest_centers(X, 5)
    assert (distances.dtype, indices.dtype) == (model.transform(X).dtype, np.int32)
    assert_allclose(distances, np.sort(model.transform(X), axis=1)[:, :5], rtol=2e-7)


@pytest.mark.parametrize("metric", ["euclidean", "minkowski"])
def test_stores_dask_and_resources_give_identical_results(metric, monkeypatch):
    monkeypatch.setattr(stores, "TARGET_BLOCK_BYTES", 1)
    monkeypatch.setattr(neighbors, "MAX_PARTIAL_RESULTS", 2)
    X = oracle.make_hard_data("duplicates", 903, 4)
    model = KMeans.from_centers(X[:20], metric=metric, p=3)
    expected = *model.find_nearest_centers(X, 5), *model.find_nearest_samples(X, 5)
    assert_neighbors(expected[2:], oracle.compute_distances(X[:20], X, metric, 3))
    model.set_params(n_threads=1, working_memory=1)
    for source in X, zarr.array(X, chunks=(300, 4)), da.from_array(X, chunks=(300, 2)):
        actual = *model.find_nearest_centers(source, 5), *model.find_nearest_samples(source, 5)
        for actual_array, expected_array in zip(actual, expected, strict=True):
            assert_array_equal(np.asarray(actual_array), expected_array, strict=True)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_no_distance_matrix_is_held(metric):
    X = oracle.make_hard_data("noise", 6000, 4)
    model = KMeans.from_centers(X[:2000], metric=metric, working_memory="8MB")
    assert oracle.measure_peak_bytes(lambda: (model.find_nearest_centers(X, 3), model.find_nearest_samples(X, 3))) < 8e6


@pytest.mark.parametrize(
    ("method", "n_neighbors", "message"),
    [
        ("find_nearest_centers", 4, "n_neighbors=4 is greater than the number of centers, 3"),
        ("find_nearest_samples", 3, "n_neighbors=3 is greater than the number of rows in X, 2"),
        ("find_nearest_centers", 0, "n_neighbors must be an integer of at least 1, not 0"),
        ("find_nearest_samples", 1.5, "n_neighbors must be an integer of at least 1, not 1.5"),
    ],
)
def test_invalid_n_neighbors_raises(method, n_neighbors, message):
    with pytest.raises(ValueError, match=message):
        getattr(KMeans.from_centers(np.eye(3)), method)(np.ones((2, 3)), n_neighbors)


@pytest.mark.parametrize("n_neighbors", [1, 3, 140])
def test_invalid_values_raise_with_their_position(n_neighbors):
    X = oracle.make_hard_data("noise", 300, 4)
    model = KMeans.from_centers(X[:150])
    X[211, 2] = np.nan
    for find in model.find_nearest_centers, model.find_nearest_samples:
        with pytest.raises(ValueError, match="row 211, column 2"):
            find(X, n_neighbors)
