"""Label prediction for GPU-resident rows, with one synchronization and no preliminary scan of the values."""

from xpmeans._backends.cuda.assignment import ChunkData, NearestCenterSearch, get_rows
from xpmeans._backends.cuda.common import HAS_SPREAD, OUT_OF_RANGE
from xpmeans._backends.cuda.launch import LaunchQueue
from xpmeans._backends.cuda.runtime import Gpu
from xpmeans._backends.scaling import Scaling
from xpmeans._backends.types import Assignment
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range

# With this scaling the kernels accept magnitudes of about 2**-30 to 2**30, and flag all others.
DEFAULT_SCALING = Scaling.from_max_abs(2.0**20, has_float64=True, rows_fit_float32=True)
MAX_SCRATCH_BYTES = 2**29


def predict_labels(gpu: Gpu, X: Array, centers: Array) -> Array | None:
    """Return the labels (n_samples,) of C-contiguous `X`, or None if a value is outside `DEFAULT_SCALING`'s range.

    `centers` is (n_clusters, n_features) in input units. NaN and infinity are out of range.
    """
    queue = LaunchQueue(gpu)
    search = NearestCenterSearch(queue, gpu.get_numpy_dtype(X), X, DEFAULT_SCALING)
    centers = gpu.xp.astype(centers, gpu.xp.float64, copy=False)
    packed = search.pack_centers(centers, search.allocate_centers(centers.shape[0]), DEFAULT_SCALING.scale)
    assignment = Assignment(gpu.allocate(X.shape[:1], "int32"))
    row_bytes = 16 + (0 if search.tiles.pack_and_assign else search.packed_row_bytes)
    for chunk in split_range(X.shape[0], MAX_SCRATCH_BYTES // row_bytes, 256):
        search.assign(
            ChunkData(get_rows(X, chunk), None), None, packed, search.slice_assignment(assignment, chunk), None
        )
    status = gpu.fetch(queue.status)
    return assignment.labels if status[HAS_SPREAD.value] and not status[OUT_OF_RANGE.value] else None
