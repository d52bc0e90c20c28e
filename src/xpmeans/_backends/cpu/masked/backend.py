"""The CPU backend for NumPy rows with NaN. The base classes document the methods."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from xpmeans._backends.array_api.masked import MaskedBackend
from xpmeans._backends.base import Backend
from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.cpu import cluster_stats
from xpmeans._backends.cpu.assignment_backend import get_kernel_outputs, get_row_arguments
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.cpu.masked import argmin, exact
from xpmeans._backends.cpu.rows import NO_ROW_INDICES, NO_WEIGHTS
from xpmeans._backends.executor import ChunkExecutor
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.types import Assignment, CenterGroups, CenterShift
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool


class CpuMaskedBackend(MaskedBackend):
    """Reads the rows with its own kernels, and leaves the steps that read no rows to a `CpuBackend`."""

    def __init__(
        self, X: Array, weights: Array | None, scaling: Scaling, working_memory: int, thread_pool: ThreadPool
    ) -> None:
        super().__init__(X, weights, scaling, working_memory)
        self._base = CpuBackend(X, None, scaling, working_memory, thread_pool)

    @cached_property
    def executor(self) -> ChunkExecutor:
        return self._base.executor

    @cached_property
    def cost_model(self) -> CostModel:
        return CostModel.from_rows(self, relative_swap_cost=1.0, min_rows_per_center_for_half_distances=math.inf)

    def create_complete_backend(self, points: Array) -> Backend:
        X = points / self.scaling.scale
        return CpuBackend(X, self.weights, self.scaling, self.working_memory, self._base._thread_pool)

    # Assignment

    def choose_group_size(self, n_clusters: int, preferred_size: int) -> int:
        """The kernel computes all distances of a row, so more than one lower bound would save nothing."""
        return 2 * max(preferred_size, 1 << n_clusters.bit_length())

    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> argmin.MaskedCenters:
        return argmin.pack_centers(centers, self.origin, self.scaling.bound_scale)

    def update_bounds(self, chunk: slice, assignment: Assignment, shift: CenterShift) -> Array:
        return self._base.update_bounds(chunk, assignment, shift)

    def assign_labels(self, chunk: slice, packed: Any, assignment: Assignment, rows: Array | None = None) -> bool:
        workspace = self._base._get_workspace(argmin.allocate_workspace, self.n_features)
        return not argmin.assign_labels(
            self._base._rows, packed, *get_row_arguments(chunk, rows), *get_kernel_outputs(assignment), workspace
        )

    # Distances

    def compute_sq_distances(self, chunk: slice, centers: Array) -> Array:
        sq_dist = np.empty((chunk.stop - chunk.start, len(centers)))
        exact.compute_sq_distances(
            self._base._rows, chunk.start, np.ascontiguousarray(centers), NO_ROW_INDICES, sq_dist
        )
        return sq_dist

    def select_smallest(self, values: Array, count: int) -> Array:
        return self._base.select_smallest(values, count)

    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        sq_dist = np.empty((chunk.stop - chunk.start, 1))
        exact.compute_sq_distances(self._base._rows, chunk.start, np.ascontiguousarray(centers), labels, sq_dist)
        return sq_dist[:, 0]

    # Cluster statistics

    def find_reassigned_rows(self, chunk: slice, labels: Array, accumulated: Assignment) -> tuple[Array, Array, int]:
        return self._base.find_reassigned_rows(chunk, labels, accumulated)

    def accumulate_cluster_stats(
        self,
        chunk: slice,
        shift_points: Array,
        labels: Array,
        rows: Array | None = None,
        old_labels: Array | None = None,
    ) -> Array:
        totals = np.zeros((len(shift_points), self.n_stat_columns))
        weights = NO_WEIGHTS if self.weights is None else self.weights
        inputs = exact.MaskedRows(*self._base._rows), weights, np.ascontiguousarray(shift_points)
        old_labels = NO_ROW_INDICES if old_labels is None else old_labels
        cluster_stats.accumulate_cluster_stats(*inputs, *get_row_arguments(chunk, rows), labels, old_labels, totals)
        return totals
