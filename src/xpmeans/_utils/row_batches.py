"""Row-wise array expressions whose temporaries stay small, for matrices of which few copies fit in memory."""

import math
from collections.abc import Callable

import array_api_compat as compat

from xpmeans._utils.array_api import Array, assign_at
from xpmeans._utils.parallel import split_range

MIN_LARGE_VALUES = 2**17  # 1 MiB in float64
MIN_N_BATCHES = 4  # of the smallest large matrix; the calls on more batches take longer than their arithmetic
MAX_N_BATCHES = 16


def is_large_matrix(shape: tuple[int, ...]) -> bool:
    """Return whether a copy of a float64 matrix of `shape` takes enough memory to be worth avoiding."""
    return math.prod(shape) >= MIN_LARGE_VALUES


def split_rows_into_batches(shape: tuple[int, ...]) -> list[slice]:
    """Return slices that cover the rows of an array of `shape`: a single one, unless the array is large."""
    n_batches = min(MAX_N_BATCHES, math.prod(shape) // MIN_LARGE_VALUES * MIN_N_BATCHES) or 1
    return split_range(shape[0], -(-shape[0] // n_batches))


def map_row_batches(function: Callable[..., Array], *arrays: Array, out: Array | None = None) -> Array:
    """Return `function(*arrays)`, which must treat each row independently, in batches if the first array is large.

    `out` has the result's shape and dtype, and may be overwritten and returned. It may be one of `arrays`.
    """
    n_rows = arrays[0].shape[0]
    if not is_large_matrix(arrays[0].shape):
        return function(*arrays)
    for batch in split_rows_into_batches(arrays[0].shape):
        values = function(*(array[batch, ...] for array in arrays))
        if out is None:
            xp = compat.array_namespace(values)
            out = xp.empty((n_rows, *values.shape[1:]), dtype=values.dtype, device=compat.device(values))
        out = assign_at(out, (batch, ...), values)
    return out
