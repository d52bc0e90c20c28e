"""Score the models of a sweep, rank their k, and test for cluster structure."""

import math
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from xpmeans._backends.array_api.masked import MaskedBackend
from xpmeans._backends.metric import Metric
from xpmeans._estimators.kmeans import KMeans
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.inference import predict_nearest_labels
from xpmeans._kmeans.initialization.coreset import draw_subsample
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._utils.progress import Progress
from xpmeans._validation.parameters import RandomGenerator
from xpmeans.choosing._density_dips import is_outlier_split
from xpmeans.choosing._oversplitting import find_separated_k
from xpmeans.choosing._scores import SweepScores, build_valid_clusterings, score_clusterings
from xpmeans.choosing._selection import RELIABLE_MEAN_CLUSTER_SIZE, Selection, recommend_k, select_k
from xpmeans.choosing._structure import draw_structure_sample, has_cluster_structure
from xpmeans.choosing._sweep import SweepInput
from xpmeans.metrics._labeled_data import Clustering

N_STRUCTURE_TESTS = 2  # only the top-ranked values of k are tested: each extra test raises the false positive rate
MIN_DIVIDED_FRACTION = 0.15  # of the rows, in the second-largest cluster; a heavy tail has fewer
MIN_IMPUTED_ROWS = 2**11
MAX_IMPUTED_ROWS = 2**13
MAX_IMPUTED_VALUES = 2**22


class Evaluation(NamedTuple):
    """The recommended k, and the evidence for it."""

    scores: SweepScores
    selection: Selection
    is_structured: bool
    recommended_k: int | None = None  # the best k of 2 or more
    oversplit_k: int | None = None  # the k that the methods preferred, if it only cuts those clusters into segments
    imputed_fraction: float = 0.0  # of the values on which the indices were computed


class ScoredRows(NamedTuple):
    """The complete rows on which the indices are computed."""

    matrix: Array
    weights: Array | None
    is_subsample: bool = False
    imputed_fraction: float = 0.0


def evaluate_sweep(
    sweep: SweepInput, models: dict[int, KMeans], rng: RandomGenerator, progress: Progress, metric: Metric
) -> Evaluation:
    """Evaluate the `models` of `sweep` with k > 1. If `metric` omits NaN, `models` must include k = 1."""
    # The fits have already warned if the device is unavailable.
    resources = sweep.template._get_resources()._replace(quiet=True)
    split_models = {k: model for k, model in models.items() if k > 1}
    rows = ScoredRows(sweep.matrix, sweep.sample_weight)
    sample_labels = None
    if metric.omits_nan:
        rows = run_task(partial(_draw_imputed_rows, rng=rng), rows.matrix, rows.weights, 1, resources, rng, metric)
        sample_labels = {
            k: predict_nearest_labels(rows.matrix, to_numpy(model.cluster_centers_), resources)
            for k, model in split_models.items()
        }

    def evaluate_dataset(dataset: Dataset) -> Evaluation:
        clusterings = build_valid_clusterings(
            dataset, split_models, sample_labels, is_weighted=rows.weights is not None
        )
        scores = score_clusterings(clusterings, rng, progress)
        if not clusterings:
            return Evaluation(scores, Selection({}, [], 1.0), is_structured=False)
        unexplained_variance = scores.unexplained_variance
        if metric.omits_nan and 0 < models[1].inertia_ < math.inf:  # imputation adds noise, which would create elbows
            fractions = {k: models[k].inertia_ / models[1].inertia_ for k in clusterings}
            scores = scores._replace(unexplained_variance=fractions)
        if rows.is_subsample:
            sizes = {k: c.sizes * (sweep.matrix.shape[0] / dataset.n_samples) for k, c in clusterings.items()}
            sample_size = scores.silhouette_sample_size or dataset.n_samples
            scores = scores._replace(cluster_sizes=sizes, silhouette_sample_size=sample_size)
        sample = draw_structure_sample(clusterings[max(clusterings)], rng)
        selection = select_k(scores, sample.n_independent_rows, has_repeated_rows=sample.has_repeated_rows)
        candidate_ks = _skip_outlier_splits(selection.ranked_ks, clusterings)
        is_structured = any(
            has_cluster_structure(clusterings[k], sample, unexplained_variance[k], resources.n_threads)
            for k in candidate_ks[:N_STRUCTURE_TESTS]
        )
        if is_structured:
            selection = selection._replace(ranked_ks=candidate_ks)
        k = recommend_k(scores, selection, is_structured=is_structured)
        if is_structured and k != selection.sharp_elbow_k and (separated_k := find_separated_k(k, clusterings, sample)):
            return Evaluation(scores, selection, is_structured, separated_k, k, rows.imputed_fraction)
        return Evaluation(scores, selection, is_structured, k, None, rows.imputed_fraction)

    n_centers = max(1, sum(split_models))
    complete_metric = metric._replace(omits_nan=False)
    return run_task(evaluate_dataset, rows.matrix, rows.weights, n_centers, resources, rng, complete_metric)


def _skip_outlier_splits(ranked_ks: list[int], clusterings: dict[int, Clustering]) -> list[int]:
    """Replace each k that only separates outliers from all other rows by the smallest k that divides those rows."""

    def divides_rows(sizes: Array) -> bool:
        return bool(np.sort(sizes)[-2] >= max(RELIABLE_MEAN_CLUSTER_SIZE, MIN_DIVIDED_FRACTION * sizes.sum()))

    replacement = next((k for k, clustering in clusterings.items() if divides_rows(clustering.sizes)), None)
    ks = (replacement if is_outlier_split(clusterings[k].sizes) else k for k in ranked_ks)
    return list(dict.fromkeys(filter(None, ks)))


def _draw_imputed_rows(dataset: Dataset, rng: RandomGenerator) -> ScoredRows:
    """Return rows of a dataset with NaN, completed from their nearest neighbors, on the host.

    Completing them from each model's centers instead would favor large k, and create gaps in unimodal data.
    """
    backend = dataset.build_backend()
    size = min(MAX_IMPUTED_ROWS, max(MIN_IMPUTED_ROWS, MAX_IMPUTED_VALUES // backend.n_features))
    sample = cast(MaskedBackend, draw_subsample(dataset, backend, size, rng).backend)
    is_subsample = sample.n_samples < backend.n_samples
    is_missing = np.isnan(to_numpy(sample.read_points(sample.all_rows)))
    matrix = to_numpy(dataset.unscale_centers(sample.get_scaled_rows(sample.all_rows)))
    if sample.weights is None:
        return ScoredRows(matrix, None, is_subsample, is_missing.mean())
    weights = to_numpy(sample.weights if is_subsample else dataset.unscale_weights(sample.weights))
    has_weight = weights > 0
    weights = None if np.allclose(weights[has_weight], 1) else weights[has_weight]
    return ScoredRows(matrix[has_weight], weights, is_subsample, is_missing[has_weight].mean())
