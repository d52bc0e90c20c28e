"""Where the commands write: which existing files they replace, and a redirected standard output."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import xpmeans
from xpmeans import _cli

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)).round(3), columns=["größe", "b"])
UNRELATED_CSV = "item,Cluster size,cost\ncluster,3,900\nrent,4,800\n"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("in.csv", index=False)
    xpmeans.cluster("in.csv", 2).save("in.xpm")


def run_command(arguments):
    return _cli.main(arguments.split())


@pytest.mark.parametrize(
    "arguments",
    [
        "cluster in.csv -k 2 -o out.csv",
        "cluster in.csv -k 2 -o out.xlsx",
        "cluster in.csv -k 2 -o out.parquet",
        "cluster in.csv -k 2 --model out.xpm",
        "cluster in.csv -k 2 --report out.html",
        "predict in.xpm in.csv -o out.tsv",
        *(f"choose-k in.csv --max-k 2 --plot out.{suffix}" for suffix in ("png", "svg", "pdf", "jpg")),
    ],
)
def test_only_earlier_output_is_replaced_without_overwrite(capsys, arguments):
    output_path = Path(arguments.split()[-1])
    output_path.write_text(UNRELATED_CSV)
    assert run_command(arguments.replace("in.csv", "absent.csv")) == 2  # before the input is read
    assert "--overwrite" in capsys.readouterr().err
    assert output_path.read_text() == UNRELATED_CSV
    assert run_command(f"{arguments} --overwrite") == 0
    assert run_command(arguments.replace("in.csv", "absent.csv")) == 2
    assert "absent.csv: No such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file_name", "write_frame"),
    [("out.xlsx", pd.DataFrame.to_excel), ("out.parquet", pd.DataFrame.to_parquet), ("out.csv", pd.DataFrame.to_csv)],
)
def test_existing_table_needs_label_column(file_name, write_frame):
    for column_name, exit_status in ("clusters", 2), ("cluster_3", 0):
        write_frame(FRAME.assign(**{column_name: 1}), file_name)
        assert run_command(f"predict in.xpm in.csv -o {file_name}") == exit_status


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_long_labeled_table_with_title_and_multiline_cells_is_replaced(encoding):
    Path("out.csv").write_text("A title\nnote;x;cluster\n" + '"a\nb\nc\nd";1,5;0\n' * 20_000, encoding)
    assert run_command("predict in.xpm in.csv -o out.csv") == 0


def test_empty_file_is_replaced_but_other_kind_and_input_are_not():
    Path("empty.csv").touch()
    assert run_command("cluster in.csv -k 2 -o empty.csv") == 0
    assert run_command("cluster in.csv -k 2 --report in.xpm") == 2
    assert run_command("cluster in.csv -k 2 -o in.csv --overwrite") == 2


@pytest.mark.parametrize("path", ["new.csv", "new.XLSX", "new.parquet", "new.npy", "link.html"])
def test_report_or_model_is_never_written_to_table_extension(capsys, path):
    Path("link.html").symlink_to("new.tsv")
    result = xpmeans.cluster("in.csv", 2)
    for write_file in result.report, result.save, lambda path: result.write("out.csv", model=path):
        with pytest.raises(ValueError, match="extension of a table"):
            write_file(path)
    for option in "--report", "--model":
        assert run_command(f"cluster absent.csv {option} {path} --overwrite") == 2
        assert "extension of a table" in capsys.readouterr().err
    assert not Path(path).exists()
    assert not Path("out.csv").exists()


def test_commands_print_to_text_stream():
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert run_command("cluster in.csv -k 2 --json") == 0
    assert list(json.loads(stdout.getvalue())["centers"][0]) == ["größe", "b"]
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert run_command("predict in.xpm in.csv") == 0
    assert stdout.getvalue().startswith("größe,b,cluster\n")
