"""The worker threads, with and without polling: nested regions, errors, Ctrl-C and lifetimes."""

import os
import threading
import weakref

import numpy as np
import pytest

from xpmeans._backends.cpu.polling import load_poll_function
from xpmeans._utils.workers import WorkerTeam

TIMEOUT_SECONDS = 60


@pytest.fixture(params=["blocking", "polling"] if os.name == "posix" else ["blocking"])
def poll_flag(request):
    return load_poll_function() if request.param == "polling" else None


def test_nested_regions_return_results_in_order(poll_flag):
    team = WorkerTeam(4)

    def run_inner_region(factor):
        return team.run_chunks(lambda value: factor * value, range(factor), poll_flag)

    for chunk_count in [2, 9, 3] * 20:
        expected = [[factor * value for value in range(factor)] for factor in range(1, chunk_count + 1)]
        assert team.run_chunks(run_inner_region, range(1, chunk_count + 1), poll_flag) == expected


def test_first_failed_chunk_raises_and_team_remains_usable(poll_flag):
    team = WorkerTeam(3)
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def fail_in_workers(index):
        barrier.wait()
        if index:
            raise ValueError(f"chunk {index}")

    with pytest.raises(ValueError, match="chunk 1"):
        team.run_chunks(fail_in_workers, range(3), poll_flag)
    assert sorted(team.run_chunks(lambda _: barrier.wait(), range(3), poll_flag)) == [0, 1, 2]


def test_error_of_a_later_chunk_does_not_cancel_an_earlier_chunk(monkeypatch, poll_flag):
    monkeypatch.setattr(WorkerTeam, "_start_workers", lambda *_: None)  # the caller then runs chunk 3 before chunk 1
    started_indices = []

    def fail_after_first_chunk(index):
        started_indices.append(index)
        if index:
            raise ValueError(f"chunk {index}")

    with pytest.raises(ValueError, match="chunk 1"):
        WorkerTeam(3).run_chunks(fail_after_first_chunk, range(6), poll_flag)
    assert max(started_indices) == 3


def test_keyboard_interrupt_neither_waits_for_workers_nor_starts_more_chunks(poll_flag):
    team = WorkerTeam(2)
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    interrupt_was_raised = threading.Event()
    finished_chunks = []

    def interrupt_caller(index):
        barrier.wait()
        if index == 0:
            raise KeyboardInterrupt
        finished_chunks.append((index, interrupt_was_raised.wait(TIMEOUT_SECONDS)))

    with pytest.raises(KeyboardInterrupt):
        team.run_chunks(interrupt_caller, range(9), poll_flag)
    interrupt_was_raised.set()
    team.stop_workers(wait=True)
    assert finished_chunks == [(1, True)]


def test_workers_inherit_floating_point_settings(poll_flag):
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def get_overflow_setting(_):
        barrier.wait()
        return np.geterr()["over"]

    with np.errstate(over="raise"):
        assert WorkerTeam(3).run_chunks(get_overflow_setting, range(3), poll_flag) == ["raise"] * 3


def test_finished_region_keeps_no_reference_to_its_arrays(poll_flag):
    team = WorkerTeam(8)
    values = np.arange(8)
    reference = weakref.ref(values)
    assert team.run_chunks(values.item, range(8), poll_flag) == list(range(8))
    del values
    assert reference() is None


def test_caller_runs_all_chunks_if_no_thread_can_start(monkeypatch, poll_flag):
    def refuse_to_start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse_to_start)
    assert WorkerTeam(4).run_chunks(abs, range(-9, 0), poll_flag) == list(range(9, 0, -1))


@pytest.mark.skipif(os.name != "posix", reason="the kernel calls sched_yield")
def test_polling_publishes_flags_and_ends_without_the_awaited_flag():
    flags = np.zeros(4, np.int64)
    load_poll_function()(flags[:1], flags[1:3])
    assert flags.tolist() == [0, 1, 1, 0]
