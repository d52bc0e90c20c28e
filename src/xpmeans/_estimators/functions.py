"""The functions `k_means` and `kmeans_plusplus`, with scikit-learn's signatures."""

from typing import Any

from xpmeans._estimators.inputs import adapt_training_input
from xpmeans._estimators.kmeans import KMeans
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.initialization.kmeans_plusplus import select_plusplus_rows
from xpmeans._utils.array_api import Array
from xpmeans._validation.arrays import check_enough_rows
from xpmeans._validation.parameters import check_integer, check_random_state, resolve_resources


def k_means(
    X: Any, n_clusters: int, *, sample_weight: Any = None, return_n_iter: bool = False, **options: Any
) -> tuple[Array, Array, float] | tuple[Array, Array, float, int]:
    """Fit `KMeans(n_clusters, **options)` and return its results.

    Parameters
    ----------
    X : array of shape (n_samples, n_features)
    n_clusters : int
    sample_weight : array of shape (n_samples,), optional
    return_n_iter : bool, default=False
    **options
        Any parameter of `KMeans`.

    Returns
    -------
    centers : array of shape (n_clusters, n_features)
    labels : array of shape (n_samples,)
    inertia : float
    n_iter : int
        Returned only if `return_n_iter` is True.

    Examples
    --------
    >>> from xpmeans import k_means
    >>> centers, labels, inertia = k_means([[0], [2], [4], [50]], 2, random_state=0)
    >>> centers.tolist(), labels.tolist(), inertia
    ([[2.0], [50.0]], [0, 0, 0, 1], 8.0)
    """
    model = KMeans(n_clusters, **options).fit(X, sample_weight=sample_weight)
    results = model.cluster_centers_, model.labels_, model.inertia_
    return (*results, model.n_iter_) if return_n_iter else results


def kmeans_plusplus(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    x_squared_norms: Any = None,
    random_state: Any = None,
    n_local_trials: int | None = None,
    device: str | None = None,
    working_memory: int | str | None = None,
    n_threads: int | None = None,
) -> tuple[Array, Array]:
    """Select rows of `X` as initial centers with greedy k-means++.

    Parameters
    ----------
    X : array of shape (n_samples, n_features)
    n_clusters : int
        If `X` has fewer distinct rows, centers are repeated.
    sample_weight : array of shape (n_samples,), optional
        Rows of zero weight are never selected.
    x_squared_norms : array of shape (n_samples,), optional
        Accepted for compatibility with scikit-learn, and ignored: uncentered norms lose precision.
    random_state : int, RandomState or Generator, optional
    n_local_trials : int, optional
        The number of candidates per center; by default 2 + log(n_clusters). 1 gives the original algorithm.
    device, working_memory, n_threads
        As for `KMeans`.

    Returns
    -------
    centers : array of shape (n_clusters, n_features)
    indices : array of shape (n_clusters,)
        The row indices of the centers in `X`.

    Examples
    --------
    >>> from xpmeans import kmeans_plusplus
    >>> centers, indices = kmeans_plusplus([[0], [0], [0], [50]], 2, random_state=0)
    >>> sorted(centers.tolist())
    [[0.0], [50.0]]
    """
    X = adapt_training_input(X)
    if x_squared_norms is not None and len(x_squared_norms) != X.shape[0]:
        raise ValueError(
            f"The length of x_squared_norms {len(x_squared_norms)} "
            f"should be equal to the length of n_samples, {X.shape[0]}."
        )
    n_clusters = check_integer("n_clusters", n_clusters)
    rng = check_random_state(random_state)
    n_local_trials = None if n_local_trials is None else check_integer("n_local_trials", n_local_trials)
    resources = resolve_resources(device, working_memory, n_threads)
    check_enough_rows(X, n_clusters)

    def select_centers(dataset: Dataset) -> tuple[Array, Array]:
        backend = dataset.build_backend()
        indices = select_plusplus_rows(backend, n_clusters, rng, n_local_trials)
        centers = dataset.unscale_centers(backend.get_scaled_rows(backend.all_rows, indices))
        return dataset.to_input_namespace(centers), dataset.to_input_namespace(indices)

    return run_task(select_centers, X, sample_weight, n_clusters, resources, rng)
