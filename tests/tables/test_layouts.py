"""Detection of headers, totals, padding and encodings, checked on the table that the readers return."""

import csv
import io

import numpy as np
import openpyxl
import pyarrow as pa
import pytest

from xpmeans.tables._readers import ReadOptions
from xpmeans.tables._readers.delimited import read_delimited
from xpmeans.tables._readers.workbook import read_workbook

VALUES = np.random.default_rng(3).integers(200, 260, (24, 4)) + 500 * (np.arange(24) % 2)[:, None]
HEADER = ["site", "a", "b", "c", "d"]
ROWS = [[f"P{index}", *values] for index, values in enumerate(VALUES.tolist())]
ROW_NAMES = [row[0] for row in ROWS]


def format_csv(rows, **options):
    """Return `rows` as delimited text."""
    csv.writer(file := io.StringIO(), **options).writerows(rows)
    return file.getvalue()


def read_text(content):
    """Read a delimited file from text or bytes, with no options."""
    return read_delimited("table.csv", content.encode() if isinstance(content, str) else content, ReadOptions(), 1)


@pytest.fixture(params=["csv", "xlsx"])
def read_rows(request):
    """A function that saves rows as a text file or a workbook, and reads that with no options."""

    def read_as_workbook(rows):
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(file := io.BytesIO())
        return read_workbook("table.xlsx", file.getvalue(), ReadOptions())

    return read_as_workbook if request.param == "xlsx" else lambda rows: read_text(format_csv(rows))


@pytest.mark.parametrize(
    ("header_rows", "expected_names"),
    [
        ([["site", 0, 6, 12, 18]], "site,0,6,12,18"),
        ([["site", 0.5, 1, 4, 24]], "site,0.5,1,4,24"),
        ([["site", 2020, 2020, 2021, 2021], ["", *"xyxy"]], "site,2020 x,2020 y,2021 x,2021 y"),
        ([["site", 2020, None, 2021, None], ["", *"xyxy"]], "site,2020 x,2020 y,2021 x,2021 y"),
        ([["", "x", None, "y", None], ["site", 2020, 2021, 2020, 2021]], "site,x 2020,x 2021,y 2020,y 2021"),
        ([["site", *[2020] * 4], HEADER], "site,a,b,c,d"),
        ([["code", "K1", "K2", "K3", "K4"], HEADER], "code,K1,K2,K3,K4"),
        ([HEADER, [1, 2, 3, 4, 5]], "site,a,b,c,d"),
    ],
)
def test_header_rows_are_not_data(read_rows, header_rows, expected_names):
    table = read_rows([*header_rows, *ROWS])
    assert table.get_column(0).to_pylist() == ROW_NAMES
    assert table.column_names == expected_names.split(",")


@pytest.mark.parametrize("header_rows", [[], [HEADER]])
@pytest.mark.parametrize("first_values", [[210, 220, 230, 240], [1, 5, 7, 30], [9000, 8000, 9500, 7000], [0, 0, 0, 0]])
def test_unusual_first_row_is_data(header_rows, first_values):
    assert read_text(format_csv([*header_rows, ["P99", *first_values], *ROWS])).n_rows == len(ROWS) + 1


@pytest.mark.parametrize("index", [0, len(ROWS)])
@pytest.mark.parametrize("n_sums", [1, 2])
def test_total_row_with_averages_is_skipped_for_any_label(read_rows, index, n_sums):
    total = ["Country", *VALUES.mean(axis=0)[:-n_sums].tolist(), *VALUES.sum(axis=0)[-n_sums:].tolist()]
    assert read_rows([HEADER, *ROWS[:index], total, *ROWS[index:]]).get_column(0).to_pylist() == ROW_NAMES


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("values", [[2**exponent for exponent in range(20)], [100, 200, 300, 400, 500, 500, 2000]])
def test_row_that_equals_a_column_sum_by_chance_is_data(values, step):
    rows = [[*row[:-1], value] for row, value in zip(ROWS, values[::step], strict=False)]
    assert read_text(format_csv([HEADER, *rows])).n_rows == len(values)


