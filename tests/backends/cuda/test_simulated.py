"""CUDA-specific behavior on a simulated GPU. The tests that use the `xp` fixture cover the backend contract."""

import sys

import array_api_compat as compat
import array_api_strict as strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oracle
from xpmeans import KMeans, kmeans_plusplus
from xpmeans._backends import device as devices
from xpmeans._backends import gpu_dispatch
from xpmeans._backends.cuda import streaming
from xpmeans._backends.cuda.self_test import RowFormat
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.types import SQ_SUM_COLUMN, Assignment
from xpmeans._execution import local_runner, memory_plan
from xpmeans._utils.array_api import to_numpy

pytest.importorskip("triton", reason="Triton is not installed")

from xpmeans._backends.cuda import accumulation, launch, packing
from xpmeans._backends.cuda.backend import CudaBackend

X = (oracle.make_blobs([400, 300, 200, 100], 20, separation=1.5)[0] + 1000).astype(np.float32)


def fit_kmeans(rows=X, **options):
    defaults = {"device": "cuda", "random_state": 0, "max_iter": 2, "tol": 0, "effort": "plain"}
    return KMeans(4, **defaults | options).fit(rows)


def create_backend(gpu, rows, weights=None):
    scaling = Scaling.from_max_abs(
        np.abs(oracle.to_float64(rows)).max(), has_float64=True, rows_fit_float32=rows.itemsize < 8
    )
    return CudaBackend(rows, weights, scaling, 2**24, gpu)


@pytest.fixture
def on_numpy(simulated_gpu):
    """The simulated GPU with NumPy arrays, which support every dtype."""
    simulated_gpu.xp = devices.HOST.xp
    simulated_gpu.device = "cpu"
    return simulated_gpu


def test_cuda_uses_the_kernels_and_returns_numpy_arrays(simulated_gpu):
    model = fit_kmeans()
    assert (model.device_, simulated_gpu.launches["assign_all_centers"] > 2) == ("cuda:0", True)
    assert type(model.labels_) is type(model.cluster_centers_) is type(model.transform(X)) is np.ndarray
    assert_array_equal(model.labels_, fit_kmeans(device="cpu").labels_)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_host_array_type_is_restored_without_dlpack(simulated_gpu, monkeypatch, library):
    namespace = pytest.importorskip(library, reason=f"{library} is not installed")
    rows = namespace.asarray(X[:100])
    monkeypatch.delattr(compat.array_namespace(rows), "from_dlpack")  # it would start that library's GPU runtime
    model = fit_kmeans(rows)
    assert (model.device_, type(model.labels_), model.labels_.device) == ("cuda:0", type(rows), rows.device)


def test_tiny_float64_values_are_seeded_as_on_the_cpu(simulated_gpu):
    rows = oracle.make_hard_data("noise", 200, 3) * 1e-200
    assert_array_equal(*(kmeans_plusplus(rows, 6, random_state=0, device=device)[1] for device in ("cuda", "cpu")))


def test_auto_selects_the_gpu_only_above_the_work_threshold(simulated_gpu, monkeypatch):
    assert fit_kmeans(device="auto").device_ == "cpu"
    monkeypatch.setattr(devices, "MIN_WORK_FOR_AUTO_GPU", 4 * X.size)
    assert fit_kmeans(device="auto").device_ == "cuda:0"


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2"])
@pytest.mark.parametrize("n_features", [5, 300])
def test_self_test_passes_for_every_dtype(on_numpy, dtype, n_features):
    on_numpy.tile_multiplier = 1 if dtype == "i8" else on_numpy.tile_multiplier  # the tile sizes of a real GPU
    row_format = RowFormat(np.dtype(dtype), n_features, weighted=dtype == "i8", is_cosine=dtype == "f2")
    assert all(gpu_dispatch.check_kernels(on_numpy, row_format).values())


def test_cluster_stats_are_bitwise_identical_in_any_program_order(on_numpy, monkeypatch):
    on_numpy.tile_multiplier = 1
    rng = np.random.default_rng(0)
    rows = oracle.make_hard_data("heavy-tails", 2100, 3)
    backend = create_backend(on_numpy, rows, rng.random(2100))
    labels = rng.integers(5, size=2100, dtype=np.int32)
    expected = backend.accumulate_cluster_stats(backend.all_rows, np.zeros((5, 3)), labels)
    monkeypatch.setattr(accumulation, "MAX_PROGRAMS", 3)
    on_numpy.reverses_programs = True
    assert_array_equal(backend.accumulate_cluster_stats(backend.all_rows, np.zeros((5, 3)), labels), expected)


