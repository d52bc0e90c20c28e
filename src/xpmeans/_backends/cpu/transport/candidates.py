"""Passes over the candidate clusters of rows. `bounds`, (n_rows,) float64, bounds a row's values in all others."""

import numpy as np

from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._backends.cpu.transport.graph import MoveGraph, swap_with_own_slot
from xpmeans._utils.array_api import Array

VALUE_TOLERANCE = 2.0**-44  # values that differ by a smaller fraction count as equal


@inline_function
def _get_value(graph: MoveGraph, slot: int) -> float:
    return graph.costs[np.uintp(slot)] + graph.duals[np.uintp(graph.clusters[np.uintp(slot)])]


@kernel
def store_candidates(
    graph: MoveGraph, bounds: Array, rows: Array, costs: Array, clusters: Array, keeps_labels: bool
) -> None:
    """Replace the candidates of `rows`, (n_batch_rows,) int32. Unless `keeps_labels`, each joins the first one.

    costs, clusters : (n_batch_rows, n_candidates) float64 and int32, by ascending value.
    """
    n_candidates = clusters.shape[1]
    for i, row in enumerate(rows):
        own_slot = row * graph.n_slots
        if not keeps_labels:
            graph.clusters[np.uintp(own_slot)], graph.costs[np.uintp(own_slot)] = clusters[i, 0], costs[i, 0]
        slot = own_slot + 1
        bound = np.inf if n_candidates == len(graph.duals) - 1 else 0.0
        for rank in range(n_candidates):
            bound = max(bound, costs[i, rank] + graph.duals[np.uintp(clusters[i, rank])])
            if clusters[i, rank] != graph.clusters[np.uintp(own_slot)] and slot < own_slot + graph.n_slots:
                graph.clusters[np.uintp(slot)], graph.costs[np.uintp(slot)] = clusters[i, rank], costs[i, rank]
                slot += 1
        for unused_slot in range(slot, own_slot + graph.n_slots):
            graph.costs[np.uintp(unused_slot)] = np.inf
        bounds[np.uintp(row)] = bound


@kernel
def replace_worst_candidates(graph: MoveGraph, bounds: Array, rows: Array, costs: Array, clusters: Array) -> None:
    """Add one candidate to each of `rows` in place of its worst, unless it has that one. All are (n_batch_rows,)."""
    for i, row in enumerate(rows):
        own_slot = row * graph.n_slots
        is_known = graph.clusters[own_slot] == clusters[i]
        worst_slot = own_slot + 1
        for slot in range(own_slot + 1, own_slot + graph.n_slots):
            is_known |= graph.clusters[slot] == clusters[i]
            worst_slot = slot if _get_value(graph, slot) > _get_value(graph, worst_slot) else worst_slot
        if not is_known:
            bounds[row] = min(bounds[row], _get_value(graph, worst_slot))
            graph.clusters[worst_slot], graph.costs[worst_slot] = clusters[i], costs[i]


@kernel
def find_stale_rows(graph: MoveGraph, bounds: Array, stale_rows: Array) -> int:
    """List the rows whose values exceed their bounds in `stale_rows`, (n_rows,) int32, and return their number."""
    count = 0
    for row in range(len(bounds)):
        stale_rows[np.uintp(count)] = row
        count += _get_value(graph, row * graph.n_slots) * (1 - VALUE_TOLERANCE) > bounds[row]
    return count


@kernel
def measure_gap(graph: MoveGraph, moves_rows: bool) -> tuple[float, float, float]:
    """Return the total cost, and the sum and the maximum of the rows' values above their lowest.

    With `moves_rows`, each row then joins its best candidate.
    """
    cost = gap = max_row_gap = 0.0
    for own_slot in range(0, len(graph.costs), graph.n_slots):
        cost += graph.costs[np.uintp(own_slot)]
        own_value = _get_value(graph, own_slot)
        best_value = own_value * (1 - VALUE_TOLERANCE)
        best_slot = own_slot
        for slot in range(own_slot + 1, own_slot + graph.n_slots):
            best_slot = slot if _get_value(graph, slot) < best_value else best_slot
            best_value = min(best_value, _get_value(graph, slot))
        if best_slot != own_slot:
            gap += own_value - best_value
            max_row_gap = max(max_row_gap, own_value - best_value)
            if moves_rows:
                swap_with_own_slot(graph, best_slot)
    return cost, gap, max_row_gap