def test_group_totals_are_skipped_only_if_they_are_sums():
    rows = [HEADER]
    for start in 0, 8, 16:
        rows += [*ROWS[start : start + 8], [f"Total {start}", *VALUES[start : start + 8].sum(axis=0)]]
    assert read_text(format_csv([*rows, ["All", *VALUES.sum(axis=0)]])).get_column(0).to_pylist() == ROW_NAMES
    products = [[f"Total {row[0]}" if index % 5 == 0 else row[0], *row[1:]] for index, row in enumerate(ROWS)]
    assert read_text(format_csv([HEADER, *products])).n_rows == len(ROWS)


def test_subtotal_with_merged_label_is_skipped_in_all_its_rows(read_rows):
    rows = [[None if index % 2 else row[0], *row[1:]] for index, row in enumerate(ROWS)]
    table = read_rows([HEADER, ["소계", 9, 8, 9, 8], [None, 7, 9, 7, 8], *rows])
    assert table.get_column(1).to_pylist() == list(map(str, VALUES[:, 0]))


def test_repeated_tabs_are_padding_only_if_no_value_is_missing():
    text = format_csv([HEADER, *ROWS], delimiter="\t")
    aligned = read_text("Title\n" + text.replace("P3\t", "P3\t\t\t").replace("site\t", "site\t\t"))
    assert (aligned.column_names, aligned.get_column(1).to_pylist()) == (HEADER, list(map(str, VALUES[:, 0])))
    assert read_text("Title\n" + text.replace(f"P3\t{VALUES[3, 0]}", "P3\t")).get_column(1)[3].as_py() is None


def test_short_header_is_shifted_unless_the_extra_comma_may_be_decimal():
    fractional_rows = [[row[0], *(value / 8 for value in row[1:])] for row in ROWS]
    for text in format_csv([HEADER[1:], *ROWS], quoting=csv.QUOTE_STRINGS), format_csv([HEADER[1:], *fractional_rows]):
        assert read_text(text).column_names[1:] == HEADER[1:]
    with pytest.raises(ValueError, match=r"must be quoted\. If the first column holds row names"):
        read_text(format_csv([HEADER[:-1], *ROWS]))


@pytest.mark.parametrize("n_cells", [4, 5])
def test_cell_above_the_csv_field_size_limit_is_read(n_cells):
    cell = 'a "long" line; of text\n' * 7000
    table = read_text(format_csv([HEADER, [cell, *ROWS[0][1:n_cells]], *ROWS], delimiter=";"))
    assert table.get_column(0).to_pylist() == [cell, *ROW_NAMES]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp949", "지역,인구,소득,면적,가구 수"),
        ("cp932", "地域,人口,所得,面積,世帯の数"),
        ("cp1251", "Город,Возраст,Цена,Длина,Рост"),
        ("cp1254", "İlçe,Ağırlık,Satış,Büyüklük,Maaş"),  # noqa: RUF001
        ("cp1252", "Shop,Price (£),Area,Staff,Age"),
        ("cp1252", "Site,µg/m³,Price £,Staff,Age"),
        ("utf-16", "Ort,Übung,Maß,Øl,Ära"),
    ],
)
def test_code_page_is_detected_from_the_header(encoding, names):
    assert read_text(format_csv([names.split(","), *ROWS]).encode(encoding)).column_names == names.split(",")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_is_detected_from_the_last_row_of_a_large_file(encoding):
    text = format_csv([HEADER, *ROWS * 600, ["Köln", 1, 2, 3, 4]])
    assert read_text(text.encode(encoding)).get_column(0)[-1].as_py() == "Köln"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_output_preserves_the_byte_order_mark(encoding):
    table = read_text("\ufeff名,ö\n1,2\n3,4\n".encode(encoding))
    table.write_with_column(file := io.BytesIO(), pa.array(["c", "0", "1"], pa.large_string()))
    assert file.getvalue() == "\ufeff名,ö,c\n1,2,0\n3,4,1\n".encode(encoding)
