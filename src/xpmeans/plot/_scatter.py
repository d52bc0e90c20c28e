"""The scatter plot of rows and cluster centers."""

from typing import Any

import numpy as np
from matplotlib import patheffects, rcParams
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import Bbox

from xpmeans._utils.array_api import Array
from xpmeans.plot._axes import (
    PLAIN_TEXT,
    add_legend,
    create_marker_handles,
    finalize_axes,
    get_or_create_axes,
    set_row_labels,
)
from xpmeans.plot._clusters import COLORS, N_STYLES, ClusterInfo, sample_stratified_rows
from xpmeans.plot._fonts import add_fallback_fonts
from xpmeans.plot._missing_values import check_any_row_drawn
from xpmeans.plot._models import get_model_metric, split_pipeline
from xpmeans.plot._projection import NamedCenters, project_rows, scale_unit_centers, validate_centers

N_SAMPLED_ROWS = 20_000
MIN_SAMPLED_ROWS_PER_CLUSTER = 100
GRID_SIZE = 150  # cells per side; a cell is about as wide as a marker
MAX_MARKER_AREA = 28  # in square points
CENTER_LABEL_FONT_SIZE = 7
# Candidate placements of a center's label: horizontal alignment, vertical alignment and offset in points.
CENTER_LABEL_PLACEMENTS = (
    ("left", "center", (7, 0)),
    ("right", "center", (-7, 0)),
    ("center", "bottom", (0, 6)),
    ("center", "top", (0, -6)),
)
MAX_VECTOR_POINTS = 2_000  # more points than this are rasterized in SVG and PDF output


def scatter(X: Any, labels: Any, *, columns: Any = None, centers: Any = None, ax: Axes | None = None) -> Axes:
    """Draw the rows with a color and a marker for each cluster, and the centers as stars.

    Above 20,000 rows, a deterministic sample is drawn. It includes every row of the small clusters, and one row from
    each occupied region that the sample would otherwise leave empty.

    Parameters
    ----------
    X : array or data frame of shape (n_samples, n_features)
        For principal components, NaN is imputed from the nearest rows. Otherwise, a row with NaN is not drawn.
    labels : sequence of shape (n_samples,) or fitted model
    columns : pair of names or indices, optional
        By default, the two leading principal components, or the columns of `X` if it has at most two.
        A single column gives a strip plot. A mixed model omits text columns and imputes missing numbers.
    centers : array or data frame of shape (n_clusters, n_features), optional
        Row `i` belongs to label `i` if the labels are valid row indices, and otherwise to the `i`-th label in sorted
        order. By default, the model's `cluster_centers_`, or the cluster means if `labels` is not a model or is a
        pipeline. A cosine model's unit vectors are scaled to the mean norm of their rows.
    ax : Axes, optional
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from xpmeans import plot
    >>> plot.scatter([[0, 0, 0], [1, 1, 1], [5, 5, 5]], ["a", "a", "b"]).get_xlabel()
    'Principal component 1 (100.0% of variance)'
    """
    if centers is None:
        named_centers = _get_model_centers(X, labels)
    else:
        named_centers = validate_centers(centers, allow_categorical=columns is not None)
    points, center_points, axis_labels = project_rows(X, columns, named_centers)
    clusters = ClusterInfo.from_labels(labels, len(points))
    n_rows = len(points)
    if np.isnan(points).any():
        is_drawn = ~np.isnan(points).any(axis=1)
        check_any_row_drawn(is_drawn)
        points = points[is_drawn]
        clusters = clusters.select_rows(is_drawn)
    n_clusters = len(clusters.sizes)
    if center_points is None:
        center_points = _compute_cluster_means(points, clusters)
    else:
        center_points = _match_centers_to_clusters(center_points, clusters)
    is_strip_plot = len(axis_labels) == 1
    if is_strip_plot:
        jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(points))
        points = np.column_stack([points, clusters.codes + jitter])
        center_points = np.column_stack([center_points, clusters.assigned_indices])
    row_indices = _select_rows_to_draw(points, clusters)

    is_new_figure = ax is None
    ax = get_or_create_axes(ax, n_rows=n_clusters if is_strip_plot else min(n_clusters, 30))
    _draw_points(ax, points[row_indices], clusters.codes[row_indices], clusters)
    _draw_centers(ax, center_points, clusters)
    note = f"{len(row_indices):,} of {n_rows:,} rows drawn" if len(row_indices) < n_rows else ""
    if is_strip_plot:
        ax.set_ylim(n_clusters - 0.4, -0.6)
        set_row_labels(ax, np.arange(n_clusters), clusters.names)
        return finalize_axes(ax, axis_labels[0], "Cluster", note)
    finalize_axes(ax, axis_labels[0], axis_labels[1], note)
    add_legend(ax, create_marker_handles(clusters), clusters.names, resize_figure=is_new_figure)
    if len(COLORS) < n_clusters <= N_STYLES:  # colors repeat, so they do not identify the centers
        _draw_center_labels(ax, center_points, [clusters.names[index] for index in clusters.assigned_indices])
    return ax


def _get_model_centers(X: Any, labels: Any) -> NamedCenters | None:
    """Return the centers of `labels` in the units of `X`, or None unless it is a model fitted in those units."""
    transformers, model = split_pipeline(labels)
    if transformers or not hasattr(model, "cluster_centers_"):
        return None
    centers = validate_centers(model)
    is_cosine = get_model_metric(model).is_cosine and hasattr(model, "labels_")
    return scale_unit_centers(X, centers, model.labels_) if is_cosine else centers


