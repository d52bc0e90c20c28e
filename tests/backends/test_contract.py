"""The backend contract: every backend against brute force, and the CPU kernels against `ArrayApiBackend`."""

import math
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oracle
from xpmeans import KMeans
from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.cpu.assignment import cascade, tile_quantization
from xpmeans._backends.device import select_device
from xpmeans._backends.metric import EUCLIDEAN
from xpmeans._backends.types import (
    COUNT_COLUMN,
    FIRST_SUM_COLUMN,
    SAMPLING_BLOCK_ROWS,
    WEIGHT_COLUMN,
    Assignment,
    CenterShift,
)
from xpmeans._execution.local_runner import open_dataset
from xpmeans._execution.memory_plan import plan_memory
from xpmeans._kmeans.assignment.grouped import group_similar_centers
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.parameters import check_resources
from xpmeans.exceptions import FallbackReporter

# (n_samples, n_features, n_clusters), chosen to leave partial tiles, SIMD vectors and center groups on every CPU.
SHAPES = [(333, 1, 9), (301, 3, 37), (530, 19, 70), (97, 131, 21)]
parametrize_kind = pytest.mark.parametrize("kind", oracle.HARD_DATA_GENERATORS)
parametrize_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


class Case(NamedTuple):
    """A backend, and float64 NumPy references for its data. All values are in scaled units."""

    backend: ArrayApiBackend
    centers: Array  # the first rows, on the backend's device
    X: np.ndarray
    weights: np.ndarray
    sq_dist: np.ndarray  # (n_samples, n_clusters)


@pytest.fixture
def make_case(xp):
    """A factory of `Case` objects for `oracle.make_hard_data`."""
    with ExitStack() as stack:

        def build_case(kind, shape, *, weighted=False, working_memory=None):
            n_samples, n_features, n_clusters = shape
            X = xp.asarray(oracle.make_hard_data(kind, n_samples, n_features))
            weights = np.random.default_rng(1).integers(4, size=n_samples) / 4 if weighted else np.ones(n_samples)
            sample_weight = xp.asarray(weights) if weighted else None
            on_fallback = FallbackReporter(quiet=False)
            resources = check_resources(None, working_memory, 2)
            plan = plan_memory(X, select_device(X, None, n_clusters, on_fallback), resources, 2**30, on_fallback)
            backend = stack.enter_context(open_dataset(X, sample_weight, n_clusters, plan)).build_backend()
            assert (type(backend) is not ArrayApiBackend) == (xp.name in ("kernels", "small", "interpreted", "cuda"))
            centers = backend.get_scaled_rows(slice(0, n_clusters))
            scaled_X = oracle.to_float64(X) * backend.scaling.scale
            return Case(backend, centers, scaled_X, weights, oracle.compute_sq_distances(scaled_X, centers))

        yield build_case


def get_tolerance(xp):
    return 1e-12 if xp.has_float64 else 1e-4


def split_unevenly(n_samples):
    """Return two chunks whose boundary is not aligned with any tile size."""
    return slice(0, 45), slice(45, n_samples)


def assign_all_rows(backend, centers, *, with_bounds=False):
    xp = backend.xp
    n_samples = backend.n_samples
    bounds = (backend.empty(n_samples, xp.float32), backend.empty((1, n_samples), xp.float32)) if with_bounds else ()
    assignment = Assignment(backend.empty(n_samples, xp.int32), *bounds)
    packed = backend.pack_centers(centers)
    for chunk in split_unevenly(n_samples):
        backend.assign_labels(chunk, packed, assignment)
    return assignment


def check_assignment(assignment, sq_dist, bound_scale, center_groups):
    """Assert that the labels are exact and the bounds valid. `center_groups` (n_clusters,) has each center's group.

    Returns the median tightness of the upper bounds and of the lower bounds, where 1 means exact.
    """
    labels = to_numpy(assignment.labels)
    assert_array_equal(labels, sq_dist.argmin(axis=1))
    dist = np.sqrt(sq_dist) * bound_scale
    rows = np.arange(len(dist))
    assigned_dist = dist[rows, labels]
    dist[rows, labels] = np.inf
    other_dist = np.stack([dist[:, center_groups == group].min(axis=1) for group in range(center_groups.max() + 1)])
    upper_bounds = oracle.to_float64(assignment.upper_bounds)
    lower_bounds = oracle.to_float64(assignment.lower_bounds)
    assert (upper_bounds >= assigned_dist).all()
    assert (lower_bounds <= other_dist).all()
    lower_ratios = lower_bounds.min(axis=0) / np.maximum(other_dist.min(axis=0), 1e-30)
    return np.median(assigned_dist / upper_bounds), np.median(lower_ratios)


