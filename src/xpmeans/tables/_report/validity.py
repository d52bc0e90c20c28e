"""The cluster validity indices that the report shows, and their descriptions."""

import math
from typing import NamedTuple

from xpmeans._validation.parameters import check_metric
from xpmeans.metrics import calinski_harabasz_score, davies_bouldin_score, dunn_score
from xpmeans.tables._explanations.explainer import Explainer
from xpmeans.tables._summary import ClusteringSummary

INDEX_DESCRIPTIONS = {
    "Silhouette": "How much closer rows are to their own cluster than to the nearest other cluster. "
    "From -1 to 1; higher is better. Well separated clusters score at least 0.5, and below 0.25 they overlap.",
    "Calinski-Harabasz": "The ratio of between-cluster to within-cluster variance. At least 0; higher is better. "
    "It increases with the number of rows.",
    "Davies-Bouldin": "The dispersion of each cluster and its most similar cluster, divided by the distance between "
    "them. At least 0; lower is better.",
    "Dunn": "The smallest distance between clusters, divided by the largest cluster diameter. "
    "At least 0; higher is better. A single outlier can lower it.",
    "Inertia": "The total cost of the rows' distances to their centers, which k-means minimizes. "
    "At least 0; lower is better, but it always decreases as k increases.",
}


class ValidityIndex(NamedTuple):
    """The value of an index, or None if it was skipped, with a note on any sampling or skipping."""

    value: float | None
    note: str = ""


def compute_validity_indices(explainer: Explainer) -> dict[str, ValidityIndex]:
    """Return the indices, keyed like `INDEX_DESCRIPTIONS`. Unless 1 < n_clusters < n_samples, only the inertia."""
    table = explainer.table
    inertia = ValidityIndex(table.summary.inertia)
    silhouette, n_silhouette_rows = explainer.separation
    if math.isnan(silhouette):
        return {"Inertia": inertia}
    rows, sampled_matrix = explainer.scaled_sample
    X, labels = (sampled_matrix, rows.labels) if table.has_nan else (table.fit.matrix, table.fit.labels)
    note = _format_sample_note(len(labels) if len(labels) < len(table.fit.labels) else None)
    resources = table.resources
    # For zero within-cluster variance, scikit-learn's conventional value of 1 would look like a poor score.
    variance_ratio = calinski_harabasz_score(X, labels, **resources) if inertia.value else math.inf
    skipped = ValidityIndex(None, "Not computed, because it is slow for this many rows.")
    return {
        "Silhouette": ValidityIndex(silhouette, _format_sample_note(n_silhouette_rows)),
        "Calinski-Harabasz": ValidityIndex(variance_ratio, note),
        "Davies-Bouldin": ValidityIndex(davies_bouldin_score(X, labels, **resources), note),
        "Dunn": ValidityIndex(dunn_score(X, labels, **resources)) if rows.is_complete else skipped,
        "Inertia": inertia,
    }


def _format_sample_note(n_sampled_rows: int | None) -> str:
    return f"Estimated from a sample of {n_sampled_rows:,} rows." if n_sampled_rows else ""


def get_metric_name(summary: ClusteringSummary) -> str:
    """Return the display name of the distance metric, such as "Euclidean"."""
    metric = check_metric(summary.metric_options["metric"], summary.metric_options.get("p", 2))
    return "cosine" if metric.is_cosine else {1.0: "Manhattan", 2.0: "Euclidean"}.get(metric.p, "Minkowski")
