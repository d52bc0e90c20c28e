"""Many small fits on subsets of one backend's rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oracle
from xpmeans._backends.metric import METRICS
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.multi.subproblems import fit_subproblems
from xpmeans._validation.parameters import Resources


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("backend_name", ["auto", "array_api"])
def test_each_problem_has_its_own_cluster_count(monkeypatch, backend_name, metric):
    monkeypatch.setenv("XPMEANS_BACKEND", backend_name)
    X = np.random.default_rng(0).normal(size=(120, 3))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    weights = np.linspace(0.1, 0.9, len(X))
    subsets = [np.arange(0, 120, 2), np.arange(0), np.arange(1, 120, 2), np.array([5, 5, 7])]
    offsets = np.cumulative_sum([len(rows) for rows in subsets], include_initial=True)
    counts = np.array([9, 1, 2, 3])

    def fit(dataset):
        backend = dataset.build_backend()
        result = fit_subproblems(backend, np.concatenate(subsets), offsets, counts, np.random.default_rng(0))
        return result._replace(centers=dataset.unscale_centers(result.centers)), backend.scaling.scale

    result, scale = run_task(fit, X, weights, 9, Resources(None, None, None), metric=METRICS[metric])
    assert np.count_nonzero(result.cluster_weights) == 9 + 2 + 2
    for problem in 0, 2, 3:
        rows = subsets[problem]
        clusters = slice(counts[:problem].sum(), counts[: problem + 1].sum())
        centers, labels = result.centers[clusters], result.labels[offsets[problem] : offsets[problem + 1]]
        sq_distances = oracle.compute_sq_distances(X[rows], centers)
        assert_allclose(sq_distances[np.arange(len(rows)), labels], sq_distances.min(axis=1), atol=1e-30)
        assert_allclose(result.cluster_weights[clusters], np.bincount(labels, weights[rows], counts[problem]))
        costs = result.inertia[problem], result.cluster_costs[clusters].sum()
        expected = oracle.compute_inertia(X[rows], centers, labels, weights[rows])
        assert_allclose(np.divide(costs, scale**2), expected, atol=1e-20)
