"""The CPU backend for very small problems: exact distances only, which compile much faster than the tiled kernels."""

from functools import cached_property
from typing import Any

import numpy as np

from xpmeans._backends.array_api.backend import ArrayApiBackend, ArrayApiCenters
from xpmeans._backends.array_api.neighbors import ExactMatrixSearch, NeighborSearch
from xpmeans._backends.base import LocalSearchKernels
from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.cpu import distances
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.cpu.executor import SingleChunkExecutor
from xpmeans._backends.cpu.local_search.backend import CpuLocalSearch
from xpmeans._backends.cpu.rows import NO_ROW_INDICES
from xpmeans._backends.types import SAMPLING_BLOCK_ROWS, Assignment, CenterGroups, SeedingPotential
from xpmeans._utils.array_api import Array


class BruteForceBackend(CpuBackend):
    """Processes all rows as one chunk. Bounds save no time at this size, so they use the Array API code."""

    _executor_type = SingleChunkExecutor

    @cached_property
    def cost_model(self) -> CostModel:
        return CostModel.from_rows(self, relative_swap_cost=1.0)

    @property
    def local_search(self) -> LocalSearchKernels:
        return CpuLocalSearch(self)

    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> Any:
        return ArrayApiCenters(np.ascontiguousarray(centers), groups)

    def assign_labels(
        self, chunk: slice, packed: ArrayApiCenters, assignment: Assignment, rows: Array | None = None
    ) -> bool:
        if rows is not None or assignment.upper_bounds is not None:
            return bool(ArrayApiBackend.assign_labels(self, chunk, packed, assignment, rows))
        sq_distances = np.empty((chunk.stop - chunk.start, len(packed.centers)))
        return not distances.compute_distance_matrix(
            self._rows, chunk.start, packed.centers, sq_distances, assignment.labels[chunk]
        )

    def _compute_sq_distances(self, chunk: slice, centers: Array) -> Array:
        """Return the exact squared distances (n_rows, n_clusters) from the rows of `chunk` to `centers`."""
        sq_distances = np.empty((chunk.stop - chunk.start, len(centers)))
        distances.compute_distance_matrix(self._rows, chunk.start, centers, sq_distances, NO_ROW_INDICES)
        return sq_distances

    def create_neighbor_search(self, centers: Array) -> NeighborSearch:
        centers = np.ascontiguousarray(centers)
        return ExactMatrixSearch(
            self, centers, lambda chunk, rows: self._compute_sq_distances(chunk, centers)[... if rows is None else rows]
        )

    select_smallest = ArrayApiBackend.select_smallest

    def find_reassigned_rows(self, chunk: slice, labels: Array, accumulated: Assignment) -> tuple[Array, Array, int]:
        rows = (labels[chunk] != accumulated.labels[chunk]).nonzero()[0]
        source_labels = accumulated.labels[chunk][rows]
        accumulated.labels[chunk] = labels[chunk]
        return rows, source_labels, len(rows)

    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        return self._compute_sq_distances(chunk, np.ascontiguousarray(centers))[
            np.arange(chunk.stop - chunk.start), labels[chunk]
        ]

    def compute_block_sums(self, sq_dist: Array, chunk: slice) -> Array:
        costs = sq_dist[chunk] if self.weights is None else sq_dist[chunk] * self.weights[chunk]
        return np.add.reduceat(costs, np.arange(0, len(costs), SAMPLING_BLOCK_ROWS))

    def sample_candidates(self, potential: SeedingPotential, quantiles: Array) -> Array:
        cumulative = (potential.sq_dist if self.weights is None else potential.sq_dist * self.weights).cumsum()
        return np.minimum(
            cumulative.searchsorted(quantiles * cumulative[-1], "right"), cumulative.searchsorted(cumulative[-1])
        )

    def compute_candidate_gains(self, chunk: slice, packed: Any, potential: SeedingPotential) -> Array:
        reductions = np.maximum(potential.sq_dist[chunk, None] - self._compute_sq_distances(chunk, packed.centers), 0)
        return np.einsum("ij->j", reductions if self.weights is None else reductions * self.weights[chunk, None])

    add_center = ArrayApiBackend.add_center

    def _compute_sq_dist_to_candidate(self, chunk: slice, packed: ArrayApiCenters, candidate: int) -> Array:
        return self._compute_sq_distances(chunk, packed.centers[candidate : candidate + 1])[:, 0]
