"""A clustering's summary as text for a terminal, HTML for a notebook, or a dictionary for JSON."""

import shutil
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, Literal, NamedTuple

import numpy as np

from xpmeans.tables._explanations.explainer import Explainer
from xpmeans.tables._formatting import (
    describe_cluster,
    escape_unprintable,
    format_center_values,
    format_count,
    format_percentage,
    truncate_end,
)
from xpmeans.tables._report.descriptions import build_cluster_descriptions, build_verdicts
from xpmeans.tables._summary import ClusteringSummary

type Alignment = Literal["left", "right"]

MAX_CLUSTERS = 30
MAX_COLUMNS = 40
MAX_CELL_LENGTH = 36
MAX_LINE_WIDTH = 120


class ClusterOverview(NamedTuple):
    """The text that describes one cluster."""

    label: str
    size: str
    percentage: str
    name: str
    details: dict[str, str]  # by heading


def format_summary_text(explainer: Explainer) -> str:
    """Format the heading, the verdicts, the explanations of each cluster and the centers for a terminal."""
    summary = explainer.table.summary
    lines = [escape_unprintable(_format_heading(summary))]
    for heading, sentence in build_verdicts(explainer).items():
        lines += _wrap_text(sentence, prefix=f"{heading + ':':<12}")
    for overview in _iter_cluster_overviews(explainer):
        lines += [
            "",
            *_wrap_text(overview.name, prefix=f"{overview.label:>3}  {overview.size} ({overview.percentage}): "),
        ]
        for heading, text in overview.details.items():
            prefix = f"     {heading:<11}"
            # A rule is not wrapped, so that it can be copied.
            lines += [prefix + escape_unprintable(text)] if heading == "Rule" else _wrap_text(text, prefix)
    return "\n".join([*lines, "", *_format_center_lines(summary.centers)])


def format_model_text(centers: dict[str, list[Any]]) -> str:
    """Format a model's centers, given by column name, for a terminal."""
    cluster_count = format_count(_count_clusters(centers), "cluster")
    column_count = format_count(len(centers), "column")
    return "\n".join([f"A model of {cluster_count} in {column_count}", *_format_center_lines(centers)])


def format_notes(notes: Sequence[str]) -> str:
    """Format one note per line. Lines are not wrapped, so that a text search matches a whole note."""
    return "\n".join(f"Note: {escape_unprintable(note)}" for note in notes)


def format_summary_html(explainer: Explainer) -> str:
    """Format the content of `format_summary_text` and the notes as an HTML fragment for a notebook."""
    summary = explainer.table.summary
    heading = _escape_for_notebook(_format_heading(summary))
    verdicts = "".join(f"<p>{name}: {sentence}</p>" for name, sentence in build_verdicts(explainer).items())
    rows = [
        (*overview[:3], "\n".join([overview.name, *map(": ".join, overview.details.items())]))
        for overview in _iter_cluster_overviews(explainer)
    ]
    overview = _format_html_table([("Cluster", "Size", "Percent", "Description"), *rows], last_alignment="left")
    centers = _format_html_table(_build_center_rows(summary.centers), last_alignment="right")
    notices = "".join(f"<p>{notice}</p>" for notice in _iter_truncation_notices(summary.centers))
    notes = "".join(f"<li>{_escape_for_notebook(note)}</li>" for note in summary.notes)
    return f"<div><p><strong>{heading}</strong></p>{verdicts}{overview}{centers}{notices}<ul>{notes}</ul></div>"


def convert_summary_to_dict(explainer: Explainer) -> dict[str, Any]:
    """Return the object that `xpmeans cluster --json` prints."""
    summary = explainer.table.summary
    centers = summary.centers
    return {
        "k": summary.k,
        "rows": len(summary.labels),
        "columns": list(centers),
        "sizes": summary.sizes,
        "centers": [dict(zip(centers, values, strict=True)) for values in zip(*centers.values(), strict=True)],
        "inertia": summary.inertia,
        "cluster_names": explainer.cluster_names,
        "exemplars": [exemplar._asdict() for exemplar in explainer.exemplars],
        "stability": explainer.stability.tolist(),
        "silhouette": explainer.separation.silhouette,
        "rules": [rule._asdict() for rule in explainer.rules],
        "outliers": np.flatnonzero(explainer.table.dataset.outliers).tolist(),
        "notes": summary.notes,
    }


