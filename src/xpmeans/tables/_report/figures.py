"""The plots of `xpmeans.plot` as inline SVG. Text is not converted to paths, so the browser's fonts render it."""

import io
import json
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from xpmeans import plot
from xpmeans._utils.array_api import Array
from xpmeans.plot._axes import PLAIN_TEXT
from xpmeans.plot._clusters import format_display_name
from xpmeans.plot._fonts import BUNDLED_FAMILY
from xpmeans.tables._explanations.explainer import Explainer
from xpmeans.tables._formatting import escape_unprintable
from xpmeans.tables._report.cluster_entries import MAX_LISTED_CLUSTERS
from xpmeans.tables._report.projection import Projection, project_sample
from xpmeans.tables._summary import ClusteringSummary

RC_PARAMS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "xpmeans",  # makes the element ids deterministic
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa1ab",
    "axes.formatter.useoffset": False,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], "#3d4450"),
}
CURVE_FIGSIZE = (4.4, 3.0)
SCATTER_FIGSIZE = (6.0, 4.3)
DPI = 200
_MATPLOTLIB_LOCK = threading.Lock()  # rcParams and the warning filters are process-wide


class ScatterFigure(NamedTuple):
    """The scatter plot, and the meaning of its axes."""

    svg: Markup
    projection: Projection
    rows_json: str  # the position, cluster and name of each plotted row, as scatter.js reads them


def render_curves(summary: ClusteringSummary) -> list[Markup]:
    """Return the elbow and silhouette curves as SVG, or an empty list if k was specified."""
    if summary.choice is None:
        return []
    with _use_report_style():
        axes = [_create_axes(CURVE_FIGSIZE), _create_axes(CURVE_FIGSIZE)]
        elbow_ax, silhouette_ax = plot.curves(summary.choice, ax=axes)
        return [
            _render_svg(elbow_ax, "elbow", "Inertia against k"),
            _render_svg(silhouette_ax, "silhouette", "Silhouette against k"),
        ]


def render_scatter(explainer: Explainer) -> ScatterFigure:
    """Return the scatter plot of the explainer's sample."""
    table = explainer.table
    rows, matrix = explainer.scaled_sample
    projection = project_sample(matrix, table.fit.features)
    with _use_report_style():
        ax = plot.scatter(projection.points, rows.labels, ax=_create_axes(SCATTER_FIGSIZE))
        if legend := ax.get_legend():  # the page has an HTML legend, which can wrap
            legend.remove()
        if table.k > MAX_LISTED_CLUSTERS:  # as a vector path, each center's marker takes 600 bytes
            ax.collections[-1].set_rasterized(True)
        for axis, name in zip((ax.xaxis, ax.yaxis), projection.axis_labels, strict=False):
            text = name if projection.loadings else format_display_name(escape_unprintable(name))
            axis.set_label_text(text, fontfamily=BUNDLED_FAMILY, **PLAIN_TEXT)
        svg = _render_svg(ax, "scatter", "The rows, colored by cluster")
        x, y = _get_figure_positions(ax, projection.points).T.tolist()
    names = map(escape_unprintable, table.format_row_names(rows.row_indices))
    plotted_rows = list(zip(x, y, rows.labels.tolist(), names, strict=True))
    return ScatterFigure(svg, projection, json.dumps(plotted_rows, ensure_ascii=False, separators=(",", ":")))


def _get_figure_positions(ax: Axes, points: Array) -> Array:
    """Return the positions of the drawn `points` from the figure's top left corner, in thousandths of its size."""
    if points.shape[1] == 1:  # a strip plot adds random vertical offsets, and shuffles the rows
        drawn_points = np.asarray(ax.collections[0].get_offsets())
        points = drawn_points[np.argsort(drawn_points[:, 0])][np.argsort(np.argsort(points[:, 0]))]
    positions = ax.figure.transFigure.inverted().transform(ax.transData.transform(points))
    return np.rint(1000 * ([0, 1] + positions * [1, -1])).astype(int)


@contextmanager
def _use_report_style() -> Iterator[None]:
    """Temporarily replace the user's rcParams with the report's, and ignore missing-glyph warnings."""
    with _MATPLOTLIB_LOCK, style.context(["default", RC_PARAMS]), warnings.catch_warnings():
        # Matplotlib only measures the text; the browser renders it.
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        yield


def _create_axes(figsize: tuple[float, float]) -> Axes:
    """Return the axes of a new figure that is not registered with pyplot."""
    return FigureCanvasAgg(Figure(figsize, layout="constrained")).figure.add_subplot()


def _render_svg(ax: Axes, id_prefix: str, aria_label: str) -> Markup:
    """Return the figure of `ax` as an `<svg>` element that inherits its width and font from the page.

    `id_prefix` keeps the element ids distinct from those of the other figures.
    """
    figure = ax.figure
    assert isinstance(figure, Figure)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=DPI)
    root = ElementTree.fromstring(buffer.getvalue())
    for element in root.iter():
        # Inline SVG needs no XML namespaces.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.items()}
        for name, value in element.items():
            element.set(name, _rewrite_attribute(name, value, id_prefix))
    # <metadata> contains the date, and <style> would apply to the whole page.
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child.tag not in ("metadata", "style")]
    root.attrib = {"viewBox": root.attrib["viewBox"], "class": "figure", "role": "img", "aria-label": aria_label}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def _rewrite_attribute(name: str, value: str, id_prefix: str) -> str:
    """Return an SVG attribute's value with prefixed ids, no font families, and path data cut to two decimals."""
    match name:
        case "id":
            return f"{id_prefix}-{value}"
        case "href" | "clip-path":
            return value.replace("#", f"#{id_prefix}-")
        case "style":  # Matplotlib 3.9 writes the size and the families in the `font` shorthand
            value = re.sub(r"font: [^;]*?([\d.]+px)[^;]*", r"font-size: \1", value)
            return re.sub(r"font-family: [^;]*;? ?", "", value)
        case "d":
            return " ".join(re.sub(r"(\.\d\d)\d+", r"\1", value).split())
    return value
