"""The layout of the report's interactive radar chart.

Coordinates are percentages of the chart's width, with the origin at its center and y pointing down.
"""

import math
from typing import NamedTuple

import numpy as np

from xpmeans.plot._radar import MAX_HORIZONTAL_LABELS, compute_polar_vertices, is_dense_chart
from xpmeans.tables._formatting import format_numbers
from xpmeans.tables._report.cluster_entries import ClusterEntry

OUTER_RING_RADIUS = 27
INNER_RING_RADIUS = 3
MIN_EFFECT_LIMIT = 1
MAX_EFFECT_LIMIT = 3  # in standard deviations; a larger difference is drawn on the inner or outer ring
LABEL_RADIUS = OUTER_RING_RADIUS + 2


class Spoke(NamedTuple):
    """The axis of one column."""

    column: str
    range_text: str  # the lowest and the highest of the clusters' means
    svg_path: str
    label_style: str  # inline CSS that positions the label


class Vertex(NamedTuple):
    """One cluster's position on one spoke, with its formatted mean."""

    x: float
    y: float
    value_text: str


class RadarLayout(NamedTuple):
    """Everything that the template needs to draw the chart."""

    spokes: list[Spoke]
    polygons: list[tuple[ClusterEntry, list[Vertex]]]
    rings: list[tuple[float, str]]  # the radius and the label; the middle ring is the overall mean
    ring_label_direction: tuple[float, float]  # a unit vector between two spokes
    effect_limit: int  # the difference from the overall mean at the inner and outer rings, in standard deviations
    height: int
    has_horizontal_labels: bool  # otherwise each label is rotated along its spoke
    is_dense: bool


def build_radar_layout(columns: list[str], entries: list[ClusterEntry]) -> RadarLayout | None:
    """Lay out the numeric `columns` on one scale of standard deviations, or return None if there are none."""
    if not columns:
        return None
    profiles = [[entry.profile.get(column) for column in columns] for entry in entries]
    effects = np.array([[item.effect if item else 0.0 for item in profile] for profile in profiles])
    effect_limit = min(MAX_EFFECT_LIMIT, max(MIN_EFFECT_LIMIT, math.ceil(abs(effects).max() - 1e-9)))
    effect_range = -effect_limit, effect_limit
    radius_range = INNER_RING_RADIUS, OUTER_RING_RADIUS
    angles, _ = compute_polar_vertices(effects)
    directions = np.column_stack([np.cos(angles), -np.sin(angles)]).round(6)
    horizontal = len(columns) <= MAX_HORIZONTAL_LABELS
    height = 76 if horizontal else 100

    spokes = []
    texts_by_column = []
    for column, items, (x, y) in zip(columns, zip(*profiles, strict=True), directions.tolist(), strict=True):
        means = [item.value for item in items if item] or [0.0]
        texts = dict(zip(means, format_numbers(means), strict=True))
        texts_by_column.append([texts[item.value] if item else "(no value)" for item in items])
        range_text = " to ".join(dict.fromkeys([texts[min(means)], texts[max(means)]]))
        start = f"{INNER_RING_RADIUS * x:z.2f} {INNER_RING_RADIUS * y:z.2f}"
        end = f"{OUTER_RING_RADIUS * x:z.2f} {OUTER_RING_RADIUS * y:z.2f}"
        spokes.append(Spoke(column, range_text, f"M{start}L{end}", _build_label_style(x, y, height, horizontal)))

    points_by_cluster = (np.interp(effects, effect_range, radius_range)[:, :, None] * directions).round(2).tolist()
    polygons = [
        (entry, [Vertex(x, y, text) for (x, y), text in zip(points, texts, strict=True)])
        for entry, points, texts in zip(entries, points_by_cluster, zip(*texts_by_column, strict=True), strict=True)
    ]
    rings = [
        (round(float(np.interp(effect, effect_range, radius_range)), 2), f"{effect:+}" if effect else "mean")
        for effect in range(-effect_limit, effect_limit + 1)
    ]
    label_angle = angles[0] - np.pi / max(len(columns), 4)
    label_direction = round(math.cos(label_angle), 3), round(-math.sin(label_angle), 3)
    return RadarLayout(
        spokes, polygons, rings, label_direction, effect_limit, height, horizontal, is_dense_chart(effects)
    )


def _build_label_style(x: float, y: float, chart_height: int, horizontal: bool) -> str:
    """Return the inline CSS that positions the label of the spoke with unit direction (`x`, `y`).

    Labels are HTML rather than SVG text, so that the browser can wrap and truncate them in any font.
    """
    left = 50 + LABEL_RADIUS * x
    top = 50 + LABEL_RADIUS * y * 100 / chart_height
    if horizontal and abs(x) < 0.1:
        width = 26.0
        text_align = "center"
        transform = f"translate(-50%,{-50 + 50 * y:z.0f}%)"
    elif horizontal:
        width = min(left, 100 - left, 30)
        text_align = "left" if x > 0 else "right"
        transform = f"translate({-100 * (x < 0)}%,{-50 + 50 * y**3:z.0f}%)"
    else:
        width = 50 - LABEL_RADIUS
        text_align = "left" if x >= 0 else "right"
        rotation = np.degrees(np.arctan2(y, x)) + 180 * (x < 0)
        transform = f"rotate({rotation:z.1f}deg) translate({-100 * (x < 0)}%,-50%)"
    return f"left:{left:.2f}%;top:{top:.2f}%;width:{width:.1f}%;text-align:{text_align};transform:{transform}"
