"""The sparse graph of the moves between clusters.

Each row has a power-of-two number of *slots*: its own cluster, and then its other candidate clusters. An *arc* is the
flat index of a slot, and stands for moving the row there. All arcs from one cluster to another share an *edge*, and
form a pairing heap (Fredman, Sedgewick, Sleator and Tarjan, 1986) by their increase in cost.
"""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._utils.array_api import Array

NO_ARC = -1
# The columns of `MoveGraph.links`. PREVIOUS is the parent of a first child, -2 - edge for a root, and NO_ARC for an arc
# outside the heaps.
FIRST_CHILD, NEXT_SIBLING, PREVIOUS = range(3)
ROOT, N_INSERTED, PIVOT = range(3)  # the columns of `EdgeTable.heaps`
PIVOT_RANK = 32


class MoveGraph(NamedTuple):
    """The candidates of all rows. A row's *value* in a cluster is its cost plus the cluster's dual variable.

    clusters, costs : (n_rows * n_slots,) int32 and float64. Unused slots have an infinite cost.
    links : (n_rows * n_slots, 3) integer.
    duals : (n_clusters + 1,) float64; the last is that of the slack node.
    """

    n_slots: int
    clusters: Any
    costs: Any
    links: Any
    duals: Any


class EdgeTable(NamedTuple):
    """The edges of one round. Those from cluster i are `starts[i]:stops[i]`, and may extend to `starts[i + 1]`.

    max_duals : (n_clusters + 1,) float64. Arcs that have a positive reduced cost within these limits are left out.
    targets : (capacity,) int32.
    lengths : (capacity,) float64, the cost increase of the root, or infinity.
    heaps : (capacity, 3) integer.
    """

    max_duals: Any
    starts: Any
    stops: Any
    targets: Any
    lengths: Any
    heaps: Any


def allocate_edges(graph: MoveGraph, sizes: Array, radius: float) -> EdgeTable:
    """Allocate the edges for clusters of `sizes` (n_clusters,), whose duals may rise by `radius`."""
    starts = np.cumulative_sum(np.minimum((sizes + 4) * graph.n_slots, len(sizes)), include_initial=True)
    arrays = np.empty(starts[-1], np.int32), np.empty(starts[-1]), np.empty((starts[-1], 3), graph.links.dtype)
    return EdgeTable(graph.duals + radius, starts, starts[:-1].copy(), *arrays)


@inline_function
def _get_cost_increase(graph: MoveGraph, arc: int) -> float:
    return graph.costs[np.uintp(arc)] - graph.costs[np.uintp(arc & -graph.n_slots)]


@inline_function
def _get_link(graph: MoveGraph, arc: int, field: int) -> Any:
    return np.intp(graph.links[np.uintp(arc), field])


@inline_function
def _add_child(graph: MoveGraph, parent: int, child: int) -> None:
    sibling = _get_link(graph, parent, FIRST_CHILD)
    graph.links[np.uintp(parent), FIRST_CHILD] = child
    graph.links[np.uintp(child), NEXT_SIBLING], graph.links[np.uintp(child), PREVIOUS] = sibling, parent
    if sibling != NO_ARC:
        graph.links[np.uintp(sibling), PREVIOUS] = child


@inline_function
def _set_root(graph: MoveGraph, edges: EdgeTable, edge: int, root: int) -> None:
    edges.heaps[np.uintp(edge), ROOT] = root
    edges.lengths[np.uintp(edge)] = np.inf if root == NO_ARC else _get_cost_increase(graph, root)
    if root != NO_ARC:
        graph.links[np.uintp(root), PREVIOUS] = -2 - edge


@inline_function
def _meld_heaps(graph: MoveGraph, first: int, second: int) -> int:
    """Return the root of the union of two heaps. `second` may be NO_ARC."""
    if second == NO_ARC:
        return first
    root = first if _get_cost_increase(graph, first) <= _get_cost_increase(graph, second) else second
    _add_child(graph, root, first + second - root)
    return root


@inline_function
def _remove_arc(graph: MoveGraph, edges: EdgeTable, arc: int) -> None:
    """Replace `arc` in its heap by the union of its children."""
    child = _get_link(graph, arc, FIRST_CHILD)
    pairs = union = np.intp(NO_ARC)  # `pairs` is a stack, linked by NEXT_SIBLING
    while child != NO_ARC:
        sibling = _get_link(graph, child, NEXT_SIBLING)
        following = NO_ARC if sibling == NO_ARC else _get_link(graph, sibling, NEXT_SIBLING)
        pair = _meld_heaps(graph, child, sibling)
        graph.links[np.uintp(pair), NEXT_SIBLING] = pairs
        pairs = pair
        child = following
    while pairs != NO_ARC:
        following = _get_link(graph, pairs, NEXT_SIBLING)
        union = _meld_heaps(graph, pairs, union)
        pairs = following
    previous = _get_link(graph, arc, PREVIOUS)
    if previous < 0:
        _set_root(graph, edges, -2 - previous, union)
        return
    sibling = _get_link(graph, arc, NEXT_SIBLING)
    field = FIRST_CHILD if _get_link(graph, previous, FIRST_CHILD) == arc else NEXT_SIBLING
    graph.links[np.uintp(previous), field] = sibling if union == NO_ARC else union
    if union != NO_ARC:
        graph.links[np.uintp(union), NEXT_SIBLING], graph.links[np.uintp(union), PREVIOUS] = sibling, previous
    if sibling != NO_ARC:
        graph.links[np.uintp(sibling), PREVIOUS] = previous if union == NO_ARC else union


