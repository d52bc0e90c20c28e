"""Fits on a local Dask cluster with worker processes, on the loopback address."""

import itertools
import os
import signal
import time

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, wait
from sklearn.datasets import make_blobs

from xpmeans import KMeans, choose_k
from xpmeans._validation.sources import dask_arrays

pytestmark = pytest.mark.filterwarnings("ignore:Sending large graph")
X = make_blobs(40_000, 16, centers=40, cluster_std=6, random_state=0)[0]


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def persisted_X(client):
    wait(persisted_X := da.from_array(X, (4000, 16)).persist())
    return persisted_X


def install_pass_hook(monkeypatch, pass_index, callback):
    """Call `callback` before the pass over the shards with index `pass_index`."""
    original_send_call = dask_arrays.DaskSession.send_call
    pass_counter = itertools.count()

    def send_with_hook(*arguments, **options):
        if next(pass_counter) == pass_index:
            callback()
        return original_send_call(*arguments, **options)

    monkeypatch.setattr(dask_arrays.DaskSession, "send_call", send_with_hook)


def wait_for_worker_keys(client, expected):
    """Return the keys that the workers hold, once they equal `expected` or after a timeout."""
    deadline = time.monotonic() + 20
    while (worker_keys := {key for keys in client.has_what().values() for key in keys}) != expected:
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    return worker_keys


def test_default_fit_matches_in_memory_fit(client, persisted_X, monkeypatch):
    monkeypatch.setattr(dask_arrays, "MAX_INLINE_CALL_BYTES", 1000)
    weights = np.random.default_rng(0).random(len(X))
    model = KMeans(10, random_state=0).fit(persisted_X, sample_weight=da.from_array(weights, 7000))
    expected = KMeans(10, random_state=0).fit(X, sample_weight=weights)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_array_equal(model.labels_.compute(), expected.labels_)


def test_choose_k_finds_cluster_count(client):
    blobs = make_blobs(3000, centers=[[0, 0], [9, 0], [0, 9]], random_state=0)[0]
    assert choose_k(da.from_array(blobs, (1500, 2)), [2, 3], random_state=0, effort="plain").best_k == 3


@pytest.fixture
def default_sigint_handler():
    """Make SIGINT raise `KeyboardInterrupt`. A process that a shell starts in the background inherits `SIG_IGN`."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
def test_keyboard_interrupt_releases_worker_memory(client, persisted_X, monkeypatch):
    user_keys = set(client.who_has(persisted_X))
    install_pass_hook(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as exception_info:  # its traceback keeps the fit's frames alive
        KMeans(30, init=X[:30], tol=0).fit(persisted_X + 1)
    assert wait_for_worker_keys(client, user_keys) == user_keys, exception_info


def test_worker_death_leaves_results_bitwise_identical(client, persisted_X, monkeypatch):
    model = KMeans(30, init=X[:30], max_iter=8, tol=0, algorithm="hamerly")
    centers = model.fit(persisted_X).cluster_centers_
    history = model.history_
    install_pass_hook(monkeypatch, 4, lambda: os.kill(min(client.run(os.getpid).values()), signal.SIGKILL))
    np.testing.assert_array_equal(model.fit(persisted_X).cluster_centers_, centers)
    np.testing.assert_array_equal(model.history_, history)
