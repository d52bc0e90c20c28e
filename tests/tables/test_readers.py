"""Reading and parsing of tables: layouts, encodings, number formats, size limits and malformed files."""

import datetime
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpmeans
from xpmeans.tables._parsing.numbers import parse_numbers
from xpmeans.tables._readers import delimited
from xpmeans.tables._readers.table import MAX_FILE_BYTES

HEADER = ["name", "height", "income"]
ROWS = [[f"p{i}", 1.5 + i % 7 / 8 + 4 * (i % 2), 900 + 37 * i * i] for i in range(12)]
VALUES = np.array([row[1:] for row in ROWS], float)


def format_lines(separator=",", format_number=str, header=HEADER, rows=ROWS):
    """Return the header, if there is one, and the rows as delimited lines."""
    records = [header, *rows] if header else rows
    return [separator.join(cell if isinstance(cell, str) else format_number(cell) for cell in row) for row in records]


def join_lines(*blocks, end="\n"):
    """Join single lines and lists of lines, ending each line with `end`."""
    return end.join(line for block in blocks for line in ([block] if isinstance(block, str) else block)) + end


def format_german(number):
    """Format `number` with "." as the thousands separator and "," as the decimal separator."""
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


@pytest.fixture
def cluster_file(tmp_path):
    """A function that writes text or bytes to table.csv and clusters that file."""

    def write_and_cluster(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return xpmeans.cluster(path, **{"k": 2, **options})

    return write_and_cluster


def get_values(result):
    """Return the parsed numeric features of a clustering, unscaled, with shape (n_rows, n_features)."""
    return np.column_stack(result.explainer.table.dataset.columns)


def make_workbook(*sheets):
    """Return the bytes of an xlsx file that has one sheet for each list of rows."""
    workbook = openpyxl.Workbook()
    for sheet_index, rows in enumerate(sheets):
        sheet = workbook.create_sheet(f"Sheet {sheet_index}")
        for row in rows:
            sheet.append(row)
    workbook.remove(workbook.active)
    workbook.save(file := io.BytesIO())
    return file.getvalue()


COLUMN_SUMS = ",".join(map(str, VALUES.sum(axis=0)))
FILE_VARIANTS = {
    "plain": join_lines(format_lines()),
    "no header": join_lines(format_lines(header=None)),
    "no header below a title": join_lines("Survey", format_lines(header=None)),
    "title": join_lines("Survey, first wave", "", format_lines()),
    "export metadata": join_lines("Exported:,today", "Rows:,12", format_lines()),
    "group names above the header": join_lines("Person,Measures,", format_lines()),
    "units row": join_lines(format_lines()[0], ",m,EUR", format_lines()[1:]),
    "years as column names": join_lines(format_lines(header=["name", "2019", "2020"])),
    "range index as column names": join_lines(format_lines(header=["", "0", "1"])),
    "semicolons and German numbers": join_lines(format_lines(";", format_german)),
    "declared separator": join_lines("sep=|", format_lines("|")),
    "tabs": join_lines(format_lines("\t"), end="\r\n"),
    "CR line endings": join_lines(format_lines(), end="\r"),
    "aligned columns": join_lines(format_lines("   ", "{:9}".format)),
    "quoted thousands separators": join_lines(format_lines(format_number='"{:,}"'.format)),
    "quotes after spaces": join_lines(format_lines(", ", '"{}"'.format)),
    "currency": join_lines(format_lines(";", lambda x: f"{format_german(x)} €")),
    "percent": join_lines(format_lines(format_number="{}%".format)),
    "empty rows and columns": join_lines(
        "", [f",{line},," for line in format_lines()[:5]], " ", [f",{line},," for line in format_lines()[5:]]
    ),
    "totals": join_lines(format_lines(), f"Total,{COLUMN_SUMS}", "Average,1,2", "", "Source: a survey"),
    "totals with an arbitrary label": join_lines(format_lines(), f"World,{COLUMN_SUMS}"),
    "subtotals": join_lines(format_lines()[:4], "Subtotal,9,9000", format_lines()[4:]),
    "concatenated files": join_lines(format_lines()[:6], format_lines()[0], format_lines()[6:]),
    "R row names": join_lines("height\tincome", format_lines("\t", header=None)),
    "multiline cell": join_lines(format_lines()).replace("p3", '"Ann, or\r\n""Annie"""'),
    "quoted header": join_lines('"name","height","income"', format_lines()[1:]),
    "multiline header cell": join_lines('"name","height\n(m)","income"', format_lines()[1:]),
    "UTF-16": join_lines(format_lines("\t")).encode("utf-16"),
    "BOM": join_lines(format_lines()).encode("utf-8-sig"),
    "xlsx": make_workbook([["Survey"], [], HEADER, *ROWS]),
    "xlsx with a cover sheet": make_workbook([["Read me"]], [HEADER, *ROWS]),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_values_are_parsed_from_every_file_variant(cluster_file, variant):
    result = cluster_file(FILE_VARIANTS[variant])
    np.testing.assert_array_equal(get_values(result), VALUES)
    np.testing.assert_array_equal(result.labels, xpmeans.cluster(VALUES, 2).labels)


@pytest.mark.parametrize(
    ("names", "encoding"), [(["身高", "年收入"], "gbk"), (["Größe", "Durée"], "cp1252"), (["пол", "€12M ✓"], "utf-8")]
)
def test_column_names_are_decoded(cluster_file, names, encoding):
    header = ["姓名" if encoding == "gbk" else "name", *names]
    assert cluster_file(join_lines(format_lines(header=header)).encode(encoding)).columns == names


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        *((word, "cp1252") for word in ["São Paulo", "años", "°C", "Köln", "élève", "Äänekoski", "Größe"]),
        *((word, "gbk") for word in ["x轴", "A组", "浓度mg", "人均GDP", "PM2.5浓度", "分"]),
        ("größe", "utf-16"),
    ],
)
def test_encoding_is_detected_from_one_non_ascii_word(cluster_file, word, encoding):
    assert cluster_file(join_lines(format_lines(header=["name", word, "b"])).encode(encoding)).columns == [word, "b"]


