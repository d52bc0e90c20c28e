"""The stability of each cluster under resampling (Hennig, "Cluster-wise assessment of cluster stability", 2007)."""

import math
from typing import Any

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans.tables._explanations.clustered_table import ClusteredTable
from xpmeans.tables._fitting import refit_rows

MIN_SAMPLE_ROWS = 2_000
MAX_SAMPLE_ROWS = 10_000
MIN_RESAMPLES = 10
MAX_RESAMPLES = 20
MAX_WORK = 4 * 10**7  # resamples x rows x features x clusters, unless the minimums above exceed it
MIN_STABLE_SIMILARITY = 0.75
MIN_BORDERLINE_SIMILARITY = 0.6


def compute_stability(table: ClusteredTable) -> Array:
    """Return each cluster's mean Jaccard similarity to its best match in refits on bootstrap resamples, (k,).

    The similarity counts each resampled row once, by its weight. A resample without a row of the cluster is skipped.
    """
    k = table.k
    if k == 1:
        return np.ones(1)
    max_total_rows = MAX_WORK // (len(table.fit.features) * k)
    sample = table.draw_sample(min(MAX_SAMPLE_ROWS, max(MIN_SAMPLE_ROWS, max_total_rows // MIN_RESAMPLES)))
    n_rows = len(sample.labels)
    n_resamples = min(MAX_RESAMPLES, max(MIN_RESAMPLES, max_total_rows // n_rows))
    options = _build_refit_options(table, n_rows)
    is_weighted = not sample.is_uniform and options.get("min_size") is None and options.get("max_size") is None
    similarities = []
    for seed in range(n_resamples):
        rng = np.random.default_rng(seed)
        rows = np.sort(rng.integers(n_rows, size=n_rows))
        weights = sample.weights[rows] if is_weighted else None
        labels = refit_rows(
            table.dataset, table.fit, sample.matrix_indices[rows], weights, options | {"random_state": rng}
        )
        distinct_rows, first_indices = np.unique(rows, return_index=True)
        similarities.append(
            compute_best_jaccard(sample.labels[distinct_rows], labels[first_indices], sample.weights[distinct_rows], k)
        )
    counts = np.isfinite(similarities).sum(axis=0)
    return np.divide(np.nansum(similarities, axis=0), counts, out=np.full(k, np.nan), where=counts > 0)


def _build_refit_options(table: ClusteredTable, n_rows: int) -> dict[str, Any]:
    """Return the user's options, adapted to a resample of `n_rows` rows."""
    options = table.fit_options | table.resources | {"verbose": False}
    if options.get("effort") == "thorough":  # a hundred times the swap trials, in every refit
        options["effort"] = "refined"
    for name, round_size in ("min_size", math.floor), ("max_size", math.ceil):
        if options.get(name) is not None:
            options[name] = round_size(options[name] * n_rows / len(table.fit.labels))
    return options


def compute_best_jaccard(labels: Array, other_labels: Array, weights: Array, k: int) -> Array:
    """Return the largest Jaccard similarity of each of `k` clusters to any other cluster; NaN if it has no row."""
    pairs, pair_indices = np.unique(labels.astype(np.int64) * k + other_labels, return_inverse=True)
    clusters, other_clusters = np.divmod(pairs, k)
    intersections = np.bincount(pair_indices, weights)
    unions = np.bincount(labels, weights)[clusters] + np.bincount(other_labels, weights)[other_clusters] - intersections
    similarities = np.full(k, np.nan)
    np.fmax.at(similarities, clusters, intersections / unions)
    return similarities


def describe_stability(similarity: float) -> str:
    """Return the word for a mean Jaccard similarity, as it is shown with two decimals."""
    if math.isnan(similarity):
        return "unknown"
    similarity = round(similarity, 2)
    if similarity >= MIN_STABLE_SIMILARITY:
        return "stable"
    return "borderline" if similarity >= MIN_BORDERLINE_SIMILARITY else "unstable"
