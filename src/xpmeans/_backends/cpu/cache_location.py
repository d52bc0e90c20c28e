"""The directory in which the kernels are cached."""

from pathlib import Path

from numba.core import config

from xpmeans._backends.cpu.disk_cache import KernelCache


def check_cache_directory() -> Path:
    """Return the root of the kernel cache. Raise `ValueError` if `NUMBA_CACHE_DIR`, or every default, is read-only."""
    try:
        path = Path(KernelCache(check_cache_directory).cache_path).absolute()  # Numba chooses by the source file
    except RuntimeError, OSError:
        path = None
    if config.CACHE_DIR and (path is None or not path.is_relative_to(Path(config.CACHE_DIR).absolute())):
        raise ValueError(f"NUMBA_CACHE_DIR={config.CACHE_DIR} is not a writable directory.")
    if path is None:
        raise ValueError("No kernel cache directory is writable; set NUMBA_CACHE_DIR to one that is.")
    return path.parent
