"""Queued iterations, pruning and prediction on a GPU: results, launch counts and synchronization counts."""

from collections import Counter

import array_api_strict as strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oracle
from xpmeans import KMeans, solvers
from xpmeans._utils.array_api import move_array, to_numpy

pytest.importorskip("triton", reason="Triton is not installed")

from xpmeans._backends.cuda import compiler, rerank
from xpmeans._backends.cuda.common import AMBIGUOUS_COUNT

StrictArray = type(strict.asarray(0))


@pytest.fixture
def counts(simulated_gpu, monkeypatch):
    """Count the "waits" for the simulated device and the "arrays" created on it, including views."""
    counts = Counter()

    def count_calls(owner, name, key, is_counted=lambda *arguments: True):
        function = getattr(owner, name)

        def call(array, *arguments, **options):
            counts[key] += array.device == simulated_gpu.device and is_counted(*arguments)
            return function(array, *arguments, **options)

        monkeypatch.setattr(owner, name, call)

    for name in "__bool__", "__float__", "__int__", "__index__":
        count_calls(StrictArray, name, "waits")
    count_calls(StrictArray, "to_device", "waits", lambda device: device != simulated_gpu.device)
    # The host has to wait for the length of these results.
    count_calls(strict, "nonzero", "waits")
    count_calls(StrictArray, "__getitem__", "waits", lambda key: getattr(key, "dtype", None) == strict.bool)
    create = StrictArray._new

    def count_array(*arguments, **options):
        counts["arrays"] += 1
        return create(*arguments, **options)

    monkeypatch.setattr(StrictArray, "_new", staticmethod(count_array))
    return counts


@pytest.fixture
def launches(simulated_gpu, monkeypatch):
    """Record each launch's kernel name, and copies of its small int32 arguments from before it ran."""
    launches = []
    run_variant = compiler.run_variant

    def record_launch(gpu, variant, n_programs, values):
        named = dict(zip(variant.kernel.arg_names, values, strict=False))
        copied = {name: to_numpy(named[name]).copy() for name in {"status", "list_lengths", "ambiguous"} & set(named)}
        launches.append((variant.kernel.__name__, copied))
        run_variant(gpu, variant, n_programs, values)

    monkeypatch.setattr(compiler, "run_variant", record_launch)
    return launches


def upload(gpu, array):
    return move_array(array, gpu.xp, gpu.device)


def generate_groups(n_samples, n_features, n_groups, spread):
    rng = np.random.default_rng(0)
    means = spread * rng.standard_normal((n_groups, n_features))
    return (means[np.arange(n_samples) % n_groups] + rng.standard_normal((n_samples, n_features))).astype(np.float32)


@pytest.mark.parametrize(("algorithm", "n_clusters"), [("lloyd", 4), ("hamerly", 4), ("elkan", 20)])
def test_an_iteration_takes_at_most_ten_operations_and_no_allocation(simulated_gpu, counts, algorithm, n_clusters):
    rows = upload(simulated_gpu, oracle.make_hard_data("noise", 1000, 17))
    measurements = []
    for max_iter in 5, 8:
        counts.clear()
        earlier_launches = simulated_gpu.launches.total()
        result = getattr(solvers, algorithm)(rows, rows[:n_clusters, :] / 4, max_iter=max_iter, tol=0)
        assert result.n_iter == max_iter
        measurements.append([simulated_gpu.launches.total() - earlier_launches, counts["arrays"], counts["waits"]])
    launch_count, array_count, wait_count = np.subtract(measurements[1], measurements[0]) / 3
    assert (5 < launch_count <= 10, array_count, wait_count) == (True, 0, 0)


def test_the_host_synchronizes_at_most_once_in_four_iterations(simulated_gpu, counts):
    rows = upload(simulated_gpu, np.linspace(0, 1, 400)[:, None])
    wait_counts = []
    for max_iter in 1, 13:
        counts.clear()
        assert solvers.lloyd(rows, rows[:12:3, :] + 0.002, max_iter=max_iter, tol=1e-12).n_iter == max_iter
        wait_counts.append(counts["waits"])
    assert 0 < wait_counts[1] - wait_counts[0] <= 12 / 4


def test_a_fast_fit_waits_at_most_15_times_and_predict_once(simulated_gpu, counts):
    rows = upload(simulated_gpu, generate_groups(12_000, 32, 60, spread=2))
    model = KMeans(48, effort="fast", random_state=0).fit(rows)
    assert 0 < counts.pop("waits") <= 15
    labels = model.predict(rows)
    assert counts["waits"] == 1
    assert_array_equal(to_numpy(labels), oracle.find_nearest_centers(rows, model.cluster_centers_))


