"""Select a k with the elbow method and with each validity index, and recommend one of the selected values."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._utils.formatting import MIN_SEPARATED_SILHOUETTE
from xpmeans.choosing._scores import SweepScores

LOOKAHEAD_SEGMENTS = 3  # the slope after a k is measured over this many segments of the curve
# Mean cluster sizes. Below the first, the sharpest bend is due to noise; below the second, some sharp bends are.
MIN_MEAN_CLUSTER_SIZE = 3
RELIABLE_MEAN_CLUSTER_SIZE = 20
CLEAR_ELBOW_RATIO = 1.3  # rarely reached by data without clusters
SHARP_ELBOW_RATIO = 2.0  # from this ratio, the elbow was correct in experiments where the other methods were not
MIN_RELATIVE_SILHOUETTE = 2 / 3  # fraction of the best silhouette that an elbow needs to be preferred
MAX_SEGMENTS = 5  # into which data without structure is divided, if the range starts at 2


class Selection(NamedTuple):
    """The k that each method selects, and the ranking of those values."""

    k_by_method: dict[str, int]
    ranked_ks: list[int]  # best first
    elbow_sharpness: float

    @property
    def clear_elbow_k(self) -> int | None:
        return self.k_by_method["elbow"] if self.elbow_sharpness >= CLEAR_ELBOW_RATIO else None

    @property
    def sharp_elbow_k(self) -> int | None:
        return self.k_by_method["elbow"] if self.elbow_sharpness >= SHARP_ELBOW_RATIO else None


class Elbow(NamedTuple):
    """A bend in the curve of log inertia against log k."""

    k: int
    sharpness: float  # ratio of the slopes before and after `k`


def find_elbow(unexplained_variance: Mapping[int, float], n_samples: float) -> Elbow | None:
    """Find the sharpest bend of log inertia against log k. Return None if there are too few values of k.

    Without clusters, that curve is a straight line in any dimension. Of several sharp bends, the last is selected,
    since it resolves nested clusters, and so is a clear bend just after the first split. Without a clear bend, the
    result is the k at which the curve on linear axes is farthest below its chord.

    `unexplained_variance` maps each k > 1, in ascending order, to the within-cluster fraction of the variance.
    """
    ks = np.array([1, *unexplained_variance])
    inertias = np.minimum.accumulate([1, *unexplained_variance.values()])
    if not inertias[-1]:
        return Elbow(int(ks[inertias.argmin()]), np.inf)
    if len(ks) < 3:
        return None
    slopes = -np.diff(np.log(inertias)) / np.diff(np.log(ks))
    slopes_after = [max(slopes[i : i + LOOKAHEAD_SEGMENTS].max(), 1e-100) for i in range(1, len(slopes))]
    mean_sizes = n_samples / ks[1:-1]
    sharpness = slopes[:-1] / slopes_after * (mean_sizes >= min(MIN_MEAN_CLUSTER_SIZE, mean_sizes[0]))
    if ks[1] > 2:  # the bend could be at any untried k below the first one
        sharpness[0] = 0
    is_reliable = (sharpness >= SHARP_ELBOW_RATIO) & (mean_sizes >= RELIABLE_MEAN_CLUSTER_SIZE)
    index = max([sharpness.argmax(), *np.flatnonzero(is_reliable)])
    elbow = Elbow(int(ks[1 + index]), float(sharpness[index]))
    is_clear = elbow.sharpness >= CLEAR_ELBOW_RATIO
    may_be_nested = not is_clear or (elbow.k == 2 and elbow.sharpness < SHARP_ELBOW_RATIO)
    if may_be_nested and (nested := _find_nested_elbow(ks, inertias, n_samples)):
        return nested
    if is_clear:
        return elbow
    distances_below_chord = np.interp(ks, ks[[0, -1]], inertias[[0, -1]]) - inertias
    return Elbow(int(ks[1 + distances_below_chord[1:-1].argmax()]), 1.0)


def _find_nested_elbow(ks: Array, inertias: Array, n_samples: float) -> Elbow | None:
    """Find a clear bend at k = 3 or 4 in the curve from k = 2 on: subclusters that the first split overshadows."""
    if ks[1] != 2:
        return None

    def compute_slope(start: int, stop: int) -> float:
        return max(float(np.log(inertias[start] / inertias[stop]) / np.log(ks[stop] / ks[start])), 1e-100)

    bends = [
        Elbow(int(ks[i]), compute_slope(1, i) / compute_slope(i, i + LOOKAHEAD_SEGMENTS))
        for i in range(2, len(ks) - LOOKAHEAD_SEGMENTS)
        if ks[i] <= 4 and 2 * n_samples >= RELIABLE_MEAN_CLUSTER_SIZE * ks[i]
    ]
    best = max(bends, key=lambda bend: bend.sharpness, default=None)
    return best if best and CLEAR_ELBOW_RATIO <= best.sharpness < SHARP_ELBOW_RATIO else None


def select_k(scores: SweepScores, n_samples: float, *, has_repeated_rows: bool = False) -> Selection:
    """Select a k with each method, and rank the selected values.

    The ranking criteria are, in order: a sharp elbow; the number of votes, in which a weak elbow has none; a clear
    elbow; and the silhouette. With `has_repeated_rows`, `n_samples` counts the distinct rows.
    """
    unexplained_variance = scores.unexplained_variance
    elbow = find_elbow(unexplained_variance, n_samples)
    silhouette = scores.indices["silhouette"]
    calinski_harabasz = scores.indices["calinski_harabasz"]
    davies_bouldin = scores.indices["davies_bouldin"]
    k_by_method = {} if elbow is None else {"elbow": elbow.k}
    k_by_method |= {
        "silhouette": max(silhouette, key=silhouette.__getitem__),
        # With zero within-cluster variance, the formula gives infinity, but the score is 1, as in scikit-learn.
        "calinski_harabasz": max(
            calinski_harabasz, key=lambda k: calinski_harabasz[k] if unexplained_variance[k] else np.inf
        ),
        "davies_bouldin": min(davies_bouldin, key=davies_bouldin.__getitem__),
    }
    elbow_k, sharpness = elbow or (0, 1.0)
    # Every method improves by chance as the clusters approach singletons; the silhouette only if rows are repeated.
    max_trusted_k = (elbow_k or min(silhouette)) if has_repeated_rows else k_by_method["silhouette"]

    def has_vote(method: str, k: int) -> bool:
        may_overfit = k > max_trusted_k and n_samples < RELIABLE_MEAN_CLUSTER_SIZE * k
        if method == "elbow":
            return sharpness >= (SHARP_ELBOW_RATIO if may_overfit else CLEAR_ELBOW_RATIO)
        return not may_overfit

    votes = Counter(k for method, k in k_by_method.items() if has_vote(method, k))

    def get_sort_key(k: int) -> tuple[float, ...]:
        is_sharp_elbow = k == elbow_k and sharpness >= SHARP_ELBOW_RATIO
        is_clear_elbow = k == elbow_k and sharpness >= CLEAR_ELBOW_RATIO
        return is_sharp_elbow, votes[k], is_clear_elbow and _has_competitive_silhouette(scores, k), silhouette[k]

    return Selection(k_by_method, sorted(votes or [max_trusted_k], key=get_sort_key, reverse=True), sharpness)


def recommend_k(scores: SweepScores, selection: Selection, *, is_structured: bool) -> int:
    """Return the best k of 2 or more: the top-ranked one, unless the elbow resolves more or there is no structure."""
    silhouette = scores.indices["silhouette"]
    best_k = selection.ranked_ks[0]
    elbow_k = selection.k_by_method.get("elbow", 0)
    is_clear_elbow = selection.clear_elbow_k is not None
    if is_structured:
        # The three indices favor the coarsest split of nested clusters, so their agreement on it is weak evidence.
        is_overlapping_pair = best_k == 2 and silhouette[best_k] < MIN_SEPARATED_SILHOUETTE
        is_supported = elbow_k in selection.ranked_ks if is_clear_elbow else is_overlapping_pair
        return elbow_k if best_k < elbow_k and is_supported and _is_usable(scores, elbow_k) else best_k
    max_k = min(silhouette) + MAX_SEGMENTS - 2
    small_ks = [k for k in selection.k_by_method.values() if k <= max_k and _is_usable(scores, k)]
    return elbow_k if is_clear_elbow and elbow_k in small_ks else max(small_ks, default=min(silhouette))


def find_alternative_k(scores: SweepScores, selection: Selection, best_k: int | None) -> int | None:
    """Return the best-ranked other k that the silhouette or a clear elbow selects, if it is a usable clustering."""
    supported_ks = selection.k_by_method.get("silhouette"), selection.clear_elbow_k
    return next((k for k in selection.ranked_ks if k != best_k and k in supported_ks and _is_usable(scores, k)), None)


def _has_competitive_silhouette(scores: SweepScores, k: int) -> bool:
    """Return whether the silhouette score of `k` is not far below the best one."""
    silhouette = scores.indices["silhouette"]
    return silhouette[k] >= MIN_RELATIVE_SILHOUETTE * max(silhouette.values())


def _is_usable(scores: SweepScores, k: int) -> bool:
    return _has_competitive_silhouette(scores, k) and scores.cluster_sizes[k].min() >= MIN_MEAN_CLUSTER_SIZE
