"""k-means++ and random initialization."""

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_array_equal

import oracle
from xpmeans import KMeans, kmeans_plusplus
from xpmeans._utils.array_api import to_numpy


@pytest.mark.parametrize("n_local_trials", [None, 1, 11])
@pytest.mark.parametrize("weighted", [False, True])
def test_plusplus_matches_scikit_learn(xp, n_local_trials, weighted):
    X = oracle.make_hard_data("noise", 900, 6).astype(xp.float)
    weights = np.random.default_rng(1).uniform(0, 5, 900) if weighted else None
    options = {"sample_weight": weights, "random_state": 3, "n_local_trials": n_local_trials}
    centers, indices = kmeans_plusplus(xp.asarray(X), 12, **options)
    assert_array_equal(to_numpy(indices), sklearn.cluster.kmeans_plusplus(oracle.to_float64(X), 12, **options)[1])
    assert_array_equal(to_numpy(centers), X[to_numpy(indices)])


def test_plusplus_separates_close_blobs_far_from_the_origin(xp):
    X, groups = oracle.make_blobs([100] * 6, 3, separation=100)
    X = (X / 50 + np.where(groups < 3, 3e4, -3e4)[:, None]).astype(np.float32)
    for seed in range(3):
        assert sorted(groups[to_numpy(kmeans_plusplus(xp.asarray(X), 6, random_state=seed)[1])]) == list(range(6))


def test_plusplus_repeats_seeds_instead_of_selecting_zero_weight_rows(xp):
    X = oracle.make_hard_data("noise", 600, 2)
    weights = np.zeros(600)
    weights[[5, 300, 599]] = 1
    indices = kmeans_plusplus(xp.asarray(X), 5, sample_weight=weights, random_state=0)[1]
    assert indices.shape == (5,)
    assert set(to_numpy(indices).tolist()) == {5, 300, 599}


def test_random_init_matches_scikit_learn(xp):
    X = oracle.make_hard_data("noise", 300, 2).astype(xp.float)
    weights = np.arange(300.0) % 4
    options = {"init": "random", "n_init": 1, "max_iter": 1, "tol": 0, "random_state": 5, "effort": "plain"}
    model = KMeans(60, **options).fit(xp.asarray(X), sample_weight=weights)
    indices = np.random.RandomState(5).choice(300, 60, replace=False, p=weights / weights.sum())
    assert model.history_["inertia"][0] == pytest.approx(
        weights @ oracle.compute_sq_distances(X, X[indices]).min(axis=1), rel=1e-4
    )
