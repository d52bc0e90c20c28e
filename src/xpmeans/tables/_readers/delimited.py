"""The reader for delimited text such as CSV and TSV, and the rewriting of such a file with one more column."""

import codecs
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range
from xpmeans.tables._formatting import format_numbered_items, quote_text
from xpmeans.tables._parsing.numbers import may_contain_bytes
from xpmeans.tables._readers.dialect import (
    QUOTED_CONTENT_PATTERN,
    decode_head,
    detect_column_count,
    detect_separator,
    transcode_to_utf8,
)
from xpmeans.tables._readers.layout import compute_blank_mask, detect_layout
from xpmeans.tables._readers.table import (
    MAX_CELLS,
    ReadOptions,
    Table,
    check_shape_limits,
    get_string_bytes,
    select_rows,
)

MAX_BLOCK_BYTES = 2**24  # also limits the length of a row
MIN_BLOCK_BYTES = 2**20  # that a thread parses at a time
MIN_BLOCK_BYTES_PER_COLUMN = 2**16
MAX_RUNS_FOR_SPLICING = 100  # with more runs of ragged records, a column is reordered with one `take` instead
LINE_FEED = ord("\n")
CARRIAGE_RETURN = ord("\r")
LINE_BREAK_PATTERN = r"\r\n|\r|\n"
QUOTED_HEADER_REGEX = re.compile(rb'(?:"[^"\r\n]*+"[^"\r\n]?)*+')


@dataclass
class DelimitedFile:
    """The content and record structure of a delimited file, from which it can be rewritten byte for byte."""

    text: bytes  # UTF-8, without a byte order mark
    encoding: str  # of the original file
    has_byte_order_mark: bool
    separator: str
    cell_counts: Array  # (n_records,)
    line_counts: Array | None  # (n_records,), or None if every record is one line

    def write_with_column(self, file: BinaryIO, new_cells: pa.Array) -> None:
        """Write the text to `file` with `new_cells`, a `large_string` or null for each record, as its last column."""
        record_ends = _find_line_ends(self.text)
        if self.line_counts is not None:
            record_ends = record_ends.take(np.cumsum(self.line_counts) - 1, mode="clip")
        offsets = np.concatenate([[0], record_ends])
        # Each element holds a record and the line break before it.
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.text)]
        records = pa.Array.from_buffers(pa.large_string(), len(new_cells), buffers)
        # Short records get extra separators, so that the new cells are all in one column.
        cell_counts = np.where(new_cells.is_valid().to_numpy(zero_copy_only=False), self.cell_counts, 0)
        separator_counts = (cell_counts.max() + 1 - cell_counts) * (cell_counts > 0)
        separators = pc.binary_repeat(pa.scalar(self.separator, pa.large_string()), separator_counts)
        encoder = codecs.getincrementalencoder(self.encoding)()
        file.write(encoder.encode("\N{BYTE ORDER MARK}" * self.has_byte_order_mark))
        empty_string = pa.scalar("", pa.large_string())
        for chunk in split_range(len(new_cells), 2**15):
            suffixes = new_cells[chunk].fill_null("")
            lines = pc.binary_join_element_wise(records[chunk], separators[chunk], suffixes, empty_string)
            output = get_string_bytes(lines)
            file.write(output if self.encoding == "utf-8" else encoder.encode(str(output, "utf-8")))
        file.write(encoder.encode(self.text[offsets[-1] :].decode()))


def read_delimited(source_name: str, content: bytes, options: ReadOptions, n_threads: int | None) -> Table:
    """Read a `Table` of strings from the bytes of a delimited file, detecting what `options` leaves unspecified."""
    text, encoding = transcode_to_utf8(source_name, content, options.encoding)
    has_byte_order_mark = text.startswith(codecs.BOM_UTF8)
    text = text.removeprefix(codecs.BOM_UTF8)
    head = decode_head(text)
    _check_is_delimited_text(source_name, text, head)
    separator = options.separator or detect_separator(head)
    if separator == " ":
        text = _collapse_separators(text, separator)
        head = decode_head(text)
    elif re.search(rf'(?m)^("[^"\n]*"|[^"\n]*){re.escape(separator)} +"', head[:4096]):
        text = _strip_spaces_before_quotes(text, separator)
    columns, cell_counts = _parse_columns(source_name, text, separator, detect_column_count(head, separator), n_threads)
    if separator == "\t" and _is_aligned_with_tabs(text, columns, cell_counts):
        text = _collapse_separators(text, separator)
        n_columns = detect_column_count(decode_head(text), separator)
        columns, cell_counts = _parse_columns(source_name, text, separator, n_columns, n_threads)
    line_counts = None
    if _may_have_multiline_cells(text) and any(may_contain_bytes(column, b"\r\n") for column in columns):
        _check_quotes_closed(source_name, text, separator)
        line_counts = 1 + _count_matches_per_row(columns, LINE_BREAK_PATTERN)
    table = detect_layout(source_name, columns, options.header, "text")
    _reconcile_cell_counts(table, cell_counts, separator, head)
    table.separator = separator
    delimited_file = DelimitedFile(text, encoding, has_byte_order_mark, separator, cell_counts, line_counts)
    table.write_with_column = delimited_file.write_with_column
    if line_counts is not None:
        _report_rows_inside_quotes(table, line_counts)
    if not (options.encoding or encoding.startswith("utf")):
        table.notes.insert(0, f"The file was read as {encoding}. If its text is garbled, set encoding (--encoding).")
    return table


