"""Selecting k for a preprocessed table, and fitting `KMeans` or `MixedKMeans` to it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

import numpy as np

from xpmeans._backends.metric import EUCLIDEAN, Metric
from xpmeans._encoding.encoders import CategoricalEncoder
from xpmeans._kmeans.assignment import Algorithm
from xpmeans._kmeans.fit_config import Effort, MetricName
from xpmeans._kmeans.fitting import Result, fit_kmeans
from xpmeans._kmeans.inference import predict_nearest_labels
from xpmeans._kmeans.initialization.sampling import draw_stratified_indices
from xpmeans._kmeans.parameters import KMeansParameters
from xpmeans._utils.array_api import Array
from xpmeans._utils.progress import is_interactive
from xpmeans._validation.arrays import check_matrix
from xpmeans._validation.criteria import CRITERIA, Criterion
from xpmeans._validation.parameters import Resources, check_center_metric, check_choice
from xpmeans.exceptions import suppress_warnings
from xpmeans.tables._formatting import format_count
from xpmeans.tables._preprocessing.features import (
    CategoricalFeature,
    Feature,
    build_feature_matrix,
    expand_labels,
    scale_columns,
)
from xpmeans.tables._preprocessing.options import PreprocessOptions
from xpmeans.tables._preprocessing.preparation import PreprocessedTable

if TYPE_CHECKING:  # it imports scikit-learn, which takes longer than clustering most tables
    from xpmeans.choosing import Choice

KMEANS_OPTIONS = set(KMeansParameters._fields) - {"nan_policy"}  # which is a preprocessing option here
MIXED_OPTIONS = KMEANS_OPTIONS - {"metric", "min_size", "max_size"} | {"categorical_metric", "categorical_weight"}
SUPPORTED_OPTIONS = KMEANS_OPTIONS | MIXED_OPTIONS | {"copy_x"}
SWEEP_SAMPLE_ROWS = 2**18
MIN_WORK_FOR_PROGRESS = 10**8  # rows x columns x clusters; above this, a fit may take over a second


class EstimatorOptions(TypedDict, total=False):
    """The parameters of `KMeans` and `MixedKMeans` that `cluster` accepts in `**options`."""

    init: Any
    n_init: int | Literal["auto"]
    max_iter: int
    tol: float
    copy_x: bool
    algorithm: Algorithm
    effort: Effort
    metric: MetricName
    p: float
    min_size: int | None
    max_size: int | None
    categorical_metric: Literal["vdm", "overlap"]
    categorical_weight: float
    device: str | None
    working_memory: int | str | None
    n_threads: int | None


class TableFit(NamedTuple):
    """The result of fitting a preprocessed table."""

    features: list[Feature]  # with the category encoders that the fit learned
    matrix: Any  # (n_valid_rows, n_encoded_columns), dense or sparse
    metric: Metric
    scaled_centers: Array  # (n_clusters, n_encoded_columns)
    labels: Array  # (n_valid_rows,)
    inertia: float
    converged: bool
    center_categories: dict[str, list[str | None]]  # each center's category, by categorical feature
    choice: Choice | None = None  # set if k was selected automatically


def check_option_names(options: dict[str, Any]) -> None:
    """Raise `TypeError` for an option that neither `KMeans` nor `MixedKMeans` takes from `cluster`."""
    for name in options:
        if name not in SUPPORTED_OPTIONS:
            hint = "; pass k instead" if name == "n_clusters" else ""
            raise TypeError(f"cluster has no option {name!r}{hint}.")


def validate_k(k: Any, criterion: Any) -> int | Sequence[int] | None:
    """Return `k` as an integer, or as the ascending candidates to choose from, or None for "auto"."""
    check_choice("criterion", criterion, CRITERIA)

    def is_valid(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0

    if isinstance(k, str) and k == "auto":
        return None
    if is_valid(k):
        if criterion != "auto":
            raise ValueError(f"criterion={criterion!r} chooses k, so k must be 'auto' or a range, not {k}.")
        return int(k)
    if isinstance(k, range) and k and min(k[0], k[-1]) > 0:  # not expanded, because it may be very long
        return k if k.step > 0 else k[::-1]
    if isinstance(k, list | tuple | np.ndarray) and np.iterable(k) and len(k) and all(map(is_valid, k)):
        return sorted(set(map(int, k)))
    raise ValueError(f"k must be 'auto', an integer of at least 1, or a range such as range(3, 7), not {k!r}.")


def adapt_preprocessing(options: PreprocessOptions, fit_options: dict[str, Any]) -> PreprocessOptions:
    """Return the validated `options` without what the metric or the size limits in `fit_options` do not support."""
    has_size_limits = fit_options.get("min_size") is not None or fit_options.get("max_size") is not None
    if has_size_limits:
        if isinstance(options.outliers, float):
            raise ValueError(
                f"outliers={options.outliers} is not supported with min_size or max_size, because labeling the "
                "outliers could violate the limits."
            )
        options = options._replace(outliers=None)
    must_impute = has_size_limits or resolve_metric(fit_options) != EUCLIDEAN
    return options._replace(nan_policy="impute") if must_impute else options


def run_k_sweep(
    dataset: PreprocessedTable, matrix: Any, ks: Sequence[int] | int, criterion: Criterion, options: dict[str, Any]
) -> Choice:
    """Run `choose_k` on `matrix` for those of the ascending `ks` that do not exceed the number of distinct rows.

    An integer as `ks` starts the default range. A large matrix is subsampled, which appends a note to `dataset.notes`.
    """
    from xpmeans.choosing._choose import DEFAULT_MAX_K, choose_k

    if isinstance(ks, int):
        ks = range(ks, min(DEFAULT_MAX_K, max(2, dataset.n_rows // 2)) + 1)
    max_k = dataset.count_distinct_rows(limit=min(ks[-1], dataset.n_rows))
    if max_k == 1 < ks[0] and not len(dataset.unfitted_rows):
        raise ValueError(f"All rows of {dataset.table.source_name} are identical in the feature columns.")
    if max_k < ks[0]:
        raise _build_too_many_clusters_error(dataset, ks[0], max_k)
    weights = dataset.weights
    if isinstance(matrix, np.ndarray) and len(matrix) > 2 * SWEEP_SAMPLE_ROWS:  # a sweep stores the labels of every k
        rows = draw_stratified_indices(SWEEP_SAMPLE_ROWS, len(matrix), np.random.default_rng(0))
        if len(np.unique(np.nan_to_num(matrix[rows[:: SWEEP_SAMPLE_ROWS // 1024]]), axis=0)) >= max_k:
            matrix = matrix[rows]
            weights = None if weights is None else weights[rows]
            dataset.notes.append(f"The values of k were compared on a sample of {SWEEP_SAMPLE_ROWS:,} rows.")
    ks = ks[: bisect_right(ks, max_k)]
    return choose_k(matrix, ks, criterion=criterion, sample_weight=weights, **_get_kmeans_options(dataset, options))


def fit_table(
    dataset: PreprocessedTable, k: int | Sequence[int] | None, criterion: Criterion, options: dict[str, Any]
) -> TableFit:
    """Fit `k` clusters, with `MixedKMeans` if any feature is categorical. Unless `k` is an integer, select it first."""
    metric = resolve_metric(options)
    is_mixed = any(dataset.categorical_mask)
    if is_mixed:
        _check_mixed_options(options, metric)
    matrix = None if is_mixed and isinstance(k, int) else dataset.build_matrix()
    choice = None
    if not isinstance(k, int):
        choice = run_k_sweep(dataset, matrix, k or 2, criterion, options)
        k = choice.best_k
    elif (n_distinct := dataset.count_distinct_rows(limit=k)) < k:
        raise _build_too_many_clusters_error(dataset, k, n_distinct)
    if options["verbose"] is None:
        show_progress = is_interactive() and dataset.n_rows * len(dataset.columns) * k > MIN_WORK_FOR_PROGRESS
        options = options | {"verbose": show_progress}
    if is_mixed:
        return _fit_mixed_kmeans(dataset, k, metric, options)._replace(choice=choice)
    parameters = KMeansParameters(**_get_kmeans_options(dataset, options))
    if choice and len(choice.model().labels_) == dataset.n_rows:  # the sweep has already fitted all rows
        estimator = choice.model()
        solution = estimator.cluster_centers_, estimator.labels_, estimator.inertia_, estimator.converged_
    else:
        result = _fit_matrix(parameters, matrix, k, dataset.weights)
        solution = result.centers, result.labels, result.inertia, result.converged
    return TableFit(
        dataset.features, matrix, parameters.resolved_metric, *solution, center_categories={}, choice=choice
    )


def refit_rows(
    dataset: PreprocessedTable, fit: TableFit, row_indices: Array, weights: Array | None, options: dict[str, Any]
) -> Array:
    """Repeat the algorithm of `fit` on these valid rows, which may repeat, and `weights`. Return their labels."""
    k = len(fit.scaled_centers)
    if any(dataset.categorical_mask):
        with suppress_warnings():  # the rows may have fewer than k distinct values
            return _fit_mixed_estimator(dataset, k, row_indices, weights, options | {"p": fit.metric.p}).labels_
    parameters = KMeansParameters(**_get_kmeans_options(dataset, options))
    return _fit_matrix(parameters, np.asarray(fit.matrix[row_indices]), k, weights).labels


def label_all_rows(dataset: PreprocessedTable, fit: TableFit, resources: Resources) -> Array:
    """Return the label of every row: from the fit, the nearest center for an unfitted row, and otherwise -1."""
    labels = expand_labels(fit.labels, dataset.valid_rows, dataset.source.n_rows)
    if len(dataset.unfitted_rows):
        matrix = check_matrix(dataset.build_unfitted_matrix(fit.features, fit.metric.p), sparse=True)
        resources = resources._replace(quiet=True)  # the fit has already warned about a missing GPU
        labels[dataset.unfitted_rows] = predict_nearest_labels(matrix, fit.scaled_centers, resources, fit.metric)
    return labels


def _fit_matrix(parameters: KMeansParameters, matrix: Array, k: int, weights: Array | None) -> Result:
    """Fit k-means to a numeric feature matrix."""
    return fit_kmeans(matrix, parameters.build_config(matrix, k, is_weighted=weights is not None), weights)


def resolve_metric(options: dict[str, Any]) -> Metric:
    """Return the metric that the options `metric` and `p` specify."""
    return check_center_metric(options.get("metric", "minkowski"), options.get("p", 2.0))


def _get_kmeans_options(dataset: PreprocessedTable, options: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters of `KMeans` for the matrix of `dataset.build_matrix`."""
    names = KMEANS_OPTIONS - {"metric", "p"} if any(dataset.categorical_mask) else KMEANS_OPTIONS
    return _filter_options(options, names) | {"nan_policy": "raise" if dataset.preprocessing.impute else "omit"}


