"""A child process that imports a slow module, and then runs the calls that need it.

An import holds the GIL, so a thread could not overlap it with the command's own imports and Python code.
"""

import gc
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any


@contextmanager
def start_worker(module_name: str) -> Iterator[Callable[..., Any]]:
    """Yield a function that returns `function(*args)`, from a process that starts importing `module_name` now."""
    process = None
    if module_name.partition(".")[0] not in sys.modules:
        with suppress(OSError):
            command = [sys.executable, "-P", "-m", __name__, module_name]  # -P ignores modules in the working directory
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    try:
        yield partial(_call_function, process)
    finally:
        if process:
            with suppress(OSError), process:  # closing flushes a request that the process did not read
                process.kill()


def _call_function(process: subprocess.Popen[bytes] | None, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in `process`. If that has failed, call it here, where any error in it is raised again."""
    if process and process.stdin and process.stdout:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump((function, args), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        process.kill()
    return function(*args)


def _serve_calls(module_name: str) -> None:
    """Answer the parent's calls, until it closes standard input."""
    output = sys.stdout.buffer
    sys.stdout = sys.stderr
    gc.disable()  # scanning the imported objects would slow the import
    import_module(module_name)
    gc.enable()
    with suppress(EOFError):
        while True:
            function, args = pickle.load(sys.stdin.buffer)
            pickle.dump(function(*args), output)
            output.flush()


if __name__ == "__main__":
    _serve_calls(sys.argv[1])
