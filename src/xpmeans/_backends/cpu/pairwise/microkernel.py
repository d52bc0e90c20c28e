"""The distances between two tiles of rows: the *resident* tile indexes the rows, the *streamed* tile the columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from xpmeans._backends.cpu.compiler import LANES, TILE_CENTERS, inline_function
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.pairwise.packing import (
    TILE_SIZE,
    Panel,
    RowSelection,
    RowTransform,
    allocate_panel,
    load_scaled_values,
    sum_squares,
)
from xpmeans._backends.cpu.power import compute_power
from xpmeans._backends.cpu.simd import F32, Buffer, CodeGenerator, Value, Variable, simd_intrinsic
from xpmeans._backends.metric import COSINE_ZERO_THRESHOLD

# Features accumulated at a time, which keeps the rows in the L1 cache and limits the float32 rounding error.
FEATURE_BLOCK = 128
# The final operation on each distance. The last is for two selections from the same matrix.
EPILOGUE_NONE, EPILOGUE_SQRT, EPILOGUE_COSINE, EPILOGUE_COSINE_SELF = range(4)


# The type of a formula selects the arithmetic, so each is compiled only when it is needed.
class DirectFormula(NamedTuple):
    """The sum of squared differences."""

    epilogue: Any


class GemmFormula(NamedTuple):
    """|x|² + |y|² - 2x·y. A result below `recompute_threshold * (|x|² + |y|²)` is recomputed by direct differences."""

    epilogue: Any
    recompute_threshold: Any


class ManhattanFormula(NamedTuple):
    """The sum of absolute differences."""

    epilogue: Any


class ChebyshevFormula(NamedTuple):
    """The largest absolute difference."""

    epilogue: Any


class MinkowskiFormula(NamedTuple):
    """The p-norm of the differences.

    epilogue : int, one of the EPILOGUE constants.
    p : int or float, from `as_exponent`.
    """

    epilogue: Any
    p: Any


Formula = DirectFormula | GemmFormula | ManhattanFormula | ChebyshevFormula | MinkowskiFormula
# Maps (total, resident feature, streamed feature) to the next total.
Accumulate = Callable[[Value, Value, Value], Value]


class PairwiseWorkspace(NamedTuple):
    """Per-thread scratch for the block loop.

    resident : the panel of several tiles that stays in the cache.
    streamed : a panel of one tile.
    distances : (TILE_SIZE, TILE_SIZE), in the compute dtype.
    scratch : the same shape and dtype.
    """

    resident: Panel
    streamed: Panel
    distances: Any
    scratch: Any


def allocate_workspace(n_resident: int, n_features: int, dtype: type[np.generic]) -> PairwiseWorkspace:
    """Allocate a `PairwiseWorkspace` for `n_resident` resident rows."""
    distances, scratch = buffer = allocate_aligned((2, TILE_SIZE, TILE_SIZE), dtype)
    # Rows past the end of a tile are read, and uninitialized bits there could be slow subnormals.
    buffer[:] = 0
    return PairwiseWorkspace(
        allocate_panel(n_resident, n_features, dtype), allocate_panel(TILE_SIZE, n_features, dtype), distances, scratch
    )


def _compute_abs_difference(resident: Value, streamed: Value) -> Value:
    """Return `abs(streamed - resident)`."""
    return (streamed - resident).call_intrinsic("fabs")


def _add_sq_difference(total: Value, resident: Value, streamed: Value) -> Value:
    """Return `total + (streamed - resident) ** 2`."""
    difference = streamed - resident
    return difference.fma(difference, total)


@simd_intrinsic()
def _accumulate_tile(
    code: CodeGenerator, formula: Formula, workspace: PairwiseWorkspace, tile: Value, n_rows: Value, n_features: Value
) -> None:
    """Reduce `n_rows` rows of a resident `tile` against the streamed tile by `formula`, into `workspace.distances`."""
    element = workspace.distances.element
    distances = workspace.distances
    width = LANES * (2 if element == F32 else 1)

    def reduce_features(
        out: Buffer, combine: Any, make_step: Callable[[Value, Value], Accumulate], height: int = TILE_CENTERS
    ) -> None:
        with code.loop(0, n_rows, TILE_CENTERS) as row:
            for i in range(TILE_CENTERS):
                out.store(code.constant(0, element, TILE_SIZE), row + i, 0)
        with (
            code.loop(0, n_features, FEATURE_BLOCK) as first,
            code.loop(0, TILE_SIZE, width) as lane,
            code.loop(0, n_rows, height) as row,
        ):
            totals = [Variable(code.constant(0, element, width)) for _ in range(height)]
            steps = [make_step(row + i, lane) for i in range(height)]
            with code.loop(first, (first + FEATURE_BLOCK).min(n_features)) as column:
                streamed = workspace.streamed.values.load(0, column, lane, lanes=width)
                for i, (total, step) in enumerate(zip(totals, steps, strict=True)):
                    total.value = step(total.value, workspace.resident.values.load(tile, column, row + i), streamed)
            for i, total in enumerate(totals):
                out.store(combine(out.load(row + i, lane, lanes=width), total.value), row + i, lane)

    if isinstance(formula, DirectFormula):
        reduce_features(distances, Value.__add__, lambda *_: _add_sq_difference)
    elif isinstance(formula, GemmFormula):
        reduce_features(
            distances, Value.__add__, lambda *_: lambda total, resident, streamed: streamed.fma(resident, total)
        )
    elif isinstance(formula, ManhattanFormula):
        reduce_features(
            distances, Value.__add__, lambda *_: lambda total, *pair: total + _compute_abs_difference(*pair)
        )
    else:
        reduce_features(distances, Value.max, lambda *_: lambda total, *pair: total.max(_compute_abs_difference(*pair)))
    if not isinstance(formula, MinkowskiFormula):
        return

    def make_power_step(row: Value, lane: Value) -> Accumulate:
        """Return a step that divides by the largest difference first, so that no power overflows."""
        inverse_max = code.constant(1, element) / distances.load(row, lane, lanes=width).max(2.0**-1000)
        return lambda total, *pair: (
            total + compute_power(code, (_compute_abs_difference(*pair) * inverse_max).min(1.0), formula.p)
        )

    reduce_features(workspace.scratch, Value.__add__, make_power_step, height=2)
    degree = formula.p.to(element)
    with code.loop(0, n_rows) as row:
        root = compute_power(
            code, workspace.scratch.load(row, 0, lanes=TILE_SIZE).max(1.0), code.constant(1, element) / degree
        )
        distances.store(distances.load(row, 0, lanes=TILE_SIZE) * root, row, 0)


@simd_intrinsic(types.intp)
def _add_sq_norms(
    code: CodeGenerator, formula: Formula, workspace: PairwiseWorkspace, slot: Value, row: Value
) -> Value:
    """Convert the dot products of `row` to squared distances. Return a bitmask of those that lost precision."""
    if not isinstance(formula, GemmFormula):
        return code.constant(0, slot.element)
    sq_norms = workspace.streamed.sq_norms.load(0, lanes=TILE_SIZE) + workspace.resident.sq_norms.load(slot)
    sq_dist = workspace.distances.load(row, 0, lanes=TILE_SIZE).fma(-2.0, sq_norms)
    workspace.distances.store(sq_dist, row, 0)
    return (sq_dist < sq_norms * formula.recompute_threshold.to(sq_norms.element)).to_bitmask()


@simd_intrinsic(types.float64)
def _recompute_sq_dist(
    code: CodeGenerator,
    formula: Formula,
    resident: RowSelection,
    streamed: RowSelection,
    transform: RowTransform,
    workspace: PairwiseWorkspace,
    slot: Value,
    lane: Value,
) -> Value:
    """Return the float64 squared distance from resident row `slot` to streamed row `lane`, by direct differences."""

    def load_values(rows: RowSelection, panel: Panel, index: Value, *position: Any) -> Value:
        return load_scaled_values(
            rows.X, transform, panel.row_indices.load(index), *position
        ) * panel.inverse_norms.load(index)

    def load_difference(*position: Any) -> Value:
        return load_values(resident, workspace.resident, slot, *position) - load_values(
            streamed, workspace.streamed, lane, *position
        )

    if not isinstance(formula, GemmFormula):
        return code.constant(0, transform.scale.element)
    return sum_squares(code, resident.X.shape[1], load_difference)


@simd_intrinsic()
def _apply_epilogue(
    code: CodeGenerator, formula: Formula, workspace: PairwiseWorkspace, slot: Value, row: Value
) -> None:
    """Apply the square root or the conversion to cosine distance to one row of `workspace.distances`."""
    resident = workspace.resident
    streamed = workspace.streamed
    distances = workspace.distances
    with code.if_then(formula.epilogue.equals(EPILOGUE_SQRT)):
        distances.store(distances.load(row, 0, lanes=TILE_SIZE).call_intrinsic("sqrt"), row, 0)
    with code.if_then(code.constant(EPILOGUE_COSINE, slot.element) <= formula.epilogue):
        is_nonzero = (
            streamed.inverse_norms.load(0, lanes=TILE_SIZE).min(resident.inverse_norms.load(slot)).not_equals(0.0)
        )
        self_index = formula.epilogue.equals(EPILOGUE_COSINE_SELF).where(resident.row_indices.load(slot), -1)
        sq_dist = distances.load(row, 0, lanes=TILE_SIZE)
        distance = is_nonzero.where(
            (sq_dist <= COSINE_ZERO_THRESHOLD).equals(0).where((sq_dist * 0.5).min(2.0), 0.0), 1.0
        )
        distances.store(
            streamed.row_indices.load(0, lanes=TILE_SIZE).not_equals(self_index).where(distance, 0.0), row, 0
        )


@inline_function
def compute_tile_distances(
    formula: Formula,
    resident: RowSelection,
    streamed: RowSelection,
    transform: RowTransform,
    workspace: PairwiseWorkspace,
    tile: int,
    n_rows: int,
) -> None:
    """Fill the first `n_rows` rows of `workspace.distances` for the resident `tile` and the streamed tile."""
    _accumulate_tile(formula, workspace, tile, n_rows, resident.X.shape[1])
    for row in range(n_rows):
        slot = tile * TILE_SIZE + row
        lane = 0
        imprecise_mask = _add_sq_norms(formula, workspace, slot, row)
        while imprecise_mask:
            if imprecise_mask & 1:
                workspace.distances[row, lane] = _recompute_sq_dist(
                    formula, resident, streamed, transform, workspace, slot, lane
                )
            imprecise_mask = imprecise_mask >> 1
            lane = lane + 1
        _apply_epilogue(formula, workspace, slot, row)
