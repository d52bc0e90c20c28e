"""Per-cluster display data (name, size, color and marker), and stratified sampling of rows."""

from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from xpmeans._encoding.labels import encode_labels, encode_row_labels
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._utils.sampling import sample_by_cluster
from xpmeans.plot._models import get_fitted_attribute

# Petroff's colorblind-safe sequence ("petroff10" in Matplotlib), reordered so that the grays come late.
COLORS = ("#3f90da", "#ffa90e", "#bd1f01", "#92dadd", "#832db6", "#b9ac70", "#e76300", "#717581", "#a96b59", "#94a4a2")
MARKERS = "os^DvPX<>"
N_STYLES = len(COLORS) * len(MARKERS)  # the lengths are coprime, so cycling through both gives every combination
UNASSIGNED_COLOR = "#c8c8c8"
UNASSIGNED_MARKER = "."
MAX_NAME_LENGTH = 32


class ClusterInfo(NamedTuple):
    """Encoded labels and display data. All fields except `codes` have one item per distinct label."""

    codes: Array  # (n_samples,) NumPy indices into the other fields
    sizes: Array
    names: list[str]
    integer_labels: list[int] | None  # the distinct labels, if all are integers
    colors: list[str]
    markers: list[str]

    @classmethod
    def from_labels(cls, labels: Any, n_samples: int | None = None) -> ClusterInfo:
        """Encode a sequence of labels, or a fitted model's `labels_`. If given, `n_samples` is the required length."""
        labels = get_fitted_attribute(labels, "labels_", "labels")
        encoded = encode_labels(labels) if n_samples is None else encode_row_labels(labels, n_samples)
        codes, unique_labels, sizes = map(to_numpy, encoded)
        if not len(codes):
            raise ValueError("labels is empty; pass at least one label.")
        integer_labels = [int(label) for label in unique_labels] if all(map(_is_integer, unique_labels)) else None
        style_indices: list[int] | range
        if integer_labels and integer_labels[0] >= -1 and integer_labels[-1] < N_STYLES:
            # The label itself selects the style, so a plot of a subset of the rows matches a plot of all rows.
            style_indices = integer_labels
        else:
            first_index = -1 if integer_labels and integer_labels[0] == -1 else 0
            style_indices = range(first_index, first_index + len(sizes))
        colors = [COLORS[index % len(COLORS)] if index >= 0 else UNASSIGNED_COLOR for index in style_indices]
        markers = [MARKERS[index % len(MARKERS)] if index >= 0 else UNASSIGNED_MARKER for index in style_indices]
        names = [format_display_name(label) for label in integer_labels or unique_labels]
        return cls(codes, sizes, names, integer_labels, colors, markers)

    def select_rows(self, is_selected: Array) -> ClusterInfo:
        """Return the same clusters with only the rows in the mask `is_selected`. A cluster may become empty."""
        codes = self.codes[is_selected]
        return self._replace(codes=codes, sizes=np.bincount(codes, minlength=len(self.sizes)))

    def drop_empty_clusters(self) -> ClusterInfo:
        """Return the clusters that have rows, with their names and styles."""
        is_kept = self.sizes > 0
        display_data: list[Any] = [values and list(compress(values, is_kept)) for values in self[2:]]
        codes = (np.cumsum(is_kept) - 1)[self.codes]
        return ClusterInfo(codes, self.sizes[is_kept], *display_data)

    @property
    def assigned_indices(self) -> Array:
        """The indices of all clusters except label -1, which marks unassigned rows."""
        return np.flatnonzero([marker != UNASSIGNED_MARKER for marker in self.markers])


def _is_integer(label: Any) -> bool:
    return isinstance(label, Real) and not isinstance(label, bool) and float(label).is_integer()


def format_display_name(name: Any) -> str:
    """Return `name` on one line, with at most `MAX_NAME_LENGTH` characters.

    The middle is elided, because names often differ only in their prefix or suffix.
    """
    text = " ".join(str(name).split())
    half_length = MAX_NAME_LENGTH // 2
    return text if len(text) <= MAX_NAME_LENGTH else f"{text[:half_length]}…{text[1 - half_length :]}"


def sample_stratified_rows(clusters: ClusterInfo, n_rows: int, *, min_per_cluster: int) -> Array:
    """Call `sample_by_cluster` for `clusters`."""
    return sample_by_cluster(clusters.codes, clusters.sizes, n_rows, min_per_cluster=min_per_cluster)
