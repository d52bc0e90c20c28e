"""The estimators in scikit-learn's pipelines, grid search and cross-validation."""

import pickle

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import oracle
from xpmeans import BisectingKMeans, KMeans, MiniBatchKMeans, MixedKMeans, metrics

X, TRUE_LABELS = oracle.make_blobs([40, 30, 20], 3, separation=30)
DATAFRAME = pd.DataFrame(X, columns=["a", "b", "c"], index=np.arange(90)[::-1])
parametrize_estimators = pytest.mark.parametrize(
    "estimator_class", [KMeans, MiniBatchKMeans, BisectingKMeans, MixedKMeans]
)


@parametrize_estimators
@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_pipeline_returns_named_distances_and_survives_clone_and_pickle(estimator_class, output):
    pipeline = clone(make_pipeline(StandardScaler(), estimator_class(3, random_state=0)).set_output(transform=output))
    distances = pipeline.fit_transform(DATAFRAME)
    model = pipeline[-1]
    assert type(distances).__module__.startswith(output)
    assert list(distances.columns) == [f"{estimator_class.__name__.lower()}{i}" for i in range(3)]
    assert_allclose(
        distances, oracle.compute_distances((X - X.mean(axis=0)) / X.std(axis=0), np.asarray(model.cluster_centers_))
    )
    assert_array_equal(pickle.loads(pickle.dumps(pipeline)).predict(DATAFRAME), model.labels_)


@parametrize_estimators
def test_grid_search_with_adjusted_rand_score_finds_cluster_count(estimator_class):
    scorer = make_scorer(metrics.adjusted_rand_score)
    folds = [(np.arange(0, 90, 2), np.arange(1, 90, 2))]
    search = GridSearchCV(
        estimator_class(random_state=0), {"n_clusters": [2, 3, 6]}, scoring=scorer, cv=folds, n_jobs=2
    )
    with parallel_config("threading"):  # processes would take seconds to start
        search.fit(DATAFRAME, TRUE_LABELS)
    assert (search.best_params_, search.best_score_) == ({"n_clusters": 3}, 1)


@parametrize_estimators
def test_cross_validation_score_is_negative_held_out_inertia(estimator_class):
    centers = estimator_class(3, random_state=0).fit(X[::2]).cluster_centers_
    scores = cross_val_score(estimator_class(3, random_state=0), X, cv=[(np.arange(0, 90, 2), np.arange(1, 90, 2))])
    assert_allclose(scores, -oracle.compute_sq_distances(X[1::2], centers).min(axis=1).sum())
