"""Fits on shards and with fixed centers, and saving and loading a model."""

import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import xpmeans
from xpmeans import KMeans, MiniBatchKMeans

N_FEATURES = 64


def generate_rows(n_rows: int) -> np.ndarray:
    """Return float32 rows in 200 overlapping groups."""
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((200, N_FEATURES), np.float32)
    return centers[rng.integers(200, size=n_rows)] + rng.standard_normal((n_rows, N_FEATURES), np.float32)


class Shards:
    param_names = ("format",)
    params = (["npy", "parquet"],)

    def setup(self, file_format: str) -> None:
        self.directory = tempfile.TemporaryDirectory()
        for index, rows in enumerate(np.split(generate_rows(400_000), 8)):
            path = f"{self.directory.name}/part{index}.{file_format}"
            if file_format == "npy":
                np.save(path, rows)
            else:
                pq.write_table(pa.table({"vector": pa.FixedSizeListArray.from_arrays(rows.ravel(), N_FEATURES)}), path)

    def teardown(self, _: str) -> None:
        self.directory.cleanup()

    def time_fit(self, _: str) -> None:
        KMeans(200, random_state=0).fit(xpmeans.open_shards(self.directory.name))

    def time_minibatch_fit(self, _: str) -> None:
        MiniBatchKMeans(200, metric="cosine", random_state=0).fit(xpmeans.open_shards(self.directory.name))


class GivenCenters:
    def setup(self) -> None:
        self.X = generate_rows(100_000)
        self.directory = tempfile.TemporaryDirectory()

    def teardown(self) -> None:
        self.directory.cleanup()

    def time_fit_with_fixed_centers(self) -> None:
        KMeans(200, fixed_centers=self.X[:100], random_state=0).fit(self.X)

    def time_save_and_load(self) -> None:
        KMeans.from_centers(self.X).save(path := f"{self.directory.name}/model.xpm")
        xpmeans.load(path)
