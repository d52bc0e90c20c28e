"""The CUDA backend for CSR rows against float64 brute force, in Triton's interpreter and on a real GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import oracle

pytest.importorskip("triton", reason="Triton is not installed")

from xpmeans import BisectingKMeans, KMeans, MiniBatchKMeans, distances, metrics
from xpmeans._backends import dispatch
from xpmeans._backends.cuda import compiler
from xpmeans._backends.cuda.sparse.backend import CudaSparseBackend
from xpmeans._backends.cuda.sparse.self_test import check_sparse_kernels
from xpmeans._backends.matrix_views import RowSubsetView
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._backends.types import (
    COUNT_COLUMN,
    FIRST_SUM_COLUMN,
    SQ_MAGNITUDE_COLUMN,
    SQ_SUM_COLUMN,
    WEIGHT_COLUMN,
    WEIGHT_MAGNITUDE_COLUMN,
    Assignment,
)
from xpmeans._utils.array_api import move_array, to_numpy
from xpmeans._utils.parallel import ThreadPool

DATA_KINDS = [*oracle.HARD_DATA_GENERATORS, "offset-column", "timestamp-column"]


def generate_rows(kind, n_samples, n_features, density=0.15):
    """Return a dense matrix that is mostly zeros, with one empty row unless a column is offset."""
    X = oracle.make_hard_data(kind if kind in oracle.HARD_DATA_GENERATORS else "noise", n_samples, n_features)
    X *= np.random.default_rng(1).random(X.shape) < density
    X[4] = 0
    X[:, 3] += {"offset-column": 1e9, "timestamp-column": 1.7e18}.get(kind, 0)
    return X


def generate_documents(n_samples, n_features, n_topics, row_length):
    """Return CSR rows that draw half of their words from their topic's ten, and the topics."""
    rng = np.random.default_rng(0)
    topics = np.arange(n_samples) % n_topics
    shape = n_samples, row_length // 2
    words = np.hstack([topics[:, None] * 10 + rng.integers(10, size=shape), rng.integers(n_features, size=shape)])
    coordinates = np.arange(n_samples, dtype="i4").repeat(words.shape[1]), words.ravel().astype("i4")
    return sparse.csr_array((1 + rng.random(words.size), coordinates), (n_samples, n_features)), topics


def to_device(gpu, array):
    return None if array is None else move_array(array, gpu.xp, gpu.device)


def build_backend(gpu, X, weights=None, *, subset=None, normalize=False):
    rows = SparseView(gpu.to_csr_matrix(sparse.csr_array(X)), (gpu.xp, gpu.device))
    rows = dispatch.create_normalized_view(rows, ThreadPool(1)) if normalize else rows
    rows = rows if subset is None else RowSubsetView(rows, to_device(gpu, subset))
    scaling = Scaling.from_max_abs(1 if normalize else abs(X).max(), has_float64=True, rows_fit_float32=False)
    return CudaSparseBackend(rows, to_device(gpu, weights), scaling, 2**26, gpu)


def create_assignment(backend):
    n_samples = backend.n_samples
    xp = backend.xp
    labels = backend.full(n_samples, -1, xp.int32)
    return Assignment(labels, backend.full(n_samples, 0, xp.float32), backend.full((1, n_samples), 0, xp.float32))


def compute_expected_stats(X, shift_points, labels, signed_weights):
    deviations = X - shift_points[labels]
    sq_dist = (deviations**2).sum(axis=1)
    terms = np.empty((len(X), FIRST_SUM_COLUMN + X.shape[1]))
    terms[:, WEIGHT_COLUMN] = signed_weights
    terms[:, SQ_SUM_COLUMN] = signed_weights * sq_dist
    terms[:, COUNT_COLUMN] = np.sign(signed_weights)
    terms[:, WEIGHT_MAGNITUDE_COLUMN] = abs(signed_weights)
    terms[:, SQ_MAGNITUDE_COLUMN] = abs(signed_weights) * sq_dist
    terms[:, FIRST_SUM_COLUMN:] = signed_weights[:, None] * deviations
    return (np.arange(len(shift_points))[:, None] == labels) @ terms


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("n_clusters", [1, 70])
def test_labels_bounds_and_distances_match_brute_force(gpu, kind, n_clusters):
    X = generate_rows(kind, 100, 24)
    centers = X[:n_clusters] * np.where(np.arange(n_clusters) % 3 == 1, 0.5, 1)[:, None]
    centers[-1] = centers[0]  # a tie across tiles
    backend = build_backend(gpu, X)
    scale = backend.scaling.scale
    device_centers = to_device(gpu, centers * scale)
    assignment = create_assignment(backend)
    backend.assign_labels(backend.all_rows, backend.pack_centers(device_centers), assignment)

    expected = oracle.compute_sq_distances(X, centers)
    assert_array_equal(to_numpy(assignment.labels), expected.argmin(axis=1))
    sorted_distances = np.sqrt(np.sort(expected, axis=1)) * (scale * backend.scaling.bound_scale)
    assert (to_numpy(assignment.upper_bounds) >= sorted_distances[:, 0]).all()
    assert (sorted_distances[:, 1:] >= to_numpy(assignment.lower_bounds).T).all()
    sq_dist = backend.compute_assigned_distances(backend.all_rows, device_centers, assignment.labels)
    assert_allclose(to_numpy(sq_dist) / scale / scale, expected.min(axis=1), rtol=1e-10)


