"""The assignment step of Lloyd's algorithm."""

from collections.abc import Callable
from typing import Any

from xpmeans._backends.base import Backend
from xpmeans._kmeans.assignment.chunkwise import ChunkwiseAssigner
from xpmeans._utils.array_api import Array


class LloydAssigner(ChunkwiseAssigner):
    """Computes the distance from every row to every center (Lloyd, IEEE Trans. Inf. Theory 1982).

    Uses 4 bytes per row. The fastest assigner when a row's distances cost no more than testing a bound.
    """

    def __init__(self, backend: Backend, expected_n_iter: int = 1) -> None:
        super().__init__(backend)
        self._expected_n_iter = expected_n_iter

    def _begin_pass(self, centers: Array) -> Callable[[slice], Any]:
        if self._packed_centers is None:
            self._packed_centers = self._backend.pack_initial_centers(centers, self._expected_n_iter)
        else:
            self._packed_centers = self._backend.repack_centers(self._packed_centers, centers)
        return self._assign_chunk_unpruned


def assign_nearest(backend: Backend, centers: Array) -> Array:
    """Return the (n_samples,) index of each row's nearest center. `backend` must not be sharded."""
    return LloydAssigner(backend).assign(centers)
