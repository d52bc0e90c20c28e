"""`KMeans(nan_policy="omit")`, against brute force with `nansum`."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.utils import get_tags

import oracle
from xpmeans import KMeans, load
from xpmeans._execution import local_runner
from xpmeans._execution.memory_plan import plan_memory
from xpmeans._utils.array_api import to_numpy


def insert_nan(X, fraction, seed=0):
    """Return a copy of `X` with NaN in its first row and in a random `fraction` of its cells."""
    X = X.copy()
    X[np.random.default_rng(seed).random(X.shape) < fraction] = np.nan
    X[0] = np.nan
    return X


def compute_costs(X, centers):
    return np.nansum((X.astype(np.float64)[:, None] - to_numpy(centers).astype(np.float64)) ** 2, axis=2)


def assert_exact_fit(model, X, weights=1, rtol=1e-6):
    costs = compute_costs(X, model.cluster_centers_)
    labels = np.asarray(model.labels_) if isinstance(model.labels_, da.Array) else to_numpy(model.labels_)
    assert np.isfinite(to_numpy(model.cluster_centers_)).all()
    assert_array_equal(labels, np.where(np.isnan(X).all(axis=1), -1, costs.argmin(axis=1)))
    assert_allclose(model.inertia_, np.sum(costs.min(axis=1) * weights), rtol=rtol)


def run_reference_lloyd(X, centers, weights, n_iter):
    presence = ~np.isnan(X) * weights[:, None]
    for _ in range(n_iter):
        membership = np.eye(len(centers))[compute_costs(X, centers).argmin(axis=1)].T
        centers = membership @ (np.nan_to_num(X) * presence) / (membership @ presence)
    return centers


COMPLETE_BLOBS, GROUPS = make_blobs(3000, 11, centers=10, random_state=0)
BLOBS = insert_nan(COMPLETE_BLOBS, 0.3)


def test_every_backend_matches_brute_force(xp):
    X = BLOBS[:120, :5].astype(xp.float)
    weights = np.arange(120) % 3 + 0.0
    X_device = xp.asarray(X)
    init = COMPLETE_BLOBS[:3, :5].astype(xp.float)
    model = KMeans(3, init=xp.asarray(init), nan_policy="omit", max_iter=3, tol=0, algorithm="hamerly")
    model.fit(X_device, sample_weight=xp.asarray(weights))
    assert type(model.labels_) is type(X_device)
    assert_exact_fit(model, X, weights, rtol=1e-5)
    assert_allclose(to_numpy(model.cluster_centers_), run_reference_lloyd(X, init, weights, 3), atol=1e-4)
    costs = compute_costs(X, model.cluster_centers_)
    assert_array_equal(to_numpy(model.predict(X_device)), to_numpy(model.labels_))
    assert_allclose(to_numpy(model.transform(X_device)), np.sqrt(costs), rtol=1e-5)
    assert_allclose(model.score(X_device), -costs.min(axis=1).sum(), rtol=1e-5)
    assert_exact_fit(KMeans(3, nan_policy="omit", random_state=0).fit(X_device), X, rtol=1e-5)


def test_rows_streamed_to_a_gpu_match_brute_force(gpu, monkeypatch):
    X = BLOBS[:400, :4]
    monkeypatch.setattr(local_runner, "plan_memory", lambda *args: plan_memory(*args)._replace(window=128))
    model = KMeans(3, nan_policy="omit", device="cuda", random_state=0).fit(X)
    assert model.device_.startswith("cuda")
    assert_exact_fit(model, X)


@pytest.mark.parametrize("effort", ["fast", "plain", "refined", "thorough"])
def test_every_effort_recovers_the_groups(effort):
    X = BLOBS[: 400 if effort == "thorough" else None]
    model = KMeans(10, nan_policy="omit", effort=effort, random_state=0).fit(X)
    assert_exact_fit(model, X)
    assert adjusted_rand_score(GROUPS[: len(X)], model.labels_) > 0.97


@settings(max_examples=25)
@given(
    kind=st.sampled_from(sorted(oracle.HARD_DATA_GENERATORS)),
    n_features=st.sampled_from([1, 2, 9, 20]),
    fraction=st.sampled_from([0.01, 0.3, 0.8]),
    k=st.sampled_from([1, 3, 13]),
    is_weighted=st.booleans(),
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_hard_data_gets_exact_labels_with_every_algorithm(kind, n_features, fraction, k, is_weighted):
    X = insert_nan(oracle.make_hard_data(kind, 300, n_features).astype(np.float64), fraction)
    weights = np.random.default_rng(0).choice([0, 1e-9, 1, 1e9], 300) if is_weighted else None
    options = {"nan_policy": "omit", "effort": "plain", "random_state": 0}
    lloyd, *others = (
        KMeans(k, algorithm=algorithm, **options).fit(X, sample_weight=weights)
        for algorithm in ("lloyd", "hamerly", "elkan")
    )
    assert_exact_fit(lloyd, X, 1 if weights is None else weights)
    for model in others:
        assert_array_equal(model.cluster_centers_, lloyd.cluster_centers_)


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_scale_does_not_change_the_labels(scale):
    expected, actual = (KMeans(10, nan_policy="omit", random_state=0).fit(X).labels_ for X in (BLOBS, BLOBS * scale))
    assert adjusted_rand_score(expected, actual) == 1


def test_result_is_independent_of_threads_and_working_memory():
    X = insert_nan(np.random.default_rng(0).normal(size=(100_000, 20)), 0.2)
    first, second = (
        KMeans(6, nan_policy="omit", max_iter=5, tol=0, random_state=0, n_threads=n, working_memory=8**n * 2**18).fit(X)
        for n in (1, 3)
    )
    assert_array_equal(first.cluster_centers_, second.cluster_centers_)
    assert first.inertia_ == second.inertia_


def test_complete_data_gives_the_result_of_raise():
    expected, actual = (KMeans(7, nan_policy=name, random_state=0).fit(COMPLETE_BLOBS) for name in ("raise", "omit"))
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(actual.predict(BLOBS[1:]), compute_costs(BLOBS[1:], actual.cluster_centers_).argmin(axis=1))


def test_one_feature_gives_the_optimum_of_the_present_values():
    X = BLOBS[:500, :1]
    model = KMeans(6, nan_policy="omit").fit(X)
    assert_exact_fit(model, X)
    assert_allclose(model.inertia_, KMeans(6).fit(X[~np.isnan(X[:, 0])]).inertia_)


def test_saved_model_keeps_nan_policy(tmp_path):
    model = KMeans.from_centers(COMPLETE_BLOBS[:4], nan_policy="omit")
    model.save(tmp_path / "model.xpm")
    expected = [-1, *compute_costs(BLOBS[1:], model.cluster_centers_).argmin(axis=1)]
    assert_array_equal(load(tmp_path / "model.xpm").predict(BLOBS), expected)


def test_cluster_without_a_feature_gets_the_overall_mean():
    X = [[0, np.nan, np.nan], [1, np.nan, np.nan], [50, 3, np.nan], [90, 6, np.nan], [91, 9, np.nan]]
    model = KMeans(3, init=[[0, 0, 7], [50, 0, 7], [90, 0, 7]], nan_policy="omit").fit(X)
    assert_allclose(model.cluster_centers_, [[0.5, 6, 0], [50, 3, 0], [90.5, 7.5, 0]])


def test_empty_cluster_is_relocated_and_rows_without_values_fill_none():
    X = np.array([[np.nan, np.nan], [5, 5], [5, np.nan], [np.nan, 9]])
    model = KMeans(2, init=[[-99, -99], [5, 5]], nan_policy="omit").fit(X)
    assert_exact_fit(model, X)
    assert (model.inertia_, set(model.labels_)) == (0, {-1, 0, 1})


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda X: X.astype(np.float16), id="float16"),
        pytest.param(lambda X: pd.DataFrame(X).astype("Float64"), id="nullable-frame"),
        pytest.param(lambda X: np.ma.array(np.nan_to_num(X).astype(int), mask=np.isnan(X)), id="masked"),
        pytest.param(lambda X: da.ma.masked_invalid(da.from_array(X, (250, -1))), id="masked-dask"),
        pytest.param(lambda X: da.from_array(X, (250, -1)), id="dask"),
        pytest.param(lambda X: zarr.create_array({}, data=X, chunks=(100, 11)), id="zarr"),
    ],
)
def test_input_types_match_brute_force(convert):
    X = np.round(BLOBS[:600] * 8)
    data = convert(X)
    model = KMeans(10, nan_policy="omit", random_state=0, tol=0).fit(data)
    assert_exact_fit(model, X)
    assert_allclose(model.cluster_centers_, run_reference_lloyd(X, model.cluster_centers_, np.ones(600), 1), rtol=1e-6)
    assert_array_equal(model.predict(data), model.labels_)
    assert_allclose(model.transform(data), np.sqrt(compute_costs(X, model.cluster_centers_)), rtol=1e-6)
    assert_allclose(model.score(data), -model.inertia_)


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({"nan_policy": "raise"}, BLOBS, "NaN at row 0, column 0; .*nan_policy='omit'"),
        ({"nan_policy": "drop"}, BLOBS, "nan_policy must be one of 'raise', 'omit'"),
        ({"metric": "cosine"}, BLOBS, "requires metric='euclidean', not 'cosine'"),
        ({"metric": "manhattan"}, COMPLETE_BLOBS, "requires metric='euclidean'"),
        ({"max_size": 2000}, BLOBS, "not supported with nan_policy='omit'"),
        ({}, sparse.csr_array(BLOBS), "not supported with sparse X"),
        ({}, [[np.nan, 1], [2, -np.inf], [1, 1]], "infinity at row 1, column 1"),
        ({}, da.from_array(np.array([[np.nan], [1], [2], [np.inf]]), 2), "infinity at row 3, column 0"),
        ({}, np.full((5, 2), np.nan), "has only NaN"),
        ({}, da.full((4, 2), np.nan, chunks=2), "has only NaN"),
        ({"init": BLOBS[:2]}, BLOBS, "init has NaN"),
    ],
)
def test_invalid_input_raises_value_error(options, X, message):
    with pytest.raises(ValueError, match=message):
        KMeans(2, **{"nan_policy": "omit"} | options).fit(X)


def test_checkpoint_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match="checkpoint is not supported with nan_policy='omit'"):
        KMeans(2, nan_policy="omit").fit(BLOBS, checkpoint=tmp_path / "state")


def test_allow_nan_tag_follows_nan_policy():
    assert [get_tags(KMeans(nan_policy=name)).input_tags.allow_nan for name in ("raise", "omit")] == [False, True]
