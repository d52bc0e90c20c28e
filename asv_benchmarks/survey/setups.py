"""A setup takes a library's module and the inputs, does the untimed preparation, and returns the call to time."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import sklearn.cluster
from sklearn.preprocessing import normalize

import xpmeans

from ..plots import render_png
from . import sklearn_script
from .inputs import Inputs

Call = Callable[[], Any]
Setup = Callable[[ModuleType, Inputs], Call]
N_ITER = 25


def prepare_fit(
    module: ModuleType, inputs: Inputs, estimator: str = "KMeans", method: str = "fit", **options: Any
) -> Call:
    model = getattr(module, estimator)(inputs.k, random_state=inputs.seed, **options)
    return partial(getattr(model, method), inputs.X)


def prepare_fit_from_centers(module: ModuleType, inputs: Inputs, max_iter: int = N_ITER) -> Call:
    return prepare_fit(module, inputs, init=inputs.initial_centers, n_init=1, max_iter=max_iter, tol=0)


def prepare_normalized_fit(module: ModuleType, inputs: Inputs, estimator: str = "KMeans") -> Call:
    return lambda: getattr(module, estimator)(inputs.k, random_state=inputs.seed).fit(normalize(inputs.X))


def prepare_size_constrained_fit(module: ModuleType, inputs: Inputs) -> Call:
    """Constrain the cluster sizes to within 10% of their mean."""
    min_size, max_size = (round(fraction * len(inputs.rows) / inputs.k) for fraction in (0.9, 1.1))
    if module is xpmeans:
        return prepare_fit(module, inputs, method="fit_predict", min_size=min_size, max_size=max_size)
    return prepare_fit(
        module, inputs, "KMeansConstrained", "fit_predict", size_min=min_size, size_max=max_size, n_init=1
    )


def prepare_partial_fit(module: ModuleType, inputs: Inputs) -> Call:
    def fit_batches() -> Any:
        model = module.MiniBatchKMeans(inputs.k, random_state=inputs.seed)
        for batch in np.array_split(inputs.X, max(3, len(inputs.X) // 1024)):
            model.partial_fit(batch)
        return model

    return fit_batches


def prepare_inference(module: ModuleType, inputs: Inputs, method: str = "predict") -> Call:
    """Fit for one iteration from fixed centers, so that every library runs `method` with the same centers."""
    bound_method = getattr(prepare_fit_from_centers(module, inputs, max_iter=1)(), method)
    return lambda: np.asarray(bound_method(inputs.X))  # `asarray` computes a lazy Dask result


def prepare_predict(module: ModuleType, inputs: Inputs, estimator: str) -> Call:
    return partial(prepare_fit(module, inputs, estimator)().predict, inputs.X)


def prepare_solver(module: ModuleType, inputs: Inputs, name: str) -> Call:
    return lambda: (getattr(module, name)(inputs.X, inputs.initial_centers, max_iter=N_ITER, tol=0).centers,)


def prepare_faiss_fit(faiss: ModuleType, inputs: Inputs, use_initial_centers: bool = False, **options: Any) -> Call:
    def train() -> tuple[np.ndarray, Any]:
        rows = np.asarray(inputs.X, "f4")
        model = faiss.Kmeans(rows.shape[1], inputs.k, seed=inputs.seed, min_points_per_centroid=1, **options)
        model.train(rows, init_centroids=inputs.initial_centers.astype("f4") if use_initial_centers else None)
        return model.centroids, model.assign(rows)

    return train


prepare_faiss_full_passes = partial(
    prepare_faiss_fit, use_initial_centers=True, niter=N_ITER, max_points_per_centroid=10**6
)


def prepare_faiss_predict(faiss: ModuleType, inputs: Inputs) -> Call:
    index = faiss.IndexFlatL2(inputs.rows.shape[1])
    index.add(prepare_fit_from_centers(sklearn.cluster, inputs, max_iter=1)().cluster_centers_.astype("f4"))
    return lambda: index.search(np.asarray(inputs.X, "f4"), 1)[1]


def prepare_superkmeans_fit(module: ModuleType, inputs: Inputs, **options: Any) -> Call:
    def train() -> tuple[np.ndarray, Any]:
        rows = np.asarray(inputs.X, "f4")
        model = module.SuperKMeans(inputs.k, rows.shape[1], seed=inputs.seed, **options)
        centers = model.train(rows)
        return centers, model.assign_training_points(rows, centers)

    return train


# SuperKMeans accepts no initial centers, so only the number of passes over all the rows is matched.
FULL_PASS_OPTIONS = {"iters": N_ITER, "hierarchical": False, "early_termination": False}
prepare_superkmeans_full_passes = partial(
    prepare_superkmeans_fit, sampling_fraction=1.0, max_points_per_cluster=10**6, **FULL_PASS_OPTIONS
)


def prepare_mixed_call(module: ModuleType, inputs: Inputs, method: str, categorical_metric: str) -> Call:
    """`method` is "fit_predict" or "predict". For scikit-learn, categorical columns are one-hot encoded."""
    encode = pd.DataFrame
    options = {}
    if module is xpmeans:
        model = module.MixedKMeans(inputs.k, categorical_metric=categorical_metric, random_state=inputs.seed)
    elif hasattr(module, "KPrototypes"):
        model = module.KPrototypes(inputs.k, gamma=1, n_init=1, random_state=inputs.seed)
        options = {"categorical": [4, 5, 6]}
    else:
        model = module.KMeans(inputs.k, random_state=inputs.seed)
        encode = partial(pd.get_dummies, dtype=float)
    if method == "predict":
        model.fit(encode(inputs.mixed_frame[:500]), **options)
    return lambda: getattr(model, method)(encode(inputs.mixed_frame), **options)


def prepare_seeded_function(module: ModuleType, inputs: Inputs, name: str) -> Call:
    return partial(getattr(module, name), inputs.X, inputs.k, random_state=inputs.seed)


def make_function_setup(name: str, get_args: Callable[[Inputs], tuple[Any, ...]], **options: Any) -> Setup:
    """Return a setup that calls the module's function `name` on `get_args(inputs)`."""
    return lambda module, inputs: partial(getattr(module, name), *get_args(inputs), **options)


