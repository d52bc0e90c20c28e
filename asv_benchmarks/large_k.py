"""Training with thousands of clusters: from a hierarchical start, from given centers, and with the default effort."""

from xpmeans import KMeans

from .data import make_rows


class FitLargeK:
    param_names = "n_clusters", "start"
    params = [2048, 8192], ["cold", "warm", "refined"]
    repeat = (1, 3, 10.0)
    rounds = 1
    timeout = 600

    def setup(self, n_clusters: int, start: str) -> None:
        self.X = make_rows(200_000, 128, "float32")
        centers = KMeans(n_clusters, effort="fast", random_state=0).fit(self.X).cluster_centers_
        options = {"cold": {"effort": "fast"}, "warm": {"effort": "fast", "init": centers}, "refined": {"tol": 0.01}}
        self.model = KMeans(n_clusters, random_state=0, **options[start])

    def time_fit(self, *_: object) -> None:
        self.model.fit(self.X)

    def track_inertia(self, *_: object) -> float:
        return self.model.fit(self.X).inertia_
