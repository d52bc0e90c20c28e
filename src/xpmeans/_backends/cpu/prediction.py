"""One pass over NumPy rows against fitted centers, with the packed centers and the workspaces of the previous call.

Validating, scaling and packing the centers takes about as long as labeling a few thousand rows. The cache is keyed by
the values of the centers, so it is also correct after they have been modified in place.
"""

import os
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.cpu.assignment import cascade
from xpmeans._backends.cpu.assignment.projection_selector import FEATURE_RANGE, MIN_CLUSTERS
from xpmeans._backends.cpu.assignment.tile_quantization import UNKNOWN_INVERSE_NORM
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.neighbors import product_costs
from xpmeans._backends.cpu.neighbors.search import CpuNeighborSearch
from xpmeans._backends.cpu.pairwise import packing
from xpmeans._backends.error_bounds import ApproxTransform, create_approx_transform
from xpmeans._backends.euclidean import estimate_median_point
from xpmeans._backends.matrix_views import NormalizedView
from xpmeans._backends.metric import normalize_rows
from xpmeans._backends.scaling import Scaling, ValueRangeError, compute_gemm_error
from xpmeans._backends.types import Assignment, CenterGroups
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool

# These limit the memory that outlives a call to about 25 MB, plus a few megabytes per thread.
MAX_CENTER_VALUES = 2**20
MAX_FEATURES = 2**12
MAX_WORKSPACES = 6  # per thread; each value of `n_neighbors` needs its own
MIN_ROWS_FOR_PROJECTION = 2**12  # with fewer, `ProjectionSelector` never amortizes its setup


class PreparedCenters:
    """Valid `centers` in scaled units, packed on first use for rows of `row_dtype`. Refers to no rows."""

    def __init__(self, centers: Array, row_dtype: np.dtype[Any], *, is_cosine: bool) -> None:
        """Raise `ValueRangeError` if the centers are invalid, or so large or small that the rows need a scan."""
        max_abs = float(np.abs(centers).max())
        if not 2**-80 < max_abs < 2**80 or (is_cosine and not centers.any(axis=1).all()):
            raise ValueRangeError
        self.scaling = Scaling.from_max_abs(
            1.0 if is_cosine else max_abs, has_float64=True, rows_fit_float32=row_dtype.itemsize == 4 and not is_cosine
        )._replace(is_cosine=is_cosine)
        self._float32_centers = centers if row_dtype == centers.dtype == np.float32 and not is_cosine else None
        centers = np.ascontiguousarray(centers, np.float64)
        self.centers = allocate_aligned(centers.shape, np.float64)  # exact distances are limited by their loads
        np.multiply(normalize_rows(centers, np) if is_cosine else centers, self.scaling.scale, out=self.centers)
        self.thread_state = threading.local()
        transform_dtype = np.dtype(np.float64) if is_cosine else row_dtype
        self.neighbor_centers = dict[cascade.CascadeStage, Any]()  # see `CpuNeighborSearch.packed_centers`
        self._get_transform = partial(_create_transform, self.centers, transform_dtype, self.scaling)
        self._packed = dict[tuple[cascade.CascadeStage, ...], cascade.CascadeCenters]()

    @cached_property
    def transform(self) -> ApproxTransform:
        """The transform of the rows around the median of the centers."""
        return self._get_transform(None)

    @cached_property
    def product_centers(self) -> product_costs.ProductCenters | None:
        """The centers for faster costs in neighbor queries, if the rows are long and the distances are float32."""
        return None if self._float32_centers is None else product_costs.try_pack_centers(self._float32_centers)

    def get_packed(self, n_rows: int) -> cascade.CascadeCenters:
        """Return the centers packed for a pass over `n_rows` rows."""
        stages = tuple(cascade.choose_stages(n_rows, *self.centers.shape))
        if stages not in self._packed:
            self._packed[stages] = cascade.CascadeCenters(self.centers, self._get_transform, n_rows)
        return self._packed[stages]


def _create_transform(centers: Array, dtype: np.dtype[Any], scaling: Scaling, origin: Array | None) -> ApproxTransform:
    """Return the transform of rows of `dtype` around `origin`, which defaults to the median of `centers`."""
    origin = estimate_median_point(centers.__getitem__, centers.shape, np) if origin is None else origin
    return create_approx_transform(dtype, origin, scaling, compute_gemm_error(len(origin), 2**-24))


