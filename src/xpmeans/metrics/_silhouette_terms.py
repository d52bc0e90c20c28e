"""The terms of the silhouette: each row's distances to its own cluster and to the nearest other cluster."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations_with_replacement, islice
from typing import NamedTuple

import array_api_compat as compat

from xpmeans._backends.array_api.pairwise import LabeledRows, PairwiseDistances
from xpmeans._backends.base import Backend
from xpmeans._backends.matrix_views import unwrap_views
from xpmeans._backends.metric import Metric
from xpmeans._backends.sharded import ShardedBackend
from xpmeans._execution.dataset import get_backend_weights
from xpmeans._utils.array_api import Array, DType, Namespace, make_safe_divisor
from xpmeans._utils.parallel import split_range
from xpmeans.metrics._blocks import MAX_BLOCK_CELLS, Block, split_into_blocks
from xpmeans.metrics._labeled_data import Clustering

MAX_SUMS_PER_TASK = 2**18
WEIGHT_TOLERANCE = 2.0**-16  # relative; each further binary digit of the weights costs half a pass over the rows


class SilhouetteTerms(NamedTuple):
    """Arrays of shape (n_rows,), with distances in the units of `PairwiseDistances`."""

    intra_sums: Array  # sum of the distances to the row's own cluster
    nearest_means: Array  # smallest mean distance to another cluster
    cluster_sizes: Array  # size of the row's own cluster

    @classmethod
    def from_distance_sums(cls, sums: Array, sizes: Array, codes: Array, xp: Namespace) -> SilhouetteTerms:
        """Compute the terms from the arguments of `reduce_distance_sums`."""
        return cls(*reduce_distance_sums(sums, sizes, codes, xp), xp.take(sizes, codes))

    def compute_silhouettes(self, xp: Namespace, own_weights: Array = 1) -> Array:
        """Return the silhouette coefficients, of shape (n_rows,); 0 in a singleton cluster.

        `own_weights` is the part of `cluster_sizes` that each row is not compared with.
        """
        intra_means = self.intra_sums / make_safe_divisor(self.cluster_sizes - own_weights, xp)
        values = (self.nearest_means - intra_means) / make_safe_divisor(xp.maximum(intra_means, self.nearest_means), xp)
        return xp.where(self.cluster_sizes > own_weights, values, xp.zeros_like(values))


def reduce_distance_sums(sums: Array, sizes: Array, codes: Array, xp: Namespace) -> tuple[Array, Array]:
    """Return each row's distance sum to its own cluster, and its smallest mean distance to another cluster.

    sums : (n_clusters, n_rows) sum of the distances from each row to each cluster.
    sizes : (n_clusters,) cluster sizes, as floats.
    codes : (n_rows,) cluster index of each row.
    """
    is_member = xp.arange(sizes.shape[0], dtype=codes.dtype, device=compat.device(codes))[:, None] == codes
    intra_sums = xp.sum(xp.where(is_member, sums, xp.zeros_like(sizes[:1])), axis=0)
    return intra_sums, xp.min(xp.where(is_member, xp.full_like(sizes[:1], math.inf), sums / sizes[:, None]), axis=0)


def compute_silhouette_terms(clustering: Clustering, pairwise: PairwiseDistances) -> SilhouetteTerms:
    """Compute the terms of all rows. Each distance is computed once, and memory is O(n_samples) for any n_clusters."""
    xp = pairwise.xp
    codes = clustering.codes
    sizes = clustering.float_sizes
    block_rows = pairwise.block_rows
    if codes.shape[0] <= min(block_rows, MAX_BLOCK_CELLS // clustering.n_clusters):  # one block needs no sorting
        all_rows = clustering.get_labeled_rows()
        return SilhouetteTerms.from_distance_sums(
            pairwise.sum_by_group_symmetric(all_rows, all_rows)[0], sizes, codes, xp
        )
    order = xp.argsort(codes, stable=True)
    sorted_codes = xp.take(codes, order)
    blocks = split_into_blocks(clustering.sizes, block_rows, block_rows)
    accumulators = [_BlockAccumulator(block, order, sorted_codes, sizes, xp) for block in blocks]

    def compute_block_sums(pair: _AccumulatorPair) -> tuple[_AccumulatorPair, tuple[Array, Array]]:
        return pair, pairwise.sum_by_group_symmetric(pair[0].labeled_rows, pair[1].labeled_rows)

    # Each block receives the other blocks' sums in ascending order, so it has partial sums for at most one cluster.
    block_pairs = combinations_with_replacement(accumulators, 2)
    result_bytes = 16 * block_rows * max(block.clusters.stop - block.clusters.start for block in blocks)
    for (first, second), (sums_to_first, sums_to_second) in pairwise.run_tasks(
        compute_block_sums, block_pairs, result_bytes
    ):
        first.add_sums(second, sums_to_second)
        if second is not first:
            second.add_sums(first, sums_to_first)
    inverse_order = xp.argsort(order)
    intra_sums = xp.take(xp.concat([accumulator.intra_sums for accumulator in accumulators]), inverse_order)
    nearest_means = xp.take(xp.concat([accumulator.nearest_means for accumulator in accumulators]), inverse_order)
    return SilhouetteTerms(intra_sums, nearest_means, xp.take(sizes, codes))


class _BlockAccumulator:
    """The silhouette terms of one block's rows, over the blocks processed so far."""

    def __init__(self, block: Block, order: Array, sorted_codes: Array, sizes: Array, xp: Namespace) -> None:
        self.block = block
        self.cluster_sizes = sizes[block.clusters]
        self.labeled_rows = block.get_labeled_rows(order, sorted_codes)
        self.intra_sums: Array = None
        self.nearest_means = xp.full_like(self.labeled_rows.rows, math.inf, dtype=sizes.dtype)
        self._partial_sums: Array = None
        self._xp = xp

    def add_sums(self, other: _BlockAccumulator, sums: Array) -> None:
        """Add the distance sums from this block's rows to the clusters of `other`, of shape (n_clusters, n_rows)."""
        if not other.block.starts_cluster:
            sums = sums + self._partial_sums
        if not other.block.ends_cluster:
            self._partial_sums = sums
            return
        self._partial_sums = None
        xp = self._xp
        if other.block.clusters == self.block.clusters:
            codes = self.labeled_rows.group_ids[:, 0]
            self.intra_sums, nearest_means = reduce_distance_sums(sums, other.cluster_sizes, codes, xp)
        else:
            nearest_means = xp.min(sums / other.cluster_sizes[:, None], axis=0)
        self.nearest_means = xp.minimum(self.nearest_means, nearest_means)


