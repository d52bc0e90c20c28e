"""One-dimensional Lp centers in the pure Array API: the c that minimizes the weighted sum of |x - c|**p."""

from xpmeans._utils.array_api import Array, Namespace, get_float_limits, make_safe_divisor, to_c_contiguous

MAX_NEWTON_STEPS = 200
TOLERANCE_EXPONENT = 0.625  # Newton's method stops at a relative tolerance of eps**TOLERANCE_EXPONENT


def minimize_lp_cost(values: Array, weights: Array | None, p: float, initial_centers: Array, xp: Namespace) -> Array:
    """Return the Lp center (n_sets,) of each row of `values` (n_sets, n_values).

    `weights` (n_values,) are positive. For p > 1, the iteration starts from `initial_centers` (n_sets,).
    """
    values = to_c_contiguous(values)
    if p == 1:
        return _compute_weighted_medians(values, weights, xp)
    return _minimize_with_newton(values, weights, p, initial_centers, xp)


def _compute_weighted_medians(values: Array, weights: Array | None, xp: Namespace) -> Array:
    """Return each row's weighted median. If a whole interval minimizes the cost, return its midpoint."""
    if weights is None:
        sorted_values = xp.sort(values, axis=1, stable=False)
        n_values = values.shape[1]
        return (sorted_values[:, (n_values - 1) // 2] + sorted_values[:, n_values // 2]) / 2
    order = xp.argsort(values, axis=1, stable=True)
    cdf = xp.cumulative_sum(xp.reshape(xp.take(weights, xp.reshape(order, (-1,))), order.shape), axis=1)
    below_half_masks = 2 * cdf < cdf[:, -1:], 2 * cdf <= cdf[:, -1:]
    ranks = xp.stack([xp.astype(xp.count_nonzero(mask, axis=1), order.dtype) for mask in below_half_masks], axis=1)
    return xp.mean(xp.take_along_axis(values, xp.take_along_axis(order, ranks, axis=1), axis=1), axis=1)


def _minimize_with_newton(
    values: Array, weights: Array | None, p: float, initial_centers: Array, xp: Namespace
) -> Array:
    """Find the root of the cost's derivative with a safeguarded Newton's method.

    The derivative increases with c, so the root stays bracketed. A step that leaves the bracket, or that is not less
    than half the previous step, is replaced by bisection.
    """
    eps = get_float_limits(xp, values.dtype)[0]
    rtol = eps**TOLERANCE_EXPONENT
    bracket_low = min_values = xp.min(values, axis=1)
    bracket_high = max_values = xp.max(values, axis=1)
    centers = xp.minimum(xp.maximum(initial_centers, min_values), max_values)
    previous_step = 2 * (max_values - min_values)
    for _ in range(MAX_NEWTON_STEPS):
        # Offsets are relative to the largest one, so that their powers cannot overflow.
        max_offsets = make_safe_divisor(xp.maximum(max_values - centers, centers - min_values), xp)
        offsets = (values - centers[:, None]) / max_offsets[:, None]
        magnitudes = xp.abs(offsets) + eps * eps
        curvatures = magnitudes ** (p - 2) if weights is None else magnitudes ** (p - 2) * weights
        negative_gradient = xp.vecdot(curvatures, offsets)
        gradient_scale = xp.vecdot(curvatures, magnitudes)
        bracket_low = xp.where(negative_gradient > 0, centers, bracket_low)
        bracket_high = xp.where(negative_gradient < 0, centers, bracket_high)
        is_bracket_small = bracket_high - bracket_low <= xp.maximum(rtol * max_offsets, 2 * eps * xp.abs(centers))
        has_converged = is_bracket_small | (xp.abs(negative_gradient) <= rtol * gradient_scale)
        if xp.all(has_converged):
            break
        step = max_offsets * negative_gradient / ((p - 1) * xp.sum(curvatures, axis=1))
        is_in_bracket = (bracket_low < centers + step) & (centers + step < bracket_high)
        is_accepted = is_in_bracket & (2 * xp.abs(step) < previous_step)
        step = xp.where(is_accepted, step, (bracket_low + bracket_high) / 2 - centers)
        centers = xp.where(has_converged, centers, centers + step)
        previous_step = xp.abs(step)
    return centers
