"""Selecting the feature columns and the columns that are only profiled, from their roles and the user's options."""

from collections.abc import Iterator
from typing import NamedTuple

from xpmeans._utils.formatting import format_list
from xpmeans._validation.vector_columns import is_arrow_vector_type
from xpmeans.tables._formatting import format_names, quote_text
from xpmeans.tables._parsing.numbers import is_text
from xpmeans.tables._preprocessing.column_roles import ColumnRole, has_identifier_name, infer_column_roles
from xpmeans.tables._preprocessing.fields import Field, FieldLookup, check_numbers_unambiguous
from xpmeans.tables._preprocessing.options import PreprocessOptions

IDENTIFYING_ROLES: tuple[ColumnRole, ...] = "free_text", "identifier"
PROFILED_ROLES: tuple[ColumnRole, ...] = "numeric", "mostly_missing", "categorical"
# The default features are the columns of the first group that has any. Row numbers are included because, in a plain
# list of numbers, a column that counts up may be the only data.
DEFAULT_FEATURE_ROLES: tuple[tuple[ColumnRole, ...], ...] = (
    ("numeric", "ambiguous"),
    ("mostly_missing",),
    ("categorical",),
    ("row_number",),
)
EXCLUSION_REASONS: dict[ColumnRole, str] = {
    "identifier": "identifiers",
    "row_number": "row numbers or ranks",
    "previous_labels": "labels from a previous clustering",
    "free_text": "names, codes or free text",
    "constant": "the same value in every row",
    "empty": "no values",
    "date": "dates or times",
    "unsupported": "neither numbers nor categories",
    "ambiguous": "numbers with an ambiguous decimal separator",
}


class ColumnSelection(NamedTuple):
    """The columns that are clustered or profiled, and notes that explain the selection."""

    feature_fields: list[Field]
    profile_only_fields: list[Field]  # reported per cluster, but not used as features
    categorical_fields: set[Field]  # the fields of either list that are treated as categorical
    identifying_fields: list[Field]  # the candidates for naming the rows
    weight_field: Field | None
    notes: list[str]

    def split_by_type(self, fields: list[Field]) -> tuple[list[Field], list[Field]]:
        """Split `fields` into the numeric and the categorical ones."""
        numeric_fields = [field for field in fields if field not in self.categorical_fields]
        categorical_fields = [field for field in fields if field in self.categorical_fields]
        return numeric_fields, categorical_fields


def select_columns(fields: list[Field], options: PreprocessOptions) -> ColumnSelection:
    """Select the features, from the options `columns`, `exclude`, `categorical` and `weights`."""
    columns = options.columns
    lookup = FieldLookup(fields)
    excluded_fields = set(lookup.find_fields(() if options.exclude is None else options.exclude))
    declared_categorical = set(lookup.find_fields(() if options.categorical is None else options.categorical))
    weight_field = _find_weight_field(lookup, options)
    roles = infer_column_roles(fields, declared_categorical)
    if weight_field:
        del roles[weight_field]
    if columns is None:
        feature_fields = _select_default_features(roles, excluded_fields, declared_categorical)
    else:
        feature_fields = [field for field in lookup.find_fields(columns) if field not in excluded_fields]
        if not feature_fields:
            raise ValueError("columns must name at least one column that is not in exclude.")
    for field in feature_fields:
        _check_feature_field(field, is_declared_categorical=field in declared_categorical)
    # Inferred category codes stay numbers if `columns` lists them.
    listed_fields = set(() if columns is None else feature_fields) - declared_categorical
    categorical_fields = {
        field
        for field, role in roles.items()
        if field.kind == "text" or (role == "categorical" and field not in listed_fields)
    }
    unused_fields = sorted(set(roles) - set(feature_fields), key=lambda field: field.position)
    unused_roles = {field: roles[field] for field in unused_fields}
    profile_only_fields = [field for field, role in unused_roles.items() if role in PROFILED_ROLES]
    notes = list(_build_selection_notes(feature_fields, unused_roles, excluded_fields, is_explicit=columns is not None))
    if constant_names := [field.name for field in feature_fields if roles[field] == "constant"]:
        quoted_names = format_names(constant_names)
        notes.append(f"Every row has the same value in {quoted_names}, which does not affect the clusters.")
    if weight_field:
        notes.append(f"Used {quote_text(weight_field.name)} as row weights in the scaling, the fit and the means.")
    identifying_fields = [
        field
        for field, role in unused_roles.items()
        if role in IDENTIFYING_ROLES
        or (role == "row_number" and has_identifier_name(field))
        or (role == "date" and field.position == 0)
    ]
    return ColumnSelection(
        feature_fields, profile_only_fields, categorical_fields, identifying_fields, weight_field, notes
    )


