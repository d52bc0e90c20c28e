"""Plotting, including the rendering to PNG."""

from collections.abc import Callable
from io import BytesIO
from typing import Any

from matplotlib.figure import Figure

from xpmeans import KMeans, choose_k, plot

from .data import SHAPES, make_rows


def render_png(plot_function: Callable[..., Any], *args: Any, n_axes: int = 1, polar: bool = False) -> None:
    """Call `plot_function` on a new figure's axes, and render the figure to memory."""
    figure = Figure(layout="constrained")
    plot_function(*args, ax=figure.subplots(ncols=n_axes, subplot_kw={"polar": polar}))
    figure.savefig(BytesIO(), format="png")


class Plots:
    """Plots of a fitted model."""

    param_names = ("shape",)
    params = (["small", "pixels", "images"],)
    repeat = (3, 10, 1.0)
    rounds = 1
    timeout = 300

    def setup(self, shape: str) -> None:
        n_samples, n_features, n_clusters = SHAPES[shape]
        self.X = make_rows(n_samples, n_features, "float32")
        self.model = KMeans(n_clusters, effort="fast", random_state=0).fit(self.X)
        render_png(plot.silhouette, self.X[:2000], self.model.labels_[:2000])  # compiles, and loads the fonts

    def time_scatter(self, _: str) -> None:
        render_png(plot.scatter, self.X, self.model)

    def peakmem_scatter(self, _: str) -> None:
        render_png(plot.scatter, self.X, self.model)

    def time_silhouette(self, _: str) -> None:
        render_png(plot.silhouette, self.X, self.model)

    def time_radar(self, _: str) -> None:
        render_png(plot.radar, self.model)

    def time_sizes(self, _: str) -> None:
        render_png(plot.sizes, self.model)


class Curves:
    """The elbow and silhouette curves of a `choose_k` result."""

    def setup(self) -> None:
        self.choice = choose_k(make_rows(300, 8, "float32"), random_state=0)
        self.time_small_sweep()  # loads the fonts

    def time_small_sweep(self) -> None:
        render_png(plot.curves, self.choice, n_axes=2)
