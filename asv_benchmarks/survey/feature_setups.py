"""Setups of the calls whose baselines have another interface: many problems, neighbors, missing values and files."""

import pickle
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import sklearn.cluster
from sklearn.impute import SimpleImputer
from sklearn.metrics.pairwise import nan_euclidean_distances
from sklearn.pipeline import make_pipeline

import xpmeans

from .inputs import Inputs
from .setups import Call, prepare_fit, prepare_fit_from_centers

N_NEIGHBORS = 4


def prepare_multi_fit(module: ModuleType, inputs: Inputs, **options: Any) -> Call:
    """Return the centers of `inputs.problems`. The baseline is a loop over the problems."""
    if module is xpmeans:
        model = module.MultiKMeans(inputs.k, random_state=inputs.seed, **options)
        return lambda: model.fit(inputs.problems).cluster_centers_
    model = module.KMeans(inputs.k, random_state=inputs.seed)
    return lambda: [model.fit(rows).cluster_centers_ for rows in inputs.problems]


def prepare_faiss_multi_fit(faiss: ModuleType, inputs: Inputs) -> Call:
    def train(rows: np.ndarray) -> np.ndarray:
        model = faiss.Kmeans(rows.shape[1], inputs.k, seed=inputs.seed, min_points_per_centroid=1)
        model.train(rows)
        model.assign(rows)
        return model.centroids

    return lambda: [train(rows) for rows in np.asarray(inputs.problems, "f4")]


def prepare_grouped_fit(module: ModuleType, inputs: Inputs) -> Call:
    """Like `prepare_multi_fit`, for a data frame in which the rows of the problems are interleaved."""
    n_problems, n_rows, n_features = inputs.problems.shape
    frame = Inputs(inputs.problems.swapaxes(0, 1).reshape(-1, n_features), inputs.k).frame
    groups = np.tile(np.arange(n_problems), n_rows)
    if module is xpmeans:
        model = module.MultiKMeans(inputs.k, random_state=inputs.seed)
        return lambda: model.fit(frame, groups=groups).cluster_centers_
    model = module.KMeans(inputs.k, random_state=inputs.seed)
    return lambda: [model.fit(rows.to_numpy()).cluster_centers_ for _, rows in frame.groupby(groups)]


def prepare_multi_predict(module: ModuleType, inputs: Inputs) -> Call:
    """Every library labels the problems with the same centers."""
    model = xpmeans.MultiKMeans(inputs.k, effort="fast", random_state=0).fit(inputs.problems)
    if module is xpmeans:
        return partial(model.predict, inputs.problems)
    pairs = list(zip(inputs.problems, model.cluster_centers_, strict=True))
    return lambda: [module.vq(rows, centers, check_finite=False)[0] for rows, centers in pairs]


def prepare_univariate_fit(module: ModuleType, inputs: Inputs) -> Call:
    """kmeans1d also returns the optimum, whereas scikit-learn returns a local minimum."""
    if hasattr(module, "KMeans"):
        return prepare_fit(module, inputs)
    return lambda: (np.reshape(module.cluster(inputs.X[:, 0], inputs.k).centroids, (-1, 1)),)


def prepare_neighbor_query(module: ModuleType, inputs: Inputs, method: str) -> Call:
    """Return the distances of `find_nearest_centers` or `find_nearest_samples`."""
    if module is xpmeans:
        query = getattr(module.KMeans.from_centers(inputs.initial_centers), method)
        return lambda: query(inputs.X, N_NEIGHBORS)[0]
    queries, points = (inputs.X, inputs.initial_centers)[:: 1 if method == "find_nearest_centers" else -1]
    if hasattr(module, "knn"):
        return lambda: np.sqrt(module.knn(np.asarray(queries, "f4"), np.asarray(points, "f4"), N_NEIGHBORS)[0])
    return lambda: (
        module.NearestNeighbors(n_neighbors=N_NEIGHBORS, algorithm="brute").fit(points).kneighbors(queries)[0]
    )


def prepare_fixed_centers_fit(module: ModuleType, inputs: Inputs) -> Call:
    """Fix half of the centers. No library offers that, so its baseline is a fit of all of them."""
    options = {"fixed_centers": inputs.initial_centers[: inputs.k // 2]} if module is xpmeans else {}
    return prepare_fit(module, inputs, **options)


def prepare_incomplete_fit(module: ModuleType, inputs: Inputs) -> Call:
    """Return the centers of rows with NaN. The baseline imputes the columns' means."""
    if module is xpmeans:
        model = module.KMeans(inputs.k, nan_policy="omit", random_state=inputs.seed)
        return lambda: model.fit(inputs.incomplete_rows).cluster_centers_
    pipeline = make_pipeline(SimpleImputer(), module.KMeans(inputs.k, random_state=inputs.seed))
    return lambda: pipeline.fit(inputs.incomplete_rows)[-1].cluster_centers_


def prepare_incomplete_predict(module: ModuleType, inputs: Inputs) -> Call:
    if module is xpmeans:
        model = module.KMeans.from_centers(inputs.initial_centers, nan_policy="omit")
        return partial(model.predict, inputs.incomplete_rows)
    return lambda: nan_euclidean_distances(inputs.incomplete_rows, inputs.initial_centers).argmin(axis=1)


def prepare_model_round_trip(module: ModuleType, inputs: Inputs) -> Call:
    """Save a fitted `KMeans` and load it again. The baseline is pickle."""
    model = prepare_fit_from_centers(xpmeans if module is xpmeans else sklearn.cluster, inputs, max_iter=1)()
    path = Path("kmeans.xpm")
    if module is xpmeans:
        return lambda: (model.save(path), module.load(path))
    return lambda: (path.write_bytes(pickle.dumps(model)), pickle.loads(path.read_bytes()))


def prepare_stored_call(module: ModuleType, inputs: Inputs, load: Any, method: str) -> Call:
    """Call `method` of a `KMeans` on `inputs.X`. A baseline first converts it to an array with `load`."""
    if method == "fit":
        model = module.KMeans(inputs.k, random_state=inputs.seed)
    else:
        model = prepare_fit_from_centers(module, Inputs(inputs.rows, inputs.k), max_iter=1)()
    return lambda: getattr(model, method)(inputs.X if module is xpmeans else load(inputs.X))
