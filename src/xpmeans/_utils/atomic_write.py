"""Atomic file writes: write to a temporary file in the same directory, fsync it, then rename it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Self


class AtomicWriter:
    """Context manager that replaces its target files only after all of them are completely written.

    If the `with` block raises, every target is left unchanged and the temporary files are deleted::

        with AtomicWriter() as writer, writer.open(path) as file:
            file.write(content)
    """

    def __init__(self) -> None:
        self._temporary_paths: dict[Path, Path] = {}  # by target path; complete files only
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if error_type is None:
                for path, temporary_path in self._temporary_paths.items():
                    temporary_path.replace(path)

    @contextmanager
    def open(self, path: Path, *, fixed_name: bool = False) -> Iterator[BinaryIO]:
        """Open the temporary file that will replace `path`; flush and fsync it at the end of the block.

        By default its name is random, so concurrent writers do not collide. With `fixed_name` it is `.<name>.tmp`,
        so the next write removes the temporary file that a killed process left behind.
        """
        if fixed_name:
            temporary_path = path.with_name(f".{path.name}.tmp")
            temporary_path.unlink(missing_ok=True)
        else:
            temporary_path = path.with_name(f".xpmeans-{os.urandom(8).hex()}.tmp")
        self._cleanup.callback(temporary_path.unlink, missing_ok=True)
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        self._temporary_paths[path] = temporary_path
