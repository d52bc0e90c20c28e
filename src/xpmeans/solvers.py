"""K-means from given centers, on any Array API namespace and without scikit-learn.

`lloyd`, `elkan`, `hamerly` and `yinyang` share one loop and return identical results. Only the pruning differs.
"""

from typing import Any, Protocol

from xpmeans._backends.device import get_array_device
from xpmeans._backends.sharded import ShardedMatrix
from xpmeans._kmeans.assignment import Algorithm
from xpmeans._kmeans.fit_config import InitSpec, KMeansConfig
from xpmeans._kmeans.fitting import Result, fit_kmeans
from xpmeans._utils.array_api import Array, Namespace, move_array
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.arrays import check_matrix
from xpmeans._validation.parameters import check_resources

__all__ = ["Result", "elkan", "hamerly", "lloyd", "yinyang"]

_DOCSTRING_TEMPLATE = """{summary}

    Parameters
    ----------
    X : array of shape (n_samples, n_features)
        Never modified. The fit runs on its device.
    centers : array of shape (n_clusters, n_features)
        The initial centers. Cluster `i` starts from `centers[i]`.
    xp : Array API namespace, optional
        The namespace to compute in. By default, that of `X`.
    sample_weight : array of shape (n_samples,), optional
    max_iter : int, default=300
    tol : float, default=1e-4
        Stop when the sum of the squared center shifts is at most `tol` times the mean variance of the features.
    working_memory : int or str, optional
        The limit on temporary memory, as for `KMeans`.
    n_threads : int, optional
        For the CPU kernels. By default, the number of cores available to this process.

    Returns
    -------
    Result
        Its `centers` and `labels` are arrays of `xp`.

    Examples
    --------
    >>> import numpy as np
    >>> from xpmeans import solvers
    >>> X = np.array([[0.0], [1.0], [10.0], [11.0]])
    >>> solvers.{name}(X, X[:2]).centers.tolist()
    [[0.5], [10.5]]
    """


class Solver(Protocol):
    """The signature of `lloyd`, `elkan`, `hamerly` and `yinyang`."""

    def __call__(
        self,
        X: Array,
        centers: Array,
        *,
        xp: Namespace | None = None,
        sample_weight: Any = None,
        max_iter: int = 300,
        tol: float = 1e-4,
        working_memory: int | str | None = None,
        n_threads: int | None = None,
    ) -> Result: ...


def _create_solver(algorithm: Algorithm, summary: str) -> Solver:
    """Return the public function for `algorithm`, whose docstring begins with `summary`."""

    def solve(
        X: Array,
        centers: Array,
        *,
        xp: Namespace | None = None,
        sample_weight: Any = None,
        max_iter: int = 300,
        tol: float = 1e-4,
        working_memory: int | str | None = None,
        n_threads: int | None = None,
    ) -> Result:
        X = adapt_matrix(X, sharded=True)
        centers = check_matrix(centers, "centers")
        if xp is not None and not isinstance(X, ShardedMatrix):
            target = get_array_device(xp.empty(0))
            if target.xp is not get_array_device(X).xp:
                X = move_array(X, target.xp, target.device)
        config = KMeansConfig(
            n_clusters=centers.shape[0],
            init=InitSpec("array", centers),
            resources=check_resources(None, working_memory, n_threads),
            max_iter=max_iter,
            tol=tol,
            algorithm=algorithm,
        )
        return fit_kmeans(X, config, sample_weight)

    solve.__name__ = solve.__qualname__ = algorithm
    solve.__doc__ = _DOCSTRING_TEMPLATE.format(name=algorithm, summary=summary)
    return solve


lloyd = _create_solver("lloyd", "K-means that computes the distance from every row to every center in each iteration.")
elkan = _create_solver("elkan", "K-means that prunes distances with a lower bound per row and center.")
hamerly = _create_solver("hamerly", "K-means that prunes rows with one upper and one lower bound per row.")
yinyang = _create_solver("yinyang", "K-means that prunes distances with a lower bound per row and group of centers.")