def test_only_the_listed_rows_of_a_normalized_subset_are_labeled(gpu):
    X = generate_rows("noise", 120, 30, 0.4)
    subset = np.arange(1, 120, 2)
    unit_rows = X[subset] / np.linalg.norm(X[subset], axis=1, keepdims=True)
    backend = build_backend(gpu, X, subset=subset, normalize=True)
    centers = backend.get_scaled_rows(slice(10, 60), to_device(gpu, np.arange(5)))
    assert_allclose(to_numpy(centers) / backend.scaling.scale, unit_rows[10:15], rtol=1e-14)

    assignment = create_assignment(backend)
    rows = np.arange(0, 40, 3)
    for row_list in rows[:0], rows:
        backend.assign_labels(slice(15, 55), backend.pack_centers(centers), assignment, to_device(gpu, row_list))
    expected = np.full(60, -1)
    expected[15 + rows] = oracle.find_nearest_centers(unit_rows, unit_rows[10:15])[15 + rows]
    assert_array_equal(to_numpy(assignment.labels), expected)


@pytest.mark.parametrize("kind", DATA_KINDS)
def test_cluster_stats_of_reassigned_rows_match_brute_force(gpu, kind):
    X = generate_rows(kind, 60, 40)
    X[9] += 1  # longer than a tile
    X[9, 3] = X[8, 3]
    weights = np.arange(60) % 4 * 0.3
    labels, old_labels = np.random.default_rng(0).integers(5, size=(2, 60), dtype=np.int32)
    shift_points = X[:6] if kind.endswith("column") else X[:6] * (np.arange(6) % 2)[:, None]
    backend = build_backend(gpu, X, weights)
    scale = backend.scaling.scale
    chunk = slice(5, 60)
    device_labels = to_device(gpu, labels)
    rows, previous_labels, _ = backend.find_reassigned_rows(
        chunk, device_labels, Assignment(to_device(gpu, old_labels.copy()))
    )
    stats = to_numpy(
        backend.accumulate_cluster_stats(
            chunk, to_device(gpu, shift_points * scale), device_labels, rows, previous_labels
        )
    )

    weights = weights * (labels != old_labels) * (np.arange(60) >= 5)
    expected = compute_expected_stats(
        np.vstack([X, X]) * scale, shift_points * scale, np.r_[labels, old_labels], np.r_[weights, -weights]
    )
    for columns in (
        [WEIGHT_COLUMN, COUNT_COLUMN, WEIGHT_MAGNITUDE_COLUMN],
        [SQ_SUM_COLUMN, SQ_MAGNITUDE_COLUMN],
        slice(FIRST_SUM_COLUMN, None),
    ):
        tolerance = 1e-12 * abs(expected[:, columns]).max(axis=1, keepdims=True)
        assert (abs(stats[:, columns] - expected[:, columns]) <= tolerance).all()


def test_seeding_gains_and_costs_match_brute_force(gpu):
    X = generate_rows("offset-column", 140, 20)
    weights = np.arange(140) % 3 / 2
    backend = build_backend(gpu, X, weights)
    chunk = backend.all_rows
    expected = oracle.compute_sq_distances(X * backend.scaling.scale, X[:4] * backend.scaling.scale)
    potential = backend.create_potential()
    backend.add_center(chunk, backend.pack_centers(backend.get_scaled_rows(slice(0, 1))), None, potential)
    candidates = backend.pack_centers(backend.get_scaled_rows(slice(1, 4)))
    gains = backend.compute_candidate_gains(chunk, candidates, potential)
    assert_allclose(to_numpy(gains), weights @ np.maximum(expected[:, :1] - expected[:, 1:], 0), rtol=1e-9)
    backend.add_center(chunk, candidates, 2, potential)
    assert_allclose(to_numpy(potential.sq_dist), expected[:, [0, 3]].min(axis=1), rtol=1e-9)


