"""Plots with one horizontal bar per cluster: cluster sizes and silhouette profiles."""

from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from matplotlib.transforms import ScaledTranslation

from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.adapter import adapt_matrix
from xpmeans.metrics import silhouette_samples
from xpmeans.plot._axes import (
    PLAIN_TEXT,
    ROW_FONT_SIZE,
    finalize_axes,
    get_height_in_points,
    get_or_create_axes,
    set_row_labels,
)
from xpmeans.plot._clusters import ClusterInfo
from xpmeans.plot._curves import ChoiceLike, draw_silhouette_curve
from xpmeans.plot._missing_values import complete_rows
from xpmeans.plot._models import get_fitted_attribute, resolve_silhouette_input
from xpmeans.plot._silhouette_sampling import compute_mean_silhouette, sample_silhouettes

MAX_ROWS_FOR_EXACT_SILHOUETTES = 20_000
MAX_PROFILE_STEPS = 300
MEAN_LABEL_HEIGHT = 18  # in points


def sizes(labels: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a bar for each cluster, annotated with its row count and percentage of all rows.

    Parameters
    ----------
    labels : sequence of shape (n_samples,) or fitted model
    ax : Axes, optional
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from xpmeans import plot
    >>> ax = plot.sizes(["a", "b", "a", "a"])
    >>> [text.get_text() for text in ax.texts]
    ['3 (75%)', '1 (25%)']
    """
    clusters = ClusterInfo.from_labels(labels)
    counts = clusters.sizes
    positions = np.arange(len(counts))
    ax = get_or_create_axes(ax, n_rows=len(counts))
    ax.barh(positions, counts, color=clusters.colors)
    ax.set(xlim=(0, 1.3 * counts.max()), ylim=(len(counts) - 0.3, -0.7))
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    n_labeled = _draw_cluster_labels(ax, positions, clusters)
    # If the bars are too close for every tick label, the counts would also overlap the neighboring bars.
    if n_labeled == len(counts):
        style: dict[str, Any] = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
        for index in positions:
            text = f"{counts[index]:,} ({_format_percentage(counts[index] / len(clusters.codes))})"
            ax.annotate(text, (counts[index], index), fontsize=ROW_FONT_SIZE, **style, **PLAIN_TEXT)
    return finalize_axes(ax, "Rows", "Cluster")


def silhouette(X: Any, labels: Any = None, *, ax: Axes | None = None, **options: Any) -> Axes:
    """Draw each cluster's sorted silhouettes and the overall mean, or a choice's mean silhouette against k.

    Above 20,000 rows, the silhouettes of a deterministic stratified sample of about 5,000 rows are computed, using
    their distances to about 100,000 rows.

    Parameters
    ----------
    X : array or data frame of shape (n_samples, n_features), or the result of `xpmeans.choose_k`
        NaN is imputed from the nearest rows, and a row without values is omitted.
    labels : sequence of shape (n_samples,) or fitted model
        Required if `X` is data, and not allowed if it is a choice. A model supplies the default `metric`, and a
        pipeline transforms `X` first.
    ax : Axes, optional
        The axes to draw on. By default, a new figure is created.
    **options
        Passed to `xpmeans.metrics.silhouette_samples`, such as `metric` or `device`. Used only if `X` is data.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from xpmeans import plot
    >>> ax = plot.silhouette([[0], [1], [10], [11]], [0, 0, 1, 1])
    >>> ax.texts[0].get_text()
    'Mean: 0.90'
    """
    if isinstance(X, ChoiceLike):
        if labels is not None:
            raise ValueError(
                "labels must be None when X is the result of xpmeans.choose_k; "
                "for per-row silhouettes, pass the data and choice.model(k)."
            )
        return draw_silhouette_curve(X, ax)
    if labels is None:
        raise ValueError("labels is required unless X is the result of xpmeans.choose_k.")
    row_labels = get_fitted_attribute(labels, "labels_", "labels")
    X, options = resolve_silhouette_input(X, labels, options)
    X = adapt_matrix(X)
    clusters = ClusterInfo.from_labels(row_labels, X.shape[0])
    if options.get("metric") not in ("precomputed", "nan_euclidean"):
        X, clusters = complete_rows(X, clusters)
    n_samples = X.shape[0]
    if n_samples <= MAX_ROWS_FOR_EXACT_SILHOUETTES:
        codes = clusters.codes
        silhouettes = silhouette_samples(X, codes, **options)
        note = ""
    else:
        silhouettes, codes = sample_silhouettes(X, clusters, **options)
        note = f"Estimated from {len(codes):,} of {n_samples:,} rows"
    ax = get_or_create_axes(ax, n_rows=len(clusters.sizes))
    _draw_silhouette_profiles(ax, to_numpy(silhouettes), codes, clusters)
    return finalize_axes(ax, "Silhouette", "Cluster", note)


def _draw_silhouette_profiles(ax: Axes, silhouettes: Array, codes: Array, clusters: ClusterInfo) -> None:
    """Draw each cluster's sorted silhouettes as a band, and the mean as a vertical line.

    `silhouettes` and `codes` may describe a sample, which must include every cluster.
    """
    fractions = clusters.sizes / len(clusters.codes)
    profiles = np.split(silhouettes[np.lexsort((-silhouettes, codes))], np.cumsum(np.bincount(codes))[:-1])
    # Heights are in points. Each band gets the height of its tick label; the rest is divided by cluster size.
    total_height = max(get_height_in_points(ax) - MEAN_LABEL_HEIGHT, MEAN_LABEL_HEIGHT)
    min_height = min(1.35 * ROW_FONT_SIZE, total_height / len(fractions))
    padded_heights = min_height + fractions * (total_height - min_height * len(fractions))
    tops = np.cumsum(padded_heights) - padded_heights
    heights = padded_heights - min_height / 6
    polygons = list(map(_build_profile_polygon, profiles, tops, heights, strict=True))
    ax.add_collection(PolyCollection(polygons, color=clusters.colors, linewidth=0.5))
    ax.set(xlim=(min(0, silhouettes.min()) - 0.05, 1), ylim=(total_height, -MEAN_LABEL_HEIGHT))
    _draw_cluster_labels(ax, tops + heights / 2, clusters)

    mean = compute_mean_silhouette(silhouettes, codes, clusters)
    text_color = rcParams["text.color"]
    ax.axvline(0, color=text_color, linewidth=0.5)
    ax.axvline(mean, color=text_color, linestyle="--", linewidth=1)
    style: dict[str, Any] = {"ha": "right", "xytext": (-4, -4)} if mean > 0.5 else {"ha": "left", "xytext": (4, -4)}
    text = f"Mean: {mean:z.2f}".replace("-", "\N{MINUS SIGN}")
    ax.annotate(text, (mean, -MEAN_LABEL_HEIGHT), textcoords="offset points", va="top", annotation_clip=False, **style)


def _build_profile_polygon(profile: Array, top: float, height: float) -> Array:
    """Return the (n_vertices, 2) step polygon of the descending `profile`. Subsampling keeps both extremes."""
    steps = profile[np.linspace(0, len(profile) - 1, min(len(profile), MAX_PROFILE_STEPS)).round().astype(int)]
    edges = np.linspace(top, top + height, len(steps) + 1)
    return np.column_stack([np.r_[0, steps.repeat(2), 0], edges.repeat(2)])


def _draw_cluster_labels(ax: Axes, positions: Array, clusters: ClusterInfo) -> int:
    """Draw each cluster's name and marker on the y axis, and return the number of clusters whose label fits."""
    labeled_indices = set_row_labels(ax, positions, clusters.names)
    transform = ax.get_yaxis_transform() + ScaledTranslation(-7 / 72, 0, ax.figure.dpi_scale_trans)
    for index in labeled_indices:
        style: dict[str, Any] = {"color": clusters.colors[index], "marker": clusters.markers[index], "markersize": 5.5}
        ax.plot(0, positions[index], transform=transform, clip_on=False, scalex=False, scaley=False, **style)
    ax.tick_params(axis="y", pad=14)
    return len(labeled_indices)


def _format_percentage(fraction: float) -> str:
    """Format `fraction` with at most one decimal, without rounding it to 0% or 100%."""
    if 0.999 < fraction < 1:
        return ">99.9%"
    return "<0.1%" if fraction < 0.001 else f"{round(100 * fraction, 1):g}%"
