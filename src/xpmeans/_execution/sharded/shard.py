"""A shard's side of a call. It runs where its block is: in the thread that read it, or on a Dask worker."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.device import select_device
from xpmeans._backends.metric import Metric
from xpmeans._backends.sharded import DeferredValue, ShardCall, ShardSpec
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.local_runner import run_local_task
from xpmeans._execution.missing_values import compute_present_max_abs, find_empty_rows
from xpmeans._utils.array_api import Array, activate_array_device, move_array, to_numpy
from xpmeans._validation.arrays import (
    check_matrix,
    check_real_array,
    check_weights,
    compute_finite_max_abs,
    is_device_array,
)
from xpmeans._validation.errors import offset_error_rows
from xpmeans._validation.parameters import Resources


class BlockSummary(NamedTuple):
    """The result of validating and scanning one block."""

    max_abs: float = 0.0
    max_weight: float = 0.0
    zero_row_weight: float | None = None  # the total weight of the rows that the metric excludes, if there are any
    has_weighted_nonzero_row: bool = False  # whether any other row has weight
    device_name: str = ""
    fallback_reason: str | None = None
    error: ValueError | None = None  # returned, not raised, so that the driver can report the first invalid row


class BackendProxy:
    """Forwards to the backend of a block while the block is loaded.

    The cached values of a shard reference the proxy, so they do not keep the rows in memory between calls.
    """

    def __init__(self, first_row: int) -> None:
        self.row_offset = first_row
        self.target: Backend | None = None
        self.dataset: Dataset | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)


class BlockShard:
    """Runs calls on one block, and caches their per-row results, such as labels and bounds, between calls.

    Every cached value can be recomputed, so a pickled shard starts with an empty cache.
    """

    def __init__(self, n_centers: int, device_name: str | None, metric: Metric, spec: ShardSpec) -> None:
        self._n_centers = n_centers
        self._device_name = device_name
        self._metric = metric
        self._spec = spec
        self._lock = threading.Lock()
        self._backend = BackendProxy(spec.row_offset)
        self._cache: dict[int, Any] = {}  # by the key of the `Deferred`
        self._cache_device_name = ""
        self._backend_cache: Any = None  # what the backend derived from the rows in earlier calls

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockShard, (self._n_centers, self._device_name, self._metric, self._spec)

    def needs_rows(self, call: ShardCall) -> bool:
        """Return whether the block must be read for `call`. It must if the metric excludes rows by their values."""
        all_cached = all(
            argument.key in self._cache for argument in call.arguments if isinstance(argument, DeferredValue)
        )
        can_skip_read = all_cached and hasattr(call.task, "reads_no_rows") and self._cache_device_name == "cpu"
        return not can_skip_read or self._metric.is_cosine or self._metric.omits_nan

    def run(self, block: Array, weights: Array | None, call: ShardCall, shard_arguments: tuple[Any, ...]) -> Any:
        """Run `call` on `block`, with this shard's extra arguments appended. Arrays are returned on the host."""
        if call.is_raw:
            with activate_array_device(block):
                return _move_result_to_host(call.task(self, block, weights, *shard_arguments))
        resources = Resources(self._device_name, self._spec.working_memory, self._spec.n_threads, quiet=True)

        def run_call(dataset: Dataset) -> Any:
            with self._attach_backend(dataset, call):
                arguments = map(self._resolve_argument, (*call.arguments, *shard_arguments))
                return _move_result_to_host(call.task(self._backend, *arguments))

        with self._lock:
            return run_local_task(
                run_call,
                check_matrix(block),
                None if weights is None else check_real_array(weights, "sample_weight"),
                self._n_centers,
                resources,
                None,
                self._metric,
                call.shared_scale,
            )

    def scan_block(self, block: Array, weights: Array | None) -> BlockSummary:
        """Validate `block` and its `weights`, and return what the driver needs to choose the scaling."""
        if block.shape[0] != self._spec.n_rows:
            problem = f"A block of X has {block.shape[0]:,} rows, but X.chunks specifies {self._spec.n_rows:,}"
            return BlockSummary(error=ValueError(f"{problem}; correct the sizes with X.compute_chunk_sizes()."))
        try:
            with offset_error_rows(self._spec.row_offset):
                block = check_matrix(block)
                max_abs = (
                    compute_present_max_abs(block) if self._metric.omits_nan else compute_finite_max_abs(block, "X")
                )
                weights = np.ones(1) if weights is None else check_weights(weights, block.shape[0], allow_all_zero=True)
        except ValueError as error:
            return BlockSummary(error=error.with_traceback(None))
        weights = np.broadcast_to(to_numpy(weights), block.shape[:1])
        fallback_reasons: list[str] = []
        device = select_device(block, self._device_name, self._n_centers, fallback_reasons.append)
        is_zero = ~to_numpy(block.any(axis=1)) if self._metric.is_cosine else np.zeros(1, bool)
        is_zero = to_numpy(find_empty_rows(block)) if self._metric.omits_nan else is_zero
        return BlockSummary(
            max_abs=max_abs,
            max_weight=float(weights.max()),
            zero_row_weight=float(weights[is_zero].sum(dtype=np.float64)) if is_zero.any() else None,
            has_weighted_nonzero_row=bool(weights.any(where=~is_zero)),
            device_name=device.name,
            fallback_reason=next(iter(fallback_reasons), None),
        )

    @contextmanager
    def _attach_backend(self, dataset: Dataset, call: ShardCall) -> Iterator[None]:
        """Evict stale cache entries, and point the proxy at a backend for `dataset` until `call` ends."""
        if dataset.compute_device.name != self._cache_device_name:
            self._cache = {}
            self._backend_cache = None
        self._cache = {key: value for key, value in self._cache.items() if key in call.live_keys}
        backend = dataset.build_backend()
        self._cache_device_name = dataset.compute_device.name
        backend.row_cache = self._backend_cache
        if call.use_weights and backend.weights is None:  # another shard has rows of zeros, which got weight 0
            backend.weights = backend.full(backend.n_samples, 1)
        self._backend.target = backend
        self._backend.dataset = dataset
        try:
            with nullcontext() if call.use_weights else backend.ignore_weights():
                yield
        except BaseException:
            self._cache.clear()  # an assigner may be partially updated
            raise
        finally:
            self._backend_cache = backend.row_cache
            self._backend.target = None
            self._backend.dataset = None

    def _resolve_argument(self, argument: Any) -> Any:
        """Evaluate a `Deferred` or read it from the cache, move a NumPy array to the device, and pass on the rest."""
        if isinstance(argument, DeferredValue):
            if argument.key not in self._cache:
                arguments = map(self._resolve_argument, argument.arguments)
                self._cache[argument.key] = argument.task(self._backend, *arguments)
            return self._cache[argument.key]
        if not isinstance(argument, np.ndarray):
            return argument
        # Dask delivers read-only buffers, for which Numba would compile every kernel again.
        return move_array(np.require(argument, requirements="W"), self._backend.xp, self._backend.device)


def _move_result_to_host(result: Any) -> Any:
    """Convert a device array, or the device arrays in a tuple, to NumPy."""
    if type(result) is tuple:
        return tuple(map(_move_result_to_host, result))
    return to_numpy(result) if is_device_array(result) else result
