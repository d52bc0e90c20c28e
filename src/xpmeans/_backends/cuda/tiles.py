"""Tile shapes and launch options per `n_features`, derived from register and shared memory use, not from timings."""

from functools import cache
from typing import NamedTuple

from xpmeans._backends.cuda.argmin_low_dim import MAX_FEATURES

Options = dict[str, int]
MIN_GROUP_SIZE = 16  # the smallest tile of centers that tensor cores support


class Tiles(NamedTuple):
    """The packed layout, and the launch options of each assignment kernel."""

    width: int  # the length of a packed vector, padded with zeros
    uses_tensor_cores: bool
    max_group_size: int
    pack_rows: Options
    pack_centers: Options
    assign_all: Options
    pack_and_assign: Options | None  # None if registers cannot hold a tile of whole rows
    filter_groups: Options
    by_group: Options
    rerank: Options
    max_segment_rows: int = 8192
    min_list_count: int = 1024

    def choose_segment_rows(self, n_rows: int, group_count: int) -> int:
        """Return a segment length that amortizes program startup, yet fills the GPU and fits in its L2 cache."""
        rows = round_up_to_power_of_two(n_rows * group_count // (2 * self.min_list_count))
        return max(self.filter_groups["ROWS"], min(rows, self.max_segment_rows))


def round_up_to_power_of_two(value: int) -> int:
    return 1 << max(0, value - 1).bit_length()


def get_row_tile(n_features: int, element_count: int, max_dims: int = 128) -> Options:
    """Return the options for a tile of about `element_count` values, for a kernel that loops over the features."""
    dims = min(round_up_to_power_of_two(n_features), max_dims)
    return {"D": n_features, "DIMS": dims, "ROWS": min(element_count // dims, 256)}


@cache
def choose_tiles(architecture: int, shared_bytes: int, n_features: int) -> Tiles:
    """Return the tiles for rows of `n_features` on a GPU with `shared_bytes` of shared memory per block."""
    padded = round_up_to_power_of_two(n_features)
    has_large_memory = shared_bytes >= 200_000
    # A tile of whole rows stays in shared memory if it fits there beside two tiles of centers.
    dims = padded if padded <= (256 if has_large_memory else 128) else 64
    width = -(-n_features // dims) * dims
    shape = {"D": n_features, "WIDTH": width}
    pack_dims = min(dims, 128)
    center_tile = 128 if architecture == 90 else 64
    assign_all = {**shape, "DIMS": dims, "ROWS": 128, "CENTERS": center_tile, "warps": 8, "stages": 3 - (dims > 64)}
    # Several small programs fit on a multiprocessor, so one's reduction overlaps another's matrix product.
    small_program = {"CENTERS": 64, "warps": 4, "stages": 3} if architecture == 90 and dims == width <= 128 else {}
    # Rows that are loaded in blocks of columns are loaded again for each tile, so a taller tile saves memory traffic.
    group_rows = {"ROWS": 64, "warps": 4} if dims == width <= 128 else {"ROWS": 128, "warps": 8}
    return Tiles(
        width=width,
        uses_tensor_cores=n_features > MAX_FEATURES,
        max_group_size=center_tile,
        pack_rows={**shape, "DIMS": pack_dims, "ROWS": 16},
        pack_centers={**shape, "DIMS": pack_dims, "ROWS": max(4, min(512 // pack_dims, 64))},
        assign_all=assign_all | small_program if n_features > MAX_FEATURES else {**shape, "ROWS": 512},
        pack_and_assign=assign_all if dims == width <= 128 else None,
        filter_groups={"ROWS": 256, "GROUPS": 8},
        by_group={"WIDTH": width, "DIMS": dims, **group_rows, "stages": 3},
        rerank={**shape, "DIMS": min(dims, 64), "PAIRS": 16, "ROWS": 1, "CENTERS": 64},
    )
