"""Ragged problems over one matrix, and their division into batches."""

from typing import NamedTuple

import numpy as np

from xpmeans._backends.array_api.problem_batch import count_block_rows
from xpmeans._backends.problem_batch import compute_padded_sizes
from xpmeans._kmeans.fit_config import Effort
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool

# For the CPU kernels. Work is counted in multiply-adds. A batch is large enough to amortize its Python calls, and small
# enough for the cache and for a prompt Ctrl-C.
MIN_BATCH_WORK = 2**27
MAX_BATCH_WORK = 2**30
MAX_BATCH_BYTES = 24 * 2**20
PASS_COUNTS: dict[Effort, int] = {"fast": 16, "plain": 32, "refined": 256, "thorough": 4096}  # typical equivalents


class RaggedProblems(NamedTuple):
    """Problem `p` has the rows `row_indices[offsets[p] : offsets[p + 1]]` of `X`."""

    X: Array  # a matrix or a `MatrixView`
    row_indices: Array | None  # NumPy intp, non-decreasing within each problem; None for all rows in order
    offsets: Array  # (n_problems + 1,) NumPy intp
    weights: Array | None = None  # NumPy, one for each row of `X`

    @property
    def sizes(self) -> Array:
        """The number of rows of each problem."""
        return np.diff(self.offsets)

    def get_entries(self, problem_indices: Array) -> Array:
        """Return the indices into `row_indices` of the rows of some problems, problem after problem."""
        starts = self.offsets[problem_indices]
        sizes = self.offsets[problem_indices + 1] - starts
        entries = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        entries += np.arange(len(entries))
        return entries

    def get_row_indices(self, problem_indices: Array) -> Array:
        """Return the indices into `X` of the rows of some problems, problem after problem."""
        entries = self.get_entries(problem_indices)
        return entries if self.row_indices is None else self.row_indices[entries]


class BatchPlan(NamedTuple):
    """The problems of one batch."""

    problem_indices: Array
    n_clusters: int  # the most of any problem with the same padded size, so that it does not depend on the batch


def estimate_work(sizes: Array, n_clusters: Array, n_features: int) -> Array:
    """Return the multiply-adds of one iteration on problems of `sizes` rows."""
    return sizes * (n_clusters + 8.0) * (n_features + 4)


def estimate_bytes(sizes: Array, n_clusters: Array, n_features: int, *, uses_kernels: bool) -> Array:
    """Return an upper estimate of the temporary memory of problems of `sizes` rows."""
    padded_sizes = compute_padded_sizes(sizes)
    center_bytes = 64 * n_clusters * (n_features + 2)
    if uses_kernels:  # the tiles, a float64 copy of rows that the kernels cannot read in place, and subsamples
        return padded_sizes * (24 * n_features + 160) + center_bytes
    block_rows = np.minimum(padded_sizes, count_block_rows(int(np.max(n_clusters)), n_features))
    return padded_sizes * (48 * n_features + 512) + 48 * block_rows * (n_clusters + n_features) + center_bytes


def plan_batches(
    sizes: Array,
    counts: Array,
    n_features: int,
    effort: Effort,
    working_memory: int,
    n_threads: int | None,
    *,
    uses_kernels: bool,
) -> tuple[list[BatchPlan], ThreadPool]:
    """Divide the problems with positive `sizes` and cluster `counts` into batches, the largest problems first.

    Also return a pool, with no more threads than batches fit in `working_memory`. No result depends on either.
    """
    padded_sizes = compute_padded_sizes(sizes) * ((sizes > 0) & (counts > 0))
    n_threads = ThreadPool(n_threads).n_threads if uses_kernels and len(sizes) > 1 else 1
    n_passes = PASS_COUNTS[effort]
    total_work = float(estimate_work(padded_sizes, counts, n_features).sum())
    batch_work = min(MAX_BATCH_WORK / n_passes, max(MIN_BATCH_WORK / n_passes, total_work / (4 * n_threads)))
    batch_bytes = min(MAX_BATCH_BYTES, working_memory // n_threads) if uses_kernels else working_memory
    plans = []
    max_problem_bytes = 1
    for size in np.unique(padded_sizes[padded_sizes > 0])[::-1].tolist():
        problem_indices = np.flatnonzero(padded_sizes == size)
        n_clusters = int(counts[problem_indices].max())
        problem_bytes = int(estimate_bytes(size, n_clusters, n_features, uses_kernels=uses_kernels))
        max_problem_bytes = max(max_problem_bytes, problem_bytes)
        capacity = batch_bytes // problem_bytes
        if uses_kernels:
            capacity = min(capacity, int(batch_work / estimate_work(size, n_clusters, n_features)))
        n_batches = -(-len(problem_indices) // max(1, capacity))
        if n_batches > n_threads:  # so that the threads finish together
            n_batches = min(len(problem_indices), -(-n_batches // n_threads) * n_threads)
        plans += [BatchPlan(indices, n_clusters) for indices in np.array_split(problem_indices, n_batches)]
    return plans, ThreadPool(n_threads, working_memory // max_problem_bytes)
