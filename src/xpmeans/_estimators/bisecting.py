"""The BisectingKMeans estimator."""

from collections.abc import Callable
from typing import Any, Literal, Self, get_args

from xpmeans._backends.metric import EUCLIDEAN, METRICS, Metric
from xpmeans._estimators.base import BaseKMeans, warn_if_clusters_empty
from xpmeans._estimators.inputs import adapt_training_input
from xpmeans._kmeans.assignment import Algorithm
from xpmeans._kmeans.bisecting import (
    BisectingConfig,
    BisectingStrategy,
    BisectingTree,
    compute_tree_inertia,
    fit_bisecting,
    predict_with_tree,
)
from xpmeans._kmeans.fit_config import InitMethod, InitSpec, KMeansConfig
from xpmeans._kmeans.fitting import Result
from xpmeans._utils.array_api import Array
from xpmeans._validation.parameters import check_choice, check_integer, check_random_state


class BisectingKMeans(BaseKMeans):
    """K-means that splits one cluster at a time: a drop-in replacement for `sklearn.cluster.BisectingKMeans`.

    A row is labeled by traversing the tree of splits, so its label need not be that of the nearest center. The split
    of a large cluster is computed on a sample of a few thousand rows, which includes its outliers.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"random", "k-means++"} or callable, default="random"
        The initialization of each split. A callable is called as `init(rows, 2, random_state=...)`.
    n_init : int, default=1
        The number of runs for each split.
    random_state, max_iter, verbose, tol, copy_x, algorithm
        As for `KMeans`, applied to each split.
    bisecting_strategy : {"biggest_inertia", "largest_cluster"}, default="biggest_inertia"
        Which cluster is split next. Clusters whose rows are all identical are skipped.
    metric : {"euclidean", "cosine"}, default="euclidean"
        As for `KMeans`.
    device, working_memory, n_threads : optional
        As for `KMeans`.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, device_, n_features_in_, feature_names_in_
        As in `KMeans`. Each center is the mean of its rows, normalized if the metric is "cosine".

    Examples
    --------
    >>> from xpmeans import BisectingKMeans
    >>> BisectingKMeans(3, random_state=0).fit([[0], [1], [2], [50], [52], [70]]).cluster_centers_.tolist()
    [[1.0], [51.0], [70.0]]
    """

    _metric = EUCLIDEAN  # the metric of the fit, which a later `set_params` does not change
    _step_task_name = "split"
    _saved_attributes = ("_tree",)
    _saved_record_types = (BisectingTree,)

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: InitMethod | Callable[..., Array] = "random",
        n_init: int = 1,
        random_state: Any = None,
        max_iter: int = 300,
        verbose: int = 0,
        tol: float = 1e-4,
        copy_x: bool = True,
        algorithm: Algorithm = "lloyd",
        bisecting_strategy: BisectingStrategy = "biggest_inertia",
        metric: Literal["euclidean", "cosine"] = "euclidean",
        device: str | None = None,
        working_memory: int | str | None = None,
        n_threads: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.random_state = random_state
        self.max_iter = max_iter
        self.verbose = verbose
        self.tol = tol
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.bisecting_strategy = bisecting_strategy
        self.metric = metric
        self.device = device
        self.working_memory = working_memory
        self.n_threads = n_threads

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Cluster the rows of `X`, (n_samples, n_features). `params` is metadata for the callbacks."""
        config = self._build_config()
        matrix = adapt_training_input(X)

        def store_result(model: BisectingKMeans, fitted: tuple[Result, BisectingTree]) -> None:
            result, tree = fitted
            model._set_fitted_centers(X, result.centers, result)
            model._tree = tree
            model._metric = config.two_means.metric
            model.labels_ = result.labels
            model.inertia_ = result.inertia

        with self._run_callbacks((X, y, sample_weight), params, 1, store_result) as listener:
            result, tree = fit_bisecting(matrix, config, sample_weight, listener)
            store_result(self, (result, tree))
        warn_if_clusters_empty(config.n_clusters, result.n_empty, weighted=sample_weight is not None)
        return self

    def predict(self, X: Any) -> Array:
        """Return the leaf that each row reaches through the nearer child of every split, (n_samples,) int32."""
        matrix = self._adapt_inference_input(X)
        return predict_with_tree(
            self._tree, matrix, self._numeric_centers, self._get_inference_resources(), self._metric
        )

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negative inertia of `X` under the labels of `predict`, so that higher is better."""
        matrix = self._adapt_inference_input(X)
        return -compute_tree_inertia(
            matrix, self._tree, self._numeric_centers, sample_weight, self._get_inference_resources(), self._metric
        )

    def _get_metric(self) -> Metric:
        return self._metric

    def _build_config(self) -> BisectingConfig:
        """Validate the parameters."""
        init = InitSpec.from_parameter(self.init)
        if init.is_array:
            raise ValueError("init must be 'random', 'k-means++' or a callable: BisectingKMeans accepts no array.")
        check_choice("bisecting_strategy", self.bisecting_strategy, get_args(BisectingStrategy))
        n_clusters = check_integer("n_clusters", self.n_clusters)
        two_means = KMeansConfig(
            n_clusters=2,
            init=init,
            resources=self._get_resources(),
            rng=check_random_state(self.random_state),
            n_init=init.resolve_n_init(self.n_init, n_auto=1, estimator_name=type(self).__name__),
            max_iter=self.max_iter,
            tol=self.tol,
            algorithm=self.algorithm,
            metric=METRICS[check_choice("metric", self.metric, ("euclidean", "cosine"))],
            verbose=bool(self.verbose),
        )
        return BisectingConfig(n_clusters, self.bisecting_strategy, two_means)