type _AccumulatorPair = tuple[_BlockAccumulator, _BlockAccumulator]


class SilhouetteEvaluator:
    """Exact silhouettes of query rows under several clusterings of one dataset, from one pass over the distances."""

    def __init__(self, clusterings: Sequence[Clustering], pairwise: PairwiseDistances | None) -> None:
        """`pairwise` is None for sharded rows: each shard then creates its own, for the dataset's metric."""
        self._clusterings = clusterings
        self._pairwise = pairwise
        self._backend = clusterings[0].backend
        self._cluster_offsets = list(accumulate((clustering.n_clusters for clustering in clusterings), initial=0))
        all_codes = (clustering.codes for clustering in clusterings)
        self._is_weighted = clusterings[0].is_weighted
        self._reference_rows = self._backend.shards.map_lazy(
            _ReferenceRows, self._cluster_offsets, self._is_weighted, *all_codes
        )

    def take_weights(self, row_indices: Array) -> Array:
        """Return the scaled weights of the rows at `row_indices`."""
        shards = self._backend.shards
        return shards.take_row_values(shards.map_lazy(get_backend_weights), row_indices)

    def compute_silhouettes(self, query_indices: Array) -> Array:
        """Return the silhouettes of the rows at `query_indices`, of shape (n_clusterings, n_queries)."""
        backend = self._backend
        if isinstance(backend, ShardedBackend):
            dataset = self._clusterings[0].dataset
            queries = backend.shards.take_input_rows(query_indices)
            sums = backend.shards.sum_results(
                _sum_shard_distances, dataset.metric, dataset.result_dtype, self._reference_rows, queries
            )
            return self._convert_sums(sums, query_indices)
        assert self._pairwise is not None
        batches = _iter_distance_sums(self._pairwise, self._reference_rows, query_indices)
        return backend.xp.concat([self._convert_sums(sums, batch) for sums, batch in batches], axis=1)

    def _convert_sums(self, sums: Array, query_indices: Array) -> Array:
        """Convert distance sums of shape (total_clusters, n_queries) to silhouettes, (n_clusterings, n_queries)."""
        xp = self._backend.xp
        own_weights = 1
        if self._is_weighted:  # the other copies of a repeated row are members of its cluster
            own_weights = xp.clip(self.take_weights(query_indices), max=self._clusterings[0].unit_weight)
        silhouettes = []
        for clustering, offset in zip(self._clusterings, self._cluster_offsets, strict=False):
            codes = self._backend.shards.take_row_values(clustering.codes, query_indices)
            cluster_sums = sums[offset : offset + clustering.n_clusters, :]
            terms = SilhouetteTerms.from_distance_sums(cluster_sums, clustering.float_sizes, codes, xp)
            silhouettes.append(terms.compute_silhouettes(xp, own_weights))
        return xp.stack(silhouettes)


