"""Encode hashable labels as consecutive integers."""

import math
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Set
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array
from xpmeans._validation.arrays import check_real_array, is_device_array
from xpmeans._validation.loading import load_array

FLOAT_TYPES = float, np.floating
MAX_LABELS_WITHOUT_FACTORIZING = 512  # up to this length, reading each label is faster
HASH_BITS = 16
HASH_MULTIPLIER = 0x9E3779B1  # Fibonacci hashing


class EncodedLabels(NamedTuple):
    """Integer-encoded labels. The arrays are on the input's accelerator, if it was on one, and otherwise NumPy's."""

    codes: Array  # (n_samples,) integer indices into `classes`
    classes: Array  # (n_classes,) distinct labels, ascending; if they are not comparable, sorted by type name and `str`
    sizes: Array  # (n_classes,) number of rows with each label


def encode_labels(labels: Any, argument_name: str = "labels") -> EncodedLabels:
    """Encode `labels` as integers. NaN and infinity raise `ValueError`; None is an ordinary label.

    `argument_name` is used in error messages.
    """
    factorized = factorize_labels(labels)
    return encode_factorized(*factorized, argument_name) if factorized else _encode_directly(labels, argument_name)


def encode_row_labels(labels: Any, n_samples: int, argument_name: str = "labels") -> EncodedLabels:
    """Encode `labels` as integers, and check that there is one for each of the `n_samples` rows of `X`."""
    encoded = encode_labels(labels, argument_name)
    if encoded.codes.shape[0] != n_samples:
        raise ValueError(f"{argument_name} has length {encoded.codes.shape[0]}, but X has {n_samples} rows.")
    return encoded


def encode_label_pair(**labelings: Any) -> tuple[EncodedLabels, EncodedLabels]:
    """Encode two labelings, and check that their lengths match. The keywords name them in error messages."""
    first, second = (encode_labels(labels, argument_name) for argument_name, labels in labelings.items())
    lengths = [first.codes.shape[0], second.codes.shape[0]]
    if lengths[0] != lengths[1]:
        first_name, second_name = labelings
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {lengths}. "  # scikit-learn's wording
            f"{first_name} has length {lengths[0]}, but {second_name} has length {lengths[1]}."
        )
    return first, second


def encode_factorized(values: Any, indices: Array, argument_name: str) -> EncodedLabels:
    """Encode the labels `values[indices]`. Every element of `values` must be indexed at least once."""
    try:
        value_codes, classes, _ = _encode_directly(values, argument_name)
    except ValueError:
        return _encode_directly(values[indices], argument_name)  # raises again, with the caller's row index
    codes = value_codes.take(indices)
    return EncodedLabels(codes, classes, np.bincount(codes))


def factorize_labels(labels: Any) -> tuple[Any, Array] | None:
    """Return `(values, indices)` such that `values[indices] == labels`, without creating a Python object per row.

    `values` is typically short, but may have duplicates. Return None if `labels` is short or has no such fast path.
    """
    if type(labels) is np.ndarray:
        if labels.dtype.kind in "SU" and labels.ndim == 1 and len(labels) > MAX_LABELS_WITHOUT_FACTORIZING:
            return _factorize_strings(labels)
        return None
    # Covers pandas' Series, Index and extension arrays.
    has_extension_dtype = hasattr(type(labels), "factorize") and not isinstance(labels.dtype, np.dtype)
    if has_extension_dtype and len(labels) > MAX_LABELS_WITHOUT_FACTORIZING:
        with suppress(NotImplementedError):  # raised for Arrow's nested types
            indices, values = getattr(labels, "array", labels).factorize(use_na_sentinel=False)
            return values, indices
    return None


def cross_tabulate(row_codes: Array, column_codes: Array, shape: tuple[int, int], weights: Array | None) -> Array:
    """Return the dense, weighted contingency matrix of two NumPy code arrays of shape (n_samples,)."""
    cell_indices = row_codes.astype(np.int64) * shape[1] + column_codes
    return np.bincount(cell_indices, weights, math.prod(shape)).reshape(shape)


def compute_group_fractions(
    codes: Array, n_categories: int, groups: EncodedLabels, weights: Array | None = None
) -> Array:
    """Return each category's distribution over the groups, of shape (n_categories + 1, n_groups).

    The last row, and the row of any category with zero weight, is the distribution of all samples.
    """
    shape = n_categories + 1, groups.sizes.shape[0]
    counts = cross_tabulate(array_api.to_numpy(codes), array_api.to_numpy(groups.codes), shape, weights)
    counts[~counts.any(axis=1)] = counts.sum(axis=0)
    return counts / counts.sum(axis=1, keepdims=True)


def is_missing(label: Hashable) -> bool:
    """Return whether `label` is NaN, NaT or `pandas.NA`."""
    try:
        return bool(label != label)
    except TypeError:  # `pandas.NA` has no truth value
        return True


def _factorize_strings(strings: Array) -> tuple[Array, Array]:
    """Factorize a NumPy string vector. The last row with each hash represents the rest; a collision keeps its row."""
    code_units = np.ascontiguousarray(strings)[:, None].view(np.uint32 if strings.dtype.kind == "U" else np.uint8)
    hashes = code_units @ np.full(code_units.shape[1], HASH_MULTIPLIER).cumprod(dtype=np.uint32) >> (32 - HASH_BITS)
    indices = np.arange(len(strings))
    last_row_by_hash = np.empty(2**HASH_BITS, np.intp)
    last_row_by_hash[hashes] = indices
    representatives = last_row_by_hash.take(hashes)
    representatives = np.where(strings.take(representatives) == strings, representatives, indices)
    kept_rows = np.flatnonzero(representatives == indices)
    indices[kept_rows] = np.arange(len(kept_rows))
    return strings.take(kept_rows), indices.take(representatives)


