"""The hierarchical start, and iterations within neighborhoods of centers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import oracle
from xpmeans import KMeans
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.hierarchical import allocate_centers
from xpmeans._kmeans.local_search import neighborhoods, split_merge
from xpmeans._utils.array_api import to_numpy
from xpmeans._validation.parameters import Resources


@pytest.fixture
def assigned_row_counts(monkeypatch):
    """Scale the thresholds down to 16 clusters, and record the number of rows of each neighborhood pass."""
    for name, value in {
        "MIN_CLUSTERS": 16,
        "MIN_GROUP_COUNT": 2,
        "MIN_CENTERS_PER_GROUP": 4,
        "TILE_CENTERS": 1,
    }.items():
        monkeypatch.setattr(neighborhoods, name, value)
    monkeypatch.setattr(neighborhoods, "_choose_neighborhood_size", lambda _: 4)
    monkeypatch.setattr(neighborhoods, "_count_affordable_groups", lambda *_: 1000)
    monkeypatch.setattr(split_merge, "MIN_CLUSTERS_FOR_PARTIAL_SPLITS", 16)
    monkeypatch.setattr(neighborhoods, "MIN_SIZE_RATIO", 4)
    counts = []
    assign = neighborhoods.NeighborhoodAssigner.assign

    def record_pass(assigner, centers):
        labels = assign(assigner, centers)
        counts.append(labels.shape[0])
        return labels

    monkeypatch.setattr(neighborhoods.NeighborhoodAssigner, "assign", record_pass)
    return counts


@given(
    st.lists(st.tuples(st.sampled_from([0, 1e-200, 1, 7, 1e250]), st.integers(0, 50)), max_size=20), st.integers(0, 300)
)
def test_allocation_sums_to_n_clusters_within_the_sizes(clusters, n_extra):
    costs, sizes = map(np.array, zip((1.0, 1), *clusters, strict=True))
    n_clusters = len(sizes) + n_extra
    counts = allocate_centers(costs * (sizes > 0), sizes, n_clusters)
    assert counts.sum() == n_clusters
    assert_array_equal(counts > 0, sizes > 0)
    assert (counts <= sizes).all() or sizes.sum() < n_clusters


def test_neighborhood_pass_never_raises_a_cost(assigned_row_counts):
    X = oracle.make_hard_data("noise", 3000, 3)
    centers = X[:64]
    initial_labels = oracle.find_nearest_centers(X, centers + np.random.default_rng(0).normal(0, 0.3, centers.shape))

    def assign_twice(dataset):
        backend = dataset.build_backend()
        scaled = dataset.scale_centers(centers)
        assigner = neighborhoods.NeighborhoodAssigner(
            dataset, backend, scaled, initial_labels, np.random.default_rng(0)
        )
        return [initial_labels, assigner.assign(scaled), assigner.assign(scaled)]

    sq_dist = oracle.compute_sq_distances(X, centers)
    costs = [
        sq_dist[np.arange(len(X)), labels]
        for labels in run_task(assign_twice, X, None, 64, Resources(None, None, None))
    ]
    assert (np.diff(costs, axis=0) <= 0).all()
    excess = np.sum(costs, axis=1) - sq_dist.min(axis=1).sum()
    assert 0 < excess[2] < excess[0] / 2  # positive, because no row meets every center


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_hierarchical_fit_on_every_backend(xp, assigned_row_counts, metric):
    if xp.name in ("small", "strict-device1", "interpreted") and (metric == "cosine" or xp.name != "interpreted"):
        pytest.skip("other parameters cover the same code")
    rng = np.random.default_rng(0)
    groups = np.arange(160) % 16
    X = (10 * rng.normal(size=(16, 24))[groups] + rng.normal(size=(160, 24))).astype(np.float32)
    weights = rng.choice([0, 1, 3], len(X)) if metric == "cosine" else None
    options = {"effort": "fast", "metric": metric, "max_iter": 2, "random_state": 0}
    labels = to_numpy(KMeans(16, **options).fit(xp.asarray(X), sample_weight=weights).labels_)
    assert assigned_row_counts
    assert len(set(zip(labels, groups, strict=True))) == len(set(labels)) == 16


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("effort", ["fast", "refined"])
@pytest.mark.parametrize("kind", sorted(oracle.HARD_DATA_GENERATORS))
@pytest.mark.parametrize("n_features", [2, 30])
def test_hard_data_gets_exact_labels_and_no_empty_cluster(assigned_row_counts, effort, kind, n_features):
    X = oracle.make_hard_data(kind, 9000 if effort == "refined" else 900, n_features)
    weights = np.arange(len(X)) % 3
    model = KMeans(40, effort=effort, max_iter=3, random_state=0).fit(X, sample_weight=weights)
    assert assigned_row_counts
    oracle.assert_exact_model(model, X, weights)
    assert len(set(model.labels_[weights > 0])) == min(40, len(np.unique(X[weights > 0], axis=0)))


def make_separated_groups(n_groups, n_features):
    """Return 20 rows for each group, and the inertia of the true partition."""
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.arange(20 * n_groups) % n_groups)
    X = (6 * rng.normal(size=(n_groups, n_features))[groups] + rng.normal(size=(len(groups), n_features))).astype("f4")
    return X, oracle.compute_inertia(X, oracle.compute_cluster_means(X, groups), groups)


def test_thousands_of_separated_groups_are_found_with_any_resources():
    X, true_inertia = make_separated_groups(4096, 24)
    models = [
        KMeans(4096, effort="fast", random_state=0, **resources).fit(X)
        for resources in ({"n_threads": 3}, {"n_threads": 1, "working_memory": "2MB", "algorithm": "hamerly"})
    ]
    assert models[0].inertia_ < 1.05 * true_inertia
    assert oracle.compute_fingerprint(models[0]) == oracle.compute_fingerprint(models[1])


def test_warm_start_with_neighborhoods_does_not_raise_the_inertia(assigned_row_counts):
    X = oracle.make_hard_data("noise", 3000, 10)
    previous = KMeans(64, effort="plain", tol=0, random_state=0).fit(X)
    model = KMeans(64, init=previous.cluster_centers_, effort="fast").fit(X)
    assert assigned_row_counts
    assert_array_equal(model.labels_, previous.labels_)


def test_moderately_separated_groups_are_found_after_a_hierarchical_start():
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.arange(1024 * 50) % 1024)
    X = (rng.normal(size=(1024, 64))[groups] * 1.5 + rng.normal(size=(len(groups), 64))).astype(np.float32)
    true_inertia = oracle.compute_inertia(X, oracle.compute_cluster_means(X, groups), groups)
    assert KMeans(1024, effort="fast", random_state=0).fit(X).inertia_ < 1.01 * true_inertia
