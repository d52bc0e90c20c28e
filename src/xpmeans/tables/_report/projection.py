"""The coordinates of the report's scatter plot, and the loadings of its axes."""

from typing import NamedTuple

import numpy as np

from xpmeans._encoding.encoders import get_column_slices
from xpmeans._utils.array_api import Array
from xpmeans._utils.pca import compute_principal_components
from xpmeans.tables._formatting import format_percentage, truncate_name
from xpmeans.tables._preprocessing.features import Feature, NumericFeature

MAX_LOADINGS = 6
MIN_LOADING = 0.005  # a smaller one would be shown as zero


class Loading(NamedTuple):
    """The weight of a feature in a principal component."""

    name: str  # the column, and for a categorical one the category that is highest on the axis
    value: float


class Projection(NamedTuple):
    """The plotted rows. `n_axes` is 1 for a single numeric feature, and otherwise 2."""

    points: Array  # (n_rows, n_axes)
    axis_labels: list[str]
    loadings: list[list[Loading]]  # for each axis, by descending magnitude; empty if the axes are the table's columns


def project_sample(matrix: Array, features: list[Feature]) -> Projection:
    """Return up to two numeric features in original units, or else the first two principal components of `matrix`."""
    numeric_features = [feature for feature in features if isinstance(feature, NumericFeature)]
    if len(numeric_features) == len(features) <= 2:
        columns = [feature.unscale_values(values) for feature, values in zip(numeric_features, matrix.T, strict=True)]
        return Projection(np.column_stack(columns), [feature.name for feature in features], [])
    scale = abs(matrix).max() or 1.0  # prevents overflow and underflow of the squares
    matrix = matrix / scale
    components, variance_ratios = compute_principal_components(matrix, 2)
    components = components * np.sign(components[abs(components).argmax(axis=0), range(components.shape[1])])
    axis_labels = [
        f"Component {number} ({format_percentage(round(ratio, 9))} of the variance)"
        for number, ratio in enumerate(variance_ratios.tolist(), 1)
    ]
    points = np.einsum("ij,jk->ik", matrix - matrix.mean(axis=0), components) * scale
    return Projection(points, axis_labels, [_compute_loadings(component, features) for component in components.T])


def _compute_loadings(component: Array, features: list[Feature]) -> list[Loading]:
    """Return the largest loadings. That of a categorical feature is the norm of the weights of its encoded columns."""
    loadings = []
    for feature, column_slice in zip(features, get_column_slices([item.encoder for item in features]), strict=True):
        weights = component[column_slice]
        name = truncate_name(feature.name)
        if isinstance(feature, NumericFeature):
            loadings.append(Loading(name, float(weights[0])))
        else:
            category_scores = feature.encoder.to_vectors(np.arange(len(feature.categories))) @ weights
            category = feature.categories[category_scores.argmax()] or "(no value)"
            loadings.append(Loading(f"{name}: {truncate_name(category)}", float(np.linalg.norm(weights))))
    loadings.sort(key=lambda loading: -abs(loading.value))
    return [loading for loading in loadings[:MAX_LOADINGS] if abs(loading.value) >= MIN_LOADING]
