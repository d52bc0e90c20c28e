"""Read-only matrix views, which materialize only the rows that are requested."""

from abc import ABC, abstractmethod
from typing import Any

import array_api_compat as compat
import array_api_compat.numpy as compat_numpy
import numpy as np

from xpmeans._utils.array_api import Array, DType, Namespace


class MatrixView(ABC):
    """A matrix (n_samples, n_features) that returns dense blocks of rows, in namespace `xp` and on `device`."""

    shape: tuple[int, int]
    dtype: DType
    xp: Namespace
    device: Any
    window_rows: int | None = None  # the number of rows on the device at a time, if the rows are streamed

    @abstractmethod
    def __getitem__(self, key: tuple[slice, slice]) -> Array:
        """Return `view[chunk, :]` as a dense array. The column slice must select every column."""

    @abstractmethod
    def take(self, chunk: slice, rows: Array) -> Array:
        """Return a dense copy (n_rows, n_features) of `rows` (n_rows,), which are indices relative to `chunk`."""


class RowSubsetView(MatrixView):
    """The ascending `rows` of `source`. Used when a copy of them would exceed the memory budget."""

    def __init__(self, source: Array, rows: Array) -> None:
        self.xp, self.device = get_namespace_and_device(source)
        self.shape = (rows.shape[0], source.shape[1])
        self.dtype = source.dtype
        is_nested = isinstance(source, RowSubsetView)
        self.source: Array = source.source if is_nested else source
        self.rows: Array = self.xp.take(source.rows, rows) if is_nested else rows

    def __getitem__(self, key: tuple[slice, slice]) -> Array:
        return take_rows(self.source, slice(0, self.source.shape[0]), self.rows[key[0]])

    def take(self, chunk: slice, rows: Array) -> Array:
        return take_rows(self.source, slice(0, self.source.shape[0]), self.xp.take(self.rows[chunk], rows))


class NormalizedView(MatrixView):
    """The rows of `source` normalized to unit length, in the dtype of `inverse_norms` (n_samples,)."""

    def __init__(self, source: Array, inverse_norms: Array) -> None:
        self.xp, self.device = get_namespace_and_device(source)
        self.source = source
        self.inverse_norms = inverse_norms
        self.shape = source.shape
        self.dtype = inverse_norms.dtype
        self.window_rows = source.window_rows if isinstance(source, MatrixView) else None

    def __getitem__(self, key: tuple[slice, slice]) -> Array:
        return self.xp.astype(self.source[key], self.dtype) * self.inverse_norms[key[0], None]

    def take(self, chunk: slice, rows: Array) -> Array:
        inverse_norms = self.xp.take(self.inverse_norms[chunk], rows)
        return self.xp.astype(take_rows(self.source, chunk, rows), self.dtype) * inverse_norms[:, None]


def unwrap_views(X: Array) -> tuple[Array, Array | None, Array | None]:
    """Return `(source, row_indices, inverse_norms)`: the matrix under `X`, and the data of the views around it.

    `row_indices` is None without a `RowSubsetView`, and `inverse_norms` is None without a `NormalizedView`.
    """
    row_indices = None
    if isinstance(X, RowSubsetView):
        row_indices = X.rows
        X = X.source
    return (X.source, row_indices, X.inverse_norms) if isinstance(X, NormalizedView) else (X, row_indices, None)


def get_namespace_and_device(X: Array) -> tuple[Namespace, Any]:
    """Return the namespace and the device of an array or a `MatrixView`."""
    if type(X) is np.ndarray:  # the generic lookup would take a tenth of a small call's time
        return compat_numpy, "cpu"
    return (X.xp, X.device) if isinstance(X, MatrixView) else (compat.array_namespace(X), compat.device(X))


def take_rows(X: Array, chunk: slice, rows: Array) -> Array:
    """Return a dense copy (n_rows, n_features) of `X[chunk][rows]`, for an array or a `MatrixView`."""
    if isinstance(X, MatrixView):
        return X.take(chunk, rows)
    if isinstance(X, np.ndarray):  # `take` is faster than indexing, but first copies all of a strided matrix
        return X[chunk].take(rows, axis=0) if X.flags.c_contiguous else X[chunk][rows]
    return compat.array_namespace(X).take(X[chunk, :], rows, axis=0)
