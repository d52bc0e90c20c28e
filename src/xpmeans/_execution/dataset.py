"""The input of one call on its compute device, and the backends that are built on it and on its subsamples."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cache
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.cuda.streaming import StreamedView
from xpmeans._backends.device import HOST, Device, get_array_device
from xpmeans._backends.dispatch import (
    create_backend_for_norm,
    create_cpu_backend,
    create_masked_backend,
    create_normalized_view,
    kernels_detect_invalid_rows,
    should_copy_to_c_order,
)
from xpmeans._backends.euclidean import replace_nan_by_zero
from xpmeans._backends.gpu_dispatch import compute_max_abs, create_gpu_backend, normalize_on_gpu
from xpmeans._backends.matrix_views import NormalizedView, RowSubsetView, get_namespace_and_device, unwrap_views
from xpmeans._backends.metric import EUCLIDEAN, Metric
from xpmeans._backends.row_copies import copy_to_c_order, materialize_row_subset
from xpmeans._backends.scaling import Scaling, ValueRangeError
from xpmeans._backends.sparse_matrix import SparseView, get_stored_values
from xpmeans._backends.types import Assignment
from xpmeans._execution.memory_plan import MemoryPlan
from xpmeans._execution.missing_values import compute_present_max_abs, find_empty_rows
from xpmeans._execution.units import UnitConverter
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array, DType, Namespace
from xpmeans._utils.parallel import ThreadPool
from xpmeans._validation.arrays import check_matrix, compute_finite_max_abs

MIN_COPY_BUDGET_BYTES = 2**20  # a subsample of up to this many bytes is copied, whatever `working_memory` is
MAX_VALUES_FOR_NUMPY_CHECK = 2**16  # NumPy checks this many values in less time than one `assign_labels` call takes
ONLY_EMPTY_ROWS_MESSAGE = "Every row of X with a positive weight has only NaN, so there are no values to cluster."
ONLY_ZERO_ROWS_MESSAGE = "Every row of X with a positive weight is zero, so with metric='cosine' none has a direction."


class GlobalRange(NamedTuple):
    """The maxima over all shards, from which every shard derives the same scaling."""

    max_abs: float
    max_weight: float


def get_backend_weights(backend: Backend) -> Array:
    """Return the weights of `backend`. This is a module-level function, so that it can be sent to shards."""
    return backend.weights


class Dataset(UnitConverter):
    """The validated rows and weights of one call, on the compute device.

    Validate any centers first, then call `build_backend`, which fixes the scaling that the unit conversions need.
    `exit_stack` owns the threads and buffers. `global_range` is given for a shard, whose rows are already scanned.
    """

    def __init__(
        self,
        X: Array,
        weights: Array | None,
        n_centers: int,
        plan: MemoryPlan,
        exit_stack: ExitStack,
        metric: Metric,
        global_range: GlobalRange | None = None,
    ) -> None:
        device = plan.compute_device
        xp = device.xp
        self.compute_device = device
        self.plan = plan
        self.metric = metric
        self.n_samples = X.shape[0]
        self.single_pass = False  # callers set this if they only label the rows and sum their costs
        self._n_centers = n_centers
        self._exit_stack = exit_stack
        self._input_array = get_stored_values(X)
        self._input_device = input_device = get_array_device(self._input_array)
        self._excluded_row_mask = None
        self._zero_row_weight = 0.0
        self._X = _move_matrix(X, HOST if plan.window else device)  # streamed rows stay on the host
        self._compute_dtype = array_api.get_widest_float(xp, device.device)
        self._max_abs = global_range.max_abs if global_range else 0.0  # of the rows and the validated centers
        self._has_global_range = global_range is not None
        self._scan_skipped = False
        self._thread_pool = exit_stack.enter_context(
            ThreadPool.from_memory_budget(plan.working_memory, X.shape[1], plan.n_threads)
        )
        widest_input_float = array_api.get_widest_float(input_device.xp, input_device.device)
        self._input_lacks_float64 = widest_input_float == input_device.xp.float32
        returns_float32 = self._input_lacks_float64 or _has_low_precision(self._X)
        self.result_dtype = xp.float32 if returns_float32 else self._compute_dtype
        self._weights = None
        self._weight_exponent = 0
        if weights is not None:
            weights = array_api.move_array(weights, xp, device.device, self._compute_dtype)
            max_weight = global_range.max_weight if global_range else float(xp.max(weights))
            self._weight_exponent = self._choose_weight_exponent(max_weight)
            self._weights = weights * 2.0**self._weight_exponent

    @property
    def device_name(self) -> str:
        """The device that processes the rows, such as "cpu" or "cuda:0"."""
        return self.compute_device.name

    def _choose_weight_exponent(self, max_weight: float) -> int:
        """Return the power of two that scales all weights to at most 1, so that weighted costs cannot overflow."""
        return min(-math.frexp(max_weight)[1], 1000 if self._compute_dtype == self.compute_device.xp.float64 else 126)

    # Validation

    def check_centers(self, value: Any, name: str) -> Array:
        """Validate the centers in the argument `name`, and return them on the compute device, in input units."""
        centers = check_matrix(value.toarray() if hasattr(value, "tocsr") else value, name)
        shape = tuple(centers.shape)
        expected_shape = (self._n_centers, self._X.shape[1])
        for size, expected, unit in zip(shape, expected_shape, ("clusters", "features of the data"), strict=True):
            if size != expected:
                raise ValueError(  # the second sentence is scikit-learn's, which user code matches
                    f"{name} is invalid. The shape of the initial centers {shape} does not match the number of "
                    f"{unit}, {expected}."
                )
        is_float32 = centers.dtype == compat.array_namespace(centers).float32  # `scale_centers` upcasts as it copies
        centers = array_api.to_c_contiguous(
            self._register_matrix(centers, name, None if is_float32 else self._compute_dtype)
        )
        if self.metric.is_cosine and not self.compute_device.xp.all(self.compute_device.xp.any(centers, axis=1)):
            raise ValueError(f"{name} has a row of zeros, which has no direction and is invalid with metric='cosine'.")
        return centers

    def check_second_matrix(self, Y: Array, name: str) -> Array:
        """Validate a second matrix from `check_matrix`, and move it to the compute device. May widen `result_dtype`."""
        self.widen_result_dtype(Y)
        has_float64 = self._compute_dtype == self.compute_device.xp.float64
        return self._register_matrix(Y, name, None if has_float64 else self._compute_dtype)

    def widen_result_dtype(self, Y: Array) -> None:
        """Make `result_dtype` that of the distances to the matrix `Y`."""
        if not (_has_low_precision(Y) or self._input_lacks_float64):
            self.result_dtype = self._compute_dtype

    def check_nonzero_rows(self, backend: Backend) -> None:
        """Raise `ValueError` if the metric excludes every row that has weight. Only fits need such a row."""
        if self._excluded_row_mask is not None and not backend.xp.any(backend.weights):
            raise self._build_excluded_rows_error()

    def _build_excluded_rows_error(self) -> ValueError:
        return ValueError(ONLY_EMPTY_ROWS_MESSAGE if self.metric.omits_nan else ONLY_ZERO_ROWS_MESSAGE)

    def _register_matrix(self, matrix: Array, name: str, dtype: DType | None) -> Array:
        """Move `matrix` to the compute device, check that it is finite, and extend the value range to include it."""
        if matrix.shape[1] != self._X.shape[1]:
            raise ValueError(f"{name} has {matrix.shape[1]} features, but X has {self._X.shape[1]}.")
        matrix = _move_matrix(matrix, self.compute_device, dtype)
        self._max_abs = max(self._max_abs, self._compute_max_abs(matrix, name))
        return matrix

    def _compute_max_abs(self, matrix: Array, name: str) -> float:
        """Return a bound on `abs(matrix)`, with a GPU kernel if one applies. Raises for NaN and infinity."""
        gpu = None if isinstance(matrix, np.ndarray) else self.compute_device.gpu
        max_abs = None if gpu is None else compute_max_abs(gpu, matrix)
        return compute_finite_max_abs(matrix, name, self._thread_pool) if max_abs is None else max_abs

    def _check_dynamic_range(self, backend: Backend) -> None:
        """Raise `ValueError` if no scaling keeps the squares of both the largest and the typical values in range."""
        xp = backend.xp
        rows = xp.astype(self._read_strided_rows(backend, max(1, backend.n_samples // 256)), self._compute_dtype)
        magnitudes = xp.max(xp.abs(replace_nan_by_zero(rows, xp)), axis=1)
        magnitudes = xp.sort(magnitudes[magnitudes > 0])
        median = float(magnitudes[(magnitudes.shape[0] - 1) // 2]) if magnitudes.shape[0] else math.inf
        check_typical_magnitude(median, self._scaling.scale, backend.smallest_normal, self._max_abs)

    def _read_strided_rows(self, backend: Backend, step: int) -> Array:
        """Return every `step`-th row, unscaled."""
        return backend.X[::step, :]

    # The backend for all rows

    def build_backend(self) -> Backend:
        """Check that the rows are finite, choose a scaling for them and the validated centers, and return a backend."""
        if self.metric.omits_nan:
            self._scan_masked_rows()
        if self._has_global_range:
            return self._build_scaled_backend()
        if not self.metric.omits_nan:
            self._max_abs = max(self._max_abs, self._compute_max_abs(self._X, "X"))
        backend = self._build_scaled_backend()
        if self._scaling.exponent < 0:
            self._check_dynamic_range(backend)
        return backend

    def _scan_masked_rows(self) -> None:
        """Extend the value range to the present values, and exclude the rows that have none."""
        xp = self.compute_device.xp
        if not self._has_global_range:
            self._max_abs = max(self._max_abs, compute_present_max_abs(self._X, self._thread_pool))
        is_empty = array_api.move_array(find_empty_rows(self._X, self._thread_pool), xp, self.compute_device.device)
        if xp.any(is_empty):
            self._exclude_rows(is_empty)

    def _exclude_rows(self, is_excluded: Array) -> Array:
        """Give the rows in the mask `is_excluded` weight 0, and return the previous weights of all rows."""
        xp = self.compute_device.xp
        weights = xp.ones_like(is_excluded, dtype=self._compute_dtype) if self._weights is None else self._weights
        self._excluded_row_mask = is_excluded
        self._weights = weights * xp.astype(~is_excluded, self._compute_dtype)
        return weights

    def run_without_scan[T](self, task: Callable[[Backend], T]) -> T:
        """Return `task(self.build_backend())`, skipping the scan of the rows if `assign_labels` checks them anyway.

        `task` must pass rows to `assign_labels` or `validate_sample` before any other use. If a value is not finite or
        exceeds the estimated range, the rows are scanned and `task` is called again.
        """
        if (
            self.compute_device is HOST
            and self.metric == EUCLIDEAN
            and kernels_detect_invalid_rows(self._X, self._n_centers)
        ):
            centers_max_abs = self._max_abs
            estimate = centers_max_abs or float(np.abs(self._X[:: max(1, len(self._X) // 32)]).max()) * 2**16
            if 2**-80 < estimate < 2**80:  # in this range, the scaling does not affect which rows the kernels accept
                self._max_abs = estimate
                self._scan_skipped = True
                with suppress(ValueRangeError):
                    return task(self._build_scaled_backend())
                self._max_abs = centers_max_abs
                self._scan_skipped = False
        return task(self.build_backend())

    def validate_sample(self, backend: Backend) -> None:
        """If the scan was skipped, raise `ValueRangeError` unless the rows of `backend` are finite and in range."""
        if not self._scan_skipped:
            return
        if backend.n_samples * backend.n_features > MAX_VALUES_FOR_NUMPY_CHECK:
            assignment = Assignment(backend.empty(backend.n_samples, backend.xp.int32))
            packed_origin = backend.pack_centers(backend.origin[None, :])
            backend.executor.map_chunks(lambda chunk: backend.assign_labels(chunk, packed_origin, assignment), 1)
        elif not np.abs(backend.X[backend.all_rows, :]).max() <= self._max_abs:
            raise ValueRangeError

    def _build_scaled_backend(self) -> Backend:
        """Fix the scaling, then copy, stream or normalize the rows as needed, and return their backend."""
        self._scaling = self._choose_scaling()
        X = self._X
        gpu = self.compute_device.gpu
        working_memory = self.plan.working_memory
        if (
            self.compute_device is HOST
            and should_copy_to_c_order(X, is_single_pass=self.single_pass)
            and X.nbytes <= working_memory // 2
        ):
            working_memory -= X.nbytes
            X = copy_to_c_order(X, self._thread_pool)
        if self.plan.window and gpu:
            X = self._exit_stack.enter_context(closing(StreamedView(X, gpu, self.plan.window)))
        if self.metric.is_cosine:
            X = self._normalize_rows(X)
        return self.build_backend_for(X, self._weights, working_memory)

    def _choose_scaling(self) -> Scaling:
        """Return the scaling for the value range found so far, or for unit vectors if the metric is cosine."""
        angular = self.metric.is_cosine
        scaling = Scaling.from_max_abs(
            1.0 if angular else self._max_abs,
            has_float64=self._compute_dtype == self.compute_device.xp.float64,
            rows_fit_float32=_is_exact_in_float32(get_namespace_and_device(self._X)[0], self._X.dtype) and not angular,
        )
        return scaling._replace(is_cosine=angular)

    def _normalize_rows(self, X: Array) -> Array:
        """Return a unit-norm view of `X`. Rows of zeros get weight 0; `unscale_costs` adds their constant cost."""
        xp = self.compute_device.xp
        gpu = self.compute_device.gpu
        normalized = (gpu and normalize_on_gpu(gpu, X)) or create_normalized_view(X, self._thread_pool)
        if not xp.all(normalized.inverse_norms):
            is_zero = normalized.inverse_norms == 0
            weights = self._exclude_rows(is_zero)
            self._zero_row_weight = float(np.ldexp(float(xp.sum(weights[is_zero])), -self._weight_exponent))
        return normalized

    def export_fitted_labels(self, labels: Array, predict_block: Callable[..., Array]) -> Array:
        """Return the `labels_` of a fit. Lazy input uses `predict_block` to recompute the labels of each block."""
        return self.export_labels(labels)

    # Backends for other rows, with the same scaling

    def build_backend_for(self, X: Array, weights: Array | None, working_memory: int) -> Backend:
        """Return a backend for any matrix `X` on the compute device, with this dataset's scaling and metric."""
        if self.metric.omits_nan:
            return create_masked_backend(X, weights, self._scaling, working_memory, self._thread_pool)
        gpu = self.compute_device.gpu
        if gpu is None:
            backend = create_cpu_backend(X, weights, self._scaling, working_memory, self._n_centers, self._thread_pool)
        else:
            backend = create_gpu_backend(X, weights, self._scaling, working_memory, gpu, self.plan.fallback_reporter)
        return create_backend_for_norm(backend, self.metric.p)

    def select_rows(self, backend: Backend, row_indices: Array, weights: Array | None) -> Backend:
        """Return a backend for the rows of `backend` at the ascending `row_indices`.

        It gets half of the working memory of `backend`, and a quarter for a copy of the rows. `backend` may be using
        the rest.
        """
        xp = backend.xp
        X = RowSubsetView(backend.X, row_indices)
        bits = 8 if X.dtype == xp.bool else (xp.iinfo if xp.isdtype(X.dtype, "integral") else xp.finfo)(X.dtype).bits
        copy_fits = math.prod(X.shape) * bits // 8 <= get_max_copy_bytes(backend)
        # The CPU kernels read these faster in their stored form than as dense float64.
        prefers_view = isinstance(self._X, SparseView) or (self.metric.is_cosine and self.compute_device is HOST)
        subsample = materialize_row_subset(X, self._thread_pool) if copy_fits and not prefers_view else X
        source, source_rows, inverse_norms = unwrap_views(X)
        if copy_fits and inverse_norms is not None and isinstance(source, np.ndarray):
            # In the same form as all rows, the subsample needs no kernel variants of its own.
            rows = materialize_row_subset(RowSubsetView(source, source_rows), self._thread_pool)
            subsample = NormalizedView(rows, xp.take(inverse_norms, source_rows))
        return self.build_backend_for(subsample, weights, backend.working_memory // 2)

    def materialize(self, backend: Backend) -> Backend:
        """Return an unsharded backend for the rows of `backend`, which must be few enough for the local search."""
        return backend

    def build_cpu_backend(self, backend: Backend) -> Backend:
        """Return a CPU backend for the few rows of `backend`. Many short, dependent steps are slow on a GPU."""
        if self.compute_device.gpu is None:
            return backend
        X = array_api.to_numpy(backend.X[backend.all_rows, :])
        weights = None if backend.weights is None else array_api.to_numpy(backend.weights)
        if self.metric.omits_nan:
            return self.build_backend_for(X, weights, self.plan.working_memory)
        return create_cpu_backend(
            X, weights, self._scaling, self.plan.working_memory, self._n_centers, self._thread_pool
        )

    def get_relative_swap_cost(self, backend: Backend) -> float:
        """Return the relative cost of a swap trial. It is 1 for p=2 on a GPU, whose trials run on the CPU."""
        return backend.cost_model.relative_swap_cost if self.compute_device.gpu is None or backend.p != 2 else 1


def check_typical_magnitude(median: float, scale: float, smallest_normal: float, max_abs: float) -> None:
    """Raise `ValueError` if differences between rows of magnitude `median` would underflow when scaled and squared."""
    if median * scale < 2**24 * math.sqrt(smallest_normal):
        raise ValueError(
            f"The values span too wide a range to be squared: most rows are near {median:.0e}, but the rows or "
            f"centers reach {max_abs:.0e}. If that is a sentinel for missing values, drop or fill it."
        )


def get_max_copy_bytes(backend: Backend) -> int:
    """Return the size of the largest subsample of `backend` that is copied into memory."""
    return max(MIN_COPY_BUDGET_BYTES, backend.working_memory // 4)


def _move_matrix(X: Array, device: Device, dtype: DType | None = None) -> Array:
    """Move a dense or sparse matrix to `device`. `dtype` applies only to a dense one."""
    if not isinstance(X, SparseView):
        return array_api.move_array(X, device.xp, device.device, dtype)
    return SparseView(device.gpu.to_csr_matrix(X.matrix), (device.xp, device.device)) if device.gpu else X.to_host()


def _has_low_precision(X: Array) -> bool:
    """Return whether the values of `X` are floats of at most 32 bits."""
    return _is_low_precision_float(get_namespace_and_device(X)[0], X.dtype)


@cache
def _is_low_precision_float(xp: Namespace, dtype: DType) -> bool:
    return xp.isdtype(dtype, "real floating") and xp.finfo(dtype).bits <= 32


@cache
def _is_exact_in_float32(xp: Namespace, dtype: DType) -> bool:
    """Return whether float32 represents every value of `dtype` exactly."""
    if xp.isdtype(dtype, "real floating"):
        return _is_low_precision_float(xp, dtype)
    return dtype == xp.bool or xp.iinfo(dtype).bits <= 16
