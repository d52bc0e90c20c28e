"""The records that solvers and backends exchange. `scaling.Scaling` defines scaled units and bound units."""

from dataclasses import dataclass
from typing import NamedTuple

from xpmeans._utils.array_api import Array

# The columns of the cluster statistics, an array (n_clusters, FIRST_SUM_COLUMN + n_features). In order:
# - the sum of the weights;
# - the weighted sum of squared deviations from the cluster's shift point;
# - the number of rows with a positive weight;
# - the accumulated magnitudes of the first two columns. They add the terms of removed rows as well as those of
#   added rows, so they bound the rounding error of incremental updates;
# - the weighted sum of deviations from the shift point, one column per feature.
WEIGHT_COLUMN, SQ_SUM_COLUMN, COUNT_COLUMN, WEIGHT_MAGNITUDE_COLUMN, SQ_MAGNITUDE_COLUMN, FIRST_SUM_COLUMN = range(6)

# k-means++ stores one partial sum per block of this many rows, so that sampling reads one block instead of every row.
SAMPLING_BLOCK_ROWS = 256


@dataclass
class Assignment:
    """Each row's label, and its distance bounds if the assigner uses them.

    labels : (n_samples,) int32.
    upper_bounds : (n_samples,) float32 in bound units, on the distance to the assigned center.
    lower_bounds : (n_groups, n_samples) float32 in bound units, on the distance to every other center of the group.
    """

    labels: Array
    upper_bounds: Array | None = None
    lower_bounds: Array | None = None


class CenterGroups(NamedTuple):
    """A partition of the centers into groups that each share one lower bound per row.

    members : (n_groups, group_size) int32 center indices, where `group_size` is a power of two.
        The last group is padded with the index `n_clusters`.
    group_indices : (n_clusters,) int32, the group of each center.
    """

    members: Array
    group_indices: Array


class CenterShift(NamedTuple):
    """How far the centers have moved since the bounds were last valid. All arrays are float32, in bound units.

    per_center : (n_clusters,) upper bound on each center's shift.
    per_group : (n_groups,) upper bound on the largest shift in each group.
    half_center_distances : (n_clusters,) lower bound on half the distance from each center to the nearest other
        center. Zero is always valid.
    """

    per_center: Array
    per_group: Array
    half_center_distances: Array


class CenterUpdate(NamedTuple):
    """The centers computed from cluster statistics, and the scalars that the host needs to control the iteration."""

    centers: Array  # (n_clusters, n_features); an empty cluster keeps its previous center
    is_stale: Array  # (n_clusters,) bool: cancellation may have made the cluster's statistics inaccurate
    n_stale: int
    n_empty: int
    inertia: float  # of the accumulated rows, relative to the previous centers
    updated_inertia: float  # the inertia of the same rows, relative to `centers`
    sq_shift: float  # the sum of the centers' squared shifts


class SwapResult(NamedTuple):
    """The partition after swap trials, with cost estimates from which the next swaps are sampled."""

    labels: Array  # (n_samples,) int32
    centers: Array  # (n_clusters, n_features) the cluster means
    row_costs: Array  # (n_samples,) weighted
    removal_costs: Array  # (n_clusters,) the cost of reassigning a cluster's rows to the other centers


class ChildClusters(NamedTuple):
    """The two children of each of several clusters."""

    centers: Array  # (2 * n_clusters, n_features): the means of the children of cluster c are at c and n_clusters + c
    weights: Array  # (2, n_clusters) NumPy array
    sq_distances: Array  # (n_clusters,) NumPy array: between the two children


class HartiganResult(NamedTuple):
    """The clusters after Hartigan's single-row moves."""

    centers: Array  # (n_clusters, n_features)
    weight_fractions: Array  # (n_clusters,) NumPy array: each cluster's fraction of the total weight
    unexplained_variance_ratio: float  # the inertia divided by the inertia of a single cluster


class TwoMeansOptions(NamedTuple):
    """The parameters of one 2-means fit."""

    uniform_draws: (
        Array  # (n_attempts, n_trials, 2) on the host, uniform in [0, 1): selects the candidate initial centers
    )
    use_kmeans_plusplus: bool  # whether the second center is sampled by squared distance, as in k-means++
    max_iter: int
    tol: float
    weights: Array  # (n_rows,) positive; used instead of the backend's weights


@dataclass
class SeedingPotential:
    """The k-means++ potential: each row's cost under the centers chosen so far.

    sq_dist : (n_samples,) exact squared distance to the nearest chosen center; 1 before the first center.
    block_sums : (n_blocks,) the weighted sum of `sq_dist` over each block of `SAMPLING_BLOCK_ROWS` rows.
    candidate_masks : backend-specific data that `compute_candidate_gains` writes so that `add_center` can skip rows.
    """

    sq_dist: Array
    block_sums: Array
    candidate_masks: Array | None = None
