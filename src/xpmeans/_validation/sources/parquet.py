"""Reading ranges of rows from a Parquet file, as a matrix."""

import shutil
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._validation.errors import RowValueError, offset_error_rows
from xpmeans._validation.vector_columns import convert_vector_column, is_arrow_number_type, is_arrow_vector_type

PARQUET_SIGNATURE = b"PAR1"
BATCH_VALUES = 2**18
# With a buffer, a column is read page by page, however large its row group is.
STREAMING_OPTIONS = {"buffer_size": 2**16, "pre_buffer": False}
MAX_UNCACHED_GROUP_BYTES = 2**26  # a read decodes its row group from the start, which is too slow for a larger one


class SpillError(OSError):
    """A failure of the temporary file, as opposed to the input file."""


class SpillFile:
    """Decoded row groups in an unnamed temporary file, which is deleted however the process ends.

    Parquet can only be decoded from the start of a row group, and decoding takes longer than a k-means iteration.
    """

    def __init__(self) -> None:
        self.n_bytes = 0  # reserved so far
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        self._has_space: bool | None = None

    def reserve_bytes(self, n_bytes: int) -> int:
        """Return the offset of a new region. It takes no disk space until it is written."""
        self.n_bytes += n_bytes
        return self.n_bytes - n_bytes

    @property
    def has_space(self) -> bool:
        """Whether all regions fit in half of the free disk space. It is decided once, after the last reservation."""
        if self._has_space is None:
            self._has_space = 2 * self.n_bytes <= shutil.disk_usage(tempfile.gettempdir()).free
        return self._has_space

    def write_rows(self, offset: int, rows: Array) -> None:
        """Write the C-contiguous `rows` at the byte `offset`."""
        with self._lock:
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(prefix="xpmeans-")  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                self._file.seek(offset)
                self._file.write(rows.reshape(-1).view(np.uint8).data)
                self._file.flush()
            except OSError as error:
                raise SpillError(
                    f"Reading Parquet shards needs a temporary file of up to {self.n_bytes / 1e9:,.1f} GB in "
                    f"{tempfile.gettempdir()}, and writing it failed: {error.strerror or error}. Free disk space "
                    "there, or set TMPDIR to a directory on another disk."
                ) from error

    def read_rows(self, offset: int, out: Array) -> None:
        """Fill `out` with the rows that were written at the byte `offset`."""
        assert self._file is not None
        with self._lock:  # `memmap` moves the file position
            rows = np.memmap(self._file, out.dtype, "r", offset, out.shape)
        out[...] = rows


