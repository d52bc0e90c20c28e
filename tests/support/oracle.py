"""Float64 brute-force references, and numerically hard test data. No arithmetic is shared with the library."""

import os
import subprocess
import sys
import textwrap
import tracemalloc
import warnings
from pathlib import Path

import numpy as np

from xpmeans import DeviceFallbackWarning, KMeans
from xpmeans._utils.array_api import to_numpy

ALGORITHMS = ["lloyd", "hamerly", "yinyang", "elkan"]


def to_float64(array):
    """Convert a list, or an array of any namespace, to a float64 NumPy array."""
    return np.asarray(array if isinstance(array, list) else to_numpy(array), dtype=np.float64)


def compute_sq_distances(X, centers):
    """Return the squared Euclidean distances (n_samples, n_clusters), from direct differences."""
    X = to_float64(X)
    return np.stack([((X - center) ** 2).sum(axis=1) for center in to_float64(centers)], axis=1)


def compute_distances(X, Y, metric="euclidean", p=2.0):
    """Return the distances (len(X), len(Y)). Under cosine, a zero row is at distance 1 from every row."""
    X = to_float64(X)
    Y = to_float64(Y)
    if metric == "cosine":
        norms = [np.linalg.norm(rows, axis=1, keepdims=True) for rows in (X, Y)]
        normalized = [rows / np.where(norm > 0, norm, 1) for rows, norm in zip((X, Y), norms, strict=True)]
        return np.where(norms[0] * norms[1].T > 0, compute_sq_distances(*normalized) / 2, 1)
    order = {"manhattan": 1, "chebyshev": np.inf, "minkowski": p}.get(metric, 2)
    dist = np.stack([np.linalg.norm(X - y, order, axis=1) for y in Y], axis=1)
    return dist**2 if metric == "sqeuclidean" else dist


def compute_silhouettes(distance_matrix, labels):
    """Return each row's silhouette coefficient. The diagonal of `distance_matrix` is ignored."""
    labels = np.asarray(labels)
    membership = labels[:, None] == np.unique(labels)
    distance_sums = (distance_matrix * (1 - np.eye(len(distance_matrix)))) @ membership
    sizes = membership.sum(axis=0)
    n_other_members = membership @ sizes - 1
    a = distance_sums[membership] / np.maximum(n_other_members, 1)
    b = np.where(membership, np.inf, distance_sums / sizes).min(axis=1)
    return np.where((n_other_members > 0) & (a + b > 0), (b - a) / np.where(a + b > 0, np.maximum(a, b), 1), 0)


def compute_dunn_index(X, labels):
    dist = compute_distances(X, X)
    is_same_cluster = labels[:, None] == labels
    return dist[~is_same_cluster].min() / dist[is_same_cluster].max()


def compute_davies_bouldin(X, labels, spread="centroid"):
    clusters = [to_float64(X)[labels == label] for label in np.unique(labels)]
    centers = np.array([rows.mean(axis=0) for rows in clusters])
    if spread == "centroid":
        spreads = [compute_distances(rows, rows.mean(axis=0, keepdims=True)).mean() for rows in clusters]
    else:
        spreads = [compute_distances(rows, rows).sum() / max(1, len(rows) * (len(rows) - 1)) for rows in clusters]
    center_dist = compute_distances(centers, centers)
    return (np.add.outer(spreads, spreads) / np.where(center_dist > 0, center_dist, np.inf)).max(axis=1).mean()


def compute_calinski_harabasz(X, labels):
    X = to_float64(X)
    unique_labels, labels = np.unique(labels, return_inverse=True)
    n_clusters = len(unique_labels)
    centers = compute_cluster_means(X, labels)
    between_sq_sum = ((centers[labels] - X.mean(axis=0)) ** 2).sum()
    return between_sq_sum / (n_clusters - 1) / (compute_inertia(X, centers, labels) / (len(X) - n_clusters))


def measure_peak_bytes(function):
    """Return the peak memory that `tracemalloc` sees during a second call of `function`."""
    function()  # compiles the kernels
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def find_nearest_centers(X, centers):
    """Return the index of each row's nearest center. Ties go to the lowest index."""
    return compute_sq_distances(X, centers).argmin(axis=1)


