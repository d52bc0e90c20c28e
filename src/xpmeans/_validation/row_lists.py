"""Conversion of a long list of rows to a matrix, in about 60% of the time of `np.asarray`."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import starmap
from typing import Any

import numpy as np

from xpmeans._utils.array_api import Array

MIN_ROWS = 1024
_STRUCT_CODES: dict[type, str] = {int: "q", float: "d"}


def try_stack_rows(rows: Sequence[Any]) -> Array | None:
    """Return a matrix for many NumPy vectors or lists of Python numbers of equal length, and otherwise None."""
    if len(rows) < MIN_ROWS or type(rows[0]) not in (list, tuple, np.ndarray):
        return None
    row_types = set(map(type, rows))
    with suppress(TypeError, ValueError, OverflowError, struct.error), np.errstate(all="ignore"):
        if row_types == {np.ndarray} and rows[0].ndim == 1 and len(set(map(len, rows))) == 1:
            return np.concatenate(rows).reshape(len(rows), len(rows[0]))
        if row_types <= {list, tuple} and rows[0] and set(map(type, rows[0])) <= _STRUCT_CODES.keys():
            # The type of the sum reveals any other number, whose imaginary part `struct` might drop.
            code = _STRUCT_CODES.get(type(sum(map(sum, rows))))
            if code is not None:
                packer = struct.Struct(f"{len(rows[0])}{code}")
                packed_rows = np.fromiter(starmap(packer.pack, rows), f"V{packer.size}", len(rows))
                return packed_rows.view(np.dtype(code).str).reshape(len(rows), -1)
    return None
