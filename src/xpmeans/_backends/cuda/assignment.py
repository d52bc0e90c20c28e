"""Host code for nearest-center search: buffers, tile shapes and the order of kernel launches."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cuda import argmin_low_dim, argmin_tensor_core, bounds, packing, rerank
from xpmeans._backends.cuda.launch import LaunchQueue
from xpmeans._backends.cuda.tiles import MIN_GROUP_SIZE, Tiles, choose_tiles
from xpmeans._backends.scaling import Scaling, compute_gemm_error
from xpmeans._backends.types import Assignment, CenterGroups, CenterShift
from xpmeans._utils.array_api import Array

FALSE = np.int32(0)
TRUE = np.int32(1)


class ChunkData(NamedTuple):
    """A chunk's rows, as the kernel arguments `x` and `inverse_norms`."""

    values: Array  # (n_rows, n_features) C-contiguous
    inverse_norms: Array | None  # (n_rows,) float64; scales each row to unit length


class PackedRows(NamedTuple):
    """Rows in the low-precision layout that `packing.pack_rows` writes."""

    values: Array  # (n_rows, width) float16
    stats: Array  # (n_rows, ROW_STATS_SIZE) float32


class PackedCenters(NamedTuple):
    """The arrays that `packing.pack_centers` describes."""

    exact: Array
    values: Array
    stats: Array
    slot_centers: Array
    used_slots: int
    groups: CenterGroups | None  # the groups by which the slots are ordered
    shift: CenterShift | None = None


class ChunkAssignment(NamedTuple):
    """A chunk's slice of an `Assignment`, as kernel arguments. `group_count` is 0 if there are no bounds."""

    labels: Array
    upper_bounds: Array
    lower_bounds: Array  # (n_rows,) the first group's row; `group_stride` elements separate the groups
    group_count: np.int32
    group_stride: int


def get_rows(array: Array, chunk: slice) -> Array:
    """Return `array[chunk]`, without the cost of creating a view if `chunk` covers the whole array."""
    return array if chunk.stop - chunk.start == array.shape[0] else array[chunk, ...]


@cache
def get_relative_error(n_features: int) -> np.float32:
    return np.float32(compute_gemm_error(n_features, packing.UNIT_ROUNDOFF))