def test_small_terms_are_not_lost_next_to_an_outlier(on_numpy):
    rows = np.r_[2.0**27, np.ones(2000)][:, None]  # each square is an eighth of the fixed point's unit, or less
    backend = create_backend(on_numpy, rows)  # with so many clusters, each has one bucket
    squares = (
        backend.accumulate_cluster_stats(backend.all_rows, np.zeros((512, 1)), np.zeros(2001, np.int32))[
            0, SQ_SUM_COLUMN
        ]
        / backend.scaling.scale**2
    )
    assert squares == 2.0**54 + 2000


@pytest.mark.parametrize("n_features", [3, 40])
def test_reranking_handles_more_tiles_than_programs(on_numpy, n_features):
    on_numpy.tile_multiplier = 1
    rows = oracle.make_hard_data("ties", 600, n_features)
    backend = create_backend(on_numpy, rows)
    assignment = Assignment(np.full(600, -1, np.int32))
    backend.assign_labels(backend.all_rows, backend.pack_centers(backend.get_scaled_rows(slice(0, 9))), assignment)
    assert_array_equal(assignment.labels, oracle.find_nearest_centers(rows, rows[:9]))


def test_strided_device_rows_match_contiguous_rows(simulated_gpu):
    rows = strict.asarray(X.T.copy(), device=simulated_gpu.device).T
    assert oracle.compute_fingerprint(fit_kmeans(rows, device=None)) == oracle.compute_fingerprint(fit_kmeans())


# Fallbacks


def test_self_test_runs_once_before_first_use(simulated_gpu):
    simulated_gpu.enable_self_tests()
    counts = []
    for _ in range(3):
        fit_kmeans(X[:100])
        counts.append(simulated_gpu.launches.total())
    assert counts[0] > counts[1] - counts[0] == counts[2] - counts[1]


def test_a_wrong_error_bound_is_caught_on_first_use(simulated_gpu, monkeypatch):
    simulated_gpu.enable_self_tests()
    monkeypatch.setattr(packing, "ERROR_MARGIN", 0.0)
    oracle.assert_single_fallback_warning(X, "failed the self-test (", "cuda:0")


def test_old_architecture_falls_back_on_the_gpu_and_auto_does_not_warn(simulated_gpu, monkeypatch):
    simulated_gpu.enable_self_tests()
    simulated_gpu.architecture = 75
    oracle.assert_single_fallback_warning(X, "compute capability 8.0 or later, and the simulated GPU has 7.5", "cuda:0")
    monkeypatch.setattr(devices, "MIN_WORK_FOR_AUTO_GPU", 0)
    assert (fit_kmeans(device="auto").device_, simulated_gpu.launches.total()) == ("cuda:0", 0)


def test_array_api_backend_runs_on_the_gpu_without_triton(simulated_gpu, monkeypatch):
    simulated_gpu.enable_self_tests()
    monkeypatch.setitem(sys.modules, "xpmeans._backends.cuda.backend", None)
    oracle.assert_single_fallback_warning(X, "Triton cannot be imported", "cuda:0")


def test_kernel_load_error_appears_in_the_warning(simulated_gpu, monkeypatch):
    def raise_load_error(*arguments):
        raise RuntimeError("CUDA_ERROR_INVALID_IMAGE")

    simulated_gpu.enable_self_tests()
    monkeypatch.setattr(launch.compiler, "run_variant", raise_load_error)
    oracle.assert_single_fallback_warning(X, "CUDA_ERROR_INVALID_IMAGE", "cuda:0")


# Low memory


@pytest.fixture
def windows(simulated_gpu, monkeypatch):
    """Make the GPU too small for `X`, and record the first row of each uploaded window."""
    window_starts = []
    upload_window = streaming.StreamedView._upload_window
    monkeypatch.setattr(
        streaming.StreamedView,
        "_upload_window",
        lambda *arguments: window_starts.append(arguments[1]) or upload_window(*arguments),
    )
    monkeypatch.setattr(streaming, "COPY_BLOCK_BYTES", 8000)
    monkeypatch.setattr(local_runner, "MIN_FREE_GPU_BYTES", 1000)
    simulated_gpu.free_bytes = X.nbytes + memory_plan.BYTES_PER_ROW * len(X)
    return window_starts


