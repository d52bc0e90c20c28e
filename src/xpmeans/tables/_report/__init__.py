"""Presentation of a table's clustering: a self-contained HTML report, and summaries for terminals and notebooks."""

from xpmeans.tables._explanations.explainer import Explainer


def render_report(explainer: Explainer) -> str:
    """Return the HTML report, to be written as UTF-8. It is deterministic and needs no network access."""
    from xpmeans.tables._report.page import render_page  # imports Matplotlib and Jinja, which summaries do not need

    return render_page(explainer)