@pytest.mark.parametrize(("metric", "algorithm"), [("euclidean", "elkan"), ("cosine", "lloyd")])
def test_weighted_iterations_match_the_cpu(gpu, metric, algorithm):
    X = generate_rows("noise", 60, 100, 0.05)
    weights = np.arange(60) % 4
    options = {"init": oracle.compute_cluster_means(X, np.arange(60) % 4), "metric": metric, "algorithm": algorithm}
    actual, expected = (
        KMeans(4, device=device, effort="plain", **options).fit(sparse.csr_array(X), sample_weight=weights)
        for device in ("cuda", "cpu")
    )
    assert actual.device_ == "cuda:0"
    assert_array_equal(actual.labels_, expected.labels_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-13)
    assert_allclose(actual.history_["inertia"], expected.history_["inertia"])


def test_identical_rows_equal_their_center(gpu):
    X = np.tile(generate_rows("noise", 5, 30)[:3], (7, 1))
    model = KMeans(3, init=X[:3] * 0.9, effort="plain", device="cuda").fit(sparse.csr_array(X))
    assert model.inertia_ == 0
    assert_array_equal(model.cluster_centers_[model.labels_], X)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_default_search_recovers_topics_without_densifying_the_matrix(gpu, metric, monkeypatch):
    X, topics = generate_documents(60, 200, 3, 12)
    with monkeypatch.context() as patch:
        patch.setattr(SparseView, "__getitem__", None)
        model = KMeans(3, metric=metric, device="cuda", random_state=0).fit(X)
    assert metrics.adjusted_rand_score(topics, model.labels_) == 1


@pytest.mark.parametrize("estimator", [MiniBatchKMeans, BisectingKMeans])
def test_other_estimators_report_the_cost_of_their_labels(gpu, estimator):
    X, _ = generate_documents(30, 200, 2, 6)
    model = estimator(2, max_iter=2, device="cuda", random_state=0).fit(X)
    assert model.inertia_ == pytest.approx(oracle.compute_inertia(X.toarray(), model.cluster_centers_, model.labels_))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_pairwise_distances_match_brute_force(gpu, metric):
    X = generate_rows("far", 10, 12, 0.4)
    X[6] = X[7] * (1 + 1e-9)
    rows = sparse.csr_array(X)
    expected = oracle.compute_distances(X, X, metric)
    for others in X, rows.copy(), None:
        if others is None:
            np.fill_diagonal(expected, 0)
        actual = distances.pairwise_distances(rows, others, metric, device="cuda")
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-15)
    labels = np.arange(10) % 2
    score = metrics.silhouette_score(rows, labels, metric=metric, device="cuda")
    assert score == pytest.approx(oracle.compute_silhouettes(expected, labels).mean())


def test_the_self_test_passes(gpu):
    matches = check_sparse_kernels(gpu, np.dtype("f4"), np.dtype("i8"))
    assert [name for name, passed in matches.items() if not passed] == []


def test_kernel_failure_falls_back_to_the_array_api_backend(simulated_gpu, monkeypatch):
    def raise_load_error(*arguments, **options):
        raise RuntimeError("invalid cubin")

    simulated_gpu.enable_self_tests()
    monkeypatch.setattr(compiler, "launch", raise_load_error)
    X = generate_rows("noise", 40, 9, 0.5)
    with pytest.warns(UserWarning, match="invalid cubin"):
        model = KMeans(3, device="cuda", effort="plain", random_state=0).fit(sparse.csr_array(X))
    oracle.assert_exact_model(model, X)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("algorithm", ["lloyd", "hamerly"])
def test_large_fits_are_exact_and_bitwise_reproducible(dtype, algorithm):
    X = generate_documents(6000, 1500, 70, 80)[0].astype(dtype)
    weights = np.arange(6000) % 5 * 0.3
    first, second = (
        KMeans(70, algorithm=algorithm, device="cuda", random_state=0).fit(X, sample_weight=weights) for _ in range(2)
    )
    assert oracle.compute_fingerprint(first) == oracle.compute_fingerprint(second)
    oracle.assert_exact_model(first, X.toarray(), weights)
