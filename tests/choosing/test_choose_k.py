"""`choose_k` and its result."""

import pickle
import sys
import warnings
from types import SimpleNamespace

import array_api_strict
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_iris, load_wine, make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale

import oracle
from xpmeans import DeviceFallbackWarning, KMeans, choose_k, metrics
from xpmeans._kmeans import k_sweep
from xpmeans._kmeans.context import FitContext
from xpmeans._kmeans.presets import Initialization
from xpmeans._utils import progress
from xpmeans.choosing import _scores


def make_gaussian_clusters(centers, sizes, seed=0):
    centers = np.repeat(centers, sizes, axis=0)
    return centers + np.random.default_rng(seed).normal(size=centers.shape)


THREE_CLUSTERS = make_gaussian_clusters([[0, 0], [9, 0], [4, 8]], 60)


def test_scores_match_returned_models_on_every_backend(xp):
    X_device = xp.asarray(THREE_CLUSTERS[::2])
    ks = (3, 1, 4)
    choice = choose_k(X_device, ks, random_state=0, effort="plain")
    assert (choice.best_k, choice.ks) == (3, ks)
    for i, k in enumerate(ks):
        model = choice.model(k)
        oracle.assert_exact_model(model, X_device)
        assert model.n_clusters == k
        assert type(model.labels_) is type(X_device)
        assert model.inertia_ == choice.scores["inertia"][i]
        labels = oracle.find_nearest_centers(X_device, model.cluster_centers_)
        expected = [np.nan] * 3
        if k > 1:
            silhouette = oracle.compute_silhouettes(oracle.compute_distances(X_device, X_device), labels).mean()
            expected = (
                silhouette,
                oracle.compute_calinski_harabasz(X_device, labels),
                oracle.compute_davies_bouldin(X_device, labels),
            )
        assert_allclose([choice.scores[name][i] for name in _scores.INDEX_NAMES], expected, rtol=1e-5)


def test_rows_are_not_copied_to_host(transfers):
    X_device = array_api_strict.asarray(THREE_CLUSTERS, device=array_api_strict.Device("device1"))
    assert choose_k(X_device, range(1, 5), random_state=0, effort="plain").best_k == 3
    assert max(transfers) < 20


@pytest.mark.parametrize(
    ("X", "k"),
    [
        (THREE_CLUSTERS * 1e200, 3),
        (THREE_CLUSTERS + 1e9, 3),
        (THREE_CLUSTERS[::12], 3),
        (np.round(THREE_CLUSTERS), 3),
        (make_gaussian_clusters([[0, 0], [10, 0], [0, 10]], [2000, 30, 30]), 3),
        ([[0], [1], [2], [10], [11], [12]], 2),
        (make_gaussian_clusters([[0], [8]], 50), 2),
        (make_gaussian_clusters([[0, 0], [8, 0], [200, 0], [208, 0], [204, 9]], [900, 900, 100, 100, 100]), 5),
        (make_gaussian_clusters([[0, 0, 0], [8, 0, 0]], [950, 50]), 2),
        (make_gaussian_clusters(np.eye(7, 60) * 7, 50), 7),
        (make_gaussian_clusters([[6 * i, 6 * j] for i in range(4) for j in range(3)], 80), 12),
        (make_gaussian_clusters([[0, 0], [3, 0]], 500), 2),
        (make_gaussian_clusters([[0, 0], [3.5, 0]], 150), 2),
        (make_blobs(random_state=0)[0], 3),
        (scale(load_breast_cancer().data), 2),
        (load_iris().data, 3),
        (scale(load_wine().data), 3),
    ],
)
def test_best_k_equals_true_cluster_count(X, k):
    choice = choose_k(X, random_state=0)
    assert (choice.best_k, choice.structured) == (k, True)


@pytest.mark.parametrize("shape", [(40, 2), (300, 1), (1500, 2), (500, 3), (400, 12), (50, 100)])
@pytest.mark.parametrize("distribution", ["random", "standard_normal"])
def test_unimodal_data_gives_one_cluster(distribution, shape):
    X = getattr(np.random.default_rng(0), distribution)(shape) * np.linspace(1, 2, shape[1])
    choice = choose_k(X, range(1, 10), random_state=0)
    assert (choice.best_k, choice.structured) == (1, False)
    assert "no cluster structure" in repr(choice)