class _ReferenceRows:
    """One shard's rows and their labels. The clusters of clustering `i` are numbered from `cluster_offsets[i]`."""

    def __init__(self, backend: Backend, cluster_offsets: list[int], is_weighted: bool, *all_codes: Array) -> None:
        self.total_clusters = cluster_offsets[-1]
        self._xp = backend.xp
        self._all_codes = all_codes
        self._cluster_offsets = cluster_offsets
        # Make rows adjacent if they have equal labels in every clustering. A key collision only affects speed.
        sort_key = backend.full(backend.n_samples, 0)
        for codes in reversed(all_codes):
            sort_key = (sort_key + backend.xp.astype(codes, sort_key.dtype)) / math.pi
        self._order = backend.xp.argsort(sort_key, stable=True)
        self._weights = backend.weights if is_weighted else None
        self._blocks: list[tuple[float, LabeledRows]] = []

    def get_blocks(self, block_rows: int) -> list[tuple[float, LabeledRows]]:
        """Return blocks of up to `block_rows` labeled rows, and the weight of each. The first call builds them."""
        if not self._blocks:
            xp = self._xp
            for weight, rows in self._iter_weight_levels():
                for chunk in split_range(rows.shape[0], block_rows):
                    labels = [
                        xp.take(codes, rows[chunk]) + offset
                        for codes, offset in zip(self._all_codes, self._cluster_offsets, strict=False)
                    ]
                    self._blocks.append(
                        (weight, LabeledRows(rows[chunk], xp.stack(labels, axis=1), self.total_clusters))
                    )
        return self._blocks

    def _iter_weight_levels(self) -> Iterator[tuple[float, Array]]:
        """Yield each power of two with the rows whose weight has that binary digit, since kernels take no weights."""
        xp = self._xp
        if self._weights is None:
            yield 1.0, self._order
            return
        remainders = xp.take(self._weights, self._order)
        tolerances = remainders * WEIGHT_TOLERANCE
        if not xp.any(remainders):  # a shard must return sums of the right shape
            yield 0.0, self._order[:1]
        while max_remainder := float(xp.max(remainders)):
            level = math.ldexp(0.5, math.frexp(max_remainder)[1])
            has_digit = remainders >= level
            yield level, self._order[has_digit]
            remainders = xp.where(has_digit, remainders - level, remainders)
            remainders = xp.where(remainders > tolerances, remainders, 0.0)


def _iter_distance_sums(
    pairwise: PairwiseDistances, reference_rows: _ReferenceRows, query_indices: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield, per batch of queries, the distance sums of shape (total_clusters, batch_size) and the batch's indices."""
    blocks = reference_rows.get_blocks(8 * pairwise.block_rows)
    batch_size = max(32, min(pairwise.block_rows, 1024, MAX_SUMS_PER_TASK // reference_rows.total_clusters))
    batches = [query_indices[chunk] for chunk in split_range(query_indices.shape[0], batch_size)]
    tasks = ((weight, block, batch) for batch in batches for weight, block in blocks)

    def sum_block(task: tuple[float, LabeledRows, Array]) -> Array:
        weight, block, batch = task
        sums = pairwise.sum_by_group(block, batch)
        return sums if weight == 1 else sums * weight

    block_sums = pairwise.run_tasks(sum_block, tasks, 8 * reference_rows.total_clusters * batch_size)
    return ((sum(islice(block_sums, len(blocks))), batch) for batch in batches)


def _sum_shard_distances(
    backend: Backend, metric: Metric, dtype: DType, reference_rows: _ReferenceRows, queries: Array
) -> Array:
    """Sum the distances from one shard's rows to `queries` per cluster, as shape (total_clusters, n_queries).

    queries : (n_queries, n_features) unscaled rows from any shard.
    """
    xp = backend.xp
    shard_rows = unwrap_views(backend.X)[0][backend.all_rows, :]
    pairwise = backend.create_pairwise_distances(metric, dtype, xp.concat([shard_rows, queries]))
    query_indices = backend.n_samples + backend.arange(queries.shape[0])
    return xp.concat([sums for sums, _ in _iter_distance_sums(pairwise, reference_rows, query_indices)], axis=1)
