"""How iterations and `predict` scale with `n_threads`."""

import os

import numpy as np

from xpmeans import KMeans

# (n_samples, n_features, n_clusters), one for each method that updates the cluster statistics
SHAPES = {"narrow": (1_000_000, 3, 16), "medium": (100_000, 32, 256), "wide": (60_000, 128, 1024)}


class ThreadScaling:
    param_names = ("shape", "n_threads")
    params = (list(SHAPES), [1, 2, 4, 16])

    def setup(self, shape: str, n_threads: int) -> None:
        if n_threads > (os.process_cpu_count() or 1):
            raise NotImplementedError  # asv skips this combination
        n_samples, n_features, n_clusters = SHAPES[shape]
        self.X = np.random.default_rng(0).standard_normal((n_samples, n_features), np.float32)
        self.model = KMeans(n_clusters, init=self.X[:n_clusters], max_iter=10, tol=0, n_threads=n_threads).fit(self.X)

    def time_fit(self, shape: str, n_threads: int) -> None:
        self.model.fit(self.X)

    def time_predict(self, shape: str, n_threads: int) -> None:
        self.model.predict(self.X)
