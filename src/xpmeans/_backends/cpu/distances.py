"""Exact squared distances to centers, by direct differences in float64."""

import numpy as np

from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.rows import DenseRows, compute_exact_sq_dist
from xpmeans._utils.array_api import Array


@kernel
def compute_assigned_distances(rows: DenseRows, centers: Array, labels: Array, start: int, sq_dist: Array) -> None:
    """Compute the squared distance from each row to its assigned center.

    centers : (n_clusters, n_features) float64, in scaled units.
    labels : (n_samples,) int32.
    sq_dist : (n_rows,) float64, output for the rows from `start`.
    """
    for i in range(len(sq_dist)):
        sq_dist[i] = compute_exact_sq_dist(rows, start + i, centers, labels[start + i])


@kernel
def compute_distance_matrix(rows: DenseRows, start: int, centers: Array, out: Array, labels: Array) -> bool:
    """Compute the squared distances from the rows from `start` to all centers. Return whether any row had a tie.

    centers : (n_clusters, n_features) float64, in scaled units.
    out : (n_rows, n_clusters) float64, output.
    labels : (n_rows,) int32, output: the nearest centers; or empty.
    """
    has_tie = False
    for i in range(len(out)):
        label = 0
        min_sq_dist = np.inf
        for center in range(len(centers)):
            sq_dist = out[i, center] = compute_exact_sq_dist(rows, start + i, centers, center)
            has_tie |= sq_dist == min_sq_dist
            if sq_dist < min_sq_dist:
                label = center
                min_sq_dist = sq_dist
        if len(labels):
            labels[i] = label
    return has_tie
