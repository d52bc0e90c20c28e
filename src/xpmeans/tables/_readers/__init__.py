"""Readers that turn a file, data frame or array into a `Table`, or a large file into a `BatchReader`."""

import os
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

from xpmeans._validation.parameters import Resources
from xpmeans._validation.sources.files import find_shard_paths, is_glob_pattern
from xpmeans.tables._readers.batches import BatchReader, is_too_large_to_load, open_file_reader_if_large
from xpmeans.tables._readers.delimited import read_delimited
from xpmeans.tables._readers.shards import ShardBatchReader
from xpmeans.tables._readers.table import MAX_FILE_BYTES, ReadOptions, Table, check_byte_limit
from xpmeans.tables._readers.typed import convert_to_table, is_npy, is_parquet, read_npy, read_parquet
from xpmeans.tables._readers.workbook import read_workbook

__all__ = [
    "BatchReader",
    "ReadOptions",
    "Table",
    "TableSource",
    "find_input_paths",
    "is_path",
    "open_batch_reader_if_large",
    "open_table",
]

TableSource = Table | BatchReader

COMPRESSION_SIGNATURES = b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"  # gzip, bzip2, xz, Zstandard
WORKBOOK_SIGNATURES = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # ZIP (xlsx), OLE2 (xls)
BINARY_SUFFIXES = ".xlsx", ".parquet", ".npy"


def is_path(source: Any) -> bool:
    """Return whether `source` is a file path, as opposed to in-memory data."""
    return isinstance(source, str | os.PathLike)


def find_input_paths(source: Any) -> list[Path]:
    """Return the files of a path, a glob pattern, a directory or a list of `Path`, and none for data in memory."""
    if isinstance(source, list) and source and all(isinstance(item, os.PathLike) for item in source):
        return find_shard_paths(source) if len(source) > 1 else find_input_paths(source[0])
    if not is_path(source):
        return []
    if (path := Path(source).expanduser()).is_dir():
        with suppress(ValueError):  # without shards, reading it reports that it is a directory
            return find_shard_paths(path)
    return find_shard_paths(path) if is_glob_pattern(path) else [path]


def open_batch_reader_if_large(source: Any, resources: Resources) -> BatchReader | None:
    """Return a `BatchReader` if `source` is Parquet or npy files that are too large to load, and otherwise None."""
    paths = find_input_paths(source)
    if len(paths) < 2:
        return open_file_reader_if_large(paths[0], resources) if paths else None
    reader = ShardBatchReader(paths, resources)
    return reader if is_too_large_to_load(reader.n_bytes, resources) else None


def open_table(source: Any, options: ReadOptions, resources: Resources) -> TableSource:
    """Load files, a data frame or an array as a `Table`. Large Parquet or npy files give a `BatchReader` instead."""
    options = _validate_options(options)
    if batch_reader := open_batch_reader_if_large(source, resources):
        return batch_reader
    match find_input_paths(source):
        case []:
            table = convert_to_table("the table", source)
        case [path]:
            table = _read_file(path, options, resources.n_threads)
        case paths:
            table = ShardBatchReader(paths, resources).load_table()
    table.n_threads = resources.n_threads
    if not table.n_rows:
        raise ValueError(f"There are no data rows in {table.source_name}.")
    return table


def _validate_options(options: ReadOptions) -> ReadOptions:
    """Check `header`, `separator` and `decimal`, and return `options` with the aliases of the tab resolved."""
    header = options.header
    separator = "\t" if options.separator in ("tab", "\\t") else options.separator
    if not (header is None or isinstance(header, bool) or (isinstance(header, Integral) and header > 0)):
        raise ValueError(f"header must be a row number starting at 1, or False for no header, not {header!r}.")
    if separator is not None and (len(separator) != 1 or not separator.isascii() or separator in '"\r\n'):
        raise ValueError(f"separator must be one character, such as ';' or 'tab', not {separator!r}.")
    if options.decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {options.decimal!r}.")
    return options._replace(separator=separator)


def _read_file(path: Path, options: ReadOptions, n_threads: int | None) -> Table:
    """Load a whole file. Its signature selects the reader, because exported files often have the wrong extension."""
    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        check_byte_limit(path.name, file_size)
        # A pipe reports a size of 0.
        content = file.read(file_size or MAX_FILE_BYTES + 1) if file_size or not path.is_file() else b""
    check_byte_limit(path.name, len(content))
    if not content:
        raise ValueError(f"{path.name} is empty.")
    if content.startswith(COMPRESSION_SIGNATURES):
        raise ValueError(f"{path.name} is compressed; decompress it first.")
    if content.startswith(WORKBOOK_SIGNATURES):
        return read_workbook(path.name, content, options)
    if is_npy(content):
        return read_npy(path.name, content)
    if is_parquet(content):
        return read_parquet(path.name, content)
    if path.suffix.lower() in BINARY_SUFFIXES and b"\0" in content[:1024]:
        raise ValueError(f"{path.name} is corrupt: it does not start with the signature of a {path.suffix} file.")
    return read_delimited(path.name, content, options, n_threads)