@pytest.mark.parametrize("algorithm", ["lloyd", "hamerly"])
@pytest.mark.parametrize("event", ["empty", "stale", "converged"])
def test_queued_iterations_stop_where_the_host_is_needed(gpu, algorithm, event):
    # The middle cluster loses both its rows in the second iteration; or it keeps one, far from the shift point.
    values = {"empty": [0, 0.9, 1.1, 2.9, 3.1, 4], "stale": [0, 0.9, 1.1, 2, 2.9, 3.1, 4], "converged": [0, 1, 2, 3, 4]}
    rows = np.array(values[event] + [0.8, 3.2] * (4 if event != "converged" else 0))[:, None] + 1e3
    initial_centers = np.array([[0.0], [2.0], [4.0]]) + 1e3
    expected = getattr(solvers, algorithm)(rows, initial_centers, max_iter=8, tol=0)
    actual = getattr(solvers, algorithm)(upload(gpu, rows), upload(gpu, initial_centers), max_iter=8, tol=0)
    assert (actual.n_iter, actual.converged, actual.n_iter < 8) == (expected.n_iter, True, True)
    assert_array_equal(to_numpy(actual.labels), expected.labels)
    assert_allclose(to_numpy(actual.centers), expected.centers, rtol=1e-13)
    assert_array_equal(actual.history["moved"], expected.history["moved"])
    assert_allclose(actual.history["inertia"], expected.history["inertia"], rtol=1e-7)


@pytest.mark.parametrize(("algorithm", "n_clusters"), [("yinyang", 260), ("elkan", 48)])
def test_group_bounds_prune_most_pairs_and_keep_lloyds_result(simulated_gpu, launches, algorithm, n_clusters):
    rows = generate_groups(4 * n_clusters, 20, n_clusters, spread=3)
    initial_centers = rows[:n_clusters] + np.random.default_rng(1).standard_normal((n_clusters, 20), np.float32)
    result = getattr(solvers, algorithm)(
        upload(simulated_gpu, rows), upload(simulated_gpu, initial_centers), max_iter=2, tol=0
    )
    assert_array_equal(to_numpy(result.labels), oracle.run_lloyd(rows, initial_centers, max_iter=2)[1])
    first, *_, last = [arrays["list_lengths"].sum() for name, arrays in launches if name == "assign_by_group"]
    assert last < len(rows) / 4 < first


def test_most_near_ties_are_decided_from_two_candidates(simulated_gpu, launches):
    rows = oracle.make_hard_data("noise", 3000, 64).astype(np.float32)
    centers = oracle.make_hard_data("noise", 512, 64, seed=1).astype(np.float32)
    model = KMeans(512, init=centers, max_iter=1, tol=0).fit(centers)
    labels = model.predict(upload(simulated_gpu, rows))
    assert_array_equal(to_numpy(labels), oracle.find_nearest_centers(rows, model.cluster_centers_))
    (arrays,) = [arrays for name, arrays in launches if name == "rerank_exact"]
    runners_up = arrays["ambiguous"][: arrays["status"][AMBIGUOUS_COUNT.value], rerank.RUNNER_UP.value]
    assert 0 < len(runners_up) < 0.03 * len(rows)
    assert (runners_up >= 0).mean() > 0.75


@pytest.mark.parametrize("n_features", [3, 20])
@pytest.mark.parametrize("magnitude", [1e-200, 1e-12, 1e-8, 1, 1e8, 1e12, 1e200])
def test_predict_on_resident_rows_is_exact_at_any_magnitude(gpu, n_features, magnitude):
    rows = oracle.make_hard_data("noise", 100, n_features)
    model = KMeans(9, init=rows[:9] * magnitude, max_iter=1, tol=0).fit(rows * magnitude)
    labels = model.predict(upload(gpu, rows * magnitude))
    assert_array_equal(to_numpy(labels), oracle.find_nearest_centers(rows, model.cluster_centers_ / magnitude))


@pytest.mark.parametrize("n_features", [3, 20, 300])
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_predict_on_resident_rows_reports_non_finite_values(gpu, n_features, value, name):
    rows = oracle.make_hard_data("noise", 100, n_features).astype(np.float32)
    model = KMeans(9, init=rows[:9], max_iter=1, tol=0).fit(rows)
    rows[77, 2] = value
    with pytest.raises(ValueError, match=f"{name} at row 77, column 2"):
        model.predict(upload(gpu, rows))
