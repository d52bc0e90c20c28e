"""The minimum-cost assignment of rows to clusters under size limits, by column generation.

The shortest paths see only a few candidate clusters of each row, and a *round* raises each dual variable by at most a
radius. A row also has a lower bound on its values in all other clusters, and gets new candidates once its own value
exceeds that. A *phase* ends when all quotas are met. The rows' values above their lowest ones then sum to the duality
gap, which bounds the distance from the optimal cost. If it is too large, those rows move, and the next phase begins.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from xpmeans._backends.cpu.transport import candidates, shortest_paths
from xpmeans._backends.cpu.transport.candidates import VALUE_TOLERANCE
from xpmeans._backends.cpu.transport.graph import MoveGraph, allocate_edges, insert_rows
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range

# The first radius, in margins, is this multiple of the largest excess relative to the mean size. A small radius leaves
# most arcs out of the heaps, and a large one needs fewer rounds.
RADIUS_PER_EXCESS = 16
MAX_INITIAL_RADIUS = 4
# Beyond the margin, a large radius lets paths take poor candidates, and the duals overshoot. It then grows only after a
# round that removes less than this fraction of the excess.
MIN_PROGRESS = 1 / 16
RADIUS_GROWTH = 2
MAX_RADIUS = 2.0**1000
# After this many phases that do not halve the gap, the rows get twice the slots. With all clusters as candidates, a
# phase is exact, so the solver terminates.
MAX_STALLED_PHASES = 8
MAX_SINK_CHOICES = 128
ARCS_PER_CALL = 2**17  # Ctrl-C is handled between calls
MARGIN_SAMPLE_ROWS = 256


class CandidateSearch(Protocol):
    """The source of the costs. All arrays are NumPy arrays."""

    def __call__(
        self,
        rows: Array | None,
        clusters: Array | None,
        duals: Array,
        count: int,
        store_batch: Callable[[Array, Array, Array], None],
        /,
    ) -> None:
        """Find for each of `rows` the `count` of `clusters` with the lowest costs plus their non-negative `duals`.

        None selects all rows or clusters. `store_batch(rows, costs, indices)` receives the results, in any order and
        possibly concurrently: (n_batch_rows,) int32, and (n_batch_rows, count) float64 and int32.
        """


class TransportSolver:
    """Solves a sequence of problems with the same rows and limits, each starting from `duals`, (n_clusters + 1,)."""

    def __init__(self, n_rows: int, n_clusters: int, n_slots: int, limits: tuple[int, int]) -> None:
        """`n_slots` is a power of two, and `limits` are the minimum and the maximum size."""
        self.duals = np.zeros(n_clusters + 1)
        self._n_rows = n_rows
        self._n_clusters = n_clusters
        self._bounds = np.empty(n_rows)
        self._initial_slots = n_slots
        self._allocate_graph(n_slots)
        # Limits that the other clusters' limits imply keep the slack node idle if all sizes are equal.
        min_size = max(limits[0], n_rows - (n_clusters - 1) * limits[1])
        max_size = min(limits[1], n_rows - (n_clusters - 1) * limits[0])
        arrays = np.empty(n_clusters, np.intp), np.empty(n_clusters + 1, np.intp)
        self._quotas = shortest_paths.Quotas(min_size, max_size, *arrays)
        self._search = shortest_paths.allocate_search(n_clusters)

    @property
    def labels(self) -> Array:
        """A view (n_rows,) of each row's cluster."""
        return self._graph.clusters[:: self._graph.n_slots]

    def assign_rows(self, find_candidates: CandidateSearch) -> int:
        """Assign every row to its best cluster under `duals`, and return the number of rows that exceed the quotas."""
        self.duals -= self.duals.min()
        if self._graph.n_slots != self._initial_slots:
            self._allocate_graph(self._initial_slots)
        self._update_candidates(find_candidates, None)
        self._reset_quotas()
        return self._count_excess()

    def balance_clusters(self, find_candidates: CandidateSearch, max_gap: float) -> float:
        """After `assign_rows`, meet the limits within the fraction `max_gap` of the lowest cost. Return the cost."""
        radius = margin = 0.0
        if self._count_excess():
            margin = self._estimate_margin()
            relative_excess = max(1, np.abs(self._quotas.excess[:-1]).max() * self._n_clusters) / self._n_rows
            radius = margin * min(MAX_INITIAL_RADIUS, RADIUS_PER_EXCESS * relative_excess)
        initial_duals = self.duals.copy()
        is_conservative = False
        target_gap = np.inf
        n_stalled_phases = 0
        while True:
            self._meet_quotas(find_candidates, radius, margin, is_conservative=is_conservative)
            cost, gap, max_row_gap = candidates.measure_gap(self._graph, False)
            if min(gap, cost) <= max_gap * cost or max_row_gap <= 16 * VALUE_TOLERANCE * self.duals.max():
                return cost
            if gap > cost and not is_conservative:  # the duals have overshot, and are worse than the initial ones
                is_conservative = True
                self.duals[:] = initial_duals
                self._restart(find_candidates, self._graph.n_slots)
                continue
            n_stalled_phases += 1
            if gap < target_gap:
                target_gap = gap / 2
                n_stalled_phases = 0
            if n_stalled_phases == MAX_STALLED_PHASES and self._graph.n_slots < self._n_clusters:
                self._restart(find_candidates, 2 * self._graph.n_slots)
                n_stalled_phases = 0
            candidates.measure_gap(self._graph, True)
            self._reset_quotas()
            margin = margin or max_row_gap
            radius = min(2 * max_row_gap, MAX_INITIAL_RADIUS * margin)

    def _allocate_graph(self, n_slots: int) -> None:
        n_arcs = self._n_rows * n_slots
        links = np.empty((n_arcs, 3), np.int32 if n_arcs < 2**30 else np.int64)
        self._graph = MoveGraph(n_slots, np.zeros(n_arcs, np.int32), np.empty(n_arcs), links, self.duals)

    def _restart(self, find_candidates: CandidateSearch, n_slots: int) -> None:
        """Give every row `n_slots` slots, and assign it to its best cluster."""
        self._allocate_graph(n_slots)
        self._update_candidates(find_candidates, None)
        self._reset_quotas()

    def _estimate_margin(self) -> float:
        """Return the *margin*: a typical positive difference between the two lowest values of a row."""
        sample = slice(0, self._n_rows, 1 + self._n_rows // MARGIN_SAMPLE_ROWS), slice(0, 2)
        costs, clusters = (
            array.reshape(self._n_rows, -1)[sample] for array in (self._graph.costs, self._graph.clusters)
        )
        values = costs + self.duals[clusters]
        scales = next((np.sort(x[x > 0]) for x in (values[:, 1] - values[:, 0], values) if x.max() > 0), [1.0])
        return max(scales[len(scales) // 2], 2.0**-30 * self.duals.max())

    # Quotas

    def _count_excess(self) -> int:
        """Return the number of augmenting paths that the quotas require."""
        return int(np.abs(self._quotas.excess).sum()) // 2

    def _reset_quotas(self) -> None:
        """Set the quotas that the duals allow, as near to the sizes as possible."""
        min_size, max_size, quotas, excess = self._quotas
        cluster_duals = self.duals[:-1]
        slack_dual = self.duals[-1]
        cluster_duals[np.abs(cluster_duals - slack_dual) <= VALUE_TOLERANCE * abs(slack_dual)] = slack_dual
        sizes = np.bincount(self.labels, minlength=self._n_clusters)
        np.minimum(np.maximum(sizes, min_size), max_size, out=quotas)
        quotas[cluster_duals > slack_dual] = max_size
        quotas[cluster_duals < slack_dual] = min_size
        excess[:-1] = sizes - quotas
        excess[-1] = quotas.sum() - self._n_rows

    def _meet_quotas(
        self, find_candidates: CandidateSearch, radius: float, margin: float, *, is_conservative: bool
    ) -> None:
        """Run the rounds of one phase. No row is stale afterward.

        If `is_conservative`, the radius grows only where no path exists, and only the best sinks become candidates.
        """
        n_excess = self._count_excess()
        n_sink_searches = 0
        while n_excess:
            self._run_round(radius)
            self._update_stale_rows(find_candidates)
            previous_excess = n_excess
            n_excess = self._count_excess()
            has_all_candidates = self._graph.n_slots >= self._n_clusters
            if n_excess == previous_excess and radius >= MAX_INITIAL_RADIUS * margin and not has_all_candidates:
                # Identical rows have the same best sink, and would fill only one cluster in each round.
                self._add_sink_candidates(find_candidates, min(2 ** max(0, n_sink_searches - 2), MAX_SINK_CHOICES))
                n_sink_searches += not is_conservative
            if radius < margin or has_all_candidates:
                radius = min(4 * radius, MAX_RADIUS)
            elif previous_excess - n_excess < (1 if is_conservative else MIN_PROGRESS * previous_excess):
                radius = min(RADIUS_GROWTH * radius, MAX_RADIUS)

    def _run_round(self, radius: float) -> None:
        """Move rows among their candidates, raising each dual by at most `radius`."""
        graph = self._graph
        initial_duals = self.duals.copy()
        edges = allocate_edges(graph, self._quotas.sizes + self._quotas.excess[:-1], radius)
        for chunk in split_range(self._n_rows, ARCS_PER_CALL // graph.n_slots):
            insert_rows(graph, edges, chunk.start, chunk.stop)
        while not shortest_paths.augment_paths(graph, edges, self._quotas, self._search):
            pass
        # A raise that all clusters share changes no preference, and would only make the bounds stale.
        self.duals -= (self.duals - initial_duals)[:-1].min()

    # Candidates

    def _update_candidates(self, find_candidates: CandidateSearch, rows: Array | None) -> None:
        """Give new candidates to `rows`, which keep their clusters; or to all rows, which then join the best one."""

        def store_batch(batch_rows: Array, costs: Array, clusters: Array) -> None:
            candidates.store_candidates(self._graph, self._bounds, batch_rows, costs, clusters, rows is not None)

        duals = self.duals[:-1]
        find_candidates(rows, None, duals - duals.min(), min(self._graph.n_slots, self._n_clusters), store_batch)

    def _update_stale_rows(self, find_candidates: CandidateSearch) -> None:
        """Give new candidates to the rows whose values exceed their bounds."""
        stale_rows = np.empty(self._n_rows, np.int32)
        if n_stale := candidates.find_stale_rows(self._graph, self._bounds, stale_rows):
            self._update_candidates(find_candidates, stale_rows[:n_stale])

    def _add_sink_candidates(self, find_candidates: CandidateSearch, n_choices: int) -> None:
        """Give each row one of its best `n_choices` clusters with a deficit, so that an augmenting path exists."""
        quotas = self._quotas
        sinks = np.flatnonzero((quotas.excess[:-1] < 0) | ((quotas.excess[-1] < 0) & (quotas.sizes < quotas.max_size)))
        n_choices = min(n_choices, len(sinks))

        def store_batch(rows: Array, costs: Array, indices: Array) -> None:
            choices = np.arange(len(rows)), rows % n_choices
            candidates.replace_worst_candidates(
                self._graph, self._bounds, rows, costs[choices], sinks[indices[choices]]
            )

        find_candidates(None, sinks, self.duals[sinks] - self.duals[sinks].min(), n_choices, store_batch)
