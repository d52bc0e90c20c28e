"""The part of the CPU backend that labels rows: it chooses among the kernels in `assignment`, and calls them."""

import math
import threading
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.cpu import low_precision
from xpmeans._backends.cpu.assignment import (
    bounds,
    cached_argmin,
    cached_pass,
    grouped_argmin,
    int16_packing,
    projected_argmin,
    quantization,
    rerank,
)
from xpmeans._backends.cpu.assignment.cached_pass import Int16PassCenters
from xpmeans._backends.cpu.assignment.cascade import FLOAT32_STAGE, CascadeCenters
from xpmeans._backends.cpu.assignment.projection_selector import ProjectionSelector
from xpmeans._backends.cpu.compiler import LANES
from xpmeans._backends.cpu.executor import ThreadedExecutor
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import NO_BOUNDS, NO_ROW_INDICES, DenseRows, as_kernel_array
from xpmeans._backends.error_bounds import ApproxTransform, create_approx_transform, derive_center_transform
from xpmeans._backends.matrix_views import unwrap_views
from xpmeans._backends.scaling import Scaling, ValueRangeError, compute_gemm_error
from xpmeans._backends.types import Assignment, CenterGroups, CenterShift
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool

RANDOM_ACCESS_WORK = 6  # multiply-adds per byte of a row that is read out of order
SHIFT_WORK = 64  # multiply-adds per value of a center
PACKING_WORK = 192  # the same, for its shift and its quantization
BOUND_UPDATE_WORK = 60  # multiply-adds per row
N_ROWS_FOR_BOUNDS_CHECK = 12  # per chunk
N_GROUPS_FOR_BOUNDS_CHECK = 24
# Of `working_memory`, a quarter may hold quantized rows, an eighth partial sums and an eighth the workspaces.


