"""Other GPU implementations of k-means, as baselines for `xpmeans check-gpu`."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range

# Takes CuPy arrays `X` and `initial_centers`, and `n_iter`. Does the untimed setup, and returns the fit to time.
type Baseline = Callable[[Array, Array, int], Callable[[], Any]]


def prepare_plain_fit(X: Array, initial_centers: Array, n_iter: int) -> Callable[[], Any]:
    """Return Lloyd's algorithm in plain CuPy or NumPy: a float32 matrix product and an argmin, in chunks of 1 GB."""
    xp = import_module(type(X).__module__.partition(".")[0])

    def fit_centers() -> Array:
        centers = initial_centers
        for _ in range(n_iter):
            half_sq_norms = (centers**2).sum(axis=1) / 2
            sums = xp.zeros_like(centers)
            counts = xp.zeros(len(centers))
            for chunk in split_range(len(X), 2**28 // len(centers)):
                labels = (half_sq_norms - X[chunk] @ centers.T).argmin(axis=1)
                xp.add.at(sums, labels, X[chunk])
                counts += xp.bincount(labels, minlength=len(centers))
            centers = xp.where(counts[:, None] > 0, sums / xp.maximum(counts, 1)[:, None], centers).astype(X.dtype)
        return centers

    return fit_centers


def prepare_flash_kmeans_fit(X: Array, initial_centers: Array, n_iter: int) -> Callable[[], Any]:
    """Return a flash-kmeans fit in float16, as in that library's own benchmarks. Its labels are not exact."""
    rows, centers = (import_module("torch").from_dlpack(array).half()[None] for array in (X, initial_centers))
    fit_batch = import_module("flash_kmeans").batch_kmeans_Euclid
    return lambda: fit_batch(rows, len(initial_centers), max_iters=n_iter, tol=0.0, init_centroids=centers)


def prepare_cuml_fit(X: Array, initial_centers: Array, n_iter: int) -> Callable[[], Any]:
    """Return a fit of cuML's `KMeans`."""
    estimator_class = import_module("cuml.cluster").KMeans
    n_clusters = len(initial_centers)
    return lambda: estimator_class(
        n_clusters=n_clusters, init=initial_centers, n_init=1, max_iter=n_iter, tol=1e-30
    ).fit(X)


def find_installed_baselines() -> dict[str, Baseline]:
    """Return the baselines whose libraries are installed, by display name."""
    baselines: dict[str, Baseline] = {"plain CuPy": prepare_plain_fit}
    if find_spec("flash_kmeans"):
        baselines["flash-kmeans"] = prepare_flash_kmeans_fit
    if find_spec("cuml"):
        baselines["cuML"] = prepare_cuml_fit
    return baselines
