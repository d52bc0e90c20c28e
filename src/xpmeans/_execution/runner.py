"""The entry point that runs a task on an in-memory or a sharded matrix."""

from collections.abc import Callable
from typing import Any

from xpmeans._backends.metric import EUCLIDEAN, Metric
from xpmeans._backends.sharded import ShardedMatrix
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.local_runner import run_local_task
from xpmeans._execution.sharded.dataset import open_sharded_dataset
from xpmeans._utils.array_api import Array, activate_array_device
from xpmeans._validation.arrays import check_weights
from xpmeans._validation.parameters import RandomGenerator, Resources


def run_task[T](
    task: Callable[[Dataset], T],
    X: Array,
    sample_weight: Any,
    n_centers: int,
    resources: Resources,
    rng: RandomGenerator | None = None,
    metric: Metric = EUCLIDEAN,
) -> T:
    """Validate `sample_weight`, and return `task(dataset)` for a matrix `X` from `adapt_matrix` or `check_matrix`.

    Pass the `rng` that `task` draws from, so that it can be reset if `task` restarts after running out of GPU memory.
    """
    if isinstance(X, ShardedMatrix):
        with open_sharded_dataset(X, sample_weight, n_centers, resources, metric) as dataset:
            return task(dataset)
    with activate_array_device(sample_weight):
        weights = None if sample_weight is None else check_weights(sample_weight, X.shape[0])
    return run_local_task(task, X, weights, n_centers, resources, rng, metric)
