"""KMeans with `min_size` and `max_size`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import LinearConstraint, linear_sum_assignment, milp

import oracle
from xpmeans import KMeans
from xpmeans._kmeans import size_constraints


def assert_optimal(model, X, min_size, max_size, rtol=1e-7):
    """Compare with the Hungarian algorithm on `max_size` slots per cluster; dummy rows fill the optional ones."""
    costs = oracle.compute_sq_distances(X, model.cluster_centers_)
    costs = oracle.compute_distances(X, model.cluster_centers_, "cosine") if model.metric == "cosine" else costs
    labels = oracle.to_float64(model.labels_).astype(int)
    n, k = costs.shape
    sizes = np.bincount(labels, minlength=k)
    slot_costs = costs.repeat(max_size, axis=1)
    assert min_size <= sizes.min() <= sizes.max() <= max_size
    dummy_costs = np.tile(np.where(np.arange(max_size) < min_size, np.inf, 0), (k * max_size - n, k))
    rows, columns = linear_sum_assignment(np.vstack([slot_costs, dummy_costs]))
    assert model.inertia_ == pytest.approx(costs[np.arange(n), labels].sum(), rel=1e-6)
    assert costs[np.arange(n), labels].sum() <= slot_costs[rows[:n], columns[:n]].sum() * (1 + rtol) + 1e-12


@given(
    shape=st.tuples(st.integers(30, 150), st.integers(1, 3), st.integers(2, 7)),
    slack=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    kind=st.sampled_from(["noise", "ties", "heavy-tails", "two-regions", "duplicates"]),
    n_slots=st.sampled_from([2, 8]),
)
def test_labels_are_the_minimum_cost_feasible_assignment(shape, slack, kind, n_slots):
    n, _, k = shape
    X = oracle.make_hard_data(kind, *shape[:2])
    min_size = max(1, n // k - slack[0])
    max_size = -(-n // k) + slack[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(size_constraints, "SLOTS_FOR_SMALL_CLUSTERS", n_slots)  # 2 forces many rounds and phases
        patch.setattr(size_constraints, "MIN_EXCESS_FOR_SAMPLING", 0)
        model = KMeans(k, min_size=min_size, max_size=max_size, effort="plain", max_iter=4, tol=0, random_state=0)
        model.fit(X)
    assert_optimal(model, X, min_size, max_size)
    assert (np.diff(model.history_["inertia"]) <= 1e-7 * model.history_["inertia"][0]).all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_every_backend_satisfies_the_constraints(xp, metric):
    X = xp.asarray(oracle.make_blobs([60, 15, 5], 2, separation=4)[0])
    model = KMeans(3, min_size=20, max_size=35, metric=metric, effort="fast", max_iter=3, random_state=0).fit(X)
    assert_optimal(model, X, 20, 35, 1e-7 if xp.has_float64 else 1e-5)


@pytest.mark.parametrize("kind", oracle.HARD_DATA_GENERATORS)
def test_labels_are_optimal_when_n_clusters_exceeds_the_tile_size(kind):
    X = oracle.make_hard_data(kind, 370, 9).astype("f4")
    model = KMeans(37, min_size=9, max_size=11, effort="plain", max_iter=3, tol=0, random_state=0).fit(X)
    assert_optimal(model, X, 9, 11)


def test_large_fit_is_independent_of_resources_and_predict_is_unconstrained():
    X, _ = oracle.make_blobs([9000, 2000, 1000], 2, separation=3)
    models = [KMeans(6, max_size=2000, random_state=0, n_threads=n, working_memory=n**20).fit(X) for n in (1, 3)]
    assert oracle.compute_fingerprint(models[0]) == oracle.compute_fingerprint(models[1])
    assert np.bincount(models[0].labels_).tolist() == [2000] * 6
    assert (models[0].predict(X) == oracle.find_nearest_centers(X, models[0].cluster_centers_)).all()


@pytest.mark.parametrize(("min_size", "max_size"), [(20, 20), (1, 24), (16, 400), (18, 22)])
@pytest.mark.parametrize("kind", ["skewed", "ties"])
def test_cost_is_within_the_documented_gap_of_a_linear_program(kind, min_size, max_size):
    """With max_iter=1 from distant centers, nearly all rows must leave their nearest ones."""
    n, k = 400, 20
    X = oracle.make_blobs([340, 40, 15, 5], 2)[0] if kind == "skewed" else oracle.make_hard_data(kind, n, 1)
    init = np.random.default_rng(0).uniform(X.min(), X.max(), (k, X.shape[1]))
    model = KMeans(k, init=init, min_size=min_size, max_size=max_size, max_iter=1, tol=0).fit(X)
    sizes = np.bincount(model.labels_, minlength=k)
    assert min_size <= sizes.min() <= sizes.max() <= max_size
    constraints = [
        LinearConstraint(sparse.kron(sparse.eye(n), np.ones((1, k))), 1, 1),
        LinearConstraint(sparse.kron(np.ones((1, n)), sparse.eye(k)), min_size, max_size),
    ]
    for centers, cost in (init, model.history_["inertia"][0]), (model.cluster_centers_, model.inertia_):
        costs = oracle.compute_sq_distances(X, centers).ravel()
        assert cost == pytest.approx(milp(costs, constraints=constraints, options={"presolve": False}).fun, rel=1e-7)


def test_many_clusters_need_no_square_matrix():
    X = oracle.make_hard_data("noise", 8192, 6)
    model = KMeans(4096, init=X[:4096], max_size=2, max_iter=1, tol=0, n_threads=1)
    assert oracle.measure_peak_bytes(lambda: model.fit(X)) < 4096**2
    assert set(np.bincount(model.labels_)) == {2}


def test_too_many_clusters_raise():
    with pytest.raises(ValueError, match="at most 65,536 clusters, not n_clusters=65537"):
        KMeans(2**16 + 1, max_size=2).fit(np.zeros((2**17, 1)))


def test_inactive_constraints_do_not_change_the_labels():
    X, _ = oracle.make_blobs([50, 40, 30], 2)
    assert (KMeans(3, min_size=0, max_size=999).fit_predict(X) == KMeans(3).fit_predict(X)).all()


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"min_size": 26}, "4 clusters x min_size=26 = 104 rows, but X has only 100"),
        ({"max_size": 24}, "4 clusters x max_size=24 = 96 rows, but X has 100"),
        ({"min_size": 20, "max_size": 10}, "min_size=20 is greater than max_size=10"),
        ({"max_size": 0.3}, "max_size must be an integer"),
    ],
)
def test_infeasible_constraints_raise_with_the_values(limits, message):
    with pytest.raises(ValueError, match=message):
        KMeans(4, **limits).fit(np.eye(100))