def _find_weight_field(lookup: FieldLookup, options: PreprocessOptions) -> Field | None:
    """Return the column that `options.weights` names. Raise `ValueError` if it cannot hold the weights."""
    if options.weights is None:
        return None
    field, *other_fields = lookup.find_fields(options.weights)
    if other_fields:
        raise ValueError(f"weights must name one column, not {options.weights!r}.")
    if len(field.table.raw_columns) == 1:
        raise ValueError(f"{quote_text(field.name)} is the only column, so it cannot be given as weights.")
    for option, selectors in {"columns": options.columns, "categorical": options.categorical}.items():
        if selectors is not None and field in lookup.find_fields(selectors):
            raise ValueError(f"{quote_text(field.name)} is given as weights, so it cannot also be listed in {option}.")
    return field


def _select_default_features(
    roles: dict[Field, ColumnRole], excluded_fields: set[Field], declared_categorical: set[Field]
) -> list[Field]:
    """Return the features to use if `columns` is not given. Raise `ValueError` if no column qualifies."""
    candidate_roles = {field: role for field, role in roles.items() if field not in excluded_fields}
    for role_group in DEFAULT_FEATURE_ROLES:
        matches = {field for field, role in candidate_roles.items() if role in role_group}
        if matches and not ("row_number" in role_group and any(map(has_identifier_name, matches))):
            return [field for field in candidate_roles if field in declared_categorical or field in matches]
    reasons = " ".join(_build_selection_notes([], roles, excluded_fields, is_explicit=False))
    raise ValueError(f"No column of {next(iter(roles)).table.source_name} can be used as a feature. {reasons}")


def _check_feature_field(field: Field, *, is_declared_categorical: bool) -> None:
    """Raise `ValueError` if the column is empty, or holds dates, an unsupported type or ambiguous numbers."""
    if field.kind == "empty":
        raise ValueError(f"Column {quote_text(field.name)} has no values.")
    if field.kind == "other":
        raise ValueError(f"Column {quote_text(field.name)} holds neither numbers nor categories.")
    if field.kind == "date" and not is_declared_categorical:
        raise ValueError(
            f"Column {quote_text(field.name)} holds dates or times; convert them to numbers, such as days since a "
            "start date."
        )
    if field.kind == "number" and not is_declared_categorical:
        check_numbers_unambiguous(field)


def _build_selection_notes(
    feature_fields: list[Field],
    unused_roles: dict[Field, ColumnRole],
    excluded_fields: set[Field],
    *,
    is_explicit: bool,
) -> Iterator[str]:
    """Yield notes on why columns are not features. `is_explicit` is whether the user passed `columns`."""

    def get_unused_names(*roles: ColumnRole) -> list[str]:
        return [field.name for field, role in unused_roles.items() if role in roles and field not in excluded_fields]

    if names := [field.name for field in unused_roles if field in excluded_fields]:
        yield f"Excluded {format_names(names)}: listed in exclude."
    for role, reason in EXCLUSION_REASONS.items():
        if names := get_unused_names(role):
            yield f"Excluded {format_list(map(quote_text, names), len(names))}: {reason}."
    if names := [field.name for field in unused_roles if is_arrow_vector_type(field.cells.type)]:
        yield f"To cluster the vectors in {format_names(names)}, list them in columns."
    if is_explicit:
        if names := get_unused_names(*PROFILED_ROLES):
            yield f"{_format_profile_only_note(names, 'not listed in columns')}."
    else:
        if names := get_unused_names("mostly_missing"):
            yield f"{_format_profile_only_note(names, 'mostly missing')}."
        if names := get_unused_names("categorical"):
            yield f"{_format_profile_only_note(names, 'categorical')} unless listed in columns."
    for field in (*feature_fields, *unused_roles):
        if field.kind == "text" and is_text(field.cells) and field not in excluded_fields and _is_partly_numeric(field):
            invalid_cells = field.describe_cells(field.numbers.invalid_rows)
            yield f"Column {quote_text(field.name)} is not treated as numeric, because it has {invalid_cells}."


def _format_profile_only_note(names: list[str], reason: str) -> str:
    """Return a sentence, without its period, saying that these columns are profiled but are not features."""
    if len(names) == 1:
        return f"{format_names(names)} is {reason}: it is reported per cluster, but not used as a feature"
    return f"{format_names(names)} are {reason}: they are reported per cluster, but not used as features"


def _is_partly_numeric(field: Field) -> bool:
    """Return whether a text column mixes numbers with other cells."""
    # Type detection parses, and so caches, the numbers only of a column that is nearly numeric.
    return "numbers" in vars(field) and field.n_present > 0 and len(field.numbers.invalid_rows) > 0
