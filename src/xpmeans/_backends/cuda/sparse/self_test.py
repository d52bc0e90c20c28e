"""The self-test that compares the sparse CUDA backend with the Array API backend. It launches every sparse kernel."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from xpmeans._backends.array_api.backend import ArrayApiBackend
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.cuda.sparse.backend import CudaSparseBackend
from xpmeans._backends.metric import EUCLIDEAN
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._backends.types import FIRST_SUM_COLUMN, Assignment
from xpmeans._utils.array_api import Array, move_array, to_numpy

# More than one tile along each axis, and a multiple of none.
N_SAMPLES = 150
N_FEATURES = 45
N_CLUSTERS = 67
WORKING_MEMORY = 2**24


def check_sparse_kernels(gpu: Gpu, dtype: np.dtype[Any], index_dtype: np.dtype[Any]) -> dict[str, bool]:
    """Return whether each operation, compiled for these value and index dtypes, matches the Array API backend."""
    rng = np.random.default_rng(0)
    # Small integers make exact ties. Rows with the large value are ambiguous in float32.
    X = rng.integers(1, 4, (N_SAMPLES, N_FEATURES)) * (rng.random((N_SAMPLES, N_FEATURES)) < 0.15)
    X[::5, 2] = 2**12
    X[7] = 0
    X = X.astype(dtype)
    weights = rng.integers(4, size=N_SAMPLES) / 4
    matrix = csr_array(X)
    matrix.indptr = matrix.indptr.astype(index_dtype)
    matrix.indices = matrix.indices.astype(index_dtype)
    scaling = Scaling.from_max_abs(2**12, has_float64=True, rows_fit_float32=dtype == np.float32)

    with gpu.activate(), np.errstate(all="ignore"):
        rows = SparseView(matrix, (gpu.xp, gpu.device))
        backend = CudaSparseBackend(rows, move_array(weights, gpu.xp, gpu.device), scaling, WORKING_MEMORY, gpu)
        actual = _run_operations(backend)
        expected = _run_operations(ArrayApiBackend(X, weights, scaling, WORKING_MEMORY))
        upper_bounds, lower_bounds = actual.pop("bounds")
        matches = {name: all(map(_is_close, actual[name], expected[name], strict=True)) for name in actual}
    distances = np.sort(expected["pairwise_distances"][0], axis=1) * (scaling.scale * scaling.bound_scale)
    matches["bounds"] = bool((upper_bounds >= distances[:, 0]).all() and (lower_bounds <= distances[:, 1]).all())
    return matches


def _run_operations(backend: ArrayApiBackend) -> dict[str, list[Array]]:
    xp = backend.xp
    chunk = backend.all_rows
    centers = backend.get_scaled_rows(slice(0, N_CLUSTERS))
    upper_bounds = backend.empty(N_SAMPLES, xp.float32)
    assignment = Assignment(
        backend.full(N_SAMPLES, 0, xp.int32), upper_bounds, backend.empty((1, N_SAMPLES), xp.float32)
    )
    backend.assign_labels(chunk, backend.pack_centers(centers), assignment)

    # Fixed labels, so that a wrong result of `assign_labels` cannot make another kernel read out of bounds.
    old_labels = xp.astype(backend.arange(N_SAMPLES) % N_CLUSTERS, xp.int32)
    labels = old_labels // 2 * 2
    stats = backend.accumulate_cluster_stats(chunk, centers, old_labels)
    reassigned_rows, previous_labels, _ = backend.find_reassigned_rows(chunk, labels, Assignment(old_labels))
    stats += backend.accumulate_cluster_stats(chunk, centers, labels, reassigned_rows, previous_labels)
    update = backend.update_centers(stats, centers, centers)

    potential = backend.create_potential()
    backend.add_center(chunk, backend.pack_centers(centers[:1, :]), None, potential)
    outputs = {
        "get_scaled_rows": [centers],
        "assign_labels": [assignment.labels],
        "bounds": [assignment.upper_bounds, assignment.lower_bounds],
        "compute_assigned_distances": [backend.compute_assigned_distances(chunk, centers, labels)],
        "accumulate_cluster_stats": [
            *(stats[:, column] for column in range(FIRST_SUM_COLUMN)),
            stats[:, FIRST_SUM_COLUMN:],
        ],
        "update_centers": [
            update.centers,
            np.array(update.n_empty),
            np.array([update.inertia, update.updated_inertia, update.sq_shift]),
        ],
        "add_center": [potential.sq_dist],
        "compute_candidate_gains": [
            backend.compute_candidate_gains(chunk, backend.pack_centers(centers[1:4, :]), potential)
        ],
        "pairwise_distances": [
            backend.create_pairwise_distances(EUCLIDEAN, backend.compute_dtype).compute_matrix(
                centers / backend.scaling.scale, backend.compute_dtype
            )
        ],
    }
    return {name: [to_numpy(array) for array in arrays] for name, arrays in outputs.items()}


def _is_close(actual: Array, expected: Array) -> bool:
    tolerance = 1e-9 * np.abs(expected).max() if expected.dtype.kind == "f" else 0
    return actual.shape == expected.shape and bool((np.abs(actual - expected) <= tolerance).all())
