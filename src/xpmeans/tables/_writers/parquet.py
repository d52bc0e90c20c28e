"""Writing labeled rows as Parquet."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import ThreadPool
from xpmeans.tables._parsing.categories import decode_column
from xpmeans.tables._readers import Table, TableSource
from xpmeans.tables._writers.columns import build_header_row, prepend_index_columns


def write_parquet(source: TableSource, labels: Array, file: BinaryIO) -> None:
    """Write the data rows of `source` and their `labels`, one batch at a time."""
    import pyarrow.parquet

    with ExitStack() as stack:
        writer = None
        for arrow_table in source.map_batches(lambda batch: _build_arrow_table(batch, labels[batch.row_slice])):
            if writer is None:
                # Attempting dictionary encoding of continuous columns, again in every row group, dominates the time.
                schema = arrow_table.schema
                dictionary_columns = [name for name in schema.names if not _is_continuous(arrow_table[name])]
                writer = pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=dictionary_columns)
                stack.enter_context(writer)
            writer.write_table(arrow_table)


def _is_continuous(cells: pa.ChunkedArray) -> bool:
    """Return whether a column holds floats, of which nearly all of the first 1000 are distinct."""
    head = cells[:1000]
    return cells.type in (pa.float32(), pa.float64()) and len(head.unique()) > 0.99 * len(head)


def _build_arrow_table(table: Table, labels: Array) -> pa.Table:
    """Return the data rows and `labels` as an Arrow table with unique, non-empty column names."""
    table = prepend_index_columns(table)
    header = build_header_row(table)
    names = header if len(set(header)) == len(header) and all(header) else [*table.column_names, header[-1]]
    with ThreadPool(table.n_threads if table.source_kind != "typed" else 1) as pool:
        columns = [*pool.run_chunks(partial(_convert_column, table), range(len(table.raw_columns))), pa.array(labels)]
    return pa.table(columns, names=names)


def _convert_column(table: Table, position: int) -> pa.ChunkedArray:
    """Return a column in its Parquet type. Text is converted to numbers only if every cell round-trips."""
    cells = table.get_column(position)
    if pa.types.is_dictionary(cells.type):  # widen the indices, because each chunk may have its own categories
        return cells.cast(pa.dictionary(pa.int32(), decode_column(cells[:0]).type, cells.type.ordered))
    if table.source_kind == "typed" or table.decimal_separators.get(position) == ",":
        return cells
    for numeric_type in pa.int64(), pa.float64():
        with suppress(pa.ArrowInvalid):
            cells[:100].cast(numeric_type)  # fail early: a failing cast of the whole column is slow
            numbers = cells.cast(numeric_type)
            round_trip = numbers.cast(cells.type)
            is_changed = pc.not_equal(round_trip, cells)
            # Only trailing zeros after the decimal point may be lost.
            trimmed = pc.replace_substring_regex(cells.filter(is_changed), r"\.0*$|(\.\d*[1-9])0+$", r"\1")
            if trimmed.equals(round_trip.filter(is_changed)):
                return numbers
    return cells
