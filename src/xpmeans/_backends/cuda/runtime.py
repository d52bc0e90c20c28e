"""A wrapper of CuPy for the GPU operations that the Array API lacks: memory, streams and kernel loading."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import array_api_compat as compat
import numpy as np

from xpmeans._utils.array_api import Array, to_numpy

INSTALL_HINT = "Install xpmeans with the extra cuda12 or cuda13 that matches the driver's CUDA version."
_OUT_OF_MEMORY_PREFIXES = "cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"


class NoGpuError(Exception):
    """No GPU is usable. The message gives the reason."""


class Gpu:
    """One CUDA device. Methods other than `activate` require it to be current, and use the current stream."""

    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy = cupy
        self.index = index
        self.device = cupy.cuda.Device(index)
        with self.activate():
            probe = cupy.ones((2, 2))
            float((probe @ probe).sum())  # loads NVRTC and cuBLAS, either of which may be missing
        self.xp = compat.array_namespace(probe)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this GPU current, and convert CUDA's and cuBLAS's out-of-memory errors to `MemoryError`."""
        try:
            with self._cupy.cuda.Device(self.index):  # a new instance, since it stores the previous device
                yield
        except RuntimeError as error:
            if str(error).startswith(_OUT_OF_MEMORY_PREFIXES):
                raise MemoryError(str(error)) from error
            raise

    @cached_property
    def model(self) -> str:
        return self._cupy.cuda.runtime.getDeviceProperties(self.index)["name"].decode()

    @cached_property
    def architecture(self) -> int:
        """The compute capability times 10, such as 90."""
        return int(self.device.compute_capability)

    @cached_property
    def shared_bytes(self) -> int:
        """The maximum shared memory per block."""
        return self.device.attributes["MaxSharedMemoryPerBlockOptin"]

    @cached_property
    def multiprocessor_count(self) -> int:
        return self.device.attributes["MultiProcessorCount"]

    @cached_property
    def driver(self) -> str:
        """The latest CUDA version that the driver supports, such as "13.0"."""
        version = self._cupy.cuda.runtime.driverGetVersion()
        return f"{version // 1000}.{version % 1000 // 10}"

    # Memory

    def get_free_bytes(self) -> int:
        """Return the bytes that CuPy's current allocator can still provide, including the unused part of its pool."""
        unreserved, total = self.device.mem_info
        pool = getattr(self._cupy.cuda.get_allocator(), "__self__", None)
        if not isinstance(pool, self._cupy.cuda.MemoryPool):
            return self._probe_allocator(unreserved, total)
        free = unreserved + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def _probe_allocator(self, unreserved: int, total: int) -> int:
        """Bisect for the largest possible allocation, since an external pool does not report its unused bytes.

        Every request exceeds the driver's `unreserved` bytes, so that no request makes the pool grow.
        """
        available = unreserved
        unavailable = total
        while unavailable - available > max(available // 8, 2**20):
            size = (available + unavailable) // 2
            try:
                self._cupy.cuda.alloc(size)
                available = size
            except MemoryError, RuntimeError:  # PyTorch's allocator raises `RuntimeError`
                unavailable = size
        return available

    def allocate(self, shape: tuple[int, ...], dtype: str, *, zeroed: bool = False) -> Array:
        """Allocate an array, uninitialized unless `zeroed`. `dtype` may be "float16", which the Array API lacks."""
        return (self._cupy.zeros if zeroed else self._cupy.empty)(shape, dtype)

    def clear(self, array: Array) -> None:
        """Set a contiguous array to zero."""
        array.data.memset_async(0, array.nbytes)

    def allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Allocate a NumPy array in page-locked host memory, which asynchronous copies require."""
        return import_module("cupyx").empty_pinned(shape, dtype)

    def to_contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else self._cupy.ascontiguousarray(array)

    def to_csr_matrix(self, matrix: Any) -> Any:
        """Convert a SciPy or CuPy CSR matrix to a CuPy CSR matrix on this GPU."""
        return import_module("cupyx.scipy.sparse").csr_matrix(matrix)

    def is_contiguous(self, array: Array) -> bool:
        return array.flags.c_contiguous

    def get_address(self, array: Array) -> int:
        return array.data.ptr

    def get_numpy_dtype(self, array: Array) -> np.dtype[Any]:
        return array.dtype

    # Streams

    def fetch(self, array: Array) -> Array:
        """Copy `array` to the host. It polls the stream first, since a wait inside the driver would block Ctrl-C."""
        stream = self._cupy.cuda.get_current_stream()
        while not stream.done:
            time.sleep(0)
        return to_numpy(array)

    def synchronize(self) -> None:
        self.device.synchronize()

    def record_event(self) -> Any:
        """Return an event that completes with the work queued so far on the current stream."""
        return self._cupy.cuda.get_current_stream().record()

    @contextmanager
    def open_copy_stream(self, after: Any) -> Iterator[Callable[[Array, Array], None]]:
        """Yield `copy(destination, pinned)`, which uploads on a separate stream once the event `after` completes.

        Leaving the context waits for all copies.
        """
        stream = self._cupy.cuda.Stream(non_blocking=True)
        stream.wait_event(after)
        try:
            yield lambda destination, pinned: destination.set(pinned, stream)
        finally:
            stream.synchronize()

    def capture_graph(self, launch_kernels: Callable[[], None]) -> Callable[[], None]:
        """Capture the launches of `launch_kernels` in a CUDA graph, and return a function that launches the graph."""
        with self._cupy.cuda.Stream(non_blocking=True) as stream:  # the default stream cannot be captured
            stream.begin_capture()
            try:
                launch_kernels()
            finally:
                graph = stream.end_capture()
        return graph.launch

    def load_kernel(self, cubin: str, name: str, shared_bytes: int) -> Callable[..., None]:
        """Load kernel `name` from the `cubin` file; call it as `kernel(grid, block, arguments, shared_mem=...)`."""
        kernel = self._cupy.RawModule(path=cubin).get_function(name)
        kernel.max_dynamic_shared_size_bytes = shared_bytes  # needed above 48 KiB
        return kernel


def count_gpus() -> int:
    """Return the number of CUDA devices. Raises `NoGpuError` if CuPy or CUDA is unusable."""
    with _raise_as_no_gpu_error():
        return _import_cupy().cuda.runtime.getDeviceCount()


def find_gpu(index: int | None) -> Gpu:
    """Return GPU `index`, or CuPy's current GPU if `index` is None. Raises `NoGpuError` if it is unusable."""
    if (index or 0) not in range(n_gpus := count_gpus()):
        raise NoGpuError(f"CUDA reports {n_gpus} GPU(s), with indices starting at 0.")
    cupy = _import_cupy()
    with _raise_as_no_gpu_error():
        return _open_gpu(cupy, cupy.cuda.runtime.getDevice() if index is None else index)


_open_gpu = cache(Gpu)  # one instance per index, since compiled kernels and self-test results are cached by it


def _import_cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        raise NoGpuError(f"CuPy cannot be imported ({error}). {INSTALL_HINT}") from error


@contextmanager
def _raise_as_no_gpu_error() -> Iterator[None]:
    try:
        yield
    except NoGpuError:
        raise
    except Exception as error:  # a broken CUDA installation raises many unrelated types
        raise NoGpuError(f"CUDA initialization failed ({type(error).__name__}: {error}).") from error
