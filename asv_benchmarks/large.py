"""Out-of-core input: memory maps, on-disk stores and Dask arrays."""

import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np

from xpmeans import KMeans

from .data import SHAPES, make_rows


class Stored:
    param_names = "shape", "kind"
    params = ["small", "table", "descriptors"], ["memmap", "memmap_checkpoint", "hdf5", "zarr", "dask"]
    repeat = (3, 10, 2.0)
    rounds = 1
    timeout = 300

    def setup(self, shape: str, kind: str) -> None:
        import dask.array
        import h5py

        n_samples, n_features, n_clusters = SHAPES[shape]
        rows = make_rows(n_samples, n_features, "float32")
        self.temp_directory = tempfile.TemporaryDirectory()
        path = Path(self.temp_directory.name, "rows.npy")
        chunks = (n_samples // 8, n_features)
        self.checkpoint = path.with_suffix(".npz") if kind == "memmap_checkpoint" else None
        if kind.startswith("memmap"):
            np.save(path, rows)
            self.X = np.load(path, mmap_mode="r")
        elif kind == "hdf5":
            self.X = h5py.File(path, "w").create_dataset("rows", data=rows, chunks=chunks)
        elif kind == "zarr":
            self.X = import_module("zarr").create_array(path.with_suffix(".zarr"), data=rows, chunks=chunks)
        else:
            self.X = dask.array.from_array(rows, chunks)
        self.model = KMeans(n_clusters, max_iter=15, tol=0, random_state=0, working_memory="128MB").fit(self.X)

    def teardown(self, *_: str) -> None:
        self.temp_directory.cleanup()

    def time_fit_and_label(self, *_: str) -> None:
        np.asarray(self.model.fit(self.X, checkpoint=self.checkpoint).labels_)
