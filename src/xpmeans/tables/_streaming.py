"""Preprocessing and prediction, in batches, for a file that is too large to load."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from xpmeans._backends.metric import Metric
from xpmeans._utils.array_api import Array
from xpmeans._validation.parameters import Resources
from xpmeans.tables._formatting import format_count, format_names
from xpmeans.tables._model import ColumnIssues, EncodedRows, ModelState
from xpmeans.tables._parsing.numbers import is_numeric
from xpmeans.tables._preprocessing.column_stats import InvalidCells
from xpmeans.tables._preprocessing.features import (
    Feature,
    NumericFeature,
    build_feature_matrix,
    read_feature_columns,
    select_column_rows,
)
from xpmeans.tables._preprocessing.fields import Field, check_numbers_unambiguous, parse_fields
from xpmeans.tables._preprocessing.options import PreprocessOptions, Scale
from xpmeans.tables._preprocessing.parsed_source import ParsedSource
from xpmeans.tables._preprocessing.preparation import (
    PreprocessedTable,
    Preprocessing,
    build_preprocessing_notes,
    fit_preprocessing,
)
from xpmeans.tables._preprocessing.scan import map_field_batches, scan_file
from xpmeans.tables._readers import BatchReader, Table, TableSource
from xpmeans.tables._readers.vectors import expand_named_vectors

SAMPLE_ESTIMATES: dict[Scale | None, str] = {
    "auto": "The column roles, transforms and outlier bounds",
    "robust": "The column roles, medians and quartiles",
}


@dataclass(eq=False)
class StreamedTable(PreprocessedTable):
    """A preprocessed streamed file. `selection` comes from a sample, and `columns` are views of `scaled_matrix`."""

    scaled_matrix: Array  # (n_valid_rows, n_features) float64, memory-mapped from a temporary file
    unfitted_matrix: Array  # likewise

    def build_matrix(self) -> Array:
        """Return the memory-mapped feature matrix."""
        return self.scaled_matrix

    def build_unfitted_matrix(self, features: list[Feature], p: float) -> Array:
        """Return the memory-mapped feature matrix of the unfitted rows."""
        return self.unfitted_matrix


def preprocess_batches(
    batches: BatchReader, parsed: ParsedSource, options: PreprocessOptions, metric: Metric
) -> StreamedTable:
    """Fit the features of a streamed file, and write its scaled rows to temporary files."""
    selection = parsed.selection
    feature_fields = selection.feature_fields
    if categorical_names := [field.name for field in feature_fields if field in selection.categorical_fields]:
        raise ValueError(
            f"{batches.source_name} is too large to load ({_format_bytes(batches.n_bytes)}), and a streamed file "
            f"cannot have categorical features: {format_names(categorical_names)}. Use only numeric columns, or "
            "cluster a subset of the rows and label the rest with the saved model."
        )
    preprocessing = fit_preprocessing(parsed, options, metric)
    (matrix, is_valid), (unfitted_matrix, is_unfitted) = _spill_scaled_rows(parsed, preprocessing)
    streaming_note = (
        f"{batches.source_name} was streamed in batches, because it holds {_format_bytes(batches.n_bytes)}. "
        f"{SAMPLE_ESTIMATES.get(options.scale, 'The column roles')} come from a sample of "
        f"{format_count(parsed.table.n_rows, 'row')}; the clusters, centers and profile come from all "
        f"{batches.n_rows:,}."
    )
    notes = build_preprocessing_notes(parsed, preprocessing, options.scale, len(matrix) + len(unfitted_matrix))
    return StreamedTable(
        parsed=parsed,
        preprocessing=preprocessing,
        columns=list(matrix.T),
        valid_rows=slice(None) if len(matrix) == len(is_valid) else is_valid,
        unfitted_columns=list(unfitted_matrix.T),
        unfitted_rows=np.flatnonzero(is_unfitted),
        notes=[streaming_note, *notes],
        scaled_matrix=matrix,
        unfitted_matrix=unfitted_matrix,
    )


def predict_source_labels(
    model: ModelState, source: TableSource, decimal: str | None, resources: Resources
) -> tuple[Array, list[str]]:
    """Return the labels of a loaded table or a streamed file, and notes on invalid cells and new categories."""
    source = expand_named_vectors(source, list(model.centers))
    if isinstance(source, Table):
        return model.predict_loaded_table(source, decimal, resources)
    fields = parse_fields(source.get_first_batch(), model.missing_codes, decimal, model.decimal_separator)
    # Data types are the same in every batch, but interpreting text or a unit needs a sample of the whole file.
    if any(
        not is_numeric(field.cells) or feature.unit or field.invalid_cells.count
        for feature, field in zip(model.features, model.find_feature_fields(fields), strict=True)
        if isinstance(feature, NumericFeature)
    ):
        fields = scan_file(source, model.missing_codes, decimal, model.decimal_separator).fields
    feature_fields = model.validate_fields(fields)

    def encode_batch(row_slice: slice, batch_fields: list[Field]) -> tuple[slice, EncodedRows]:
        _configure_batch_fields(model.features, batch_fields)
        return row_slice, model.encode_rows(batch_fields)

    labels = np.empty(source.n_rows, np.int32)
    issues = [ColumnIssues(InvalidCells())] * len(feature_fields)
    for row_slice, rows in map_field_batches(source, encode_batch, feature_fields):
        labels[row_slice] = model.assign_labels(rows, resources)
        issues = [total + batch_issues for total, batch_issues in zip(issues, rows.issues, strict=True)]
        resources = resources._replace(quiet=True)  # warn about a missing GPU only once
    return labels, list(model.build_issue_notes(feature_fields, issues, source.n_rows))


def _spill_scaled_rows(parsed: ParsedSource, preprocessing: Preprocessing) -> list[tuple[Array, Array]]:
    """Write the scaled valid and unfitted rows to temporary files. Return the memory map and row mask of each.

    The map is fitted without a copy, and distance bounds skip most of its rows. Fitting the input file directly
    would decode it in every iteration.
    """
    features = preprocessing.features
    n_rows = parsed.source.n_rows
    masks = np.zeros((2, n_rows), bool)

    def scale_batch(row_slice: slice, batch_fields: list[Field]) -> list[Array]:
        _configure_batch_fields(features, batch_fields)
        columns, has_value = read_feature_columns(features, batch_fields, impute=preprocessing.impute)
        is_valid, is_unfitted = preprocessing.split_rows(row_slice, has_value)
        masks[0, row_slice] = True if is_valid is None else is_valid
        masks[1, row_slice] = False if is_unfitted is None else is_unfitted
        return [
            build_feature_matrix(features, select_column_rows(columns, rows), p=2, n_threads=1)
            for rows in (is_valid, np.flatnonzero(masks[1, row_slice]))
        ]

    # The files are unnamed, so each is deleted with its last mapping, however the process ends.
    with (
        _wrap_spill_errors(parsed.source.source_name, 8 * n_rows * len(features)),
        tempfile.TemporaryFile(prefix="xpmeans-") as valid_file,
        tempfile.TemporaryFile(prefix="xpmeans-") as unfitted_file,
    ):
        files = valid_file, unfitted_file
        for matrices in parsed.map_batches(scale_batch, parsed.selection.feature_fields):
            for file, matrix in zip(files, matrices, strict=True):
                file.write(matrix.reshape(-1).data)  # on a full disk, writing to a mapping would kill the process
        return [
            (_map_matrix(file, (int(mask.sum()), len(features))), mask) for file, mask in zip(files, masks, strict=True)
        ]


def _map_matrix(file: IO[bytes], shape: tuple[int, int]) -> Array:
    """Return the float64 matrix that was written to `file`, as a read-only memory map unless it is empty."""
    file.flush()
    return np.memmap(file, np.float64, "r", shape=shape) if shape[0] else np.empty(shape)


@contextmanager
def _wrap_spill_errors(source_name: str, n_bytes: int) -> Iterator[None]:
    """Re-raise an `OSError` with the temporary file's size and directory."""
    try:
        yield
    except OSError as error:  # errors in reading the input file are ValueErrors
        raise OSError(
            f"Clustering {source_name} needs a temporary file of up to {_format_bytes(n_bytes)} in "
            f"{tempfile.gettempdir()}, and writing it failed: {error.strerror or error}. Free disk space there, or "
            "set TMPDIR to a directory on another disk."
        ) from error


def _configure_batch_fields(features: list[Feature], batch_fields: list[Field]) -> None:
    """Make a batch's fields parse like `features`. Raise `ValueError` for an ambiguous unit or decimal separator."""
    for feature, field in zip(features, batch_fields, strict=True):
        feature.configure_field(field)
        if isinstance(feature, NumericFeature):
            check_numbers_unambiguous(field)


def _format_bytes(n_bytes: int) -> str:
    """Format a size in GB or MB."""
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 10**9 else f"{n_bytes / 1e6:,.1f} MB"
