"""Repeated passes over the cached int16 rows: exact labels, valid bounds, and the choice of a full or pruned pass."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import oracle
from xpmeans import KMeans, open_shards
from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.cpu.assignment import cached_argmin, cached_pass
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.cpu.compiler import HAS_VNNI, LANES
from xpmeans._backends.scaling import Scaling
from xpmeans._kmeans.assignment import create_assigner
from xpmeans._utils.parallel import ThreadPool

pytestmark = pytest.mark.skipif(LANES < 8, reason="the cached kernel needs AVX2")


def make_flat_patches(rng, shape):
    """Return rows that are close to each other relative to their distance from the median."""
    return 200.0 * rng.integers(5, size=(shape[0], 1)) + 2 * rng.normal(size=shape)


GENERATORS = oracle.HARD_DATA_GENERATORS | {
    "flat-patches": make_flat_patches,
    # Equal values have equal rounding errors, which makes the bound on the residual tight.
    "constant-rows": lambda rng, shape: np.repeat(rng.normal(size=(shape[0], 1)), shape[1], axis=1),
    "varied-norms": lambda rng, shape: rng.normal(size=shape) * rng.lognormal(0, 4, size=(shape[0], 1)),
    "distant-groups": lambda rng, shape: 1e5 * rng.integers(3, size=(shape[0], 1)) + rng.normal(size=shape),
}


def create_backend(X, working_memory=2**30):
    scaling = Scaling.from_max_abs(float(np.abs(X).max()), has_float64=True, rows_fit_float32=X.itemsize == 4)
    return CpuBackend(X, None, scaling, working_memory, ThreadPool(1))


def force_cache(monkeypatch):
    monkeypatch.setattr(CostModel, "has_faster_cached_pass", lambda *_: True)
    monkeypatch.setattr(CostModel, "should_cache_rows", lambda *_: True)


def assert_exact_state(backend, assigner, centers):
    sq_distances = oracle.compute_sq_distances(backend.X, centers)
    labels = assigner.assign(centers * backend.scaling.scale)
    assert_array_equal(labels, oracle.find_nearest_centers(backend.X, centers))
    if assigner.has_no_ties:
        assert (np.count_nonzero(sq_distances == sq_distances.min(axis=1, keepdims=True), axis=1) == 1).all()
    state = assigner._state
    if state.upper_bounds is not None and assigner._pass_count >= assigner._resume_pass_count:
        distances = np.sqrt(sq_distances) * (backend.scaling.scale * backend.scaling.bound_scale)
        assert (state.upper_bounds >= distances.min(axis=1)).all()
        distances[np.arange(len(labels)), labels] = np.inf
        group_indices = assigner._groups.group_indices if assigner._groups else np.zeros(len(centers), int)
        assert (distances >= state.lower_bounds[group_indices].T).all()


@pytest.mark.parametrize("kind", GENERATORS)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**32),
    n_samples=st.integers(80, 330),
    n_clusters=st.integers(1, 70),
    n_features=st.integers(1, 70),
    dtype=st.sampled_from([np.float32, np.float64]),
    algorithm=st.sampled_from(["lloyd", "hamerly", "yinyang"]),
)
def test_labels_are_exact_and_bounds_hold(kind, seed, n_samples, n_clusters, n_features, dtype, algorithm):
    rng = np.random.default_rng(seed)
    X = GENERATORS[kind](rng, (n_samples, n_features)).astype(dtype)
    centers = X[:n_clusters].astype(np.float64)
    X[-10:] = centers[rng.integers(n_clusters, size=(2, 10))].mean(axis=0)  # near ties
    backend = create_backend(X)
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_cache(monkeypatch)
        assigner = create_assigner(algorithm, backend, n_clusters, 25)
        for step in (0, 0.3, 1e-3, 1e-5, 0.05, 1e-3, 1e-3):
            # Any pass may be a full or a pruned one, and may leave rows to the cascade.
            costs = cached_pass.PruningCosts(rng.choice([0.0, 2.0]), 0.0)
            monkeypatch.setattr(cached_pass, "estimate_pruning_costs", lambda *_, costs=costs: costs)
            limit = rng.choice([0.01, 70.0])
            monkeypatch.setattr(cached_pass, "count_max_pairs_per_row", lambda *_, limit=limit: limit)
            centers = centers + step * (X[rng.integers(n_samples, size=n_clusters)] - centers)
            assert_exact_state(backend, assigner, centers)
    assert backend.row_cache is not None


def test_close_centers_far_from_the_origin_need_few_exact_distances(monkeypatch):
    force_cache(monkeypatch)
    pair_counts = []
    rerank_pairs = cached_argmin.rerank_pairs

    def count_pairs(rows, centers, start, pairs, n_pairs, labels):
        pair_counts.append(n_pairs)
        return rerank_pairs(rows, centers, start, pairs, n_pairs, labels)

    monkeypatch.setattr(cached_argmin, "rerank_pairs", count_pairs)
    X = make_flat_patches(np.random.default_rng(0), (1000, 16)).astype(np.float32)
    backend = create_backend(X)
    assert_exact_state(backend, create_assigner("lloyd", backend, 50, 25), X[:50].astype(np.float64))
    assert 0 < sum(pair_counts) < len(X)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_invalid_value_is_reported_from_the_cached_pass(monkeypatch, invalid_value):
    force_cache(monkeypatch)
    X = np.random.default_rng(0).normal(size=(5000, 20)).astype(np.float32)
    X[4998, 5] = invalid_value
    with pytest.raises(ValueError, match="row 4998, column 5"):
        KMeans(30, init=X[:30]).fit(X)


@pytest.mark.parametrize(
    ("n_passes", "working_memory", "is_cached"), [(25, 2**30, True), (1, 2**30, False), (25, 2**22, False)]
)
def test_rows_are_cached_only_for_many_passes_within_working_memory(n_passes, working_memory, is_cached):
    X = np.random.default_rng(0).normal(size=(20_000, 32)).astype(np.float32)
    backend = create_backend(X, working_memory)
    backend.cache_rows(40, n_passes)
    assert (backend.row_cache is not None) == is_cached


def test_shards_on_both_sides_of_the_kernel_thresholds_give_exact_results(tmp_path):
    X = np.random.default_rng(0).standard_normal((12_000, 256), np.float32)
    np.save(tmp_path / "rows.npy", X)
    model = KMeans(4, init=X[:4], max_iter=5, tol=1e9).fit(open_shards([tmp_path / "rows.npy"]))
    oracle.assert_exact_result(X, model.cluster_centers_, np.asarray(model.labels_), model.inertia_)


@pytest.mark.skipif(not HAS_VNNI, reason="the other tests run the kernel without VNNI")
@pytest.mark.slow
def test_labels_are_exact_without_vnni():
    arguments = [__file__, "-qx", "-k", "bounds_hold", "-p", "no:cacheprovider"]
    program = f"import sys, pytest; sys.exit(pytest.main({arguments!r}))"
    assert " passed" in oracle.run_python(
        program, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+bmi2,+popcnt"
    )
