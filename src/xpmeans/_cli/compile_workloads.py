"""The calls with which `xpmeans compile` fills the kernel cache.

A kernel's signature depends on the call's parameters and on the dtype, layout and shape of its input, so the only
complete list of signatures is the library itself. These calls cover the code paths that typical input selects.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from xpmeans import distances, metrics
from xpmeans._estimators import BisectingKMeans, KMeans, MiniBatchKMeans, MixedKMeans, MultiKMeans
from xpmeans._utils.array_api import Array
from xpmeans.choosing import choose_k

# (n_samples, n_features, n_clusters): brute force, the swap search, low- and high-dimensional rows.
SHAPES = (60, 4, 3), (2_000, 8, 8), (40_000, 3, 64), (30_000, 64, 64), (12_000, 384, 128)
MANY_CLUSTERS_SHAPES = (20_000, 32, 256), (30_000, 128, 1024)


def generate_rows(n_samples: int, n_features: int, dtype: str) -> Array:
    """Return overlapping groups of rows with a decaying spectrum, on which every kind of pruning pays."""
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((200, n_features), np.float32)
    X = centers[rng.integers(200, size=n_samples)] + 0.5 * rng.standard_normal((n_samples, n_features), np.float32)
    return (X / np.arange(1, n_features + 1, dtype=np.float32) ** 0.5).astype(dtype)


def _fit_and_predict(model: Any, X: Array) -> None:
    """Fit with and without weights, and call each inference method on many rows and on one."""
    model.set_params(random_state=0, device="cpu")
    model.fit(X, sample_weight=np.linspace(1, 2, X.shape[0])).fit(X)
    for rows in X, X[:1]:
        model.predict(rows)
        model.transform(rows)
        model.score(rows)


def _run_shapes(dtype: str, create_model: Callable[[int], Any], shapes: tuple[tuple[int, int, int], ...]) -> None:
    for n_samples, n_features, n_clusters in shapes:
        _fit_and_predict(create_model(n_clusters), generate_rows(n_samples, n_features, dtype))


def _run_small(dtype: str) -> None:
    _run_shapes(dtype, KMeans, SHAPES[:1])
    X = generate_rows(100, 4, dtype)
    KMeans(3, init=X[:3], device="cpu").fit(X)


def _run_kmeans(dtype: str) -> None:
    _run_shapes(dtype, KMeans, (*SHAPES, (2_000, 1, 8)))
    for n_samples, n_features, n_clusters in SHAPES[1:]:
        X = generate_rows(n_samples, n_features, dtype)
        for effort in "fast", "plain":
            model = KMeans(n_clusters, effort=effort, random_state=0, device="cpu").fit(X)
        X = np.asfortranarray(X)  # the layout of a data frame
        model.predict(X)
        model.score(X)
    _run_shapes(dtype, lambda k: KMeans(k, n_init=10), SHAPES[1:2])


def _run_many_clusters(dtype: str) -> None:
    _run_shapes(dtype, lambda k: KMeans(k, effort="fast"), MANY_CLUSTERS_SHAPES)
    for n_samples, n_features, n_clusters in MANY_CLUSTERS_SHAPES:
        KMeans(n_clusters, random_state=0, device="cpu").fit(generate_rows(n_samples, n_features, dtype))


def _run_cosine(dtype: str) -> None:
    _run_shapes(dtype, lambda k: KMeans(k, metric="cosine"), SHAPES)


def _run_sparse(dtype: str) -> None:
    X = scipy.sparse.random_array((4_000, 2_000), density=0.01, format="csr", dtype=dtype, rng=0)
    for model in KMeans(16), KMeans(16, metric="cosine"), MiniBatchKMeans(16), BisectingKMeans(4):
        _fit_and_predict(model, X)


def _run_variants(dtype: str) -> None:
    for estimator_class in MiniBatchKMeans, BisectingKMeans:
        _run_shapes(dtype, estimator_class, (SHAPES[1], SHAPES[3]))
    X = generate_rows(4_000, 8, dtype)
    for model in KMeans(metric="manhattan"), KMeans(metric="minkowski", p=3):
        _fit_and_predict(model, X)
    KMeans(max_size=520, random_state=0, device="cpu").fit(X)
    _fit_and_predict(MixedKMeans(categorical=[0]), np.column_stack([X[:, 0].round(), X[:, 1:]]))
    X[::7, 2] = np.nan
    _fit_and_predict(KMeans(nan_policy="omit"), X)


def _run_multi(dtype: str) -> None:
    for n_features, n_clusters in (1, 8), (8, 8), (8, 64):
        X = generate_rows(16 * 512, n_features, dtype).reshape(16, 512, n_features)
        MultiKMeans(n_clusters, random_state=0, device="cpu").fit(X).predict(X)


def _run_neighbors(dtype: str) -> None:
    X = generate_rows(4_000, 64, dtype)
    for metric in "euclidean", "cosine":
        model = KMeans.from_centers(X[:128], metric=metric, device="cpu")
        for n_neighbors in 1, 4, 10:
            model.find_nearest_centers(X, n_neighbors)
            model.find_nearest_samples(X, n_neighbors)


def _run_metrics(dtype: str) -> None:
    X = generate_rows(2_000, 8, dtype)
    labels = choose_k(X, range(1, 6), random_state=0, verbose=False, device="cpu").model(3).labels_
    for score in metrics.silhouette_score, metrics.davies_bouldin_score, metrics.calinski_harabasz_score:
        score(X, labels, device="cpu")
    metrics.dunn_score(X, labels, device="cpu")
    for rows in X, X[:8]:
        distances.pairwise_distances(X, rows, device="cpu")


WORKLOADS: dict[str, Callable[[str], None]] = {
    "small": _run_small,
    "kmeans": _run_kmeans,
    "many-clusters": _run_many_clusters,
    "cosine": _run_cosine,
    "sparse": _run_sparse,
    "variants": _run_variants,
    "multi": _run_multi,
    "neighbors": _run_neighbors,
    "metrics": _run_metrics,
}
