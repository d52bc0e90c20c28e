"""Threads, memory, processes and signals."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oracle
from oracle import measure_peak_bytes
from xpmeans import KMeans
from xpmeans._utils import parallel
from xpmeans._utils.parallel import ThreadPool, count_available_cores, split_range

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")


@pytest.mark.parametrize(
    ("kind", "effort"), [("noise", "plain"), ("heavy-tails", "refined"), ("noise", "refined"), ("heavy-tails", "fast")]
)
def test_results_are_bitwise_independent_of_threads_memory_and_algorithm(kind, effort):
    X = np.asfortranarray(oracle.make_hard_data(kind, 120_000, 20))  # large enough to be summed in several chunks
    weights = np.random.default_rng(1).random(len(X))
    configurations = [
        ("lloyd", 1, None),
        ("hamerly", 2, "20MB"),
        ("yinyang", 5, None),
        ("elkan", 3, "30MB"),
        ("elkan", 2, 99),
    ]
    fingerprints = set()
    for algorithm, n_threads, memory in configurations:
        options = {"algorithm": algorithm, "n_threads": n_threads, "working_memory": memory, "effort": effort}
        model = KMeans(70, max_iter=12, tol=0, random_state=0, **options).fit(X, sample_weight=weights)
        fingerprints.add(oracle.compute_fingerprint(model))
    assert len(fingerprints) == 1
    oracle.assert_exact_model(model, X, weights)


def test_results_are_bitwise_independent_of_memory_on_every_backend(xp):
    X = xp.asarray(oracle.make_hard_data("noise", 900, 4))
    models = [KMeans(9, algorithm="elkan", working_memory=size, random_state=0).fit(X) for size in (None, "400kB")]
    assert oracle.compute_fingerprint(models[0]) == oracle.compute_fingerprint(models[1])


@pytest.mark.parametrize("algorithm", oracle.ALGORITHMS)
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_fit_uses_at_most_working_memory_plus_24_bytes_per_row(algorithm, dtype):
    X = np.random.default_rng(0).integers(256, size=(400_000, 32), dtype=np.uint8).astype(dtype)
    memory_limit = 2**24
    model = KMeans(64, max_iter=3, tol=0, algorithm=algorithm, working_memory=memory_limit, random_state=0)
    assert measure_peak_bytes(lambda: model.fit(X)) < memory_limit + 24 * len(X)


@pytest.mark.parametrize("effort", ["fast", "refined"])
def test_subsamples_larger_than_working_memory_are_not_copied(effort):
    X = np.random.default_rng(0).random((60_000, 200), np.float32)
    memory_limit = 2**22  # a subsample is about 16 MB
    options = {"effort": effort, "max_iter": 3, "tol": 0, "random_state": 0}
    model = KMeans(64, working_memory=memory_limit, **options)
    assert measure_peak_bytes(lambda: model.fit(X)) < memory_limit + 32 * len(X)
    assert oracle.compute_fingerprint(model) == oracle.compute_fingerprint(KMeans(64, **options).fit(X))


def test_empty_cluster_relocation_respects_working_memory():
    X = oracle.make_hard_data("noise", 250_000, 4)
    memory_limit = 2**21
    model = KMeans(16, init=X[[0, *range(15)]], max_iter=2, tol=0, working_memory=memory_limit)
    assert measure_peak_bytes(lambda: model.fit(X)) < memory_limit + 24 * len(X)


@pytest.mark.parametrize("xp", ["numpy"], indirect=True)
def test_array_api_backend_respects_working_memory(xp):
    X = oracle.make_hard_data("noise", 30_000, 8)
    memory_limit = 2**22  # the full distance matrix would be 24 MB
    model = KMeans(100, init=X[:100], max_iter=2, tol=0, algorithm="elkan", working_memory=memory_limit)
    assert measure_peak_bytes(lambda: model.fit(X)) < memory_limit + 24 * len(X)


def test_concurrent_fits_match_serial_fits_and_leave_one_idle_pool():
    def fit_and_fingerprint(seed):
        X = oracle.make_hard_data("noise", 60_000, 8, seed)
        return oracle.compute_fingerprint(KMeans(20, max_iter=5, tol=0, n_threads=2, random_state=seed).fit(X))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fit_and_fingerprint, range(6))) == [fit_and_fingerprint(seed) for seed in range(6)]
    for _ in range(100):  # threads exit asynchronously
        if (
            len(library_threads := [thread for thread in threading.enumerate() if thread.name.startswith("xpmeans")])
            > 1
        ):
            time.sleep(0.1)
    assert len(library_threads) == 1


def test_thread_pool_runs_chunks_concurrently_and_propagates_errors():
    thread_pool = ThreadPool(3)
    barrier = threading.Barrier(3, timeout=60)

    def wait_for_all_threads(chunk):
        barrier.wait()
        return chunk.start

    def fail_on_second_chunk(chunk):
        return 1 / (chunk.start - 1)

    assert thread_pool.run_chunks(wait_for_all_threads, split_range(6, 1)) == list(range(6))
    with pytest.raises(ZeroDivisionError):
        thread_pool.run_chunks(fail_on_second_chunk, split_range(50, 1))
    thread_pool.__exit__(ZeroDivisionError)


@pytest.mark.parametrize(("setting", "expected"), [("1", 1), ("3,2", 3), ("99", 8), ("", 8), ("0", 8), ("many", 8)])
def test_omp_num_threads_limits_default_thread_count(monkeypatch, setting, expected):
    monkeypatch.setattr(parallel, "_count_cores", lambda affinity_size: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert count_available_cores() == expected


@posix_only
def test_forked_child_can_fit():
    program = """
        import multiprocessing, threading, oracle, xpmeans
        def fit():
            X = oracle.make_hard_data("noise", 60_000, 8)
            print(xpmeans.KMeans(20, max_iter=3, tol=0, n_threads=2, random_state=0).fit(X).inertia_, flush=True)
        fit()
        child = multiprocessing.get_context("fork").Process(target=fit)
        child.start()
        assert threading.active_count() == 1
        child.join()
    """
    parent_inertia, child_inertia = oracle.run_python(program).split()
    assert parent_inertia == child_inertia


@posix_only
def test_sigint_interrupts_long_fit():
    program = """
        import os, signal, threading, oracle, xpmeans
        signal.signal(signal.SIGINT, signal.default_int_handler)
        X = oracle.make_hard_data("noise", 200_000, 64)
        xpmeans.KMeans(8, algorithm="lloyd").fit(X[:999])
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            xpmeans.KMeans(9000, init="random", n_init=1000, algorithm="lloyd").fit(X)
        except KeyboardInterrupt:
            oracle.assert_exact_model(xpmeans.KMeans(8).fit(X[:999]), X[:999])
            print("interrupted")
    """
    assert oracle.run_python(program).strip() == "interrupted"


def test_small_solver_call_skips_slow_imports():
    program = """
        import sys, xpmeans
        xpmeans.solvers.lloyd([[0], [1], [5]], [[0], [5]])
        print(sorted({"sklearn", "joblib", "narwhals", "tqdm"} & set(sys.modules)))
    """
    assert oracle.run_python(program).strip() == "[]"
