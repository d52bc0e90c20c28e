"""The distance matrix between two sets of rows."""

from typing import Any, Literal

from xpmeans._kmeans.inference import compute_distance_matrix
from xpmeans._utils.array_api import Array
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.dataframes import is_dataframe
from xpmeans._validation.parameters import check_metric, resolve_resources


def pairwise_distances(
    X: Any,
    Y: Any = None,
    metric: Literal[
        "euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine", "l2", "l1", "cityblock"
    ] = "euclidean",
    *,
    p: float = 2.0,
    device: str | None = None,
    working_memory: int | str | None = None,
    n_threads: int | None = None,
) -> Array:
    """Compute the distance from every row of `X` to every row of `Y`.

    The result stays accurate for nearly identical rows, and for rows far from the origin.

    Parameters
    ----------
    X : array or data frame of shape (n_samples_X, n_features)
    Y : array or data frame of shape (n_samples_Y, n_features), optional
        Defaults to `X`, in which case the diagonal is exactly zero.
    metric : {"euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine"}, default="euclidean"
        "l2", "l1" and "cityblock" are accepted as aliases. With "cosine", a zero row is at distance 1 from other rows.
    p : float, default=2.0
        The order of "minkowski", from 1 to infinity.
    device, working_memory, n_threads : optional
        See `KMeans`. The result does not count toward `working_memory`.

    Returns
    -------
    array of shape (n_samples_X, n_samples_Y)
        Has the array type of `X`. The dtype is float32 if both inputs are float32 or float16, and float64 otherwise.

    Examples
    --------
    >>> pairwise_distances([[0, 0], [3, 4]]).tolist()
    [[0.0, 5.0], [5.0, 0.0]]
    >>> pairwise_distances([[0, 0], [3, 4]], [[1, 1]], metric="manhattan").tolist()
    [[2.0], [5.0]]
    """
    validated_metric = check_metric(metric, p)
    resources = resolve_resources(device, working_memory, n_threads)
    X_matrix = adapt_matrix(X)
    Y_matrix = None if Y is None or Y is X else adapt_matrix(Y, "Y")
    if is_dataframe(X) and is_dataframe(Y) and set(X.columns) == set(Y.columns) and list(X.columns) != list(Y.columns):
        raise ValueError("Y has the same columns as X, but in a different order; pass Y[X.columns].")
    return compute_distance_matrix(X_matrix, Y_matrix, "Y", validated_metric, resources)
