"""Cluster validity indices: supervised ones compare two labelings, and internal ones use only the data."""

from xpmeans.metrics._dispersion import calinski_harabasz_score, davies_bouldin_score
from xpmeans.metrics._dunn import dunn_score
from xpmeans.metrics._silhouette import silhouette_samples, silhouette_score
from xpmeans.metrics._supervised import (
    PairCounts,
    adjusted_rand_score,
    fowlkes_mallows_score,
    normalized_mutual_info_score,
    pair_counts,
    pair_jaccard_score,
    rand_score,
)

__all__ = [
    "PairCounts",
    "adjusted_rand_score",
    "calinski_harabasz_score",
    "davies_bouldin_score",
    "dunn_score",
    "fowlkes_mallows_score",
    "normalized_mutual_info_score",
    "pair_counts",
    "pair_jaccard_score",
    "rand_score",
    "silhouette_samples",
    "silhouette_score",
]
