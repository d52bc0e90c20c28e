"""An interrupted fit resumes from its checkpoint and returns the same result."""

import itertools
import shutil
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from sklearn.datasets import make_blobs

import oracle
from xpmeans import KMeans
from xpmeans._kmeans import checkpoint, iteration

X = make_blobs(30_000, 4, centers=30, cluster_std=4, random_state=0)[0]


class InterruptError(Exception):
    """Simulates the termination of the process."""


def fit_until_interrupted(monkeypatch, path, n_saves, rows=X, **options):
    """Fit with a checkpoint at `path` that saves in every iteration, and interrupt after `n_saves` saves."""
    original_save = checkpoint.Checkpoint._save
    save_counter = itertools.count(1)

    def save_and_interrupt(self):
        original_save(self)
        if next(save_counter) == n_saves:
            raise InterruptError

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "SAVE_INTERVAL_FACTOR", 0)
        patch.setattr(checkpoint.Checkpoint, "_save", save_and_interrupt)
        with pytest.raises(InterruptError):
            KMeans(12, **options).fit(rows, checkpoint=path)


@pytest.mark.parametrize("n_saves", [1, 2, 6, 16])
@pytest.mark.parametrize(
    "options", [{}, {"n_init": 3, "effort": "plain", "max_iter": 9}, {"metric": "cosine"}], ids=str
)
def test_resumed_fit_is_bitwise_identical(tmp_path, monkeypatch, n_saves, options):
    options = {"random_state": 0, "tol": 0, **options}
    fit_until_interrupted(monkeypatch, tmp_path / "fit", n_saves, **options)
    resumed = KMeans(12, **options).fit(X, checkpoint=tmp_path / "fit")
    expected = KMeans(12, **options).fit(X)
    for name in "cluster_centers_", "labels_", "inertia_", "history_":
        np.testing.assert_array_equal(getattr(resumed, name), getattr(expected, name))
    assert not list(tmp_path.iterdir())


def test_unseeded_fit_resumes_without_repeating_iterations(tmp_path, monkeypatch):
    fit_until_interrupted(monkeypatch, tmp_path / "fit", 7, tol=0, max_iter=8)
    iterations = []
    monkeypatch.setattr(
        iteration, "IterationStats", lambda *args: iterations.append(args) or checkpoint.IterationStats(*args)
    )
    assert KMeans(12, tol=0, max_iter=8).fit(X, checkpoint=tmp_path / "fit").n_iter_ == 8
    assert len(iterations) == 3


def test_fit_resumes_with_a_different_shard_layout(tmp_path, monkeypatch):
    rows = X - X.mean(axis=0)
    fit_until_interrupted(monkeypatch, tmp_path / "fit", 4, da.from_array(rows, (7000, 4)), random_state=0)
    resumed = KMeans(12, random_state=0).fit(rows, checkpoint=tmp_path / "fit")
    np.testing.assert_array_equal(resumed.labels_, KMeans(12, random_state=0).fit(rows).labels_)


def test_mismatched_or_unrelated_file_raises_and_is_not_modified(tmp_path, monkeypatch):
    fit_until_interrupted(monkeypatch, path := tmp_path / "fit", 3, random_state=0)
    modified = X + (np.arange(len(X)) == 777)[:, None]
    for rows, k, seed in (modified, 12, 0), (X[::-1], 12, 0), (X, 11, 0), (X, 12, 1):
        with pytest.raises(ValueError, match="other data or parameters"):
            KMeans(k, random_state=seed).fit(rows, checkpoint=path)
    path.write_text("unrelated content")
    with pytest.raises(ValueError, match="not a checkpoint"):
        KMeans(12).fit(X, checkpoint=path)
    assert path.read_text() == "unrelated content"


def test_corrupt_file_raises_value_error_and_is_not_modified(tmp_path, monkeypatch):
    rows = X[:500]
    fit_until_interrupted(monkeypatch, path := tmp_path / "fit", 3, rows, random_state=0, tol=0)
    original = path.read_bytes()
    first_record = original.index(b"PK\x01\x02")  # of the central directory
    steps_record = original.rindex(b"PK\x01\x02", 0, original.rindex(b"0.steps.npy"))
    bit_flips = {
        "zip version": (first_record + 6, 0x80),
        "encryption flag": (first_record + 8, 1),
        "unknown compression method": (first_record + 10, 1),
        "deflate": (first_record + 10, 8),
        "bzip2": (first_record + 10, 12),
        "comment length that hides the last entry": (steps_record + 33, 1),
        "central directory offset": (len(original) - 3, 0x40),
        "array shape": (original.index(b"(12, 4)") + 2, 2),
        "array data": (original.index(b"(12, 4)") + 200, 1),
    }
    contents = {"empty": b"", "truncated": original[:-30]}
    for name, (offset, mask) in bit_flips.items():
        contents[name] = original[:offset] + bytes([original[offset] ^ mask]) + original[offset + 1 :]
    for name, content in contents.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match="corrupt"):
            KMeans(12, random_state=0, tol=0).fit(rows, checkpoint=path)
        assert path.read_bytes() == content, name


@pytest.mark.parametrize("key", ["version", "job", "sums", "0.start", "0.random", "0.totals"])
def test_file_without_a_required_entry_raises_value_error(tmp_path, monkeypatch, key):
    fit_until_interrupted(monkeypatch, path := tmp_path / "fit.npz", 3, X[:500], random_state=0, tol=0)
    with np.load(path) as archive:
        entries = dict(archive)
    del entries[key]
    np.savez(path, **entries)
    with pytest.raises(ValueError, match="corrupt"):
        KMeans(12, random_state=0, tol=0).fit(X[:500], checkpoint=path)


def test_fit_resumes_from_version_1_file(tmp_path):
    """The file contains the state after three iterations of this fit."""
    rows = np.arange(60.0)[:, None] ** 2
    shutil.copy(Path(__file__).parents[1] / "data" / "checkpoint_version_1.npz", tmp_path / "fit")
    resumed = KMeans(4, init=rows[:4], tol=0).fit(rows, checkpoint=tmp_path / "fit")
    np.testing.assert_allclose(resumed.cluster_centers_, oracle.run_lloyd(rows, rows[:4], max_iter=300)[0])
    assert not list(tmp_path.iterdir())
