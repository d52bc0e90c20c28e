"""Errors that locate an invalid value, so that a check of one block can report the row index in the whole matrix."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

_SHARDED_ARGUMENTS = ("X", "sample_weight")


class RowValueError(ValueError):
    """An invalid value at a known row of the argument `name`.

    The message is "{name} has {problem} at row {row}, column {column}; {remedy}". `column` is None for a vector.
    `block` is set if `row` is relative to the start of that block.
    """

    def __init__(self, name: str, problem: str, position: Sequence[Any], remedy: str, block: int | None = None) -> None:
        self.name = name
        self.problem = problem
        self.row = int(position[0])
        self.column = int(position[1]) if len(position) > 1 else None
        self.remedy = remedy
        self.block = block
        location = f"row {self.row}" if block is None else f"row {self.row} of block {block}"
        if self.column is not None:
            location += f", column {self.column}"
        super().__init__(f"{name} has {problem} at {location}; {remedy}")

    def __reduce__(self) -> tuple[Any, ...]:
        """Support pickling, which Dask workers use to send exceptions."""
        return type(self), (self.name, self.problem, self._get_position(), self.remedy, self.block)

    def with_row(self, row: int, block: int | None = None) -> Self:
        """Return a copy with another `row` and `block`."""
        return type(self)(self.name, self.problem, (row, *self._get_position()[1:]), self.remedy, block)

    def _get_position(self) -> tuple[int, ...]:
        return (self.row,) if self.column is None else (self.row, self.column)


@contextmanager
def offset_error_rows(first_row: float, block: int = 0) -> Iterator[None]:
    """Add `first_row`, the offset of a block, to the row of a `RowValueError` about `X` or `sample_weight`.

    `first_row` is NaN if the sizes of the preceding blocks are unknown. The error then names the index `block`.
    """
    try:
        yield
    except RowValueError as error:
        if error.name not in _SHARDED_ARGUMENTS:
            raise
        if math.isnan(first_row):
            raise error.with_row(error.row, block) from None
        raise error.with_row(error.row + int(first_row)) from None
