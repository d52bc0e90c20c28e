"""Hartigan's single-row moves and swap trials in the pure Array API. Trials are vectorized along a leading axis."""

import math
from typing import NamedTuple

import array_api_compat as compat

from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._backends.types import SwapResult
from xpmeans._utils.array_api import Array, Namespace, make_safe_divisor, matmul
from xpmeans._utils.parallel import split_range

MAX_PASSES = 24
# Some moves reduce the cost only through the shift of the two means. Made simultaneously, they could oscillate, so
# each pass allows them for only one row in this many.
ROUND_ROBIN_PERIOD = 3


class Partitions(NamedTuple):
    """One partition of the rows per trial."""

    labels: Array  # (n_trials, n_samples)
    membership: Array  # (n_trials, n_samples, n_clusters) bool
    cluster_weights: Array  # (n_trials, n_clusters)
    centers: Array  # (n_trials, n_clusters, n_features)


class MoveCosts(NamedTuple):
    """Hartigan's costs per unit of row weight. Entries for a row's own cluster and for empty clusters are infinite."""

    assigned_sq_dist: Array  # (n_trials, n_samples)
    other_sq_dist: Array  # (n_trials, n_samples, n_clusters)
    removal_gains: Array  # (n_trials, n_samples) the cost reduction from removing the row from its cluster
    insertion_costs: Array  # (n_trials, n_samples, n_clusters) the cost increase from adding it to each cluster


