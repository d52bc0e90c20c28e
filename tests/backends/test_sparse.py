"""SciPy sparse input on the CPU kernels, compared with dense input and with brute force."""

import numpy as np
import pytest
import sklearn.cluster
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import oracle
from xpmeans import BisectingKMeans, KMeans, MiniBatchKMeans, choose_k, distances, kmeans_plusplus, metrics, plot
from xpmeans._backends import dispatch
from xpmeans._backends.types import Assignment
from xpmeans._execution.runner import run_task
from xpmeans._validation.arrays import check_matrix
from xpmeans._validation.parameters import Resources


@pytest.fixture(autouse=True)
def disable_densification(monkeypatch):
    """Run the sparse kernels even on input that is small enough to be converted to a dense array."""
    monkeypatch.setattr(dispatch, "MAX_DENSIFIED_VALUES", 0)


def generate_documents(n_samples, n_topics):
    """Return word counts and topics. Each document has six of its topic's ten words, and six of 8,800 others."""
    rng = np.random.default_rng(0)
    topics = np.arange(n_samples) % n_topics
    words = topics[:, None] * 10 + rng.integers(10, size=(n_samples, 6)), rng.integers(200, 9000, (n_samples, 6))
    indptr = np.arange(0, 12 * n_samples + 1, 12, "i4")
    return sparse.csr_array(
        (np.ones(indptr[-1]), np.hstack(words, dtype="i4").ravel(), indptr), (n_samples, 9000)
    ), topics


def generate_sparsified_data(kind, n_samples, n_features, density=0.2):
    """Return a dense array of test data in which only a fraction `density` of the values is kept."""
    X = oracle.make_hard_data(kind, n_samples, n_features)
    return X * (np.random.default_rng(1).random(X.shape) < density)


def test_fit_accepts_strided_data_array():
    X = sparse.csr_array(generate_sparsified_data("noise", 300, 500, 0.04))
    strided = sparse.csr_array((np.stack([X.data, X.data + 50], axis=1)[:, 0], X.indices, X.indptr), X.shape)
    oracle.assert_exact_model(KMeans(5, random_state=0).fit(strided), X.toarray())


@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize("timestamp", [1.7e15, 1.7e18])
def test_large_constant_column_does_not_degrade_inertia(estimator, timestamp):
    X = generate_sparsified_data("noise", 600, 200, 0.05)
    X[:, 3] = 0
    baseline = estimator(5, random_state=0).fit(sparse.csr_array(X))
    X[:, 3] = timestamp
    model = estimator(5, random_state=0).fit(sparse.csr_array(X))
    oracle.assert_exact_model(model, X)
    assert model.inertia_ < 1.02 * baseline.inertia_


