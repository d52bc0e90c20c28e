"""The blocked loop over all pairs of rows, and the three sinks that consume each tile of distances."""

from typing import Any, NamedTuple

from xpmeans._backends.cpu.compiler import kernel
from xpmeans._backends.cpu.pairwise.microkernel import Formula, PairwiseWorkspace, compute_tile_distances
from xpmeans._backends.cpu.pairwise.packing import (
    TILE_SIZE,
    TRANSPOSE_SIZE,
    RowSelection,
    RowTransform,
    pack_rows,
    transpose_block,
)
from xpmeans._backends.cpu.simd import F64, Buffer, CodeGenerator, Value, Variable, simd_intrinsic

NON_FINITE_EXPONENT = 1025


class MatrixSink(NamedTuple):
    """Stores the distances in a matrix.

    out : (n_rows, n_columns) float32 or float64.
    offset : (row, column) in `out` of the first pair. This side's rows are the rows of `out`.
    factors : two floats that multiply each distance in turn.
    """

    out: Any
    offset: Any
    factors: Any


class ClusterSumSink(NamedTuple):
    """Sums the distances by the cluster of this side's rows.

    out : (n_groups, the other side's rows padded to a whole tile) float64.
    group_ids : (n_rows, n_labelings) integer, the row of `out` for each row's cluster in each labeling.
    is_run_end : (n_rows,) bool, whether the next row has different `group_ids`.
    """

    out: Any
    group_ids: Any
    is_run_end: Any


class ExtremaSink(NamedTuple):
    """Tracks the minimum distance between clusters and the maximum distance within a cluster.

    out : (2, TILE_SIZE) lane-wise minima, then maxima.
    group_ids : (n_rows,) integer, the clusters of this side's rows.
    other_group_ids : the clusters of the other side's rows, with the last repeated to fill a tile.
    """

    out: Any
    group_ids: Any
    other_group_ids: Any


Sink = MatrixSink | ClusterSumSink | ExtremaSink  # a sink with an empty `out` is disabled


class IndexRange(NamedTuple):
    """A range of consecutive rows of a `RowSelection`."""

    first: Any
    length: Any


def _store_distances(
    code: CodeGenerator, sink: MatrixSink, distances: Buffer, row_range: IndexRange, column_range: IndexRange
) -> None:
    """Write a tile of `distances` to a `MatrixSink`."""
    first_factor, second_factor = (factor.to(distances.element) for factor in sink.factors)
    with code.loop(0, row_range.length) as row:

        def store_values(column: Value, lanes: int | None) -> None:
            values = (distances.load(row, column, lanes=lanes) * first_factor * second_factor).to(sink.out.element)
            sink.out.store(values, sink.offset[0] + row_range.first + row, sink.offset[1] + column_range.first + column)

        code.vector_loop(column_range.length, (TILE_SIZE, TRANSPOSE_SIZE), store_values)


def _accumulate_cluster_sums(
    code: CodeGenerator, sink: ClusterSumSink, distances: Buffer, row_range: IndexRange, column_range: IndexRange
) -> None:
    """Add a tile of `distances` to a `ClusterSumSink`, once per run of rows with equal `group_ids`."""
    run_sum = Variable(code.constant(0, F64, TILE_SIZE))
    with code.loop(0, row_range.length) as row:
        run_sum.value += distances.load(row, 0, lanes=TILE_SIZE).to(F64)
        with code.if_then(
            sink.is_run_end.load(row_range.first + row).not_equals(0) | (row + 1).equals(row_range.length)
        ):
            with code.loop(0, sink.group_ids.shape[1]) as labeling:
                group_id = sink.group_ids.load(row_range.first + row, labeling)
                sink.out.store(
                    sink.out.load(group_id, column_range.first, lanes=TILE_SIZE) + run_sum.value,
                    group_id,
                    column_range.first,
                )
            run_sum.value = code.constant(0, F64, TILE_SIZE)


