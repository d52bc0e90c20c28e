"""Heuristics that infer the role of each column (measurement, category, identifier...) from its name and values."""

import re
from collections.abc import Iterator
from typing import Literal

import numpy as np

from xpmeans._utils.array_api import Array
from xpmeans.tables._parsing.categories import cast_to_string
from xpmeans.tables._parsing.cell_formats import detect_format, normalize_text
from xpmeans.tables._parsing.numbers import sample_cells
from xpmeans.tables._preprocessing.fields import Field, map_fields
from xpmeans.tables._preprocessing.outlier_bounds import compute_outlier_bounds
from xpmeans.tables._preprocessing.quantiles import compute_quantile_grid
from xpmeans.tables._preprocessing.skew import fit_log_transform

ColumnRole = Literal[
    "numeric",
    "mostly_missing",  # numeric, with more than half of the values missing
    "ambiguous",  # numeric, but "," or "." could be the decimal or the thousands separator
    "categorical",
    "identifier",
    "row_number",
    "previous_labels",  # the output of an earlier clustering
    "free_text",
    "constant",
    "empty",
    "date",
    "unsupported",
]
# The column types that determine the role by themselves.
NON_FEATURE_ROLES_BY_TYPE: dict[str, ColumnRole] = {"empty": "empty", "date": "date", "other": "unsupported"}

# These two match the last word of a column name. Integers under a strong name are never measurements; under a weak
# name they may be counts.
STRONG_ID_NAME = re.compile(
    r"(\b(id|uid|uuid|pk|zip|zipcode|postcode|postal code|phone|telephone|isbn|ean|sku|ssn|rowid)|编号|序号|学号|工号"
    r"|邮编|电话|手机号|代码|编码)$|^id\b"
)
WEAK_ID_NAME = re.compile(r"(\b(no|nr|num|number|code|key|row|idx|serial|rank|rk)|#|№|排名|名次|号)$|^(index|#)$")
CONCATENATED_ID_NAME = re.compile(r"(id|[^aeiou ]no|nr|nummer)$|^idn")  # as in "customerid" and "empno"
# These name a code, even if its values repeat. "Number" also names counts and ratios, so it needs an entity before it.
CODE_NAME = re.compile(r"(\bcode|[^s] (no|nr|key)|№|nummer|[番编編店型牌账卡单]号|コード|번호|코드)$")
ENTITY_CODE_NAME = re.compile(
    r"\b(store|shop|branch|account|acct|customer|client|member|employee|emp|staff|student|patient|user|vendor|supplier"
    r"|order|invoice|ticket|policy|contract|product|item|part|model|serial|batch|lot|room|seat|route|flight|station"
    r"|site|dept|department|district|region|zone|ward) ?(number|num|nbr|no|nr|code|id|#)$"
)
# Under exactly one of these names, a few repeated integers are category codes.
CATEGORY_NAME = re.compile(r"^(region|district|zone|store|branch|department|channel|segment|category|type)$")
COUNT_NAME = re.compile(r"\b(total|count|avg|average|mean|max|min|votes?|voted|pct|percent|ppb|ppm)\b")
# Beside a column with one of these names, "no" is nitric oxide or a survey answer, not "number".
NO_COUNTERPART_NAME = re.compile(r"(?<![a-z])(no2|nox|o3|pm10|yes)(?![a-z])", re.IGNORECASE)
FALSE_ID_SUFFIX = re.compile(r"(aid|bid|valid|acid|quid|solid|grid|mid|pid|fluid|oid|kid|brid|covid)$")
MEASUREMENT_NAME = re.compile(r"\b(per|on|of|by)\b")  # as in "minutes on phone"
DATE_NAME = re.compile(r"\b(dates?|dt|datum|dob)\b|日期")
FRAME_INDEX_NAME = re.compile(r"(unnamed 0|index level 0)?")

