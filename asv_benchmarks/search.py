"""Seeding and the local search, on shapes where they take most of a fit."""

import numpy as np

from xpmeans import KMeans, kmeans_plusplus

# (n_samples, n_features, n_clusters), named after the step that takes the most time.
SHAPES = {"small": (3_000, 4, 20), "swaps": (300_000, 16, 8), "splits": (5_000, 768, 64), "coreset": (2_000_000, 3, 16)}


class Search:
    param_names = "shape", "n_threads"
    params = list(SHAPES), [1, None]

    def setup(self, shape: str, _: int | None) -> None:
        n_samples, n_features, self.n_clusters = SHAPES[shape]
        self.X = np.random.default_rng(0).standard_exponential((n_samples, n_features), np.float32)

    def time_default_search(self, _: str, n_threads: int | None) -> None:
        """The large `tol` ends the final run after one iteration, and does not affect the search."""
        KMeans(self.n_clusters, tol=1e6, random_state=0, n_threads=n_threads).fit(self.X)

    def time_kmeans_plusplus(self, _: str, n_threads: int | None) -> None:
        kmeans_plusplus(self.X, self.n_clusters, random_state=0, n_threads=n_threads)
