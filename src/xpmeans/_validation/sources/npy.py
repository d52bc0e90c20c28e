"""Reading ranges of rows from an npy file."""

from pathlib import Path

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range

NPY_SIGNATURE = b"\x93NUMPY"
TRANSPOSE_BLOCK_VALUES = 2**15  # small enough for the CPU cache


class NpyFile:
    """The header of an npy file. The file is open only during a read, so any number of them can exist."""

    def __init__(self, path: Path) -> None:
        # The memory map is used only for the header: an unreadable mapped page would terminate the process.
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        self.shape: tuple[int, ...] = array.shape
        self.dtype: np.dtype = array.dtype
        self._path = path
        self._data_offset = array.offset
        self._is_column_major = not array.flags.c_contiguous

    def read_rows(self, first_row: int, out: Array) -> None:
        """Fill `out`, a 1-D or 2-D array of any layout, with the rows from `first_row` on."""
        with self._path.open("rb") as file:

            def read_values(value_offset: int, target: Array) -> None:
                """Fill `target` in C order, starting at the file's element `value_offset`."""
                is_direct = target.flags.c_contiguous and target.dtype == self.dtype
                buffer = target if is_direct else np.empty(target.shape, self.dtype)
                file.seek(self._data_offset + value_offset * self.dtype.itemsize)
                if file.readinto(buffer.reshape(-1).view(np.uint8).data) < buffer.nbytes:
                    raise EOFError("it is truncated.")
                if not is_direct:
                    target[...] = buffer

            if self._is_column_major:
                for position, column in enumerate(out.T):
                    read_values(position * self.shape[0] + first_row, column)
                return
            values_per_row = out[:1].size
            block_rows = len(out) if out.flags.c_contiguous else max(64, TRANSPOSE_BLOCK_VALUES // values_per_row)
            for block in split_range(len(out), block_rows):
                read_values((first_row + block.start) * values_per_row, out[block])