def _compute_cluster_means(points: Array, clusters: ClusterInfo) -> Array:
    """Return the mean point of each cluster except label -1."""
    sizes = np.where(clusters.sizes, clusters.sizes, np.nan)  # a cluster without drawn rows gets no star
    means = np.column_stack([np.bincount(clusters.codes, column, len(sizes)) / sizes for column in points.T])
    return means[clusters.assigned_indices]


def _match_centers_to_clusters(centers: Array, clusters: ClusterInfo) -> Array:
    """Return a row of `centers` for each cluster except label -1: by label if possible, and otherwise in order."""
    cluster_indices = clusters.assigned_indices
    if clusters.integer_labels:
        labels = [clusters.integer_labels[index] for index in cluster_indices]
        if all(0 <= label < len(centers) for label in labels):
            return centers[labels]
    if len(centers) != len(cluster_indices):
        raise ValueError(f"centers has {len(centers)} rows, but labels has {len(cluster_indices)} clusters.")
    return centers


def _select_rows_to_draw(points: Array, clusters: ClusterInfo) -> Array:
    """Return row indices in drawing order: shuffled, so that no cluster hides another, with small clusters last."""
    row_indices = np.arange(len(points))
    if len(points) > N_SAMPLED_ROWS:
        sample = sample_stratified_rows(clusters, N_SAMPLED_ROWS, min_per_cluster=MIN_SAMPLED_ROWS_PER_CLUSTER)
        # Add a row from each grid cell that the sample misses, to keep the outliers and the extent of the data.
        cell_indices = _compute_grid_cells(points, GRID_SIZE)
        row_by_cell = np.full(GRID_SIZE**2, -1)
        row_by_cell[cell_indices] = row_indices
        row_by_cell[cell_indices[sample]] = -1
        row_indices = np.concatenate([sample, row_by_cell[row_by_cell >= 0]])
    row_indices = np.random.default_rng(0).permutation(row_indices)
    return row_indices[np.argsort(_find_small_clusters(clusters)[clusters.codes[row_indices]], kind="stable")]


def _find_small_clusters(clusters: ClusterInfo) -> Array:
    """Return a mask of the clusters that are smaller than 5% of the mean cluster size."""
    return clusters.sizes < clusters.sizes.mean() / 20


def _compute_grid_cells(points: Array, grid_size: int) -> Array:
    """Return each point's flat cell index in a `grid_size` by `grid_size` grid over the bounding box."""
    x, y = (((axis - axis.min()) / (np.ptp(axis) or 1.0) * (grid_size - 1)).astype(np.int32) for axis in points.T)
    return x * grid_size + y


def _draw_points(ax: Axes, points: Array, codes: Array, clusters: ClusterInfo) -> None:
    """Draw `points` in order, with larger markers for isolated points and small clusters.

    They form one collection, because separate collections would draw each cluster on top of the previous one.
    """
    cell_indices = _compute_grid_cells(points, GRID_SIZE // 15)
    is_emphasized = _find_small_clusters(clusters)[codes] | (np.bincount(cell_indices)[cell_indices] == 1)
    areas = np.where(is_emphasized, MAX_MARKER_AREA, np.clip(30_000 / len(points), 7, MAX_MARKER_AREA))
    x, y = points.T
    colors = to_rgba_array(clusters.colors, 0.85)[codes]
    collection = ax.scatter(x, y, s=areas, c=colors, linewidths=0, rasterized=len(points) > MAX_VECTOR_POINTS)
    marker_paths = [style.get_path().transformed(style.get_transform()) for style in map(MarkerStyle, clusters.markers)]
    collection.set_paths([marker_paths[code] for code in codes.tolist()])
    collection.set_in_layout(False)  # computing its bounding box takes longer than drawing it


def _draw_centers(ax: Axes, centers: Array, clusters: ClusterInfo) -> None:
    """Draw a star at the center of each cluster except label -1."""
    colors = to_rgba_array(clusters.colors)[clusters.assigned_indices]
    area = np.clip(2_500 / len(clusters.sizes), 90, 280)
    stroke = patheffects.withStroke(linewidth=2.5, foreground=ax.get_facecolor())
    edge_style: dict[str, Any] = {"edgecolors": rcParams["text.color"], "linewidths": 0.9, "path_effects": [stroke]}
    ax.scatter(centers[:, 0], centers[:, 1], s=area, c=colors, marker="*", zorder=3, **edge_style)


def _draw_center_labels(ax: Axes, centers: Array, names: list[str]) -> None:
    """Label each center at the first placement that overlaps no center or earlier label. Omit it if there is none."""
    ax.autoscale_view()
    occupied_boxes = [Bbox([center - 3, center + 3]) for center in ax.transData.transform(centers)]
    style: dict[str, Any] = {
        "textcoords": "offset points",
        "fontsize": CENTER_LABEL_FONT_SIZE,
        "bbox": {"facecolor": ax.get_facecolor(), "alpha": 0.8, "linewidth": 0, "boxstyle": "round,pad=0.12"},
        "zorder": 2,
        **PLAIN_TEXT,
    }
    texts = [ax.annotate(name, center, (0, 0), **style) for name, center in zip(names, centers, strict=True)]
    add_fallback_fonts(ax)
    for text in texts:
        for horizontal, vertical, offset in CENTER_LABEL_PLACEMENTS:
            text.set(horizontalalignment=horizontal, verticalalignment=vertical, position=offset, in_layout=False)
            if not (box := text.get_window_extent().padded(1)).count_overlaps(occupied_boxes):
                occupied_boxes.append(box)
                break
        else:
            text.remove()
