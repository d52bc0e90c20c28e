"""Saving estimators, and loading them from valid, corrupt, foreign and newer files."""

import datetime
import io
import json
import pickle
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError

import xpmeans
from xpmeans import BisectingKMeans, KMeans, MiniBatchKMeans, MixedKMeans
from xpmeans._encoding import json_values
from xpmeans._utils.array_api import to_numpy

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
X = np.random.default_rng(0).normal(size=(80, 3))
FRAME = pd.DataFrame(X, columns=list("abc"))
TABLE = {"age": [21.0, 25.0, None, 60.0, 64.0, 70.0], "color": ["red", "red", None, "blue", "blue", "green"]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.xpm"


def save_and_load(model, path):
    model.save(path)
    return xpmeans.load(path)


def rewrite_document(path, **changes):
    """Replace entries of the JSON document in the saved estimator at `path`."""
    with np.load(path) as archive:
        entries = dict(archive)
    document = json.loads(entries["xpmeans_estimator"].item()) | changes
    with path.open("wb") as file:
        np.savez(file, **entries | {"xpmeans_estimator": json.dumps(document).encode()})


@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans, BisectingKMeans, MixedKMeans])
def test_loaded_estimator_has_the_same_state_and_results(path, monkeypatch, estimator):
    model = estimator(5, random_state=0, working_memory="64MB").set_output(transform="pandas").fit(FRAME)
    model.save(path)
    with monkeypatch.context() as patch:
        for name in "load", "loads", "Unpickler":
            patch.delattr(pickle, name)
        loaded = xpmeans.load(path)
    assert (type(loaded), loaded.get_params()) == (estimator, model.get_params())
    assert vars(model).keys() ^ vars(loaded).keys() == {"labels_", "_fit_used_fallback"}
    for name in vars(loaded):
        if name.endswith("_"):
            assert_array_equal(getattr(loaded, name), getattr(model, name), strict=True)
    assert_array_equal(loaded.predict(FRAME), model.labels_)
    pd.testing.assert_frame_equal(loaded.transform(FRAME), model.transform(FRAME))
    with pytest.raises(ValueError, match="feature names should match"):
        loaded.predict(FRAME[list("bac")])


def test_loaded_model_keeps_the_metric_of_the_fit(path):
    model = KMeans.from_centers(X[:9], metric="minkowski", p=3).set_params(metric="euclidean")
    assert_array_equal(save_and_load(model, path).predict(X), cdist(X, X[:9], "minkowski", p=3).argmin(axis=1))


def test_device_arrays_load_as_numpy(xp, path):
    model = KMeans.from_centers(xp.asarray(X[:4]), init=xp.asarray(X[:4]))
    loaded = save_and_load(model, path)
    for array in loaded.cluster_centers_, loaded.init:
        assert_array_equal(array, to_numpy(model.cluster_centers_), strict=True)


@pytest.mark.parametrize("random_state", [0, np.random.RandomState(1), np.random.default_rng(2)])
def test_partial_fit_continues_as_if_not_saved(path, random_state):
    model = MiniBatchKMeans(6, random_state=random_state, reassignment_ratio=0.9).partial_fit(X[:30])
    loaded = save_and_load(model, path)
    for batch in X[30:], X:
        assert_array_equal(loaded.partial_fit(batch).cluster_centers_, model.partial_fit(batch).cluster_centers_)
    assert loaded.n_steps_ == 3


@pytest.mark.parametrize("categorical_metric", ["vdm", "overlap"])
@pytest.mark.parametrize("library", [pd, pl])
def test_mixed_model_keeps_its_encoders_and_center_frame(path, library, categorical_metric):
    table = library.DataFrame(TABLE)
    model = MixedKMeans(3, categorical=["color"], categorical_metric=categorical_metric, random_state=0).fit(table)
    loaded = save_and_load(model, path)
    assert loaded.cluster_centers_.equals(model.cluster_centers_)
    new_rows = library.DataFrame({"age": [None, 30.0], "color": ["unseen", None]})
    assert_array_equal(loaded.transform(new_rows), model.transform(new_rows))


def test_mixed_model_loads_without_its_frame_library(path, monkeypatch):
    model = MixedKMeans(2, random_state=0).fit(pl.DataFrame(TABLE))
    monkeypatch.setattr(json_values, "find_spec", lambda name: None)
    assert save_and_load(model, path).cluster_centers_.tolist() == list(map(list, model.cluster_centers_.rows()))


def test_mixed_model_saves_assigned_centers(path):
    model = MixedKMeans(2, random_state=0).fit(pd.DataFrame(TABLE))
    model.cluster_centers_ = model.cluster_centers_[::-1]
    assert_array_equal(save_and_load(model, path).predict(pd.DataFrame(TABLE)), 1 - model.labels_)


