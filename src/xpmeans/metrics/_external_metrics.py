"""Silhouette metrics that have no backend kernel: precomputed matrices, other named metrics, and callables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import array_api_compat as compat
import numpy as np

from xpmeans._backends.array_api.pairwise import TOLERANCE, PairwiseDistances
from xpmeans._backends.base import Backend
from xpmeans._backends.metric import EUCLIDEAN
from xpmeans._backends.scaling import compute_gemm_error
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._utils.array_api import Array, activate_array_device, to_numpy
from xpmeans._utils.parallel import split_range
from xpmeans.metrics._labeled_data import MAX_BATCH_VALUES, Clustering
from xpmeans.metrics._silhouette_terms import SilhouetteTerms, reduce_distance_sums

MetricArgument = str | Callable[..., float]

# As in scikit-learn, the input of these metrics is converted to bool. For some, SciPy would use the magnitudes.
BOOLEAN_METRICS = (
    "dice",
    "jaccard",
    "kulsinski",
    "rogerstanimoto",
    "russellrao",
    "sokalmichener",
    "sokalsneath",
    "yule",
)


def compute_precomputed_terms(clustering: Clustering) -> SilhouetteTerms:
    """Compute the silhouette terms from a distance matrix on the host. It is read by row, and may be asymmetric."""
    backend = clustering.backend
    matrix = backend.X
    if backend.n_samples != backend.n_features:
        raise ValueError(f"With metric='precomputed', X must be square, but has shape {matrix.shape}.")
    codes = clustering.codes
    sizes = clustering.float_sizes
    order = np.argsort(codes, kind="stable")
    cluster_starts = np.cumsum(clustering.sizes) - clustering.sizes
    diagonal_atol = 100 * np.finfo(matrix.dtype).eps if matrix.dtype.kind == "f" else 0
    terms = np.empty((2, backend.n_samples))

    def fill_terms(chunk: slice) -> None:
        for rows in split_range(chunk.stop, MAX_BATCH_VALUES // backend.n_samples, start=chunk.start):
            block = matrix[rows, :]
            if abs(block.diagonal(rows.start)).max() > diagonal_atol:
                raise ValueError("The precomputed distance matrix contains non-zero elements on the diagonal.")
            if block.min() < 0:
                raise ValueError("Negative values in data passed as X; metric='precomputed' requires distances >= 0.")
            if backend.scaling.exponent < 0:  # the sums could overflow
                block = block * backend.scaling.scale
            sums = np.add.reduceat(block.take(order, axis=1), cluster_starts, axis=1, dtype=np.float64)
            terms[:, rows] = reduce_distance_sums(sums.T, sizes, codes[rows], np)

    backend.executor.map_chunks(fill_terms, 1)
    return SilhouetteTerms(terms[0], terms[1], sizes[codes])


def fill_allowed_nans(X: Array, metric: MetricArgument) -> Array:
    """Replace NaN by zero if `metric` accepts missing values, so that `X` passes the finiteness check."""
    if metric != "nan_euclidean" or isinstance(X, SparseView):
        return X
    xp = compat.array_namespace(X)
    with activate_array_device(X):
        return xp.where(X == X, X, xp.zeros_like(X[:1, :1]))


class ExternalPairwiseDistances(PairwiseDistances):
    """Pairwise distances that SciPy, NumPy or a callable computes on the host."""

    def __init__(self, X: Array, metric: MetricArgument, metric_params: dict[str, Any], backend: Backend) -> None:
        if isinstance(X, SparseView):
            raise ValueError(f"metric={metric!r} does not support sparse X; use X.toarray() or another metric.")
        super().__init__(to_numpy(X), 1.0, EUCLIDEAN, backend.working_memory)
        self._metric_argument = metric
        self._distance_function = _create_distance_function(self.X, metric, metric_params)

    def _compute_block(self, rows: Array, columns: Array) -> Array:
        """Return the distances between two arrays of row indices, of shape (len(rows), len(columns))."""
        distances = self._distance_function(self.X[rows], self.X[columns])
        distances[rows[:, None] == columns] = 0
        if not np.isfinite(distances).all():
            i, j = np.argwhere(~np.isfinite(distances))[0]
            raise ValueError(
                f"metric={self._metric_argument!r} returned {distances[i, j]} for rows {rows[i]} and {columns[j]}."
            )
        return distances


def _create_distance_function(X: Array, metric: Any, metric_params: dict[str, Any]) -> Callable[[Array, Array], Array]:
    """Return a function that computes the distance matrix between two blocks of the rows of `X`."""
    from scipy.spatial.distance import cdist  # slow to import

    if metric == "haversine":
        if X.shape[1] != 2:
            raise ValueError(
                f"metric='haversine' requires 2 features, a latitude and a longitude, but X has {X.shape[1]} features."
            )

        def compute_haversine(A: Array, B: Array) -> Array:
            chord_lengths = cdist(_convert_to_cartesian(A), _convert_to_cartesian(B), **metric_params)
            return 2 * np.arcsin(np.minimum(chord_lengths / 2, 1))

        return compute_haversine
    if metric == "nan_euclidean":
        return partial(_compute_nan_euclidean, **metric_params)
    if metric in BOOLEAN_METRICS:
        return lambda A, B: cdist(A != 0, B != 0, metric, **metric_params)
    # By default, SciPy would estimate `V` and `VI` from each block separately.
    if metric == "seuclidean" and "V" not in metric_params:
        metric_params = {**metric_params, "V": X.var(axis=0, ddof=1, dtype=np.float64)}
    if metric == "mahalanobis" and "VI" not in metric_params:
        metric_params = {**metric_params, "VI": np.linalg.inv(np.atleast_2d(np.cov(X.T)))}
    return partial(cdist, metric=metric, **metric_params)


def _convert_to_cartesian(angles: Array) -> Array:
    """Convert (n_rows, 2) latitudes and longitudes in radians to (n_rows, 3) points on the unit sphere."""
    latitude, longitude = angles.T.astype(np.float64)
    return np.stack([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)], 1)


def _compute_nan_euclidean(A: Array, B: Array, missing_values: float = np.nan, squared: bool = False) -> Array:
    """Compute Euclidean distances over the features present in both rows, rescaled to the full number of features."""
    A, B = (np.where(rows == missing_values, np.nan, rows.astype(np.float64)) for rows in (A, B))
    present_A = (A == A).astype(np.float64)
    present_B = (B == B).astype(np.float64)
    origin = np.nansum(A, axis=0) / np.maximum(present_A.sum(axis=0), 1)
    centered_A = np.nan_to_num(A - origin)
    centered_B = np.nan_to_num(B - origin)
    sq_norm_sums = (centered_A * centered_A) @ present_B.T + present_A @ (centered_B * centered_B).T
    sq_dist = sq_norm_sums - 2 * centered_A @ centered_B.T
    # Recompute by subtraction the pairs for which the GEMM form has lost accuracy to cancellation.
    rows, columns = np.nonzero(sq_dist < compute_gemm_error(A.shape[1], 2**-53) / TOLERANCE * sq_norm_sums)
    for chunk in split_range(len(rows), MAX_BATCH_VALUES // A.shape[1]):
        sq_dist[rows[chunk], columns[chunk]] = np.nansum((A[rows[chunk]] - B[columns[chunk]]) ** 2, axis=1)
    sq_dist *= A.shape[1] / (present_A @ present_B.T)
    return sq_dist if squared else np.sqrt(sq_dist)
