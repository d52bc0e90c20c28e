"""Statistics of a numeric column. Those of its chunks can be merged with `+`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans._utils.formatting import MAX_LISTED_ITEMS
from xpmeans._utils.parallel import split_range

# Numbers that commonly stand for a missing value.
SENTINEL_PATTERN = re.compile(r"-1|-9+(\.9+)?|99+(\.9+)?|-?(888+|777+)|-\d00+|-32768|32767|65535")


@dataclass(frozen=True)
class ValueRange:
    """The count, minimum and maximum of a set of values."""

    count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf

    @classmethod
    def from_values(cls, values: Array) -> ValueRange:
        """Compute the range of a one-dimensional array, which may be empty."""
        return cls(len(values), float(values.min()), float(values.max())) if len(values) else cls()

    @property
    def safe_scale(self) -> float:
        """A divisor that keeps the squared values from overflowing or underflowing.

        It is a power of two, so the division is exact.
        """
        max_abs = max(self.maximum, -self.minimum)
        return 1.0 if 1e-100 < max_abs < 1e100 else 2.0 ** (math.frexp(max_abs)[1] - 1)

    @property
    def has_integer_bounds(self) -> bool:
        """Whether the minimum and the maximum are both integers."""
        return self.minimum.is_integer() and self.maximum.is_integer()

    @property
    def sentinel_candidates(self) -> list[float]:
        """Those of the minimum and the maximum that look like a missing-value sentinel, such as -999."""
        return [bound for bound in (self.minimum, self.maximum) if SENTINEL_PATTERN.fullmatch(f"{bound:.12g}")]

    def __add__(self, other: ValueRange) -> ValueRange:
        return ValueRange(self.count + other.count, min(self.minimum, other.minimum), max(self.maximum, other.maximum))


@dataclass(frozen=True)
class ColumnStats:
    """The range, mean and standard deviation of the non-missing values of a column."""

    n_rows: int = 0  # including rows with missing values
    value_range: ValueRange = ValueRange()
    mean: float = 0.0
    std: float = 0.0
    total_weight: float = 0.0  # of the non-missing values; their count if the rows have no weights
    # For each sentinel candidate, the range of the other values.
    ranges_without_sentinel: dict[float, ValueRange] = field(default_factory=dict)

    @classmethod
    def from_values(cls, values: Array, n_rows: int, weights: Array | None = None) -> ColumnStats:
        """Compute the statistics of `values`, the non-missing values of a column with `n_rows` rows.

        `weights` are the positive weights of `values`.
        """
        value_range = ValueRange.from_values(values)
        if not value_range.count:
            return cls(n_rows)
        scale = value_range.safe_scale
        scaled = values if scale == 1 else values / scale
        total_weight = len(scaled) if weights is None else float(weights.sum())

        def compute_mean(get_terms: Callable[[Array], Array]) -> float:
            if weights is None:
                chunks = split_range(len(scaled), 2**15)
                return math.fsum(get_terms(scaled[chunk]).sum() for chunk in chunks) / total_weight
            return float((get_terms(scaled) * (weights / total_weight)).sum())

        mean = min(max(compute_mean(np.asarray), value_range.minimum / scale), value_range.maximum / scale)
        variance = compute_mean(lambda chunk: np.square(chunk - mean))
        other_ranges = {
            sentinel: ValueRange.from_values(values[values != sentinel]) for sentinel in value_range.sentinel_candidates
        }
        return cls(n_rows, value_range, mean * scale, math.sqrt(variance) * scale, total_weight, other_ranges)

    def __add__(self, other: ColumnStats) -> ColumnStats:
        """Merge with the update of Chan, Golub and LeVeque, rearranged so that no square or difference overflows."""
        merged_range = self.value_range + other.value_range
        total_weight = self.total_weight + other.total_weight
        self_weight = self.total_weight / (total_weight or 1)
        other_weight = other.total_weight / (total_weight or 1)
        half_delta = other.mean / 2 - self.mean / 2
        mean = self.mean + half_delta * other_weight + half_delta * other_weight if self_weight else other.mean
        merged_std = math.hypot(
            self.std * math.sqrt(self_weight),
            other.std * math.sqrt(other_weight),
            half_delta * math.sqrt(4 * self_weight * other_weight),
        )
        # A bound of the merged range is either a bound of an operand, or does not occur in that operand.
        other_ranges = {
            sentinel: self.ranges_without_sentinel.get(sentinel, self.value_range)
            + other.ranges_without_sentinel.get(sentinel, other.value_range)
            for sentinel in merged_range.sentinel_candidates
        }
        return ColumnStats(self.n_rows + other.n_rows, merged_range, mean, merged_std, total_weight, other_ranges)


@dataclass(frozen=True)
class InvalidCells:
    """The cells of a numeric column that cannot be parsed as numbers."""

    count: int = 0
    examples: tuple[str, ...] = ()  # descriptions of the first few, such as "'abc' in row 3"

    def __add__(self, other: InvalidCells) -> InvalidCells:
        return InvalidCells(self.count + other.count, (self.examples + other.examples)[:MAX_LISTED_ITEMS])
