"""npy and Parquet shards, and columns of vectors, give the same results as one array."""

import pickle
import tempfile
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs

import xpmeans
from xpmeans import BisectingKMeans, KMeans, MiniBatchKMeans, MixedKMeans, open_shards
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.sources import parquet, stores

X = make_blobs(600, 4, centers=5, random_state=0)[0].astype(np.float32)
VECTORS = pa.FixedSizeListArray.from_arrays(X.ravel(), 4)
LISTS = VECTORS.cast(pa.list_(pa.float32()))
SPLIT_ROWS = [1, 1, 50, 120, 200, 210, 300, 400, 410, 500, 590]  # 12 shards, one of them empty


def write_vectors(path, vectors, **options):
    pq.write_table(pa.table({"id": np.arange(len(vectors)), "vector": vectors}), path, **options)
    return path


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    for index, rows in enumerate(np.split(np.arange(len(X)), SPLIT_ROWS)):
        np.save(directory / f"part{index}.npy", [X[rows], np.asfortranarray(X[rows]), X[rows].astype(">f4")][index % 3])
        write_vectors(directory / f"part{index}.parquet", [VECTORS, LISTS][index % 2].take(rows), row_group_size=37)
    return directory


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(stores, "TARGET_BLOCK_BYTES", 2500)
    monkeypatch.setattr(parquet, "BATCH_VALUES", 40)


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_shards_fit_like_one_array(directory, suffix):
    shards = open_shards(directory / f"part*.{suffix}")
    assert (shards.shape, shards.dtype) == (X.shape, np.float32)
    assert [path.stem for path in shards.paths] == [f"part{index}" for index in range(12)]
    assert shards.row_counts == np.diff([0, *SPLIT_ROWS, len(X)]).tolist()
    expected = KMeans(5, init=X[:5], tol=0).fit(X)
    model = KMeans(5, init=X[:5], tol=0).fit(shards)
    assert_array_equal(model.labels_, expected.labels_)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-6, strict=True)
    assert_array_equal(model.predict(pickle.loads(pickle.dumps(shards))), expected.labels_)
    bisecting = BisectingKMeans(3, random_state=0)  # loads the shards
    assert_array_equal(bisecting.fit_predict(shards), bisecting.fit_predict(X))


@settings(max_examples=20)
@given(
    suffix=st.sampled_from(["npy", "parquet"]),
    has_disk_space=st.booleans(),
    key=st.slices(len(X)) | st.integers(-len(X), len(X) - 1) | st.lists(st.integers(-20, 140), max_size=12),
)
def test_indexing_matches_numpy(directory, suffix, has_disk_space, key):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet.SpillFile, "has_space", has_disk_space)
        shards = open_shards(f"{directory}/*.{suffix}")
        assert_array_equal(shards[key], X[key], strict=True)
        assert_array_equal(shards[key, 1:3], X[key, 1:3], strict=True)


def test_blocks_grow_with_the_number_of_centers(directory):
    shards = open_shards(directory / "*.npy")
    model = KMeans.from_centers(X[:100])
    assert adapt_matrix(shards, sharded=True).block_sizes == [156, 156, 156, 132]
    assert model._adapt_inference_input(shards).block_sizes == [400, 200]
    assert_array_equal(model.find_nearest_samples(shards)[1][:, 0], np.arange(100))


def test_list_keeps_its_order_and_may_mix_formats(directory):
    shards = open_shards([directory / "part3.parquet", str(directory / "part2.npy")])
    assert_array_equal(shards[...], np.vstack([X[50:120], X[1:50]]))
    assert_array_equal(shards[np.arange(119) == 70], X[1:2])
    with pytest.raises(IndexError, match="from -119 to 118"):
        shards[119]


def test_directory_of_numeric_columns(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "b": np.arange(len(X))}, index=pd.Index(X[:, 1], name="key"))
    frame.to_parquet(tmp_path / "part-0.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert_array_equal(open_shards(tmp_path), frame.to_numpy())
    assert_array_equal(open_shards(tmp_path, ["key", "a"]), X[:, [1, 0]])


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans])
def test_large_shard_is_streamed_within_working_memory(tmp_path, monkeypatch, estimator, suffix):
    monkeypatch.setattr(stores, "TARGET_BLOCK_BYTES", 2**19)
    monkeypatch.setattr(parquet, "BATCH_VALUES", 2**15)
    rows = np.tile(X, (100, 25))
    path = tmp_path / f"part.{suffix}"
    if suffix == "npy":
        np.save(path, rows)
    else:  # one row group
        write_vectors(path, pa.FixedSizeListArray.from_arrays(rows.ravel(), 100), use_dictionary=False)
    model = estimator(5, init=rows[:5], max_iter=1, tol=0, working_memory="4MB", random_state=0).fit(rows[:9000])
    tracemalloc.start()
    model.fit(open_shards(path))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4e6 + 32 * len(rows) < rows.nbytes / 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (X[:, :3], r"second has width 3, but .*first\.npy has width 4"),
        (X.astype(np.float64), r"second has dtype float64, but .*first\.npy has dtype float32"),
        (X[0], r"second cannot be read: it has shape \(4,\)"),
        (np.array([[None]]), "second cannot be read"),
        (b"1,2\n", "second cannot be read: it is neither an npy nor a Parquet file"),
        (b"PAR1 truncated", "second cannot be read"),
        (None, "second does not exist"),
        (pa.table({"v": [[1.0, 2.0]]}), "second has width 2"),
        (pa.table({"u": VECTORS, "v": VECTORS}), r"vector columns \['u', 'v'\]; pass one as column"),
        (pa.table({"text": ["a"]}), "column 'text' has type string"),
    ],
)
def test_invalid_shard_is_named(tmp_path, content, message):
    np.save(tmp_path / "first.npy", X)
    path = tmp_path / "second"
    if isinstance(content, np.ndarray):
        with path.open("wb") as file:
            np.save(file, content)
    elif isinstance(content, pa.Table):
        pq.write_table(content, path)
    elif content:
        path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        open_shards([tmp_path / "first.npy", path])


