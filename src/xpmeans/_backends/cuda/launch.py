"""One backend's kernel launches, with the status flags and scratch arrays that they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from xpmeans._backends.cuda import compiler
from xpmeans._backends.cuda.common import STATUS_SIZE
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._utils.array_api import Array


class LaunchQueue:
    """Launches kernels on `gpu`. `status` (STATUS_SIZE,) int32 holds the flags and counters that `common` defines."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.status = gpu.allocate((STATUS_SIZE,), "int32", zeroed=True)
        self._scratch: dict[str, Array] = {}
        self._recording: list[compiler.KernelLaunch] | None = None

    def launch(self, kernel: Any, n_programs: int, *arguments: Any, **options: int) -> None:
        kernel_launch = compiler.bind_arguments(self.gpu, kernel, n_programs, *arguments, **options)
        compiler.run_variant(self.gpu, *kernel_launch)
        if self._recording is not None:
            self._recording.append(kernel_launch)

    def launch_tiles(self, kernel: Any, n_rows: int, *arguments: Any, **options: int) -> None:
        """Launch one program per `options["ROWS"]` rows."""
        self.launch(kernel, -(-n_rows // options["ROWS"]), *arguments, **options)

    def get_scratch(self, name: str, shape: tuple[int, ...], dtype: str, *, zeroed: bool = False) -> Array:
        """Return the cached array `name`, with at least `shape[0]` rows. Kernels must leave a `zeroed` array zero."""
        array = self._scratch.get(name)
        if array is None or array.shape[0] < shape[0]:
            array = self._scratch[name] = self.gpu.allocate(shape, dtype, zeroed=zeroed)
        return array

    def read_flag(self, index: Any) -> bool:
        """Wait for the device, and return the flag `status[index]`."""
        return bool(self.gpu.fetch(self.status)[index.value])

    @contextmanager
    def record(self) -> Iterator[list[compiler.KernelLaunch]]:
        """Yield a list to which every launch inside the `with` block is appended."""
        self._recording = []
        try:
            yield self._recording
        finally:
            self._recording = None
