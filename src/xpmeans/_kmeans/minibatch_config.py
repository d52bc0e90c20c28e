"""The parameters of mini-batch k-means, and its state between batches."""

from dataclasses import dataclass
from typing import NamedTuple

from xpmeans._backends.metric import Metric
from xpmeans._kmeans.fit_config import InitSpec
from xpmeans._utils.array_api import Array
from xpmeans._validation.parameters import RandomGenerator, Resources


class MiniBatchConfig(NamedTuple):
    """The validated parameters of `MiniBatchKMeans`."""

    n_clusters: int
    init: InitSpec
    batch_size: int
    init_size: int
    n_init: int
    max_iter: int
    tol: float
    max_no_improvement: int | None
    reassignment_ratio: float
    metric: Metric
    compute_labels: bool
    verbose: bool
    resources: Resources
    rng: RandomGenerator


@dataclass
class MiniBatchState:
    """The state between two batches, except the centers."""

    counts: Array  # (n_clusters,) NumPy: the total weight that each center has averaged
    n_steps: int = 0
    n_rows_since_reassignment: int = 0
    count_factors: Array | None = None  # (n_clusters,) NumPy: the last results of `_compute_count_factors`, or 1
    mean_norms: Array | None = None  # (n_clusters,) NumPy: those of `SphericalRunningMeans`, with the cosine metric
