"""Runs a task on an in-memory matrix, with retries and a CPU fallback if the GPU runs out of memory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from xpmeans._backends.device import HOST, select_device
from xpmeans._backends.metric import EUCLIDEAN, Metric
from xpmeans._execution.dataset import Dataset, GlobalRange
from xpmeans._execution.memory_plan import MemoryPlan, plan_memory
from xpmeans._utils.array_api import Array
from xpmeans._validation.parameters import RandomGenerator, Resources, get_rng_state, set_rng_state
from xpmeans.exceptions import FallbackReporter

MIN_FREE_GPU_BYTES = 2**24  # bytes of free GPU memory below which a task runs on the CPU


def run_local_task[T](
    task: Callable[[Dataset], T],
    X: Array,
    weights: Array | None,
    n_centers: int,
    resources: Resources,
    rng: RandomGenerator | None,
    metric: Metric,
    global_range: GlobalRange | None = None,
) -> T:
    """Choose a device for `X`, and return `task(dataset)`.

    If the GPU runs out of memory, `rng` is reset and `task` restarts with half the memory budget, finally on the CPU.
    """
    report_fallback = FallbackReporter(quiet=resources.quiet)
    device = select_device(X, resources.device, n_centers, report_fallback)
    rng_state = get_rng_state(rng) if rng and device.gpu else None
    gpu_budget = 0
    if device.gpu is not None:
        with device.activate():
            gpu_budget = device.gpu.get_free_bytes()
    while True:
        if device.gpu is not None and gpu_budget < MIN_FREE_GPU_BYTES:
            report_fallback(f"{device.name} has too little free memory, so this runs on the CPU.")
            device = HOST
        try:
            plan = plan_memory(X, device, resources, gpu_budget, report_fallback)
            with open_dataset(X, weights, n_centers, plan, metric, global_range) as dataset:
                return task(dataset)
        except MemoryError:
            if device.gpu is None:
                raise
            gpu_budget //= 2
            if rng:
                set_rng_state(rng, rng_state)


@contextmanager
def open_dataset(
    X: Array,
    weights: Array | None,
    n_centers: int,
    plan: MemoryPlan,
    metric: Metric = EUCLIDEAN,
    global_range: GlobalRange | None = None,
) -> Iterator[Dataset]:
    """Activate the device of `plan`, and yield a `Dataset`. Its threads and buffers are released on exit."""
    # Underflow is expected and covered by the error bounds, so the caller's NumPy error settings must not apply.
    with plan.compute_device.activate(), np.errstate(all="ignore"), ExitStack() as exit_stack:
        yield Dataset(X, weights, n_centers, plan, exit_stack, metric, global_range)