def test_invalid_arguments_are_rejected(directory):
    for paths, column, message in [
        (directory / "other*.npy", None, r"No npy or Parquet file matches .*other\*"),
        ([], None, "paths is empty"),
        (3, None, "not int"),
        (directory / "*.parquet", 0, "column must be the name of a column or a list of names, not 0"),
        (directory / "*.npy", "vector", "an npy file has no column 'vector'"),
        (directory / "*.parquet", "embedding", r"part0\.parquet .* no single column 'embedding'.*\['id', 'vector'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            open_shards(paths, column)


@pytest.mark.parametrize(
    ("vector", "message"),
    [(None, "no vector at row 57"), ([1], "a vector of length 1 at row 57.* 2"), ([1, None], "a null at row 57")],
)
def test_invalid_parquet_vector_names_its_file_and_row(tmp_path, vector, message):
    write_vectors(tmp_path / "1.parquet", [[0, 1]] * 5)
    write_vectors(tmp_path / "2.parquet", [[0, 1]] * 57 + [vector], row_group_size=30)
    with pytest.raises(ValueError, match=rf"2\.parquet has {message}"):
        KMeans(1).fit(open_shards(tmp_path))


def test_changed_shard_and_failed_temporary_file_are_reported(tmp_path, monkeypatch):
    np.save(path := tmp_path / "part.npy", X)
    shards = open_shards(path)
    np.save(path, np.vstack([X, X]))
    with pytest.raises(ValueError, match=r"part\.npy cannot be read: it has changed"):
        KMeans(2).fit(shards)
    monkeypatch.setattr(parquet.SpillFile, "has_space", True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(OSError, match="set TMPDIR"):
        KMeans(2).fit(open_shards(write_vectors(tmp_path / "part.parquet", VECTORS)))


COLUMN_BUILDERS = {
    "arrow": lambda vectors: vectors,
    "arrow-chunks": lambda vectors: pa.chunked_array([vectors[:1], vectors[1:1], vectors[1:]]),
    "polars": pl.Series,
    "pandas-arrow": lambda vectors: pd.Series(vectors, dtype=pd.ArrowDtype(vectors.type)),
    "pandas-objects": lambda vectors: vectors.to_pandas().iloc[::-1].reset_index(drop=True).iloc[::-1],
    "numpy-objects": lambda vectors: vectors.to_numpy(zero_copy_only=False),
}


@pytest.mark.parametrize("kind", COLUMN_BUILDERS)
@pytest.mark.parametrize("vectors", [VECTORS, LISTS], ids=["fixed", "variable"])
def test_vector_column_is_a_matrix(vectors, kind, tmp_path):
    build_column = COLUMN_BUILDERS[kind]
    column = build_column(vectors[7:])
    matrix = adapt_matrix(column)
    assert_array_equal(matrix, X[7:], strict=True)
    assert np.shares_memory(matrix, adapt_matrix(column)) == (kind in ("arrow", "polars", "pandas-arrow"))
    model = KMeans(5, init=build_column(vectors[:5])).fit(column)
    assert model.n_features_in_ == 4
    model.save(tmp_path / "model.xpm")
    assert_array_equal(xpmeans.load(tmp_path / "model.xpm").predict(column), KMeans(5, init=X[:5]).fit_predict(X[7:]))
    assert MixedKMeans(1).fit(column).cluster_centers_.shape == (1, 4)


@pytest.mark.parametrize("kind", COLUMN_BUILDERS)
def test_invalid_vector_names_its_row(kind):
    for vectors, message in [
        (pa.array([[1.0, 2], [3, 4], None]), "no vector at row 2"),
        (pa.array([None, [1.0, 2]], pa.list_(pa.float64(), 2)), "no vector at row 0"),
        (pa.array([[1.0, 2], [3], [4, 5, 6]]), "a vector of length 1 at row 1; expected length 2"),
        (pa.array([[1, 2], [3, None]]), "NaN at row 1, column 1"),
        (pa.array([[], []], pa.list_(pa.float64())), "0 feature"),
    ]:
        with pytest.raises(ValueError, match=message):
            KMeans(1).fit(COLUMN_BUILDERS[kind](vectors))


def test_arrow_tensor_column_is_a_matrix():
    assert_array_equal(adapt_matrix(pa.FixedShapeTensorArray.from_numpy_ndarray(X)), X)


def test_error_names_the_way_to_pass_a_path_or_a_frame_of_vectors():
    with pytest.raises(ValueError, match=r"pass xpmeans\.open_shards\('part\*\.npy'\)"):
        KMeans(1).fit("part*.npy")
    for library in pd, pl:
        with pytest.raises(ValueError, match=r"holds vectors; pass X\['v'\]"):
            KMeans(1).fit(library.DataFrame({"v": X.tolist()}))
