"""Masked, lazy and stored arrays, and the column types of data frames that NumPy cannot convert directly."""

import os
import pickle
import subprocess
import sys

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from xpmeans import BisectingKMeans, KMeans, MiniBatchKMeans, MixedKMeans, distances, metrics
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._validation import dataframes, loading
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.sources import stores

LABELS = np.arange(40) % 2
X = np.random.default_rng(0).integers(5, size=(40, 3)) + 20.0 * LABELS[:, None]
WEIGHTS = np.linspace(1, 2, 40)


def assert_fit_finds_means(rows, weights=None, init=X[:2]):
    model = KMeans(2, init=init).fit(rows, sample_weight=weights)
    expected_weights = np.ones(40) if weights is None else WEIGHTS
    expected_centers = [np.average(X[label::2], 0, expected_weights[label::2]) for label in range(2)]
    assert_allclose(model.cluster_centers_, expected_centers, rtol=1e-6)
    assert_array_equal(np.asarray(model.predict(rows)), LABELS)
    assert model.n_features_in_ == 3
    return model


def mask_entry(values, index):
    masked = np.ma.array(values, copy=True)
    masked[index] = np.ma.masked
    return masked


@pytest.fixture(params=["dask", "netcdf"])
def wrap_masked(request, tmp_path):
    """A function that puts a masked array in a container whose `np.asarray` drops the mask."""
    if request.param == "dask":
        yield lambda values: da.from_array(values, 20)
        return
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "input.nc", "w") as dataset:

        def create_variable(values):
            name = f"variable{len(dataset.variables)}"
            dimensions = [dataset.createDimension(f"{name}_{axis}", size) for axis, size in enumerate(values.shape)]
            variable = dataset.createVariable(name, "f8", dimensions, fill_value=9999.0)
            variable[:] = values
            return variable

        yield create_variable


def test_masked_entry_is_omitted_on_request(wrap_masked):
    masked = mask_entry(X, (27, 1))
    for rows in wrap_masked(masked), list(masked):
        model = KMeans(2, init=X[:2], nan_policy="omit").fit(rows)
        assert_allclose(model.cluster_centers_[1], masked[1::2].mean(axis=0))
        assert_array_equal(np.asarray(model.predict(rows)), LABELS)


def test_masked_entry_raises_for_every_argument(wrap_masked):
    rows = wrap_masked(mask_entry(X, (27, 1)))
    model = KMeans(2, init=X[:2]).fit(X)
    for run_operation in (
        KMeans(2).fit,
        MiniBatchKMeans(2).fit,
        model.score,
        lambda rows: np.asarray(model.predict(rows)),
        lambda rows: metrics.silhouette_score(rows, LABELS),
        lambda rows: distances.pairwise_distances(X, rows),
    ):
        with pytest.raises(ValueError, match="masked entry at row 27, column 1"):
            run_operation(rows)
    for rows in X, da.from_array(X, 20):
        with pytest.raises(ValueError, match="sample_weight has a masked entry at row 27"):
            KMeans(2).fit(rows, sample_weight=wrap_masked(mask_entry(WEIGHTS, 27)))
    with pytest.raises(ValueError, match="init has a masked entry at row 1, column 2"):
        KMeans(2, init=wrap_masked(mask_entry(X[:2], (1, 2)))).fit(X)
    with pytest.raises(ValueError, match="masked entry at row 27"):
        metrics.davies_bouldin_score(X, wrap_masked(mask_entry(LABELS, 27)))


def test_list_of_masked_rows_raises():
    with pytest.raises(ValueError, match="masked entry at row 27, column 1"):
        KMeans(2).fit(list(mask_entry(X, (27, 1))))


def test_empty_mask_is_accepted(wrap_masked):
    rows, weights, init = (wrap_masked(np.ma.array(values, mask=False)) for values in (X, WEIGHTS, X[:2]))
    model = assert_fit_finds_means(rows, weights, init)
    assert_array_equal(pickle.loads(pickle.dumps(model)).init, X[:2])


def test_mixed_kmeans_imputes_masked_entry(wrap_masked):
    masked = mask_entry(X, (27, 1))
    imputed = masked.filled(masked[:, 1].mean())
    centers = MixedKMeans(2, effort="plain", random_state=0).fit(wrap_masked(masked)).cluster_centers_
    assert_allclose(centers, [imputed[label::2].mean(axis=0) for label in range(2)])


@pytest.mark.parametrize("is_chunked", [False, True])
def test_xarray_rows_weights_and_init(is_chunked, monkeypatch):
    xarray = pytest.importorskip("xarray")
    arrays = [xarray.DataArray(values) for values in (X, WEIGHTS, X[:2])]
    if not is_chunked:
        monkeypatch.setattr(loading, "MAX_LOAD_BYTES", 0)  # the limit does not apply to values in memory
    model = assert_fit_finds_means(*(array.chunk(20) if is_chunked else array for array in arrays))
    assert_array_equal(pickle.loads(pickle.dumps(model)).get_params()["init"], X[:2])


