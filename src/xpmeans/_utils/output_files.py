"""Validation of output paths, and writing several output files atomically."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal

from xpmeans._utils.atomic_write import AtomicWriter

WriteCallback = Callable[[BinaryIO], object]

TABLE_SUFFIXES = ".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".parquet", ".pq", ".npy"


def check_output_paths(output_paths: Iterable[Any], input_paths: Iterable[Any]) -> None:
    """Raise if an output path is not writable, is given twice, or would overwrite an input.

    Call it before a long computation, to fail early.
    """
    resolved_inputs = [_resolve_path(path) for path in input_paths]
    seen_paths = set[Path]()
    for output_path in output_paths:
        path = _resolve_path(output_path)
        if path.is_dir():
            raise OSError(errno.EISDIR, "Output path is a directory", str(output_path))
        if not path.parent.is_dir():
            raise OSError(errno.ENOENT, "Output directory does not exist", str(output_path))
        if path.is_file() and any(input_path.exists() and path.samefile(input_path) for input_path in resolved_inputs):
            raise ValueError(f"{output_path} is the input, and would be overwritten; choose another output path.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise PermissionError(errno.EACCES, "Output path is not writable", str(output_path))
        if path in seen_paths:
            raise ValueError(f"{output_path} is given for two outputs; each output needs its own path.")
        seen_paths.add(path)


def check_not_table_suffix(output_path: Any, kind: Literal["report", "model"]) -> None:
    """Raise `ValueError` if `output_path`, or the file that it links to, has the extension of a table."""
    for path in Path(output_path), _resolve_path(output_path):
        if path.suffix.lower() in TABLE_SUFFIXES:
            raise ValueError(
                f"The {kind} cannot be written to {path}, because {path.suffix} is the extension of a table; "
                f"use a path that ends in {'.html' if kind == 'report' else '.xpm'}."
            )


def write_outputs_atomically(outputs: Sequence[tuple[Any, WriteCallback]], input_paths: Iterable[Any] = ()) -> None:
    """Write each (path, callback) pair. No existing file is replaced until all the outputs are complete."""
    check_output_paths([path for path, _ in outputs], input_paths)
    with AtomicWriter() as writer:
        for output_path, write_content in outputs:
            path = _resolve_path(output_path)
            if _is_special_file(path):  # it must not be replaced by a regular file
                with open(output_path, "wb") as stream:
                    write_content(stream)
                continue
            try:
                with writer.open(path) as file:
                    if path.exists():
                        shutil.copymode(path, file.name)
                    write_content(file)
            except OSError as error:  # name the output path instead of the temporary file
                raise OSError(error.errno, error.strerror or str(error), str(output_path)) from error


def _resolve_path(path: Any) -> Path:
    """Return the absolute path with symbolic links resolved, except a link to a pipe, whose target has no path."""
    expanded_path = Path(path).expanduser()
    return expanded_path.absolute() if _is_special_file(expanded_path) else expanded_path.resolve()


def _is_special_file(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or a socket."""
    return path.exists() and not (path.is_file() or path.is_dir())
