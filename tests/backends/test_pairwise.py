"""Every backend implements the contract of `PairwiseDistances`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oracle
from xpmeans._backends.array_api.pairwise import LabeledRows
from xpmeans._execution.runner import run_task
from xpmeans._utils.array_api import move_array
from xpmeans._validation.parameters import Resources, check_metric

CASES = [
    ("euclidean", "f4", 3),
    ("euclidean", "f8", 131),
    ("cosine", "f4", 45),
    ("manhattan", "f8", 9),
    ("chebyshev", "f4", 5),
    ("minkowski", "f8", 4),
    ("minkowski", "f4", 3),
]
N_GROUPS = 6  # two labelings with three groups each


@pytest.mark.parametrize(("metric", "dtype", "n_features"), CASES)
def test_distance_matrix_and_reductions_match_brute_force(xp, metric, dtype, n_features):
    rng = np.random.default_rng(0)
    X = oracle.make_hard_data("duplicates", 110, n_features).astype(dtype if xp.has_float64 else "f4")
    X[7] = 0
    p = 2.5 if dtype == "f8" else 5  # an integer p takes another code path, which uses repeated multiplication
    expected = oracle.compute_distances(X, X, metric, p) * (1 - np.eye(len(X)))
    subsets = np.split(rng.permutation(len(X)), [71])
    labels = [np.sort(rng.integers(3, size=(len(rows), 2), dtype="i4"), axis=0) + np.int32([0, 3]) for rows in subsets]
    tolerances = {"rtol": 1e-9 if X.dtype == "f8" else 1e-5, "atol": 1e-12}

    def compute_expected_sums(labeled_index, query_index):
        masks = ((labels[labeled_index] == group).any(axis=1) for group in range(N_GROUPS))
        return np.stack([expected[subsets[labeled_index][mask]].sum(axis=0)[subsets[query_index]] for mask in masks])

    def check_backend(dataset):
        backend = dataset.build_backend()
        pairwise = backend.create_pairwise_distances(check_metric(metric, p), dataset.result_dtype)
        assert_allclose(oracle.to_float64(pairwise.compute_matrix(None, dataset.result_dtype)), expected, **tolerances)

        first, second = (
            LabeledRows(backend.to_device_indices(rows), move_array(row_labels, backend.xp, backend.device), N_GROUPS)
            for rows, row_labels in zip(subsets, labels, strict=True)
        )
        results = (
            pairwise.sum_by_group(first, second.rows),
            *pairwise.sum_by_group_symmetric(first, second),
            *pairwise.sum_by_group_symmetric(first, first),
        )
        for actual, indices in zip(results, [(0, 1), (0, 1), (1, 0), (0, 0), (0, 0)], strict=True):
            assert_allclose(oracle.to_float64(actual) / pairwise.scale, compute_expected_sums(*indices), **tolerances)

        block = expected[np.ix_(*subsets)]
        is_same_group = labels[0][:, :1] == labels[1][:, 0]
        with_first_labeling = (
            LabeledRows(subset.rows, subset.group_ids[:, :1], N_GROUPS) for subset in (first, second)
        )
        actual = np.divide(pairwise.compute_separation_and_diameter(*with_first_labeling), pairwise.scale)
        assert_allclose(actual, [block[~is_same_group].min(), block[is_same_group].max()], **tolerances)

    run_task(check_backend, xp.asarray(X), None, len(X), Resources(None, None, None))
