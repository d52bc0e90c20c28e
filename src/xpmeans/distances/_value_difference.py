"""The value difference metric, or VDM (Stanfill and Waltz, CACM 1986)."""

import math
from typing import Any

import numpy as np

from xpmeans._encoding.labels import compute_group_fractions, encode_label_pair
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.parameters import check_minkowski_p
from xpmeans.distances._pairwise import pairwise_distances


def vdm(values: Any, groups: Any, p: float = 2.0) -> tuple[Array, Array]:
    """Compute the value difference metric: the distance between the categories' distributions over `groups`.

    `matrix[a, b]` is the sum over the groups `i` of `|m_ai / m_a - m_bi / m_b| ** p`, where `m_a` rows have the
    category `a`, and `m_ai` of those are in group `i`. The p-th root is not taken.

    Parameters
    ----------
    values, groups : sequences of shape (n_samples,)
        The category and the group of each row, as hashable values.
    p : float, default=2.0
        The exponent. It must be finite and at least 1.

    Returns
    -------
    categories : ndarray of shape (n_categories,)
        The distinct values, sorted.
    matrix : ndarray of shape (n_categories, n_categories)

    Examples
    --------
    >>> categories, matrix = vdm(["red", "red", "blue", "green"], [0, 1, 1, 0], p=1)
    >>> categories.tolist(), matrix.tolist()
    (['blue', 'green', 'red'], [[0.0, 2.0, 1.0], [2.0, 0.0, 1.0], [1.0, 1.0, 0.0]])
    """
    p = check_minkowski_p(p)
    if p == math.inf:
        raise ValueError("p must be finite for vdm, which does not take the p-th root.")
    encoded_values, encoded_groups = encode_label_pair(values=values, groups=groups)
    n_categories = encoded_values.classes.shape[0]
    if not n_categories:
        raise ValueError("values is empty; vdm requires at least one row.")
    fractions = compute_group_fractions(encoded_values.codes, n_categories, encoded_groups)
    return to_numpy(encoded_values.classes), compute_vdm_matrix(fractions[:-1], p)


def compute_vdm_matrix(group_fractions: Array, p: float) -> Array:
    """Return the p-th power of the Minkowski distance between every two rows of `group_fractions`."""
    matrix = pairwise_distances(group_fractions, metric="sqeuclidean" if p == 2 else "minkowski", p=p, device="cpu")
    if p not in (1, 2):
        with np.errstate(under="ignore"):
            matrix **= p
    return matrix