def _check_is_delimited_text(source_name: str, text: bytes, head: str) -> None:
    """Raise `ValueError` if `text`, which starts with `head`, is JSON, markup, PDF, binary, misdecoded or blank."""
    if re.match(r'\s*(\[\s*[\[{]|\{\s*"|<[?!]|<html|<table|%PDF)', head) or re.search(r"[\x00-\x08]{2}", head[:200]):
        raise ValueError(f"{source_name} is not a table in a supported format: CSV, TSV, Parquet, xlsx or npy.")
    if "\0" in head[:8]:
        raise ValueError(
            f"{source_name} may be UTF-16 without a byte order mark; set encoding (--encoding), such as 'utf-16-le'."
        )
    if not head.strip() and not text.strip():
        raise ValueError(f"{source_name} is empty.")


def _collapse_separators(text: bytes, separator: str) -> bytes:
    """Strip `separator`, a space or a tab, from the ends of each line, and collapse unquoted runs of it."""
    padding = separator.encode()
    text = re.sub(rb"(?m)^%b+|%b+(?=\r?$)" % (padding, padding), b"", text)
    if 2 * padding not in text:
        return text
    return re.sub(rb'("[^"\n]*"|[^%b]+)|%b+' % (padding, padding), lambda match: match[1] or padding, text)


def _is_aligned_with_tabs(text: bytes, columns: list[pa.ChunkedArray], cell_counts: Array) -> bool:
    """Return whether repeated tabs are padding: the records have equally many values, but end in different columns.

    If repeated tabs delimit missing values, it is the reverse. Titles and footnotes, which have one value, are ignored.
    """
    if cell_counts.min() == cell_counts.max() or b"\t\t" not in text:
        return False
    value_counts = np.zeros_like(cell_counts)
    last_positions = np.zeros_like(cell_counts)
    for position, column in enumerate(columns):
        has_value = column.is_valid().to_numpy()
        value_counts += has_value
        last_positions[has_value] = position
    is_row = value_counts > 1
    return bool(
        is_row.any()
        and not np.ptp(value_counts[is_row])
        and np.ptp(cell_counts[is_row])
        and np.ptp(last_positions[is_row])
    )


def _strip_spaces_before_quotes(text: bytes, separator: str) -> bytes:
    """Remove the spaces before each quoted cell, after which Arrow would treat the quotes as literal characters."""
    return re.sub(rb'(?<![^%b\r\n])( *)("(?:[^"]|"")*+")' % re.escape(separator.encode()), rb"\2", text)


def _may_have_multiline_cells(text: bytes) -> bool:
    """Return whether `text` has a quote after its single-line header. Many programs quote only the header."""
    header = QUOTED_HEADER_REGEX.match(text)
    return text.find(b'"', header.end() if header else 0) >= 0


