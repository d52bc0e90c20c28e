"""A short, unique name for each cluster, made from its main traits."""

from collections import Counter

from xpmeans.tables._formatting import MIN_NOTABLE_EFFECT, truncate_name
from xpmeans.tables._summary import ClusteringSummary, ProfileEntry

MIN_TRAITS = 2
MAX_TRAITS = 4
MIN_FEATURES_FOR_COMMON_TRAIT = 5
MIN_LARGE_EFFECT = 1.5  # in standard deviations
MIN_RELATIVE_EFFECT = 0.4  # a trait is secondary below this fraction of the cluster's largest effect


def build_cluster_names(summary: ClusteringSummary) -> list[str]:
    """Return names such as "High income, low age", from the features with the largest effects.

    Clusters that would share a name get more traits, and as a last resort their number.
    """
    entries_by_cluster = [list[ProfileEntry]() for _ in summary.sizes]
    for entry in summary.profile_entries:
        effect = abs(entry.effect) if entry.category is None else entry.effect
        if entry.used and effect >= MIN_NOTABLE_EFFECT:
            entries_by_cluster[entry.cluster].append(entry)
    names = [
        _format_common_trait(entries, len(summary.centers)) or _format_name(_select_main_traits(entries))
        for entries in entries_by_cluster
    ]
    for n_traits in range(MIN_TRAITS, MAX_TRAITS + 1):
        counts = Counter(names)
        names = [
            _format_name(entries[:n_traits]) if counts[name] > 1 else name
            for name, entries in zip(names, entries_by_cluster, strict=True)
        ]
    names = [name if size else "Empty" for name, size in zip(names, summary.sizes, strict=True)]
    counts = Counter(names)
    return [f"{name} ({cluster})" if counts[name] > 1 else name for cluster, name in enumerate(names)]


def _format_common_trait(entries: list[ProfileEntry], n_features: int) -> str | None:
    """Return "High in every column" or its opposite if many features differ alike: any two would be arbitrary."""
    if len(entries) < max(n_features, MIN_FEATURES_FOR_COMMON_TRAIT) or any(entry.category for entry in entries):
        return None
    if min(entry.effect / entries[0].effect for entry in entries) < MIN_RELATIVE_EFFECT:
        return None
    return f"{_get_adjective(entries[-1].effect).capitalize()} in every column"


def _get_adjective(effect: float) -> str:
    return f"{'very ' * (abs(effect) >= MIN_LARGE_EFFECT)}{'high' if effect > 0 else 'low'}"


def _select_main_traits(entries: list[ProfileEntry]) -> list[ProfileEntry]:
    """Return the first `MIN_TRAITS` of `entries`, without those that the first one dominates."""
    return [
        entry for entry in entries[:MIN_TRAITS] if abs(entry.effect) >= MIN_RELATIVE_EFFECT * abs(entries[0].effect)
    ]


def _format_name(entries: list[ProfileEntry]) -> str:
    """Join the traits. Consecutive ones with the same adjective share it, as in "High income and spending"."""
    name = ""
    previous_adjective = None
    for entry in entries:
        column = truncate_name(entry.column)
        adjective = None
        if entry.category is not None:
            name += f"{', ' if name else ''}{column}: {truncate_name(entry.category)}"
        else:
            adjective = _get_adjective(entry.effect)
            if adjective == previous_adjective:
                name += f" and {column}"
            else:
                name += f", {adjective} {column}" if name else f"{adjective.capitalize()} {column}"
        previous_adjective = adjective
    return name or "Near the average"
