"""Helpers shared by the plots: axes creation, axis labels, tick labels and legends."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from xpmeans._utils.array_api import Array
from xpmeans.plot._clusters import N_STYLES, ClusterInfo
from xpmeans.plot._fonts import add_fallback_fonts

# Text properties for user-supplied strings, which may contain "$", "_" or "%".
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
ROW_HEIGHT_INCHES = 0.2
MAX_FIGURE_HEIGHT_ROWS = 60
ROW_FONT_SIZE = 8  # in points
MAX_LEGEND_ROWS = 18
LEGEND_DEFAULTS: dict[str, Any] = {
    "loc": "center left",
    "bbox_to_anchor": (1, 0.5),
    "title": "Cluster",
    "fontsize": "small",
    "frameon": False,
    "columnspacing": 0.6,
    "handletextpad": 0.2,
}


def get_or_create_axes(ax: Axes | None, *, n_rows: int = 0, polar: bool = False) -> Axes:
    """Return `ax`, or if it is None, the axes of a new figure that is tall enough for `n_rows` y tick labels.

    Call this after validating the other arguments, so that an error does not leave a figure open.
    """
    if ax is None:
        width, height = rcParams["figure.figsize"]
        # Text is positioned before the layout engine runs, so these margins approximate the final axes size.
        if polar:
            figsize = (1.3 * height, 1.3 * height)
            margins = {"left": 0.02, "right": 0.98, "bottom": 0.03, "top": 0.97}
        else:
            figsize = (width, max(height, ROW_HEIGHT_INCHES * min(n_rows, MAX_FIGURE_HEIGHT_ROWS)))
            margins = {"bottom": 0.08, "top": 0.96}
        return create_axes(figsize, subplot_kw={"polar": polar}, gridspec_kw=margins)
    if not isinstance(ax, Axes):
        raise ValueError(f"ax must be one Matplotlib Axes, not {type(ax).__name__}.")
    return ax


def create_axes(figsize: tuple[float, float], **subplots_options: Any) -> Any:
    """Create a pyplot figure with constrained layout, and return its axes."""
    from matplotlib import pyplot  # callers that pass their own axes do not have to import pyplot

    return pyplot.subplots(figsize=figsize, layout="constrained", **subplots_options)[1]


def finalize_axes(ax: Axes, x_label: str = "", y_label: str = "", note: str = "") -> Axes:
    """Set the axis labels, the note and the fallback fonts, and return `ax`.

    `note` states what the plot omits. It is set as the right title, which leaves the center title to the user.
    """
    ax.set_xlabel(x_label, **PLAIN_TEXT)
    ax.set_ylabel(y_label, **PLAIN_TEXT)
    if note:
        ax.set_title(note, loc="right", fontsize="x-small", **PLAIN_TEXT)
    add_fallback_fonts(ax)
    return ax


def get_height_in_points(ax: Axes) -> float:
    return ax.bbox.height * 72 / ax.figure.dpi


def set_row_labels(ax: Axes, positions: Array, names: Sequence[str]) -> list[int]:
    """Set `names` as y tick labels at `positions` (top to bottom), skipping labels that would overlap.

    Returns the indices of the labels that were set.
    """
    bottom, top = ax.get_ylim()
    offsets = (np.asarray(positions) - top) / (bottom - top) * get_height_in_points(ax)
    labeled_indices = [0]
    for index, offset in enumerate(offsets):
        if offset - offsets[labeled_indices[-1]] >= ROW_FONT_SIZE:
            labeled_indices.append(index)
    # Ticks that Matplotlib creates later do not inherit parse_math, so escape the dollar signs instead.
    dollar_sign = r"\$" if rcParams["text.parse_math"] else "$"
    tick_labels = [names[index].replace("$", dollar_sign) for index in labeled_indices]
    font_size = ROW_FONT_SIZE if len(names) > 20 else rcParams["ytick.labelsize"]
    ax.set_yticks(np.take(positions, labeled_indices), tick_labels, usetex=False)
    ax.tick_params(axis="y", labelsize=font_size, length=0, pad=6)
    return labeled_indices


def create_marker_handles(clusters: ClusterInfo) -> list[Any]:
    """Return a legend handle with the color and marker of each cluster."""
    styles = zip(clusters.colors, clusters.markers, strict=True)
    return [Line2D([], [], color=color, marker=marker, linestyle="") for color, marker in styles]


def add_legend(
    ax: Axes, handles: Sequence[Any], names: Sequence[str], *, resize_figure: bool, **legend_options: Any
) -> None:
    """Add a legend to the right of the axes, unless there are more handles than distinct styles.

    If `resize_figure` is true, the figure is widened by the legend's width. Otherwise the axes shrink.
    """
    if len(handles) > N_STYLES:
        return
    figure: Any = ax.figure
    options = LEGEND_DEFAULTS | {"ncols": math.ceil(len(handles) / MAX_LEGEND_ROWS)} | legend_options
    # Set the names afterwards: some versions of Matplotlib skip legend labels that start with "_".
    legend = ax.legend(handles, [""] * len(handles), **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN_TEXT)
    add_fallback_fonts(ax)
    legend_width = legend.get_window_extent().width
    if resize_figure:
        figure.set_figwidth(figure.get_figwidth() + legend_width / figure.dpi)
    if figure.get_layout_engine():
        # Centered polar axes would keep the legend out of the margin that the layout engine measures.
        ax.set_anchor("E")
    else:
        box = ax.get_position(original=True)
        remaining_width = box.width - legend_width / figure.bbox.width
        ax.set_position((box.x0, box.y0, max(remaining_width, box.width / 3), box.height))
        ax.set_in_layout(True)  # set_position excludes the axes from any later layout
