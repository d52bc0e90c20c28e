"""Deciding whether `projected_argmin` is faster than a full pass, and with which code length, from a sample of rows.

Work is counted in int8 multiply-adds; the constants were fitted to times on AVX-512 and AVX2. The decision affects only
the speed, so it may depend on the number of threads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xpmeans._backends.cpu.assignment import projected_argmin
from xpmeans._backends.cpu.assignment.principal_axes import find_principal_axes
from xpmeans._backends.cpu.assignment.projection import (
    CODE_LENGTH_STEP,
    MAX_CODE_LENGTH,
    EncodedCenters,
    Projection,
    create_projection,
    encode_centers,
    quantize_centers_in_parallel,
)
from xpmeans._backends.cpu.assignment.quantization import QUANTIZED_NORM, QuantizedRows, add_quantization_error
from xpmeans._backends.cpu.compiler import HAS_VNNI, LANES
from xpmeans._backends.cpu.executor import ThreadedExecutor
from xpmeans._backends.cpu.rows import DenseRows
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._backends.row_source import RowSource
from xpmeans._backends.types import Assignment, CenterGroups
from xpmeans._utils.array_api import Array

MIN_CLUSTERS = 513  # with fewer, projecting a row takes about as long as it saves
FEATURE_RANGE = range(64, 2**14 + 1)
N_SAMPLED_ROWS = 128
SAMPLED_CENTERS_PER_AXIS = 6
INITIAL_AXIS_COUNT = 128  # doubled while the candidates take most of the time
MAX_SETUP_FRACTION = 1 / 16  # of the work of full passes; a projection that is rejected costs half of its estimate
MAX_WORK_FRACTION = 0.85  # of a full pass, for a projection to be used
REFRESH_FACTOR = 4  # the decision is repeated whenever the total work has grown by this factor
OVERHEAD_WEIGHT = 1.0 if HAS_VNNI and LANES == 16 else 0.5  # of the work other than int8 products
GROUPED_RELATIVE_WORK = 2.5  # of `grouped_argmin` on all groups, relative to a full pass
LOOSE_BOUNDS_PENALTY = 1.5  # a projected pass also writes every group's bound, and leaves looser bounds
L2_CACHE_BYTES = 2**20  # a typical size
CALL_WORK = 2**26  # the Python overhead of encoding the centers


class PassShape(NamedTuple):
    """The shape of an assignment pass, and estimates of its work."""

    n_rows: int
    n_clusters: int
    n_features: int

    @property
    def full_work(self) -> float:
        """The work of `quantized_argmin`."""
        return self.n_rows * (self.n_clusters + 40) * (self.n_features + 25)

    def estimate_encoding_work(self, code_length: int) -> float:
        """Return the work of quantizing and encoding one vector."""
        return 2 * self.n_features * code_length + OVERHEAD_WEIGHT * (70 * self.n_features + 20_000)

    def estimate_fixed_work(self, code_length: int) -> float:
        """Return the work of `projected_argmin` apart from its candidates, including that of encoding the centers."""
        encoding_work = (self.n_rows + 2 * self.n_clusters) * self.estimate_encoding_work(code_length)
        return encoding_work + self.n_rows * self.n_clusters * (code_length + 12) + OVERHEAD_WEIGHT * CALL_WORK

    def estimate_candidate_work(self, mean_candidates: float) -> float:
        """Return the work of `projected_argmin` on its candidates."""
        work_per_feature = 4 if 2 * self.n_clusters * self.n_features <= L2_CACHE_BYTES else 8
        return OVERHEAD_WEIGHT * self.n_rows * mean_candidates * (work_per_feature * self.n_features + 1500)

    def estimate_setup_work(self, n_axes: int) -> float:
        """Return the work of finding `n_axes` axes and trying three code lengths."""
        axes_work = self.n_features * n_axes * (140 * n_axes + 2000)
        return axes_work + 3 * self._replace(n_rows=N_SAMPLED_ROWS).estimate_fixed_work(n_axes)


class Trial(NamedTuple):
    """The estimated work of a pass with `packed`."""

    work: float
    candidate_work: float  # part of `work`
    transform: ApproxTransform
    packed: EncodedCenters


@dataclass
class Decision:
    """The state of the decision for one range of `n_clusters`."""

    total_work: float = 0  # of all passes so far, had they been full ones
    refresh_work: float = 0  # the `total_work` from which the decision is made again
    choice: tuple[ApproxTransform, Projection] | None = None
    work_fraction: float = 0.5  # of a full pass, that a pass with `choice` takes


class ProjectionSelector:
    """Encodes the centers of each pass over one set of rows if that saves time. Passes share their projection."""

    def __init__(self, rows: DenseRows, executor: ThreadedExecutor) -> None:
        self._rows = rows
        self._executor = executor
        self._decisions = dict[int, Decision]()

    def is_faster_than_groups(self, n_clusters: int, get_active_fraction: Callable[[], float]) -> bool:
        """Return whether a projection, if there is one, beats `grouped_argmin` on the given fraction of the groups."""
        if not self._is_applicable(n_clusters):
            return False
        work_fraction = self._get_decision(n_clusters).work_fraction
        return GROUPED_RELATIVE_WORK * get_active_fraction() > LOOSE_BOUNDS_PENALTY * work_fraction

    def _is_applicable(self, n_clusters: int) -> bool:
        return LANES >= 8 and n_clusters >= MIN_CLUSTERS and self._rows.X.shape[1] in FEATURE_RANGE

    def _get_decision(self, n_clusters: int) -> Decision:
        return self._decisions.setdefault(n_clusters.bit_length(), Decision())

    def encode_centers(
        self,
        source: RowSource,
        centers: Array,
        groups: CenterGroups | None,
        get_transform: Callable[[Array], ApproxTransform],
    ) -> tuple[ApproxTransform, EncodedCenters] | None:
        """Return the arguments of `projected_argmin.assign_labels`, or None if a full pass is faster.

        `source` holds the same rows as the selector. `get_transform` returns their transform for an origin.
        """
        shape = PassShape(source.n_samples, *centers.shape)
        if not self._is_applicable(shape.n_clusters):
            return None
        decision = self._get_decision(shape.n_clusters)
        decision.total_work += shape.full_work
        if decision.total_work >= decision.refresh_work and (axis_counts := self._list_axis_counts(shape, decision)):
            decision.refresh_work = REFRESH_FACTOR * decision.total_work
            decision.choice = None
            best = self._find_best_trial(source, centers, get_transform, axis_counts)
            if best is not None and best.work <= MAX_WORK_FRACTION * shape.full_work:
                decision.choice = best.transform, best.packed.projection
                decision.work_fraction = best.work / shape.full_work
                if groups is None:
                    return best.transform, best.packed
        if decision.choice is None:
            return None
        transform, projection = decision.choice
        quantized = quantize_centers_in_parallel(centers, transform, self._executor)
        return transform, encode_centers(centers, quantized, transform, projection, groups, self._executor)

    def _list_axis_counts(self, shape: PassShape, decision: Decision) -> list[int]:
        """Return the ascending numbers of axes that may save time, and that are cheap enough to try."""
        max_count = min(shape.n_features // 2, MAX_CODE_LENGTH) // CODE_LENGTH_STEP * CODE_LENGTH_STEP
        while max_count and shape.estimate_fixed_work(max_count) > MAX_WORK_FRACTION * shape.full_work:
            max_count -= CODE_LENGTH_STEP
        counts = sorted({min(INITIAL_AXIS_COUNT << doublings, max_count) for doublings in range(3)} - {0})
        budget = MAX_SETUP_FRACTION * decision.total_work
        counts = [count for count in counts if shape.estimate_setup_work(count) <= budget]
        # About a quarter of the setup is serial. Counting the threads is too slow for the passes that end above.
        return [
            count
            for count in counts
            if shape.estimate_setup_work(count) * self._executor.thread_pool.n_threads <= 4 * budget
        ]

    def _find_best_trial(
        self,
        source: RowSource,
        centers: Array,
        get_transform: Callable[[Array], ApproxTransform],
        axis_counts: list[int],
    ) -> Trial | None:
        """Label a sample of the rows with several code lengths. Return None if the rows cannot be encoded."""
        shape = PassShape(source.n_samples, *centers.shape)
        rng = np.random.default_rng(0)
        row_indices = np.sort(rng.integers(source.n_samples, size=N_SAMPLED_ROWS, dtype=np.int32))
        center_indices = rng.permutation(len(centers))
        sampled_rows = source.get_scaled_rows(source.all_rows, row_indices)
        origin = _compute_trimmed_mean(centers[center_indices[:N_SAMPLED_ROWS]], source.origin)
        bound_scale = source.scaling.bound_scale
        typical_norm = float(np.sort(_compute_norms((sampled_rows - origin) * bound_scale))[N_SAMPLED_ROWS // 2])
        if not 2.0**-40 < typical_norm < 2.0**55:  # otherwise the scale of the codes could overflow
            return None
        transform = add_quantization_error(get_transform(origin))
        quantized = quantize_centers_in_parallel(centers, transform, self._executor)
        trials = list[Trial]()
        for n_axes in axis_counts:
            indices = center_indices[: SAMPLED_CENTERS_PER_AXIS * n_axes]
            points = _restore_clipped_points(quantized, indices, shape.n_features, typical_norm)
            axes = find_principal_axes(points, n_axes, self._executor)
            del points
            trials.clear()
            length = n_axes
            # Shorter codes only add candidates, so stop once they cost more than shortening can save.
            while length:
                projection = create_projection(axes, length, typical_norm)
                packed = encode_centers(centers, quantized, transform, projection, None, self._executor)
                trials.append(self._run_trial(shape, transform, packed, row_indices))
                length = 3 * length // 4 // CODE_LENGTH_STEP * CODE_LENGTH_STEP
                min_next_work = shape.estimate_fixed_work(length) + 1.5 * trials[-1].candidate_work
                if min_next_work >= min(trial.work for trial in trials):
                    break
            if 2 * trials[0].candidate_work < trials[0].work:
                break
        return min(trials, key=lambda trial: trial.work)

    def _run_trial(
        self, shape: PassShape, transform: ApproxTransform, packed: EncodedCenters, row_indices: Array
    ) -> Trial:
        """Estimate the work of a pass with `packed` from the candidates of the rows at `row_indices`."""
        workspace = projected_argmin.allocate_workspace(shape.n_clusters, shape.n_features)
        n_rows = len(row_indices)
        state = Assignment(np.empty(shape.n_rows, np.int32))
        projected_argmin.assign_labels(self._rows, transform, packed, None, (0, n_rows, row_indices), state, workspace)
        candidate_work = shape.estimate_candidate_work(int(workspace.total_candidates[0]) / n_rows)
        return Trial(
            shape.estimate_fixed_work(packed.projection.code_length) + candidate_work, candidate_work, transform, packed
        )


def _compute_norms(vectors: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def _compute_trimmed_mean(points: Array, median_point: Array) -> Array:
    """Return the mean of `points`, without those that are over four times as far from `median_point` as most are."""
    distances = _compute_norms(points - median_point)
    return points[~(distances > 4 * np.sort(distances)[len(points) // 2])].mean(axis=0)


def _restore_clipped_points(quantized: QuantizedRows, indices: Array, n_features: int, typical_norm: float) -> Array:
    """Return the float32 vectors at `indices` in units of `typical_norm`, with the norms of outliers reduced to 2."""
    scales = np.minimum(quantized.scales[indices] / typical_norm, 2 / QUANTIZED_NORM)
    return quantized.words.view(np.int16)[indices, :n_features] * scales[:, None]
