"""The assignment step. All assigners return each row's exact nearest center; they differ in the work they prune."""

from typing import Any, Literal, Protocol, get_args

from xpmeans._backends.base import Backend
from xpmeans._kmeans.assignment.chunkwise import ChunkwiseAssigner
from xpmeans._kmeans.assignment.grouped import create_elkan_assigner, create_yinyang_assigner
from xpmeans._kmeans.assignment.hamerly import HamerlyAssigner
from xpmeans._kmeans.assignment.lloyd import LloydAssigner, assign_nearest
from xpmeans._utils.array_api import Array

__all__ = [
    "ALGORITHMS",
    "Algorithm",
    "Assigner",
    "ChunkwiseAssigner",
    "LloydAssigner",
    "assign_nearest",
    "create_assigner",
    "create_single_pass_assigner",
]

Algorithm = Literal["auto", "lloyd", "elkan", "hamerly", "yinyang"]
ALGORITHMS = get_args(Algorithm)


class Assigner(Protocol):
    """Labels the rows of one backend repeatedly, and may keep bounds between calls."""

    @property
    def has_no_ties(self) -> bool:
        """True if the last `assign` is known to have found no row with two nearest centers."""

    def assign(self, centers: Array) -> Array:
        """Return (n_samples,) labels, which the next call overwrites. `centers` may have moved any distance."""


class ShardedAssigner:
    """Delegates to one assigner per shard, so that the bounds stay with the shard's rows."""

    has_no_ties = False

    def __init__(self, backend: Backend, shard_assigners: Any) -> None:
        self._backend = backend
        self._shard_assigners = shard_assigners

    def assign(self, centers: Array) -> Array:
        return self._backend.shards.map_lazy(_assign_shard, self._shard_assigners, centers)


def _create_shard_assigner(backend: Backend, algorithm: Algorithm, n_clusters: int, n_iter: int) -> Assigner:
    return create_assigner(algorithm, backend, n_clusters, n_iter)


def _assign_shard(backend: Backend, assigner: ChunkwiseAssigner, centers: Array) -> Array:
    labels = backend.xp.asarray(assigner.assign(centers), copy=True)
    assigner.release_buffers()  # a shard's assigner outlives its backend, and must not keep the rows in memory
    return labels


def create_single_pass_assigner(backend: Backend) -> Assigner:
    """Return an assigner without bounds, for a single call on a local or sharded backend."""
    return create_assigner("lloyd", backend, 1, 1)


def create_assigner(algorithm: Algorithm, backend: Backend, n_clusters: int, expected_n_iter: int) -> Assigner:
    """Return the assigner for `algorithm`. "auto" chooses one for up to about `expected_n_iter` calls."""
    if backend.shards.is_remote:
        return ShardedAssigner(
            backend, backend.shards.map_lazy(_create_shard_assigner, algorithm, n_clusters, expected_n_iter)
        )
    match backend.cost_model.choose_algorithm(n_clusters, expected_n_iter) if algorithm == "auto" else algorithm:
        case "elkan":
            return create_elkan_assigner(backend, n_clusters, expected_n_iter)
        case "yinyang":
            return create_yinyang_assigner(backend, n_clusters, expected_n_iter)
        case "hamerly":
            return HamerlyAssigner(backend, expected_n_iter)
    return LloydAssigner(backend, expected_n_iter)
