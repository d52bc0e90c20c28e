"""`KMeans` on dense input, and the base class of the benchmarks."""

import warnings

import numpy as np

from xpmeans import DeviceFallbackWarning, KMeans, kmeans_plusplus, solvers

from .data import SHAPES, make_rows

DEVICES = ["cpu", "cuda"]


def require_device(device: str) -> None:
    """Raise `NotImplementedError`, which makes asv skip the benchmark, if `device` is not usable."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeviceFallbackWarning)
        if not KMeans(1, device=device).fit([[0.0]]).device_.startswith(device):
            raise NotImplementedError(f"no usable {device}")


class Benchmark:
    repeat = (3, 10, 1.0)
    rounds = 1
    timeout = 300

    def load(self, shape: str, dtype: str, device: str) -> None:
        """Generate `self.X` on the host, so that GPU timings include the transfer."""
        require_device(device)
        n_samples, n_features, self.n_clusters = SHAPES[shape]
        self.X = make_rows(n_samples, n_features, dtype)


class Iterations(Benchmark):
    """25 iterations from fixed centers."""

    param_names = ("shape", "dtype", "algorithm", "device")
    params = (list(SHAPES), ["uint8", "float32", "float64"], ["auto", "lloyd", "hamerly", "yinyang", "elkan"], DEVICES)

    def setup(self, shape: str, dtype: str, algorithm: str, device: str) -> None:
        self.load(shape, dtype, device)
        start = self.X[: self.n_clusters] + np.float32(0.25)
        self.model = KMeans(self.n_clusters, init=start, max_iter=3, tol=0, algorithm=algorithm, device=device)
        self.model.fit(self.X).set_params(max_iter=25)  # compiles

    def time_fit(self, *_: str) -> None:
        self.model.fit(self.X)

    def peakmem_fit(self, *_: str) -> None:
        self.model.fit(self.X)


class Defaults(Benchmark):
    """Calls with default parameters."""

    param_names = ("shape", "dtype", "device")
    params = (list(SHAPES), ["float32", "float64"], DEVICES)

    def setup(self, shape: str, dtype: str, device: str) -> None:
        self.load(shape, dtype, device)
        self.model = KMeans(self.n_clusters, random_state=0, device=device).fit(self.X)
        self.model.transform(self.X[:1000])  # compiles

    def time_fit(self, *_: str) -> None:
        self.model.fit(self.X)

    def time_kmeans_plusplus(self, *_: str) -> None:
        kmeans_plusplus(self.X, self.n_clusters, random_state=0, device=self.model.device)

    def time_predict(self, *_: str) -> None:
        self.model.predict(self.X)

    def time_transform(self, *_: str) -> None:
        self.model.transform(self.X)

    def time_score(self, *_: str) -> None:
        self.model.score(self.X)

    def track_inertia(self, *_: str) -> float:
        return self.model.inertia_


class Efforts(Benchmark):
    """The time and the inertia of each `effort`."""

    param_names = ("shape", "effort", "device")
    params = (list(SHAPES), ["fast", "plain", "refined", "thorough"], DEVICES)

    def setup(self, shape: str, effort: str, device: str) -> None:
        self.load(shape, "float32", device)
        self.model = KMeans(self.n_clusters, effort=effort, random_state=0, device=device).fit(self.X)

    def time_fit(self, *_: str) -> None:
        self.model.fit(self.X)

    def track_inertia(self, *_: str) -> float:
        return self.model.inertia_


class Inputs(Benchmark):
    """Input that needs conversion, or is not C-contiguous."""

    param_names = ("shape", "interface")
    params = (["small", "table"], ["fortran", "pandas"])

    def setup(self, shape: str, interface: str) -> None:
        import pandas as pd

        self.load(shape, "float64", "cpu")
        mixed_dtypes = {0: "int64", 1: "float32"}
        self.X = np.asfortranarray(self.X) if interface == "fortran" else pd.DataFrame(self.X).astype(mixed_dtypes)
        self.model = KMeans(self.n_clusters, effort="fast", random_state=0)
        self.time_fit_and_predict()  # compiles

    def time_fit_and_predict(self, *_: str) -> None:
        self.model.fit(self.X).predict(self.X)


class WeightedSolver(Benchmark):
    param_names = ("shape",)
    params = (["small", "table"],)

    def setup(self, shape: str) -> None:
        self.load(shape, "float32", "cpu")
        self.weights = np.random.default_rng(0).exponential(size=len(self.X))
        self.time_lloyd()  # compiles

    def time_lloyd(self, *_: str) -> None:
        solvers.lloyd(self.X, self.X[: self.n_clusters], sample_weight=self.weights, max_iter=25, tol=0)


class Latency(Benchmark):
    """Calls so small that fixed overhead dominates."""

    def setup(self) -> None:
        self.X = make_rows(150, 4, "float64")
        self.model = KMeans(3, random_state=0).fit(self.X)

    def time_small_fit(self) -> None:
        self.model.fit(self.X)

    def time_small_plain_fit(self) -> None:
        KMeans(3, effort="plain", random_state=0).fit(self.X)

    def time_small_predict(self) -> None:
        self.model.predict(self.X[:1])

    def timeraw_small_process(self) -> str:
        return "import xpmeans; xpmeans.KMeans(2).fit([[0], [1], [5]])"