def _encode_directly(labels: Any, argument_name: str) -> EncodedLabels:
    """Encode `labels` without factorizing them first: by hashing, counting or sorting, depending on their type."""
    vector = _convert_to_vector(labels, argument_name)
    if isinstance(vector, list):
        return _encode_by_hashing(vector, argument_name)
    if isinstance(vector, np.ndarray) and (encoded := _encode_by_counting(vector)):
        return encoded
    xp = compat.array_namespace(vector)
    with array_api.activate_array_device(vector):
        if not xp.isdtype(vector.dtype, ("bool", "integral")) and xp.any(is_invalid := ~xp.isfinite(vector)):
            row = int(xp.nonzero(is_invalid)[0][0])
            raise _create_invalid_label_error(argument_name, "NaN" if xp.isnan(vector[row]) else "infinity", row)
        classes, codes = xp.unique_inverse(vector)
        return EncodedLabels(codes, classes, array_api.sum_segments(None, codes, classes.shape[0], xp))


def _convert_to_vector(labels: Any, argument_name: str) -> Array:
    """Convert `labels` to a 1D numeric array, or else to a list: NumPy would convert 1 and "1" to the same string."""
    if is_device_array(labels):
        vector = check_real_array(labels, argument_name)
        vector = array_api.to_numpy(vector) if array_api.is_on_host(vector) else vector
    elif hasattr(labels, "__array__"):
        vector = load_array(labels)
        if type(vector) is not np.ndarray:
            raise _create_invalid_label_error(argument_name, "a masked entry", int(np.ma.getmaskarray(vector).argmax()))
    elif isinstance(labels, Iterable) and not isinstance(labels, str | bytes | Set | Mapping):
        vector = _convert_list(list(labels))
        if isinstance(vector, list):
            return vector
    else:
        raise ValueError(f"{argument_name} must be a sequence with one label per row, not {type(labels).__name__}.")
    vector = vector[:, 0] if tuple(vector.shape[1:]) == (1,) else vector
    if vector.ndim != 1:
        raise ValueError(f"{argument_name} must be 1D: shape is {tuple(vector.shape)}, but (n_samples,) is required.")
    return vector.tolist() if isinstance(vector, np.ndarray) and vector.dtype.kind not in "biufcmM" else vector


def _convert_list(items: list[Any]) -> Array:
    """Convert a list of integers, arrays or lists to a NumPy array. Return any other list unchanged."""
    first = items[0] if items else None
    if isinstance(first, list):  # a tuple is a label, but a list is a row of a matrix
        return np.array(items, object)
    if isinstance(first, np.ndarray) or is_device_array(first):  # PyTorch tensors hash by identity, not by value
        return np.array([array_api.to_numpy(item) if is_device_array(item) else item for item in items])
    if type(first) is int:
        with suppress(TypeError, OverflowError):  # unlike NumPy, `array` accepts only integers
            return np.asarray(array("q", items))
    return items


def _encode_by_counting(vector: Array) -> EncodedLabels | None:
    """Encode integer values without sorting. Return None unless their range is O(len(vector))."""
    if vector.dtype.kind not in "biuf" or not len(vector):
        return None
    min_value = vector.min().item()
    max_value = vector.max().item()
    if not (-(2**62) < min_value <= max_value < 2**62 and max_value - min_value < 2 * len(vector) + 256):
        return None
    codes = vector.astype(np.intp, copy=False)
    if vector.dtype.kind == "f" and (codes != vector).any():
        return None
    codes = codes - int(min_value) if min_value else codes
    sizes = np.bincount(codes)
    present_codes = sizes.nonzero()[0]
    if len(present_codes) < len(sizes):
        codes = (np.cumsum(sizes > 0) - 1).take(codes)
        sizes = sizes[present_codes]
    return EncodedLabels(codes, (present_codes + int(min_value)).astype(vector.dtype), sizes)


def _encode_by_hashing(items: list[Any], argument_name: str) -> EncodedLabels:
    """Encode a list of arbitrary hashable labels with a dictionary."""
    code_by_label = defaultdict[Any, int](count().__next__)  # in order of first appearance
    try:
        unsorted_codes = np.fromiter(map(code_by_label.__getitem__, items), np.intp, len(items))
    except TypeError as error:
        raise ValueError(f"{argument_name} must be 1D, with a hashable label for each row: {error}.") from error
    classes = list(code_by_label)
    if invalid := [x for x in classes if is_missing(x) or (isinstance(x, FLOAT_TYPES) and math.isinf(x))]:
        row = int((unsorted_codes == code_by_label[invalid[0]]).argmax())
        raise _create_invalid_label_error(argument_name, "NaN" if is_missing(invalid[0]) else "infinity", row)
    try:
        order = sorted(range(len(classes)), key=classes.__getitem__)
    except TypeError:
        order = sorted(range(len(classes)), key=lambda i: (type(classes[i]).__name__, str(classes[i])))
    codes = np.argsort(order).take(unsorted_codes)
    return EncodedLabels(codes, np.fromiter(classes, object, len(classes))[order], np.bincount(codes))


def _create_invalid_label_error(argument_name: str, description: str, row: int) -> ValueError:
    return ValueError(f"{argument_name} contains {description} at row {row}; drop these rows or assign them a label.")
