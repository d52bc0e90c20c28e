"""Validation of centers that are stored as the user gave them, instead of being fitted."""

from typing import Any

import array_api_compat as compat

from xpmeans._backends.metric import Metric, normalize_rows
from xpmeans._utils.array_api import Array, activate_array_device, get_widest_float, to_c_contiguous
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.arrays import compute_finite_max_abs


def check_given_centers(value: Any, name: str, metric: Metric) -> Array:
    """Return a dense copy of the centers in the argument `name`, with the dtype and norms that a fit would give."""
    centers = adapt_matrix(value.toarray() if hasattr(value, "tocsr") else value, name)
    xp = compat.array_namespace(centers)
    with activate_array_device(centers):
        compute_finite_max_abs(centers, name)
        widest_float = get_widest_float(xp, compat.device(centers))
        is_low_precision = xp.isdtype(centers.dtype, "real floating") and xp.finfo(centers.dtype).bits <= 32
        dtype = xp.float32 if is_low_precision else widest_float
        if metric.is_cosine:
            if not xp.all(has_direction := xp.any(centers, axis=1)):
                row = int(xp.nonzero(~has_direction)[0][0])
                raise ValueError(f"Row {row} of {name} is zero, so it has no direction, which metric='cosine' needs.")
            centers = xp.astype(centers, widest_float)
            unit_centers = normalize_rows(centers, xp)
            # Normalizing the centers of a fit again could change their last digits, and with them some labels.
            is_unit = xp.max(xp.abs(centers - unit_centers), axis=1, keepdims=True) <= 4 * xp.finfo(dtype).eps
            centers = xp.where(is_unit, centers, unit_centers)
        return to_c_contiguous(xp.astype(centers, dtype, copy=True))
