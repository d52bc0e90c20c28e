"""`cluster`: read a table, preprocess it, fit k-means and summarize the clusters."""

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from xpmeans._backends.dispatch import load_cpu_kernels
from xpmeans._encoding.encoders import get_column_slices
from xpmeans._utils.parallel import ThreadExecutor
from xpmeans._validation.criteria import Criterion
from xpmeans._validation.parameters import check_random_state, resolve_resources
from xpmeans.tables._explanations.clustered_table import ClusteredTable
from xpmeans.tables._explanations.explainer import Explainer
from xpmeans.tables._fitting import (
    EstimatorOptions,
    TableFit,
    adapt_preprocessing,
    check_option_names,
    fit_table,
    label_all_rows,
    resolve_metric,
    run_k_sweep,
    validate_k,
)
from xpmeans.tables._model import ModelState
from xpmeans.tables._preprocessing.features import NumericFeature
from xpmeans.tables._preprocessing.options import NanPolicy, PreprocessOptions, Scale
from xpmeans.tables._preprocessing.parsed_source import parse_source
from xpmeans.tables._preprocessing.preparation import PreprocessedTable, preprocess_table
from xpmeans.tables._preprocessing.quality_checks import build_cluster_notes
from xpmeans.tables._preprocessing.vector_features import select_vector_features
from xpmeans.tables._profile import compute_profile
from xpmeans.tables._readers import BatchReader, ReadOptions, is_path, open_table
from xpmeans.tables._readers.batches import expose_index_levels
from xpmeans.tables._result import InputMetadata, TableClustering
from xpmeans.tables._streaming import preprocess_batches
from xpmeans.tables._summary import ClusteringSummary, ProfileEntry
from xpmeans.tables._writers import build_label_name_notes

if TYPE_CHECKING:
    from xpmeans.choosing import Choice

RESOURCE_OPTIONS = "device", "working_memory", "n_threads"
MIN_BYTES_FOR_KERNEL_PRELOAD = 2**24


