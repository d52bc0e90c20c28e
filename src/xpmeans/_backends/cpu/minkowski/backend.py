"""The CPU backend for Minkowski distances on NumPy rows. The base class documents the methods."""

from functools import cached_property
from typing import Any

import numpy as np

from xpmeans._backends.array_api.minkowski import MinkowskiBackend, MinkowskiCenters
from xpmeans._backends.cpu.assignment_backend import get_row_arguments
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.low_precision import compute_lower_bound, compute_upper_bound
from xpmeans._backends.cpu.minkowski import lp_centers
from xpmeans._backends.cpu.power import as_exponent
from xpmeans._backends.cpu.rows import NO_BOUNDS
from xpmeans._backends.executor import ChunkExecutor, ResizedChunkExecutor
from xpmeans._backends.matrix_views import take_rows
from xpmeans._backends.types import Assignment, CenterShift
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range


class CpuMinkowskiBackend(MinkowskiBackend):
    """Runs assignment and the Lp center update with Numba kernels, on top of a `CpuBackend`."""

    _base: CpuBackend
    _min_block_columns = 1

    @cached_property
    def executor(self) -> ChunkExecutor:
        n_samples, n_features = self.X.shape
        max_bytes = min(self.working_memory // 16, 16 * self.batch_bytes)

        def split_rows(n_centers: int) -> list[slice]:
            n_rows = max_bytes // (8 * (n_centers + 4 * n_features))
            return split_range(n_samples, min(n_rows, max(2**12, n_samples // 4)), 32)

        return ResizedChunkExecutor(self._base.executor, split_rows)

    def update_bounds(self, chunk: slice, assignment: Assignment, shift: CenterShift) -> Array:
        return self._base.update_bounds(chunk, assignment, shift)

    def assign_labels(
        self, chunk: slice, packed: MinkowskiCenters, assignment: Assignment, rows: Array | None = None
    ) -> bool:
        if rows is not None and not len(rows):
            return True
        distances = packed.pairwise.compute_matrix(
            self.X[chunk, :] if rows is None else take_rows(self.X, chunk, rows), np.float64
        )
        groups = np.arange(len(distances), dtype=np.int32)[None] if packed.groups is None else packed.groups.members
        bounds = (
            (NO_BOUNDS, NO_BOUNDS[None])
            if assignment.upper_bounds is None
            else (assignment.upper_bounds, assignment.lower_bounds)
        )
        bound_scale = self.scaling.scale * self.scaling.bound_scale
        start, _, kernel_indices = get_row_arguments(chunk, rows)
        return not _assign_from_distances(
            distances, groups, bound_scale, self._relative_error, start, kernel_indices, assignment.labels, *bounds
        )

    def _compute_lp_center_block(
        self, rows: Array, weights: Array | None, columns: slice, previous_coordinates: Array
    ) -> tuple[Array, Array]:
        values = np.empty((len(previous_coordinates), len(rows)))
        centers = previous_coordinates.copy()
        costs = np.empty((2, len(previous_coordinates)))
        weights = np.ones(len(rows)) if weights is None else weights
        lp_centers.copy_columns(self._base._rows, rows, columns.start, values)
        if self.p == 1:
            lp_centers.compute_medians(values, weights, np.empty(len(rows) + 8, np.int32), centers, costs)
        else:
            lp_centers.minimize_by_newton(values, weights, float(self.p), as_exponent(self.p - 2), centers, costs)
        return centers, costs


@kernel
def _assign_from_distances(
    distances: Array,
    groups: Array,
    bound_scale: float,
    relative_error: float,
    start: int,
    row_indices: Array,
    labels: Array,
    upper: Array,
    lower: Any,
) -> bool:
    """Compute labels and bounds from a distance matrix. Return whether any row had a tie.

    distances : (n_clusters, n_rows) float64, overwritten.
    groups : (n_groups, group_size) int32 center indices; those from n_clusters on are padding.
    row_indices : (n_rows,) int32, relative to `start`; or empty for consecutive rows from `start`.
    labels : (n_samples,) int32, output.
    upper : (n_samples,) float32, output; or empty if no bounds are kept.
    lower : (n_groups, n_samples) float32, output.
    """
    has_tie = False
    for i in range(distances.shape[1]):
        row = start + (row_indices[i] if len(row_indices) else i)
        label = 0
        min_dist = np.inf
        for center in range(len(distances)):
            has_tie |= distances[center, i] == min_dist
            label = center if distances[center, i] < min_dist else label
            min_dist = min(min_dist, distances[center, i])
        labels[row], distances[label, i] = label, np.inf
        if len(upper):
            upper[row] = compute_upper_bound((min_dist * bound_scale) ** 2 * (1 + relative_error))
            for group in range(len(groups)):
                min_dist = np.inf
                for center in groups[group]:
                    min_dist = min(min_dist, distances[np.uintp(center), i]) if center < len(distances) else min_dist
                lower[group, row] = compute_lower_bound((min_dist * bound_scale) ** 2 * (1 - relative_error))
    return has_tie
