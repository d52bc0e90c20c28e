"""The results and fitted attributes of `KMeans`."""

import pickle

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import oracle
from xpmeans import KMeans, k_means
from xpmeans._utils.array_api import to_numpy

FAILURE_REASON = "random initializations differ between weighted and repeated rows, as in scikit-learn's KMeans"
EXPECTED_FAILURES = {f"check_sample_weight_equivalence_on_{kind}_data": FAILURE_REASON for kind in ("dense", "sparse")}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([KMeans()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_sklearn_estimator_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", oracle.HARD_DATA_GENERATORS)
def test_fit_predict_transform_and_score_match_brute_force(xp, kind):
    X = oracle.make_hard_data(kind, 400, 4).astype(np.float32)
    weights = np.arange(400) % 3 + 0.5
    rows = xp.asarray(X)
    model = KMeans(11, random_state=0).fit(rows, sample_weight=weights)
    oracle.assert_exact_model(model, X, weights)
    assert_array_equal(to_numpy(model.predict(rows)), to_numpy(model.labels_))
    assert model.score(rows, sample_weight=weights) == pytest.approx(-model.inertia_, rel=1e-6)
    distances = model.transform(rows)
    assert_allclose(to_numpy(distances), np.sqrt(oracle.compute_sq_distances(X, model.cluster_centers_)), rtol=1e-6)
    for result in model.cluster_centers_, model.labels_, distances:
        assert (type(result), result.device) == (type(rows), rows.device)
    assert model.cluster_centers_.dtype == distances.dtype == rows.dtype


def test_predict_is_exact_near_decision_boundary(xp):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(2, 200)).astype(np.float32)
    normal = np.diff(oracle.to_float64(centers), axis=0)[0]
    offsets = rng.normal(size=(500, 200))
    rows = (centers.mean(axis=0) + offsets - np.outer(offsets @ normal, normal) / (normal @ normal)).astype(np.float32)
    model = KMeans(2, init=centers).fit(centers)
    assert_array_equal(to_numpy(model.predict(xp.asarray(rows))), oracle.find_nearest_centers(rows, centers))


@pytest.mark.parametrize("n_features", [24, 200, 513])
def test_ties_resolve_identically_for_every_batch_size_and_layout(n_features):
    X = np.asfortranarray((np.random.default_rng(0).random((300, n_features)) < 0.3) * 0.1)
    model = KMeans(4, init=X[:4]).fit(X[:4])
    for batch_size in 1, 5:  # small batches use other kernels
        batches = [model.predict(X[start : start + batch_size]) for start in range(0, 300, batch_size)]
        assert_array_equal(np.concatenate(batches), model.predict(X))


@pytest.mark.parametrize("n_rows", [1, 17, 70, 9000])
@pytest.mark.parametrize("n_features", [3, 300])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_predict_detects_invalid_and_extreme_values_without_scan(n_rows, n_features, dtype):
    X = oracle.make_hard_data("noise", max(n_rows, 50), n_features).astype(dtype)
    model = KMeans(50, init=X[:50]).fit(X[:50])
    rows = X[:n_rows].copy()
    for value, cause in (np.nan, "NaN"), (-np.inf, "infinity"):
        rows[n_rows // 2, -1] = value
        with pytest.raises(ValueError, match=f"{cause} at row {n_rows // 2}, column {n_features - 1}"):
            model.predict(rows)
    for value in 1e5, 1e10, 1e30:
        rows[n_rows // 2] = X[7] * value
        # Above 1e10, float64 cannot distinguish the distances of the scaled row.
        is_compared = np.arange(n_rows) != (n_rows // 2 if value > 1e10 else -1)
        assert_array_equal(model.predict(rows)[is_compared], oracle.find_nearest_centers(rows, X[:50])[is_compared])


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_predict_single_row_whose_squares_overflow_or_underflow(scale):
    centers = oracle.make_hard_data("noise", 5, 3) * scale
    assert KMeans(5, init=centers).fit(centers).predict(centers[3:4] * 1.001).tolist() == [3]


def test_relocated_centers_are_representable_in_result_dtype():
    jnp = pytest.importorskip("jax.numpy", reason="jax is not installed")
    X = jnp.asarray([[2**24], [2**24 + 1], [2**24 + 1], [0]])  # equal in float32, the result dtype
    with pytest.warns(ConvergenceWarning, match="distinct clusters"):
        oracle.assert_exact_model(KMeans(3, random_state=0).fit(X), X)


def test_predict_accepts_different_magnitude_and_dtype(xp):
    centers = np.array([[10, 0], [-10, 0], [0, 1]]) * (1e100 if xp.has_float64 else 1e15)
    model = KMeans(3, init=centers).fit(centers)
    assert to_numpy(model.predict(xp.asarray(np.uint8([[1, 2], [200, 0]])))).tolist() == [2, 2]


def test_clusters_are_sorted_by_weight_then_coordinates(xp):
    points = np.array([[9.0, 0], [0, 9], [0, -9], [-9, 5], [30, 30]])
    X = np.repeat(points, 4, axis=0)
    weights = np.repeat([1, 1, 1, 0.5, 2], 4)
    for seed in range(3):
        model = KMeans(5, random_state=seed).fit(xp.asarray(X), sample_weight=weights)
        assert_array_equal(to_numpy(model.cluster_centers_), points[[4, 2, 1, 0, 3]])


def test_equal_weight_clusters_are_sorted_lexicographically():
    points = np.unique(np.random.default_rng(0).random((40, 30)) < np.linspace(0, 0.5, 30) ** 2, axis=0)
    assert_array_equal(KMeans(len(points), random_state=0).fit(points[::-1]).cluster_centers_, points)


def test_cluster_order_holds_when_ties_change_weights():
    for seed in range(40):
        X = np.random.default_rng(seed).integers(7, size=(14, 1))
        model = KMeans(3, init="random", n_init=1, max_iter=1, tol=0, effort="plain", random_state=seed).fit(X)
        oracle.assert_exact_model(model, X)
        assert (np.diff(np.bincount(model.labels_)) <= 0).all()


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_too_few_distinct_rows_warns_with_both_counts(xp, init):
    X = np.tile(oracle.make_hard_data("noise", 7, 3).astype(xp.float), (30, 1))
    with pytest.warns(ConvergenceWarning, match=r"clusters \(7\) found smaller than n_clusters \(12\)"):
        model = KMeans(12, init=init, n_init=1, max_iter=10**6, tol=0, random_state=0).fit(xp.asarray(X))
    assert_array_equal(to_numpy(model.cluster_centers_)[to_numpy(model.labels_)], X)
    assert (model.inertia_, model.converged_) == (0, True)


def test_max_iter_warning_points_at_caller_and_requires_positive_tol():
    X = oracle.make_hard_data("noise", 200, 2)
    with pytest.warns(ConvergenceWarning, match="max_iter=2") as warning_records:
        assert not KMeans(9, max_iter=2, effort="plain", random_state=0).fit(X).converged_
    assert warning_records[0].filename == __file__
    assert KMeans(9, max_iter=2, tol=0, effort="plain", random_state=0).fit(X).n_iter_ == 2


def test_callable_init_keeps_best_of_ten_runs():
    X = oracle.make_hard_data("noise", 300, 2)
    initial_centers = []

    def choose_random_rows(X, n_clusters, random_state):
        assert not X.flags.writeable
        initial_centers.append(X[random_state.choice(len(X), n_clusters, replace=False)])
        return initial_centers[-1]

    model = KMeans(12, init=choose_random_rows, effort="plain", random_state=0).fit(X)
    single_runs = [KMeans(12, init=centers).fit(X) for centers in initial_centers]
    best = min(single_runs, key=lambda run: run.inertia_)
    assert len({run.inertia_ for run in single_runs}) == 10
    assert (model.inertia_, model.n_iter_) == (pytest.approx(best.inertia_), best.n_iter_)


def test_array_init_runs_once_and_preserves_center_order():
    X, true_labels = oracle.make_blobs([10, 30, 20], 2)
    with pytest.warns(RuntimeWarning, match="only one init"):
        model = KMeans(3, init=[[0, 0], [50, 50], [100, 100]], n_init=5).fit(X)
    assert_array_equal(model.labels_, true_labels)


@pytest.mark.parametrize("random_state", [int, np.random.RandomState, np.random.default_rng])
def test_k_means_function_matches_estimator(random_state):
    X = oracle.make_hard_data("noise", 200, 3)
    model = KMeans(6, random_state=random_state(7)).fit(X)
    centers, labels, inertia, n_iter = k_means(X, 6, random_state=random_state(7), return_n_iter=True)
    assert (inertia, n_iter) == (model.inertia_, model.n_iter_)
    oracle.assert_exact_result(X, centers, labels, inertia)


def test_progress_is_printed_only_if_verbose(capfd):
    X = oracle.make_hard_data("noise", 200, 3)
    KMeans(4, random_state=0).fit(X)
    assert capfd.readouterr() == ("", "")
    model = KMeans(4, random_state=0, verbose=1).fit(X)
    out, err = capfd.readouterr()
    assert out == ""
    assert all(text in err for text in ("Seeding: 100%", f"{model.n_iter_}/{model.n_iter_}", "inertia="))


def test_pickle_round_trip_preserves_model(xp):
    X = oracle.make_hard_data("noise", 100, 3).astype(xp.float)
    model = KMeans(4, init=xp.asarray(X[:4])).fit(xp.asarray(X))
    loaded = pickle.loads(pickle.dumps(model))
    assert oracle.compute_fingerprint(loaded) == oracle.compute_fingerprint(model)
    assert_array_equal(loaded.predict(X), to_numpy(model.labels_))


@pytest.mark.parametrize("kind", ["two-regions", "heavy-tails"])
def test_inertia_has_six_digits_without_float64(kind):
    X = oracle.make_hard_data(kind, 200_000, 2).astype("f4")
    rows = array_api_strict.asarray(X, device=array_api_strict.Device("no_float64"))
    model = KMeans(1, random_state=0).fit(rows)
    oracle.assert_exact_model(model, X)
    assert model.score(rows) == -model.inertia_


@pytest.mark.parametrize(("metric", "scipy_metric"), [("cosine", "cosine"), ("manhattan", "cityblock")])
def test_assigned_centers_use_metric_parameter(metric, scipy_metric):
    rng = np.random.default_rng(0)
    rows, centers = rng.normal(size=(50, 3)), rng.normal(size=(4, 3)) * [[1], [2], [0.1], [5]]
    model = KMeans(4, metric=metric)
    model.cluster_centers_ = centers
    expected_distances = cdist(rows, centers, scipy_metric)
    np.testing.assert_array_equal(model.predict(rows), expected_distances.argmin(axis=1))
    np.testing.assert_allclose(model.transform(rows), expected_distances)
    assert model.score(rows) == pytest.approx(-expected_distances.min(axis=1).sum())
