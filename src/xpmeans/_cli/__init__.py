"""The `xpmeans` command-line interface."""

import gc
import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module

from xpmeans._cli.arguments import build_parser
from xpmeans._cli.worker import start_worker

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE


def run_cli() -> int:
    """Run `main` as the entry point of a process, without garbage collection.

    Scanning the objects of the imported libraries would take a quarter of the run time.
    """
    gc.disable()
    try:
        return main()
    finally:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv` (default: `sys.argv[1:]`), and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"Warning: {message}", file=sys.stderr)
            exit_status = _call_handler(args)
        sys.stdout.flush()
    except BrokenPipeError:  # for example, when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"xpmeans: {_format_error(error)}", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return exit_status or 0


def _call_handler(args: Namespace) -> int | None:
    """Import and call the subcommand's handler. The import is deferred so that `--help` does not load NumPy."""
    module_name, function_name = args.handler.split(":")
    if module_name == "table_commands":
        from xpmeans.tables import require_extra

        require_extra()
    with ExitStack() as stack:
        if function_name == "run_cluster":  # importing the trees for its rules takes half as long as a small run
            args.call_in_worker = stack.enter_context(start_worker("sklearn.tree"))
        return getattr(import_module(f"xpmeans._cli.{module_name}"), function_name)(args)


def _format_error(error: Exception) -> str:
    """Return the message to print for `error`, in place of a traceback."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return "Out of memory while processing the table." if isinstance(error, MemoryError) else str(error)
