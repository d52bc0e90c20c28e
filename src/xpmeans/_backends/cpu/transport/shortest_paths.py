"""Successive shortest paths (Dijkstra's algorithm) from the clusters above their quotas to those below them.

Node `n_clusters` is a slack node, through which a cluster's quota rises or falls within the size limits. A cluster's
dual variable is above that of the slack node only at the maximum quota, and below it only at the minimum. Raising the
duals by the distances keeps every row in its best candidate cluster, so the assignment is optimal among the candidates
once all quotas are met.
"""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._backends.cpu.transport.graph import EdgeTable, MoveGraph, move_row

ROUNDING_TOLERANCE = 2.0**-46  # on a reduced cost of zero, relative to its terms
MAX_WORK_PER_CALL = 2**21  # in scanned arcs; Ctrl-C is handled between calls
MOVE_WORK = 32
MIN_LOCAL_SEARCH_NODES = 4
NO_NODE = NO_EDGE = -1
UNREACHED, SETTLED = -1, -2  # queue positions
PARENT, PARENT_EDGE, QUEUE_POSITION, QUEUED_NODE, REACHED_NODE, SETTLED_NODE = range(6)
QUEUE_LENGTH, N_REACHED, N_SETTLED, WORK, NEXT_SOURCE, SEARCH_LIMIT = range(6)


class Quotas(NamedTuple):
    """The target sizes of the clusters.

    sizes : (n_clusters,) intp, between `min_size` and `max_size`.
    excess : (n_clusters + 1,) intp, the rows above the quota; for the slack node, the sum of the quotas minus n_rows.
    """

    min_size: int
    max_size: int
    sizes: Any
    excess: Any


class PathSearch(NamedTuple):
    """The scratch of Dijkstra's algorithm.

    distances : (n_clusters + 1,) float64, infinite between searches.
    nodes : (6, n_clusters + 1) intp. The first three rows are indexed by node, and the others are lists of nodes: the
        binary heap, the nodes with a finite distance, and those with a final one.
    counters : (6,) intp.
    """

    distances: Any
    nodes: Any
    counters: Any


def allocate_search(n_clusters: int) -> PathSearch:
    """Allocate a `PathSearch`."""
    nodes = np.full((6, n_clusters + 1), UNREACHED)
    return PathSearch(np.full(n_clusters + 1, np.inf), nodes, np.zeros(6, np.intp))


@inline_function
def _place_in_queue(search: PathSearch, node: int, position: int) -> None:
    """Insert `node` at the vacant `position` of the binary heap, or above it as its distance requires."""
    while position:
        above = search.nodes[QUEUED_NODE, np.uintp((position - 1) >> 1)]
        if search.distances[np.uintp(above)] <= search.distances[np.uintp(node)]:
            break
        search.nodes[QUEUED_NODE, np.uintp(position)], search.nodes[QUEUE_POSITION, np.uintp(above)] = above, position
        position = (position - 1) >> 1
    search.nodes[QUEUED_NODE, np.uintp(position)], search.nodes[QUEUE_POSITION, np.uintp(node)] = node, position


@inline_function
def _relax_node(search: PathSearch, node: int, distance: float, parent: int, edge: int) -> None:
    """Record a path to `node` if it is the shortest so far."""
    index = np.uintp(node)
    if distance < search.distances[index]:
        search.distances[index] = distance
        search.nodes[PARENT, index], search.nodes[PARENT_EDGE, index] = parent, edge
        position = search.nodes[QUEUE_POSITION, index]
        if position == UNREACHED:
            position = search.counters[QUEUE_LENGTH]
            search.nodes[REACHED_NODE, np.uintp(search.counters[N_REACHED])] = node
            search.counters[QUEUE_LENGTH] += 1
            search.counters[N_REACHED] += 1
        _place_in_queue(search, node, position)


