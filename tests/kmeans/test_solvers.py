"""The four algorithms on every backend, compared with a reference implementation of Lloyd's algorithm."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans as ScikitKMeans

import oracle
from oracle import ALGORITHMS
from xpmeans import solvers
from xpmeans._utils.array_api import to_numpy

parametrize_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def run_solver(xp, algorithm, X, centers, weights=None, **options):
    """Call the function of `xpmeans.solvers` named `algorithm` on arrays of the backend `xp`."""
    weights = None if weights is None else xp.asarray(weights)
    return getattr(solvers, algorithm)(xp.asarray(X), xp.asarray(centers), sample_weight=weights, **options)


@parametrize_algorithm
@pytest.mark.parametrize("weighted", [False, True])
def test_every_iteration_matches_reference_lloyd(xp, algorithm, weighted):
    X = (oracle.make_hard_data("noise", 700, 5) + 10).astype(xp.float)
    weights = np.random.default_rng(1).uniform(0.5, 300, 700).astype(xp.float) if weighted else None
    centers, labels, history = oracle.run_lloyd(X, X[:40], weights)
    result = run_solver(xp, algorithm, X, X[:40], weights, tol=0)
    rtol = 1e-10 if xp.has_float64 else 1e-3
    assert_array_equal(to_numpy(result.labels), labels)
    assert_allclose(to_numpy(result.centers), centers, rtol=rtol)
    assert_allclose(result.history.tolist(), history, rtol=rtol)
    assert (result.n_iter, result.converged) == (len(history), True)
    oracle.assert_exact_result(X, result.centers, result.labels, result.inertia, weights)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_tol_is_relative_to_the_variance_even_far_from_the_origin(xp, scale):
    X = ((oracle.make_hard_data("noise", 600, 2) + 1000) * scale).astype(xp.float)
    _, _, history = oracle.run_lloyd(X, X[:7], tol=1e-2)
    assert run_solver(xp, "lloyd", X, X[:7], tol=1e-2).n_iter == len(history) < len(oracle.run_lloyd(X, X[:7])[2])


@parametrize_algorithm
def test_labels_match_the_final_centers_at_max_iter(xp, algorithm):
    X = oracle.make_hard_data("noise", 500, 3).astype(np.float32)
    result = run_solver(xp, algorithm, X, X[:35], max_iter=2)
    assert (result.n_iter, result.converged) == (2, False)
    oracle.assert_exact_result(X, result.centers, result.labels, result.inertia)


@parametrize_algorithm
def test_empty_clusters_are_relocated_as_in_scikit_learn(xp, algorithm):
    X = oracle.make_hard_data("noise", 400, 2).astype(xp.float)
    initial_centers = np.vstack([X[:9], X[:4] + 1000])
    baseline = ScikitKMeans(13, init=initial_centers, tol=0).fit(X.astype(np.float64))
    result = run_solver(xp, algorithm, X, initial_centers, tol=0)
    assert len(set(zip(to_numpy(result.labels).tolist(), baseline.labels_, strict=True))) == 13
    assert (result.inertia, result.n_iter) == (pytest.approx(baseline.inertia_, rel=1e-5), baseline.n_iter_)


def test_identical_initial_centers_leave_no_empty_cluster_after_one_iteration(xp):
    X = np.repeat(np.arange(12.0)[:, None] * [1, -1], 9, axis=0)
    result = run_solver(xp, "hamerly", X, np.zeros((12, 2)), max_iter=1)
    assert len(set(to_numpy(result.labels).tolist())) == 12


@pytest.mark.parametrize("huge_value", ["row", "weight"])
def test_means_stay_accurate_after_a_huge_value_is_added_and_removed(xp, huge_value):
    X, groups = oracle.make_blobs([40, 40], 2, separation=10)
    if huge_value == "row":  # it is assigned to cluster 1, then relocated to the empty cluster
        X = np.vstack([X, [1e18, 1e18]])
        weights = np.ones(81)
        initial_centers = [[0, 0], [10, 10], [-1e3, -1e3]]
    else:  # it is assigned to cluster 1, whose center then moves to the rows at 1e3
        X = np.vstack([X + 1000 * groups[:, None], [400, 400], [-2, -2]])
        weights = np.r_[np.ones(80), 1e18, 1e22]
        initial_centers = [[-2, -2], [1000, 1000], [5000, 5000]]
    X = X.astype(xp.float)
    weights = weights.astype(xp.float)
    result = run_solver(xp, "lloyd", X, np.array(initial_centers, float), weights, tol=0)
    expected = oracle.compute_cluster_means(X, to_numpy(result.labels), oracle.to_float64(weights))
    assert_allclose(to_numpy(result.centers), expected, rtol=1e-12 if xp.has_float64 else 1e-5)


@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e35), ("f4", 1e-33), ("f8", 1e305), ("f8", 1e-305)])
@pytest.mark.parametrize("algorithm", ["lloyd", "elkan"])
def test_result_is_correct_when_squares_overflow_or_underflow(xp, algorithm, dtype, scale):
    if dtype == "f8" and not xp.has_float64:
        pytest.skip("the device has no float64")
    X, groups = oracle.make_blobs([50, 40, 30], 3)
    X = ((X - 50) * scale).astype(dtype)
    with np.errstate(all="raise"):
        result = run_solver(xp, algorithm, X, X[np.unique(groups, return_index=True)[1]])
    assert_array_equal(to_numpy(result.labels), groups)
    assert_allclose(
        oracle.to_float64(result.centers) / scale,
        oracle.compute_cluster_means(oracle.to_float64(X) / scale, groups),
        atol=1e-4,
    )


@parametrize_algorithm
def test_extreme_outlier_does_not_change_other_labels(xp, algorithm):
    if not xp.has_float64:
        pytest.skip("the device has no float64")
    X = oracle.make_hard_data("noise", 300, 3)
    _, labels, _ = oracle.run_lloyd(X, X[:35])
    outlier = np.full((1, 3), 1e250)
    result = run_solver(xp, algorithm, np.vstack([X, outlier]), np.vstack([X[:35], outlier]), tol=0)
    assert_array_equal(to_numpy(result.labels), [*labels, 35])


@pytest.mark.parametrize("xp", ["kernels", "numpy"], indirect=True)
@given(
    kind=st.sampled_from(sorted(oracle.HARD_DATA_GENERATORS)),
    n_samples=st.integers(1, 400),
    n_features=st.integers(1, 70),
    cluster_fraction=st.floats(0, 1),
    dtype=st.sampled_from(["f4", "f8"]),
    weighted=st.booleans(),
    max_iter=st.sampled_from([1, 3, 300]),
    seed=st.integers(0, 2**16),
)
def test_algorithms_are_exact_and_bitwise_identical(
    xp, kind, n_samples, n_features, cluster_fraction, dtype, weighted, max_iter, seed
):
    rng = np.random.default_rng(seed)
    X = oracle.make_hard_data(kind, n_samples, n_features, seed).astype(dtype)
    initial_centers = X[rng.integers(n_samples, size=max(1, round(cluster_fraction * min(n_samples, 80))))]
    weights = np.r_[1, rng.choice([0, 1e-6, 1, 1e6], n_samples - 1)] if weighted else np.ones(n_samples)
    first, *others = (
        run_solver(xp, algorithm, X, initial_centers, weights, max_iter=max_iter, tol=0) for algorithm in ALGORITHMS
    )
    oracle.assert_exact_result(X, first.centers, first.labels, first.inertia, weights)
    n_distinct = len(np.unique(X[weights > 0], axis=0))
    assert (
        len(set(first.labels[weights > 0]))
        == len(initial_centers) - first.n_empty
        == min(len(initial_centers), n_distinct)
    )
    assert first.converged or max_iter < 300
    for other in others:
        assert (other.inertia, other.history.tobytes()) == (first.inertia, first.history.tobytes())
        assert_array_equal(other.centers, first.centers)
        assert_array_equal(other.labels, first.labels)


def test_xp_argument_selects_the_namespace():
    import array_api_strict

    X = oracle.make_hard_data("noise", 50, 2)
    result = solvers.lloyd(X, X[:3].tolist(), xp=array_api_strict)
    assert result.labels.__array_namespace__() is array_api_strict
    assert_array_equal(to_numpy(result.labels), solvers.lloyd(X, X[:3]).labels)
