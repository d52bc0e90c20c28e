"""MultiKMeans against brute force, on the Numba kernels and on the Array API."""

import pickle
import re
from pathlib import Path

import array_api_strict
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import oracle
import xpmeans
from xpmeans import KMeans, MultiKMeans
from xpmeans._backends.array_api.problem_batch import ArrayApiProblemBatch
from xpmeans._kmeans import multi_fit
from xpmeans._utils.array_api import to_numpy

EFFORTS = "fast", "plain", "refined", "thorough"
ignore_convergence_warnings = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(params=["kernels", "array_api", "large"])
def solver(request, monkeypatch):
    """Each way to solve a problem: in a batch by either implementation, or as a `KMeans` fit."""
    if request.param == "array_api":
        monkeypatch.setenv("XPMEANS_BACKEND", "array_api")
    if request.param == "large":
        monkeypatch.setattr(multi_fit, "MAX_BATCHED_VALUES", 0)
    return request.param


def make_problems(n_problems=4, n_samples=70, n_features=3):
    """Return problems whose scales differ too much for one scaling."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_problems, n_samples, n_features)) + 100 * rng.normal(size=(n_problems, 1, n_features))
    return X * 10.0 ** rng.integers(-12, 12, (n_problems, 1, 1))


def assert_exact_problem(rows, centers, labels, inertia, weights=None, metric="euclidean"):
    used_clusters = np.flatnonzero(~np.isnan(centers[:, 0]))
    costs = oracle.compute_sq_distances(rows, centers[used_clusters])
    if metric == "cosine":
        costs = oracle.compute_distances(rows, centers[used_clusters], "cosine")
        assert_allclose(costs[np.arange(len(rows)), used_clusters.searchsorted(labels)], costs.min(axis=1), atol=1e-7)
        assert_allclose(np.linalg.norm(centers[used_clusters], axis=1), 1, rtol=1e-6)
    else:
        assert_array_equal(labels, used_clusters[costs.argmin(axis=1)])
    weights = np.ones(len(rows)) if weights is None else weights
    assert_allclose(inertia, costs.min(axis=1) @ weights, rtol=1e-5, atol=1e-12 * (metric == "cosine"))
    assert_array_equal(np.unique(labels[weights > 0]), used_clusters)


def assert_exact_model(model, X, weights=None, groups=None):
    centers, labels, inertia = map(to_numpy, (model.cluster_centers_, model.labels_, model.inertia_))
    for problem, key in enumerate(model.groups_):
        rows = problem if groups is None else groups == key
        problem_weights = None if weights is None else weights[rows]
        assert_exact_problem(X[rows], centers[problem], labels[rows], inertia[problem], problem_weights, model.metric)


def compute_fingerprint(model):
    return [array.tobytes() for array in (model.cluster_centers_, model.labels_, model.inertia_, model.n_iter_)]


def test_results_are_exact_and_in_the_namespace_of_the_input(xp):
    X = make_problems(3, 40).astype(np.float32)
    model = MultiKMeans(3, effort="plain", random_state=0).fit(xp.asarray(X))
    assert_exact_model(model, X)
    assert_array_equal(to_numpy(model.predict(xp.asarray(X))), to_numpy(model.labels_))
    expected = xp.asarray(X)
    for name in "cluster_centers_", "labels_", "inertia_", "n_iter_", "converged_", "n_clusters_":
        assert (type(getattr(model, name)), getattr(model, name).device) == (type(expected), expected.device)
    assert model.cluster_centers_.dtype == expected.dtype


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("effort", EFFORTS[:3])
def test_weighted_fit_is_exact_and_sorted_by_weight(solver, effort, metric):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(2, 60, 3))
    X[0, :3] = 0
    weights = rng.integers(0, 4, X.shape[:2]) * np.array([[1e-200], [1e200]])
    model = MultiKMeans(8, effort=effort, metric=metric, random_state=0).fit(X, sample_weight=weights)
    assert_exact_model(model, X, weights)
    assert_array_equal(model.predict(X), model.labels_)
    cluster_weights = np.bincount(model.labels_[1], weights[1] / 1e200)
    assert (np.diff(cluster_weights) <= 1e-9).all()


@ignore_convergence_warnings
@pytest.mark.parametrize("backend", ["auto", "array_api"])
@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(1, 50), min_size=1, max_size=4),
    n_features=st.integers(1, 3),
    n_clusters=st.integers(1, 9),
    effort=st.sampled_from(EFFORTS[:3]),
    max_iter=st.sampled_from([1, 300]),
    seed=st.integers(0, 99),
)
def test_groups_with_ties_use_as_many_clusters_as_distinct_rows(
    backend, sizes, n_features, n_clusters, effort, max_iter, seed
):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = rng.integers(0, 3, (len(groups), n_features)) * 0.1
    weights = np.where(
        np.isin(np.arange(len(X)), np.unique(groups, return_index=True)[1]), 1, rng.integers(0, 3, len(X))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XPMEANS_BACKEND", backend)
        model = MultiKMeans(n_clusters, effort=effort, max_iter=max_iter, random_state=seed)
        model.fit(X, sample_weight=weights, groups=groups)
        assert_array_equal(model.predict(X, groups=groups), model.labels_)
    assert_exact_model(model, X, weights, groups)
    distinct_counts = [len(np.unique(X[(groups == key) & (weights > 0)], axis=0)) for key in model.groups_]
    assert_array_equal(model.n_clusters_, np.minimum(distinct_counts, n_clusters))
    assert_array_equal(
        np.isnan(model.cluster_centers_).any(axis=2), np.arange(n_clusters) >= model.n_clusters_[:, None]
    )


@pytest.mark.parametrize("kind", oracle.HARD_DATA_GENERATORS)
@ignore_convergence_warnings
def test_hard_data_is_exact(kind):
    X = np.stack([oracle.make_hard_data(kind, 100, 5, seed) for seed in range(2)])
    assert_exact_model(MultiKMeans(9, random_state=0).fit(X), X)


@pytest.mark.parametrize("tol", [0, 1e-2])
def test_initial_centers_give_lloyds_algorithm(solver, tol):
    X = make_problems()
    weights = np.random.default_rng(2).random(X.shape[:2])
    model = MultiKMeans(5, init=X[:, :5], tol=tol).fit(X, sample_weight=weights)
    for problem, rows in enumerate(X):
        centers, _, history = oracle.run_lloyd(rows, rows[:5], weights[problem], tol=tol)
        assert_allclose(model.cluster_centers_[problem], centers, rtol=1e-12)
        assert model.n_iter_[problem] == len(history)
    assert model.converged_.all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_empty_clusters_are_relocated_as_in_kmeans(solver, metric):
    X = np.random.default_rng(3).normal(size=(3, 50, 2))
    init = X[:, [0, 0, 1, 0, 1, 2]]
    model = MultiKMeans(6, init=init, tol=0, metric=metric).fit(X)
    expected = [KMeans(6, init=centers, tol=0, metric=metric).fit(rows) for rows, centers in zip(X, init, strict=True)]
    assert_array_equal(model.labels_, [fit.labels_ for fit in expected])
    assert_array_equal(model.n_iter_, [fit.n_iter_ for fit in expected])


@ignore_convergence_warnings
def test_warm_start_keeps_cluster_indices_around_missing_centers(solver):
    X = np.array([[[0.0], [0], [0], [9]], [[0], [4], [9], [9]]])
    init = np.array([[[np.nan], [8], [1]]] * 2)
    model = MultiKMeans(3, init=init).fit(X)
    assert_array_equal(model.cluster_centers_[:, :, 0], [[np.nan, 9, 0], [4, 9, 0]])
    assert model.labels_.tolist() == model.predict(X).tolist() == [[2, 2, 2, 1], [2, 0, 1, 1]]


@pytest.mark.parametrize(("effort", "backend"), [("refined", "auto"), ("thorough", "auto"), ("refined", "array_api")])
def test_local_search_finds_every_blob(monkeypatch, effort, backend):
    monkeypatch.setenv("XPMEANS_BACKEND", backend)
    blobs = [oracle.make_blobs([6, 30] * 6, 2, seed=seed, separation=8) for seed in range(4)]
    optima = [oracle.compute_inertia(X, oracle.compute_cluster_means(X, labels), labels) for X, labels in blobs]
    model = MultiKMeans(12, init="random", n_init=1, effort=effort, random_state=0).fit([X for X, _ in blobs])
    assert_allclose(model.inertia_, optima, rtol=1e-6)


@pytest.mark.parametrize("separation", [0, 1e4])
def test_fast_warm_start_keeps_the_order_and_lowers_the_inertia(separation):
    """The shape selects int16 products, which are too coarse if the clusters form two distant regions."""
    rng = np.random.default_rng(7)
    true_labels = np.arange(500) % 25
    means = 3 * rng.normal(size=(2, 25, 17)) + separation * (np.arange(25) % 2)[:, None]
    X = means[:, true_labels] + rng.normal(size=(2, 500, 17)) / 2
    model = MultiKMeans(25, init=means + rng.normal(size=means.shape), effort="fast", tol=0).fit(X)
    assert_exact_model(model, X)
    assert_array_equal(model.labels_, [true_labels] * 2)
    assert_allclose(model.cluster_centers_, [oracle.compute_cluster_means(rows, true_labels) for rows in X])
    assert model.converged_.all()


def test_surplus_clusters_cost_no_search():
    X = make_problems(2, 20)
    with pytest.warns(ConvergenceWarning, match="fewer distinct rows"):
        model = MultiKMeans(50_000, random_state=0).fit(X)
    assert (model.n_clusters_.tolist(), model.inertia_.tolist()) == ([20, 20], [0, 0])


def test_restarts_keep_the_best_run_of_each_problem():
    X = make_problems(20)
    first, best = (MultiKMeans(6, effort="plain", n_init=n, random_state=0).fit(X).inertia_ for n in (1, 8))
    assert (best <= first).all()
    assert (best < first).mean() > 0.5


@pytest.mark.parametrize("effort", ["fast", "refined"])
def test_one_feature_reaches_the_optimum_of_all_contiguous_partitions(effort):
    X = np.sort(np.random.default_rng(4).standard_t(2, (3, 20, 1)), axis=1)
    partitions = [(first, second) for first in range(1, 19) for second in range(first + 1, 20)]
    optima = [min(sum(len(part) * part.var() for part in np.split(rows, cuts)) for cuts in partitions) for rows in X]
    assert_allclose(MultiKMeans(3, effort=effort).fit(X).inertia_, optima)


@pytest.mark.parametrize("effort", ["fast", "refined"])
@pytest.mark.parametrize("backend", ["auto", "array_api"])
def test_result_depends_only_on_the_problem_and_the_seed(monkeypatch, backend, effort):
    monkeypatch.setenv("XPMEANS_BACKEND", backend)
    X = make_problems(3, 1100 if effort == "fast" else 50)
    expected = MultiKMeans(8, effort=effort, random_state=0, n_threads=1).fit(X)
    strided = np.ascontiguousarray(X.transpose(1, 0, 2)).transpose(1, 0, 2)
    model = MultiKMeans(8, effort=effort, random_state=0, n_threads=2, working_memory=1).fit(strided)
    assert compute_fingerprint(model) == compute_fingerprint(expected)
    groups = np.repeat([0, 1], [45, X.shape[1]])
    model.set_params(working_memory=None).fit(np.concatenate([X[0, :45], X[2]]), groups=groups)
    assert_array_equal(model.cluster_centers_[1], expected.cluster_centers_[2])


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype(np.uint8),
        lambda X: X.astype(">f8"),
        lambda X: X.tolist(),
        np.asfortranarray,
        sparse.csr_array,
        pd.DataFrame,
    ],
)
def test_matrix_types_give_the_same_result(solver, convert):
    X = np.random.default_rng(5).integers(0, 200, (40, 2)).astype(float)
    groups = np.arange(40) % 2
    expected = MultiKMeans(2, init=[X[:2]] * 2).fit(X, groups=groups)
    model = clone(expected).fit(convert(X), groups=groups)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(model.predict(convert(X), groups=groups), expected.labels_)


@pytest.mark.parametrize(
    "keys",
    [
        ["b", "a"],
        [(2, "x"), (1, "y")],
        np.array(["2024-02-01", "2024-01-01"], "datetime64[D]"),
        pd.Categorical(["b", "a"]),
        [2.5, -1.0],
    ],
)
def test_keys_of_any_type_survive_pickle_and_save(tmp_path, keys):
    groups = [keys[i] for i in (0, 1, 0, 1)] if isinstance(keys, list) else keys[[0, 1, 0, 1]]
    X = pd.DataFrame({"a": [0.0, 5, 2, 9], "b": 1.0})
    model = MultiKMeans(2).fit(X, groups=groups)
    assert list(model.groups_) == [keys[1], keys[0]]
    model.save(tmp_path / "model")
    for restored in pickle.loads(pickle.dumps(model)), xpmeans.load(tmp_path / "model"):
        assert restored.get_params() == model.get_params()
        assert restored.predict(X[2:3], groups=groups[2:3]).tolist() == [1]
        assert restored.predict(X, groups=groups).tolist() == [0, 0, 1, 1]


def test_invalid_values_are_located(solver):
    X = make_problems()
    model = MultiKMeans(2, effort="plain").fit(X)
    X[2, 41, 1] = np.nan
    X[3, 0, 0] = np.inf
    for call in model.fit, model.predict, MultiKMeans(2, metric="cosine").fit:
        for layout in X, np.asfortranarray(X):
            with pytest.raises(ValueError, match="X has NaN in problem 2, at row 41, column 1"):
                call(layout)
    with pytest.raises(ValueError, match="X has NaN in group 'odd', at row 41, column 1"):
        model.fit(X[2], groups=["even", "odd"] * 35)
    with pytest.raises(ValueError, match="X has a masked entry in problem 2, at row 41, column 1"):
        model.fit(np.ma.masked_invalid(X))
    X[2:] = 0
    with pytest.raises(ValueError, match=r"In problem [23]: Every row of X .* is zero"):
        MultiKMeans(2, metric="cosine").fit(X)
    X[1, 0, 0] = 1e308
    X[1, 1:] *= 1e-100
    with pytest.raises(ValueError, match="In problem 1: The values span too wide a range"):
        model.fit(X)


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({}, {"X": np.ones((4, 2))}, "Without groups, X must be a 3D array .* is a matrix"),
        ({}, {"X": [1.0]}, r"has shape \(1,\)"),
        ({}, {"X": np.ones((2, 0, 1))}, r"X is empty: it has shape \(2, 0, 1\)"),
        ({}, {"groups": [0, 1]}, "With groups, X must be a 2D array"),
        ({}, {"X": np.ones((4, 2)), "groups": [0, 1]}, "groups has length 2, but X has 4 rows"),
        ({}, {"X": np.ones((2, 2)), "groups": [0, np.nan]}, "groups contains NaN at row 1"),
        ({}, {"sample_weight": np.ones(6)}, r"sample_weight has shape \(6,\); expected \(2, 3\)"),
        ({}, {"sample_weight": [[1, 1, 1], [1, 1, -1]]}, "sample_weight has -1.0 in problem 1, at row 2"),
        ({}, {"sample_weight": [[1, 1, 1], [0, 0, 0]]}, "In problem 1: sample_weight is zero for every row"),
        ({"init": np.ones((2, 1))}, {}, r"init has shape \(2, 1\); expected .* \(2, 2, 1\)"),
        ({"init": [[[1], [2]], [[np.nan], [np.nan]]]}, {}, "init has NaN in problem 1, at row 0, column 0"),
        ({"init": np.zeros((2, 2, 1)), "metric": "cosine"}, {}, "init has a row of zeros in problem 0"),
        ({"init": print}, {}, "accepts no callable"),
        ({"metric": "manhattan"}, {}, "metric must be one of 'euclidean', 'cosine'"),
        ({"effort": "best"}, {}, "effort must be one of"),
    ],
)
def test_invalid_arguments_are_named(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        MultiKMeans(2, **parameters).fit(**{"X": np.arange(6.0).reshape(2, 3, 1), **arguments})


def test_predict_rejects_input_that_does_not_match_the_fit():
    with pytest.raises(NotFittedError):
        MultiKMeans().predict(np.ones((1, 1, 1)))
    model = MultiKMeans(1).fit(np.eye(2), groups=["east", "west"])
    with pytest.raises(ValueError, match="the key 'north', which fit did not see, and 1 more"):
        model.predict(np.eye(3)[:, :2], groups=["west", "north", "zenith"])
    with pytest.raises(ValueError, match="the key 0,"):
        model.predict(np.eye(2), groups=[0, 0])
    with pytest.raises(ValueError, match=r"shape \(3, 1, 2\), but the model has 2 problems of 2 features"):
        model.predict(np.ones((3, 1, 2)))
    with pytest.raises(ValueError, match="3 features"):
        model.predict(np.ones((1, 3)), groups=["east"])


def test_one_warning_counts_the_affected_problems():
    X = make_problems()
    with pytest.warns(ConvergenceWarning, match="4 of 4 problems, such as problem 0, did not converge"):
        assert not MultiKMeans(5, effort="plain", max_iter=1, random_state=0).fit(X).converged_.any()
    X[2] = 7
    with pytest.warns(ConvergenceWarning, match="1 of 4 problems, such as problem 2, have fewer distinct rows"):
        assert MultiKMeans(5, random_state=0).fit(X).n_clusters_.tolist() == [5, 5, 1, 5]


@pytest.mark.parametrize("backend", ["auto", "array_api"])
def test_memory_stays_within_working_memory(monkeypatch, backend):
    monkeypatch.setenv("XPMEANS_BACKEND", backend)
    X = np.random.default_rng(6).normal(size=(100, 200, 40)).transpose(1, 0, 2)  # 6.4 MB, which has to be copied
    model = MultiKMeans(2, effort="fast", max_iter=1, random_state=0, working_memory="2MB")
    peak_bytes = oracle.measure_peak_bytes(lambda: model.fit(X))
    assert peak_bytes < 2e6 + 2 * (model.labels_.nbytes + model.cluster_centers_.nbytes)


def test_number_of_array_operations_does_not_grow_with_the_problems(monkeypatch):
    calls = []
    original = ArrayApiProblemBatch.find_nearest_centers
    monkeypatch.setattr(ArrayApiProblemBatch, "find_nearest_centers", lambda *args: calls.append(1) or original(*args))
    call_counts = []
    for n_problems in 1, 50:
        MultiKMeans(3, effort="fast", random_state=0).fit(
            array_api_strict.asarray(make_problems(1).repeat(n_problems, 0))
        )
        call_counts.append(len(calls))
    assert call_counts[1] == 2 * call_counts[0] > 0


def test_host_rows_are_clustered_on_a_requested_gpu(simulated_gpu):
    X = make_problems(2, 20).reshape(40, 3)
    groups = np.repeat([1, 0], 20)
    model = MultiKMeans(2, effort="plain", device="cuda", random_state=0).fit(X, groups=groups)
    assert (model.device_, type(model.labels_)) == ("cuda:0", np.ndarray)
    assert_exact_model(model, X, groups=groups)


def test_manual_loads_the_product_quantizer_into_faiss():
    """The manual's own test skips that block, because faiss is optional."""
    pytest.importorskip("faiss", reason="faiss is not installed")
    page = (Path(__file__).parents[2] / "docs" / "many-problems.md").read_text(encoding="utf-8")
    section = page.split("## Product quantization")[1].split("\n## ")[0]
    variables = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), variables)
    assert_array_equal(variables["index"].reconstruct_n(0, len(variables["codes"])), variables["decoded"])


