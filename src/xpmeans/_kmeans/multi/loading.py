"""The input of one `MultiKMeans` call: its device, and the validated, scaled batches of its problems."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from xpmeans._backends.device import HOST, Device, get_array_device, select_device
from xpmeans._backends.dispatch import create_normalized_view, create_problem_batch, uses_cpu_problem_batch
from xpmeans._backends.gpu_dispatch import create_gpu_problem_batch
from xpmeans._backends.matrix_views import MatrixView, get_namespace_and_device, take_rows
from xpmeans._backends.metric import Metric, normalize_rows
from xpmeans._backends.problem_batch import BatchRows, ProblemBatch
from xpmeans._backends.sparse_matrix import SparseView, get_stored_values
from xpmeans._execution.dataset import check_typical_magnitude
from xpmeans._execution.memory_plan import DEFAULT_WORKING_MEMORY
from xpmeans._kmeans.multi.batching import RaggedProblems
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array, DType, move_array, to_numpy
from xpmeans._utils.parallel import ThreadPool
from xpmeans._validation.arrays import compute_finite_max_abs
from xpmeans._validation.errors import offset_error_rows
from xpmeans._validation.parameters import Resources
from xpmeans.exceptions import FallbackReporter


class InvalidProblemError(ValueError):
    """An error in the problem with the index `problem`, which the message does not name yet."""

    def __init__(self, message: str, problem: int) -> None:
        super().__init__(message)
        self.problem = problem


class StackedView(MatrixView):
    """The rows of all matrices of a NumPy array (n_problems, n_samples, n_features) that `reshape` would copy."""

    def __init__(self, source: Array) -> None:
        self.xp, self.device = get_namespace_and_device(source)
        self.source = source
        self.shape = (source.shape[0] * source.shape[1], source.shape[2])
        self.dtype = source.dtype

    def __getitem__(self, key: tuple[slice, slice]) -> Array:
        return self.source[np.divmod(np.arange(*key[0].indices(self.shape[0])), self.source.shape[1])]

    def take(self, chunk: slice, rows: Array) -> Array:
        return self.source[np.divmod(rows + chunk.start, self.source.shape[1])]


class ProblemUnits(NamedTuple):
    """Converts the centers and costs of a batch between the input's units and each problem's scaled units."""

    exponents: Array  # (n_problems,) as in `Scaling`
    weight_exponents: Array  # (n_problems,) weights are multiplied by these powers of two
    zero_row_weights: Array  # (n_problems,) with cosine, the weight of the rows of zeros, in input units
    is_cosine: bool
    result_dtype: DType

    def scale_centers(self, centers: Array) -> Array:
        """Return `centers` (n_problems, n_clusters, n_features) in scaled units, normalized if the metric is cosine."""
        centers = centers.astype(np.float64, order="C")
        if self.is_cosine:
            centers = normalize_rows(centers.reshape(-1, centers.shape[2]), np).reshape(centers.shape)
        centers *= np.ldexp(1.0, self.exponents)[:, None, None]
        return centers

    def unscale_centers(self, centers: Array) -> Array:
        """Return scaled `centers` in input units and `result_dtype`."""
        return (centers * np.ldexp(1.0, -self.exponents)[:, None, None]).astype(self.result_dtype, copy=False)

    def unscale_costs(self, costs: Array) -> Array:
        """Return the inertia of each problem, as `UnitConverter.unscale_costs` does."""
        return np.ldexp(costs, -2 * self.exponents - self.is_cosine - self.weight_exponents) + self.zero_row_weights


class LoadedBatch(NamedTuple):
    """A batch whose scaling is set."""

    batch: ProblemBatch
    units: ProblemUnits
    is_zero_row: Array | None  # (n_rows,) NumPy: with cosine, the rows that have no direction, if there are any

    def get_labels(self, label_map: Array, first_labels: Array) -> Array:
        """Return `batch.get_labels(label_map)`. A row of zeros ties for all centers: it gets `first_labels[p]`."""
        batch = self.batch
        labels = batch.get_labels(label_map)
        if self.is_zero_row is None:
            return labels
        first_labels = np.repeat(first_labels.astype(np.int32), batch.rows.sizes)
        mask, first_labels = (move_array(array, batch.xp, batch.device) for array in (self.is_zero_row, first_labels))
        return batch.xp.where(mask, first_labels, labels)


class ProblemSource:
    """The problems of one call. Rows in host memory stay there, and go to a GPU one batch at a time.

    `problems.X` may also be (n_problems, n_samples, n_features).
    """

    def __init__(self, problems: RaggedProblems, n_clusters: int, metric: Metric, resources: Resources) -> None:
        X = problems.X
        self.metric = metric
        self.n_features: int = X.shape[-1]
        self.report_fallback = FallbackReporter(quiet=resources.quiet)
        self._input_array = get_stored_values(X)
        self._input_device = get_array_device(self._input_array)
        n_centers = n_clusters * (self.n_features if len(X.shape) == 3 else 1)  # the work takes the first two axes
        self.device = device = select_device(X, resources.device, n_centers, self.report_fallback)
        self.uses_kernels = uses_cpu_problem_batch(device.xp)
        input_xp = self._input_device.xp
        self._widest_input_float = array_api.get_widest_float(input_xp, self._input_device.device)
        is_narrow = input_xp.isdtype(self._input_array.dtype, "real floating") and (
            input_xp.finfo(self._input_array.dtype).bits <= 32
        )
        self.result_dtype = np.dtype(
            np.float32 if is_narrow or self._widest_input_float == input_xp.float32 else np.float64
        )
        with self.activate():
            self._source = _move_source(X, device)
            self.problems = problems._replace(X=_flatten_problems(self._source))
            working_memory = resources.working_memory or DEFAULT_WORKING_MEMORY
            if device.gpu is not None:
                limit = max(1, device.gpu.get_free_bytes() // 2)
                working_memory = min(resources.working_memory or limit, limit)
        self.working_memory = working_memory
        # For the problems that go to `KMeans`.
        self.resources = Resources(device.name if device.gpu else None, working_memory, resources.n_threads, quiet=True)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the device current. Underflow is expected, so NumPy's error settings are suspended too."""
        with self.device.activate(), np.errstate(all="ignore"):
            yield

    def load_batch(self, problem_indices: Array, centers: Array | None = None) -> LoadedBatch:
        """Return the batch of some problems. Its scaling also covers their finite `centers`, in input units."""
        X = self.problems.X
        offsets = self.problems.offsets
        sizes = offsets[problem_indices + 1] - offsets[problem_indices]
        starts = sizes.cumsum() - sizes
        row_indices = self.problems.get_row_indices(problem_indices)
        weights = None if self.problems.weights is None else self.problems.weights[row_indices].astype(np.float64)
        is_cosine = self.metric.is_cosine
        xp, device = get_namespace_and_device(X)
        if is_cosine or xp is not self.device.xp:
            X = take_rows(X, slice(0, X.shape[0]), move_array(row_indices, xp, device))
            X = move_array(X, self.device.xp, self.device.device)
            row_indices = np.arange(len(row_indices))
        is_zero_row = None
        zero_row_weights = np.zeros(len(sizes))
        if is_cosine:
            normalized = create_normalized_view(X, ThreadPool(1))
            X = normalized[0 : X.shape[0], :]
            if (is_zero := to_numpy(normalized.inverse_norms) == 0).any():
                is_zero_row = is_zero
                weights = np.ones(len(is_zero)) if weights is None else weights
                zero_row_weights = np.add.reduceat(weights * is_zero, starts)
                weights *= ~is_zero
        weight_exponents = np.zeros(len(sizes), int)
        if weights is not None:
            # The largest weight is in (1/2, 1], so that unit weights are the same as none.
            mantissas, exponents = np.frexp(np.maximum.reduceat(weights, starts))
            weight_exponents = (mantissas == 0.5) - exponents
            weights = np.ldexp(weights, np.repeat(weight_exponents, sizes))
        rows = BatchRows(X, row_indices, sizes, weights, is_cosine)
        gpu = self.device.gpu
        batch = create_problem_batch(rows) if gpu is None else create_gpu_problem_batch(rows, gpu, self.report_fallback)
        max_abs = batch.compute_max_abs()
        if not np.isfinite(max_abs).all():
            self.check_finite()
        if centers is not None:
            max_abs = np.maximum(max_abs, np.abs(centers).max(axis=(1, 2)))
        batch.set_range(np.ones(len(sizes)) if is_cosine else max_abs)
        _check_dynamic_range(batch, problem_indices, max_abs)
        units = ProblemUnits(batch.exponents, weight_exponents, zero_row_weights, is_cosine, self.result_dtype)
        return LoadedBatch(batch, units, is_zero_row)

    def check_finite(self) -> None:
        """Raise `RowValueError` for the first NaN or infinity in all rows, whichever batch has found one."""
        X = self.problems.X
        if not isinstance(X, StackedView):
            compute_finite_max_abs(X, "X")
            return
        for problem, rows in enumerate(X.source):
            with offset_error_rows(problem * len(rows)):
                compute_finite_max_abs(rows, "X")

    def get_problem(self, problem: int) -> tuple[Array, Array | None]:
        """Return the rows and the weights of one problem. The rows are copied unless they are consecutive in `X`."""
        X, row_indices, offsets, weights = self.problems
        rows: Array = slice(int(offsets[problem]), int(offsets[problem + 1]))
        if row_indices is not None:
            indices = row_indices[rows]
            is_consecutive = indices[-1] - indices[0] < len(indices)
            rows = slice(int(indices[0]), int(indices[-1]) + 1) if is_consecutive else indices
        weights = None if weights is None else weights[rows]
        if len(self._source.shape) == 3:
            return self._source[problem, ...], weights
        if isinstance(X, SparseView):
            return SparseView(X.matrix[rows]), weights
        if isinstance(rows, slice):
            return X[rows, :], weights
        return take_rows(X, slice(0, X.shape[0]), move_array(rows, *get_namespace_and_device(X))), weights

    def to_input_namespace(self, array: Array) -> Array:
        """Return `array` in the namespace and on the device of the input, in float32 if that has no float64."""
        xp, device, *_ = self._input_device
        is_float64 = isinstance(array, np.ndarray) and array.dtype == np.float64
        with array_api.activate_array_device(self._input_array):
            return move_array(array, xp, device, self._widest_input_float if is_float64 else None)