@pytest.mark.parametrize("algorithm", oracle.ALGORITHMS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_lloyd_iterations_match_dense_input(algorithm, metric):
    X = generate_sparsified_data("noise", 500, 40)
    weights = np.arange(500) % 4
    X[::9] = 0
    options = {
        "init": oracle.compute_cluster_means(X, np.arange(500) % 20),
        "algorithm": algorithm,
        "metric": metric,
        "tol": 0,
    }
    sparse_model, dense_model = (
        KMeans(20, **options).fit(rows, sample_weight=weights) for rows in (sparse.csr_array(X), X)
    )
    assert_array_equal(sparse_model.labels_, dense_model.labels_)
    assert_allclose(sparse_model.cluster_centers_, dense_model.cluster_centers_, atol=1e-12)
    assert_allclose(sparse_model.history_["inertia"], dense_model.history_["inertia"])
    assert_allclose(sparse_model.transform(sparse.csc_matrix(X)), dense_model.transform(X), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("kind", oracle.HARD_DATA_GENERATORS)
@pytest.mark.parametrize("effort", ["fast", "plain", "refined"])
def test_every_effort_is_exact_with_a_large_column_offset(effort, kind):
    X = generate_sparsified_data(kind, 900, 30)
    X[:, 3] += 1e9
    rows = sparse.csr_array(X)
    models = [KMeans(7, effort=effort, random_state=0, n_threads=n, working_memory=n**20).fit(rows) for n in (1, 3)]
    assert oracle.compute_fingerprint(models[0]) == oracle.compute_fingerprint(models[1])
    oracle.assert_exact_model(models[0], X)
    assert models[0].score(rows) == pytest.approx(-models[0].inertia_)


@pytest.mark.parametrize("n_features", [30, 20_000])
def test_history_is_accurate_with_a_large_column_offset(n_features):
    X = generate_sparsified_data("duplicates", 900, 30)
    X[:, 3] += 1e9
    rows = sparse.csr_array(X)
    rows.resize(900, n_features)
    model = KMeans(7, effort="plain", tol=0, random_state=0).fit(rows)
    assert model.converged_
    assert model.history_["inertia"][-1] == pytest.approx(model.inertia_)


@pytest.mark.parametrize(
    "convert",
    [lambda X: sparse.coo_array(X.astype("g")), sparse.lil_matrix, lambda X: sparse.csr_array(X.astype("u1"))],
)
def test_fit_accepts_other_sparse_formats_and_dtypes(convert):
    X = generate_sparsified_data("ties", 200, 9)
    oracle.assert_exact_model(KMeans(4, random_state=0).fit(convert(X)), X)


def test_duplicate_entries_are_summed_without_modifying_the_input():
    rng = np.random.default_rng(0)
    values = rng.random(600)
    columns = rng.integers(5, size=600)
    rows = sparse.csr_array((values.copy(), columns.copy(), np.arange(0, 601, 6)), (100, 5))
    oracle.assert_exact_model(KMeans(3, random_state=0).fit(rows), rows.toarray())
    assert_array_equal([rows.data, rows.indices], [values, columns])


def test_identical_rows_equal_their_center_with_zero_inertia():
    X = np.tile(generate_sparsified_data("noise", 3, 50), (30, 1))
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)"):
        model = KMeans(4, random_state=0).fit(sparse.csr_array(X))
    assert model.inertia_ == 0
    assert_array_equal(model.cluster_centers_[model.labels_], X)


@pytest.mark.parametrize("kind", oracle.HARD_DATA_GENERATORS)
@pytest.mark.parametrize(("n_features", "n_clusters"), [(5, 1), (12, 19), (300, 150)])
def test_labels_and_bounds_match_brute_force(kind, n_features, n_clusters):
    X = generate_sparsified_data(kind, 400, n_features, 0.3)
    centers = X[:n_clusters] * np.where(np.arange(n_clusters) % 3, 1, 0.5)[:, None]
    expected_sq_distances = oracle.compute_sq_distances(X, centers)

    def check_assignment(dataset):
        backend = dataset.build_backend()
        state = Assignment(np.empty(400, "i4"), np.empty(400, "f4"), np.empty((1, 400), "f4"))
        backend.assign_labels(backend.all_rows, backend.pack_centers(dataset.scale_centers(centers)), state)
        assert_array_equal(state.labels, expected_sq_distances.argmin(axis=1))
        sorted_distances = np.sqrt(np.sort(expected_sq_distances, axis=1)) * (
            backend.scaling.scale * backend.scaling.bound_scale
        )
        assert (state.upper_bounds >= sorted_distances[:, 0]).all()
        assert (sorted_distances[:, 1:] >= state.lower_bounds.T).all()

    run_task(
        check_assignment, check_matrix(sparse.csr_array(X), sparse=True), None, n_clusters, Resources(None, None, None)
    )


@pytest.mark.parametrize(
    "model",
    [KMeans(20), KMeans(20, metric="cosine"), KMeans(20, init="random", n_init=2), MiniBatchKMeans(20, batch_size=600)],
    ids=repr,
)
def test_local_search_recovers_every_topic(model):
    rows, topics = generate_documents(3000, 20)
    assert metrics.adjusted_rand_score(topics, model.set_params(random_state=0).fit_predict(rows)) > 0.99


def test_local_search_recovers_highly_imbalanced_clusters():
    rng = np.random.default_rng(0)
    true_labels = np.r_[np.arange(40), (40 * rng.random(2000) ** 4).astype(int)]
    rows = sparse.csr_array(10 * np.eye(40).repeat(10, axis=1))[true_labels]
    rows.data += rng.normal(0, 0.3, rows.nnz)
    assert metrics.adjusted_rand_score(true_labels, KMeans(40, random_state=0).fit_predict(rows)) == 1


def test_bisecting_inertia_matches_scikit_learn():
    rows, _ = generate_documents(3000, 8)
    rows.sum_duplicates()  # scikit-learn does not sum duplicate entries itself
    model, baseline = (
        estimator(8, random_state=0).fit(rows) for estimator in (BisectingKMeans, sklearn.cluster.BisectingKMeans)
    )
    assert model.inertia_ <= 1.002 * baseline.inertia_


@pytest.mark.parametrize("kind", [*oracle.HARD_DATA_GENERATORS, "offset-column"])
@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans, BisectingKMeans])
def test_high_dimensional_weighted_fit_is_exact_for_any_thread_count_and_memory(estimator, kind):
    X = generate_sparsified_data(kind if kind in oracle.HARD_DATA_GENERATORS else "noise", 700, 300, 0.03)
    weights = np.arange(700) % 4 * 0.7
    X[:, 3] += 1e9 * (kind == "offset-column")
    rows = sparse.csr_array(X)
    model, threaded_model = (
        estimator(6, random_state=0, n_threads=n, working_memory=n**20).fit(rows, sample_weight=weights) for n in (1, 3)
    )
    assert_array_equal(model.cluster_centers_, threaded_model.cluster_centers_)
    assert_array_equal(model.predict(X), model.labels_)
    assert model.inertia_ == pytest.approx(oracle.compute_inertia(X, model.cluster_centers_, model.labels_, weights))
    assert np.bincount(model.labels_, weights, 6).all()
    if estimator is not BisectingKMeans:
        assert_array_equal(model.labels_, oracle.find_nearest_centers(X, model.cluster_centers_))


