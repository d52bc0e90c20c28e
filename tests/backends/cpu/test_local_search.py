"""The CPU kernels of the search for good centers, against NumPy references and across thread counts."""

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal

import oracle
from xpmeans import kmeans_plusplus
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.cpu.local_search import backend as local_search
from xpmeans._backends.scaling import Scaling
from xpmeans._utils.parallel import ThreadPool

parametrize_weighted = pytest.mark.parametrize("is_weighted", [False, True])


def create_backend(X, weights=None, n_threads=1):
    """Return a backend, and `X` in its scaled units."""
    scaling = Scaling.from_max_abs(float(np.abs(X).max()), has_float64=True, rows_fit_float32=False)
    return CpuBackend(X, weights, scaling, 2**28, ThreadPool(n_threads)), X * scaling.scale


def draw_weights(n_samples, is_weighted):
    return np.random.default_rng(1).integers(4, size=n_samples) / 4 if is_weighted else None


def split_cluster(points, weights, center, quantile, n_iter):
    """Return the child means and the child weights."""
    cdf = np.cumsum(weights * ((points - center) ** 2).sum(axis=1))
    mean = np.average(points, axis=0, weights=weights)
    labels = (points - mean) @ (points[cdf.searchsorted(quantile * cdf[-1], "right")] - mean) > 0
    for _ in range(n_iter):
        children = oracle.compute_cluster_means(points, labels.astype(int), weights)
        child_weights = np.bincount(labels, weights)
        labels = oracle.find_nearest_centers(points, children)
    return children, child_weights


@parametrize_weighted
@pytest.mark.parametrize("n_features", [1, 6, 39])
def test_splits_match_two_means_in_each_cluster(n_features, is_weighted):
    rng = np.random.default_rng(n_features)
    weights = draw_weights(3000, is_weighted)
    backend, X = create_backend(rng.standard_normal((3000, n_features)) + 1000, weights, n_threads=3)
    labels = rng.integers(9, size=3000, dtype=np.int32)
    clusters, quantiles = np.array([7, 0, 3, 8, 4]), rng.random(5)
    result = backend.local_search.split_clusters(X[:9], labels, clusters, lambda _: quantiles, 2)
    weights = np.ones(3000) if weights is None else weights
    for index, cluster in enumerate(clusters):
        rows = labels == cluster
        children, child_weights = split_cluster(X[rows], weights[rows], X[cluster], quantiles[index], 2)
        assert_allclose(result.centers[index::5], children, rtol=1e-12)
        assert_array_equal(result.weights[:, index], child_weights)
        assert_allclose(result.sq_distances[index], ((children[0] - children[1]) ** 2).sum(), rtol=1e-8)


def test_splits_do_not_depend_on_the_chunks_of_the_sort():
    rng = np.random.default_rng(0)
    X, labels = rng.standard_normal((70_001, 2)), rng.geometric(0.3, 70_001).astype(np.int32)

    def split_clusters(n_threads):
        backend, points = create_backend(X, n_threads=n_threads)
        draw_quantiles = np.random.default_rng(1).random
        return backend.local_search.split_clusters(points[:50], labels, np.arange(50), draw_quantiles, 2)

    expected = split_clusters(1)
    assert_allclose(expected.weights.sum(axis=0), np.bincount(labels, minlength=50))
    for actual_array, expected_array in zip(split_clusters(5), expected, strict=True):
        assert_array_equal(actual_array, expected_array)


def test_empty_and_constant_clusters_have_a_child_without_weight():
    backend, X = create_backend(np.repeat([[1.0, 2.0], [3.0, 5.0]], 50, axis=0))
    labels = np.repeat(np.array([0, 2], np.int32), 50)
    centers = X[[0, 0, 0]]
    result = backend.local_search.split_clusters(centers, labels, np.arange(3), np.zeros, 2)
    assert_array_equal(result.weights, [[50, 0, 50], [0, 0, 0]])
    assert_array_equal(result.centers, X[[0, 0, 50, 0, 0, 50]])


