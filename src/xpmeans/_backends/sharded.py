"""The driver side of sharded datasets: the blocks of an on-disk store, or of an array on a cluster.

The shards are never all in memory. Per-row state is never transferred or assumed to persist. It is a `DeferredValue`:
a task that any shard can recompute from its rows, and caches while the driver references it. Losing a shard therefore
costs only time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary, proxy

import numpy as np

from xpmeans._backends.array_api.center_update import compute_cluster_means
from xpmeans._backends.array_api.minibatch import RunningMeans
from xpmeans._backends.base import Backend
from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.executor import ShardExecutor
from xpmeans._backends.momentum import extrapolate_centers
from xpmeans._backends.row_source import RowSource
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.types import CenterUpdate
from xpmeans._utils.array_api import Array, Namespace, move_array, to_numpy


@dataclass(eq=False)
class DeferredValue:
    """The value of `task(backend, *arguments)` on each shard, computed on first use and cached under `key`."""

    key: int
    task: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass(eq=False)
class ShardCall:
    """A request to the shards: `task(backend, *arguments)`, or `task(shard, block, weights)` if `is_raw`."""

    task: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    is_raw: bool = False
    shared_scale: Any = None  # the scaling parameters that all shards use
    use_weights: bool = True
    live_keys: frozenset[int] = frozenset()  # the keys of the deferred values that the shards keep cached


@dataclass(eq=False)
class ShardedValues:
    """One value per row, split into a NumPy array for each shard."""

    chunks: dict[int, Array]  # keyed by the shard's `row_offset`

    @property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunk in self.chunks.values())


def create_placeholder(dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """Return a read-only array of zeros that allocates no memory, for code that reads only a dtype and a shape."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def mark_row_independent[T](task: Callable[..., T]) -> Callable[..., T]:
    """Mark a task that uses only its arguments and the weights, so that a store need not load rows for it."""
    task.reads_no_rows = True  # type: ignore[attr-defined]
    return task


class Shard(Protocol):
    """The worker side of one block of rows."""

    def needs_rows(self, call: ShardCall) -> bool:
        """Return whether `call` reads the block's values, and not only its shape and dtype."""

    def run(self, block: Array, weights: Array | None, call: ShardCall, shard_args: tuple[Any, ...], /) -> Any:
        """Run `call` on `block` (n_rows, n_features), with `shard_args` appended. Returns arrays on the host."""


class SendFunction(Protocol):
    """Delivers a call to the shards."""

    def __call__(self, call: ShardCall, shard_args: dict[int, tuple[Any, ...]], /, *, add: bool = False) -> Any:
        """Run `call` on the shards whose indices are the keys of `shard_args`, with the values as further arguments.

        Returns an iterable of the results, or their sum if `add` is true.
        """


class ShardSpec(NamedTuple):
    """A shard's row range and resource limits."""

    row_offset: int
    n_rows: int
    working_memory: int
    n_threads: int


class ShardedMatrix(ABC):
    """A matrix that is stored in blocks of whole rows."""

    source: Any  # the array that the user passed
    dtype: np.dtype[Any]
    n_features: int
    block_sizes: Sequence[int]  # the number of rows in each block: positive, and independent of the resources

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.block_sizes), self.n_features

    @property
    def prototype(self) -> Array:
        """An array on the blocks' device. On the host it has the first block's shape, which `device="auto"` reads."""
        return create_placeholder(self.dtype, (self.block_sizes[0], self.n_features))

    @property
    def block_offsets(self) -> list[int]:
        """The index of each block's first row, followed by `n_samples`."""
        return list(accumulate(self.block_sizes, initial=0))

    def resize_blocks(self, n_centers: int) -> ShardedMatrix:
        """Return the same matrix in blocks that suit `n_centers`. By default the user has chosen the blocks."""
        return self

    @abstractmethod
    def open_shards(
        self,
        create_shard: Callable[[ShardSpec], Shard],
        weights: Array | None,
        working_memory: int,
        n_threads: int | None,
        /,
    ) -> AbstractContextManager[SendFunction]:
        """Create a shard for each block. Exiting the context cancels pending work and releases the shards."""

    @abstractmethod
    def map_blocks(
        self, task: Callable[..., Array], empty_result: Array, working_memory: int, n_threads: int | None, /
    ) -> Array:
        """Concatenate `task(block, n_threads=...)` over all blocks. `empty_result` is the result for zero rows."""

    def get_labels(self, materialize: Callable[[], Array], predict_block: Callable[..., Array], /) -> Array:
        """Return the labels (n_samples,) of a fit.

        `materialize` collects them from the shards. A lazy source may recompute them with `predict_block` instead,
        which is a task for `map_blocks`.
        """
        return materialize()


