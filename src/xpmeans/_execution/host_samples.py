"""Subsamples of rows on a GPU, copied to the host for algorithms that are too sequential to benefit from the GPU."""

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.device import HOST
from xpmeans._backends.matrix_views import take_rows
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._execution.dataset import Dataset
from xpmeans._utils.array_api import Array, to_numpy


class HostSampler(Dataset):
    """A view of a GPU `Dataset` whose backend is built. Same scaling, but centers and subsamples are on the host."""

    def __init__(self, dataset: Dataset) -> None:
        vars(self).update(vars(dataset))
        self.compute_device = HOST
        self._compute_dtype = np.float64
        self.result_dtype = np.float32 if dataset.result_dtype == dataset.compute_device.xp.float32 else np.float64

    @staticmethod
    def is_applicable(dataset: Dataset, backend: Backend) -> bool:
        """Return whether the rows of `backend` are dense and on a GPU."""
        is_local_gpu = dataset.compute_device.gpu is not None and not backend.shards.is_remote
        return is_local_gpu and not isinstance(backend.X, SparseView)

    def select_rows(self, backend: Backend, row_indices: Array, weights: Array | None) -> Backend:
        """Return a CPU backend for the rows of `backend` at the ascending `row_indices`."""
        if backend.device == "cpu":
            return super().select_rows(backend, row_indices, weights)
        return self._copy_to_host(backend, take_rows(backend.X, backend.all_rows, row_indices), weights)

    def materialize(self, backend: Backend) -> Backend:
        """Return a CPU backend for all the rows of `backend`."""
        if backend.device == "cpu":
            return backend
        return self._copy_to_host(backend, backend.X[backend.all_rows, :], backend.weights)

    def scale_centers(self, centers: Array) -> Array:
        """Return `centers` in scaled units, on the host."""
        return super().scale_centers(to_numpy(centers))

    def _copy_to_host(self, backend: Backend, X: Array, weights: Array | None) -> Backend:
        """Return a CPU backend for `X` and `weights`, with half of the working memory of `backend`."""
        weights = None if weights is None else to_numpy(weights)
        return self.build_backend_for(np.ascontiguousarray(to_numpy(X)), weights, backend.working_memory // 2)
