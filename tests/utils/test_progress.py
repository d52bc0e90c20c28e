"""Progress on a terminal and in a log."""

import io
import sys

import pytest

from xpmeans._utils import progress
from xpmeans._utils.progress import Progress


def report_stage(n_steps):
    reporter = Progress(enabled=True)
    reporter.start_stage("Iterating", 10, "it")
    for step in range(n_steps):
        reporter.advance(moved=step)
    reporter.finish_stage()


@pytest.mark.parametrize(("interval", "expected_line_count"), [(999, 2), (0, 5)])
def test_log_gets_lines_without_control_characters(monkeypatch, capsys, interval, expected_line_count):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", interval)
    monkeypatch.setitem(sys.modules, "ipykernel", sys)  # imported, but standard error is not its stream
    report_stage(3)
    lines = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert len(lines) == expected_line_count
    assert all(line.isprintable() and line.startswith("Iterating: ") for line in lines)
    assert lines[-1].startswith("Iterating: 100% 3/3")
    assert "moved=2" in lines[-1]


def test_terminal_gets_a_bar_that_is_redrawn(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    report_stage(3)
    assert "\rIterating: 100%|" in capsys.readouterr().err


def test_missing_or_closed_standard_error_is_not_interactive(monkeypatch):
    closed_file = io.StringIO()
    closed_file.close()
    for stream in closed_file, None:
        monkeypatch.setattr(sys, "stderr", stream)
        assert not progress.is_interactive()
    assert not Progress(enabled=True).enabled
