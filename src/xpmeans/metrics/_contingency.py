"""The contingency table of two labelings, reduced to histograms of its cell and marginal counts."""

import math
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xpmeans._encoding.labels import encode_label_pair
from xpmeans._utils.array_api import Array, activate_array_device, move_array, to_numpy

MAX_GROUPS_WITHOUT_DEDUPLICATION = 64


class SizeHistogram(NamedTuple):
    """The group sizes of a partition. At most √(2 n_samples) are distinct, so exact Python integers are cheap."""

    size_counts: list[tuple[int, int]]  # (group size, number of groups); a size may repeat

    @classmethod
    def from_sizes(cls, sizes: Array) -> SizeHistogram:
        """Build the histogram of `sizes`, of shape (n_groups,), without the empty groups."""
        if sizes.shape[0] <= MAX_GROUPS_WITHOUT_DEDUPLICATION:
            return cls([(size, 1) for size in to_numpy(sizes).tolist() if size])
        xp = compat.array_namespace(sizes)
        distinct_sizes, counts = (to_numpy(array).tolist() for array in xp.unique_counts(sizes))
        return cls([(size, count) for size, count in zip(distinct_sizes, counts, strict=True) if size])

    def count_pairs(self) -> int:
        """Count the unordered pairs of rows that are in the same group."""
        return sum(size * (size - 1) // 2 * count for size, count in self.size_counts)

    def compute_entropy_terms(self, n_samples: int) -> list[float]:
        """Return terms that sum to the partition's entropy, in nats."""
        # log1p stays accurate for a group that contains nearly all rows.
        return [count * size / n_samples * math.log1p((n_samples - size) / size) for size, count in self.size_counts]


class Contingency(NamedTuple):
    """The statistics of a contingency table that the supervised indices need."""

    n_samples: int
    true_sizes: SizeHistogram
    pred_sizes: SizeHistogram
    cell_sizes: SizeHistogram


def compute_contingency(labels_true: Any, labels_pred: Any) -> Contingency:
    """Cross-tabulate two labelings, in time and memory near linear in `n_samples` for any number of labels."""
    true, pred = encode_label_pair(labels_true=labels_true, labels_pred=labels_pred)
    with activate_array_device(pred.codes):
        pred_sizes = SizeHistogram.from_sizes(pred.sizes)
    with activate_array_device(true.codes):
        cell_counts = _count_cells(true.codes, pred.codes, true.sizes.shape[0], pred.sizes.shape[0])
        true_sizes = SizeHistogram.from_sizes(true.sizes)
        return Contingency(true.codes.shape[0], true_sizes, pred_sizes, SizeHistogram.from_sizes(cell_counts))


def _count_cells(row_codes: Array, column_codes: Array, n_rows: int, n_columns: int) -> Array:
    """Return the counts of an (n_rows, n_columns) contingency table as a vector that may omit empty cells.

    The codes have shape (n_samples,). If only one array is on an accelerator, the counting runs there.
    """
    if isinstance(row_codes, np.ndarray) and not isinstance(column_codes, np.ndarray):
        with activate_array_device(column_codes):
            return _count_cells(column_codes, row_codes, n_columns, n_rows)
    xp = compat.array_namespace(row_codes)
    if row_codes.dtype != xp.int64 and n_rows * n_columns >= 2**31:  # cell indices would overflow the device's int32
        return _count_cells(to_numpy(row_codes).astype(np.int64), to_numpy(column_codes), n_rows, n_columns)
    cell_indices = row_codes * n_columns
    cell_indices += move_array(column_codes, xp, compat.device(row_codes), row_codes.dtype)
    if isinstance(cell_indices, np.ndarray) and n_rows * n_columns <= len(cell_indices):
        return np.bincount(cell_indices)
    return xp.unique_counts(cell_indices).counts
