"""Momentum in the final run of "refined" and "thorough"."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oracle
from xpmeans import KMeans
from xpmeans._backends import momentum
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.assignment import create_assigner
from xpmeans._kmeans.iteration import run_lloyd
from xpmeans._utils.array_api import to_numpy
from xpmeans._validation.parameters import Resources

NOISE = np.random.default_rng(0).standard_normal((30_000, 24), np.float32)


def run_reference(X, centers, n_iter, factor):
    """Return the means and the inertias of `n_iter` accepted iterations, and the number of rejected ones."""
    inertias, previous_means, n_rejected = [], None, 0
    while len(inertias) < n_iter:
        labels = oracle.find_nearest_centers(X, centers)
        inertia = oracle.compute_inertia(X, centers, labels)
        if previous_means is not None and inertia > inertias[-1]:
            centers, previous_means, n_rejected = previous_means, None, n_rejected + 1
            continue
        inertias.append(inertia)
        means = oracle.compute_cluster_means(X, labels)
        velocities = 0 * means if previous_means is None else means - previous_means
        centers = means + factor * velocities * (np.einsum("ij,ij->i", velocities, means - centers) > 0)[:, None]
        previous_means = means
    return means, inertias, n_rejected


@pytest.mark.parametrize("factor", [momentum.MOMENTUM, 6.0])
@pytest.mark.parametrize("device", ["cpu", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_iterations_match_the_reference(request, monkeypatch, device, factor):
    """A factor of 6 overshoots, so that iterations are rejected."""
    X = NOISE[:400, :3].astype(np.float64)
    monkeypatch.setattr(momentum, "MOMENTUM", factor)
    if device == "interpreted":
        request.getfixturevalue("simulated_gpu")
    if device != "cpu":
        monkeypatch.setattr("xpmeans._backends.cuda.iteration.MOMENTUM", factor)

    def iterate(dataset):
        backend = dataset.build_backend()
        centers = backend.get_scaled_rows(slice(0, 4))
        result = run_lloyd(
            backend, create_assigner("hamerly", backend, 4, 6), centers, max_iter=6, tol=0, momentum_start=1
        )
        inertias = dataset.unscale_costs([entry.inertia for entry in result.history])
        return to_numpy(dataset.unscale_centers(result.centers)), inertias

    resources = Resources("cpu" if device == "cpu" else "cuda", None, None)
    centers, inertias = run_task(iterate, X, None, 4, resources)
    expected_centers, expected_inertias, n_rejected = run_reference(X, X[:4], 6, factor)
    assert (n_rejected > 0) == (factor > 1)
    assert_allclose(centers, expected_centers, rtol=1e-9)
    assert_allclose(inertias, expected_inertias, rtol=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_default_fit_needs_fewer_iterations_for_the_same_inertia(monkeypatch, metric):
    def fit_models():
        return [KMeans(12, metric=metric, max_iter=1000, random_state=seed).fit(NOISE) for seed in range(3)]

    models = fit_models()
    monkeypatch.setattr(momentum, "MIN_ROWS_PER_CENTER", len(NOISE))
    lloyd_models = fit_models()
    assert sum(model.n_iter_ for model in models) < 0.75 * sum(model.n_iter_ for model in lloyd_models)
    assert sum(model.inertia_ for model in models) < 1.001 * sum(model.inertia_ for model in lloyd_models)
    for model in models:
        assert model.converged_
        assert (np.diff(model.history_["inertia"]) <= 1e-12 * model.inertia_).all()


def test_zero_tolerance_ends_at_the_means_of_the_labels():
    X = NOISE[:5000].astype(np.float64)
    model = KMeans(5, tol=0, random_state=0).fit(X)
    assert model.converged_
    oracle.assert_exact_model(model, X)
    assert_allclose(model.cluster_centers_, oracle.compute_cluster_means(X, model.labels_), atol=1e-12)


@pytest.mark.parametrize("effort", ["plain", "refined", "thorough"])
def test_given_centers_follow_lloyds_algorithm(effort):
    X = NOISE[:3000].astype(np.float64)
    model = KMeans(4, init=X[:4], effort=effort, max_iter=8, tol=0).fit(X)
    assert_allclose(model.cluster_centers_, run_reference(X, X[:4], 8, 0)[0], atol=1e-12)
