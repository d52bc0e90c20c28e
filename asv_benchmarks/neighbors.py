"""Nearest-neighbor queries, and the size limits that are built on them."""

import numpy as np

from xpmeans import KMeans

from .data import make_rows
from .kmeans import DEVICES, Benchmark, require_device

SHAPES = {"small": (500, 16, 20), "low-dim": (200_000, 3, 64), "high-dim": (10_000, 128, 1024)}  # rows, features, k


class NearestNeighbors(Benchmark):
    param_names = ("shape", "metric", "device")
    params = (list(SHAPES), ["euclidean", "manhattan"], DEVICES)

    def setup(self, shape: str, metric: str, device: str) -> None:
        require_device(device)
        n_samples, n_features, n_clusters = SHAPES[shape]
        self.X = make_rows(n_samples, n_features, "float32")
        self.model = KMeans.from_centers(self.X[:n_clusters], metric=metric, device=device)
        self.model.find_nearest_centers(self.X[:500], 8)  # compiles
        self.model.find_nearest_samples(self.X[:500], 8)

    def time_find_nearest_centers(self, *_: str) -> None:
        self.model.find_nearest_centers(self.X, 8)

    def time_find_nearest_samples(self, *_: str) -> None:
        self.model.find_nearest_samples(self.X, 8)


class SkewedSizeLimits(Benchmark):
    """Equal sizes for log-normal rows, most of which must leave their nearest center."""

    param_names = ("n_samples",)
    params = ([10_000, 100_000],)

    def setup(self, n_samples: int) -> None:
        self.X = np.random.default_rng(0).lognormal(size=(n_samples, 2)).astype(np.float32)
        KMeans(20, max_size=50, random_state=0).fit(self.X[:1000])  # compiles

    def time_fit(self, n_samples: int) -> None:
        KMeans(20, max_size=n_samples // 20, max_iter=10, tol=0, random_state=0).fit(self.X)
