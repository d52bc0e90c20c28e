"""The driver's side of a call on sharded rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from io import BytesIO
from mmap import ACCESS_READ, mmap
from tempfile import TemporaryFile
from typing import Any, cast

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.cuda.streaming import StreamedView, choose_window_rows
from xpmeans._backends.device import HOST, Device, select_device, validate_device
from xpmeans._backends.dispatch import create_normalized_view
from xpmeans._backends.metric import Metric
from xpmeans._backends.sharded import (
    SendFunction,
    ShardCall,
    ShardedBackend,
    ShardedMatrix,
    create_placeholder,
    mark_row_independent,
)
from xpmeans._execution.dataset import Dataset, GlobalRange, get_backend_weights, get_max_copy_bytes
from xpmeans._execution.memory_plan import MemoryPlan, plan_memory
from xpmeans._execution.sharded.shard import BlockShard, BlockSummary
from xpmeans._utils.array_api import Array, move_array, to_numpy
from xpmeans._validation.arrays import ALL_WEIGHTS_ZERO_MESSAGE, is_device_array
from xpmeans._validation.parameters import Resources
from xpmeans.exceptions import FallbackReporter

MIN_DRIVER_GPU_BYTES = 2**30  # of free memory; unlike a shard, the driver cannot retry after running out of memory


class ShardedDataset(Dataset):
    """A `Dataset` whose rows stay in their shards.

    Each shard chooses its own device. The centers and subsamples are on the driver's device, which `plan` specifies.
    """

    def __init__(
        self,
        source: ShardedMatrix,
        send_call: SendFunction,
        n_centers: int,
        plan: MemoryPlan,
        exit_stack: ExitStack,
        metric: Metric,
        *,
        has_weights: bool,
    ) -> None:
        super().__init__(create_placeholder(source.dtype, source.shape), None, n_centers, plan, exit_stack, metric)
        self._source = source
        self._send_call = send_call
        self._has_weights = has_weights

    @property
    def device_name(self) -> str:
        """The device of the first shard."""
        return self._shard_device_name

    def build_backend(self) -> Backend:
        """Scan all shards, choose one scaling for them, and return the backend that sends calls to them."""
        summaries = self._scan_shards()
        max_weight = max(summary.max_weight for summary in summaries)
        if not max_weight:
            raise ValueError(ALL_WEIGHTS_ZERO_MESSAGE)
        zero_row_weights = [summary.zero_row_weight for summary in summaries if summary.zero_row_weight is not None]
        self._max_abs = max(self._max_abs, *(summary.max_abs for summary in summaries))
        self._weight_exponent = self._choose_weight_exponent(max_weight) if self._has_weights else 0
        self._zero_row_weight = sum(zero_row_weights) if self.metric.is_cosine else 0.0
        self._has_weighted_nonzero_row = any(summary.has_weighted_nonzero_row for summary in summaries)
        self._shard_device_name = summaries[0].device_name
        self._scaling = self._choose_scaling()
        self._backend = ShardedBackend(
            self._source,
            self._send_call,
            GlobalRange(self._max_abs, max_weight),
            self._scaling,
            self.plan.working_memory,
            self.metric.p,
            (self.compute_device.xp, self.compute_device.device),
            weighted=self._has_weights or bool(zero_row_weights),
        )
        self._backend.omits_nan = self.metric.omits_nan
        # The algorithms that accept sharded input use only the part of `Backend` that the driver has.
        backend = cast(Backend, self._backend)
        if self._scaling.exponent < 0:
            self._check_dynamic_range(backend)
        return backend

    def _scan_shards(self) -> list[BlockSummary]:
        """Return the summary of every shard. Raises the first shard's error, and reports any device fallback."""
        no_arguments_by_shard = dict.fromkeys(range(len(self._source.block_sizes)), ())
        summaries: list[BlockSummary] = []
        for summary in self._send_call(ShardCall(BlockShard.scan_block, is_raw=True), no_arguments_by_shard):
            if summary.error:  # a store's results are lazy, so its remaining blocks are not read
                raise summary.error
            summaries.append(summary)
        for summary in summaries:
            if summary.fallback_reason:
                self.plan.fallback_reporter(summary.fallback_reason)
        return summaries

    def check_nonzero_rows(self, backend: Backend) -> None:
        """Use the result of the scan, because the driver does not have the shards' weights."""
        if not self._has_weighted_nonzero_row:
            raise self._build_excluded_rows_error()

    def run_without_scan[T](self, task: Callable[[Backend], T]) -> T:
        """Run `task` after a scan, which the shards need to agree on the scaling."""
        return task(self.build_backend())

    def select_rows(self, backend: Backend, row_indices: Array, weights: Array | None) -> Backend:
        """Fetch the rows at the ascending `row_indices` from the shards, and return a local backend for them."""
        if not isinstance(backend, ShardedBackend):
            return super().select_rows(backend, row_indices, weights)
        dtype = self._source.dtype
        n_rows = row_indices.shape[0]
        # A large subsample is written to a temporary file and memory-mapped.
        spill_to_disk = n_rows * backend.n_features * dtype.itemsize > get_max_copy_bytes(backend)
        with TemporaryFile() if spill_to_disk else BytesIO() as file:
            file.writelines(
                np.ascontiguousarray(rows, dtype).data for rows in backend.shards.iter_input_rows(row_indices)
            )
            file.flush()
            buffer = file.getvalue() if isinstance(file, BytesIO) else mmap(file.fileno(), 0, access=ACCESS_READ)
        X: Array = np.frombuffer(buffer, dtype).reshape(n_rows, -1)
        if gpu := self.compute_device.gpu:
            X = self._move_to_gpu(X, gpu)
        X = create_normalized_view(X, self._thread_pool) if self.metric.is_cosine else X
        return self.build_backend_for(X, weights, backend.working_memory // 2)

    def _move_to_gpu(self, X: Array, gpu: Gpu) -> Array:
        """Upload a subsample, or stream it if it exceeds a quarter of the free memory, which workers may share."""
        free_bytes = gpu.get_free_bytes()
        if X.nbytes <= free_bytes // 4:
            return move_array(X, gpu.xp, gpu.device)
        window = choose_window_rows(X.shape[1], X.itemsize, free_bytes // 16)
        return self._exit_stack.enter_context(closing(StreamedView(X, gpu, window)))

    def materialize(self, backend: Backend) -> Backend:
        """Fetch all the rows and weights of a sharded `backend`, and return a local backend for them."""
        if not backend.shards.is_remote:
            return backend
        weights = (
            None if backend.weights is None else backend.xp.concat(backend.shards.gather_results(get_backend_weights))
        )
        return self.select_rows(backend, backend.arange(backend.n_samples), weights)

    def export_fitted_labels(self, labels: Array, predict_block: Callable[..., Array]) -> Array:
        """Return the shards' labels as a NumPy array, or for Dask input a lazy array that calls `predict_block`."""
        if isinstance(predict_block, partial):  # its centers go into a graph, which must not reference the driver's GPU
            keywords = predict_block.keywords.items()
            predict_block = partial(
                predict_block, **{name: to_numpy(value) for name, value in keywords if is_device_array(value)}
            )
        return self._source.get_labels(partial(self.export_labels, labels), predict_block)

    def export_labels(self, labels: Array) -> Array:
        """Return the shards' labels as one NumPy array."""
        return self._backend.shards.concatenate_on_host(_export_shard_labels, labels)

    def _read_strided_rows(self, backend: Backend, step: int) -> Array:
        return self._backend.shards.take_input_rows(np.arange(0, backend.n_samples, step))


@mark_row_independent
def _export_shard_labels(backend: Any, labels: Array) -> Array:
    """Run `export_labels` on one shard, whose `backend` is a `BackendProxy`."""
    return backend.dataset.export_labels(labels)


def _choose_driver_device(source: ShardedMatrix, device_name: str | None, n_centers: int) -> Device:
    """Return a GPU for the driver's local search if the shards use GPUs and it has enough memory, else the host."""
    device = select_device(
        source.prototype, device_name, n_centers, FallbackReporter(quiet=True)
    )  # shards report fallbacks
    with device.activate():
        return device if device.gpu and device.gpu.get_free_bytes() >= MIN_DRIVER_GPU_BYTES else HOST


@contextmanager
def open_sharded_dataset(
    source: ShardedMatrix, sample_weight: Any, n_centers: int, resources: Resources, metric: Metric
) -> Iterator[ShardedDataset]:
    """Create the shards of `source`, and yield the driver's dataset. The shards are released on exit."""
    source = source.resize_blocks(n_centers)
    plan = plan_memory(source, HOST, resources, 0, FallbackReporter(quiet=resources.quiet))
    # A window keeps `Dataset` from moving the rows to the driver's GPU.
    plan = plan._replace(
        compute_device=_choose_driver_device(source, resources.device, n_centers), window=source.block_sizes[0]
    )
    make_shard = partial(BlockShard, n_centers, validate_device(resources.device), metric)
    with plan.compute_device.activate(), np.errstate(all="ignore"), ExitStack() as exit_stack:
        shards = source.open_shards(make_shard, sample_weight, plan.working_memory, resources.n_threads)
        send_call = exit_stack.enter_context(shards)
        has_weights = sample_weight is not None
        yield ShardedDataset(source, send_call, n_centers, plan, exit_stack, metric, has_weights=has_weights)
