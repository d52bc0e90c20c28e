"""Shards and columns of vectors, in `cluster` and on the command line."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs

import xpmeans
from xpmeans._cli import main

X, GROUPS = make_blobs([500, 300, 100], 4, random_state=0, cluster_std=0.3)
X = X.astype(np.float32)
TABLE = pa.table(
    {"id": np.arange(len(X)), "vector": pa.FixedSizeListArray.from_arrays(X.ravel(), 4), "kind": list("abc") * 300}
)


@pytest.fixture(autouse=True)
def write_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, start in zip([1, 2, 10], range(0, len(X), 300), strict=True):
        pq.write_table(TABLE[start : start + 300], f"part{index}.parquet")
        np.save(f"part{index}.npy", X[start : start + 300])


@pytest.mark.parametrize("memory", ["1GB", "16kB"], ids=["loaded", "streamed"])
def test_commands_cluster_and_label_parquet_shards(memory, capsys):
    options = ["--working-memory", memory]
    assert main(["cluster", "part*.parquet", "-k", "3", "-o", "out.parquet", "--model", "m.xpm", *options]) == 0
    assert ("was streamed" in capsys.readouterr().err) == (memory == "16kB")
    assert pq.read_table("out.parquet").equals(TABLE.append_column("cluster", pa.array(GROUPS, pa.int32())))
    centers = xpmeans.load("m.xpm").centers
    assert list(centers) == [f"vector[{index}]" for index in range(4)]
    assert_allclose(centers, [X[label == GROUPS].mean(axis=0) for label in range(3)], atol=1e-4)
    assert main(["predict", "m.xpm", "part10.parquet", "part1.parquet", "-o", "out.csv", *options]) == 0
    labeled = pd.read_csv("out.csv")
    assert list(labeled) == ["id", "vector", "kind", "cluster"]
    assert_array_equal(labeled["cluster"], np.r_[GROUPS[600:], GROUPS[:300]])


@pytest.mark.parametrize("memory", ["1GB", "16kB"], ids=["loaded", "streamed"])
def test_npy_shards_equal_one_array(memory):
    assert_array_equal(xpmeans.cluster("*.npy", 3, working_memory=memory).labels, xpmeans.cluster(X, 3).labels)


@pytest.mark.parametrize("convert", [pl.DataFrame, pa.Table.to_pandas])
def test_vectors_are_not_scaled(convert):
    result = xpmeans.cluster(convert(TABLE), 3)
    assert result.inertia == pytest.approx(xpmeans.KMeans(3, random_state=0).fit(X).inertia_)
    assert_array_equal(result.predict(X), GROUPS)


def test_numeric_columns_take_precedence_over_vectors():
    table = TABLE.append_column("price", pa.array(np.sin(np.arange(len(X)))))
    result = xpmeans.cluster(table, 2)
    assert result.columns == ["price"]
    assert "To cluster the vectors in 'vector', list them in columns." in result.notes
    assert xpmeans.cluster(table, 2, columns="price,vector").columns == ["price", *(f"vector[{j}]" for j in range(4))]


def test_row_without_a_vector_is_not_labeled():
    vectors = [None, [0.0, 0], [1.0, 0], [0.0, 1], [9.0, 9]]
    assert xpmeans.cluster(pa.table({"v": vectors}), 2).labels.tolist() == [-1, 0, 0, 0, 1]


@pytest.mark.parametrize("memory", ["1GB", 100], ids=["loaded", "streamed"])
def test_vector_of_another_length_names_its_file_and_row(memory):
    pq.write_table(pa.table({"v": X[:9].tolist()}), "ragged1.parquet")
    pq.write_table(pa.table({"v": [None, [1.0] * 4, [2.0] * 3]}), "ragged2.parquet")
    with pytest.raises(ValueError, match=r"'v' of ragged2\.parquet has a vector of length 3 at row 2"):
        xpmeans.cluster("ragged*", 2, columns="v", working_memory=memory)
    with pytest.raises(ValueError, match="length 5 at row 0; expected length 4"):
        xpmeans.cluster("ragged1.parquet", 2).predict(pa.table({"v": [[1.0] * 5]}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["part1.npy", "part3.npy"], "The shard part3.npy does not exist"),
        (["other*.npy"], "No npy or Parquet file matches other*.npy"),
        (["part1.npy", "narrow.npy"], "narrow.npy has width 3, but"),
        (["part1.npy", "double.npy"], "double.npy has dtype float64, but"),
        (["part1.*"], "part1.parquet has format Parquet, but"),
        (["part1.parquet", "renamed.parquet"], "renamed.parquet has columns ['a', 'b', 'c'], but"),
        (["part1.npy", "text.csv"], "text.csv is neither a Parquet nor an npy file"),
        (["part*.parquet", "-o", "part2.parquet", "--overwrite"], "part2.parquet is the input"),
    ],
)
def test_invalid_shards_are_named(arguments, message, capsys):
    np.save("narrow.npy", X[:, :3])
    np.save("double.npy", X.astype(np.float64))
    np.savetxt("text.csv", X[:5])
    pq.write_table(TABLE.rename_columns(list("abc")), "renamed.parquet")
    assert main(["cluster", *arguments]) != 0
    assert message in capsys.readouterr().err


def test_result_does_not_overwrite_a_shard():
    with pytest.raises(ValueError, match="is the input"):
        xpmeans.cluster("part*.parquet", 2).write("part2.parquet")
