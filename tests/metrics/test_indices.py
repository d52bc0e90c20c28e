"""The internal validity indices, which use only the data and its labels."""

from functools import partial

import array_api_strict
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csc_array
from sklearn.datasets import make_circles

import oracle
from xpmeans import metrics
from xpmeans._backends.array_api.pairwise import LabeledRows
from xpmeans._backends.cpu.pairwise.distances import CpuPairwiseDistances
from xpmeans.metrics._silhouette import compute_row_silhouettes

INDEX_FUNCTIONS = {
    "silhouette": (
        metrics.silhouette_score,
        lambda X, labels: oracle.compute_silhouettes(oracle.compute_distances(X, X), labels).mean(),
    ),
    "dunn": (metrics.dunn_score, oracle.compute_dunn_index),
    "calinski_harabasz": (metrics.calinski_harabasz_score, oracle.compute_calinski_harabasz),
    "davies_bouldin": (metrics.davies_bouldin_score, oracle.compute_davies_bouldin),
    "davies_bouldin_pairwise": (
        partial(metrics.davies_bouldin_score, spread="pairwise"),
        partial(oracle.compute_davies_bouldin, spread="pairwise"),
    ),
}
parametrize_indices = pytest.mark.parametrize(
    ("compute_score", "compute_expected"), INDEX_FUNCTIONS.values(), ids=INDEX_FUNCTIONS
)


@parametrize_indices
def test_index_matches_brute_force_on_every_backend(xp, compute_score, compute_expected):
    X, labels = oracle.make_blobs([90, 1, 3, 70, 2], 3, separation=2)
    X_device = xp.asarray(X + (1e6 if xp.has_float64 else 0))
    actual = compute_score(X_device, xp.asarray((labels * 7 - 1).astype("i4")), working_memory="400kB")
    assert type(actual) is float
    assert actual == pytest.approx(compute_expected(X_device, labels), rel=1e-8 if xp.has_float64 else 1e-5)


@given(
    sizes=st.lists(st.sampled_from([1, 2, 5, 31, 64, 65, 300]), min_size=1, max_size=6),
    n_features=st.sampled_from([1, 2, 5, 33]),
    kind=st.sampled_from(["noise", "two-regions", "heavy-tails", "duplicates"]),
    separation=st.sampled_from([0.1, 3, 30]),
    block_rows=st.sampled_from([32, 96, 512]),
)
@parametrize_indices
def test_index_matches_brute_force_for_any_cluster_and_block_sizes(
    compute_score, compute_expected, sizes, n_features, kind, separation, block_rows
):
    _, labels = oracle.make_blobs([*sizes, 9], 1)
    X = oracle.make_hard_data(kind, len(labels), n_features) + separation * labels[:, None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuPairwiseDistances, "block_rows", block_rows)
        assert compute_score(X, labels) == pytest.approx(compute_expected(X, labels), rel=1e-8, abs=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_dunn_pruning_is_exact_for_adjacent_clusters(seed):
    X = np.random.default_rng(seed).normal(size=(2500, 2 + seed % 3)).astype("f4" if seed % 2 else "f8")
    labels = oracle.find_nearest_centers(X, X[:3])
    assert metrics.dunn_score(X, labels) == pytest.approx(oracle.compute_dunn_index(X, labels), rel=1e-6)


@pytest.mark.parametrize("separation", [0.5, 30])
def test_dunn_prunes_most_pairs(monkeypatch, separation):
    X, labels = oracle.make_blobs([10_000] * 4, 2, separation=separation)
    pair_counts = []
    original_method = CpuPairwiseDistances.compute_separation_and_diameter

    def record_pair_count(self, first: LabeledRows, second: LabeledRows):
        pair_counts.append(len(first.rows) * len(second.rows))
        return original_method(self, first, second)

    monkeypatch.setattr(CpuPairwiseDistances, original_method.__name__, record_pair_count)
    assert metrics.dunn_score(X, labels) > 0
    assert sum(pair_counts) < 0.05 * len(X) ** 2 / 2


def test_silhouette_samples_preserves_row_order_array_type_and_device(xp):
    X, labels = oracle.make_blobs([40, 1, 30], 4, separation=1)
    X_device = xp.asarray(X.astype("f4"))
    expected = oracle.compute_silhouettes(oracle.compute_distances(X, X), labels)
    values = metrics.silhouette_samples(X_device, labels.astype(str))
    assert (type(values), values.device, values.dtype) == (type(X_device), X_device.device, X_device.dtype)
    assert_allclose(oracle.to_float64(values), expected, atol=1e-5)
    sampled_values = compute_row_silhouettes(X_device, labels, np.arange(0, 71, 5))
    assert_allclose(oracle.to_float64(sampled_values), expected[::5], atol=1e-5)


@parametrize_indices
def test_index_does_not_copy_rows_or_labels_to_host(transfers, compute_score, compute_expected):
    X, labels = oracle.make_blobs([300, 200, 9], 2, separation=3)
    on_device = (array_api_strict.asarray(x, device=array_api_strict.Device("device1")) for x in (X, labels))
    assert compute_score(*on_device, working_memory="4MB") == pytest.approx(compute_expected(X, labels))
    assert max(transfers) < 20


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "cosine"},
        {"metric": "l1", "n_jobs": 1},
        {"metric": "sqeuclidean"},
        {"metric": "chebyshev"},
        {"metric": "minkowski", "p": 3},
        {"metric": "minkowski", "p": 3, "w": [1, 2, 3]},
        {"metric": "correlation"},
        {"metric": "seuclidean"},
        {"metric": "canberra"},
        {"metric": "mahalanobis"},
        {"metric": lambda x, y: abs(x[0] - y[0])},
        {"sample_size": 30, "random_state": 3},
        {"sample_size": 999, "random_state": 3},
    ],
)
def test_silhouette_accepts_sklearn_arguments(options):
    X, labels = oracle.make_blobs([40, 30, 20], 3, separation=2)
    expected = sklearn.metrics.silhouette_score(X, labels, **options)
    actual = metrics.silhouette_score(pd.DataFrame(X), labels, working_memory="99kB", **options)
    assert actual == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:Data was converted to boolean")
