"""The rows of one call, in the units and on the device that the kernels work with."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from xpmeans._backends.cancellation import MAX_CANCELLATION_RATIO, MAX_FLOAT32_CANCELLATION_RATIO
from xpmeans._backends.euclidean import estimate_median_point
from xpmeans._backends.matrix_views import get_namespace_and_device, take_rows, unwrap_views
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.sparse_matrix import get_stored_values
from xpmeans._backends.types import FIRST_SUM_COLUMN
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array, DType


class RowSource:
    """Describes the rows of one call, reads them, and creates arrays on their device. It has no kernels.

    X : (n_samples, n_features) array or `MatrixView`; finite, of any real dtype, and never modified.
    weights : (n_samples,) of `compute_dtype` with values in [0, 1], or None for unit weights.
    scaling : converts `X` to scaled units.
    working_memory : the budget for temporary arrays, in bytes.
    """

    p = 2.0  # the order of the norm
    omits_nan = False  # whether `X` may have NaN; see `MaskedBackend`
    row_offset = 0  # the index of this shard's first row in the whole dataset
    is_asynchronous = False  # whether operations are queued, so that reading a result waits for the device
    is_streamed = False  # whether each pass copies the rows to the device, so that fusing passes saves transfers
    is_sparse = False  # whether the rows store so few values that dense centers are expensive in comparison

    def __init__(self, X: Array, weights: Array | None, scaling: Scaling, working_memory: int) -> None:
        self.X = X
        self.weights = weights
        self.scaling = scaling
        self.working_memory = working_memory
        self.xp, self.device = get_namespace_and_device(X)
        self.n_samples, self.n_features = X.shape
        self.values_per_row = self.n_features  # the approximate number of stored values per row
        self.compute_dtype = array_api.get_widest_float(self.xp, self.device)  # float32 if there is no float64
        self.eps, self.smallest_normal = array_api.get_float_limits(self.xp, self.compute_dtype)
        has_float64 = self.compute_dtype == self.xp.float64
        self.max_cancellation_ratio = MAX_CANCELLATION_RATIO if has_float64 else MAX_FLOAT32_CANCELLATION_RATIO
        # Batch sizes determine the rounding of sums, so they must not depend on `working_memory`.
        self.batch_bytes = 2**20 if array_api.is_on_host(get_stored_values(unwrap_views(X)[0])) else 2**25

    @contextmanager
    def ignore_weights(self) -> Iterator[None]:
        """Treat every row as having weight 1 inside the `with` block."""
        weights = self.weights
        self.weights = None
        try:
            yield
        finally:
            self.weights = weights

    # Array creation on the rows' device

    def full(self, shape: int | tuple[int, ...], value: float, dtype: DType | None = None) -> Array:
        """Call `xp.full` on the rows' device. `dtype` defaults to `compute_dtype`."""
        return self.xp.full(shape, value, dtype=self.compute_dtype if dtype is None else dtype, device=self.device)

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> Array:
        """Call `xp.empty` on the rows' device."""
        return self.xp.empty(shape, dtype=dtype, device=self.device)

    def arange(self, stop: int) -> Array:
        """Call `xp.arange` on the rows' device. The result has the namespace's default integer dtype."""
        return self.xp.arange(stop, device=self.device)

    def to_device_indices(self, host_indices: Array) -> Array:
        """Convert NumPy indices to the rows' namespace, device and default integer dtype."""
        return self.xp.asarray(host_indices, dtype=self.arange(0).dtype, device=self.device)

    def prefetch(self, array: Array) -> Array:
        """Return a small array of which the host reads several parts: on the host, if each read would cost a wait."""
        return array_api.to_numpy(array) if self.is_asynchronous else array

    # Row access

    def get_scaled_rows(self, chunk: slice, rows: Array | None = None) -> Array:
        """Return a dense copy (n_rows, n_features) of rows in scaled units and `compute_dtype`.

        `rows` (n_rows,) are indices relative to `chunk`; None selects the whole chunk.
        """
        block = self.X[chunk, :] if rows is None else take_rows(self.X, chunk, rows)
        return array_api.to_c_contiguous(self.xp.astype(block, self.compute_dtype)) * self.scaling.scale

    @property
    def all_rows(self) -> slice:
        """The chunk that covers every row."""
        return slice(0, self.n_samples)

    @property
    def n_stat_columns(self) -> int:
        """The width of the cluster statistics. With `omits_nan`, `center_update` defines further columns."""
        return FIRST_SUM_COLUMN + (4 if self.omits_nan else 1) * self.n_features

    @cached_property
    def origin(self) -> Array:
        """A central point (n_features,) of the rows, in scaled units. Subtracting it reduces cancellation."""
        return estimate_median_point(self.get_scaled_rows, self.X.shape, self.xp)