def test_ambiguous_encoding_is_reported_in_notes(cluster_file):
    content = join_lines(format_lines(header=["name", "cena zł", "b"])).encode("cp1250")
    assert "was read as cp1252" in cluster_file(content).notes[0]
    assert cluster_file(content, encoding="cp1250").columns == ["cena zł", "b"]


def test_undetectable_encoding_raises_error_that_names_the_option(cluster_file):
    content = join_lines(format_lines(header=["name", "張喆", "b"])).encode("gbk")
    with pytest.raises(ValueError, match=r"set encoding \(--encoding\)"):
        cluster_file(content)
    assert cluster_file(content, encoding="gbk").columns == ["張喆", "b"]


def test_encoding_option_overrides_detection(cluster_file):
    content = join_lines(format_lines(header=["имя", "рост", "доход"])).encode("cp1251")
    assert cluster_file(content, encoding="cp1251").columns == ["рост", "доход"]
    with pytest.raises(ValueError, match="cannot be read with the encoding 'utf-8'"):
        cluster_file(content, encoding="utf-8")


NUMBER_FORMATTERS = [
    lambda x: f"{x:.2f}",
    lambda x: f" {x:+,.2f} ",
    lambda x: f"${x:,.2f}" if x >= 0 else f"(${-x:,.2f})",
    lambda x: f"{x:,.2f}".translate(str.maketrans(",.-", "\xa0,\N{MINUS SIGN}")) + " €",
    lambda x: f"{abs(x):,.2f}".translate(str.maketrans(",.", ".,")) + "-" * (x < 0),
    lambda x: f"{x:,.2f} kg".replace(",", "'"),
    lambda x: f"{x:.13E}",
    lambda x: f"{x:.2f}".translate({ord(c): ord(c) + 0xFEE0 for c in "0123456789.-"}),
]


