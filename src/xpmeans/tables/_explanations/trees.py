"""Candidate rules from a decision tree."""

from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    """One step from a tree node to a child."""

    feature_index: int
    threshold: float
    is_left: bool  # the left child has the values up to `threshold`
    includes_missing: bool

    def evaluate(self, values: np.ndarray) -> np.ndarray:
        """Return the mask of the `values` that take this step."""
        return np.where(np.isnan(values), self.includes_missing, (values <= self.threshold) == self.is_left)


def find_best_paths(X: np.ndarray, is_member: np.ndarray, weights: np.ndarray, max_depth: int) -> list[list[Split]]:
    """Fit a tree that separates the members from the other rows. Return the path with the best F1 score at each depth.

    X : (n_samples, n_features) float32, with NaN for missing values.
    is_member, weights : (n_samples,)
    """
    from sklearn.tree import DecisionTreeClassifier  # slow to import

    classifier = DecisionTreeClassifier(criterion="entropy", max_depth=max_depth, random_state=0)
    tree = classifier.fit(X, is_member, sample_weight=weights).tree_
    node_weights = tree.weighted_n_node_samples
    member_weights = tree.value[:, 0, -1] * node_weights
    scores = member_weights / (node_weights + member_weights[0])
    best_paths = []
    paths_by_node: dict[int, list[Split]] = {0: []}
    while paths_by_node := {
        child: [*path, Split(tree.feature[node], tree.threshold[node], is_left, missing_goes_left == is_left)]
        for node, path in paths_by_node.items()
        for missing_goes_left in [bool(tree.missing_go_to_left[node])]
        for child, is_left in ((tree.children_left[node], True), (tree.children_right[node], False))
        if child >= 0
    }:
        best_paths.append(paths_by_node[max(paths_by_node, key=lambda node: scores[node])])
    return best_paths
