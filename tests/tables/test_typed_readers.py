"""Reading stored pandas indexes, labeled and masked arrays, sparse columns, and what workbooks store beside values."""

import datetime
import re
import zipfile

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal
from pyarrow import parquet

import xpmeans

N_ROWS = 600
X = np.random.default_rng(0).normal(size=(N_ROWS, 2)).round(3) + 20 * (np.arange(N_ROWS) % 3 == 0)[:, None]
LABELS = np.arange(N_ROWS) % 3 == 0
FRAME = pd.DataFrame(X, columns=["a", "b"])
SHUFFLED_NUMBERS = 7 * np.random.default_rng(1).permutation(N_ROWS)
INDEXES = {
    "unnamed integers": pd.Index(SHUFFLED_NUMBERS),
    "unnamed strings": pd.Index(SHUFFLED_NUMBERS).map("row {}".format),
    "named floats": pd.Index(SHUFFLED_NUMBERS / 3, name="depth"),
    "named like a column": pd.Index(SHUFFLED_NUMBERS, name="a"),
    "named range": pd.RangeIndex(5000, 5000 - 2 * N_ROWS, -2, name="customer"),
    "named periods": pd.period_range("2020-01", periods=N_ROWS, freq="M", name="month"),
    "two levels": pd.MultiIndex.from_arrays([SHUFFLED_NUMBERS % 5, SHUFFLED_NUMBERS], names=["shop", "receipt"]),
}
memory_limits = pytest.mark.parametrize("working_memory", [None, 8000], ids=["loaded", "streamed"])


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_output(result):
    """Write the labeled rows of `result` as CSV, and return its cells as strings."""
    result.write("out.csv")
    return pd.read_csv("out.csv", dtype=str, keep_default_na=False)


@memory_limits
@pytest.mark.parametrize("index_name", INDEXES)
def test_parquet_index_is_treated_like_data_frame_index(index_name, working_memory):
    frame = FRAME.set_axis(INDEXES[index_name])
    frame.to_parquet("in.parquet")
    result = xpmeans.cluster("in.parquet", 2, working_memory=working_memory)
    assert ("streamed" in result.notes[0]) == bool(working_memory)
    assert result.columns == ["a", "b"]
    pd.testing.assert_frame_equal(read_output(result), read_output(xpmeans.cluster(frame, 2)))


@memory_limits
@pytest.mark.parametrize(
    ("index_name", "level"), [("unnamed integers", "__index_level_0__"), ("named range", "customer")]
)
def test_options_and_models_can_name_index_level(index_name, level, working_memory):
    FRAME.set_axis(INDEXES[index_name]).to_parquet("in.parquet")
    assert xpmeans.cluster("in.parquet", 2, exclude=level, working_memory=working_memory).columns == ["a", "b"]
    result = xpmeans.cluster("in.parquet", 2, columns=["a", level], working_memory=working_memory)
    assert result.columns == ["a", level]
    assert_array_equal(result.predict("in.parquet", working_memory=working_memory), result.labels)


@memory_limits
def test_range_index_of_another_length_is_ignored(working_memory):
    first_rows = pa.table(FRAME[:256].rename_axis("customer"))
    parquet.write_table(pa.concat_tables([first_rows] * 3), "in.parquet")
    result = xpmeans.cluster("in.parquet", 2, working_memory=working_memory)
    assert list(read_output(result)) == ["a", "b", "cluster"]


def test_arrow_table_index_is_not_a_feature():
    table = pa.table(FRAME.set_axis(INDEXES["named floats"]))
    assert xpmeans.cluster(table, 2).columns == xpmeans.cluster(table.select(["a", "b"]), 2).columns == ["a", "b"]


def test_data_array_coordinates_name_rows_and_columns():
    xarray = pytest.importorskip("xarray")
    assert_array_equal(xpmeans.cluster(xarray.DataArray(X).chunk(200), 2).labels, LABELS)
    array = xarray.DataArray(X, {"depth": SHUFFLED_NUMBERS / 3, "band": ["red", "blue"]}, name="light")
    assert list(read_output(xpmeans.cluster(array, 2))) == ["depth", "red", "blue", "cluster"]
    assert xpmeans.cluster(array[:, 0], 2).columns == ["light"]
    with pytest.raises(ValueError, match=r"shape \(1, 600, 2\)"):
        xpmeans.cluster(array.expand_dims("time"), 2)


@pytest.mark.parametrize("dtype", [float, int])
def test_masked_dask_entry_is_missing(dtype):
    values = X.astype(dtype)
    values[1, 1] = -9999
    array = da.ma.masked_equal(da.from_array(values, 200), -9999)
    for table in array, list(array.compute()), {"a": array[:, 0], "b": array[:, 1]}:
        result = xpmeans.cluster(table, 2)
        assert_array_equal(result.labels, LABELS)
        assert result.centers.iloc[0, 1] == pytest.approx(np.mean(values[~LABELS, 1][1:]))


