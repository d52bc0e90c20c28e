"""`choose_k`: fit and score each candidate k, and recommend one."""

from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from xpmeans._execution.missing_values import run_with_nan_policy
from xpmeans._utils.progress import Progress
from xpmeans._validation.criteria import CRITERIA, Criterion
from xpmeans._validation.parameters import check_choice, check_integer, check_random_state
from xpmeans.choosing._choice import Choice
from xpmeans.choosing._evaluation import evaluate_sweep
from xpmeans.choosing._selection import find_alternative_k
from xpmeans.choosing._sweep import SweepInput

DEFAULT_MAX_K = 15


def choose_k(
    X: Any,
    ks: Any = None,
    *,
    criterion: Criterion = "auto",
    sample_weight: Any = None,
    random_state: Any = None,
    verbose: bool | None = None,
    **options: Any,
) -> Choice:
    """Fit k-means for several numbers of clusters, score the fits, and recommend one.

    Parameters
    ----------
    X : array or data frame of shape (n_samples, n_features)
        A table with text or categorical columns is clustered with `MixedKMeans`.
    ks : sequence of int, optional
        The candidate numbers of clusters. The default is 1 to min(15, n_samples // 2).
    criterion : {"auto", "elbow", "silhouette", "calinski_harabasz", "davies_bouldin"}, default="auto"
        The method that selects k alone. "auto" combines them, and selects 1 if there is no cluster structure.
    sample_weight : array of shape (n_samples,), optional
        Used in the fits and in the scores. An integer weight is equivalent to that many copies of the row.
    random_state : int, RandomState or Generator, optional
    verbose : bool, optional
        Whether to show a progress bar on standard error. By default, it appears after one second in a terminal or a
        notebook.
    **options
        Passed to `KMeans` or `MixedKMeans`: for example `nan_policy`, `effort`, `device` or `categorical`.

    Returns
    -------
    Choice
        Its `repr` gives the recommended k, the reason, and whether the data has cluster structure.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(300, centers=[[0, 0], [8, 0], [4, 7]], random_state=0)
    >>> choice = choose_k(X, random_state=0)
    >>> choice.best_k, choice.picks["elbow"], choice.picks["silhouette"]
    (3, 3, 3)
    >>> choice.model().cluster_centers_.shape
    (3, 2)
    """
    if "n_clusters" in options:
        raise TypeError("choose_k does not accept n_clusters; pass the candidate numbers of clusters as ks.")
    check_choice("criterion", criterion, CRITERIA)
    sweep = SweepInput.from_arguments(X, sample_weight, options | {"random_state": random_state})
    ks = _validate_ks(ks, sweep.matrix.shape[0])
    rng = check_random_state(random_state)
    with closing(Progress(enabled=None if verbose is None else bool(verbose))) as progress:
        # With NaN, the elbow needs the inertia of one cluster.
        models = sweep.fit_models(sorted({*ks, 1} if sweep.metric.omits_nan else ks), progress)
        evaluate = partial(evaluate_sweep, sweep, models, rng, progress)
        evaluation = run_with_nan_policy(evaluate, sweep.metric, rng)
    scores, selection, is_structured, best_split_k, oversplit_k, imputed_fraction = evaluation
    curves = {"inertia": {k: model.inertia_ for k, model in models.items()}, **scores.indices}
    if selection.k_by_method and criterion != "auto":
        if criterion not in selection.k_by_method:
            raise ValueError(f"criterion={criterion!r} needs at least two values of k above 1, but ks is {list(ks)}.")
        best_split_k = selection.k_by_method[criterion]
    prefers_one_cluster = criterion == "auto" and 1 in ks and not is_structured
    return Choice(
        best_k=min(ks) if best_split_k is None or prefers_one_cluster else best_split_k,
        best_split_k=best_split_k,
        criterion=criterion,
        ks=ks,
        scores={name: np.array([curve.get(k, np.nan) for k in ks]) for name, curve in curves.items()},
        picks=selection.k_by_method,
        structured=is_structured,
        elbow_sharpness=selection.elbow_sharpness,
        silhouette_rows=scores.silhouette_sample_size,
        _alternative_k=find_alternative_k(scores, selection, best_split_k),
        _oversplit_k=oversplit_k if criterion == "auto" else None,
        _imputed_fraction=imputed_fraction,
        _cluster_sizes=scores.cluster_sizes[best_split_k] if best_split_k else np.empty(0),
        _models={k: sweep.fit_mixed_model(k) if sweep.mixed_template else models[k] for k in ks},
    )


def _validate_ks(ks: Any, n_samples: int) -> tuple[int, ...]:
    """Return `ks` as a tuple without duplicates, or the default range if it is None."""
    if ks is None:
        return tuple(range(1, min(DEFAULT_MAX_K, max(1, n_samples // 2)) + 1))
    if not np.iterable(ks):
        raise ValueError(f"ks must be a sequence of integers, such as range(1, 16), not {ks!r}.")
    unique_ks = dict[int, None]()  # an ordered set
    for k in ks:
        if check_integer("Every k in ks", k) > n_samples:
            raise ValueError(f"ks has k={k}, but X has only n_samples={n_samples} rows.")
        unique_ks[int(k)] = None
    if not unique_ks:
        raise ValueError("ks is empty; pass at least one number of clusters, such as range(1, 16).")
    return tuple(unique_ks)
