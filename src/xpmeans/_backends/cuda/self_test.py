"""Self-tests that compare a dense GPU backend with the Array API backend on small, numerically hard input."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.euclidean import compute_direct_sq_distances
from xpmeans._backends.iteration_runner import NEVER_HALT, MomentumState
from xpmeans._backends.matrix_views import NormalizedView
from xpmeans._backends.metric import compute_inverse_norms
from xpmeans._backends.momentum import extrapolate_centers
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.types import Assignment, CenterGroups
from xpmeans._utils.array_api import Array, move_array, to_numpy

# More than one tile along each axis on every architecture, and not a multiple of the tile size.
N_SAMPLES = 333
N_CLUSTERS = 131
Outputs = dict[str, list[Array]]
BackendType = Callable[[Array, Array | None, Scaling, int, Gpu], ArrayApiBackend]


class RowFormat(NamedTuple):
    """The properties of dense rows for which the kernels are compiled."""

    dtype: np.dtype[Any]
    n_features: int
    weighted: bool
    is_cosine: bool = False


def compare_backends(gpu: Gpu, backend_type: BackendType, row_format: RowFormat) -> dict[str, bool]:
    """Return whether each operation of `backend_type` matches the Array API backend, without center groups."""
    with gpu.activate(), np.errstate(all="ignore"):
        backend, array_api_backend = _build_backends(gpu, backend_type, row_format)
        labels, matches = _check_assignment(backend, array_api_backend, None)
        actual, expected = (
            _run_other_operations(tested_backend, labels) for tested_backend in (backend, array_api_backend)
        )
    matches |= {name: all(map(_is_close, actual[name], expected[name], strict=True)) for name in expected}
    # Gains only choose among candidates, so their tolerance is 2% of the cost.
    errors = np.abs(actual["compute_candidate_gains"][0] - expected["compute_candidate_gains"][0])
    return matches | {"compute_candidate_gains": bool((errors <= 0.02 * expected["add_center"][0]).all())}


def compare_groups(gpu: Gpu, backend_type: BackendType, row_format: RowFormat, group_size: int) -> dict[str, bool]:
    """Return whether labels are exact and bounds are valid with one lower bound per `group_size` centers."""
    with gpu.activate(), np.errstate(all="ignore"):
        backend, array_api_backend = _build_backends(gpu, backend_type, row_format)
        return _check_assignment(backend, array_api_backend, _make_groups(backend, group_size))[1]


def _build_backends(
    gpu: Gpu, backend_type: BackendType, row_format: RowFormat
) -> tuple[ArrayApiBackend, ArrayApiBackend]:
    """Return the GPU backend and a CPU Array API backend for the same generated rows."""
    dtype, n_features, weighted, is_cosine = row_format
    rng = np.random.default_rng(0)
    # Far from the origin, to provoke cancellation. The second half of the rows are integers, to provoke ties.
    X = 100 + 4 * rng.standard_normal((N_SAMPLES, n_features)).clip(-6, 6)
    X[N_SAMPLES // 2 :] = np.round(X[N_SAMPLES // 2 :] / 4) * 4
    X = rng.permutation(X > 100 if dtype.kind == "b" else X).astype(dtype)
    weights = rng.integers(4, size=N_SAMPLES) / 4 if weighted else None
    inverse_norms = compute_inverse_norms(X.astype(np.float64), np) if is_cosine else None
    fits_float32 = np.can_cast(dtype, np.float32) and not is_cosine
    scaling = Scaling.from_max_abs(1 if is_cosine else 128, has_float64=True, rows_fit_float32=fits_float32)
    gpu_X, gpu_weights, gpu_inverse_norms = (
        x if x is None else move_array(x, gpu.xp, gpu.device) for x in (X, weights, inverse_norms)
    )
    return (
        backend_type(
            NormalizedView(gpu_X, gpu_inverse_norms) if is_cosine else gpu_X, gpu_weights, scaling, 2**26, gpu
        ),
        ArrayApiBackend(NormalizedView(X, inverse_norms) if is_cosine else X, weights, scaling, 2**24),
    )


def _make_groups(backend: ArrayApiBackend, size: int) -> CenterGroups:
    """Group consecutive centers in reverse order, so that slot indices differ from center indices."""
    positions = np.arange(-(-N_CLUSTERS // size) * size, dtype=np.int32)
    members = np.where(positions < N_CLUSTERS, N_CLUSTERS - 1 - positions, N_CLUSTERS).reshape(-1, size)
    group_indices = members.ravel()[:N_CLUSTERS] // size
    return CenterGroups(*(move_array(array, backend.xp, backend.device) for array in (members, group_indices)))


def _check_assignment(
    backend: ArrayApiBackend, array_api_backend: ArrayApiBackend, groups: CenterGroups | None
) -> tuple[Array, dict[str, bool]]:
    """Check a first pass, and a second after the centers are permuted. Returns the exact labels and the results."""
    xp = backend.xp
    chunk = backend.all_rows
    points = array_api_backend.get_scaled_rows(chunk)
    sq_dist = compute_direct_sq_distances(points, points[:N_CLUSTERS], 2**22, np)
    labels = sq_dist.argmin(axis=1).astype(np.int32)

    centers = backend.get_scaled_rows(slice(0, N_CLUSTERS))
    previous = xp.flip(centers, axis=0)
    upper_bounds = backend.empty(N_SAMPLES, xp.float32)
    lower_bounds = backend.empty((1, N_SAMPLES), xp.float32)
    assignment = Assignment(backend.empty(N_SAMPLES, xp.int32), upper_bounds, lower_bounds)
    packed = backend.pack_centers(previous)
    backend.assign_labels(chunk, packed, assignment)
    matches = {"assign_labels": np.array_equal(to_numpy(assignment.labels), sq_dist[:, ::-1].argmin(axis=1))}
    assignment.lower_bounds = xp.concat([lower_bounds] * (1 if groups is None else groups.members.shape[0]))
    packed, shift = backend.repack_centers_with_shift(packed, previous, centers, groups)
    backend.reassign_active_rows(chunk, packed, assignment, shift)

    dist = np.sqrt(sq_dist) * array_api_backend.scaling.bound_scale
    is_assigned = np.arange(N_CLUSTERS) == labels[:, None]
    group_indices = np.zeros(N_CLUSTERS, int) if groups is None else to_numpy(groups.group_indices)
    is_lower_bound_valid = (dist >= to_numpy(assignment.lower_bounds)[group_indices].T) | is_assigned
    matches["reassign_active_rows"] = np.array_equal(to_numpy(assignment.labels), labels)
    matches["bounds"] = bool(
        is_lower_bound_valid.all() and (to_numpy(assignment.upper_bounds) >= dist[is_assigned]).all()
    )
    return labels, matches


def _run_other_operations(backend: ArrayApiBackend, host_labels: Array) -> Outputs:
    """Run every operation except label assignment, and return the outputs as NumPy arrays by operation name."""
    xp = backend.xp
    chunk = backend.all_rows
    centers = backend.get_scaled_rows(chunk, backend.arange(N_CLUSTERS))
    labels, old_labels = (move_array(array, xp, backend.device) for array in (host_labels, np.roll(host_labels, 1)))
    accumulated = Assignment(old_labels)
    stats = backend.accumulate_cluster_stats(chunk, centers, accumulated.labels)
    stats, n_reassigned = backend.accumulate_reassigned_rows(chunk, centers, labels, accumulated, stats)
    update = backend.update_centers(stats, centers, centers)
    potential = backend.create_potential()
    candidates = backend.pack_centers(centers[1:6, :])
    first_cost = backend.add_center(chunk, backend.pack_centers(centers[:1, :]), None, potential)
    gains = backend.compute_candidate_gains(chunk, candidates, potential)
    backend.add_center(chunk, candidates, 2, potential)
    outputs = {
        "get_scaled_rows": [centers],
        "accumulate_reassigned_rows": [accumulated.labels, backend.full(1, int(n_reassigned))],
        "accumulate_cluster_stats": [stats[:, column] for column in range(6)],
        "update_centers": [update.centers, move_array(np.array([update.n_empty, update.inertia]), xp, backend.device)],
        "compute_assigned_distances": [backend.compute_assigned_distances(chunk, centers, labels)],
        "compute_candidate_gains": [gains],
        "add_center": [xp.asarray(first_cost), potential.sq_dist, potential.block_sums],
        "sample_candidates": [backend.sample_candidates(potential, np.linspace(0.0123, 0.9876, 9))],
    }
    if not backend.scaling.is_cosine:
        outputs["extrapolate_centers"] = [_extrapolate_once(backend, stats, centers)]
    return {name: [to_numpy(array) for array in arrays] for name, arrays in outputs.items()}


def _extrapolate_once(backend: ArrayApiBackend, stats: Array, shift_points: Array) -> Array:
    """Return the centers after an update with momentum, from the `IterationRunner` if there is one."""
    # Irrational offsets keep the two directions that the restart compares from being orthogonal on integer rows.
    centers = backend.xp.flip(shift_points, axis=0) + backend.scaling.scale / np.pi
    previous_means = backend.xp.roll(shift_points, 1, axis=0) + backend.scaling.scale / np.e
    if (runner := backend.create_iteration_runner(N_CLUSTERS)) is None:
        means = backend.update_centers(stats, shift_points, centers).centers
        return extrapolate_centers(backend, means, previous_means, centers)
    iterate = partial(backend.update_centers, stats, shift_points)
    return runner.run_iterations(iterate, centers, 2, NEVER_HALT, MomentumState(previous_means, 0.0)).previous_centers


def _is_close(actual: Array, expected: Array) -> bool:
    tolerance = 1e-8 * np.abs(expected).max(initial=0) if expected.dtype.kind == "f" else 0
    return actual.shape == expected.shape and bool((np.abs(actual - expected) <= tolerance).all())
