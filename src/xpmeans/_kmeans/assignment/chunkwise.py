"""The base class of the assigners that label each chunk of rows independently of the others."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from xpmeans._backends.base import Backend
from xpmeans._backends.executor import BlockAccumulator
from xpmeans._backends.types import Assignment
from xpmeans._utils.array_api import Array

MAX_RETAINED_VALUES = 2**18  # of packed centers between passes, whose arrays the next pass reuses

ChunkCallback = Callable[[slice, Array], None]  # (chunk that has just been labeled, labels of all rows)


class ChunkwiseAssigner(ABC):
    """An `Assigner` that maps a labeling function over the backend's chunks."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._state = Assignment(backend.empty(backend.n_samples, backend.xp.int32))
        self._packed_centers: Any = None  # the last centers, in the backend's layout
        self._no_tie_flags: list[Any] = [False]  # one per chunk

    @property
    def has_no_ties(self) -> bool:
        return all(self._no_tie_flags)

    def assign(
        self, centers: Array, on_chunk: ChunkCallback | None = None, accumulator: BlockAccumulator | None = None
    ) -> Array:
        """Return the labels, as `Assigner.assign` does. `on_chunk` is called after each chunk is labeled.

        With `accumulator`, the chunks consist of its blocks.
        """
        assign_chunk = self._begin_pass(centers)

        def assign_and_notify(chunk: slice) -> Any:
            no_tie_flag = assign_chunk(chunk)
            assert on_chunk is not None
            on_chunk(chunk, self._state.labels)
            return no_tie_flag

        self._no_tie_flags = (accumulator or self._backend.executor).map_chunks(
            assign_and_notify if on_chunk else assign_chunk, centers.shape[0]
        )
        n_clusters, n_features = centers.shape
        if n_clusters * n_features > MAX_RETAINED_VALUES and self._backend.cost_model.has_large_centers(n_clusters):
            self._packed_centers = None
        return self._state.labels

    def release_buffers(self) -> None:
        """Drop everything that may refer to the backend. The labels and the bounds stay."""
        self._packed_centers = None
        self._no_tie_flags = [False]

    @abstractmethod
    def _begin_pass(self, centers: Array) -> Callable[[slice], Any]:
        """Set `_packed_centers`, and return the function that labels a chunk and returns its no-tie flag."""

    def _assign_chunk_unpruned(self, chunk: slice) -> Any:
        return self._backend.assign_labels(chunk, self._packed_centers, self._state)
