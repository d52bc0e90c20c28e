"""`xpmeans.cluster` on files, with its outputs: labeled rows, reports and predictions."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import xpmeans

ROW_COUNTS = {"small": 1_000, "large": 1_000_000}


def write_table(path: Path, n_rows: int) -> Path:
    """Write 20 columns with eight groups and four decimals, as CSV, Parquet or npy.

    If the file name contains "comma", the file uses decimal commas and semicolon separators.
    """
    import pyarrow as pa
    from pyarrow import csv, parquet

    rng = np.random.default_rng(0)
    groups = rng.integers(8, size=n_rows)
    columns = (rng.normal(50, 10, 8)[groups] + rng.normal(0, 8, n_rows) for _ in range(20))
    table = pa.table({f"x{index}": column.round(4) for index, column in enumerate(columns)})
    if path.suffix == ".npy":
        np.save(path, np.column_stack(table.columns))
    else:
        (parquet.write_table if path.suffix == ".parquet" else csv.write_csv)(table, path)
    if "comma" in path.name:
        path.write_bytes(path.read_bytes().translate(bytes.maketrans(b",.", b";,")))
    return path


class Tables:
    params = list(ROW_COUNTS), ["plain.csv", "commas.csv", "typed.parquet"]
    param_names = "size", "file"
    timeout = 300

    def setup(self, size: str, file: str) -> None:
        self.temp_directory = tempfile.TemporaryDirectory()
        self.source = write_table(Path(self.temp_directory.name, file), ROW_COUNTS[size])
        self.result = xpmeans.cluster(self.source, 8)

    def teardown(self, *_: str) -> None:
        self.temp_directory.cleanup()

    def time_cluster_and_write(self, *_: str) -> None:
        xpmeans.cluster(self.source, 8).write(self.source.with_stem("labeled"))

    def time_predict(self, *_: str) -> None:
        self.result.predict(self.source)

    def time_report(self, *_: str) -> None:
        self.result.report(self.source.with_suffix(".html"))


class StreamedTables:
    params = (["typed.parquet", "array.npy"],)
    param_names = ("file",)
    timeout = 300

    def setup(self, file: str) -> None:
        self.temp_directory = tempfile.TemporaryDirectory()
        self.source = write_table(Path(self.temp_directory.name, file), ROW_COUNTS["large"])
        self.result = xpmeans.cluster(self.source, 8, working_memory="128MB")

    def teardown(self, _: str) -> None:
        self.temp_directory.cleanup()

    def time_cluster_and_write(self, _: str) -> None:
        xpmeans.cluster(self.source, 8, working_memory="128MB").write(self.source.with_name("labeled.parquet"))

    def time_predict(self, _: str) -> None:
        self.result.predict(self.source, working_memory="128MB")


class MessyTables:
    """Skewed columns with outliers, missing values and row weights."""

    params = list(ROW_COUNTS), ["auto", 0.01]
    param_names = "size", "outliers"
    timeout = 300

    def setup(self, size: str, _: str | float) -> None:
        rng = np.random.default_rng(0)
        n_rows = ROW_COUNTS[size] // 4
        X = rng.lognormal(rng.normal(5, 1, (8, 20))[rng.integers(8, size=n_rows)], 0.5)
        X[rng.random(X.shape) < 0.02] = np.nan
        X[::200, 0] = 1e12
        self.table = {f"x{index}": column for index, column in enumerate(X.T)} | {"w": rng.integers(1, 5, n_rows)}

    def time_cluster(self, _: str, outliers: Any) -> None:
        xpmeans.cluster(self.table, 8, outliers=outliers, weights="w")


class Jobs:
    """Other operations on a small table: reading a workbook, saving a model, and choosing k on the command line."""

    timeout = 300

    def setup(self) -> None:
        self.temp_directory = tempfile.TemporaryDirectory()
        self.source = write_table(Path(self.temp_directory.name, "plain.csv"), ROW_COUNTS["small"])
        self.result = xpmeans.cluster(self.source)
        self.result.write(self.source.with_suffix(".xlsx"))

    def teardown(self) -> None:
        self.temp_directory.cleanup()

    def time_small_workbook(self) -> None:
        xpmeans.cluster(self.source.with_suffix(".xlsx"), 8, exclude=["cluster"])

    def time_small_save_and_load(self) -> None:
        self.result.save(self.source.with_suffix(".xpm"))
        xpmeans.load(self.source.with_suffix(".xpm"))

    def time_small_command_choosing_k(self) -> None:
        subprocess.run([sys.executable, "-m", "xpmeans", "cluster", self.source], check=True, capture_output=True)


def timeraw_help() -> str:
    return "from xpmeans._cli.arguments import build_parser; build_parser().format_help()"
