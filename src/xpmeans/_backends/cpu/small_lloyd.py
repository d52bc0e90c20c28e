"""Lloyd's algorithm on so few rows that setting up a backend, and its Python calls, would take most of the time.

The compiled loop calls the kernels of `BruteForceBackend` in the order of `run_lloyd`, so the results are identical.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cancellation import MAX_CANCELLATION_RATIO, MAX_RECOMPUTATIONS
from xpmeans._backends.cpu.cluster_stats import accumulate_cluster_stats, update_centers
from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.distances import compute_distance_matrix
from xpmeans._backends.cpu.rows import NO_ROW_INDICES, NO_WEIGHTS, DenseRows, as_kernel_array
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.types import COUNT_COLUMN, FIRST_SUM_COLUMN, SQ_SUM_COLUMN
from xpmeans._utils.array_api import Array

MAX_ITERATIONS = 1000  # limits the history's size and the latency of Ctrl-C


class SmallLloydResult(NamedTuple):
    """A finished fit, in the input's units."""

    centers: Array  # (n_clusters, n_features)
    labels: Array  # (n_samples,) int32
    inertia: float
    history: Array  # (n_iter, 3) float64: the inertia, the squared shift and the number of reassigned rows
    converged: bool


class Workspace(NamedTuple):
    """Scratch for `_run_iterations`."""

    sq_distances: Any  # (n_samples, n_clusters) float64
    row_lists: Any  # (4, n_samples) int32 zeros: labels, accumulated labels, changed rows and their source labels
    stats: Any  # (2, n_clusters, FIRST_SUM_COLUMN + n_features) float64 zeros: the totals and their changes
    points: Any  # (2, n_clusters, n_features) float64 zeros: the shift points and the means
    is_stale: Any  # (n_clusters,) bool


@kernel
def _run_iterations(
    rows: DenseRows, weights: Array, centers: Array, threshold: float, workspace: Workspace, history: Array
) -> int:
    """Iterate until the squared shift is at most `threshold`. Return the iteration count, or 0 for an empty cluster.

    centers : (n_clusters, n_features) float64, updated in place.
    history : (max_iter, 3) float64, output: the inertia, the squared shift and the number of reassigned rows.
    """
    labels, accumulated_labels = workspace.row_lists[0], workspace.row_lists[1]
    row_indices, source_labels = workspace.row_lists[2], workspace.row_lists[3]
    totals, deltas = workspace.stats[0], workspace.stats[1]
    shift_points, means = workspace.points[0], workspace.points[1]
    is_stale = workspace.is_stale
    start = np.intp(0)  # a literal would compile the called kernels again
    for iteration in range(len(history)):
        compute_distance_matrix(rows, start, centers, workspace.sq_distances, labels)
        count = start
        for row in range(len(labels)):
            row_indices[count] = row
            source_labels[count] = accumulated_labels[row]
            count += (labels[row] != accumulated_labels[row]) | (iteration == 0)
            accumulated_labels[row] = labels[row]
        history[iteration, 2] = count
        n_sources = count if iteration else 0
        for n_recomputations in range(MAX_RECOMPUTATIONS + 1):
            sources = source_labels[:n_sources]
            accumulate_cluster_stats(rows, weights, shift_points, start, count, row_indices, labels, sources, deltas)
            for cluster in range(len(totals)):
                is_replaced = n_recomputations > 0 and is_stale[cluster]
                for column in range(totals.shape[1]):
                    totals[cluster, column] = (0.0 if is_replaced else totals[cluster, column]) + deltas[
                        cluster, column
                    ]
                    deltas[cluster, column] = 0
            n_stale, n_empty, history[iteration, 0], _, history[iteration, 1] = update_centers(
                totals, shift_points, centers, MAX_CANCELLATION_RATIO, means, is_stale
            )
            if n_empty:
                return 0
            if not n_stale:
                break
            for cluster in range(len(totals)):
                for column in range(means.shape[1] if is_stale[cluster] else 0):
                    shift_points[cluster, column] = means[cluster, column]
            count = n_sources = start
            for row in range(len(labels)):
                row_indices[count] = row
                count += is_stale[labels[row]]
        for cluster in range(len(centers)):
            for column in range(centers.shape[1]):
                centers[cluster, column] = means[cluster, column]
        if history[iteration, 1] <= threshold:
            return iteration + 1
    return len(history)


