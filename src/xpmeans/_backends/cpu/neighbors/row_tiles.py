"""Loading rows into the tiles of `fused_argmin`, in the precision of the packed centers."""

import numpy as np
from numba import types

from xpmeans._backends.cpu.assignment import fused_argmin, tile_quantization
from xpmeans._backends.cpu.assignment.fused_argmin import SCALE, SQ_NORM, ArgminWorkspace
from xpmeans._backends.cpu.assignment.packing import PackedCenters
from xpmeans._backends.cpu.assignment.tile_quantization import GROUP_ROWS, QuantizedTiles
from xpmeans._backends.cpu.compiler import TILE_ROWS
from xpmeans._backends.cpu.low_precision import exceeds_max_sq_norm
from xpmeans._backends.cpu.rows import DenseRows
from xpmeans._backends.cpu.simd import I16, CodeGenerator, Value, simd_intrinsic
from xpmeans._backends.error_bounds import ApproxTransform


def allocate_row_tiles(n_features: int) -> tuple[ArgminWorkspace, QuantizedTiles]:
    """Allocate the two workspaces of `load_row_tile`. The words of the second share the tiles of the first."""
    rows = fused_argmin.allocate_workspace(n_features)
    # `quantize_group` reads GROUP_ROWS indices past the last tile.
    rows = rows._replace(row_indices=np.zeros(len(rows.row_indices) + GROUP_ROWS, np.intp)[:-GROUP_ROWS])
    quantized = tile_quantization.allocate_tiles(len(rows.tiles), TILE_ROWS, n_features, np.int16)
    return rows, quantized._replace(words=rows.tiles.view(np.int32))


@simd_intrinsic(types.boolean)
def load_row_tile(
    code: CodeGenerator,
    rows: DenseRows,
    transform: ApproxTransform,
    packed: PackedCenters,
    workspace: ArgminWorkspace,
    quantized: QuantizedTiles,
    tile: Value,
) -> Value:
    """Load one tile of rows, and return whether all are finite and in range. int16 needs at least 16 features.

    Long rows are quantized without a float32 tile, which would not fit in the L1 cache.
    """
    if packed.scales is None:
        return fused_argmin.emit_tile_load(code, rows, transform, workspace, tile)
    first = tile * TILE_ROWS
    with code.loop(first, first + TILE_ROWS, GROUP_ROWS) as slot:
        tile_quantization.quantize_group(
            code, rows, transform, None, workspace.row_indices, slot, quantized, TILE_ROWS, I16, 0
        )
    sq_norms = quantized.stats.load(tile_quantization.SQ_NORM, first, lanes=TILE_ROWS)
    workspace.stats.store(sq_norms, SQ_NORM, first)
    workspace.stats.store(quantized.stats.load(tile_quantization.SCALE, first, lanes=TILE_ROWS), SCALE, first)
    return exceeds_max_sq_norm(sq_norms).to_bitmask().equals(0)
