"""The disk cache of compiled kernels. It is only an optimization: any failure to read or write is a cache miss."""

import contextlib
import hashlib
import pickle
import re
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

from xpmeans._backends.cpu.dispatcher import USES_JIT_PIPELINE
from xpmeans._utils.atomic_write import AtomicWriter

CHECKSUM_BYTES = 4

_SOURCE_ROOT = Path(__file__).parents[3]
_PIPELINE_MODULE = "xpmeans._backends.cpu.jit.pipeline"  # its import is indented, which the pattern does not match
_IMPORT_PATTERN = re.compile(rb"^from (xpmeans[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class _ExistingDirectoryLocator(caching.UserProvidedCacheLocator):
    """Accepts a filled `NUMBA_CACHE_DIR` that is read-only, as in a container. Numba's own locators skip it."""

    def ensure_cache_path(self) -> None:
        if not Path(self.get_cache_path()).is_dir():
            super().ensure_cache_path()


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (_ExistingDirectoryLocator, *caching.CompileResultCacheImpl._locator_classes)


class KernelCache(caching.FunctionCache):
    """Numba's cache, with one self-contained file per signature and CPU.

    Numba's own layout is an index that maps signatures to numbered data files. Concurrent processes pick the same
    number, which pairs one's signature with the other's machine code. Here a file is named by the hash of its key, is
    replaced atomically, and holds the key and a checksum, so it needs neither an index nor a lock.
    """

    _impl_class = _KernelCacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        """Raise `RuntimeError` if no cache directory is usable."""
        super().__init__(function)
        self._source_stamp = self._impl.locator.get_source_stamp()

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the cached compile result for `signature`, or None if it is missing, unreadable or corrupt."""
        if not USES_JIT_PIPELINE:
            target_context.refresh()  # `jit` defers this slow initialization until it is needed
        with contextlib.suppress(Exception):
            key, path = self._locate_entry(signature, target_context.codegen())
            content = path.read_bytes()
            payload = content[CHECKSUM_BYTES:]
            if content[:CHECKSUM_BYTES] == _compute_checksum(payload):  # corrupt machine code would still unpickle
                stored_key, state = pickle.loads(payload)
                if stored_key == key:
                    return self._impl.rebuild(target_context, state)
        return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        """Store `compile_result`, unless the file cannot be written."""
        if not self._impl.check_cachable(compile_result):
            return
        key, path = self._locate_entry(signature, compile_result.codegen)
        payload = serialize.dumps((key, self._impl.reduce(compile_result)))
        with contextlib.suppress(OSError):
            self._impl.locator.ensure_cache_path()
            with AtomicWriter() as writer, writer.open(path) as file:
                file.write(_compute_checksum(payload) + payload)

    def _locate_entry(self, signature: Any, codegen: Any) -> tuple[Any, Path]:
        """Return the key of a cache entry and the path of its file."""
        key = numba.__version__, self._source_stamp, self._index_key(signature, codegen)
        key_hash = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return key, Path(self.cache_path, f"{self._impl.filename_base}.{key_hash}.nbc")


@cache
def hash_module_sources(module_name: str) -> str:
    """Return a hash of the source of a module and of the xpmeans modules that it imports, directly or not.

    Numba detects changes only in a kernel's own file, but kernels inline code and constants from other files.
    """
    digests: dict[str, bytes] = {}
    pending = [module_name, _PIPELINE_MODULE]
    while pending:
        if (name := pending.pop()) not in digests:
            digests[name], imported_names = _scan_module(name)
            pending += imported_names
    return hashlib.sha256(b"".join(sorted(digests.values()))).hexdigest()[:12]


@cache
def _scan_module(module_name: str) -> tuple[bytes, list[str]]:
    """Return the digest of a module's source and the dotted names that it imports. Both are empty for other names."""
    path = _SOURCE_ROOT / f"{module_name.replace('.', '/')}.py"
    if not path.is_file():
        return b"", []
    source = path.read_bytes()
    imported_names = []
    for parent, members in _IMPORT_PATTERN.findall(source):
        imported_names.append(parent.decode())
        if (_SOURCE_ROOT / parent.decode().replace(".", "/")).is_dir():
            imported_names += [f"{parent.decode()}.{member}" for member in re.findall(r"\w+", members.decode())]
    return hashlib.sha256(source).digest(), imported_names


def _compute_checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(CHECKSUM_BYTES)
