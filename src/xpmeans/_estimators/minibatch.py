"""The MiniBatchKMeans estimator."""

import math
from collections.abc import Callable
from copy import deepcopy
from numbers import Real
from typing import Any, Literal, Self, get_args

import numpy as np

from xpmeans._backends.metric import METRICS, Metric
from xpmeans._estimators.base import warn_if_clusters_empty
from xpmeans._estimators.flat import FlatKMeans
from xpmeans._estimators.inputs import adapt_training_input
from xpmeans._kmeans.fit_config import InitMethod, InitSpec
from xpmeans._kmeans.fitting import Result
from xpmeans._kmeans.minibatch import fit_minibatch, partial_fit_minibatch
from xpmeans._kmeans.minibatch_config import MiniBatchConfig, MiniBatchState
from xpmeans._utils.array_api import Array
from xpmeans._validation.parameters import (
    RandomGenerator,
    Resources,
    check_choice,
    check_integer,
    check_random_state,
    check_tol,
)
from xpmeans.exceptions import warn

MiniBatchMetric = Literal["euclidean", "cosine"]


class MiniBatchKMeans(FlatKMeans):
    """K-means on random or streamed batches: a drop-in replacement for `sklearn.cluster.MiniBatchKMeans`.

    For data that fits in memory, `KMeans(effort="fast")` is usually faster and reaches a lower inertia. Shards,
    array stores and Dask arrays are streamed, and `labels_` is then a NumPy array.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"k-means++", "random"}, array of shape (n_clusters, n_features) or callable, default="k-means++"
    max_iter : int, default=100
        The maximum number of epochs, each with as many rows as `X`.
    batch_size : int, default=1024
    verbose : int or bool, default=0
    compute_labels : bool, default=True
        Whether to set `labels_`. If False, `partial_fit` saves a pass, and its `inertia_` is from before the step.
    random_state : int, RandomState or Generator, optional
    tol : float, default=0.0
        If positive, stop when a step's summed squared center shift is at most `tol` times the mean feature variance.
    max_no_improvement : int or None, default=10
        Stop after this many consecutive batches that do not significantly lower the smoothed inertia.
    init_size : int, optional
        The number of rows sampled for initialization; by default 3 * batch_size, or 16 to 32 per cluster if larger.
    n_init : "auto" or int, default="auto"
        The number of initializations to choose from. "auto" is 3 for "random" or a callable, otherwise 1.
    reassignment_ratio : float, default=0.01
        A center whose count is below this fraction of the largest count is reassigned to a random row,
        unless it is so far from the other centers that its removal would cost more than a reassignment gains.
    metric : {"euclidean", "cosine"}, default="euclidean"
        As for `KMeans`.
    device, working_memory, n_threads : optional
        As for `KMeans`.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, device_, n_features_in_, feature_names_in_
        As in `KMeans`. After `partial_fit`, the labels and the inertia refer to the last batch.
    n_steps_ : int
        The number of batches processed.
    n_iter_ : int
        The number of epochs that `fit` started.
    converged_ : bool
        False if `fit` stopped at `max_iter`.

    Examples
    --------
    >>> from xpmeans import MiniBatchKMeans
    >>> model = MiniBatchKMeans(2, init=[[0], [10]])
    >>> model.partial_fit([[1], [11]]).partial_fit([[3]]).cluster_centers_.tolist()
    [[2.0], [11.0]]
    """

    # `from_centers` sets neither, and `partial_fit` then starts from its centers as it would from an array `init`.
    _state: MiniBatchState | None = None
    _rng: RandomGenerator | None = None
    _step_task_name = "batch"
    _saved_attributes = "_state", "_rng"
    _saved_record_types = (MiniBatchState,)

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: InitMethod | Array | Callable[..., Array] = "k-means++",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | Literal["auto"] = "auto",
        reassignment_ratio: float = 0.01,
        metric: MiniBatchMetric = "euclidean",
        device: str | None = None,
        working_memory: int | str | None = None,
        n_threads: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio
        self.metric = metric
        self.device = device
        self.working_memory = working_memory
        self.n_threads = n_threads

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Cluster the rows of `X`, (n_samples, n_features), discarding any previous state.

        `params` is metadata for the callbacks.
        """
        matrix = adapt_training_input(X, sharded=True)
        rng = check_random_state(self.random_state)
        config = self._build_config(matrix.shape[1], self._check_metric(), self._get_resources(), rng)

        def store_result(model: MiniBatchKMeans, fitted: tuple[Result, MiniBatchState]) -> None:
            result, state = fitted
            model._set_fitted_centers(X, result.centers, result)
            # A callback may call `partial_fit` on its copy, which must not advance this fit's generator.
            model._store_result(result, state, config if model is self else config._replace(rng=deepcopy(rng)))
            model.n_iter_ = math.ceil(state.n_steps * min(1, config.batch_size / matrix.shape[0]))
            model.converged_ = result.converged

        with self._run_callbacks((X, y, sample_weight), params, 1, store_result) as listener:
            result, state = fit_minibatch(matrix, config, sample_weight, listener)
            store_result(self, (result, state))
        warn_if_clusters_empty(config.n_clusters, result.n_empty, weighted=sample_weight is not None)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Update the centers with the batch `X`. Only the first batch needs at least `n_clusters` rows."""
        is_first_batch = not hasattr(self, "cluster_centers_")
        if is_first_batch:
            matrix = adapt_training_input(X, sharded=True)
            centers = state = None
            rng = check_random_state(self.random_state)
        else:
            matrix = self._adapt_inference_input(X)
            centers = self.cluster_centers_
            state = self._state or MiniBatchState(np.zeros(centers.shape[0]))
            rng = self._rng or check_random_state(self.random_state)
        config = self._build_config(matrix.shape[1], self._get_metric(), self._get_inference_resources(), rng)
        with self._run_callbacks((X, y, sample_weight), params, 0, method="partial_fit"):
            result, state = partial_fit_minibatch(matrix, config, sample_weight, centers, state)
            if is_first_batch:
                self._set_fitted_centers(X, result.centers, result)
            self._store_result(result, state, config)
        return self

    def _check_metric(self) -> Metric:
        """Return the metric that the parameter `metric` specifies."""
        return METRICS[check_choice("metric", self.metric, get_args(MiniBatchMetric))]

    def _get_metric(self) -> Metric:
        return self._metric or self._check_metric()

    def _store_result(self, result: Result, state: MiniBatchState, config: MiniBatchConfig) -> None:
        """Set the fitted attributes that change with every call of `fit` or `partial_fit`."""
        self.cluster_centers_ = result.centers
        self.inertia_ = result.inertia
        self.n_steps_ = state.n_steps
        self._metric = config.metric
        self._state = state
        self._rng = None if self.random_state is None else config.rng  # NumPy's global RNG must not be pickled
        self.__dict__.pop("labels_", None)
        if self.compute_labels:
            self.labels_ = result.labels

    def _build_config(
        self, n_features: int, metric: Metric, resources: Resources, rng: RandomGenerator
    ) -> MiniBatchConfig:
        """Validate the parameters, and resolve the defaults that depend on `n_features`."""
        k = check_integer("n_clusters", self.n_clusters)
        batch_size = check_integer("batch_size", self.batch_size)
        if self.init_size is None:
            init_size = max(3 * batch_size, min(32 * k, max(2**28 // (k * n_features), 16 * k)))
        elif (init_size := check_integer("init_size", self.init_size)) < k:
            message = f"init_size={init_size} should be larger than n_clusters={k}, so it is set to {3 * k}."
            warn(message, RuntimeWarning)
            init_size = 3 * k
        ratio: Any = self.reassignment_ratio
        if not isinstance(ratio, Real) or not 0 <= float(ratio) < math.inf:
            raise ValueError(f"reassignment_ratio must be a finite number of at least 0, not {ratio!r}.")
        max_no_improvement = self.max_no_improvement
        if max_no_improvement is not None:
            max_no_improvement = check_integer("max_no_improvement", max_no_improvement, minimum=0)
        init = InitSpec.from_parameter(self.init)
        return MiniBatchConfig(
            n_clusters=k,
            init=init,
            batch_size=batch_size,
            init_size=init_size,
            n_init=init.resolve_n_init(self.n_init, n_auto=3, estimator_name=type(self).__name__),
            max_iter=check_integer("max_iter", self.max_iter),
            tol=check_tol(self.tol),
            max_no_improvement=max_no_improvement,
            reassignment_ratio=float(ratio),
            metric=metric,
            compute_labels=bool(self.compute_labels),
            verbose=bool(self.verbose),
            resources=resources,
            rng=rng,
        )