def test_large_file_backed_xarray_is_streamed(tmp_path, monkeypatch):
    pytest.importorskip("netCDF4")
    xarray = pytest.importorskip("xarray")
    xarray.DataArray(X, name="x").to_netcdf(tmp_path / "input.nc")
    monkeypatch.setattr(loading, "MAX_LOAD_BYTES", 100)
    monkeypatch.setattr(stores, "TARGET_BLOCK_BYTES", 300)
    with xarray.open_dataset(tmp_path / "input.nc") as dataset:
        assert_fit_finds_means(dataset["x"])
        with pytest.raises(ValueError, match="loaded whole"):
            BisectingKMeans(2).fit(dataset["x"])
        with pytest.raises(ValueError, match="group of arrays"):
            KMeans(2).fit(dataset)


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_large_packed_netcdf_variable_is_streamed(tmp_path, monkeypatch, file_format):
    monkeypatch.setattr(loading, "MAX_LOAD_BYTES", 100)
    monkeypatch.setattr(stores, "TARGET_BLOCK_BYTES", 300)
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "input.nc", "w", format=file_format) as dataset:
        dimensions = [dataset.createDimension(f"axis{axis}", size) for axis, size in enumerate(X.shape)]
        variable = dataset.createVariable("x", "i2", dimensions, fill_value=9999)
        variable.scale_factor = 0.125
        variable[:] = mask_entry(X, (27, 1))
        model = KMeans(2, init=X[:2], nan_policy="omit").fit(variable)
        assert_allclose(model.cluster_centers_, [variable[label::2].mean(axis=0) for label in range(2)])
        assert_array_equal(model.predict(variable), LABELS)
        for run_operation in KMeans(2).fit, KMeans.from_centers(X[:2]).predict:
            with pytest.raises(ValueError, match="masked entry at row 27, column 1"):
                run_operation(variable)
        with pytest.raises(ValueError, match="loaded whole"):
            BisectingKMeans(2).fit(variable)


def test_h5py_astype_view_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "MAX_LOAD_BYTES", 0)
    with h5py.File(tmp_path / "input.h5", "w") as file:
        view = file.create_dataset("x", data=X).astype("f4")
        assert assert_fit_finds_means(view).cluster_centers_.dtype == np.float32
    with pytest.raises(ValueError, match="closed"):
        KMeans(2).fit(view)


def test_zarr_rectilinear_blocks_consist_of_whole_chunks(monkeypatch):
    monkeypatch.setattr(stores, "TARGET_BLOCK_BYTES", 10 * 24)
    monkeypatch.setattr(stores, "MAX_BLOCK_BYTES", 15 * 24)
    with zarr.config.set({"array.rectilinear_chunks": True}):
        rows = zarr.create_array({}, shape=X.shape, dtype="f8", chunks=[[4, 8, 25, 3], [3]])
        rows[:] = X
        assert adapt_matrix(rows, sharded=True).block_sizes == [12, 15, 10, 3]
        assert_array_equal(adapt_matrix(rows), X)
        assert_fit_finds_means(rows)


def test_dask_query_planning_array():
    source = """
import dask.array as da, numpy as np
from xpmeans import KMeans
X = np.arange(40.0).reshape(20, 2)
rows, weights = da.from_array(X, (7, 1)) + 0, da.ones(20, chunks=5)
model = KMeans(2, init=rows[:2]).fit(rows, sample_weight=weights)
expected = KMeans(2, init=X[:2]).fit(X)
np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_)
np.testing.assert_array_equal(model.labels_.compute(), expected.labels_)
np.testing.assert_allclose(model.transform(rows).compute(), expected.transform(X))
"""
    subprocess.run([sys.executable, "-c", source], env=os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}, check=True)


def test_polars_int128():
    frame = pl.DataFrame(X).cast(pl.Int128)
    assert_fit_finds_means(frame)
    assert_fit_finds_means(pl.Series("embedding", X).cast(pl.Array(pl.Int128, 3)))
    assert metrics.adjusted_rand_score(pl.Series(LABELS).cast(pl.Int128), LABELS) == 1
    assert_array_equal(MixedKMeans(2, effort="plain", random_state=0).fit_predict(frame), LABELS)


@pytest.mark.parametrize("fill_value", [0.0, 3.0, np.nan])
def test_large_sparse_frame_stays_sparse_if_fill_value_is_zero(fill_value, monkeypatch):
    monkeypatch.setattr(dataframes, "MAX_DENSIFIED_VALUES", 0)
    matrix = adapt_matrix(pd.DataFrame(X).astype(pd.SparseDtype("f4", fill_value)))
    assert isinstance(matrix, SparseView) == (fill_value == 0)
    assert matrix.dtype == np.float32
    assert_array_equal(matrix[:40, :], X)


def test_sparse_columns_with_different_fill_values():
    dtypes = {0: pd.SparseDtype(int, 0), 1: pd.SparseDtype(float, 3.0), 2: pd.SparseDtype(float)}
    frame = pd.DataFrame(X).astype(dtypes)
    assert_array_equal(adapt_matrix(frame), X)
    assert_array_equal(adapt_matrix(frame[[0]]), X[:, :1])


def test_sparse_indicator_columns():
    frame = pd.get_dummies(pd.DataFrame({"x": X[:, 0], "plan": np.array(["a", "b"])[LABELS]}), sparse=True)
    assert_array_equal(adapt_matrix(frame), np.column_stack([X[:, 0], 1 - LABELS, LABELS]))
    assert MixedKMeans(2, effort="plain").fit(frame).categorical_.tolist() == [False, True, True]
