"""The `info` and `check-gpu` subcommands."""

import subprocess
import sys

import numpy as np
import pytest

import oracle
import xpmeans
from xpmeans import _cli
from xpmeans._cli.diagnostics import baselines, gpu_check, info


@pytest.fixture
def small_gpu_checks(simulated_gpu, monkeypatch):
    """Make `check-gpu` run one small case of each kind on the simulated GPU."""
    monkeypatch.setattr("xpmeans._cli.device_commands.find_gpu", lambda index: simulated_gpu)
    monkeypatch.setattr(gpu_check, "KERNEL_CASES", [("float32", 20)])
    monkeypatch.setattr(gpu_check, "FIT_CASES", [(100, 3, 3, 1e4)])
    monkeypatch.setattr(gpu_check, "BENCHMARK_CASES", [(60, 2, 2)])


def test_info_reports_why_no_gpu_is_usable(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert _cli.main(["info"]) == 0
    stdout = capsys.readouterr().out
    for text in xpmeans.__version__, f"numpy {np.__version__}", "kernels for", "none usable. CuPy cannot be imported":
        assert text in stdout


def test_info_reports_status_of_each_gpu(simulated_gpu, monkeypatch, capsys):
    monkeypatch.setattr(info, "count_gpus", lambda: 2)
    monkeypatch.setattr(info, "find_gpu", xpmeans._backends.device.find_gpu)
    _cli.main(["info"])
    first_line, second_line = capsys.readouterr().out.splitlines()[-2:]
    assert first_line.startswith("cuda:0: simulated GPU, compute capability 9.0")
    assert first_line.endswith("the kernels pass the self-test")
    assert second_line.startswith("cuda:1: not usable")


def test_check_gpu_without_gpu_exits_with_status_2_and_one_line_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    process = subprocess.run(
        [sys.executable, "-m", "xpmeans", "check-gpu"], capture_output=True, text=True, check=False
    )
    assert (process.returncode, process.stdout, len(process.stderr.splitlines())) == (2, "", 1)


@pytest.mark.slow
def test_check_gpu_prints_markdown_table(small_gpu_checks, monkeypatch, capsys):
    mock_baselines = {"noop": lambda *args: lambda: None, "broken": lambda *args: lambda: 1 / 0}
    monkeypatch.setattr(gpu_check, "find_installed_baselines", lambda: mock_baselines)
    assert _cli.main(["check-gpu"]) == 0
    table = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    fit_checks = ["| fit, lloyd", "| fit, hamerly", "| fit, yinyang"]
    assert [row[0] for row in table] == ["| Check", "| kernels", "| kernels", *fit_checks, "| time"]
    assert table[3][2].startswith("0 labels differ")
    assert "x xpmeans); broken did not run (ZeroDivisionError" in table[-1][2]


def test_check_gpu_fails_on_mismatch(small_gpu_checks, monkeypatch, capsys):
    monkeypatch.setattr("xpmeans._backends.cuda.packing.ERROR_MARGIN", 0.0)
    monkeypatch.setattr(gpu_check, "FIT_CASES", [])
    assert _cli.main(["check-gpu", "--no-timing"]) == 1
    assert "| kernels | 20 features, float32 | FAILED: " in capsys.readouterr().out


def test_plain_baseline_matches_reference_lloyd():
    X = oracle.make_hard_data("noise", 300, 4).astype(np.float32)
    fit_centers = baselines.prepare_plain_fit(X, X[:5], 3)
    np.testing.assert_allclose(fit_centers(), oracle.run_lloyd(X, X[:5], max_iter=3)[0], atol=1e-5)