@pytest.mark.parametrize(
    "sample_data",
    [
        lambda rng: rng.exponential(size=(2000, 12)),
        lambda rng: rng.lognormal(size=(2000, 3)),
        lambda rng: rng.dirichlet([1] * 6, 2000),
        lambda rng: np.round(rng.normal(0, [4, 1], (5000, 2))),
        lambda rng: np.round(rng.normal(40, 10, (5000, 1))),
        lambda rng: rng.poisson(5, (2000, 2)),
        lambda rng: rng.integers(1, 6, (2000, 2)),
    ],
)
def test_skewed_simplex_or_discrete_data_gives_one_cluster(sample_data):
    assert choose_k(sample_data(np.random.default_rng(0)), random_state=0).best_k == 1


@pytest.mark.parametrize("shape", [(30, 2), (50, 5), (30, 20)])
@pytest.mark.parametrize("distribution", ["exponential", "lognormal"])
def test_tail_of_small_skewed_sample_is_not_a_cluster(distribution, shape):
    datasets = (getattr(np.random.default_rng(seed), distribution)(size=shape) for seed in range(1, 4))
    for X in datasets:
        assert choose_k(X, range(1, 9), random_state=0).best_k == 1


@pytest.mark.parametrize(
    ("sample_data", "seeds"),
    [(lambda rng: rng.exponential(size=(100, 8)), [3, 5, 6]), (lambda rng: rng.dirichlet([1] * 9, 100), [1, 3, 7])],
)
def test_simplex_reference_rejects_small_skewed_samples(sample_data, seeds):
    for seed in seeds:
        assert choose_k(scale(sample_data(np.random.default_rng(seed))), random_state=0).best_k == 1


def test_missing_structure_is_reported_when_ks_excludes_one():
    choice = choose_k(np.random.default_rng(0).normal(size=(500, 2)), range(2, 7), random_state=0)
    assert choice.best_k in choice.picks.values()
    assert "segments of a continuum" in repr(choice)
    assert "no cluster structure" in repr(choice)


@pytest.mark.parametrize("ks", [[1, 6, 12], range(4, 12)])
def test_ks_without_true_k_give_structure_but_no_sharp_elbow(ks):
    choice = choose_k(make_gaussian_clusters([[0, 0], [10, 0], [5, 9]], 200), ks, random_state=0)
    assert choice.structured
    assert "sharp" not in repr(choice)
    assert "a smaller k may be better" in repr(choice)


def test_singleton_cluster_is_reported_as_outlier():
    choice = choose_k(make_gaussian_clusters([[0], [90]], [200, 1]), random_state=0)
    assert "only one row; check for outliers" in repr(choice)


def test_repr_reports_alternative_and_largest_k():
    assert repr(choose_k(load_iris().data, range(1, 9), random_state=0)).splitlines() == [
        "Best k: 3 (tried 1 to 8)",
        "Selected by the elbow and Calinski-Harabasz.",
        "The data has cluster structure, and the 3 clusters are well separated (silhouette score 0.55).",
        "Also plausible: k=2, selected by the silhouette and Davies-Bouldin.",
    ]
    assert "largest k tried" in repr(choose_k(THREE_CLUSTERS, [2, 3], random_state=0))


@pytest.mark.parametrize("effort", ["fast", "plain", "refined"])
@pytest.mark.parametrize("kind", ["noise", "heavy-tails", "far"])
def test_inertia_is_nonincreasing_and_labels_are_exact(kind, effort):
    X = oracle.make_hard_data(kind, 900, 3).astype("f4")
    ks = [*range(1, 14), 20, 21, 60]
    choice = choose_k(X, ks, random_state=0, effort=effort, init="random", n_init=1)
    assert (np.diff(choice.scores["inertia"]) <= 0).all()
    for k in ks:
        oracle.assert_exact_model(choice.model(k), X)
        assert (np.diff(np.bincount(choice.model(k).labels_, minlength=k)) <= 0).all()


def test_inertia_decreases_even_if_local_search_fails(monkeypatch):
    def initialize_poorly(context: FitContext, init):
        """Put every center in the first cluster, and allow only one iteration unless k == 3."""
        centers = context.backend.get_scaled_rows(slice(0, context.n_clusters))
        return Initialization(centers, max_n_iter=99 if context.n_clusters == 3 else 1)

    monkeypatch.setitem(k_sweep.EFFORT_PRESETS, "refined", initialize_poorly)
    monkeypatch.setattr(k_sweep, "_improve_from_larger_k", lambda context, result, *_: result)
    assert (np.diff(choose_k(THREE_CLUSTERS, range(3, 7), random_state=0).scores["inertia"]) < 0).all()


def test_sweep_inertia_matches_separate_fits():
    X = scale(load_wine().data)
    ks = range(2, 16)
    separate_inertias = [KMeans(k, random_state=0).fit(X).inertia_ for k in ks]
    assert np.mean(choose_k(X, ks, random_state=0).scores["inertia"] / separate_inertias) < 1.001


