"""Pins every public name and signature that the docs show. A change here is a change of the public API."""

import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module

import pandas as pd
import pytest

import xpmeans

EXPORTS = {
    "xpmeans": [
        "BisectingKMeans",
        "DeviceFallbackWarning",
        "KMeans",
        "MiniBatchKMeans",
        "MixedKMeans",
        "MultiKMeans",
        "__version__",
        "choose_k",
        "cluster",
        "distances",
        "k_means",
        "kmeans_plusplus",
        "load",
        "metrics",
        "open_shards",
        "plot",
        "solvers",
    ],
    "xpmeans.choosing": ["Choice", "choose_k"],
    "xpmeans.distances": ["pairwise_distances", "vdm"],
    "xpmeans.metrics": [
        "PairCounts",
        "adjusted_rand_score",
        "calinski_harabasz_score",
        "davies_bouldin_score",
        "dunn_score",
        "fowlkes_mallows_score",
        "normalized_mutual_info_score",
        "pair_counts",
        "pair_jaccard_score",
        "rand_score",
        "silhouette_samples",
        "silhouette_score",
    ],
    "xpmeans.plot": ["curves", "elbow", "radar", "scatter", "silhouette", "sizes"],
    "xpmeans.solvers": ["Result", "elkan", "hamerly", "lloyd", "yinyang"],
    "xpmeans.tables": ["TableClustering", "TableModel", "cluster", "load"],
}
SOLVER_SIGNATURE = (
    "(X, centers, *, xp=None, sample_weight=None, max_iter=300, tol=0.0001, working_memory=None, n_threads=None)"
)
SIGNATURES = {
    "xpmeans.BisectingKMeans": (
        "(n_clusters=8, *, init='random', n_init=1, random_state=None, max_iter=300, verbose=0, tol=0.0001, "
        "copy_x=True, algorithm='lloyd', bisecting_strategy='biggest_inertia', metric='euclidean', device=None, "
        "working_memory=None, n_threads=None)"
    ),
    "xpmeans.BisectingKMeans.fit": "(X, y=None, sample_weight=None, **kwargs)",
    "xpmeans.KMeans": (
        "(n_clusters=8, *, init='k-means++', n_init='auto', max_iter=300, tol=0.0001, verbose=0, random_state=None, "
        "copy_x=True, algorithm='auto', effort='refined', metric='euclidean', p=2.0, nan_policy='raise', "
        "min_size=None, max_size=None, fixed_centers=None, device=None, working_memory=None, n_threads=None)"
    ),
    "xpmeans.KMeans.fit": "(X, y=None, sample_weight=None, *, checkpoint=None, **kwargs)",
    "xpmeans.MiniBatchKMeans": (
        "(n_clusters=8, *, init='k-means++', max_iter=100, batch_size=1024, verbose=0, compute_labels=True, "
        "random_state=None, tol=0.0, max_no_improvement=10, init_size=None, n_init='auto', reassignment_ratio=0.01, "
        "metric='euclidean', device=None, working_memory=None, n_threads=None)"
    ),
    "xpmeans.MiniBatchKMeans.fit": "(X, y=None, sample_weight=None, **kwargs)",
    "xpmeans.MiniBatchKMeans.partial_fit": "(X, y=None, sample_weight=None, **kwargs)",
    "xpmeans.MixedKMeans": (
        "(n_clusters=8, *, categorical='auto', categorical_metric='vdm', p=2.0, categorical_weight=1.0, "
        "init='k-means++', n_init='auto', max_iter=300, tol=0.0001, verbose=0, random_state=None, algorithm='auto', "
        "effort='refined', device=None, working_memory=None, n_threads=None)"
    ),
    "xpmeans.MixedKMeans.fit": "(X, y=None, sample_weight=None, **kwargs)",
    "xpmeans.MultiKMeans": (
        "(n_clusters=8, *, init='k-means++', n_init='auto', max_iter=300, tol=0.0001, random_state=None, "
        "effort='refined', metric='euclidean', device=None, working_memory=None, n_threads=None)"
    ),
    "xpmeans.MultiKMeans.fit": "(X, y=None, sample_weight=None, *, groups=None, **kwargs)",
    "xpmeans.MultiKMeans.predict": "(X, *, groups=None)",
    "xpmeans.choose_k": (
        "(X, ks=None, *, criterion='auto', sample_weight=None, random_state=None, verbose=None, **kwargs)"
    ),
    "xpmeans.cluster": (
        "(table, k='auto', columns=None, scale='auto', missing=(), random_state=0, *, criterion='auto', "
        "outliers='auto', weights=None, nan_policy='omit', exclude=None, categorical=None, header=None, "
        "separator=None, decimal=None, encoding=None, sheet=None, verbose=None, **kwargs)"
    ),
    "xpmeans.k_means": "(X, n_clusters, *, sample_weight=None, return_n_iter=False, **kwargs)",
    "xpmeans.kmeans_plusplus": (
        "(X, n_clusters, *, sample_weight=None, x_squared_norms=None, random_state=None, n_local_trials=None, "
        "device=None, working_memory=None, n_threads=None)"
    ),
    "xpmeans.load": "(path)",
    "xpmeans.open_shards": "(paths, column=None)",
    "xpmeans.KMeans.from_centers": "(centers, **kwargs)",
    "xpmeans.KMeans.save": "(path)",
    "xpmeans.KMeans.as_sklearn": "()",
    "xpmeans.choosing.Choice.model": "(k=None)",
    "xpmeans.choosing.Choice.plot": "(ax=None)",
    "xpmeans.choosing.Choice.reasons": "()",
    "xpmeans.distances.pairwise_distances": (
        "(X, Y=None, metric='euclidean', *, p=2.0, device=None, working_memory=None, n_threads=None)"
    ),
    "xpmeans.distances.vdm": "(values, groups, p=2.0)",
    "xpmeans.metrics.adjusted_rand_score": "(labels_true, labels_pred)",
    "xpmeans.metrics.calinski_harabasz_score": "(X, labels, *, device=None, working_memory=None, n_threads=None)",
    "xpmeans.metrics.davies_bouldin_score": (
        "(X, labels, spread='centroid', *, device=None, working_memory=None, n_threads=None)"
    ),
    "xpmeans.metrics.dunn_score": "(X, labels, *, device=None, working_memory=None, n_threads=None)",
    "xpmeans.metrics.fowlkes_mallows_score": "(labels_true, labels_pred)",
    "xpmeans.metrics.normalized_mutual_info_score": "(labels_true, labels_pred, *, average_method='arithmetic')",
    "xpmeans.metrics.pair_counts": "(labels_true, labels_pred)",
    "xpmeans.metrics.pair_jaccard_score": "(labels_true, labels_pred)",
    "xpmeans.metrics.rand_score": "(labels_true, labels_pred)",
    "xpmeans.metrics.silhouette_samples": (
        "(X, labels, *, metric='euclidean', device=None, working_memory=None, n_threads=None, **kwargs)"
    ),
    "xpmeans.metrics.silhouette_score": (
        "(X, labels, *, metric='euclidean', sample_size=None, random_state=None, device=None, working_memory=None, "
        "n_threads=None, **kwargs)"
    ),
    "xpmeans.plot.curves": "(choice, *, ax=None)",
    "xpmeans.plot.elbow": "(choice, *, ax=None)",
    "xpmeans.plot.radar": "(centers, *, names=None, ax=None)",
    "xpmeans.plot.scatter": "(X, labels, *, columns=None, centers=None, ax=None)",
    "xpmeans.plot.silhouette": "(X, labels=None, *, ax=None, **kwargs)",
    "xpmeans.plot.sizes": "(labels, *, ax=None)",
    "xpmeans.solvers.elkan": SOLVER_SIGNATURE,
    "xpmeans.solvers.hamerly": SOLVER_SIGNATURE,
    "xpmeans.solvers.lloyd": SOLVER_SIGNATURE,
    "xpmeans.solvers.yinyang": SOLVER_SIGNATURE,
    "xpmeans.tables.TableClustering.predict": "(table, *, device=None, working_memory=None, n_threads=None, **kwargs)",
    "xpmeans.tables.TableClustering.report": "(path)",
    "xpmeans.tables.TableClustering.save": "(path)",
    "xpmeans.tables.TableClustering.write": "(output=None, *, report=None, model=None)",
    "xpmeans.tables.TableModel.predict": "(table, *, device=None, working_memory=None, n_threads=None, **kwargs)",
    "xpmeans.tables.TableModel.save": "(path)",
}
SHARED_METHOD_SIGNATURES = {
    "fit_predict": "(X, y=None, sample_weight=None, **kwargs)",
    "fit_transform": "(X, y=None, sample_weight=None, **kwargs)",
    "predict": "(X)",
    "score": "(X, y=None, sample_weight=None)",
    "transform": "(X)",
}
FITTED_ATTRIBUTES = {
    "BisectingKMeans": ["cluster_centers_", "device_", "feature_names_in_", "inertia_", "labels_", "n_features_in_"],
    "KMeans": [
        "cluster_centers_",
        "converged_",
        "device_",
        "feature_names_in_",
        "history_",
        "inertia_",
        "labels_",
        "n_features_in_",
        "n_iter_",
    ],
    "MiniBatchKMeans": [
        "cluster_centers_",
        "converged_",
        "device_",
        "feature_names_in_",
        "inertia_",
        "labels_",
        "n_features_in_",
        "n_iter_",
        "n_steps_",
    ],
    "MixedKMeans": [
        "categorical_",
        "cluster_centers_",
        "converged_",
        "device_",
        "feature_names_in_",
        "history_",
        "inertia_",
        "labels_",
        "n_features_in_",
        "n_iter_",
    ],
}
PAIR_COUNTS_FIELDS = ("a", "b", "c", "d")
X = pd.DataFrame({"a": [0.0, 1, 2, 10, 11, 12], "b": [0.0, 2, 1, 12, 10, 11]})


