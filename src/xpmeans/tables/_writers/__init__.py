"""Writing a table with an added label column, in the format that the output path's extension selects."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

from xpmeans._utils.array_api import Array
from xpmeans._utils.output_files import WriteCallback
from xpmeans.tables._readers import TableSource
from xpmeans.tables._writers.columns import build_label_cells, build_label_name_notes
from xpmeans.tables._writers.delimited import write_delimited
from xpmeans.tables._writers.parquet import write_parquet
from xpmeans.tables._writers.xlsx import write_xlsx

__all__ = [
    "build_label_name_notes",
    "check_output_format",
    "create_labeled_table_writer",
    "get_output_format",
    "write_delimited",
]

OutputFormat = Literal["text", "sheet", "typed"]  # the same values that the readers record in a `Table`
FORMATS_BY_SUFFIX: dict[str, OutputFormat] = {
    "": "text",
    ".csv": "text",
    ".txt": "text",
    ".tsv": "text",
    ".xlsx": "sheet",
    ".xlsm": "sheet",
    ".parquet": "typed",
}


def get_output_format(path: Any) -> OutputFormat:
    """Return the output format for the extension of `path`. Raise `ValueError` if it is not supported."""
    suffix = Path(path).suffix.lower()
    if suffix not in FORMATS_BY_SUFFIX:
        raise ValueError(f"{path} cannot be written as {suffix}; use the extension .csv, .tsv, .xlsx or .parquet.")
    return FORMATS_BY_SUFFIX[suffix]


def check_output_format(source: TableSource, path: Any) -> None:
    """Raise `ValueError` if `source` cannot be written in the format of `path`."""
    if get_output_format(path) != "sheet":
        return
    table = source.get_first_batch()
    if table is not source:
        raise ValueError(
            f"{source.source_name} is streamed, so it is too large for xlsx; write .csv, .tsv or .parquet."
        )
    required_suffix = table.workbook_suffix or ".xlsx"
    if Path(path).suffix.lower() != required_suffix:  # Excel would not open the file
        macros = "no macros" if required_suffix == ".xlsx" else "macros"
        raise ValueError(f"{source.source_name} has {macros}, so {path} must end in {required_suffix}.")


def create_labeled_table_writer(source: TableSource, labels: Array, path: Any) -> WriteCallback:
    """Return a callback that writes `source` and its `labels` to an open file, in the format of `path`.

    If the format and separator are those of the input, the label column is appended to a copy of the input file.
    """
    source = source.original or source  # a column of vectors is written as it was read
    check_output_format(source, path)
    output_format = get_output_format(path)
    suffix = Path(path).suffix.lower()
    table = source.get_first_batch()
    separator = table.separator
    if suffix == ".tsv":
        separator = "\t"
    elif suffix == ".csv" and (separator == " " or table.source_name.lower().endswith(".tsv")):
        separator = ","
    is_source_format = output_format == table.source_kind and separator == table.separator
    if is_source_format and (write_with_column := table.write_with_column):
        return lambda file: write_with_column(file, build_label_cells(table, labels))
    if output_format == "text":
        return partial(write_delimited, source, labels, separator or ",")
    if output_format == "sheet":
        return partial(write_xlsx, table, labels)
    return partial(write_parquet, source, labels)
