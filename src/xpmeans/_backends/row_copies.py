"""Multithreaded copies of rows into the C-contiguous layout, which the CPU kernels read fastest."""

import numpy as np

from xpmeans._backends.matrix_views import RowSubsetView
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool, split_range


def copy_to_c_order(X: Array, pool: ThreadPool) -> Array:
    """Return a C-contiguous copy of the NumPy matrix `X`, copied in tiles that fit in the CPU cache."""
    copy = np.empty(X.shape, X.dtype)

    def copy_chunk(chunk: slice) -> None:
        for tile in split_range(chunk.stop, 2**15 // X.shape[1], 16, start=chunk.start):
            copy[tile] = X[tile]

    pool.run_chunks(copy_chunk, split_range(len(X), 2**19 // X.shape[1], 16))
    return copy


def materialize_row_subset(X: RowSubsetView, pool: ThreadPool) -> Array:
    """Return the rows of the view `X` as a dense array (n_rows, n_features)."""
    if not (isinstance(X.source, np.ndarray) and X.source.flags.c_contiguous):
        return X[0 : X.shape[0], :]
    copy = np.empty(X.shape, X.dtype)

    def copy_chunk(chunk: slice) -> None:
        # With the default mode="raise", NumPy would write to a temporary buffer first.
        X.source.take(X.rows[chunk], axis=0, out=copy[chunk], mode="clip")

    # In values: a row has a fixed cost, and a cache miss unless it is close to the previous one.
    row_cost = X.shape[1] + 16 + min(X.source.size // max(1, len(copy)), 64)
    chunk_rows = max(2**17 // row_cost, len(copy) // (4 * pool.n_threads))
    pool.run_chunks(copy_chunk, split_range(len(copy), min(chunk_rows, 2**24 // X.shape[1])))
    return copy
