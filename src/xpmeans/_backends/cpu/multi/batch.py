"""The `ProblemBatch` for NumPy rows: each method allocates its workspace and calls one serial kernel."""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from xpmeans._backends.cpu.assignment.fused_argmin import ArgminWorkspace
from xpmeans._backends.cpu.assignment.quantization import add_quantization_error
from xpmeans._backends.cpu.compiler import TILE_ROWS
from xpmeans._backends.cpu.local_search import random_swap
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.multi import lloyd, quantized, seeding, swaps, tiles
from xpmeans._backends.cpu.rows import NO_WEIGHTS, as_kernel_array
from xpmeans._backends.error_bounds import create_approx_transform
from xpmeans._backends.matrix_views import take_rows
from xpmeans._backends.problem_batch import (
    BatchRows,
    ClusterCosts,
    LloydOptions,
    LloydRuns,
    ProblemBatch,
    SeedingOptions,
    compute_offsets,
)
from xpmeans._backends.scaling import Scaling, compute_gemm_error
from xpmeans._utils.array_api import Array


class ErrorBounds(NamedTuple):
    """The fields of an `ApproxTransform` that do not depend on the scaling."""

    relative_error: np.float32
    underflow_error: np.float32
    int16_relative_error: np.float32


@cache
def _get_error_bounds(n_features: int) -> ErrorBounds:
    error = compute_gemm_error(n_features, 2**-24)
    transform = create_approx_transform(np.dtype(np.float32), np.zeros(n_features), Scaling(0, 1.0), error)
    return ErrorBounds(
        transform.relative_error, transform.underflow_error, add_quantization_error(transform).relative_error
    )


class CpuProblemBatch(ProblemBatch):
    """Reads float32 and float64 matrices in C order in place. Other rows are copied, to compile fewer kernels."""

    has_swap_trials = True

    def __init__(self, rows: BatchRows) -> None:
        X = rows.X
        if not (isinstance(X, np.ndarray) and X.dtype in (np.float32, np.float64) and X.flags.c_contiguous):
            X = take_rows(X, slice(0, X.shape[0]), rows.row_indices)
            X = np.ascontiguousarray(X, np.float32 if np.can_cast(X.dtype, np.float32) else np.float64)
            rows = rows._replace(X=X, row_indices=np.arange(len(X)))
        super().__init__(rows)
        self._X = as_kernel_array(X)
        self._max_size = int(rows.sizes.max())

    def compute_max_abs(self) -> Array:
        max_abs = np.empty(self.n_problems)
        tiles.compute_max_abs(self._X, self.rows.row_indices, self.offsets, max_abs)
        return max_abs

    @cached_property
    def _problems(self) -> tiles.TiledProblems:
        """The tiles of the rows."""
        n_features = self.n_features
        first_slots = compute_offsets(-(-self.rows.sizes // TILE_ROWS) * TILE_ROWS)
        n_slots = int(first_slots[-1])
        workspace = ArgminWorkspace(
            np.empty(n_slots, np.intp),
            allocate_aligned((n_slots // TILE_ROWS, -(-n_features // 4) * 4, TILE_ROWS)),
            allocate_aligned((4, n_slots)),
            np.zeros(n_slots, np.int32),
        )
        # Centers far beyond the range of float32 rows give a scale that float32 lacks.
        is_scale_normal = (self.scales * self.bound_scales).min() >= 2.0**-126
        relative_error, underflow_error, _ = _get_error_bounds(n_features)
        problems = tiles.TiledProblems(
            self.rows.sizes,
            first_slots,
            np.empty(n_slots),
            workspace,
            self.scales,
            self.bound_scales,
            np.zeros((self.n_problems, n_features + 3), self._X.dtype if is_scale_normal else np.float64),
            relative_error,
            underflow_error,
        )
        weights = NO_WEIGHTS if self.rows.weights is None else self.rows.weights
        tiles.load_tiles(self._X, self.rows.row_indices, weights, problems)
        return problems

    def choose_seeds(self, centers: Array, kept_counts: Array, counts: Array, options: SeedingOptions) -> Array:
        positions = np.zeros(centers.shape[:2], np.intp)
        n_slots = -(-self._max_size // TILE_ROWS) * TILE_ROWS
        workspace = seeding.allocate_workspace(n_slots, self.n_features, options.draws.shape[1])
        seeding.choose_seeds(self._problems, centers, kept_counts, counts, options, workspace, positions)
        return positions

    def run_lloyd(self, centers: Array, counts: Array, options: LloydOptions) -> LloydRuns:
        return self._run_kernel(centers.copy(), counts, options, with_costs=False)[0]

    def assign_labels(self, centers: Array, counts: Array, *, with_costs: bool = True) -> ClusterCosts:
        return self._run_kernel(np.ascontiguousarray(centers), counts, LloydOptions(0), with_costs=with_costs)[1]

    def _run_kernel(
        self, centers: Array, counts: Array, options: LloydOptions, *, with_costs: bool
    ) -> tuple[LloydRuns, ClusterCosts]:
        """Call `lloyd.run_lloyd`, and return its outputs."""
        problems = self._problems
        n_problems, n_clusters, n_features = centers.shape
        runs = LloydRuns(centers, np.zeros(n_problems, np.intp), np.zeros(n_problems, np.bool_))
        costs = ClusterCosts.create_zeros(n_problems, n_clusters)
        n_slots = len(problems.weights)
        is_quantized = options.step_size != 1 and quantized.is_quantized_faster(n_clusters, n_features)
        error = _get_error_bounds(n_features).int16_relative_error
        words = quantized.allocate_tiles(n_slots * is_quantized, n_clusters * is_quantized, n_features, error)
        workspace = lloyd.allocate_workspace(n_slots, self._max_size, n_clusters, n_features, words)
        lloyd.run_lloyd(self._X, problems, counts, options, self.rows.is_cosine, with_costs, workspace, runs, costs)
        return runs, costs

    def get_labels(self, label_map: Array) -> Array:
        labels = np.empty(len(self.rows.row_indices), np.int32)
        tiles.map_labels(self._problems, np.ascontiguousarray(label_map, np.intp), labels)
        return labels

    def run_swap_trials(self, centers: Array, counts: Array, draws: Array) -> Array:
        self.assign_labels(centers, counts, with_costs=False)
        sample = random_swap.transpose_sample(np.broadcast_to(0.0, (self._max_size, self.n_features)), None)
        state = random_swap.create_state(sample, np.zeros(self._max_size), centers.shape[1])
        workspace = swaps.allocate_workspace(self._max_size, centers.shape[1])
        centers = centers.copy()
        swaps.run_swap_rounds(self._problems, counts, draws, sample, state, workspace, centers)
        return centers
