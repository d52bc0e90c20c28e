"""The radar chart of the cluster centers."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.text import Annotation

from xpmeans._utils.array_api import Array
from xpmeans.plot._axes import PLAIN_TEXT, add_legend, create_marker_handles, finalize_axes, get_or_create_axes
from xpmeans.plot._clusters import COLORS, ClusterInfo, format_display_name
from xpmeans.plot._projection import format_column_names, validate_centers

INNER_RADIUS = 0.2  # the radius of a column's minimum; its maximum is at radius 1
MAX_HORIZONTAL_LABELS = 12  # more spoke labels than this are rotated
MAX_LABELED_SPOKES = 32
MAX_READABLE_VERTICES = 150  # over all polygons
GRID_COLOR = "#b0b0b080"
THUMBNAIL_SIZE = 36  # of a polygon in the legend, in points


def radar(centers: Any, *, names: Sequence[Any] | None = None, ax: Axes | None = None) -> Axes:
    """Draw a radar chart with a polygon for each center and a spoke for each column.

    A spoke runs from the column's minimum over the centers, on the inner ring, to its maximum, and is labeled with
    both values. If there are too many polygons to tell apart, the legend shows a thumbnail of each.

    Parameters
    ----------
    centers : fitted model, or array or data frame of shape (n_clusters, n_features)
        The index of a pandas data frame gives the cluster names. A mixed model's text columns are omitted.
        A pipeline's centers are those of its last step, in transformed units.
    names : sequence of shape (n_features,), optional
        The column names. By default, the data frame's columns or the model's `feature_names_in_`.
    ax : Axes, optional
        The polar or Cartesian axes to draw on. By default, a new figure with polar axes is created.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from xpmeans import plot
    >>> ax = plot.radar([[25, 1.6, 900], [60, 1.8, 4000]], names=["age", "height", "income"])
    >>> ax.texts[0].get_text().splitlines()
    ['age', '25 to 60']
    """
    named_centers = validate_centers(centers)
    values, default_names, _ = named_centers
    n_clusters, n_features = values.shape
    if names is not None and (isinstance(names, str) or not isinstance(names, Iterable)):
        raise ValueError(f"names must be a sequence with a name for each column, not {names!r}.")
    column_names = format_column_names(default_names if names is None else list(names), n_features)
    if len(column_names) != n_features:
        raise ValueError(f"names has length {len(column_names)}, but centers has {n_features} columns.")
    clusters = ClusterInfo.from_labels(list(centers.index) if hasattr(centers, "iloc") else np.arange(n_clusters))
    if len(clusters.sizes) < n_clusters:
        duplicate = clusters.names[clusters.sizes.argmax()]
        raise ValueError(f"The index of centers has the duplicate value {duplicate}; reset the index.")
    column_indices = named_centers.find_numeric_columns()
    column_names = [column_names[index] for index in column_indices]
    n_features = len(column_indices)
    values = values[np.ix_(np.argsort(clusters.codes), column_indices)]
    angles, radii = compute_polar_vertices(values)
    is_dense = is_dense_chart(values)

    is_new_figure = ax is None
    ax = get_or_create_axes(ax, polar=True)
    spoke_indices = np.linspace(0, n_features, min(n_features, MAX_LABELED_SPOKES), endpoint=False).astype(int)
    _draw_grid(ax, angles[spoke_indices])
    horizontal = len(spoke_indices) <= MAX_HORIZONTAL_LABELS
    spoke_labels = []
    for index in spoke_indices:
        value_range = _format_range(values[:, index].min(), values[:, index].max())
        text = f"{format_display_name(column_names[index])}\n{value_range}"
        spoke_labels.append(_draw_spoke_label(ax, angles[index], text, horizontal=horizontal))
    style: dict[str, Any] = {"linewidth": 0.7, "markersize": 4} if is_dense else {"linewidth": 1.8, "markersize": 7}
    polygons = _to_data_coordinates(ax, angles, radii)
    for vertices, color, marker in zip(polygons, clusters.colors, clusters.markers, strict=True):
        x, y = np.vstack([vertices, vertices[:1]]).T
        ax.plot(x, y, color=color, marker=marker, markevery=spoke_indices.tolist(), **style)
    note = f"{len(spoke_indices)} of {n_features:,} spokes labeled" if len(spoke_indices) < n_features else ""
    finalize_axes(ax, note=note)
    if is_dense and n_features > 2:
        _add_thumbnail_legend(ax, angles, radii, clusters, resize_figure=is_new_figure)
    else:
        add_legend(ax, create_marker_handles(clusters), clusters.names, resize_figure=is_new_figure)
    _expand_limits_to_labels(ax, spoke_labels)
    return ax


def compute_polar_vertices(centers: Array) -> tuple[Array, Array]:
    """Return the angles of the spokes, (n_features,), and the radii of the centers, (n_clusters, n_features)."""
    n_features = centers.shape[1]
    minima = centers.min(axis=0)
    maxima = centers.max(axis=0)
    normalized = np.divide(centers - minima, maxima - minima, out=np.full(centers.shape, 0.5), where=maxima > minima)
    radii = INNER_RADIUS + (1 - INNER_RADIUS) * normalized
    # Clockwise from the top. With two features, opposite spokes would make all polygons collinear.
    turns = np.arange(n_features) / n_features if n_features != 2 else np.array([-1, 1]) / 8
    return np.pi / 2 - turns * 2 * np.pi, radii


def is_dense_chart(centers: Array) -> bool:
    """Return whether the (n_clusters, n_features) `centers` give too many polygons or vertices to tell apart."""
    return len(centers) > len(COLORS) or centers.size > MAX_READABLE_VERTICES


def _to_cartesian(angles: Array, radii: Array) -> Array:
    """Convert polar coordinates to (x, y) pairs along a new last axis."""
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=-1)


def _to_data_coordinates(ax: Axes, angles: Array, radii: Array) -> Array:
    """Convert polar coordinates to the data coordinates of `ax`, along a new last axis."""
    if ax.name == "polar":
        return np.stack(np.broadcast_arrays(angles, radii), axis=-1)
    return _to_cartesian(angles, radii)


def _draw_grid(ax: Any, angles: Array) -> None:
    """Replace the frame and ticks of `ax` with three rings and a spoke at each of `angles`."""
    if ax.name == "polar":
        ax.set(theta_offset=0, theta_direction=1, xlim=(0, 2 * np.pi), ylim=(0, 1))
    ax.set(xticks=[], yticks=[], frame_on=False)
    rings = _to_data_coordinates(ax, np.linspace(0, 2 * np.pi, 121), np.linspace(INNER_RADIUS, 1, 3)[:, None])
    spokes = _to_data_coordinates(ax, angles[:, None], np.array([INNER_RADIUS, 1]))
    ax.add_collection(LineCollection([*rings, *spokes], color=GRID_COLOR, linewidth=0.8, zorder=0), autolim=False)


def _draw_spoke_label(ax: Axes, angle: float, text: str, *, horizontal: bool) -> Annotation:
    """Draw `text` beyond the outer end of the spoke at `angle`, either horizontally or along the spoke."""
    x = math.cos(angle)
    y = math.sin(angle)
    style: dict[str, Any]
    if horizontal:
        style = {
            "ha": "center" if abs(x) < 0.1 else "left" if x > 0 else "right",
            "va": "center" if abs(y) < 0.6 else "bottom" if y > 0 else "top",
            "fontsize": "small",
        }
    else:
        is_left_half = x < -1e-9
        style = {
            "ha": "right" if is_left_half else "left",
            "va": "center",
            "fontsize": "x-small",
            "rotation": math.degrees(angle) + 180 * is_left_half,
            "rotation_mode": "anchor",
        }
    anchor = _to_data_coordinates(ax, angle, 1)
    offset = (7 * x, 7 * y)
    return ax.annotate(text, anchor, offset, textcoords="offset points", annotation_clip=False, **style, **PLAIN_TEXT)


def _expand_limits_to_labels(ax: Axes, labels: list[Annotation]) -> None:
    """Expand the axis limits to contain `labels`, so that titles, legends and neighboring axes do not overlap them."""
    ax.apply_aspect()
    # All lengths are in pixels.
    half_size = np.divide(ax.bbox.size, 2)
    radius = half_size.min() / 1.05
    for label in labels:
        anchor = ax.transData.transform(label.xy)
        direction = _to_cartesian(label.xy[0], 1) if ax.name == "polar" else np.asarray(label.xy)
        overhang = ((label.get_window_extent().get_points() - anchor) * np.sign(direction)).max(axis=0)
        radius = min(radius, *((half_size - overhang) / np.maximum(np.abs(direction), 0.01)))
    x_limit, y_limit = half_size / max(radius, 0.4 * half_size.min())
    if ax.name == "polar":
        ax.set(ylim=(0, y_limit))
    else:
        ax.set(xlim=(-x_limit, x_limit), ylim=(-y_limit, y_limit), aspect="equal")


def _format_range(minimum: float, maximum: float) -> str:
    """Format as "minimum to maximum", to three significant digits of the difference. Equal values appear once."""
    decimals = 2 - math.floor(math.log10((maximum - minimum) or abs(maximum) or 1))
    bounds = (round(float(bound), decimals if decimals < -6 else max(0, decimals)) for bound in (minimum, maximum))
    return " to ".join(dict.fromkeys(f"{bound:z,.15g}".replace("-", "\N{MINUS SIGN}") for bound in bounds))


def _add_thumbnail_legend(ax: Axes, angles: Array, radii: Array, clusters: ClusterInfo, *, resize_figure: bool) -> None:
    """Add a legend that shows each cluster's polygon separately."""
    handles = [
        _create_thumbnail_handle(angles, cluster_radii, color, marker)
        for cluster_radii, color, marker in zip(radii, clusters.colors, clusters.markers, strict=True)
    ]
    font_size = 8
    handle_length = THUMBNAIL_SIZE / font_size  # legend lengths are in units of the font size
    add_legend(
        ax,
        handles,
        clusters.names,
        resize_figure=resize_figure,
        fontsize=font_size,
        title=None,
        ncols=math.ceil(len(handles) / 9),
        handlelength=handle_length,
        handletextpad=0.5,
        labelspacing=handle_length - 0.7,
        borderpad=1.5,
    )


def _create_thumbnail_handle(angles: Array, radii: Array, color: str, marker: str) -> tuple[Line2D, ...]:
    """Return a legend handle that overlays the outer ring, one center's polygon and its cluster's marker."""
    vertices = _to_cartesian(angles, radii)
    polygon = Path(np.vstack([vertices, vertices[:1]]), closed=True)
    # Matplotlib scales a marker so that its largest coordinate fills markersize.
    polygon_size = THUMBNAIL_SIZE * np.abs(vertices).max()
    create_handle = partial(Line2D, [], [], linestyle="", markeredgewidth=0.5)
    return (
        create_handle(marker="o", markersize=THUMBNAIL_SIZE, fillstyle="none", color=GRID_COLOR),
        create_handle(marker=polygon, markersize=polygon_size, color=color),
        create_handle(marker=marker, markersize=4, color="white"),
    )