def _accumulate_stats(rows: DenseRows, weights: Array, shift_points: Array, labels: Array) -> Array:
    """Return the statistics of all rows."""
    totals = np.zeros((len(shift_points), FIRST_SUM_COLUMN + shift_points.shape[1]))
    accumulate_cluster_stats(
        rows, weights, shift_points, 0, len(labels), NO_ROW_INDICES, labels, NO_ROW_INDICES, totals
    )
    return totals


def _compute_mean_variance(rows: DenseRows) -> float:
    """Return the mean of the unweighted feature variances. Shifting by a row loses at most log2(n_samples) bits."""
    n_samples = len(rows.X)
    totals = _accumulate_stats(rows, NO_WEIGHTS, rows.X[:1] * rows.scale, np.zeros(n_samples, np.int32))[0]
    sums = totals[FIRST_SUM_COLUMN:]
    return max(0.0, float(totals[SQ_SUM_COLUMN] - sums.dot(sums) / n_samples)) / rows.X.size


@np.errstate(all="ignore")
def try_run_lloyd(
    X: Array, weights: Array | None, centers: Array, max_iter: int, tol: float
) -> SmallLloydResult | None:
    """Fit `X` from `centers`, and label its rows. All arrays are NumPy arrays in the input's units.

    Return None if the fit needs the general code: for a value that is not finite or is huge, or for an empty cluster.
    """
    result_dtype = np.float32 if X.dtype.kind == "f" and X.itemsize <= 4 else np.float64
    X = np.ascontiguousarray(X, np.float64)
    centers = np.ascontiguousarray(centers, np.float64)
    max_abs = float(np.maximum(np.abs(X).max(), np.abs(centers).max()))
    scaling = Scaling.from_max_abs(max_abs, has_float64=True, rows_fit_float32=False)
    if not math.isfinite(max_abs) or scaling.exponent < 0:
        return None
    rows = DenseRows(as_kernel_array(X), scaling.scale)
    centers = centers * rows.scale
    weight_exponent = 0 if weights is None else min(-math.frexp(weights.max())[1], 1000)
    weights = NO_WEIGHTS if weights is None else np.multiply(weights, 2.0**weight_exponent, dtype=np.float64)
    n_clusters, n_features = centers.shape
    workspace = Workspace(
        np.empty((len(X), n_clusters)),
        np.zeros((4, len(X)), np.int32),
        np.zeros((2, n_clusters, FIRST_SUM_COLUMN + n_features)),
        np.zeros((2, n_clusters, n_features)),
        np.empty(n_clusters, np.bool_),
    )
    threshold = tol and tol * _compute_mean_variance(rows)
    history = np.empty((min(max_iter, MAX_ITERATIONS), 3))
    n_iter = _run_iterations(rows, weights, centers, threshold, workspace, history)
    converged = n_iter > 0 and history.item(n_iter - 1, 1) <= threshold
    if not (converged or n_iter == max_iter):
        return None

    rounded_centers = (centers / rows.scale).astype(result_dtype, copy=False)
    centers = np.multiply(rounded_centers, rows.scale, dtype=np.float64)
    labels = np.empty(len(X), np.int32)
    compute_distance_matrix(rows, 0, centers, workspace.sq_distances, labels)
    totals = _accumulate_stats(rows, weights, centers, labels)
    if 0 in totals[:, COUNT_COLUMN].tolist():
        return None
    cost_exponent = -2 * scaling.exponent - weight_exponent
    history = np.ldexp(history[:n_iter], (cost_exponent, -2 * scaling.exponent, 0))
    inertia = float(np.ldexp(np.sort(totals[:, SQ_SUM_COLUMN]).sum(), cost_exponent))
    return SmallLloydResult(rounded_centers, labels, inertia, history, converged)