INTEGER_DATE_RANGES = (10_000, 60_000), (19_000_100, 21_000_000)  # spreadsheet serial dates, and yyyymmdd
_YEAR, _MONTH, _DAY = r"(19|20)\d\d", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
# yyyymm, yyyymmdd with an optional time, ddmmyyyy and mmddyyyy
COMPACT_DATE_REGEX = re.compile(
    rf"{_YEAR}{_MONTH}({_DAY}([0-2]\d([0-5]\d){{0,2}})?)?|({_DAY}{_MONTH}|{_MONTH}{_DAY}){_YEAR}"
)
DATE_PLACEHOLDERS = {0, 99_991_231, 99_999_999}
MIN_COMPACT_DATE = 190_001
COMPACT_DATE_SAMPLE_SIZE = 32
MIN_COMPACT_DATE_FRACTION = 0.9  # below 1, because of mistyped dates
MIN_LONG_ID_DIGITS = 10
# A categorical column may have one category per 10 values, clipped to this range.
MIN_CATEGORY_LIMIT = 50
MAX_CATEGORY_LIMIT = 1000
MIN_ROWS_PER_CATEGORY_CODE = 5
MIN_WORDS_FOR_FREE_TEXT = 4
HEAD_ROWS = 10_000  # the expensive heuristics inspect only this many leading rows
# The fraction of previous labels that must match the nearest mean. Below 1, because that fit's options are unknown.
MIN_LABEL_AGREEMENT = 0.9


def infer_column_roles(fields: list[Field], declared_categorical: set[Field]) -> dict[Field, ColumnRole]:
    """Return the role of each field, in table order. Fields in `declared_categorical` are not inspected."""

    def get_role(field: Field) -> ColumnRole:
        return "categorical" if field in declared_categorical else _infer_role(field)

    roles = dict(zip(fields, map_fields(get_role, fields), strict=True))
    for field in list(_find_unnamed_label_columns(roles)):
        roles[field] = "previous_labels"
    return roles


def has_identifier_name(field: Field) -> bool:
    """Return whether the column name suggests an identifier or a row number, strongly or weakly."""
    return _name_matches(field, STRONG_ID_NAME, WEAK_ID_NAME)


def _infer_role(field: Field) -> ColumnRole:
    """Return the role of one column, independently of the other columns."""
    if field.kind == "text":
        return _infer_text_role(field)
    if field.kind != "number":
        return NON_FEATURE_ROLES_BY_TYPE[field.kind]
    if "cluster" in field.name.lower() and re.fullmatch(r"cluster( \d+)?", _normalize_name(field)):
        return "previous_labels"
    values = field.present_values
    value_range = field.stats.value_range
    if value_range.minimum == value_range.maximum:
        return "constant"
    if value_range.has_integer_bounds and _is_integral(values[:HEAD_ROWS]) and _is_integral(values):
        if _is_integer_date(field, values):
            return "date"
        if _is_row_number(field, values):
            return "row_number"
        if _is_identifier(field, values):
            return "identifier"
        if _is_category_code(field, values):
            return "categorical"
    if len(field.numbers.ambiguous_rows):
        return "ambiguous"
    return "mostly_missing" if 2 * value_range.count < field.stats.n_rows else "numeric"


def _infer_text_role(field: Field) -> ColumnRole:
    """Return the role of a text column, from the number and length of its distinct values."""
    cells = field.cells
    max_categories = min(MAX_CATEGORY_LIMIT, max(MIN_CATEGORY_LIMIT, (len(cells) - cells.null_count) / 10))
    max_distinct = max_categories + 1  # null is a distinct value
    if len(cells[:HEAD_ROWS].unique()) <= max_distinct and len(field.dictionary_encoded.dictionary) <= max_distinct:
        codes, categories_with_missing, _ = field.categories
        categories = [category for category in categories_with_missing if category is not None]
        if len(categories_with_missing) == 1:
            return "constant" if categories else "empty"
        n_values = int((codes < len(categories)).sum())
        is_sparse_free_text = (
            2 * n_values < len(codes)
            and np.mean([len(category.split()) for category in categories]) >= MIN_WORDS_FOR_FREE_TEXT
        )
        is_mostly_distinct = len(categories) > max(2, n_values / 2 if n_values > 10 else n_values - 1)
        if not (is_sparse_free_text or is_mostly_distinct):
            return "categorical"
    return "identifier" if has_identifier_name(field) else "free_text"


