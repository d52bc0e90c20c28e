"""The two input layouts of `MultiKMeans`: a 3D array of problems, or a matrix with a key for each row."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from xpmeans._encoding.labels import encode_row_labels
from xpmeans._kmeans.multi.batching import RaggedProblems
from xpmeans._kmeans.multi.loading import InvalidProblemError
from xpmeans._utils.array_api import Array, argsort_labels, to_numpy
from xpmeans._validation.adapter import adapt_matrix
from xpmeans._validation.arrays import ALL_WEIGHTS_ZERO_MESSAGE, check_real_array, check_weights
from xpmeans._validation.errors import RowValueError


class MultiInput(NamedTuple):
    """The validated `X` and `groups`. The values of `X` are not checked yet."""

    problems: RaggedProblems
    keys: Array | None  # (n_problems,) NumPy, sorted; None for a 3D array

    @property
    def n_problems(self) -> int:
        return len(self.problems.offsets) - 1

    @property
    def labels_shape(self) -> tuple[int, ...]:
        return tuple(self.problems.X.shape[:-1])

    def describe_problem(self, problem: int) -> str:
        """Return the name of a problem in a message."""
        return f"problem {problem}" if self.keys is None else f"group {format_key(self.keys[problem])}"

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Add the name of the problem to an error about a row or a problem."""
        try:
            yield
        except InvalidProblemError as error:
            raise ValueError(f"In {self.describe_problem(error.problem)}: {error}") from None
        except RowValueError as error:
            _, row_indices, offsets, _ = self.problems
            entry = error.row if row_indices is None else int((row_indices == error.row).argmax())
            problem = int(offsets.searchsorted(entry, "right")) - 1
            row = error.row - (offsets[problem] if self.keys is None else 0)
            location = f"row {row}" + ("" if error.column is None else f", column {error.column}")
            raise ValueError(
                f"{error.name} has {error.problem} in {self.describe_problem(problem)}, at {location}; {error.remedy}"
            ) from None

    def attach_weights(self, sample_weight: Any) -> RaggedProblems:
        """Validate `sample_weight`, and return the problems with it. Call this within `locate_errors`."""
        if sample_weight is None:
            return self.problems
        _, row_indices, offsets, _ = self.problems
        weights = to_numpy(check_real_array(sample_weight, "sample_weight"))
        if weights.shape not in ((), self.labels_shape):
            raise ValueError(
                f"sample_weight has shape {weights.shape}; expected {self.labels_shape}, one weight for each row of X."
            )
        weights = check_weights(weights.reshape(-1) if weights.ndim else weights, int(offsets[-1]))
        is_positive = weights > 0
        has_weight = np.logical_or.reduceat(
            is_positive if row_indices is None else is_positive[row_indices], offsets[:-1]
        )
        if not has_weight.all():
            raise InvalidProblemError(ALL_WEIGHTS_ZERO_MESSAGE, int(has_weight.argmin()))
        return self.problems._replace(weights=weights)


def format_key(key: Any) -> str:
    """Return a group's key as it appears in a message."""
    return repr(str(key) if isinstance(key, np.datetime64 | np.timedelta64) else getattr(key, "item", lambda: key)())


def adapt_multi_input(X: Any, groups: Any) -> MultiInput:
    """Validate the shapes of `X` and `groups`, and find the rows of each problem."""
    if groups is None:
        is_matrix = len(getattr(X, "shape", ())) == 2 or hasattr(X, "columns")
        array = X if is_matrix else check_real_array(X, "X")
        if is_matrix or array.ndim != 3:
            shape = "is a matrix" if is_matrix or array.ndim == 2 else f"has shape {tuple(array.shape)}"
            raise ValueError(
                f"Without groups, X must be a 3D array of shape (n_problems, n_samples, n_features), but it {shape}. "
                "For a matrix, pass each row's key as groups."
            )
        if 0 in array.shape:
            raise ValueError(
                f"X is empty: it has shape {tuple(array.shape)}, but every axis must have at least 1 entry."
            )
        return MultiInput(RaggedProblems(array, None, np.arange(array.shape[0] + 1) * array.shape[1]), None)
    if len(getattr(X, "shape", ())) == 3:
        raise ValueError(f"With groups, X must be a 2D array, but has shape {tuple(X.shape)}.")
    matrix = adapt_matrix(X)
    codes, keys, sizes = map(to_numpy, encode_row_labels(groups, matrix.shape[0], "groups"))
    row_indices = None if (codes[1:] >= codes[:-1]).all() else argsort_labels(codes, len(keys), np)
    return MultiInput(RaggedProblems(matrix, row_indices, np.cumulative_sum(sizes, include_initial=True)), keys)


def find_group_indices(keys: Array, fitted_keys: Array) -> Array:
    """Return the index of each of `keys` in `fitted_keys`. Raise `ValueError` for a key that is not there."""
    if keys.dtype.kind == fitted_keys.dtype.kind != "O":
        indices = np.minimum(fitted_keys.searchsorted(keys), len(fitted_keys) - 1)
        indices[fitted_keys[indices] != keys] = -1
    else:
        index_by_key = {key: index for index, key in enumerate(fitted_keys)}
        indices = np.array([index_by_key.get(key, -1) for key in keys])
    if (n_unseen := np.count_nonzero(indices < 0)) > 0:
        others = f", and {n_unseen - 1} more such keys" if n_unseen > 1 else ""
        raise ValueError(f"groups has the key {format_key(keys[indices.argmin()])}, which fit did not see{others}.")
    return indices


def check_initial_centers(init: Any, shape: tuple[int, int, int], *, is_cosine: bool) -> Array:
    """Return `init` as a NumPy array of floats. A center of NaN is allowed, unless its problem has no other."""
    centers = to_numpy(check_real_array(init, "init"))
    if centers.shape != shape:
        raise ValueError(f"init has shape {centers.shape}; expected (n_problems, n_clusters, n_features) = {shape}.")
    centers = centers if centers.dtype in (np.float32, np.float64) else centers.astype(np.float64)
    is_missing = np.isnan(centers).all(axis=2)
    is_missing &= ~is_missing.all(axis=1, keepdims=True)
    if (is_invalid := ~np.isfinite(centers) & ~is_missing[:, :, None]).any():
        position = np.unravel_index(is_invalid.argmax(), shape)
        value = "NaN" if np.isnan(centers[position]) else "infinity"
        raise ValueError("init has {} in problem {}, at row {}, column {}.".format(value, *position))
    if is_cosine and not (has_direction := centers.any(axis=2)).all():
        problem, row = np.unravel_index(has_direction.argmin(), shape[:2])
        raise ValueError(
            f"init has a row of zeros in problem {problem}, at row {row}, which has no direction and is invalid with "
            "metric='cosine'."
        )
    return centers
