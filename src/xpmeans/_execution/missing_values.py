"""nan_policy="omit": the choice between the ordinary and the masked backends, and the scan of rows with NaN."""

import math
from collections.abc import Callable
from typing import Any

import array_api_compat as compat
import numpy as np

from xpmeans._backends.euclidean import replace_nan_by_zero
from xpmeans._backends.metric import EUCLIDEAN, Metric
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool, split_range
from xpmeans._validation.arrays import SCAN_CHUNK_ELEMENTS, compute_finite_max_abs
from xpmeans._validation.errors import RowValueError, offset_error_rows
from xpmeans._validation.loading import (
    fill_mask_with_nan,
    is_dask_collection,
    is_masked_sequence,
    is_netcdf_variable,
    load_array,
)
from xpmeans._validation.parameters import RandomGenerator, get_rng_state, set_rng_state
from xpmeans._validation.sources.netcdf import NetcdfStore

EMPTY_ROW_CHUNK_SIZE = 2**16


def run_with_nan_policy[T](task: Callable[[Metric], T], metric: Metric, rng: RandomGenerator | None = None) -> T:
    """Return `task(metric)`, but `task(EUCLIDEAN)` if `metric` omits NaN and the rows have none.

    The Euclidean call runs first, because its kernels detect NaN without a separate pass. Pass the `rng` that `task`
    draws from, so that the result does not depend on how far that call got.
    """
    if not metric.omits_nan:
        return task(metric)
    rng_state = rng and get_rng_state(rng)
    try:
        return task(EUCLIDEAN)
    except RowValueError as error:
        if not is_nan_error(error):
            raise
    if rng:
        set_rng_state(rng, rng_state)
    return task(metric)


def is_nan_error(error: RowValueError) -> bool:
    """Return whether `error` reports NaN in `X`, as opposed to infinity or another argument."""
    return (error.name, error.problem) == ("X", "NaN")


def fill_masked_entries(X: Any, metric: Metric) -> Any:
    """If `metric` omits NaN, return a NumPy, Dask or netCDF array with NaN for its masked entries; else return `X`."""
    if not metric.omits_nan:
        return X
    if is_netcdf_variable(X):
        return NetcdfStore(X, fills_nan=True)
    if is_masked_sequence(X):
        X = load_array(X)
    if not isinstance(getattr(X, "_meta", X), np.ma.MaskedArray):
        return X
    if is_dask_collection(X):
        return X.map_blocks(fill_mask_with_nan, meta=fill_mask_with_nan(X._meta))
    return fill_mask_with_nan(X)


def _split_for_scan(X: Array) -> list[slice]:
    """Return chunks of rows that fit in the CPU cache, or larger ones on another device."""
    return split_range(X.shape[0], SCAN_CHUNK_ELEMENTS * (1 if isinstance(X, np.ndarray) else 2**8) // X.shape[1])


def compute_present_max_abs(X: Array, thread_pool: ThreadPool | None = None) -> float:
    """Return the largest magnitude of the floating-point `X` without its NaN. Raise for the first infinity."""
    chunks = _split_for_scan(X)
    if isinstance(X, np.ndarray):

        def scan_chunk(chunk: slice) -> float:
            return max(np.fmax.reduce(X[chunk], None, initial=0), -np.fmin.reduce(X[chunk], None, initial=0))

        max_abs = float(max(thread_pool.run_chunks(scan_chunk, chunks) if thread_pool else map(scan_chunk, chunks)))
        if math.isfinite(max_abs):
            return max_abs
    max_abs = 0.0
    for chunk in chunks:
        with offset_error_rows(chunk.start):
            block = replace_nan_by_zero(X[chunk, :], compat.array_namespace(X))
            max_abs = max(max_abs, compute_finite_max_abs(block, "X"))
    return max_abs


def find_empty_rows(X: Array, thread_pool: ThreadPool | None = None) -> Array:
    """Return the mask (n_samples,) of the rows of `X` that have only NaN."""
    xp = compat.array_namespace(X)
    if not isinstance(X, np.ndarray):
        return xp.concat([xp.all(xp.isnan(X[chunk, :]), axis=1) for chunk in _split_for_scan(X)])

    def scan_chunk(chunk: slice) -> Array:
        # Each column rules out most of the remaining rows, so few values are read.
        is_empty = np.isnan(X[chunk, 0])
        rows = np.flatnonzero(is_empty)
        for column in X[chunk].T[1:]:
            if not len(rows):
                break
            is_missing = is_empty[rows] = np.isnan(column[rows])
            rows = rows[is_missing]
        return is_empty

    chunks = split_range(len(X), EMPTY_ROW_CHUNK_SIZE)
    return np.concatenate(thread_pool.run_chunks(scan_chunk, chunks) if thread_pool else list(map(scan_chunk, chunks)))
