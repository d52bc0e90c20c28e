"""Streaming of Parquet and npy files that are too large to load, as one `Table` for each batch of rows."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from xpmeans._utils.parallel import ThreadExecutor, count_available_cores, split_range
from xpmeans._validation.parameters import Resources
from xpmeans._validation.sources.files import read_fingerprint
from xpmeans._validation.sources.npy import NpyFile
from xpmeans._validation.sources.parquet import STREAMING_OPTIONS
from xpmeans.tables._parsing.cell_formats import normalize_text
from xpmeans.tables._readers.pandas_index import (
    GENERATED_NAME_REGEX,
    find_index_fields,
    move_index_to_columns,
    slice_metadata,
)
from xpmeans.tables._readers.table import MAX_CELLS, MAX_COLUMNS, Table, check_shape_limits
from xpmeans.tables._readers.typed import convert_parquet_table, convert_to_table, is_npy, is_parquet, requires_pandas

DEFAULT_MAX_LOADED_BYTES = 10**9  # counting 8 bytes per cell
MAX_BATCH_BYTES = 2**24
MIN_BATCH_ROWS = 256
MAX_THREADS = 4
BATCHES_IN_MEMORY = 16  # each thread holds one batch and a few copies of it

BatchLoader = Callable[[], Table]


def map_in_threads[Item, T](function: Callable[[Item], T], items: Iterable[Item], n_threads: int | None) -> Iterator[T]:
    """Apply `function` to `items` in threads and yield the results in order, buffering one result per thread."""
    n_threads = min(MAX_THREADS, n_threads or count_available_cores())
    with ThreadExecutor(n_threads) as pool:
        yield from pool.map(function, items, buffersize=n_threads)


class BatchReader:
    """A source that is read again, in batches of rows, on every pass."""

    source_name: str
    n_threads: int | None
    n_rows: int
    n_bytes: int  # the estimated size in memory
    original: BatchReader | None = None  # as in `Table`

    def map_batches[T](self, function: Callable[[Table], T], positions: Collection[int] | None = None) -> Iterator[T]:
        """Yield `function` of each batch, in order, processing a few batches at a time in threads.

        If `positions` is given, the other columns of a batch may be all null.
        """

        def process_batch(offset_and_loader: tuple[int, BatchLoader]) -> T:
            row_offset, load_batch = offset_and_loader
            batch = load_batch()
            batch.row_offset = row_offset
            batch.n_threads = 1
            return function(batch)

        self.check_unchanged()
        yield from map_in_threads(process_batch, self.iter_loaders(positions), self.n_threads)
        self.check_unchanged()

    def get_first_batch(self) -> Table:
        """Read the first batch, with all its columns."""
        self.check_unchanged()
        _, load_batch = next(self.iter_loaders(None))
        return load_batch()

    def iter_loaders(self, positions: Collection[int] | None) -> Iterator[tuple[int, BatchLoader]]:
        """Yield each batch's row offset, and a function that finishes loading the batch in any thread."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Raise `ValueError` if a file was modified after it was opened."""
        raise NotImplementedError

    def expose_index_levels(self, names: Collection[str]) -> None:
        """Read the index levels with these normalized `names` as columns from now on, if the source has an index."""


