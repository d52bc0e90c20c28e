"""Several Parquet or npy files with the same columns, read as one table."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from xpmeans._validation.parameters import Resources
from xpmeans.tables._readers.batches import BatchLoader, BatchReader, FileBatchReader, create_file_reader
from xpmeans.tables._readers.table import Table, check_shape_limits


class ShardBatchReader(BatchReader):
    """Streams the batches of one file after another."""

    def __init__(self, paths: list[Path], resources: Resources) -> None:
        self.source_name = f"{paths[0].name} to {paths[-1].name}"
        self.n_threads = resources.n_threads
        readers = [create_file_reader(path, resources) for path in paths]
        # An empty file, which Spark writes for an empty partition, may have no column types.
        self._readers = [reader for reader in readers if reader.n_rows]
        if not self._readers:
            raise ValueError(f"There are no data rows in {self.source_name}.")
        for reader in self._readers[1:]:
            _check_same_layout(self._readers[0], reader)
        self.n_rows = sum(reader.n_rows for reader in readers)
        self.n_bytes = sum(reader.n_bytes for reader in readers)
        self._shard_sizes = [(reader.source_name, reader.n_rows) for reader in self._readers]

    def iter_loaders(self, positions: Collection[int] | None) -> Iterator[tuple[int, BatchLoader]]:
        shard_offset = 0
        for reader in self._readers:
            for row_offset, load_batch in reader.iter_loaders(positions):
                yield shard_offset + row_offset, partial(self._load_batch, load_batch)
            shard_offset += reader.n_rows

    def _load_batch(self, load_batch: BatchLoader) -> Table:
        return replace(load_batch(), source_name=self.source_name, shard_sizes=self._shard_sizes)

    def check_unchanged(self) -> None:
        for reader in self._readers:
            reader.check_unchanged()

    def expose_index_levels(self, names: Collection[str]) -> None:
        for reader in self._readers:
            reader.expose_index_levels(names)

    def load_table(self) -> Table:
        """Read all the rows into one `Table`."""
        table = _concatenate_tables(list(self.map_batches(lambda batch: batch)))
        check_shape_limits(self.source_name, table.n_rows, len(table.raw_columns))
        return table


def _check_same_layout(first: FileBatchReader, other: FileBatchReader) -> None:
    """Raise `ValueError` unless two files have the same format, columns and types."""
    expected_layout = first.describe_layout()
    for name, value in other.describe_layout().items():
        if value != (expected := expected_layout[name]):
            raise ValueError(f"The shard {other.path} has {name} {value}, but {first.path} has {name} {expected}.")


def _concatenate_tables(tables: Sequence[Table]) -> Table:
    """Return one table with the rows of `tables`, without a copy. The index is kept if all of them have one."""
    columns = [
        pa.chunked_array([chunk for cells in column_parts for chunk in cells.chunks])
        for column_parts in zip(*(table.raw_columns for table in tables), strict=True)
    ]
    indexes = [table.index for table in tables if table.index is not None]
    index = _concatenate_tables(indexes) if len(indexes) == len(tables) else None
    return replace(tables[0], raw_columns=columns, data_row_indices=np.arange(len(columns[0])), index=index)