def run_swap_trials(
    points: Array,
    weights: Array,
    labels: Array,
    n_clusters: int,
    removed_clusters: Array,
    new_center_rows: Array,
    batch_bytes: int,
    xp: Namespace,
) -> SwapResult:
    """Implement `ArrayApiBackend.run_swap_trials` for `points` (n_samples, n_features) that are centered near zero."""
    clusters = xp.arange(n_clusters, dtype=labels.dtype, device=compat.device(points))

    def improve_and_select_best(incumbent_labels: Array, trial_labels: Array) -> Partitions:
        """Run the moves on every trial, and return the lowest-cost partition. The incumbent wins ties."""
        trial_labels = _run_hartigan_passes(points, weights, trial_labels, clusters, xp)
        partitions = _build_partitions(points, weights, xp.concat((incumbent_labels, trial_labels)), clusters, xp)
        assigned_centers = matmul(xp.astype(partitions.membership, points.dtype), partitions.centers, xp)
        best_index = int(xp.argmin(xp.sum(compute_sq_norms(points - assigned_centers, xp) * weights, axis=1)))
        return Partitions(*(array[best_index : best_index + 1, ...] for array in partitions))

    best = improve_and_select_best(labels[None, :], labels[None, :])
    bytes_per_trial = 16 * points.shape[0] * (n_clusters + points.shape[1])
    for batch in split_range(removed_clusters.shape[0], batch_bytes // bytes_per_trial):
        is_replaced = (xp.astype(removed_clusters[batch], labels.dtype)[:, None] == clusters)[:, :, None]
        centers = xp.where(is_replaced, xp.take(points, new_center_rows[batch], axis=0)[:, None, :], best.centers)
        trial_labels = xp.astype(xp.argmin(_estimate_sq_distances(points, centers, xp), axis=2), labels.dtype)
        best = improve_and_select_best(best.labels, trial_labels)
    sq_dist, other_sq_dist, _, _ = _compute_move_costs(points, weights, best, xp)
    reassignment_costs = xp.maximum(xp.min(other_sq_dist, axis=2) - sq_dist, xp.zeros_like(sq_dist)) * weights
    removal_costs = matmul(reassignment_costs, xp.astype(best.membership[0, ...], points.dtype), xp)
    return SwapResult(best.labels[0, :], best.centers[0, ...], sq_dist[0, :] * weights, removal_costs[0, :])


def _run_hartigan_passes(points: Array, weights: Array, labels: Array, clusters: Array, xp: Namespace) -> Array:
    """Return `labels` (n_trials, n_samples) after at most `MAX_PASSES` passes of simultaneous single-row moves."""
    rows = xp.arange(points.shape[0], device=compat.device(points))
    for pass_index in range(MAX_PASSES):
        partitions = _build_partitions(points, weights, labels, clusters, xp)
        costs = _compute_move_costs(points, weights, partitions, xp)
        reduces_cost = xp.min(costs.insertion_costs, axis=2) < costs.removal_gains * (1 - 2.0**-16)
        targets = xp.argmin(costs.insertion_costs, axis=2)
        # Simultaneous moves can empty a cluster. The row with the largest removal gain then refills it.
        weighted_gains = costs.removal_gains * weights
        has_empty_cluster = xp.any(partitions.cluster_weights == 0, axis=1)
        refills = has_empty_cluster[:, None] & (rows == xp.argmax(weighted_gains, axis=1)[:, None])
        refills &= weighted_gains > 0
        if not xp.any(reduces_cost | refills):
            break
        is_scheduled = rows % ROUND_ROBIN_PERIOD == pass_index % ROUND_ROBIN_PERIOD
        has_nearer_center = xp.min(costs.other_sq_dist, axis=2) < costs.assigned_sq_dist
        is_moved = refills | (reduces_cost & (is_scheduled | has_nearer_center))
        targets = xp.where(refills, xp.argmin(partitions.cluster_weights, axis=1)[:, None], targets)
        labels = xp.where(is_moved, xp.astype(targets, labels.dtype), labels)
    return labels


def _build_partitions(points: Array, weights: Array, labels: Array, clusters: Array, xp: Namespace) -> Partitions:
    """Compute the cluster weights and means for `labels` (n_trials, n_samples). `clusters` is `arange(n_clusters)`."""
    membership = labels[:, :, None] == clusters
    member_weights = xp.matrix_transpose(xp.astype(membership, points.dtype)) * weights
    cluster_weights = xp.sum(member_weights, axis=2)
    centers = matmul(member_weights, points, xp) / make_safe_divisor(cluster_weights, xp)[:, :, None]
    return Partitions(labels, membership, cluster_weights, centers)


def _estimate_sq_distances(points: Array, centers: Array, xp: Namespace) -> Array:
    """Return the GEMM-form squared distances (n_trials, n_samples, n_clusters) to each trial's `centers`."""
    products = matmul(points, xp.matrix_transpose(centers), xp)
    return xp.abs(compute_sq_norms(points, xp)[:, None] + compute_sq_norms(centers, xp)[:, None, :] - 2 * products)


def _compute_move_costs(points: Array, weights: Array, partitions: Partitions, xp: Namespace) -> MoveCosts:
    """Compute how moving each row alone would change the cost, including the shift of the two means."""
    sq_dist = _estimate_sq_distances(points, partitions.centers, xp)
    cluster_weights = partitions.cluster_weights[:, None, :]
    one_hot = xp.astype(partitions.membership, points.dtype)
    assigned_sq_dist = xp.sum(sq_dist * one_hot, axis=2)
    assigned_weights = xp.sum(cluster_weights * one_hot, axis=2)
    remaining_weights = assigned_weights - weights
    removal_gains = xp.where(
        remaining_weights > 0,
        assigned_sq_dist * (assigned_weights / make_safe_divisor(remaining_weights, xp)),
        xp.zeros_like(assigned_sq_dist),
    )
    insertion_costs = sq_dist * (cluster_weights / make_safe_divisor(cluster_weights + weights[:, None], xp))
    is_excluded = partitions.membership | (cluster_weights == 0)
    infinity = xp.full_like(sq_dist[:1, :1, :1], math.inf)
    other_sq_dist = xp.where(is_excluded, infinity, sq_dist)
    return MoveCosts(assigned_sq_dist, other_sq_dist, removal_gains, xp.where(is_excluded, infinity, insertion_costs))
