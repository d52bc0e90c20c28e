"""The assignment pass that prunes centers by projected codes: exact labels, valid bounds, and when it is chosen."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import oracle
from xpmeans import KMeans, solvers
from xpmeans._backends.cpu.assignment import projection_selector
from xpmeans._backends.cpu.assignment.principal_axes import find_principal_axes
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.cpu.compiler import HAS_VNNI, LANES
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.types import Assignment
from xpmeans._kmeans.assignment.grouped import group_similar_centers
from xpmeans._utils.parallel import ThreadPool

pytestmark = pytest.mark.skipif(LANES < 8, reason="the projected kernel needs AVX2")


def make_low_rank(rng, shape, rank):
    """Return rows in a random subspace, where the lower bound is tight and only its error terms keep it valid."""
    return rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))


def make_power_law(rng, shape):
    return rng.normal(size=shape) / np.arange(1, shape[1] + 1)


GENERATORS = oracle.HARD_DATA_GENERATORS | {
    "power-law": make_power_law,
    "rank-1": lambda rng, shape: make_low_rank(rng, shape, 1),
    "rank-3": lambda rng, shape: make_low_rank(rng, shape, 3),
    "rank-12-far": lambda rng, shape: make_low_rank(rng, shape, 12) + 1e4,
    "lattice": lambda rng, shape: rng.integers(6, size=(shape[0], 4)) @ rng.integers(-2, 3, size=(4, shape[1])) * 1.0,
    "outliers": lambda rng, shape: make_power_law(rng, shape) * np.where(rng.random((shape[0], 1)) < 0.03, 1e9, 1),
    "varied-norms": lambda rng, shape: make_low_rank(rng, shape, 5) * rng.lognormal(0, 1.5, size=(shape[0], 1)),
}


def create_backend(X, max_abs=None):
    scaling = Scaling.from_max_abs(
        max_abs or float(np.abs(X).max()), has_float64=True, rows_fit_float32=X.itemsize == 4
    )
    return CpuBackend(X, None, scaling, 2**30, ThreadPool(1))


def force_projection(monkeypatch, n_axes=32):
    """Use a projection on up to `n_axes` axes, whatever it costs."""
    monkeypatch.setattr(projection_selector, "MAX_WORK_FRACTION", math.inf)
    monkeypatch.setattr(projection_selector.ProjectionSelector, "_list_axis_counts", lambda *_: [n_axes])


@pytest.mark.parametrize("kind", GENERATORS)
@settings(max_examples=5)
@given(
    seed=st.integers(0, 2**32),
    n_clusters=st.integers(513, 600),
    n_features=st.integers(64, 100),
    n_axes=st.sampled_from([16, 32, 48]),
    dtype=st.sampled_from([np.float32, np.float64]),
    group_size=st.sampled_from([None, 1, 8, 128]),
)
def test_labels_are_exact_and_bounds_hold(kind, seed, n_clusters, n_features, n_axes, dtype, group_size):
    rng = np.random.default_rng(seed)
    points = GENERATORS[kind](rng, (n_clusters + 90, n_features)).astype(dtype)
    centers = points[:n_clusters]
    sq_distances = oracle.compute_sq_distances(centers, centers[:20])
    midpoints = (centers[:20] + centers[np.argsort(sq_distances, axis=0)[1]]) / 2
    X = np.concatenate([points[n_clusters - 5 :], midpoints])
    backend = create_backend(X, float(np.abs(points).max()))
    scaled_centers = centers.astype(np.float64) * backend.scaling.scale
    shifts = rng.random(n_clusters, np.float32)
    groups = group_size and group_similar_centers(backend, scaled_centers, shifts, group_size)
    group_indices = groups.group_indices if groups else np.zeros(n_clusters, int)
    lower_bounds = np.zeros((group_indices.max() + 1, len(X)), np.float32)
    state = Assignment(np.zeros(len(X), np.int32), np.full(len(X), np.inf, np.float32), lower_bounds)
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_projection(monkeypatch, n_axes)
        monkeypatch.setattr(projection_selector, "LOOSE_BOUNDS_PENALTY", 0)
        packed = backend.pack_centers(scaled_centers, groups)
        assert (packed.encoded.get_value() if groups else packed.encoded) is not None
        has_no_ties = backend.assign_labels(backend.all_rows, packed, state, np.arange(len(X), dtype=np.int32))

    sq_distances = oracle.compute_sq_distances(centers, X).T
    assert_array_equal(state.labels, sq_distances.argmin(axis=1))
    nearest, second = np.sort(sq_distances, axis=1)[:, :2].T
    assert has_no_ties == (nearest < second).all()
    scale = backend.scaling.scale * backend.scaling.bound_scale
    assert (state.upper_bounds >= np.sqrt(nearest) * scale).all()
    sq_distances[np.arange(len(X)), state.labels] = np.inf
    assert (np.sqrt(sq_distances) * scale >= state.lower_bounds[group_indices].T).all()


@pytest.mark.parametrize("solver", [solvers.lloyd, solvers.hamerly, solvers.yinyang])
def test_iterations_that_share_a_projection_match_the_oracle(monkeypatch, solver):
    force_projection(monkeypatch)
    X = make_power_law(np.random.default_rng(0), (1500, 64)).astype(np.float32)
    result = solver(X, X[:520], tol=0)
    oracle.assert_exact_result(X, result.centers, result.labels, result.inertia)
    monkeypatch.setattr(projection_selector, "MIN_CLUSTERS", 521)
    assert_array_equal(solver(X, X[:520], tol=0).centers, result.centers)


@pytest.mark.parametrize("invalid_rows", [slice(77, 78), slice(3, None)])
def test_nan_is_reported_from_the_projected_pass(monkeypatch, invalid_rows):
    force_projection(monkeypatch)
    X = make_power_law(np.random.default_rng(0), (3000, 64)).astype(np.float32)
    model = KMeans.from_centers(X[:520].copy())
    X[invalid_rows, 5] = np.nan
    with pytest.raises(ValueError, match=f"row {invalid_rows.start}, column 5"):
        model.predict(X)


@pytest.mark.parametrize(("kind", "is_projected"), [("power-law", True), ("noise", False)])
def test_projection_is_chosen_only_if_it_prunes(kind, is_projected):
    points = GENERATORS[kind](np.random.default_rng(0), (4096, 128)).astype(np.float32)
    X = np.tile(points[2048:], (100, 1))
    backend = create_backend(X)
    packed = backend.pack_centers(points[:2048].astype(np.float64) * backend.scaling.scale)
    assert (packed.encoded is not None) == is_projected


def test_principal_axes_are_orthonormal_and_ordered():
    rng = np.random.default_rng(0)
    points = (make_power_law(rng, (300, 70)) @ np.linalg.qr(rng.normal(size=(70, 70)))[0]).astype(np.float32)
    axes = find_principal_axes(points, 16, create_backend(points).executor)
    assert_allclose(axes @ axes.T, np.eye(16), atol=1e-5)
    optimal_variances = np.cumsum(np.linalg.svd(points, compute_uv=False)[:16] ** 2)
    assert (np.cumsum(((points @ axes.T) ** 2).sum(axis=0))[3:] > 0.97 * optimal_variances[3:]).all()


@pytest.mark.skipif(not HAS_VNNI, reason="the other tests run the kernel without VNNI")
@pytest.mark.slow
def test_labels_are_exact_without_vnni():
    arguments = [__file__, "-qx", "-k", "bounds_hold and (rank or norms or ties)", "-p", "no:cacheprovider"]
    program = f"import sys, pytest; sys.exit(pytest.main({arguments!r}))"
    assert " passed" in oracle.run_python(
        program, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+bmi2,+popcnt"
    )
