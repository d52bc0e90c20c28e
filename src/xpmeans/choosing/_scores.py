"""Compute the validity indices for every k of a sweep."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._encoding.labels import encode_labels
from xpmeans._execution.dataset import Dataset, get_backend_weights
from xpmeans._kmeans.initialization import sampling
from xpmeans._utils.array_api import Array, move_array, to_numpy
from xpmeans._utils.parallel import split_range
from xpmeans._utils.progress import Progress
from xpmeans._validation.parameters import RandomGenerator
from xpmeans.metrics._dispersion import compute_calinski_harabasz, compute_davies_bouldin
from xpmeans.metrics._labeled_data import Clustering
from xpmeans.metrics._silhouette_terms import SilhouetteEvaluator

MAX_ROWS_FOR_EXACT_SILHOUETTE = 10_000
SILHOUETTE_TOLERANCE = 0.01  # absolute error of an estimated silhouette score
N_STANDARD_ERRORS = 4  # sampling continues until this many standard errors are within the tolerance
MIN_SAMPLE_SIZE = 2048  # a smaller sample could miss a rare group of rows that shifts the mean by the tolerance
INDEX_NAMES = "silhouette", "calinski_harabasz", "davies_bouldin"


class SweepScores(NamedTuple):
    """The scores of each k for which the validity indices are defined."""

    indices: dict[str, dict[int, float]]  # by index name, then by k
    unexplained_variance: dict[int, float]  # within-cluster fraction of the total variance
    cluster_sizes: dict[int, Array]
    silhouette_sample_size: int | None  # None if the silhouette scores are exact


def build_valid_clusterings(
    dataset: Dataset, models: Mapping[int, Any], sample_labels: Mapping[int, Array] | None, *, is_weighted: bool
) -> dict[int, Clustering]:
    """Return the clusterings for which the indices are defined: k non-empty clusters, with 1 < k < n_samples.

    If `dataset` is a sample, pass its `sample_labels`. It may then lack some small clusters.
    """
    backend = dataset.build_backend()

    def build_clustering(k: int) -> Clustering:
        if backend.shards.is_remote:  # recompute the labels on the shards, to avoid transferring them
            centers = dataset.scale_centers(move_array(models[k].cluster_centers_, backend.xp, backend.device))
            return Clustering.from_centers(dataset, backend, centers)
        labels = sample_labels[k] if sample_labels else models[k].labels_
        return Clustering.from_labels(dataset, backend, encode_labels(move_array(labels, backend.xp, backend.device)))

    def is_valid(k: int, clustering: Clustering) -> bool:
        n_expected = clustering.n_clusters if sample_labels else k
        return 1 < int(np.count_nonzero(clustering.sizes)) == n_expected and k < clustering.n_observations

    clusterings = {k: build_clustering(k).apply_weights() if is_weighted else build_clustering(k) for k in models}
    return {k: clustering for k, clustering in clusterings.items() if is_valid(k, clustering)}


def score_clusterings(clusterings: Mapping[int, Clustering], rng: RandomGenerator, progress: Progress) -> SweepScores:
    """Compute every index in `INDEX_NAMES` for each clustering."""
    indices = {name: dict[int, float]() for name in INDEX_NAMES}
    unexplained_variance = {}
    progress.start_stage("Scoring", len(clusterings), "k")
    for k, clustering in clusterings.items():
        dof_ratio = (clustering.n_clusters - 1) / (clustering.n_observations - clustering.n_clusters)
        variance_ratio = compute_calinski_harabasz(clustering)
        indices["calinski_harabasz"][k] = variance_ratio
        indices["davies_bouldin"][k] = compute_davies_bouldin(clustering)
        has_variance = clustering.within_dispersion > 0
        unexplained_variance[k] = 1 / (1 + variance_ratio * dof_ratio) if has_variance else 0.0
        progress.advance()
    progress.finish_stage()
    cluster_sizes = {k: clustering.sizes for k, clustering in clusterings.items()}
    if not clusterings:
        return SweepScores(indices, unexplained_variance, cluster_sizes, None)
    silhouettes, sample_size = _estimate_silhouette_scores(list(clusterings.values()), rng, progress)
    indices["silhouette"] = dict(zip(clusterings, silhouettes.tolist(), strict=True))
    return SweepScores(indices, unexplained_variance, cluster_sizes, sample_size)


def _estimate_silhouette_scores(
    clusterings: Sequence[Clustering], rng: RandomGenerator, progress: Progress
) -> tuple[Array, int | None]:
    """Return the silhouette score of each clustering, and the sample size, which is None if the scores are exact.

    Each sampled row is compared with all rows, so the estimates are unbiased. Rows are sampled until every estimate
    is within `SILHOUETTE_TOLERANCE`.
    """
    dataset = clusterings[0].dataset
    backend = clusterings[0].backend
    pairwise = None if backend.shards.is_remote else clusterings[0].create_pairwise(dataset.metric)
    evaluator = SilhouetteEvaluator(clusterings, pairwise)
    xp = backend.xp
    n_samples = backend.n_samples
    if backend.shards.is_remote:
        batch_size = MAX_ROWS_FOR_EXACT_SILHOUETTE
    elif n_samples < 2**18 or dataset.compute_device.gpu is not None:
        batch_size = MIN_SAMPLE_SIZE
    else:  # each row is slow, so update the progress bar more often
        batch_size = MIN_SAMPLE_SIZE // 8

    def sum_moments(row_indices: Array, *, use_weights: bool = False) -> Array:
        """Return the sums of the rows' silhouettes and of their squares, of shape (2, n_clusterings)."""
        sums = np.zeros((2, len(clusterings)))
        progress.start_stage("Silhouettes", len(row_indices), "row")
        for batch in split_range(len(row_indices), batch_size):
            batch_indices = backend.to_device_indices(row_indices[batch])
            silhouettes = evaluator.compute_silhouettes(batch_indices)
            moments = xp.stack([silhouettes, silhouettes * silhouettes])
            sums += to_numpy(
                xp.sum(moments * evaluator.take_weights(batch_indices) if use_weights else moments, axis=2)
            )
            progress.advance(batch.stop - batch.start)
        progress.finish_stage()
        return sums

    moment_sums = np.zeros((2, len(clusterings)))
    sample_size = 0
    target_size = MIN_SAMPLE_SIZE
    while n_samples > max(MAX_ROWS_FOR_EXACT_SILHOUETTE, target_size):
        moment_sums += sum_moments(draw_row_indices(clusterings[0], np.sort(rng.random(target_size - sample_size))))
        sample_size = target_size
        means, mean_squares = moment_sums / sample_size
        required_size = (mean_squares - means**2).max() * (N_STANDARD_ERRORS / SILHOUETTE_TOLERANCE) ** 2
        if required_size <= sample_size:
            return means, sample_size
        target_size = math.ceil(1.05 * required_size)
    total_weight = float(xp.sum(clusterings[0].float_sizes))
    return sum_moments(np.arange(n_samples), use_weights=clusterings[0].is_weighted)[0] / total_weight, None


def draw_row_indices(clustering: Clustering, quantiles: Array) -> Array:
    """Return the NumPy indices of the rows at the ascending `quantiles` of the weights, or of the row count."""
    backend = clustering.backend
    if not clustering.is_weighted:
        return sampling.convert_to_indices(quantiles, backend.n_samples)
    total_weight = float(backend.xp.sum(clustering.float_sizes))
    return to_numpy(sampling.sample_chunkwise(backend, quantiles, _quantize_chunk_weights, total_weight)[0])


def _quantize_chunk_weights(backend: Backend, chunk: slice, total_weight: float) -> Array:
    return sampling.quantize_weights(backend, get_backend_weights(backend)[chunk], total_weight)