class ParquetFile:
    """One vector column of a Parquet file, or its numeric columns, as a matrix."""

    def __init__(self, path: Path, column: str | Sequence[str] | None, spill_file: SpillFile) -> None:
        self._path = path
        self._spill_file = spill_file
        with self._open_file() as file:
            metadata = file.metadata
            self.column_names = _select_columns(file.schema_arrow, column)
            types = [file.schema_arrow.field(name).type for name in self.column_names]
            first_batch = next(file.iter_batches(1, columns=self.column_names, use_threads=False), None)
        self._widths: list[int | None] = [None] * len(types)
        if first_batch is not None:
            self._widths = [block.shape[1] for block in self._convert_columns(first_batch)]
        self.dtype = np.result_type(*map(_get_numpy_dtype, types))
        self.shape = metadata.num_rows, sum(width or 0 for width in self._widths)
        group_sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        self._group_offsets = list(accumulate(group_sizes, initial=0))
        self._group_locks = [threading.Lock() for _ in group_sizes]
        self._spilled_groups = set[int]()
        self._row_bytes = self.shape[1] * self.dtype.itemsize
        self._spill_offset = spill_file.reserve_bytes(self.shape[0] * self._row_bytes)

    def read_rows(self, first_row: int, out: Array) -> None:
        """Fill `out`, (n_rows, n_features), with the rows from `first_row` on."""
        offsets = self._group_offsets
        while len(out):
            group = bisect_right(offsets, first_row) - 1
            target, out = np.split(out, [offsets[group + 1] - first_row])
            group_bytes = (offsets[group + 1] - offsets[group]) * self._row_bytes
            if self._spill_file.has_space or group_bytes > MAX_UNCACHED_GROUP_BYTES:
                self._spill_group(group)
                self._spill_file.read_rows(self._spill_offset + first_row * self._row_bytes, target)
            else:
                self._decode_rows(group, first_row, target)
            first_row += len(target)

    def _spill_group(self, group: int) -> None:
        """Decode a row group into the temporary file, unless it is there."""
        with self._group_locks[group]:
            if group not in self._spilled_groups:
                for start, rows in self._iter_batches(group):
                    self._spill_file.write_rows(self._spill_offset + start * self._row_bytes, rows)
                self._spilled_groups.add(group)

    def _decode_rows(self, group: int, first_row: int, out: Array) -> None:
        """Fill `out` with rows of one row group, without the temporary file."""
        for start, rows in self._iter_batches(group):
            overlap = rows[max(0, first_row - start) : first_row + len(out) - start]
            out[max(0, start - first_row) :][: len(overlap)] = overlap
            if start + len(rows) >= first_row + len(out):
                return

    def _iter_batches(self, group: int) -> Iterator[tuple[int, Array]]:
        """Yield the index of the first row, and the rows, of each batch of a row group."""
        start, stop = self._group_offsets[group : group + 2]
        batch_rows = max(1, BATCH_VALUES // self.shape[1])
        with self._open_file() as file:
            for batch in file.iter_batches(batch_rows, [group], self.column_names, use_threads=False):
                with offset_error_rows(start):
                    blocks = self._convert_columns(batch)
                    rows = blocks[0] if len(blocks) == 1 else np.hstack(blocks)
                    if self.dtype.kind != "f" and rows.dtype.kind == "f":
                        position = np.argwhere(np.isnan(rows))[0].tolist()
                        raise RowValueError("X", "a null", position, "only columns of floats may have missing values.")
                yield start, np.ascontiguousarray(rows, self.dtype)
                start += len(rows)
        if start != stop:
            raise EOFError(f"row group {group} ends at row {start:,}, but its metadata declares {stop:,}.")

    def _convert_columns(self, batch: Any) -> list[Array]:
        """Return a matrix for each selected column of an Arrow record batch."""
        columns = (batch[name] for name in self.column_names)
        return [
            convert_vector_column(column, "X", width)
            if is_arrow_vector_type(column.type)
            else (column.cast("float64", safe=False) if column.null_count else column).to_numpy(False)[:, None]
            for column, width in zip(columns, self._widths, strict=True)
        ]

    def _open_file(self) -> Any:
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise ImportError("Parquet shards require pyarrow; install it: pip install pyarrow") from error
        return pyarrow.parquet.ParquetFile(self._path, **STREAMING_OPTIONS)


def _get_numpy_dtype(arrow_type: Any) -> np.dtype[Any]:
    """Return the dtype of the values of a numeric or vector type."""
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    name = str(getattr(arrow_type, "value_type", arrow_type))
    return np.dtype({"halffloat": "float16", "float": "float32"}.get(name, name))


def _select_columns(schema: Any, column: str | Sequence[str] | None) -> list[str]:
    """Return the names in `column`; by default the only vector column, or else all columns except a pandas index."""
    if column is not None:
        names = [column] if isinstance(column, str) else list(column)
    elif not (names := [field.name for field in schema if is_arrow_vector_type(field.type)]):
        index_columns = (schema.pandas_metadata or {}).get("index_columns", ())
        names = [name for name in schema.names if name not in index_columns]
    elif len(names) > 1:
        raise ValueError(f"it has the vector columns {names}; pass one as column.")
    for name in names:
        if schema.names.count(name) != 1:
            raise ValueError(f"it has no single column {name!r}; its columns are {schema.names}.")
        if not (is_arrow_number_type(arrow_type := schema.field(name).type) or is_arrow_vector_type(arrow_type)):
            raise ValueError(f"column {name!r} has type {arrow_type}; pass a column of vectors or numbers as column.")
    if not names:
        raise ValueError("no column is selected.")
    return names
