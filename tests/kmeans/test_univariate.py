"""The global optimum for one feature, against a quadratic dynamic program in exact arithmetic."""

from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from xpmeans import KMeans, MultiKMeans
from xpmeans._backends.cpu import univariate as cpu_univariate
from xpmeans._kmeans import multi_fit, univariate
from xpmeans._kmeans.fit_config import KMeansConfig


def set_distinct_value_limit(monkeypatch, limit):
    monkeypatch.setitem(KMeansConfig.__init__.__kwdefaults__, "max_distinct_values", limit)


def compute_interval_costs(values, weights):
    """Return a function from two boundaries of the sorted `values` to the exact cost between them."""
    moments = [
        list(accumulate((Fraction(w) * Fraction(x) ** power for x, w in zip(values, weights, strict=True)), initial=0))
        for power in range(3)
    ]

    def compute_cost(start, stop):
        weight, total, squares = (moment[stop] - moment[start] for moment in moments)
        return float(squares - total**2 / weight) if weight else 0.0

    return compute_cost


def compute_optimal_cost(values, weights, n_clusters):
    order = np.argsort(values)
    compute_cost = compute_interval_costs(values[order].tolist(), weights[order].tolist())
    boundaries = range(len(values) + 1)
    costs = np.array([[compute_cost(i, j) if i <= j else np.inf for j in boundaries] for i in boundaries])
    best = costs[0]
    for _ in range(n_clusters - 1):
        best = (best[:, None] + costs).min(axis=0)
    return best[-1]


def compute_cost_of_centers(values, weights, centers):
    return weights @ np.nanmin((values[:, None] - centers) ** 2, axis=1)


GENERATORS = {
    "normal": lambda rng, size: rng.standard_normal(size),
    "heavy tails": lambda rng, size: rng.standard_cauchy(size) ** 3,
    "equally spaced": lambda rng, size: np.arange(size, dtype=float),
    "duplicates": lambda rng, size: rng.integers(-4, 9, size).astype(float),
    "distant groups": lambda rng, size: rng.standard_normal(size) + 1e9 * rng.integers(-1, 2, size),
    "sentinels": lambda rng, size: np.where(
        rng.random(size) < 0.1, rng.choice([-1e60, -1e30, 1e20], size), rng.random(size)
    ),
    "many magnitudes": lambda rng, size: -(10.0 ** rng.uniform(-40, 40, size)),
}


@pytest.mark.parametrize("kind", GENERATORS)
@settings(max_examples=20)
@given(seed=st.integers(0, 2**32), n_clusters=st.integers(1, 20), is_weighted=st.booleans())
def test_ragged_problems_reach_the_optimum(kind, seed, n_clusters, is_weighted):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 30, 2)
    offsets = np.cumulative_sum(sizes, include_initial=True)
    values = GENERATORS[kind](rng, offsets[-1])
    weights = (
        rng.lognormal(0, 3, len(values)) * (rng.random(len(values)) < 0.9) if is_weighted else np.ones(len(values))
    )
    weights[offsets[:-1]] = 1
    centers = univariate.solve_univariate_problems(values, weights if is_weighted else None, offsets, n_clusters)
    for actual, rows in zip(centers, np.split(np.arange(len(values)), offsets[1:-1]), strict=True):
        assert len(set(actual)) == min(n_clusters, len(set(values[rows][weights[rows] > 0])))
        expected = compute_optimal_cost(values[rows], weights[rows], n_clusters)
        # A center that is not one of the values has been rounded to float64.
        rounding_cost = weights[rows] @ np.where(np.isin(values[rows], actual), 0, np.spacing(values[rows]) ** 2)
        assert_allclose(compute_cost_of_centers(values[rows], weights[rows], actual), expected, 1e-8, rounding_cost)


@pytest.mark.parametrize("kind", GENERATORS)
def test_binned_penalty_does_not_change_the_optimum(kind, monkeypatch):
    values = GENERATORS[kind](np.random.default_rng(0), 15_900)
    offsets = np.array([0, 7900, 15_900])
    monkeypatch.setattr(cpu_univariate, "MIN_VALUES_FOR_BINNING", 1)
    binned = univariate.solve_univariate_problems(values, None, offsets, 7)[0]
    assert_array_equal(univariate.solve_univariate_problems(values, None, offsets[:2], 7)[0], binned)
    monkeypatch.setattr(cpu_univariate, "MIN_VALUES_FOR_BINNING", 10**9)
    unbinned = univariate.solve_univariate_problems(values, None, offsets[:2], 7)[0]
    assert_allclose(*(compute_cost_of_centers(values[:7900], np.ones(7900), centers) for centers in (binned, unbinned)))


