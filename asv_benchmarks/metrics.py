"""Clustering metrics, pairwise distances and `choose_k`."""

from functools import partial

import numpy as np

from xpmeans import KMeans, choose_k, distances, metrics

from .data import make_rows
from .kmeans import DEVICES, Benchmark, require_device

# (n_samples, n_features)
SHAPES = {"small": (300, 8), "table": (20_000, 16), "descriptors": (10_000, 128)}


class LabeledBenchmark(Benchmark):
    def load(self, shape: str, dtype: str, device: str) -> None:
        require_device(device)
        self.X = make_rows(*SHAPES[shape], dtype)
        self.device = device
        self.labels = KMeans(10, effort="fast", random_state=0).fit_predict(self.X)


class Indices(LabeledBenchmark):
    param_names = ("shape", "index", "dtype", "device")
    params = (
        list(SHAPES),
        ["silhouette", "dunn", "davies_bouldin", "pairwise_spread", "calinski_harabasz"],
        ["float32", "float64"],
        DEVICES,
    )

    def setup(self, shape: str, index: str, dtype: str, device: str) -> None:
        self.load(shape, dtype, device)
        pairwise_davies_bouldin = partial(metrics.davies_bouldin_score, spread="pairwise")
        self.score_function = (
            pairwise_davies_bouldin if index == "pairwise_spread" else getattr(metrics, f"{index}_score")
        )
        self.time_score()  # compiles

    def time_score(self, *_: str) -> None:
        self.score_function(self.X, self.labels, device=self.device)

    def peakmem_score(self, *_: str) -> None:
        self.time_score()


class Distances(LabeledBenchmark):
    """Distances from every row to the first 1,000 rows."""

    param_names = ("shape", "metric", "dtype", "device")
    params = (
        list(SHAPES),
        ["euclidean", "manhattan", "chebyshev", "minkowski", "cosine"],
        ["float32", "float64"],
        DEVICES,
    )

    def setup(self, shape: str, metric: str, dtype: str, device: str) -> None:
        self.load(shape, dtype, device)
        self.time_table(shape, metric)  # compiles

    def time_table(self, shape: str, metric: str, *_: str) -> None:
        distances.pairwise_distances(self.X, self.X[:1000], metric, p=3, device=self.device)


class Sweep(LabeledBenchmark):
    param_names = ("shape", "device")
    params = (list(SHAPES), DEVICES)

    def setup(self, shape: str, device: str) -> None:
        self.load(shape, "float32", device)
        self.time_choose_k()  # compiles

    def time_choose_k(self, *_: str) -> None:
        choose_k(self.X, random_state=0, device=self.device)


class Labels(Benchmark):
    """Metrics that take only labels."""

    param_names = ("size", "dtype")
    params = (["small", "large"], ["int", "str"])

    def setup(self, size: str, dtype: str) -> None:
        self.labels = np.random.default_rng(0).integers(50, size=(2, 300 if size == "small" else 10**6)).astype(dtype)
        self.time_vdm()  # compiles

    def time_adjusted_rand(self, *_: str) -> None:
        metrics.adjusted_rand_score(*self.labels)

    def time_normalized_mutual_info(self, *_: str) -> None:
        metrics.normalized_mutual_info_score(*self.labels)

    def time_vdm(self, *_: str) -> None:
        distances.vdm(*self.labels)
