"""Reduce each result to one score, computed without xpmeans, so that a speedup cannot hide a worse result."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.preprocessing import scale
from sklearn.utils.extmath import row_norms

from .inputs import Inputs


def sum_values(inputs: Inputs, result: Any) -> float:
    return np.sum(result, dtype="f8")


def compute_inertia(inputs: Inputs, model: Any, weights: Any = 1.0) -> float:
    """Return the inertia of a fitted model, or of a tuple whose first item is the centers."""
    centers = np.asarray(model[0] if isinstance(model, tuple) else model.cluster_centers_, "f8")
    return np.sum(weights * pairwise_distances_argmin_min(inputs.rows.astype("f8", copy=False), centers)[1] ** 2)


def compute_weighted_inertia(inputs: Inputs, model: Any) -> float:
    return compute_inertia(inputs, model, inputs.weights)


def compute_cosine_cost(inputs: Inputs, model: Any) -> float:
    return cdist(inputs.rows, model.cluster_centers_, "cosine").min(axis=1).sum()


def sum_problem_inertias(inputs: Inputs, centers: Any) -> float:
    pairs = zip(inputs.problems, centers, strict=True)
    return sum(cdist(rows, problem_centers, "sqeuclidean").min(axis=1).sum() for rows, problem_centers in pairs)


def compute_incomplete_inertia(inputs: Inputs, centers: np.ndarray) -> float:
    """Return the inertia of `inputs.incomplete_rows` over the values that are present."""
    return np.min([np.nansum((inputs.incomplete_rows - center) ** 2, axis=1) for center in centers], axis=0).sum()


def sum_min_sq_distances(inputs: Inputs, distances: np.ndarray) -> float:
    return np.sum(distances.min(axis=1) ** 2)


def compute_label_inertia(inputs: Inputs, labels: Any) -> float:
    """Return the within-cluster sum of squares of `labels`."""
    rows = inputs.rows.astype("f8", copy=False)
    labels = np.ravel(labels)
    sums = sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels))))) @ rows
    return row_norms(rows, True).sum() - (row_norms(sums, True) / np.bincount(labels).clip(1)).sum()


def compute_standardized_label_inertia(inputs: Inputs, labels: Any) -> float:
    return compute_label_inertia(Inputs(scale(inputs.rows), inputs.k), labels)


def compute_kprototypes_cost(inputs: Inputs, labels: np.ndarray) -> float:
    """Return the within-cluster sum of squares, plus 1 for each category that differs from its cluster's mode."""
    numeric = inputs.mixed_frame.select_dtypes("number")
    categorical = inputs.mixed_frame.select_dtypes(exclude="number")
    n_matches = sum(
        categorical[name].groupby(labels).value_counts().groupby(level=0).max().sum() for name in categorical
    )
    return compute_label_inertia(Inputs(numeric.to_numpy(), inputs.k), labels) + categorical.size - n_matches
