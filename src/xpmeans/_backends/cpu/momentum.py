"""The kernel for `_backends/momentum.py`, without normalization."""

import numpy as np

from xpmeans._backends.cpu.compiler import reduction_kernel
from xpmeans._backends.momentum import MOMENTUM
from xpmeans._utils.array_api import Array


@reduction_kernel
def extrapolate_centers(means: Array, previous_means: Array, centers: Array, out: Array, start: int, stop: int) -> None:
    """Write the next centers of clusters `start:stop` to `out`. All arrays are (n_clusters, n_features) float64."""
    for index in range(start, stop):
        cluster = np.uintp(index)
        alignment = 0.0
        for column in range(means.shape[1]):
            mean = means[cluster, column]
            alignment += (mean - previous_means[cluster, column]) * (mean - centers[cluster, column])
        factor = MOMENTUM if alignment > 0 else 0.0
        for column in range(means.shape[1]):
            mean = means[cluster, column]
            out[cluster, column] = mean + factor * (mean - previous_means[cluster, column])
