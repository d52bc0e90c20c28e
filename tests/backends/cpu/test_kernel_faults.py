"""A small kernel under disk cache faults, Ctrl-C, `fork` and `NUMBA_DISABLE_JIT`."""

import errno
import faulthandler
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.core import codegen, config, event

import oracle
from xpmeans._backends.cpu.compiler import kernel

VALUES = np.array([3.0, -7.0])
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")


def create_kernel():
    """Return a new dispatcher of the same function, which shares only the disk cache with the earlier ones."""

    @kernel
    def subtract_values(values):
        return values[0] - values[1]

    return subtract_values


def count_cache_hits(*arrays):
    """Call a new dispatcher on each array, check the results, and return the number of signatures loaded from disk."""
    subtract_values = create_kernel()
    assert [subtract_values(values) for values in arrays] == [10] * len(arrays)
    return len(subtract_values.stats.cache_hits)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    return Path(create_kernel().stats.cache_path)


@pytest.fixture
def default_sigint_handler():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_interleaved_writers_keep_both_signatures(monkeypatch):
    original_replace = os.replace

    def compile_other_signature_and_replace(*paths):
        monkeypatch.setattr(os, "replace", original_replace)
        assert count_cache_hits(VALUES.astype("i8")) == 0
        original_replace(*paths)

    monkeypatch.setattr(os, "replace", compile_other_signature_and_replace)
    assert count_cache_hits(VALUES) == 0
    assert count_cache_hits(VALUES, VALUES.astype("i8")) == 2


def test_corrupt_file_is_a_miss_and_is_replaced(cache_directory):
    count_cache_hits(VALUES)
    (path,) = cache_directory.iterdir()
    original = path.read_bytes()
    for content in b"", original[:-100], original[:1000] + b"\xcc" * 64 + original[1064:]:
        path.write_bytes(content)
        assert [count_cache_hits(VALUES) for _ in range(2)] == [0, 1]


def test_file_of_another_signature_is_a_miss(cache_directory):
    count_cache_hits(VALUES, VALUES.astype("i8"))
    first_path, second_path = cache_directory.iterdir()
    first_path.write_bytes(second_path.read_bytes())
    assert count_cache_hits(VALUES, VALUES.astype("i8")) == 1


def test_kernel_runs_on_a_full_disk_and_leaves_no_file(cache_directory, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert count_cache_hits(VALUES) == 0
    assert not list(cache_directory.iterdir())


def test_kernel_runs_after_the_cache_directory_becomes_unusable(cache_directory):
    subtract_values = create_kernel()
    cache_directory.rmdir()
    cache_directory.touch()
    assert subtract_values(VALUES) == 10


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("is_cached", [False, True])
def test_sigint_in_an_llvm_callback_raises_keyboard_interrupt(is_cached):
    hook = codegen.CPUCodeLibrary._object_getbuffer_hook if is_cached else codegen.CPUCodeLibrary._object_compiled_hook

    def raise_sigint_in_hook(frame, *_):
        if frame.f_code is hook.__code__:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    if is_cached:
        count_cache_hits(VALUES)
    subtract_values = create_kernel()
    sys.setprofile(raise_sigint_in_hook)
    try:
        with pytest.raises(KeyboardInterrupt):
            subtract_values(VALUES)
    finally:
        sys.setprofile(None)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert subtract_values(VALUES) == 10
    assert count_cache_hits(VALUES) == 1


@pytest.mark.usefixtures("default_sigint_handler")
def test_sigint_stops_compilation_at_the_next_pass():
    class SigintListener(event.RecordingListener):
        def on_end(self, _):
            if len(self.buffer) == 1:
                signal.raise_signal(signal.SIGINT)

    subtract_values = create_kernel()
    with event.install_listener("numba:run_pass", SigintListener()), pytest.raises(KeyboardInterrupt):
        subtract_values(VALUES)
    assert not subtract_values.signatures
    assert subtract_values(VALUES) == 10


@posix_only
@pytest.mark.usefixtures("default_sigint_handler")
def test_compilation_preserves_a_native_sigint_handler(tmp_path):
    with (tmp_path / "traceback.txt").open("w") as file:
        faulthandler.register(signal.SIGINT, file, chain=True)
        try:
            count_cache_hits(VALUES)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert "most recent call first" in (tmp_path / "traceback.txt").read_text()


@posix_only
def test_child_forked_during_compilation_can_compile_with_jit_disabled(tmp_path):
    program = """
        import os, signal, threading, numba
        from numba.core import event
        from xpmeans._backends.cpu.compiler import inline_function, kernel

        is_compiling = threading.Event()
        class PassListener(event.RecordingListener):
            def on_start(self, _):
                is_compiling.set()
        event.register("numba:run_pass", PassListener())

        clip_value = inline_function(lambda value: max(value, 0))
        double_value = kernel(lambda value: 2 * clip_value(value))
        thread = threading.Thread(target=double_value, args=(1,))
        thread.start()
        assert is_compiling.wait(60)
        if not (pid := os.fork()):
            signal.alarm(60)
            child_thread = threading.Thread(target=lambda: print(double_value(1.5), flush=True))
            child_thread.start()
            child_thread.join()
            os._exit(0)
        thread.join()
        assert os.waitpid(pid, 0)[1] == 0
        print(double_value(2), len(double_value.signatures), numba.config.DISABLE_JIT)
    """
    output = oracle.run_python(program, NUMBA_DISABLE_JIT="1", NUMBA_CACHE_DIR=str(tmp_path))
    assert output.split() == ["3.0", "4", "1", "1"]