@inline_function
def _settle_nearest_node(search: PathSearch) -> int:
    """Remove the first node of the queue, and return it."""
    queue = search.nodes[QUEUED_NODE]
    nearest = queue[0]
    search.counters[QUEUE_LENGTH] = length = search.counters[QUEUE_LENGTH] - 1
    position = 0
    while 2 * position + 1 < length:
        child = 2 * position + 1
        right = min(child + 1, length - 1)
        if search.distances[np.uintp(queue[np.uintp(right)])] < search.distances[np.uintp(queue[np.uintp(child)])]:
            child = right
        queue[np.uintp(position)] = node = queue[np.uintp(child)]
        search.nodes[QUEUE_POSITION, np.uintp(node)] = position
        position = child
    _place_in_queue(search, queue[np.uintp(length)], position)
    search.nodes[QUEUE_POSITION, np.uintp(nearest)] = SETTLED
    search.nodes[SETTLED_NODE, np.uintp(search.counters[N_SETTLED])] = nearest
    search.counters[N_SETTLED] += 1
    return nearest


@inline_function
def _scan_node(
    graph: MoveGraph,
    edges: EdgeTable,
    quotas: Quotas,
    search: PathSearch,
    node: int,
    max_distance: float,
    is_local: bool,
) -> float:
    """Relax the edges from `node` that end within `max_distance`. Negative reduced costs count as zero.

    Return `max_distance`, which a local search lowers to the distance of any deficit that it reaches.
    """
    slack_node = len(quotas.sizes)
    distance = search.distances[np.uintp(node)]
    dual = graph.duals[np.uintp(node)]
    if node == slack_node:
        for cluster in range(slack_node):
            if quotas.sizes[cluster] > quotas.min_size:
                _relax_node(search, cluster, distance + max(0.0, graph.duals[cluster] - dual), node, NO_EDGE)
        search.counters[WORK] += slack_node
        return max_distance
    if quotas.sizes[np.uintp(node)] < quotas.max_size:
        _relax_node(search, slack_node, distance + max(0.0, graph.duals[slack_node] - dual), node, NO_EDGE)
    start = np.uintp(edges.starts[np.uintp(node)])
    stop = np.uintp(edges.stops[np.uintp(node)])
    for edge in range(start, stop):
        target = np.uintp(edges.targets[edge])
        target_distance = distance + max(0.0, edges.lengths[edge] + graph.duals[target] - dual)
        if (target_distance <= max_distance) & (target_distance < search.distances[target]):
            _relax_node(search, np.intp(target), target_distance, node, np.intp(edge))
            max_distance = target_distance if is_local and quotas.excess[target] < 0 else max_distance
    search.counters[WORK] += np.intp(stop - start) + 1
    return max_distance


@inline_function
def _can_augment(
    graph: MoveGraph, edges: EdgeTable, quotas: Quotas, search: PathSearch, sink: int, max_raise: float
) -> bool:
    """Return whether the path to `sink` starts at an excess, and all its edges still have a reduced cost of zero."""
    slack_node = len(quotas.sizes)
    node = sink
    while search.nodes[PARENT, node] != NO_NODE:
        parent = search.nodes[PARENT, node]
        edge = search.nodes[PARENT_EDGE, node]
        if node == slack_node:
            is_open = quotas.sizes[parent] < quotas.max_size
        elif parent == slack_node:
            is_open = quotas.sizes[node] > quotas.min_size
        else:
            length = edges.lengths[edge]
            rounding = ROUNDING_TOLERANCE * (abs(length) + graph.duals[parent] + max_raise)
            is_open = length < np.inf and length + graph.duals[node] - graph.duals[parent] <= rounding
        if not is_open:
            return False
        search.counters[WORK] += 1
        node = parent
    return quotas.excess[node] > 0


@inline_function
def _augment_path(graph: MoveGraph, edges: EdgeTable, quotas: Quotas, search: PathSearch, sink: int) -> None:
    """Send one unit along the path to `sink`. Rows that tie keep the path open for further units."""
    slack_node = len(quotas.sizes)
    node = sink
    while search.nodes[PARENT, node] != NO_NODE:
        parent = search.nodes[PARENT, node]
        if node == slack_node:
            quotas.sizes[parent] += 1
        elif parent == slack_node:
            quotas.sizes[node] -= 1
        else:
            move_row(graph, edges, search.nodes[PARENT_EDGE, node])
            search.counters[WORK] += MOVE_WORK
        node = parent
    quotas.excess[node] -= 1
    quotas.excess[sink] += 1