@given(
    st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=30),
    st.sampled_from(NUMBER_FORMATTERS),
    st.integers(0, 3),
)
def test_every_number_format_is_parsed_exactly(cents, format_number, slice_offset):
    cells = pa.array(["x"] * slice_offset + [format_number(cent / 100) for cent in cents] + ["n/a", None, " "])
    numbers = parse_numbers(pa.chunked_array([cells])[slice_offset:])
    np.testing.assert_array_equal(numbers.values, [cent / 100 for cent in cents] + [np.nan] * 3)
    assert not len(numbers.invalid_rows)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a,b\n"1,200",1\n950,5\n"12,345",3\n', [1200, 950, 12345]),
        ("a;b\n1.200;1\n950;5\n12.345;3\n", [1200, 950, 12345]),
        ("a;b\n1,234;1,5\n2,345;5\n9,001;3\n", [1.234, 2.345, 9.001]),
        ("a;b\n1,234;1\n0,345;5\n9,001;3\n", [1.234, 0.345, 9.001]),
        ("a,b\n1.250,1\n0,5\n3.125,3\n", [1.25, 0, 3.125]),
        ("a,b\n$3.499,1\n$3.250,5\n$4,3\n", [3.499, 3.25, 4]),
        ("a,b\n1.20,1\n.5,5\n\N{MINUS SIGN}3.5,3\n", [1.2, 0.5, -3.5]),
        ("a\n1,5\n2,25\n10\n", [1.5, 2.25, 10]),
    ],
)
def test_decimal_separator_is_inferred_from_cells(cluster_file, content, expected):
    assert get_values(cluster_file(content))[:, 0].tolist() == expected


def test_ambiguous_decimal_separator_raises_unless_specified(cluster_file):
    content = "a;b\n1,234;1\n2,345;5\n9,001;3\n"
    with pytest.raises(ValueError, match=r"'a' has '1,234' in row 2, which is ambiguous.*decimal"):
        cluster_file(content)
    assert get_values(cluster_file(content, decimal="."))[:, 0].tolist() == [1234, 2345, 9001]
    with pytest.raises(ValueError, match="ambiguous"):
        cluster_file("a;b\n1,360;1,5\n955;5\n1,292;3\n")


def test_numeric_worksheet_cells_ignore_decimal_option(cluster_file):
    content = make_workbook([["a", "b"], [1.234, "1,500"], [2.125, "2,250"], [9.001, "3,000"]])
    assert get_values(cluster_file(content, decimal=",")).tolist() == [[1.234, 1.5], [2.125, 2.25], [9.001, 3]]


@pytest.mark.parametrize("invalid_cell", ["absent", "12k", "inf", "<0.5"])
@pytest.mark.parametrize(
    ("row_index", "header"), [(0, HEADER), (0, ["", *HEADER[1:]]), (0, None), (5, HEADER), (11, HEADER)]
)
def test_invalid_cell_is_reported_without_dropping_its_row_or_column(cluster_file, invalid_cell, row_index, header):
    rows = [list(row) for row in ROWS]
    rows[row_index][1] = invalid_cell
    result = cluster_file(join_lines(format_lines(header=header, rows=rows)))
    assert (len(result.labels), len(result.columns)) == (12, 2)
    assert f"{invalid_cell!r} in row {row_index + 1 + bool(header)}" in " ".join(result.notes)


def test_data_rows_that_resemble_units_totals_or_footnotes_are_kept(cluster_file):
    result = cluster_file(
        join_lines(format_lines()[0], "Ann,absent,sick", format_lines()[1:], "Total,1.5,950", "Bob,,")
    )
    assert result.labels.tolist().count(-1) == 2
    assert len(result.labels) == 15


def test_partly_numeric_column_is_reported_in_notes(cluster_file):
    result = cluster_file("a,kids\n" + "".join(f"{i * i},{['1', '2', '3+'][i % 3]}\n" for i in range(9)))
    assert "Column 'kids' is not treated as numeric, because it has '3+' in row 4" in " ".join(result.notes)


def test_rows_between_ditto_marks_are_reported_in_notes(cluster_file):
    assert "row 3 spans lines" in " ".join(cluster_file('item,a,b\np,1,2\n",3,4\nq,5,7\n",7,9\nr,9,1\n').notes)


@pytest.mark.parametrize("trailing_text", ["", "Source: a survey\n", '"a\nb",1.5,2\n'])
def test_multithreaded_parsing_matches_single_threaded(cluster_file, monkeypatch, tmp_path, trailing_text):
    for name in "MIN_BLOCK_BYTES", "MIN_BLOCK_BYTES_PER_COLUMN":
        monkeypatch.setattr(delimited, name, 30)
    for n_threads in 1, 2:
        result = cluster_file(join_lines(format_lines()) + trailing_text, n_threads=n_threads)
        result.write(tmp_path / f"{n_threads}.csv")
        np.testing.assert_array_equal(get_values(result)[:12], VALUES)
    assert (tmp_path / "1.csv").read_bytes() == (tmp_path / "2.csv").read_bytes()


