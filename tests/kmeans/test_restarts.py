"""Many restarts of a small fit, which run on the solver for many problems."""

import numpy as np
import pytest

import oracle
from xpmeans import KMeans
from xpmeans._kmeans import restarts

X = np.random.default_rng(0).normal(size=(300, 3))


@pytest.mark.parametrize("effort", ["plain", "refined"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_batched_restarts_are_as_good_as_separate_runs(monkeypatch, effort, metric):
    weights = np.arange(len(X)) % 3

    def compute_mean_inertia():
        models = [KMeans(8, n_init=10, effort=effort, metric=metric, random_state=seed) for seed in range(4)]
        return np.mean([model.fit(X, sample_weight=weights).inertia_ for model in models])

    batched = compute_mean_inertia()
    monkeypatch.setattr(restarts, "MIN_RESTARTS", 11)
    assert batched < 1.02 * compute_mean_inertia()


def test_best_restart_has_exact_labels_and_its_whole_history():
    model = KMeans(8, init="random", effort="plain", tol=0, random_state=0).fit(X)
    oracle.assert_exact_model(model, X)
    assert model.n_iter_ > 3
    assert model.history_["moved"][[0, -1]].tolist() == [len(X), 0]
    single_inertias = [
        KMeans(8, init="random", n_init=1, effort="plain", random_state=s).fit(X).inertia_ for s in range(9)
    ]
    assert model.inertia_ < np.median(single_inertias)


def test_invalid_value_is_reported_before_the_restarts():
    with pytest.raises(ValueError, match="NaN at row 101, column 2"):
        KMeans(8, n_init=10).fit(np.where(np.arange(X.size).reshape(X.shape) == 305, np.nan, X))
