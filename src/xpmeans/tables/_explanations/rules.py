"""A short rule for each cluster, with its precision and recall.

A decision tree on a sample selects the columns. Each condition is then tuned for the rule's F1 score, and dropped if it
adds too little. The final rule is scored on all rows.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool
from xpmeans.tables._explanations import trees
from xpmeans.tables._explanations.clustered_table import ClusteredTable, RowSample
from xpmeans.tables._explanations.conditions import TERM_PENALTY, EncodedColumn, Target, find_best_candidate
from xpmeans.tables._explanations.query_columns import Condition, QueryColumn, build_query_columns
from xpmeans.tables._preprocessing.fields import MAX_ROWS_FOR_SINGLE_THREAD, Field

MAX_TERMS = 3
SAMPLE_ROWS = 10_000
# A tree takes up to this many of the cluster's sampled rows, and of the other sampled rows.
MAX_TREE_MEMBERS = 500
MAX_TREE_NONMEMBERS = 1_500
# A wide table offers each cluster this many columns in which it differs most, and as many in which all clusters do.
MAX_RANKED_COLUMNS = 16
N_TUNING_PASSES = 2
MAX_SCORE_FOR_EXCHANGE = 0.95


class Rule(NamedTuple):
    """A cluster's rule. The field names are public: they are the column names of `TableClustering.rules`."""

    cluster: int
    rule: str  # an expression for `DataFrame.query`
    precision: float  # the fraction of the matching rows that are in the cluster
    recall: float  # the fraction of the cluster's rows that match


def build_rules(
    table: ClusteredTable, clusters: list[int], call_function: Callable[..., Any], *, is_file: bool
) -> list[Rule]:
    """Return a rule for each of `clusters`, which must have fitted rows. `call_function` fits the trees."""
    all_columns = build_query_columns(table.dataset.selection, table.dataset.source, is_file=is_file)
    columns_by_cluster = _select_columns(table, clusters, all_columns)
    columns_by_field = {column.field: column for columns in columns_by_cluster.values() for column in columns}
    sample = table.draw_sample(SAMPLE_ROWS)
    sampled_values = table.read_rows(
        list(columns_by_field),
        sample.row_indices,
        lambda batch_field, field: columns_by_field[field].read_values(batch_field),
    )
    encoded_columns = {
        column: EncodedColumn.from_values(column, values)
        for column, values in zip(columns_by_field.values(), sampled_values, strict=True)
    }
    conditions_by_cluster = {
        cluster: _find_conditions([encoded_columns[column] for column in columns], sample, cluster, call_function)
        for cluster, columns in columns_by_cluster.items()
    }
    return _score_rules(table, conditions_by_cluster)


def _select_columns(
    table: ClusteredTable, clusters: list[int], columns: list[QueryColumn]
) -> dict[int, list[QueryColumn]]:
    """Return the columns that the rule of each of `clusters` may use."""
    if len(columns) <= 2 * MAX_RANKED_COLUMNS:
        return dict.fromkeys(clusters, columns)
    columns_by_name = {column.field.name: column for column in columns}
    common_fields = table.rank_columns([column.field for column in columns])[:MAX_RANKED_COLUMNS]
    names_by_cluster = defaultdict[int, list[str]](list)
    for entry in table.summary.profile_entries:
        if entry.column in columns_by_name and len(names_by_cluster[entry.cluster]) < MAX_RANKED_COLUMNS:
            names_by_cluster[entry.cluster].append(entry.column)
    common_names = [field.name for field in common_fields]
    return {
        cluster: [columns_by_name[name] for name in dict.fromkeys(names_by_cluster[cluster] + common_names)]
        for cluster in clusters
    }


def _find_conditions(
    columns: list[EncodedColumn], sample: RowSample, cluster: int, call_function: Callable[..., Any]
) -> list[Condition]:
    """Return the conditions of the best rule for `cluster` on the sample."""
    is_member = sample.labels == cluster
    member_weights = sample.weights * is_member
    target = Target(sample.weights, member_weights, float(member_weights.sum()) or 1.0)
    tree_values = [_get_tree_values(encoded, target) for encoded in columns]
    rows, weight_factors = _select_tree_rows(is_member)
    X = np.array([values[encoded.codes[rows]] for values, encoded in zip(tree_values, columns, strict=True)]).T
    paths = call_function(trees.find_best_paths, X, is_member[rows], sample.weights[rows] * weight_factors, MAX_TERMS)
    candidates = []
    for path in paths:
        path_columns = [columns[split.feature_index] for split in path]
        masks = [
            split.evaluate(tree_values[split.feature_index])[encoded.codes]
            for split, encoded in zip(path, path_columns, strict=True)
        ]
        candidates.append(_tune_conditions(path_columns, masks, target))
    if not candidates:  # there is one cluster, or the columns are constant
        candidates.append(_tune_conditions(columns[:1], [is_member], target))
    conditions = _exchange_columns(*max(candidates, key=lambda candidate: candidate[0]), columns, target)
    columns_in_order = list(dict.fromkeys(condition.column for condition in conditions))
    return sorted(conditions, key=lambda item: (columns_in_order.index(item.column), item.operator != ">"))


def _get_tree_values(encoded: EncodedColumn, target: Target) -> Array:
    """Return the float32 value that the tree gets for each code, with NaN for a missing value.

    A number becomes its rank, which float32 holds exactly. A category becomes its fraction of members, so that one
    split can select any best subset of the categories.
    """
    if encoded.column.is_categorical:
        member_weights, weights = target.sum_by_level(encoded, slice(None))
        values = (member_weights / np.where(weights, weights, 1)).astype(np.float32)
    else:
        values = np.arange(len(encoded.levels) + 1, dtype=np.float32)
    values[-1] = np.nan
    return values


