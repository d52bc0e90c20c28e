"""Writing labeled rows as a new CSV or TSV file."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from xpmeans._utils.array_api import Array
from xpmeans.exceptions import warn
from xpmeans.tables._formatting import format_names
from xpmeans.tables._parsing.numbers import is_numeric
from xpmeans.tables._readers import TableSource
from xpmeans.tables._readers.batches import map_in_threads
from xpmeans.tables._readers.table import get_string_bytes
from xpmeans.tables._writers.columns import (
    build_header_row,
    build_label_cells,
    format_cells,
    prepend_index_columns,
    split_into_chunks,
)

# Text that a spreadsheet would evaluate. After "-", "+" or "@" it must contain a function call or an external
# reference, so that phone numbers and user names are not escaped.
FORMULA_PATTERN = r"(?s)^\s*(=.|[-+@].*(\pL\w*\(|\w\s*\||[\w']![$\pL]))"


class _RowChunk(NamedTuple):
    """Consecutive output rows, stored by column."""

    columns: list[pa.ChunkedArray]
    label_cells: pa.Array


def write_delimited(source: TableSource, labels: Array, separator: str, file: BinaryIO) -> None:
    """Write `source` and its `labels` as delimited UTF-8 text.

    If the input distinguishes text from formulas, a text cell that a spreadsheet would evaluate is prefixed with an
    apostrophe, with a warning.
    """
    first_batch = prepend_index_columns(source.get_first_batch())
    escaped_positions = set[int]()

    def escape_column(position: int, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        texts = format_cells(cells)
        if is_numeric(cells):
            return texts
        if first_batch.source_kind != "text":
            is_formula = pc.match_substring_regex(texts, FORMULA_PATTERN)
            if pc.any(is_formula).as_py():
                escaped_positions.add(position)
                texts = pc.if_else(is_formula, _concatenate_strings("'", texts), texts)
        needs_quotes = pc.match_substring_regex(texts, f'["\r\n{separator}]')
        if pc.any(needs_quotes).as_py():
            quoted_texts = _concatenate_strings('"', pc.replace_substring(texts, '"', '""'), '"')
            texts = pc.if_else(needs_quotes, quoted_texts, texts)
        return texts

    def encode_chunk(chunk: _RowChunk) -> pa.Buffer:
        columns = [escape_column(position, cells) for position, cells in enumerate(chunk.columns)]
        columns.append(_concatenate_strings(chunk.label_cells.fill_null(""), "\n"))
        lines = pc.binary_join_element_wise(*columns, pa.scalar(separator, pa.large_string()), null_handling="replace")
        return get_string_bytes(lines.combine_chunks())

    def iterate_chunks() -> Iterator[_RowChunk]:
        if first_batch.source_kind == "typed":  # its cells lack the header row
            *names, label_name = (pa.array([name], pa.large_string()) for name in build_header_row(first_batch))
            yield _RowChunk([pa.chunked_array([name]) for name in names], label_name)
        for batch in source.map_batches(prepend_index_columns):
            label_cells = build_label_cells(batch, labels[batch.row_slice])
            for row_slice in split_into_chunks(batch):
                yield _RowChunk([cells[row_slice] for cells in batch.raw_columns], label_cells[row_slice])

    for buffer in map_in_threads(encode_chunk, iterate_chunks(), source.n_threads):
        file.write(buffer)
    if escaped_positions:
        column_names = format_names(first_batch.column_names[position] for position in sorted(escaped_positions))
        warn(
            f"In {column_names}, text that a spreadsheet would evaluate as a formula was prefixed with an apostrophe. "
            "Write .xlsx or .parquet to keep it unchanged.",
            UserWarning,
        )


def _concatenate_strings(*operands: str | pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Concatenate string arrays and constants element-wise."""
    arguments = (pa.scalar(value, pa.large_string()) if isinstance(value, str) else value for value in (*operands, ""))
    return pc.binary_join_element_wise(*arguments)
