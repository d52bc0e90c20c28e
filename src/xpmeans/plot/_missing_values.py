"""Rows with NaN. They are completed from their nearest neighbors, which does not exaggerate the clusters."""

from collections.abc import Callable

import numpy as np

from xpmeans._backends.array_api.imputation import NeighborImputer, select_donor_rows
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._execution.missing_values import compute_present_max_abs, find_empty_rows, is_nan_error
from xpmeans._utils.array_api import Array, activate_array_device, to_numpy
from xpmeans._validation.arrays import compute_finite_max_abs
from xpmeans._validation.errors import RowValueError
from xpmeans.plot._clusters import ClusterInfo

MAX_DONOR_COMPARISONS = 2**25  # over all rows


def scan_rows(X: Array) -> tuple[float, bool]:
    """Return a bound on `abs(X)`, and whether `X` has NaN. Raise for infinity, and for NaN in a sparse matrix."""
    try:
        return compute_finite_max_abs(X, "X"), False
    except RowValueError as error:
        if not is_nan_error(error) or isinstance(X, SparseView):
            raise
    return compute_present_max_abs(X), True


def create_row_imputer(X: Array) -> Callable[[Array], Array]:
    """Return a function that completes NumPy float64 rows of the dense matrix `X`."""
    donors = X[select_donor_rows(X.shape, MAX_DONOR_COMPARISONS // X.shape[0]), :]
    return NeighborImputer(to_numpy(donors).astype(np.float64), np).impute


def complete_rows(X: Array, clusters: ClusterInfo) -> tuple[Array, ClusterInfo]:
    """Return `X` with NaN imputed, and its `clusters`, both without the rows that have no values."""
    with activate_array_device(X):
        if not scan_rows(X)[1]:
            return X, clusters
        rows = to_numpy(X)
    has_values = ~find_empty_rows(rows)
    check_any_row_drawn(has_values)
    rows = rows[has_values].astype(np.float64, copy=False)
    return create_row_imputer(rows)(rows), clusters.select_rows(has_values).drop_empty_clusters()


def check_any_row_drawn(is_drawn: Array) -> None:
    """Raise `ValueError` if the mask `is_drawn` selects no row."""
    if not is_drawn.any():
        raise ValueError("There is no row to draw: every row of X has NaN in the plotted columns.")