class RemoteShardExecutor(ShardExecutor):
    """Sends tasks to the shards of `matrix`. Only NumPy arrays are exchanged with them."""

    is_remote = True

    def __init__(self, backend: RowSource, matrix: ShardedMatrix, send: SendFunction, shared_scale: Any) -> None:
        super().__init__(backend)
        self.block_offsets = matrix.block_offsets
        self._array_type = type(backend.full(0, 0))
        self._send = send
        self._shared_scale = shared_scale
        self._live_values = WeakValueDictionary[int, DeferredValue]()
        self._key_counter = count()

    def map_lazy(self, task: Callable[..., Any], *args: Any) -> DeferredValue:
        deferred = DeferredValue(next(self._key_counter), task, self._move_to_host(args))
        self._live_values[deferred.key] = deferred
        return deferred

    def gather_results(
        self, task: Callable[..., Any], *args: Any, shard_args: Sequence[Any] | None = None
    ) -> list[Any]:
        results = self._send(self._build_call(task, args), self._index_shard_args(shard_args))
        return [self._move_to_device(result) for result in results]

    def sum_results(self, task: Callable[..., Array], *args: Any) -> Array:
        return self._move_to_device(self._send(self._build_call(task, args), self._index_shard_args(None), add=True))

    def concatenate_on_host(self, task: Callable[..., Array], *args: Any) -> Array:
        """Run `task` on every shard, and concatenate the results into one NumPy array."""
        return np.concatenate(list(self._send(self._build_call(task, args), self._index_shard_args(None))))

    def distribute_row_values(self, values: Array) -> DeferredValue:
        chunks = np.split(to_numpy(values), self.block_offsets[1:-1])
        return self.map_lazy(_select_shard_values, ShardedValues(dict(zip(self.block_offsets, chunks, strict=False))))

    def take_scaled_rows(self, rows: Array) -> Array:
        """Return the rows (n_rows, n_features) at indices `rows`, in scaled units."""
        return self._call_on_rows(rows, self._build_call(_take_scaled_rows, ()))

    def take_input_rows(self, rows: Array) -> Array:
        """Return the rows (n_rows, n_features) at indices `rows`, in the input's units and dtype."""
        return self._call_on_rows(rows, ShardCall(_take_block_rows, is_raw=True))

    def iter_input_rows(self, rows: Array) -> Iterable[Array]:
        """Like `take_input_rows` for ascending `rows`, but yield one NumPy array per shard."""
        return self._send_to_owners(to_numpy(rows), ShardCall(_take_block_rows, is_raw=True))

    def take_row_values(self, values: DeferredValue, rows: Array) -> Array:
        return self._call_on_rows(rows, self._build_call(_take_values, (values,)))

    def _call_on_rows(self, rows: Array, call: ShardCall) -> Array:
        """Return one result per index in `rows`, in that order. `call` receives each shard's local row indices."""
        rows = to_numpy(rows)
        order = np.argsort(rows, kind="stable")
        return self._move_to_device(np.concatenate(list(self._send_to_owners(rows[order], call)))[np.argsort(order)])

    def _send_to_owners(self, rows: Array, call: ShardCall) -> Iterable[Array]:
        """Send `call` to the shards that hold any of the ascending `rows`, or to the first shard if `rows` is empty."""
        rows_by_shard = np.split(rows, rows.searchsorted(self.block_offsets[1:-1]))
        shard_args = {
            index: (shard_rows - self.block_offsets[index],)
            for index, shard_rows in enumerate(rows_by_shard)
            if len(shard_rows)
        }
        return self._send(call, shard_args or {0: (rows,)})

    def _build_call(self, task: Callable[..., Any], args: tuple[Any, ...]) -> ShardCall:
        has_weights = self._backend.weights is not None
        live_keys = frozenset(self._live_values)
        return ShardCall(task, self._move_to_host(args), False, self._shared_scale, has_weights, live_keys)

    def _index_shard_args(self, shard_args: Sequence[Any] | None) -> dict[int, tuple[Any, ...]]:
        """Convert the `shard_args` of `gather_results` to the dictionary that a `SendFunction` takes."""
        if shard_args is None:
            return dict.fromkeys(range(len(self.block_offsets) - 1), ())
        return {index: self._move_to_host(args) for index, args in enumerate(shard_args) if args is not None}

    def _move_to_host(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Convert the driver's arrays among `args` to NumPy."""
        return tuple(to_numpy(arg) if isinstance(arg, self._array_type) else arg for arg in args)

    def _move_to_device(self, result: Any) -> Any:
        """Convert the NumPy arrays in `result`, which may be nested plain tuples, to the driver's namespace."""
        if type(result) is tuple:
            return tuple(map(self._move_to_device, result))
        return move_array(result, self._backend.xp, self._backend.device) if isinstance(result, np.ndarray) else result


class ShardedBackend(RowSource):
    """The driver's side of a sharded fit: the part of `Backend` that needs no rows, and `shards` for the rest.

    Its own arrays are in `target`, a namespace and a device.
    """

    def __init__(
        self,
        matrix: ShardedMatrix,
        send: SendFunction,
        shared_scale: Any,
        scaling: Scaling,
        working_memory: int,
        p: float,
        target: tuple[Namespace, Any],
        *,
        weighted: bool,
    ) -> None:
        # `X` and `weights` are placeholders: the driver knows only the shape, and whether there are weights.
        super().__init__(create_placeholder(matrix.dtype, matrix.shape), None, scaling, working_memory)
        self.xp, self.device = target
        self.compute_dtype = self.xp.float64
        self.weights = self.full(1, 1) if weighted else None
        self.p = p
        self.cost_model = CostModel.from_rows(self)
        self.shards = RemoteShardExecutor(proxy(self), matrix, send, shared_scale)

    def get_scaled_rows(self, chunk: slice, rows: Array | None = None) -> Array:
        rows = np.arange(*chunk.indices(self.n_samples)) if rows is None else to_numpy(rows) + chunk.start
        return self.shards.take_scaled_rows(rows)

    def update_centers(self, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
        return compute_cluster_means(self, stats, shift_points, previous_centers)

    extrapolate_centers = extrapolate_centers

    def create_running_means(self, centers: Array) -> RunningMeans:
        return RunningMeans(centers, self.xp)


# Tasks that run on the shards


def _select_shard_values(backend: Backend, values: ShardedValues) -> Array:
    return backend.shards.distribute_row_values(values.chunks[backend.row_offset])


def _take_scaled_rows(backend: Backend, rows: Array) -> Array:
    return backend.get_scaled_rows(backend.all_rows, rows)


@mark_row_independent
def _take_values(backend: Backend, values: Array, rows: Array) -> Array:
    return backend.shards.take_row_values(values, rows)


def _take_block_rows(shard: Shard, block: Array, weights: Array | None, rows: Array) -> Array:
    return block[rows]
