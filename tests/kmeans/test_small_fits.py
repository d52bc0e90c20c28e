"""A small fit from given centers runs in one kernel, and returns exactly what the general code does."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from xpmeans import KMeans, solvers
from xpmeans._backends import dispatch
from xpmeans._backends.cpu import small_lloyd

TRANSFORMS = {
    "float64": lambda X: X,
    "float32": np.float32,
    "Fortran order": np.asfortranarray,
    "far from the origin": lambda X: X + 1e9,
    "tiny": lambda X: X * 1e-200,
    "outlier": lambda X: np.vstack([X[:1] * 1e12, X[1:]]),
    "ties": np.round,
}


@pytest.fixture
def direct_results(monkeypatch):
    """The results of `try_run_lloyd`, in which None is a fallback to the general code."""
    results = []
    try_run_lloyd = small_lloyd.try_run_lloyd
    monkeypatch.setattr(small_lloyd, "try_run_lloyd", lambda *args: results.append(try_run_lloyd(*args)) or results[-1])
    return results


@pytest.mark.parametrize("name", TRANSFORMS)
def test_direct_fit_is_bitwise_identical_to_the_general_code(name, monkeypatch, direct_results):
    rng = np.random.default_rng(0)
    for n_features, max_iter, tol, is_weighted in (3, 300, 0, False), (11, 300, 1e-2, True), (9, 2, 1e-4, False):
        X = TRANSFORMS[name](rng.normal(0, 2, (60, n_features)))
        options = {"max_iter": max_iter, "tol": tol, "sample_weight": (np.arange(60) + 1) % 7 if is_weighted else None}
        direct = solvers.elkan(X, X[:4], **options)
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "MAX_WORK_FOR_DIRECT_LLOYD", 0)
            general = solvers.lloyd(X, X[:4], **options)
        for field, value in vars(general).items():
            np.testing.assert_array_equal(getattr(direct, field), value, field, strict=True)
        if name != "tiny":
            np.testing.assert_array_equal(direct.labels, cdist(X, direct.centers, "sqeuclidean").argmin(axis=1))
    assert len(direct_results) == 3
    assert all(direct_results)


def test_empty_cluster_is_relocated_by_the_general_code(direct_results):
    model = KMeans(3, init=[[0], [1], [100]]).fit([[0], [1], [2], [9]])
    assert direct_results == [None]
    assert model.cluster_centers_.ravel().tolist() == [0, 1.5, 9]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("argument", ["X", "init"])
def test_non_finite_value_is_reported(argument, value):
    arrays = {"X": np.arange(12.0).reshape(6, 2), "init": np.eye(2)}
    arrays[argument][1, 0] = value
    with pytest.raises(ValueError, match=f"{argument} has .* row 1, column 0"):
        solvers.lloyd(arrays["X"], arrays["init"])


def test_arguments_are_not_modified():
    X = np.random.default_rng(0).normal(size=(50, 2))
    arrays = X, X[:3].copy(), np.full(50, 3.0)
    copies = [array.copy() for array in arrays]
    solvers.lloyd(*arrays[:2], sample_weight=arrays[2])
    for array, copy in zip(arrays, copies, strict=True):
        np.testing.assert_array_equal(array, copy)