@parametrize_kind
@parametrize_shape
def test_assign_labels_gives_exact_labels_and_valid_bounds(make_case, kind, shape):
    case = make_case(kind, shape)
    assert_array_equal(to_numpy(assign_all_rows(case.backend, case.centers).labels), case.sq_dist.argmin(axis=1))
    assignment = assign_all_rows(case.backend, case.centers, with_bounds=True)
    tightness = check_assignment(assignment, case.sq_dist, case.backend.scaling.bound_scale, np.zeros(shape[2], int))
    assert kind != "noise" or min(tightness) > 0.9


@pytest.mark.parametrize("xp", ["kernels"], indirect=True)
@parametrize_kind
@pytest.mark.parametrize("shape", [(333, 1, 9), (1300, 64, 600), (2500, 131, 70), (150, 1031, 33)], ids=str)
@pytest.mark.parametrize(
    "stage",
    [cascade.HIGH_DIM_INT8_STAGE, cascade.HIGH_DIM_INT16_STAGE, cascade.INT16_STAGE],
    ids=["quantized-int8", "quantized-int16", "int16"],
)
def test_each_integer_cascade_stage_gives_exact_labels_and_valid_bounds(make_case, monkeypatch, kind, shape, stage):
    if stage not in cascade.choose_stages(9999, 99, 32) + cascade.choose_stages(9999, 9999, 999):
        pytest.skip("this CPU lacks the integer dot product instructions of this stage")
    monkeypatch.setattr(cascade, "choose_stages", lambda *_: [stage, cascade.FLOAT32_STAGE])
    if stage is not cascade.INT16_STAGE:
        shape = (shape[0], max(shape[1], tile_quantization.MIN_FEATURES), shape[2])
    case = make_case(kind, shape)
    assignment = assign_all_rows(case.backend, case.centers, with_bounds=True)
    tightness = check_assignment(assignment, case.sq_dist, case.backend.scaling.bound_scale, np.zeros(shape[2], int))
    assert kind != "noise" or shape[1] == 1 or min(tightness) > 0.9


@pytest.mark.parametrize("n_samples", [20_008, 20_009, 20_015])
def test_single_pass_over_fortran_ordered_input_is_exact(n_samples):
    X = np.asfortranarray(oracle.make_hard_data("ties", n_samples, 7))
    model = KMeans(5, effort="plain", random_state=0).fit(X[:300])
    labels = oracle.find_nearest_centers(X, model.cluster_centers_)
    assert_array_equal(model.predict(X), labels)
    assert model.score(X) == pytest.approx(-oracle.compute_inertia(X, model.cluster_centers_, labels))
    X[17_000, 3] = np.inf
    with pytest.raises(ValueError, match="infinity at row 17000, column 3"):
        model.predict(X)


def assert_exact_predictions_with_zero_origin(X, centers):
    """Make both the rows' median and the centers' mean zero, since the integer kernels use one as their origin."""
    centers = np.vstack([centers, -centers])
    labels = KMeans(len(centers), init=centers).fit(centers).predict(np.vstack([X, np.zeros((4000, X.shape[1]))]))
    assert_array_equal(labels[: len(X)], oracle.find_nearest_centers(X, centers))


def test_integer_kernels_are_exact_when_all_rounding_errors_have_the_same_sign():
    rng = np.random.default_rng(0)
    centers = rng.choice([-1, 1], (40, 512)) * (15 + rng.choice([-0.49, 0.49], (40, 1)))
    centers[:, 0] = tile_quantization.MAX_QUANTIZED_BYTE  # makes the quantization step 1
    midpoints = centers[rng.integers(40, size=(2, 3000))].mean(axis=0)
    assert_exact_predictions_with_zero_origin(midpoints + rng.normal(0, 0.1, 512), centers)


@pytest.mark.parametrize("n_nonzero", [2, 4, 37, 64, 515])
def test_largest_int8_dot_products_do_not_overflow(n_nonzero):
    rng = np.random.default_rng(0)
    centers = np.zeros((48, 515))
    for center, start in zip(centers, np.linspace(0, 515 - n_nonzero, 48).astype(int), strict=True):
        center[start : start + n_nonzero] = rng.choice([-1, 1], n_nonzero)
    assert_exact_predictions_with_zero_origin(np.vstack([centers, -centers]), centers)


