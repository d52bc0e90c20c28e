"""Baselines for the calls that no library offers, in a few lines of NumPy, SciPy, scikit-learn or Matplotlib.

Each function has the name and the signature of the xpmeans function that it is compared with.
"""

from typing import Any

import numpy as np
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn import metrics
from sklearn.decomposition import PCA


def pair_counts(labels_true: Any, labels_pred: Any) -> np.ndarray:
    return metrics.pair_confusion_matrix(labels_true, labels_pred) // 2


def pair_jaccard_score(labels_true: Any, labels_pred: Any) -> float:
    (_, b), (c, a) = pair_counts(labels_true, labels_pred)
    return a / (a + b + c)


def dunn_score(X: np.ndarray, labels: np.ndarray) -> float:
    clusters = [X[labels == label] for label in np.unique(labels)]
    compute_distances = cdist if len(X) < 1000 else metrics.euclidean_distances  # whichever is faster
    separation = min(compute_distances(rows, other).min() for i, rows in enumerate(clusters) for other in clusters[:i])
    return separation / max(compute_distances(rows, rows).max() for rows in clusters)


def davies_bouldin_score(X: np.ndarray, labels: np.ndarray, spread: str) -> float:
    """The variant with spread="pairwise"."""
    clusters = [X[labels == label] for label in np.unique(labels)]
    spreads = [pdist(rows).mean() for rows in clusters]
    center_distances = squareform(pdist([rows.mean(axis=0) for rows in clusters]))
    return (
        (np.add.outer(spreads, spreads) / np.where(center_distances > 0, center_distances, np.inf)).max(axis=1).mean()
    )


def vdm(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    categories, rows = np.unique(values, return_inverse=True)
    unique_groups, columns = np.unique(groups, return_inverse=True)
    n_groups = len(unique_groups)
    counts = np.bincount(rows * n_groups + columns, minlength=len(categories) * n_groups).reshape(-1, n_groups)
    fractions = counts / counts.sum(axis=1, keepdims=True)
    return categories, cdist(fractions, fractions, "sqeuclidean")


def scatter(X: np.ndarray, labels: np.ndarray, ax: Any) -> None:
    points = PCA(2).fit_transform(X)
    for label in np.unique(labels):
        ax.plot(*points[labels == label].T, ".", label=label)
    ax.legend(loc="upper right")


def silhouette(X: np.ndarray, labels: np.ndarray, ax: Any) -> None:
    values = metrics.silhouette_samples(X, labels)
    y_offset = 0
    for label in np.unique(labels):
        cluster_values = np.sort(values[labels == label])
        ax.fill_betweenx(y_offset + np.arange(len(cluster_values)), cluster_values)
        y_offset += len(cluster_values)
    ax.axvline(values.mean())


def sizes(labels: np.ndarray, ax: Any) -> None:
    ax.bar_label(ax.bar(*np.unique(labels, return_counts=True)))


def radar(centers: np.ndarray, ax: Any) -> None:
    fractions = (centers - centers.min(axis=0)) / np.ptp(centers, axis=0)
    angles = np.linspace(0, 2 * np.pi, centers.shape[1] + 1)
    ax.plot(angles, np.vstack([fractions.T, fractions.T[:1]]))
    ax.set_xticks(angles[:-1], range(centers.shape[1]))
    ax.legend(range(len(centers)), loc="upper right")


def elbow(choice: Any, ax: Any, score: str = "inertia") -> None:
    ax.plot(choice.ks, choice.scores[score], "o-")
    ax.axvline(choice.best_k)
    ax.set(xlabel="k", ylabel=score)


def curves(choice: Any, ax: Any) -> None:
    elbow(choice, ax[0])
    elbow(choice, ax[1], "silhouette")
