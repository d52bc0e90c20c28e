"""The clusters and columns that the report lists. Limits on their counts bound the size of the page."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import Affine2D

from xpmeans.plot._clusters import UNASSIGNED_COLOR, ClusterInfo
from xpmeans.tables._explanations.clustered_table import ClusteredTable
from xpmeans.tables._explanations.explainer import Explainer
from xpmeans.tables._formatting import describe_cluster, format_center_values, truncate_name
from xpmeans.tables._preprocessing.fields import Field
from xpmeans.tables._report.descriptions import ClusterDescription, build_cluster_descriptions
from xpmeans.tables._summary import ClusteringSummary, ProfileEntry

MAX_LISTED_CLUSTERS = 100
MAX_CENTER_CELLS = 10_000
MAX_CLUSTERS_PER_TABLE = 8
MAX_PROFILE_ENTRIES = 6


class ClusterEntry(NamedTuple):
    """The display data of one cluster."""

    label: int
    size: int
    color: str
    marker_points: str  # the `points` attribute of an SVG polygon that is about 1 unit wide
    profile: dict[str, ProfileEntry]  # by column name, largest effect first
    traits: str
    description: ClusterDescription

    @property
    def top_profile_entries(self) -> list[ProfileEntry]:
        """The entries with the largest effects, which the profile section shows."""
        return list(self.profile.values())[:MAX_PROFILE_ENTRIES]


class CenterCell(NamedTuple):
    """One center's formatted value in one column."""

    text: str
    profile_entry: ProfileEntry | None


class CenterTable(NamedTuple):
    """An HTML table of centers, with a column for each cluster and a row for each input column."""

    entries: list[ClusterEntry]
    rows: dict[str, list[CenterCell]]  # by input column name


def build_cluster_entries(explainer: Explainer, clusters: ClusterInfo) -> list[ClusterEntry]:
    """Return entries for the largest clusters, sorted by label, with the colors and markers of the scatter plot."""
    summary = explainer.table.summary
    styles = dict(zip(clusters.integer_labels or (), zip(clusters.colors, clusters.markers, strict=True), strict=True))
    profiles_by_cluster = defaultdict[int, dict[str, ProfileEntry]](dict)
    for profile_entry in summary.profile_entries:
        category = None if profile_entry.category is None else truncate_name(str(profile_entry.category))
        truncated_entry = profile_entry._replace(column=truncate_name(profile_entry.column), category=category)
        profiles_by_cluster[profile_entry.cluster].setdefault(profile_entry.column, truncated_entry)

    def build_entry(label: int, description: ClusterDescription) -> ClusterEntry:
        size = summary.sizes[label]
        color, marker = styles.get(label, (UNASSIGNED_COLOR, "o"))
        profile = profiles_by_cluster[label]
        traits = describe_cluster(list(profile.values()), label) if size else "no rows"
        return ClusterEntry(label, size, color, _format_marker_points(marker), profile, traits, description)

    labels = sorted(sorted(range(summary.k), key=lambda label: -summary.sizes[label])[:MAX_LISTED_CLUSTERS])
    return list(map(build_entry, labels, build_cluster_descriptions(explainer, labels), strict=True))


def _format_marker_points(marker: str) -> str:
    """Convert a Matplotlib marker to the `points` attribute of an SVG polygon."""
    style = MarkerStyle(marker)
    # to_polygons flattens curves into segments of about one unit, so enlarge the marker first.
    vertices = style.get_path().to_polygons(style.get_transform() + Affine2D().scale(100, -100))[0]
    return " ".join(f"{x / 100:z.2f},{y / 100:z.2f}" for x, y in np.asarray(vertices))


def select_top_columns(table: ClusteredTable, fields: list[Field], max_count: int) -> list[str]:
    """Return the names of the `max_count` fields in which the clusters differ most, in the order of `fields`."""
    top_fields = set(table.rank_columns(fields)[:max_count])
    return [field.name for field in fields if field in top_fields]


def _build_center_cells(summary: ClusteringSummary, column: str, entries: list[ClusterEntry]) -> list[CenterCell]:
    """Return the formatted center value in `column` for each of `entries`."""
    texts = format_center_values([summary.centers[column][entry.label] for entry in entries])
    profile_entries = [entry.profile.get(column) for entry in entries]
    return list(map(CenterCell, map(truncate_name, texts), profile_entries, strict=True))


def build_center_tables(table: ClusteredTable, entries: list[ClusterEntry]) -> list[CenterTable]:
    """Split the centers evenly into tables that are narrow enough to print."""
    columns = select_top_columns(table, table.dataset.selection.feature_fields, MAX_CENTER_CELLS // len(entries))
    rows = {column: _build_center_cells(table.summary, column, entries) for column in columns}
    n_tables = math.ceil(len(entries) / MAX_CLUSTERS_PER_TABLE)
    chunk_size = math.ceil(len(entries) / n_tables)
    chunks = [slice(start, start + chunk_size) for start in range(0, len(entries), chunk_size)]
    return [CenterTable(entries[chunk], {column: row[chunk] for column, row in rows.items()}) for chunk in chunks]
