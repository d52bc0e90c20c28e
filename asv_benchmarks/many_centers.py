"""Labeling rows against many centers, on a spectrum that allows pruning by projection and on one that does not."""

import numpy as np

from xpmeans import KMeans

SHAPES = {"small": (2_000, 64, 600), "embeddings": (100_000, 256, 4096)}  # (n_samples, n_features, n_clusters)


class PredictManyCenters:
    param_names = "shape", "spectrum"
    params = list(SHAPES), ["power_law", "flat"]

    def setup(self, shape: str, spectrum: str) -> None:
        n_samples, n_features, n_clusters = SHAPES[shape]
        self.X = np.random.default_rng(0).standard_normal((n_samples, n_features), np.float32)
        if spectrum == "power_law":
            self.X *= np.arange(1, n_features + 1) ** -0.75
        self.model = KMeans.from_centers(0.8 * self.X[:n_clusters])

    def time_predict(self, *_: str) -> None:
        self.model.predict(self.X)
