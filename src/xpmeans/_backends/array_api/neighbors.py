"""The exact nearest centers of rows, and nearest rows of centers, in the pure Array API.

The docstrings are the contract for every backend. The *cost* of a pair is its squared distance in scaled units, or its
distance for a p-norm other than 2. Lower bounds on the costs select a few candidates, and exact costs rerank them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.euclidean import bound_sq_distances, sum_in_kernel_order
from xpmeans._backends.metric import COSINE_ZERO_THRESHOLD
from xpmeans._backends.row_source import RowSource
from xpmeans._utils.array_api import Array, DType, move_array, scatter, to_numpy
from xpmeans._utils.parallel import split_range

EXTRA_CANDIDATES = 4  # beyond `n_neighbors`; with these, few queries need a second selection


class Neighbors(NamedTuple):
    """The neighbors of some queries, by ascending cost and then by index. Both arrays are (n_queries, n_neighbors).

    They are on the host if the device has no float64, in which the exact order is defined.
    """

    costs: Array
    indices: Array


def select_neighbors(candidates: Neighbors, n_neighbors: int) -> Neighbors:
    """Return the `n_neighbors` lowest costs of each query. Of equal costs, those in earlier columns come first."""
    xp = compat.array_namespace(candidates.costs)
    order = xp.argsort(candidates.costs, axis=1, stable=True)[:, : min(n_neighbors, candidates.costs.shape[1])]
    return Neighbors(*(xp.take_along_axis(array, order, axis=1) for array in candidates))


def convert_to_distances(rows: RowSource, costs: Array, dtype: DType) -> Array:
    """Return the distances of `dtype`, in input units and on the device of `rows`, that correspond to `costs`."""
    xp = compat.array_namespace(costs)
    scale = rows.scaling.scale
    if rows.scaling.is_cosine:
        costs = costs / scale**2
        distances = xp.where(costs > COSINE_ZERO_THRESHOLD, xp.where(costs < 4, costs / 2, 2.0), 0.0)
    else:
        distances = (xp.sqrt(costs) if rows.p == 2 else costs) / scale
    return move_array(distances, rows.xp, rows.device, dtype)


class NeighborSearch:
    """Searches between the rows of `backend` and `centers` (n_clusters, n_features), one batch of rows at a time.

    Calls may run concurrently. `offsets` are non-negative, and added to the costs before they are compared.
    """

    def __init__(self, backend: Backend, centers: Array) -> None:
        self.backend = backend
        self.centers = centers

    def validates_rows(self, n_neighbors: int) -> bool:
        """Return whether both searches raise `ValueRangeError` for invalid rows, so that they need no prior scan."""
        return False

    def split_rows(self, n_rows: int, n_neighbors: int, *, queries_are_rows: bool = True) -> list[slice]:
        """Split `range(n_rows)` into batches that fit in a thread's or a device's share of `working_memory`.

        They are for `find_centers` if `queries_are_rows`, and otherwise for `find_rows`.
        """
        backend = self.backend
        n_values = 2**17 if backend.device == "cpu" else min(2**25, backend.working_memory // 128)
        batch_rows = max(16, n_values // (self.centers.shape[0] + backend.values_per_row))
        # A power of two, so that no batch spans two windows of streamed rows.
        return split_range(
            n_rows, min(1 << batch_rows.bit_length() - 1, getattr(backend.X, "window_rows", 0) or n_rows)
        )

    def find_centers(
        self, chunk: slice, n_neighbors: int, rows: Array | None = None, offsets: Array | None = None
    ) -> Neighbors:
        """Return the nearest centers of the selected rows of `chunk`. `offsets` is (n_clusters,)."""
        return self._search(self._load_rows(chunk, rows), n_neighbors, offsets, queries_are_rows=True)

    def find_rows(self, chunk: slice, n_neighbors: int, offsets: Array | None = None) -> Neighbors:
        """Return each center's nearest rows, relative to `chunk`. `offsets` is (n_chunk_rows,)."""
        return self._search(self._load_rows(chunk, None), n_neighbors, offsets, queries_are_rows=False)

    def convert_to_distances(self, costs: Array, dtype: DType) -> Array:
        """Call `convert_to_distances` for these rows."""
        return convert_to_distances(self.backend, costs, dtype)

    def _load_rows(self, chunk: slice, rows: Array | None) -> Any:
        """Return the selected rows in the form that the next two methods take."""
        return self.backend.get_scaled_rows(chunk, rows)

    def _bound_costs(self, block: Any) -> Array:
        """Return lower bounds (n_rows, n_clusters) on the costs."""
        return bound_sq_distances(block, self.centers, self.backend.origin, self.backend.xp)[0]

    def _compute_pair_costs(self, block: Any, row_indices: Array, center_indices: Array) -> Array:
        """Return the exact float64 costs of the pairs of rows of `block` and centers. All three are (n_pairs,)."""
        backend = self.backend
        xp = backend.xp
        costs = []
        for batch in split_range(row_indices.shape[0], backend.batch_bytes // (16 * backend.n_features)):
            points = xp.take(block, row_indices[batch], axis=0)
            centers = xp.take(self.centers, center_indices[batch], axis=0)
            if backend.compute_dtype != xp.float64:
                points, centers = (to_numpy(array).astype(np.float64) for array in (points, centers))
            differences = (points - centers)[None, ...]
            costs.append(sum_in_kernel_order(differences * differences, compat.array_namespace(points))[0, :])
        return compat.array_namespace(costs[0]).concat(costs)

    def _search(self, block: Any, n_neighbors: int, offsets: Array | None, *, queries_are_rows: bool) -> Neighbors:
        """Rerank each query's lowest bounds, and repeat with more of them wherever they do not prove the result."""
        backend = self.backend
        xp = backend.xp
        bounds = self._bound_costs(block)
        bounds = bounds if queries_are_rows else bounds.T
        if offsets is not None:
            bounds = bounds + offsets * (1 - 4 * backend.eps)

        def rerank(queries: Array, query_bounds: Array, n_candidates: int) -> Neighbors:
            n_candidates = min(n_candidates, bounds.shape[1])
            indices = backend.select_smallest(query_bounds, n_candidates)
            other_bounds = xp.take_along_axis(query_bounds, indices[:, -1:], axis=1)[:, 0]
            indices = xp.sort(indices, axis=1)
            pairs = [xp.reshape(array, (-1,)) for array in xp.broadcast_arrays(queries[:, None], indices)]
            costs = self._compute_pair_costs(block, *(pairs if queries_are_rows else pairs[::-1]))
            cost_xp = compat.array_namespace(costs)

            def move_to_costs(array: Array) -> Array:
                return move_array(array, cost_xp, compat.device(costs))

            if offsets is not None:
                costs = costs + move_to_costs(xp.take(offsets, pairs[1]))
            result = select_neighbors(
                Neighbors(cost_xp.reshape(costs, indices.shape), move_to_costs(indices)), n_neighbors
            )
            ambiguous = cost_xp.nonzero(move_to_costs(other_bounds) <= result.costs[:, -1])[0]
            if n_candidates == bounds.shape[1] or not ambiguous.shape[0]:
                return result
            positions = move_array(ambiguous, xp, backend.device, queries.dtype)
            wider = rerank(xp.take(queries, positions), xp.take(query_bounds, positions, axis=0), 8 * n_candidates)
            return Neighbors(
                *(scatter(old, ambiguous, new, xp=cost_xp) for old, new in zip(result, wider, strict=True))
            )

        return rerank(backend.arange(bounds.shape[0]), bounds, n_neighbors + EXTRA_CANDIDATES)


class ExactMatrixSearch(NeighborSearch):
    """Selects from blocks of exact costs, (n_rows, n_clusters), that `compute_costs(chunk, rows)` returns."""

    def __init__(self, backend: Backend, centers: Array, compute_costs: Callable[[slice, Array | None], Array]) -> None:
        super().__init__(backend, centers)
        self._compute_costs = compute_costs

    def _load_rows(self, chunk: slice, rows: Array | None) -> Array:
        return self._compute_costs(chunk, rows)

    def _search(self, block: Any, n_neighbors: int, offsets: Array | None, *, queries_are_rows: bool) -> Neighbors:
        costs = block if queries_are_rows else block.T
        costs = costs if offsets is None else costs + offsets
        indices = self.backend.select_smallest(costs, n_neighbors)
        return Neighbors(self.backend.xp.take_along_axis(costs, indices, axis=1), indices)
