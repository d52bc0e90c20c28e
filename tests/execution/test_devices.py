"""Device selection without a GPU, and transfers from the device of another array library."""

import pickle
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import array_api_strict as strict
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oracle
from xpmeans import KMeans, solvers
from xpmeans._backends import device
from xpmeans._backends.cuda import runtime as cuda_runtime
from xpmeans._utils import array_api
from xpmeans._utils.array_api import to_numpy

SECOND_DEVICE = strict.Device("device1")
X = oracle.make_hard_data("far", 3000, 3)


@pytest.mark.parametrize("algorithm", oracle.ALGORITHMS)
def test_solver_transfers_nothing_to_host(transfers, algorithm):
    rows = strict.asarray(X, device=SECOND_DEVICE)
    result = getattr(solvers, algorithm)(rows, rows[:10, :], xp=strict, sample_weight=strict.abs(rows[:, 0]))
    assert result.centers.device == result.labels.device == SECOND_DEVICE
    assert transfers == []
    to_numpy(result.labels)
    assert transfers == [3000]


@pytest.mark.parametrize("init", ["k-means++", "random", np.tile(X[:1], (10, 1))], ids=["plusplus", "random", "empty"])
def test_initialization_relocation_and_inference_transfer_at_most_n_clusters_values(transfers, init):
    rows = strict.asarray(X, device=SECOND_DEVICE)
    model = KMeans(10, init=init, n_init=1, random_state=0).fit(rows)
    assert model.predict(rows).device == model.transform(rows).device == SECOND_DEVICE
    assert model.score(rows) == -model.inertia_
    assert max(transfers, default=0) <= 10


def test_missing_cupy_warns_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    oracle.assert_single_fallback_warning(X, "CuPy cannot be imported", "cpu")
    monkeypatch.setenv("XPMEANS_DEVICE", "cuda")
    oracle.assert_single_fallback_warning(X, "CuPy cannot be imported", "cpu", device=None)


def test_unusable_gpu_warns_with_reason_unless_device_is_auto(monkeypatch):
    def raise_driver_error():
        raise RuntimeError("driver version is insufficient")

    runtime = SimpleNamespace(getDeviceCount=lambda: 1)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime), ndarray=type(None)))
    oracle.assert_single_fallback_warning(X, "reports 1 GPU", "cpu", device="cuda:1")
    runtime.getDeviceCount = raise_driver_error
    oracle.assert_single_fallback_warning(X, "driver version is insufficient", "cpu")
    monkeypatch.setattr(device, "MIN_WORK_FOR_AUTO_GPU", 0)
    assert KMeans(3, device="auto").fit(X).device_ == "cpu"


def test_device_cpu_copies_input_to_host_and_returns_results_on_input_device(transfers):
    model = KMeans(3, device="cpu", random_state=0).fit(strict.asarray(X, device=SECOND_DEVICE))
    assert (model.device_, model.labels_.device, transfers) == ("cpu", SECOND_DEVICE, [X.size])


def test_pickled_device_model_loads_without_array_library(tmp_path):
    rows = strict.asarray(X, device=SECOND_DEVICE)
    model = KMeans(3, init=rows[:3, :]).fit(rows)
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    assert model.labels_.device == SECOND_DEVICE
    program = f"""
        import pickle, sys
        sys.modules["array_api_strict"] = None
        model = pickle.load(open({str(tmp_path / "model")!r}, "rb"))
        print(model.predict(model.cluster_centers_).tolist())
    """
    assert oracle.run_python(program).strip() == "[0, 1, 2]"


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_host_arrays_of_other_libraries_match_numpy_bitwise(library):
    namespace = pytest.importorskip(library, reason=f"{library} is not installed")
    rows = X.astype(np.float32)
    model = KMeans(5, random_state=0).fit(namespace.asarray(rows))
    assert type(model.labels_) is type(namespace.asarray(rows))
    assert oracle.compute_fingerprint(model) == oracle.compute_fingerprint(KMeans(5, random_state=0).fit(rows))


def test_large_array_is_uploaded_in_chunks(monkeypatch):
    upload_sizes = []
    original_asarray = strict.asarray
    rows = np.asfortranarray(X.astype(">f4"))
    monkeypatch.setattr(array_api, "MAX_UPLOAD_BYTES", 5000)
    monkeypatch.setattr(
        strict,
        "asarray",
        lambda array, **options: upload_sizes.append(array.nbytes) or original_asarray(array, **options),
    )
    uploaded = array_api.move_array(rows, strict, SECOND_DEVICE)
    assert (uploaded.device, uploaded.dtype, max(upload_sizes) <= 5000) == (SECOND_DEVICE, strict.float32, True)
    assert_array_equal(to_numpy(uploaded), rows)


def test_cuda_allocation_error_becomes_memory_error():
    gpu = cuda_runtime.Gpu(SimpleNamespace(ones=np.ones, cuda=SimpleNamespace(Device=nullcontext)), 0)
    with pytest.raises(MemoryError), gpu.activate():
        raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
    with pytest.raises(RuntimeError, match="Illegal"), gpu.activate():
        raise RuntimeError("cudaErrorIllegalAddress")
