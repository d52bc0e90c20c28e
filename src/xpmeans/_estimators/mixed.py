"""The MixedKMeans estimator."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, Self, get_args

import numpy as np
from sklearn.utils.validation import check_is_fitted

from xpmeans._backends.metric import Metric
from xpmeans._encoding.columns import Column, resolve_categorical_mask, split_into_columns
from xpmeans._encoding.encoders import CategoricalEncoder, NumericEncoder
from xpmeans._encoding.labels import EncodedLabels, encode_row_labels
from xpmeans._estimators.base import BaseKMeans, warn_if_clusters_empty, warn_if_not_converged
from xpmeans._estimators.inputs import check_feature_names, check_features_match
from xpmeans._estimators.mixed_table import CategoryProjection, ColumnEncoders, EmbeddedTable
from xpmeans._kmeans import fitting
from xpmeans._kmeans.assignment import Algorithm
from xpmeans._kmeans.fit_config import Effort, InitMethod, InitSpec, KMeansConfig
from xpmeans._kmeans.inference import predict_nearest_labels
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.arrays import check_weights
from xpmeans._validation.dataframes import build_dataframe_like, get_schema_source, is_dataframe
from xpmeans._validation.parameters import check_center_metric, check_choice, check_integer, check_random_state

CategoricalMetric = Literal["vdm", "overlap"]

MAX_VDM_CATEGORIES = 4096  # per column
MAX_VDM_GROUPS = 1024


class MixedKMeans(BaseKMeans):
    """K-means for tables with numeric and categorical columns, and missing values in either.

    The cost of a row is the sum of `|x - c|**p` over the numeric columns, plus `categorical_weight` times a
    dissimilarity for each categorical column. Numeric columns are not scaled, so scale them first. A missing number is
    replaced by its column's mean in the training data. A missing category is treated as one more category. A category
    that was not seen in the fit differs from every center with "overlap"; with "vdm" it has the group distribution of
    all the training rows.

    Parameters
    ----------
    n_clusters : int, default=8
    categorical : "auto", or column names, column indices or a boolean mask, default="auto"
        The categorical columns. "auto" selects those with strings, booleans or a categorical dtype.
    categorical_metric : {"vdm", "overlap"}, default="vdm"
        With "overlap", any two categories differ by 1, as in k-prototypes. With "vdm", the value difference metric,
        they differ by their distributions over the groups that `fit` describes; see `distances.vdm`.
    p : float, default=2.0
        The Minkowski order: finite, and at least 1.
    categorical_weight : float, default=1.0
    init : {"k-means++", "random"}, default="k-means++"
    n_init, max_iter, tol, verbose, random_state, algorithm, effort, device, working_memory, n_threads
        As for `KMeans`.

    Attributes
    ----------
    cluster_centers_ : data frame or ndarray of shape (n_clusters, n_features)
        A number or a category for each column. It is a data frame if `X` was one.
    categorical_ : bool ndarray of shape (n_features,)
        The mask of the categorical columns.
    labels_, inertia_, n_iter_, converged_, history_, device_, n_features_in_, feature_names_in_
        As in `KMeans`, for those centers. The arrays are NumPy arrays.

    Examples
    --------
    >>> from xpmeans import MixedKMeans
    >>> rows = [[1, "red"], [2, "red"], [3, "blue"], [20, "green"], [22, "green"]]
    >>> MixedKMeans(2, categorical_metric="overlap", random_state=0).fit(rows).cluster_centers_.tolist()
    [[2.0, 'red'], [21.0, 'green']]
    """

    _encoders: ColumnEncoders
    _embedded_centers: Array
    _metric: Metric
    _saved_attributes = "_encoders", "_embedded_centers"
    _saved_record_types = NumericEncoder, CategoricalEncoder

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        categorical: Any = "auto",
        categorical_metric: CategoricalMetric = "vdm",
        p: float = 2.0,
        categorical_weight: float = 1.0,
        init: InitMethod = "k-means++",
        n_init: int | Literal["auto"] = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        algorithm: Algorithm = "auto",
        effort: Effort = "refined",
        device: str | None = None,
        working_memory: int | str | None = None,
        n_threads: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.categorical = categorical
        self.categorical_metric = categorical_metric
        self.p = p
        self.categorical_weight = categorical_weight
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.algorithm = algorithm
        self.effort = effort
        self.device = device
        self.working_memory = working_memory
        self.n_threads = n_threads

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Cluster the rows of `X`. `y` gives the VDM groups; by default they are the clusters of an "overlap" fit.

        `params` is metadata for the callbacks.
        """
        n_clusters = check_integer("n_clusters", self.n_clusters)
        metric = check_center_metric("minkowski", self.p)
        categorical_metric = check_choice("categorical_metric", self.categorical_metric, get_args(CategoricalMetric))
        categorical_weight = check_categorical_weight(self.categorical_weight)
        check_feature_names(X)
        columns = split_into_columns(X)
        is_categorical = resolve_categorical_mask(columns, self.categorical)
        n_rows = columns[0].n_rows
        weights = None if sample_weight is None else to_numpy(check_weights(sample_weight, n_rows)).astype(np.float64)
        init = InitSpec.from_parameter(check_choice("init", self.init, get_args(InitMethod)))
        config = KMeansConfig(
            n_clusters=n_clusters,
            init=init,
            resources=self._get_resources(),
            rng=check_random_state(self.random_state),
            algorithm=self.algorithm,
            max_iter=self.max_iter,
            tol=self.tol,
            effort=self.effort,
        )
        table = EmbeddedTable.from_columns(columns, is_categorical, weights, categorical_weight, metric.p)
        if categorical_metric == "vdm" and any(is_categorical):
            _check_category_counts(columns, table.encoders)
            groups = _fit_vdm_groups(table, config, weights) if y is None else y
            table = table.apply_vdm(_encode_groups(groups, n_rows), categorical_weight)
        config = replace(
            config,
            metric=metric,
            n_init=init.resolve_n_init(self.n_init, n_auto=10, estimator_name=type(self).__name__),
            verbose=bool(self.verbose),
            project_centers=CategoryProjection(table, n_clusters) if any(is_categorical) else None,
        )
        matrix = table.to_matrix()

        def store_result(model: MixedKMeans, result: fitting.Result) -> None:
            labels = result.labels
            if labels is None:  # a fit in progress
                labels = predict_nearest_labels(matrix, result.centers, config.resources._replace(quiet=True), metric)
            model._set_fitted_centers(X, _assemble_centers(X, table.decode_centers(result.centers, labels)), result)
            model._encoders = table.encoders
            model._embedded_centers = result.centers
            model._decoded_centers = model.cluster_centers_
            model._metric = metric
            model.categorical_ = np.array(is_categorical)
            model.labels_ = result.labels
            model.inertia_ = result.inertia
            model.n_iter_ = result.n_iter
            model.converged_ = result.converged
            model.history_ = result.history

        with self._run_callbacks((X, y, sample_weight), params, config.n_init, store_result) as listener:
            result = fitting.fit_kmeans(matrix, config, weights, listener=listener)
            store_result(self, result)
        warn_if_clusters_empty(n_clusters, result.n_empty, weighted=weights is not None)
        if not listener.has_stopped_any_run:
            warn_if_not_converged(config, converged=result.converged)
        return self

    @property
    def _numeric_centers(self) -> Array:
        if self.cluster_centers_ is self._decoded_centers:
            return self._embedded_centers
        return self._adapt_inference_input(self.cluster_centers_)[:, :]  # assigned by the user; slicing densifies

    def _get_metric(self) -> Metric:
        return self._metric

    def _export_state(self) -> dict[str, Any]:
        return super()._export_state() | {"_embedded_centers": self._numeric_centers}

    def _import_state(self, state: dict[str, Any]) -> None:
        super()._import_state(state)
        self._decoded_centers = self.cluster_centers_

    def _get_fill_values(self) -> Array:
        """Return the number that replaces a missing value in each column, or NaN for a categorical column."""
        return np.array([getattr(encoder, "mean", math.nan) for encoder in self._encoders])

    def _adapt_inference_input(self, X: Any) -> Array:
        """Check the columns of `X`, and embed them with the fitted encoders."""
        check_is_fitted(self, "cluster_centers_")
        columns = split_into_columns(X)
        check_features_match(self, X, len(columns))
        values = [encoder.read_column(column) for encoder, column in zip(self._encoders, columns, strict=True)]
        return EmbeddedTable(self._encoders, values, None, self._metric.p).to_matrix()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64"]
        tags.input_tags.sparse = False
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags


