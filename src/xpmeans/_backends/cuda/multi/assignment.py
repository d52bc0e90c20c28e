"""Host code that launches the assignment kernels of `KMeans` with a problem axis."""

import numpy as np

from xpmeans._backends.cuda import argmin_low_dim, argmin_tensor_core, packing, rerank
from xpmeans._backends.cuda.assignment import FALSE, TRUE, get_range_size, get_relative_error
from xpmeans._backends.cuda.launch import LaunchQueue
from xpmeans._backends.cuda.tiles import choose_tiles
from xpmeans._backends.scaling import Scaling
from xpmeans._utils.array_api import Array

# In scaled units, every problem has about the same largest magnitude, so one factor converts all to bound units.
BOUND_SCALE = Scaling.from_max_abs(1.0, has_float64=True, rows_fit_float32=False).bound_scale
LOW_DIM_TILE = {"ROWS": 256, "warps": 2}  # half of `KMeans`' tile, since a tile cannot span problems


class BatchNearestCenterSearch:
    """Finds exact nearest centers for the C-contiguous float64 `points` (n_problems, n_rows, n_features).

    `origins` (n_problems, 1, n_features) has a central point of each problem. Both are in scaled units.
    """

    def __init__(self, queue: LaunchQueue, points: Array, origins: Array) -> None:
        gpu = queue.gpu
        self._queue = queue
        self._origins = origins
        self._n_problems, self._n_rows, n_features = points.shape
        self._tiles = tiles = choose_tiles(gpu.architecture, gpu.shared_bytes, n_features)
        self._x = gpu.xp.reshape(points, (-1, n_features))
        self._relative_error = get_relative_error(n_features)
        self._offsets = gpu.to_contiguous(origins * -BOUND_SCALE)
        # The packing kernels have no problem axis, so they get vectors from which the origins are subtracted.
        self._zero_offset = gpu.allocate((n_features,), "float64", zeroed=True)
        if tiles.uses_tensor_cores:
            row_count = self._x.shape[0]
            self._packed_rows = (
                gpu.allocate((row_count, tiles.width), "float16"),
                gpu.allocate((row_count, packing.ROW_STATS_SIZE.value), "float32"),
            )
            inputs = self._subtract_origins(points), None, row_count, BOUND_SCALE, self._zero_offset
            arguments = *inputs, self._relative_error, *self._packed_rows, queue.status
            queue.launch_tiles(packing.pack_rows, row_count, *arguments, **tiles.pack_rows)

    def _subtract_origins(self, vectors: Array) -> Array:
        gpu = self._queue.gpu
        return gpu.to_contiguous(gpu.xp.reshape(vectors - self._origins, (-1, vectors.shape[2])))

    def create_slot_centers(self, is_valid: Array) -> Array:
        """Return each slot's index among all centers, or -1. `is_valid` is (n_problems, n_clusters) bool.

        A problem without valid centers gets its first one, so that every label is an index.
        """
        gpu = self._queue.gpu
        xp = gpu.xp
        n_clusters = is_valid.shape[1]
        used_slots = self._count_used_slots(n_clusters)
        indices = xp.reshape(xp.arange(is_valid.size, dtype=xp.int32, device=gpu.device), is_valid.shape)
        slots = xp.full((self._n_problems, used_slots), -1, dtype=xp.int32, device=gpu.device)
        slots[:, :n_clusters] = xp.where(is_valid, indices, -1)
        slots[:, 0] = indices[:, 0]
        padding = xp.full((-slots.size % packing.SLOT_ALIGNMENT.value,), -1, dtype=xp.int32, device=gpu.device)
        return xp.concat([xp.reshape(slots, (-1,)), padding])

    def _count_used_slots(self, n_clusters: int) -> int:
        """Return the number of slots of each problem, which fill whole tiles."""
        tile_size = self._tiles.assign_all.get("CENTERS", 1)
        return -(-n_clusters // tile_size) * tile_size

    def _pack_centers(self, centers: Array, slot_centers: Array) -> tuple[Array, Array]:
        """Return the arrays `center_values` and `center_stats` of `packing.pack_centers`."""
        queue = self._queue
        tiles = self._tiles
        n_slots = slot_centers.shape[0]
        values = queue.gpu.allocate((n_slots, tiles.width), "float16" if tiles.uses_tensor_cores else "float32")
        stats = queue.gpu.allocate((3, n_slots), "float32")
        unused = queue.get_scratch("unused", (1,), "float32")
        deviations = self._subtract_origins(centers)
        queue.launch_tiles(
            packing.pack_centers,
            n_slots,
            *(deviations, np.int32(deviations.shape[0]), 1.0, BOUND_SCALE, self._zero_offset, self._relative_error),
            *(slot_centers, TRUE, deviations, values, stats, unused, unused, FALSE, FALSE, queue.status),
            **tiles.pack_centers,
        )
        return values, stats

    def assign(self, centers: Array, slot_centers: Array, bounds: tuple[Array, Array] | None = None) -> Array:
        """Return each row's index among all `centers` (n_problems, n_clusters, n_features), as flat int32 labels.

        `bounds` are two flat float32 arrays. They get an upper bound on each row's distance to its center, and a lower
        bound on those to the other centers, in bound units.
        """
        queue = self._queue
        gpu = queue.gpu
        tiles = self._tiles
        row_count, n_features = self._x.shape
        n_rows = np.int32(self._n_rows)
        used_slots = np.int32(self._count_used_slots(centers.shape[1]))
        packed = self._pack_centers(centers, slot_centers)
        labels = gpu.allocate((row_count,), "int32")
        ambiguous = queue.get_scratch("ambiguous", (row_count, rerank.RECORD_SIZE.value), "int32")
        unused = queue.get_scratch("unused", (1,), "float32")
        bound_arguments = (unused, unused, FALSE, 0) if bounds is None else (*bounds, TRUE, 0)
        inputs = self._x, None, BOUND_SCALE, self._offsets, self._relative_error
        selection = n_rows, queue.status, FALSE
        outputs = labels, *bound_arguments, ambiguous, queue.status, np.int32(self._n_problems)
        arguments: tuple[object, ...]
        if tiles.uses_tensor_cores:
            kernel, options = argmin_tensor_core.assign_all_centers, tiles.assign_all
            range_size = get_range_size(int(used_slots), options["CENTERS"])
            arguments = *self._packed_rows, *selection, *packed, slot_centers, used_slots, range_size
        else:
            kernel, options = argmin_low_dim.assign_low_dim, tiles.assign_all | LOW_DIM_TILE
            range_size = used_slots
            arguments = *selection, *packed, used_slots
        n_programs = self._n_problems * -(-self._n_rows // options["ROWS"])
        queue.launch(kernel, n_programs, *inputs, *arguments, *outputs, **options)
        exact_centers = gpu.to_contiguous(gpu.xp.reshape(centers, (-1, n_features)))
        queue.launch(
            rerank.rerank_exact,
            min(-(-row_count // 64), 8 * gpu.multiprocessor_count),
            *(self._x, None, 1.0, BOUND_SCALE, self._offsets, exact_centers, *packed, slot_centers),
            *(np.int32(slot_centers.shape[0]), used_slots, range_size, ambiguous, labels, queue.status, n_rows),
            **tiles.rerank,
        )
        return labels