def cluster(
    table: Any,
    k: int | Sequence[int] | Literal["auto"] = "auto",
    columns: Any = None,
    scale: Scale | None = "auto",
    missing: Any = (),
    random_state: Any = 0,
    *,
    criterion: Criterion = "auto",
    outliers: float | Literal["auto"] | None = "auto",
    weights: str | int | None = None,
    nan_policy: NanPolicy = "omit",
    exclude: Any = None,
    categorical: Any = None,
    header: int | bool | None = None,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    verbose: bool | None = None,
    **options: Unpack[EstimatorOptions],
) -> TableClustering:
    """Cluster the rows of a table, and describe the clusters in its original columns and units.

    Parameters
    ----------
    table : path, data frame or array
        A CSV, TSV, Parquet, xlsx or npy file, a pandas, Polars or Arrow table, or a 1-D or 2-D array. Several
        Parquet or npy files are given as a glob pattern, a directory or a list of `Path`.
    k : int, range or "auto", default="auto"
        The number of clusters, or a range or list of numbers to choose from. "auto" chooses from 2 to 15.
    columns : sequence of names or positions, optional
        The columns to use as features. By default, the numeric columns except identifiers, row numbers and
        constants; if there are none, the only column of vectors, or else the categorical columns.
    scale : {"auto", "standard", "minmax", "robust", None}, default="auto"
        How to scale the numeric features. "auto" is "standard" after a logarithm of each strongly skewed column.
    missing : sequence of numbers or strings, default=()
        Additional missing-value codes, such as -200. By default, a code that several features share is detected.
    random_state : int, RandomState or Generator, default=0
        The seed or random number generator of the fit.
    criterion : {"auto", "elbow", "silhouette", "calinski_harabasz", "davies_bouldin"}, default="auto"
        The method that chooses k. "auto" combines all four, as in `choose_k`.
    outliers : "auto", float or None, default="auto"
        The rows that affect neither the scaling, k nor the centers, and get their nearest center's label. "auto"
        selects the rows with a value far outside its column's distribution, and acts only with `scale="auto"`. A
        number below 0.5 selects that fraction of the rows, the most isolated ones.
    weights : name or position, optional
        A column of non-negative row weights. A row with weight 2 counts as two rows.
    nan_policy : {"omit", "impute"}, default="omit"
        Whether a missing number is left out of the distances, or replaced by its column's mean. Categorical
        features, metrics other than the Euclidean, and size limits always impute.
    exclude : sequence of names or positions, optional
        Columns not to use as features. They are still reported per cluster.
    categorical : sequence of names or positions, optional
        Columns to treat as categorical, even if they hold numbers. They are used as features, unless `columns` is
        given.
    header : int or bool, optional
        The 1-based row number of the header in a text file or a worksheet, or False if there is no header. Detected
        by default.
    separator, decimal, encoding, sheet : str, optional
        The field separator, decimal separator, text encoding and worksheet name. Detected by default.
    verbose : bool, optional
        Whether to show progress on standard error. By default, long fits show it on a terminal or in a notebook.
    **options
        Parameters of `KMeans` or `MixedKMeans`, such as `device` or `effort`. An array as `init` is in the scaled
        features. A Parquet or npy file larger than `working_memory` (1 GB by default) is streamed in batches.

    Returns
    -------
    TableClustering

    Examples
    --------
    >>> sales = {"shop": list("ABCDEF"), "revenue": ["$900", "$1,000", "$1,100", "$8,000", "$9,000", "n/a"]}
    >>> result = cluster(sales, k=2)
    >>> result.labels.tolist(), result.centers["revenue"].tolist()
    ([0, 0, 0, 1, 1, -1], [1000.0, 8500.0])
    >>> result.notes[1]
    "Excluded 'shop': names, codes or free text."
    """
    validated_k = validate_k(k, criterion)
    fit_options: dict[str, Any] = {**options, "random_state": random_state, "verbose": verbose}
    read_options = ReadOptions(header, separator, decimal, encoding, sheet)
    preprocess_options = PreprocessOptions(columns, exclude, categorical, scale, missing, outliers, weights, nan_policy)
    dataset = _read_and_preprocess(table, read_options, preprocess_options, fit_options)
    fit = fit_table(dataset, validated_k, criterion, fit_options)
    summary = _summarize_fit(dataset, fit, fit_options)
    model = _build_model_state(dataset, fit, summary.centers)
    metadata = InputMetadata.from_input(table, dataset.table, model)
    explainer = Explainer(ClusteredTable(dataset, fit, summary, fit_options), is_file=bool(metadata.paths))
    return TableClustering(model, explainer, metadata)


def choose_k_for_table(
    table: Any,
    ks: range | None,
    criterion: Criterion,
    read_options: ReadOptions,
    preprocess_options: PreprocessOptions,
    **fit_options: Any,
) -> tuple[Choice, PreprocessedTable]:
    """Preprocess `table` and score `ks`, by default from 1. Return the scores and the preprocessed table."""
    dataset = _read_and_preprocess(table, read_options, preprocess_options, fit_options)
    return run_k_sweep(dataset, dataset.build_matrix(), ks or 1, criterion, fit_options), dataset


def _read_and_preprocess(
    table: Any, read_options: ReadOptions, preprocess_options: PreprocessOptions, fit_options: dict[str, Any]
) -> PreprocessedTable:
    """Validate the options, then read and preprocess `table`, in memory or in batches."""
    check_option_names(fit_options)
    resources = resolve_resources(*map(fit_options.get, RESOURCE_OPTIONS))
    preprocess_options = adapt_preprocessing(preprocess_options.validate(), fit_options)
    metric = resolve_metric(fit_options)
    check_random_state(fit_options["random_state"])  # validate it before the slow read

    def load_dataset() -> PreprocessedTable:
        source = open_table(table, read_options, resources)
        source = expose_index_levels(source, _list_column_names(preprocess_options))
        source, options = select_vector_features(source, preprocess_options)
        parsed = parse_source(source, read_options.decimal, options)
        if isinstance(source, BatchReader):
            return preprocess_batches(source, parsed, options, metric)
        return preprocess_table(parsed, options, metric)

    if resources.n_threads == 1 or not _is_large_file(table):
        return load_dataset()
    # Loading Numba takes as long as reading half a million rows. Reading releases the GIL, so the two can overlap.
    with ThreadExecutor(1) as pool:
        pool.submit(load_cpu_kernels)
        return load_dataset()