def _fit_vdm_groups(table: EmbeddedTable, config: KMeansConfig, weights: Array | None) -> Array:
    """Return the default VDM groups: the labels of a fit on the standardized "overlap" embedding `table`."""
    config = replace(
        config,
        n_clusters=min(config.n_clusters, MAX_VDM_GROUPS),
        resources=config.resources._replace(quiet=True),
        # The group distributions barely depend on the last few reassignments.
        effort="fast" if config.effort == "refined" else config.effort,
    )
    return fitting.fit_kmeans(table.standardize_columns().to_matrix(), config, weights).labels


def get_fitted_embedding(model: MixedKMeans) -> tuple[ColumnEncoders, Array]:
    """Return the column encoders of a fitted `model`, and its centers in their numeric embedding."""
    return model._encoders, model._embedded_centers


def check_categorical_weight(weight: Any) -> float:
    """Return `weight` as a float. Raise `ValueError` unless it is finite and positive."""
    if not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
        raise ValueError(f"categorical_weight must be a finite number greater than 0, not {weight!r}.")
    return float(weight)


def _check_category_counts(columns: list[Column], encoders: ColumnEncoders) -> None:
    """Raise `ValueError` if a categorical column has more than `MAX_VDM_CATEGORIES` categories."""
    for column, encoder in zip(columns, encoders, strict=True):
        if isinstance(encoder, CategoricalEncoder) and (n_categories := len(encoder.categories)) > MAX_VDM_CATEGORIES:
            raise ValueError(
                f"Column {column.name!r} has {n_categories} categories, but categorical_metric='vdm' supports at most "
                f"{MAX_VDM_CATEGORIES}; drop the column if it is an identifier, or use categorical_metric='overlap'."
            )


def _encode_groups(y: Any, n_rows: int) -> EncodedLabels:
    """Encode the VDM groups `y` as integers on the host. Raises `ValueError` for more than `MAX_VDM_GROUPS` groups."""
    groups = EncodedLabels(*map(to_numpy, encode_row_labels(y, n_rows, "y")))
    if len(groups.classes) > MAX_VDM_GROUPS:
        raise ValueError(
            f"y has {len(groups.classes)} distinct values, but categorical_metric='vdm' supports at most "
            f"{MAX_VDM_GROUPS} groups; bin y first."
        )
    return groups


def _assemble_centers(X: Any, columns: list[Array]) -> Any:
    """Return the decoded `columns` of the centers as a data frame if `X` is one, and otherwise as an array."""
    return build_dataframe_like(get_schema_source(X), columns) if is_dataframe(X) else np.stack(columns, axis=1)
