"""The thread pool under contention, and after the main thread has exited."""

import oracle
from xpmeans._utils.parallel import ThreadPool


def test_each_chunk_runs_exactly_once():
    processed_chunks = []
    with ThreadPool(8) as thread_pool:
        results = thread_pool.run_chunks(lambda chunk: processed_chunks.append(chunk) or -chunk, range(20_000))
    assert sorted(processed_chunks) == list(range(20_000))
    assert results == [-chunk for chunk in range(20_000)]


def test_threads_run_after_the_main_thread_has_exited():
    program = """
        import atexit, threading
        from xpmeans._utils.parallel import ThreadExecutor, ThreadPool, count_available_cores

        def run_concurrent_chunks():
            barrier = threading.Barrier(3, timeout=60)
            with ThreadPool(3) as thread_pool:
                assert sorted(thread_pool.run_chunks(lambda _: barrier.wait(), range(3))) == [0, 1, 2]

        def run_after_main_thread():
            threading.main_thread().join()
            run_concurrent_chunks()
            assert count_available_cores() >= 1
            with ThreadExecutor(2) as executor:
                assert list(executor.map(abs, range(-9, 0), buffersize=4)) == list(range(9, 0, -1))
                future = executor.submit(divmod, 1, 0)
            assert isinstance(future.exception(timeout=0), ZeroDivisionError)
            print("thread")

        run_concurrent_chunks()  # leaves an idle executor, whose workers Python stops
        threading.Thread(target=run_after_main_thread).start()
        atexit.register(lambda: print(*ThreadPool(2).run_chunks(str, ["exit", "hook"])))
    """
    assert oracle.run_python(program).split() == ["thread", "exit", "hook"]
