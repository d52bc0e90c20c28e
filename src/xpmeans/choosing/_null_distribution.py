"""Compare the variance that a clustering explains with the variance that k-means explains in unimodal reference data.

The first reference is a uniform box, which has no density dips but is easy to partition. It is the null distribution of
the gap statistic (Tibshirani, Walther and Hastie 2001), matched to the principal variances instead of the ranges, which
heavy tails would inflate. Skewed distributions and those with corners are even easier to partition, so the second
reference is a uniform simplex.
"""

import math
from collections.abc import Callable, Iterator
from statistics import fmean, stdev

import numpy as np

from xpmeans._kmeans import fitting
from xpmeans._kmeans.fit_config import InitSpec, KMeansConfig
from xpmeans._utils.array_api import Array
from xpmeans._validation.parameters import RandomGenerator, Resources

MIN_LOG_ODDS_EXCESS = 0.1
CRITICAL_Z_SCORE = 2.33  # one-sided significance level of 0.01
MIN_REFERENCE_DATASETS = 3
MAX_REFERENCE_DATASETS = 32


def exceeds_null_distributions(
    unexplained_variance: float, variance_ratios: Array, n_rows: int, k: int, resources: Resources, *, use_simplex: bool
) -> bool:
    """Return whether a clustering explains significantly more variance than k-means does in the reference data.

    unexplained_variance : within-cluster fraction of the total variance.
    variance_ratios : (n_components,) fraction of the total variance along each principal axis of the data.
    n_rows : number of rows of each reference dataset.
    use_simplex : whether the clustering must also exceed the second reference.
    """
    rng = np.random.default_rng(0)  # fixed, so that a borderline result does not depend on `random_state`
    n_components = len(variance_ratios)

    def sample_box() -> Array:
        return rng.random((n_rows, n_components))

    def sample_simplex() -> Array:
        return rng.dirichlet(np.ones(n_components + 1), n_rows)[:, 1:]

    def exceeds_reference(sample_reference: Callable[[], Array]) -> bool:
        null_values = (
            _fit_reference(sample_reference(), variance_ratios, k, resources, rng)
            for _ in range(MAX_REFERENCE_DATASETS)
        )
        return _run_sequential_test(unexplained_variance, null_values)

    return exceeds_reference(sample_box) and (not use_simplex or exceeds_reference(sample_simplex))


def _fit_reference(
    reference: Array, variance_ratios: Array, k: int, resources: Resources, rng: RandomGenerator
) -> float:
    """Rescale `reference` to exactly `variance_ratios`, fit k-means, and return the unexplained variance fraction."""
    reference = np.linalg.qr(reference - reference.mean(axis=0))[0] * np.sqrt(variance_ratios)
    config = KMeansConfig(n_clusters=k, init=InitSpec("k-means++"), resources=resources, rng=rng, effort="refined")
    result = fitting.fit_kmeans(reference, config)
    return result.inertia + 1 - variance_ratios.sum()


def _run_sequential_test(unexplained_variance: float, null_values: Iterator[float]) -> bool:
    """Return whether `unexplained_variance` is significantly below `null_values`, and stop early in a clear case."""
    observed_log_odds = _compute_log_odds(unexplained_variance)
    null_log_odds = [_compute_log_odds(next(null_values)) for _ in range(MIN_REFERENCE_DATASETS - 1)]
    for null_value in null_values:
        null_log_odds.append(_compute_log_odds(null_value))
        excess = observed_log_odds - fmean(null_log_odds)
        null_std = stdev(null_log_odds)
        # `null_std` is imprecise for a few datasets, so the thresholds for stopping early are wide.
        if not -null_std < excess - MIN_LOG_ODDS_EXCESS < 6 * CRITICAL_Z_SCORE * null_std:
            break
    return excess > max(MIN_LOG_ODDS_EXCESS, CRITICAL_Z_SCORE * null_std)


def _compute_log_odds(unexplained_variance: float) -> float:
    """Return log(explained / unexplained variance), clipped to a finite value."""
    unexplained_variance = min(max(unexplained_variance, 1e-15), 1 - 1e-15)
    return math.log((1 - unexplained_variance) / unexplained_variance)
