"""Labels, inertia and distances of a validated matrix against fixed centers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.device import find_input_gpu
from xpmeans._backends.dispatch import try_compute_distances_directly, try_find_neighbors_directly, try_run_cached_pass
from xpmeans._backends.gpu_dispatch import label_resident_rows
from xpmeans._backends.metric import EUCLIDEAN, Metric
from xpmeans._backends.sharded import ShardedMatrix
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.memory_plan import DEFAULT_WORKING_MEMORY
from xpmeans._execution.missing_values import run_with_nan_policy
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.assignment import assign_nearest, create_single_pass_assigner
from xpmeans._kmeans.cluster_stats import summarize_clusters
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.arrays import check_matrix
from xpmeans._validation.parameters import Resources

CENTERS_ATTRIBUTE = "cluster_centers_"  # the name of fitted centers in error messages


def map_over_blocks(
    function: Callable[..., Array], X: ShardedMatrix, meta: Array, centers: Array, resources: Resources, metric: Metric
) -> Array:
    """Apply `function` to each block of `X`. The empty array `meta` has the result's dtype and trailing shape."""
    centers = to_numpy(centers).copy()  # a lazy result may be computed after the model has changed
    task = partial(_apply_to_block, function, centers=centers, resources=resources, metric=metric)
    return X.map_blocks(task, meta, resources.working_memory or DEFAULT_WORKING_MEMORY, resources.n_threads)


def _apply_to_block(
    function: Callable[..., Array], block: Array, n_threads: int, centers: Array, resources: Resources, metric: Metric
) -> Array:
    """Validate one block and call `function` on it, without device fallback warnings."""
    return function(check_matrix(block), centers, resources._replace(n_threads=n_threads, quiet=True), metric)


def predict_nearest_labels(X: Array, centers: Array, resources: Resources, metric: Metric = EUCLIDEAN) -> Array:
    """Return the index of each row's nearest center, (n_samples,) int32."""
    if isinstance(X, ShardedMatrix):
        return map_over_blocks(predict_nearest_labels, X, np.empty(0, np.int32), centers, resources, metric)
    return run_with_nan_policy(partial(_predict_in_memory, X, centers, resources), metric)


def try_run_host_pass[T](
    task: Callable[[Backend, Array], T], X: Array, centers: Array, resources: Resources, metric: Metric
) -> T | None:
    """Return `task(backend, scaled_centers)` without building a `Dataset`, or None if the call needs one."""
    if resources.device not in (None, "cpu"):
        return None
    working_memory = resources.working_memory or DEFAULT_WORKING_MEMORY
    return try_run_cached_pass(task, X, centers, metric, working_memory, resources.n_threads)


def allows_direct_kernels(resources: Resources, metric: Metric) -> bool:
    """Return whether the parameters of a call allow the CPU kernels that handle small input without a backend."""
    return metric == EUCLIDEAN and resources.device in (None, "auto", "cpu")


def _predict_in_memory(X: Array, centers: Array, resources: Resources, metric: Metric) -> Array:
    if allows_direct_kernels(resources, metric) and (
        neighbors := try_find_neighbors_directly(X, centers, 1, with_distances=False)
    ):
        return neighbors[1].ravel()
    if (labels := try_run_host_pass(assign_nearest, X, centers, resources, metric)) is not None:
        return labels
    gpu = find_input_gpu(X, resources.device) if metric == EUCLIDEAN and resources.working_memory is None else None
    if gpu and hasattr(centers, "__dlpack__") and (labels := label_resident_rows(gpu, X, centers)) is not None:
        return labels

    def label_dataset(dataset: Dataset) -> Array:
        validated_centers = dataset.check_centers(centers, CENTERS_ATTRIBUTE)
        dataset.single_pass = True
        labels = dataset.run_without_scan(
            lambda backend: assign_nearest(backend, dataset.scale_centers(validated_centers))
        )
        return dataset.export_labels(labels)

    return run_task(label_dataset, X, None, centers.shape[0], resources, metric=metric)