class CpuAssignmentBackend(ArrayApiBackend):
    """Holds the rows, the threads and the workspaces, and implements the label assignment methods of `Backend`."""

    _executor_type: type[ThreadedExecutor] = ThreadedExecutor
    # The quantized rows, if they fit in memory; otherwise each block is quantized when it is needed.
    row_cache: quantization.QuantizedRows | None = None

    def __init__(
        self, X: Array, weights: Array | None, scaling: Scaling, working_memory: int, thread_pool: ThreadPool
    ) -> None:
        super().__init__(X, weights, scaling, working_memory)
        self._thread_pool = thread_pool
        self._workspaces: dict[Any, Any] = {}
        self._init_rows(X)

    def _init_rows(self, X: Array) -> None:
        """Build the kernels' representation of `X`."""
        source, subset_indices, inverse_norms = unwrap_views(X)
        self._rows = DenseRows(as_kernel_array(source), self.scaling.scale, subset_indices, inverse_norms)

    @cached_property
    def executor(self) -> ThreadedExecutor:
        return self._executor_type(self, self._thread_pool)

    @cached_property
    def _transform(self) -> ApproxTransform:
        """The float32 transform centered on the origin of the rows."""
        if not np.abs(self.origin).max() * self.scaling.bound_scale < math.sqrt(
            low_precision.MAX_SQ_NORM / self.n_features
        ):
            raise ValueRangeError
        return self._get_transform(self.origin)

    def _get_transform(self, origin: Array | None) -> ApproxTransform:
        """Return the float32 transform centered on `origin`, or on the origin of the rows if it is None."""
        error = compute_gemm_error(self.n_features, 2**-24)
        return self._transform if origin is None else create_approx_transform(self.X.dtype, origin, self.scaling, error)

    @cached_property
    def _projection_selector(self) -> ProjectionSelector:
        return ProjectionSelector(self._rows, self.executor)

    def _get_workspace[T](self, allocate: Callable[..., T], *args: Any) -> T:
        """Return this thread's cached result of `allocate(*args)`."""
        key = threading.get_ident(), allocate, args
        if key not in self._workspaces:
            self._workspaces[key] = allocate(*args)
        return self._workspaces[key]

    def choose_group_size(self, n_clusters: int, preferred_size: int) -> int:
        # With half the lanes, distances cost twice as much relative to bounds, so smaller groups are faster.
        is_halved = LANES == 8 and preferred_size >= 16
        return super().choose_group_size(n_clusters, preferred_size // 2 if is_halved else preferred_size)

    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> Any:
        centers = np.ascontiguousarray(centers)
        if groups is None:
            encoded = self._projection_selector.encode_centers(self, centers, None, self._get_transform)
            return CascadeCenters(centers, self._get_transform, self.n_samples, encoded)
        return self._pack_int16_centers(None, centers, groups)

    def cache_rows(self, n_clusters: int, n_passes: int) -> None:
        if self.row_cache is None and self.cost_model.should_cache_rows(n_clusters, n_passes):
            self.row_cache = self._quantize_rows()

    def pack_initial_centers(self, centers: Array) -> Any:
        return self.repack_centers(None, centers)

    def repack_centers(self, packed: Any, centers: Array) -> Any:
        if self._prefers_cached_pass(len(centers)):
            return self._pack_int16_centers(packed, np.ascontiguousarray(centers), None)
        return self.pack_centers(centers)

    def _prefers_cached_pass(self, n_clusters: int) -> bool:
        return self.row_cache is not None and self.cost_model.has_faster_cached_pass(n_clusters)

    def repack_centers_with_shift(
        self, packed: Any, previous_centers: Array, centers: Array, groups: CenterGroups | None
    ) -> tuple[Any, CenterShift]:
        centers = np.ascontiguousarray(centers)
        if groups is None and not self._prefers_cached_pass(len(centers)):
            shifts = self.compute_center_shifts(previous_centers, centers)
            del previous_centers  # frees them before packing
            packed = self.pack_centers(centers)
        else:
            shifts = np.empty(len(centers), np.float32)
            group_shifts = shifts if groups is None else np.empty(len(groups.members), np.float32)
            shift_arrays = np.ascontiguousarray(previous_centers), shifts, group_shifts
            packed = self._pack_int16_centers(packed, centers, groups, shift_arrays)
            if groups is not None:
                return packed, CenterShift(shifts, group_shifts, np.zeros(len(centers), np.float32))
        # A pass evicts NumPy's code from the cache, after which `max` takes several times as long as `argmax`.
        return packed, self._create_ungrouped_shift(centers, shifts, shifts[shifts.argmax(), None])

    def compute_center_shifts(self, previous_centers: Array, centers: Array) -> Array:
        shifts = np.empty(len(centers), np.float32)
        inputs = np.ascontiguousarray(centers), np.ascontiguousarray(previous_centers), _list_singletons(len(centers))
        sq_scale = self.scaling.bound_scale**2
        self.executor.run_parallel(
            lambda chunk: bounds.compute_center_shifts(*inputs, chunk.start, chunk.stop, sq_scale, shifts, shifts),
            len(centers),
            SHIFT_WORK * self.n_features,
        )
        return shifts

    @cached_property
    def _center_transform(self) -> ApproxTransform:
        return derive_center_transform(self._transform)

    def _pack_int16_centers(
        self,
        packed: Any,
        centers: Array,
        groups: CenterGroups | None,
        shift_arrays: tuple[Array, Array, Array] | None = None,
    ) -> Int16PassCenters:
        """Quantize `centers`, into the buffers of `packed` if they have the same layout.

        `shift_arrays` are the centers that `packed` holds, and the outputs for the shifts per center and per group.
        """
        if groups is not None and self.row_cache is None and self._can_cache_quantized_rows:
            self.row_cache = self._quantize_rows()
        is_reused = (
            isinstance(packed, Int16PassCenters) and packed.groups is groups and len(packed.centers) == len(centers)
        )
        buffers = packed.buffers if is_reused else int16_packing.allocate_buffers(centers.shape, groups)
        members = _list_singletons(len(centers)) if groups is None else groups.members
        transform = self._center_transform

        def pack_chunk(chunk: slice) -> float:
            group_range = members, chunk.start, chunk.stop
            if shift_arrays:
                bounds.compute_center_shifts(
                    centers, shift_arrays[0], *group_range, transform.sq_bound_scale, *shift_arrays[1:]
                )
            shifts = shift_arrays[1] if shift_arrays and is_reused else NO_BOUNDS
            return int16_packing.pack_groups(centers, transform, *group_range, shifts, buffers)

        group_work = PACKING_WORK * members.shape[1] * (self.n_features + 32)
        return Int16PassCenters(
            centers,
            groups,
            buffers,
            transform,
            max(self.executor.run_parallel(pack_chunk, len(members), group_work, 1)),
            partial(CascadeCenters, centers, self._get_transform, self.n_samples),
            partial(self._projection_selector.encode_centers, self, centers, groups, self._get_transform),
        )

    @property
    def _can_cache_quantized_rows(self) -> bool:
        """Whether an int16 copy of the rows fits in a quarter of `working_memory`."""
        return 4 * (quantization.count_words(self.n_features) + 3) * self.n_samples <= self.working_memory // 4

    @property
    def _can_scan_int16_rows(self) -> bool:
        """Whether this CPU and `working_memory` allow full passes over an int16 copy of the rows."""
        return self._can_cache_quantized_rows and cached_pass.supports_full_pass(1, self.n_features)

    def _quantize_rows(self) -> quantization.QuantizedRows:
        """Return an int16 copy of all rows."""
        transform = self._transform
        out = quantization.allocate_quantized_rows(self.n_samples, quantization.count_words(self.n_features))
        self.executor.map_chunks(
            lambda chunk: quantization.quantize_rows(self._rows, transform, *get_row_arguments(chunk, None), out, 0), 1
        )
        return out

    def is_pruning_faster(self, packed: Any, assignment: Assignment, shift: CenterShift) -> bool:
        if isinstance(packed, CascadeCenters) and packed.encoded is None:
            work = self.executor.estimate_row_work(len(packed.centers))
            access_work = RANDOM_ACCESS_WORK * self.n_features * self.X.dtype.itemsize
            costs = cached_pass.PruningCosts(BOUND_UPDATE_WORK / work, 1 + access_work / work)
            return cached_pass.estimate_pruned_time(costs, assignment, shift) < 1
        if not (isinstance(packed, Int16PassCenters) and self._can_scan_cached_rows(packed)):
            return True
        if cached_pass.estimate_pruned_time(cached_pass.estimate_pruning_costs(packed), assignment, shift) >= 1:
            # A projection replaces the full pass, in the chunks whose bounds are loose.
            return packed.groups is not None and packed.encoded.get_value() is not None
        return True

    def _can_scan_cached_rows(self, packed: Int16PassCenters) -> bool:
        return self.row_cache is not None and cached_pass.supports_full_pass(*packed.centers.shape)

    def assign_labels(self, chunk: slice, packed: Any, assignment: Assignment, rows: Array | None = None) -> bool:
        if rows is not None and not len(rows):
            return True
        if not isinstance(packed, Int16PassCenters):
            return self._assign_by_cascade(chunk, packed, assignment, rows)
        if rows is None or packed.groups is None:
            return self._assign_cached_rows(chunk, packed, assignment, rows)
        if self._has_loose_bounds(chunk, packed.groups, assignment, rows) and (encoded := packed.encoded.get_value()):
            return not self._assign_by_projection(chunk, encoded, packed.groups, assignment, rows)
        return not self._assign_by_group(chunk, packed.grouped, assignment, rows)

    def _assign_cached_rows(
        self, chunk: slice, packed: Int16PassCenters, state: Assignment, rows: Array | None
    ) -> bool:
        """Compare the cached `rows` with all centers. Return whether no row had a tie."""
        start, count, row_indices = get_row_arguments(chunk, rows)
        max_pairs_per_row = cached_pass.count_max_pairs_per_row(*packed.centers.shape)
        pairs = cached_argmin.allocate_pairs(count, len(packed.centers), max_pairs_per_row)
        n_assigned, n_pairs = cached_argmin.find_candidates(
            self.row_cache,
            packed.quantized,
            cached_argmin.NO_GROUPS if packed.groups is None or state.lower_bounds is None else packed.groups.members,
            start,
            count,
            row_indices,
            state.labels,
            *((NO_BOUNDS, NO_BOUNDS[None]) if state.lower_bounds is None else (state.upper_bounds, state.lower_bounds)),
            self._get_workspace(cached_argmin.allocate_workspace, *packed.centers.shape),
            pairs,
            max_pairs_per_row,
        )
        if n_assigned == low_precision.OUT_OF_RANGE:
            raise ValueRangeError
        has_no_ties = not cached_argmin.rerank_pairs(self._rows, packed.centers, start, pairs, n_pairs, state.labels)
        if n_assigned == count:
            return has_no_ties
        if rows is None:
            chunk = slice(start + n_assigned, chunk.stop)
        has_no_ties &= self._assign_by_cascade(
            chunk, packed.cascade.get_value(), state, None if rows is None else rows[n_assigned:]
        )
        if packed.groups is not None and state.lower_bounds is not None:
            state.lower_bounds[1:, chunk] = state.lower_bounds[0, chunk]  # the cascade's bound holds for every group
        return has_no_ties

    def _assign_by_cascade(
        self, chunk: slice, packed: CascadeCenters, assignment: Assignment, rows: Array | None
    ) -> bool:
        """Assign `rows` from the input's values. Return whether no row had a tie."""
        if packed.encoded is not None:
            return not self._assign_by_projection(chunk, packed.encoded, None, assignment, rows)
        outputs = get_kernel_outputs(assignment)
        for stage in packed.stages:
            if (
                stage not in (packed.stages[0], FLOAT32_STAGE)
                and 8 * get_row_arguments(chunk, rows)[1] < chunk.stop - chunk.start
            ):
                continue  # too few rows to justify compiling another kernel
            transform, stage_centers = packed.get_packed(stage)
            ambiguous_rows = allocate_row_indices(chunk)
            workspace = self._get_workspace(stage.allocate_workspace, self.n_features)
            count = stage.assign_labels(
                self._rows,
                transform,
                stage_centers,
                *get_row_arguments(chunk, rows),
                *outputs,
                workspace,
                ambiguous_rows,
            )
            if count == low_precision.OUT_OF_RANGE:
                raise ValueRangeError
            if not count:
                return True
            rows = ambiguous_rows[:count]
        rerank_workspace = self._get_workspace(rerank.allocate_workspace)
        return not rerank.rerank_exact(
            self._rows,
            transform,
            stage_centers,
            chunk.start,
            ambiguous_rows[:count],
            *outputs,
            workspace,
            rerank_workspace,
        )

    def _has_loose_bounds(self, chunk: slice, groups: CenterGroups, state: Any, rows: Array) -> bool:
        """Return whether the bounds of a sample of `rows` leave so many groups that a projection would be faster."""

        def get_active_fraction() -> float:
            steps = 1 + len(rows) // N_ROWS_FOR_BOUNDS_CHECK, 1 + len(groups.members) // N_GROUPS_FOR_BOUNDS_CHECK
            arrays = state.labels, state.upper_bounds, state.lower_bounds
            row_arguments = get_row_arguments(chunk, rows)
            _, bound_fraction = bounds.estimate_active_fractions(*row_arguments, *steps, *arrays, bounds.NO_SHIFT)
            return bound_fraction

        return self._projection_selector.is_faster_than_groups(len(groups.group_indices), get_active_fraction)

    def _assign_by_projection(
        self,
        chunk: slice,
        encoded: tuple[ApproxTransform, Any],
        groups: CenterGroups | None,
        state: Assignment,
        rows: Array | None,
    ) -> bool:
        """Assign `rows` with the projected kernel. Return whether any row had a tie."""
        transform, packed = encoded
        workspace = self._get_workspace(
            projected_argmin.allocate_workspace, len(packed.center_indices), self.n_features
        )
        row_arguments = get_row_arguments(chunk, rows)
        return projected_argmin.assign_labels(self._rows, transform, packed, groups, row_arguments, state, workspace)

    def _assign_by_group(
        self, chunk: slice, centers: grouped_argmin.GroupedCenters, state: Assignment, rows: Array
    ) -> bool:
        """Reassign `rows` with the grouped kernel. Return whether any row had a tie."""
        cached_rows = self.row_cache
        outputs = (
            state.labels,
            state.upper_bounds,
            state.lower_bounds,
            self._get_workspace(grouped_argmin.allocate_workspace, self.n_features, centers.members.shape[1]),
        )
        if cached_rows is not None:
            return grouped_argmin.assign_labels(self._rows, cached_rows, 0, centers, chunk.start, rows, *outputs)
        n_rows = 2 * grouped_argmin.count_block_rows(self.n_features)
        has_tie = False
        out = self._get_workspace(
            quantization.allocate_quantized_rows, n_rows, quantization.count_words(self.n_features)
        )
        while len(rows):
            base_row = chunk.start + int(rows[0])
            count = rows.searchsorted(rows[0] + n_rows)
            quantization.quantize_rows(
                self._rows, self._transform, *get_row_arguments(chunk, rows[:count]), out, base_row
            )
            has_tie |= grouped_argmin.assign_labels(
                self._rows, out, base_row, centers, chunk.start, rows[:count], *outputs
            )
            rows = rows[count:]
        return has_tie

    def update_bounds(self, chunk: slice, assignment: Assignment, shift: CenterShift) -> Array:
        active_rows = allocate_row_indices(chunk)
        min_lower = self._get_workspace(allocate_aligned, (2048,))
        count = bounds.update_bounds(
            chunk.start,
            chunk.stop,
            assignment.labels,
            assignment.upper_bounds,
            assignment.lower_bounds,
            shift,
            min_lower,
            active_rows,
        )
        return active_rows[:count]

    def compute_half_center_distances(self, centers: Array) -> Array:
        rows = DenseRows(np.ascontiguousarray(centers), 1.0)
        half_distances = np.empty(len(centers), np.float32)

        def compute_chunk(chunk: slice) -> None:
            bounds.compute_half_center_distances(
                rows, chunk.start, chunk.stop, self._transform.sq_bound_scale, half_distances
            )

        self.executor.run_parallel(compute_chunk, len(centers), 8 * len(centers) * (self.n_features + 16))
        return half_distances


@lru_cache(maxsize=4)
def _list_singletons(n_clusters: int) -> Array:
    """Return the `members` (n_clusters, 1) of one group per center. The caller must not modify them."""
    return np.arange(n_clusters, dtype=np.int32).reshape(-1, 1)


def allocate_row_indices(chunk: slice) -> Array:
    """Allocate an int32 array for a list of rows of `chunk`."""
    # `Buffer.append_indices` may write 8 elements past the end.
    return np.empty(chunk.stop - chunk.start + 8, np.int32)


def get_kernel_outputs(state: Assignment) -> tuple[Array, Array, Array]:
    """Return the labels and one upper and lower bound per row as kernels take them; empty bounds if none are kept."""
    return state.labels, *(
        (NO_BOUNDS, NO_BOUNDS) if state.lower_bounds is None else (state.upper_bounds, state.lower_bounds[0])
    )


def get_row_arguments(chunk: slice, rows: Array | None) -> tuple[int, int, Array]:
    """Return the `start`, `count` and `row_indices` kernel arguments for `rows` of `chunk`, or all of it if None."""
    return (
        (chunk.start, chunk.stop - chunk.start, NO_ROW_INDICES)
        if rows is None
        else (chunk.start, len(rows), rows.astype(np.int32, copy=False))
    )
