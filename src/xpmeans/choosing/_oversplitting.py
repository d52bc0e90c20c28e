"""Detect a k that only cuts separated clusters into segments.

A feature without structure dominates the inertia that remains after the true clusters are found. Cutting every cluster
along it then creates a later elbow, and raises the indices.
"""

from collections.abc import Iterator, Mapping

from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._utils.array_api import to_numpy
from xpmeans.choosing._density_dips import DensityDip
from xpmeans.choosing._structure import StructureSample, iter_sample_dips
from xpmeans.metrics._labeled_data import Clustering

MIN_SEGMENTS_PER_CLUSTER = 2  # on average; fewer extra clusters may be real ones that overlap
MAX_GAP_DENSITY_RATIO = 0.3  # of the midpoint count to the endpoint count


def find_separated_k(k: int, clusterings: Mapping[int, Clustering], sample: StructureSample) -> int | None:
    """Return the largest much smaller k whose clusters are all separated by gaps, unless `k` finds a dip within one."""
    n_rows = sample.rows.shape[0]

    def is_separated(coarse_k: int) -> bool:
        n_gaps = 0
        for dip in iter_sample_dips(clusterings[coarse_k], sample):
            if dip.midpoint_count > MAX_GAP_DENSITY_RATIO * dip.endpoint_count or not dip.is_significant(n_rows, 1):
                return False
            n_gaps += 1
        return n_gaps == coarse_k - 1  # a cluster of outliers has no dip

    coarse_ks = sorted((other for other in clusterings if MIN_SEGMENTS_PER_CLUSTER * other <= k), reverse=True)
    separated_k = next(filter(is_separated, coarse_ks), None)
    if separated_k is None:
        return None
    for finer_k in {separated_k + 1, k}.intersection(clusterings):
        dips = _iter_inner_dips(clusterings[finer_k], clusterings[separated_k], sample)
        if any(dip.is_significant(n_rows, finer_k - separated_k) for dip in dips):
            return None
    return separated_k


def _iter_inner_dips(fine: Clustering, coarse: Clustering, sample: StructureSample) -> Iterator[DensityDip]:
    """Yield the dips between the neighboring clusters of `fine` that are in the same cluster of `coarse`."""
    xp = fine.backend.xp
    parents = [
        to_numpy(compute_sq_norms(coarse.centroids - fine.centroids[index, :], xp)).argmin()
        for index in range(fine.n_clusters)
    ]
    return (dip for dip in iter_sample_dips(fine, sample) if parents[dip.clusters[0]] == parents[dip.clusters[1]])
