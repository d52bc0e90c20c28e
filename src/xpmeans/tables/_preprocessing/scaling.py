"""Fitting the transform and the scaling of each feature to a subset of the rows."""

import math
from typing import NamedTuple

import numpy as np

from xpmeans._encoding.encoders import NumericEncoder
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range
from xpmeans.tables._preprocessing.column_stats import ColumnStats, ValueRange
from xpmeans.tables._preprocessing.features import CategoricalFeature, Feature, NumericFeature
from xpmeans.tables._preprocessing.fields import Field, map_fields
from xpmeans.tables._preprocessing.options import Scale
from xpmeans.tables._preprocessing.parsed_source import ParsedSource
from xpmeans.tables._preprocessing.quantiles import compute_quantile_grid, compute_quartiles
from xpmeans.tables._preprocessing.skew import LogTransform, fit_log_transform
from xpmeans.tables._readers import Table

MIN_VALUES_FOR_QUANTILES = 100
STATS_CHUNK_ROWS = 2**16  # the temporary arrays stay in the CPU cache
# A column is sparse if fewer of its values than this differ from its mode. Dividing it by its standard deviation would
# put their rows so far from the others that they always form clusters.
MAX_SPARSE_FRACTION = 0.2
SPARSE_SPREAD_FACTOR = math.sqrt(MAX_SPARSE_FRACTION * (1 - MAX_SPARSE_FRACTION))  # of a flag that is set that often

type StatsRequest = tuple[Field, LogTransform | None]


class ColumnShape(NamedTuple):
    """The distribution of a numeric feature, estimated from the sample."""

    grid: Array  # evenly spaced quantiles in the original units; empty if the sample has no value
    n_values: int  # not weighted, because one wrong cell in a row of weight 1000 is still not a group
    transform: LogTransform | None


def estimate_shapes(parsed: ParsedSource, is_included: Array | None, scale: Scale | None) -> dict[Field, ColumnShape]:
    """Return the shape of each numeric feature in the rows of the mask `is_included`, or in all rows."""

    def estimate_shape(field: Field) -> ColumnShape:
        values, weights = _get_present_values(parsed, field, parsed.sample_rows, is_included)
        if not len(values):
            return ColumnShape(values, 0, None)
        grid = compute_quantile_grid(values, weights)
        total_weight = len(values) if weights is None else max(len(values), float(weights.sum()))
        return ColumnShape(grid, len(values), fit_log_transform(grid, total_weight) if scale == "auto" else None)

    fields = parsed.numeric_fields
    return dict(zip(fields, map_fields(estimate_shape, fields), strict=True)) if fields else {}


def fit_features(
    parsed: ParsedSource, is_included: Array | None, scale: Scale | None, shapes: dict[Field, ColumnShape] | None = None
) -> list[Feature]:
    """Return the features, scaled on the rows of the mask `is_included`. `shapes` are those of the same rows."""
    if scale != "auto":
        shapes = {}
    elif shapes is None:
        shapes = estimate_shapes(parsed, is_included, scale)
    transforms = {field: shape.transform for field, shape in shapes.items() if shape.transform}
    fields = parsed.numeric_fields
    changed_fields = fields if is_included is not None or parsed.weights is not None else []
    requests = [*((field, None) for field in changed_fields), *transforms.items()]
    results = _compute_stats(parsed, is_included, requests)

    def get_stats(field: Field, transform: LogTransform | None) -> ColumnStats:
        return results.get((field, transform), field.stats)

    def fit_feature(field: Field) -> Feature:
        if field in parsed.selection.categorical_fields:
            return CategoricalFeature.from_field(field, field.categories.names)
        column_stats = get_stats(field, transforms.get(field))
        value_range = column_stats.value_range
        offset = column_stats.mean
        spread = column_stats.std
        if scale is None:
            offset = 0.0
            spread = 1.0
        elif scale == "minmax":
            offset = value_range.minimum
            spread = value_range.maximum - value_range.minimum
        elif scale == "robust":
            offset, interquartile_range = _compute_robust_scaling(parsed, field, is_included)
            spread = interquartile_range or spread  # most values may be equal
        elif scale == "auto":
            spread = max(spread, _compute_sparse_spread(shapes[field], value_range))
        is_sparse = scale == "auto" and spread > column_stats.std
        encoder = NumericEncoder(get_stats(field, None).mean, offset, spread or 1.0)
        return NumericFeature(field.name, field.position, field.numbers.unit, encoder, transforms.get(field), is_sparse)

    return list(map(fit_feature, parsed.selection.feature_fields))


