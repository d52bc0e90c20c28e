"""The `effort` presets, their local search, and the subsamples and coresets that it runs on."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans as ScikitKMeans
from sklearn.datasets import load_digits, load_iris

import oracle
from xpmeans import KMeans
from xpmeans._execution import dataset as dataset_module
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.initialization import coreset, kmeans_plusplus
from xpmeans._kmeans.local_search import random_swap
from xpmeans._utils.array_api import to_numpy
from xpmeans._validation.parameters import Resources

EFFORTS = ["fast", "plain", "refined", "thorough"]
parametrize_effort = pytest.mark.parametrize("effort", EFFORTS)


def make_grid_blobs(grid_size, rows_per_group, n_features=2):
    """Return blobs so close that k-means++ nearly always puts two centers in one of them, and their true centers."""
    rng = np.random.default_rng(0)
    centers = np.zeros((grid_size**2, n_features))
    centers[:, :2] = 6 * np.indices((grid_size, grid_size)).reshape(2, -1).T
    std = np.r_[1, 1, np.full(n_features - 2, 0.1)]
    means = rng.permutation(np.repeat(centers, rows_per_group, axis=0))
    return means + std * rng.normal(size=means.shape), centers


def count_missed_centers(model, centers):
    """Return how many of the true `centers` are not the nearest one of any fitted center."""
    return len(centers) - len(set(oracle.find_nearest_centers(model.cluster_centers_, centers)))


def compute_optimal_inertia_1d(values, n_clusters):
    """Return the optimal inertia by dynamic programming: an optimal cluster is an interval of the sorted values."""
    values = np.sort(values)
    n = len(values)
    interval_costs = np.full((n + 1, n + 1), np.inf)
    for start, stop in itertools.combinations(range(n + 1), 2):
        interval_costs[start, stop] = values[start:stop].var() * (stop - start)
    prefix_costs = interval_costs[0]
    for _ in range(n_clusters - 1):
        prefix_costs = (prefix_costs[:, None] + interval_costs).min(axis=0)
    return prefix_costs[n]


@pytest.mark.parametrize("seed", range(3))
def test_thorough_finds_the_global_optimum_in_1d(seed):
    values = np.random.default_rng(seed).lognormal(size=120)
    model = KMeans(12, effort="thorough", random_state=seed).fit(values[:, None])
    assert model.inertia_ == pytest.approx(compute_optimal_inertia_1d(values, 12))


def test_default_effort_finds_the_iris_optimum(xp):
    X = xp.asarray(load_iris().data)
    for seed in range(4):
        assert KMeans(3, random_state=seed).fit(X).inertia_ == pytest.approx(78.851441, abs=1e-4)


def test_default_effort_has_lower_inertia_than_ten_restarts():
    X = load_digits().data
    inertia, baseline_inertia = (
        np.mean([estimator_class(30, random_state=seed, n_init=n_init).fit(X).inertia_ for seed in range(3)])
        for estimator_class, n_init in ((KMeans, 1), (ScikitKMeans, 10))
    )
    assert inertia < baseline_inertia


@pytest.mark.parametrize(("rows_per_group", "n_features"), [(40, 2), (300, 2), (3000, 2), (200, 100)])
def test_default_effort_recovers_every_blob(rows_per_group, n_features):
    X, centers = make_grid_blobs(7, rows_per_group, n_features)
    n_missed = {
        effort: sum(
            count_missed_centers(KMeans(49, effort=effort, random_state=seed).fit(X), centers) for seed in range(4)
        )
        for effort in ("plain", "refined")
    }
    assert n_missed["plain"] > n_missed["refined"] == 0


def test_split_merge_alone_escapes_a_local_minimum(xp, monkeypatch):
    monkeypatch.setattr(random_swap, "MAX_COPIED_VALUES", 0)
    X, centers = make_grid_blobs(3, 30)
    initial_centers = np.vstack([centers[:-1], centers[0] + 0.5])
    assert count_missed_centers(KMeans(9, init=initial_centers).fit(X), centers) == 1
    model = KMeans(9, init=lambda *_, **__: initial_centers, n_init=1, random_state=0).fit(xp.asarray(X))
    assert count_missed_centers(model, centers) == 0


@pytest.mark.parametrize("effort", ["fast", "plain", "refined"])
def test_rare_outliers_become_singleton_clusters(effort):
    X = oracle.make_hard_data("noise", 400_000, 8)
    X[[5, 200_001, 399_999], :3] += 1e4 * np.eye(3)
    sizes = np.bincount(KMeans(8, effort=effort, random_state=0).fit(X).labels_)
    assert sizes[-3:].tolist() == [1, 1, 1]


@pytest.mark.parametrize("effort", ["fast", "plain", "refined"])
@pytest.mark.parametrize("n_samples", [20_000, 200_000])
def test_heavy_tailed_inertia_is_close_to_scikit_learn(effort, n_samples):
    X = np.random.default_rng(0).pareto(0.7, (n_samples, 4))
    inertias = [KMeans(40, effort=effort, random_state=seed).fit(X).inertia_ for seed in range(4)]
    assert max(inertias) < (1.01 if effort == "refined" else 1.3) * ScikitKMeans(40, random_state=0).fit(X).inertia_


def test_most_frequent_one_hot_categories_become_centers():
    frequencies = 1 / np.arange(1, 301)
    values = np.random.default_rng(0).choice(300, 5000, p=frequencies / frequencies.sum())
    rare_counts = np.sort(np.bincount(values))[:-99]  # in the optimum, these share one center
    model = KMeans(100, random_state=0).fit(np.eye(300, dtype=np.float32)[values])
    assert model.inertia_ < 1.03 * (rare_counts.sum() - rare_counts @ rare_counts / rare_counts.sum())


def test_fast_validates_the_rows_of_a_small_weighted_sample():
    X = oracle.make_hard_data("noise", 50_000, 4)
    weights = np.arange(50_000) < 40
    X[3, 0] = 1e200
    assert KMeans(16, effort="fast", random_state=0).fit(X, sample_weight=weights).cluster_centers_.max() == 1e200
    X[3, 0] = np.inf
    with pytest.raises(ValueError, match="infinity at row 3"):
        KMeans(16, effort="fast", random_state=0).fit(X, sample_weight=weights)


@parametrize_effort
def test_rows_of_negligible_weight_do_not_affect_centers(effort):
    X, groups = oracle.make_blobs([50_000, 20_000, 40, 30, 20], 2)
    weights = np.array([0, 1e-9, 1, 1, 1])[groups]
    model = KMeans(3, effort=effort, random_state=0).fit(X, sample_weight=weights)
    assert_allclose(model.cluster_centers_, oracle.compute_cluster_means(X, groups)[2:], atol=0.1)
    oracle.assert_exact_model(model, X, weights)


@pytest.mark.parametrize("effort", ["fast", "refined"])
@pytest.mark.parametrize("is_copied", [True, False])
def test_fit_on_a_subsample_labels_every_row(xp, monkeypatch, effort, is_copied):
    if xp.name == "interpreted":
        pytest.skip("too slow in the interpreter; the next test covers its samples")
    monkeypatch.setattr(dataset_module, "MIN_COPY_BUDGET_BYTES", 0)
    X, groups = oracle.make_blobs([15_000, 8_000, 3_000], 3)
    X = X.astype(np.float32)
    model = KMeans(3, effort=effort, working_memory=None if is_copied else 300_000, random_state=0).fit(xp.asarray(X))
    assert_array_equal(to_numpy(model.labels_), groups)
    oracle.assert_exact_model(model, X)
    assert model.history_["inertia"][-1] == pytest.approx(model.inertia_, rel=0.05)


@pytest.mark.parametrize("working_memory", [None, 9_000])
def test_coreset_preserves_the_weighted_cost_of_heavy_tails(xp, monkeypatch, working_memory):
    monkeypatch.setattr(dataset_module, "MIN_COPY_BUDGET_BYTES", 0)
    X = np.random.default_rng(0).standard_t(1.2, (3000, 2)).astype(xp.float)
    weights = np.arange(3000) % 3 / 2

    def measure_coreset(dataset):
        backend = dataset.build_backend()
        assignment = coreset.compute_assignment_costs(backend, backend.get_scaled_rows(slice(0, 3)))
        sample = coreset.draw_coreset(dataset, assignment, 600, np.random.default_rng(0)).backend
        labels = sample.xp.astype(sample.full(sample.n_samples, 0), sample.xp.int32)
        sq_dist = sample.compute_assigned_distances(sample.all_rows, backend.get_scaled_rows(slice(7, 8)), labels)
        return oracle.to_float64(sq_dist) / backend.scaling.scale**2, oracle.to_float64(sample.weights)

    sq_dist, coreset_weights = run_task(
        measure_coreset, xp.asarray(X), weights, 3, Resources(None, working_memory, None)
    )
    expected = np.average(oracle.compute_sq_distances(X, X[7:8])[:, 0], weights=weights)
    assert len(sq_dist) <= 600
    assert np.average(sq_dist, weights=coreset_weights) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(("n_local_trials", "growth_rate"), [(1, 1), (4, 0.125)])
def test_batched_plusplus_selects_each_distinct_row_once(xp, n_local_trials, growth_rate):
    X = np.repeat(oracle.make_hard_data("noise", 12, 2), np.arange(1, 13) ** 2, axis=0)

    def select_seeds(dataset):
        return to_numpy(
            kmeans_plusplus.run_batched_plusplus(
                dataset.build_backend(), 12, np.random.default_rng(0), int, n_local_trials, growth_rate
            )
        )

    indices = run_task(select_seeds, xp.asarray(X), None, 12, Resources(None, None, None))
    assert len(np.unique(X[indices], axis=0)) == 12


def test_fast_inertia_is_close_to_a_converged_run():
    X = oracle.make_hard_data("noise", 100_000, 6)
    model = KMeans(20, effort="fast", random_state=0).fit(X)
    baseline = ScikitKMeans(20, random_state=0).fit(X)
    assert model.inertia_ < 1.04 * baseline.inertia_
    oracle.assert_exact_model(model, X)


@pytest.mark.parametrize("variant", ["fast", "plain", "refined", "random", "array", "weighted"])
@pytest.mark.parametrize("n_features", [2, 60])
@pytest.mark.parametrize("invalid_rows", [np.s_[0:1], np.s_[20_001:20_002], np.s_[7::8]], ids=["first", "one", "many"])
def test_fit_without_a_validation_pass_detects_nan_and_outliers(variant, n_features, invalid_rows):
    X = oracle.make_hard_data("noise", 32_000, n_features).astype(np.float32)
    options = {"random": {"init": "random", "n_init": 1}, "array": {"init": X[1:9].copy()}, "weighted": {}}
    model = KMeans(8, random_state=0, max_iter=5, tol=0, **options.get(variant, {"effort": variant}))
    weights = np.ones(len(X)) if variant == "weighted" else None
    X[invalid_rows, 1] = np.nan
    with pytest.raises(ValueError, match=f"NaN at row {invalid_rows.start}, column 1"):
        model.fit(X, sample_weight=weights)
    X[invalid_rows, 1] = 1e15
    model.fit(X, sample_weight=weights)
    is_inlier = X[:, 1] < 1e15
    assert_array_equal(model.labels_[is_inlier], oracle.find_nearest_centers(X[is_inlier], model.cluster_centers_))
    assert model.inertia_ == pytest.approx(oracle.compute_inertia(X, model.cluster_centers_, model.labels_))


@pytest.mark.parametrize("effort", ["plain", "refined", "thorough"])
def test_array_init_runs_plain_lloyd_except_under_fast(effort):
    X = oracle.make_hard_data("noise", 20_000, 2)
    model = KMeans(5, init=X[:5], effort=effort, tol=1e-3).fit(X)
    assert_array_equal(model.labels_, oracle.run_lloyd(X, X[:5], tol=1e-3)[1])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("effort", ["fast", "refined"])
@given(
    kind=st.sampled_from(sorted(oracle.HARD_DATA_GENERATORS)),
    n_samples=st.integers(1, 300) | st.integers(8_000, 30_000),
    n_features=st.integers(1, 12),
    n_clusters=st.integers(1, 40),
    weighted=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_labels_are_exact_and_clusters_are_sorted_and_non_empty(
    effort, kind, n_samples, n_features, n_clusters, weighted, seed
):
    X = oracle.make_hard_data(kind, n_samples, n_features, seed)
    n_clusters = min(n_clusters, n_samples)
    weights = np.r_[1, np.random.default_rng(seed).choice([0, 1e-6, 1, 1e6], n_samples - 1)] if weighted else None
    model = KMeans(n_clusters, effort=effort, random_state=seed).fit(X, sample_weight=weights)
    oracle.assert_exact_model(model, X, weights)
    has_weight = slice(None) if weights is None else weights > 0
    assert len(set(model.labels_[has_weight])) == min(n_clusters, len(np.unique(X[has_weight], axis=0)))
    cluster_weights = np.bincount(model.labels_, weights)
    assert (np.diff(cluster_weights) <= 1e-9 * cluster_weights[0]).all()
