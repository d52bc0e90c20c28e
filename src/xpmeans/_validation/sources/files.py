"""Several npy or Parquet files as one matrix, which is an array store for `StoreSource`."""

import glob
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._validation.errors import RowValueError
from xpmeans._validation.sources.npy import NPY_SIGNATURE, NpyFile
from xpmeans._validation.sources.parquet import PARQUET_SIGNATURE, ParquetFile, SpillError, SpillFile

SHARD_SUFFIXES = ".npy", ".parquet", ".pq"  # of the files that are read from a directory

type PathLike = str | os.PathLike[str]


def open_shards(paths: PathLike | Iterable[PathLike], column: str | Sequence[str] | None = None) -> FileShards:
    """Open npy or Parquet files as one matrix, which `KMeans` and `MiniBatchKMeans` stream from disk.

    Parameters
    ----------
    paths : path, glob pattern, or list of paths
        The files of a pattern or a directory are in natural order, so "part2" precedes "part10". A list keeps its
        order.
    column : str or list of str, optional
        The Parquet column of vectors, or several columns of numbers or vectors. By default, the only column of
        vectors, or all columns if there is none.

    Returns
    -------
    FileShards
        A read-only matrix with `shape` and `dtype`. Indexing reads rows, and `paths` and `row_counts` list the files.

    Raises
    ------
    ValueError
        If a file is missing or unreadable, or differs from the first in width or dtype.

    Examples
    --------
    >>> import tempfile, numpy as np, xpmeans
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     np.save(f"{directory}/part2.npy", [[0.0], [1.0]])
    ...     np.save(f"{directory}/part10.npy", [[9.0]])
    ...     X = xpmeans.open_shards(f"{directory}/part*.npy")
    ...     X.shape, xpmeans.KMeans(2, random_state=0).fit_predict(X).tolist()
    ((3, 1), [0, 0, 1])
    """
    if not isinstance(column, Iterable | None):
        raise ValueError(f"column must be the name of a column or a list of names, not {column!r}.")
    return FileShards(find_shard_paths(paths), column)


