"""Variables of the netCDF4 library, presented as array stores."""

import threading
from typing import Any

from xpmeans._utils.array_api import Array
from xpmeans._validation.loading import fill_mask_with_nan

_READ_LOCK = threading.Lock()  # the netCDF C library is not thread-safe, even for different files


class NetcdfStore:
    """A netCDF variable with the attributes of an HDF5 dataset. With `fills_nan`, masked entries are read as NaN."""

    def __init__(self, variable: Any, *, fills_nan: bool = False) -> None:
        self._variable = variable
        self._fills_nan = fills_nan
        with _READ_LOCK:
            self.shape = variable.shape
            chunking = variable.chunking()
            self.name = f"{variable.name} in {variable.group().filepath()}"
        self.chunks = chunking if isinstance(chunking, list) else None
        self.dtype = self[:1].dtype  # `variable.dtype` is that of the packed values

    def __getitem__(self, rows: Any) -> Array:
        with _READ_LOCK:
            block = self._variable[rows]
        return fill_mask_with_nan(block) if self._fills_nan else block

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[...]

    def __str__(self) -> str:
        return self.name