def format_signature(function):
    """Return the parameters of `function` and their defaults as a string, without annotations and `self`.

    Callers cannot use the name of a `**` parameter, so it is always given as `kwargs`.
    """
    parameters = inspect.signature(function).parameters.values()
    unannotated = [
        parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"
    ]
    return re.sub(r"\*\*\w+", "**kwargs", str(inspect.Signature(unannotated)))


def find_missing_attributes(instance, names):
    return [name for name in names if not hasattr(instance, name)]


@pytest.mark.parametrize("module_name", EXPORTS)
def test_module_exports(module_name):
    module = import_module(module_name)
    assert sorted(module.__all__) == EXPORTS[module_name]
    assert find_missing_attributes(module, module.__all__) == []
    assert set(module.__all__) <= set(dir(module))


def test_all_other_modules_are_private():
    modules = pkgutil.iter_modules(xpmeans.__path__, "xpmeans.")
    assert {module.name for module in modules if "._" not in module.name} == {*EXPORTS, "xpmeans.exceptions"} - {
        "xpmeans"
    }


@pytest.mark.slow
def test_misspelled_export_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Kmeans'"):
        _ = xpmeans.Kmeans


@pytest.mark.slow
def test_misspelled_export_is_a_type_error(tmp_path):
    pytest.importorskip("mypy", reason="mypy is not installed")
    # Only `__init__.py` is copied, because checking the whole package takes a minute.
    (tmp_path / "xpmeans").mkdir()
    shutil.copy(xpmeans.__file__, tmp_path / "xpmeans")
    (tmp_path / "program.py").write_text("import xpmeans\nxpmeans.KMeans\nxpmeans.Kmeans\n")
    arguments = [
        "--config-file=",
        "--ignore-missing-imports",
        f"--cache-dir={os.devnull}",
        str(tmp_path / "program.py"),
    ]
    # In a subprocess, because mypy changes the settings of the garbage collector.
    output = subprocess.run([sys.executable, "-m", "mypy", *arguments], capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if "program.py:" in line]
    assert len(errors) == 1
    assert 'no attribute "Kmeans"' in errors[0]


