"""The kernel that computes centers from cluster statistics, and decides whether queued iterations continue."""

import triton
import triton.language as tl

from xpmeans._backends.cuda.cluster_stats import COUNT, FIRST_SUM, SQ_MAGNITUDE, SQ_SUM, WEIGHT, WEIGHT_MAGNITUDE
from xpmeans._backends.cuda.common import HALTED, is_last_program

# The columns of `history`: the scalars of a `CenterUpdate`, then the number of reassigned rows.
STALE_COUNT, EMPTY_COUNT, INERTIA, UPDATED_INERTIA, SQ_SHIFT, N_REASSIGNED = (tl.constexpr(index) for index in range(6))
RECORD_SIZE = tl.constexpr(8)
# The first row of `history` counts the records after it, and the rows reassigned since the last one. Its INERTIA
# column holds the inertia of the iteration before the first record.
PENDING_REASSIGNED = tl.constexpr(0)
RECORD_COUNT = tl.constexpr(1)


@triton.jit
def update_centers(
    n_clusters: tl.tensor,
    stats: tl.tensor,
    shift_points: tl.tensor,
    old_centers: tl.tensor,
    max_cancellation_ratio: tl.tensor,
    threshold: tl.tensor,
    momentum: tl.tensor,
    previous: tl.tensor,
    previous_means: tl.tensor,
    centers: tl.tensor,
    stale_mask: tl.tensor,
    partial_records: tl.tensor,
    history: tl.tensor,
    status: tl.tensor,
    D: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Copy `old_centers` to `previous`, write the means to `centers`, and append a record to `history`.

    Sets HALTED if a cluster is stale or empty, or if the squared shift is at most `threshold`. A negative `threshold`
    disables halting.

    With a positive `momentum`, it also copies `centers` to `previous_means` before overwriting them, replaces
    `old_centers` with the result of `momentum.extrapolate_centers`, and sets HALTED if the inertia rose.

    stats : (n_clusters, FIRST_SUM + D) float64.
    shift_points, old_centers, previous, previous_means, centers : (n_clusters, D) float64. Without momentum,
        `centers` may be `old_centers`.
    stale_mask : (n_clusters,) bool.
    partial_records : (num_programs, RECORD_SIZE) float64 scratch.
    """
    if tl.load(status + HALTED) != 0:
        return
    cluster = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_valid = cluster < n_clusters
    stats += cluster * (FIRST_SUM + D)
    weight = tl.load(stats + WEIGHT, is_valid, 0.0)
    is_nonempty = tl.load(stats + COUNT, is_valid, 0.0) > 0
    explained = tl.zeros((ROWS, DIMS), tl.float64)
    sq_shifts = tl.zeros((ROWS, DIMS), tl.float64)
    alignments = tl.zeros((ROWS, DIMS), tl.float64)
    for start in range(0, D, DIMS):
        column = start + tl.arange(0, DIMS)[None, :]
        index = cluster[:, None] * D + column
        mask = is_valid[:, None] & (column < D)
        sums = tl.load(stats[:, None] + FIRST_SUM + column, mask, 0.0)
        offsets = sums / tl.where(weight > 0, weight, 1.0)[:, None]
        old_values = tl.load(old_centers + index, mask, 0.0)
        new_values = tl.where(is_nonempty[:, None], tl.load(shift_points + index, mask, 0.0) + offsets, old_values)
        explained += sums * offsets
        sq_shifts += (new_values - old_values) * (new_values - old_values)
        if momentum > 0:
            old_means = tl.load(centers + index, mask, 0.0)
            alignments += (new_values - old_means) * (new_values - old_values)
            tl.store(previous_means + index, old_means, mask)
        tl.debug_barrier()  # a small tile is replicated over threads, and all must have read it
        tl.store(previous + index, old_values, mask)
        tl.store(centers + index, new_values, mask)
    if momentum > 0:
        is_aligned = tl.sum(alignments, 1)[:, None] > 0
        tl.debug_barrier()  # the loads below may read another thread's stores
        for start in range(0, D, DIMS):
            column = start + tl.arange(0, DIMS)[None, :]
            index = cluster[:, None] * D + column
            mask = is_valid[:, None] & (column < D)
            means = tl.load(centers + index, mask, 0.0)
            extrapolated = means + momentum * (means - tl.load(previous_means + index, mask, 0.0))
            tl.store(old_centers + index, tl.where(is_aligned, extrapolated, means), mask)
    updated_inertia = tl.where(is_nonempty, tl.load(stats + SQ_SUM, is_valid, 0.0) - tl.sum(explained, 1), 0.0)
    sq_shift = tl.sum(sq_shifts, 1)
    is_stale = is_nonempty & (
        (tl.load(stats + SQ_MAGNITUDE, is_valid, 0.0) > max_cancellation_ratio * updated_inertia)
        | (tl.load(stats + WEIGHT_MAGNITUDE, is_valid, 0.0) > max_cancellation_ratio * weight)
    )
    tl.store(stale_mask + cluster, is_stale.to(tl.uint8), is_valid)

    field = tl.arange(0, RECORD_SIZE)
    terms = tl.where(field[None, :] == UPDATED_INERTIA, updated_inertia[:, None], sq_shift[:, None])
    terms = tl.where(field[None, :] == INERTIA, (updated_inertia + weight * sq_shift)[:, None], terms)
    terms = tl.where(field[None, :] == STALE_COUNT, is_stale.to(tl.float64)[:, None], terms)
    terms = tl.where(field[None, :] == EMPTY_COUNT, (is_valid & ~is_nonempty).to(tl.float64)[:, None], terms)
    tl.store(partial_records + tl.program_id(0) * RECORD_SIZE + field, tl.sum(terms, 0))
    if is_last_program(status):
        partial_sums = tl.zeros((256, RECORD_SIZE), tl.float64)
        for first in range(0, tl.num_programs(0), 256):
            program = first + tl.arange(0, 256)[:, None]
            addresses = partial_records + program * RECORD_SIZE + field[None, :]
            partial_sums += tl.load(addresses, program < tl.num_programs(0), 0.0, volatile=True)
        record_count = tl.load(history + RECORD_COUNT) + 1
        record = tl.where(field == N_REASSIGNED, tl.load(history + PENDING_REASSIGNED), tl.sum(partial_sums, 0))
        needs_host = tl.where(field == SQ_SHIFT, record <= threshold, (field <= EMPTY_COUNT) & (record > 0))
        if momentum > 0:
            previous_inertia = tl.load(history + (record_count.to(tl.int32) - 1) * RECORD_SIZE + INERTIA)
            needs_host = needs_host | ((field == INERTIA) & (record > previous_inertia))
        tl.store(status + HALTED, tl.max(needs_host.to(tl.int32)), threshold >= 0)
        tl.debug_barrier()
        tl.store(history + record_count.to(tl.int32) * RECORD_SIZE + field, record)
        tl.store(history + RECORD_COUNT, record_count)
        tl.store(history + PENDING_REASSIGNED, 0.0)
