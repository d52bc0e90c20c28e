"""Self-tests of the kernels that only some calls use. Each runs once per process, before its kernels' first use."""

from collections.abc import Callable, Hashable
from functools import cache

import numpy as np

from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans.exceptions import DeviceFallbackWarning, warn


@cache
def passes_self_test(gpu: Gpu, compare: Callable[..., dict[str, bool]], *arguments: Hashable) -> bool:
    """Return whether every value of `compare(gpu, *arguments)` is True. Warns once if not."""
    if failures := find_failures(gpu, compare, *arguments):
        message = f"Kernels failed their self-test on cuda:{gpu.index} ({', '.join(failures)})"
        warn(f"{message}, so slower array operations replace them. Please report this.", DeviceFallbackWarning)
    return not failures


@cache
def find_failures(gpu: Gpu, compare: Callable[..., dict[str, bool]], *arguments: Hashable) -> list[str]:
    """Return the names of the failed comparisons in `compare(gpu, *arguments)`, or the error that it raised."""
    try:
        return [name for name, matches in compare(gpu, *arguments).items() if not matches]
    except MemoryError:
        raise
    except Exception as error:  # from Triton, ptxas or the driver
        return [f"{type(error).__name__}: {error}"]


def make_test_rows(dtype: np.dtype[np.generic], n_rows: int) -> Array:
    """Return a NumPy array (n_rows, 3) of small integers, with ties and duplicate rows."""
    return np.random.default_rng(0).integers(2 if dtype.kind == "b" else 6, size=(n_rows, 3)).astype(dtype)


def is_close(actual: Array, expected: Array, tolerance: float = 1e-9) -> bool:
    """Return whether two arrays on any device are equal within the relative `tolerance`."""
    return bool(np.allclose(to_numpy(actual), to_numpy(expected), tolerance, 0))
