"""The interface of the solver for many small problems. Its docstrings are every implementation's contract.

Only the rows and their labels are on the compute device. Every other argument and result is a NumPy array:

- `centers` is (n_problems, n_clusters, n_features) float64 and finite, in each problem's own scaled units.
- `counts` is (n_problems,) intp. Problem `p` has the centers `centers[p, : counts[p]]`. A count of 0 skips the
  problem: its labels stay as they are, and its entries of the result are arbitrary but finite.
- A *position* is the index of a row within its problem.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np

from xpmeans._backends.matrix_views import get_namespace_and_device, take_rows
from xpmeans._backends.scaling import Scaling
from xpmeans._utils.array_api import Array, get_widest_float, to_numpy

MIN_PADDED_SIZE = 32


def compute_padded_sizes(sizes: Array) -> Array:
    """Round numbers of rows up to 2 or 3 times a power of two. The problems of a batch have the same padded size."""
    sizes = np.maximum(sizes, MIN_PADDED_SIZE)
    steps = np.intp(1) << (np.frexp(sizes)[1] - 2)
    return -(-sizes // steps) * steps


def compute_offsets(sizes: Array) -> Array:
    """Return the sums of `sizes` before each entry, and the total. `np.cumulative_sum` takes ten times as long."""
    offsets = np.zeros(len(sizes) + 1, np.intp)
    sizes.cumsum(out=offsets[1:])
    return offsets


class BatchRows(NamedTuple):
    """The rows of a batch, problem after problem."""

    X: Array  # a matrix on the compute device, in input units
    row_indices: Array  # (n_rows,) intp indices into `X`, non-decreasing within each problem
    sizes: Array  # (n_problems,) intp, positive
    weights: Array | None  # (n_rows,) float64 in [0, 1]
    is_cosine: bool  # whether the rows have unit norm, so that the centers must too


class SeedingOptions(NamedTuple):
    """The parameters of greedy k-means++."""

    draws: (
        Array  # (n_clusters, n_trials) in [0, 1). Row `i` samples the candidates for every problem's i-th new center.
    )
    by_distance: bool  # if False, a row that differs from the centers so far is sampled by its weight alone
    excludes_own_cost: bool  # from a candidate's gain. On a sample, that cost makes outliers look like good centers.


class LloydOptions(NamedTuple):
    """The stopping test and the step size of Lloyd's algorithm."""

    max_iter: int
    tol: float = 0.0  # as in `KMeans`
    # Above 1, a center moves past its cluster's mean (over-relaxation), except in the last iteration. The labels of
    # the iterations may then be approximate.
    step_size: float = 1.0


class LloydRuns(NamedTuple):
    """The result of Lloyd's algorithm in each problem."""

    centers: Array
    n_iter: Array  # (n_problems,) intp
    converged: Array  # (n_problems,) bool


class ClusterCosts(NamedTuple):
    """The result of an assignment. Entries for clusters beyond `counts` are zero."""

    weights: Array  # (n_problems, n_clusters)
    costs: Array  # (n_problems, n_clusters) weighted, from direct differences
    removal_costs: Array  # (n_problems, n_clusters) approximate cost increase if the rows had to use another center
    has_ties: Array  # (n_problems,) bool: a row may have two nearest centers
    max_sq_dist: Array  # (n_problems,) the largest squared distance of a row of positive weight
    farthest_positions: Array  # (n_problems,) intp, the first such row

    @classmethod
    def create_zeros(cls, n_problems: int, n_clusters: int) -> Self:
        """Return the result of an assignment of no rows."""
        weights, costs, removal_costs = np.zeros((3, n_problems, n_clusters))
        has_ties = np.zeros(n_problems, np.bool_)
        return cls(weights, costs, removal_costs, has_ties, np.zeros(n_problems), np.zeros(n_problems, np.intp))


