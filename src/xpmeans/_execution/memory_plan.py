"""The memory budget of one call, and whether its rows are streamed through the GPU."""

from typing import NamedTuple

from xpmeans._backends.cuda.streaming import choose_window_rows
from xpmeans._backends.device import Device
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._utils.array_api import Array, is_on_host
from xpmeans._validation.parameters import Resources
from xpmeans.exceptions import FallbackReporter

DEFAULT_WORKING_MEMORY = 2**30
BYTES_PER_ROW = 32  # the per-row state of a weighted fit, in addition to `working_memory`


class MemoryPlan(NamedTuple):
    """The resolved device, memory and threads of one call."""

    compute_device: Device
    working_memory: int  # bytes
    n_threads: int | None
    window: int | None  # the number of rows streamed through the GPU at a time; None if all rows fit
    fallback_reporter: FallbackReporter
    requested_resources: Resources  # as the user requested them


def plan_memory(
    X: Array, device: Device, resources: Resources, gpu_budget: int, report_fallback: FallbackReporter
) -> MemoryPlan:
    """Plan the memory of a call on `X`. `gpu_budget` is the number of bytes available if `device` is a GPU."""
    if device.gpu is None:
        working_memory = resources.working_memory or DEFAULT_WORKING_MEMORY
        return MemoryPlan(device, working_memory, resources.n_threads, None, report_fallback, resources)
    n_samples, n_features = X.shape
    window = None
    free_bytes = gpu_budget - BYTES_PER_ROW * n_samples
    if isinstance(X, SparseView):
        free_bytes -= 16 * X.matrix.nnz
    elif is_on_host(X):
        if X.nbytes > 3 * free_bytes // 4:
            window = choose_window_rows(n_features, X.dtype.itemsize, free_bytes // 8)
        free_bytes -= (2 * window if window else n_samples) * n_features * X.dtype.itemsize  # double buffering
    max_working_memory = max(1, free_bytes // 2)
    working_memory = min(resources.working_memory or max_working_memory, max_working_memory)
    return MemoryPlan(device, working_memory, None, window, report_fallback, resources)
