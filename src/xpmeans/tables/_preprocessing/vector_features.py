"""The choice of a column of vectors, such as embeddings, as the features of a table."""

from typing import Any

import pyarrow.compute as pc

from xpmeans.tables._preprocessing.column_roles import infer_column_roles
from xpmeans.tables._preprocessing.fields import Field, FieldLookup, MissingValueCodes, parse_fields
from xpmeans.tables._preprocessing.options import PreprocessOptions
from xpmeans.tables._readers import TableSource
from xpmeans.tables._readers.vectors import expand_vector_columns, find_vector_positions, get_element_names


def select_vector_features(source: TableSource, options: PreprocessOptions) -> tuple[TableSource, PreprocessOptions]:
    """Expand the vector columns that are features, and return options that list their elements as `columns`.

    A vector column is a feature if `columns` lists it, or by default if it is the only one and no column is numeric.
    The elements of a vector share a unit, so if there are no other features, scale="auto" leaves them unscaled.
    """
    table = source.get_first_batch()
    if not (vector_positions := find_vector_positions(table)):
        return source, options
    fields = parse_fields(table, MissingValueCodes.from_codes(options.missing), None)
    lookup = FieldLookup(fields)

    def find_fields(selectors: Any) -> list[Field]:
        return lookup.find_fields(() if selectors is None else selectors)

    unused_fields = {*find_fields(options.exclude), *find_fields(options.weights)}
    if options.columns is not None:
        features = [field for field in find_fields(options.columns) if field not in unused_fields]
    else:
        categorical_fields = find_fields(options.categorical)
        roles = infer_column_roles([field for field in fields if field not in unused_fields], set(categorical_fields))
        vectors = [field for field in roles if field.position in vector_positions and _has_equal_lengths(field)]
        features = [*vectors, *categorical_fields] if len(vectors) == 1 and "numeric" not in roles.values() else []
    positions = [field.position for field in features if field.position in vector_positions]
    if not (element_names := {position: get_element_names(table, position) for position in positions}):
        return source, options
    columns = [name for field in features for name in element_names.get(field.position, [field.name])]
    scale = None if options.scale == "auto" and len(positions) == len(features) else options.scale
    outliers = None if scale is None and options.outliers == "auto" else options.outliers
    options = options._replace(columns=columns, scale=scale, outliers=outliers)
    return expand_vector_columns(source, element_names), options


def _has_equal_lengths(field: Field) -> bool:
    """Return whether the lists of a column all have the same positive length, unlike lists of tags or purchases."""
    chunks = [getattr(chunk, "storage", chunk) for chunk in field.cells.chunks]
    lengths = {length for chunk in chunks for length in pc.list_value_length(chunk).unique().to_pylist()} - {None}
    return len(lengths) == 1 and lengths != {0}