@pytest.mark.parametrize("metric", ["haversine", "dice", "jaccard", "russellrao", "hamming"])
def test_silhouette_matches_sklearn_for_external_metrics(metric):
    X, labels = oracle.make_blobs([40, 30, 20], 2 if metric == "haversine" else 20, separation=1)
    X = X.round() / 4
    expected = sklearn.metrics.silhouette_samples(X, labels, metric=metric)
    assert_allclose(metrics.silhouette_samples(X, labels, metric=metric), expected, atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"sample_size": 30, "random_state": 3}])
@pytest.mark.parametrize("missing_value", [np.nan, -1])
def test_nan_euclidean_skips_missing_values(missing_value, options):
    X, labels = oracle.make_blobs([40, 30, 20], 4, separation=2)
    X[:45] += 1e9
    X[::3, 0] = X[::4, 2] = np.nan
    distances = np.sqrt(4 * np.nanmean((X[:, None] - X) ** 2, axis=2))
    expected = sklearn.metrics.silhouette_score(distances, labels, metric="precomputed", **options)
    X[np.isnan(X)] = missing_value
    actual = metrics.silhouette_score(X, labels, metric="nan_euclidean", missing_values=missing_value, **options)
    assert actual == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("options", [{}, {"sample_size": 30, "random_state": 3}])
@pytest.mark.parametrize("convert", [np.asarray, csc_array])
def test_asymmetric_precomputed_matrix_is_read_by_row(convert, options):
    distances = np.random.default_rng(0).random((300, 300)) * (1 - np.eye(300))
    labels = np.arange(300) % 7
    expected = sklearn.metrics.silhouette_score(distances, labels, metric="precomputed", **options)
    actual = metrics.silhouette_score(convert(distances), labels, metric="precomputed", **options)
    assert actual == pytest.approx(expected)


def test_cosine_silhouette_excludes_self_distance_of_zero_rows():
    X, labels = oracle.make_blobs([20, 30], 3, separation=2)
    X[:4] = 0
    expected = oracle.compute_silhouettes(oracle.compute_distances(X, X, "cosine"), labels)
    assert_allclose(metrics.silhouette_samples(X, labels, metric="cosine"), expected, atol=1e-12)


@parametrize_indices
@pytest.mark.parametrize("scale", [1e-250, 1e250])
def test_index_is_scale_invariant(compute_score, compute_expected, scale):
    X, labels = oracle.make_blobs([400, 300, 2], 3, separation=3)
    assert compute_score(X * scale, labels) == pytest.approx(compute_expected(X, labels), rel=1e-9)


@pytest.mark.parametrize("convert", [np.asarray, partial(da.from_array, chunks=(50, -1))])
@pytest.mark.parametrize("name", ["calinski_harabasz", "davies_bouldin", "davies_bouldin_pairwise"])
def test_index_is_accurate_far_from_origin(name, convert):
    compute_score, compute_expected = INDEX_FUNCTIONS[name]
    X, labels = oracle.make_blobs([40, 30, 20, 1, 9], 3, separation=3)
    X += 1e12
    assert compute_score(convert(X), labels) == pytest.approx(compute_expected(X - 1e12, labels), rel=1e-9)


def test_davies_bouldin_is_accurate_for_clusters_near_and_far_from_origin(xp):
    X, labels = oracle.make_blobs([40, 30, 20], 3, separation=3)
    offset = 1e12 if xp.has_float64 else 1e3
    X = (X + offset).astype(xp.float)
    actual = metrics.davies_bouldin_score(xp.asarray(np.r_[X, X - offset]), np.r_[labels, labels + 3])
    expected = oracle.compute_davies_bouldin(X - offset, labels)
    assert actual == pytest.approx(expected, rel=1e-9 if xp.has_float64 else 1e-6)


