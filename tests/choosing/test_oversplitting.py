"""`choose_k` on separated clusters with a feature that has no structure, and on outliers alone."""

import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.preprocessing import scale

import xpmeans


def make_blobs_with_noise_feature(centers):
    X, _ = make_blobs(400, centers=centers, random_state=0)
    return scale(np.column_stack([X, np.random.default_rng(0).normal(size=len(X))]))


@pytest.mark.parametrize("centers", [[[0, 0], [8, 8]], [[0, 0, 0], [8, 0, 8], [0, 8, 8]]], ids=len)
def test_noise_feature_does_not_halve_every_cluster(centers):
    X = make_blobs_with_noise_feature(centers)
    choice = xpmeans.choose_k(X, random_state=0)
    assert choice.picks["elbow"] == 2 * len(centers)
    assert choice.best_k == choice.best_split_k == len(centers)
    assert f"k={2 * len(centers)} only cuts into segments" in repr(choice)
    by_elbow = xpmeans.choose_k(X, criterion="elbow", random_state=0)
    assert by_elbow.best_k == 2 * len(centers)
    assert "segments" not in repr(by_elbow)


def test_subclusters_with_a_density_dip_are_kept():
    X, _ = make_blobs(1000, centers=[[0, 0], [0, 4], [12, 0], [12, 4]], random_state=0)
    assert xpmeans.choose_k(X, random_state=0).best_k == 4


@pytest.mark.parametrize("min_k", [1, 2])
def test_outlier_split_is_not_described_as_a_continuum(min_k):
    X = np.append(np.random.default_rng(0).normal(size=99), 1000)[:, None]
    choice = xpmeans.choose_k(X, range(min_k, 3), random_state=0)
    assert not choice.structured
    assert "no cluster structure: 2 clusters only separate a few outliers from the rest" in repr(choice)


def test_no_larger_k_is_suggested_if_the_inertia_is_zero():
    choice = xpmeans.choose_k(np.repeat([0, 1, 1.5], [70, 20, 10])[:, None], range(2, 4), random_state=0)
    assert choice.best_k == 3
    assert "larger k" not in repr(choice)