@pytest.mark.parametrize("kind", ["noise", "far", "heavy-tails"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_minibatch_updates_match_dense_input(kind):
    X = generate_sparsified_data(kind, 600, 200, 0.05)
    X[:, 0] += 1e3
    options = {
        "init": oracle.compute_cluster_means(X, np.arange(600) % 5),
        "random_state": 0,
        "reassignment_ratio": 0.3,
    }
    # Enough steps for the lazy scale factors of the centers to fall below 1/1000.
    options |= {"batch_size": 4, "max_iter": 8, "max_no_improvement": None}
    sparse_model, dense_model = (
        MiniBatchKMeans(5, **options).fit(rows).partial_fit(rows[:9]) for rows in (sparse.csr_array(X), X)
    )
    assert_allclose(sparse_model.cluster_centers_, dense_model.cluster_centers_, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_low_dimensional_rows_and_their_samples_are_exact_when_densified(monkeypatch, metric):
    monkeypatch.setattr(dispatch, "MAX_DENSIFIED_VALUES", 2**15)
    for n_samples in 40, 900, 30_000:
        rows = sparse.csr_array(X := generate_sparsified_data("noise", n_samples, 4, 0.7) + np.eye(1, 4))
        model = KMeans(3, metric=metric, random_state=0).fit(rows)
        expected_distances = oracle.compute_distances(X, model.cluster_centers_, metric)
        assert_array_equal([model.labels_, model.predict(rows)], [expected_distances.argmin(axis=1)] * 2)
        assert_allclose(model.transform(rows), expected_distances, atol=1e-12)
        for operands in (rows, rows[:5]), (X, rows[:5]), (rows[:5], rows):
            expected = oracle.compute_distances(*(sparse.csr_array(operand).toarray() for operand in operands), metric)
            assert_allclose(distances.pairwise_distances(*operands, metric), expected, atol=1e-12)
    oracle.assert_exact_model(MiniBatchKMeans(3, random_state=0).fit(rows), X)


@pytest.mark.parametrize(
    "operation",
    [
        lambda X, labels: KMeans(3, metric="cosine", random_state=0).fit_transform(X),
        lambda X, labels: MiniBatchKMeans(3, max_iter=2, random_state=0).fit(X),
        lambda X, labels: BisectingKMeans(3, random_state=0).fit(X).predict(X),
        lambda X, labels: kmeans_plusplus(X, 3, random_state=0),
        metrics.silhouette_score,
        metrics.davies_bouldin_score,
    ],
)
def test_high_dimensional_rows_are_never_densified(operation):
    rows = sparse.random_array((2000, 50_000), density=1e-4, format="csr", rng=0)  # 800 MB if dense
    assert oracle.measure_peak_bytes(lambda: operation(rows, np.arange(2000) % 3)) < 60e6


def test_validity_indices_and_choose_k_match_dense_input():
    X = generate_sparsified_data("duplicates", 700, 12, 0.3)
    labels = np.arange(700) % 3
    X[:, :3] += 9 * np.eye(3)[labels]
    rows = sparse.csr_array(X)
    for name in "silhouette_score", "dunn_score", "davies_bouldin_score", "calinski_harabasz_score":
        assert getattr(metrics, name)(rows, labels) == pytest.approx(getattr(metrics, name)(X, labels))
    options = {"metric": "cosine", "sample_size": 99, "random_state": 0}
    assert metrics.silhouette_score(rows, labels, **options) == pytest.approx(
        metrics.silhouette_score(X, labels, **options)
    )
    assert choose_k(rows, range(1, 6), random_state=0).best_k == 3


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "chebyshev", "minkowski"])
def test_pairwise_distances_accept_either_operand_sparse(metric):
    X = generate_sparsified_data("far", 50, 9)
    X[5] = 0
    X[6] = X[7] * (1 + 1e-9)
    for operands in (sparse.csr_array(X), X[:9]), (X, sparse.csr_array(X[:9])), map(sparse.csr_matrix, (X, X[:9])):
        actual = distances.pairwise_distances(*operands, metric, p=3)
        assert_allclose(actual, oracle.compute_distances(X, X[:9], metric, 3), atol=1e-15)


@pytest.mark.parametrize("columns", [None, (4, 1)])
def test_scatter_plot_matches_dense_input(columns):
    X = generate_sparsified_data("noise", 60, 6, 0.6)
    labels = np.arange(60) % 2
    axes = (plot.scatter(rows, labels, columns=columns, ax=Figure().subplots()) for rows in (sparse.csr_array(X), X))
    assert plot.silhouette(sparse.csr_array(X), labels, ax=Figure().subplots()).texts
    assert_allclose(*(ax.collections[0].get_offsets() for ax in axes))


def test_sparse_fit_on_a_gpu_is_exact(simulated_gpu):
    X = generate_sparsified_data("noise", 150, 9)
    model = KMeans(4, device="cuda", effort="plain", random_state=0).fit(sparse.csr_array(X))
    assert model.device_ == "cuda:0"
    oracle.assert_exact_model(model, X)


def test_nan_error_names_row_and_column():
    X = np.eye(4)[::-1].copy()
    X[0] = 0
    X[2, 1] = np.nan
    with pytest.raises(ValueError, match="X has NaN at row 2, column 1"):
        KMeans(2).fit(sparse.csc_array(X))
