"""The few axes, if there are any, that hold most of the variance of the centers."""

import numpy as np

from xpmeans._backends.cpu.assignment.tile_quantization import MAX_AXES, pad_feature_count
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._utils.array_api import Array

MIN_CLUSTERS = 32  # with fewer, splitting off the coordinates takes longer than the reranking that it saves
MAX_FEATURES = 2**14  # keeps `compute_axes_error` far below `MAX_RELATIVE_ERROR`
MAX_EFFECTIVE_RANK = 4
# The sample of the centers is so small that BLAS and LAPACK start no threads.
N_SAMPLED_CENTERS = 24
N_SAMPLED_FEATURES = 127


def find_dominant_axes(centers: Array, transform: ApproxTransform) -> Array:
    """Return float32 unit vectors (n_axes, padded n_features) near the principal axes, or none if none dominates.

    `transform` is that of `centers`. Any unit vectors give correct results; the choice affects only the speed.
    """
    n_clusters, n_features = centers.shape
    axes = np.zeros((MAX_AXES, pad_feature_count(n_features)), np.float32)
    if n_clusters < MIN_CLUSTERS or n_features > MAX_FEATURES:
        return axes[:0]
    sample = centers[:: n_clusters // N_SAMPLED_CENTERS][:N_SAMPLED_CENTERS]
    columns = slice(0, n_features, 1 + n_features // (N_SAMPLED_FEATURES + 1))
    points = sample[:, columns] * transform.scale + transform.shift[columns]
    gram = points @ points.T
    if not gram.trace() ** 2 < MAX_EFFECTIVE_RANK * np.vdot(gram, gram):
        return axes[:0]
    weights = np.linalg.eigh(gram)[1][:, : -MAX_AXES - 1 : -1]
    directions = np.einsum("ia,ij->aj", weights, sample * transform.scale + transform.shift[:n_features])
    norms = np.linalg.norm(directions, axis=1)
    n_axes = np.count_nonzero(np.minimum.accumulate(norms) > 1e-6 * norms[0])  # the sample's rank may be lower
    axes[:n_axes, :n_features] = directions[:n_axes] / norms[:n_axes, None]
    return axes[:n_axes]
