"""`predict` and the neighbor queries on small input, which use exact distances without a backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oracle
from xpmeans import KMeans
from xpmeans._backends import dispatch
from xpmeans._backends.cpu.distances import compute_distance_matrix
from xpmeans._backends.cpu.rows import NO_ROW_INDICES, DenseRows, as_kernel_array


@pytest.mark.parametrize("seed", range(20))
def test_neighbors_have_the_rounding_and_the_tie_order_of_the_other_kernels(seed):
    rng = np.random.default_rng(seed)
    n_queries, n_features, n_neighbors = rng.integers(1, 11), rng.integers(1, 40), int(rng.integers(1, 13))
    # Permuted points are at distances from a constant query that differ only by rounding.
    points = rng.permuted(np.tile(rng.standard_normal(n_features), (12, 1)), axis=1)
    queries = np.repeat(rng.standard_normal((n_queries, 1)), n_features, axis=1)
    queries[1:2] = points[5]
    sq_distances = np.empty((n_queries, 12))
    compute_distance_matrix(DenseRows(as_kernel_array(queries), 1.0), 0, points, sq_distances, NO_ROW_INDICES)
    distances, indices = dispatch.try_find_neighbors_directly(queries, points, n_neighbors)
    assert_array_equal(indices, np.argsort(sq_distances, axis=1, stable=True)[:, :n_neighbors])
    assert_allclose(distances**2, np.sort(oracle.compute_sq_distances(queries, points))[:, :n_neighbors], rtol=1e-13)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_distances_whose_squares_are_out_of_range_are_accurate(scale):
    model = KMeans.from_centers(np.array([[4.0], [1.0], [0.0]]) * scale)
    distances, indices = model.find_nearest_centers(np.zeros((1, 1)), 2)
    assert indices.tolist() == [[2, 1]]
    assert_allclose(distances, [[0, scale]], rtol=1e-15)
