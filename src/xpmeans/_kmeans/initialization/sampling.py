"""Weighted sampling by inverse CDF.

Weights are quantized to integers, whose sums do not depend on the order of summation, so samples are reproducible.
`quantiles` is always a NumPy array of values in [0, 1).
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.sharded import mark_row_independent
from xpmeans._utils.array_api import Array, deduplicate_sorted
from xpmeans._utils.parallel import split_range
from xpmeans._validation.parameters import RandomGenerator

CPU_CHUNK_ROWS = 2**15
# The offsets within the strata repeat after this prime number of them. Each is still uniform, so no estimate is biased.
OFFSET_PERIOD = 4093


def draw_stratified_quantiles(count: int, rng: RandomGenerator) -> Array:
    """Draw one value from each of `count` equal strata of [0, 1): ascending, and more even than independent draws."""
    period = min(count, OFFSET_PERIOD)
    offsets = np.arange(period) + rng.random(period)
    quantiles = np.add.outer(np.arange(0, count, OFFSET_PERIOD), offsets).ravel()[:count]
    quantiles /= count
    return quantiles


def draw_stratified_indices(count: int, n_rows: int, rng: RandomGenerator) -> Array:
    """Draw `count` ascending NumPy indices below `n_rows`, one from each of `count` equal strata."""
    return convert_to_indices(draw_stratified_quantiles(count, rng), n_rows)


def convert_to_indices(quantiles: Array, length: int | Array) -> Array:
    """Map `quantiles` uniformly to int64 indices below `length`, which may differ for each."""
    indices = (quantiles * length).astype(np.int64)
    return np.minimum(indices, length - 1, out=indices)


def quantize_weights(backend: Backend, weights: Array, total: float | None = None) -> Array:
    """Return integers proportional to the non-negative `weights`. If they are one chunk, pass the `total` of all."""
    xp = backend.xp
    dtype = backend.arange(0).dtype
    total = float(xp.sum(weights)) if total is None else total
    int_total = 2.0**52 if dtype == xp.int64 else 2.0**29
    return xp.astype(weights / (total or 1.0) * int_total, dtype)


def build_cdf(backend: Backend, weights: Array) -> Array:
    """Return the cumulative sum of the quantized `weights`."""
    return backend.xp.cumulative_sum(quantize_weights(backend, weights))


def search_cdf(backend: Backend, cdf: Array, quantiles: Array) -> Array:
    """Return the indices at `quantiles` of an integer `cdf`. The result is empty if all weights are zero."""
    total = int(cdf[-1])
    return _search_positions(backend, cdf, convert_to_indices(quantiles, total)[: None if total else 0])


def _search_positions(backend: Backend, cdf: Array, positions: Array) -> Array:
    """Return the index of the interval of `cdf` that contains each of the NumPy integers `positions`."""
    return backend.xp.searchsorted(cdf, backend.to_device_indices(positions), side="right")


def sample_weighted(backend: Backend, weights: Array, quantiles: Array) -> Array:
    """Sample one index per quantile in proportion to `weights`. The result is empty if all weights are zero."""
    return search_cdf(backend, build_cdf(backend, weights), quantiles)


def sample_distinct(backend: Backend, weights: Array, max_count: int, rng: RandomGenerator) -> Array:
    """Return the distinct ascending indices of a stratified sample of size `max_count` in proportion to `weights`."""
    return deduplicate_sorted(sample_weighted(backend, weights, draw_stratified_quantiles(max_count, rng)), backend.xp)


def sample_by_cost(backend: Backend, costs: Array, quantiles: Array) -> Array:
    """Like `sample_weighted`, with the backend's kernel if it has one. For all-zero `costs` that may return indices."""
    indices = backend.sample_by_score(costs, quantiles)
    return sample_weighted(backend, costs, quantiles) if indices is None else indices


def sample_chunkwise(
    backend: Backend, quantiles: Array, get_int_weights: Callable[..., Array], *args: Any
) -> tuple[Array, Array]:
    """Like `sample_weighted` for ascending `quantiles`, across shards and with one chunk of weights in memory.

    `get_int_weights(backend, chunk, *args)` returns a chunk's quantized weights. Return the sampled indices and the
    probability of each.
    """
    xp = backend.xp
    chunk_totals = backend.shards.gather_results(_sum_chunk_weights, get_int_weights, *args)
    shard_totals = list(map(sum, chunk_totals))
    shard_positions = _split_positions(convert_to_indices(quantiles, sum(shard_totals)), shard_totals)
    shard_args = [
        (_ShardDraws(positions, totals),) if len(positions) else None
        for positions, totals in zip(shard_positions, chunk_totals, strict=True)
    ]
    shard_results = backend.shards.gather_results(_sample_shard, get_int_weights, *args, shard_args=shard_args)
    indices, int_weights = map(xp.concat, zip(*shard_results, strict=True))
    return indices, xp.astype(int_weights, backend.compute_dtype) / float(sum(shard_totals))


def _split_positions(positions: Array, lengths: list[int]) -> list[Array]:
    """Split ascending `positions` among consecutive intervals of `lengths`, relative to each interval's start."""
    offsets = list(accumulate(lengths[:-1], initial=0))
    bounds = pairwise([*positions.searchsorted(offsets).tolist(), None])
    groups = (positions[start:stop] for start, stop in bounds)
    return [group - offset if offset else group for group, offset in zip(groups, offsets, strict=True)]


class _ShardDraws(NamedTuple):
    positions: Array  # NumPy integers: positions in the shard's own CDF
    chunk_totals: list[int]  # the sum of the quantized weights of each chunk


def get_sampling_chunks(backend: Backend, size_factor: int = 1) -> list[slice]:
    """Return the chunks in which weights are computed. They do not depend on `working_memory` or `n_threads`."""
    return split_range(backend.n_samples, size_factor * CPU_CHUNK_ROWS * (1 if backend.device == "cpu" else 64))


@mark_row_independent
def _sum_chunk_weights(backend: Backend, get_int_weights: Callable[..., Array], *args: Any) -> list[int]:
    return backend.executor.run_tasks(
        lambda chunk: int(backend.xp.sum(get_int_weights(backend, chunk, *args))), get_sampling_chunks(backend)
    )


@mark_row_independent
def _sample_shard(backend: Backend, get_int_weights: Callable[..., Array], *args: Any) -> tuple[Array, Array]:
    """Return the global indices and the quantized weights of the rows that the last argument, `_ShardDraws`, hits."""
    xp = backend.xp
    *weight_args, draws = args

    def sample_chunk(item: tuple[slice, Array]) -> tuple[Array, Array]:
        chunk, positions = item
        int_weights = get_int_weights(backend, chunk, *weight_args)
        indices = _search_positions(backend, xp.cumulative_sum(int_weights), positions)
        return indices + (backend.row_offset + chunk.start), xp.take(int_weights, indices)

    items = zip(get_sampling_chunks(backend), _split_positions(draws.positions, draws.chunk_totals), strict=True)
    results = backend.executor.run_tasks(sample_chunk, [item for item in items if len(item[1])])
    global_indices, sampled_weights = map(xp.concat, zip(*results, strict=True))
    return global_indices, sampled_weights
