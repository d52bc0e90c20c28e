"""The inputs of `choose_k` beyond a numeric matrix, and the consistency of its verdict."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris, make_blobs
from sklearn.preprocessing import scale

import oracle
from xpmeans import MixedKMeans, choose_k
from xpmeans.choosing._scores import INDEX_NAMES

BLOBS, GROUPS = make_blobs(240, centers=[[0, 0, 0], [9, 0, 3], [4, 8, -3]], random_state=0)
WEIGHTS = np.arange(len(BLOBS)) % 7


def assert_scores_of_repeated_rows(choice, X, weights, rtol=1e-6):
    repeated = X.repeat(weights, axis=0)
    for i, k in enumerate(choice.ks):
        labels = oracle.find_nearest_centers(repeated, choice.model(k).cluster_centers_)
        expected = (
            oracle.compute_silhouettes(oracle.compute_distances(repeated, repeated), labels).mean(),
            oracle.compute_calinski_harabasz(repeated, labels),
            oracle.compute_davies_bouldin(repeated, labels),
        )
        assert_allclose([choice.scores[name][i] for name in INDEX_NAMES], expected, rtol=rtol)


@pytest.mark.parametrize("xp", ["kernels", "strict-device1"], indirect=True)
def test_integer_weights_score_like_repeated_rows(xp):
    X = BLOBS[:80]
    choice = choose_k(xp.asarray(X), [2, 3, 4], sample_weight=xp.asarray(WEIGHTS[:80]), random_state=0, effort="plain")
    assert (choice.best_k, choice.structured) == (3, True)
    assert_scores_of_repeated_rows(choice, X, WEIGHTS[:80])


def test_weights_work_on_shards_including_one_without_weight():
    weights = WEIGHTS * (np.arange(len(BLOBS)) >= 120)
    choice = choose_k(da.from_array(BLOBS, (120, 3)), [2, 3], sample_weight=weights, random_state=0, effort="plain")
    assert_scores_of_repeated_rows(choice, BLOBS, weights)


def test_equal_fractional_weights_score_like_no_weights():
    weighted, plain = (choose_k(BLOBS, [2, 3], sample_weight=weight, random_state=0) for weight in (0.003, None))
    for name in INDEX_NAMES:
        assert_allclose(weighted.scores[name], plain.scores[name], rtol=1e-4)


def test_group_without_weight_is_not_a_cluster():
    assert choose_k(BLOBS, range(1, 7), sample_weight=GROUPS > 0, random_state=0).best_k == 2


def test_sampled_silhouette_follows_the_weights():
    X = np.tile(BLOBS, (50, 1))
    weights = np.where(GROUPS == 0, 5, 1)
    choice = choose_k(X, [2], sample_weight=np.tile(weights, 50), random_state=0)
    expected = choose_k(BLOBS, [2], sample_weight=50 * weights, random_state=0)
    assert choice.silhouette_rows
    assert_allclose(choice.scores["silhouette"], expected.scores["silhouette"], atol=0.01)


def test_copies_of_rows_create_no_structure():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 3))
    assert choose_k(X, sample_weight=rng.integers(10**5, 10**6, 150), random_state=0).best_k == 1
    assert choose_k(X.repeat(8, axis=0), random_state=0).best_k == 1
    assert choose_k(BLOBS, sample_weight=rng.integers(10**5, 10**6, 240), random_state=0).best_k == 3


@pytest.mark.parametrize(("n_centers", "fraction"), [(1, 0.3), (1, 0.6), (6, 0.3)])
def test_missing_values_neither_create_nor_hide_clusters(n_centers, fraction):
    X = make_blobs(600, 8, centers=n_centers, random_state=0)[0]
    X[np.random.default_rng(0).random(X.shape) < fraction] = np.nan
    X[0] = np.nan
    choice = choose_k(X, range(1, 10), nan_policy="omit", random_state=0)
    assert choice.best_k == n_centers
    assert "missing were imputed" in repr(choice)
    assert_array_equal(choice.model().predict(X), choice.model().labels_)


def test_imputed_sample_may_miss_a_small_cluster():
    X = np.tile(BLOBS, (170, 1)) + np.random.default_rng(0).normal(size=(40_800, 3))
    X[::9, 1] = np.nan
    X[5] = 1e4
    choice = choose_k(X, range(2, 7), nan_policy="omit", random_state=0)
    assert (choice.best_k, choice.structured) == (4, True)
    assert choice.silhouette_rows < len(X)


def test_mixed_table_gets_mixed_models():
    table = pd.DataFrame(BLOBS, columns=list("xyz")).assign(color=np.array(["red", "green", "blue"])[GROUPS])
    table.loc[3, "x"] = np.nan
    choice = choose_k(table, range(1, 6), sample_weight=WEIGHTS, random_state=0)
    assert isinstance(choice.model(), MixedKMeans)
    assert sorted(choice.model().cluster_centers_["color"]) == ["blue", "green", "red"]
    with pytest.raises(ValueError, match="metric is not supported with categorical columns"):
        choose_k(table, metric="cosine")


@pytest.mark.parametrize("criterion", ["elbow", "silhouette", "calinski_harabasz", "davies_bouldin"])
def test_criterion_decides_alone_even_without_structure(criterion):
    choice = choose_k(np.random.default_rng(0).random((100, 2)), range(1, 9), criterion=criterion, random_state=0)
    assert not choice.structured
    assert choice.best_k == choice.best_split_k == choice.picks[criterion]
    assert "the requested criterion" in repr(choice)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "gap"}, "criterion must be one of 'auto', 'elbow'"),
        ({"criterion": "elbow", "ks": [3]}, "needs at least two values of k above 1"),
        ({"sample_weight": [1, 2]}, "sample_weight has shape"),
    ],
)
def test_invalid_arguments_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        choose_k(BLOBS, **options)


@pytest.mark.parametrize("X", [BLOBS, np.random.default_rng(0).random((200, 4))])
def test_verdict_does_not_depend_on_trying_one_cluster(X):
    from_one, from_two = (choose_k(X, range(first, 9), random_state=0) for first in (1, 2))
    assert (from_one.best_split_k, from_one.structured) == (from_two.best_k, from_two.structured)
    for name, scores in from_two.scores.items():
        assert_array_equal(from_one.scores[name][1:], scores)


@pytest.mark.parametrize("shape", [(200, 1), (300, 10), (1000, 5)])
@pytest.mark.parametrize("distribution", ["lognormal", "standard_cauchy"])
def test_heavy_tails_have_no_structure_and_few_segments(distribution, shape):
    choice = choose_k(getattr(np.random.default_rng(1), distribution)(size=shape), random_state=0)
    assert (choice.best_k, choice.structured) == (1, False)
    assert choice.best_split_k <= 5
    assert choice.separation != "well separated"


def test_outliers_do_not_hide_structure():
    choice = choose_k(np.vstack([BLOBS, [[900, 0, 0]]]), random_state=0)
    assert (choice.best_k, choice.structured) == (4, True)
    assert "check for outliers" in repr(choice)


def test_split_that_only_isolates_outliers_is_not_the_one_tested():
    choice = choose_k(np.vstack([scale(load_iris().data), np.diag([100, 1000, 0, 0])[:2]]), random_state=0)
    assert choice.structured
    assert np.count_nonzero(np.bincount(choice.model().labels_) >= 50) == 2


def test_elbow_resolves_clusters_within_the_first_split():
    choice = choose_k(scale(load_iris().data), random_state=0)
    assert (choice.best_k, choice.picks["silhouette"]) == (3, 2)