def test_sampled_silhouette_is_within_tolerance_and_reported():
    X = make_gaussian_clusters([[0, 0], [4, 0], [30, 0]], [15_000, 9_000, 600]).astype("f4")
    choice = choose_k(X, range(2, 7), random_state=0)
    exact_scores = [metrics.silhouette_score(X, choice.model(k).labels_) for k in choice.ks]
    assert 0 < np.abs(choice.scores["silhouette"] - exact_scores).max() < 0.01
    assert f"sample of {choice.silhouette_rows:,} rows" in repr(choice)


def test_scores_are_bitwise_identical_for_any_threads_and_working_memory():
    X = oracle.make_hard_data("noise", 12_000, 4)
    first, second = (choose_k(X, range(1, 6), random_state=0, n_threads=n, working_memory=n * 2**23) for n in (1, 3))
    assert repr(first) == repr(second)
    for name, values in first.scores.items():
        assert_array_equal(values, second.scores[name])


def test_models_keep_options_and_feature_names_after_pickling():
    frame = pd.DataFrame(THREE_CLUSTERS, columns=["x", "y"])
    choice = pickle.loads(pickle.dumps(choose_k(frame, np.arange(1, 5), random_state=4, tol=1e-6)))
    model = choice.model()
    assert model is choice.model(3)
    assert model.get_params() == KMeans(3, random_state=4, tol=1e-6).get_params()
    assert model.feature_names_in_.tolist() == ["x", "y"]
    assert_array_equal(model.predict(frame), model.labels_)


def test_very_small_datasets_are_supported():
    assert choose_k([[1.0]]).best_k == choose_k(THREE_CLUSTERS, [1]).best_k == 1
    assert choose_k(THREE_CLUSTERS[::20]).ks == (1, 2, 3, 4)
    choice = choose_k([[0], [1], [50], [51], [52]], range(1, 6), random_state=0)
    assert (choice.best_k, choice.scores["inertia"][-1], np.isnan(choice.scores["silhouette"][-1])) == (2, 0, True)


@pytest.mark.parametrize("n_distinct", [1, 3])
def test_too_few_distinct_rows_warns_once(n_distinct):
    with pytest.warns(ConvergenceWarning, match=rf"distinct clusters \({n_distinct}\)") as caught:
        choice = choose_k(np.eye(3)[np.arange(60) % n_distinct], range(1, 7), random_state=0)
    assert (len(caught), choice.best_k) == (1, n_distinct)
    assert np.isnan(choice.scores["silhouette"][n_distinct:]).all()
    assert set(choice.picks.values()) <= {n_distinct}


def test_unavailable_gpu_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert choose_k(THREE_CLUSTERS, range(1, 5), random_state=0, device="cuda:99").model().device_ == "cpu"
    assert [warning.category for warning in caught] == [DeviceFallbackWarning]


@pytest.mark.parametrize(
    ("environment", "delay", "verbose", "expect_progress"),
    [
        ("pipe", 0, None, False),
        ("terminal", 0, None, True),
        ("notebook", 0, None, True),
        ("terminal", 999, None, False),
        ("terminal", 0, False, False),
        ("pipe", 999, True, True),
    ],
)
def test_progress_bar_depends_on_environment_delay_and_verbose(
    monkeypatch, capsys, environment, delay, verbose, expect_progress
):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", delay)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: environment == "terminal")
    if environment == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel.iostream", SimpleNamespace(OutStream=type(sys.stderr)))
    choose_k(THREE_CLUSTERS, range(1, 4), verbose=verbose)
    out, err = capsys.readouterr()
    assert (out, "Fitting" in err, bool(err)) == ("", expect_progress, expect_progress)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ks": range(2, 10**12)}, "k=181, but X has only n_samples=180 rows"),
        ({"ks": [0, 1]}, "Every k in ks must be an integer of at least 1, not 0"),
        ({"ks": [2.5]}, "not 2.5"),
        ({"ks": []}, "ks is empty"),
        ({"ks": 5}, "ks must be a sequence"),
        ({"X": [[0], [np.nan], [1]]}, "X has NaN at row 1"),
        ({"init": THREE_CLUSTERS[:3]}, "init must be"),
        ({"effort": "most"}, "effort must be"),
    ],
)
def test_invalid_input_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        choose_k(**{"X": THREE_CLUSTERS, **arguments})


def test_model_raises_value_error_for_k_not_in_ks():
    with pytest.raises(ValueError, match="k=9 was not tried; ks is 2, 4"):
        choose_k(THREE_CLUSTERS, [2, 4, 2]).model(9)
