"""A self-test that compares each step of `CudaProblemBatch` with `ArrayApiProblemBatch` on numerically hard input."""

import numpy as np

from xpmeans._backends.array_api.problem_batch import ArrayApiProblemBatch
from xpmeans._backends.cuda.multi.batch import CudaProblemBatch
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.problem_batch import BatchRows, SeedingOptions
from xpmeans._utils.array_api import Array, move_array, to_numpy

# The padded size is 384. The first problem has more than one tile of rows and of centers on every architecture.
SIZES = 333, 384
COUNTS = 131, 5


def compare_batches(gpu: Gpu, n_features: int) -> dict[str, bool]:
    """Return whether each step matches the Array API implementation, for rows of `n_features`."""
    rng = np.random.default_rng(0)
    n_rows = sum(SIZES)
    # Far from the origin, to provoke cancellation. Every second row has only integers, to provoke ties.
    X = 100 + rng.standard_normal((n_rows, n_features))
    X[::2] = np.round(X[::2])
    X[SIZES[0] :] *= -(2.0**-30)
    rows = BatchRows(X, np.arange(n_rows), np.array(SIZES), rng.integers(4, size=n_rows) / 4, is_cosine=False)
    with gpu.activate(), np.errstate(all="ignore"):
        actual = _run_steps(CudaProblemBatch(rows._replace(X=move_array(X, gpu.xp, gpu.device)), gpu))
        expected = _run_steps(ArrayApiProblemBatch(rows))
        errors = {name: np.abs(actual[name] - values).max() / np.abs(values).max() for name, values in expected.items()}
    return {f"{name} of many problems": bool(error <= 1e-8) for name, error in errors.items()}


def _run_steps(batch: ArrayApiProblemBatch) -> dict[str, Array]:
    """Return the outputs of the steps that have kernels, as NumPy arrays by name."""
    xp = batch.xp
    batch.set_range(batch.compute_max_abs())
    counts = np.array(COUNTS)
    clusters = np.tile(np.arange(max(COUNTS)), (len(COUNTS), 1))
    centers = batch.get_scaled_rows(clusters)
    costs = batch.assign_labels(centers, counts)
    labels = batch.get_labels(clusters)
    # Any labels test the sums, and these do not depend on the assignment kernels.
    cyclic_labels = np.tile(np.arange(batch.padded_size, dtype=np.int32) % max(COUNTS), (len(COUNTS), 1))
    _, sums = batch.accumulate_deviations(*(move_array(x, xp, batch.device) for x in (cyclic_labels, centers)))
    options = SeedingOptions(np.random.default_rng(0).random((2, 4)), by_distance=True, excludes_own_cost=True)
    return {
        "labels": to_numpy(labels),
        "weights": costs.weights,
        "costs": costs.costs,
        "largest distances": costs.max_sq_dist,
        "sums": to_numpy(sums),
        "seeds": batch.get_scaled_rows(batch.choose_seeds(centers, np.array([0, 3]), np.array([2, 5]), options)),
    }
