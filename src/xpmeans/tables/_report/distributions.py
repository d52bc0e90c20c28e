"""The distribution of each column in each cluster, laid out for the report.

Positions are percentages of a plot's width.
"""

import math
from typing import NamedTuple

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans.tables._explanations.clustered_table import ClusteredTable, RowSample
from xpmeans.tables._formatting import format_cell_values, format_percentage, truncate_name
from xpmeans.tables._preprocessing.features import NumericFeature
from xpmeans.tables._preprocessing.fields import Field
from xpmeans.tables._profile import get_category_codes
from xpmeans.tables._report.cluster_entries import ClusterEntry

SAMPLE_ROWS = 50_000
MAX_COLUMNS = 24
MAX_PLOT_ROWS = 400  # over all columns
MAX_BINS = 32
HISTOGRAM_HEIGHT = 16
TAIL_FRACTION = 0.005  # of the values at each end, which the axis may cut off and the outermost bins then hold
MAX_CATEGORIES = 6
MAX_LEVELS_AS_CATEGORIES = 3  # a histogram and a median say little about a flag


class Histogram(NamedTuple):
    """One cluster's values in a numeric column."""

    svg_path: str
    quartile_positions: list[float]
    quartile_texts: list[str]


class CategoryShare(NamedTuple):
    """The fraction of a cluster's rows that are in one category."""

    percentage: float
    text: str


class Distribution(NamedTuple):
    """The plot of one column, with a row for each cluster that has a value in it."""

    column: str
    is_feature: bool
    histograms: list[tuple[ClusterEntry, Histogram]]  # empty for categories or a few distinct numbers
    shares: list[tuple[ClusterEntry, list[CategoryShare]]]  # empty if there are histograms
    legend: list[str]  # the values at both ends of the axis, or the category of each share
    is_transformed: bool  # whether the axis follows the feature's transform for skew


class DistributionSection(NamedTuple):
    """The plots of the columns in which the clusters differ most: the features first, in table order."""

    distributions: list[Distribution]
    n_columns: int  # including those without a plot
    n_sampled_rows: int | None