@pytest.mark.parametrize("kind", ["noise", "ties", "two-regions", "heavy-tails"])
@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
@pytest.mark.parametrize(("group_size", "working_memory"), [(1, None), (8, 1000), (32, None)])
def test_group_bounds_stay_valid_as_centers_move(make_case, xp, kind, shape, group_size, working_memory):
    if xp.name == "interpreted" and (group_size == 1 or shape[1] == 131):
        pytest.skip("Triton's interpreter runs one program per group, which is too slow")
    case = make_case(kind, shape, working_memory=working_memory)
    rng = np.random.default_rng(2)
    backend = case.backend
    centers = case.centers
    n_clusters = shape[2]
    bound_scale = backend.scaling.bound_scale
    groups = group_similar_centers(backend, centers, backend.full(n_clusters, 0, backend.xp.float32), group_size)
    members = to_numpy(groups.members)
    center_groups = to_numpy(groups.group_indices)
    assert sorted(members[members < n_clusters]) == list(range(n_clusters))
    assert all(center in members[group] for center, group in enumerate(center_groups))

    assignment = assign_all_rows(backend, centers, with_bounds=True)
    assignment.lower_bounds = backend.xp.concat([assignment.lower_bounds] * len(members))
    for step_fraction in 0.5, 0.5, 2**-10, 0:
        previous = oracle.to_float64(centers)
        # Most centers do not move. Moving halfway to another row preserves the ties of integer data.
        targets = np.where(rng.random((n_clusters, 1)) < 0.3, rng.permutation(case.X)[:n_clusters], previous)
        centers = xp.asarray(previous + step_fraction * (targets - previous))
        shifts = (np.linalg.norm(oracle.to_float64(centers) - previous, axis=1) * bound_scale * 1.0001).astype(
            np.float32
        )
        group_shifts = np.append(shifts, np.float32(0))[members].max(axis=1)
        shift = CenterShift(*map(xp.asarray, (shifts, group_shifts, 0 * shifts)))
        packed = backend.pack_centers(centers, groups)
        n_active = 0
        for chunk in split_unevenly(backend.n_samples):
            copy = Assignment(*(backend.xp.asarray(array, copy=True) for array in vars(assignment).values()))
            n_active += backend.update_bounds(chunk, copy, shift).shape[0]
            backend.reassign_active_rows(chunk, packed, assignment, shift)
        check_assignment(assignment, oracle.compute_sq_distances(case.X, centers), bound_scale, center_groups)
    assert kind != "noise" or n_active < backend.n_samples / 4


@parametrize_kind
def test_half_center_distances_are_lower_bounds(make_case, kind):
    case = make_case(kind, SHAPES[2])
    sq_dist = oracle.compute_sq_distances(case.centers, case.centers) + np.diag([np.inf] * 70)
    expected = np.sqrt(sq_dist.min(axis=1)) * case.backend.scaling.bound_scale / 2
    actual = oracle.to_float64(case.backend.compute_half_center_distances(case.centers))
    assert (actual <= expected).all()
    assert kind != "noise" or (actual > 0.99 * expected).all()


@parametrize_kind
@parametrize_shape
def test_reported_distances_are_accurate(make_case, xp, kind, shape):
    case = make_case(kind, shape)
    backend = case.backend
    n_samples, _, n_clusters = shape
    scale = backend.scaling.scale
    dist = (
        oracle.to_float64(
            backend.create_pairwise_distances(EUCLIDEAN, backend.compute_dtype).compute_matrix(
                case.centers / scale, backend.compute_dtype
            )
        )
        * scale
    )
    assert_allclose(dist, np.sqrt(case.sq_dist), rtol=max(1e-9, get_tolerance(xp)))
    labels = np.arange(n_samples, dtype=np.int32) % n_clusters
    actual = backend.compute_assigned_distances(slice(7, n_samples), case.centers, xp.asarray(labels))
    assert_allclose(oracle.to_float64(actual), case.sq_dist[np.arange(n_samples), labels][7:], rtol=get_tolerance(xp))


