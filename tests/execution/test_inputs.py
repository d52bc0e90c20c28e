"""All input types give the same result, and invalid input raises an error that names the cause."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oracle
from xpmeans import KMeans, MixedKMeans, distances, kmeans_plusplus, metrics
from xpmeans._utils.array_api import to_numpy
from xpmeans._validation.parameters import check_resources

INTEGERS = np.random.default_rng(0).integers(120, size=(301, 21))
X = oracle.make_hard_data("noise", 40, 3)


def assert_matches_float64_fit(X_input, values, result_dtype, **options):
    """Assert that a fit on `X_input` matches the reference on the float64 `values`, and does not modify `X_input`."""
    original = np.array(X_input, copy=True)
    model = KMeans(9, init=values[:9], tol=0, algorithm="elkan", **options).fit(X_input)
    centers, labels, _ = oracle.run_lloyd(values, values[:9])
    assert model.cluster_centers_.dtype == result_dtype
    assert_allclose(model.cluster_centers_, centers, rtol=1e-6)
    assert_array_equal(model.predict(X_input), model.labels_)
    oracle.assert_exact_model(model, values)
    assert result_dtype == np.float32 or (model.labels_ == labels).all()
    assert_array_equal(np.array(X_input), original)


@pytest.mark.parametrize("xp", ["kernels", "numpy"], indirect=True)
@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">i2", "i8", "u8", "f2", ">f2", ">f4", ">f8", "g", "O"])
def test_numeric_dtypes_match_float64(xp, dtype):
    kind = np.dtype(dtype).kind
    # The floats are subnormal in float16.
    values = {"b": INTEGERS > 60, "u": INTEGERS + 130, "f": (INTEGERS - 60) * 2.0**-17}.get(kind, INTEGERS - 60)
    returns_float32 = kind == "f" and np.dtype(dtype).itemsize <= 4
    assert_matches_float64_fit(
        values.astype(dtype), oracle.to_float64(values), np.float32 if returns_float32 else np.float64
    )


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "unaligned": lambda X: np.frombuffer(b"-" + X.tobytes(), X.dtype, offset=1).reshape(X.shape),
    "unmasked": np.ma.masked_invalid,
    "list": lambda X: X.tolist(),
    "pandas": pd.DataFrame,
    "nullable": lambda X: pd.DataFrame(X).astype({0: "Int64", 1: "Float32", 2: "uint8"}),
    "sparse columns": lambda X: pd.DataFrame(X).astype({1: pd.SparseDtype(float, 7.0)}),
    "polars array series": lambda X: pl.Series("embedding", X),
    "polars": lambda X: pl.DataFrame(X).cast({"column_0": pl.Int16}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("working_memory", [None, 1000])
def test_layouts_and_containers_match_float64(layout, working_memory):
    values = oracle.to_float64(INTEGERS)
    assert_matches_float64_fit(LAYOUTS[layout](values), values, np.float64, working_memory=working_memory, copy_x=False)


def test_refit_on_an_array_replaces_feature_names_and_count():
    model = KMeans(2).fit(pd.DataFrame(X, columns=list("abc"))).fit(X[:, :2].copy())
    assert (hasattr(model, "feature_names_in_"), model.n_features_in_) == (False, 2)


def test_dataframes_preserve_names_index_and_float32():
    frame = pd.DataFrame(X.astype(np.float32), columns=list("abc"), index=range(40, 0, -1))
    model = KMeans(2, random_state=0).set_output(transform="pandas")
    transformed = model.fit_transform(frame)
    assert (list(transformed.columns), list(model.feature_names_in_)) == (["kmeans0", "kmeans1"], list("abc"))
    assert transformed.index.equals(frame.index)
    for float32_frame in frame, frame.astype("Float32"), pl.DataFrame(frame.to_numpy()):
        assert KMeans(2).fit(float32_frame).cluster_centers_.dtype == np.float32
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[list("cba")])


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
def test_error_locates_first_non_finite_value(xp, value, cause):
    rows = np.zeros((5000, 60), np.float32)
    rows[4321, 17] = rows[4321, 50] = rows[4999, 0] = value
    with pytest.raises(ValueError, match=f"X has {cause} at row 4321, column 17"):
        KMeans(2).fit(xp.asarray(rows))


def make_corrupted_matrix(value, dtype=np.float64):
    """Return a copy of `X` with `value` at row 7, column 2."""
    rows = X.astype(dtype)
    rows[7, 2] = value
    return rows


INVALID_INPUTS = {
    "NaN at row 7, column 2": [
        make_corrupted_matrix(np.nan, "f2"),
        make_corrupted_matrix(None, object),
        make_corrupted_matrix(pd.NA, object),
        pd.DataFrame(make_corrupted_matrix(np.nan)).convert_dtypes(),
        pd.DataFrame(make_corrupted_matrix(np.nan)).astype(pd.SparseDtype()),
    ],
    "infinity at row 7, column 2": [make_corrupted_matrix(-np.inf, "f2"), make_corrupted_matrix(np.inf, ">f2")],
    "masked entry at row 7, column 2": [np.ma.masked_invalid(make_corrupted_matrix(np.nan))],
    "too wide a range.*2e\\+308": [make_corrupted_matrix(np.finfo(float).max)],
    "Reshape your data": [X[:, 0], 3.0],
    "2D array": [X[:, :, None]],
    "0 sample": [X[:0], pd.DataFrame(X[:0])],
    "0 feature": [X[:, :0], pd.DataFrame(X[:, :0])],
    "n_samples=2 should be >= n_clusters=3": [X[:2]],
    "Complex": [X + 1j],
    "rectangular array of numbers": [
        [[1, 2], [3], [4, 5]],
        make_corrupted_matrix("n/a", object),
        make_corrupted_matrix(10**400, object),
    ],
    "must hold numbers": [INTEGERS.astype("M8[s]"), INTEGERS.astype("m8[s]"), pd.DataFrame(X).to_records()],
    "Column 'town'": [
        pd.DataFrame({"x": X[:, 0], "town": "Oslo"}),
        pl.DataFrame({"x": X[:, 0], "town": ["Oslo"] * 40}),
        pl.DataFrame({"x": X[:, 0], "town": [{"north": 60, "east": 11}] * 40}),
    ],
    "Column 'day'": [
        pd.DataFrame({"day": pd.date_range("2020-01-01", periods=9)}),
        pd.DataFrame({"day": pd.arrays.SparseArray(np.arange(9).astype("M8[ns]"))}),
    ],
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_error_names_cause(message):
    for rows in INVALID_INPUTS[message]:
        with pytest.raises(ValueError, match=message):
            KMeans(3).fit(rows)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(39), r"shape \(39,\)"),
        (np.ones((40, 1)), r"shape \(40, 1\)"),
        (np.r_[np.ones(39), -1], "-1.0 at row 39"),
        (np.r_[1, np.nan, np.ones(38)], "NaN at row 1"),
        (np.zeros(40), "zero for every row"),
    ],
)
def test_invalid_weights_error_names_cause(xp, weights, message):
    with pytest.raises(ValueError, match=f"sample_weight.*{message}"):
        KMeans(3).fit(xp.asarray(X), sample_weight=xp.asarray(weights))


def test_error_locates_missing_pandas_weight():
    with pytest.raises(ValueError, match="sample_weight has NaN at row 1"):
        KMeans(3).fit(X, sample_weight=pd.array([1.5, None] * 20))


@pytest.mark.parametrize("weight", [2, True, 1e300, 1e-310])
def test_uniform_weights_scale_only_the_inertia(weight):
    unweighted, weighted = (KMeans(3, random_state=0).fit(X, sample_weight=w) for w in (None, weight))
    assert_array_equal(to_numpy(weighted.labels_), unweighted.labels_)
    assert_allclose(weighted.inertia_, unweighted.inertia_ * weight, rtol=1e-9)


INVALID_PARAMETERS = {
    "n_clusters": [0, 2.0, "3", True],
    "init": ["kmeans++", X[:2], X[:3, :2], make_corrupted_matrix(np.nan)[5:8], lambda X, k, random_state: X[:1], None],
    "n_init": [0, "many"],
    "max_iter": [0, None],
    "tol": [-1, np.nan, "small"],
    "random_state": ["seed", -1],
    "algorithm": ["full"],
    "effort": ["best", None],
    "device": ["gpu", "cuda:", 0],
    "working_memory": [0, -5, "lots", "1.2.3GB", np.nan],
    "n_threads": [0, 1.5],
}


@pytest.mark.parametrize("name", INVALID_PARAMETERS)
def test_invalid_parameter_error_names_parameter(name):
    for value in INVALID_PARAMETERS[name]:
        with pytest.raises(ValueError, match=name):
            KMeans(**{"n_clusters": 3, name: value}).fit(X)


def test_kmeans_plusplus_validates_its_parameters():
    for options in {"n_local_trials": 0}, {"x_squared_norms": np.ones(3)}:
        with pytest.raises(ValueError, match=next(iter(options))):
            kmeans_plusplus(X, 3, **options)


def test_failed_fit_leaves_model_unchanged():
    model = KMeans(3, random_state=0).fit(X)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(make_corrupted_matrix(np.nan)[:, 1:])
    assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize(
    ("size", "n_bytes"),
    [("256MB", 256 * 10**6), (" 1.5 GiB", 3 * 2**29), ("64k", 64_000), ("99", 99), (2e6, 2_000_000)],
)
def test_working_memory_is_parsed(size, n_bytes):
    assert check_resources(None, size, None).working_memory == n_bytes


@pytest.mark.parametrize("function", [KMeans(2).fit, MixedKMeans(2).fit, distances.pairwise_distances])
def test_lazy_frame_error_suggests_collect(function):
    with pytest.raises(ValueError, match=r"X is a lazy frame; pass X\.collect"):
        function(pl.LazyFrame({"x": [1.0, 2.0, 3.0]}))


@pytest.mark.parametrize(
    "function", [KMeans(2, metric="manhattan").fit, MixedKMeans(2).fit, distances.pairwise_distances]
)
@pytest.mark.parametrize("convert", [lambda X: X, lambda X: X[X[:, 0] >= 0], dd.from_dask_array])
def test_dask_input_is_loaded_only_below_size_limit(monkeypatch, function, convert):
    X = convert(da.from_array(np.arange(40.0).reshape(20, 2), (7, 2)))
    function(X)
    monkeypatch.setattr("xpmeans._validation.loading.MAX_LOAD_BYTES", 319)
    with pytest.raises(ValueError, match=r"loaded whole.*X\.compute"):
        function(X)


def test_torch_bfloat16_is_accepted_as_input_and_labels():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    rows = torch.tensor([[0], [2], [10], [12]]).bfloat16()
    labels = torch.tensor([0, 0, 1, 1]).bfloat16()
    assert metrics.calinski_harabasz_score(rows, labels) == pytest.approx(50)
    assert MixedKMeans(2).fit(rows).cluster_centers_.tolist() == [[1], [11]]


@pytest.mark.parametrize("estimator_class", [KMeans, MixedKMeans])
def test_column_names_do_not_affect_input_detection(estimator_class):
    names = ["nnz", "require_group", "_meta_nonempty", "chunks", "nbytes", "tocsr"]
    model = estimator_class(2, random_state=0).fit(frame := pd.DataFrame(INTEGERS[:20, :6], columns=names))
    assert_array_equal(model.predict(frame), KMeans(2, random_state=0).fit_predict(INTEGERS[:20, :6]))


@pytest.mark.parametrize("estimator_class", [KMeans, MixedKMeans])
@pytest.mark.parametrize("frame", [pd.DataFrame(X, columns=list("abc")), pl.DataFrame(X)])
def test_feature_mismatch_warns_or_raises(estimator_class, frame):
    model_with_names = estimator_class(2).fit(frame)
    model_without_names = estimator_class(2).fit(X)
    for rows in X, X.tolist(), pd.DataFrame(X):
        with pytest.warns(UserWarning, match="does not have valid feature names"):
            assert_array_equal(model_with_names.predict(rows), model_with_names.labels_)
    with pytest.warns(UserWarning, match="fitted without feature names"):
        model_without_names.predict(frame)
    with pytest.raises(ValueError, match="same order"):
        model_with_names.predict(frame[list(frame.columns)[::-1]])
    with pytest.raises(ValueError, match="X has 2 features"):
        model_without_names.predict(pd.DataFrame(X[:, :2]))


def test_ml_dtypes_bfloat16_numpy_array_is_accepted():
    ml_dtypes = pytest.importorskip("ml_dtypes", reason="JAX is not installed")
    centers = KMeans(2).fit(np.array([[0], [2], [10], [12]], ml_dtypes.bfloat16)).cluster_centers_
    assert (centers.dtype, centers.tolist()) == (np.float32, [[1], [11]])