def _parse_columns(
    source_name: str, text: bytes, separator: str, n_columns: int, n_threads: int | None
) -> tuple[list[pa.ChunkedArray], Array]:
    """Return the string columns of `text`, with null for an empty cell, and the number of cells in each record.

    Arrow parses the records that have `n_columns` cells, and `_split_record` parses the other, ragged ones.
    """
    # A cell takes at least one byte, so only a large file needs its lines counted.
    check_shape_limits(source_name, text.count(b"\n") if len(text) > MAX_CELLS else 1, n_columns)
    column_names = list(map(str, range(n_columns)))
    ragged_text_by_index = dict[int, str]()

    def collect_ragged_row(row: Any) -> str:
        """Store a ragged row, and tell Arrow to skip it."""
        ragged_text_by_index[row.number - 1] = row.text
        return "skip"

    def read_csv(block_size: int, invalid_row_handler: Callable[[Any], str] | None) -> pa.Table:
        """Parse `text` with Arrow, in threads only without a handler: with threads, rows have no number."""
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                column_names=column_names, use_threads=not invalid_row_handler, block_size=block_size
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=_may_have_multiline_cells(text),
                ignore_empty_lines=False,
                invalid_row_handler=invalid_row_handler,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(column_names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )

    block_size = min(MAX_BLOCK_BYTES, max(MIN_BLOCK_BYTES, MIN_BLOCK_BYTES_PER_COLUMN * n_columns))
    arrow_table = None
    if n_threads != 1 and len(text) > block_size:
        with suppress(pa.ArrowInvalid):  # a ragged row: fall back to one thread
            arrow_table = read_csv(block_size, None)
    try:
        if arrow_table is None:
            arrow_table = read_csv(MAX_BLOCK_BYTES, collect_ragged_row)
    except pa.ArrowInvalid as error:
        _check_quotes_closed(source_name, text, separator)
        raise ValueError(f"{source_name} cannot be read as a table: {error}.") from error
    ragged_records = [_split_record(record, separator) for record in ragged_text_by_index.values()]
    ragged_indices = list(ragged_text_by_index)
    cell_counts = np.full(arrow_table.num_rows + len(ragged_indices), n_columns)
    cell_counts[ragged_indices] = list(map(len, ragged_records))
    for record in ragged_records:
        while len(record) > n_columns and not record[-1]:
            record.pop()
    check_shape_limits(source_name, len(cell_counts), max([n_columns, *map(len, ragged_records)]))
    if not ragged_indices:
        return arrow_table.columns, cell_counts
    return _insert_ragged_records(arrow_table.columns, np.array(ragged_indices), ragged_records), cell_counts


def _split_record(record: str, separator: str) -> list[str]:
    """Return the unquoted cells of one record. Unlike the `csv` module, this has no limit on the length of a cell."""
    if '"' not in record:
        return record.split(separator) if record else []
    escaped = re.escape(separator)
    cells = re.findall(f'{escaped}(?:"({QUOTED_CONTENT_PATTERN})"?)?([^{escaped}]*)', separator + record)
    return [quoted.replace('""', '"') + unquoted for quoted, unquoted in cells]


def _insert_ragged_records(
    columns: list[pa.ChunkedArray], row_indices: Array, records: list[list[str]]
) -> list[pa.ChunkedArray]:
    """Return `columns` with `records` inserted, padded with null. `row_indices` are their indices in the result."""
    n_regular = len(columns[0])
    n_ragged = len(row_indices)
    run_starts = np.flatnonzero(np.diff(row_indices, prepend=-2) > 1).tolist()  # runs of consecutive indices
    runs = list(zip(run_starts, [*run_starts[1:], n_ragged], strict=True))
    merged_columns = []
    for position in range(max(len(columns), *map(len, records))):
        regular = columns[position] if position < len(columns) else pa.chunked_array([pa.nulls(n_regular, pa.string())])
        ragged = pa.array(
            [(record[position] if position < len(record) else "") or None for record in records], "string"
        )
        if len(runs) > MAX_RUNS_FOR_SPLICING:
            order = np.insert(np.arange(n_regular), row_indices - np.arange(n_ragged), n_regular + np.arange(n_ragged))
            merged_columns.append(pa.chunked_array([*regular.chunks, ragged]).cast(pa.large_string()).take(order))
            continue
        chunks = []
        regular_start = 0
        for start, stop in runs:
            regular_stop = row_indices[start] - start
            chunks += [*regular[regular_start:regular_stop].chunks, ragged[start:stop]]
            regular_start = regular_stop
        merged_columns.append(pa.chunked_array([*chunks, *regular[regular_start:].chunks]))
    return merged_columns


def _find_line_ends(text: bytes) -> Array:
    """Return the offset of each line break (LF, CR or CRLF), and the length of `text` if its last line has none."""
    byte_values = np.frombuffer(text, np.uint8)
    line_ends = []
    for chunk in split_range(len(byte_values), 2**20):
        offsets = chunk.start + np.flatnonzero(byte_values[chunk] <= CARRIAGE_RETURN)
        candidates = byte_values[offsets]
        follows_return = (byte_values[offsets - 1] == CARRIAGE_RETURN) & (offsets > 0)
        line_ends.append(offsets[(candidates == CARRIAGE_RETURN) | ((candidates == LINE_FEED) & ~follows_return)])
    return np.concatenate([*line_ends, np.full(int(text[-1] not in b"\r\n"), len(text))])


