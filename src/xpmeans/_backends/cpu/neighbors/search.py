"""`NeighborSearch` for NumPy rows. The base class documents the methods."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from xpmeans._backends.array_api.neighbors import Neighbors, NeighborSearch
from xpmeans._backends.base import Backend
from xpmeans._backends.cpu.assignment.cascade import FLOAT32_STAGE, INT16_STAGE, CascadeStage
from xpmeans._backends.cpu.compiler import LANES, TILE_CENTERS, TILE_ROWS, kernel
from xpmeans._backends.cpu.low_precision import OUT_OF_RANGE
from xpmeans._backends.cpu.neighbors import fused_topk, nearest_rows, row_tiles
from xpmeans._backends.cpu.neighbors.product_costs import ProductCenters
from xpmeans._backends.cpu.rows import NO_ROW_INDICES, NO_WEIGHTS, DenseRows
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._backends.scaling import ValueRangeError
from xpmeans._utils.array_api import Array, DType
from xpmeans._utils.parallel import split_range

MAX_FUSED_NEIGHBORS = 128  # the sorting networks take time in proportion to the count, so more are found by sorting
MIN_FEATURES_FOR_INT16 = 48  # with fewer, its longer lists cost more than its faster products save
# A task's multiply-adds: enough to amortize its dispatch, and few enough for a prompt Ctrl-C.
MIN_TASK_WORK = 2**25
MAX_TASK_WORK = 2**30
MAX_TASK_RESULTS = 2**17


class CpuNeighborSearch(NeighborSearch):
    """Runs `fused_topk` with short lists in the fastest precision, and with long float32 lists on ambiguous rows."""

    def __init__(
        self,
        backend: Backend,
        centers: Array,
        rows: DenseRows,
        transform: ApproxTransform,
        n_threads: int,
        get_workspace: Callable[..., Any],
    ) -> None:
        """`get_workspace(allocate, *args)` returns the calling thread's cached result of `allocate(*args)`."""
        super().__init__(backend, np.ascontiguousarray(centers))
        self._rows = rows
        self._n_threads = n_threads
        self._transform = transform
        self.packed_centers = dict[CascadeStage, Any]()
        self.product_centers: ProductCenters | None = None  # may be set if distances are needed only in float32
        self._uses_int16 = LANES >= 8 and backend.n_features >= MIN_FEATURES_FOR_INT16
        self._packing_lock = threading.Lock()  # so that concurrent tasks share one copy
        self._get_workspace = get_workspace

    def validates_rows(self, n_neighbors: int) -> bool:
        return n_neighbors <= MAX_FUSED_NEIGHBORS

    def split_rows(self, n_rows: int, n_neighbors: int, *, queries_are_rows: bool = True) -> list[slice]:
        if n_neighbors > MAX_FUSED_NEIGHBORS:
            return super().split_rows(n_rows, n_neighbors)
        n_clusters, n_features = self.centers.shape
        row_work = (n_clusters + (32 * n_neighbors if queries_are_rows else 16)) * (n_features + 32)
        thread_work = -(-n_rows // self._n_threads) * row_work
        # Several tasks per thread balance the load, but on a short pass their overhead exceeds the gain.
        task_work = thread_work // 4 if thread_work > MAX_TASK_WORK else thread_work
        task_work = min(max(MIN_TASK_WORK, task_work), MAX_TASK_WORK)
        max_rows = MAX_TASK_RESULTS // n_neighbors if queries_are_rows else MAX_TASK_RESULTS
        return split_range(n_rows, min(task_work // row_work, max_rows), TILE_ROWS)

    def find_centers(
        self, chunk: slice, n_neighbors: int, rows: Array | None = None, offsets: Array | None = None
    ) -> Neighbors:
        if n_neighbors > MAX_FUSED_NEIGHBORS:
            return super().find_centers(chunk, n_neighbors, rows, offsets)
        return self._run_stages(offsets, chunk, rows, n_neighbors)

    def find_rows(self, chunk: slice, n_neighbors: int, offsets: Array | None = None) -> Neighbors:
        if n_neighbors > MAX_FUSED_NEIGHBORS:
            return super().find_rows(chunk, n_neighbors, offsets)
        stage = INT16_STAGE if self._uses_int16 else FLOAT32_STAGE
        packed = self._get_packed(stage)
        shape = len(self.centers), n_neighbors
        result = Neighbors(np.full(shape, np.inf), np.zeros(shape, np.int32))
        thresholds = np.full(len(packed.sq_norms), np.inf, np.float32)
        thresholds[len(self.centers) :] = -np.inf
        if not nearest_rows.find_nearest_rows(
            self._rows,
            stage.adjust_transform(self._transform),
            packed,
            NO_WEIGHTS if offsets is None else offsets,
            chunk.start,
            chunk.stop - chunk.start,
            *self._get_workspace(row_tiles.allocate_row_tiles, self.backend.n_features),
            thresholds,
            np.empty(TILE_CENTERS, np.int64),
            *result,
        ):
            raise ValueRangeError
        return result

    def convert_to_distances(self, costs: Array, dtype: DType) -> Array:
        if self.backend.scaling.is_cosine:
            return super().convert_to_distances(costs, dtype)
        distances = np.empty(costs.shape, dtype)
        _compute_roots(costs.ravel(), 1 / self.backend.scaling.scale, distances.ravel())
        return distances

    def _get_packed(self, stage: CascadeStage) -> Any:
        """Return the centers packed for `stage`, packing them on first use."""
        with self._packing_lock:
            if stage not in self.packed_centers:
                self.packed_centers[stage] = stage.pack_centers(self.centers, stage.adjust_transform(self._transform))
            return self.packed_centers[stage]

    def _run_stages(self, offsets: Array | None, chunk: slice, rows: Array | None, n_neighbors: int) -> Neighbors:
        """Implement `find_centers` for at most MAX_FUSED_NEIGHBORS."""
        transform = self._transform
        n_features = self.backend.n_features
        n_queries = chunk.stop - chunk.start if rows is None else len(rows)
        result = Neighbors(np.empty((n_queries, n_neighbors)), np.empty((n_queries, n_neighbors), np.int32))
        row_indices = NO_ROW_INDICES if rows is None else rows.astype(np.int32, copy=False)
        positions = np.arange(n_queries, dtype=np.int32)
        int16_length = n_neighbors + 4 + n_neighbors // 4
        first_stage = (INT16_STAGE, int16_length) if self._uses_int16 else (FLOAT32_STAGE, n_neighbors)
        for is_last, (stage, list_length) in (False, first_stage), (True, (FLOAT32_STAGE, 2 * n_neighbors + 24)):
            packed = self._get_packed(stage)
            if offsets is not None:
                sq_norms = packed.sq_norms.copy()
                # The products are accumulated onto the offsets, which therefore add to the rounding error.
                sq_norms[: len(offsets)] += offsets * transform.sq_bound_scale * (1 - float(transform.relative_error))
                packed = packed._replace(sq_norms=sq_norms)
            count = fused_topk.find_neighbors(
                self._rows,
                stage.adjust_transform(transform),
                packed,
                self.product_centers if stage is INT16_STAGE and offsets is None else None,
                NO_WEIGHTS if offsets is None else offsets,
                chunk.start,
                row_indices,
                positions,
                is_last,
                self._get_workspace(fused_topk.allocate_workspace, n_features, list_length),
                *result,
            )
            if count == OUT_OF_RANGE:
                raise ValueRangeError
            if not count:
                break
            positions = positions[:count]
        return result


@kernel
def _compute_roots(costs: Array, factor: float, distances: Array) -> None:
    """Fill the float vector `distances` with `sqrt(costs) * factor`, several times as fast as NumPy."""
    for i in range(len(costs)):
        distances[i] = np.sqrt(costs[i]) * factor
