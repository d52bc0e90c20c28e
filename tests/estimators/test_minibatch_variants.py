"""`MiniBatchKMeans` with the cosine metric, and on sharded rows."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs
from sklearn.preprocessing import normalize

import xpmeans
from xpmeans import KMeans, MiniBatchKMeans
from xpmeans._kmeans import minibatch_sampling
from xpmeans._utils.array_api import to_numpy
from xpmeans._validation.sources import stores

RNG = np.random.default_rng(0)
X = make_blobs(3000, 6, centers=5, random_state=0)[0] * RNG.lognormal(0, 1, (3000, 1))
SPARSE_X = scipy.sparse.random_array((400, 3000), density=0.004, format="csr", rng=RNG)


@pytest.fixture
def open_rows(tmp_path, monkeypatch):
    """Return a function that stores rows, and opens them as a matrix of several blocks."""
    monkeypatch.setattr(stores, "TARGET_BLOCK_BYTES", 2**16)

    def save_and_open(rows):
        np.save(tmp_path / "rows.npy", rows)
        return xpmeans.open_shards(tmp_path / "rows.npy")

    return save_and_open


@pytest.mark.parametrize("rows", [X, X.astype(np.float32), SPARSE_X], ids=["float64", "float32", "sparse"])
def test_cosine_fit_is_exact_and_nearly_optimal(rows):
    model = MiniBatchKMeans(5, metric="cosine", batch_size=128, random_state=0).fit(rows)
    dense_rows = rows.toarray() if scipy.sparse.issparse(rows) else rows
    distances = cdist(dense_rows, model.cluster_centers_, "cosine")
    assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, rtol=1e-6)
    assert_array_equal(model.labels_, distances.argmin(axis=1))
    assert model.inertia_ == pytest.approx(distances.min(axis=1).sum())
    assert model.inertia_ < 1.02 * KMeans(5, metric="cosine", random_state=0).fit(rows).inertia_


@pytest.mark.parametrize("rows", [X[:300], SPARSE_X], ids=["dense", "sparse"])
def test_cosine_center_is_the_direction_of_all_its_rows(rows, tmp_path):
    unit_rows = normalize(rows.toarray() if scipy.sparse.issparse(rows) else rows)
    weights = np.linspace(1, 5, len(unit_rows))
    model = MiniBatchKMeans.from_centers(unit_rows[:3] + 0.01, metric="cosine", reassignment_ratio=0)
    sums = np.zeros((3, rows.shape[1]))
    for start in range(0, len(unit_rows), 100):
        batch = slice(start, start + 100)
        labels = cdist(unit_rows[batch], model.cluster_centers_, "cosine").argmin(axis=1)
        np.add.at(sums, labels, unit_rows[batch] * weights[batch, None])
        model.partial_fit(rows[batch], sample_weight=weights[batch]).save(tmp_path / "model.xpm")
        model = xpmeans.load(tmp_path / "model.xpm")
    assert_allclose(model.cluster_centers_, normalize(sums), atol=1e-12)


def test_cosine_fit_on_every_backend(xp):
    rows = X[:60].copy()
    rows[7] = 0
    model = MiniBatchKMeans(3, metric="cosine", init=X[:3], batch_size=30, max_iter=1, random_state=0)
    for fit in model.fit, model.partial_fit:
        centers = to_numpy(fit(xp.asarray(rows)).cluster_centers_)
        assert_allclose(np.linalg.norm(centers, axis=1), 1, rtol=1e-6)
        assert_array_equal(to_numpy(model.labels_), (rows @ centers.T).argmax(axis=1))


def test_cosine_batches_without_a_direction_keep_unit_centers():
    model = MiniBatchKMeans(1, metric="cosine").partial_fit([[1.0, 0], [-2, 0]])
    assert np.linalg.norm(model.cluster_centers_) == pytest.approx(1)
    assert_allclose(model.partial_fit([[0, 3.0]]).cluster_centers_, [[0, 1]], atol=1e-12)
    assert_allclose(model.partial_fit([[0.0, 0]]).cluster_centers_, [[0, 1]], atol=1e-12)
    with pytest.raises(ValueError, match="metric must be one of 'euclidean', 'cosine', not 'manhattan'"):
        MiniBatchKMeans(metric="manhattan").fit(X)


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"max_no_improvement": None, "max_iter": 1}], ids=str)
def test_streamed_fit_is_exact_and_independent_of_resources(open_rows, monkeypatch, options):
    monkeypatch.setattr(minibatch_sampling, "MIN_POOL_BATCHES", 4)
    monkeypatch.setattr(minibatch_sampling, "MIN_POOL_ROWS_PER_CLUSTER", 1)
    rows = make_blobs(6000, 4, centers=4, random_state=1)[0]
    weights = np.arange(len(rows)) % 3 if options else None
    first, second = (
        MiniBatchKMeans(4, batch_size=128, random_state=0, **options, **resources).fit(open_rows(rows), None, weights)
        for resources in ({}, {"n_threads": 1, "working_memory": "1MB"})
    )
    assert_array_equal(first.cluster_centers_, second.cluster_centers_)
    assert_array_equal(first.labels_, cdist(rows, first.cluster_centers_, first.metric).argmin(axis=1))
    assert first.inertia_ < 1.02 * KMeans(4, metric=first.metric, random_state=0).fit(rows, None, weights).inertia_


def test_streamed_fit_finds_rare_distant_rows(open_rows):
    rows = RNG.normal(size=(20_000, 2))
    rows[[5, 15_000]] += 1e4
    labels = MiniBatchKMeans(2, batch_size=64, random_state=0).fit_predict(open_rows(rows))
    assert np.flatnonzero(labels).tolist() == [5, 15_000]


def test_partial_fit_on_sharded_batches_matches_arrays(open_rows):
    streamed, loaded = (MiniBatchKMeans(4, init=X[:4], reassignment_ratio=0) for _ in range(2))
    for batch in open_rows(X), da.from_array(X, (1000, 6)):
        assert_allclose(streamed.partial_fit(batch).cluster_centers_, loaded.partial_fit(X).cluster_centers_)
        assert_array_equal(streamed.labels_, loaded.labels_, strict=True)
    with_unused_center = MiniBatchKMeans(2, init=[[0] * 6, [1e6] * 6], random_state=0).partial_fit(open_rows(X))
    assert (with_unused_center.cluster_centers_[1] == X).all(axis=1).any()
