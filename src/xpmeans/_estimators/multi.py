"""The MultiKMeans estimator."""

from typing import Any, Literal, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from xpmeans._backends.matrix_views import get_namespace_and_device
from xpmeans._backends.metric import METRICS
from xpmeans._estimators.inputs import check_feature_names, check_features_match, record_features
from xpmeans._estimators.multi_inputs import MultiInput, adapt_multi_input, check_initial_centers, find_group_indices
from xpmeans._estimators.persistence import SaveableEstimator
from xpmeans._kmeans.fit_config import Effort, InitMethod, InitSpec, KMeansConfig
from xpmeans._kmeans.multi_fit import MultiResult, fit_problems, predict_problems
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.parameters import check_choice, check_integer, check_random_state, resolve_resources
from xpmeans.exceptions import warn


class MultiKMeans(SaveableEstimator):
    """K-means on many independent problems in one call, with exact labels.

    The problems are the matrices of a 3D array, or the groups of a matrix's rows. Each has its own scaling and its own
    stopping test, and its result does not depend on the values in the others.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters in each problem.
    init : {"k-means++", "random"} or array of shape (n_problems, n_clusters, n_features), default="k-means++"
        With an array, cluster `i` of problem `p` starts from `init[p, i]`; a center of NaN, as in `cluster_centers_`,
        starts as an empty cluster. Otherwise each problem's clusters are sorted by descending total weight.
    n_init, max_iter, tol, random_state
        As for `KMeans`, applied to each problem.
    effort : {"refined", "fast", "plain", "thorough"}, default="refined"
        As for `KMeans`. With one feature and the Euclidean metric, "refined" and "thorough" return the global optimum.
        With an array as `init`, "fast" runs a few accelerated iterations, and the others run Lloyd's algorithm.
    metric : {"euclidean", "cosine"}, default="euclidean"
    device, working_memory, n_threads : optional
        As for `KMeans`.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_problems, n_clusters, n_features)
        NaN for the clusters that a problem does not use, because it has too few distinct rows.
    labels_ : int32 array of shape `X.shape[:-1]`
        The exact nearest center of each row, within its problem.
    inertia_, n_iter_, converged_ : arrays of shape (n_problems,)
        As in `KMeans`, for each problem.
    n_clusters_ : array of shape (n_problems,)
        `n_clusters`, or the problem's number of distinct rows of positive weight if that is smaller.
    groups_ : ndarray of shape (n_problems,)
        The sorted keys of `groups`; or the indices of the problems, if `X` is a 3D array.
    device_, n_features_in_, feature_names_in_
        As in `KMeans`.

    Examples
    --------
    >>> from xpmeans import MultiKMeans
    >>> model = MultiKMeans(2).fit([[[0], [2], [9]], [[100], [300], [500]]], sample_weight=[[1, 1, 1], [5, 1, 1]])
    >>> model.cluster_centers_.tolist(), model.labels_.tolist()
    ([[[1.0], [9.0]], [[100.0], [400.0]]], [[0, 0, 1], [0, 1, 1]])
    >>> model = MultiKMeans(2).fit([[0], [100], [2], [9], [300]], groups=["a", "b", "a", "a", "b"])
    >>> model.predict([[8], [8]], groups=["a", "b"]).tolist()
    [1, 0]
    """

    _step_task_name = "batch"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: InitMethod | Array = "k-means++",
        n_init: int | Literal["auto"] = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: Any = None,
        effort: Effort = "refined",
        metric: Literal["euclidean", "cosine"] = "euclidean",
        device: str | None = None,
        working_memory: int | str | None = None,
        n_threads: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.effort = effort
        self.metric = metric
        self.device = device
        self.working_memory = working_memory
        self.n_threads = n_threads

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None, **params: Any) -> Self:
        """Cluster each problem of `X`. `sample_weight` has the shape `X.shape[:-1]`.

        `X` is (n_problems, n_samples, n_features); or (n_samples, n_features), with a hashable key for each row in
        `groups`. `params` is metadata for the callbacks.
        """
        check_feature_names(X)
        adapted = adapt_multi_input(X, groups)
        config = self._build_config(adapted)
        with self._run_callbacks((X, y, sample_weight), params, None) as listener:
            with adapted.locate_errors():
                result = fit_problems(adapted.attach_weights(sample_weight), config, listener)
            record_features(self, np.empty((0, adapted.problems.X.shape[-1])) if groups is None else X)
            self._store_result(adapted, config, result)
        _warn_about_problems(
            adapted, config, result, is_stopped=listener.has_stopped_any_run or listener.has_stopped_fit
        )
        return self

    def _store_result(self, adapted: MultiInput, config: KMeansConfig, result: MultiResult) -> None:
        """Set the fitted attributes, except those of the features."""
        self.cluster_centers_ = result.centers
        self.labels_ = _reshape_labels(result.labels, adapted)
        self.inertia_ = result.inertia
        self.n_iter_ = result.n_iter
        self.converged_ = result.converged
        self.n_clusters_ = result.cluster_counts
        self.groups_ = np.arange(adapted.n_problems) if adapted.keys is None else adapted.keys
        self.device_ = result.device
        self._metric = config.metric
        self._fit_used_fallback = result.fell_back

    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None, **params: Any
    ) -> Array:
        """Fit the model to `X`, and return `labels_`."""
        return self.fit(X, y, sample_weight, groups=groups, **params).labels_

    def predict(self, X: Any, *, groups: Any = None) -> Array:
        """Return each row's exact nearest center within its problem, as int32 of shape `X.shape[:-1]`.

        A 3D `X` has one matrix for each entry of `groups_`. `groups` may have any of those keys, and no others.
        """
        check_is_fitted(self, "cluster_centers_")
        adapted = adapt_multi_input(X, groups)
        centers = to_numpy(self.cluster_centers_)
        n_problems, _, n_features = centers.shape
        shape = tuple(adapted.problems.X.shape)
        if adapted.keys is not None:
            check_features_match(self, X, shape[1])
            center_indices = find_group_indices(adapted.keys, self.groups_)
        elif (shape[0], shape[2]) == (n_problems, n_features):
            center_indices = np.arange(n_problems)
        else:
            raise ValueError(f"X has shape {shape}, but the model has {n_problems} problems of {n_features} features.")
        resources = resolve_resources(self.device, self.working_memory, self.n_threads)
        resources = resources._replace(quiet=resources.quiet or getattr(self, "_fit_used_fallback", False))
        with adapted.locate_errors():
            labels = predict_problems(adapted.problems, centers, center_indices, self._metric, resources)
        return _reshape_labels(labels, adapted)

    def _build_config(self, adapted: MultiInput) -> KMeansConfig:
        """Validate the parameters."""
        n_clusters = check_integer("n_clusters", self.n_clusters)
        metric = METRICS[check_choice("metric", self.metric, ("euclidean", "cosine"))]
        init = InitSpec.from_parameter(self.init)
        if init.is_array:
            shape = adapted.n_problems, n_clusters, adapted.problems.X.shape[-1]
            init = InitSpec("array", check_initial_centers(init.value, shape, is_cosine=metric.is_cosine))
        elif not init.is_builtin:
            raise ValueError("init must be 'k-means++', 'random' or an array: MultiKMeans accepts no callable.")
        return KMeansConfig(
            n_clusters=n_clusters,
            init=init,
            resources=resolve_resources(self.device, self.working_memory, self.n_threads),
            rng=None if init.is_array else check_random_state(self.random_state),
            n_init=init.resolve_n_init(self.n_init, n_auto=10, estimator_name=type(self).__name__),
            max_iter=self.max_iter,
            tol=self.tol,
            effort=self.effort,
            metric=metric,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "clusterer"
        tags.input_tags.three_d_array = tags.input_tags.sparse = True
        return tags


def _reshape_labels(labels: Array, adapted: MultiInput) -> Array:
    return get_namespace_and_device(labels)[0].reshape(labels, adapted.labels_shape)


def _warn_about_problems(adapted: MultiInput, config: KMeansConfig, result: MultiResult, *, is_stopped: bool) -> None:
    """Issue one `ConvergenceWarning` for the problems with too few distinct rows, and one for those at `max_iter`."""
    is_unfinished = ~to_numpy(result.converged) & (config.expects_convergence and not is_stopped)
    for mask, description in (
        (
            to_numpy(result.cluster_counts) < config.n_clusters,
            f"have fewer distinct rows than n_clusters ({config.n_clusters}); see n_clusters_",
        ),
        (is_unfinished, f"did not converge within max_iter={config.max_iter}; increase max_iter or tol"),
    ):
        if mask.any():
            first = adapted.describe_problem(int(mask.argmax()))
            warn(f"{mask.sum()} of {len(mask)} problems, such as {first}, {description}.", ConvergenceWarning)
