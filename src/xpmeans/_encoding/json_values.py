"""Conversion of Python values to JSON plus plain arrays. Decoding creates only the types that this module names.

None, booleans, numbers, strings and lists are stored as they are. Any other value is an object with one key, the tag of
its type. The tags are part of the format of saved estimators: do not rename them.
"""

import dataclasses
import datetime
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from uuid import UUID

import numpy as np

from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._validation.arrays import is_device_array
from xpmeans._validation.dataframes import build_dataframe_like, get_dataframe_library
from xpmeans._validation.loading import load_array
from xpmeans._validation.parameters import RandomGenerator, get_rng_state, set_rng_state
from xpmeans._validation.vector_columns import convert_vector_column, is_vector_column

# By tag: the type, and the inverse of its `str`. A subclass precedes its base class.
TEXT_TYPES: dict[str, tuple[type, Callable[[str], Any]]] = {
    "decimal": (Decimal, Decimal),
    "uuid": (UUID, UUID),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
}
COLLECTION_TYPES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"


class UnsupportedValueError(TypeError):
    """A value that has no representation as plain data. The message is the name of its type."""


class ValueCodec:
    """Encodes and decodes values. Their arrays are the entries of `arrays`.

    `record_types` are the named tuples and data classes to support. They are stored by class name and field name.
    """

    def __init__(self, record_types: Iterable[type], arrays: dict[str, Array]) -> None:
        self._record_types = {record_type.__name__: record_type for record_type in record_types}
        self._arrays = arrays

    def encode_value(self, value: Any) -> Any:
        """Return `value` in a form that `json.dumps` accepts. Raises `UnsupportedValueError`."""
        if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
            value = value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list):
            return list(map(self.encode_value, value))
        tag, content = self._split_value(value)
        return {tag: self.encode_value(content)}

    def _split_value(self, value: Any) -> tuple[str, Any]:
        """Return the tag of `value`, and simpler values from which `_build_value` restores it."""
        if type(value) in self._record_types.values():
            names = [field.name for field in dataclasses.fields(value)] if hasattr(value, "__dict__") else value._fields
            return "record", [type(value).__name__, {name: getattr(value, name) for name in names}]
        for tag, (text_type, parse_text) in TEXT_TYPES.items():
            if isinstance(value, text_type) and parse_text(str(value)) == value:  # false with pandas' nanoseconds
                return tag, str(value)
        for tag, collection_type in COLLECTION_TYPES.items():
            if isinstance(value, collection_type):
                return tag, list(value)
        match value:
            case dict():
                return "dict", list(map(list, value.items()))
            case bytes():
                return "bytes", value.hex()
            case range():
                return "range", [value.start, value.stop, value.step]
            case np.random.RandomState() | np.random.Generator():
                return "rng", [isinstance(value, np.random.Generator), get_rng_state(value)]
        if type(value) is getattr(sys.modules.get("pandas"), "Interval", None):  # a category from `pandas.cut`
            return "interval", [value.left, value.right, value.closed]
        if (library := get_dataframe_library(value)) in ("pandas", "polars"):
            series = value.get_columns() if library == "polars" else [column for _, column in value.items()]
            return "frame", [library, list(value.columns), list(map(_convert_series, series))]
        array = _convert_to_numpy(value)
        if array.dtype.hasobject:
            return "objects", [list(array.shape), array.ravel().tolist()]
        key = f"array_{len(self._arrays)}"
        self._arrays[key] = array
        return "array", key

    def decode_value(self, encoded: Any) -> Any:
        """Return the value that `encode_value` converted to `encoded`."""
        if isinstance(encoded, list):
            return list(map(self.decode_value, encoded))
        if not isinstance(encoded, dict):
            return encoded
        ((tag, content),) = encoded.items()
        return self._build_value(tag, self.decode_value(content))

    def _build_value(self, tag: str, content: Any) -> Any:
        """Return the value for which `_split_value` returned `tag` and `content`."""
        if tag in TEXT_TYPES:
            return TEXT_TYPES[tag][1](content)
        if tag in COLLECTION_TYPES:
            return COLLECTION_TYPES[tag](content)
        match tag, content:
            case "record", [name, fields]:
                return self._record_types[name](**fields)
            case "dict", _:
                return dict(content)
            case "bytes", _:
                return bytes.fromhex(content)
            case "range", _:
                return range(*content)
            case "rng", [is_generator, state] if state["bit_generator"] in BIT_GENERATORS:
                bit_generator = getattr(np.random, state["bit_generator"])()
                rng: RandomGenerator = (np.random.Generator if is_generator else np.random.RandomState)(bit_generator)
                set_rng_state(rng, state)
                return rng
            case "interval", _:
                return import_module("pandas").Interval(*content)
            case "frame", ["pandas" | "polars" as library, names, columns]:
                return _build_frame(library, names, columns)
            case "objects", [shape, items]:
                return np.fromiter(items, object, len(items)).reshape(shape)
            case "array", _:
                array = self._arrays[content]
                return array if array.ndim else array[()]
        raise ValueError(f"invalid value of type {tag!r}")


def _convert_to_numpy(value: Any) -> Array:
    """Return a dense, sparse, stored or lazy array on any device as a NumPy array."""
    if hasattr(value, "tocsr"):
        value = value.toarray()
    if not isinstance(value, np.ndarray) and is_vector_column(value):
        return convert_vector_column(value, "A column of vectors")
    if is_device_array(value):
        return to_numpy(value)
    if not hasattr(value, "__array__"):
        raise UnsupportedValueError(type(value).__name__)
    return load_array(value)


def _convert_series(series: Any) -> Array:
    """Return a pandas or Polars series as floats, or else as objects, which keep integers exact next to a None."""
    is_float = str(series.dtype).lower() in ("float32", "float64")
    return np.asarray(series) if is_float else np.fromiter(series.to_list(), object, len(series))


def _build_frame(library: str, names: list[Any], columns: list[Array]) -> Any:
    """Return a data frame of `library`, or an array if that is not installed: prediction does not need it."""
    if not find_spec(library):
        return np.stack(columns, axis=1)
    template = import_module(library).DataFrame(**{"columns" if library == "pandas" else "schema": names})
    return build_dataframe_like(template, columns)
