"""KMeans under the cosine, Manhattan and Minkowski metrics."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq, minimize_scalar
from sklearn.exceptions import ConvergenceWarning

import oracle
from xpmeans import KMeans, choose_k

METRIC_OPTIONS = [
    {"metric": "cosine"},
    {"metric": "manhattan"},
    {"metric": "minkowski", "p": 1.3},
    {"metric": "minkowski", "p": 4},
]
parametrize_metric = pytest.mark.parametrize(
    "options", METRIC_OPTIONS, ids=lambda options: "-".join(map(str, options.values()))
)


def assert_exact_under_metric(model, X, weights=None, tolerance=1e-12):
    """Check the labels, inertia and predictions of `model` by brute force, and return the distance matrix."""
    distances = oracle.compute_distances(X, model.cluster_centers_, model.metric, model.p)
    assigned_distances = distances[np.arange(len(distances)), oracle.to_float64(model.labels_).astype(int)]
    assert (
        assigned_distances <= distances.min(axis=1) * (1 + tolerance) + tolerance * (model.metric == "cosine")
    ).all()
    costs = assigned_distances ** (model.p if model.metric == "minkowski" else 1)
    assert model.inertia_ == pytest.approx(
        costs.sum() if weights is None else costs @ weights, rel=max(1e-9, 10 * tolerance)
    )
    assert_array_equal(oracle.to_float64(model.predict(X)), oracle.to_float64(model.labels_))
    return distances


@parametrize_metric
def test_labels_score_and_transform_match_brute_force(xp, options):
    X = xp.asarray(oracle.make_hard_data("noise", 70, 3) + 0.5)
    weights = np.arange(70) % 3
    model = KMeans(3, algorithm="hamerly", effort="plain", max_iter=3, tol=0, random_state=0, **options)
    distances = assert_exact_under_metric(
        model.fit(X, sample_weight=weights), X, weights, 1e-12 if xp.has_float64 else 1e-6
    )
    assert_allclose(oracle.to_float64(model.transform(X)), distances, rtol=1e-9 if xp.has_float64 else 1e-3)
    assert model.score(X, sample_weight=weights) == pytest.approx(-model.inertia_)


@parametrize_metric
@pytest.mark.parametrize(("effort", "kind"), [("refined", "heavy-tails"), ("fast", "ties"), ("plain", "two-regions")])
def test_result_is_bitwise_independent_of_algorithm_threads_and_memory(options, effort, kind):
    X = oracle.make_hard_data(kind, 3000, 7).astype("f4")
    fingerprints = set()
    for algorithm, n_threads, memory in zip(oracle.ALGORITHMS, (1, 3, 2, 1), (None, "9MB", None, "500kB"), strict=True):
        resources = {"algorithm": algorithm, "n_threads": n_threads, "working_memory": memory}
        model = KMeans(9, effort=effort, max_iter=5, tol=0, random_state=0, **options, **resources).fit(X)
        fingerprints.add(oracle.compute_fingerprint(model))
    assert len(fingerprints) == 1
    assert_exact_under_metric(model, X)


@parametrize_metric
def test_inertia_is_non_increasing_and_the_fit_converges(options):
    X = np.random.default_rng(0).exponential(size=(600, 4))
    model = KMeans(5, init=X[:5], tol=0, **options).fit(X)
    assert model.converged_
    assert (np.diff([*model.history_["inertia"], model.inertia_]) <= 1e-12 * model.inertia_).all()
    assert model.history_["inertia"][-1] == pytest.approx(model.inertia_)


@given(
    values=st.lists(st.tuples(st.sampled_from([-3, 0, 0.5, 1, 2, 40]), st.integers(1, 5)), min_size=1, max_size=9),
    p=st.sampled_from([1, 1.001, 1.5, 2.5, 3, 25]),
    weighted=st.booleans(),
    offset=st.sampled_from([0, 1e6]),
)
def test_center_minimizes_the_cluster_cost(values, p, weighted, offset):
    x, weights = np.array(values, float).T
    model = KMeans(1, metric="minkowski", p=p).fit(x[:, None] + offset, sample_weight=weights if weighted else None)

    def compute_cost(center):
        return np.abs(x - center) ** p @ (weights if weighted else np.ones(len(x)))

    min_cost = min(
        minimize_scalar(compute_cost, bounds=(x.min(), x.max() + 1e-9), options={"xatol": 1e-10}).fun,
        *map(compute_cost, x),
    )
    assert model.inertia_ == pytest.approx(min_cost, rel=1e-6)


@pytest.mark.parametrize("kind", oracle.HARD_DATA_GENERATORS)
@pytest.mark.parametrize("init_offset", [0, 1e7])
def test_manhattan_center_is_the_weighted_median_for_any_init(kind, init_offset):
    X = oracle.make_hard_data(kind, 1202, 3)
    weights = np.arange(1202) % 4
    model = KMeans(1, metric="manhattan", init=X[:1] + init_offset)
    assert_array_equal(model.fit(X).cluster_centers_[0], np.median(X, axis=0))
    assert_array_equal(model.fit(X, sample_weight=weights).cluster_centers_[0], np.median(X.repeat(weights, 0), axis=0))


@pytest.mark.parametrize("kind", oracle.HARD_DATA_GENERATORS)
@pytest.mark.parametrize("p", [1.2, 3, 7.5])
def test_minkowski_center_is_the_root_of_the_derivative(kind, p):
    X = oracle.make_hard_data(kind, 203, 3)
    weights = np.arange(203) % 4
    model = KMeans(1, metric="minkowski", p=p, init=X[:1] + 1e7).fit(X, sample_weight=weights)

    def compute_derivative(center, x):
        return (np.sign(x - center) * np.abs(x - center) ** (p - 1)) @ weights

    roots = np.array([[brentq(compute_derivative, x.min(), x.max(), (x,), maxiter=999) for x in X.T]])
    assert model.inertia_ == pytest.approx((np.abs(X - roots) ** p).sum(axis=1) @ weights, rel=1e-9)


@pytest.mark.parametrize(("n_features", "n_clusters"), [(3, 20), (40, 60), (300, 200)])
@pytest.mark.parametrize(("offset", "decades"), [(2, 33), (2, 9), (3e3, 9), (1e6, 1)])
def test_cosine_is_exact_in_every_cascade_stage_for_any_norms_and_angles(n_features, n_clusters, offset, decades):
    rng = np.random.default_rng(0)
    X = ((rng.normal(size=(2500, n_features)) + offset) * 10 ** rng.uniform(-decades, decades, (2500, 1))).astype("f4")
    model = KMeans(n_clusters, metric="cosine", effort="plain", max_iter=6, tol=0, random_state=0).fit(X)
    assert_exact_under_metric(model, X)
    distances = oracle.compute_distances(X, model.cluster_centers_, "cosine")
    assert_allclose(distances[np.arange(len(X)), model.labels_], distances.min(axis=1), rtol=1e-8)
    assert_allclose(np.linalg.norm(oracle.to_float64(model.cluster_centers_), axis=1), 1, rtol=1e-7)


def test_cosine_centers_are_mean_directions_and_ignore_zero_rows():
    X = np.array([[0, 0], [3, 0], [0, 500], [0, 0], [-1e-3, 0], [-7, 0], [-1, 0]])
    model = KMeans(2, metric="cosine", init=[[-5, 0], [1, 1]]).fit(X)
    assert_allclose(model.cluster_centers_, [[-1, 0], [0.5**0.5] * 2])
    assert model.labels_.tolist() == [0, 1, 1, 0, 0, 0, 0]
    assert_exact_under_metric(model, X)


@pytest.mark.parametrize(("p", "scale"), [(100, 1e-4), (100, 1e4), (3, 1e-200), (3, 1e200), (1.5, 1e300)])
def test_best_run_is_selected_when_costs_overflow_or_underflow(p, scale):
    X, groups = oracle.make_blobs([60, 50, 40, 30], 3, separation=9)
    model = KMeans(4, metric="minkowski", p=p, init="random", n_init=8, random_state=0).fit(X * scale)
    assert_array_equal(model.labels_, groups)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_cosine_centers_of_empty_clusters_have_unit_norm():
    for X, k in (np.array([[1.0, 0], [2, 0], [0, 1], [0, 3]]), 3), (np.ones((30, 3)), 4):
        model = KMeans(k, metric="cosine", random_state=0).fit(X)
        assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1)
        assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("seed", range(6))
def test_cosine_terminates_with_fewer_directions_than_clusters(dtype, seed):
    X = np.random.default_rng(seed).normal(size=(4, 3)).repeat(3, axis=0).astype(dtype)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(4\)"):
        model = KMeans(8, metric="cosine", random_state=0).fit(X)
    assert_array_equal(model.labels_, model.predict(X))


def test_cosine_center_of_opposite_rows_has_unit_norm():
    model = KMeans(1, metric="cosine", random_state=0).fit([[1, 0], [-1, 0]])
    assert (abs(model.cluster_centers_).tolist(), model.inertia_) == ([[1, 0]], 2)


def test_cosine_does_not_copy_the_rows():
    X = np.random.default_rng(0).random((100_000, 64), "f4")
    model = KMeans(8, metric="cosine", max_iter=3, tol=0, working_memory="4MB", random_state=0)
    assert oracle.measure_peak_bytes(lambda: model.fit(X)) < 4e6 + 48 * len(X)


@parametrize_metric
def test_choose_k_scores_with_the_fit_metric(options):
    X, _ = oracle.make_blobs([40, 30, 20], 3, separation=0)
    X += 15 * np.eye(3)[np.arange(90) % 3]
    choice = choose_k(X, range(1, 6), random_state=0, **options)
    distances = oracle.compute_distances(X, X, options["metric"], options.get("p"))
    assert choice.best_k == 3
    assert choice.scores["silhouette"][2] == pytest.approx(
        oracle.compute_silhouettes(distances, choice.model().labels_).mean()
    )


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({"metric": "chebyshev"}, np.eye(2), "metric must be one of"),
        ({"metric": "minkowski", "p": 0.5}, np.eye(2), "p must be a number of at least 1"),
        ({"metric": "minkowski", "p": np.inf}, np.eye(2), "p must be finite"),
        ({"metric": "cosine"}, np.zeros((3, 2)), "none has a direction"),
        ({"metric": "cosine", "init": [[0, 0]]}, np.eye(2), "init has a row of zeros"),
        ({"metric": "cosine"}, [[1, np.nan]], "NaN at row 0, column 1"),
    ],
)
def test_invalid_input_raises_a_specific_error(options, X, message):
    with pytest.raises(ValueError, match=message):
        KMeans(1, **options).fit(X)