def test_sparse_columns_are_read_like_dense_ones():
    dense = FRAME.assign(b=FRAME.b.mask(FRAME.index < 9), count=3 * LABELS, flag=LABELS)
    sparse = dense.apply(pd.arrays.SparseArray)
    assert all(isinstance(dtype, pd.SparseDtype) for dtype in sparse.dtypes)
    for name, frame in ("dense", dense), ("sparse", sparse):
        xpmeans.cluster(frame, 2).write(f"{name}.parquet")
    assert parquet.read_table("sparse.parquet").equals(parquet.read_table("dense.parquet"))


def write_workbook(write_column, substitutions=()):
    """Write in.xlsx with the columns a, b and c, then apply the regex `substitutions` to each of its members."""
    with xlsxwriter.Workbook("source.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for row_index, cells in enumerate([["a", "b", "c"], *X[:6]]):
            sheet.write_row(row_index, 0, cells)
        write_column(sheet, lambda number_format: workbook.add_format({"num_format": number_format}))
    with zipfile.ZipFile("source.xlsx") as source, zipfile.ZipFile("in.xlsx", "w") as output:
        for name in source.namelist():
            content = source.read(name)
            for pattern, replacement in substitutions:
                content = re.sub(pattern, replacement, content)
            output.writestr(name, content)
    return "in.xlsx"


@pytest.mark.parametrize(
    ("results", "number_format", "substitutions", "expected"),
    [
        ([0, 0], "0.0", [], ["", ""]),
        ([0, 0], "yyyy-mm-dd", [], ["", ""]),
        (
            [0, 0],
            "0.0",
            [(rb"<(/?)(c|f|v)\b(?=[ >])", rb"<\1x:\2"), (b"<worksheet", b'<worksheet xmlns:x="x"')],
            [""] * 2,
        ),
        ([0, 4], "0.0", [], ["0", "4"]),
        ([0, 0], "0.0", [(b' fullCalcOnLoad="1"', b"")], ["0", "0"]),
    ],
    ids=["placeholders", "date placeholders", "prefixed", "supplied results", "calculated"],
)
def test_formula_placeholder_is_empty_but_real_zero_is_kept(results, number_format, substitutions, expected):
    def write_column(sheet, create_format):
        sheet.write_column("C2", [0, 5, 6, 7])
        for row_index, value in enumerate(results, 5):
            sheet.write_formula(row_index, 2, "=A2", create_format(number_format), value)

    result = xpmeans.cluster(write_workbook(write_column, substitutions), 2)
    assert read_output(result)["c"].tolist() == ["0", "5", "6", "7", *expected]
    assert any("Formulas without" in note for note in result.notes) == ("" in expected)


def test_array_formula_placeholders_are_empty():
    path = write_workbook(lambda sheet, _: sheet.write_array_formula("C2:C7", "{=2*A2:A7}"))
    assert read_output(xpmeans.cluster(path, 2))["c"].tolist() == [""] * 6


@pytest.mark.parametrize(
    ("number_format", "substitutions", "expected"),
    [
        (
            "00000",
            [(rb"schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006", rb"purl.oclc.org/ooxml/\1")],
            "00501",
        ),
        ("00000", [(rb'dimension ref="[^"]*"', b'dimension ref="A1"'), (rb' r="[A-C]\d"', b"")], "00501"),
        ("00000", [(b"sheet.main", b"template.main")], "00501"),
        ("00000;@", [], "00501"),
        (r"00000\-0000", [], "00000-0501"),
        ("00.0", [], "501"),
    ],
    ids=["ISO 29500", "without references", "template", "text section", "groups", "decimals"],
)
def test_zero_padded_format_is_applied(number_format, substitutions, expected):
    def write_column(sheet, create_format):
        sheet.write_column("C2", [501, 502, 503, 504, 505, 1.5], create_format(number_format))

    cells = read_output(xpmeans.cluster(write_workbook(write_column, substitutions), 2, columns="a"))["c"]
    assert (cells[0], cells[5]) == (expected, "1.5")


def test_times_outside_python_range_are_written_as_text():
    timestamps = pa.array([0, 253_402_300_800, None], pa.timestamp("s"))
    columns = {
        "x": [1.0, 2.0, 9.0],
        "time": timestamps,
        "day": timestamps.cast(pa.date32()),
        "wait": pa.array([0, 2**60, None], pa.duration("s")),
        "times": pa.ListArray.from_arrays([0, 1, 2, 3], timestamps),
    }
    result = xpmeans.cluster(pa.table(columns), 2)
    result.write("out.xlsx")
    output = pd.read_excel("out.xlsx", engine="openpyxl")
    assert output["time"][0] == datetime.datetime(1970, 1, 1)
    assert output.iloc[1, 1:4].tolist() == ["10000-01-01 00:00:00", "10000-01-01", f"{2**60} s"]
    assert read_output(result).iloc[1, 1:5].tolist() == output.iloc[1, 1:5].tolist()