def _is_integer_date(field: Field, values: Array) -> bool:
    """Return whether the integer `values` are dates, judged by the column name and range, or by their digits."""
    value_range = field.stats.value_range
    is_in_range = any(low < value_range.minimum and value_range.maximum < high for low, high in INTEGER_DATE_RANGES)
    if is_in_range and _name_matches(field, DATE_NAME):
        return True
    if value_range.maximum < MIN_COMPACT_DATE:
        return False
    sample = set(values[:: max(1, len(values) // COMPACT_DATE_SAMPLE_SIZE)].tolist()) - DATE_PLACEHOLDERS
    # An integer has lost the leading zero of its day or month.
    n_dates = sum(bool(COMPACT_DATE_REGEX.fullmatch(f"{value:0{8 if value >= 1e6 else 1}.0f}")) for value in sample)
    # A few measurements can have the digits of a date by chance, more easily if they have only six.
    min_dates = 2 if value_range.maximum >= 1e7 else 4
    return n_dates >= max(min_dates, MIN_COMPACT_DATE_FRACTION * len(sample))


def _is_row_number(field: Field, values: Array) -> bool:
    """Return whether the integer `values` number the rows, possibly shuffled or with some rows deleted."""
    value_range = field.stats.value_range
    n_values = value_range.count
    has_weak_name = _name_matches(field, WEAK_ID_NAME)
    if n_values < (3 if has_weak_name else 5) or 2 * n_values < field.stats.n_rows:
        return False
    steps = np.diff(values[:HEAD_ROWS])
    if has_weak_name and ((steps == 1).mean() >= 0.5 or (steps >= 0).all()):  # a counter that restarts, or tied ranks
        return True
    is_plausible = n_values >= 20 or (field.position == 0 and value_range.minimum in (0, 1))
    if is_plausible and any((sign * steps > 0).all() and (sign * steps == 1).mean() >= 0.8 for sign in (1, -1)):
        return True
    range_width = value_range.maximum - value_range.minimum
    return n_values >= 20 and range_width == n_values - 1 and len(np.unique(values)) == len(values)


def _is_identifier(field: Field, values: Array) -> bool:
    """Return whether the integer `values` are identifiers, judged by the column name, zero padding and length."""
    if _name_matches(field, STRONG_ID_NAME):
        return True
    if field.stats.value_range.minimum < 0 or len(values) < 3:
        return False
    if _has_code_name(field) or _is_zero_padded(field):
        return True
    head = values[:HEAD_ROWS]
    if len(np.unique(head)) < 0.9 * len(head):
        return False
    name = _normalize_name(field)
    is_first_column = field.position == 0
    low = head.min()
    high = head.max()
    is_frame_index = field.table.header_values is not None and is_first_column and FRAME_INDEX_NAME.fullmatch(name)
    # Measurements vary in their number of digits, and have no reason to be the first column or sorted.
    has_id_layout = is_first_column or len(str(int(low))) == len(str(int(high))) or (np.diff(head) > 0).all()
    has_weak_name = _name_matches(field, WEAK_ID_NAME, CONCATENATED_ID_NAME) and not FALSE_ID_SUFFIX.search(name)
    min_digits = MIN_LONG_ID_DIGITS if is_first_column or high < 1.5 * low else MIN_LONG_ID_DIGITS + 5
    is_long = len(head) >= 10 and 10 ** (min_digits - 1) <= low and high < 10 * low
    return bool(is_frame_index or (has_weak_name and has_id_layout) or (is_long and (head % 100 != 0).mean() > 0.5))


def _is_category_code(field: Field, values: Array) -> bool:
    """Return whether the integer `values` are a few repeated codes under a name such as "Region"."""
    max_categories = min(MIN_CATEGORY_LIMIT, len(values) / MIN_ROWS_PER_CATEGORY_CODE)
    return _name_matches(field, CATEGORY_NAME) and len(np.unique(values)) <= max_categories


def _has_code_name(field: Field) -> bool:
    """Return whether the column name denotes a code, such as "Store No", and not a count or a measurement."""
    is_nitric_oxide = field.name.endswith("NO") and not field.name.isupper()
    has_counterpart = field.name.lower().endswith("no") and any(
        map(NO_COUNTERPART_NAME.search, field.table.column_names)
    )
    patterns = [ENTITY_CODE_NAME] if is_nitric_oxide or has_counterpart else [ENTITY_CODE_NAME, CODE_NAME]
    return _name_matches(field, *patterns) and not COUNT_NAME.search(_normalize_name(field))


def _is_zero_padded(field: Field) -> bool:
    """Return whether the numbers are digit strings of one width, at least 3, and some have a leading zero."""
    cells = [cell.strip() for cell in sample_cells(cast_to_string(field.cells[:HEAD_ROWS])).drop_null().to_pylist()]
    digit_strings = [cell for cell in cells if cell.isdecimal()]
    has_only_digits = len(digit_strings) == sum(detect_format(cell).kind == "number" for cell in cells) > 0
    widths = set(map(len, digit_strings))
    return has_only_digits and len(widths) == 1 and min(widths) > 2 and any(cell[0] == "0" for cell in digit_strings)


def _find_unnamed_label_columns(roles: dict[Field, ColumnRole]) -> Iterator[Field]:
    """Yield the trailing columns of a headerless file that hold the labels of a previous clustering.

    Labels are appended to such a file without a name, so they can be recognized only by their values.
    """
    fields = list(roles)
    if fields[0].table.header_values is not None or fields[0].table.source_kind == "typed":
        return
    while fields:
        last_field = fields.pop()
        if roles[last_field] != "numeric" or last_field.n_present != last_field.table.n_rows:
            return
        labels = last_field.present_values
        if is_one_based := labels.min() == 1:
            labels = labels - 1
        if not (_is_integral(labels) and labels.min() in (-1, 0) and 1 <= labels.max() < len(labels) / 2):
            return
        sizes = np.bincount(labels[labels >= 0].astype(np.intp))
        if not sizes.all():
            return
        if numeric_fields := [field for field in fields if roles[field] == "numeric"]:
            if not _labels_match_nearest_mean(labels, numeric_fields):
                return
        # Without numeric columns, the only evidence is that clusters are numbered by descending size.
        elif is_one_based or not ("categorical" in roles.values() and (np.diff(sizes) <= 0).all()):
            return
        yield last_field


def _labels_match_nearest_mean(labels: Array, numeric_fields: list[Field]) -> bool:
    """Return whether most rows are nearest to the mean of their own label, under any of the common scalings."""
    rows = np.flatnonzero(labels >= 0)
    rows = rows[:: -(-len(rows) // 1000)]  # at most 1000, evenly spaced
    stds = np.array([field.stats.std for field in numeric_fields])
    X = np.nan_to_num(np.column_stack([field.numbers.values[rows] - field.stats.mean for field in numeric_fields]))
    codes = np.unique(labels[rows], return_inverse=True)[1]
    membership = codes == np.arange(codes.max() + 1)[:, None]
    if len(membership) < 2:
        return False
    for X_scaled in X / stds, X / stds.max(), np.column_stack(list(map(_approximate_auto_scale, (X / stds).T))):
        means = membership @ X_scaled / membership.sum(axis=1, keepdims=True)
        nearest_codes = ((means**2).sum(axis=1) - 2 * X_scaled @ means.T).argmin(axis=1)
        if (nearest_codes == codes).mean() >= MIN_LABEL_AGREEMENT:
            return True
    return False


def _approximate_auto_scale(values: Array) -> Array:
    """Scale a column of finite `values` much as `scale="auto"` does, with its outliers at the mean."""
    if transform := fit_log_transform(compute_quantile_grid(values, None), len(values)):
        values = transform.apply(values)
    low, high = compute_outlier_bounds(compute_quantile_grid(values, None), len(values), margin_factor=1)
    is_inlier = (low <= values) & (values <= high)
    return (values - values[is_inlier].mean()) * is_inlier / (values[is_inlier].std() or 1)


def _is_integral(values: Array) -> bool:
    """Return whether all `values` are integers."""
    return bool((values == np.rint(values)).all())


def _normalize_name(field: Field) -> str:
    """Return the column's header as lowercase words: "customer id" for CustomerID, customer_id and Customer ID."""
    header = "" if field.table.header_values is None else str(field.table.header_values[field.position])
    return normalize_text(re.sub(r"(?<=[a-z])(?=[A-Z])|[_.:\-]|(?<=[^\x00-\x7f])(?=[A-Za-z])", " ", header))


def _name_matches(field: Field, *patterns: re.Pattern[str]) -> bool:
    """Return whether the normalized column name matches any of `patterns`, and does not describe a measurement."""
    name = _normalize_name(field)
    return any(pattern.search(name) for pattern in patterns) and not MEASUREMENT_NAME.search(name)
