"""`effort="fast"`: separated groups, distant rows, the convergence flag and warm starts."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans as ScikitKMeans
from sklearn.metrics import adjusted_rand_score

import oracle
from xpmeans import KMeans, MixedKMeans, choose_k


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("n_groups", "n_features"), [(16, 8), (16, 100), (60, 20)])
def test_no_separated_group_is_missed(n_groups, n_features, metric):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.arange(n_groups * 100) % n_groups)
    means = rng.normal(size=(n_groups, n_features)) * 120 / n_features**0.75
    X = (means[groups] + rng.normal(size=(len(groups), n_features))).astype(np.float32)
    for seed in range(10):
        model = KMeans(n_groups, effort="fast", metric=metric, random_state=seed).fit(X)
        assert adjusted_rand_score(groups, model.labels_) == 1


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("n_clusters", [4, 100])
def test_rare_distant_groups_get_their_own_centers(n_clusters, is_weighted):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 6)).astype(np.float32)
    groups = rng.choice(len(X), (2, 5), replace=False)
    X[groups[0], 0] += 400
    X[groups[1], 1] -= 1e6  # dominates the first coreset
    weights = rng.uniform(0.5, 2, len(X)) if is_weighted else None
    for seed in range(3):
        model = KMeans(n_clusters, effort="fast", random_state=seed).fit(X, sample_weight=weights)
        for rows in groups:
            assert model.labels_[rows].min() > 0
            assert np.linalg.norm(X[rows] - model.cluster_centers_[model.labels_[rows]], axis=1).max() < 8


def test_low_dimensional_codebook_is_as_accurate_as_25_plain_iterations():
    X = np.random.default_rng(0).exponential(size=(16_000, 8)).astype(np.float32)
    baseline = ScikitKMeans(64, init="random", n_init=1, max_iter=25, random_state=0).fit(X)
    assert KMeans(64, effort="fast", random_state=0).fit(X).inertia_ < baseline.inertia_


def test_converged_is_true_only_if_the_tol_test_was_met():
    X = oracle.make_hard_data("noise", 5000, 6)
    options = {"effort": "fast", "random_state": 0}
    with warnings.catch_warnings(action="error"):
        unfinished = KMeans(40, **options).fit(X)
        assert not KMeans(40, max_iter=1, **options).fit(X).converged_
        assert not MixedKMeans(40, **options).fit(X).converged_
        choose_k(X, [30, 40], **options)
    assert not unfinished.converged_
    assert unfinished.history_["shift"][-1] > 1e-4 * X.var(axis=0).mean()
    finished = KMeans(40, tol=0.5, **options).fit(X)
    assert finished.converged_
    assert finished.history_["shift"][-1] <= 0.5 * X.var(axis=0).mean()


@pytest.mark.parametrize("smallest_size", [2000, 3])
def test_warm_start_keeps_the_order_and_clusters_that_a_sample_would_miss(smallest_size):
    X, groups = oracle.make_blobs([smallest_size, 30_000, 10_000, 20_000], 3)
    means = oracle.compute_cluster_means(X, groups)
    models = [KMeans(4, init=means + 5, effort="fast").fit(X) for _ in range(2)]
    assert_array_equal(models[0].labels_, groups)
    assert_allclose(models[0].cluster_centers_, means, atol=0.2)
    assert models[0].history_["moved"][0] < len(X) / 4  # the first iteration counts every row of the sample
    assert oracle.compute_fingerprint(models[0]) == oracle.compute_fingerprint(models[1])