def build_distributions(table: ClusteredTable, entries: list[ClusterEntry]) -> DistributionSection:
    """Compute the quartiles and histograms, or the category shares, of the fitted rows."""
    selection = table.dataset.selection
    all_fields = [*selection.feature_fields, *selection.profile_only_fields]
    fields = table.rank_columns(all_fields)[: min(MAX_COLUMNS, MAX_PLOT_ROWS // len(entries))]
    features = dict(zip(selection.feature_fields, table.fit.features, strict=True))
    fields.sort(key=lambda field: (field not in features, field.position))
    sample = table.draw_sample(SAMPLE_ROWS)

    def read_column(batch_field: Field, field: Field) -> Array:
        is_categorical = field in selection.categorical_fields
        return get_category_codes(batch_field, field) if is_categorical else batch_field.numbers.values

    distributions = []
    for field, values in zip(fields, table.read_rows(fields, sample.row_indices, read_column), strict=True):
        feature = features.get(field)
        histograms = list[tuple[ClusterEntry, Histogram]]()
        shares = list[tuple[ClusterEntry, list[CategoryShare]]]()
        transformed = feature if isinstance(feature, NumericFeature) and feature.transform else None
        if field in selection.categorical_fields:
            shares, legend = _build_category_shares(field.categories.names, values, sample, entries)
        elif len(levels := np.unique(values[~np.isnan(values)])) > MAX_LEVELS_AS_CATEGORIES:
            histograms, legend = _build_histograms(values, transformed, sample, entries)
        else:  # NaN is sorted last
            names = [*(f"{level:.12g}" for level in levels), None]
            shares, legend = _build_category_shares(names, levels.searchsorted(values), sample, entries)
        is_transformed = bool(transformed and histograms)
        distributions.append(Distribution(field.name, feature is not None, histograms, shares, legend, is_transformed))
    return DistributionSection(distributions, len(all_fields), None if sample.is_complete else len(sample.labels))


def compute_quartiles(values: Array, weights: Array) -> list[float]:
    """Return the three quartiles. With equal weights they are interpolated, as in pandas."""
    if weights.min() == weights.max():
        return (2 * np.quantile(values / 2, [0.25, 0.5, 0.75])).tolist()  # halved, so that no difference overflows
    return np.quantile(values, [0.25, 0.5, 0.75], method="inverted_cdf", weights=weights).tolist()


def _build_histograms(
    values: Array, feature: NumericFeature | None, sample: RowSample, entries: list[ClusterEntry]
) -> tuple[list[tuple[ClusterEntry, Histogram]], list[str]]:
    """Return the histograms on one axis, and its ends as text. The axis is in the scaled units of `feature`, if any."""
    is_present = ~np.isnan(values)
    masks = [(entry, mask) for entry in entries if (mask := is_present & (sample.labels == entry.label)).any()]
    quartiles = [compute_quartiles(values[mask], sample.weights[mask]) for _, mask in masks]
    tails = np.quantile(values[is_present], [TAIL_FRACTION, 1 - TAIL_FRACTION], method="nearest")
    bounds = np.array([function([*tails, *np.ravel(quartiles)]) for function in (min, max)])
    n_bins = min(MAX_BINS, len(np.unique(values[is_present].clip(*bounds))), 8 + is_present.sum() // len(entries) // 4)
    if feature is None and n_bins > 1 and abs(bounds).max() < 2**53 and not (values[is_present] % 1).any():
        # Bins that hold different numbers of integers would look like a comb.
        bounds = np.array([math.floor(bounds[0]), math.ceil(bounds[1])], float)
        bin_width = math.ceil(np.ptp(bounds) / (n_bins - 1))
        n_bins = math.ceil(np.ptp(bounds) / bin_width) + 1
        bounds[1] = bounds[0] + bin_width * (n_bins - 1)

    def to_positions(numbers: Array) -> Array:
        scaled = np.concatenate([bounds, np.clip(numbers, *bounds)])
        scaled = (scaled if feature is None else feature.scale_values(scaled)) / 2
        fractions = (scaled[2:] - scaled[0]) / (scaled[1] - scaled[0] or 1.0)
        # Both bounds lie in the middle of a bin, and no integer lies on an edge.
        return 100 * (fractions * (n_bins - 1) + 0.501) / n_bins

    texts = iter(format_cell_values([*bounds.tolist(), *np.ravel(quartiles).tolist()]))
    legend = [next(texts), next(texts)]
    histograms = []
    for (entry, mask), cluster_quartiles in zip(masks, quartiles, strict=True):
        counts, _ = np.histogram(to_positions(values[mask]), n_bins, (0, 100), weights=sample.weights[mask])
        heights = np.ceil(HISTOGRAM_HEIGHT * counts / counts.max() - 1e-9).astype(int).tolist()
        steps = "".join(f"V{-height}H{100 * stop / n_bins:.3g}" for stop, height in enumerate(heights, 1))
        positions = to_positions(np.array(cluster_quartiles)).round(1).tolist()
        histograms.append((entry, Histogram(f"M0 0{steps}V0z", positions, [next(texts) for _ in positions])))
    return histograms, legend


def _build_category_shares(
    categories: list[str | None], codes: Array, sample: RowSample, entries: list[ClusterEntry]
) -> tuple[list[tuple[ClusterEntry, list[CategoryShare]]], list[str]]:
    """Return each cluster's shares of the most frequent categories and of all others, and their names."""
    names = ["(no value)" if name is None else truncate_name(name) for name in categories] + ["(other)"]
    total_weights = np.bincount(codes, sample.weights, len(names))
    top_codes = np.argsort(-total_weights[:-1], kind="stable")[: min(MAX_CATEGORIES, np.count_nonzero(total_weights))]
    codes = np.where(np.isin(codes, top_codes), codes, len(names) - 1)
    shown_codes = np.unique(codes)
    shares = []
    for entry in entries:
        if (mask := sample.labels == entry.label).any():
            weights = np.bincount(codes[mask], sample.weights[mask], len(names))[shown_codes]
            fractions = (weights / weights.sum()).tolist()
            shares.append(
                (entry, [CategoryShare(round(100 * value, 1), format_percentage(value)) for value in fractions])
            )
    return shares, [names[code] for code in shown_codes]