def test_split_of_a_dominant_cluster_estimates_its_children_from_a_sample():
    rng = np.random.default_rng(0)
    sides = np.arange(6000) % 2  # a strided sample would miss one side
    backend, X = create_backend(rng.standard_normal((6000, 3)) + 50 * sides[:, None] + 100)
    labels = np.concatenate([np.zeros(5000, np.int32), rng.integers(1, 40, size=1000, dtype=np.int32)])
    result = backend.local_search.split_clusters(X[:40], labels, np.arange(40), rng.random, 2)
    assert_allclose(result.weights.sum(axis=0), np.bincount(labels))
    assert_allclose(result.weights[:, 0], 2500, rtol=0.15)
    assert_allclose(np.sort(result.centers[::40], axis=0), oracle.compute_cluster_means(X, sides), rtol=0.01)


@pytest.mark.parametrize("kind", oracle.HARD_DATA_GENERATORS)
@pytest.mark.parametrize("shape", [(67, 1), (33, 5), (301, 70)], ids=str)
def test_center_neighbors_are_the_nearest_other_centers(kind, shape):
    backend, centers = create_backend(oracle.make_hard_data(kind, *shape).astype(np.float64), n_threads=3)
    neighbors, sq_dist = backend.local_search.find_center_neighbors(centers)
    expected = oracle.compute_sq_distances(centers, centers)
    np.fill_diagonal(expected, np.inf)
    assert_allclose(sq_dist, expected.min(axis=1), rtol=1e-12)
    assert_allclose(sq_dist, expected[np.arange(len(centers)), neighbors], rtol=1e-12)


@parametrize_weighted
@pytest.mark.parametrize("n_local_trials", [1, 3])
def test_seeding_kernel_selects_the_same_rows_as_the_loop(monkeypatch, n_local_trials, is_weighted):
    X = np.random.default_rng(0).standard_normal((701, 5))
    options = {"sample_weight": draw_weights(701, is_weighted), "n_local_trials": n_local_trials, "random_state": 0}
    indices = kmeans_plusplus(X, 25, **options)[1]
    monkeypatch.setattr(local_search, "MAX_SEEDING_WORK", 0)
    assert_array_equal(indices, kmeans_plusplus(X, 25, **options)[1])


@parametrize_weighted
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_medium_seeding_matches_scikit_learn(dtype, is_weighted):
    X = np.random.default_rng(0).standard_normal((8000, 5), dtype)
    options = {"sample_weight": draw_weights(8000, is_weighted), "random_state": 0}
    expected = sklearn.cluster.kmeans_plusplus(X.astype(np.float64), 9, **options)[1]
    assert_array_equal(kmeans_plusplus(X, 9, **options)[1], expected)


def test_medium_float32_seeding_finds_rows_that_a_shift_would_merge():
    X = np.full((8000, 1), 1e6, np.float32)
    X[1:4, 0] = 1e-3, 2e-3, 3e-3
    assert len(np.unique(kmeans_plusplus(X, 4, random_state=0)[0])) == 4


def test_medium_float64_seeding_finds_groups_that_float32_would_merge():
    X = np.random.default_rng(0).standard_normal((8000, 1)) * 1e-6
    X[1:301, 0] += 1e12 + np.arange(300) % 3
    assert_array_equal(np.sort(kmeans_plusplus(X, 4, random_state=0)[0].round().ravel()), [0, 1e12, 1e12 + 1, 1e12 + 2])


def test_seeding_kernel_stops_after_the_distinct_rows_of_positive_weight():
    backend, X = create_backend(np.arange(400.0).reshape(-1, 1) % 8, np.arange(400.0) % 2)
    seeds = backend.local_search.select_seeds(np.random.default_rng(0).random((7, 2)))
    assert_array_equal(np.sort(X[seeds], axis=0), X[1:8:2])


@parametrize_weighted
def test_speculative_swap_trials_give_the_serial_result(is_weighted):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((4000, 3)) + 20 * rng.integers(3, size=(4000, 3))
    trials = rng.integers(27, size=40), rng.integers(4000, size=40)
    labels = np.arange(4000, dtype=np.int32) % 27

    def run_trials(n_threads, n_trials):
        backend = create_backend(X, draw_weights(4000, is_weighted), n_threads)[0]
        return backend.local_search.run_swap_trials(labels, 27, *(indices[:n_trials] for indices in trials))

    expected = run_trials(1, 40)
    assert expected.row_costs.sum() < run_trials(1, 0).row_costs.sum()
    for n_threads in 2, 7:
        for actual_array, expected_array in zip(run_trials(n_threads, 40), expected, strict=True):
            assert_array_equal(actual_array, expected_array)
