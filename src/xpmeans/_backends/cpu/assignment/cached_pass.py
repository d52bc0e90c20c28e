"""The centers of one pass over int16 rows, and the estimates that choose between a full and a pruned pass.

Work is counted in int16 multiply-adds of `cached_argmin`. The constants were fitted on AVX-512 and AVX2.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from xpmeans._backends.cpu.assignment import bounds, int16_packing
from xpmeans._backends.cpu.assignment.cascade import CascadeCenters, LazyValue
from xpmeans._backends.cpu.assignment.grouped_argmin import GroupedCenters
from xpmeans._backends.cpu.assignment.projection_selector import OVERHEAD_WEIGHT
from xpmeans._backends.cpu.assignment.quantized_bounds import Int16Centers, create_quantization_error
from xpmeans._backends.cpu.compiler import LANES
from xpmeans._backends.cpu.rows import NO_ROW_INDICES
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._backends.types import Assignment, CenterGroups, CenterShift
from xpmeans._utils.array_api import Array

N_SAMPLED_ROWS = 128
BOUND_UPDATE_WORK = 150  # per row
MAX_CENTER_VALUES = 2**20  # `cached_argmin` reads all centers for each tile of rows, so they must stay in cache


class PruningCosts(NamedTuple):
    """The time that a row takes in a pruned pass, as fractions of its time in a full pass."""

    per_row: float  # to update its bounds
    per_active_row: float
    per_active_group: float = 0.0


class Int16PassCenters:
    """Centers for `cached_argmin` and `grouped_argmin`. The first chunk that needs a lazy layout builds it.

    `buffers`, `transform` and `max_scale` are those of `int16_packing.pack_groups`. `cascade` labels the rows that
    int16 cannot resolve. `encoded` is a result of `ProjectionSelector.encode_centers`, in case the bounds of `groups`
    prune too little.
    """

    def __init__(
        self,
        centers: Array,
        groups: CenterGroups | None,
        buffers: int16_packing.Int16Buffers,
        transform: ApproxTransform,
        max_scale: float,
        pack_cascade: Callable[[], CascadeCenters],
        encode: Callable[[], Any],
    ) -> None:
        self.centers = centers
        self.groups = groups
        self.buffers = buffers
        error = create_quantization_error(centers.shape[1], transform, max_scale)
        self.quantized = Int16Centers(centers, buffers.quantized.words, buffers.terms, error, transform.sq_bound_scale)
        self.grouped: Any = groups and GroupedCenters(*self.quantized, buffers.tiles, buffers.tile_terms, *groups)
        self.cascade = LazyValue(pack_cascade)
        self.encoded = LazyValue(encode)


def supports_full_pass(n_clusters: int, n_features: int) -> bool:
    """Return whether `cached_argmin` suits this CPU and these centers."""
    return LANES >= 8 and n_clusters * n_features <= MAX_CENTER_VALUES


def count_max_pairs_per_row(n_clusters: int, n_features: int) -> float:
    """Return the mean number of exact distances per row above which a float32 pass is faster."""
    return min(3.0, (n_clusters + 32) * n_features / (64 * (n_features + 64)))


def estimate_pruning_costs(packed: Int16PassCenters) -> PruningCosts:
    """Compare a pruned pass with `cached_argmin` on all rows."""
    n_clusters, n_features = packed.centers.shape
    full_work = (n_clusters + 12) * (n_features + 10)
    overhead = OVERHEAD_WEIGHT / full_work  # of one unit of work other than products
    if packed.groups is None:
        return PruningCosts(BOUND_UPDATE_WORK * overhead, 1 + (400 + 8 * n_features) * overhead)
    n_groups, group_size = packed.groups.members.shape
    return PruningCosts(
        (BOUND_UPDATE_WORK + 60 * n_groups) * overhead,
        20 * (n_features + 40) * overhead,
        1.3 * (group_size + 2) * (n_features + 50) / full_work,
    )


def estimate_pruned_time(costs: PruningCosts, state: Assignment, shift: CenterShift) -> float:
    """Return the time of a pruned pass as a fraction of that of a full one, from a sample of the rows' bounds."""
    step = max(32, len(state.labels) // N_SAMPLED_ROWS) | 1  # an odd step rarely matches a period of the rows
    row_fraction, bound_fraction = bounds.estimate_active_fractions(
        0, len(state.labels), NO_ROW_INDICES, step, 1, state.labels, state.upper_bounds, state.lower_bounds, shift
    )
    n_active_groups = bound_fraction * len(shift.per_group)
    return costs.per_row + costs.per_active_row * row_fraction + costs.per_active_group * n_active_groups
