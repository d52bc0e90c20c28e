"""Squared Euclidean distances in the pure Array API: by GEMM with a proven error bound, or from direct differences.

In all functions, `points` is (n_points, n_features) and `centers` is (n_centers, n_features). `origin` (n_features,)
is subtracted from both to reduce cancellation, and `batch_bytes` limits the size of temporary arrays. With
`omits_nan`, a NaN in `points` adds nothing to a distance.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce

import array_api_compat as compat
import numpy as np

from xpmeans._backends.scaling import compute_gemm_error
from xpmeans._utils import array_api
from xpmeans._utils.array_api import Array, Namespace
from xpmeans._utils.parallel import split_range

# Up to this n_points * n_features * n_centers, direct differences need fewer array operations than the GEMM form.
MAX_WORK_FOR_DIRECT_PATH = 2**13


def estimate_median_point(get_rows: Callable[[slice], Array], shape: tuple[int, int], xp: Namespace) -> Array:
    """Return the column medians (n_features,) of a few evenly spaced rows of a matrix, read through `get_rows`."""
    sample_size = max(7, min(32, 2048 // shape[1]))
    sample = get_rows(slice(0, shape[0], max(1, shape[0] // sample_size)))
    return xp.sort(sample, axis=0, stable=False)[sample.shape[0] // 2, :]


def compute_sq_norms(vectors: Array, xp: Namespace) -> Array:
    """Return the squared 2-norms of `vectors` along the last axis."""
    return xp.sum(vectors * vectors, axis=-1)


def replace_nan_by_zero(values: Array, xp: Namespace) -> Array:
    """Return a copy of `values` with 0 for each NaN."""
    return xp.where(xp.isnan(values), 0.0, values)


def bound_sq_distances(
    points: Array, centers: Array, origin: Array, xp: Namespace, *, omits_nan: bool = False
) -> tuple[Array, Array]:
    """Return lower and upper bounds (..., n_points, n_centers) on the squared distances, from the GEMM form."""
    points = points - origin
    centers = centers - origin
    n_features = points.shape[-1]
    eps, smallest_normal = array_api.get_float_limits(xp, points.dtype)
    if omits_nan:
        center_sq_norms = array_api.matmul(xp.astype(~xp.isnan(points), points.dtype), (centers * centers).T, xp)
        points = replace_nan_by_zero(points, xp)
    else:
        center_sq_norms = compute_sq_norms(centers, xp)[..., None, :]
    sq_norm_sums = compute_sq_norms(points, xp)[..., None] + center_sq_norms
    estimate = sq_norm_sums - 2 * array_api.matmul(points, xp.matrix_transpose(centers), xp)
    # `eps` is two unit roundoffs: one for the GEMM form, and one for the direct differences that define the result.
    error = compute_gemm_error(n_features, eps) * sq_norm_sums + 8 * n_features * smallest_normal
    return estimate - error, estimate + error


def compute_direct_sq_distances(
    points: Array, centers: Array, batch_bytes: int, xp: Namespace, *, omits_nan: bool = False
) -> Array:
    """Return the squared distances (n_points, n_centers), from direct differences.

    `centers` is (n_centers, n_features), or (n_points, n_centers, n_features) if each point has its own.
    """
    blocks = []
    for batch in split_range(points.shape[0], batch_bytes // (16 * math.prod(centers.shape[-2:]))):
        batch_centers = centers if centers.ndim == 2 else centers[batch, ...]
        differences = array_api.to_c_contiguous(points[batch, None, :] - batch_centers)
        differences = replace_nan_by_zero(differences, xp) if omits_nan else differences
        blocks.append(sum_in_kernel_order(differences * differences, xp))
    return blocks[0] if len(blocks) == 1 else xp.concat(blocks)


def compute_sq_distances(
    points: Array, centers: Array, origin: Array, rtol: float, batch_bytes: int, xp: Namespace
) -> Array:
    """Return the squared distances (n_points, n_centers) with a relative error of at most `rtol`.

    Uses the GEMM form, and direct differences for the rows where cancellation makes it too inaccurate.
    """
    if math.prod(points.shape) * centers.shape[0] <= MAX_WORK_FOR_DIRECT_PATH:
        return compute_direct_sq_distances(points, centers, batch_bytes, xp)
    sq_lower, sq_upper = bound_sq_distances(points, centers, origin, xp)
    inaccurate_rows = xp.nonzero(xp.any(sq_upper - sq_lower > rtol * sq_lower, axis=1))[0]
    if not inaccurate_rows.shape[0]:
        return (sq_lower + sq_upper) / 2
    exact_sq_dist = compute_direct_sq_distances(xp.take(points, inaccurate_rows, axis=0), centers, batch_bytes, xp)
    return array_api.scatter((sq_lower + sq_upper) / 2, inaccurate_rows, exact_sq_dist, xp=xp)


def find_nearest_centers(
    points: Array,
    centers: Array,
    get_origin: Callable[[], Array],
    batch_bytes: int,
    xp: Namespace,
    *,
    with_bounds: bool,
    omits_nan: bool = False,
) -> tuple[Array, Array, Array]:
    """Return the exact int32 labels (n_points,), and the two results of `bound_sq_distances`.

    The bounds may be None unless `with_bounds` is true. `get_origin` is called only if they are computed.
    """
    if not with_bounds and math.prod(points.shape) * centers.shape[0] <= MAX_WORK_FOR_DIRECT_PATH:
        return _compute_exact_labels(points, centers, batch_bytes, xp, omits_nan), None, None
    sq_lower, sq_upper = bound_sq_distances(points, centers, get_origin(), xp, omits_nan=omits_nan)
    labels = xp.astype(xp.argmin(sq_lower, axis=1), xp.int32)
    candidate_counts = xp.count_nonzero(sq_lower <= xp.min(sq_upper, axis=1, keepdims=True), axis=1)
    ambiguous_rows = xp.nonzero(candidate_counts > 1)[0]
    if ambiguous_rows.shape[0]:
        exact_labels = _compute_exact_labels(
            xp.take(points, ambiguous_rows, axis=0), centers, batch_bytes, xp, omits_nan
        )
        labels = array_api.scatter(labels, ambiguous_rows, exact_labels, xp=xp)
    return labels, sq_lower, sq_upper


def _compute_exact_labels(points: Array, centers: Array, batch_bytes: int, xp: Namespace, omits_nan: bool) -> Array:
    """Return the int32 labels (n_points,) from direct differences in float64. Ties go to the lowest index."""
    if points.dtype == xp.float64:
        sq_dist = compute_direct_sq_distances(points, centers, batch_bytes, xp, omits_nan=omits_nan)
        return xp.astype(xp.argmin(sq_dist, axis=1), xp.int32)
    # The device has no float64, so these few rows are computed on the host.
    host_points, host_centers = (array_api.to_numpy(array).astype(np.float64) for array in (points, centers))
    labels = _compute_exact_labels(host_points, host_centers, batch_bytes, np, omits_nan)
    return xp.asarray(labels, device=compat.device(points))


def sum_in_kernel_order(terms: Array, xp: Namespace) -> Array:
    """Sum a 3-D array over its last axis in the order that the compiled kernels use, so that near ties agree.

    Eight interleaved partial sums are added pairwise, followed by the remaining terms. For up to 128 terms, NumPy's
    `sum` already uses that order.
    """
    n_terms = terms.shape[2]
    if n_terms <= 128:
        return xp.sum(terms, axis=2)
    tail_start = n_terms // 8 * 8
    lane_sums = xp.sum(xp.reshape(terms[:, :, :tail_start], (*terms.shape[:2], -1, 8)), axis=2)
    return reduce(operator.add, (terms[:, :, i] for i in range(tail_start, n_terms)), xp.sum(lane_sums, axis=2))