def test_tables_and_choosing_export_the_top_level_functions():
    assert import_module("xpmeans.choosing").choose_k is xpmeans.choose_k
    assert import_module("xpmeans.tables").cluster is xpmeans.cluster


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert format_signature(pkgutil.resolve_name(name)) == SIGNATURES[name]


@pytest.mark.parametrize("class_name", FITTED_ATTRIBUTES)
def test_estimator_methods_and_fitted_attributes(class_name):
    model = getattr(xpmeans, class_name)(2, random_state=0).fit(X)
    assert {
        name: format_signature(getattr(model, name)) for name in SHARED_METHOD_SIGNATURES
    } == SHARED_METHOD_SIGNATURES
    assert find_missing_attributes(model, ["get_feature_names_out", "get_params", "set_output", "set_params"]) == []
    assert sorted(name for name in vars(model) if name.endswith("_")) == FITTED_ATTRIBUTES[class_name]


def test_solver_result_attributes():
    result = xpmeans.solvers.lloyd(X.to_numpy(), X.to_numpy()[[0, 3]])
    assert isinstance(result, xpmeans.solvers.Result)
    names = ["centers", "labels", "inertia", "n_iter", "converged", "history", "n_empty", "device", "fell_back"]
    assert find_missing_attributes(result, names) == []
    assert result.history.dtype.names == ("inertia", "shift", "moved")


def test_pair_counts_fields():
    assert xpmeans.metrics.PairCounts._fields == PAIR_COUNTS_FIELDS


def test_choice_attributes():
    choice = xpmeans.choose_k(X, [1, 2, 3], random_state=0)
    names = ["best_k", "ks", "scores", "picks", "structured", "elbow_sharpness", "silhouette_rows", "reasons"]
    assert find_missing_attributes(choice, names) == []
    assert set(choice.scores) == {"inertia", "silhouette", "calinski_harabasz", "davies_bouldin"}


def test_table_clustering_and_model_attributes(tmp_path):
    clustering = xpmeans.cluster(X, 2)
    names = ["k", "columns", "centers", "labels", "sizes", "inertia", "profile", "notes", "choice"]
    assert find_missing_attributes(clustering, names) == []
    assert list(clustering.profile.columns) == ["cluster", "column", "used", "category", "value", "overall", "effect"]
    clustering.save(tmp_path / "model.json")
    assert find_missing_attributes(xpmeans.load(tmp_path / "model.json"), ["k", "columns", "centers"]) == []
