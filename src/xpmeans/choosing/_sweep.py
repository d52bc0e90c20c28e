"""The input of `choose_k`, numeric or mixed, and its model for each k."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.metric import Metric
from xpmeans._encoding.columns import resolve_categorical_mask, split_into_columns
from xpmeans._estimators.inputs import adapt_training_input
from xpmeans._estimators.kmeans import KMeans, fit_for_each_k
from xpmeans._estimators.mixed import MixedKMeans, check_categorical_weight
from xpmeans._estimators.mixed_table import EmbeddedTable
from xpmeans._execution.missing_values import fill_masked_entries
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._utils.progress import Progress
from xpmeans._validation.arrays import check_weights
from xpmeans._validation.dataframes import is_dataframe
from xpmeans._validation.parameters import check_center_metric

MIXED_ONLY_OPTIONS = "categorical", "categorical_metric", "categorical_weight"


class SweepInput(NamedTuple):
    """The validated input of a sweep. For a table with categories, `matrix` is its embedding."""

    X: Any
    matrix: Array
    sample_weight: Any
    template: KMeans
    mixed_template: MixedKMeans | None = None

    @classmethod
    def from_arguments(cls, X: Any, sample_weight: Any, options: dict[str, Any]) -> SweepInput:
        """Treat `X` as a mixed table if `options` ask for it, or if it has categories that `KMeans` cannot read."""
        if not any(name in options for name in MIXED_ONLY_OPTIONS):
            template = KMeans(**options)
            parameters = template._get_parameters()
            X_filled = fill_masked_entries(X, parameters.resolved_metric)
            try:
                matrix = adapt_training_input(X_filled, sharded=parameters.supports_sharding)
                return cls(X, matrix, sample_weight, template)
            except ValueError:
                if not _has_categories(X):
                    raise
        return cls._from_mixed_table(X, sample_weight, options)

    @classmethod
    def _from_mixed_table(cls, X: Any, sample_weight: Any, options: dict[str, Any]) -> SweepInput:
        """Embed the categories with the overlap metric. The value difference metric would differ for each k."""
        options = {name: value for name, value in options.items() if name != "nan_policy"}  # it accepts NaN anyway
        if unsupported := sorted(set(options) - set(MixedKMeans().get_params())):
            raise ValueError(f"{unsupported[0]} is not supported with categorical columns; pass only numeric ones.")
        mixed = MixedKMeans(**options)
        columns = split_into_columns(X)
        weights = None
        if sample_weight is not None:
            weights = to_numpy(check_weights(sample_weight, columns[0].n_rows)).astype(np.float64)
        table = EmbeddedTable.from_columns(
            columns,
            resolve_categorical_mask(columns, mixed.categorical),
            weights,
            check_categorical_weight(mixed.categorical_weight),
            check_center_metric("minkowski", mixed.p).p,
        )
        shared_options = {name: value for name, value in options.items() if name not in MIXED_ONLY_OPTIONS}
        return cls(X, table.to_matrix(), weights, KMeans(metric="minkowski", **shared_options), mixed)

    @property
    def metric(self) -> Metric:
        return self.template._get_parameters().resolved_metric

    def fit_models(self, ks: Sequence[int], progress: Progress) -> dict[int, KMeans]:
        """Return a model of `matrix` for each of the ascending `ks`."""
        X = self.X if self.mixed_template is None else np.broadcast_to(0.0, self.matrix.shape)
        return fit_for_each_k(self.template, X, self.matrix, ks, progress, self.sample_weight)

    def fit_mixed_model(self, k: int) -> MixedKMeans:
        """Return a model of the mixed table `X`, whose centers have categories."""
        assert self.mixed_template is not None
        return copy(self.mixed_template).set_params(n_clusters=k).fit(self.X, sample_weight=self.sample_weight)


def _has_categories(X: Any) -> bool:
    """Return whether `X` is a table in memory with a column that is not numeric."""
    if not (is_dataframe(X) or isinstance(X, list | np.ndarray)) or hasattr(X, "dask"):
        return False
    try:
        return not all(column.is_numeric for column in split_into_columns(X))
    except ValueError:
        return False
