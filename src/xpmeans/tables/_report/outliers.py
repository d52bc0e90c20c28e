"""The report's list of the rows that were left out of the fit as outliers."""

from typing import NamedTuple

import numpy as np

from xpmeans.tables._explanations.clustered_table import ClusteredTable
from xpmeans.tables._formatting import format_cell_values
from xpmeans.tables._preprocessing.features import NumericFeature

MAX_LISTED_OUTLIERS = 20
MAX_RANKED_VALUES = 2**22


class OutlierEntry(NamedTuple):
    """An outlier, with the feature in which it is farthest from its center."""

    name: str
    cluster: int
    column: str
    value_text: str
    center_text: str


def build_outlier_entries(table: ClusteredTable) -> list[OutlierEntry]:
    """Return the most extreme outliers, in descending order."""
    summary = table.summary
    features = {
        field: feature
        for field, feature in zip(table.dataset.selection.feature_fields, table.fit.features, strict=True)
        if isinstance(feature, NumericFeature)
    }
    rows = np.flatnonzero(table.dataset.outliers)
    if not (features and len(rows)):
        return []
    rows = rows[: MAX_RANKED_VALUES // len(features)]
    labels = summary.labels[rows]
    columns = table.read_rows(list(features), rows, lambda batch_field, _: batch_field.numbers.values)
    centers = [np.take(summary.centers[feature.name], labels) for feature in features.values()]
    with np.errstate(over="ignore"):
        deviations = np.nan_to_num(
            [
                abs(feature.scale_values(values) - feature.scale_values(center_values))
                for feature, values, center_values in zip(features.values(), columns, centers, strict=True)
            ]
        )
    top_indices = np.argsort(-deviations.max(axis=0), kind="stable")[:MAX_LISTED_OUTLIERS]
    column_names = [feature.name for feature in features.values()]
    entries = []
    for index, name in zip(top_indices, table.format_row_names(rows[top_indices]), strict=True):
        column_index = deviations[:, index].argmax()
        texts = [format_cell_values([float(values[column_index][index])])[0] for values in (columns, centers)]
        entries.append(OutlierEntry(name, int(labels[index]), column_names[column_index], *texts))
    return entries
