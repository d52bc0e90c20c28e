"""Fixtures that run a test on each array library and backend, and on a simulated or real GPU."""

import gc
import importlib
import math
import os
from dataclasses import dataclass
from typing import Any

import array_api_strict
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from xpmeans._backends import dispatch
from xpmeans._backends.cuda.runtime import NoGpuError, find_gpu
from xpmeans._utils import array_api

try:
    NO_GPU_REASON = find_gpu(None) and None
except NoGpuError as reason:
    NO_GPU_REASON = str(reason)
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

gc.set_threshold(50_000)  # Numba's compiler and Triton's interpreter allocate many short-lived objects

collect_ignore = ["support"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@dataclass(frozen=True)
class ArrayLibrary:
    """An array namespace, and the device on which `asarray` creates arrays."""

    name: str
    namespace: Any
    device: Any = None

    @property
    def has_float64(self):
        return self.name not in ("strict-no_float64", "jax")

    @property
    def float(self):
        """The widest NumPy float dtype that the device supports."""
        return np.float64 if self.has_float64 else np.float32

    def asarray(self, array):
        array = np.asarray(array)
        array = array.astype(self.float) if array.dtype == np.float64 else array
        if self.namespace is np:
            array = array.view()
            array.flags.writeable = False
            return array
        return self.namespace.asarray(array.copy(), **({"device": self.device} if self.device else {}))


GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "cuda")]
CPU_BACKENDS = ["kernels", "small", "numpy", "strict-device1", "strict-no_float64", "torch", "jax", "interpreted"]
MAX_WORK_FOR_DIRECT_LLOYD = dispatch.MAX_WORK_FOR_DIRECT_LLOYD


@pytest.fixture(autouse=True)
def disable_direct_lloyd(request, monkeypatch):
    """Keep small fits from given centers on the assigners and the backends, in the packages that test those."""
    is_internal = not {"backends", "execution", "kmeans"}.isdisjoint(request.node.nodeid.split("/"))
    if is_internal and request.path.name != "test_small_fits.py":
        monkeypatch.setattr(dispatch, "MAX_WORK_FOR_DIRECT_LLOYD", 0)


@pytest.fixture(params=[*CPU_BACKENDS, *GPU_BACKENDS])
def xp(request, monkeypatch):
    """Each available backend: "kernels" and "small" use Numba, and "cuda" and "interpreted" use Triton.

    The other parameters run the Array API backend on one array library each.
    """
    name = request.param
    if name in ("numpy", "cupy"):
        monkeypatch.setenv("XPMEANS_BACKEND", "array_api")
    else:
        monkeypatch.setattr(dispatch, "MAX_WORK_FOR_BRUTE_FORCE", math.inf if name == "small" else 0)
    if name != "small":
        monkeypatch.setattr(dispatch, "MAX_WORK_FOR_DIRECT_SEARCH", 0)
    monkeypatch.setattr(dispatch, "MAX_WORK_FOR_DIRECT_LLOYD", MAX_WORK_FOR_DIRECT_LLOYD if name == "small" else 0)
    if name in ("kernels", "small", "numpy"):
        return ArrayLibrary(name, np)
    if name == "interpreted":
        gpu = request.getfixturevalue("simulated_gpu")
        return ArrayLibrary(name, gpu.xp, gpu.device)
    if name in ("cupy", "cuda"):
        return ArrayLibrary(name, importlib.import_module("cupy"))
    if name.startswith("strict"):
        return ArrayLibrary(name, array_api_strict, array_api_strict.Device(name.removeprefix("strict-")))
    namespace = pytest.importorskip("jax.numpy" if name == "jax" else name, reason=f"{name} is not installed")
    if name == "jax" and not request.config.getoption("--jax"):
        pytest.skip("JAX compiles every operation for every shape, which takes many minutes; pass --jax")
    # Host arrays would be viewed through NumPy. Treat them as device arrays instead.
    monkeypatch.setattr(array_api, "is_on_host", lambda array: isinstance(array, np.ndarray))
    return ArrayLibrary(name, namespace)


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Make `device="cuda"` run kernels in Triton's interpreter, with arrays on array-api-strict's second device."""
    if NO_GPU_REASON is None:
        pytest.skip("a process either interprets Triton kernels or compiles them, and here they run on the GPU")
    pytest.importorskip("triton", reason="Triton is not installed")
    return importlib.import_module("simulated_gpu").install(monkeypatch)


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """The simulated GPU, and the real one if present. It is the current device during the test."""
    device = request.getfixturevalue("simulated_gpu") if request.param == "interpreted" else find_gpu(None)
    with device.activate():
        yield device


@pytest.fixture
def transfers(monkeypatch):
    """Record the size of every array that is copied from array-api-strict's second device, by any method."""
    sizes = []
    device = array_api_strict.Device("device1")
    StrictArray = type(array_api_strict.asarray(0))

    def record_transfers(method):
        def call(array, *arguments, **options):
            if array.device == device and arguments != (device,):
                sizes.append(array.size)
            return method(array, *arguments, **options)

        return call

    for name in "__dlpack__", "__array__", "to_device":
        monkeypatch.setattr(StrictArray, name, record_transfers(getattr(StrictArray, name)))
    return sizes


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes too long for every run; pass --slow")
    if NO_GPU_REASON and item.get_closest_marker("gpu"):
        pytest.skip(f"needs a GPU: {NO_GPU_REASON}")


def pytest_addoption(parser):
    parser.addoption("--jax", action="store_true", help="also run the Array API backend on JAX")
    parser.addoption("--slow", action="store_true", help="also run the slow tests")
