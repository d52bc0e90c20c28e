"""Stratified sampling of labeled rows."""

import numpy as np

from xpmeans._utils.array_api import Array


def sample_by_cluster(codes: Array, sizes: Array, n_rows: int, *, min_per_cluster: int) -> Array:
    """Return the sorted indices of a deterministic sample of about `n_rows` rows.

    Each cluster is sampled in proportion to its size, but with at least `min_per_cluster` rows if its size and
    `n_rows` allow. `codes` is (n_samples,) indices into `sizes`, the row count of each cluster.
    """
    rng = np.random.default_rng(0)
    min_count = max(1, min(min_per_cluster, n_rows // len(sizes)))
    proportional_counts = np.round(sizes * (n_rows / len(codes))).astype(int)
    counts = np.minimum(sizes, np.maximum(min_count, proportional_counts))
    # NumPy uses radix sort for small integer dtypes.
    order = np.argsort(codes.astype(np.min_scalar_type(len(sizes))), kind="stable")
    rows_by_cluster = np.split(order, np.cumsum(sizes)[:-1])
    samples = [rng.choice(rows, count, replace=False) for rows, count in zip(rows_by_cluster, counts, strict=True)]
    return np.sort(np.concatenate(samples))
