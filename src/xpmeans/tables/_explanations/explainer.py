"""`Explainer`: the explanations of a clustering, each computed on first use."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xpmeans._utils.array_api import Array
from xpmeans.tables._explanations.clustered_table import ClusteredTable
from xpmeans.tables._explanations.exemplars import Exemplar, find_exemplars
from xpmeans.tables._explanations.names import build_cluster_names
from xpmeans.tables._explanations.rules import Rule, build_rules
from xpmeans.tables._explanations.separation import (
    ScaledSample,
    Separation,
    compute_separation,
    draw_scaled_sample,
    get_chosen_separation,
)
from xpmeans.tables._explanations.stability import compute_stability


@dataclass(eq=False)
class Explainer:
    """The source of the result's attributes, the terminal output, the JSON object and the report, so that all agree."""

    table: ClusteredTable
    is_file: bool
    call_tree_function: Callable[..., Any] = operator.call  # the command passes one that uses another process
    _rules_by_cluster: dict[int, Rule] = field(default_factory=dict, init=False)

    @cached_property
    def cluster_names(self) -> list[str]:
        return build_cluster_names(self.table.summary)

    @cached_property
    def exemplars(self) -> list[Exemplar]:
        return find_exemplars(self.table)

    @property
    def rules(self) -> list[Rule]:
        return self.get_rules(range(self.table.k))

    def get_rules(self, clusters: Sequence[int]) -> list[Rule]:
        """Return the rules of those `clusters` that have fitted rows. With a large k, a display needs only a few."""
        clusters = [cluster for cluster in clusters if self.table.fitted_sizes[cluster]]
        if new_clusters := [cluster for cluster in clusters if cluster not in self._rules_by_cluster]:
            rules = build_rules(self.table, new_clusters, self.call_tree_function, is_file=self.is_file)
            self._rules_by_cluster |= {rule.cluster: rule for rule in rules}
        return [self._rules_by_cluster[cluster] for cluster in clusters]

    @cached_property
    def stability(self) -> Array:
        return compute_stability(self.table)

    @cached_property
    def scaled_sample(self) -> ScaledSample:
        return draw_scaled_sample(self.table)

    @cached_property
    def separation(self) -> Separation:
        return get_chosen_separation(self.table) or compute_separation(self.table, self.scaled_sample)