def _count_matches_per_row(columns: list[pa.ChunkedArray], pattern: str) -> Array:
    """Return the number of matches of the regex `pattern` in each row, summed over `columns`."""
    return sum(pc.count_substring_regex(column, pattern).fill_null(0).to_numpy() for column in columns)


def _report_rows_inside_quotes(table: Table, line_counts: Array) -> None:
    """Add a note if the lines of a multiline cell look like rows, as between two quotes that are ditto marks."""
    multiline_rows = np.flatnonzero(line_counts > 1)
    columns = [select_rows(column, multiline_rows) for column in table.raw_columns]
    separator_counts = _count_matches_per_row(columns, f"[{table.separator}][^ ]")
    looks_like_rows = separator_counts >= (line_counts[multiline_rows] - 1) * max(1, len(columns) - 2)
    if len(suspect_rows := multiline_rows[looks_like_rows]):
        location = format_numbered_items("row", (suspect_rows + 1).tolist())
        table.add_omission_note(
            f'A cell in {location} spans lines that look like rows. If so, delete the quotes (") around them.'
        )


def _check_quotes_closed(source_name: str, text: bytes, separator: str) -> None:
    """Raise `ValueError` for an unclosed quote, which would make one cell of all the rows below it."""
    cell_character = rf"[^{re.escape(separator)}\r\n]"
    valid_tokens = [
        '[^"]++',
        f'(?<={cell_character})"',  # a literal quote inside a cell
        f'"{QUOTED_CONTENT_PATTERN}"(?!{cell_character})',
        r'"(?:[^"\r\n]++|"")*+(?:"|\s*\Z)',  # a malformed cell that affects no other line
    ]
    valid_prefix = re.match(f"(?:{'|'.join(valid_tokens)})*+".encode(), text)
    if valid_prefix and valid_prefix.end() < len(text):
        line_number = len(text[: valid_prefix.end() + 1].splitlines())
        raise ValueError(f'A quote (") on line {line_number} of {source_name} is not closed; close or delete it.')


def _has_row_names(table: Table, head: str) -> bool:
    """Return whether the extra cell in each comma-separated row is a row name, not the result of an unquoted comma.

    R numbers or quotes its row names. Otherwise, no cell must be able to be the integer part of a number such as 1,5.
    """
    first_name = table.get_column(0)[0].as_py()
    if first_name == "1" or re.search(f'[\r\n]"{re.escape(first_name or "")}",', head):
        return True
    value_columns = map(table.get_column, range(1, len(table.raw_columns)))
    return all(pc.any(pc.match_substring_regex(column, r"^-?\d+\.\d+$")).as_py() for column in value_columns)


def _reconcile_cell_counts(table: Table, cell_counts: Array, separator: str, head: str) -> None:
    """Compare the cell counts of the data rows with the header's, or without a header with the most frequent count.

    A row with extra values raises `ValueError`, because its cells are shifted out of their columns. Short rows get a
    note. If the header only omits a name for R's row names, it is shifted, and its entry in `cell_counts` is updated.
    """
    data_cell_counts = cell_counts[table.data_row_indices]
    if not len(data_cell_counts):
        return
    modal_count = np.bincount(data_cell_counts).argmax()
    expected_count = int(modal_count if table.header_row_index is None else cell_counts[table.header_row_index])
    is_header_short = bool(table.header_values) and (data_cell_counts == expected_count + 1).all()
    if (
        table.header_values
        and is_header_short
        and (separator != "," or _has_row_names(table, head))
        and expected_count < len(table.raw_columns)
        and not compute_blank_mask(table.get_column(expected_count)).all()
    ):
        table.header_values = ["", *table.header_values[:-1]]
        table.column_codes = ["", *table.column_codes]
        expected_count += 1
        cell_counts[table.header_row_index] = expected_count
    for position in range(expected_count, len(table.raw_columns)):
        if len(long_rows := np.flatnonzero(~compute_blank_mask(table.get_column(position)))):
            row_number = table.get_row_numbers(long_rows[0])
            raise ValueError(
                f"Row {row_number} of {table.source_name} has {data_cell_counts[long_rows[0]]} cells where "
                f"{expected_count} are expected. A cell that contains {quote_text(separator)} must be quoted."
                + (" If the first column holds row names, add a name for it to the header." if is_header_short else "")
            )
    if len(short_rows := np.flatnonzero(data_cell_counts < min(expected_count, modal_count))):
        location = format_numbered_items("row", table.get_row_numbers(short_rows))
        table.notes.append(f"Trailing cells are missing in {location}.")