class FileBatchReader(BatchReader):
    """Streams one file."""

    format_name: str  # for error messages

    def __init__(self, path: Path, resources: Resources) -> None:
        self.source_name = path.name
        self.n_threads = resources.n_threads
        self.path = path.resolve()
        self._fingerprint = read_fingerprint(self.path)
        with self._translate_read_errors():
            self.n_rows, n_columns, uncompressed_bytes = self._read_metadata()
        if n_columns > MAX_COLUMNS:
            check_shape_limits(self.source_name, self.n_rows, n_columns)
        self.n_bytes = max(uncompressed_bytes, 8 * self.n_rows * n_columns)
        batch_bytes = min(MAX_BATCH_BYTES, (resources.working_memory or DEFAULT_MAX_LOADED_BYTES) // BATCHES_IN_MEMORY)
        self._rows_per_batch = max(MIN_BATCH_ROWS, batch_bytes * self.n_rows // max(1, self.n_bytes))

    def describe_layout(self) -> dict[str, Any]:
        """Return the properties that all shards of a table must share, by name. Each determines the later names."""
        raise NotImplementedError

    def _read_metadata(self) -> tuple[int, int, int]:
        """Read the file's metadata, and return its numbers of rows, columns and uncompressed bytes."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        with self._translate_read_errors():
            fingerprint = read_fingerprint(self.path)
        if fingerprint != self._fingerprint:
            raise ValueError(f"{self.source_name} has changed since it was first read; cluster or label it again.")

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        """Re-raise I/O and decoding errors as a `ValueError` that names the file."""
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, EOFError) as error:
            raise ValueError(f"{self.source_name} cannot be read as {self.format_name}: {error}") from error


class ParquetBatchReader(FileBatchReader):
    """Streams a Parquet file, decoding only the requested columns where possible."""

    format_name = "Parquet"
    _exposed_levels: Collection[str] = ()

    def expose_index_levels(self, names: Collection[str]) -> None:
        self._exposed_levels = names

    def describe_layout(self) -> dict[str, Any]:
        types = {field.name: field.type for field in self._schema if not GENERATED_NAME_REGEX.fullmatch(field.name)}
        return {"format": "Parquet", "columns": list(types)} | {f"for {name!r} the type": types[name] for name in types}

    def _read_metadata(self) -> tuple[int, int, int]:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(self.path) as file:
            self._metadata = file.metadata
            self._schema = file.schema_arrow
        row_groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        n_bytes = 0
        for row_group in row_groups:  # a column of vectors has many values in each row, and may be well compressed
            n_values = sum(row_group.column(index).num_values for index in range(row_group.num_columns))
            n_bytes += max(row_group.total_byte_size, 8 * n_values)
        return self._metadata.num_rows, len(self._schema), n_bytes

    def iter_loaders(self, positions: Collection[int] | None) -> Iterator[tuple[int, BatchLoader]]:
        import pyarrow.parquet

        names = self._schema.names
        # Arrow selects columns by name, and interprets a dot as a path into a nested column.
        can_select = len(set(names)) == len(names) and "." not in "".join(names) and not requires_pandas(self._schema)
        index_fields = find_index_fields(self._schema)
        data_names = [name for name in names if name not in index_fields]
        selected_names = None
        if can_select and positions and max(positions) < len(data_names):  # a later position is an index level
            selected_names = [data_names[position] for position in sorted(positions)]
        file_options = {"metadata": self._metadata, **STREAMING_OPTIONS}
        use_threads = self.n_threads != 1
        with self._translate_read_errors(), pyarrow.parquet.ParquetFile(self.path, **file_options) as file:
            start = stop = 0
            record_batches = []
            for record_batch in file.iter_batches(
                self._rows_per_batch, columns=selected_names, use_threads=use_threads
            ):
                # With a dictionary column, a record batch ends at every row group, so short ones are combined.
                record_batches.append(record_batch)
                stop += len(record_batch)
                if 2 * (stop - start) > self._rows_per_batch or stop == self.n_rows:
                    yield start, partial(self._load_batch, pa.Table.from_batches(record_batches), slice(start, stop))
                    start = stop
                    record_batches = []
            if stop != self.n_rows:
                raise EOFError(f"it has {stop:,} rows, but its metadata declares {self.n_rows:,}.")

    def _load_batch(self, arrow_table: pa.Table, rows: slice) -> Table:
        """Convert the decoded `rows` to a `Table`, with nulls in the columns that were not selected."""
        names = self._schema.names
        if arrow_table.num_columns < len(names):
            column_by_name = dict(zip(arrow_table.column_names, arrow_table.columns, strict=True))
            null_column = pa.nulls(len(arrow_table))
            arrow_table = pa.table([column_by_name.get(name, null_column) for name in names], names=names)
        arrow_table = arrow_table.replace_schema_metadata(slice_metadata(self._schema, rows, self.n_rows))
        with self._translate_read_errors():
            return move_index_to_columns(convert_parquet_table(self.source_name, arrow_table), self._exposed_levels)


class NpyBatchReader(FileBatchReader):
    """Streams a 1-D, 2-D or structured array from an npy file."""

    format_name = "an array of numbers or strings"

    def _read_metadata(self) -> tuple[int, int, int]:
        self._file = file = NpyFile(self.path)
        if len(file.shape) not in (1, 2):
            raise ValueError(f"it has shape {file.shape}, but a table must be 1-D or 2-D.")
        n_columns = file.shape[1] if len(file.shape) == 2 else len(file.dtype.names or ()) or 1
        return file.shape[0], n_columns, math.prod(file.shape) * file.dtype.itemsize

    def describe_layout(self) -> dict[str, Any]:
        width = self._file.shape[1] if len(self._file.shape) == 2 else 1
        return {"format": "npy", "width": width, "dtype": self._file.dtype.newbyteorder("=")}

    def iter_loaders(self, positions: Collection[int] | None) -> Iterator[tuple[int, BatchLoader]]:
        row_slices = split_range(self.n_rows, self._rows_per_batch)
        return ((rows.start, partial(self._load_batch, rows)) for rows in row_slices)

    def _load_batch(self, rows: slice) -> Table:
        """Read `rows` into a column-major array, and convert it to a `Table`."""
        batch = np.empty((rows.stop - rows.start, *self._file.shape[1:]), self._file.dtype, order="F")
        with self._translate_read_errors():
            self._file.read_rows(rows.start, batch)
            return convert_to_table(self.source_name, batch)


def expose_index_levels(source: Table | BatchReader, names: list[str]) -> Table | BatchReader:
    """Return `source` with the index levels in `names` as columns, so that an option or a model can refer to them."""
    if isinstance(source, BatchReader):
        source.expose_index_levels(set(map(normalize_text, names)))
    elif source.index is not None:
        return move_index_to_columns(source, set(map(normalize_text, names)))
    return source


def create_file_reader(path: Path, resources: Resources) -> FileBatchReader:
    """Return the reader of a Parquet or npy file. Raise `ValueError` for any other."""
    if is_parquet(signature := _read_signature(path)):
        return ParquetBatchReader(path, resources)
    if not is_npy(signature):
        raise ValueError(f"{path} is neither a Parquet nor an npy file, and only those can be read as shards.")
    return NpyBatchReader(path, resources)


def is_too_large_to_load(n_bytes: int, resources: Resources) -> bool:
    """Return whether a table that takes `n_bytes` in memory is streamed."""
    return n_bytes > min(resources.working_memory or DEFAULT_MAX_LOADED_BYTES, 8 * MAX_CELLS)


def open_file_reader_if_large(path: Path, resources: Resources) -> BatchReader | None:
    """Return a `BatchReader` for a Parquet or npy file that is too large to load, and None for any other file."""
    if not os.path.isfile(path):  # a pipe can be read only once
        return None
    signature = _read_signature(path)
    # An npy cell takes at least one byte, so the file size bounds the loaded size. Parquet compression has no bound.
    if not (is_parquet(signature) or (is_npy(signature) and is_too_large_to_load(8 * path.stat().st_size, resources))):
        return None
    reader = create_file_reader(path, resources)
    return reader if is_too_large_to_load(reader.n_bytes, resources) and reader.n_rows > 1 else None


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)
