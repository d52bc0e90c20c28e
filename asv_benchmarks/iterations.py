"""25 iterations from given centers, on data where distance bounds prune little or int16 is barely precise enough."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from xpmeans import KMeans

SHAPES = {"small": (5_000, 32, 20), "large": (60_000, 96, 100)}  # (n_samples, n_features, n_clusters)


class IterateOnHardData:
    param_names = "shape", "kind"
    params = list(SHAPES), ["noise", "flat_patches", "skewed_float64"]

    def setup(self, shape: str, kind: str) -> None:
        warnings.simplefilter("ignore", ConvergenceWarning)
        n_samples, n_features, n_clusters = SHAPES[shape]
        rng = np.random.default_rng(0)
        self.X = rng.standard_normal((n_samples, n_features), np.float32)
        if kind == "flat_patches":
            self.X += rng.uniform(0, 255, (n_samples, 1))
        elif kind == "skewed_float64":
            self.X = np.exp(self.X) * rng.lognormal(0, 1, n_features)
        self.model = KMeans(n_clusters, init=self.X[:n_clusters], max_iter=25, tol=0)

    def time_fit(self, *_: str) -> None:
        self.model.fit(self.X)