def test_davies_bouldin_skips_centroids_equal_up_to_rounding():
    X = [[0.1], [0.7], [0.3], [0.5], [5], [6]]
    labels = [0, 0, 1, 1, 2, 2]
    assert metrics.davies_bouldin_score(X, labels) == pytest.approx((0.8 + 0.6 + 0.8) / 5.1 / 3)
    for dtype in "f4", "f8":
        X, labels = make_circles(200, random_state=0)
        assert metrics.davies_bouldin_score(X.astype(dtype), labels) == 0


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_davies_bouldin_compares_distinct_centroids_of_wide_clusters(dtype):
    X = np.array([[-(2**22), 0], [2**22, 0], [-(2**22), 0.25], [2**22, 0.25]], dtype)
    assert metrics.davies_bouldin_score(X, [0, 0, 1, 1]) == pytest.approx(2**25)


def test_cosine_silhouette_of_parallel_rows_is_zero():
    X = np.arange(1, 41)[:, None] * [0.1, 0.7, 0.3]
    assert not metrics.silhouette_samples(X, np.arange(40) % 2, metric="cosine").any()


def test_unknown_keyword_raises_type_error():
    with pytest.raises(TypeError, match="takes no argument 'n_thread'"):
        metrics.silhouette_score(np.eye(4), [0, 0, 1, 1], n_thread=1)


def test_indices_of_zero_diameter_clusters():
    X = np.repeat([[0.1, 7], [0.3, 7]], 3, axis=0)
    labels = [0, 0, 0, 1, 1, 1]
    assert [compute_score(X, labels) for compute_score, _ in INDEX_FUNCTIONS.values()] == [1, np.inf, 1, 0, 0]
    assert [compute_score(np.ones((6, 2)), labels) for compute_score, _ in INDEX_FUNCTIONS.values()] == [0, 0, 1, 0, 0]


@parametrize_indices
def test_index_is_bitwise_identical_for_any_threads_and_working_memory(compute_score, compute_expected):
    X, labels = oracle.make_blobs([3000, 2000, *[7] * 300], 40, separation=0.1)
    settings = [(1, None), (3, "40MB"), (2, "1MB")]
    scores = {compute_score(X, labels, n_threads=n_threads, working_memory=memory) for n_threads, memory in settings}
    assert len(scores) == 1


@pytest.mark.parametrize("n_clusters", [3, 2000])
@parametrize_indices
def test_peak_memory_is_working_memory_plus_linear_overhead(compute_score, compute_expected, n_clusters):
    X = np.random.default_rng(0).random((20_000, 16), "f4")
    working_memory = 2**23
    labels = np.arange(len(X)) % n_clusters
    peak_memory = oracle.measure_peak_bytes(lambda: compute_score(X, labels, working_memory=working_memory))
    assert peak_memory < working_memory + 100 * len(X)


@parametrize_indices
@pytest.mark.parametrize(
    ("X", "labels", "message"),
    [
        (np.eye(4), [0, 1, 1], "labels has length 3, but X has 4 rows"),
        (np.eye(4), ["a"] * 4, "Number of labels is 1.*only one cluster"),
        (np.eye(4), range(4), "Number of labels is 4.*only singleton clusters"),
        (np.eye(4), [0, 1, np.nan, 1], "labels contains NaN at row 2"),
        (np.diag([0, 1, np.nan, 1]), [0, 0, 1, 1], "X has NaN at row 2, column 2"),
        (np.arange(4), [0, 0, 1, 1], "X must be a 2D array"),
    ],
)
def test_invalid_input_raises_value_error(compute_score, compute_expected, X, labels, message):
    with pytest.raises(ValueError, match=message):
        compute_score(X, labels)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.eye(4), {"metric": "minkowski", "p": 0.9}, "p must be a number of at least 1"),
        (np.eye(4), {"metric": "euclidian"}, "euclidian"),
        (np.eye(4), {"sample_size": 0}, "sample_size must be"),
        (np.diag([0, 1, 1, np.nan]), {"sample_size": 3}, "NaN at row 3, column 3"),
        (np.diag([0, 1, 1, 1]), {"metric": "correlation"}, "returned nan for rows 0 and 1"),
        (np.eye(4), {"metric": "haversine"}, "a latitude and a longitude, but X has 4 features"),
        (np.diag([0, 1, 1, np.inf]), {"metric": "nan_euclidean"}, "infinity at row 3, column 3"),
        (np.eye(4), {"metric": "precomputed"}, "non-zero elements on the diagonal"),
        (np.eye(4) - 1, {"metric": "precomputed"}, "Negative values"),
        (np.zeros((4, 3)), {"metric": "precomputed"}, "must be square"),
    ],
)
def test_invalid_silhouette_arguments_raise_value_error(X, options, message):
    with pytest.raises(ValueError, match=message):
        metrics.silhouette_score(X, [0, 0, 1, 1], **options)


def test_indices_do_not_import_sklearn():
    program = """
        import sys, xpmeans
        xpmeans.metrics.rand_score([0], [0]), xpmeans.distances.pairwise_distances([[0.0]])
        print("sklearn" in sys.modules)
    """
    assert oracle.run_python(program).strip() == "False"
