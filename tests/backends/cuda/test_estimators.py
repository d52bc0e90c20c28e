"""Estimators other than Euclidean `KMeans`, cluster metrics and sharded fits give the CPU's results on a GPU."""

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oracle
from xpmeans import BisectingKMeans, DeviceFallbackWarning, KMeans, MiniBatchKMeans, choose_k, distances, metrics
from xpmeans._backends.array_api.lp_centers import minimize_lp_cost
from xpmeans._backends.cuda.self_test import RowFormat, compare_groups
from xpmeans._execution import local_runner
from xpmeans._execution.sharded import dataset as sharded
from xpmeans._kmeans import context as fit_context
from xpmeans._kmeans import minibatch, minibatch_sampling
from xpmeans._utils.array_api import move_array, to_numpy

pytest.importorskip("triton", reason="Triton is not installed")

from xpmeans._backends.cuda import first_use, lp_centers, minkowski, norms, pairwise, scans, selection
from xpmeans._backends.cuda.backend import CudaBackend

X, LABELS = oracle.make_blobs([60, 90, 40, 110], 3, separation=0.3)[:2]
X = (X + 100).astype(np.float32)
WEIGHTS = np.random.default_rng(0).integers(4, size=len(X)).astype(float)


def upload(gpu, array):
    return move_array(array, gpu.xp, gpu.device)


def fit_on_both_devices(estimator, n_clusters, rows=X, weights=None, **options):
    """Assert that a GPU fit matches a CPU fit, and return the GPU model."""
    actual, expected = (
        estimator(n_clusters, random_state=0, device=device, **options).fit(rows, sample_weight=weights)
        for device in ("cuda", "cpu")
    )
    assert actual.device_ == "cuda:0"
    assert_array_equal(actual.labels_, expected.labels_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, rtol=1e-6)
    assert actual.inertia_ == pytest.approx(expected.inertia_, rel=1e-5)
    return actual


@pytest.mark.parametrize(
    ("p", "algorithm", "weights"),
    [(1, "elkan", None), (1, "lloyd", WEIGHTS), (3, "hamerly", WEIGHTS), (1.5, "auto", None)],
)
def test_minkowski_fits_match_the_cpu(gpu, monkeypatch, p, algorithm, weights):
    monkeypatch.setattr(minkowski, "MAX_PACKED_BYTES", 1)  # two chunks
    options = {"metric": "minkowski", "p": p, "algorithm": algorithm, "max_iter": 3, "tol": 0}
    fit_on_both_devices(KMeans, 4, weights=weights, init=X[::80] + 0.25, **options)


def test_manhattan_fit_reads_strided_rows_in_blocks_of_columns(gpu):
    rows = upload(gpu, np.repeat(X, 2, axis=1))[:, ::2]
    options = {"metric": "manhattan", "init": X[::80], "max_iter": 2, "tol": 0}
    actual = KMeans(4, working_memory=64 * len(X), **options).fit(rows)
    assert_array_equal(to_numpy(actual.cluster_centers_), KMeans(4, **options).fit(X).cluster_centers_)


@pytest.mark.parametrize("p", [1, 1.2, 4, 40.5])
def test_segment_minimizers_match_the_array_api_backend(gpu, p):
    rng = np.random.default_rng(0)
    sizes = np.array([1, 2, 1100])
    n_rows = sizes.sum()
    starts = sizes.cumsum() - sizes
    adjacent_floats = np.where(np.arange(n_rows) % 2, 1 + 2.0**-52, 1 + 2.0**-51)
    columns = [rng.standard_cauchy(n_rows), rng.integers(3, size=n_rows), adjacent_floats, np.full(n_rows, -7)]
    values = np.stack(columns, axis=1)
    initial_centers = np.full((3, 4), 5.0)
    packed = norms.pack_transposed(gpu, upload(gpu, values), slice(0, int(n_rows)), 1)
    inputs = (upload(gpu, array) for array in (np.ones(n_rows), np.stack([starts, sizes], axis=1)))
    with np.errstate(all="ignore"):
        actual = to_numpy(lp_centers.minimize_segments(gpu, packed, *inputs, p, upload(gpu, initial_centers)))[0]
        expected = [
            minimize_lp_cost(segment.T, None, p, initial_centers[0], np) for segment in np.split(values, starts[1:])
        ]
    assert_allclose(actual, expected, rtol=0, atol=0 if p == 1 else 1e-5)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_bisecting_matches_the_cpu(gpu, weights):
    model = fit_on_both_devices(BisectingKMeans, 4, weights=weights)
    assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize(("weights", "ratio"), [(None, 0.9), (WEIGHTS, 0.01)])
def test_small_batches_are_prefetched_to_the_host(gpu, monkeypatch, weights, ratio):
    """A high `reassignment_ratio` draws random numbers between batches, which invalidates prefetched ones."""
    transfers = []
    prefetch = minibatch_sampling.PrefetchingBatchSampler._prefetch
    monkeypatch.setattr(
        minibatch_sampling.PrefetchingBatchSampler, "_prefetch", lambda *x: transfers.append(prefetch(*x))
    )
    options = {"batch_size": 8, "max_iter": 1, "max_no_improvement": None, "reassignment_ratio": ratio, "tol": 1e-30}
    model = fit_on_both_devices(MiniBatchKMeans, 4, weights=weights, n_init=2, **options)
    assert 0 < len(transfers) < model.n_steps_