def find_shard_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return the files of a path, a directory, a glob pattern, or a list of those. Raise `ValueError` for no match."""
    if not isinstance(paths, str | os.PathLike):
        if not isinstance(paths, Iterable) or isinstance(paths, bytes):
            raise ValueError(f"paths must be a path, a glob pattern or a list of paths, not {type(paths).__name__}.")
        if not (found_paths := [path for item in paths for path in find_shard_paths(item)]):
            raise ValueError("paths is empty; pass at least one npy or Parquet file.")
        return found_paths
    path = Path(paths).expanduser()
    if path.is_dir():
        matches = [match for match in path.iterdir() if match.suffix in SHARD_SUFFIXES and match.name[0] not in "._"]
    elif path.exists():
        return [path]
    elif is_glob_pattern(path):
        matches = list(map(Path, glob.glob(str(path), recursive=True)))
    else:
        raise ValueError(f"The shard {path} does not exist.")
    if not (files := [match for match in matches if not match.is_dir()]):
        raise ValueError(f"No npy or Parquet file {'is in' if path.is_dir() else 'matches'} {path}.")
    return sorted(files, key=_build_natural_key)


def is_glob_pattern(path: Path) -> bool:
    """Return whether `path` has wildcards, and is not the name of an existing file."""
    return bool(re.search(r"[*?]|\[.+\]", str(path))) and not path.exists()


def _build_natural_key(path: Path) -> tuple[list[Any], str]:
    """Return a sort key that compares runs of digits as numbers."""
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def read_fingerprint(path: Path) -> tuple[int, int]:
    """Return the current size and modification time of a file."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class FileShards:
    """The rows of several files, as a read-only matrix. `open_shards` creates it.

    Attributes
    ----------
    shape : tuple of int
    dtype : numpy.dtype
    paths : list of Path
        The files, in the order of their rows.
    row_counts : list of int
        The number of rows in each file.
    """

    ndim = 2
    chunks = None  # marks an array store whose blocks may start at any row

    def __init__(self, paths: list[Path], column: str | Sequence[str] | None) -> None:
        self.paths = [path.absolute() for path in paths]
        self._column = column
        self._fingerprints = []
        self._files = []
        spill_file = SpillFile()
        for path in self.paths:
            with _translate_errors(path):
                self._fingerprints.append(read_fingerprint(path))
                self._files.append(_open_file(path, column, spill_file))
        self.row_counts = [file.shape[0] for file in self._files]
        self._offsets = list(accumulate(self.row_counts, initial=0))
        # An empty file, which Spark writes for an empty partition, may have no width.
        first, *others = [index for index, count in enumerate(self.row_counts) if count] or [0]
        self.shape = self._offsets[-1], self._files[first].shape[1]
        self.dtype = self._files[first].dtype.newbyteorder("=")
        for index in others:
            self._check_same_layout(first, index)

    def _check_same_layout(self, first: int, index: int) -> None:
        """Raise `ValueError` unless the files at two indices have the same width, dtype and Parquet columns."""
        expected, actual = (
            {"width": file.shape[1], "dtype": file.dtype.name, "columns": getattr(file, "column_names", None)}
            for file in (self._files[first], self._files[index])
        )
        for name, value in actual.items():
            if value != expected[name] and None not in (value, expected[name]):
                raise ValueError(
                    f"The shard {self.paths[index]} has {name} {value}, "
                    f"but {self.paths[first]} has {name} {expected[name]}."
                )

    def __getitem__(self, key: Any) -> Array:
        """Read the rows at an index, a slice, an array of indices or a mask, and optionally a slice of the columns."""
        rows, *columns = key if isinstance(key, tuple) and key else (key,)
        if rows is Ellipsis:
            rows = slice(None)
        if isinstance(rows, slice) and (row_range := range(len(self))[rows]).step == 1:
            result = np.empty((len(row_range), self.shape[1]), self.dtype)
            self._read_rows(row_range.start, result)
            return result[:, *columns]
        indices = np.arange(len(self))[rows] if isinstance(rows, slice) else self._resolve_indices(np.asarray(rows))
        unique_indices, positions = np.unique(indices, return_inverse=True)
        result = np.empty((len(unique_indices), self.shape[1]), self.dtype)
        run_starts = np.flatnonzero(np.diff(unique_indices, prepend=-2) != 1).tolist()
        for start, stop in pairwise([*run_starts, len(result)]):
            self._read_rows(int(unique_indices[start]), result[start:stop])
        return result[positions.reshape(indices.shape), *columns]

    def _resolve_indices(self, rows: Array) -> Array:
        """Return the non-negative row indices for an array of indices or a mask."""
        n_rows = len(self)
        if rows.dtype == bool and rows.shape == (n_rows,):
            return np.flatnonzero(rows)
        if rows.size and (rows.dtype.kind not in "iu" or rows.min() < -n_rows or rows.max() >= n_rows):
            raise IndexError(f"Row indices must be integers from {-n_rows} to {n_rows - 1}, or a mask of the rows.")
        return rows.astype(np.int64) % max(1, n_rows)

    def _read_rows(self, first_row: int, out: Array) -> None:
        """Fill `out` with the rows from `first_row` on."""
        while len(out):
            index = bisect_right(self._offsets, first_row) - 1
            target, out = np.split(out, [self._offsets[index + 1] - first_row])
            with _translate_errors(path := self.paths[index]):
                self._files[index].read_rows(first_row - self._offsets[index], target)
                if read_fingerprint(path) != self._fingerprints[index]:
                    raise ValueError("it has changed since open_shards was called.")
            first_row += len(target)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the paths, so that another process opens the files again."""
        return FileShards, (self.paths, self._column)

    def __repr__(self) -> str:
        return f"FileShards(n_files={len(self.paths)}, shape={self.shape}, dtype={self.dtype})"


def _open_file(path: Path, column: str | Sequence[str] | None, spill_file: SpillFile) -> NpyFile | ParquetFile:
    """Read the header of a shard. Its signature selects the format."""
    with path.open("rb") as stream:
        signature = stream.read(len(NPY_SIGNATURE))
    if signature.startswith(PARQUET_SIGNATURE):
        return ParquetFile(path, column, spill_file)
    if signature != NPY_SIGNATURE:
        raise ValueError("it is neither an npy nor a Parquet file.")
    if column is not None:
        raise ValueError(f"an npy file has no column {column!r}; omit column.")
    file = NpyFile(path)
    if len(file.shape) != 2 or file.dtype.kind not in "biuf" or file.dtype.itemsize > 8:
        raise ValueError(f"it has shape {file.shape} and dtype {file.dtype}, but a shard is a matrix of real numbers.")
    return file


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Re-raise the errors of reading a shard as a `ValueError` that names it."""
    try:
        yield
    except RowValueError as error:
        message = str(error).removeprefix(error.name)
        raise ValueError(f"The shard {path}{message}") from None
    except MemoryError, ImportError, SpillError:
        raise
    except Exception as error:  # Arrow and its codecs have their own exception types
        raise ValueError(f"The shard {path} cannot be read: {error}") from error
