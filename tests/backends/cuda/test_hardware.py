"""Tests that need a real GPU. `-m gpu` selects them, and the GPU parameters of the `xp` and `gpu` fixtures."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oracle
from xpmeans import KMeans, _cli
from xpmeans._backends.cuda import runtime, streaming

pytestmark = pytest.mark.gpu

X = (oracle.make_blobs([40_000] * 5, 96, separation=0.3)[0] + 100).astype(np.float32)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def fit_kmeans(rows, **options):
    return KMeans(200, max_iter=8, tol=0, random_state=0, **options).fit(rows)


def test_check_gpu_command_passes():
    assert _cli.main(["check-gpu", "--no-timing"]) == 0


def test_seeded_fits_are_bitwise_reproducible_and_exact():
    models = [fit_kmeans(X, device="cuda", working_memory=size) for size in (None, None, "8MB")]
    assert len({oracle.compute_fingerprint(model) for model in models}) == 1
    oracle.assert_exact_model(models[0], X)


def test_cupy_input_returns_cupy_output_on_the_current_stream(cupy):
    expected = fit_kmeans(X, device="cuda")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        model = fit_kmeans(cupy.asarray(X) * 2 / 2)  # still being written when the fit is queued
        assert cupy.cuda.get_current_stream() == stream
        assert type(model.labels_) is type(model.cluster_centers_) is cupy.ndarray
        assert oracle.compute_fingerprint(model) == oracle.compute_fingerprint(expected)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_output_keeps_the_input_array_type_and_device(library):
    namespace = pytest.importorskip(library, reason=f"{library} is not installed")
    if library == "torch" and not namespace.cuda.is_available():
        pytest.skip("torch has no CUDA")
    rows = namespace.asarray(X, **({"device": "cuda"} if library == "torch" else {}))
    if rows.__dlpack_device__()[0] != 2:
        pytest.skip(f"{library} is not on the GPU")
    model = fit_kmeans(rows)
    assert (type(model.labels_), model.labels_.device, model.device_) == (type(rows), rows.device, "cuda:0")
    assert oracle.compute_fingerprint(model) == oracle.compute_fingerprint(fit_kmeans(X, device="cuda"))


def test_fit_on_a_second_gpu_preserves_the_current_device(cupy):
    if runtime.count_gpus() < 2:
        pytest.skip("needs two GPUs")
    rows = cupy.asarray(X)
    model = fit_kmeans(rows, device="cuda:1")
    assert (model.device_, model.labels_.device.id, cupy.cuda.Device().id) == ("cuda:1", 0, 0)
    assert oracle.compute_fingerprint(model) == oracle.compute_fingerprint(fit_kmeans(rows))
    assert_array_equal(model.predict(rows).get(), model.labels_.get())


def test_rows_exceeding_gpu_memory_are_streamed(cupy, monkeypatch):
    expected = fit_kmeans(X, device="cuda")
    pool = cupy.get_default_memory_pool()
    windows = []
    upload_window = streaming.StreamedView._upload_window
    monkeypatch.setattr(
        streaming.StreamedView,
        "_upload_window",
        lambda *arguments: windows.append(arguments[1]) or upload_window(*arguments),
    )
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 3 * X.nbytes // 4)
    try:
        model = fit_kmeans(X, device="cuda")
    finally:
        pool.set_limit(0)
    assert (model.device_, len(set(windows)) > 1) == ("cuda:0", True)
    assert_array_equal(model.labels_, expected.labels_)
