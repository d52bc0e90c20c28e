"""The state that `predict` and the neighbor queries keep between calls."""

import multiprocessing
import os
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oracle
from xpmeans import KMeans
from xpmeans._backends.cpu import prediction
from xpmeans._kmeans.assignment import assign_nearest


def test_invalid_row_does_not_disable_the_cached_pass():
    # A dominant axis and a partial last vector: splitting off the coordinate writes NaN to the tile's padding.
    rng = np.random.default_rng(0)
    X = (100 * rng.normal(size=(1500, 1)) + rng.normal(size=(1500, 301))).astype(np.float32)
    centers = X[:40].copy()
    invalid_X = X.copy()
    invalid_X[700, 3] = np.nan
    assert prediction.try_run_pass(assign_nearest, invalid_X, centers, 2**30, 1, is_cosine=False) is None
    labels = prediction.try_run_pass(assign_nearest, X, centers, 2**30, 1, is_cosine=False)
    assert_array_equal(labels, oracle.find_nearest_centers(X, centers))


def test_retained_memory_does_not_grow_with_the_values_of_n_neighbors():
    X = np.random.default_rng(0).standard_normal((130, 9))
    model = KMeans.from_centers(X)
    model.find_nearest_centers(X, 2)  # compiles the kernels
    tracemalloc.start()
    try:
        for n_neighbors in range(2, 129):
            model.find_nearest_centers(X, n_neighbors)
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert retained_bytes < 3 * 2**20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_forked_process_does_not_wait_for_a_lock_of_the_cached_centers():
    X = np.random.default_rng(0).standard_normal((3000, 9))
    model = KMeans.from_centers(X[:20])
    model.predict(X)
    packed = prediction._last_entry[1].get_packed(len(X))
    process = multiprocessing.get_context("fork").Process(target=model.predict, args=(X,))
    with packed._packed[packed.stages[0]]._lock:  # as if another thread were packing the centers
        process.start()
    process.join(10)
    exit_code = process.exitcode
    process.kill()
    assert exit_code == 0
