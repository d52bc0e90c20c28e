"""`xpmeans compile`, and the notice during a long compilation."""

import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from numba.core import config, event

from xpmeans import KMeans
from xpmeans._backends.cpu import compile_notice
from xpmeans._backends.cpu.compiler import inline_function
from xpmeans._cli import main
from xpmeans._cli.arguments import COMPILE_WORKLOADS
from xpmeans._cli.compile_workloads import WORKLOADS


@pytest.fixture(autouse=True)
def notice(monkeypatch):
    """The registered listener, in its initial state."""
    for name, value in vars(compile_notice.CompileNotice()).items():
        monkeypatch.setattr(compile_notice.COMPILE_NOTICE, name, value)
    return compile_notice.COMPILE_NOTICE


def test_help_lists_every_workload():
    assert tuple(WORKLOADS) == COMPILE_WORKLOADS


def test_fit_after_the_command_compiles_nothing(capsys):
    assert main(["compile", "small", "--dtype", "float64"]) == 0
    out, err = capsys.readouterr()
    assert (out.startswith("Compiling "), out.splitlines()[1].split(":")[0], err) == (True, "small, float64", "")
    X = np.random.default_rng(1).standard_normal((150, 4))
    with event.install_recorder("numba:compile") as recorder:
        KMeans(3, random_state=1).fit(X).predict(X)
    assert recorder.buffer == []


def test_unusable_cache_directory_is_an_error(monkeypatch, capsys, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "file"))
    assert main(["compile"]) == 2
    assert "is not a writable directory" in capsys.readouterr().err


def test_array_api_backend_is_an_error(monkeypatch, capsys):
    monkeypatch.setenv("XPMEANS_BACKEND", "array_api")
    assert main(["compile"]) == 2
    assert "disables the kernels" in capsys.readouterr().err


def simulate_compilation(notice, clock, seconds):
    """Send the events of a kernel with one callee, and wait for the notice if it is due within `seconds`."""
    data = {"dispatcher": inline_function(lambda: None)}
    with event.trigger_event("numba:compile", data=data):
        with event.trigger_event("numba:compile", data=data):
            clock.now += seconds
        if notice._timer and notice._timer.interval <= seconds:
            notice._timer.function()


@pytest.mark.parametrize(
    ("is_terminal", "durations", "gap", "expected_count"),
    [
        (True, [300, 300], 0, 1),
        (True, [90, 90, 90], 0, 1),
        (True, [90, 90], 0, 0),
        (True, [90, 90, 90], 60, 0),
        (False, [300], 0, 0),
    ],
)
def test_notice_explains_a_long_wait_once_on_a_terminal(
    monkeypatch, capsys, notice, is_terminal, durations, gap, expected_count
):
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(compile_notice, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(compile_notice, "NOTICE_DELAY_SECONDS", 200)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    for seconds in durations:
        simulate_compilation(notice, clock, seconds)
        clock.now += gap
    assert capsys.readouterr() == ("", f"{compile_notice.NOTICE}\n" * expected_count)
