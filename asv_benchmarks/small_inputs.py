"""Calls whose time is mostly overhead: a small fit from given centers, and the conversion of a list."""

from xpmeans import KMeans, solvers

from .data import make_rows


class Overhead:
    def setup(self) -> None:
        self.X = make_rows(300, 7, "float32")
        self.rows = make_rows(20_000, 7, "float32").tolist()
        self.model = KMeans(4, init=self.X[:4]).fit(self.X)  # compiles
        self.time_predict_list()

    def time_fit_from_centers(self) -> None:
        self.model.fit(self.X)

    def time_elkan(self) -> None:
        solvers.elkan(self.X, self.X[:4])

    def time_predict_list(self) -> None:
        self.model.predict(self.rows)
