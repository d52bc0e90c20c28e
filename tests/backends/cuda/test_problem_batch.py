"""The CUDA solver for many problems, against the Array API implementation and brute force."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oracle

pytest.importorskip("triton", reason="Triton is not installed")

from xpmeans import MultiKMeans
from xpmeans._backends import gpu_dispatch
from xpmeans._backends.array_api.problem_batch import ArrayApiProblemBatch
from xpmeans._backends.cuda.multi.batch import CudaProblemBatch
from xpmeans._backends.problem_batch import BatchRows, LloydOptions, SeedingOptions
from xpmeans._utils.array_api import move_array, to_numpy
from xpmeans.exceptions import DeviceFallbackWarning

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def create_batches(gpu, X, weights=None):
    """Return the CUDA batch and the Array API batch for `X` (n_problems, n_samples, n_features)."""
    n_problems, n_samples, n_features = X.shape
    X = X.reshape(-1, n_features)
    rows = BatchRows(X, np.arange(len(X)), np.full(n_problems, n_samples), weights, is_cosine=False)
    batches = CudaProblemBatch(rows._replace(X=move_array(X, gpu.xp, gpu.device)), gpu), ArrayApiProblemBatch(rows)
    for batch in batches:
        batch.set_range(batch.compute_max_abs())
    return batches


def assert_exact_labels(model, X):
    centers, labels = to_numpy(model.cluster_centers_), to_numpy(model.labels_)
    for problem, rows in enumerate(X):
        sq_dist = oracle.compute_sq_distances(rows, centers[problem])
        assert_array_equal(labels[problem], np.nanargmin(sq_dist, axis=1))
        assert_allclose(to_numpy(model.inertia_)[problem], np.nanmin(sq_dist, axis=1).sum(), rtol=1e-6)


@pytest.mark.parametrize("n_features", [17, *(pytest.param(size, marks=pytest.mark.gpu) for size in (1, 16, 64, 300))])
def test_self_test_passes(gpu, n_features):
    matches = gpu_dispatch.check_kernels(gpu, gpu_dispatch.BatchFormat(n_features))
    assert [name for name, is_match in matches.items() if not is_match] == []


@pytest.mark.parametrize("n_features", [2, 17])
def test_assignment_breaks_ties_and_skips_problems_and_centers(gpu, n_features):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(3, 30, n_features)) * np.array([1e-200, 1, -(2.0**300)])[:, None, None]
    batches = create_batches(gpu, X)
    clusters = np.tile(np.arange(6), (3, 1))
    centers = batches[1].get_scaled_rows(clusters % 5)
    with np.errstate(invalid="ignore"):
        actual, expected = (batch.assign_labels(centers, np.array([1, 0, 6])) for batch in batches)
    assert_array_equal(*(to_numpy(batch.get_labels(clusters)) for batch in batches))
    assert actual.has_ties[2]
    assert_allclose(actual.costs[::2], expected.costs[::2], rtol=1e-12)
    assert_allclose(
        actual.removal_costs[::2], expected.removal_costs[::2], rtol=0.05, atol=1e-3 * actual.costs[2].sum()
    )
    assert all(np.isfinite(values).all() for values in actual)


@pytest.mark.parametrize("by_distance", [True, False])
def test_seeds_skip_duplicates_and_rows_without_weight(gpu, by_distance):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2, 40, 2))
    X[1] = X[1, np.arange(40) % 2]
    batches = create_batches(gpu, X, rng.random(80) * (np.arange(80) % 5 > 0))
    options = SeedingOptions(rng.random((3, 8 if by_distance else 1)), by_distance, excludes_own_cost=False)
    arguments = np.zeros((2, 3, 2)), np.zeros(2, np.intp), np.full(2, 3), options
    actual, expected = (batch.choose_seeds(*arguments) for batch in batches)
    assert_array_equal(actual[0], expected[0])
    assert (actual % 5 > 0).all()
    assert actual[1, 0] % 2 != actual[1, 1] % 2
    assert actual[1, 2] == actual[1, 1]


def test_iterations_relocate_empty_clusters(gpu):
    batches = create_batches(gpu, np.random.default_rng(0).normal(size=(2, 30, 2)))
    centers = batches[1].get_scaled_rows(np.array([[0, 0, 1], [0, 1, 2]]))
    actual, expected = (batch.run_lloyd(centers, np.array([3, 2]), LloydOptions(2)) for batch in batches)
    assert_allclose(actual.centers, expected.centers, rtol=1e-12)


def test_launches_and_transfers_do_not_grow_with_the_number_of_problems(simulated_gpu, transfers):
    rows = np.random.default_rng(0).normal(size=(30, 2)).astype(np.float32)
    counts = []
    centers = []
    for n_problems in 1, 4:
        previous_launches = simulated_gpu.launches.copy()
        transfers.clear()
        X = np.stack([rows * 2**problem for problem in range(n_problems)])
        model = MultiKMeans(2, effort="plain", max_iter=2, random_state=0, device="cuda").fit(X)
        counts.append((simulated_gpu.launches - previous_launches, len(transfers)))
        centers.append(model.cluster_centers_[0])
        assert_exact_labels(model, X)
    assert counts[0] == counts[1]
    assert_array_equal(*centers)
    launches = counts[0][0]
    assert (launches["evaluate_trials"], launches["assign_low_dim"], launches.total()) == (3, 3, 37)


def test_failed_self_test_falls_back_to_array_operations(simulated_gpu, monkeypatch):
    simulated_gpu.enable_self_tests()
    monkeypatch.setattr(gpu_dispatch, "check_kernels", lambda *_: {"labels of many problems": False})
    X = np.random.default_rng(0).normal(size=(2, 30, 2))
    with pytest.warns(DeviceFallbackWarning, match="labels of many problems"):
        model = MultiKMeans(2, effort="plain", random_state=0, device="cuda").fit(X)
    assert_exact_labels(model, X)
    assert not simulated_gpu.launches


@pytest.mark.gpu
@pytest.mark.parametrize("effort", ["fast", "plain", "refined"])
@pytest.mark.parametrize(
    ("shape", "n_clusters"), [((4, 4096, 64), 256), ((3, 1000, 300), 70), ((2000, 150, 10), 4), ((4096, 256, 1), 16)]
)
def test_fit_is_exact_and_independent_of_the_batch(shape, n_clusters, effort):
    X = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    model = MultiKMeans(n_clusters, effort=effort, random_state=0, device="cuda")
    first_labels = model.fit(X[:2]).labels_
    assert_exact_labels(model.fit(X), X)
    assert_array_equal(model.labels_[:2], first_labels)
    assert_array_equal(model.predict(X), model.labels_)