class _PredictionBackend(CpuBackend):
    """A backend whose only centers are those of `prepared`. With cosine, `assign_labels` also computes the norms."""

    def __init__(self, X: Array, prepared: PreparedCenters, working_memory: int, thread_pool: ThreadPool) -> None:
        rows = NormalizedView(X, np.empty(len(X))) if prepared.scaling.is_cosine else X
        super().__init__(rows, None, prepared.scaling, working_memory, thread_pool)
        self._prepared = prepared

    def _get_workspace[T](self, allocate: Callable[..., T], *args: Any) -> T:
        workspaces = vars(self._prepared.thread_state).setdefault("workspaces", {})
        if (allocate, args) not in workspaces:
            if len(workspaces) == MAX_WORKSPACES:
                workspaces.clear()
            workspaces[allocate, args] = allocate(*args)
        return workspaces[allocate, args]

    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> cascade.CascadeCenters:
        assert centers is self._prepared.centers
        return self._prepared.get_packed(self.n_samples)

    def assign_labels(self, chunk: slice, packed: Any, assignment: Assignment, rows: Array | None = None) -> bool:
        inverse_norms = self._rows.inverse_norms
        if inverse_norms is None:
            return super().assign_labels(chunk, packed, assignment, rows)
        if packed.stages[0] in (cascade.HIGH_DIM_INT8_STAGE, cascade.HIGH_DIM_INT16_STAGE):
            inverse_norms[chunk] = UNKNOWN_INVERSE_NORM
        else:
            packing.compute_inverse_norms(self._rows.X, chunk.start, chunk.stop, inverse_norms)
        super().assign_labels(chunk, packed, assignment, rows)
        assignment.labels[chunk][inverse_norms[chunk] == 0] = 0  # a zero row is equally far from every center
        return False

    def create_neighbor_search(self, centers: Array) -> CpuNeighborSearch:
        assert centers is self._prepared.centers
        search = CpuNeighborSearch(
            self, centers, self._rows, self._prepared.transform, self._thread_pool.n_threads, self._get_workspace
        )
        search.packed_centers = self._prepared.neighbor_centers
        search.product_centers = self._prepared.product_centers
        return search


_last_entry: tuple[Any, PreparedCenters] | None = None  # a key and its value, which concurrent calls replace together


def _clear_cache() -> None:
    global _last_entry
    _last_entry = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clear_cache)  # another thread may hold a lock of the packed centers


def _prepare_centers(centers: Array, row_dtype: np.dtype[Any], *, is_cosine: bool) -> PreparedCenters:
    """Return the `PreparedCenters` of the previous call if it had equal arguments, and otherwise new ones."""
    global _last_entry
    values = centers.tobytes()
    key = centers.shape, centers.dtype, row_dtype, is_cosine, values
    entry = _last_entry
    if entry is None or entry[0] != key:
        snapshot = np.frombuffer(values, centers.dtype).reshape(centers.shape)
        entry = _last_entry = key, PreparedCenters(snapshot, row_dtype, is_cosine=is_cosine)
    return entry[1]


def try_run_pass[T](
    task: Callable[[Backend, Array], T],
    X: Array,
    centers: Array,
    working_memory: int,
    n_threads: int | None,
    *,
    is_cosine: bool,
) -> T | None:
    """Return `task(backend, scaled_centers)`, or None if the shape or a value needs a `Dataset`.

    The float rows `X` are not scanned, so `task` must raise `ValueRangeError` for invalid ones, as the kernels do.
    """
    n_clusters, n_features = centers.shape
    may_project = n_clusters >= MIN_CLUSTERS and n_features in FEATURE_RANGE and len(X) >= MIN_ROWS_FOR_PROJECTION
    if may_project or centers.size > MAX_CENTER_VALUES or n_features > MAX_FEATURES:
        return None
    try:
        with np.errstate(all="ignore"), ThreadPool.from_memory_budget(working_memory, n_features, n_threads) as pool:
            prepared = _prepare_centers(centers, X.dtype, is_cosine=is_cosine)
            return task(_PredictionBackend(X, prepared, working_memory, pool), prepared.centers)
    except ValueRangeError:
        _clear_cache()  # an invalid row may have left NaN in the padding of a workspace
        return None
