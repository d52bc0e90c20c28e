"""The base class of the assigners that prune by the triangle inequality."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from xpmeans._backends.base import Backend
from xpmeans._backends.types import Assignment, CenterGroups
from xpmeans._kmeans.assignment.chunkwise import ChunkwiseAssigner
from xpmeans._utils.array_api import Array, assign_at

MAX_PASSES_WITHOUT_BOUNDS = 8
MAX_PASSES_WITHOUT_ESTIMATE = 8


class BoundedAssigner(ChunkwiseAssigner):
    """Keeps an upper bound per row, and a lower bound per row and group of centers.

    The first pass computes every distance, with all centers in one group. So does a pass in which the bounds would
    prune too little. They tighten only as the centers slow down, so the next few passes then keep no bounds at all.
    Conversely, the longer pruning has been faster, the less often that is estimated again.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._previous_centers: Array = None  # for which the bounds hold
        self._groups: CenterGroups | None = None
        self._pass_count = 0
        self._resume_pass_count = 0  # of the last pass that recomputes every bound; those before it keep none
        self._estimate_pass_count = 0  # of the next pass that estimates whether pruning is faster

    @abstractmethod
    def _choose_groups(self, previous_centers: Array, centers: Array) -> CenterGroups | None:
        """Group the centers before the second pass. Return None to keep one lower bound per row."""

    def _begin_pass(self, centers: Array) -> Callable[[slice], Any]:
        backend = self._backend
        state = self._state
        self._pass_count += 1
        if self._pass_count == 1:
            state.upper_bounds = backend.empty(backend.n_samples, backend.xp.float32)
            state.lower_bounds = backend.empty((1, backend.n_samples), backend.xp.float32)
            is_large = backend.cost_model.has_large_centers(centers.shape[0])
            # An `IterationRunner` updates the centers in place.
            self._previous_centers = centers if is_large else backend.xp.asarray(centers, copy=True)
            self._packed_centers = backend.pack_initial_centers(centers)
            return self._assign_chunk_unpruned
        if self._pass_count <= self._resume_pass_count:
            self._previous_centers = centers
            if self._pass_count == self._resume_pass_count and self._groups is not None:
                self._packed_centers = backend.pack_centers(centers, self._groups)
            else:
                self._packed_centers = backend.repack_centers(self._packed_centers, centers)
            return self._create_full_pass()
        if self._pass_count == 2:
            self._groups = self._choose_groups(self._previous_centers, centers)
            if self._groups is not None:
                self._broadcast_lower_bounds(self._groups.members.shape[0])
        self._packed_centers, center_shift = backend.repack_centers_with_shift(
            self._packed_centers, self._replace_previous_centers(centers), centers, self._groups
        )
        if self._pass_count >= self._estimate_pass_count:
            if not backend.is_pruning_faster(self._packed_centers, state, center_shift):
                self._resume_pass_count = self._pass_count + min((self._pass_count - 2) // 2, MAX_PASSES_WITHOUT_BOUNDS)
                return self._create_full_pass()
            n_pruned_passes = self._pass_count - max(self._resume_pass_count, 1) - 1
            self._estimate_pass_count = self._pass_count + 1 + min(n_pruned_passes, MAX_PASSES_WITHOUT_ESTIMATE)
        return lambda chunk: backend.reassign_active_rows(chunk, self._packed_centers, state, center_shift)

    def _create_full_pass(self) -> Callable[[slice], Any]:
        """Return the function that labels a chunk without pruning, with bounds only if the next pass tests them."""
        state = self._state if self._pass_count == self._resume_pass_count else Assignment(self._state.labels)
        return lambda chunk: self._backend.assign_labels(chunk, self._packed_centers, state)

    def _replace_previous_centers(self, centers: Array) -> Array:
        """Return the previous centers and forget them, so that a backend can free them before packing."""
        previous_centers, self._previous_centers = self._previous_centers, centers
        return previous_centers

    def _broadcast_lower_bounds(self, n_groups: int) -> None:
        """Copy each row's lower bound over all centers to every group, for which it also holds."""
        backend = self._backend
        state = self._state
        global_bounds = state.lower_bounds
        assert global_bounds is not None
        state.lower_bounds = backend.empty((n_groups, backend.n_samples), backend.xp.float32)

        def fill_chunk(chunk: slice) -> None:
            # Each task fills its share of the groups: with a range of rows, all would fault on the same huge pages.
            groups = slice(chunk.start * n_groups // backend.n_samples, chunk.stop * n_groups // backend.n_samples)
            if groups.start < groups.stop:
                state.lower_bounds = assign_at(state.lower_bounds, (groups, ...), global_bounds)

        backend.executor.map_chunks(fill_chunk, n_groups)
