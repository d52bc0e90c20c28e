"""Output files preserve the input's cells, from the Python API and from the command line."""

import csv
import datetime
import io
import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import image

import xpmeans
from xpmeans import _cli

INPUT_CSV = """zip,card,day,note,cluster,x
00501,12345678901234567890,01/02/2024,=1+1,a,1.50
10001,12345678901234567891,02/02/2024,"a, ""b\""",b,0.45399999999999996
00544,12345678901234567892,03/02/2024,http://a.b,a,9
"""
INPUT_CELLS = list(csv.reader(io.StringIO(INPUT_CSV)))


@pytest.fixture(autouse=True)
def input_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text(INPUT_CSV)
    return tmp_path / "in.csv"


def read_sheet_values(path):
    """Return the cell values of the active worksheet, by row."""
    return [[cell.value for cell in row] for row in openpyxl.load_workbook(path).active.iter_rows()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_text_output_preserves_input_bytes(input_path, encoding):
    rows = ["球员的名单", "姓名;得分;篮板", '"张三";1,5;2', ";;", '"李\n四";2,5;1', "王五;9", "赵六;8,0;9"]
    input_path.write_bytes("\r\n".join(rows).encode(encoding))
    xpmeans.cluster(input_path, 2, columns="得分").write("out.csv")
    appended_cells = ["", ";cluster", ";0", "", ";0", ";;1", ";1"]
    expected = "\r\n".join(map(str.__add__, rows, appended_cells, strict=True))
    assert input_path.with_name("out.csv").read_bytes() == expected.encode(encoding)


@given(st.lists(st.text('a ,;"\n=é', max_size=6), min_size=6, max_size=6), st.sampled_from([".csv", ".tsv"]))
def test_arbitrary_text_round_trips(notes, suffix):
    rows = [["x", "note", "y"], *([str(i * i), note, "1.5"] for i, note in enumerate(notes))]
    with open("any.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    (result := xpmeans.cluster("any.csv", 2)).write(f"out{suffix}")
    with open(f"out{suffix}", newline="", encoding="utf-8") as file:
        output = list(csv.reader(file, delimiter="," if suffix == ".csv" else "\t"))
    assert output == [[*row, str(label)] for row, label in zip(rows, ["cluster", *result.labels], strict=True)]


def test_xlsx_output_preserves_text_and_full_precision():
    xpmeans.cluster("in.csv", 2, columns="x").write("out.xlsx")
    assert read_sheet_values("out.xlsx") == [
        [*INPUT_CELLS[0], "cluster_2"],
        [*INPUT_CELLS[1][:5], 1.5, 0],
        [10001, *INPUT_CELLS[2][1:5], 0.45399999999999996, 0],
        [*INPUT_CELLS[3][:5], 9, 1],
    ]
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert (sheet["D2"].data_type, sheet["D4"].hyperlink, sheet["F2"].number_format) == ("s", None, "0.00")


def test_xlsx_output_preserves_text_that_looks_like_xml():
    notes = ["<r><t>a</t></r>", "<r>&</r>", "<b>"]
    xpmeans.cluster({"x": [1, 2, 9], "note": notes}, 2).write("out.xlsx")
    assert pd.read_excel("out.xlsx", engine="openpyxl")["note"].tolist() == notes


def test_parquet_output_converts_text_to_numbers_only_if_lossless():
    xpmeans.cluster("in.csv", 2, columns="x").write("out.parquet")
    output = pd.read_parquet("out.parquet")
    assert output.iloc[:, :5].to_numpy().tolist() == [row[:5] for row in INPUT_CELLS[1:]]
    assert output["x"].tolist() == [1.5, 0.45399999999999996, 9]


def test_workbook_output_preserves_formats_and_other_sheets():
    workbook = openpyxl.Workbook()
    for row in ["zip", "day", "x", "text"], *([501, datetime.datetime(2024, 1, x), x / 7, "=A1"] for x in (1, 2, 9)):
        workbook.active.append(row)
    for row in 2, 3, 4:
        workbook.active[f"A{row}"].number_format = "00000"
        workbook.active[f"D{row}"].data_type = "s"
    workbook.active["E2"] = "=C2*2"
    workbook.create_sheet("Notes")["A1"] = "kept"
    workbook.save("in.xlsx")
    result = xpmeans.cluster("in.xlsx", 2)
    result.write("out.xlsx")
    expected = [[*row, label] for row, label in zip(read_sheet_values("in.xlsx"), ["cluster", 0, 0, 1], strict=True)]
    assert read_sheet_values("out.xlsx") == expected
    output_workbook = openpyxl.load_workbook("out.xlsx")
    assert (output_workbook.active["A2"].number_format, output_workbook.active["D2"].data_type) == ("00000", "s")
    assert output_workbook["Notes"]["A1"].value == "kept"
    assert any("Formulas without a saved result" in note for note in result.notes)
    with pytest.warns(UserWarning, match="In 'text', text that a spreadsheet would evaluate"):
        result.write("out.csv")
    assert pd.read_csv("out.csv", dtype=str).loc[0, ["zip", "text"]].tolist() == ["00501", "'=A1"]


def read_zip_members(path):
    """Return the content of each member of a zip archive, by name."""
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_complex_workbook():
    """Write in.xlsx with formulas, formats, a chart and a text box. Return the data sheet's zip member name."""
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        workbook.add_worksheet("Cover").write("A1", "Read me")
        sheet = workbook.add_worksheet("R&D")
        chart = workbook.add_chart({"type": "line"})
        bold = workbook.add_format({"bold": 1})
        sheet.write_row("A2", ["x", "twice", "ratio"], bold)
        for row, x in enumerate([1.5, 2.5, 9.5, 8.5], 3):
            sheet.write(f"A{row}", x)
            sheet.write_formula(f"B{row}", f"=2*A{row}", None, 2 * x)
            sheet.write_formula(f"C{row}", "=1/0", None, "#DIV/0!")
        for cell_reference in "D3", "F3", "E4", "D9":
            sheet.write_blank(cell_reference, None, bold)
        chart.add_series({"values": "='R&D'!$A$3:$A$6"})
        sheet.insert_chart("H2", chart)
        sheet.insert_textbox("H20", "a remark")
    return "xl/worksheets/sheet2.xml"


def test_workbook_output_preserves_formulas_cached_values_and_drawings():
    sheet_member = write_complex_workbook()
    (result := xpmeans.cluster("in.xlsx", 2)).write("out.xlsx")
    assert read_zip_members("out.xlsx") | {sheet_member: b""} == read_zip_members("in.xlsx") | {sheet_member: b""}
    for data_only, expected_value in (True, 3), (False, "=2*A3"):
        sheet = openpyxl.load_workbook("out.xlsx", data_only=data_only, read_only=True)["R&D"]
        assert [row[3] for row in sheet.values][1:6] == ["cluster", *result.labels]
        assert (sheet["B3"].value, sheet["D2"].font.b, sheet["F3"].font.b) == (expected_value, True, True)
    assert re.findall(rb'r="(\w)3"', read_zip_members("out.xlsx")[sheet_member]) == [b"A", b"B", b"C", b"D", b"F"]
    result.write("out.csv")
    assert pd.read_csv("out.csv", header=1)["ratio"].tolist() == ["#DIV/0!"] * 4


@pytest.mark.parametrize(
    "rewrite_xml",
    [
        lambda xml: re.sub(rb"<(/?)(?=\w)", rb"<\1x:", xml).replace(b'xmlns="', b'xmlns:x="'),
        lambda xml: re.sub(rb' r="[A-D]\d"| r="[3-6]"', b"", xml),
        lambda xml: re.sub(rb"<(c|row)\b", rb"\n  <\1", re.sub(rb"(<c [^>]*)/>", rb"\1></c>", xml)),
        lambda xml: re.sub(rb"(</(c|row))>", rb"\1 >", xml),
        lambda xml: xml.replace(
            b"</worksheet>", b'<controls><d:row xmlns:d="drawing">4</d:row></controls></worksheet>'
        ),
    ],
    ids=["prefixed", "without references", "indented", "spaced", "with a control"],
)
def test_label_column_is_appended_for_each_xml_variant(rewrite_xml):
    sheet_member = write_complex_workbook()
    members = read_zip_members("in.xlsx")
    with zipfile.ZipFile("in.xlsx", "w") as archive:
        for name, content in (members | {sheet_member: rewrite_xml(members[sheet_member])}).items():
            archive.writestr(name, content)
    (result := xpmeans.cluster("in.xlsx", 2)).write("out.xlsx")
    output = pd.read_excel("out.xlsx", "R&D", header=1, engine="openpyxl")
    assert (output["twice"].tolist(), output["cluster"].tolist()) == ([3, 5, 19, 17], result.labels.tolist())


@pytest.mark.parametrize("range_type", ["table", "filter"])
def test_label_column_is_visible_and_inside_the_table_or_filter_range(range_type):
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range("A1:H1", "A wide title")
        sheet.set_column("D:XFD", options={"hidden": True})
        for row, cells in enumerate([["x", "y"], [1.5, 2], [2.5, 1], [9.5, 8]], 2):
            sheet.write_row(row, 1, cells)
        if range_type == "table":
            sheet.add_table("B3:C6", {"columns": [{"header": "x"}, {"header": "y"}]})
        else:
            sheet.autofilter("B3:C6")
    xpmeans.cluster("in.xlsx", 2).write("out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [cell.value for cell in sheet["D"][2:]] == ["cluster", 0, 0, 1]
    hidden_ranges = [(columns.min, columns.max) for columns in sheet.column_dimensions.values() if columns.hidden]
    assert hidden_ranges == [(5, 2**14)]
    if range_type == "table":
        table = sheet.tables["Table1"]
        assert (table.ref, table.autoFilter.ref, table.column_names) == ("B3:D6", "B3:D6", ["x", "y", "cluster"])
    else:
        assert sheet.auto_filter.ref == "B3:D6"
        assert b">Sheet1!$B$3:$D$6<" in read_zip_members("out.xlsx")["xl/workbook.xml"]


def test_output_extension_must_match_presence_of_macros():
    write_complex_workbook()
    members = read_zip_members("in.xlsx")
    with zipfile.ZipFile("in.xlsm", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"sheet.main+xml", b"sheet.macroEnabled.main+xml"))
    xpmeans.cluster("in.xlsm", 2).write("out.xlsm")
    for input_name, output_name in ("in.xlsm", "out.xlsx"), ("in.xlsx", "out.xlsm"):
        with pytest.raises(ValueError, match=f"macros, so {output_name} must end in {input_name[2:]}"):
            xpmeans.cluster(input_name, 2).write(output_name)


def test_formula_like_text_is_escaped_only_for_typed_input():
    formulas = ["=1+1", " =A1", "@SUM(A1)", "-2+cmd|'x'!A0", "+Sheet1!A1"]
    non_formulas = ["-", "-5", "+1 (555) 123", "@ann"]
    frame = pd.DataFrame({"=x": -(np.arange(9.0) ** 2), "note": formulas + non_formulas})
    with pytest.warns(UserWarning, match="In '=x' and 'note', text"):
        xpmeans.cluster(frame, 2).write("out.csv")
    output = pd.read_csv("out.csv")
    assert output["'=x"].tolist() == list(frame["=x"])
    assert output["note"].tolist() == [f"'{formula}" for formula in formulas] + non_formulas
    xpmeans.cluster("in.csv", 2, columns="x").write("out.tsv")
    assert pd.read_csv("out.tsv", sep="\t")["note"][0] == "=1+1"


@pytest.mark.parametrize("scale", ["standard", None])
def test_previous_labels_in_headerless_file_are_excluded(scale):
    rng = np.random.default_rng(0)
    np.savetxt("0.csv", np.column_stack([rng.normal(0, [1, 9], (80, 2)), rng.integers(3, size=80)]), "%g", ",")
    for iteration in range(3):
        (result := xpmeans.cluster(f"{iteration}.csv", 3, scale=scale)).write(f"{iteration + 1}.csv")
        assert result.columns == ["column 1", "column 2", "column 3"]
    assert "Excluded 'column 4' and 'column 5': labels from a previous clustering." in result.notes


def test_data_frame_values_are_written_in_readable_form(input_path):
    cells = {
        "x": [123456789012.0, 1.0],
        "wait": pd.to_timedelta([1, 2], "D").as_unit("s"),
        "any": ["a,b", None],
        "id": [2**62, 7],
    }
    result = xpmeans.cluster(pd.DataFrame(cells, pd.Index(["p", "q"], name="who")), 2)
    result.write("out.csv")
    assert input_path.with_name("out.csv").read_text().splitlines()[:2] == [
        "who,x,wait,any,id,cluster",
        f'p,123456789012.0,"1 day, 0:00:00","a,b",{2**62},1',
    ]
    result.write("out.xlsx")
    assert read_sheet_values("out.xlsx")[1][4] == str(2**62)
    frame = pl.DataFrame({"x": [1.0, 5.0], "kind": pl.Series(["a", "b"], dtype=pl.Categorical)})
    xpmeans.cluster(frame, 2).write("out.parquet")
    assert pl.read_parquet("out.parquet")["kind"].to_list() == ["a", "b"]


def test_dictionary_column_with_several_chunks_round_trips():
    chunks = [pa.array([f"{chunk} {row}" for row in range(100)]).dictionary_encode() for chunk in range(3)]
    names = pa.chunked_array(chunks).cast(pa.dictionary(pa.int8(), pa.string()))
    xpmeans.cluster(pa.table({"x": np.arange(300.0) ** 2, "name": names}), 2).write("out.parquet")
    assert pd.read_parquet("out.parquet")["name"].tolist() == names.to_pylist()


def test_failed_write_leaves_all_files_unchanged(input_path, monkeypatch):
    result = xpmeans.cluster(input_path, 2, columns="x")
    input_path.with_name("out.csv").write_text("before")
    monkeypatch.setattr("xpmeans.tables._report.render_report", lambda summary: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        result.write("out.csv", report="page.html")
    assert {path.name: path.read_text() for path in input_path.parent.iterdir()} == {
        "in.csv": INPUT_CSV,
        "out.csv": "before",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cluster absent.csv", "absent.csv: No such file"),
        ("cluster .", "Is a directory"),
        ("cluster in.csv -o ./in.csv", "is the input"),
        ("cluster in.csv --report link.csv", "is the input"),
        ("cluster in.csv -o a.csv --model a.csv", "two outputs"),
        ("cluster in.csv -o no/out.csv", "directory does not exist"),
        ("cluster in.csv -o out.json", "cannot be written as .json"),
        ("cluster in.csv --columns day", "dates"),
        ("cluster in.csv --device tpu", "tpu"),
        ("choose-k in.csv --plot k.doc", "cannot be drawn"),
        ("predict in.csv in.csv", "not a model"),
    ],
)
def test_cli_error_prints_one_line_and_exits_with_status_2(input_path, capsys, arguments, message):
    input_path.with_name("link.csv").symlink_to(input_path)
    assert _cli.main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
    assert input_path.read_text() == INPUT_CSV


def test_cluster_predict_and_choose_k_commands(input_path, capsys):
    X = np.random.default_rng(0).normal(size=(60, 2)) + 20 * np.tile(np.eye(3)[:, :2], (20, 1))
    pd.DataFrame(X, columns=["得分", "b"]).to_csv(input_path, index=False)
    assert _cli.main(["cluster", "in.csv", "--json", "-o", "out.csv", "--model", "m.xpm", "--missing", "-200"]) == 0
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert (result["k"], result["rows"], result["sizes"], list(result["centers"][0])) == (
        3,
        60,
        [20] * 3,
        ["得分", "b"],
    )
    assert all(note in err for note in result["notes"])
    assert _cli.main(["predict", "m.xpm", "in.csv"]) == 0
    assert capsys.readouterr().out == input_path.with_name("out.csv").read_text(encoding="utf-8")
    assert _cli.main(["predict", "m.xpm", "in.csv", "-o", "again.csv"]) == 0
    assert input_path.with_name("again.csv").read_bytes() == input_path.with_name("out.csv").read_bytes()
    capsys.readouterr()
    assert _cli.main(["choose-k", "in.csv", "--max-k", "5", "--plot", "k.png", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["best_k"], result["ks"], result["scores"]["silhouette"][0]) == (3, [1, 2, 3, 4, 5], None)
    assert image.imread("k.png").std() > 0
    assert _cli.main(["choose-k", "in.csv"]) == 0
    assert capsys.readouterr().out.startswith("Best k: 3")


@pytest.mark.parametrize(("arguments", "unneeded_module"), [("--help", "numpy"), ("cluster in.csv -k 2", "sklearn")])
def test_cli_does_not_import_unneeded_modules(arguments, unneeded_module):
    command = [sys.executable, "-X", "importtime", "-m", "xpmeans", *arguments.split()]
    assert f" {unneeded_module}\n" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr
