"""Device functions that several kernels share.

Conventions for every kernel:

- `x` is a C-contiguous (n_rows, D) chunk of any real dtype. `inverse_norms` is (n_rows,) float64 and scales each row
  to unit length, or is None.
- `status` is the `LaunchQueue`'s int32 array of flags and counters, indexed by the constants below. Kernels reset
  the counters that they consume, so no iteration needs a separate operation for that.
- `n_problems` is None for one set of rows and centers. Otherwise the arrays hold that many problems of equal size one
  after another, and row indices and labels refer to the whole arrays.
- List lengths stay on the device. The host launches a fixed grid, and each program takes every `num_programs`-th tile.
"""

import triton
import triton.language as tl

from xpmeans._backends import scaling

STATUS_SIZE = 9
HALTED = tl.constexpr(0)  # every kernel of an iteration returns immediately
OUT_OF_RANGE = tl.constexpr(1)  # a row or a center is not finite, or too large for the scaling
HAS_SPREAD = tl.constexpr(2)  # a center is far enough from the origin for float32 to square
TIED = tl.constexpr(3)  # a row of the last pass has two nearest centers
FINISHED_PROGRAMS = tl.constexpr(4)
ACTIVE_COUNT, AMBIGUOUS_COUNT, REASSIGNED_COUNT, ENTRY_COUNT = (tl.constexpr(index) for index in range(5, STATUS_SIZE))

ROUND_UP = tl.constexpr(float(scaling.ROUND_UP))
ROUND_DOWN = tl.constexpr(float(scaling.ROUND_DOWN))
MIN_UPPER_BOUND = tl.constexpr(float(scaling.MIN_UPPER_BOUND))
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def is_last_program(status: tl.tensor) -> tl.tensor:
    """Return True only in the program that finishes last, to which all other programs' writes are then visible."""
    tl.debug_barrier()
    is_last = tl.atomic_add(status + FINISHED_PROGRAMS, 1, sem="acq_rel") == tl.num_programs(0) - 1
    tl.store(status + FINISHED_PROGRAMS, 0, is_last)
    return is_last


@triton.jit
def reserve_positions(counter: tl.tensor, selected: tl.tensor) -> tl.tensor:
    """Return consecutive list positions for the `selected` elements. `counter` points to the list's length."""
    flags = selected.to(tl.int32)
    count = tl.sum(flags)
    return tl.atomic_add(counter, count, count > 0, sem="relaxed") + tl.cumsum(flags) - 1


@triton.jit
def locate_tile(n_rows: tl.tensor, n_problems: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the program's problem (int64), and the index of its tile's first row among that problem's `n_rows`."""
    if n_problems is None:
        problem = tl.zeros((), tl.int64)
        tile = tl.program_id(0)
    else:
        tile_count = tl.cdiv(n_rows, ROWS)
        problem = (tl.program_id(0) // tile_count).to(tl.int64)
        tile = tl.program_id(0) % tile_count
    return problem, tile * ROWS


@triton.jit
def get_tile_rows(
    row_list: tl.tensor, is_listed: tl.tensor, count: tl.tensor, first: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's int64 row indices and validity mask. Padding repeats the last row, so loads need no mask."""
    position = first + tl.arange(0, ROWS)
    clamped = tl.minimum(position, count - 1)
    row = tl.where(is_listed, tl.load(row_list + clamped, is_listed, 0), clamped)
    return row.to(tl.int64), position < count


@triton.jit
def load_values(
    x: tl.tensor, inverse_norms: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Load `x[row, column]`, times the row's entry of `inverse_norms` unless that is None. `row` is int64."""
    values = tl.load(x + row * D + column, mask, 0)
    if inverse_norms is not None:
        values = values.to(tl.float64) * tl.load(inverse_norms + row)
    return values


@triton.jit
def _add_adjacent_pairs(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2)


@triton.jit
def compute_exact_sq_dist(
    x: tl.tensor,
    inverse_norms: tl.tensor,
    row: tl.tensor,
    scale: tl.tensor,
    centers: tl.tensor,
    center: tl.tensor,
    mask: tl.tensor,
    D: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Return the float64 squared distances from `row` to `center`, which are index vectors of the same length.

    The summation order is that of the CPU kernels, so both break ties identically.
    """
    centers += center.to(tl.int64) * D
    total = tl.zeros(center.shape, tl.float64)
    if D >= 8:
        lane_sums = tl.zeros((center.shape[0], 8), tl.float64)
        for first in tl.range(0, D // 8 * 8, 8, loop_unroll_factor=UNROLL):
            lane = first + tl.arange(0, 8)[None, :]
            values = load_values(x, inverse_norms, row[:, None], lane, mask[:, None], D).to(tl.float64)
            differences = values * scale - tl.load(centers[:, None] + lane, mask[:, None], 0.0)
            lane_sums += differences * differences
        total = tl.sum(_add_adjacent_pairs(_add_adjacent_pairs(lane_sums)), 1)
    for column in tl.static_range(D // 8 * 8, D):
        value = load_values(x, inverse_norms, row, column, mask, D).to(tl.float64)
        difference = value * scale - tl.load(centers + column, mask, 0.0)
        total += difference * difference
    return total


@triton.jit
def to_upper_bound(sq_dist: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(sq_dist) * ROUND_UP + MIN_UPPER_BOUND


@triton.jit
def to_lower_bound(sq_dist: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(tl.maximum(sq_dist - MIN_UPPER_BOUND * MIN_UPPER_BOUND, 0.0)) * ROUND_DOWN


@triton.jit
def store_bounds(
    upper_bounds: tl.tensor,
    lower_bounds: tl.tensor,
    group_count: tl.tensor,
    group_stride: tl.tensor,
    row: tl.tensor,
    is_valid: tl.tensor,
    sq_upper: tl.tensor,
    sq_lower: tl.tensor,
) -> None:
    """Store bounds from their float32 squares, with one lower bound for all groups. A no-op if `group_count` is 0."""
    if group_count > 0:
        tl.store(upper_bounds + row, to_upper_bound(sq_upper), is_valid)
        bound = to_lower_bound(sq_lower)
        for group in range(group_count):
            tl.store(lower_bounds + group * group_stride + row, bound, is_valid)