def test_categories_keep_their_types(path):
    categories = [
        *(True, 2**70, "7", 7, 0.1, b"\0", "\ud800", None, ("a", 1), Decimal("1.10"), UUID(int=5), pd.Interval(0, 1)),
        *(datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC), datetime.time(3, 4)),
    ]
    rows = np.fromiter(categories, object)[:, None]
    model = MixedKMeans(len(rows), categorical_metric="overlap", effort="plain", random_state=0).fit(rows)
    loaded = save_and_load(model, path)
    assert repr(loaded.cluster_centers_.tolist()) == repr(model.cluster_centers_.tolist())
    assert_array_equal(loaded.predict(rows), model.labels_)


def test_stored_version_1_estimators_predict_as_when_saved():
    new_rows = [[0.0, 1.0], [11.0, 1.0], [29.0, 4.0], [19.5, 0.0]]
    assert xpmeans.load(DATA_DIRECTORY / "kmeans_version_1.xpm").predict(new_rows).tolist() == [0, 1, 2, 1]
    assert xpmeans.load(DATA_DIRECTORY / "bisecting_version_1.xpm").predict(new_rows).tolist() == [0, 1, 2, 2]
    minibatch = xpmeans.load(DATA_DIRECTORY / "minibatch_version_1.xpm")
    assert minibatch.partial_fit([[5.0, 1.0]]).cluster_centers_[0].tolist() == [2.0, 1.0]
    mixed = xpmeans.load(DATA_DIRECTORY / "mixed_version_1.xpm")
    assert mixed.predict(pd.DataFrame({"age": [65.0, 20.0], "color": ["blue", "unseen"]})).tolist() == [0, 1]


def test_unsupported_model_is_rejected_and_the_old_file_is_kept(path):
    class CustomKMeans(KMeans):
        pass

    path.write_bytes(b"previous content")
    with pytest.raises(ValueError, match=r"parameter init holds a value of type function.*init='k-means\+\+'"):
        KMeans.from_centers(X[:2], init=lambda *args, **kwargs: X[:2]).save(path)
    with pytest.raises(ValueError, match="fitted data holds a value of type object"):
        MixedKMeans(1).fit([[object()]]).save(path)
    with pytest.raises(ValueError, match="CustomKMeans cannot be saved"):
        CustomKMeans.from_centers(X[:2]).save(path)
    with pytest.raises(NotFittedError):
        KMeans().save(path)
    with pytest.raises(ValueError, match=r"\.npy is the extension of a table"):
        KMeans.from_centers(X[:2]).save(path.with_suffix(".npy"))
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"previous content"]


def test_interrupted_save_keeps_the_old_file(path, monkeypatch):
    def write_and_interrupt(file, *args, **kwargs):
        file.write(b"partial")
        raise KeyboardInterrupt

    path.write_bytes(b"previous content")
    monkeypatch.setattr(np.lib.format, "write_array", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        KMeans.from_centers(X[:2]).save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"previous content"]


def test_truncated_or_corrupt_file_never_gives_another_model(path):
    KMeans.from_centers(X[:4]).save(path)
    content = path.read_bytes()
    for position in range(0, len(content), 7):
        path.write_bytes(content[:position])
        with pytest.raises(ValueError, match="truncated"):
            xpmeans.load(path)
        path.write_bytes(content[:position] + bytes([content[position] ^ 0x10]) + content[position + 1 :])
        try:
            centers = xpmeans.load(path).cluster_centers_
        except ValueError:
            continue
        assert_array_equal(centers, X[:4])  # the byte was in a field that readers ignore


def test_foreign_file_is_rejected(path):
    archive = io.BytesIO()
    np.savez(archive, centers=X)
    for content in archive.getvalue(), pickle.dumps(KMeans()), b"a,b\n1,2\n", b'{"format": "other"}':
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.xpm is not a model saved by xpmeans"):
            xpmeans.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format version 2.*newer xpmeans"),
        ({"class": "FutureKMeans"}, "uses FutureKMeans.*upgrade"),
        ({"parameters": {"future_option": 1}}, "uses future_option.*upgrade"),
        ({"attributes": {"predict": 1}}, "uses predict"),
        ({"attributes": {}}, "corrupt.*cluster_centers_"),
        ({"parameters": {"init": {"function": "print"}}}, "corrupt.*'function'"),
    ],
)
def test_newer_or_invalid_document_is_rejected(path, changes, message):
    KMeans.from_centers(X[:2]).save(path)
    rewrite_document(path, **changes)
    with pytest.raises(ValueError, match=message):
        xpmeans.load(path)
