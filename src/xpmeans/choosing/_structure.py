"""Test a clustering against the null hypothesis that the data is unimodal.

The first test looks for a density dip between neighboring clusters (`_density_dips`). With few rows, a dip may be due
to chance or be an artifact of k-means, so inconclusive cases go to a second test (`_null_distribution`), which compares
the explained variance with that of k-means on uniform reference data.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.euclidean import compute_sq_norms
from xpmeans._kmeans.initialization import sampling
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._utils.pca import compute_principal_components
from xpmeans._validation.parameters import RandomGenerator, Resources
from xpmeans.choosing._density_dips import MAX_DENSITY_RATIO, DensityDip, compute_dip_z_score, iter_density_dips
from xpmeans.choosing._null_distribution import exceeds_null_distributions
from xpmeans.choosing._scores import draw_row_indices
from xpmeans.metrics._labeled_data import Clustering

SAMPLE_VALUES = 2**20  # target for rows x features in the sample
MIN_SAMPLE_ROWS = 2000
MIN_DISCRETE_STEPS = 3  # a column with fewer steps between distinct values is treated as categorical
WEAK_DIP_Z_SCORE = 2.0
STRONG_DIP_Z_SCORE = 4.0
MIN_STRONG_DIP_CLUSTER_ROWS = 20  # between smaller clusters, k-means itself creates dips
MIN_REPEATED_MEASUREMENTS = 20  # fewer distinct rows are treated as categories


class StructureSample(NamedTuple):
    """The rows on which the test runs."""

    rows: Array  # (n_rows, n_features) scaled, with discrete columns jittered
    row_indices: Array  # (n_rows,) on the device
    added_variance: float  # by the jitter, as a fraction of the total variance
    n_independent_rows: float  # of the whole dataset
    has_repeated_rows: bool


def draw_structure_sample(clustering: Clustering, rng: RandomGenerator) -> StructureSample:
    """Draw rows by weight, enough for `clustering`, which has the largest k."""
    backend = clustering.backend
    n_features = backend.n_features
    size = max(min(MIN_SAMPLE_ROWS, 4 * SAMPLE_VALUES // n_features), SAMPLE_VALUES // (n_features + 16))
    size = int(min(clustering.n_observations, max(size, 200, 20 * clustering.n_clusters)))
    row_indices = backend.to_device_indices(draw_row_indices(clustering, sampling.draw_stratified_quantiles(size, rng)))
    rows = backend.get_scaled_rows(backend.all_rows, row_indices)
    kept = _thin_repeated_rows(rows, backend)
    if kept is not None:
        rows = backend.xp.take(rows, kept, axis=0)
        row_indices = backend.xp.take(row_indices, kept)
    n_independent_rows = clustering.n_observations if kept is None else kept.shape[0]
    rows, added_variance = _jitter_discrete_columns(rows, backend, rng)
    return StructureSample(rows, row_indices, added_variance, n_independent_rows, kept is not None)


def _thin_repeated_rows(rows: Array, backend: Backend) -> Array | None:
    """If `rows` are copies of fewer measurements, return the indices of that many, in proportion to their copies.

    Copies would make every chance gap significant. Rows on a lattice, such as ratings, are equal by chance instead, and
    are all kept: there, no single column identifies a row.
    """
    xp = backend.xp
    coefficients = xp.asarray(np.random.default_rng(0).random(rows.shape[1]), dtype=rows.dtype, device=backend.device)
    keys = xp.sum((rows - rows[0, :]) * coefficients, axis=1)
    order = xp.argsort(keys, stable=True)
    keys = xp.take(keys, order)
    is_first = xp.concat([backend.full(1, True, xp.bool), keys[1:] != keys[:-1]])
    n_distinct = int(xp.count_nonzero(is_first))
    if rows.shape[1] == 1 or not MIN_REPEATED_MEASUREMENTS <= n_distinct <= rows.shape[0] / 2:
        return None
    columns = xp.sort(xp.take(rows, order[is_first], axis=0), axis=0)
    if 2 * int(xp.max(xp.count_nonzero(columns[1:, :] != columns[:-1, :], axis=0))) < n_distinct:
        return None
    quantiles = (np.arange(n_distinct) + 0.5) / n_distinct
    return xp.take(order, backend.to_device_indices(sampling.convert_to_indices(quantiles, rows.shape[0])))


def _count_independent_rows(clustering: Clustering, sample: StructureSample) -> Array:
    """Return the size of each cluster, without the copies of repeated rows."""
    return clustering.sizes * (sample.n_independent_rows / clustering.n_observations)


def iter_sample_dips(clustering: Clustering, sample: StructureSample) -> Iterator[DensityDip]:
    """Yield the density dips of `sample` between the neighboring clusters of `clustering`."""
    backend = clustering.backend
    codes = backend.shards.take_row_values(clustering.codes, sample.row_indices)
    sizes = _count_independent_rows(clustering, sample)
    return iter_density_dips(clustering.centroids, sizes, sample.rows, codes, backend.xp)


def has_cluster_structure(
    clustering: Clustering, structure_sample: StructureSample, unexplained_variance: float, n_threads: int | None
) -> bool:
    """Return whether the clusters are more than segments of a unimodal distribution.

    `unexplained_variance` is the within-cluster fraction of the total variance.
    """
    backend = clustering.backend
    k = clustering.n_clusters
    sample, _, added_variance, n_independent_rows, _ = structure_sample
    sample_size = sample.shape[0]
    unexplained_variance = (unexplained_variance + added_variance) / (1 + added_variance)
    sizes = _count_independent_rows(clustering, structure_sample)

    midpoint_total = 0.0
    endpoint_total = 0.0
    for dip in iter_sample_dips(clustering, structure_sample):
        if dip.is_significant(sample_size, k - 1):
            return True
        midpoint_total += dip.midpoint_count
        endpoint_total += dip.endpoint_count

    # A heavy tail also passes the second test. Its segments differ in size, so unbalanced clusters need a weak dip.
    max_midpoint_total = MAX_DENSITY_RATIO * endpoint_total
    dip_z_score = compute_dip_z_score(midpoint_total, endpoint_total) if midpoint_total < max_midpoint_total else 0
    has_weak_dip = dip_z_score > WEAK_DIP_Z_SCORE
    is_balanced = sizes.max() <= 2 * sizes.min()
    is_dip_possible = compute_dip_z_score(midpoint_total, max_midpoint_total) > -WEAK_DIP_Z_SCORE / 2
    if not (has_weak_dip or (is_balanced and is_dip_possible)):
        return False

    n_components = min(k + 16, 128, sample_size - 1)  # as many dimensions as k clusters can use
    variance_ratios = to_numpy(compute_principal_components(sample, n_components)[1]).astype(np.float64)
    if not variance_ratios.any():  # all variance comes from rows too rare to be sampled, which are therefore separated
        return True
    n_reference_rows = int(min(max(n_independent_rows, k + 1), max(MIN_SAMPLE_ROWS, 100 * k)))
    resources = Resources("cpu", backend.working_memory, n_threads)
    # A small sample cannot distinguish three adjacent clusters from a triangle, and the clusters are far more common.
    may_be_skewed = k != 3 and not (dip_z_score > STRONG_DIP_Z_SCORE and sizes.min() >= MIN_STRONG_DIP_CLUSTER_ROWS)
    return exceeds_null_distributions(
        unexplained_variance, variance_ratios, n_reference_rows, k, resources, use_simplex=may_be_skewed
    )


def _jitter_discrete_columns(sample: Array, backend: Backend, rng: RandomGenerator) -> tuple[Array, float]:
    """Add uniform noise of one step to discrete columns, such as ages or counts, whose steps would look like dips.

    Return the jittered `sample`, and the added variance as a fraction of the total variance.
    """
    xp = backend.xp
    subsample = sample[:: -(-sample.shape[0] // 512), :]
    if subsample.shape[0] < 2 * MIN_DISCRETE_STEPS:
        return sample, 0.0
    subsample = xp.sort(subsample, axis=0)
    differences = subsample[1:, :] - subsample[:-1, :]
    n_steps = xp.count_nonzero(differences, axis=0)
    is_discrete = (n_steps >= MIN_DISCRETE_STEPS) & (2 * n_steps < subsample.shape[0])
    if not xp.any(is_discrete):
        return sample, 0.0
    min_differences = xp.min(xp.where(differences > 0, differences, xp.max(differences)), axis=0)
    step_sizes = min_differences * xp.astype(is_discrete, backend.compute_dtype)
    added_variance = float(compute_sq_norms(step_sizes, xp) / 12 / xp.sum(xp.var(sample - sample[:1, :], axis=0)))
    noise = step_sizes * xp.asarray(rng.random(sample.shape) - 0.5, dtype=backend.compute_dtype, device=backend.device)
    return sample + noise, added_variance
