"""Array stores and Dask arrays give the same results as the same rows in memory."""

import gc
import pickle
import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics
from sklearn.base import clone
from sklearn.datasets import make_blobs

import oracle
from xpmeans import KMeans, choose_k, metrics, solvers
from xpmeans._backends import dispatch
from xpmeans._validation import loading
from xpmeans._validation.sources import stores

X = make_blobs(30_000, 5, centers=12, cluster_std=2, random_state=0)[0]
WEIGHTS = np.where(np.arange(len(X)) < 9000, 0, np.random.default_rng(0).random(len(X)))


class RecordingStore:
    """An in-memory array store that records the row range of every read."""

    def __init__(self, rows, rows_per_chunk=3500):
        self.rows = rows
        self.shape = rows.shape
        self.dtype = rows.dtype
        self.chunks = (rows_per_chunk, 2)
        self.reads = []

    def __getitem__(self, row_slice):
        self.reads.append((row_slice.start, row_slice.stop))
        return self.rows[row_slice].copy()

    @property
    def n_passes(self):
        return sum(stop - start for start, stop in self.reads) / len(self.rows)


def make_uneven_dask_array(rows):
    """Return a Dask array with a tiny, an empty and two large row blocks, and several column blocks."""
    return da.from_array(rows, ((7, 0, len(rows) // 3, len(rows) - len(rows) // 3 - 7), 3))


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(stores, "TARGET_BLOCK_BYTES", 1)
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture(params=[RecordingStore, make_uneven_dask_array])
def make_sharded(request):
    return request.param


def assert_same_fit(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual.labels_), expected.labels_)
    np.testing.assert_allclose(actual.cluster_centers_, expected.cluster_centers_, rtol=1e-9, atol=1e-9)
    assert actual.inertia_ == pytest.approx(expected.inertia_, rel=1e-9)
    # A row of zeros ties for all centers, so its label may change in either fit.
    np.testing.assert_allclose(actual.history_["moved"], expected.history_["moved"], atol=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"effort": "fast"},
        {"effort": "plain", "n_clusters": 120, "max_iter": 4, "tol": 0},
        {"init": "random", "n_init": 2, "effort": "plain"},
        {"metric": "cosine", "random_state": 1},  # for 1 seed in 20, rounding changes the path of the search
        {"algorithm": "elkan", "init": X[:9]},
        {"n_clusters": 1},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["", "weighted"])
def test_fit_matches_in_memory_fit(make_sharded, options, weights):
    rows = X * (np.arange(len(X)) != 20_000)[:, None]  # a row of zeros, in one shard only
    estimator = KMeans(**{"n_clusters": 9, "random_state": 0, **options})
    actual = clone(estimator).fit(make_sharded(rows), sample_weight=weights)
    assert_same_fit(actual, estimator.fit(rows, sample_weight=weights))


@pytest.mark.filterwarnings("ignore:Number of distinct")
@given(st.integers(0, 99), st.integers(1, 6), st.integers(3, 40), st.sampled_from([0, 1e9]))
def test_ties_empty_clusters_and_large_offsets(seed, k, rows_per_chunk, offset):
    rng = np.random.default_rng(seed)
    rows = rng.integers(3, size=(60, 2)) + offset
    model = KMeans(k, init=np.repeat(rows[:1], k, axis=0), max_iter=20, tol=0).fit(RecordingStore(rows, rows_per_chunk))
    np.testing.assert_array_equal(model.labels_, ((rows[:, None] - model.cluster_centers_) ** 2).sum(2).argmin(1))
    assert len(set(model.labels_)) == k


def test_iterations_match_reference_lloyd(make_sharded):
    centers, labels = oracle.run_lloyd(X, X[:7], max_iter=5)[:2]
    model = KMeans(7, init=X[:7], max_iter=5, tol=0).fit(make_sharded(X))
    np.testing.assert_allclose(model.cluster_centers_, centers)
    np.testing.assert_array_equal(model.labels_, labels)
    np.testing.assert_allclose(solvers.hamerly(make_sharded(X), X[:7], max_iter=5, tol=0).centers, centers)


@pytest.mark.parametrize("dtype", ["float32", "uint8", ">f8"])
def test_hdf5_zarr_and_memmap_match_in_memory_fit(tmp_path, monkeypatch, dtype):
    h5py = pytest.importorskip("h5py", reason="h5py has no build for this Python")
    monkeypatch.setattr(loading, "MAX_LOAD_BYTES", 0)
    rows = (X[:9000] * 4 + 100).astype(dtype)
    np.save(tmp_path / "rows.npy", rows)
    expected = KMeans(5, random_state=0).fit(rows)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        hdf5_dataset = file.create_dataset("rows", data=rows, chunks=(2000, 2), compression="gzip")
        zarr_array = zarr.create_array(tmp_path / "rows.zarr", data=rows, chunks=(2000, 5))
        for store in hdf5_dataset, zarr_array, np.load(tmp_path / "rows.npy", mmap_mode="r"):
            model = KMeans(5, random_state=0).fit(store)
            assert_same_fit(model, expected)
            assert model.cluster_centers_.dtype == expected.cluster_centers_.dtype


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_inference_and_scores_match_in_memory_results(make_sharded, metric):
    model = KMeans(4, metric=metric, random_state=0, max_iter=3, tol=0).fit(X[:500])
    np.testing.assert_array_equal(model.predict(make_sharded(X)), model.predict(X))
    np.testing.assert_allclose(model.transform(make_sharded(X)), model.transform(X))
    assert model.score(make_sharded(X), sample_weight=WEIGHTS) == pytest.approx(model.score(X, sample_weight=WEIGHTS))
    for name in "calinski_harabasz_score", "davies_bouldin_score":
        actual = getattr(metrics, name)(make_sharded(X), model.predict(make_sharded(X)))
        assert actual == pytest.approx(getattr(sklearn_metrics, name)(X, model.predict(X)))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_choose_k_finds_cluster_count(make_sharded, metric):
    rows = make_blobs(8000, centers=[[9, 0, 0], [0, 9, 0], [0, 0, 9]], random_state=0)[0]
    choice = choose_k(make_sharded(rows), range(1, 6), random_state=0, metric=metric)
    assert choice.best_k == 3
    expected_silhouette = sklearn_metrics.silhouette_score(rows, np.asarray(choice.model(4).labels_), metric=metric)
    assert choice.scores["silhouette"][3] == pytest.approx(expected_silhouette)


def test_reads_align_with_chunks_and_initialization_takes_few_passes():
    rows = np.tile(X, (8, 1))
    for k in 3, 200:
        model = KMeans(k, random_state=0, max_iter=5, tol=0).fit(store := RecordingStore(rows, 7000))
        assert all(start % 7000 == 0 and stop - start == min(7000, len(rows) - start) for start, stop in store.reads)
        assert store.n_passes <= model.n_iter_ + 6


def test_results_are_bitwise_independent_of_resources():
    default_model = KMeans(9, random_state=0).fit(RecordingStore(X))
    constrained_model = KMeans(9, random_state=0, n_threads=1, working_memory="1MB").fit(RecordingStore(X))
    np.testing.assert_array_equal(default_model.cluster_centers_, constrained_model.cluster_centers_)


@pytest.mark.parametrize("options", [{"n_clusters": 8}, {"n_clusters": 300, "effort": "fast"}], ids=str)
def test_peak_memory_is_working_memory_plus_24_bytes_per_row(options):
    rows = np.broadcast_to(np.tile(X.astype(np.float32), (1, 20)), (16, len(X), 100)).reshape(-1, 100)
    model = KMeans(random_state=0, max_iter=3, tol=0, working_memory="16MB", **options)
    model.fit(RecordingStore(rows[:100_000]))
    gc.collect()
    tracemalloc.start()
    model.fit(RecordingStore(rows))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 16e6 + 24 * len(rows) < rows.nbytes / 6


def test_invalid_value_error_has_global_row_index(make_sharded):
    rows = X.copy()
    model = KMeans(3, random_state=0).fit(X[:99])
    rows[[25_001, 29_000], 2] = np.nan
    for function in KMeans(3).fit, model.score, lambda invalid_rows: np.asarray(model.predict(invalid_rows)):
        with pytest.raises(ValueError, match="NaN at row 25001, column 2"):
            function(make_sharded(rows))
    with pytest.raises(ValueError, match="zero for every row"):
        KMeans(3).fit(make_sharded(X), sample_weight=da.zeros(len(X)))
    with pytest.raises(ValueError, match=r"-1\.0 at row 25001"):
        KMeans(3).fit(make_sharded(X), sample_weight=da.from_array(np.where(np.isnan(rows[:, 2]), -1.0, 1), 999))


def test_cosine_fit_rejects_all_zero_rows(make_sharded):
    """A fit needs a nonzero row in some shard; inference does not."""
    zeros = make_sharded(np.zeros((9000, 5)))
    with pytest.raises(ValueError, match="none has a direction"):
        KMeans(3, metric="cosine").fit(zeros)
    assert KMeans(3, metric="cosine", random_state=0).fit(X[:99]).score(zeros) == -9000


def test_invalid_value_error_names_block_if_chunk_sizes_are_unknown():
    rows = X.copy()
    rows[25_001, 2] = np.nan
    lazy = da.from_array(rows, (10_000, 5))
    labels = KMeans(3, random_state=0).fit(X[:99]).predict(lazy[lazy[:, 0] < np.inf])
    with pytest.raises(ValueError, match="X has NaN at row 5001 of block 2, column 2") as exception_info:
        labels.compute()
    # Workers send exceptions by pickling them.
    assert str(pickle.loads(pickle.dumps(exception_info.value))) == str(exception_info.value)


def test_read_error_names_store(tmp_path):
    store = zarr.create_array(tmp_path / "rows.zarr", data=X, chunks=(4000, 5))
    (tmp_path / "rows.zarr" / "c" / "2" / "0").write_bytes(b"damaged")
    with pytest.raises(OSError, match=r"Rows 8000 to 11999 of .*rows\.zarr cannot be read"):
        KMeans(3).fit(store)


def test_non_streaming_fit_rejects_large_array(monkeypatch):
    model = KMeans(2, metric="manhattan", random_state=0)
    np.testing.assert_array_equal(model.fit(make_uneven_dask_array(X[:99])).labels_, model.fit(X[:99]).labels_)
    monkeypatch.setattr(loading, "MAX_LOAD_BYTES", 1000)
    with pytest.raises(ValueError, match="would have to be loaded whole"):
        model.fit(make_uneven_dask_array(X))


def test_unknown_chunk_sizes_and_lazy_results():
    computed_blocks = []
    lazy = da.from_array(X, (4000, 5)).map_blocks(lambda block: computed_blocks.append(1) or block, meta=X[:0])
    rows = lazy[lazy[:, 0] > 0]
    weights = da.from_array(WEIGHTS, 4000)[lazy[:, 0] > 0]
    model = KMeans(4, random_state=0).fit(rows, sample_weight=weights)
    computed_blocks.clear()
    labels = model.predict(rows)
    assert isinstance(model.labels_, da.Array)
    assert not computed_blocks
    assert_same_fit(model, KMeans(4, random_state=0).fit(X[X[:, 0] > 0], sample_weight=WEIGHTS[X[:, 0] > 0]))
    np.testing.assert_array_equal(labels.compute(), model.labels_)


def test_lazy_labels_are_independent_of_model_state():
    model = KMeans(4, init=lambda rows, k, random_state: rows[:k], n_init=1).fit(rows := make_uneven_dask_array(X))
    expected = model.predict(X)
    lazy = model.predict(rows)
    pickled = pickle.dumps(model.set_params(init="random"))
    model.cluster_centers_ *= 5
    for labels in lazy, model.labels_, pickle.loads(pickled).predict(X):
        np.testing.assert_array_equal(labels, expected)
    assert len(pickled) < 10_000


def test_dask_dataframe_preserves_feature_names():
    frame = pd.DataFrame(X[:3000], columns=list("abcde")).assign(f=X[:3000, 0] > 0)
    model = KMeans(4, random_state=0).fit(lazy := dd.from_pandas(frame, 3))
    assert_same_fit(model, KMeans(4, random_state=0).fit(frame))
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(lazy[list("fedcba")])
    with pytest.raises(ValueError, match="Column 'g' of X is not numeric"):
        KMeans(4).fit(lazy.assign(g="text"))
    assert metrics.dunn_score(lazy, model.labels_) == metrics.dunn_score(frame, model.labels_)


def test_incorrect_chunk_sizes_raise():
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        KMeans(2).fit(da.from_array(X, (9000, 5)).map_blocks(lambda block: block[block[:, 0] > 0]))


def test_each_pass_is_one_small_graph_that_returns_cluster_stats():
    graph_sizes = []
    result_shapes = set()

    def record_and_run_graph(graph, keys, **options):
        graph_sizes.append(len(graph))
        results = dask.get(graph, keys)
        result_shapes.update(np.shape(result) for result in results if len(graph_sizes) > 1)
        return results

    with dask.config.set(scheduler=record_and_run_graph):
        KMeans(20, init=X[:20], max_iter=12, tol=0).fit(da.from_array(X, (1500, 5)))
    assert graph_sizes[1:] == [20 + 20 + 3 + 1] * 13
    assert result_shapes == {(20, 10), (21, 10), (20, 5)}  # statistics, their changes, and the final costs


def test_shards_run_on_gpu(simulated_gpu, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_WORK_FOR_BRUTE_FORCE", 0)
    model = KMeans(3, init=X[:3], max_iter=3, tol=0, device="cuda", n_threads=1).fit(RecordingStore(X[:300], 200))
    assert model.device_ == "cuda:0"
    np.testing.assert_allclose(model.cluster_centers_, oracle.run_lloyd(X[:300], X[:3], max_iter=3)[0])


@pytest.mark.gpu
def test_cupy_blocks_match_numpy():
    import cupy

    model = KMeans(9, random_state=0).fit(da.from_array(X, (8000, 5)).map_blocks(cupy.asarray))
    assert model.device_.startswith("cuda")
    np.testing.assert_array_equal(model.labels_.compute().get(), KMeans(9, random_state=0).fit(X).labels_)
