"""The summary of a clustering in the table's original units."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from xpmeans._utils.array_api import Array

if TYPE_CHECKING:
    from xpmeans.choosing import Choice


class ProfileEntry(NamedTuple):
    """One cluster compared with all rows, in one column.

    The field names are public: they are the column names of `TableClustering.profile`.
    """

    cluster: int
    column: str
    used: bool  # whether the column is a feature, or is only reported per cluster
    category: str | None  # for a categorical column, the cluster's most over-represented category
    value: float  # the cluster's mean, or the fraction of its rows in that category
    overall: float  # the same statistic over all rows
    effect: float  # value - overall, in standard deviations of all rows


@dataclass(frozen=True, eq=False)
class ClusteringSummary:
    """The labels, centers, profile and notes of a clustering."""

    source_name: str  # the file name without its directory, or "the table"
    labels: Array  # (n_rows,) int32; -1 for a row in which every feature is missing
    sizes: list[int]
    centers: dict[str, list[Any]]  # by column, for each cluster: a float in original units, or a category or None
    profile_entries: list[ProfileEntry]  # sorted by cluster, then by descending absolute effect
    notes: list[str]
    inertia: float
    choice: Choice | None  # set if k was "auto"; its `ks` start at 2, and its `best_k` is k
    metric_options: dict[str, Any]  # `metric` and `p`, for the silhouette
    resources: dict[str, Any]  # `device`, `working_memory` and `n_threads`, for the validity indices

    @property
    def k(self) -> int:
        """The number of clusters."""
        return len(self.sizes)