predict_block_labels = partial(_apply_to_block, predict_nearest_labels)


def compute_total_inertia(
    X: Array, centers: Array, sample_weight: Any, resources: Resources, metric: Metric = EUCLIDEAN
) -> float:
    """Return the inertia of `X` with every row assigned to its nearest center."""

    def score_dataset(dataset: Dataset) -> float:
        validated_centers = dataset.check_centers(centers, CENTERS_ATTRIBUTE)
        dataset.single_pass = True

        def compute_scaled_inertia(backend: Backend) -> float:
            scaled_centers = dataset.scale_centers(validated_centers)
            return summarize_clusters(
                backend, scaled_centers, create_single_pass_assigner(backend).assign(scaled_centers)
            ).inertia

        return float(dataset.unscale_costs([dataset.run_without_scan(compute_scaled_inertia)])[0])

    return run_with_nan_policy(
        partial(run_task, score_dataset, X, sample_weight, centers.shape[0], resources, None), metric
    )


def compute_distance_matrix(
    X: Array, Y: Array | None, y_name: str, metric: Metric, resources: Resources, *, in_float64: bool = False
) -> Array:
    """Return the (n_samples_X, n_samples_Y) distance matrix. `Y=None` means `X`; `y_name` names `Y` in errors.

    The result is float32 if that represents both matrices, and otherwise the widest float. `in_float64` computes in
    float64 regardless, which keeps the results in the order of the true distances.
    """
    if resources.device in (None, "cpu") and not metric.omits_nan:
        working_memory = resources.working_memory or DEFAULT_WORKING_MEMORY
        distances = try_compute_distances_directly(
            X, Y, metric, working_memory, resources.n_threads, use_float64=in_float64
        )
        if distances is not None:
            return distances

    def compute_distances(dataset: Dataset) -> Array:
        validated_Y = None if Y is None else dataset.check_second_matrix(Y, y_name)
        backend = dataset.build_backend()
        dtype = backend.compute_dtype if in_float64 else dataset.result_dtype
        if isinstance(validated_Y, SparseView) and not isinstance(backend.X, SparseView):
            # The sparse operand determines the backend.
            transposed = dataset.build_backend_for(validated_Y, None, backend.working_memory).create_pairwise_distances(
                metric, dtype
            )
            return dataset.to_input_namespace(transposed.compute_matrix(backend.X, dataset.result_dtype).T)
        return dataset.to_input_namespace(
            backend.create_pairwise_distances(metric, dtype).compute_matrix(validated_Y, dataset.result_dtype)
        )

    dataset_metric = metric if metric.omits_nan else EUCLIDEAN
    return run_task(compute_distances, X, None, (X if Y is None else Y).shape[0], resources, metric=dataset_metric)


def get_block_distance_dtype(X: ShardedMatrix, centers: Array) -> type[np.floating[Any]]:
    """Return the dtype of the distances from the blocks of `X` to `centers`."""
    fits_float32 = centers.dtype == np.float32 and X.dtype.kind == "f" and X.dtype.itemsize <= 4
    return np.float32 if fits_float32 else np.float64


def compute_distances_to_centers(X: Array, centers: Array, resources: Resources, metric: Metric = EUCLIDEAN) -> Array:
    """Return the distance from each row to each center, (n_samples, n_clusters)."""
    if isinstance(X, ShardedMatrix):
        meta = np.empty((0, centers.shape[0]), get_block_distance_dtype(X, centers))
        return map_over_blocks(compute_distances_to_centers, X, meta, centers, resources, metric)
    centers = check_matrix(centers, CENTERS_ATTRIBUTE)
    compute = partial(compute_distance_matrix, X, centers, CENTERS_ATTRIBUTE, resources=resources, in_float64=True)
    return run_with_nan_policy(compute, metric)
