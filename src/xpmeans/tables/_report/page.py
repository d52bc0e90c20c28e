"""Rendering of the HTML report from its Jinja template."""

import base64
import hashlib
import math
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from xpmeans._version import __version__
from xpmeans.plot._clusters import ClusterInfo
from xpmeans.plot._radar import MAX_LABELED_SPOKES
from xpmeans.tables._explanations.explainer import Explainer
from xpmeans.tables._formatting import (
    MIN_NOTABLE_EFFECT,
    escape_unprintable,
    format_count,
    format_numbers,
    format_percentage,
    format_profile_values,
    truncate_name,
)
from xpmeans.tables._report.cluster_entries import build_center_tables, build_cluster_entries, select_top_columns
from xpmeans.tables._report.descriptions import build_verdicts
from xpmeans.tables._report.distributions import build_distributions
from xpmeans.tables._report.figures import render_curves, render_scatter
from xpmeans.tables._report.outliers import build_outlier_entries
from xpmeans.tables._report.radar import build_radar_layout
from xpmeans.tables._report.validity import INDEX_DESCRIPTIONS, compute_validity_indices, get_metric_name


def render_page(explainer: Explainer) -> str:
    """Compute the tables, figures and validity indices of a clustering, and fill in the template."""
    table = explainer.table
    summary = table.summary
    selection = table.dataset.selection
    numeric_fields, _ = selection.split_by_type(selection.feature_fields)
    entries = build_cluster_entries(explainer, ClusterInfo.from_labels(explainer.scaled_sample.rows.labels))
    nonempty_entries = [entry for entry in entries if entry.size]
    radar = build_radar_layout(select_top_columns(table, numeric_fields, MAX_LABELED_SPOKES), nonempty_entries)
    script = "\n".join(map(_read_resource, ["tooltip.js", "scatter.js", *["radar.js"] * bool(radar)]))
    template = _create_environment().from_string(_read_resource("page.html.jinja"))
    return template.render(
        source_name=summary.source_name,
        k=summary.k,
        choice=summary.choice,
        notes=summary.notes,
        verdicts=build_verdicts(explainer),
        n_rows=len(summary.labels),
        n_clustered_rows=sum(summary.sizes),
        n_fitted_rows=len(table.fit.labels),
        n_outliers=int(table.dataset.outliers.sum()),
        n_columns=len(summary.centers),
        numeric_columns={field.name for field in numeric_fields},
        is_weighted=table.dataset.weights is not None,
        has_nan=table.has_nan,
        max_cluster_size=max(summary.sizes),
        entries=entries,
        nonempty_entries=nonempty_entries,
        center_tables=build_center_tables(table, nonempty_entries),
        distribution_section=build_distributions(table, nonempty_entries),
        outlier_entries=build_outlier_entries(table),
        radar=radar,
        scatter=render_scatter(explainer),
        curves=render_curves(summary),
        validity_indices=compute_validity_indices(explainer),
        index_descriptions=INDEX_DESCRIPTIONS,
        metric_name=get_metric_name(summary),
        min_notable_effect=MIN_NOTABLE_EFFECT,
        version=__version__,
        stylesheet=Markup(_read_resource("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _create_environment() -> Environment:
    """Return an autoescaping Jinja environment with the filters that the template uses."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, finalize=_finalize_value, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "allow_line_breaks": _allow_line_breaks,
        "format_count": format_count,
        "format_percentage": format_percentage,
        "format_score": _format_score,
        "format_profile_values": format_profile_values,
        "truncate_name": truncate_name,
    }
    return environment


def _read_resource(filename: str) -> str:
    return files("xpmeans.tables._report").joinpath(filename).read_text(encoding="utf-8")


def _finalize_value(value: Any) -> Any:
    """Escape unprintable characters in a string that the template outputs, unless it is trusted markup."""
    return escape_unprintable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _allow_line_breaks(name: str) -> Markup:
    """Escape `name`, and let it wrap after each underscore."""
    return Markup("_<wbr>").join(escape_unprintable(name).split("_"))


def _format_score(value: float | None) -> str:
    """Format a validity index. None and NaN become a dash."""
    if value is None or math.isnan(value):
        return "\N{EN DASH}"
    return "∞" if math.isinf(value) else format_numbers([float(value)])[0]
