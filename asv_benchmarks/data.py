"""Generated data: overlapping clusters of uneven size, on which Lloyd's algorithm converges slowly."""

import numpy as np
from scipy import sparse

# (n_samples, n_features, n_clusters)
SHAPES = {
    "small": (2_000, 8, 8),
    "pixels": (1_000_000, 3, 32),
    "table": (200_000, 16, 256),
    "descriptors": (50_000, 128, 512),
    "images": (5_000, 784, 64),
}


def make_rows(n_samples: int, n_features: int, dtype: str) -> np.ndarray:
    """Generate values in [0, 255] block by block, so that generation does not determine the process's peak memory."""
    rng = np.random.default_rng(0)
    means = rng.standard_normal((200, n_features))
    X = np.empty((n_samples, n_features), dtype)
    for block in np.array_split(X, 1 + X.size // 2**16):
        labels = (len(means) * rng.random(len(block)) ** 2).astype(int)
        block[:] = np.clip(128 + 16 * (means[labels] + 1.5 * rng.standard_normal(block.shape)), 0, 255)
    return X


def make_documents(n_samples: int) -> sparse.csr_array:
    """Generate counts of 80 Zipf-distributed terms of 20,000 per row; a quarter are offset by one of 40 topics."""
    rng = np.random.default_rng(0)
    ranks = (20_000 ** rng.random((n_samples, 80))).astype(np.int32)
    ranks[:, :20] += 500 * rng.integers(40, size=(n_samples, 1), dtype=np.int32)
    rows = np.arange(n_samples, dtype=np.int32).repeat(80)
    return sparse.csr_array((np.ones(ranks.size, np.float32), (rows, ranks.ravel() % 20_000)), (n_samples, 20_000))


def make_mixed_table(n_samples: int) -> np.ndarray:
    """Generate five numeric and five categorical columns, from 12 overlapping groups."""
    rng = np.random.default_rng(0)
    groups = rng.integers(12, size=n_samples)
    shape = (n_samples, 5)
    numbers = rng.normal(size=(12, 5))[groups] + rng.normal(size=shape)
    codes = np.where(rng.random(shape) < 0.6, rng.integers(8, size=(12, 5))[groups], rng.integers(8, size=shape))
    return np.hstack([numbers.astype(object), np.array(list("abcdefgh"), object)[codes]])
