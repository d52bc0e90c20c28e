"""One exact labeling pass, on the shapes and spectra that select different kernels."""

import numpy as np

from xpmeans import KMeans

# Each value is (n_samples, n_features, n_clusters, the weight of a rank-2 signal relative to the noise).
SHAPES = {
    "small_batch": (1000, 784, 64, 0),
    "long_rows": (10_000, 1536, 16, 0),
    "low_rank": (40_000, 192, 200, 30),
    "table": (200_000, 16, 256, 0),
}


class SinglePass:
    param_names = "shape", "metric"
    params = list(SHAPES), ["euclidean", "cosine"]

    def setup(self, shape: str, metric: str) -> None:
        n_samples, n_features, n_clusters, signal_weight = SHAPES[shape]
        rng = np.random.default_rng(0)
        self.X = rng.standard_normal((n_samples, n_features), np.float32)
        self.X += signal_weight * rng.lognormal(size=(n_samples, 2)) @ rng.standard_normal((2, n_features))
        self.model = KMeans.from_centers(self.X[:n_clusters], metric=metric)
        self.time_predict()  # compiles

    def time_predict(self, *_: str) -> None:
        self.model.predict(self.X)
