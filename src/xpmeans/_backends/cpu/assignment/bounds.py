"""Updating the distance bounds of Hamerly's, Elkan's and Yinyang k-means after the centers move."""

import numpy as np
from numba import types

from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.low_precision import compute_lower_bound, compute_upper_bound
from xpmeans._backends.cpu.rows import NO_BOUNDS, DenseRows, compute_exact_sq_dist
from xpmeans._backends.cpu.simd import Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._backends.scaling import ROUND_DOWN, ROUND_UP
from xpmeans._backends.types import CenterShift
from xpmeans._utils.array_api import Array

NO_SHIFT = CenterShift(NO_BOUNDS, NO_BOUNDS, NO_BOUNDS)


@simd_intrinsic()
def _update_lower_bounds(
    code: CodeGenerator, lower: Buffer, group: Value, group_shift: Value, first: Value, n_rows: Value, min_lower: Buffer
) -> None:
    """Subtract `group_shift` from one group's lower bounds on `n_rows` rows, and update their minimum `min_lower`."""

    def update(slot: Value, lanes: int | None) -> None:
        bound = (lower.load(group, first + slot, lanes=lanes) - group_shift) * float(ROUND_DOWN)
        lower.store(bound, group, first + slot)
        min_lower.store(min_lower.load(slot, lanes=lanes).min(bound), slot)

    code.vector_loop(n_rows, (32,), update)


@simd_intrinsic(types.intp)
def _update_upper_bounds(
    code: CodeGenerator,
    labels: Buffer,
    upper: Buffer,
    min_lower: Buffer,
    center_shift: CenterShift,
    first: Value,
    n_rows: Value,
    active_rows: Buffer,
    offset: Value,
    n_active: Value,
) -> Value:
    """Increase the upper bounds of `n_rows` rows, append the unpruned rows to `active_rows`, and return its length."""
    count = Variable(n_active)

    def update(slot: Value, lanes: int | None) -> None:
        label = labels.load(first + slot, lanes=lanes)
        upper_bound = (upper.load(first + slot, lanes=lanes) + center_shift.per_center.gather(label)) * float(ROUND_UP)
        upper.store(upper_bound, first + slot)
        threshold = min_lower.load(slot, lanes=lanes).max(center_shift.half_center_distances.gather(label))
        active_rows.append_indices(count, offset + slot, threshold <= upper_bound)

    code.vector_loop(n_rows, (8,), update)
    return count.value


@kernel
def update_bounds(
    start: int,
    stop: int,
    labels: Array,
    upper: Array,
    lower: Array,
    center_shift: CenterShift,
    min_lower: Array,
    active_rows: Array,
) -> int:
    """Loosen the bounds of rows `start:stop` by `center_shift`. Return the number of rows that cannot be pruned.

    labels : (n_samples,) int32.
    upper : (n_samples,) float32, updated in place.
    lower : (n_groups, n_samples) float32, updated in place.
    min_lower : float32 scratch of any length.
    active_rows : (stop - start + 8,) int32, output: the unpruned rows, relative to `start`.
    """
    count = 0
    for first in range(start, stop, len(min_lower)):
        n_rows = min(len(min_lower), stop - first)
        for slot in range(n_rows):
            min_lower[slot] = np.inf
        for group in range(len(lower)):
            _update_lower_bounds(lower, group, center_shift.per_group[group], first, n_rows, min_lower)
        count = _update_upper_bounds(
            labels, upper, min_lower, center_shift, first, n_rows, active_rows, first - start, count
        )
    return count


@kernel
def estimate_active_fractions(
    start: int,
    count: int,
    row_indices: Array,
    row_step: int,
    group_step: int,
    labels: Array,
    upper: Array,
    lower: Array,
    shift: CenterShift,
) -> tuple[float, float]:
    """Return the fractions of the rows, and of their lower bounds, that `update_bounds` with `shift` would not prune.

    It samples every `row_step`-th of `count` rows, and every `group_step`-th group.

    row_indices : (count,) int32, relative to `start`; or empty for consecutive rows from `start`.
    shift : may be `NO_SHIFT`, for bounds that are up to date.
    """
    has_shift = len(shift.per_group) > 0
    n_rows = n_active_rows = n_bounds = n_active_bounds = 0
    for i in range(0, count, row_step):
        row = start + (row_indices[i] if len(row_indices) else i)
        threshold = np.float32(np.inf)
        for group in range(0, len(lower), group_step):
            bound = lower[group, row] - (shift.per_group[group] if has_shift else np.float32(0))
            threshold = min(threshold, bound)
            # The grouped kernel first tightens the upper bound, which brings it back to about its previous value.
            n_active_bounds += bound <= upper[row]
            n_bounds += 1
        upper_bound = upper[row]
        if has_shift:
            threshold = max(threshold, shift.half_center_distances[labels[row]])
            upper_bound += shift.per_center[labels[row]]
        n_active_rows += threshold <= upper_bound
        n_rows += 1
    return n_active_rows / n_rows, n_active_bounds / n_bounds


@kernel
def compute_half_center_distances(centers: DenseRows, start: int, stop: int, sq_bound_scale: float, out: Array) -> None:
    """Compute, for centers `start:stop`, a lower bound on half the distance to the nearest other center.

    centers : `DenseRows` of shape (n_clusters, n_features), float64 in scaled units.
    out : (n_clusters,) float32, output in bound units.
    """
    for center in range(start, stop):
        min_sq_dist = np.inf
        for other in range(len(out)):
            if other != center:
                min_sq_dist = min(min_sq_dist, compute_exact_sq_dist(centers, center, centers.X, other))
        out[center] = compute_lower_bound(min_sq_dist * sq_bound_scale) / 2


@kernel
def compute_center_shifts(
    centers: Array,
    previous_centers: Array,
    members: Array,
    start: int,
    stop: int,
    sq_bound_scale: float,
    per_center: Array,
    per_group: Array,
) -> None:
    """Fill the first two arrays of a `CenterShift` for groups `start:stop`. Only an unmoved center has a zero shift.

    centers, previous_centers : (n_clusters, n_features) float64, in scaled units.
    members : (n_groups, group_size) int32, as in `CenterGroups`.
    """
    rows = DenseRows(centers, 1.0, None, None)
    for group in range(start, stop):
        max_shift = np.float32(0)
        for member in range(members.shape[1]):
            center = members[group, member]
            if center < len(centers):
                sq_shift = compute_exact_sq_dist(rows, center, previous_centers, center)
                per_center[center] = compute_upper_bound(sq_shift * sq_bound_scale) if sq_shift else np.float32(0)
                max_shift = max(max_shift, per_center[center])
        per_group[group] = max_shift
