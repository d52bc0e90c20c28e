"""The KMeans estimator."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Literal, Self

from xpmeans._backends.metric import Metric
from xpmeans._estimators.base import warn_if_clusters_empty, warn_if_not_converged
from xpmeans._estimators.flat import FlatKMeans
from xpmeans._estimators.inputs import adapt_training_input
from xpmeans._execution.missing_values import fill_masked_entries
from xpmeans._kmeans import fitting
from xpmeans._kmeans.assignment import Algorithm
from xpmeans._kmeans.fit_config import Effort, InitMethod, MetricName, NanPolicy
from xpmeans._kmeans.fixed_centers import add_fixed_centers
from xpmeans._kmeans.k_sweep import sweep_k
from xpmeans._kmeans.parameters import KMeansParameters, check_sparse_metric
from xpmeans._utils.array_api import Array
from xpmeans._utils.progress import Progress
from xpmeans._validation.parameters import check_integer


class KMeans(FlatKMeans):
    """K-means clustering with exact labels: a drop-in replacement for `sklearn.cluster.KMeans`.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"k-means++", "random"}, array of shape (n_clusters, n_features) or callable, default="k-means++"
        A callable is called as `init(X, n_clusters, random_state=...)` and returns centers. With an array,
        cluster `i` starts from `init[i]`. Otherwise clusters are sorted by descending total weight, and those
        of equal weight by their centers' coordinates.
    n_init : "auto" or int, default="auto"
        The number of runs; the one with the lowest inertia is kept. "auto" is 10 for "random" or a callable, else 1.
    max_iter : int, default=300
        The maximum number of iterations in any one Lloyd run.
    tol : float, default=1e-4
        Stop when the sum of the squared center shifts is at most `tol` times the mean variance of the features.
    verbose : int or bool, default=0
        Show a progress bar on standard error.
    random_state : int, RandomState or Generator, optional
        A given seed yields bitwise identical results for any `algorithm`, `n_threads` and `working_memory`.
    copy_x : bool, default=True
        Accepted for compatibility with scikit-learn, and ignored: `X` is never modified.
    algorithm : {"auto", "lloyd", "elkan", "hamerly", "yinyang"}, default="auto"
        Affects time and memory, not the result. "auto" chooses from the shape of `X` and `working_memory`.
    effort : {"refined", "fast", "plain", "thorough"}, default="refined"
        "plain" is seeding followed by Lloyd iterations. "refined" adds a local search to escape local minima, and
        "thorough" a much longer one. "fast" runs a few iterations on a sample, and then labels every row. With an
        array as `init`, "fast" is a warm start, and the others are "plain". No budget depends on elapsed time.
    metric : {"euclidean", "cosine", "manhattan", "minkowski"}, default="euclidean"
        With "cosine", the centers are unit vectors, a row's cost is 1 - cos, and that of a zero row is 1. With the last
        two, a row's cost is its distance to the power `p`, which each center minimizes: the median for "manhattan".
    p : float, default=2.0
        The order of "minkowski", finite and at least 1.
    nan_policy : {"raise", "omit"}, default="raise"
        With "omit", a row's cost is the sum over the features that are not NaN or masked, and a center's coordinate
        is the mean of the values present. A row without values gets the label -1. It requires dense input and the
        Euclidean metric, and supports neither size limits nor checkpoints.
    min_size, max_size : int, optional
        Limits on the number of rows in each cluster. They constrain `labels_`, but not `predict`.
    fixed_centers : array of shape (n_fixed, n_features), optional
        Clusters 0 to `n_fixed - 1` keep these centers, in the result's dtype, and may stay empty. The other clusters
        are fitted and follow them; an array or callable `init` need only give their centers.
    device : {"auto", "cpu", "cuda", "cuda:N"}, optional
        By default `XPMEANS_DEVICE` if that is set, and otherwise the device of `X`. If a requested GPU is not usable,
        the fit runs on the CPU with a `DeviceFallbackWarning`; "auto" never warns.
    working_memory : int or str, optional
        The limit on temporary memory, in bytes or as a string such as "256MB". It excludes a few values per row and a
        few copies of the centers. By default 1 GiB, or on a GPU half of the memory that is free after loading `X`.
    n_threads : int, optional
        By default, the number of cores that CPU affinity, the cgroup and `OMP_NUM_THREADS` allow.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
        Of the input's array type: float32 for float32 or float16 input, otherwise float64.
    labels_ : int32 array of shape (n_samples,)
        The nearest center of each row according to direct differences in float64; ties go to the lowest index.
    inertia_ : float
        The weighted sum of the rows' costs, which by default are their squared distances to their centers.
    n_iter_ : int
        The number of iterations of the final Lloyd run, which follows the local search.
    converged_ : bool
        Whether the `tol` test was met. "fast" often stops before that, without a warning.
    history_ : NumPy structured array of shape (`n_iter_`,)
        For each of those iterations: the "inertia" before the center update, the summed squared center "shift", and
        the number of rows that "moved" to another cluster. With "fast" they refer to the sample, and the inertia is
        extrapolated to all rows. "refined" and "thorough" may add momentum between iterations, which "shift" excludes.
    device_ : str
        The device of the fit, such as "cpu" or "cuda:0".
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        Defined only if `X` has column names that are all strings.

    Examples
    --------
    >>> from xpmeans import KMeans
    >>> model = KMeans(2, random_state=0).fit([[1, 2], [1, 4], [1, 0], [10, 2], [10, 4]])
    >>> model.cluster_centers_.tolist()
    [[1.0, 2.0], [10.0, 3.0]]
    >>> model.predict([[0, 0], [12, 3]]).tolist()
    [0, 1]
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: InitMethod | Array | Callable[..., Array] = "k-means++",
        n_init: int | Literal["auto"] = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: Algorithm = "auto",
        effort: Effort = "refined",
        metric: MetricName = "euclidean",
        p: float = 2.0,
        nan_policy: NanPolicy = "raise",
        min_size: int | None = None,
        max_size: int | None = None,
        fixed_centers: Array | None = None,
        device: str | None = None,
        working_memory: int | str | None = None,
        n_threads: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.effort = effort
        self.metric = metric
        self.p = p
        self.nan_policy = nan_policy
        self.min_size = min_size
        self.max_size = max_size
        self.fixed_centers = fixed_centers
        self.device = device
        self.working_memory = working_memory
        self.n_threads = n_threads

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, checkpoint: Any = None, **params: Any) -> Self:
        """Cluster the rows of `X`, (n_samples, n_features). Rows of zero weight are labeled, but affect no center.

        `checkpoint` is the path of a file in which the fit periodically saves its state. If the fit is interrupted, the
        same call resumes from that state and returns the same result. The file is deleted when the fit completes.
        `params` is metadata for the callbacks.
        """
        n_clusters = check_integer("n_clusters", self.n_clusters)
        parameters = self._get_parameters()
        matrix = adapt_training_input(
            fill_masked_entries(X, parameters.resolved_metric), sharded=parameters.supports_sharding
        )
        is_weighted = sample_weight is not None
        config = parameters.build_config(matrix, n_clusters, is_weighted=is_weighted)
        config = add_fixed_centers(config, self.fixed_centers, matrix.shape[1])

        def store_result(model: KMeans, result: fitting.Result) -> None:
            model._store_result(X, result, config.metric)

        with self._run_callbacks((X, y, sample_weight), params, config.n_init, store_result) as listener:
            result = fitting.fit_kmeans(matrix, config, sample_weight, checkpoint, listener)
            store_result(self, result)
        warn_if_clusters_empty(n_clusters, result.n_empty, weighted=is_weighted)
        if not listener.has_stopped_any_run:
            warn_if_not_converged(config, converged=result.converged)
        return self

    def _get_parameters(self) -> KMeansParameters:
        """Return the current, unvalidated parameters."""
        return KMeansParameters(*(getattr(self, name) for name in KMeansParameters._fields))

    def _get_metric(self) -> Metric:
        """Return the metric of the fit, or that of the parameters if `cluster_centers_` was assigned without a fit."""
        return self._metric or self._get_parameters().resolved_metric

    def _store_result(self, X: Any, result: fitting.Result, metric: Metric) -> None:
        """Set all fitted attributes."""
        self._set_fitted_centers(X, result.centers, result)
        self._metric = metric
        self.labels_ = result.labels
        self.inertia_ = result.inertia
        self.n_iter_ = result.n_iter
        self.converged_ = result.converged
        self.history_ = result.history

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.metric in ("euclidean", "cosine") and self.min_size is self.max_size is None
        if self.nan_policy == "omit":
            tags.input_tags.allow_nan = True
            tags.input_tags.sparse = False
        return tags

    def _adapt_inference_input(self, X: Any) -> Array:
        metric = self._get_metric()
        matrix = super()._adapt_inference_input(fill_masked_entries(X, metric))
        check_sparse_metric(matrix, metric, self.metric)
        return matrix


def fit_for_each_k(
    template: KMeans, X: Any, matrix: Array, ks: Sequence[int], progress: Progress, sample_weight: Any = None
) -> dict[int, KMeans]:
    """Return a fitted copy of the unfitted `template` for each of the ascending `ks`. `matrix` is `X`, validated."""
    if template.fixed_centers is not None:
        raise ValueError("fixed_centers is not supported by choose_k, whose search moves every center.")
    config = template._get_parameters().build_sweep_config(matrix, ks[-1])
    results = sweep_k(matrix, ks, config, progress, sample_weight)
    models = {k: copy(template) for k in ks}
    for k, result in zip(ks, results, strict=True):
        models[k].n_clusters = k
        models[k]._store_result(X, result, config.metric)
    if degenerate := next((result for result in results if result.n_empty), None):
        warn_if_clusters_empty(degenerate.centers.shape[0], degenerate.n_empty, weighted=sample_weight is not None)
    warn_if_not_converged(config, converged=all(result.converged for result in results))
    return models
