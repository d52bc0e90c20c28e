"""The silhouette coefficient (Rousseeuw, J. Comput. Appl. Math. 1987)."""

from collections.abc import Callable
from typing import Any

import array_api_compat as compat
import numpy as np

from xpmeans._backends.matrix_views import take_rows
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._encoding.labels import encode_row_labels
from xpmeans._utils.array_api import Array, activate_array_device, to_numpy
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.arrays import compute_finite_max_abs
from xpmeans._validation.parameters import METRIC_ALIASES, METRIC_NAMES, check_integer, check_metric, check_random_state
from xpmeans.metrics._external_metrics import (
    ExternalPairwiseDistances,
    MetricArgument,
    compute_precomputed_terms,
    fill_allowed_nans,
)
from xpmeans.metrics._labeled_data import Clustering, evaluate_index
from xpmeans.metrics._silhouette_terms import SilhouetteEvaluator, compute_silhouette_terms


def silhouette_samples(
    X: Any,
    labels: Any,
    *,
    metric: MetricArgument = "euclidean",
    device: str | None = None,
    working_memory: int | str | None = None,
    n_threads: int | None = None,
    **kwds: Any,
) -> Array:
    """Compute the silhouette coefficient of each row, (b - a) / max(a, b).

    `a` is the row's mean distance to the other rows of its cluster, and `b` is its smallest mean distance to another
    cluster. The coefficient ranges from -1 to 1, and higher is better. It is 0 in a singleton cluster. Time is
    quadratic in `n_samples`, and memory is linear.

    Parameters
    ----------
    X : array or data frame of shape (n_samples, n_features)
    labels : sequence of shape (n_samples,)
        Hashable labels, with 2 to n_samples - 1 distinct values. -1 is an ordinary label.
    metric : str or callable, default="euclidean"
        Any metric of `pairwise_distances`. The following always run on the CPU: "precomputed", if `X` is a distance
        matrix; "haversine", for latitudes and longitudes in radians; "nan_euclidean", which allows NaN in `X`; any
        other metric of `scipy.spatial.distance.cdist`; and a function of two rows.
    device, working_memory, n_threads : optional
        See `KMeans`.
    **kwds
        Parameters of the metric, such as `p` for "minkowski".

    Returns
    -------
    array of shape (n_samples,)
        Has the array type of `X`. The dtype is float32 for float32 or float16 input, and float64 otherwise.

    Examples
    --------
    >>> silhouette_samples([[0], [2], [10], [30]], ["a", "a", "a", "b"]).round(2).tolist()
    [0.8, 0.82, 0.55, 0.0]
    """
    return _evaluate_silhouettes(_convert_to_output, X, labels, None, metric, device, working_memory, n_threads, **kwds)


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: MetricArgument = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    device: str | None = None,
    working_memory: int | str | None = None,
    n_threads: int | None = None,
    **kwds: Any,
) -> float:
    """Compute the mean silhouette coefficient, which ranges from -1 to 1. Higher is better.

    See `silhouette_samples` for the other parameters.

    Parameters
    ----------
    sample_size : int, optional
        Compute the score on a random subset of this many rows. By default, all rows are used.
    random_state : int, RandomState or Generator, optional
        Selects the subset. A seed selects the same rows as in scikit-learn.

    Examples
    --------
    >>> round(silhouette_score([[0], [2], [10], [12]], [0, 0, 1, 1]), 3)
    0.798
    """
    if sample_size is not None:
        X = adapt_matrix(X)
        row_indices = check_random_state(random_state).permutation(X.shape[0])[
            : check_integer("sample_size", sample_size)
        ]
        X, labels = _take_subsample(X, encode_row_labels(labels, X.shape[0]).codes, np.sort(row_indices), metric)
    return _evaluate_silhouettes(_compute_mean, X, labels, None, metric, device, working_memory, n_threads, **kwds)