def _select_tree_rows(is_member: Array) -> tuple[Array, Array]:
    """Return the indices of the sampled rows that the tree is fitted to, and a factor for the weight of each."""
    rng = np.random.default_rng(0)
    row_groups = []
    factor_groups = []
    for mask, max_count in (is_member, MAX_TREE_MEMBERS), (~is_member, MAX_TREE_NONMEMBERS):
        rows = np.flatnonzero(mask)
        row_groups.append(rows if len(rows) <= max_count else rng.choice(rows, max_count, replace=False))
        factor_groups.append(np.full(len(row_groups[-1]), max(1, len(rows) / max_count)))
    return np.concatenate(row_groups), np.concatenate(factor_groups)


def _tune_conditions(columns: list[EncodedColumn], masks: list[Array], target: Target) -> tuple[float, list[Condition]]:
    """Return a penalized score, and the best condition on each column given the others. `masks` are the start."""
    masks_by_index = dict(enumerate(masks))
    conditions = dict[int, Condition]()
    all_rows = np.ones(len(masks[0]), bool)
    for _ in range(N_TUNING_PASSES):
        for index in list(masks_by_index):
            del masks_by_index[index]
            conditions.pop(index, None)
            other_mask = np.logical_and.reduce([all_rows, *masks_by_index.values()])
            n_other_terms = len(masks_by_index) + sum(other.includes_missing for other in conditions.values())
            rows = np.flatnonzero(other_mask)
            _, build_condition = find_best_candidate(columns[index], target, rows, MAX_TERMS - n_other_terms)
            condition = build_condition()
            mask = condition.evaluate(columns[index].values)
            if (
                not masks_by_index
                or target.score_mask(other_mask & mask) > target.score_mask(other_mask) + TERM_PENALTY
            ):
                masks_by_index[index] = mask
                conditions[index] = condition
    score = target.score_mask(np.logical_and.reduce(list(masks_by_index.values())))
    n_terms = sum(condition.n_terms for condition in conditions.values())
    return score - TERM_PENALTY * n_terms, [conditions[index] for index in sorted(conditions)]


def _exchange_columns(
    score: float, conditions: list[Condition], columns: list[EncodedColumn], target: Target
) -> list[Condition]:
    """Add a condition, or replace one, on any column, while that raises `score`. A greedy tree can miss these."""
    encoded_by_column = {encoded.column: encoded for encoded in columns}
    for index in reversed(range(min(len(conditions) + 1, MAX_TERMS))):
        others = conditions[:index] + conditions[index + 1 :]
        max_terms = MAX_TERMS - sum(other.n_terms for other in others)
        if not (others and max_terms) or score > MAX_SCORE_FOR_EXCHANGE:
            continue
        masks = [other.evaluate(encoded_by_column[other.column].values) for other in others]
        rows = np.flatnonzero(np.logical_and.reduce(masks))
        (new_score, build_condition), encoded = max(
            ((find_best_candidate(encoded, target, rows, max_terms), encoded) for encoded in columns),
            key=lambda item: item[0][0],
        )
        if new_score - TERM_PENALTY * (MAX_TERMS - max_terms + 1) > score + TERM_PENALTY / 2:
            new_columns = [*(encoded_by_column[other.column] for other in others), encoded]
            tuned = _tune_conditions(new_columns, [*masks, build_condition().evaluate(encoded.values)], target)
            score, conditions = max((score, conditions), tuned, key=lambda candidate: candidate[0])
    return conditions


def _score_rules(table: ClusteredTable, conditions_by_cluster: dict[int, list[Condition]]) -> list[Rule]:
    """Compute each rule's precision and recall over all rows, including outliers and rows labeled -1."""
    labels = table.summary.labels
    weights = table.dataset.row_weights
    weights = None if weights is None else weights / weights.max()
    columns = list(dict.fromkeys(item.column for conditions in conditions_by_cluster.values() for item in conditions))

    def sum_rule_weights(row_slice: slice, values: dict[QueryColumn, Array], cluster: int) -> list[Any]:
        is_member = labels[row_slice] == cluster
        is_match = np.logical_and.reduce(
            [item.evaluate(values[item.column]) for item in conditions_by_cluster[cluster]]
        )
        masks = is_member & is_match, is_match, is_member
        return [np.count_nonzero(mask) if weights is None else weights[row_slice][mask].sum() for mask in masks]

    def sum_batch_weights(row_slice: slice, batch_fields: list[Field]) -> Array:
        values = {column: column.read_values(field) for column, field in zip(columns, batch_fields, strict=True)}
        batch = batch_fields[0].table
        with ThreadPool(batch.n_threads if batch.n_rows > MAX_ROWS_FOR_SINGLE_THREAD else 1) as pool:
            return np.array(pool.run_chunks(partial(sum_rule_weights, row_slice, values), list(conditions_by_cluster)))

    totals: Array = sum(table.dataset.map_batches(sum_batch_weights, [column.field for column in columns]))
    return [
        Rule(cluster, " and ".join(map(Condition.format_query, conditions)), hits / (matches or 1), hits / (size or 1))
        for (cluster, conditions), (hits, matches, size) in zip(
            conditions_by_cluster.items(), totals.tolist(), strict=True
        )
    ]
