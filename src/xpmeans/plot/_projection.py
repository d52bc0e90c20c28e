"""Projection of rows and centers onto selected columns or the two leading principal components."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.euclidean import replace_nan_by_zero
from xpmeans._backends.matrix_views import get_namespace_and_device, take_rows
from xpmeans._backends.metric import compute_p_norms
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._encoding.columns import Column, split_into_columns
from xpmeans._execution.missing_values import find_empty_rows
from xpmeans._utils.array_api import Array, activate_array_device, to_numpy
from xpmeans._utils.parallel import split_range
from xpmeans._utils.pca import compute_principal_components
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.arrays import check_real_array, compute_finite_max_abs
from xpmeans._validation.dataframes import is_dataframe
from xpmeans.plot._missing_values import create_row_imputer, scan_rows
from xpmeans.plot._models import get_fitted_attribute, is_mixed_model, split_pipeline

CHUNK_ELEMENTS = 2**16
# PCA is fitted on a sample of this many matrix elements, but of at least this many rows.
PCA_SAMPLE_ELEMENTS = 2**19
MIN_PCA_SAMPLE_ROWS = 1_000


class NamedCenters(NamedTuple):
    """Cluster centers with their column names."""

    values: Array  # (n_clusters, n_features) NumPy float64; NaN in the columns that are not numeric
    column_names: list[Any] | None
    fill_values: Array | None = None  # (n_features,) a mixed model's replacements for missing numbers

    def find_numeric_columns(self) -> list[int]:
        """Return the indices of the numeric columns. Raise `ValueError` if there are none."""
        indices = np.flatnonzero(~np.isnan(self.values).any(axis=0)).tolist()
        if not indices:
            raise ValueError("The centers have only categorical columns, but this plot requires a numeric one.")
        return indices


class Projection(NamedTuple):
    """Plot coordinates. `n_dims` is 1 for a single column, and otherwise 2."""

    points: Array  # (n_samples, n_dims) NumPy float64; a row with NaN is not drawn
    centers: Array | None  # (n_clusters, n_dims)
    axis_labels: list[str]


def get_column_names(value: Any) -> list[Any] | None:
    """Return the columns of a data frame or the `feature_names_in_` of a model, or None."""
    names = getattr(value, "columns", getattr(value, "feature_names_in_", None))
    return None if names is None else list(names)


def format_column_names(names: list[Any] | None, n_features: int) -> list[str]:
    """Return `names` as strings, or "Column 0", "Column 1" and so on if it is None."""
    return [f"Column {index}" for index in range(n_features)] if names is None else [str(name) for name in names]


def validate_centers(centers: Any, *, allow_categorical: bool = False) -> NamedCenters:
    """Convert an array, a data frame or a fitted model's centers, and check that the values are finite.

    A mixed model may have categorical columns, and so may a data frame if `allow_categorical` is set.
    """
    table = get_fitted_attribute(centers, "cluster_centers_", "centers")
    transformers, estimator = split_pipeline(centers)
    names = get_column_names(estimator)
    if names is None and transformers:
        with suppress(AttributeError):  # raised by a transformer that does not name its output
            names = list(centers[:-1].get_feature_names_out())
    if is_mixed_model(estimator) or (allow_categorical and is_dataframe(table)):
        values = np.column_stack(list(map(_convert_center_column, split_into_columns(table))))
        return NamedCenters(values, names, estimator._get_fill_values() if is_mixed_model(estimator) else None)
    values = _to_numpy_float64(adapt_matrix(table, "centers"))
    compute_finite_max_abs(values, "centers")
    return NamedCenters(values, names)


def _convert_center_column(column: Column) -> Array:
    """Return `column` as float64, or NaN if it has values other than finite numbers."""
    try:
        return column.to_float()
    except ValueError:
        return np.full(column.n_rows, np.nan)


def scale_unit_centers(X: Any, centers: NamedCenters, labels: Any) -> NamedCenters:
    """Scale each center of a cosine model to the mean norm of its rows in `X`, so that it is drawn among them."""
    names = centers.column_names
    X = adapt_matrix(X[names] if names and is_dataframe(X) and set(names) <= set(X.columns) else X)
    labels = to_numpy(check_real_array(labels, "labels"))
    n_clusters, n_features = centers.values.shape
    if tuple(X.shape) != (len(labels), n_features):
        return centers
    with activate_array_device(X):
        compute_finite_max_abs(X, "X")
        chunks = split_range(len(labels), CHUNK_ELEMENTS // n_features)
        norms = np.concatenate([compute_p_norms(_to_numpy_float64(X[chunk, :]), 2, np) for chunk in chunks])
    mean_norms = np.bincount(labels, norms, n_clusters) / np.bincount(labels, minlength=n_clusters).clip(1)
    return centers._replace(values=centers.values * mean_norms[:, None])


def project_rows(X: Any, columns: Any, centers: NamedCenters | None) -> Projection:
    """Project `X` and `centers` onto `columns`. If that is None, use PCA for more than two features.

    `X` is read by chunks or by columns, and never converted to float64 as a whole.
    """
    if centers and centers.fill_values is not None:
        return _project_mixed_rows(X, columns, centers)
    names = get_column_names(X)
    # The unselected columns of a data frame may have any dtype, so they are not converted.
    if names is None or columns is None:
        X = adapt_matrix(X)
    n_features = X.shape[1]
    column_indices = list(range(n_features)) if columns is None else _resolve_columns(columns, names, n_features)
    center_values = None if centers is None else _select_center_columns(centers, column_indices, names, n_features)
    if len(column_indices) > 2:
        return _project_with_pca(X, center_values)
    with activate_array_device(X):
        points = np.hstack([_read_column(X, index) for index in column_indices])
    display_names = format_column_names(names or (centers.column_names if centers else None), n_features)
    column_keys = [names[index] if names else index for index in column_indices]
    compute_finite_max_abs(replace_nan_by_zero(points, np), "X" if columns is None else f"X[:, {column_keys}]")
    return Projection(points, center_values, [display_names[index] for index in column_indices])


def _project_mixed_rows(X: Any, columns: Any, centers: NamedCenters) -> Projection:
    """Like `project_rows` for a mixed model: by default the numeric columns, with missing numbers imputed."""
    names = get_column_names(X) if is_dataframe(X) else None
    table = [] if names else split_into_columns(X)
    n_features = len(names or table)
    if columns is not None:
        indices = _resolve_columns(columns, names, n_features)
    elif names and centers.column_names:
        indices = [
            _resolve_columns([centers.column_names[j]], names, n_features)[0] for j in centers.find_numeric_columns()
        ]
    else:
        indices = centers.find_numeric_columns()
    center_values = _select_center_columns(centers, indices, names, n_features)
    fill_values = _match_center_columns(
        centers._replace(values=np.atleast_2d(centers.fill_values)), indices, names, n_features
    )
    selected = [split_into_columns(getattr(X, "iloc", X)[:, j : j + 1])[0] if names else table[j] for j in indices]
    points = np.column_stack([column.to_float() for column in selected])
    display_names = format_column_names(names or centers.column_names, n_features)
    selected_centers = NamedCenters(center_values, [display_names[j] for j in indices])
    return project_rows(np.where(np.isnan(points), fill_values, points), None, selected_centers)


def _to_numpy_float64(array: Array) -> Array:
    return to_numpy(array).astype(np.float64, copy=False)


def _read_column(X: Any, index: int) -> Array:
    """Return one column of `X` as an (n_samples, 1) NumPy float64 array."""
    if isinstance(X, SparseView):
        return _to_numpy_float64(X.matrix[:, index : index + 1].toarray())
    return _to_numpy_float64(adapt_matrix(getattr(X, "iloc", X)[:, index : index + 1]))


def _resolve_columns(columns: Any, names: list[Any] | None, n_features: int) -> list[int]:
    """Convert one or two column names or indices to nonnegative indices."""
    columns = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    if len(columns) not in (1, 2):
        raise ValueError(f"columns must be one or two names or indices, but has {len(columns)}.")

    def resolve_column(column: Any) -> int:
        if names and column in names:
            return names.index(column)
        if isinstance(column, Integral) and -n_features <= int(column) < n_features:
            return int(column) % n_features
        available = f"its columns are {names[:20]}" if names else f"it has {n_features} unnamed columns"
        raise ValueError(f"X has no column {column!r}; {available}.")

    return [resolve_column(column) for column in columns]


def _select_center_columns(
    centers: NamedCenters, column_indices: list[int], names: list[Any] | None, n_features: int
) -> Array:
    """Like `_match_center_columns`, but raise `ValueError` unless the values are numbers."""
    values = _match_center_columns(centers, column_indices, names, n_features)
    for index, column in zip(column_indices, values.T, strict=True):
        if np.isnan(column).any():
            key = names[index] if names else index
            raise ValueError(f"Column {key!r} of the centers is categorical or has NaN; pass numeric columns.")
    return values


def _match_center_columns(
    centers: NamedCenters, column_indices: list[int], names: list[Any] | None, n_features: int
) -> Array:
    """Return the centers' values in the columns `column_indices` of X, whose column names are `names`.

    Columns are matched by name if both X and the centers have names, and otherwise by index.
    """
    hint = "pass matching centers, or an array of labels to plot the cluster means"
    center_names = centers.column_names
    if names and center_names and names != center_names:
        if missing_names := [names[index] for index in column_indices if names[index] not in center_names]:
            raise ValueError(f"The centers have no column {missing_names[0]!r}; {hint}.")
        return centers.values[:, [center_names.index(names[index]) for index in column_indices]]
    if centers.values.shape[1] != n_features:
        raise ValueError(f"The centers have {centers.values.shape[1]} columns, but X has {n_features}; {hint}.")
    return centers.values[:, column_indices]


def _fit_pca_on_sample(X: Array, convert_rows: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Return the mean, (n_features,), and two leading components, (n_features, 2), of a converted sample of `X`."""
    n_samples, n_features = X.shape
    sample_size = min(n_samples, max(MIN_PCA_SAMPLE_ROWS, PCA_SAMPLE_ELEMENTS // n_features))
    row_indices = np.sort(np.random.default_rng(0).choice(n_samples, sample_size, replace=False))
    xp, device = get_namespace_and_device(X)
    sample = convert_rows(take_rows(X, slice(0, n_samples), xp.asarray(row_indices, device=device)))
    mean = sample[0] + (sample - sample[0]).mean(axis=0)
    eigenvectors, _ = compute_principal_components(sample, 2)
    n_components = eigenvectors.shape[1]  # 1 if the sample has a single row
    signs = np.sign(eigenvectors[np.abs(eigenvectors).argmax(axis=0), range(n_components)])
    components = np.zeros((n_features, 2))
    components[:, :n_components] = eigenvectors * signs
    return mean, components


def _project_with_pca(X: Array, centers: Array | None) -> Projection:
    """Project onto two principal components. They are fitted on a sample; the explained variance uses all rows."""
    n_samples, n_features = X.shape
    with activate_array_device(X):
        max_abs, has_nan = scan_rows(X)
        scale = max_abs or 1.0  # prevents overflow and underflow of the squares
        impute = create_row_imputer(X) if has_nan else np.asarray

        def convert_rows(rows: Array) -> Array:
            return impute(_to_numpy_float64(rows)) / scale

        mean, components = _fit_pca_on_sample(X, convert_rows)
        points = np.empty((n_samples, 2), order="F")
        column_sums = np.zeros(n_features)
        sq_sum = 0.0
        for chunk in split_range(n_samples, CHUNK_ELEMENTS // n_features):
            rows = convert_rows(X[chunk, :])
            rows -= mean
            points[chunk] = rows @ components
            column_sums += np.einsum("ij->j", rows)
            sq_sum += float(np.einsum("ij,ij->", rows, rows))
        is_empty = to_numpy(find_empty_rows(X)) if has_nan else False
    total_variance = sq_sum / n_samples - float(np.sum((column_sums / n_samples) ** 2))
    ratios = points.var(axis=0) / (total_variance if total_variance > 0 else 1.0)
    axis_labels = [f"Principal component {index + 1} ({ratio:.1%} of variance)" for index, ratio in enumerate(ratios)]
    points *= scale
    points[is_empty] = np.nan
    return Projection(points, None if centers is None else (centers / scale - mean) @ components * scale, axis_labels)