def _compute_sparse_spread(shape: ColumnShape, value_range: ValueRange) -> float:
    """Return the minimum spread of a sparse column, or 0 for another one. `value_range` is after any transform.

    It is proportional to a distance from the mode to the other values: the root mean square if they are many, which
    keeps the spread continuous, and the maximum if they are few, because one or two rows could then form a cluster.
    """
    grid = shape.transform.apply(shape.grid) if shape.transform else shape.grid
    if not len(grid):
        return 0.0
    mode = grid[len(grid) // 2]
    others = grid[grid != mode]
    fraction = len(others) / len(grid)
    if fraction >= MAX_SPARSE_FRACTION:
        return 0.0
    if not len(others):  # they are too rare for the grid
        others = np.array([max(value_range.minimum, value_range.maximum, key=lambda value: abs(value / 2 - mode / 2))])
    distances = np.abs(SPARSE_SPREAD_FACTOR * others - SPARSE_SPREAD_FACTOR * mode)  # the difference could overflow
    root_mean_square = math.hypot(*(distances / math.sqrt(len(distances))))
    return float(np.interp(fraction, [0, MAX_SPARSE_FRACTION], [distances.max(), root_mean_square]))


def _select_present(values: Array, weights: Array | None, is_included: Array | None) -> tuple[Array, Array | None]:
    """Return the included `values` that are not NaN, and their weights."""
    is_present = ~np.isnan(values)
    if is_included is not None:
        is_present &= is_included
    if is_present.all():
        return values, weights
    return values[is_present], None if weights is None else weights[is_present]


def _select_rows(row_values: Array | None, rows: Array | slice) -> Array | None:
    """Index an optional array that has an entry for each row."""
    return None if row_values is None else row_values[rows]


def _get_present_values(
    parsed: ParsedSource, field: Field, field_rows: Array | slice, is_included: Array | None
) -> tuple[Array, Array | None]:
    """Return the non-missing values of `field` in those of `field_rows` that are included, and their weights."""
    rows = parsed.get_row_indices(field_rows)
    values = field.numbers.values[field_rows]
    return _select_present(values, _select_rows(parsed.weights, rows), _select_rows(is_included, rows))


def _compute_stats(
    parsed: ParsedSource, is_included: Array | None, requests: list[StatsRequest]
) -> dict[StatsRequest, ColumnStats]:
    """Return the weighted statistics of the included rows for each request that has a value there, in one pass."""
    transforms_by_position = dict[int, list[LogTransform | None]]()
    for field, transform in requests:
        transforms_by_position.setdefault(field.position, []).append(transform)

    def compute_batch_stats(row_slice: slice, batch_fields: list[Field]) -> list[list[ColumnStats]]:
        weights = _select_rows(parsed.weights, row_slice)
        mask = _select_rows(is_included, row_slice)

        def compute_column_stats(field: Field) -> list[ColumnStats]:
            transforms = transforms_by_position[field.position]
            totals = [ColumnStats()] * len(transforms)
            for chunk in split_range(field.table.n_rows, STATS_CHUNK_ROWS):
                values, value_weights = _select_present(
                    field.numbers.values[chunk], _select_rows(weights, chunk), _select_rows(mask, chunk)
                )
                for index, transform in enumerate(transforms):
                    transformed = transform.apply(values) if transform else values
                    totals[index] += ColumnStats.from_values(transformed, len(values), value_weights)
            return totals

        return map_fields(compute_column_stats, batch_fields)

    fields = list(dict.fromkeys(field for field, _ in requests))
    totals = dict[StatsRequest, ColumnStats]()
    for batch_stats in parsed.map_batches(compute_batch_stats, fields) if fields else ():
        for field, field_stats in zip(fields, batch_stats, strict=True):
            for transform, stats in zip(transforms_by_position[field.position], field_stats, strict=True):
                totals[field, transform] = totals.get((field, transform), ColumnStats()) + stats
    return {request: stats for request, stats in totals.items() if stats.value_range.count}


def _compute_robust_scaling(parsed: ParsedSource, field: Field, is_included: Array | None) -> tuple[float, float]:
    """Return the median and the interquartile range: of all included rows, or of a streamed file's random sample.

    The other rows of that file's fields are mostly its first rows, which would bias the quantiles of a sorted file.
    """
    values, weights = _get_present_values(parsed, field, slice(None), is_included)
    if not isinstance(parsed.source, Table):
        sample = _get_present_values(parsed, field, parsed.sample_rows, is_included)
        if len(sample[0]) >= MIN_VALUES_FOR_QUANTILES:
            values, weights = sample
    if not len(values):
        return field.stats.mean, 0.0
    divisor = field.stats.value_range.safe_scale  # prevents overflow
    lower_quartile, median, upper_quartile = (value * divisor for value in compute_quartiles(values / divisor, weights))
    return median, upper_quartile - lower_quartile
