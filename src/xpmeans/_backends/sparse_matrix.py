"""A matrix view of SciPy and CuPy CSR matrices."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from xpmeans._backends.matrix_views import MatrixView, get_namespace_and_device
from xpmeans._utils.array_api import Array, Namespace, move_array, to_numpy
from xpmeans._utils.parallel import split_range

MAX_PADDED_VALUES = 2**23  # per block of `iter_padded_values`


class SparseView(MatrixView):
    """A CSR matrix whose column indices are sorted and unique in each row. Only requested rows are densified.

    `target` is the namespace and device of the dense blocks; by default, those of `matrix.data`.
    """

    def __init__(self, matrix: Any, target: tuple[Namespace, Any] | None = None) -> None:
        self.matrix = matrix
        self.shape = matrix.shape
        self.xp, self.device = target or get_namespace_and_device(matrix.data)
        self.dtype = move_array(matrix.data[:0], self.xp, self.device).dtype

    @property
    def is_effectively_dense(self) -> bool:
        """Whether distances are about as fast to compute on dense rows. This always holds for up to 64 features."""
        return self.shape[1] <= 64 + 4 * self.matrix.nnz // self.shape[0]

    @cached_property
    def csr_arrays(self) -> tuple[Array, ...]:
        """`indptr`, `indices` and `data`, in the view's namespace and on its device."""
        matrix = self.matrix
        return tuple(move_array(array, self.xp, self.device) for array in (matrix.indptr, matrix.indices, matrix.data))

    def iter_padded_values(self) -> Iterator[Array]:
        """Yield consecutive blocks (n_rows, width) of each row's stored values, followed by zeros.

        For reductions along rows that ignore zeros and column indices, at a cost that does not grow with n_features.
        """
        xp = self.xp
        indptr, _, values = self.csr_arrays
        row_lengths = np.diff(to_numpy(self.matrix.indptr))
        for chunk in split_range(self.shape[0], 2**16):  # so that a long row widens only the blocks of its own chunk
            width = int(row_lengths[chunk].max())
            if not width:
                yield xp.zeros((chunk.stop - chunk.start, 1), dtype=self.dtype, device=self.device)
                continue
            offsets = xp.arange(width, dtype=xp.int64, device=self.device)
            for batch in split_range(chunk.stop, MAX_PADDED_VALUES // width, start=chunk.start):
                indices = indptr[batch, None] + offsets
                is_stored = indices < indptr[batch.start + 1 : batch.stop + 1, None]
                block = xp.take(values, xp.reshape(xp.where(is_stored, indices, 0), (-1,)))
                yield xp.where(is_stored, xp.reshape(block, indices.shape), 0)

    def __getitem__(self, key: tuple[slice, slice]) -> Array:
        # Avoid SciPy's slicing where possible: it takes longer than a whole small call.
        selects_all_rows = key[0].indices(self.shape[0]) == (0, self.shape[0], 1)
        return move_array((self.matrix if selects_all_rows else self.matrix[key[0]]).toarray(), self.xp, self.device)

    def take(self, chunk: slice, rows: Array) -> Array:
        return move_array(self.select_rows(rows + chunk.start).matrix.toarray(), self.xp, self.device)

    def select_rows(self, rows: Array) -> SparseView:
        """Return a sparse copy of the rows with indices `rows` (n_rows,)."""
        rows = to_numpy(rows) if isinstance(self.matrix.data, np.ndarray) else rows
        return SparseView(self.matrix[rows], (self.xp, self.device))

    def to_host(self) -> SparseView:
        """Return a view of the matrix in host memory. A CuPy matrix is copied."""
        return SparseView(self.matrix if isinstance(self.matrix.data, np.ndarray) else self.matrix.get())


def get_stored_values(X: Array) -> Array:
    """Return the `data` array of a `SparseView`, or else `X` itself: an array with the dtype and device of `X`."""
    return X.matrix.data if isinstance(X, SparseView) else X
