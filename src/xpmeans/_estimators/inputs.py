"""scikit-learn's checks of feature names and counts, with fast paths for input that is certain to pass."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from xpmeans._utils.array_api import Array
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.arrays import is_device_array
from xpmeans._validation.dataframes import get_schema_source, is_dataframe


def adapt_training_input(X: Any, *, sharded: bool = False) -> Array:
    """Check the feature names of the training input `X`, and return it as a matrix from `adapt_matrix`."""
    check_feature_names(X)
    return adapt_matrix(X, sharded=sharded)


def check_feature_names(X: Any) -> None:
    """Raise if scikit-learn would reject the column names of `X`, so that a fit fails before it computes anything."""
    if is_dataframe(X) and _get_feature_names(X) is None:
        record_features(BaseEstimator(), X)


def record_features(estimator: BaseEstimator, X: Any) -> None:
    """Set `n_features_in_` and `feature_names_in_` of `estimator` from `X`."""
    if type(X) is np.ndarray and X.ndim == 2:  # `validate_data` would take a tenth of a small fit
        vars(estimator).pop("feature_names_in_", None)
        estimator.n_features_in_ = X.shape[1]
        return
    validate_data(estimator, get_schema_source(X), skip_check_array=True)


def check_features_match(estimator: BaseEstimator, X: Any, n_features: int) -> None:
    """Raise or warn, as scikit-learn does, if the columns of `X` differ from those that `estimator` was fitted on."""
    fitted_names = estimator.feature_names_in_.tolist() if hasattr(estimator, "feature_names_in_") else []
    # `validate_data` takes longer than predicting a few rows, so it runs only if it may find a mismatch.
    if _get_feature_names(X) != fitted_names or n_features != getattr(estimator, "n_features_in_", None):
        validate_data(estimator, get_schema_source(X), reset=False, skip_check_array=True)


def _get_feature_names(X: Any) -> list[str] | None:
    """Return the feature names that scikit-learn would record, which may be none, or None if only it can tell."""
    if isinstance(X, np.ndarray | list):
        return []
    if not is_dataframe(X):
        return [] if is_device_array(X) else None
    names = np.asarray(X.columns, object).tolist()
    name_types = set(map(type, names))
    if name_types not in ({str}, {int}) or len(set(names)) < len(names):
        return None
    return names if str in name_types else []
