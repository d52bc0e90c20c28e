"""The explanations as phrases, which the terminal, notebooks and the report share."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from xpmeans._utils.formatting import describe_separation, format_list
from xpmeans.tables._explanations.explainer import Explainer
from xpmeans.tables._explanations.rules import Rule
from xpmeans.tables._explanations.stability import describe_stability
from xpmeans.tables._formatting import MAX_NAME_LENGTH, format_percentage, truncate_end, truncate_name

MAX_RULE_LENGTH = 600


class ClusterDescription(NamedTuple):
    """The explanations of one cluster. A cluster without fitted rows has no rule and no exemplars."""

    name: str
    rule: str
    rule_scores: str
    exemplar_names: list[str]
    stability: str


def build_cluster_descriptions(explainer: Explainer, clusters: list[int]) -> list[ClusterDescription]:
    """Return the description of each of `clusters`."""
    listed_clusters = set(clusters)
    exemplars = [exemplar for exemplar in explainer.exemplars if exemplar.cluster in listed_clusters]
    names = explainer.table.format_row_names(
        np.array([exemplar.row for exemplar in exemplars], int), [exemplar.name for exemplar in exemplars]
    )
    names_by_cluster = defaultdict[int, list[str]](list)
    for exemplar, name in zip(exemplars, names, strict=True):
        names_by_cluster[exemplar.cluster].append(name)
    similarities = explainer.stability.tolist()
    # The rules come last, because the command imports scikit-learn for them in the meantime.
    rules = {rule.cluster: _format_rule(rule) for rule in explainer.get_rules(clusters)}
    return [
        ClusterDescription(
            explainer.cluster_names[cluster],
            *rules.get(cluster, ("", "")),
            names_by_cluster[cluster],
            _format_stability(similarities[cluster]),
        )
        for cluster in clusters
    ]


def _format_rule(rule: Rule) -> tuple[str, str]:
    """Return the rule's text, with very long names shortened, and its scores."""
    text = re.sub(rf"\S{{{MAX_NAME_LENGTH + 1},}}", lambda match: truncate_name(match[0]), rule.rule)
    scores = f"precision {format_percentage(rule.precision)}, recall {format_percentage(rule.recall)}"
    return truncate_end(text, MAX_RULE_LENGTH), scores


def _format_stability(similarity: float) -> str:
    word = describe_stability(similarity)
    return word if math.isnan(similarity) else f"{similarity:.2f} ({word})"


def build_verdicts(explainer: Explainer) -> dict[str, str]:
    """Return a sentence on separation and one on stability, by heading. One cluster has neither."""
    if explainer.table.k == 1:
        return {}
    verdicts = {}
    silhouette = explainer.separation.silhouette
    choice = explainer.table.summary.choice
    if choice and not choice.structured:
        from xpmeans.choosing._density_dips import is_outlier_split  # imports scikit-learn

        verdict = "There are no gaps between the clusters: they are segments of a continuum"
        if is_outlier_split(explainer.table.fitted_sizes):
            verdict = "The clusters only separate a few outliers from the other rows"
    else:
        verdict = f"The clusters are {describe_separation(silhouette)}"
    if not math.isnan(silhouette):
        verdicts["Separation"] = f"{verdict} (silhouette {silhouette:z.2f})."
    return verdicts | {"Stability": _summarize_stability(explainer.stability.tolist())}


def _summarize_stability(similarities: list[float]) -> str:
    """Return the sentence that says which clusters recur when the rows are resampled."""
    clusters_by_word = defaultdict[str, list[int]](list)
    for cluster, similarity in enumerate(similarities):
        clusters_by_word[describe_stability(similarity)].append(cluster)
    phrases = []
    for word in "stable", "borderline", "unstable":
        clusters = clusters_by_word[word]
        if len(clusters) == len(similarities):
            phrases.append(f"every cluster is {word}")
        elif clusters:
            subject = f"cluster {clusters[0]} is" if len(clusters) == 1 else f"clusters {format_list(clusters)} are"
            phrases.append(f"{subject} {word}")
    return f"When the rows are resampled and clustered again, {'; '.join(phrases)}."