@parametrize_shape
@pytest.mark.parametrize("weighted", [False, True])
def test_incremental_cluster_stats_give_correct_means(make_case, xp, shape, weighted):
    case = make_case("noise", shape, weighted=weighted)
    backend = case.backend
    n_samples, _, n_clusters = shape
    rng = np.random.default_rng(3)
    old_labels = (np.arange(n_samples) % 5).astype(np.int32)
    new_labels = np.where(rng.random(n_samples) < 0.3, rng.integers(5, size=n_samples), old_labels).astype(np.int32)
    is_reassigned = old_labels != new_labels
    accumulated = Assignment(backend.xp.asarray(xp.asarray(old_labels), copy=True))
    labels = backend.xp.asarray(xp.asarray(new_labels), copy=True)
    stats = backend.accumulate_cluster_stats(backend.all_rows, case.centers, accumulated.labels)
    for chunk in split_unevenly(n_samples):
        rows, previous_labels, n_reassigned = backend.find_reassigned_rows(chunk, labels, accumulated)
        assert_array_equal(to_numpy(rows), np.flatnonzero(is_reassigned[chunk]))
        assert int(n_reassigned) == is_reassigned[chunk].sum()
        stats += backend.accumulate_cluster_stats(chunk, case.centers, labels, rows, previous_labels)
    assert_array_equal(to_numpy(accumulated.labels), new_labels)
    assert_array_equal(oracle.to_float64(stats)[:, COUNT_COLUMN], np.bincount(new_labels, case.weights > 0, n_clusters))
    assert_allclose(oracle.to_float64(stats)[:, WEIGHT_COLUMN], np.bincount(new_labels, case.weights, n_clusters))

    update = backend.update_centers(stats, case.centers, case.centers)
    expected = oracle.to_float64(case.centers).copy()
    expected[:5] = oracle.compute_cluster_means(case.X, new_labels, case.weights)
    assert_allclose(oracle.to_float64(update.centers), expected, atol=get_tolerance(xp) * np.abs(case.X).max())
    assert update.n_empty == n_clusters - 5
    inertias = [
        oracle.compute_inertia(case.X, centers, new_labels, case.weights) for centers in (case.centers, expected)
    ]
    sq_shift = ((expected - oracle.to_float64(case.centers)) ** 2).sum()
    assert_allclose(
        [update.inertia, update.updated_inertia, update.sq_shift], [*inertias, sq_shift], rtol=get_tolerance(xp)
    )


@parametrize_kind
@parametrize_shape
def test_kmeans_plusplus_potential_is_exact_and_gains_are_within_tolerance(make_case, xp, kind, shape):
    # Triton's interpreter processes one candidate at a time, which is slow.
    shape = (*shape[:2], 9) if xp.name == "interpreted" else shape
    case = make_case(kind, shape, weighted=True)
    backend = case.backend
    potential = backend.create_potential()
    backend.add_center(backend.all_rows, backend.pack_centers(case.centers[:1, :]), None, potential)
    min_sq_dist = case.sq_dist[:, 0]
    candidates = backend.pack_centers(case.centers)
    for candidate in 3, shape[2] - 1, 8:
        gains = backend.executor.sum_chunks(lambda chunk: backend.compute_candidate_gains(chunk, candidates, potential))
        expected_gains = case.weights @ np.maximum(min_sq_dist[:, None] - case.sq_dist, 0)
        assert_allclose(oracle.to_float64(gains), expected_gains, rtol=0, atol=0.02 * case.weights @ min_sq_dist)

        total_cost = backend.add_center(backend.all_rows, candidates, candidate, potential)
        min_sq_dist = np.minimum(min_sq_dist, case.sq_dist[:, candidate])
        assert_allclose(oracle.to_float64(potential.sq_dist), min_sq_dist, rtol=get_tolerance(xp))
        expected_sums = np.add.reduceat(min_sq_dist * case.weights, range(0, shape[0], SAMPLING_BLOCK_ROWS))
        actual = [float(total_cost), *oracle.to_float64(potential.block_sums)]
        assert_allclose(actual, [expected_sums.sum(), *expected_sums], rtol=get_tolerance(xp))


def test_sample_candidates_inverts_the_cdf_and_skips_zero_cost_rows(make_case):
    case = make_case("noise", (1000, 2, 3), weighted=True)
    quantiles = np.r_[0, np.linspace(0.0123, 0.9876, 50), math.nextafter(1, 0)]
    cdf = np.cumsum(case.weights)
    expected = np.searchsorted(cdf, quantiles * cdf[-1], side="right")
    assert_array_equal(to_numpy(case.backend.sample_candidates(case.backend.create_potential(), quantiles)), expected)


