"""The base class of the estimators whose centers alone determine the labels."""

from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from xpmeans._backends.metric import Metric
from xpmeans._estimators.inputs import check_feature_names, record_features
from xpmeans._estimators.neighbors import NeighborsMixin
from xpmeans._utils.array_api import to_numpy
from xpmeans._utils.parallel import count_available_cores
from xpmeans._validation.centers import check_given_centers

SKLEARN_PARAMETERS = "max_iter", "tol", "n_init"  # the ones that are passed on by `as_sklearn`
SKLEARN_ATTRIBUTES = "n_features_in_", "feature_names_in_", "inertia_", "n_iter_"


class FlatKMeans(NeighborsMixin):
    """A model that assigns each row to its nearest center, as opposed to traversing a tree or encoding columns."""

    _metric: Metric | None = None  # the metric of the fit, which a later `set_params` does not change

    @classmethod
    def from_centers(cls, centers: Any, **parameters: Any) -> Self:
        """Return a fitted model with a copy of `centers`, in their order. It has no `labels_` or `inertia_`.

        Parameters
        ----------
        centers : array or data frame of shape (n_clusters, n_features)
            With metric="cosine", they are scaled to unit length.
        **parameters
            Any parameter of the estimator, such as `metric` or `device`.

        Examples
        --------
        >>> from xpmeans import KMeans
        >>> KMeans.from_centers([[0, 0], [10, 0]]).predict([[9, 3], [1, 1]]).tolist()
        [1, 0]
        """
        check_feature_names(centers)
        model = cls(**parameters)
        model._get_resources()  # validates them
        model._metric = model._get_metric()
        model.cluster_centers_ = check_given_centers(centers, "centers", model._metric)
        model.n_clusters = model._n_features_out = n_rows = model.cluster_centers_.shape[0]
        if (n_clusters := parameters.get("n_clusters", n_rows)) != n_rows:
            raise ValueError(f"n_clusters={n_clusters!r}, but centers has {n_rows} rows; omit n_clusters.")
        record_features(model, centers)
        return model

    def as_sklearn(self) -> Any:
        """Return a fitted `sklearn.cluster.KMeans` with a copy of the centers, for ONNX and other exporters.

        It has no `labels_`. Raises `ValueError` unless the metric is Euclidean.

        Examples
        --------
        >>> from xpmeans import KMeans
        >>> KMeans(2, init=[[0], [9]]).fit([[0], [2], [10]]).as_sklearn().predict([[8.0]]).tolist()
        [1]
        """
        import sklearn.cluster  # slow to import

        check_is_fitted(self, "cluster_centers_")
        metric = self._get_metric()
        if metric.is_cosine or metric.p != 2:
            name = "cosine" if metric.is_cosine else "manhattan" if metric.p == 1 else f"minkowski with p={metric.p:g}"
            raise ValueError(f"scikit-learn's KMeans supports only the Euclidean metric, but this model's is {name}.")
        centers = check_given_centers(self.cluster_centers_, "cluster_centers_", metric)
        model = sklearn.cluster.KMeans(centers.shape[0], **{name: getattr(self, name) for name in SKLEARN_PARAMETERS})
        vars(model).update({name: getattr(self, name) for name in SKLEARN_ATTRIBUTES if hasattr(self, name)})
        model.cluster_centers_ = np.require(to_numpy(centers), requirements=("C", "W"))
        model._n_features_out, model.n_features_in_ = centers.shape
        model._n_threads = self._get_resources().n_threads or count_available_cores()  # `predict` reads it
        return model