@pytest.mark.parametrize("exponent", [-1000, 1020])
def test_scale_does_not_change_the_optimum(exponent):
    values = np.random.default_rng(0).uniform(-7, 7, 50)
    expected, actual = (
        univariate.solve_univariate_problems(scaled, None, np.array([0, 50]), 5)
        for scaled in (values, np.ldexp(values, exponent))
    )
    assert_allclose(np.ldexp(actual, -exponent), expected, rtol=1e-12)


@pytest.mark.parametrize("effort", ["refined", "thorough"])
def test_kmeans_reaches_the_optimum_on_every_backend(xp, effort):
    rng = np.random.default_rng(1)
    values = rng.standard_t(2, 60).astype(np.float32).astype(np.float64)
    weights = rng.integers(0, 4, 60).astype(np.float64)
    model = KMeans(9, effort=effort).fit(xp.asarray(values[:, None]), sample_weight=xp.asarray(weights))
    assert_allclose(model.inertia_, compute_optimal_cost(values, weights, 9), rtol=1e-5)


def test_chunks_and_shards_give_the_same_optimum(monkeypatch):
    da = pytest.importorskip("dask.array")
    X = np.random.default_rng(2).standard_t(2, (3000, 1)).round(1)
    expected = KMeans(40).fit(X)
    set_distinct_value_limit(monkeypatch, 1000)
    monkeypatch.setattr(univariate, "MIN_INTERRUPTIBLE_VALUES", 0)
    for source in X, da.from_array(X, chunks=1000):
        assert_allclose(KMeans(40).fit(source).cluster_centers_, expected.cluster_centers_, atol=1e-12)


def test_too_many_distinct_values_use_the_local_search(monkeypatch):
    X = np.random.default_rng(3).standard_normal((500, 1))
    optimum = KMeans(5).fit(X).inertia_
    set_distinct_value_limit(monkeypatch, 100)
    monkeypatch.delattr(univariate, "solve_sorted_univariate")
    model = KMeans(5, random_state=0).fit(X)
    assert optimum * (1 - 1e-12) <= model.inertia_ < 1.01 * optimum
    assert_array_equal(model.labels_, np.abs(X - model.cluster_centers_.T).argmin(axis=1))


def test_rows_of_zero_weight_do_not_count_toward_the_limit(monkeypatch):
    X = np.random.default_rng(0).normal(size=(4000, 1))
    weights = np.arange(4000) % 2
    expected = KMeans(100).fit(X[1::2])
    set_distinct_value_limit(monkeypatch, 2000)
    assert_allclose(KMeans(100, random_state=0).fit(X, sample_weight=weights).inertia_, expected.inertia_, rtol=1e-9)


@pytest.mark.parametrize(("convert", "weight"), [(np.asarray, None), (sparse.csr_array, 1e305)])
def test_multi_kmeans_has_no_limit_on_distinct_values(monkeypatch, convert, weight):
    X = np.random.default_rng(0).normal(size=(4000, 1))
    groups = np.zeros(4000)
    expected = KMeans(100).fit(X)
    set_distinct_value_limit(monkeypatch, 100)
    monkeypatch.setattr(multi_fit, "MAX_BATCHED_VALUES", 100)
    model = MultiKMeans(100, random_state=0).fit(convert(X), groups=groups, sample_weight=weight)
    assert_allclose(np.sort(model.cluster_centers_[0], axis=0), np.sort(expected.cluster_centers_, axis=0))
    assert np.all(np.diff(np.bincount(model.labels_)) <= 0)
    X[7] = np.nan
    with pytest.raises(ValueError, match=r"NaN in group 0\.0, at row 7, column 0"):
        model.fit(convert(X), groups=groups)


def test_invalid_value_is_reported_with_its_row():
    X = np.random.default_rng(4).standard_normal((5000, 1))
    X[4321] = np.nan
    with pytest.raises(ValueError, match="row 4321"):
        KMeans(5).fit(X)
