"""The condition on one column that gives a rule its best F1 score, with a readable threshold."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans.tables._explanations.query_columns import Condition, Operator, QueryColumn

TERM_PENALTY = 0.01  # the gain in F1 score that justifies one more condition
CATEGORY_PENALTY = 0.0025  # and one more category in a list
MAX_LISTED_CATEGORIES = 8
# Rounding a threshold may add this fraction to the rule's error, 1 - F1, but no more than the second limit.
MAX_RELATIVE_ROUNDING_LOSS = 0.1
MAX_ROUNDING_LOSS = 0.005
MAX_THRESHOLD_DIGITS = 17

type Candidate = tuple[float, Callable[[], Condition]]  # the F1 score, and a function that builds the condition


class EncodedColumn(NamedTuple):
    """The sampled values of a column."""

    column: QueryColumn
    values: Array  # (n_sampled_rows,)
    levels: Array  # the sorted distinct values, without NaN
    codes: Array  # (n_sampled_rows,) indices into `levels`, or `len(levels)` for NaN

    @classmethod
    def from_values(cls, column: QueryColumn, values: Array) -> EncodedColumn:
        """Encode `values`. An infinite value becomes the largest finite one."""
        levels, codes = np.unique(np.nan_to_num(values, nan=np.nan), return_inverse=True)
        return cls(column, values, levels[~np.isnan(levels)], codes)


class Target(NamedTuple):
    """The cluster that a rule should select from the sample. Each array is (n_sampled_rows,)."""

    weights: Array
    member_weights: Array  # `weights` in the cluster's rows, and 0 elsewhere
    total_member_weight: float

    def compute_scores(self, selected_weights: Array) -> Array:
        """Return F1 scores, given the selected members' weight and all selected rows' weight along the first axis."""
        return 2 * selected_weights[0] / (selected_weights[1] + self.total_member_weight)

    def score_mask(self, mask: Array) -> float:
        """Return the F1 score of selecting the rows in `mask`."""
        return float(self.compute_scores([(self.member_weights * mask).sum(), (self.weights * mask).sum()]))

    def sum_by_level(self, encoded: EncodedColumn, rows: Array | slice) -> Array:
        """Return the member weight and the total weight of `rows` by code, (2, n_levels + 1)."""
        codes = encoded.codes[rows]
        n_codes = len(encoded.levels) + 1
        return np.array([np.bincount(codes, weights[rows], n_codes) for weights in (self.member_weights, self.weights)])


def find_best_candidate(encoded: EncodedColumn, target: Target, rows: Array, max_terms: int) -> Candidate:
    """Return the best condition of up to `max_terms` terms, given the `rows` that pass the rule's other conditions."""
    column = encoded.column
    level_weights = target.sum_by_level(encoded, rows)
    missing_weights = level_weights[:, -1:]
    level_indices = np.flatnonzero(level_weights[1, :-1])
    levels = encoded.levels[level_indices]
    level_weights = level_weights[:, level_indices]
    if column.is_categorical:
        candidates = list(_iter_category_candidates(column, target, levels, level_weights, missing_weights))
    else:
        candidates = list(_iter_threshold_candidates(column, target, levels, level_weights, missing_weights, max_terms))
    candidates += [
        (target.compute_scores(level_weights.sum(axis=1)), partial(Condition, column, "notna")),
        (target.compute_scores(missing_weights[:, 0]), partial(Condition, column, "isna")),
    ]
    return max(candidates, key=lambda candidate: candidate[0])


def _iter_category_candidates(
    column: QueryColumn, target: Target, levels: Array, level_weights: Array, missing_weights: Array
) -> Iterator[Candidate]:
    """Yield the lists of the categories with the highest fraction of members, and the negations of the lowest."""
    member_fractions = level_weights[0] / level_weights[1]
    order = np.lexsort([-level_weights[1], -member_fractions])  # ties go to the larger category
    ascending_order = np.lexsort([-level_weights[1], member_fractions])
    total_weights = level_weights.sum(axis=1) + missing_weights[:, 0]
    for count in range(1, min(len(levels), MAX_LISTED_CATEGORIES) + 1):
        penalty = (count - 1) * CATEGORY_PENALTY
        operators: list[tuple[Operator, Array]] = [("in", order[:count]), ("not in", ascending_order[:count])]
        for operator, indices in operators:
            weights = level_weights[:, indices].sum(axis=1)
            score = target.compute_scores(weights if operator == "in" else total_weights - weights)
            codes = sorted(map(int, levels[indices]))
            yield round(score - penalty, 12), partial(Condition, column, operator, codes)


def _iter_threshold_candidates(
    column: QueryColumn, target: Target, levels: Array, level_weights: Array, missing_weights: Array, max_terms: int
) -> Iterator[Candidate]:
    """Yield the best threshold in each direction, with and without the missing values."""
    if len(levels) < 2:
        return
    cumulative_weights = level_weights.cumsum(axis=1)
    lower_weights = cumulative_weights[:, :-1]

    def build_condition(operator: Operator, scores: Array, includes_missing: bool) -> Condition:
        return Condition(column, operator, _select_round_threshold(levels, scores), includes_missing)

    operators: list[tuple[Operator, Array]] = [("<=", lower_weights), (">", cumulative_weights[:, -1:] - lower_weights)]
    for operator, weights in operators:
        for includes_missing in (False, True) if max_terms > 1 and missing_weights[0, 0] else (False,):
            scores = target.compute_scores(weights + missing_weights * includes_missing)
            score = scores.max() - TERM_PENALTY * includes_missing
            yield score, partial(build_condition, operator, scores, includes_missing)


def _select_round_threshold(levels: Array, scores: Array) -> float:
    """Return the roundest threshold that scores nearly the best. `scores[i]` is for a threshold from `levels[i]` on."""
    best_index = scores.argmax()
    min_score = scores[best_index] - min(MAX_ROUNDING_LOSS, MAX_RELATIVE_ROUNDING_LOSS * (1 - scores[best_index]))
    lower, upper = levels[best_index : best_index + 2].tolist()
    midpoint = lower / 2 + upper / 2
    max_exponent = math.floor(math.log10(max(abs(lower), abs(upper))))
    for exponent in range(max_exponent, max(-300, max_exponent - MAX_THRESHOLD_DIGITS), -1):
        for tenths in 10, 5:  # such as 300, then 350
            quotient = midpoint / 10.0 ** (exponent - 1) / tenths
            for multiple in sorted([math.floor(quotient), math.ceil(quotient)], key=lambda n: abs(n - quotient)):
                threshold = float(f"{multiple * tenths}e{exponent - 1}")
                if float(levels[0]) <= threshold < float(levels[-1]):
                    index = np.count_nonzero(levels <= threshold) - 1
                    if index < len(scores) and scores[index] >= min_score - 1e-12:
                        return threshold
    return lower
