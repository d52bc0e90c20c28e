"""The `n_init` restarts of a small fit, on the solver for many problems, whose iterations make no Python calls."""

import numpy as np

from xpmeans._backends import dispatch
from xpmeans._execution.dataset import Dataset
from xpmeans._kmeans.context import FitContext, Initialization
from xpmeans._kmeans.fit_config import KMeansConfig
from xpmeans._kmeans.initialization.kmeans_plusplus import create_single_problem_batch
from xpmeans._kmeans.multi.search import BatchSearch, SearchOptions
from xpmeans._utils.array_api import Array

MIN_RESTARTS = 8  # fewer save too little time to justify compiling more kernels
# The n_samples * n_features * n_clusters up to which the solver is faster than separate runs.
MAX_WORK = {"plain": 2**21, "refined": 2**18}


def is_applicable(dataset: Dataset, X: Array, config: KMeansConfig) -> bool:
    """Return whether to call `initialize_from_best_restart` once, instead of doing `config.n_init` runs."""
    return (
        config.n_init >= MIN_RESTARTS
        and config.init.is_builtin
        and isinstance(X, np.ndarray)
        and X.shape[1] > 1
        and dispatch.MAX_WORK_FOR_BRUTE_FORCE < X.size * config.n_clusters <= MAX_WORK.get(config.effort, 0)
        and dispatch.uses_cpu_problem_batch(dataset.compute_device.xp)
        and config.metric.p == 2
        and not (config.metric.omits_nan or config.size_constraints or config.project_centers or config.n_fixed)
    )


def initialize_from_best_restart(context: FitContext, _: Array | None) -> Initialization:
    """Do all runs, and return the start of the best one's iterations. The final run repeats them for `history_`."""
    backend = context.backend
    context.dataset.validate_sample(backend)
    batch = create_single_problem_batch(backend)
    options = SearchOptions.from_config(context.config, is_weighted=backend.weights is not None)
    search = BatchSearch(batch, np.array([context.n_clusters]), context.n_clusters, options)
    return Initialization(search.run_restarts()[1][0])
