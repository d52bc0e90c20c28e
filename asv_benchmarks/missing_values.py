"""Rows with NaN, under `nan_policy="omit"`."""

import numpy as np

from xpmeans import KMeans

from .data import make_rows
from .kmeans import Benchmark


class MissingValues(Benchmark):
    param_names = ("n_samples", "missing_fraction")
    params = ([500, 50_000], [0.0, 0.2])

    def setup(self, n_samples: int, missing_fraction: float) -> None:
        X = make_rows(n_samples, 16, "float64")
        self.X = np.where(np.random.default_rng(0).random(X.shape) < missing_fraction, np.nan, X)
        self.model = KMeans(8, nan_policy="omit", random_state=0).fit(self.X)  # compiles

    def time_fit(self, *_: float) -> None:
        self.model.fit(self.X)

    def time_predict(self, *_: float) -> None:
        self.model.predict(self.X)
