"""The timed calls and their baselines."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import xpmeans

from . import feature_setups, scorers, setups, simple_baselines, sklearn_script
from .inputs import INTERFACES, LABEL_CONVERTERS, REDUCED_SHAPES, SHAPES, STORED_INTERFACES, Inputs, Shape
from .setups import Setup, make_function_setup, make_plot_setup, prepare_fit, prepare_inference


class Case(NamedTuple):
    """One timed call, with a setup for xpmeans and for each baseline."""

    name: str
    setups_by_module: dict[str, Setup]  # xpmeans first; a key is a module name, optionally followed by a variant
    scorer: Callable[[Inputs, Any], float] | None = None
    shapes: dict[str, Shape] = SHAPES
    interface: str = "float64"
    n_seeds: int = 1
    has_slow_baselines: bool = False  # whether they would take more than about 10 s at the large size

    def adapt_to_size(self, size: str) -> Case:
        """Return the case without its baselines if they are too slow for `size`."""
        if self.has_slow_baselines and size == "large":
            return self._replace(setups_by_module={XPMEANS: self.setups_by_module[XPMEANS]})
        return self


XPMEANS = "xpmeans"
SKLEARN = "sklearn.cluster"
INTELEX = "sklearnex.cluster"
SIMPLE_BASELINES = simple_baselines.__name__
SKLEARN_SCRIPT = sklearn_script.__name__
METRIC_MODULES = "xpmeans.metrics", "sklearn.metrics"
# For calls that do not depend on the number of rows.
SMALL_SHAPES = {size: REDUCED_SHAPES[size] for size in ("small", "usual")}
ONE_FEATURE_SHAPES = {size: (n_samples, 1, n_clusters) for size, (n_samples, _, n_clusters) in SHAPES.items()}
MANY_CLUSTER_SHAPES = {"large": (100_000, 64, 1024)}


def share_setup(setup: Setup, *modules: str) -> dict[str, Setup]:
    """Map each of `modules`, which have the same interface, to `setup`. The default is those with a `KMeans`."""
    return dict.fromkeys(modules or (XPMEANS, SKLEARN, INTELEX), setup)


def get_rows_and_labels(inputs: Inputs) -> tuple[Any, Any]:
    return inputs.X, inputs.labels


def get_two_labelings(inputs: Inputs, convert: Callable[..., Any] = lambda labels: labels) -> tuple[Any, Any]:
    return convert(inputs.labels), convert(inputs.other_labels)


def iter_kmeans_cases() -> Iterator[Case]:
    seeded_case = partial(Case, scorer=scorers.compute_inertia, n_seeds=3)
    yield seeded_case("KMeans.fit", share_setup(prepare_fit))
    yield seeded_case("KMeans.fit, plain", share_setup(prepare_fit) | {XPMEANS: partial(prepare_fit, effort="plain")})
    subsampling_baselines = {"faiss": setups.prepare_faiss_fit, "superkmeans": setups.prepare_superkmeans_fit}
    yield seeded_case("KMeans.fit, fast", {XPMEANS: partial(prepare_fit, effort="fast"), **subsampling_baselines})
    fixed_init_baselines = share_setup(setups.prepare_fit_from_centers, SKLEARN, INTELEX) | {
        "faiss": setups.prepare_faiss_full_passes
    }
    full_pass_baselines = {
        f"superkmeans {name}": partial(setups.prepare_superkmeans_full_passes, quantizer=name)
        for name in ("f32", "sq8")
    }
    yield Case(
        "KMeans.fit, given centers",
        {XPMEANS: setups.prepare_fit_from_centers, **fixed_init_baselines, **full_pass_baselines},
        scorers.compute_inertia,
    )
    warm_start = {
        XPMEANS: lambda module, inputs: prepare_fit(module, inputs, init=inputs.initial_centers, effort="fast"),
        "faiss": partial(setups.prepare_faiss_fit, use_initial_centers=True),
    }
    yield Case("KMeans.fit, fast, given centers", warm_start, scorers.compute_inertia)
    many_clusters = {XPMEANS: partial(prepare_fit, effort="fast"), **subsampling_baselines}
    yield Case("KMeans.fit, fast, k=1024", many_clusters, scorers.compute_inertia, MANY_CLUSTER_SHAPES)
    yield Case(
        "KMeans.fit, n_init=10", share_setup(partial(prepare_fit, n_init=10)), scorers.compute_inertia, REDUCED_SHAPES
    )
    weighted = share_setup(lambda module, inputs: partial(prepare_fit(module, inputs), sample_weight=inputs.weights))
    yield seeded_case("KMeans.fit, weighted", weighted, scorer=scorers.compute_weighted_inertia)
    cosine = share_setup(setups.prepare_normalized_fit) | {XPMEANS: partial(prepare_fit, metric="cosine")}
    yield seeded_case("KMeans.fit, cosine", cosine, scorer=scorers.compute_cosine_cost)
    yield Case("KMeans.fit, manhattan", {XPMEANS: partial(prepare_fit, metric="manhattan")}, shapes=REDUCED_SHAPES)
    yield Case("KMeans.fit, minkowski", {XPMEANS: partial(prepare_fit, metric="minkowski", p=3)}, shapes=REDUCED_SHAPES)
    yield Case(
        "KMeans.fit, size limits",
        share_setup(setups.prepare_size_constrained_fit, XPMEANS, "k_means_constrained"),
        scorers.compute_label_inertia,
        REDUCED_SHAPES,
    )
    yield seeded_case(
        "KMeans.fit_predict",
        share_setup(partial(prepare_fit, method="fit_predict")),
        scorer=scorers.compute_label_inertia,
    )
    yield seeded_case(
        "KMeans.fit_transform",
        share_setup(partial(prepare_fit, method="fit_transform")),
        scorer=scorers.sum_min_sq_distances,
    )
    predict = share_setup(prepare_inference) | {"faiss": setups.prepare_faiss_predict}
    yield Case("KMeans.predict", predict, scorers.compute_label_inertia)
    yield Case("KMeans.predict, k=1024", predict, scorers.compute_label_inertia, MANY_CLUSTER_SHAPES)
    for method in "transform", "score":
        yield Case(f"KMeans.{method}", share_setup(partial(prepare_inference, method=method)), scorers.sum_values)
    for name in "k_means", "kmeans_plusplus":
        yield seeded_case(name, share_setup(partial(setups.prepare_seeded_function, name=name), XPMEANS, SKLEARN))
    for name in "lloyd", "elkan", "hamerly", "yinyang":
        yield Case(
            f"solvers.{name}",
            {"xpmeans.solvers": partial(setups.prepare_solver, name=name), **fixed_init_baselines},
            scorers.compute_inertia,
        )


def iter_variant_cases() -> Iterator[Case]:
    for name in "MiniBatchKMeans", "BisectingKMeans":
        yield Case(
            f"{name}.fit",
            share_setup(partial(prepare_fit, estimator=name), XPMEANS, SKLEARN),
            scorers.compute_inertia,
            n_seeds=3,
        )
        cosine = {
            XPMEANS: partial(prepare_fit, estimator=name, metric="cosine"),
            SKLEARN: partial(setups.prepare_normalized_fit, estimator=name),
        }
        yield Case(f"{name}.fit, cosine", cosine, scorers.compute_cosine_cost, n_seeds=3)
        yield Case(f"{name}.predict", share_setup(partial(setups.prepare_predict, estimator=name), XPMEANS, SKLEARN))
    yield Case(
        "MiniBatchKMeans.partial_fit",
        share_setup(setups.prepare_partial_fit, XPMEANS, SKLEARN),
        scorers.compute_inertia,
        n_seeds=3,
    )
    for name, method, scorer in ("fit", "fit_predict", scorers.compute_kprototypes_cost), ("predict", "predict", None):
        overlap, vdm = (
            partial(setups.prepare_mixed_call, method=method, categorical_metric=metric)
            for metric in ("overlap", "vdm")
        )
        yield Case(f"MixedKMeans.{name}", share_setup(vdm))
        prototypes = share_setup(overlap, XPMEANS, "kmodes.kprototypes")
        yield Case(f"MixedKMeans.{name}, overlap", prototypes, scorer, REDUCED_SHAPES, has_slow_baselines=name == "fit")


def iter_feature_cases() -> Iterator[Case]:
    multi_case = partial(Case, scorer=scorers.sum_problem_inertias)
    yield multi_case("MultiKMeans.fit", share_setup(feature_setups.prepare_multi_fit))
    fast = {
        XPMEANS: partial(feature_setups.prepare_multi_fit, effort="fast"),
        "faiss": feature_setups.prepare_faiss_multi_fit,
    }
    yield multi_case("MultiKMeans.fit, fast", fast)
    yield multi_case("MultiKMeans.fit, groups", share_setup(feature_setups.prepare_grouped_fit))
    predict = share_setup(feature_setups.prepare_multi_predict, XPMEANS, "scipy.cluster.vq")
    yield Case("MultiKMeans.predict", predict, scorers.sum_values)
    univariate = share_setup(feature_setups.prepare_univariate_fit, XPMEANS, SKLEARN, INTELEX, "kmeans1d")
    yield Case("KMeans.fit, one feature", univariate, scorers.compute_inertia, ONE_FEATURE_SHAPES)
    yield Case("KMeans.fit, fixed centers", share_setup(feature_setups.prepare_fixed_centers_fit), n_seeds=3)
    incomplete = share_setup(feature_setups.prepare_incomplete_fit)
    yield Case("KMeans.fit, missing values", incomplete, scorers.compute_incomplete_inertia, n_seeds=3)
    incomplete = share_setup(feature_setups.prepare_incomplete_predict, XPMEANS, SKLEARN)
    yield Case("KMeans.predict, missing values", incomplete, scorers.compute_label_inertia)
    for method in "find_nearest_centers", "find_nearest_samples":
        query = partial(feature_setups.prepare_neighbor_query, method=method)
        yield Case(f"KMeans.{method}", share_setup(query, XPMEANS, "faiss", "sklearn.neighbors"), scorers.sum_values)
    round_trip = share_setup(feature_setups.prepare_model_round_trip, XPMEANS, SKLEARN)
    yield Case("KMeans.save and load", round_trip, shapes=SMALL_SHAPES)


def iter_metric_cases() -> Iterator[Case]:
    for name in "rand_score", "adjusted_rand_score", "fowlkes_mallows_score", "normalized_mutual_info_score":
        yield Case(name, share_setup(make_function_setup(name, get_two_labelings), *METRIC_MODULES), scorers.sum_values)
    for name in "pair_counts", "pair_jaccard_score":
        yield Case(
            name,
            share_setup(make_function_setup(name, get_two_labelings), "xpmeans.metrics", SIMPLE_BASELINES),
            scorers.sum_values,
        )
    for name in "calinski_harabasz_score", "davies_bouldin_score":
        yield Case(
            name, share_setup(make_function_setup(name, get_rows_and_labels), *METRIC_MODULES), scorers.sum_values
        )
    quadratic_case = partial(Case, scorer=scorers.sum_values, shapes=REDUCED_SHAPES)
    for name in "silhouette_score", "silhouette_samples":
        yield quadratic_case(name, share_setup(make_function_setup(name, get_rows_and_labels), *METRIC_MODULES))
    yield quadratic_case(
        "dunn_score",
        share_setup(make_function_setup("dunn_score", get_rows_and_labels), "xpmeans.metrics", SIMPLE_BASELINES),
    )
    pairwise_spread = make_function_setup("davies_bouldin_score", get_rows_and_labels, spread="pairwise")
    yield quadratic_case(
        "davies_bouldin_score, pairwise", share_setup(pairwise_spread, "xpmeans.metrics", SIMPLE_BASELINES)
    )
    for metric in "euclidean", "sqeuclidean", "cosine", "cityblock", "chebyshev", "minkowski":
        options = {"metric": metric} | ({"p": 3} if metric == "minkowski" else {})
        pairwise_setup, cdist_setup = (
            make_function_setup(name, lambda inputs: (inputs.X, inputs.X[:250]), **options)
            for name in ("pairwise_distances", "cdist")
        )
        setups_by_module = share_setup(pairwise_setup, "xpmeans.distances", "sklearn.metrics") | {
            "scipy.spatial.distance": cdist_setup
        }
        yield quadratic_case(f"pairwise_distances, {metric}", setups_by_module)
    vdm = share_setup(make_function_setup("vdm", get_two_labelings), "xpmeans.distances", SIMPLE_BASELINES)
    yield Case("vdm", vdm, lambda inputs, result: result[1].sum())


def iter_table_cases() -> Iterator[Case]:
    sweep = partial(make_function_setup, "choose_k", lambda inputs: (inputs.X,))
    yield Case(
        "choose_k", {XPMEANS: sweep(random_state=0, verbose=False), SKLEARN_SCRIPT: sweep()}, shapes=REDUCED_SHAPES
    )
    weighted_sweep = {
        XPMEANS: lambda module, inputs: partial(
            module.choose_k, inputs.X, sample_weight=inputs.weights, random_state=0, verbose=False
        ),
        SKLEARN_SCRIPT: lambda module, inputs: partial(module.choose_k, inputs.X, sample_weight=inputs.weights),
    }
    yield Case("choose_k, weighted", weighted_sweep, shapes=REDUCED_SHAPES)
    yield Case("cluster, skewed and weighted", share_setup(setups.prepare_skewed_cluster, XPMEANS, SKLEARN_SCRIPT))
    for name in sklearn_script.EXPLANATIONS:
        explanation = partial(setups.prepare_explanation, name=name)
        yield Case(f"cluster(...).{name}", share_setup(explanation, XPMEANS, SKLEARN_SCRIPT))
    for name, source in ("cluster, pandas", "frame"), ("cluster, CSV", "csv_path"):
        yield Case(
            name,
            share_setup(partial(setups.prepare_cluster, source=source), XPMEANS, SKLEARN_SCRIPT),
            scorers.compute_standardized_label_inertia,
        )
    yield Case(
        "cluster, k=auto",
        share_setup(partial(setups.prepare_cluster, source="frame", auto_k=True), XPMEANS, SKLEARN_SCRIPT),
        shapes=REDUCED_SHAPES,
    )
    predict = share_setup(
        lambda module, inputs: partial(module.cluster(inputs.frame, inputs.k).predict, inputs.frame),
        XPMEANS,
        SKLEARN_SCRIPT,
    )
    yield Case("cluster(...).predict", predict, scorers.compute_standardized_label_inertia)
    report = {XPMEANS: lambda module, inputs: partial(module.cluster(inputs.frame, inputs.k).report, "report.html")}
    yield Case("cluster(...).report", report)
    yield Case("cluster(...).save", share_setup(setups.prepare_save, XPMEANS, SKLEARN_SCRIPT), shapes=SMALL_SHAPES)
    yield Case("load", share_setup(setups.prepare_load, XPMEANS, SKLEARN_SCRIPT), shapes=SMALL_SHAPES)
    for name, command_line, shapes in [
        ("cluster", "cluster {csv} -k {k} -o labeled.csv", SHAPES),
        ("cluster -k 3-6", "cluster {csv} -k 3-6 -o labeled.csv", SHAPES),
        ("choose-k", "choose-k {csv}", REDUCED_SHAPES),
        ("predict", "predict model.xpm {csv} -o labeled.csv", SHAPES),
    ]:
        yield Case(
            f"xpmeans {name}",
            share_setup(partial(setups.prepare_command, command_line=command_line), XPMEANS, SKLEARN_SCRIPT),
            shapes=shapes,
        )


def iter_plot_cases() -> Iterator[Case]:
    def run_choose_k(inputs: Inputs) -> tuple[Any]:
        return (xpmeans.choose_k(inputs.X, random_state=0, verbose=False),)

    for name, get_args, shapes, axes_options in [
        ("scatter", get_rows_and_labels, SHAPES, {}),
        ("silhouette", get_rows_and_labels, REDUCED_SHAPES, {}),
        ("sizes", lambda inputs: (inputs.labels,), SHAPES, {}),
        ("radar", lambda inputs: (inputs.initial_centers,), SMALL_SHAPES, {"polar": True}),
        ("elbow", run_choose_k, SMALL_SHAPES, {}),
        ("curves", run_choose_k, SMALL_SHAPES, {"n_axes": 2}),
    ]:
        yield Case(
            f"plot.{name}",
            share_setup(make_plot_setup(name, get_args, **axes_options), "xpmeans.plot", SIMPLE_BASELINES),
            shapes=shapes,
        )


def iter_input_type_cases() -> Iterator[Case]:
    for interface in list(INTERFACES)[1:]:  # the other cases already use the first
        case = partial(Case, shapes=REDUCED_SHAPES if "wide" in interface else SHAPES, interface=interface)
        modules = (XPMEANS, "dask_ml.cluster") if interface == "Dask" else ()
        is_sparse = interface.endswith(("CSR", "CSC"))
        faiss = {} if is_sparse or modules else {"faiss": setups.prepare_faiss_predict}
        yield case(f"KMeans.fit [{interface}]", share_setup(prepare_fit, *modules), scorers.compute_inertia)
        yield case(
            f"KMeans.predict [{interface}]",
            share_setup(prepare_inference, *modules) | faiss,
            scorers.compute_label_inertia,
        )
        # The silhouette is the only one of scikit-learn's indices that accepts sparse input.
        name, shapes = ("silhouette_score", SMALL_SHAPES) if is_sparse else ("calinski_harabasz_score", SHAPES)
        yield case(
            f"{name} [{interface}]",
            share_setup(make_function_setup(name, get_rows_and_labels), *METRIC_MODULES),
            scorers.sum_values,
            shapes=shapes,
        )
    for interface, (_, load) in STORED_INTERFACES.items():
        for method, scorer in ("fit", scorers.compute_inertia), ("predict", scorers.compute_label_inertia):
            setup = partial(feature_setups.prepare_stored_call, load=load, method=method)
            yield Case(f"KMeans.{method} [{interface}]", share_setup(setup), scorer, interface=interface)
    for name, convert in LABEL_CONVERTERS.items():
        rand = make_function_setup("adjusted_rand_score", partial(get_two_labelings, convert=convert))
        yield Case(f"adjusted_rand_score [{name}]", share_setup(rand, *METRIC_MODULES), scorers.sum_values)


CASE_GENERATORS = (
    iter_kmeans_cases,
    iter_variant_cases,
    iter_feature_cases,
    iter_metric_cases,
    iter_table_cases,
    iter_plot_cases,
    iter_input_type_cases,
)
CASES = {case.name: case for generator in CASE_GENERATORS for case in generator()}
# The rows of the manual's table. Calls whose baselines take tens of seconds are left out.
COMMON_CALLS = (
    "KMeans.fit",
    "KMeans.fit, plain",
    "KMeans.fit, fast",
    "KMeans.fit, given centers",
    "solvers.elkan",
    "KMeans.fit, cosine",
    "KMeans.fit, manhattan",
    "KMeans.fit, one feature",
    "KMeans.fit, missing values",
    "KMeans.predict",
    "KMeans.transform",
    "KMeans.find_nearest_centers",
    "kmeans_plusplus",
    "MiniBatchKMeans.fit",
    "BisectingKMeans.fit",
    "MultiKMeans.fit, fast",
    "adjusted_rand_score",
    "silhouette_score",
    "pairwise_distances, euclidean",
    "choose_k",
    "cluster, pandas",
    "xpmeans cluster",
    "plot.scatter",
    "KMeans.fit [float32]",
    "KMeans.predict [lists]",
    "KMeans.fit [pandas]",
    "KMeans.fit [Parquet shards]",
    "KMeans.fit [wide CSR]",
)