def test_wide_file_keeps_column_names_and_skips_title_and_footnote(cluster_file):
    X = np.random.default_rng(0).normal(size=(15, 150))
    names = [f"gene {i}" for i in range(150)]
    result = cluster_file(join_lines("Assay", format_lines(header=names, rows=X.tolist()), "Source: a lab"))
    assert result.columns == names
    np.testing.assert_array_equal(get_values(result), X)


def test_header_option_overrides_detection(cluster_file):
    assert len(cluster_file("1,5\n2,6\n8,1\n9,3\n", header=1).labels) == 3
    assert len(cluster_file("a,x\nb,y\nc,z\n", header=False, columns=[0]).labels) == 3


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "is empty"),
        (",,\n,,\n", "is empty"),
        ("a,b\n", "no data rows"),
        ("a,b\n1,2\n", "only one row"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Row 3 of table.csv has 3 cells where 2"),
        ('a,b\n1,2\n3,"x\n4,5\n6,7\n', "line 3 of table.csv is not closed"),
        ('[{"a": 1}]', "not a table"),
        (b"\x1f\x8b\x08", "compressed"),
        (join_lines(format_lines()).encode("utf-16-le"), "UTF-16 without a byte order mark; set encoding"),
        (b"PAR1\x15\x04", "cannot be read as Parquet"),
        (b"\x93NUMPY\x01", "cannot be read as an array"),
        (FILE_VARIANTS["xlsx"][:900], "cannot be read as a workbook"),
        ("id,on\n1,2020-01-01\n2,2020-01-02\n", "No column of table.csv can be used as a feature"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_invalid_file_raises_error_that_names_the_cause(cluster_file, content, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        cluster_file(content)


def test_oversized_files_and_plain_archives_raise_before_loading(cluster_file, tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="the limit is 5 GB"):
        xpmeans.cluster(tmp_path / "huge.csv")
    with pytest.raises(ValueError, match="16,384 columns"):
        cluster_file("1," * 20_000 + "\n")
    workbook = openpyxl.load_workbook(io.BytesIO(FILE_VARIANTS["xlsx"]))
    workbook.active["XFD1000000"].number_format = "0.0"
    workbook.save(file := io.BytesIO())
    assert len(cluster_file(file.getvalue()).labels) == 12
    workbook.active["XFD1000000"] = 1
    workbook.save(file := io.BytesIO())
    with pytest.raises(ValueError, match="1,000,000 rows and 16,384 columns"):
        cluster_file(file.getvalue())
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", "1")
    with pytest.raises(ValueError, match="is an archive"):
        cluster_file(file.getvalue())


def test_pickled_npy_file_raises(tmp_path):
    np.save(tmp_path / "objects.npy", np.array(ROWS, object))
    with pytest.raises(ValueError, match="allow_pickle"):
        xpmeans.cluster(tmp_path / "objects.npy")


COLUMNS = {name: [row[i] for row in ROWS] for i, name in enumerate(HEADER)} | {
    "seen": [datetime.date(2020, 1, 1 + i) for i in range(12)],
    "tags": [[i] for i in range(12)],
}


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pa.table])
def test_result_frames_have_the_input_frame_type(frame_type):
    table = frame_type(COLUMNS)
    result = xpmeans.cluster(table, 2)
    np.testing.assert_array_equal(get_values(result), VALUES)
    assert type(result.centers) is type(result.profile) is type(table)


def test_arrays_lazy_frames_and_binary_files_are_read(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(VALUES, ">f8"))
    pd.DataFrame(COLUMNS).assign(month=pd.period_range("2020-01", periods=12, freq="2M")).to_parquet(tmp_path / "a.pq")
    for source in tmp_path / "a.npy", tmp_path / "a.pq", ROWS, VALUES.astype(np.float32), pl.LazyFrame(COLUMNS):
        np.testing.assert_array_equal(get_values(xpmeans.cluster(source, 2)), VALUES)