@inline_function
def _run_search(
    graph: MoveGraph, edges: EdgeTable, quotas: Quotas, search: PathSearch, n_sinks: int, is_local: bool
) -> bool:
    """Search from the queued sources for up to `n_sinks` nodes with a deficit, and augment. Return False if none.

    The slack node absorbs a local search even without a deficit, as it is adjacent to nearly every cluster.
    """
    slack_node = len(quotas.sizes)
    counters = search.counters
    max_distance = np.inf
    sink_distance = -1.0
    last_sink = NO_NODE
    while counters[QUEUE_LENGTH] and n_sinks and not (is_local and counters[N_SETTLED] > counters[SEARCH_LIMIT]):
        node = _settle_nearest_node(search)
        distance = search.distances[node]
        if distance > max_distance:
            break
        max_distance = min(max_distance, distance + max(0.0, edges.max_duals[node] - graph.duals[node]))
        if quotas.excess[node] < 0 or (is_local and node == slack_node):
            sink_distance = distance
            last_sink = node
            n_sinks -= 1
        if n_sinks:
            max_distance = _scan_node(graph, edges, quotas, search, node, max_distance, is_local)
    settled_nodes = search.nodes[SETTLED_NODE, : counters[N_SETTLED]]
    for node in settled_nodes:
        graph.duals[node] += max(0.0, sink_distance - search.distances[node])
    max_work = counters[WORK] + MAX_WORK_PER_CALL
    for node in settled_nodes:
        is_absorbing = is_local and node == slack_node
        while (
            (quotas.excess[node] < 0 or is_absorbing)
            and search.distances[node] <= sink_distance
            and counters[WORK] < max_work
            and _can_augment(graph, edges, quotas, search, node, sink_distance)
        ):
            _augment_path(graph, edges, quotas, search, node)
    for node in search.nodes[REACHED_NODE, : counters[N_REACHED]]:
        search.distances[node], search.nodes[QUEUE_POSITION, node] = np.inf, UNREACHED
    counters[QUEUE_LENGTH] = counters[N_REACHED] = counters[N_SETTLED] = 0
    return last_sink != NO_NODE


@kernel
def augment_paths(graph: MoveGraph, edges: EdgeTable, quotas: Quotas, search: PathSearch) -> bool:
    """Move rows until all quotas are met, or `edges` has no further path. Return False to be called again.

    Short searches from each cluster with an excess alternate with one search from all of them to all deficits.
    """
    slack_node = len(quotas.sizes)
    counters = search.counters
    counters[WORK] = 0
    while counters[WORK] < MAX_WORK_PER_CALL:
        source = counters[NEXT_SOURCE]
        is_local = source < slack_node
        n_sinks = 1
        if is_local and quotas.excess[source] <= 0:
            counters[NEXT_SOURCE] += 1
            continue
        if is_local:
            _relax_node(search, source, 0.0, NO_NODE, NO_EDGE)
        else:
            n_sinks = 0
            for node in range(slack_node + 1):
                n_sinks += quotas.excess[node] < 0
                if quotas.excess[node] > 0:
                    _relax_node(search, node, 0.0, NO_NODE, NO_EDGE)
            counters[NEXT_SOURCE] = 0
            counters[WORK] += slack_node
            if not n_sinks:
                return True
            # Together, the local searches that fail take about as long as the global one.
            counters[SEARCH_LIMIT] = max(MIN_LOCAL_SEARCH_NODES, slack_node // counters[QUEUE_LENGTH])
        if not _run_search(graph, edges, quotas, search, n_sinks, is_local):
            if not is_local:
                return True
            counters[NEXT_SOURCE] += 1
    return False
