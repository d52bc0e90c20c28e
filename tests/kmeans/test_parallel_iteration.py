"""Each parallel method of updating the cluster statistics, against the oracle and across thread counts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oracle
from xpmeans import KMeans
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.scaling import Scaling
from xpmeans._kmeans.empty_clusters import find_farthest_rows
from xpmeans._utils.parallel import ThreadPool


def create_backend(X, weights=None, n_threads=1):
    scaling = Scaling.from_max_abs(float(np.abs(X).max()), has_float64=True, rows_fit_float32=False)
    return CpuBackend(X, weights, scaling, 2**30, ThreadPool(n_threads))


@pytest.mark.parametrize(
    ("n_samples", "n_features", "n_clusters", "method"), [(70_001, 4, 24, "blocks"), (8_200, 256, 48, "in place")]
)
def test_weighted_iteration_gives_means_for_any_thread_count(n_samples, n_features, n_clusters, method):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_samples, n_features))
    weights = rng.integers(3, size=n_samples) * rng.random(n_samples)
    backend = create_backend(X)
    assert (backend.create_block_accumulator(n_clusters) is not None) == (method == "blocks")
    assert backend.cost_model.updates_stats_in_place(n_clusters) == (method == "in place")

    def fit_model(max_iter, **options):
        return KMeans(n_clusters, init=X[:n_clusters] / 8, max_iter=max_iter, tol=0, **options).fit(X, None, weights)

    previous_labels, labels = (fit_model(max_iter).labels_ for max_iter in (2, 3))
    model = fit_model(4, n_threads=1)
    assert_allclose(model.cluster_centers_, oracle.compute_cluster_means(X, labels, weights), atol=1e-12)
    assert model.history_["moved"][-1] == np.count_nonzero(labels != previous_labels)
    for options in {"n_threads": 3}, {"n_threads": 16, "algorithm": "lloyd"}, {"working_memory": "16MB"}:
        assert oracle.compute_fingerprint(fit_model(4, **options)) == oracle.compute_fingerprint(model)


@pytest.mark.parametrize("n_threads", [1, 4])
@pytest.mark.parametrize("max_count", [1, 5, 60])
def test_farthest_rows_are_the_first_of_each_distance(n_threads, max_count):
    X = np.random.default_rng(0).binomial(40, 0.3, (300_000, 1)).astype(np.float64)
    _, first_indices = np.unique(X, return_index=True)
    expected = np.sort(first_indices[X[first_indices, 0] > 0][-max_count:])
    backend = create_backend(X, n_threads=n_threads)
    assert_array_equal(find_farthest_rows(backend, np.zeros((1, 1)), np.zeros(len(X), np.int32), max_count), expected)
