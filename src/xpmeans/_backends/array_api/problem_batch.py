"""The `ProblemBatch` in the pure Array API. Each operation covers all problems, along a leading axis.

`CudaProblemBatch` overrides the passes over the rows, and inherits the loops around them.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xpmeans._backends.euclidean import bound_sq_distances, compute_direct_sq_distances, compute_sq_norms
from xpmeans._backends.matrix_views import take_rows
from xpmeans._backends.problem_batch import (
    BatchRows,
    ClusterCosts,
    LloydOptions,
    LloydRuns,
    ProblemBatch,
    SeedingOptions,
)
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array, make_safe_divisor, matmul, to_numpy
from xpmeans._utils.parallel import split_range

# Of the temporaries of one block of a problem's rows. It determines the rounding of sums, so it is a constant.
BLOCK_BYTES = 2**22


def count_block_rows(n_clusters: int, n_features: int) -> int:
    """Return the number of rows of each problem that one operation covers."""
    return max(16, BLOCK_BYTES // (48 * (n_clusters + n_features)))


class NearestCenters(NamedTuple):
    """The result of `find_nearest_centers`."""

    labels: Array  # (n_problems, padded_size) int32
    gaps: Array  # (n_problems, padded_size) approximately, the second lowest squared distance minus the lowest
    has_ties: Array  # (n_problems,) bool: a row may have two nearest centers


class ArrayApiProblemBatch(ProblemBatch):
    """Holds a copy of the rows, in which each problem is padded with its last row at weight zero.

    The methods that `ProblemBatch` does not document take and return arrays on the device.
    """

    def __init__(self, rows: BatchRows) -> None:
        super().__init__(rows)
        positions = np.arange(self.padded_size)
        self._host_is_row = positions < rows.sizes[:, None]
        self._padded_indices = self.offsets[:-1, None] + np.minimum(positions, rows.sizes[:, None] - 1)
        self._is_row = self._upload(self._host_is_row)
        self._positions = self._upload(positions)
        self._labels = self.xp.zeros(self._is_row.shape, dtype=self.xp.int32, device=self.device)

    def _upload(self, array: Array) -> Array:
        """Copy a NumPy array to the device. Floats become `compute_dtype`."""
        return array_api.move_array(
            array, self.xp, self.device, self.compute_dtype if array.dtype.kind == "f" else None
        )

    def _read_rows(self) -> Array:
        """Return the padded rows (n_problems, padded_size, n_features), in input units and `compute_dtype`."""
        X = self.rows.X
        rows = take_rows(X, slice(0, X.shape[0]), self._upload(self.rows.row_indices[self._padded_indices.ravel()]))
        rows = array_api.to_c_contiguous(self.xp.astype(rows, self.compute_dtype, copy=False))
        return self.xp.reshape(rows, (self.n_problems, self.padded_size, self.n_features))

    @cached_property
    def points(self) -> Array:
        """The padded rows (n_problems, padded_size, n_features), in scaled units."""
        return self._read_rows() * self._upload(self.scales)[:, None, None]

    @cached_property
    def weights(self) -> Array:
        """The weights (n_problems, padded_size)."""
        weights = 1.0 if self.rows.weights is None else self.rows.weights[self._padded_indices]
        return self._upload(self._host_is_row * weights)

    @cached_property
    def origins(self) -> Array:
        """A central point (n_problems, 1, n_features) of each problem: the median of three rows."""
        return self._upload(np.sort(self.get_scaled_rows(self.rows.sizes[:, None] * [0, 1, 2] // 3), axis=1)[:, 1:2])

    def compute_max_abs(self) -> Array:
        xp = self.xp
        magnitudes = xp.abs(self._read_rows())
        magnitudes = xp.where(xp.isnan(magnitudes), math.inf, magnitudes)  # JAX's max can drop NaN
        return to_numpy(xp.max(magnitudes, axis=(1, 2))).astype(np.float64)

    # The steps of an iteration

    def find_nearest_centers(self, centers: Array, is_valid: Array) -> NearestCenters:
        """Label every row exactly. `is_valid` (n_problems, n_clusters) is false for the centers to ignore."""
        xp = self.xp
        n_clusters = centers.shape[1]
        clusters = xp.arange(n_clusters, dtype=xp.int32, device=self.device)
        results = []
        for block in self._split_rows(n_clusters):
            points = self.points[:, block, :]
            sq_lower, sq_upper = (
                xp.where(is_valid[:, None, :], bound, math.inf)
                for bound in bound_sq_distances(points, centers, self.origins, xp)
            )
            labels = xp.astype(xp.argmin(sq_upper, axis=2), xp.int32)
            best = xp.min(sq_upper, axis=2)
            second = xp.min(xp.where(labels[:, :, None] == clusters, math.inf, sq_lower), axis=2)
            is_ambiguous = (second <= best) & xp.isfinite(best)
            labels = self._rerank_exact(points, centers, is_valid, labels, is_ambiguous & self._is_row[:, block])
            results.append((labels, xp.where(xp.isfinite(second), second - best, 0.0), is_ambiguous))
        labels, gaps, is_ambiguous = (xp.concat(blocks, axis=1) for blocks in zip(*results, strict=True))
        return NearestCenters(labels, gaps, xp.any(is_ambiguous, axis=1))

    def find_labels(self, centers: Array, is_valid: Array) -> Array:
        """Return only the labels of `find_nearest_centers`."""
        return self.find_nearest_centers(centers, is_valid).labels

    def sum_by_cluster(self, labels: Array, n_clusters: int, get_terms: Callable[[slice], Array]) -> Array:
        """Return the weighted sums (n_problems, n_clusters, n_terms) of terms of the rows, by their `labels`.

        `get_terms` returns the terms (n_problems, n_block_rows, n_terms) of a block of positions.
        """
        xp = self.xp
        clusters = xp.arange(n_clusters, dtype=xp.int32, device=self.device)[:, None]
        return sum(
            matmul(
                xp.where(labels[:, None, block] == clusters, self.weights[:, None, block], 0.0), get_terms(block), xp
            )
            for block in self._split_rows(n_clusters)
        )

    def accumulate_deviations(self, labels: Array, shift_points: Array) -> tuple[Array, Array]:
        """Return each cluster's weight (n_problems, n_clusters, 1) and its weighted sum of `row - shift_point`."""
        xp = self.xp

        def get_terms(block: slice) -> Array:
            deviations = self.points[:, block, :] - self._take_by_problem(shift_points, labels[:, block])
            return xp.concat([xp.ones_like(deviations[:, :, :1]), deviations], axis=2)

        sums = self.sum_by_cluster(labels, shift_points.shape[1], get_terms)
        return sums[:, :, :1], sums[:, :, 1:]

    def _split_rows(self, n_clusters: int) -> list[slice]:
        return split_range(self.padded_size, count_block_rows(n_clusters, self.n_features))

    def _take_by_problem(self, values: Array, indices: Array) -> Array:
        """Return `values[problem, indices[problem]]` for `values` (n_problems, n_values, width)."""
        xp = self.xp
        n_problems, n_values, width = values.shape
        first_indices = xp.arange(0, n_problems * n_values, n_values, device=self.device)[:, None]
        flat_indices = xp.reshape(xp.astype(indices, first_indices.dtype) + first_indices, (-1,))
        return xp.reshape(xp.take(xp.reshape(values, (-1, width)), flat_indices, axis=0), (*indices.shape, width))

    def _rerank_exact(self, points: Array, centers: Array, is_valid: Array, labels: Array, mask: Array) -> Array:
        """Return `labels` with those in `mask` recomputed from direct differences in float64."""
        xp = self.xp
        indices = xp.nonzero(xp.reshape(mask, (-1,)))[0]
        if not indices.shape[0]:
            return labels
        points = xp.take(xp.reshape(points, (-1, self.n_features)), indices, axis=0)
        exact_labels = []
        for chunk in split_range(indices.shape[0], self.n_problems * self.padded_size // centers.shape[1] // 4):
            problems = indices[chunk] // labels.shape[1]
            chunk_points, chunk_centers = points[chunk, :], xp.take(centers, problems, axis=0)
            if self.compute_dtype == xp.float64:
                sq_dist = compute_direct_sq_distances(chunk_points, chunk_centers, BLOCK_BYTES * self.n_problems, xp)
                nearest = xp.argmin(xp.where(xp.take(is_valid, problems, axis=0), sq_dist, math.inf), axis=1)
            else:  # the device has no float64, so these few rows are computed on the host
                host_points = to_numpy(chunk_points).astype(np.float64)
                sq_dist = compute_direct_sq_distances(host_points, to_numpy(chunk_centers), BLOCK_BYTES, np)
                nearest = self._upload(np.where(to_numpy(is_valid)[to_numpy(problems)], sq_dist, np.inf).argmin(axis=1))
            exact_labels.append(xp.astype(nearest, xp.int32))
        flat_labels = array_api.scatter(xp.reshape(labels, (-1,)), indices, xp.concat(exact_labels), xp=xp)
        return xp.reshape(flat_labels, labels.shape)

    def _compute_assigned_distances(self, centers: Array, labels: Array) -> Array:
        """Return each row's squared distance to its center, (n_problems, padded_size); zero if its weight is."""
        sq_dist = compute_sq_norms(self.points - self._take_by_problem(centers, labels), self.xp)
        return self.xp.where(self.weights > 0, sq_dist, 0.0)

    # Lloyd's algorithm

    def run_lloyd(self, centers: Array, counts: Array, options: LloydOptions) -> LloydRuns:
        xp = self.xp
        is_valid = self._upload(np.arange(centers.shape[1]) < counts[:, None])
        centers = self._upload(centers)
        is_active = xp.any(is_valid, axis=1)
        n_iter = xp.zeros_like(self._labels[:, 0])
        threshold = options.tol * self._compute_mean_variances() if options.tol else 0.0
        labels = self._labels - 1
        is_within_tol = ~is_active
        for iteration in range(options.max_iter):
            previous_labels = labels
            labels = self.find_labels(centers, is_valid)
            weights, sums = self.accumulate_deviations(labels, centers)
            is_empty = (weights[:, :, 0] == 0) & is_valid & is_active[:, None]
            has_empty = xp.any(is_empty, axis=1)
            means = centers + sums / make_safe_divisor(weights, xp)
            if xp.any(has_empty):
                labels, shift_points = self._relocate_empty_clusters(centers, labels, is_empty)
                weights, sums = self.accumulate_deviations(labels, shift_points)
                means = shift_points + sums / make_safe_divisor(weights, xp)
            is_unchanged = xp.all((labels == previous_labels) | ~self._is_row, axis=1)
            is_plain = is_active
            if options.step_size != 1 and iteration < options.max_iter - 1:
                is_plain = has_empty | is_unchanged | is_within_tol
                means = xp.where(is_plain[:, None, None], means, centers + options.step_size * (means - centers))
            if self.rows.is_cosine:
                norms = xp.sqrt(compute_sq_norms(means, xp))[:, :, None]
                unit_means = means * (self._upload(self.scales)[:, None, None] / make_safe_divisor(norms, xp))
                means = xp.where((norms > 0) & (weights > 0), unit_means, centers)
            # With unchanged labels, the means differ from the previous means only by rounding.
            is_within_tol = xp.sum(compute_sq_norms(means - centers, xp), axis=1) <= threshold
            has_converged = is_unchanged | (is_within_tol & is_plain)  # a longer step leaves centers off their means
            centers = xp.where(is_active[:, None, None], means, centers)
            n_iter = n_iter + xp.astype(is_active, xp.int32)
            is_active = is_active & ~has_converged
            if not xp.any(is_active):
                break
        return LloydRuns(to_numpy(centers).astype(np.float64), to_numpy(n_iter).astype(np.intp), ~to_numpy(is_active))

    def _compute_mean_variances(self) -> Array:
        """Return the mean of each problem's unweighted feature variances, (n_problems,)."""
        xp = self.xp
        fractions = self._upload(self._host_is_row / self.rows.sizes[:, None])
        deviations = self.points - self.origins
        deviations = deviations - matmul(fractions[:, None, :], deviations, xp)
        return xp.sum(fractions * compute_sq_norms(deviations, xp), axis=1) / self.n_features

    def _relocate_empty_clusters(self, centers: Array, labels: Array, is_empty: Array) -> tuple[Array, Array]:
        """Move the farthest rows to the empty clusters, by the rules of `empty_clusters.relocate_empty_clusters`.

        Return the new labels, and `centers` with those rows in place of the clusters that they fill.
        """
        xp = self.xp
        sq_dist = self._compute_assigned_distances(centers, labels)
        order = xp.argsort(-sq_dist, axis=1, stable=True)
        descending = xp.take_along_axis(sq_dist, order, axis=1)
        is_eligible = (descending > 0) & ((self._positions == 0) | (descending != xp.roll(descending, 1, axis=1)))
        empty_ranks, eligible_ranks = (self._count_preceding(mask) for mask in (is_empty, is_eligible))
        is_chosen = is_eligible & (eligible_ranks < xp.count_nonzero(is_empty, axis=1, keepdims=True))
        is_moved = xp.take_along_axis(is_chosen, xp.argsort(order, axis=1), axis=1)
        empty_clusters, moved_positions = (
            xp.argsort(xp.astype(~mask, xp.int32), axis=1, stable=True) for mask in (is_empty, is_moved)
        )
        targets = xp.take_along_axis(empty_clusters, xp.where(is_moved, self._count_preceding(is_moved), 0), axis=1)
        is_filled = is_empty & (empty_ranks < xp.count_nonzero(is_moved, axis=1, keepdims=True))
        sources = xp.take_along_axis(moved_positions, xp.where(is_filled, empty_ranks, 0), axis=1)
        return (
            xp.where(is_moved, xp.astype(targets, xp.int32), labels),
            xp.where(is_filled[:, :, None], self._take_by_problem(self.points, sources), centers),
        )

    def _count_preceding(self, mask: Array) -> Array:
        """Return the number of true entries before each entry of its row of `mask`."""
        flags = self.xp.astype(mask, self._positions.dtype)
        return self.xp.cumulative_sum(flags, axis=1) - flags

    # Labels

    def assign_labels(self, centers: Array, counts: Array, *, with_costs: bool = True) -> ClusterCosts:
        xp = self.xp
        n_clusters = centers.shape[1]
        centers = self._upload(centers)
        labels, gaps, has_ties = self.find_nearest_centers(
            centers, self._upload(np.arange(n_clusters) < counts[:, None])
        )
        self._labels = xp.where(self._upload(counts > 0)[:, None], labels, self._labels)
        if not with_costs:
            return ClusterCosts.create_zeros(self.n_problems, n_clusters)
        sq_dist = self._compute_assigned_distances(centers, labels)
        terms = xp.stack([xp.ones_like(sq_dist), sq_dist, gaps], axis=2)
        sums = to_numpy(self.sum_by_cluster(labels, n_clusters, lambda block: terms[:, block, :])).astype(np.float64)
        return ClusterCosts(
            sums[:, :, 0],
            sums[:, :, 1],
            sums[:, :, 2],
            to_numpy(has_ties),
            to_numpy(xp.max(sq_dist, axis=1)).astype(np.float64),
            to_numpy(xp.argmax(sq_dist, axis=1)).astype(np.intp),
        )

    def get_labels(self, label_map: Array) -> Array:
        labels = self._take_by_problem(self._upload(label_map.astype(np.int32))[:, :, None], self._labels)
        return self.xp.take(self.xp.reshape(labels, (-1,)), self._upload(np.flatnonzero(self._host_is_row)))

    # k-means++

    def choose_seeds(self, centers: Array, kept_counts: Array, counts: Array, options: SeedingOptions) -> Array:
        xp = self.xp
        is_first = self._upload(kept_counts == 0)[:, None]
        sq_dist = xp.ones_like(self.weights)
        if kept_counts.any():
            centers = self._upload(centers)
            is_kept = self._upload(np.arange(centers.shape[1]) < kept_counts[:, None])
            labels = self.find_labels(centers, is_kept)
            sq_dist = xp.where(is_first, sq_dist, self._compute_assigned_distances(centers, labels))
        new_counts = counts - kept_counts
        steps = np.arange(1, centers.shape[1] + 1) - kept_counts[:, None]
        steps = np.where((steps > 0) & (steps <= new_counts[:, None]), steps, 0)
        seeds = self.sample_seeds(sq_dist, is_first, int(new_counts.max()), options)
        return np.take_along_axis(to_numpy(seeds), steps, axis=1).astype(np.intp)

    def sample_seeds(self, sq_dist: Array, is_first: Array, n_steps: int, options: SeedingOptions) -> Array:
        """Return positions (n_problems, 1 + n_steps): 0, and then the seed of each step of greedy k-means++.

        `sq_dist` (n_problems, padded_size) is to the centers so far, or 1 in the problems `is_first` (n_problems, 1).
        """
        xp = self.xp
        draws, by_distance, excludes_own_cost = options
        device_draws = self._upload(draws)
        seeds = [xp.zeros_like(xp.argmax(sq_dist, axis=1, keepdims=True))]
        for step in range(n_steps):
            potential = self.weights * (sq_dist if by_distance else xp.sign(sq_dist))
            candidates = self._sample_positions(potential, device_draws[step, :], seeds[-1])
            # The lower bound is zero for a duplicate of a candidate, so that it is never sampled.
            candidate_sq_dist = bound_sq_distances(
                self._take_by_problem(self.points, candidates), self.points, self.origins, xp
            )[0]
            limits = sq_dist if step else xp.where(is_first, math.inf, sq_dist)
            trials = xp.minimum(xp.where(candidate_sq_dist > 0, candidate_sq_dist, 0.0), limits[:, None, :])
            costs = xp.sum(trials * self.weights[:, None, :], axis=2)
            if excludes_own_cost:
                costs = costs + xp.take_along_axis(potential, candidates, axis=1)
            best = xp.argmin(costs, axis=1, keepdims=True)
            sq_dist = self._take_by_problem(trials, best)[:, 0, :]
            seeds.append(xp.take_along_axis(candidates, best, axis=1))
        return xp.concat(seeds, axis=1)

    def _sample_positions(self, potential: Array, draws: Array, defaults: Array) -> Array:
        """Return positions (n_problems, n_draws) in proportion to `potential`, or `defaults` where it is all zero."""
        xp = self.xp
        cumulative = xp.cumulative_sum(potential, axis=1)
        totals = cumulative[:, -1:]
        is_before = (cumulative[:, None, :] <= (totals * draws)[:, :, None]) & (cumulative < totals)[:, None, :]
        return xp.where(totals > 0, xp.astype(xp.count_nonzero(is_before, axis=2), defaults.dtype), defaults)
