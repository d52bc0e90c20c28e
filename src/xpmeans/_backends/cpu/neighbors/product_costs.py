"""Costs of long float32 rows as |x|² + |c|² - 2x·c in float64, which halves the loads and arithmetic of differences."""

from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.compiler import inline_function
from xpmeans._backends.cpu.memory import allocate_aligned
from xpmeans._backends.cpu.rows import EXACT_LANES, DenseRows, load_row_values
from xpmeans._backends.cpu.simd import F64, I64, CodeGenerator, Value, Variable, concat_values
from xpmeans._utils.array_api import Array

MIN_FEATURES = 256
MAX_RELATIVE_ERROR = 2.0**-32  # of an accepted cost; far below the precision of a float32 distance
MIN_COST_RATIO = 1 + 4 * MAX_RELATIVE_ERROR  # two costs at a greater ratio are in the order of the exact ones


class ProductCenters(NamedTuple):
    """Centers in input units: float32 `values` (n_clusters, n_features), and float64 `sq_norms` (n_clusters,)."""

    values: Any
    sq_norms: Any


def try_pack_centers(centers: Array) -> ProductCenters | None:
    """Return the float32 `centers` (n_clusters, n_features) with their norms, or None if they have few features."""
    if centers.shape[1] < MIN_FEATURES:
        return None
    values = allocate_aligned(centers.shape)
    values[:] = centers
    return ProductCenters(values, np.einsum("ij,ij->i", values, values, dtype=np.float64))


def compute_product_costs(
    code: CodeGenerator, rows: DenseRows, row: Value, later_row: Value, centers: ProductCenters, indices: Value
) -> tuple[Value, Value]:
    """Return the costs of the stored `row` for the centers at `indices`, and whether all are precise enough.

    Products of float32 values are exact in float64. The three sums and the reference's own rounding then differ by less
    than 4 (n_features + 16) roundoffs of |x|² + |c|². `later_row` is prefetched.
    """
    center_rows = [indices[lane].to(I64, signed=False) for lane in range(indices.lanes)]
    n_features = rows.X.shape[1]
    sums = {
        lanes: [Variable(code.constant(0, F64, lanes)) for _ in range(indices.lanes + 1)]
        for lanes in (EXACT_LANES, None)
    }

    def accumulate_products(column: Value, lanes: int | None) -> None:
        if lanes and rows.X.array_type.layout == "C":
            rows.X.prefetch(later_row, column)
        values = load_row_values(rows, row, column, F64, lanes)
        factors = [*(centers.values.load(center, column, lanes=lanes).to(F64) for center in center_rows), values]
        for total, factor in zip(sums[lanes], factors, strict=True):
            total.value = values.fma(factor, total.value)

    code.vector_loop(n_features, (EXACT_LANES,), accumulate_products)
    *products, row_sq_norm = (vector.value.sum() + scalar.value for vector, scalar in zip(*sums.values(), strict=True))
    sq_norm_sums = centers.sq_norms.gather(indices) + row_sq_norm
    costs = concat_values(products).fma(-2.0, sq_norm_sums)
    min_costs = sq_norm_sums * ((n_features + 16).to(F64) * (2.0**-51 / MAX_RELATIVE_ERROR))
    return costs * rows.scale * rows.scale, (costs <= min_costs).to_bitmask().equals(0)


@inline_function
def has_near_tie(costs: Array, count: int) -> bool:
    """Return whether the first `count` of the ascending `costs` (1, list_length) might be out of the exact order."""
    near_tie_count = 0
    for rank in range(1, count):
        near_tie_count += costs[0, rank] <= costs[0, rank - 1] * MIN_COST_RATIO
    return near_tie_count > 0
