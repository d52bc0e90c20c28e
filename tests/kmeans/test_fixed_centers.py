"""Fits whose first centers are fixed."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning

import xpmeans
from xpmeans import KMeans
from xpmeans._kmeans import checkpoint, context, fixed_centers
from xpmeans._kmeans.local_search import neighborhoods
from xpmeans._utils.array_api import to_numpy

GROUP_CENTERS = np.array([[40.0, 0], [0, 40], [-40, 0], [0, -40], [30, 30]])
X, GROUPS = make_blobs([10, 80, 60, 40, 20], centers=GROUP_CENTERS, random_state=0)
FIXED = np.array([[41.1, 0.3], [29.3, 30.1], [-7e3, -7e3]])  # the last attracts no row
EXPECTED_LABELS = np.array([0, 3, 4, 5, 1])[GROUPS]


def run_reference_lloyd(rows, centers, n_fixed, p):
    """Return the centers and the inertia of each iteration, for p = 1 or 2."""
    centers = centers.copy()
    inertias = []
    while True:
        costs = cdist(rows, centers, "minkowski", p=p) ** p
        inertias.append(costs.min(axis=1).sum())
        previous_centers = centers.copy()
        for label in range(n_fixed, len(centers)):
            centers[label] = (np.mean if p == 2 else np.median)(rows[costs.argmin(axis=1) == label], axis=0)
        if (centers == previous_centers).all():
            return centers, inertias


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "minkowski"])
@pytest.mark.parametrize("effort", ["fast", "plain", "refined"])
def test_free_centers_find_the_remaining_groups(effort, metric):
    model = KMeans(6, fixed_centers=FIXED, effort=effort, metric=metric, p=3, random_state=0).fit(X)
    assert_array_equal(model.cluster_centers_[:3], KMeans.from_centers(FIXED, metric=metric).cluster_centers_)
    assert_array_equal(model.labels_, EXPECTED_LABELS)
    assert model.inertia_ == pytest.approx(-model.score(X))


def test_fixed_centers_on_every_backend(xp):
    effort = "plain" if xp.name == "interpreted" else "fast"
    model = KMeans(6, fixed_centers=xp.asarray(FIXED), effort=effort, random_state=0).fit(xp.asarray(X))
    assert_array_equal(to_numpy(model.cluster_centers_)[:3], FIXED.astype(xp.float))
    assert_array_equal(to_numpy(model.labels_), EXPECTED_LABELS)


@pytest.mark.parametrize("convert", [np.float32, scipy.sparse.csr_array, lambda rows: da.from_array(rows, (70, 2))])
def test_fixed_centers_with_other_input_types(convert):
    rows = convert(X)
    model = KMeans(6, fixed_centers=FIXED.tolist(), random_state=0).fit(rows)
    assert_array_equal(model.cluster_centers_[:3], FIXED.astype(rows.dtype), strict=True)
    assert_array_equal(np.asarray(model.labels_), EXPECTED_LABELS)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("algorithm", ["lloyd", "yinyang"])
def test_iterations_match_the_reference(algorithm, p):
    rows = np.random.default_rng(1).normal(size=(301, 2))
    initial = np.vstack([[[50.0, 50]], rows[:6]])
    centers, inertias = run_reference_lloyd(rows, initial, 3, p)
    options = {"fixed_centers": initial[:3], "tol": 0, "metric": "minkowski", "p": p, "algorithm": algorithm}
    for init in initial[3:], np.vstack([rows[10:13], initial[3:]]):
        model = KMeans(7, init=init, **options).fit(rows)
        assert_allclose(model.cluster_centers_, centers, rtol=1e-9)
        assert_allclose(model.history_["inertia"], inertias, rtol=1e-9)


@pytest.mark.parametrize("init", ["random", lambda rows, n_clusters, random_state: rows[:n_clusters]])
def test_other_init_methods_seed_only_the_free_centers(init):
    model = KMeans(6, fixed_centers=FIXED, init=init, n_init=2, random_state=0).fit(X)
    assert_array_equal(model.labels_, EXPECTED_LABELS)


@pytest.mark.parametrize(("effort", "seed"), [("refined", 0), ("refined", 1), ("thorough", 0)])
def test_search_finds_every_group_that_has_no_fixed_center(effort, seed):
    grid = 8.0 * np.indices((6, 6)).reshape(2, -1).T
    rows, _ = make_blobs(36 * 20, centers=grid, random_state=seed)
    model = KMeans(36, fixed_centers=grid[::3], effort=effort, random_state=seed).fit(rows)
    assert cdist(grid, model.cluster_centers_).min(axis=1).max() < 1


@pytest.mark.parametrize("effort", ["fast", "refined"])
def test_search_of_a_large_problem_finds_every_group(monkeypatch, effort):
    monkeypatch.setattr(fixed_centers, "is_large_problem", lambda *args: True)
    for module in context, neighborhoods:
        monkeypatch.setattr(module, "choose_group_count", lambda *args: 2)
    grid = 10.0 * np.indices((8, 8)).reshape(2, -1).T
    rows, _ = make_blobs(64 * 20, centers=grid, random_state=0)
    fixed = np.vstack([grid[::5], [[-500, 0]]])
    model = KMeans(65, fixed_centers=fixed, effort=effort, random_state=0).fit(rows)
    assert_array_equal(model.cluster_centers_[: len(fixed)], fixed)
    assert_array_equal(model.labels_, cdist(rows, model.cluster_centers_).argmin(axis=1))
    assert cdist(grid, model.cluster_centers_).min(axis=1).max() < 1


def test_fast_warm_start_keeps_the_order_of_the_free_centers():
    model = KMeans(6, fixed_centers=FIXED, init=GROUP_CENTERS[3:0:-1], effort="fast").fit(X)
    assert_array_equal(model.labels_, np.array([0, 5, 4, 3, 1])[GROUPS])


def test_search_on_a_coreset_finds_rare_rows_for_any_resources():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30_000, 2)).astype(np.float32)
    rows[:3] += 1000
    weights = rng.random(len(rows))
    first, second = (
        KMeans(4, fixed_centers=[[0, 0]], random_state=0, **resources).fit(rows, sample_weight=weights)
        for resources in ({"n_threads": 1}, {"n_threads": 3, "working_memory": "1MB"})
    )
    assert_array_equal(first.cluster_centers_, second.cluster_centers_)
    assert np.flatnonzero(first.labels_ == 3).tolist() == [0, 1, 2]


def test_extreme_counts_of_fixed_centers():
    all_fixed = KMeans(3, fixed_centers=FIXED).fit(X)
    assert_array_equal(all_fixed.labels_, cdist(X, FIXED).argmin(axis=1))
    few_rows = KMeans(4, fixed_centers=[[0], [1], [2]], random_state=0).fit([[1], [50]])
    assert (few_rows.cluster_centers_.ravel().tolist(), few_rows.labels_.tolist()) == ([0, 1, 2, 50], [1, 3])
    assert KMeans(1, fixed_centers=np.empty((0, 1))).fit([[1], [3]]).cluster_centers_.tolist() == [[2]]
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        duplicates = KMeans(3, fixed_centers=[[1]], random_state=0).fit([[1], [1], [5], [5]])
    assert duplicates.labels_.tolist() == [0, 0, 1, 1]


def test_size_limits_apply_to_fixed_clusters():
    model = KMeans(2, fixed_centers=[[0]], max_size=3, random_state=0).fit([[0], [1], [2], [3], [4], [20]])
    assert (model.labels_.tolist(), model.cluster_centers_.tolist()) == ([0, 0, 0, 1, 1, 1], [[0], [9]])


def test_checkpoint_of_other_fixed_centers_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint.Checkpoint, "delete", lambda self: None)
    for _ in range(2):  # the second fit resumes
        model = KMeans(6, fixed_centers=FIXED, random_state=0).fit(X, checkpoint=tmp_path / "fit.npz")
        assert_array_equal(model.labels_, EXPECTED_LABELS)
    with pytest.raises(ValueError, match="other data or parameters"):
        KMeans(6, fixed_centers=FIXED[::-1], random_state=0).fit(X, checkpoint=tmp_path / "fit.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 2}, "fixed_centers has 3 rows, but n_clusters=2"),
        ({"fixed_centers": [[1, 2, 3]]}, "fixed_centers has 3 features, but X has 2"),
        ({"fixed_centers": [[1, np.nan]]}, "fixed_centers has NaN at row 0, column 1"),
        ({"fixed_centers": [[0, 0]], "metric": "cosine"}, "Row 0 of fixed_centers is zero"),
        ({"fixed_centers": [[1e200, 0]]}, "too large for the float32 result"),
        ({"init": X[:4]}, r"init has shape \(4, 2\).*3 rows for the free clusters or 6"),
    ],
)
def test_invalid_fixed_centers_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**{"n_clusters": 6, "fixed_centers": FIXED} | options).fit(X.astype(np.float32))


def test_fixed_centers_with_missing_values():
    rows = X.copy()
    rows[np.flatnonzero(GROUPS == 2)[::2], 1] = np.nan
    model = KMeans(6, fixed_centers=FIXED, nan_policy="omit", random_state=0).fit(rows)
    assert_array_equal(model.labels_, EXPECTED_LABELS)
    assert_allclose(model.cluster_centers_[[0, 4]], [FIXED[0], np.nanmean(rows[GROUPS == 2], axis=0)])


def test_choose_k_rejects_fixed_centers():
    with pytest.raises(ValueError, match="fixed_centers is not supported by choose_k"):
        xpmeans.choose_k(X, [4, 5], fixed_centers=FIXED)
