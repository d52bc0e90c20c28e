"""Host code that launches the kernels of `cluster_stats`."""

from functools import cache

import numpy as np

from xpmeans._backends.cuda import cluster_stats
from xpmeans._backends.cuda.assignment import FALSE, TRUE, ChunkData
from xpmeans._backends.cuda.launch import LaunchQueue
from xpmeans._backends.cuda.tiles import Options, get_row_tile
from xpmeans._utils.array_api import Array

MAX_PROGRAMS = 1024  # the maximum grid size of a kernel that loops over its list
MIN_LARGE_CENTER_VALUES = 2**22  # the n_clusters * n_features from which `CostModel.has_large_centers` holds


def _choose_copy_bits(n_clusters: int) -> int:
    """Return log2 of the number of buckets per cluster. Each value compiles another variant of `add_to_stats`."""
    return 4 if n_clusters < 512 else 0


@cache
def _choose_options(n_features: int, copy_bits: int) -> tuple[Options, Options, Options]:
    """Return the launch options of `count_entries`, `sum_entries` and `add_to_stats`."""
    tile = get_row_tile(n_features, 1024)
    shape = {"D": n_features, "DIMS": tile["DIMS"]}
    return (
        {**get_row_tile(n_features, 2048, 64), "BLOCK": 2048 if n_features <= 16 else 256},
        {**shape, "LANES": min(tile["ROWS"], 128), "SCALAR_LANES": 64},
        {**shape, "ROWS": max(1, min(tile["ROWS"], 32) >> copy_bits), "COPIES": 1 << copy_bits},
    )


def accumulate_chunk(
    queue: LaunchQueue,
    chunk_data: ChunkData,
    scale: float,
    weights: Array | None,
    shift_points: Array,
    labels: Array,
    old_labels: Array | None,
    stats: Array,
    reassigned_count: Array,
    *,
    with_sums: bool = True,
    copy_bits: int | None = None,
) -> None:
    """Update `stats` for the rows that move from `old_labels` to `labels`, both (n_rows,), and update `old_labels`.

    A label of -1 means no cluster. `reassigned_count[0, 0]` (float64) is increased by the number of reassigned rows.
    With a given `copy_bits`, the rounding of a cluster's sums does not depend on the number of clusters.
    """
    n_rows, n_features = chunk_data.values.shape
    n_clusters = shift_points.shape[0]
    copy_bits = _choose_copy_bits(n_clusters) if copy_bits is None else copy_bits
    bucket_count = n_clusters << copy_bits
    count_options, sum_options, add_options = _choose_options(n_features, copy_bits)
    buckets = queue.get_scratch("buckets", (bucket_count, cluster_stats.BUCKET_SIZE.value), "int64", zeroed=True)
    integer_shape = bucket_count, cluster_stats.SCALAR_COUNT.value + n_features
    if n_clusters * n_features < MIN_LARGE_CENTER_VALUES:
        integers = queue.get_scratch("integers", integer_shape, "int64", zeroed=True)
    else:  # not kept, so that the center update can reuse its memory
        integers = queue.gpu.allocate(integer_shape, "int64", zeroed=True)
    reassigned_rows = queue.get_scratch("reassigned_rows", (n_rows,), "int32")
    entry_squares = queue.get_scratch("entry_squares", (2 * n_rows,), "float64")
    entries = queue.get_scratch("entries", (2 * n_rows,), "int64")
    inputs = *chunk_data, scale, weights, shift_points
    clusters = (labels, labels, FALSE) if old_labels is None else (labels, old_labels, TRUE)

    queue.launch(
        cluster_stats.count_entries,
        min(-(-n_rows // count_options["BLOCK"]), MAX_PROGRAMS),
        *(*inputs, *clusters, np.int32(n_rows), np.int32(copy_bits), np.int32(bucket_count)),
        *(buckets, reassigned_rows, entry_squares, reassigned_count, queue.status),
        **count_options,
    )
    arguments = weights, *clusters, np.int32(copy_bits), buckets, reassigned_rows, entries, queue.status
    queue.launch(cluster_stats.sort_entries, min(-(-n_rows // 256), MAX_PROGRAMS), *arguments, ROWS=256)
    column_tile_count = -(-n_features // sum_options["DIMS"]) if with_sums else 0
    queue.launch(
        cluster_stats.sum_entries,
        min(-(-n_rows // (4 * sum_options["LANES"])), MAX_PROGRAMS) * (column_tile_count + 1),
        *(*inputs, np.int32(copy_bits), buckets, entry_squares, entries, integers),
        *(np.int32(column_tile_count), queue.status),
        **sum_options,
    )
    outputs = buckets, integers, stats, queue.status
    queue.launch_tiles(cluster_stats.add_to_stats, n_clusters, np.int32(n_clusters), *outputs, **add_options)