def test_large_batches_stay_on_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr(minibatch, "MAX_HOST_BATCH_WORK", 0)
    monkeypatch.delattr(minibatch_sampling.PrefetchingBatchSampler, "_prefetch")
    fit_on_both_devices(MiniBatchKMeans, 4, init=X[::80], batch_size=128, max_iter=1)


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (KMeans, {"metric": "manhattan", "init": X[::80], "max_iter": 2, "tol": 0}),
        (BisectingKMeans, {}),
        (MiniBatchKMeans, {"batch_size": 100, "max_iter": 1}),
    ],
)
def test_streamed_rows_give_the_same_fit(gpu, monkeypatch, estimator, options):
    make_plan = local_runner.plan_memory

    def plan_streaming(*arguments):
        plan = make_plan(*arguments)
        return plan._replace(window=256) if plan.compute_device.gpu else plan

    monkeypatch.setattr(local_runner, "plan_memory", plan_streaming)
    fit_on_both_devices(estimator, 4, **options)


def test_size_limits_match_the_cpu(gpu):
    fit_on_both_devices(KMeans, 4, init=X[::80], max_size=80, max_iter=2, tol=0)


@pytest.mark.parametrize("min_work_for_pruning", [0, 2**32])
def test_dunn_matches_the_cpu_with_and_without_pruning(gpu, monkeypatch, min_work_for_pruning):
    monkeypatch.setattr(pairwise.CudaPairwiseDistances, "min_work_for_pruning", min_work_for_pruning)
    actual = metrics.dunn_score(X, LABELS, device="cuda", working_memory=128 * 128**2)
    assert actual == pytest.approx(metrics.dunn_score(X, LABELS), rel=1e-5)


def test_distance_matrix_is_written_in_blocks(gpu):
    actual = distances.pairwise_distances(X, metric="sqeuclidean", device="cuda", working_memory=2**14)
    assert_allclose(actual, oracle.compute_distances(X, X, "euclidean", 2) ** 2, rtol=1e-6)


def test_the_self_tests_pass(gpu):
    float32 = np.dtype(np.float32)
    results = [
        *(
            norms.compare_distances(gpu, float32, float32, norm_kind)
            for norm_kind in range(len(norms.SELF_TEST_P_VALUES))
        ),
        *(minkowski.compare_minkowski(gpu, float32, norms.select_norm_kind(p)) for p in (1, 2.5)),
        pairwise.compare_separation_and_diameter(gpu, norms.select_norm_kind(2)),
        pairwise.compare_membership(gpu),
        selection.compare_selection(gpu),
        scans.compare_max_abs(gpu, float32),
        scans.compare_inverse_norms(gpu, float32, 200),
        compare_groups(gpu, CudaBackend, RowFormat(float32, 20, weighted=False), 128),
    ]
    assert [name for matches in results for name, is_match in matches.items() if not is_match] == []


def test_a_failed_self_test_warns_and_uses_array_operations(gpu, monkeypatch, request):
    getattr(gpu, "enable_self_tests", lambda: None)()
    for cached in first_use.passes_self_test, first_use.find_failures:
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    monkeypatch.setattr(minkowski, "minimize_segments", lambda *_: gpu.xp.zeros((3, 2, 3), device=gpu.device))
    with pytest.warns(DeviceFallbackWarning, match="self-test.*centers, costs"):
        fit_on_both_devices(KMeans, 4, metric="manhattan", init=X[::80], max_iter=1, tol=0)


@pytest.fixture
def dask_rows():
    with dask.config.set(scheduler="sync"):
        yield da.from_array(X, (200, -1))


@pytest.mark.parametrize(("metric", "weights"), [("euclidean", None), ("cosine", WEIGHTS)])
def test_a_sharded_fit_searches_on_the_gpu(gpu, dask_rows, monkeypatch, metric, weights):
    search_devices = []
    seed_centers = fit_context.FitContext.seed_centers

    def record_device(context, backend, *arguments, **options):
        search_devices.append(backend.device)
        return seed_centers(context, backend, *arguments, **options)

    monkeypatch.setattr(fit_context.FitContext, "seed_centers", record_device)
    model = KMeans(4, metric=metric, random_state=0, device="cuda").fit(dask_rows, sample_weight=weights)
    assert search_devices == [gpu.device]
    assert type(model.cluster_centers_) is np.ndarray
    expected = KMeans(4, metric=metric, random_state=0).fit(X, sample_weight=weights)
    assert_array_equal(model.labels_.compute(), expected.labels_)


def test_a_driver_with_little_gpu_memory_searches_on_the_host(gpu, dask_rows, monkeypatch):
    monkeypatch.setattr(sharded, "MIN_DRIVER_GPU_BYTES", 2**60)
    monkeypatch.delattr(sharded.ShardedDataset, "_move_to_gpu")
    assert KMeans(2, random_state=0, max_iter=1, tol=0, device="cuda").fit(dask_rows).device_ == "cuda:0"


def test_a_driver_streams_a_sample_that_is_large_for_its_gpu(gpu, dask_rows, monkeypatch):
    move_to_gpu = sharded.ShardedDataset._move_to_gpu

    def move_with_little_memory(dataset, rows, gpu):
        with monkeypatch.context() as patch:
            patch.setattr(gpu, "get_free_bytes", lambda: rows.nbytes)
            return move_to_gpu(dataset, rows, gpu)

    monkeypatch.setattr(sharded.ShardedDataset, "_move_to_gpu", move_with_little_memory)
    actual, expected = (KMeans(2, random_state=0, device=device).fit(dask_rows) for device in ("cuda", "cpu"))
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, rtol=1e-6)


def test_choose_k_on_shards_matches_the_cpu(gpu, dask_rows):
    options = {"random_state": 0, "effort": "fast", "max_iter": 1, "tol": 0}
    actual, expected = (choose_k(dask_rows, [2, 3], device=device, **options) for device in ("cuda", "cpu"))
    for name, scores in expected.scores.items():
        assert_allclose(actual.scores[name], scores, rtol=1e-4)
