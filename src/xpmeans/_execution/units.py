"""Conversion between the input's units and the scaled units in which the backends compute."""

from collections.abc import Sequence

import numpy as np

from xpmeans._backends.device import Device
from xpmeans._backends.metric import Metric, normalize_rows
from xpmeans._backends.scaling import Scaling
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array, DType
from xpmeans._utils.row_batches import map_row_batches


class UnitConverter:
    """Converts centers, costs, weights and labels between the backend's representation and the input's.

    The backends multiply values and weights by powers of two, so that sums of squares stay in range. `Dataset`, the
    subclass, sets the attributes; the scaling is known once its backend has been built.
    """

    compute_device: Device  # the compute device
    metric: Metric
    result_dtype: DType
    _compute_dtype: DType  # the widest float of the compute device
    _scaling: Scaling
    _weight_exponent: int  # weights are multiplied by 2**_weight_exponent
    _input_array: Array  # `X` as passed, or its values if it is sparse
    _input_device: Device
    # The rows that get weight 0, or None: rows of zeros with metric="cosine", and rows of NaN with nan_policy="omit".
    _excluded_row_mask: Array
    _zero_row_weight: float  # the total weight of those rows of zeros, in input units

    def scale_centers(self, centers: Array) -> Array:
        """Return a copy of `centers` in scaled units and the compute dtype, normalized if the metric is cosine."""
        scaled = self.compute_device.xp.astype(centers, self._compute_dtype)
        scaled = normalize_rows(scaled, self.compute_device.xp) if self.metric.is_cosine else scaled
        scaled *= self._scaling.scale
        return scaled

    def unscale_centers(self, centers: Array) -> Array:
        """Return scaled `centers` in input units and `result_dtype`, still on the compute device."""
        xp = self.compute_device.xp
        return map_row_batches(lambda batch: xp.astype(batch / self._scaling.scale, self.result_dtype), centers)

    def round_centers(self, centers: Array) -> Array:
        """Round scaled `centers` to the values that `result_dtype` can represent. The result is in scaled units."""
        return self.scale_centers(self.unscale_centers(centers))

    def unscale_sq_distances(self, scaled_sq_distances: Sequence[float]) -> Array:
        """Return squared distances in input units, as a NumPy array."""
        return np.ldexp(scaled_sq_distances, -2 * self._scaling.exponent)

    def unscale_costs(self, scaled_costs: Sequence[float]) -> Array:
        """Return the inertia in input units for each total cost that the backend reports, as a NumPy array."""
        p = self.metric.p
        exponent = self._scaling.exponent
        if p != 2:
            norms = np.power(scaled_costs, 1 / min(p, 2)) * 2.0 ** (-self._weight_exponent / p)
            return np.ldexp(norms, -exponent) ** p
        # The cosine distance is half the squared distance between unit vectors, and 1 for a row of zeros.
        cost_exponent = -2 * exponent - self.metric.is_cosine - self._weight_exponent
        return np.ldexp(scaled_costs, cost_exponent) + self._zero_row_weight

    def unscale_weights(self, weights: Array) -> Array:
        """Return scaled `weights` in the units of `sample_weight`."""
        return weights * 2.0**-self._weight_exponent

    def export_labels(self, labels: Array) -> Array:
        """Return `labels` in the input's namespace. Rows of NaN get -1, and with cosine, rows of zeros get 0."""
        if self._excluded_row_mask is not None:
            labels = self.compute_device.xp.where(self._excluded_row_mask, -1 if self.metric.omits_nan else 0, labels)
        return self.to_input_namespace(labels)

    def to_input_namespace(self, array: Array) -> Array:
        """Return `array` in the namespace and on the device of the input `X`."""
        with array_api.activate_array_device(self._input_array):
            return array_api.move_array(array, self._input_device.xp, self._input_device.device)
