"""Center updates, and batches of iterations that are queued before waiting for the device.

`center_update` sets the HALTED flag after an iteration that needs a decision from the host. Every later kernel then
returns immediately, so the host sees exactly the state after the last recorded iteration.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpmeans._backends.cuda import center_update, compiler
from xpmeans._backends.cuda.launch import LaunchQueue
from xpmeans._backends.cuda.tiles import Options, get_row_tile
from xpmeans._backends.iteration_runner import NEVER_HALT, IterationBatch, MomentumState
from xpmeans._backends.momentum import MOMENTUM
from xpmeans._backends.types import CenterUpdate
from xpmeans._utils.array_api import Array

MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 32
MIN_REPLAYS_FOR_GRAPH = 4  # building a graph takes about as long as launching this many iterations


class CenterUpdates:
    """Launches `center_update.update_centers` for centers of `shape`, and owns its output buffers.

    `options` are the kernel's launch options; the default suits dense rows.
    """

    def __init__(
        self, queue: LaunchQueue, shape: tuple[int, int], max_cancellation_ratio: float, options: Options | None = None
    ) -> None:
        allocate = queue.gpu.allocate
        self._queue = queue
        self._max_cancellation_ratio = max_cancellation_ratio
        self._options = options or get_row_tile(shape[1], 512)
        self.previous: Array = None  # receives the centers before each update; only an `IterationRunner` needs it
        self.centers = allocate(shape, "float64")
        self.previous_means = self.centers  # written only with momentum, for which an `IterationRunner` allocates it
        self._stale = allocate(shape[:1], "bool")
        self.history = allocate((1 + MAX_BATCH_SIZE, center_update.RECORD_SIZE.value), "float64", zeroed=True)
        self.threshold = NEVER_HALT
        self.momentum = 0.0

    def launch(self, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
        """Queue one update. The scalars in the result are placeholders; `fetch` returns their values."""
        queue = self._queue
        n_clusters = shift_points.shape[0]
        n_programs = -(-n_clusters // self._options["ROWS"])
        partial_records = queue.get_scratch("partial_records", (n_programs, self.history.shape[1]), "float64")
        old_centers = queue.gpu.to_contiguous(previous_centers)
        previous = old_centers if self.previous is None else self.previous  # copying to itself changes nothing
        queue.launch(
            center_update.update_centers,
            n_programs,
            *(np.int32(n_clusters), *map(queue.gpu.to_contiguous, (stats, shift_points)), old_centers),
            *(self._max_cancellation_ratio, self.threshold, self.momentum, previous, self.previous_means),
            *(self.centers, self._stale, partial_records, self.history, queue.status),
            **self._options,
        )
        return CenterUpdate(self.centers, self._stale, 0, 0, 0.0, 0.0, 0.0)

    def compute_update(self, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
        """Run one update and wait for its result. `history` must be empty."""
        self.launch(stats, shift_points, previous_centers)
        return self.fetch().updates[0]

    def fetch(self) -> IterationBatch:
        """Wait for the device, and return the updates recorded in `history`."""
        header, *records = self._queue.gpu.fetch(self.history).tolist()
        records = records[: int(header[center_update.RECORD_COUNT.value])]
        updates = [CenterUpdate(self.centers, self._stale, int(row[0]), int(row[1]), *row[2:5]) for row in records]
        reassigned_counts = [int(row[center_update.N_REASSIGNED.value]) for row in records]
        return IterationBatch(self.previous, self.previous_means, updates, reassigned_counts)


class CudaIterationRunner:
    """An `IterationRunner`. `set_active_updates` receives the `CenterUpdates` before a batch, and None after it."""

    def __init__(
        self, queue: LaunchQueue, updates: CenterUpdates, set_active_updates: Callable[[CenterUpdates | None], None]
    ) -> None:
        self._queue = queue
        self._updates = updates
        updates.previous, updates.previous_means, self._extrapolated = (
            queue.gpu.allocate(updates.centers.shape, "float64") for _ in range(3)
        )
        self._set_active_updates = set_active_updates
        self._batch_size = MIN_BATCH_SIZE
        self._launches: list[compiler.KernelLaunch] = []
        self._replay: Callable[[], None] | None = None

    def run_iterations(
        self,
        iterate: Callable[[Array], Any],
        centers: Array,
        max_count: int,
        threshold: float,
        momentum: MomentumState | None,
    ) -> IterationBatch:
        updates = self._updates
        count = min(max_count, self._batch_size)
        start = updates.centers if momentum is None else self._extrapolated
        if centers is not start:
            start[...] = centers
        if momentum is not None:
            if momentum.means is not updates.centers:
                updates.centers[...] = momentum.means
            updates.history[0, center_update.INERTIA.value] = momentum.inertia
        updates.threshold = threshold
        updates.momentum = 0.0 if momentum is None else MOMENTUM
        self._set_active_updates(updates)
        try:
            self._queue_iterations(iterate, start, count)
        finally:
            self._set_active_updates(None)
        batch = updates.fetch()
        self._queue.gpu.clear(updates.history)
        self._queue.gpu.clear(self._queue.status[:1])  # HALTED
        self._batch_size = MAX_BATCH_SIZE if len(batch.updates) == count else MIN_BATCH_SIZE // 2
        return batch

    def _queue_iterations(self, iterate: Callable[[Array], Any], centers: Array, count: int) -> None:
        """Queue `count` iterations. Once two in a row make identical launches, replay them without `iterate`."""
        for remaining in reversed(range(count)):
            with self._queue.record() as launches:
                iterate(centers)
            if self._get_launch_keys(launches) == self._get_launch_keys(self._launches):
                if self._replay is None and remaining >= MIN_REPLAYS_FOR_GRAPH:
                    self._replay = self._queue.gpu.capture_graph(self._replay_launches)
                for _ in range(remaining):
                    (self._replay or self._replay_launches)()
                return
            # The list keeps its arrays alive, so that no new array can have one of their addresses.
            self._launches = launches
            self._replay = None

    def _replay_launches(self) -> None:
        for launch in self._launches:
            compiler.run_variant(self._queue.gpu, *launch)

    def _get_launch_keys(self, launches: list[compiler.KernelLaunch]) -> list[tuple[Any, ...]]:
        """Return a comparable key for each launch, in which arrays are replaced by their addresses."""
        address = self._queue.gpu.get_address
        return [
            (
                variant,
                n_programs,
                [
                    address(value) if kind[0] == "*" else value
                    for kind, value in zip(variant.argument_types, values, strict=True)
                ],
            )
            for variant, n_programs, values in launches
        ]