class NearestCenterSearch:
    """Finds exact nearest centers for rows of one `dtype`. The low-precision origin is the median of `sample`."""

    def __init__(self, queue: LaunchQueue, dtype: np.dtype[Any], sample: Array, scaling: Scaling) -> None:
        gpu = queue.gpu
        self._queue = queue
        self._scaling = scaling
        self._n_features = sample.shape[1]
        self.tiles: Tiles = choose_tiles(gpu.architecture, gpu.shared_bytes, self._n_features)
        approx_scale = scaling.scale * scaling.bound_scale
        fits_float32 = np.can_cast(dtype, np.float32) and approx_scale >= 2.0**-126
        self.approx_scale = np.float32(approx_scale) if fits_float32 else np.float64(approx_scale)
        approx_offset = gpu.allocate((self._n_features,), "float32" if fits_float32 else "float64")
        arguments = sample, sample.shape[0], approx_scale, approx_offset
        queue.launch(packing.estimate_offset, -(-self._n_features // 4), *arguments, D=self._n_features, DIMS=4)
        self._transform = self.approx_scale, approx_offset, get_relative_error(self._n_features)

    # Packing

    @property
    def packed_row_bytes(self) -> int:
        return 2 * self.tiles.width + 4 * packing.ROW_STATS_SIZE.value if self.tiles.uses_tensor_cores else 0

    def allocate_centers(
        self, n_clusters: int, groups: CenterGroups | None = None, exact: Array | None = None
    ) -> PackedCenters:
        """Allocate uninitialized buffers for `pack_centers`. `groups` is ignored if the kernels cannot skip them.

        `exact` is an existing buffer for the float64 centers, which may be the centers themselves.
        """
        gpu = self._queue.gpu
        groups = groups if groups is not None and self.can_skip_groups(groups.members.shape[1]) else None
        used_slots = n_clusters if groups is None else groups.members.shape[0] * _get_tile_size(groups)
        n_slots = -(-used_slots // packing.SLOT_ALIGNMENT.value) * packing.SLOT_ALIGNMENT.value
        return PackedCenters(
            exact=gpu.allocate((n_clusters, self._n_features), "float64") if exact is None else exact,
            values=gpu.allocate((n_slots, self.tiles.width), "float16" if self.tiles.uses_tensor_cores else "float32"),
            stats=gpu.allocate((3, n_slots), "float32"),
            slot_centers=gpu.allocate((n_slots,), "int32")
            if groups is None
            else self._build_slot_centers(groups, n_slots),
            used_slots=used_slots,
            groups=groups,
        )

    def can_skip_groups(self, group_size: int) -> bool:
        return self.tiles.uses_tensor_cores and group_size <= self.tiles.max_group_size

    def _build_slot_centers(self, groups: CenterGroups, n_slots: int) -> Array:
        """Return each slot's center index (n_slots,) int32, or -1 for padding. Each group fills one tile of slots."""
        gpu = self._queue.gpu
        members = groups.members
        tile_size = _get_tile_size(groups)
        slots = gpu.xp.full((n_slots // tile_size, tile_size), -1, dtype=gpu.xp.int32, device=gpu.device)
        slots[: members.shape[0], : members.shape[1]] = gpu.xp.where(
            members < groups.group_indices.shape[0], members, -1
        )
        return gpu.xp.reshape(slots, (-1,))

    def pack_centers(self, centers: Array, packed: PackedCenters, input_scale: float = 1.0) -> PackedCenters:
        """Overwrite `packed`, and `packed.shift` if present. `input_scale` converts `centers` to scaled units."""
        queue = self._queue
        n_clusters = centers.shape[0]
        groups = packed.groups
        if packed.shift is None:
            unused = queue.get_scratch("unused", (1,), "float32")
            shift = unused, unused, FALSE, FALSE
        elif groups is None:
            shift = *packed.shift[:2], TRUE, np.int32(n_clusters)
        else:
            shift = *packed.shift[:2], np.int32(groups.members.shape[0]), np.int32(_get_tile_size(groups))
        queue.launch_tiles(
            packing.pack_centers,
            packed.values.shape[0],
            *(queue.gpu.to_contiguous(centers), np.int32(n_clusters), input_scale, self._scaling.bound_scale),
            *(*self._transform[1:], packed.slot_centers, FALSE if groups is None else TRUE),
            *(packed.exact, packed.values, packed.stats, *shift, queue.status),
            **self.tiles.pack_centers,
        )
        return packed

    def allocate_rows(self, n_rows: int) -> PackedRows:
        allocate = self._queue.gpu.allocate
        stats_shape = n_rows, packing.ROW_STATS_SIZE.value
        return PackedRows(allocate((n_rows, self.tiles.width), "float16"), allocate(stats_shape, "float32"))

    def pack_rows(self, chunk_data: ChunkData, packed: PackedRows | None = None) -> PackedRows:
        """Pack the rows into `packed`, or into scratch arrays if it is None."""
        queue = self._queue
        n_rows = chunk_data.values.shape[0]
        packed = packed or PackedRows(
            queue.get_scratch("row_values", (n_rows, self.tiles.width), "float16"),
            queue.get_scratch("row_stats", (n_rows, packing.ROW_STATS_SIZE.value), "float32"),
        )
        arguments = *chunk_data, n_rows, *self._transform, *packed, queue.status
        queue.launch_tiles(packing.pack_rows, n_rows, *arguments, **self.tiles.pack_rows)
        return packed

    # Label assignment

    def slice_assignment(self, assignment: Assignment, chunk: slice) -> ChunkAssignment:
        labels = get_rows(assignment.labels, chunk)
        if assignment.upper_bounds is None or assignment.lower_bounds is None:
            unused = self._queue.get_scratch("unused", (1,), "float32")
            return ChunkAssignment(labels, unused, unused, FALSE, 0)
        group_count, group_stride = assignment.lower_bounds.shape
        return ChunkAssignment(
            labels,
            get_rows(assignment.upper_bounds, chunk),
            assignment.lower_bounds[0, chunk],
            np.int32(group_count),
            group_stride,
        )

    def assign(
        self,
        chunk_data: ChunkData,
        rows: PackedRows | None,
        centers: PackedCenters,
        assignment: ChunkAssignment,
        shift: CenterShift | None,
    ) -> None:
        """Label the rows that the bounds do not prune after `shift`, or all rows if it is None.

        `rows` holds the packed `chunk_data`, or is None to pack it as needed.
        """
        queue = self._queue
        tiles = self.tiles
        n_rows = np.int32(chunk_data.values.shape[0])
        ambiguous = queue.get_scratch("ambiguous", (int(n_rows), rerank.RECORD_SIZE.value), "int32")
        if shift is not None and centers.groups is not None:
            range_size = self._assign_by_group(
                rows or self.pack_rows(chunk_data), n_rows, centers, assignment, shift, ambiguous
            )
        else:
            row_list = queue.status
            if shift is not None:
                row_list = queue.get_scratch("row_lists", (int(n_rows),), "int32")
                arguments = n_rows, *assignment, *shift[:2], row_list, queue.status
                queue.launch_tiles(bounds.filter_rows, int(n_rows), *arguments, ROWS=1024)
            selection = n_rows, row_list, FALSE if shift is None else TRUE
            range_size = self._assign_all_centers(chunk_data, rows, selection, centers, assignment, ambiguous)
        queue.launch(
            rerank.rerank_exact,
            min(-(-int(n_rows) // 64), 8 * queue.gpu.multiprocessor_count),
            *(*chunk_data, self._scaling.scale, *self._transform[:2], *centers[:4], np.int32(centers.values.shape[0])),
            *(np.int32(centers.used_slots), range_size, ambiguous, assignment.labels, queue.status, None),
            **tiles.rerank,
        )

    def _assign_all_centers(
        self,
        chunk_data: ChunkData,
        rows: PackedRows | None,
        selection: tuple[np.int32, Array, np.int32],
        centers: PackedCenters,
        assignment: ChunkAssignment,
        ambiguous: Array,
    ) -> np.int32:
        """Compare the selected rows with every center. Returns the size of the slot ranges in `ambiguous`."""
        queue = self._queue
        tiles = self.tiles
        n_rows = int(selection[0])
        used_slots = np.int32(centers.used_slots)
        outputs = *assignment, ambiguous, queue.status, None
        inputs: tuple[Any, ...]
        if not tiles.uses_tensor_cores:
            inputs = *chunk_data, *self._transform, *selection, centers.values, centers.stats, used_slots
            queue.launch_tiles(argmin_low_dim.assign_low_dim, n_rows, *inputs, *outputs, **tiles.assign_all)
            return used_slots
        options = tiles.assign_all if rows or tiles.pack_and_assign is None else tiles.pack_and_assign
        if options is tiles.assign_all:
            rows = rows or self.pack_rows(chunk_data)
        range_size = get_range_size(centers.used_slots, options["CENTERS"])
        inputs = (
            *chunk_data,
            *self._transform,
            *(rows or (None, None)),
            *selection,
            *centers[1:4],
            used_slots,
            range_size,
        )
        queue.launch_tiles(argmin_tensor_core.assign_all_centers, n_rows, *inputs, *outputs, **options)
        return range_size

    def _assign_by_group(
        self,
        rows: PackedRows,
        n_rows: np.int32,
        centers: PackedCenters,
        assignment: ChunkAssignment,
        shift: CenterShift,
        ambiguous: Array,
    ) -> np.int32:
        """Compare each row with its unpruned center groups. Returns the size of the slot ranges in `ambiguous`."""
        assert centers.groups is not None
        queue = self._queue
        tiles = self.tiles
        row_count = int(n_rows)
        group_count = int(assignment.group_count)
        tile_size = _get_tile_size(centers.groups)
        range_size = get_range_size(centers.used_slots, tile_size)
        segment_rows = tiles.choose_segment_rows(row_count, group_count)
        list_count = -(-row_count // segment_rows) * group_count
        lists = (
            queue.get_scratch("row_lists", (group_count * row_count,), "int32"),
            queue.get_scratch("list_lengths", (list_count,), "int32", zeroed=True),
            np.int32(segment_rows),
        )
        second_costs = queue.get_scratch("second_costs", (row_count,), "int32")

        arguments: tuple[Any, ...]
        arguments = n_rows, *assignment, *shift[:2], centers.groups.group_indices, *lists, second_costs, queue.status
        queue.launch_tiles(bounds.filter_groups, row_count, *arguments, **tiles.filter_groups)
        arguments = *rows, n_rows, *lists, centers.values, centers.stats, *assignment[2:], second_costs
        queue.launch(argmin_tensor_core.assign_by_group, list_count, *arguments, **tiles.by_group, CENTERS=tile_size)
        arguments = n_rows, rows.stats, *centers[2:4], range_size, *assignment, second_costs, ambiguous, queue.status
        queue.launch_tiles(bounds.merge_groups, row_count, *arguments, ROWS=512, CENTERS=tile_size)
        return range_size


def _get_tile_size(groups: CenterGroups) -> int:
    return max(MIN_GROUP_SIZE, groups.members.shape[1])


def get_range_size(used_slots: int, tile_size: int) -> np.int32:
    """Return the smallest multiple of `tile_size` such that 32 ranges cover `used_slots`."""
    return np.int32(-(-used_slots // (32 * tile_size)) * tile_size)
