"""The check behind `--overwrite`: an output may replace only an existing file of its own kind."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

import pyarrow as pa

from xpmeans._validation.parameters import resolve_resources
from xpmeans.tables._readers import WORKBOOK_SIGNATURES, ReadOptions, Table, open_table
from xpmeans.tables._readers.delimited import read_delimited
from xpmeans.tables._readers.typed import is_parquet
from xpmeans.tables._serialization import FORMAT_NAME

type OutputKind = Literal["labeled table", "report", "model", "plot"]

PLOT_CREATOR = "Made with xpmeans choose-k"  # stored in the image's metadata
MAX_HEAD_BYTES = 2**18
LABEL_NAME_REGEX = re.compile(r"cluster(_\d+)?")
# The patterns match within the first and last `MAX_HEAD_BYTES` of a file.
SIGNATURE_PATTERNS: dict[OutputKind, bytes] = {
    "report": rb"<footer>Made with xpmeans ",
    "model": rb'\A\s*\{\s*"format":\s*"%b"' % FORMAT_NAME.encode(),
    "plot": PLOT_CREATOR.encode(),
}


def check_replaceable(output_path: str, kind: OutputKind, read_options: ReadOptions) -> None:
    """Raise `ValueError` if `output_path` is a non-empty regular file that is not of the given `kind`."""
    path = Path(output_path).expanduser()
    if not path.is_file() or not path.stat().st_size:
        return
    with suppress(OSError):  # an unreadable file is of no known kind
        with path.open("rb") as file:
            head = file.read(MAX_HEAD_BYTES)
            file.seek(max(len(head), path.stat().st_size - MAX_HEAD_BYTES))
            tail = file.read()
        if kind != "labeled table":
            if re.search(SIGNATURE_PATTERNS[kind], head + tail):
                return
        # `read_options` describe the input, whose layout an earlier output may have kept.
        elif any(_is_labeled_table(path, head, options) for options in dict.fromkeys([ReadOptions(), read_options])):
            return
    expected = "a table with a 'cluster' column" if kind == "labeled table" else f"an xpmeans {kind}"
    raise ValueError(f"{output_path} exists and is not {expected}; choose another path, or pass --overwrite.")


def _is_labeled_table(path: Path, head: bytes, options: ReadOptions) -> bool:
    """Return whether the file at `path`, which starts with `head`, is a table with a label column."""
    try:
        if is_parquet(head):
            import pyarrow.parquet

            names = pyarrow.parquet.read_schema(path).names
        else:
            table = _read_first_rows(path, head, options)
            row_index = table.header_row_index
            names = [] if row_index is None else [column[row_index].as_py() or "" for column in table.raw_columns]
            names += table.column_names
    except ValueError, pa.ArrowException:
        return False
    return any(map(LABEL_NAME_REGEX.fullmatch, names))


def _read_first_rows(path: Path, head: bytes, options: ReadOptions) -> Table:
    """Read the complete lines in `head` if the file is longer and they form a table; otherwise read the whole file."""
    if len(head) == MAX_HEAD_BYTES and not head.startswith(WORKBOOK_SIGNATURES) and len(options.separator or "") < 2:
        with suppress(ValueError):  # `head` may end inside a quoted cell
            n_bytes = head.rfind(b"\n") + 1 + head.startswith(b"\xff\xfe")  # a UTF-16-LE line feed is b"\n\0"
            return read_delimited(path.name, head[:n_bytes], options, 1)
    return open_table(path, options, resolve_resources(None, None, None)).get_first_batch()
