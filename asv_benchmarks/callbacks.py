"""The cost that a callback adds to each iteration."""

import numpy as np
from sklearn.callback import FitCallback

from xpmeans import KMeans


class SnapshotCallback(FitCallback):
    """Inherits hooks that request `fitted_estimator`, so each one builds a copy of the model."""


class Callbacks:
    param_names = ("callback",)
    params = ([False, True],)

    def setup(self, has_callback: bool) -> None:
        self.X = np.random.default_rng(0).standard_normal((20_000, 16), np.float32)
        self.model = KMeans(32, init=self.X[:32], max_iter=25, tol=0)
        self.model.set_callbacks(*[SnapshotCallback()] * has_callback).fit(self.X)

    def time_fit(self, _: bool) -> None:
        self.model.fit(self.X)