def compute_row_silhouettes(X: Any, labels: Any, row_indices: Array, **options: Any) -> Array:
    """Return `silhouette_samples(X, labels, **options)[row_indices]`, and compute distances only from those rows.

    `row_indices` is a NumPy integer array.
    """
    return _evaluate_silhouettes(_convert_to_output, X, labels, row_indices, **options)


def _evaluate_silhouettes[T](
    postprocess: Callable[[Clustering, Array], T],
    X: Any,
    labels: Any,
    row_indices: Array | None,
    /,
    metric: MetricArgument = "euclidean",
    device: str | None = None,
    working_memory: int | str | None = None,
    n_threads: int | None = None,
    n_jobs: int | None = None,  # scikit-learn accepts it, and forwards it to `pairwise_distances`
    **metric_params: Any,
) -> T:
    """Validate the arguments, and apply `postprocess` to the silhouettes of `row_indices` (None for all rows)."""
    if n_threads is None and n_jobs is not None and n_jobs > 0:
        n_threads = n_jobs
    backend_metric = None
    if isinstance(metric, str) and metric in (*METRIC_NAMES, *METRIC_ALIASES):
        if unknown_params := metric_params.keys() - {"p", "w"}:
            raise TypeError(f"The silhouette with metric={metric!r} takes no argument {min(unknown_params)!r}.")
        backend_metric = check_metric(metric, metric_params.get("p", 2.0))
        if "w" in metric_params:  # only SciPy supports feature weights
            backend_metric = None
            metric = METRIC_ALIASES.get(metric, metric).replace("manhattan", "cityblock")

    X = adapt_matrix(X)

    def compute_silhouettes(clustering: Clustering) -> Array:
        backend = clustering.backend
        if metric == "precomputed":
            silhouettes = compute_precomputed_terms(clustering).compute_silhouettes(np)
            return silhouettes if row_indices is None else silhouettes[row_indices]
        if backend_metric:
            pairwise = clustering.create_pairwise(backend_metric)
        else:
            pairwise = ExternalPairwiseDistances(X, metric, metric_params, backend)
        if row_indices is None:
            return compute_silhouette_terms(clustering, pairwise).compute_silhouettes(backend.xp)
        return SilhouetteEvaluator([clustering], pairwise).compute_silhouettes(backend.to_device_indices(row_indices))[
            0, :
        ]

    return evaluate_index(
        lambda clustering: postprocess(clustering, compute_silhouettes(clustering)),
        fill_allowed_nans(X, metric),
        labels,
        device if backend_metric else "cpu",
        working_memory,
        n_threads,
        is_quadratic=True,
    )


def _take_subsample(X: Array, codes: Array, row_indices: Array, metric: MetricArgument) -> tuple[Array, Array]:
    """Return `X` and `codes` at `row_indices`. A precomputed distance matrix is indexed along both axes."""

    def select_rows(matrix: Array) -> Array:
        if isinstance(matrix, SparseView):
            return matrix.to_host().select_rows(row_indices)
        with activate_array_device(matrix):
            device_indices = compat.array_namespace(matrix).asarray(row_indices, device=compat.device(matrix))
            return take_rows(matrix, slice(0, matrix.shape[0]), device_indices)

    # Validate all of X, so that an error does not depend on the sample, and reports the caller's row index.
    with activate_array_device(X):
        compute_finite_max_abs(fill_allowed_nans(X, metric), "X")
    if metric == "precomputed" and X.shape[0] == X.shape[1]:
        distances = X.to_host().matrix if isinstance(X, SparseView) else to_numpy(X)
        return distances[np.ix_(row_indices, row_indices)], select_rows(codes[:, None])
    return select_rows(X), select_rows(codes[:, None])


def _compute_mean(clustering: Clustering, silhouettes: Array) -> float:
    return float(clustering.backend.xp.mean(silhouettes))


def _convert_to_output(clustering: Clustering, silhouettes: Array) -> Array:
    """Convert `silhouettes` to the result dtype and to the array type of the input."""
    return clustering.dataset.to_input_namespace(
        clustering.backend.xp.astype(silhouettes, clustering.dataset.result_dtype)
    )
