"""Measure the density dip between neighboring clusters, in a cylinder through their centroids.

Along any line through a uniform, Gaussian, skewed or heavy-tailed unimodal distribution, 1 / density is convex. So the
density halfway between two points is at least the harmonic mean of their densities. A lower density is a dip.
"""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._utils.array_api import Array, Namespace, matmul, to_numpy

MAX_CLUSTER_PAIRS = 32
KERNEL_BANDWIDTH = 0.25  # half-width of the triangular kernel, as a fraction of the distance between two centroids
MAX_DENSITY_RATIO = 0.8  # of the midpoint count to the endpoint count, in a significant dip
MAX_CENTROID_BIAS = 0.03
DIP_SIGNIFICANCE_LEVEL = 3e-3
GAP_SIGNIFICANCE_LEVEL = 1e-3
# A cluster with fewer rows than this, and that many times smaller than the largest, is a tail or a group of outliers.
MIN_CLUSTER_ROWS = 5


class DensityDip(NamedTuple):
    """Kernel-weighted row counts in the cylinder through the centroids of two clusters."""

    clusters: tuple[int, int]
    midpoint_count: float
    endpoint_count: float  # harmonic mean of the counts at the two centroids
    # How far a row shifts its own centroid toward itself, relative to the centroid distance. It causes a false dip.
    centroid_bias: float
    gap_p_value: float  # probability of such a wide empty interval, at the density of the sparser cluster

    def is_significant(self, n_samples: int, n_tests: int) -> bool:
        """Return whether the dip is deep, not an artifact of k-means, and significant among `n_tests` tests."""
        min_z_score = NormalDist().inv_cdf(1 - DIP_SIGNIFICANCE_LEVEL / n_tests**2)
        is_count_significant = compute_dip_z_score(self.midpoint_count, self.endpoint_count) > min_z_score
        # A very small sample cannot give a p-value below n_samples**-2.
        is_gap_significant = self.gap_p_value * n_tests < max(GAP_SIGNIFICANCE_LEVEL, n_samples**-2)
        return (
            (is_count_significant or is_gap_significant)
            and self.centroid_bias < MAX_CENTROID_BIAS
            and self.midpoint_count < MAX_DENSITY_RATIO * self.endpoint_count
        )


def compute_dip_z_score(midpoint_count: float, endpoint_count: float) -> float:
    """Return by how many standard deviations `midpoint_count` is below `endpoint_count`."""
    # The square root of a weighted count has variance 1/6 at any magnitude, and `endpoint_count` averages two counts.
    return 2 * (math.sqrt(endpoint_count) - math.sqrt(midpoint_count))


def find_tail_clusters(sizes: Array) -> Array:
    """Return the mask of the clusters that are too small to be evidence of structure, given their NumPy `sizes`."""
    return sizes < min(MIN_CLUSTER_ROWS, sizes.max() / MIN_CLUSTER_ROWS)


def is_outlier_split(sizes: Array) -> bool:
    """Return whether all clusters but one are tail clusters, given their NumPy `sizes`."""
    return bool(np.count_nonzero(~find_tail_clusters(sizes)) == 1)


def iter_density_dips(
    centroids: Array, sizes: Array, sample: Array, codes: Array, xp: Namespace
) -> Iterator[DensityDip]:
    """Yield the dip along each of the longest edges of the centroids' minimum spanning tree.

    sizes : (n_clusters,) NumPy array of row counts in the whole dataset.
    sample : (n_rows, n_features) scaled rows.
    codes : (n_rows,) cluster index of each of those rows.
    """
    is_tail = find_tail_clusters(sizes)
    sq_radii = compute_sq_norms(sample - xp.take(centroids, codes, axis=0), xp)
    # Project onto the span of the centroids: only those directions can exclude other clusters from a cylinder.
    sample = sample - centroids[0, :]
    centroids = centroids - centroids[0, :]
    basis = xp.linalg.qr(centroids[1:, :].T)[0]
    sample = matmul(sample, basis, xp)
    centroids = matmul(centroids, basis, xp)
    for first, second in _compute_spanning_tree(centroids, xp)[:MAX_CLUSTER_PAIRS]:
        direction = centroids[second, :] - centroids[first, :]
        sq_length = float(compute_sq_norms(direction, xp))
        is_member = (codes == first) | (codes == second)
        if is_tail[first] or is_tail[second] or not (sq_length and xp.any(is_member)):
            continue
        offsets = sample - centroids[first, :]
        projections = matmul(offsets, direction / sq_length, xp)
        sq_dist_to_axis = compute_sq_norms(offsets - projections[:, None] * direction, xp) / sq_length
        gap_p_value = _compute_gap_p_value(projections[is_member], xp)
        projections = projections[sq_dist_to_axis <= 1.5 * float(xp.mean(sq_dist_to_axis[is_member])) + 1e-9]
        start_count, midpoint_count, end_count = (
            float(xp.sum(xp.clip(1 - xp.abs(projections - position) / KERNEL_BANDWIDTH, 0.0)))
            for position in (0, 0.5, 1)
        )
        endpoint_count = 2 * start_count * end_count / (start_count + end_count or 1)
        centroid_bias = float(xp.mean(sq_radii[is_member])) / sq_length * (1 / sizes[first] + 1 / sizes[second])
        yield DensityDip((first, second), midpoint_count, endpoint_count, centroid_bias, gap_p_value)


def _compute_spanning_tree(centroids: Array, xp: Namespace) -> list[tuple[int, int]]:
    """Return the edges of the minimum spanning tree of `centroids`, longest first, by Prim's algorithm."""
    n_clusters = centroids.shape[0]
    sq_dist_to_tree = np.full(n_clusters, np.inf)
    parents = np.zeros(n_clusters, int)
    is_unvisited = np.arange(n_clusters) > 0
    current = 0
    edges = []
    while is_unvisited.any():
        sq_dist = to_numpy(compute_sq_norms(centroids - centroids[current, :], xp))
        parents[sq_dist < sq_dist_to_tree] = current
        sq_dist_to_tree = np.minimum(sq_dist_to_tree, sq_dist)
        current = int(np.where(is_unvisited, sq_dist_to_tree, np.inf).argmin())
        is_unvisited[current] = False
        edges.append((sq_dist_to_tree[current], int(parents[current]), current))
    return [edge[1:] for edge in sorted(edges, reverse=True)]


def _compute_gap_p_value(projections: Array, xp: Namespace) -> float:
    """Return the p-value of the interval around 0.5 that contains no projection.

    projections : (n_rows,) coordinates of two clusters' rows on the axis that has their centroids at 0 and 1.
    """
    sides = 0.5 - projections[projections < 0.5], projections[projections >= 0.5] - 0.5
    width = sum(float(xp.min(side)) if side.shape[0] else 0.5 for side in sides)
    if min(side.shape[0] for side in sides) < 3 or width < KERNEL_BANDWIDTH:
        return 1.0
    ranges = [float(xp.max(side) - xp.min(side)) for side in sides]
    return max((extent / (extent + width)) ** side.shape[0] for extent, side in zip(ranges, sides, strict=True))
