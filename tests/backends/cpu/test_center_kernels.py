"""The kernels that run on the centers between two passes: shifts, repacking, pruning estimates and momentum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oracle
from xpmeans._backends.cpu.assignment import bounds
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.momentum import extrapolate_centers
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.types import Assignment, CenterShift
from xpmeans._kmeans.assignment.grouped import group_similar_centers
from xpmeans._utils.parallel import ThreadPool


def create_backend(X):
    scaling = Scaling.from_max_abs(float(np.abs(X).max()), has_float64=True, rows_fit_float32=True)
    return CpuBackend(X, None, scaling, 2**30, ThreadPool(4))


@pytest.mark.parametrize(("n_clusters", "n_features", "group_size"), [(37, 21, 8), (803, 150, 8), (70, 33, 32)])
def test_repacking_some_moved_centers_gives_exact_labels_and_shifts(n_clusters, n_features, group_size):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, n_features), np.float32)
    backend = create_backend(X)
    scale = backend.scaling.scale
    centers = rng.uniform(-1, 1, (n_clusters, n_features))
    groups = group_similar_centers(backend, centers * scale, np.zeros(n_clusters, np.float32), group_size)
    packed = backend.pack_centers(centers * scale, groups)
    buffers = packed.buffers
    for moved_fraction in 0.3, 0, 1:
        previous_centers = centers
        centers = np.where(rng.random((n_clusters, 1)) < moved_fraction, rng.uniform(-1, 1, centers.shape), centers)
        packed, shift = backend.repack_centers_with_shift(packed, previous_centers * scale, centers * scale, groups)
        expected_shifts = np.linalg.norm(centers - previous_centers, axis=1) * (scale * backend.scaling.bound_scale)
        assert (shift.per_center >= expected_shifts).all()
        assert_allclose(shift.per_center, expected_shifts, rtol=1e-5)
        assert_array_equal(shift.per_group, np.append(shift.per_center, 0)[groups.members].max(axis=1))
        upper_bounds = np.full(len(X), np.inf, np.float32)
        state = Assignment(
            np.zeros(len(X), np.int32), upper_bounds, np.zeros((len(groups.members), len(X)), np.float32)
        )
        backend.assign_labels(backend.all_rows, packed, state, np.arange(len(X)))
        assert_array_equal(state.labels, oracle.find_nearest_centers(X, centers))
    assert packed.buffers is buffers


@pytest.mark.parametrize("shape", [(6000, 3), (300, 259)])
def test_momentum_kernel_matches_the_portable_function(shape):
    arrays = np.random.default_rng(0).standard_normal((3, *shape))
    backend = create_backend(arrays[0].astype(np.float32))
    assert_array_equal(backend.extrapolate_centers(*arrays), extrapolate_centers(backend, *arrays))


@pytest.mark.parametrize("has_shift", [False, True])
def test_active_fractions_are_those_of_the_sampled_bounds(has_shift):
    rng = np.random.default_rng(0)
    labels = rng.integers(5, size=400, dtype=np.int32)
    upper, lower = rng.random(400, np.float32), 4 * rng.random((5, 400), np.float32)
    shift = CenterShift(*rng.random((3, 5), np.float32) * np.float32(0.3 * has_shift))
    row_indices = np.flatnonzero(rng.random(390) < 0.5).astype(np.int32)
    actual = bounds.estimate_active_fractions(
        10, len(row_indices), row_indices, 3, 2, labels, upper, lower, shift if has_shift else bounds.NO_SHIFT
    )
    rows = 10 + row_indices[::3]
    sampled_lower = (lower[:, rows] - shift.per_group[:, None])[::2]
    thresholds = np.maximum(sampled_lower.min(axis=0), shift.half_center_distances[labels[rows]])
    is_active = thresholds <= upper[rows] + shift.per_center[labels[rows]]
    assert_allclose(actual, (is_active.mean(), (sampled_lower <= upper[rows]).mean()))
