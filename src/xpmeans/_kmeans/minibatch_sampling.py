"""Sampling the batches of mini-batch k-means."""

import math
from collections import deque
from copy import deepcopy

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.matrix_views import take_rows
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.host_samples import HostSampler
from xpmeans._kmeans.initialization import coreset, sampling
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.parameters import RandomGenerator

MAX_PREFETCHED_VALUES = 2**20
MIN_POOL_BATCHES = 64
MIN_POOL_ROWS_PER_CLUSTER = 2048  # twice the rows before which no fit stops early


class BatchSampler:
    """Samples rows in proportion to their weights, so the batches are unweighted."""

    def __init__(self, dataset: Dataset, backend: Backend, batch_size: int, rng: RandomGenerator) -> None:
        self._dataset = dataset
        self._backend = backend
        self._batch_size = batch_size
        self._rng = rng
        self._cdf = None if backend.weights is None else sampling.build_cdf(backend, backend.weights)

    def draw_batch(self) -> Backend:
        """Return the backend of the next batch."""
        return self._dataset.select_rows(self._backend, self._find_row_indices(self._draw_quantiles(self._rng)), None)

    def _draw_quantiles(self, rng: RandomGenerator) -> Array:
        return sampling.draw_stratified_quantiles(self._batch_size, rng)

    def _find_row_indices(self, quantiles: Array) -> Array:
        backend = self._backend
        if self._cdf is not None:
            return sampling.search_cdf(backend, self._cdf, quantiles)
        return backend.to_device_indices(sampling.convert_to_indices(quantiles, backend.n_samples))


class PrefetchingBatchSampler(BatchSampler):
    """Draws the same batches from rows on a GPU for a `HostSampler`, and copies several in one transfer.

    A copy of `rng` predicts the draws. The prediction fails if the caller draws from `rng` between two batches.
    """

    def __init__(self, dataset: Dataset, backend: Backend, batch_size: int, rng: RandomGenerator) -> None:
        super().__init__(dataset, backend, batch_size, rng)
        self._prefetched = deque[tuple[Array, Array]]()  # each batch's quantiles and rows
        self._n_batches = 1  # in the last transfer

    def draw_batch(self) -> Backend:
        quantiles = self._draw_quantiles(self._rng)
        if not self._prefetched:
            self._prefetch(quantiles, 2 * self._n_batches)
        elif not np.array_equal(self._prefetched[0][0], quantiles):
            self._prefetch(quantiles, 1)
        return self._dataset.build_backend_for(self._prefetched.popleft()[1], None, self._backend.working_memory // 2)

    def _prefetch(self, first_quantiles: Array, n_batches: int) -> None:
        """Refill the queue with up to `n_batches` batches: that of `first_quantiles`, and its predicted successors."""
        backend = self._backend
        rng_copy = deepcopy(self._rng)
        self._n_batches = max(1, min(n_batches, MAX_PREFETCHED_VALUES // (self._batch_size * backend.n_features)))
        quantiles = [first_quantiles, *(self._draw_quantiles(rng_copy) for _ in range(self._n_batches - 1))]
        X = to_numpy(take_rows(backend.X, backend.all_rows, self._find_row_indices(np.concatenate(quantiles))))
        self._prefetched = deque(zip(quantiles, np.split(np.ascontiguousarray(X), self._n_batches), strict=True))


class PooledBatchSampler:
    """Samples the batches of sharded rows, where even one batch would take a pass over all the shards.

    One pass fetches a random pool of rows. After as many draws as it has rows, a pool of twice the size replaces it.
    """

    def __init__(
        self, dataset: Dataset, backend: Backend, batch_size: int, n_clusters: int, rng: RandomGenerator
    ) -> None:
        self._dataset = dataset
        self._backend = backend
        self._batch_size = batch_size
        self._rng = rng
        self._max_pool_size = max(
            batch_size, coreset.limit_sample_size(backend.n_samples, n_clusters, backend.n_features)
        )
        self._pool_size = max(MIN_POOL_BATCHES * batch_size, MIN_POOL_ROWS_PER_CLUSTER * n_clusters)
        self._sampler: BatchSampler | None = None
        self._n_remaining_rows = 0.0

    def draw_batch(self) -> Backend:
        """Return the backend of the next batch."""
        if self._sampler is None or self._n_remaining_rows < self._batch_size:
            self._sampler = None  # frees the previous pool
            size = min(self._pool_size, self._max_pool_size)
            pool = coreset.draw_subsample(self._dataset, self._backend, size, self._rng).backend
            self._sampler = BatchSampler(self._dataset, pool, self._batch_size, self._rng)
            self._n_remaining_rows = math.inf if pool.n_samples == self._backend.n_samples else size
            self._pool_size = 2 * size
        self._n_remaining_rows -= self._batch_size
        return self._sampler.draw_batch()


def create_batch_sampler(
    dataset: Dataset, backend: Backend, batch_size: int, n_clusters: int, rng: RandomGenerator
) -> BatchSampler | PooledBatchSampler:
    """Return the sampler for where the rows of `backend` are."""
    if backend.shards.is_remote:
        return PooledBatchSampler(dataset, backend, batch_size, n_clusters, rng)
    sampler_class = PrefetchingBatchSampler if isinstance(dataset, HostSampler) else BatchSampler
    return sampler_class(dataset, backend, batch_size, rng)


def sample_distinct_rows(backend: Backend, max_count: int, rng: RandomGenerator) -> Array:
    """Return up to `max_count` distinct row indices, sampled in proportion to the sample weights."""
    weights = backend.full(backend.n_samples, 1) if backend.weights is None else backend.weights
    return sampling.sample_distinct(backend, weights, max_count, rng)
