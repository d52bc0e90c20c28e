"""Formatting of the results as Markdown tables."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .inputs import SHAPES, Shape
from .timing import Timing


class Result(NamedTuple):
    """The timings of one call at one size."""

    call: str
    size: str
    shape: Shape
    timings: list[Timing]  # xpmeans first, then the baselines

    @property
    def xpmeans_timing(self) -> Timing:
        return self.timings[0]

    @property
    def fastest_baseline(self) -> Timing | None:
        return min(
            (timing for timing in self.timings[1:] if timing.seconds), key=lambda timing: timing.seconds, default=None
        )

    @property
    def speedup(self) -> float:
        """The fastest baseline's time divided by xpmeans' time: 0 if xpmeans failed, infinite without a baseline."""
        if self.xpmeans_timing.error:
            return 0
        return self.fastest_baseline.seconds / self.xpmeans_timing.seconds if self.fastest_baseline else math.inf

    @property
    def speedup_text(self) -> str:
        return f"{self.speedup:.{2 if self.speedup < 1 else 1}f}x" if 0 < self.speedup < math.inf else ""

    @property
    def score_difference_text(self) -> str:
        """The difference between xpmeans' score and the fastest baseline's, relative to the latter."""
        score = self.xpmeans_timing.score
        baseline_score = self.fastest_baseline and self.fastest_baseline.score
        if score is None or not baseline_score:
            return ""
        return "same" if math.isclose(score, baseline_score, rel_tol=1e-5) else f"{score / baseline_score - 1:+.2%}"


def format_milliseconds(timing: Timing | None) -> str:
    if timing is None or timing.error:
        return "failed" if timing else ""
    return f"{1e3 * timing.seconds:,.0f}" if timing.seconds >= 0.1 else f"{1e3 * timing.seconds:.3g}"


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_speedup_table(results: Iterable[Result]) -> str:
    """Format one row per result, with the lowest speedup first."""

    def format_row(result: Result) -> list[str]:
        baseline = result.fastest_baseline
        times = (
            format_milliseconds(result.xpmeans_timing),
            baseline.library if baseline else "",
            format_milliseconds(baseline),
        )
        return [
            result.call,
            result.size,
            f"{result.shape[0]:,}",
            *times,
            result.speedup_text,
            result.score_difference_text,
        ]

    header = "Call", "Size", "Rows", "xpmeans, ms", "Fastest baseline", "Baseline, ms", "Speedup", "Score difference"
    return format_markdown_table(header, map(format_row, sorted(results, key=lambda result: result.speedup)))


def format_compact_table(results: Iterable[Result]) -> str:
    """Format one row per call and one column per size, with xpmeans' ms, the speedup and any score difference."""
    cells: dict[str, dict[str, str]] = {}
    for result in results:
        fields = (
            format_milliseconds(result.xpmeans_timing),
            result.speedup_text,
            result.score_difference_text.replace("same", ""),
        )
        cells.setdefault(result.call, {})[result.size] = ", ".join(filter(None, fields))
    sizes = [size for size in SHAPES if any(size in row for row in cells.values())]
    return format_markdown_table(
        ["Call", *sizes], ([call, *(row.get(size, "") for size in sizes)] for call, row in cells.items())
    )
