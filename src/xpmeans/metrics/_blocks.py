"""Partition rows that are sorted by cluster into blocks of bounded size."""

from typing import NamedTuple

from xpmeans._backends.array_api.pairwise import LabeledRows
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range

MAX_BLOCK_CELLS = 2**17  # rows x clusters per block; bounds the size of the distance sums between two blocks


class Block(NamedTuple):
    """A range of the sorted rows that covers either whole clusters or a chunk of one cluster."""

    rows: slice
    clusters: slice
    starts_cluster: bool  # whether the block has the first row of its first cluster
    ends_cluster: bool  # whether the block has the last row of its last cluster

    def get_labeled_rows(self, order: Array, sorted_codes: Array) -> LabeledRows:
        """Return the block's row indices, with labels relative to its first cluster.

        order : (n_samples,) row indices, sorted by cluster.
        sorted_codes : (n_samples,) cluster index of each row in `order`.
        """
        first_cluster = self.clusters.start
        relative_codes = sorted_codes[self.rows, None] - first_cluster
        return LabeledRows(order[self.rows], relative_codes, self.clusters.stop - first_cluster)


def split_into_blocks(cluster_sizes: Array, max_block_rows: int, min_unmerged_rows: int) -> list[Block]:
    """Split the sorted rows into blocks of at most `max_block_rows` rows.

    Adjacent clusters with fewer than `min_unmerged_rows` rows share a block. Large clusters are split evenly.
    """
    blocks: list[Block] = []
    start = 0
    can_extend_last_block = False
    for cluster, size in enumerate(cluster_sizes.tolist()):
        stop = start + size
        is_small = size < min_unmerged_rows
        first_row = blocks[-1].rows.start if can_extend_last_block else 0
        first_cluster = blocks[-1].clusters.start if can_extend_last_block else 0
        if (
            can_extend_last_block
            and is_small
            and stop - first_row <= min(max_block_rows, MAX_BLOCK_CELLS // (cluster + 1 - first_cluster))
        ):
            blocks[-1] = Block(slice(first_row, stop), slice(first_cluster, cluster + 1), True, True)
        else:
            n_chunks = -(-size // max_block_rows)
            blocks += [
                Block(chunk, slice(cluster, cluster + 1), chunk.start == start, chunk.stop == stop)
                for chunk in split_range(stop, -(-size // n_chunks), start=start)
            ]
        start = stop
        can_extend_last_block = is_small and size <= max_block_rows
    return blocks
