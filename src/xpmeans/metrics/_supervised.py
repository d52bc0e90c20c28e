"""Indices that compare a labeling with a reference. They accept any hashable labels, and are invariant to renaming."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from xpmeans._validation.parameters import check_choice
from xpmeans.metrics._contingency import compute_contingency

AVERAGE_FUNCTIONS: dict[str, Callable[[float, float], float]] = {
    "arithmetic": lambda x, y: (x + y) / 2,
    "geometric": lambda x, y: math.sqrt(x * y),
    "min": min,
    "max": max,
}


class PairCounts(NamedTuple):
    """The pair confusion matrix of two labelings, over unordered pairs of rows.

    `a` pairs share a cluster in both labelings, `b` only in `labels_pred`, `c` only in `labels_true`, and `d` in
    neither.
    """

    a: int  # true positives
    b: int  # false positives
    c: int  # false negatives
    d: int  # true negatives


def pair_counts(labels_true: Any, labels_pred: Any) -> PairCounts:
    """Count the pairs of rows that share a cluster in both labelings, in only one, and in neither.

    Parameters
    ----------
    labels_true, labels_pred : sequences of shape (n_samples,)

    Returns
    -------
    PairCounts
        `a` (both), `b` (only `labels_pred`), `c` (only `labels_true`) and `d` (neither), as exact Python integers that
        sum to n_samples * (n_samples - 1) / 2.

    Examples
    --------
    >>> pair_counts(["x", "x", "y", "y"], [0, 0, 0, 1])
    PairCounts(a=1, b=2, c=1, d=2)
    """
    contingency = compute_contingency(labels_true, labels_pred)
    a = contingency.cell_sizes.count_pairs()
    b = contingency.pred_sizes.count_pairs() - a
    c = contingency.true_sizes.count_pairs() - a
    return PairCounts(a, b, c, math.comb(contingency.n_samples, 2) - a - b - c)


def rand_score(labels_true: Any, labels_pred: Any) -> float:
    """Compute the Rand index: the fraction of pairs on which two labelings agree.

    The score is (a + d) / (a + b + c + d), for the `pair_counts`. It ranges from 0 to 1, and higher is better.

    Examples
    --------
    >>> rand_score(["x", "x", "y", "y"], [0, 0, 0, 1])
    0.5
    """
    a, b, c, d = pair_counts(labels_true, labels_pred)
    return (a + d) / (a + b + c + d) if b or c else 1.0


def adjusted_rand_score(labels_true: Any, labels_pred: Any) -> float:
    """Compute the Rand index adjusted for chance.

    The score ranges from -0.5 to 1, and higher is better. Random labels score about 0.

    Examples
    --------
    >>> round(adjusted_rand_score([0, 0, 1, 2], [0, 0, 1, 1]), 3)
    0.571
    """
    a, b, c, d = pair_counts(labels_true, labels_pred)
    return 2 * (a * d - b * c) / ((a + b) * (b + d) + (a + c) * (c + d)) if b or c else 1.0


def fowlkes_mallows_score(labels_true: Any, labels_pred: Any) -> float:
    """Compute the Fowlkes-Mallows index: the geometric mean of pairwise precision and recall.

    The score is a / √((a + b)(a + c)), for the `pair_counts`. It ranges from 0 to 1, and higher is better.

    Examples
    --------
    >>> round(fowlkes_mallows_score([0, 0, 1, 2], [0, 0, 1, 1]), 3)
    0.707
    """
    a, b, c, _ = pair_counts(labels_true, labels_pred)
    return math.sqrt(a * a / ((a + b) * (a + c))) if a else 0.0


def pair_jaccard_score(labels_true: Any, labels_pred: Any) -> float:
    """Compute the Jaccard index of the two labelings' sets of same-cluster pairs.

    The score is a / (a + b + c), for the `pair_counts`. It ranges from 0 to 1, and higher is better. It is 1 if both
    labelings have only singleton clusters.

    Examples
    --------
    >>> pair_jaccard_score(["x", "x", "y", "y"], [0, 0, 0, 1])
    0.25
    """
    a, b, c, _ = pair_counts(labels_true, labels_pred)
    return a / (a + b + c) if b or c else 1.0


def normalized_mutual_info_score(
    labels_true: Any,
    labels_pred: Any,
    *,
    average_method: Literal["arithmetic", "geometric", "min", "max"] = "arithmetic",
) -> float:
    """Compute the mutual information of two labelings, divided by an average of their entropies.

    The score ranges from 0 to 1, and higher is better.

    Parameters
    ----------
    labels_true, labels_pred : sequences of shape (n_samples,)
    average_method : {"arithmetic", "geometric", "min", "max"}, default="arithmetic"

    Examples
    --------
    >>> round(normalized_mutual_info_score([0, 0, 1, 2], [0, 0, 1, 1]), 3)
    0.8
    """
    compute_average = AVERAGE_FUNCTIONS[check_choice("average_method", average_method, AVERAGE_FUNCTIONS)]
    n_samples, *histograms = compute_contingency(labels_true, labels_pred)
    true_terms, pred_terms, joint_terms = (histogram.compute_entropy_terms(n_samples) for histogram in histograms)
    entropies = math.fsum(true_terms), math.fsum(pred_terms)
    if not all(entropies):
        return float(not any(entropies))
    mutual_information = math.fsum([*true_terms, *pred_terms, *(-term for term in joint_terms)])
    return min(1.0, max(0.0, mutual_information / compute_average(*entropies)))