def _list_column_names(options: PreprocessOptions) -> list[str]:
    """Return the column names that `options` may refer to, whole and split at commas."""
    names = list[str]()
    for keys in options.columns, options.exclude, options.categorical, options.weights:
        for key in keys if isinstance(keys, Collection) and not isinstance(keys, str) else [keys]:
            if isinstance(key, str):
                names += key, *key.split(",")
    return names


def _is_large_file(table: Any) -> bool:
    """Return whether `table` is the path of a regular file larger than `MIN_BYTES_FOR_KERNEL_PRELOAD`."""
    return is_path(table) and os.path.isfile(table) and os.path.getsize(table) > MIN_BYTES_FOR_KERNEL_PRELOAD


def _build_model_state(dataset: PreprocessedTable, fit: TableFit, centers: dict[str, list[Any]]) -> ModelState:
    """Collect the preprocessing parameters and centers that are needed to label new rows."""
    selection = dataset.selection
    numeric_fields, _ = selection.split_by_type(selection.feature_fields)
    decimal_separators = {field.decimal_separator for field in numeric_fields} - {""}
    return ModelState(
        features=fit.features,
        n_columns=len(dataset.table.raw_columns),
        has_header=dataset.table.header_values is not None,
        missing_codes=selection.feature_fields[0].missing_codes,
        decimal_separator=decimal_separators.pop() if len(decimal_separators) == 1 else "",
        metric=fit.metric,
        scaled_centers=fit.scaled_centers,
        centers=centers,
    )


def _summarize_fit(dataset: PreprocessedTable, fit: TableFit, fit_options: dict[str, Any]) -> ClusteringSummary:
    """Compute the labels of all rows, the profile, the centers in original units and the notes."""
    resources = {name: fit_options.get(name) for name in RESOURCE_OPTIONS}
    labels = label_all_rows(dataset, fit, resolve_resources(**resources))
    sizes = np.bincount(labels + 1, minlength=len(fit.scaled_centers) + 1)[1:]
    profile = compute_profile(dataset, labels, sizes, dataset.row_weights, dataset.outliers)
    notes = list(dataset.notes)
    if choice := fit.choice:
        verdict, *reasons = str(choice).splitlines()
        notes.append(f"{verdict}. {' '.join(reasons)}")
    notes += build_cluster_notes(labels, sizes.tolist(), dataset.get_row_numbers)
    if not fit.converged and fit_options.get("effort") != "fast":  # its own budget ends a fit, not `max_iter`
        notes.append("The fit did not converge within max_iter iterations.")
    notes += build_label_name_notes(dataset.table)
    return ClusteringSummary(
        source_name=dataset.table.source_name,
        labels=labels,
        sizes=sizes.tolist(),
        centers=_unscale_centers(fit, profile),
        profile_entries=profile,
        notes=notes,
        inertia=fit.inertia,
        choice=choice,
        metric_options={"metric": "cosine"} if fit.metric.is_cosine else {"metric": "minkowski", "p": fit.metric.p},
        resources=resources,
    )


def _unscale_centers(fit: TableFit, profile: list[ProfileEntry]) -> dict[str, list[Any]]:
    """Return each feature's value in every center, in original units.

    For p = 2 it is the weighted mean of the cluster's non-missing values, without its outliers and any transform.
    """
    means = {(entry.column, entry.cluster): entry.value for entry in profile if fit.metric.p == 2}
    column_slices = get_column_slices([feature.encoder for feature in fit.features])
    centers = dict[str, list[Any]]()
    for feature, column_slice in zip(fit.features, column_slices, strict=True):
        if isinstance(feature, NumericFeature):
            values = feature.unscale_values(fit.scaled_centers[:, column_slice.start]).tolist()
            centers[feature.name] = [means.get((feature.name, label), value) for label, value in enumerate(values)]
        else:
            centers[feature.name] = fit.center_categories[feature.name]
    return centers
