"""The base class of the estimators, and their convergence warnings."""

from typing import Any

from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from xpmeans._backends.metric import EUCLIDEAN, Metric
from xpmeans._backends.sharded import ShardedMatrix
from xpmeans._estimators.inputs import check_features_match, record_features
from xpmeans._estimators.persistence import SaveableEstimator
from xpmeans._kmeans import inference
from xpmeans._kmeans.fit_config import KMeansConfig
from xpmeans._kmeans.fitting import Result
from xpmeans._utils.array_api import Array
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.parameters import Resources, resolve_resources
from xpmeans.exceptions import warn


class BaseKMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, SaveableEstimator):
    """Implements `predict`, `transform` and `score` from the fitted centers.

    A subclass has the parameters `init`, `n_init`, `device`, `working_memory` and `n_threads`, and a `fit` that calls
    `_set_fitted_centers`.
    """

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Array:
        """Fit the model to `X`, and return `labels_`."""
        fitted = self.fit(X, y, sample_weight=sample_weight, **params)
        return fitted.labels_ if hasattr(fitted, "labels_") else fitted.predict(X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Array:
        """Fit the model to `X`, and return `transform(X)`."""
        return self.fit(X, y, sample_weight=sample_weight, **params).transform(X)

    def predict(self, X: Any) -> Array:
        """Return the index of the exact nearest center of each row of `X`, as int32 of shape (n_samples,)."""
        return inference.predict_nearest_labels(
            self._adapt_inference_input(X), self._numeric_centers, self._get_inference_resources(), self._get_metric()
        )

    def transform(self, X: Any) -> Array:
        """Return the distance from each row of `X` to each center, of shape (n_samples, n_clusters)."""
        return inference.compute_distances_to_centers(
            self._adapt_inference_input(X), self._numeric_centers, self._get_inference_resources(), self._get_metric()
        )

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negative inertia of `X` with the fitted centers, so that higher is better."""
        matrix = self._adapt_inference_input(X)
        return -inference.compute_total_inertia(
            matrix, self._numeric_centers, sample_weight, self._get_inference_resources(), self._get_metric()
        )

    @property
    def _numeric_centers(self) -> Array:
        """The centers as a numeric matrix, in the feature space of `_adapt_inference_input`."""
        return self.cluster_centers_

    def _get_metric(self) -> Metric:
        """Return the metric in the feature space of `_adapt_inference_input`."""
        return EUCLIDEAN

    def _set_fitted_centers(self, X: Any, centers: Array, result: Result) -> None:
        """Set the attributes that all estimators have. Call this last, so that a failed fit leaves them unchanged."""
        record_features(self, X)
        self.cluster_centers_ = centers
        self.device_ = result.device
        self._n_features_out = centers.shape[0]
        self._fit_used_fallback = result.fell_back

    def _get_resources(self) -> Resources:
        """Return the validated `device`, `working_memory` and `n_threads`."""
        return resolve_resources(self.device, self.working_memory, self.n_threads)

    def _get_inference_resources(self) -> Resources:
        """Return the resources for inference, which does not repeat a `DeviceFallbackWarning` of the fit."""
        resources = self._get_resources()
        return resources._replace(quiet=True) if getattr(self, "_fit_used_fallback", False) else resources

    def _adapt_inference_input(self, X: Any) -> Array:
        """Check that the model is fitted and that `X` has its features, and return `X` as a matrix."""
        if not hasattr(self, "cluster_centers_"):  # much faster than `check_is_fitted`
            check_is_fitted(self, "cluster_centers_")
        matrix = adapt_matrix(X, sharded=True)
        # `shape` could compute the blocks of a Dask array.
        check_features_match(self, X, matrix.n_features if isinstance(matrix, ShardedMatrix) else matrix.shape[1])
        return matrix.resize_blocks(self.cluster_centers_.shape[0]) if isinstance(matrix, ShardedMatrix) else matrix

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags


def warn_if_clusters_empty(n_clusters: int, n_empty: int, *, weighted: bool) -> None:
    """Issue scikit-learn's `ConvergenceWarning` if any cluster is empty."""
    if n_empty:
        message = (
            f"Number of distinct clusters ({n_clusters - n_empty}) found smaller than n_clusters ({n_clusters}). "
            "Possibly due to duplicate points in X."
        )
        warn(f"{message} Rows of weight zero do not count." if weighted else message, ConvergenceWarning)


def warn_if_not_converged(config: KMeansConfig, *, converged: bool) -> None:
    """Issue a `ConvergenceWarning` if `max_iter` ended a fit that was expected to converge."""
    if config.expects_convergence and not converged:
        warn(
            f"The fit did not converge within max_iter={config.max_iter}; increase max_iter or tol.", ConvergenceWarning
        )