def format_text_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the lines of a table whose first column is left-aligned and whose other columns are right-aligned.

    A table that is wider than the terminal is split into blocks, each of which repeats the first column.
    """
    first_column, *other_columns = (
        _pad_column(column, "right" if index else "left") for index, column in enumerate(zip(*rows, strict=True))
    )
    lines = first_column
    for column in other_columns:
        if lines is not first_column and _get_display_width(lines[0] + column[0]) + 2 > _get_line_width():
            yield from (*lines, "")
            lines = first_column
        lines = [f"{line}  {cell}" for line, cell in zip(lines, column, strict=True)]
    yield from lines


def _format_html_table(rows: Sequence[Sequence[str]], *, last_alignment: Alignment) -> str:
    """Format `rows`, the first of which is the header. All columns before the last are right-aligned."""

    def format_row(row: Sequence[str], tag: Literal["th", "td"]) -> str:
        alignments = [*["right"] * (len(row) - 1), last_alignment]
        cells = "".join(
            f'<{tag} style="text-align:{alignment}">{_escape_for_notebook(cell)}</{tag}>'
            for cell, alignment in zip(row, alignments, strict=True)
        )
        return f"<tr>{cells}</tr>"

    body = "".join(format_row(row, "td") for row in rows[1:])
    return f"<table><thead>{format_row(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def _escape_for_notebook(text: str) -> str:
    """Escape HTML, and isolate each "$": notebooks render text between two of them as math, but not across elements."""
    return escape(text).replace("$", "<span>$</span>").replace("\n", "<br>")


def _format_heading(summary: ClusteringSummary) -> str:
    n_clustered_rows = sum(summary.sizes)
    n_unassigned_rows = len(summary.labels) - n_clustered_rows
    suffix = f" ({n_unassigned_rows:,} more without values)" if n_unassigned_rows else ""
    row_count = format_count(n_clustered_rows, "row")
    return f"{format_count(summary.k, 'cluster')} of {row_count} in {summary.source_name}{suffix}"


def _iter_cluster_overviews(explainer: Explainer) -> Iterator[ClusterOverview]:
    """Yield the overview of each displayed cluster."""
    summary = explainer.table.summary
    labels = list(range(min(summary.k, MAX_CLUSTERS)))
    for label, description in zip(labels, build_cluster_descriptions(explainer, labels), strict=True):
        size = summary.sizes[label]
        details = {
            "Traits": describe_cluster(summary.profile_entries, label),
            "Typical": "; ".join(description.exemplar_names),
            "Rule": f"{description.rule}  ({description.rule_scores})",
            "Stability": description.stability,
        }
        percentage = format_percentage(size / sum(summary.sizes))
        yield ClusterOverview(
            str(label), format_count(size, "row"), percentage, description.name, details if description.rule else {}
        )


def _count_clusters(centers: dict[str, list[Any]]) -> int:
    return len(next(iter(centers.values())))


def _build_center_rows(centers: dict[str, list[Any]]) -> list[list[str]]:
    """Return a header of cluster labels, followed by the formatted center values of each displayed column."""
    displayed_columns = list(centers.items())[:MAX_COLUMNS]
    rows = [[name, *format_center_values(values[:MAX_CLUSTERS])] for name, values in displayed_columns]
    return [["Centers", *map(str, range(len(rows[0]) - 1))], *rows]


def _iter_truncation_notices(centers: dict[str, list[Any]]) -> Iterator[str]:
    """Yield a sentence for each display limit that the centers exceed."""
    limits = (len(centers), MAX_COLUMNS, "columns"), (_count_clusters(centers), MAX_CLUSTERS, "clusters")
    for count, max_count, noun in limits:
        if count > max_count:
            yield f"Only the first {max_count} of {count:,} {noun} are shown."


def _format_center_lines(centers: dict[str, list[Any]]) -> list[str]:
    return [*format_text_table(_build_center_rows(centers)), *_iter_truncation_notices(centers)]


def _get_line_width() -> int:
    """Return the terminal's width, capped at `MAX_LINE_WIDTH`."""
    return min(MAX_LINE_WIDTH, shutil.get_terminal_size((MAX_LINE_WIDTH, 0)).columns)


def _wrap_text(text: str, prefix: str) -> list[str]:
    """Wrap `text` to the terminal's width, with `prefix` on the first line and a matching indent on the others."""
    width = max(_get_line_width(), 2 * len(prefix))
    return textwrap.wrap(escape_unprintable(text), width, initial_indent=prefix, subsequent_indent=" " * len(prefix))


def _get_display_width(text: str) -> int:
    """Count terminal cells: 0 for a combining character, 2 for a wide East Asian character, and otherwise 1."""
    return sum(
        0 if unicodedata.combining(character) else 2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
    )


def _pad_column(column: Sequence[str], alignment: Alignment) -> list[str]:
    """Escape and truncate the cells of `column`, and pad them to the same display width."""
    texts = [truncate_end(escape_unprintable(cell), MAX_CELL_LENGTH) for cell in column]
    column_width = max(map(_get_display_width, texts))
    paddings = [" " * (column_width - _get_display_width(text)) for text in texts]
    return [
        text + padding if alignment == "left" else padding + text for text, padding in zip(texts, paddings, strict=True)
    ]
