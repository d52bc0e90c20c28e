"""The assignment step under constraints on the cluster sizes."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from xpmeans._backends.array_api.neighbors import NeighborSearch
from xpmeans._backends.base import Backend
from xpmeans._backends.dispatch import create_transport_solver
from xpmeans._kmeans.cluster_stats import compute_row_sq_distances
from xpmeans._utils.array_api import Array, move_array, to_numpy

MAX_OPTIMALITY_GAP = 1e-7  # relative to the cost of the assignment
MAX_CLUSTERS = 2**16
# The slots of a row hold its candidate clusters. Small clusters need more, as their duals are less precise, and so do
# samples with few features, whose rows end up many clusters away from their nearest ones.
SLOTS_FOR_LARGE_CLUSTERS = 4
SLOTS_FOR_SMALL_CLUSTERS = 8
SLOTS_FOR_SAMPLES = 32
MAX_FEATURES_FOR_LONG_PATHS = 16
MIN_LARGE_CLUSTER_SIZE = 256
SAMPLING_RATIO = 8
MIN_EXCESS_FOR_SAMPLING = 256
SAMPLE_OPTIMALITY_GAP = 1e-4
# The duals partly make up for the distances from the centers to their clusters' means. An update that lowers the cost
# by some fraction therefore shrinks them by this multiple of it.
DUAL_DECAY = 10


class SizeConstraints(NamedTuple):
    """Inclusive bounds on the number of rows in every cluster."""

    min_size: int
    max_size: int


class SizeConstrainedAssigner:
    """Finds the minimum-cost labels that satisfy size constraints (Bradley, Bennett and Demiriz, 2000).

    This is a transportation problem. The backend finds each row's best few clusters under the current dual variables,
    and the host solves the problem on those, asking for new candidates where the duals change too much.
    """

    has_no_ties = True  # prevents an unconstrained reassignment when the clusters are sorted

    def __init__(self, backend: Backend, n_clusters: int, constraints: SizeConstraints) -> None:
        self._backend = backend
        self._problem = _TransportProblem(backend, None, n_clusters, constraints)
        self._labels: Array = None
        self._cost = 0.0

    def assign(self, centers: Array) -> Array:
        backend = self._backend
        solver = self._problem.solver
        previous_cost = math.inf
        if self._labels is not None:
            previous_cost = float(backend.xp.sum(compute_row_sq_distances(backend, centers, self._labels)))
        if previous_cost < self._cost:
            solver.duals *= max(0.0, 1 - DUAL_DECAY * (1 - previous_cost / self._cost))
        self._cost = self._problem.solve(backend.create_neighbor_search(centers), MAX_OPTIMALITY_GAP)
        # Labels change only for a lower cost, so that the iteration cannot cycle among equally good ones.
        if self._cost * (1 + 2**-40) < previous_cost:
            self._labels = move_array(solver.labels.copy(), backend.xp, backend.device)
        return self._labels


class _TransportProblem:
    """The problem for the ascending `rows` of `backend`, a NumPy array; None means all rows."""

    def __init__(self, backend: Backend, rows: Array | None, n_clusters: int, constraints: SizeConstraints) -> None:
        self._backend = backend
        self._rows = rows
        self._n_rows = n_rows = backend.n_samples if rows is None else len(rows)
        self._n_clusters = n_clusters
        self._constraints = constraints
        has_large_clusters = n_rows >= MIN_LARGE_CLUSTER_SIZE * n_clusters
        n_slots = SLOTS_FOR_LARGE_CLUSTERS if has_large_clusters else SLOTS_FOR_SMALL_CLUSTERS
        if rows is not None and backend.n_features <= MAX_FEATURES_FOR_LONG_PATHS:
            n_slots = 2 * n_slots if has_large_clusters else SLOTS_FOR_SAMPLES
        n_slots = min(n_slots, 1 << (n_clusters - 1).bit_length())
        self.solver = create_transport_solver(n_rows, n_clusters, n_slots, constraints)

    def solve(self, search: NeighborSearch, max_gap: float) -> float:
        """Solve the problem for the centers of `search`, and return its cost."""
        solver = self.solver
        find_candidates = partial(self._find_candidates, search)
        n_excess = solver.assign_rows(find_candidates)
        # Each excess row takes a shortest path. The duals of a sample leave only about its sampling error as excess.
        sampling_error = min(math.sqrt(SAMPLING_RATIO * self._n_rows * self._n_clusters), self._n_rows / 12)
        can_sample = self._n_rows >= 2 * SAMPLING_RATIO * self._n_clusters
        if can_sample and n_excess > max(sampling_error, MIN_EXCESS_FOR_SAMPLING):
            self._sample.solver.duals[:] = solver.duals
            self._sample.solve(search, SAMPLE_OPTIMALITY_GAP)
            solver.duals[:] = self._sample.solver.duals
            solver.assign_rows(find_candidates)
        return solver.balance_clusters(find_candidates, max_gap)

    @cached_property
    def _sample(self) -> _TransportProblem:
        """The problem for one random row of every `SAMPLING_RATIO`, with limits in proportion."""
        n_rows = self._n_rows // SAMPLING_RATIO
        positions = np.arange(n_rows) * SAMPLING_RATIO + np.random.default_rng(0).integers(SAMPLING_RATIO, size=n_rows)
        min_size, max_size = self._constraints
        constraints = SizeConstraints(min_size * n_rows // self._n_rows, -(-max_size * n_rows // self._n_rows))
        rows = positions if self._rows is None else self._rows[positions]
        return _TransportProblem(self._backend, rows, self._n_clusters, constraints)

    def _find_candidates(
        self,
        search: NeighborSearch,
        positions: Array | None,
        clusters: Array | None,
        duals: Array,
        count: int,
        store_batch: Callable[[Array, Array, Array], None],
    ) -> None:
        """Implement the solver's `CandidateSearch`. `positions` are indices into the rows of this problem."""
        backend = self._backend
        if clusters is not None:
            centers = backend.xp.take(search.centers, backend.to_device_indices(clusters), axis=0)
            search = backend.create_neighbor_search(centers)
        offsets = move_array(duals, backend.xp, backend.device, backend.compute_dtype)
        host_offsets = to_numpy(offsets)
        is_consecutive = positions is None and self._rows is None
        selected = np.arange(self._n_rows, dtype=np.int32) if positions is None else positions

        def search_batch(batch: slice) -> None:
            if is_consecutive:
                neighbors = search.find_centers(batch, count, None, offsets)
            else:
                rows = backend.to_device_indices(selected[batch] if self._rows is None else self._rows[selected[batch]])
                neighbors = search.find_centers(backend.all_rows, count, rows, offsets)
            indices = np.ascontiguousarray(to_numpy(neighbors.indices), np.int32)
            costs = np.ascontiguousarray(to_numpy(neighbors.costs) - host_offsets.take(indices))
            store_batch(selected[batch], costs, indices)

        backend.executor.run_tasks(search_batch, search.split_rows(len(selected), count))


def validate_size_constraints(
    min_size: int | None, max_size: int | None, n_samples: int, n_clusters: int
) -> SizeConstraints | None:
    """Return the constraints, or None if neither is set. Raise `ValueError` if they are infeasible."""
    if min_size is None and max_size is None:
        return None
    if min_size is not None and max_size is not None and min_size > max_size:
        raise ValueError(f"min_size={min_size} is greater than max_size={max_size}.")
    if min_size is not None and min_size * n_clusters > n_samples:
        requirement = f"{n_clusters} clusters x min_size={min_size} = {min_size * n_clusters} rows"
        raise ValueError(f"The size limits are infeasible: {requirement}, but X has only {n_samples}.")
    if max_size is not None and max_size * n_clusters < n_samples:
        capacity = f"{n_clusters} clusters x max_size={max_size} = {max_size * n_clusters} rows"
        raise ValueError(f"The size limits are infeasible: {capacity}, but X has {n_samples}.")
    if n_clusters > MAX_CLUSTERS:
        raise ValueError(f"Size limits support at most {MAX_CLUSTERS:,} clusters, not n_clusters={n_clusters}.")
    return SizeConstraints(max(1, min_size or 0), min(max_size or n_samples, n_samples))