def compute_inertia(X, centers, labels, weights=None):
    """Return the weighted sum of the squared distances from each row to `centers[label]`."""
    sq_dist = ((to_float64(X) - to_float64(centers)[to_numpy(labels)]) ** 2).sum(axis=1)
    return sq_dist.sum() if weights is None else sq_dist @ to_float64(weights)


def compute_cluster_means(X, labels, weights=None):
    """Return the weighted mean of each cluster from 0 to `labels.max()`. None of them may be empty."""
    X = to_float64(X)
    weights = np.ones(len(labels)) if weights is None else weights
    masks = (labels == label for label in range(labels.max() + 1))
    return np.array([np.average(X[mask], axis=0, weights=weights[mask]) for mask in masks])


def run_lloyd(X, centers, weights=None, *, max_iter=300, tol=0.0):
    """Return the final centers and labels, and (inertia, squared shift, reassigned row count) for each iteration."""
    X = to_float64(X)
    centers = to_float64(centers)
    previous_labels = -1
    history = []
    for _ in range(max_iter):
        labels = find_nearest_centers(X, centers)
        new_centers = compute_cluster_means(X, labels, weights)
        sq_shift = ((new_centers - centers) ** 2).sum()
        history.append((compute_inertia(X, centers, labels, weights), sq_shift, (labels != previous_labels).sum()))
        centers = new_centers
        previous_labels = labels
        if sq_shift <= tol * X.var(axis=0).mean():
            break
    return centers, find_nearest_centers(X, centers), np.array(history)


def assert_exact_result(X, centers, labels, inertia, weights=None):
    """Assert that `labels` are the exact nearest centers, and that `inertia` is their cost as a Python float."""
    np.testing.assert_array_equal(to_numpy(labels), find_nearest_centers(X, centers))
    assert type(inertia) is float
    np.testing.assert_allclose(inertia, compute_inertia(X, centers, labels, weights), rtol=1e-6)


def assert_exact_model(model, X, weights=None):
    assert_exact_result(X, model.cluster_centers_, model.labels_, model.inertia_, weights)


def assert_single_fallback_warning(X, reason, expected_device, device="cuda"):
    """Assert that a model asked for `device` runs on `expected_device`, with one warning that contains `reason`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = KMeans(3, device=device, random_state=0)
        model.fit_transform(X)
        model.predict(X)
    assert [(warning.category, reason in str(warning.message)) for warning in caught] == [(DeviceFallbackWarning, True)]
    assert model.device_ == expected_device
    assert_exact_model(model, X)


def compute_fingerprint(model):
    """Return a tuple that is equal for two fitted models only if their results are bitwise identical."""
    arrays = model.cluster_centers_, model.labels_, model.history_
    return model.inertia_, *(to_numpy(array).tobytes() for array in arrays)


def make_blobs(sizes, n_features, *, seed=0, separation=50.0):
    """Return shuffled unit-variance Gaussian blobs, `separation` apart in each feature, and each row's label."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return separation * labels[:, None] + rng.normal(size=(len(labels), n_features)), labels


HARD_DATA_GENERATORS = {
    "noise": lambda rng, shape: rng.normal(size=shape),
    "ties": lambda rng, shape: rng.integers(3, size=shape).astype(np.float64),
    "far": lambda rng, shape: rng.normal(size=shape) + 1e6,
    "two-regions": lambda rng, shape: rng.normal(size=shape) + rng.choice([-3e4, 3e4], size=(shape[0], 1)),
    "heavy-tails": lambda rng, shape: rng.standard_cauchy(size=shape) * rng.lognormal(0, 3, size=(shape[0], 1)),
    "duplicates": lambda rng, shape: rng.normal(size=shape)[rng.integers(max(1, shape[0] // 4), size=shape[0])],
}


def make_hard_data(kind, n_samples, n_features, seed=0):
    """Generate a float64 matrix with the generator `HARD_DATA_GENERATORS[kind]`."""
    return HARD_DATA_GENERATORS[kind](np.random.default_rng(seed), (n_samples, n_features))


def run_python(program, **environment):
    """Run the source code `program` in a new interpreter that can import this module, and return its stdout."""
    environment = {**os.environ, **environment}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), environment.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", textwrap.dedent(program)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