class LabelCollector:
    """Assembles the labels of all rows, in the order of `X`, from those of batches."""

    def __init__(self, source: ProblemSource) -> None:
        self._source = source
        self._host_labels = np.empty(source.problems.offsets[-1], np.int32) if source.device is HOST else None
        self._parts: list[tuple[Array, Array]] = []

    def add_labels(self, problem_indices: Array, labels: Array) -> None:
        """Store the `labels` of the rows of some problems. They replace no earlier ones."""
        problems, device = self._source.problems, self._source.device
        if self._host_labels is None:
            self._parts.append((problem_indices, move_array(labels, device.xp, device.device)))
        elif problems.row_indices is None and (np.diff(problem_indices) == 1).all():
            self._host_labels[problems.offsets[problem_indices[0]] : problems.offsets[problem_indices[-1] + 1]] = labels
        else:
            self._host_labels[problems.get_row_indices(problem_indices)] = labels

    def get_labels(self) -> Array:
        """Return the labels (n_rows,) on the compute device."""
        if self._host_labels is not None:
            return self._host_labels
        problems, (xp, device, *_) = self._source.problems, self._source.device
        batches, labels = zip(*self._parts, strict=True)
        problem_indices = np.concatenate(batches)
        if problems.row_indices is None and (np.diff(problem_indices) == 1).all():
            return xp.concat(labels)
        order = np.empty(problems.offsets[-1], np.intp)
        order[problems.get_row_indices(problem_indices)] = np.arange(len(order))
        return xp.take(xp.concat(labels), move_array(order, xp, device))


