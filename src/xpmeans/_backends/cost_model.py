"""What a backend's operations cost, for the choices between algorithms that give equally valid results."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from xpmeans._backends.row_source import RowSource
from xpmeans._utils.row_batches import is_large_matrix

type AutoAlgorithm = Literal["lloyd", "hamerly", "yinyang"]


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """The defaults describe the Array API backend. Costs depend on shapes only, so that seeded fits are repeatable."""

    n_samples: int
    n_features: int
    values_per_row: int
    is_sparse: bool
    memory_for_bounds: int  # the bytes that assigners may use for bounds; 0 selects one lower bound per row
    skips_groups: bool = False  # whether assigning a row is cheaper when the bounds prune some center groups
    can_cache_rows: bool = False  # whether passes can read a smaller copy of the rows
    negligible_work: int = 2**25  # the n_samples * n_centers * n_features that takes as long as setting up a fit
    relative_swap_cost: float = 64  # the time of `run_swap_trials`, relative to the CPU kernel's
    # The n_samples / n_clusters from which a pass over the rows costs more than the distances between centers.
    min_rows_per_center_for_half_distances: float = 256
    min_large_cluster_count: float = math.inf  # see `has_large_centers`
    min_in_place_cluster_count: float = math.inf  # see `updates_stats_in_place`

    @classmethod
    def from_rows(cls, rows: RowSource, **costs: Any) -> Self:
        """Describe `rows`. By default, bounds get half of `working_memory`, and the backend the other half."""
        costs.setdefault("memory_for_bounds", rows.working_memory // 2)
        return cls(
            n_samples=rows.n_samples,
            n_features=rows.n_features,
            values_per_row=rows.values_per_row,
            is_sparse=rows.is_sparse,
            **costs,
        )

    def is_dominated_by_centers(self, n_centers: int) -> bool:
        """Return whether the rows are so sparse that `n_centers` dense centers dominate an iteration's time."""
        return self.is_sparse and 2 * n_centers * self.n_features > self.n_samples * self.values_per_row

    def has_large_centers(self, n_clusters: int) -> bool:
        """Return whether the centers are so large that the backend avoids copies of them and of their statistics.

        It then has no `IterationRunner`, and updates the statistics in place.
        """
        return n_clusters >= self.min_large_cluster_count and is_large_matrix((n_clusters, self.n_features))

    def has_faster_cached_pass(self, n_clusters: int) -> bool:
        """Return whether a pass against all centers is faster on the cached rows, once they exist."""
        # Many centers amortize converting long rows to int8, or projecting them.
        max_cluster_count = 256 if self.n_features >= 64 else 4096
        is_small = n_clusters <= max_cluster_count and n_clusters * self.n_features <= 2**20
        return self.can_cache_rows and self.n_features >= 6 and is_small

    def should_cache_rows(self, n_clusters: int, n_passes: int) -> bool:
        """Return whether about `n_passes` passes save more time than caching the rows takes."""
        total_work = self.n_samples * (n_clusters + 16) * self.n_features
        return n_passes > 4 and total_work >= 2**23 and self.has_faster_cached_pass(n_clusters)

    def updates_stats_in_place(self, n_clusters: int) -> bool:
        """Return whether `accumulate_reassigned_rows` needs no partial sums, and takes -1 for a row in no cluster."""
        return n_clusters >= self.min_in_place_cluster_count or self.has_large_centers(n_clusters)

    def choose_algorithm(self, n_clusters: int, n_iterations: int) -> AutoAlgorithm:
        """Return the fastest algorithm for about `n_iterations` iterations. The thresholds were measured on the CPU."""
        # A stored sparse value costs more than a dense one, since its column index must be read too.
        work_per_row = n_clusters * (min(self.n_features, 2 * self.values_per_row) + 4)
        total_work = self.n_samples * work_per_row
        has_cheap_rows = work_per_row < 128 and self.values_per_row < 16  # cheap both to compute on and to load
        if n_iterations <= 4 or has_cheap_rows or total_work < 2**22 or self.is_dominated_by_centers(n_clusters):
            return "lloyd"
        has_many_distances = n_clusters >= 24 and work_per_row >= 2560 and total_work >= 2**25
        has_long_rows = self.can_cache_rows and n_clusters >= 16 and self.n_features >= 192 and total_work >= 2**25
        group_bounds_fit = self.memory_for_bounds >= 4 * 4 * self.n_samples
        return (
            "yinyang" if self.skips_groups and (has_many_distances or has_long_rows) and group_bounds_fit else "hamerly"
        )
