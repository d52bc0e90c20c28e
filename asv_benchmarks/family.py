"""The k-means variants: other metrics, size constraints, sparse input and the other estimators."""

from xpmeans import BisectingKMeans, KMeans, MiniBatchKMeans, MixedKMeans

from .data import make_documents, make_mixed_table, make_rows
from .kmeans import DEVICES, Benchmark, require_device

SIZES = {"small": (500, 5), "large": (50_000, 20)}  # (n_samples, n_clusters)
VARIANTS = {
    "cosine": (KMeans, {"metric": "cosine"}),
    "manhattan": (KMeans, {"metric": "manhattan"}),
    "minkowski": (KMeans, {"metric": "minkowski", "p": 3}),
    "limits": (KMeans, {}),
    "sparse": (KMeans, {}),
    "minibatch": (MiniBatchKMeans, {}),
    "bisecting": (BisectingKMeans, {}),
    "overlap": (MixedKMeans, {"categorical_metric": "overlap"}),
    "vdm": (MixedKMeans, {}),
}


class Family(Benchmark):
    param_names = ("size", "member", "device")
    params = (["small", "large"], list(VARIANTS), DEVICES)

    def setup(self, size: str, member: str, device: str) -> None:
        require_device(device)
        n_samples, n_clusters = SIZES[size]
        estimator, options = VARIANTS[member]
        self.X = make_rows(n_samples, 16, "float32")
        if member == "sparse":
            self.X = make_documents(n_samples)
        elif estimator is MixedKMeans:
            self.X = make_mixed_table(n_samples)
        elif member == "limits":
            options = {"max_size": n_samples // n_clusters}
        self.model = estimator(n_clusters, random_state=0, device=device, **options).fit(self.X)  # compiles

    def time_fit(self, *_: str) -> None:
        self.model.fit(self.X)

    def track_inertia(self, *_: str) -> float:
        return self.model.inertia_


class OwnPredictions(Benchmark):
    """The variants whose `predict` takes another code path than that of `KMeans` on dense input."""

    param_names = Family.param_names
    params = (["small", "large"], ["sparse", "bisecting", "vdm"], DEVICES)

    def setup(self, *parameters: str) -> None:
        Family.setup(self, *parameters)
        self.time_predict()  # compiles

    def time_predict(self, *_: str) -> None:
        self.model.predict(self.X)


class Batches(Benchmark):
    def setup(self) -> None:
        self.X = make_rows(1024, 16, "float32")
        self.model = MiniBatchKMeans(20, random_state=0).partial_fit(self.X).partial_fit(self.X)  # compiles

    def time_small_partial_fit(self) -> None:
        self.model.partial_fit(self.X)
