"""The result of `choose_k`, and its text summary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xpmeans._estimators.kmeans import KMeans
from xpmeans._utils.array_api import Array
from xpmeans._utils.formatting import describe_separation, format_list
from xpmeans._validation.criteria import Criterion
from xpmeans.choosing._density_dips import is_outlier_split
from xpmeans.choosing._selection import CLEAR_ELBOW_RATIO, SHARP_ELBOW_RATIO

MIN_REPORTED_IMPUTED_FRACTION = 0.05


def format_score_name(score_name: str) -> str:
    """Convert a key of `Choice.scores` to its display name: "davies_bouldin" becomes "Davies-Bouldin"."""
    return score_name.replace("_", "-").title()


@dataclass(frozen=True, repr=False, eq=False)
class Choice:
    """The result of `choose_k`: the recommended k, the scores and the fitted models.

    Attributes
    ----------
    best_k : int
        The recommended number of clusters. It is 1 if the data has no cluster structure, `ks` contains 1, and
        `criterion` is "auto".
    best_split_k : int or None
        The best k of 2 or more; None if none could be scored. Like `structured` and `picks`, it does not depend on
        whether `ks` contains 1.
    criterion : str
        "auto", or the key of `picks` that selected `best_k`.
    ks : tuple of int
        The candidate values of k, in the given order, without duplicates.
    scores : dict of ndarray of shape (len(ks),)
        The keys are "inertia", "silhouette", "calinski_harabasz" and "davies_bouldin". An index is NaN where it is
        undefined: for k == 1, for k == n_samples, and if k exceeds the number of distinct rows.
    picks : dict of int
        The k selected by "elbow" and by each index. A method that has no valid candidate is omitted.
    structured : bool
        Whether the clusters pass the test for cluster structure. If not, they may be segments of a unimodal
        distribution.
    elbow_sharpness : float
        The ratio of the slopes of log inertia against log k before and after the elbow; 1 if there is no clear elbow.
    silhouette_rows : int or None
        The number of rows from which the silhouettes were estimated; None if they are exact. They are within 0.01
        unless `X` has missing values.
    """

    best_k: int
    best_split_k: int | None
    criterion: Criterion
    ks: tuple[int, ...]
    scores: dict[str, Array]
    picks: dict[str, int]
    structured: bool
    elbow_sharpness: float
    silhouette_rows: int | None
    _alternative_k: int | None
    _oversplit_k: int | None
    _imputed_fraction: float
    _cluster_sizes: Array  # for `best_split_k`
    _models: dict[int, Any]

    @property
    def separation(self) -> str | None:
        """How distinct `best_split_k` clusters are: "well separated", "moderately separated" or "overlapping"."""
        if self.best_split_k is None:
            return None
        return describe_separation(self._get_silhouette(self.best_split_k), is_structured=self.structured)

    def model(self, k: int | None = None) -> KMeans:
        """Return the fitted model for `k`, which must be in `ks`. The default is `best_k`.

        For a table with categories, it is a `MixedKMeans`.
        """
        if k is not None and k not in self._models:
            raise ValueError(f"k={k!r} was not tried; ks is {self._format_ks()}.")
        return self._models[self.best_k if k is None else k]

    def plot(self, ax: Any = None) -> Any:
        """Plot the elbow and silhouette curves, and mark the selected k. `ax` and the result are pairs of axes."""
        from xpmeans.plot import curves  # Matplotlib is optional, and slow to import

        return curves(self, ax=ax)

    def __repr__(self) -> str:
        return "\n".join([f"Best k: {self.best_k} (tried {self._format_ks()})", *self.reasons()])

    def reasons(self) -> list[str]:
        """Return sentences on the selection of k, on cluster structure and separation, and any caveats."""
        k = self.best_split_k
        if k is None:
            return ["No scores were computed: no k in ks satisfies 1 < k < n_samples and k <= n_distinct_rows."]
        if self.best_k == 1:
            lines = [self._describe_structure(k), f"The best k above 1 is {k}, {self._describe_selection(k)}."]
        else:
            selection = self._describe_selection(k)
            lines = [f"{selection[0].upper()}{selection[1:]}.", self._describe_structure(k)]
        return [*lines, *self._iter_caveats(k)]

    def _format_ks(self) -> str:
        """Format `ks` as a range if it has more than two consecutive values, and otherwise as a list."""
        is_range = len(self.ks) == max(self.ks) - min(self.ks) + 1 > 2
        return f"{min(self.ks)} to {max(self.ks)}" if is_range else ", ".join(map(str, self.ks))

    def _get_silhouette(self, k: int) -> float:
        return float(self.scores["silhouette"][self.ks.index(k)])

    def _describe_selection(self, k: int) -> str:
        """Return the phrase that explains `k`, which is `best_split_k`."""
        if self.criterion != "auto":
            return f"selected by {self._format_method(self.criterion)}, the requested criterion"
        if self._oversplit_k:
            return f"selected by the gaps between the clusters, which k={self._oversplit_k} only cuts into segments"
        if k not in self.picks.values():
            return "selected as the coarsest division, since no method suggests a usable k"
        return f"selected by {self._format_methods(k)}"

    def _describe_structure(self, k: int) -> str:
        """Return the sentence on the test for structure, and on the separation of `k` clusters."""
        score = f"silhouette score {self._get_silhouette(k):.2f}"
        if self.structured:
            conjunction = "but" if self.separation == "overlapping" else "and"
            return f"The data has cluster structure, {conjunction} the {k} clusters are {self.separation} ({score})."
        if is_outlier_split(self._cluster_sizes):
            return f"The data shows no cluster structure: {k} clusters only separate a few outliers from the rest."
        if self.best_k == 1:
            return "The data shows no cluster structure: no gaps divide it into natural groups."
        return f"The {k} clusters are segments of a continuum ({score}): the data shows no cluster structure."

    def _iter_caveats(self, k: int) -> Iterator[str]:
        """Yield a plausible alternative to `k`, and warnings about untried values, outliers and estimates."""
        if self.structured and self._alternative_k and not self._oversplit_k:
            yield f"Also plausible: k={self._alternative_k}, selected by {self._format_methods(self._alternative_k)}."
        if self.structured and k == max(self.ks) and self.scores["inertia"][self.ks.index(k)] > 0:
            yield f"k={k} is the largest k tried, so a larger k may be better."
        if self.structured and k > 2 and k - 1 not in self.ks:
            yield f"k={k - 1} was not tried, so a smaller k may be better."
        if (min_size := self._cluster_sizes.min()) <= 2:
            row_count = "one row" if min_size == 1 else "two rows"
            yield f"The smallest cluster has only {row_count}; check for outliers."
        if self._imputed_fraction >= MIN_REPORTED_IMPUTED_FRACTION:
            yield f"For the validity indices, the {self._imputed_fraction:.0%} of values that are missing were imputed."
        if self.silhouette_rows:
            yield f"Silhouettes are estimated from a sample of {self.silhouette_rows:,} rows."

    def _format_methods(self, k: int) -> str:
        """Format the names of the methods that selected `k` as an English list."""
        return format_list(self._format_method(method) for method, selected_k in self.picks.items() if selected_k == k)

    def _format_method(self, method: str) -> str:
        if method != "elbow":
            return "the silhouette" if method == "silhouette" else format_score_name(method)
        if self.elbow_sharpness >= SHARP_ELBOW_RATIO:
            return "the sharp elbow"
        return "the elbow" if self.elbow_sharpness >= CLEAR_ELBOW_RATIO else "the weak elbow"