def make_plot_setup(name: str, get_args: Callable[[Inputs], tuple[Any, ...]], **axes_options: Any) -> Setup:
    """Like `make_function_setup` for a plot function. The timed call also renders the figure."""
    return lambda module, inputs: partial(render_png, getattr(module, name), *get_args(inputs), **axes_options)


def prepare_cluster(module: ModuleType, inputs: Inputs, source: str, auto_k: bool = False) -> Call:
    call = partial(module.cluster, getattr(inputs, source), "auto" if auto_k else inputs.k, random_state=inputs.seed)
    return lambda: call().labels if module is xpmeans else call()[-1].labels_


def prepare_explanation(module: ModuleType, inputs: Inputs, name: str) -> Call:
    """Cluster a table, and compute the explanation `name`. A result caches it, so the fit is timed too."""
    if module is xpmeans:
        return lambda: getattr(module.cluster(inputs.frame, inputs.k), name)
    return lambda: module.EXPLANATIONS[name](module.cluster(inputs.frame, inputs.k), inputs.frame)


def prepare_skewed_cluster(module: ModuleType, inputs: Inputs) -> Call:
    function = module.cluster if module is xpmeans else module.cluster_skewed
    return partial(function, inputs.skewed_frame, inputs.k, weights="weight")


def prepare_save(module: ModuleType, inputs: Inputs) -> Call:
    model = module.cluster(inputs.frame, inputs.k)
    return partial(model.save if module is xpmeans else partial(module.save, model), "model.xpm")


def prepare_load(module: ModuleType, inputs: Inputs) -> Call:
    prepare_save(module, inputs)()
    return partial(module.load, "model.xpm")


def prepare_command(module: ModuleType, inputs: Inputs, command_line: str) -> Call:
    """Time a whole process, including its imports."""
    if "model.xpm" in command_line:
        prepare_save(module, inputs)()
    program = ["-m", "xpmeans"] if module is xpmeans else ["-P", sklearn_script.__file__]
    argv = command_line.format(csv=inputs.csv_path, k=inputs.k).split()
    return partial(subprocess.run, [sys.executable, *program, *argv], check=True, capture_output=True)
