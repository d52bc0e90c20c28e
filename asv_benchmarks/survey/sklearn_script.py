"""The baseline for `xpmeans.cluster`, `choose_k` and the commands: a typical pandas and scikit-learn script."""

import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.metrics import confusion_matrix, silhouette_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

MAX_SAMPLE_ROWS = 10_000


def read_table(table: Any) -> pd.DataFrame:
    return pd.read_csv(table, engine="pyarrow") if isinstance(table, str) else table


def choose_k(X: Any, ks: range = range(2, 16), sample_weight: Any = None) -> int:
    """Return the k with the best silhouette, estimated from a sample as xpmeans does for large input."""
    labels_by_k = {k: KMeans(k, random_state=0).fit_predict(X, sample_weight=sample_weight) for k in ks}
    return max(labels_by_k, key=lambda k: silhouette_score(X, labels_by_k[k], sample_size=4_000, random_state=0))


def cluster(table: Any, k: int | str = "auto", random_state: int = 0) -> Pipeline:
    table = read_table(table)
    if k == "auto":
        k = choose_k(StandardScaler().fit_transform(table))
    elif "-" in str(k):
        first, last = map(int, k.split("-"))
        k = choose_k(StandardScaler().fit_transform(table), range(first, last + 1))
    return make_pipeline(StandardScaler(), KMeans(int(k), random_state=random_state)).fit(table)


def cluster_skewed(table: pd.DataFrame, k: int, weights: str) -> np.ndarray:
    """Take logarithms, standardize, impute, and fit the rows that are not outliers. Return the labels of all rows."""
    X = np.nan_to_num(StandardScaler().fit_transform(np.log1p(table.drop(columns=weights))))
    is_inlier = np.abs(X).max(axis=1) < 6
    return KMeans(k, random_state=0).fit(X[is_inlier], sample_weight=table[weights][is_inlier]).predict(X)


def find_exemplars(model: Pipeline, table: pd.DataFrame) -> np.ndarray:
    return np.argpartition(model.transform(table), 3, axis=0)[:3]


def fit_rules(model: Pipeline, table: pd.DataFrame) -> list[Any]:
    """Fit a tree of depth 3 for each cluster, on a sample."""
    from sklearn.tree import DecisionTreeClassifier  # not imported by the timed commands

    labels = model[-1].labels_[:MAX_SAMPLE_ROWS]
    return [DecisionTreeClassifier(max_depth=3).fit(table[: len(labels)], labels == label) for label in set(labels)]


def compute_stability(model: Pipeline, table: pd.DataFrame) -> np.ndarray:
    """Return each cluster's mean Jaccard similarity to its best match in ten refits on resamples of a sample."""
    X = model[0].transform(table[:MAX_SAMPLE_ROWS])
    similarities = []
    for rows in np.random.default_rng(0).integers(len(X), size=(10, len(X))):
        labels = KMeans(model[-1].n_clusters, random_state=0).fit_predict(X[rows])
        counts = confusion_matrix(model[-1].labels_[rows], labels)
        similarities.append((counts / (counts.sum(axis=0) + counts.sum(axis=1)[:, None] - counts)).max(axis=1))
    return np.mean(similarities, axis=0)


EXPLANATIONS = {"exemplars": find_exemplars, "rules": fit_rules, "stability": compute_stability}


def save(model: Pipeline, path: str) -> None:
    Path(path).write_bytes(pickle.dumps(model))


def load(path: str) -> Pipeline:
    return pickle.loads(Path(path).read_bytes())


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["cluster", source, "-k", k, "-o", output]:
            table = read_table(source)
            table.assign(cluster=cluster(table, k)[-1].labels_).to_csv(output, index=False)
        case ["choose-k", source]:
            print(choose_k(StandardScaler().fit_transform(read_table(source))))
        case ["predict", model, source, "-o", output]:
            table = read_table(source)
            table.assign(cluster=load(model).predict(table)).to_csv(output, index=False)
        case unknown:
            sys.exit(f"unknown arguments: {unknown}")
