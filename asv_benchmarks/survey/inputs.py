"""The inputs of the timed calls: one generated dataset per shape, in every input type that xpmeans accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..data import make_documents

Shape = tuple[int, int, int]  # (n_samples, n_features, n_clusters)
SHAPES = {"small": (300, 7, 4), "usual": (30_000, 24, 12), "large": (300_000, 24, 12)}
# For quadratic calls, and others that would take xpmeans or a baseline more than about 10 s.
REDUCED_SHAPES = {"small": (300, 7, 4), "usual": (2_000, 24, 12), "large": (20_000, 24, 12)}
N_SHARDS = 4
PROBLEM_SIZE = 300  # the number of rows in each problem of `MultiKMeans`


def to_uint8(rows: np.ndarray) -> np.ndarray:
    return np.clip(128 + 24 * rows, 0, 255).astype("uint8")


def to_sparse(rows: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array(rows * (rows > 0.7))


def to_documents(rows: np.ndarray) -> sparse.csr_array:
    return make_documents(len(rows))


def to_dataframe(rows: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(rows).add_prefix("x")


def to_mixed_dtype_dataframe(rows: np.ndarray) -> pd.DataFrame:
    return to_dataframe(rows).astype({f"x{i}": ["float64", "int64", "float32"][i % 3] for i in range(rows.shape[1])})


def to_memmap(rows: np.ndarray) -> np.memmap:
    path = Path(f"{len(rows)}.npy")
    if not path.exists():
        np.save(path, rows)
    return np.load(path, mmap_mode="r")


def to_vector_column(rows: np.ndarray) -> Any:
    return import_module("pyarrow").FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])


def to_shards(rows: np.ndarray, suffix: str) -> Any:
    """Write `rows` to four npy or Parquet files, and open them as one matrix."""
    import pyarrow.parquet

    paths = [Path(f"{len(rows)}-part{index}.{suffix}") for index in range(N_SHARDS)]
    for path, block in zip(paths, np.array_split(rows, N_SHARDS), strict=True):
        if suffix == "npy":
            np.save(path, block)
        else:
            pyarrow.parquet.write_table(pyarrow.table({"vector": to_vector_column(block)}), path)
    return import_module("xpmeans").open_shards(paths)


def load_shards(shards: Any, suffix: str) -> np.ndarray:
    """Read the files that `to_shards` wrote for `shards` into one array."""
    import pyarrow.parquet

    paths = [f"{shards.shape[0]}-part{index}.{suffix}" for index in range(N_SHARDS)]
    if suffix == "npy":
        return np.concatenate([np.load(path) for path in paths])
    return load_vector_column(pyarrow.parquet.read_table(paths)["vector"].combine_chunks())


def load_vector_column(column: Any) -> np.ndarray:
    return column.flatten().to_numpy().reshape(len(column), -1)


def to_hdf5(rows: np.ndarray) -> Any:
    return import_module("h5py").File(TemporaryFile(), "w").create_dataset("rows", data=rows)


def identity(rows: Any) -> Any:
    return rows


# Each pair converts the generated rows to the values that are clustered, and those values to the input type.
INTERFACES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "float64": (identity, identity),
    "float32": (np.float32, identity),
    "float16": (np.float16, identity),
    "uint8": (to_uint8, identity),
    "int64": (to_uint8, np.int64),
    "bool": (lambda rows: rows > 0, identity),
    "Fortran order": (identity, np.asfortranarray),
    "strided": (identity, lambda rows: rows.repeat(2, axis=1)[:, ::2]),
    "big-endian": (identity, lambda rows: rows.astype(">f8")),
    "lists": (identity, np.ndarray.tolist),
    "pandas": (identity, to_dataframe),
    "pandas, mixed types": (to_uint8, to_mixed_dtype_dataframe),
    "pandas, nullable": (identity, lambda rows: to_dataframe(rows).astype("Float64")),
    "Polars": (identity, lambda rows: import_module("polars").DataFrame(np.asfortranarray(rows), orient="row")),
    "memmap": (identity, to_memmap),
    "Dask": (identity, lambda rows: import_module("dask.array").from_array(rows, (len(rows) // 4, -1))),
    "xarray": (identity, lambda rows: import_module("xarray").DataArray(rows)),
    "narrow CSR": (to_sparse, identity),
    "narrow CSC": (to_sparse, sparse.csc_array),
    "wide CSR": (to_documents, identity),
    "wide CSC": (to_documents, sparse.csc_array),
}
# Input types that no baseline accepts. Each pair converts the rows to the input type, and that back to an array.
STORED_INTERFACES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "Arrow vectors": (to_vector_column, load_vector_column),
    "Polars vectors": (lambda rows: import_module("polars").Series(rows), lambda column: column.to_numpy()),
    "pandas vectors": (lambda rows: pd.Series(list(rows)), lambda column: np.array(column.tolist())),
    "npy shards": (partial(to_shards, suffix="npy"), partial(load_shards, suffix="npy")),
    "Parquet shards": (partial(to_shards, suffix="parquet"), partial(load_shards, suffix="parquet")),
    "HDF5": (to_hdf5, np.asarray),
}
LABEL_CONVERTERS: dict[str, Callable[[np.ndarray], Any]] = {
    "strings": lambda labels: labels.astype("U2"),
    "lists": np.ndarray.tolist,
    "lists of strings": lambda labels: labels.astype("U2").tolist(),
    "pandas strings": lambda labels: pd.Series(labels.astype("U2")),
    "pandas categoricals": lambda labels: pd.Series(labels.astype("U2"), dtype="category"),
}


@dataclass
class Inputs:
    """`rows` is a NumPy or CSR array, and `X` has the same values in the input type under test.

    Files are written to the working directory.
    """

    rows: Any
    k: int
    labels: Any = None
    convert_container: Callable[..., Any] = identity
    seed: int = 0

    @cached_property
    def X(self) -> Any:
        return self.convert_container(self.rows)

    @cached_property
    def initial_centers(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        centers = self.rows[rng.choice(self.rows.shape[0], self.k, replace=False)]
        centers = (centers.toarray() if sparse.issparse(centers) else centers).astype("f8")
        # The noise separates identical rows, so that there are no ties for the libraries to break differently.
        noise = rng.normal(0, 1e-3 * centers.std(), centers.shape)
        return (centers + noise).astype("f4" if self.rows.dtype == "f4" else "f8")

    @cached_property
    def weights(self) -> np.ndarray:
        return np.random.default_rng(0).exponential(size=len(self.rows))

    @cached_property
    def other_labels(self) -> np.ndarray:
        """A labeling that agrees with `labels` on about two rows in three."""
        return np.where(self.weights < 1, self.labels, np.roll(self.labels, 1))

    @cached_property
    def problems(self) -> np.ndarray:
        """The rows as at least four problems of equal size, (n_problems, n_rows, n_features)."""
        n_problems = max(4, len(self.rows) // PROBLEM_SIZE)
        return self.rows[: len(self.rows) // n_problems * n_problems].reshape(n_problems, -1, self.rows.shape[1])

    @cached_property
    def incomplete_rows(self) -> np.ndarray:
        """The rows with a tenth of their values missing."""
        return np.where(np.random.default_rng(0).random(self.rows.shape) < 0.1, np.nan, self.rows)

    @cached_property
    def skewed_frame(self) -> pd.DataFrame:
        """Log-normal columns with missing values and a few outliers, and a column of row weights."""
        values = np.exp(self.incomplete_rows)
        values[::997] *= 1e6
        return to_dataframe(values.round(4)).assign(weight=self.weights)

    @cached_property
    def mixed_frame(self) -> pd.DataFrame:
        """Four numeric columns, followed by three categorical columns with five values each."""
        categories = np.array(list("abcde"))[np.digitize(self.rows[:, 4:7], [-1.5, -0.5, 0.5, 1.5])]
        return to_dataframe(self.rows[:, :4]).join(pd.DataFrame(categories).add_prefix("word"))

    @cached_property
    def frame(self) -> pd.DataFrame:
        return to_dataframe(self.rows.round(4))

    @cached_property
    def csv_path(self) -> str:
        import pyarrow.csv

        path = f"{len(self.rows)}.csv"
        if not Path(path).exists():
            pyarrow.csv.write_csv(pyarrow.table(self.frame), path)
        return path


@lru_cache(2)
def make_blobs(n_samples: int, n_features: int, n_clusters: int) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian clusters of uneven size, whose means are about four standard deviations apart."""
    rng = np.random.default_rng(1)
    means = rng.normal(0, 3 / n_features**0.5, (n_clusters, n_features))
    labels = (n_clusters * rng.random(n_samples) ** 1.5).astype(int)
    return means[labels] + rng.standard_normal((n_samples, n_features)), labels


def generate_inputs(shape: Shape, interface: str, seed: int) -> Inputs:
    rows, labels = make_blobs(*shape)
    convert_values, convert_container = INTERFACES.get(interface) or (identity, STORED_INTERFACES[interface][0])
    return Inputs(convert_values(rows), shape[2], labels, convert_container, seed)