@pytest.mark.parametrize("kind", ["noise", "far", "duplicates"])
@pytest.mark.parametrize("weighted", [False, True])
def test_swap_trials_return_the_means_of_a_lower_cost_partition(make_case, xp, kind, weighted):
    case = make_case(kind, (301, 3, 11), weighted=weighted)
    backend = case.backend
    rng = np.random.default_rng(5)
    labels = xp.asarray(np.arange(301, dtype=np.int32) % 11)
    inertias = []
    for n_trials in 0, 40:
        removed_clusters = backend.to_device_indices(rng.integers(11, size=n_trials))
        new_center_rows = backend.to_device_indices(rng.choice(np.flatnonzero(case.weights), n_trials))
        result = backend.local_search.run_swap_trials(labels, 11, removed_clusters, new_center_rows)
        labels = result.labels
        expected = oracle.compute_cluster_means(case.X, to_numpy(labels), case.weights)
        assert_allclose(oracle.to_float64(result.centers), expected, atol=get_tolerance(xp) * np.abs(case.X).max())
        inertias.append(oracle.compute_inertia(case.X, expected, labels, case.weights))
        assert 0.9 < oracle.to_float64(result.row_costs).sum() / inertias[-1] < 1.3
    single_cluster_inertia = oracle.compute_inertia(case.X, case.X.mean(axis=0)[None], 0 * labels, case.weights)
    assert inertias[1] < inertias[0] < 0.5 * single_cluster_inertia


@pytest.mark.parametrize("xp", ["kernels"], indirect=True)
@pytest.mark.parametrize("weighted", [False, True])
def test_cpu_swap_trials_end_at_a_hartigan_local_minimum(make_case, weighted):
    case = make_case("noise", (301, 5, 11), weighted=weighted)
    labels = case.backend.local_search.run_swap_trials(
        np.arange(301, dtype=np.int32) % 11, 11, np.arange(11), np.arange(11)
    ).labels
    rows = np.arange(301)
    weights = case.weights[:, None]
    cluster_weights = np.bincount(labels, case.weights)
    sq_dist = oracle.compute_sq_distances(case.X, oracle.compute_cluster_means(case.X, labels, case.weights))
    removal_gains = (sq_dist * cluster_weights / (cluster_weights - weights))[rows, labels]
    sq_dist[rows, labels] = np.inf
    insertion_costs = sq_dist * cluster_weights / (cluster_weights + weights)
    assert (insertion_costs.min(axis=1) >= removal_gains * (1 - 1e-8)).all()


@pytest.mark.parametrize("xp", ["kernels"], indirect=True)
@parametrize_kind
@parametrize_shape
def test_cpu_kernels_match_the_array_api_backend(make_case, kind, shape):
    case = make_case(kind, shape, weighted=True)
    cpu_backend = case.backend
    centers = case.centers
    reference = ArrayApiBackend(cpu_backend.X, cpu_backend.weights, cpu_backend.scaling, cpu_backend.working_memory)
    initial = assign_all_rows(reference, centers, with_bounds=True)
    shifts = np.random.default_rng(4).random(shape[2], np.float32) * np.median(initial.upper_bounds) / 50
    shift = CenterShift(shifts, shifts.max(keepdims=True), reference.compute_half_center_distances(centers))

    def run_kernels(backend):
        """Return the outputs that must be identical across backends, and those that may differ by rounding."""
        chunk = backend.all_rows
        labels = assign_all_rows(backend, centers).labels
        potential = backend.create_potential()
        assignment = Assignment(initial.labels.copy(), initial.upper_bounds.copy(), initial.lower_bounds.copy())
        rows, old_labels, _ = backend.find_reassigned_rows(chunk, labels, Assignment(np.roll(labels, 1)))
        stats = backend.accumulate_cluster_stats(chunk, centers, labels)
        update = backend.update_centers(stats, centers, centers)
        backend.add_center(chunk, backend.pack_centers(centers[:1]), None, potential)
        sampled_rows = backend.sample_candidates(potential, np.linspace(0.0123, 0.9876, 20))
        active_rows = backend.update_bounds(chunk, assignment, shift)
        exact = (
            labels,
            active_rows,
            assignment.upper_bounds,
            assignment.lower_bounds,
            rows,
            old_labels,
            sampled_rows,
            update.n_empty,
        )

        stats_delta = backend.accumulate_cluster_stats(chunk, centers, labels, rows, old_labels)
        dist = backend.create_pairwise_distances(EUCLIDEAN, np.float64).compute_matrix(
            centers / backend.scaling.scale, np.float64
        )
        all_distances = backend.compute_assigned_distances(chunk, centers, labels), dist, potential.sq_dist
        stats_columns = [array[:, column] for array in (stats, stats_delta) for column in range(FIRST_SUM_COLUMN + 1)]
        return exact, (*all_distances, *stats_columns, update.centers, update.inertia)

    cpu_exact, cpu_approximate = run_kernels(cpu_backend)
    reference_exact, reference_approximate = run_kernels(reference)
    for actual, expected in zip(cpu_exact, reference_exact, strict=True):
        assert_array_equal(actual, expected)
    for actual, expected in zip(cpu_approximate, reference_approximate, strict=True):
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-9 * np.abs(expected).max())