def _build_too_many_clusters_error(dataset: PreprocessedTable, k: int, n_distinct: int) -> ValueError:
    """Return the error for a `k` that exceeds `n_distinct`, the number of distinct valid rows."""
    message = f"k={k} is too many clusters: {dataset.table.source_name} has {format_count(dataset.n_rows, 'row')}"
    message += f", only {n_distinct:,} distinct" if n_distinct < dataset.n_rows else ""
    n_outliers = int(dataset.outliers.sum())
    if n_zero_weight := len(dataset.unfitted_rows) - n_outliers:
        message += f", without {format_count(n_zero_weight, 'row')} of weight 0"
    if n_outliers:
        message += f", without {format_count(n_outliers, 'outlier')}. Pass outliers=None (--outliers none) to fit those"
    return ValueError(f"{message}.")


def _filter_options(options: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """Return the options whose keys are in `names`."""
    return {name: value for name, value in options.items() if name in names}


def _check_mixed_options(options: dict[str, Any], metric: Metric) -> None:
    """Raise `ValueError` for an option or a metric that `MixedKMeans` does not support."""
    unsupported = sorted(set(options) - MIXED_OPTIONS - {"metric", "copy_x"})
    if metric.is_cosine:
        unsupported.append("cosine")
    if unsupported:
        raise ValueError(f"{unsupported[0]} is not supported with categorical features; use only numeric columns.")


def _fit_mixed_estimator(
    dataset: PreprocessedTable, k: int, rows: Array | slice, weights: Array | None, options: dict[str, Any]
) -> Any:
    """Return a `MixedKMeans` that is fitted to the scaled numbers and category codes of the valid `rows`."""
    import pandas as pd

    from xpmeans._estimators.mixed import MixedKMeans

    names = [feature.name for feature in dataset.features]
    frame = pd.DataFrame(dict(zip(names, scale_columns(dataset.features, dataset.columns, rows), strict=True)))
    estimator = MixedKMeans(k, categorical=dataset.categorical_mask, **_filter_options(options, MIXED_OPTIONS))
    return estimator.fit(frame, sample_weight=weights)


def _fit_mixed_kmeans(dataset: PreprocessedTable, k: int, metric: Metric, options: dict[str, Any]) -> TableFit:
    """Fit `MixedKMeans` to all valid rows, and keep the category encoders that it learns."""
    from xpmeans._estimators.mixed import get_fitted_embedding

    estimator = _fit_mixed_estimator(dataset, k, slice(None), dataset.weights, options | {"p": metric.p})
    encoders, scaled_centers = get_fitted_embedding(estimator)
    features = list(dataset.features)
    center_categories = {}
    for index, (feature, encoder) in enumerate(zip(features, encoders, strict=True)):
        if isinstance(feature, CategoricalFeature) and isinstance(encoder, CategoricalEncoder):
            center_codes = estimator.cluster_centers_[feature.name]
            center_categories[feature.name] = [feature.categories[code] for code in center_codes]
            features[index] = replace(feature, encoder=encoder)
    return TableFit(
        features=features,
        matrix=build_feature_matrix(features, dataset.columns, metric.p, n_threads=1),
        metric=metric,
        scaled_centers=scaled_centers,
        labels=estimator.labels_,
        inertia=estimator.inertia_,
        converged=estimator.converged_,
        center_categories=center_categories,
    )