def test_streamed_fit_is_bitwise_identical(simulated_gpu, windows, monkeypatch):
    monkeypatch.setattr(streaming, "MAX_WINDOW_BYTES", 1)
    model = fit_kmeans(np.asfortranarray(X, ">f4"), algorithm="hamerly")
    assert windows[:9] == [0, 256, 512, 768, 0, 256, 512, 768, 0]  # every prefetched window is used
    assert_allclose(model.transform(X), np.sqrt(oracle.compute_sq_distances(X, model.cluster_centers_)), rtol=1e-6)
    simulated_gpu.free_bytes = 2**36
    windows[:] = []
    assert (oracle.compute_fingerprint(fit_kmeans()), windows) == (oracle.compute_fingerprint(model), [])


@pytest.mark.parametrize("algorithm", ["lloyd", "hamerly"])
def test_streamed_rows_are_uploaded_once_per_iteration(windows, monkeypatch, algorithm):
    monkeypatch.setattr(streaming, "MAX_WINDOW_BYTES", 1)
    rows = oracle.make_hard_data("noise", *X.shape).astype(np.float32)
    window_counts = []
    for max_iter in 1, 3:
        windows.clear()
        assert fit_kmeans(rows, init=rows[:4], max_iter=max_iter, algorithm=algorithm).n_iter_ == max_iter
        window_counts.append(len(windows))
    assert window_counts[1] - window_counts[0] == 2 * 4


def test_array_api_backend_streams_and_relocates_empty_clusters(windows, monkeypatch):
    monkeypatch.setattr(gpu_dispatch, "find_kernel_failure", lambda *arguments: "no Triton")
    with pytest.warns(UserWarning, match="no Triton"):
        model = fit_kmeans(init=X[[0, 0, 1, 2]], tol=1e-4, max_iter=300)
    assert windows
    assert_array_equal(model.labels_, fit_kmeans(init=X[[0, 0, 1, 2]], tol=1e-4, max_iter=300, device="cpu").labels_)


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda rows: rows.astype(">f4")])
def test_streamed_slices_may_span_windows_in_any_order(simulated_gpu, layout):
    rows = streaming.StreamedView(layout(X), simulated_gpu, 256)
    for chunk in slice(900, 1000), slice(3, 9), slice(200, 800), slice(256, 512), slice(0, 1000, 7):
        assert_array_equal(to_numpy(rows[chunk, :]), X[chunk])
    rows.close()


def test_labels_are_exact_when_row_packing_starts_in_a_later_window(simulated_gpu):
    rows = oracle.make_hard_data("ties", 1000, 20).astype(np.float32)
    view = streaming.StreamedView(rows, simulated_gpu, 256)
    scaling = Scaling.from_max_abs(float(np.abs(rows).max()), has_float64=True, rows_fit_float32=True)
    backend = CudaBackend(view, None, scaling, 2**24, simulated_gpu)
    packed = backend.pack_centers(backend.get_scaled_rows(slice(0, 9)))
    assignment = Assignment(backend.full(1000, -1, strict.int32))
    # The repeated chunk makes the first pass end early, so the third window packs all earlier ones.
    for start in 0, 0, 256, 512, 768:
        backend.assign_labels(slice(start, min(start + 256, 1000)), packed, assignment)
    view.close()
    assert_array_equal(to_numpy(assignment.labels), oracle.find_nearest_centers(rows, rows[:9]))


@pytest.mark.parametrize("random_state", [np.random.RandomState, np.random.default_rng])
def test_running_out_of_memory_shrinks_the_chunks(simulated_gpu, monkeypatch, random_state):
    expected = fit_kmeans(random_state=random_state(0))
    allocate = simulated_gpu.allocate
    rejected_shapes = []

    def allocate_with_limit(shape, dtype, **options):
        if dtype == "float16" and shape[0] > 600:
            rejected_shapes.append(shape)
            raise MemoryError
        return allocate(shape, dtype, **options)

    simulated_gpu.allocate = allocate_with_limit
    simulated_gpu.free_bytes = 2**20
    monkeypatch.setattr(local_runner, "MIN_FREE_GPU_BYTES", 1000)
    model = fit_kmeans(random_state=random_state(0))
    assert rejected_shapes
    assert (model.device_, oracle.compute_fingerprint(model)) == ("cuda:0", oracle.compute_fingerprint(expected))


def test_gpu_without_free_memory_falls_back_to_the_cpu(simulated_gpu):
    def raise_memory_error(*arguments, **options):
        raise MemoryError

    simulated_gpu.allocate = raise_memory_error
    oracle.assert_single_fallback_warning(X, "too little free memory", "cpu")
