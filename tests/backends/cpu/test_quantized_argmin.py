"""The int8 kernel on data whose variance lies along a few axes, as that of image patches does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oracle
from xpmeans._backends.cpu.assignment import cascade
from xpmeans._backends.cpu.backend import CpuBackend
from xpmeans._backends.cpu.compiler import LANES
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.types import Assignment
from xpmeans._utils.parallel import ThreadPool

pytestmark = pytest.mark.skipif(LANES < 8, reason="the integer stages need AVX2")


def label_with_int8_stage(monkeypatch, X, centers):
    """Assert exact labels and valid bounds. Return the number of axes and the fraction of rows passed on."""
    ambiguous_counts = []

    def assign_and_record(*arguments):
        ambiguous_counts.append(cascade.HIGH_DIM_INT8_STAGE.assign_labels(*arguments))
        return ambiguous_counts[-1]

    stage = cascade.HIGH_DIM_INT8_STAGE._replace(assign_labels=assign_and_record)
    monkeypatch.setattr(cascade, "choose_stages", lambda *_: [stage, cascade.FLOAT32_STAGE])
    scaling = Scaling.from_max_abs(float(np.abs(X).max()), has_float64=True, rows_fit_float32=False)
    backend = CpuBackend(X, None, scaling, 2**30, ThreadPool(1))
    packed = backend.pack_centers(centers * scaling.scale)
    state = Assignment(np.empty(len(X), np.int32), np.empty(len(X), np.float32), np.empty((1, len(X)), np.float32))
    backend.assign_labels(backend.all_rows, packed, state)
    sq_distances = oracle.compute_sq_distances(X, centers)
    assert_array_equal(state.labels, sq_distances.argmin(axis=1))
    distances = np.sqrt(np.sort(sq_distances, axis=1)) * (scaling.scale * scaling.bound_scale)
    assert (state.upper_bounds >= distances[:, 0]).all()
    assert (state.lower_bounds[0] <= distances[:, 1]).all()
    return len(packed.get_packed(stage)[1].axes), sum(ambiguous_counts) / len(X)


def make_low_rank_rows(n_features, rank, noise):
    rng = np.random.default_rng(rank)
    signal = rng.lognormal(size=(700, rank)) @ rng.standard_normal((rank, n_features))
    return signal + noise * rng.standard_normal(signal.shape)


@pytest.mark.parametrize(("n_features", "n_clusters"), [(17, 33), (75, 300), (192, 64)])
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("noise", [0, 1e-4, 0.03])
def test_dominant_axes_keep_labels_exact_and_bounds_valid(monkeypatch, n_features, n_clusters, rank, noise):
    X = make_low_rank_rows(n_features, rank, noise)
    n_axes, ambiguous_fraction = label_with_int8_stage(monkeypatch, X, X[:n_clusters])
    assert n_axes >= rank
    assert noise < 0.03 or ambiguous_fraction < 0.05


def test_near_ties_along_a_dominant_axis_are_resolved_exactly(monkeypatch):
    centers = make_low_rank_rows(96, 1, 1e-3)[:40]
    centers = centers[np.argsort(centers[:, 0])]
    fractions = 0.5 + np.array([-1e-5, -1e-9, 1e-9, 1e-5])[:, None, None]
    X = (centers[:-1] + fractions * np.diff(centers, axis=0)).reshape(-1, 96)
    assert label_with_int8_stage(monkeypatch, X, centers)[0] > 0


def test_isotropic_centers_have_no_dominant_axes(monkeypatch):
    X = make_low_rank_rows(96, 1, 100)
    assert label_with_int8_stage(monkeypatch, X, X[:64]) == (0, 0)


def test_rows_with_too_many_candidates_are_passed_to_the_next_stage(monkeypatch):
    X = make_low_rank_rows(40, 2, 1)
    assert label_with_int8_stage(monkeypatch, X, np.repeat(X[:3], 100, axis=0))[1] == 1