def _check_dynamic_range(batch: ProblemBatch, problem_indices: Array, max_abs: Array) -> None:
    """Raise `InvalidProblemError` if the squares of a problem's largest and typical values span too wide a range."""
    if batch.exponents.min() >= 0:
        return
    n_rows = min(batch.padded_size, 256)
    magnitudes = np.abs(batch.get_rows(batch.rows.sizes[:, None] * np.arange(n_rows) // n_rows)).max(axis=2)
    middle = (np.count_nonzero(magnitudes, axis=1, keepdims=True) - 1) // 2
    medians = np.take_along_axis(np.sort(np.where(magnitudes > 0, magnitudes, np.inf)), middle, axis=1)[:, 0]
    smallest_normal = array_api.get_float_limits(batch.xp, batch.compute_dtype)[1]
    index = np.where(batch.exponents < 0, medians * batch.scales, np.inf).argmin()
    try:
        check_typical_magnitude(medians[index], batch.scales[index], smallest_normal, max_abs[index])
    except ValueError as error:
        raise InvalidProblemError(str(error), int(problem_indices[index])) from None


def _move_source(X: Array, device: Device) -> Array:
    """Return `X` as a NumPy or SciPy array if it is in host memory, and otherwise on `device`."""
    if isinstance(X, SparseView):
        return X.to_host()
    return to_numpy(X) if array_api.is_on_host(X) else move_array(X, device.xp, device.device)


def _flatten_problems(X: Array) -> Array:
    """Return the rows of all problems as one matrix."""
    if len(X.shape) == 2:
        return X
    if isinstance(X, np.ndarray) and 1 not in X.shape[:2] and X.strides[0] != X.shape[1] * X.strides[1]:
        return StackedView(X)
    return get_namespace_and_device(X)[0].reshape(X, (X.shape[0] * X.shape[1], X.shape[2]))
