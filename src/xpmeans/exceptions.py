"""Warning classes, and the helpers that issue warnings."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_INTERNAL_FILE_PREFIXES = os.path.dirname(__file__) + os.sep, contextlib.__file__.removesuffix(".py")
_IS_SUPPRESSED = ContextVar("is_suppressed", default=False)


class DeviceFallbackWarning(UserWarning):
    """The requested `device` was not usable: the call ran on the CPU, or on the GPU without xpmeans' kernels."""


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that is attributed to the first stack frame outside this package."""
    if not _IS_SUPPRESSED.get():
        warnings.warn(message, category, skip_file_prefixes=_INTERNAL_FILE_PREFIXES)


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Disable `warn` in this thread. `warnings.catch_warnings` would change the filters of all threads."""
    token = _IS_SUPPRESSED.set(True)
    try:
        yield
    finally:
        _IS_SUPPRESSED.reset(token)


class FallbackReporter:
    """Callback that receives the reason for each device fallback of one call, and warns of the first unless `quiet`."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self.has_occurred = False

    def __call__(self, reason: str) -> None:
        if not (self._quiet or self.has_occurred):
            warn(reason, DeviceFallbackWarning)
        self.has_occurred = True