def test_fast_effort_ends_at_the_means_if_the_first_step_is_within_tol(solver):
    centers = np.array([[[0.0, 0], [1e4, 0], [0, 1e4]]])
    X = np.tile(centers, (1, 20, 1)) + np.random.default_rng(0).normal(size=(1, 60, 2))
    model = MultiKMeans(3, effort="fast", init=centers + 9).fit(X)
    assert_allclose(model.cluster_centers_, X.reshape(1, 20, 3, 2).mean(axis=1))
    assert model.converged_.all()


def test_fast_effort_finds_rare_distant_rows(solver):
    rng = np.random.default_rng(0)
    labels = np.r_[14, 14, 14, 15, 15, 15, rng.integers(14, size=5000)]
    centers = rng.normal(0, 3000, (6, 16, 2))
    centers[1:, 14:] *= 100
    noise = rng.normal(size=(6, len(labels), 2))
    X = centers[:, labels] + noise
    model = MultiKMeans(16, effort="fast", random_state=0).fit(X)
    assert np.all(model.inertia_ <= np.sum(noise**2, axis=(1, 2)))
    assert_array_equal(model.labels_, model.predict(X))
    single = MultiKMeans(16, effort="fast", random_state=0).fit(X[:1])
    assert_array_equal(single.cluster_centers_[0], model.cluster_centers_[0])
