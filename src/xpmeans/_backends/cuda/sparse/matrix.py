"""CSR rows and dense centers on a GPU, in the form that the sparse kernels read."""

from functools import cached_property
from typing import Any

from xpmeans._backends.cuda import compiler
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.cuda.sparse import kernels
from xpmeans._backends.matrix_views import unwrap_views
from xpmeans._utils.array_api import Array, DType

CENTERS_PER_TILE = 64
# Kernels with a program per center loop over many features, so they get a wide tile.
PER_CENTER_OPTIONS = {"ROWS": 1, "COLUMNS": 1024, "warps": 8}
PER_VALUE_OPTIONS = {"ROWS": 8, "COLUMNS": 32}


def count_blocks(size: int, block_size: int) -> int:
    return -(-size // block_size)


def allocate_array(gpu: Gpu, shape: int | tuple[int, ...], dtype: DType) -> Array:
    return gpu.xp.empty(shape, dtype=dtype, device=gpu.device)


def launch_over_rows(gpu: Gpu, kernel: Any, n_rows: int, *arguments: Any, **options: int) -> None:
    """Launch a program for every `options["ROWS"]` rows. CUDA rejects an empty grid, so that is skipped."""
    if n_rows:
        compiler.launch(gpu, kernel, count_blocks(n_rows, options["ROWS"]), *arguments, **options)


class PackedCenters:
    """`centers` (n_centers, n_features) float64, with the derived arrays that `kernels` describes."""

    def __init__(self, gpu: Gpu, centers: Array, bound_scale: float = 1.0) -> None:
        self._gpu = gpu
        self._bound_scale = bound_scale
        self.centers = gpu.to_contiguous(centers)
        self.n_centers, self.n_features = centers.shape
        self.norms = allocate_array(gpu, 3 * self.n_centers, gpu.xp.float64)
        arguments = self.centers, self.n_centers, self.n_features, self.norms
        launch_over_rows(gpu, kernels.compute_center_norms, self.n_centers, *arguments, **PER_CENTER_OPTIONS)

    @cached_property
    def transposed(self) -> Array:
        gpu = self._gpu
        n_tiles = count_blocks(self.n_centers, CENTERS_PER_TILE)
        transposed = allocate_array(gpu, (self.n_features, n_tiles * CENTERS_PER_TILE), gpu.xp.float32)
        n_programs = n_tiles * count_blocks(self.n_features, 32)
        arguments = self.centers, self.n_centers, self.n_features, self._bound_scale, transposed
        compiler.launch(gpu, kernels.transpose_centers, n_programs, *arguments, CENTERS=CENTERS_PER_TILE, COLUMNS=32)
        return transposed


class CsrMatrix:
    """A `SparseView`, or a `RowSubsetView` or `NormalizedView` of one, multiplied by `scale`.

    A view only changes the per-row arrays, so it shares the stored values and the compiled kernels.
    """

    def __init__(self, gpu: Gpu, X: Array, scale: float) -> None:
        xp = gpu.xp
        source, subset, inverse_norms = unwrap_views(X)
        indptr, indices, values = source.csr_arrays
        starts = indptr[:-1]
        stops = indptr[1:]
        if subset is not None:
            starts = xp.take(starts, subset)
            stops = xp.take(stops, subset)
            inverse_norms = None if inverse_norms is None else xp.take(inverse_norms, subset)
        self._gpu = gpu
        self.n_samples, self.n_features = X.shape
        self.inverse_norms = (
            xp.ones(self.n_samples, dtype=xp.float64, device=gpu.device) if inverse_norms is None else inverse_norms
        )
        self._arguments = indices, values, starts, stops, self.inverse_norms, scale
        self._all_rows = xp.arange(self.n_samples, dtype=xp.int64, device=gpu.device)
        self._no_labels = allocate_array(gpu, 1, xp.int32)

    def select_rows(self, chunk: slice, rows: Array | None = None) -> Array:
        """Return `rows`, which are relative to `chunk.start`, as int64 matrix indices. None selects the whole chunk."""
        if rows is None:
            return self._all_rows[chunk]
        rows = self._gpu.xp.astype(rows, self._gpu.xp.int64, copy=False)
        return rows + chunk.start if chunk.start else self._gpu.to_contiguous(rows)

    def launch(self, kernel: Any, rows: Array, *arguments: Any, **options: int) -> None:
        """Launch a kernel whose first parameters are the matrix, `rows` (from `select_rows`) and their number."""
        n_rows = rows.shape[0]
        launch_over_rows(self._gpu, kernel, n_rows, *self._arguments, rows, n_rows, *arguments, **options)

    def densify_rows(self, rows: Array) -> Array:
        """Return the rows as (n_rows, n_features) float64."""
        xp = self._gpu.xp
        dense = xp.zeros((rows.shape[0], self.n_features), dtype=xp.float64, device=self._gpu.device)
        self.launch(kernels.densify_rows, rows, self.n_features, dense, **PER_VALUE_OPTIONS)
        return dense

    def compute_sq_distances(self, rows: Array, packed: PackedCenters, labels: Array | None = None) -> Array:
        """Return exact squared distances: (n_centers, n_rows), or (n_rows,) to the centers in `labels` (n_rows,)."""
        gpu = self._gpu
        n_rows = rows.shape[0]
        n_passes = packed.n_centers if labels is None else 1
        sq_dist = allocate_array(gpu, n_passes * n_rows, gpu.xp.float64)
        if n_rows:
            centers = packed.centers, packed.norms, self.n_features
            assignment = (self._no_labels, 0) if labels is None else (gpu.to_contiguous(labels), 1)
            arguments = *self._arguments, rows, n_rows, *centers, *assignment, sq_dist
            n_programs = n_passes * count_blocks(n_rows, 128)
            compiler.launch(gpu, kernels.compute_sq_distances, n_programs, *arguments, ROWS=128)
        return gpu.xp.reshape(sq_dist, (n_passes, n_rows)) if labels is None else sq_dist
