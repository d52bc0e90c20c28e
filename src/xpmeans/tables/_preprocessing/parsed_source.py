"""The selected columns of a loaded table or a streamed file, with the row weights and a sample of the rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans.tables._formatting import format_count, quote_text
from xpmeans.tables._preprocessing.column_selection import ColumnSelection, select_columns
from xpmeans.tables._preprocessing.fields import Field, MissingValueCodes, check_numbers_unambiguous, parse_fields
from xpmeans.tables._preprocessing.options import PreprocessOptions
from xpmeans.tables._preprocessing.quality_checks import find_shared_missing_codes
from xpmeans.tables._preprocessing.scan import ScanResult, map_field_batches, sample_row_indices, scan_file
from xpmeans.tables._readers import Table, TableSource


@dataclass(frozen=True, eq=False)
class ParsedSource:
    """A table whose features are selected but not yet scaled. Row indices and masks refer to all its data rows."""

    source: TableSource
    selection: ColumnSelection  # its fields hold all rows, or a streamed file's sample
    sample_rows: Array | slice  # selects the random sample, which is the same whether or not the file is streamed
    weights: Array | None = None  # (n_rows,) float64

    @property
    def table(self) -> Table:
        """The table that the fields of `selection` belong to."""
        return self.selection.feature_fields[0].table

    @property
    def numeric_fields(self) -> list[Field]:
        """The numeric features."""
        return self.selection.split_by_type(self.selection.feature_fields)[0]

    def map_batches[T](self, function: Callable[[slice, list[Field]], T], fields: list[Field]) -> Iterator[T]:
        """Yield `function(row_slice, batch_fields)` for each batch of rows. A loaded table is a single batch."""
        return map_field_batches(self.source, function, fields)

    def get_row_indices(self, field_rows: Array | slice) -> Array | slice:
        """Convert a selection of the fields' rows to one of all rows."""
        source_rows = self.table.source_row_indices
        return field_rows if source_rows is None else source_rows[field_rows]

    def get_row_numbers(self, row_indices: Array) -> list[int]:
        """Convert row indices to the row numbers that messages show. In a streamed file they are equal."""
        return self.source.get_row_numbers(row_indices) if isinstance(self.source, Table) else row_indices.tolist()


def parse_source(source: TableSource, decimal: str | None, options: PreprocessOptions) -> ParsedSource:
    """Parse the columns of `source`, select its features, and read its weights.

    Without `options.missing`, a sentinel value that several features share is treated as missing.
    """
    missing_codes = MissingValueCodes.from_codes(options.missing)
    scan = _scan_source(source, missing_codes, decimal)
    selection = select_columns(scan.fields, options)
    numeric_fields, _ = selection.split_by_type(selection.feature_fields)
    has_vectors = source.original is not None  # quantized elements share extreme values that are not sentinels
    if not (missing_codes.tokens or has_vectors) and (codes := find_shared_missing_codes(numeric_fields)):
        missing_codes = MissingValueCodes.from_codes(codes)
        if isinstance(source, Table):
            for field in scan.fields:
                field.set_missing_numbers(missing_codes)
        else:  # the statistics of the other values need another pass
            scan = scan_file(source, missing_codes, decimal)
        selection = select_columns(scan.fields, options)
    parsed = ParsedSource(source, selection, scan.random_rows)
    weight_field = selection.weight_field
    return replace(parsed, weights=_read_weights(parsed, weight_field)) if weight_field else parsed


def _scan_source(source: TableSource, missing_codes: MissingValueCodes, decimal: str | None) -> ScanResult:
    """Return the fields of a loaded table, or of a streamed file's sample."""
    if not isinstance(source, Table):
        return scan_file(source, missing_codes, decimal)
    if source.n_rows < 2:
        raise ValueError(f"There is only one row of data in {source.source_name}, and clustering needs at least two.")
    rows = sample_row_indices(source.n_rows, len(source.raw_columns))
    return ScanResult(parse_fields(source, missing_codes, decimal), slice(None) if len(rows) == source.n_rows else rows)


def _read_weights(parsed: ParsedSource, field: Field) -> Array:
    """Return the weight of every row. Raise `ValueError` unless all are non-negative numbers and one is positive."""
    subject = f"Column {quote_text(field.name)}, given as weights,"
    if field.kind in ("date", "other"):
        raise ValueError(f"{subject} must hold numbers.")

    def read_batch(_: slice, batch_fields: list[Field]) -> Array:
        (batch_field,) = batch_fields
        check_numbers_unambiguous(batch_field)
        values = batch_field.numbers.values
        if len(invalid_rows := np.flatnonzero(~(values >= 0))[:1]):
            (row_number,) = batch_field.table.get_row_numbers(invalid_rows)
            cell = batch_field.cells[invalid_rows[0]].as_py()
            raise ValueError(
                f"{subject} has {'no value' if cell in (None, '') else quote_text(cell)} in row {row_number}; every "
                "weight must be a non-negative number. Use 0 for a row that should only be labeled."
            )
        return values

    weights = np.concatenate(list(parsed.map_batches(read_batch, [field])))
    if not weights.any():
        raise ValueError(f"{subject} is 0 in all {format_count(len(weights), 'row')}; a weight must be positive.")
    return weights
