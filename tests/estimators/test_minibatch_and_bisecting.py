"""`MiniBatchKMeans` and `BisectingKMeans`."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

import oracle
from xpmeans import BisectingKMeans, KMeans, MiniBatchKMeans, metrics
from xpmeans._kmeans import bisection, minibatch_initialization

parametrize_estimators = pytest.mark.parametrize("estimator_class", [MiniBatchKMeans, BisectingKMeans])


@parametrize_estimators
def test_every_backend_recovers_clusters_sorted_by_size(xp, estimator_class):
    X, true_labels = oracle.make_blobs([40, 25, 9], 2)
    rows = xp.asarray(X)
    model = estimator_class(3, init="k-means++", max_iter=3, random_state=0).fit(rows)
    assert_array_equal(oracle.to_float64(model.labels_), true_labels)
    assert_array_equal(oracle.to_float64(model.predict(rows)), true_labels)
    oracle.assert_exact_model(model, rows)


@parametrize_estimators
@pytest.mark.parametrize("weighted", [False, True])
def test_inertia_is_close_to_sklearn_and_independent_of_resources(estimator_class, weighted):
    X = oracle.make_hard_data("noise", 9000, 6).astype("f4")
    weights = np.random.default_rng(0).exponential(size=len(X)) if weighted else None
    models = [
        estimator_class(12, random_state=0, n_threads=n, working_memory=n**20).fit(X, sample_weight=weights)
        for n in (1, 3)
    ]
    assert (models[0].cluster_centers_ == models[1].cluster_centers_).all()
    expected_inertia = oracle.compute_inertia(X, models[0].cluster_centers_, models[0].labels_, weights)
    assert models[0].inertia_ == pytest.approx(expected_inertia)
    assert models[0].score(X, sample_weight=weights) == pytest.approx(-models[0].inertia_)
    baseline = getattr(sklearn.cluster, estimator_class.__name__)(12, random_state=0).fit(X, sample_weight=weights)
    assert models[0].inertia_ < 1.02 * oracle.compute_inertia(X, baseline.cluster_centers_, baseline.labels_, weights)


def test_minibatch_subsample_initialization_recovers_clusters_on_every_backend(xp, monkeypatch):
    monkeypatch.setattr(minibatch_initialization, "MAX_GREEDY_INIT_WORK", 0)
    monkeypatch.setattr(minibatch_initialization, "MIN_INIT_ROWS", 0)
    X, true_labels = oracle.make_blobs([140, 70, 49, 1], 2)
    weights = np.arange(260) % 3
    model = MiniBatchKMeans(4, max_iter=1, random_state=0).fit(rows := xp.asarray(X), sample_weight=weights)
    assert metrics.normalized_mutual_info_score(true_labels, oracle.to_float64(model.labels_)) > 0.8
    oracle.assert_exact_model(model, rows, weights)


@pytest.mark.parametrize("n_samples", [60, 9000])
def test_bisection_respects_sample_weight(n_samples):
    X = np.random.default_rng(0).normal(size=(n_samples, 33)) + np.outer(np.arange(n_samples) % 3, np.full(33, 30))
    for low_weight_group in 0, 2:  # its weight is too low to get its own center
        weights = np.where(np.arange(n_samples) % 3 == low_weight_group, 1e-3, 1)
        labels = BisectingKMeans(2, random_state=0).fit_predict(X, sample_weight=weights).reshape(-1, 3)
        assert (labels[:, low_weight_group] == labels[:, 1]).all()
        assert (labels[:, 2 - low_weight_group] != labels[:, 1]).all()


@parametrize_estimators
def test_too_few_distinct_rows_warns(estimator_class):
    X = np.eye(3)[np.arange(50) % 3]
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)"):
        model = estimator_class(5, random_state=0).fit(X)
    assert (model.inertia_, model.cluster_centers_.shape) == (0, (5, 3))
    assert_array_equal(model.predict(X), model.labels_)


@parametrize_estimators
def test_callable_init_and_single_cluster(estimator_class):
    X, true_labels = oracle.make_blobs([30, 20], 2)
    assert_array_equal(estimator_class(2, init=lambda X, k, random_state: X[:k]).fit_predict(X), true_labels)
    assert not estimator_class(1).fit(X).predict(X).any()


def test_partial_fit_matches_sklearn_running_means():
    rng = np.random.default_rng(0)
    options = {"init": np.eye(4, 3), "reassignment_ratio": 0, "n_init": 1}
    model = MiniBatchKMeans(4, **options)
    baseline = sklearn.cluster.MiniBatchKMeans(4, **options)
    for size, scale in (40, 1), (1, 1e3), (7, 1e-3), (90, 5):
        X = rng.normal(size=(size, 3))
        weights = rng.random(size) * scale
        model = pickle.loads(pickle.dumps(model)).partial_fit(X, sample_weight=weights)
        assert_allclose(model.cluster_centers_, baseline.partial_fit(X, sample_weight=weights).cluster_centers_)
        oracle.assert_exact_model(model, X, weights)
    assert model.n_steps_ == 4


def test_partial_fit_continues_from_fit_and_ignores_invalid_batch():
    X, _ = oracle.make_blobs([900, 500], 1)
    model = MiniBatchKMeans(2, random_state=0).fit(X)
    previous_centers = model.cluster_centers_.copy()
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit([[np.nan]])
    assert 0 < (model.partial_fit([[9.0]]).cluster_centers_ - previous_centers).max() < 0.01


def test_float32_batch_does_not_downcast_centers():
    model = MiniBatchKMeans(2, init=[[1e9], [1e9 + 10]]).partial_fit(np.array([[0.0], [1], [10], [11]]) + 1e9)
    model.partial_fit(np.float32([[0]]), sample_weight=[1e-30])
    assert model.cluster_centers_.tolist() == [[1e9 + 0.5], [1e9 + 10.5]]


def test_low_count_center_is_reassigned():
    X, true_labels = oracle.make_blobs([300, 300], 1)
    model = MiniBatchKMeans(2, init=[[25], [1e4]], random_state=0)
    for _ in range(5):
        model.partial_fit(X)
    assert metrics.adjusted_rand_score(true_labels, model.labels_) == 1


def test_minibatch_respects_stopping_parameters():
    X = oracle.make_hard_data("noise", 1000, 2)
    model = MiniBatchKMeans(3, batch_size=100, max_iter=4, max_no_improvement=None, compute_labels=False).fit(X)
    assert (model.n_steps_, model.n_iter_, model.converged_, hasattr(model, "labels_")) == (40, 4, False, False)
    assert model.inertia_ == pytest.approx(-model.score(X))
    assert model.set_params(tol=1e9).fit(X).n_steps_ == 2


@pytest.mark.parametrize("kind", oracle.HARD_DATA_GENERATORS)
@pytest.mark.parametrize(("dtype", "n_features"), [("f4", 3), ("f8", 37)])
def test_bisecting_predict_matches_labels_and_centers_are_means(kind, dtype, n_features):
    X = oracle.make_hard_data(kind, 700, n_features).astype(dtype)
    model = BisectingKMeans(20, random_state=0).fit(X)
    assert_array_equal(model.predict(X), model.labels_)
    assert_array_equal(model.predict(X[:1]), model.labels_[:1])
    assert_allclose(model.cluster_centers_, oracle.compute_cluster_means(X, model.labels_), rtol=1e-6, atol=1e-7)
    assert (np.diff(np.bincount(model.labels_, minlength=21)) <= 0).all()


@pytest.mark.parametrize(("strategy", "sizes"), [("biggest_inertia", [80, 10, 10]), ("largest_cluster", [40, 40, 20])])
def test_bisecting_strategy_selects_cluster_to_split(strategy, sizes):
    X = np.repeat([0, 1, 1000, 1100], [40, 40, 10, 10])[:, None]
    assert np.bincount(BisectingKMeans(3, bisecting_strategy=strategy, n_init=5).fit_predict(X)).tolist() == sizes


@pytest.mark.parametrize("kind", ["dense", "sparse", "array_api"])
def test_cosine_bisecting_clusters_directions(monkeypatch, kind):
    monkeypatch.setenv("XPMEANS_BACKEND", "array_api" if kind == "array_api" else "auto")
    rng = np.random.default_rng(0)
    true_labels = np.repeat([0, 1, 2, 0], [50, 30, 20, 2])
    X = np.eye(3, 300)[true_labels] + np.pad(rng.random((102, 6)) / 20, ((0, 0), (0, 294)))
    X *= rng.lognormal(0, 3, (102, 1))
    X[-2:] = 0
    rows = scipy.sparse.csr_array(X) if kind == "sparse" else X
    model = BisectingKMeans(3, metric="cosine", random_state=0).fit(rows).set_params(metric="euclidean")
    assert_array_equal(model.labels_, true_labels)
    assert_array_equal(model.predict(rows), true_labels)
    sums = oracle.compute_cluster_means(X[:-2] / np.linalg.norm(X[:-2], axis=1, keepdims=True), true_labels[:-2])
    assert_allclose(model.cluster_centers_, sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=1e-12)
    distances = oracle.compute_distances(X, model.cluster_centers_, "cosine")
    assert_allclose(model.transform(rows), distances, atol=1e-9)
    assert_allclose([model.inertia_, -model.score(rows)], distances[np.arange(102), true_labels].sum())


def test_bisecting_predicts_and_scores_sharded_input():
    dask_array = pytest.importorskip("dask.array", reason="Dask is not installed")
    X = np.random.default_rng(0).normal(size=(60, 3))
    model = BisectingKMeans(5, random_state=0).fit(X)
    rows = dask_array.from_array(X, chunks=(25, 3))
    assert_array_equal(model.predict(rows), model.labels_)
    assert_allclose(model.score(rows), -model.inertia_)


def test_cosine_bisecting_rejects_rows_without_direction():
    with pytest.raises(ValueError, match="none has a direction"):
        BisectingKMeans(2, metric="cosine").fit(np.zeros((4, 2)))
    with pytest.raises(ValueError, match="metric must be one of 'euclidean', 'cosine'"):
        BisectingKMeans(2, metric="manhattan").fit(np.eye(2))


@pytest.mark.parametrize("strategy", ["biggest_inertia", "largest_cluster"])
def test_concurrent_splits_form_the_same_tree_in_the_order_of_priority(strategy):
    X = np.random.default_rng(0).normal(size=(6000, 8))
    serial, concurrent = (
        BisectingKMeans(20, bisecting_strategy=strategy, random_state=0, n_threads=n).fit(X) for n in (1, 3)
    )
    assert_array_equal(serial.labels_, concurrent.labels_)
    score = len if strategy == "largest_cluster" else lambda rows: len(rows) * rows.var(axis=0).sum()
    children = concurrent._tree.children

    def find_rows(node):
        return X[concurrent.labels_ == ~node] if node < 0 else np.concatenate([*map(find_rows, children[node])])

    leaf_scores = [score(find_rows(~label)) for label in range(20)]
    assert max(leaf_scores) <= 1.01 * min(score(find_rows(split)) for split in range(19))


def test_bisecting_separates_single_outlier_from_duplicates():
    X = np.zeros((50_000, 1))
    X[777] = 1e-30
    assert np.bincount(BisectingKMeans(2, random_state=0).fit_predict(X)).tolist() == [49_999, 1]


def make_distant_group(n_samples, group_size):
    """Return two clusters and a distant group that their bisector divides, and the true labels."""
    true_labels = (np.arange(n_samples) % 5 < 2).astype(int)
    true_labels[-group_size:] = 2
    centers = np.array([[-30, 0], [30, 0], [0, 12 * np.sqrt(n_samples / group_size)]])
    X = centers[true_labels] + np.random.default_rng(0).normal(size=(n_samples, 2))
    X[-group_size:, 0] += np.resize([-8, 8], group_size)
    return X, true_labels


@parametrize_estimators
@pytest.mark.parametrize(("n_samples", "group_size"), [(3000, 2), (40_000, 4), (20_000, 60)])
@pytest.mark.parametrize("kind", ["dense", "sparse", "weighted"])
def test_small_distant_group_gets_one_cluster(estimator_class, n_samples, group_size, kind):
    X, true_labels = make_distant_group(n_samples, group_size)
    rows = scipy.sparse.csr_array(X) if kind == "sparse" else X
    weights = np.arange(n_samples) % 7 / 4 if kind == "weighted" else None
    for seed in range(3):
        model = estimator_class(3, random_state=seed).fit(rows, sample_weight=weights)
        assert_array_equal(model.labels_, true_labels)
        assert_array_equal(model.predict(rows), true_labels)


@parametrize_estimators
def test_every_backend_isolates_a_distant_group(xp, estimator_class, monkeypatch):
    monkeypatch.setattr(bisection, "DENSE_SAMPLE_SIZE", 64)
    X, true_labels = make_distant_group(200, 2)
    options = {"batch_size": 8, "init_size": 24} if estimator_class is MiniBatchKMeans else {}
    model = estimator_class(3, init="k-means++", max_iter=1, random_state=0, **options).fit(xp.asarray(X))
    assert_array_equal(oracle.to_float64(model.labels_), true_labels)


@pytest.mark.parametrize(("estimator_class", "max_ratio"), [(MiniBatchKMeans, 1.1), (BisectingKMeans, 1.3)])
def test_inertia_on_lognormal_rows_is_close_to_kmeans(estimator_class, max_ratio):
    X = np.random.default_rng(0).lognormal(0, 1.5, (30_000, 4))
    inertia = np.mean([estimator_class(16, random_state=seed).fit(X).inertia_ for seed in range(4)])
    assert inertia < max_ratio * KMeans(16, random_state=0).fit(X).inertia_


def test_partial_fit_keeps_the_center_of_a_small_distant_group():
    X, true_labels = make_distant_group(3000, 6)
    model = MiniBatchKMeans(3, random_state=0).partial_fit(X)
    for batch in np.split(X, 6):
        model.partial_fit(batch)
    assert metrics.adjusted_rand_score(true_labels, model.predict(X)) == 1