def _update_extrema(
    code: CodeGenerator, sink: ExtremaSink, distances: Buffer, row_range: IndexRange, column_range: IndexRange
) -> None:
    """Update an `ExtremaSink` with a tile of `distances`."""
    minimum, maximum = (Variable(sink.out.load(i, 0, lanes=TILE_SIZE)) for i in (0, 1))
    other_group_ids = sink.other_group_ids.load(column_range.first, lanes=TILE_SIZE)
    with code.loop(0, row_range.length) as row:
        is_same_cluster = other_group_ids.equals(sink.group_ids.load(row_range.first + row))
        values = distances.load(row, 0, lanes=TILE_SIZE)
        minimum.value = is_same_cluster.where(minimum.value, minimum.value.min(values))
        maximum.value = is_same_cluster.where(maximum.value.max(values), maximum.value)
    sink.out.store(minimum.value, 0, 0)
    sink.out.store(maximum.value, 1, 0)


_SINK_EMITTERS: dict[type, Any] = {
    MatrixSink: _store_distances,
    ClusterSumSink: _accumulate_cluster_sums,
    ExtremaSink: _update_extrema,
}


@simd_intrinsic()
def _consume_tile(
    code: CodeGenerator, sink: Sink, workspace: PairwiseWorkspace, row_range: Any, column_range: Any
) -> None:
    """Pass `workspace.distances` to `sink`, unless it is disabled. Each range is (first, length)."""
    with code.if_then(sink.out.shape[0].not_equals(0)):
        _SINK_EMITTERS[type(sink)](code, sink, workspace.distances, IndexRange(*row_range), IndexRange(*column_range))


@simd_intrinsic()
def _consume_transposed_tile(
    code: CodeGenerator, sink: Sink | None, workspace: PairwiseWorkspace, row_range: Any, column_range: Any
) -> None:
    """Pass the transpose of `workspace.distances` to `sink`, unless it is None or disabled."""
    if sink is not None:
        with code.if_then(sink.out.shape[0].not_equals(0)):
            transpose_block(code, workspace.distances, (column_range[1], TILE_SIZE), workspace.scratch)
            _SINK_EMITTERS[type(sink)](code, sink, workspace.scratch, IndexRange(*row_range), IndexRange(*column_range))


@kernel
def run_block_loop(
    formula: Formula,
    transform: RowTransform,
    resident: RowSelection,
    streamed: RowSelection,
    is_symmetric: bool,
    workspace: PairwiseWorkspace,
    resident_sink: Sink,
    streamed_sink: Sink | None,
) -> int:
    """Compute the distances between all `resident` and `streamed` rows, and pass each to both sinks.

    If `is_symmetric`, the two selections are equal and each ordered pair goes to only one sink. Return the highest
    exponent from `pack_rows`; NaN or infinity returns `NON_FINITE_EXPONENT` immediately.
    """
    capacity = len(workspace.resident.row_indices)
    max_exponent = -NON_FINITE_EXPONENT
    for base in range(0, resident.length, capacity):
        n_resident = min(capacity, resident.length - base)
        max_exponent = max(max_exponent, pack_rows(resident, base, n_resident, transform, workspace.resident))
        for first in range(base if is_symmetric else 0, streamed.length, TILE_SIZE):
            column_range = first, min(TILE_SIZE, streamed.length - first)
            max_exponent = max(max_exponent, pack_rows(streamed, first, column_range[1], transform, workspace.streamed))
            if max_exponent == NON_FINITE_EXPONENT:
                return max_exponent
            n_rows = min(n_resident, first + TILE_SIZE - base) if is_symmetric else n_resident
            for tile in range((n_rows + TILE_SIZE - 1) // TILE_SIZE):
                row_range = base + tile * TILE_SIZE, min(TILE_SIZE, n_resident - tile * TILE_SIZE)
                compute_tile_distances(formula, resident, streamed, transform, workspace, tile, row_range[1])
                _consume_tile(resident_sink, workspace, row_range, column_range)
                if not (is_symmetric and row_range[0] == first):
                    _consume_transposed_tile(streamed_sink, workspace, column_range, row_range)
    return max_exponent
