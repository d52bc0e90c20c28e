"""Many problems in one call, and the optimum for one feature."""

import numpy as np

from xpmeans import KMeans, MultiKMeans

from .data import make_rows
from .kmeans import Benchmark

# The shape of X, and n_clusters.
WORKLOADS = {
    "small groups": ((500, 150, 16), 4),
    "subspaces": ((8, 10_000, 8), 256),
    "weight blocks": ((512, 256, 1), 16),
}


class ManyProblems(Benchmark):
    param_names = ("workload", "effort")
    params = (list(WORKLOADS), ["fast", "refined"])

    def setup(self, workload: str, effort: str) -> None:
        shape, n_clusters = WORKLOADS[workload]
        self.X = make_rows(shape[0] * shape[1], shape[2], "float32").reshape(shape)
        self.model = MultiKMeans(n_clusters, effort=effort, random_state=0).fit(self.X)  # compiles

    def time_fit(self, *_: str) -> None:
        self.model.fit(self.X)

    def time_predict(self, *_: str) -> None:
        self.model.predict(self.X)


class RaggedGroups(Benchmark):
    """Groups of very different sizes, with interleaved rows. The time should be proportional to their number."""

    param_names = ("n_groups",)
    params = ([200, 2000],)

    def setup(self, n_groups: int) -> None:
        rng = np.random.default_rng(0)
        self.groups = rng.permutation(np.repeat(np.arange(n_groups), 4 + rng.lognormal(4, 1, n_groups).astype(int)))
        self.X = make_rows(len(self.groups), 8, "float32")
        self.model = MultiKMeans(4, effort="fast", random_state=0).fit(self.X, groups=self.groups)

    def time_fit(self, _: int) -> None:
        self.model.fit(self.X, groups=self.groups)


class OneFeature(Benchmark):
    """The dynamic program on heavy-tailed values. Its time should hardly depend on `n_clusters`."""

    param_names = ("n_clusters",)
    params = ([4, 256],)

    def setup(self, n_clusters: int) -> None:
        self.X = np.random.default_rng(0).standard_t(3, (300_000, 1))
        self.model = KMeans(n_clusters).fit(self.X)

    def time_fit(self, _: int) -> None:
        self.model.fit(self.X)