class ProblemBatch(ABC):
    """Independent problems of similar size. A problem's results do not depend on the others in its batch.

    Call `set_range` or `set_scalings` before any method other than `compute_max_abs`.
    """

    has_swap_trials = False  # whether `run_swap_trials` is implemented

    def __init__(self, rows: BatchRows) -> None:
        self.rows = rows
        self.xp, self.device = get_namespace_and_device(rows.X)
        self.compute_dtype = get_widest_float(self.xp, self.device)
        self.n_problems = len(rows.sizes)
        self.n_features = rows.X.shape[1]
        self.offsets = compute_offsets(rows.sizes)
        self.padded_size = int(compute_padded_sizes(rows.sizes[0]))

    @abstractmethod
    def compute_max_abs(self) -> Array:
        """Return each problem's largest magnitude, (n_problems,) float64. It is not finite if any value is not."""

    def set_range(self, max_abs: Array) -> None:
        """Choose each problem's `Scaling`, for rows and centers whose magnitude is at most `max_abs` (n_problems,)."""
        _, first_indices, inverse = np.unique(np.frexp(max_abs)[1], return_index=True, return_inverse=True)
        has_float64 = self.compute_dtype == self.xp.float64
        rows_fit_float32 = self.rows.X.dtype == self.xp.float32
        scalings = [
            Scaling.from_max_abs(value, has_float64=has_float64, rows_fit_float32=rows_fit_float32)
            for value in max_abs[first_indices].tolist()
        ]
        self.set_scalings(scalings, inverse)

    def set_scalings(self, scalings: list[Scaling], indices: Array) -> None:
        """Make problem `p` use `scalings[indices[p]]`."""
        self._scalings = scalings, indices
        self.exponents = np.array([scaling.exponent for scaling in scalings])[indices]
        self.bound_scales = np.array([scaling.bound_scale for scaling in scalings])[indices]
        self.scales = np.ldexp(1.0, self.exponents)

    def get_scaled_rows(self, positions: Array) -> Array:
        """Return `get_rows(positions)` in scaled units."""
        return self.get_rows(positions) * self.scales[:, None, None]

    def get_rows(self, positions: Array) -> Array:
        """Return the rows at `positions` (n_problems, n_rows), as (n_problems, n_rows, n_features) float64."""
        X = self.rows.X
        indices = self.rows.row_indices[self.offsets[:-1, None] + positions].ravel()
        rows = to_numpy(take_rows(X, slice(0, X.shape[0]), self.xp.asarray(indices, device=self.device)))
        return rows.reshape(*positions.shape, -1).astype(np.float64)

    def select_rows(self, positions: Array) -> Self:
        """Return a batch in the same units for the rows at the non-decreasing `positions` (n_problems, n_rows)."""
        X, row_indices, _, weights, is_cosine = self.rows
        indices = (self.offsets[:-1, None] + positions).ravel()
        sizes = np.full(self.n_problems, positions.shape[1])
        weights = None if weights is None else weights[indices]
        subset = self._create_batch(BatchRows(X, row_indices[indices], sizes, weights, is_cosine))
        subset.set_scalings(*self._scalings)
        return subset

    def _create_batch(self, rows: BatchRows) -> Self:
        return type(self)(rows)

    @abstractmethod
    def choose_seeds(self, centers: Array, kept_counts: Array, counts: Array, options: SeedingOptions) -> Array:
        """Choose rows to replace the centers from `kept_counts` on. Return positions, (n_problems, n_clusters) intp.

        The positions of the other centers are 0.
        """

    @abstractmethod
    def run_lloyd(self, centers: Array, counts: Array, options: LloydOptions) -> LloydRuns:
        """Run the iterations of `_kmeans.iteration.run_lloyd` in each problem. Overwrites the labels."""

    @abstractmethod
    def assign_labels(self, centers: Array, counts: Array, *, with_costs: bool = True) -> ClusterCosts:
        """Label each row with its exact nearest center. Unless `with_costs`, the result may be all zeros."""

    @abstractmethod
    def get_labels(self, label_map: Array) -> Array:
        """Return `label_map[problem, label]` for each row, as (n_rows,) int32 on the compute device."""

    def run_swap_trials(self, centers: Array, counts: Array, draws: Array) -> Array:
        """Return `centers` after Hartigan's method and one swap trial per row of `draws` (n_trials, 2) in [0, 1).

        Overwrites the labels. With cosine, the centers are not normalized.
        """
        raise NotImplementedError
