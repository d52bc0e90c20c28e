"""Rare distant rows under `effort="fast"`."""

import numpy as np

from xpmeans import KMeans


def test_distant_rows_do_not_leave_two_groups_in_one_cluster():
    rng = np.random.default_rng(0)
    labels = rng.integers(14, size=5000)
    for _ in range(12):
        centers = rng.normal(0, 3000, (16, 2))
        centers[14:] *= 100
        shuffled_labels = rng.permutation(np.r_[labels, 14, 14, 14, 15, 15, 15])
        noise = rng.normal(size=(len(shuffled_labels), 2))
        model = KMeans(16, effort="fast", random_state=0).fit(centers[shuffled_labels] + noise)
        assert model.inertia_ <= np.sum(noise**2)
