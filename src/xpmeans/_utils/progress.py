"""Progress reports of a fit: bars on a terminal, lines in a log, and the steps that callbacks observe."""

import sys
import time
from collections.abc import Callable
from typing import Any

DISPLAY_DELAY_SECONDS = 1.0  # seconds before an automatic progress bar appears
LOG_INTERVAL_SECONDS = 10.0  # between the lines of a stage in a log
LOG_LINE_FORMAT = "{desc}: {percentage:.0f}% {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"

type ResultGetter = Callable[[], Any]  # returns the fit's result as if it had stopped at the current step


def is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook cell, as opposed to a file, a pipe or a logger."""
    if isinstance(sys.stderr, getattr(sys.modules.get("ipykernel.iostream"), "OutStream", ())):
        return True
    try:
        return sys.stderr.isatty()
    except AttributeError, ValueError:  # None, a minimal file-like object, or a closed file
        return False


def print_notice(message: str) -> None:
    """Print a line on standard error, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(message, sys.stderr)


class StepListener:
    """Observes the runs of a fit and their steps, and may stop them. This base class ignores every event.

    A run is a stage that calls `Progress.start_step`. All methods are called on the thread that started the fit.
    """

    is_active = False
    has_stopped_run = False  # the current or latest run
    has_stopped_any_run = False
    has_stopped_fit = False  # no further run should start

    def begin_step(self, max_steps: int) -> None:
        """Begin a step, unless one is in progress. The first step also begins a run of at most `max_steps` steps."""

    def end_step(self, get_result: ResultGetter | None) -> None:
        """End the current step."""

    def end_run(self, *, is_complete: bool) -> None:
        """End the current run, if there is one. An incomplete run was aborted by an error that restarts the fit."""


NO_LISTENER = StepListener()


class Progress:
    """Reports each stage of a fit on standard error if `enabled`, and the steps of its runs to `listener`.

    With `enabled=None`, bars appear only in interactive use, after `DISPLAY_DELAY_SECONDS`, and are cleared at the end.
    """

    def __init__(self, *, enabled: bool | None, listener: StepListener = NO_LISTENER) -> None:
        self.prefix = ""  # prepended to the name of each stage
        self.enabled = is_interactive() if enabled is None else enabled and sys.stderr is not None
        self.listener = listener
        self._display_time = time.monotonic() + DISPLAY_DELAY_SECONDS if enabled is None else 0
        self._bar: Any = None
        self._total = 0

    def start_stage(self, stage: str, total: int, unit: str) -> None:
        """Close the current bar, and start one for `stage`, which has at most `total` steps."""
        self.close()
        self.listener.end_run(is_complete=False)
        self._total = total
        if self.enabled:
            from tqdm import tqdm  # imported here, because most fits show no progress

            options: dict[str, Any] = {"delay": max(0, self._display_time - time.monotonic())}
            if not is_interactive():
                options |= {"file": _LineWriter(), "bar_format": LOG_LINE_FORMAT, "mininterval": LOG_INTERVAL_SECONDS}
                options |= {"miniters": 1, "position": 0}  # concurrent bars would otherwise move the cursor
            self._bar = tqdm(desc=self.prefix + stage, total=total, unit=unit, leave=not self._display_time, **options)

    def advance(self, n_steps: int = 1, **statistics: float) -> None:
        """Advance the bar by `n_steps`, and display `statistics` next to it."""
        if self._bar is not None:
            self._bar.set_postfix(statistics, refresh=False)
            self._bar.update(n_steps)

    def start_step(self) -> None:
        """Tell the listener that a step of the current stage begins."""
        self.listener.begin_step(self._total)

    def finish_step(self, get_result: ResultGetter | None = None) -> bool:
        """Tell the listener that the step has ended. Return whether the stage should stop."""
        self.listener.end_step(get_result)
        return self.listener.has_stopped_run

    def finish_stage(self) -> None:
        """Close the bar at 100%, even if the stage took fewer steps than its `total`."""
        if self._bar is not None:
            self._bar.total = self._bar.n
        self.close()
        self.listener.end_run(is_complete=True)

    def close(self) -> None:
        """Close the current bar, if there is one."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None


class _LineWriter:
    """A file for tqdm that writes each redraw of a bar to standard error as a line, without carriage returns."""

    def write(self, text: str) -> None:
        if line := text.strip():
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()