@inline_function
def _find_edge(edges: EdgeTable, cluster: int, target: int) -> Any:
    """Return the edge from `cluster` to `target`, adding it if necessary; or -1 if the cluster's range is full."""
    start = np.uintp(edges.starts[np.uintp(cluster)])
    stop = np.uintp(edges.stops[np.uintp(cluster)])
    position = np.int32(0)
    for offset in range(stop - start):  # without an early exit, which would prevent vectorization
        position = max(position, np.int32(offset + 1) if edges.targets[start + offset] == target else np.int32(0))
    if position:
        return np.intp(start) + position - 1
    if stop == edges.starts[np.uintp(cluster + 1)]:
        return -1
    edges.stops[np.uintp(cluster)] += 1
    edges.targets[stop], edges.lengths[stop] = target, np.inf
    edges.heaps[stop, ROOT], edges.heaps[stop, N_INSERTED], edges.heaps[stop, PIVOT] = NO_ARC, 0, NO_ARC
    return np.intp(stop)


@inline_function
def _insert_arcs(graph: MoveGraph, edges: EdgeTable, own_slot: int, uses_pivots: bool) -> None:
    """Insert the arcs of a row. Those that find no edge wait for the next round.

    A pairing heap orders children only when their parent is removed. While no arc has been removed, most therefore
    become children of a *pivot*, the cheapest of the edge's first few arcs, which is seldom reached.
    """
    cluster = graph.clusters[np.uintp(own_slot)]
    for arc in range(own_slot + 1, own_slot + graph.n_slots):
        target = graph.clusters[np.uintp(arc)]
        increase = _get_cost_increase(graph, arc)
        graph.links[np.uintp(arc), FIRST_CHILD] = graph.links[np.uintp(arc), PREVIOUS] = NO_ARC
        if increase + graph.duals[np.uintp(target)] > edges.max_duals[np.uintp(cluster)]:
            continue
        edge = _find_edge(edges, cluster, target)
        if edge < 0:
            continue
        root = np.intp(edges.heaps[np.uintp(edge), ROOT])
        if uses_pivots:
            edges.heaps[np.uintp(edge), N_INSERTED] += 1
            if edges.heaps[np.uintp(edge), N_INSERTED] == PIVOT_RANK:
                edges.heaps[np.uintp(edge), PIVOT] = root
            pivot = np.intp(edges.heaps[np.uintp(edge), PIVOT])
            root = pivot if pivot != NO_ARC and _get_cost_increase(graph, pivot) <= increase else root
        if edges.lengths[np.uintp(edge)] <= increase:
            _add_child(graph, root, arc)
        else:
            _set_root(graph, edges, edge, _meld_heaps(graph, arc, root))


@inline_function
def swap_with_own_slot(graph: MoveGraph, arc: int) -> None:
    """Make the target of `arc` the cluster of its row, without updating the heaps."""
    own = np.uintp(arc & -graph.n_slots)
    slot = np.uintp(arc)
    graph.clusters[own], graph.clusters[slot] = graph.clusters[slot], graph.clusters[own]
    graph.costs[own], graph.costs[slot] = graph.costs[slot], graph.costs[own]


@inline_function
def move_row(graph: MoveGraph, edges: EdgeTable, edge: int) -> None:
    """Move the row that is cheapest to move along `edge`."""
    arc = np.intp(edges.heaps[np.uintp(edge), ROOT])
    own_slot = arc & -graph.n_slots
    for other in range(own_slot + 1, own_slot + graph.n_slots):
        if _get_link(graph, other, PREVIOUS) != NO_ARC:
            _remove_arc(graph, edges, other)
    swap_with_own_slot(graph, arc)
    _insert_arcs(graph, edges, own_slot, False)


@kernel
def insert_rows(graph: MoveGraph, edges: EdgeTable, start: int, stop: int) -> None:
    """Insert the arcs of rows `start:stop` into `edges`, before any row moves."""
    for row in range(start, stop):
        _insert_arcs(graph, edges, row * graph.n_slots, True)
