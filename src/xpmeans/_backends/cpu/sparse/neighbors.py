"""`NeighborSearch` for SciPy sparse rows. The base class documents the methods."""

import numpy as np

from xpmeans._backends.array_api.neighbors import NeighborSearch
from xpmeans._backends.base import Backend
from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.sparse import csr
from xpmeans._utils.array_api import Array

ESTIMATE_ERROR = 2e-3  # above the relative error of `csr.estimate_sq_distances`


class SparseNeighborSearch(NeighborSearch):
    """A block of rows is a `CsrRows` of a subset, so no row is copied."""

    def __init__(self, backend: Backend, centers: Array, rows: csr.CsrRows) -> None:
        super().__init__(backend, centers)
        self._rows = rows
        self._packed = backend.pack_centers(centers)

    def _load_rows(self, chunk: slice, rows: Array | None) -> csr.CsrRows:
        indices = np.arange(chunk.start, chunk.stop) if rows is None else rows.astype(np.intp) + chunk.start
        subset = self._rows.subset_indices
        return self._rows._replace(subset_indices=subset[indices] if len(subset) else indices)

    def _bound_costs(self, block: csr.CsrRows) -> Array:
        bounds = np.empty((len(block.subset_indices), len(self.centers)))
        csr.estimate_sq_distances(block, self._packed, 0, csr.allocate_workspace(self._packed), bounds)
        bounds *= 1 - ESTIMATE_ERROR
        return bounds

    def _compute_pair_costs(self, block: csr.CsrRows, row_indices: Array, center_indices: Array) -> Array:
        costs = np.empty(len(row_indices))
        _compute_pair_costs(block, np.array(row_indices), self._packed, np.array(center_indices), costs)
        return costs


@kernel
def _compute_pair_costs(
    rows: csr.CsrRows, row_indices: Array, packed: csr.CsrPackedCenters, center_indices: Array, costs: Array
) -> None:
    """Compute squared distances by the formula with which `csr.assign_labels` resolves near ties.

    row_indices, center_indices : (n_pairs,) intp.
    costs : (n_pairs,) float64, output.
    """
    for pair in range(len(costs)):
        costs[pair] = csr._compute_exact_sq_dist(rows, row_indices[pair], packed, center_indices[pair])
