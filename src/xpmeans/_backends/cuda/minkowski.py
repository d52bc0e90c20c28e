"""The p-norm backend for dense rows on a GPU. `Backend` and `MinkowskiBackend` document the methods."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.array_api.minkowski import MinkowskiBackend
from xpmeans._backends.base import Backend
from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.cuda import compiler
from xpmeans._backends.cuda.common import INFINITY
from xpmeans._backends.cuda.first_use import is_close, make_test_rows, passes_self_test
from xpmeans._backends.cuda.lp_centers import minimize_segments
from xpmeans._backends.cuda.norms import (
    SELF_TEST_P_VALUES,
    PackedRows,
    compute_norm_tile,
    pack_transposed,
    select_norm_kind,
    write_distances,
)
from xpmeans._backends.cuda.pairwise import CudaPairwiseDistances
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.executor import ChunkExecutor, ResizedChunkExecutor
from xpmeans._backends.matrix_views import MatrixView
from xpmeans._backends.metric import Metric, aggregate_costs
from xpmeans._backends.scaling import MIN_UPPER_BOUND, ROUND_DOWN, ROUND_UP, Scaling
from xpmeans._backends.types import Assignment, CenterGroups
from xpmeans._utils.array_api import Array, move_array, to_numpy
from xpmeans._utils.parallel import split_range

# centers and rows in a tile: one row per thread
HEIGHT = 16
WIDTH = 128
MAX_PACKED_BYTES = 2**28  # per chunk


class PackedCenters(NamedTuple):
    centers: Array  # (n_clusters, n_features)
    transposed: PackedRows


class CudaMinkowskiBackend(MinkowskiBackend):
    """Runs p-norm assignment and center updates as float64 kernels on the rows of `base`."""

    def __init__(self, base: Backend, p: float, gpu: Gpu) -> None:
        super().__init__(base, p)
        self._gpu = gpu
        self.batch_bytes = 2**28  # k-means++ uses about a quarter of this

    @cached_property
    def cost_model(self) -> CostModel:
        """One lower bound per row, since a tile computes the distances to all centers."""
        return replace(super().cost_model, memory_for_bounds=0)

    @cached_property
    def executor(self) -> ChunkExecutor:
        n_rows = min(self.working_memory // 8, MAX_PACKED_BYTES) // (8 * (self.n_features + 4))
        # A power of two, so that no chunk spans two windows of streamed rows.
        n_rows = min(1 << max(8, n_rows.bit_length() - 1), getattr(self.X, "window_rows", None) or self.n_samples)
        chunks = split_range(self.n_samples, n_rows)
        return ResizedChunkExecutor(self._base.executor, lambda n_centers: chunks)

    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> PackedCenters:  # type: ignore[override]
        return PackedCenters(centers, pack_transposed(self._gpu, centers, slice(0, centers.shape[0]), 1))

    def assign_labels(
        self, chunk: slice, packed: PackedCenters, assignment: Assignment, rows: Array | None = None
    ) -> None:
        if rows is not None and rows.shape[0] == 0:
            return
        if rows is None:
            x = self._pack(chunk)
        else:
            x = pack_transposed(self._gpu, self.X[chunk, :], rows, self.scaling.scale)
        if assignment.upper_bounds is None or assignment.lower_bounds is None:
            # Without bounds the kernel still takes arrays, so that both cases share one compiled variant.
            unused = self.empty((1, 1), self.xp.float32)
            bounds = unused[0, :], unused, np.int32(0)
        else:
            bounds = assignment.upper_bounds, assignment.lower_bounds, np.int32(assignment.lower_bounds.shape[0])
        bound_scale = self.scaling.bound_scale
        error = self._relative_error
        rounding = (
            bound_scale * (1 + error) * float(ROUND_UP),
            bound_scale * (1 - error) * float(ROUND_DOWN),
            MIN_UPPER_BOUND,
        )
        indices = self.arange(x.n_rows) if rows is None else self.xp.astype(rows, self.xp.int64, copy=False)
        outputs = indices, chunk.start, assignment.labels, *bounds, self.n_samples, *rounding
        self._launch(assign_labels, x, packed.transposed, *outputs, HEIGHT=HEIGHT)

    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        dist = self.empty(chunk.stop - chunk.start, self.compute_dtype)
        self._launch(
            compute_assigned_norms, self._pack(chunk), self.pack_centers(centers).transposed, labels[chunk], dist
        )
        return dist**self._power

    def _compute_candidate_costs(self, batch: slice, packed: Any) -> Array:
        x = self._pack(batch)
        matrix = self.empty((packed.transposed.n_rows, x.n_rows), self.compute_dtype)
        write_distances(self._gpu, packed.transposed, x, self.p, matrix)
        return (matrix**self._power).T

    def compute_lp_centers(
        self, sorted_rows: Array, starts: Array, sizes: Array, previous_centers: Array
    ) -> tuple[Array, Array]:
        """Process all clusters in one launch per block of columns that fits in `working_memory`."""
        weights = self.full(sorted_rows.shape, 1) if self.weights is None else self.xp.take(self.weights, sorted_rows)
        segments = self.to_device_indices(np.stack([starts, sizes], axis=1))
        results = []
        for columns in split_range(self.n_features, self.working_memory // (32 * self.n_samples)):
            values = pack_transposed(self._gpu, self._read_columns(columns), sorted_rows, self.scaling.scale)
            results.append(
                minimize_segments(self._gpu, values, weights, segments, self.p, previous_centers[:, columns])
            )
        stacked = self.xp.concat(results, axis=2)
        return stacked[0, ...], self._gpu.fetch(stacked[1:, ...])

    def _read_columns(self, columns: slice) -> Array:
        """Return `X[:, columns]` as a C-contiguous device array."""
        if not isinstance(self.X, MatrixView):
            return self._gpu.to_contiguous(self.X[:, columns])
        # Copies, since the next window of streamed rows overwrites the current one.
        return self.xp.concat(
            self.executor.map_chunks(lambda chunk: self.xp.asarray(self.X[chunk, :][:, columns], copy=True), 1)
        )

    def _pack(self, chunk: slice) -> PackedRows:
        return pack_transposed(self._gpu, self.X, chunk, self.scaling.scale)

    def _launch(self, kernel: Any, x: PackedRows, centers: PackedRows, *arguments: Any, **constants: int) -> None:
        """Launch a kernel whose first parameters are `x`, `centers`, `n_features` and `p`."""
        arguments = *x, *centers, self.n_features, float(self.p), *arguments
        constants |= {"NORM_KIND": select_norm_kind(self.p), "WIDTH": WIDTH}
        compiler.launch(self._gpu, kernel, -(-x.n_rows // WIDTH), *arguments, **constants)


def create_minkowski_backend(base: Backend, p: float) -> MinkowskiBackend:
    """Return the CUDA p-norm backend if `base` uses CUDA kernels and the self-test passes, else the Array API one."""
    pairwise = base.create_pairwise_distances(Metric(p), base.compute_dtype)
    if isinstance(pairwise, CudaPairwiseDistances):
        dtype = pairwise.gpu.get_numpy_dtype(base.X)
        if passes_self_test(pairwise.gpu, compare_minkowski, dtype, select_norm_kind(p)):
            return CudaMinkowskiBackend(base, p, pairwise.gpu)
    return MinkowskiBackend(base, p)


def compare_minkowski(gpu: Gpu, dtype: np.dtype[np.generic], norm_kind: int) -> dict[str, bool]:
    """Self-test: compare each kernel with `MinkowskiBackend` on the CPU, for rows of `dtype`."""
    rng = np.random.default_rng(0)
    n_rows = WIDTH + 3
    n_clusters = HEIGHT + 2
    X = make_test_rows(dtype, n_rows)
    weights = rng.integers(1, 5, n_rows) / 4
    p = SELF_TEST_P_VALUES[norm_kind]
    scaling = Scaling.from_max_abs(8, has_float64=True, rows_fit_float32=False)
    centers = 5 * scaling.scale * rng.random((n_clusters, 3))
    sorted_rows = rng.permutation(n_rows)
    centers[-1] = centers[0]  # a tie between two tiles

    def compute_outputs(backend: MinkowskiBackend) -> dict[str, Array]:
        xp = backend.xp
        points = move_array(centers, backend.xp, backend.device)
        upper_bounds = backend.empty(n_rows, xp.float32)
        lower_bounds = backend.empty((1, n_rows), xp.float32)
        assignment = Assignment(backend.empty(n_rows, xp.int32), upper_bounds, lower_bounds)
        packed = backend.pack_centers(points)
        backend.assign_labels(backend.all_rows, packed, assignment)
        segments = np.array([0, 40]), np.array([40, n_rows - 40])
        minimizers, costs = backend.compute_lp_centers(backend.to_device_indices(sorted_rows), *segments, points[:2, :])
        return {
            "labels": assignment.labels,
            "upper bounds": assignment.upper_bounds,
            "lower bounds": assignment.lower_bounds,
            "assigned distances": backend.compute_assigned_distances(backend.all_rows, points, assignment.labels),
            "candidate costs": backend._compute_candidate_costs(backend.all_rows, packed),
            "centers": to_numpy(minimizers) + scaling.scale,  # a relative tolerance needs values away from zero
            "costs": np.array([aggregate_costs(terms, None, p, np) for terms in costs]),
        }

    base = ArrayApiBackend(move_array(X, gpu.xp, gpu.device), move_array(weights, gpu.xp, gpu.device), scaling, 2**24)
    actual = compute_outputs(CudaMinkowskiBackend(base, p, gpu))
    expected = compute_outputs(MinkowskiBackend(ArrayApiBackend(X, weights, scaling, 2**24), p))
    return {name: is_close(actual[name], expected[name], 1e-6) for name in expected}


@triton.jit
def assign_labels(
    x: tl.tensor,
    n_rows: tl.tensor,
    centers: tl.tensor,
    n_clusters: tl.tensor,
    n_features: tl.tensor,
    p: tl.tensor,
    indices: tl.tensor,
    start: tl.tensor,
    labels: tl.tensor,
    upper_bounds: tl.tensor,
    lower_bounds: tl.tensor,
    n_groups: tl.tensor,
    n_samples: tl.tensor,
    upper_scale: tl.tensor,
    lower_scale: tl.tensor,
    min_upper_bound: tl.tensor,
    NORM_KIND: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store each row's nearest center (the lowest index in a tie), and its bounds unless `n_groups` is 0.

    x, centers : packed rows.
    indices : (n_rows,) int64. Plus `start`, each row's index in the outputs.
    labels : (n_samples,) int32.
    upper_bounds, lower_bounds : (n_samples,) and (n_groups, n_samples) float32.
    upper_scale, lower_scale : float64 factors from distances to bounds, which include the outward rounding.
    """
    position = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    nearest = tl.full((WIDTH,), INFINITY, tl.float64)
    second = tl.full((WIDTH,), INFINITY, tl.float64)
    label = tl.zeros((WIDTH,), tl.int64)
    offset = tl.arange(0, HEIGHT)[:, None]
    for first in range(0, n_clusters, HEIGHT):
        tile_centers = centers + first + offset
        dist = compute_norm_tile(
            tile_centers, n_clusters, x + position[None, :], n_rows, n_features, p, NORM_KIND, HEIGHT, WIDTH
        )
        dist = tl.where(first + offset < n_clusters, dist, INFINITY)
        tile_nearest = tl.min(dist, 0)
        tile_label = tl.min(tl.where(dist == tile_nearest[None, :], offset, HEIGHT), 0)
        tile_second = tl.min(tl.where(offset == tile_label[None, :], INFINITY, dist), 0)
        second = tl.minimum(tl.minimum(second, tile_second), tl.maximum(nearest, tile_nearest))
        label = tl.where(tile_nearest < nearest, first + tile_label.to(tl.int64), label)
        nearest = tl.minimum(nearest, tile_nearest)
    is_valid = position < n_rows
    row = start + tl.load(indices + position, is_valid, 0)
    tl.store(labels + row, label.to(tl.int32), is_valid)
    if n_groups > 0:
        tl.store(upper_bounds + row, (nearest * upper_scale).to(tl.float32) + min_upper_bound, is_valid)
    for group in range(n_groups):
        tl.store(lower_bounds + group * n_samples + row, (second * lower_scale).to(tl.float32), is_valid)


@triton.jit
def compute_assigned_norms(
    x: tl.tensor,
    n_rows: tl.tensor,
    centers: tl.tensor,
    n_clusters: tl.tensor,
    n_features: tl.tensor,
    p: tl.tensor,
    labels: tl.tensor,
    dist: tl.tensor,
    NORM_KIND: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Fill `dist` (n_rows,) float64 with the norms from packed `x` to packed `centers` at `labels` (n_rows,) int32."""
    row = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    assigned = centers + tl.load(labels + row, row < n_rows, 0)
    tl.store(
        dist + row,
        compute_norm_tile(assigned, n_clusters, x + row, n_rows, n_features, p, NORM_KIND, 1, WIDTH),
        row < n_rows,
    )
