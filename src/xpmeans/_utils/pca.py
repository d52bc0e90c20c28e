"""Truncated principal component analysis, in pure Array API code."""

import array_api_compat as compat
import numpy as np

from xpmeans._utils.array_api import Array, matmul

N_OVERSAMPLES = 14
N_POWER_ITERATIONS = 3


def compute_principal_components(X: Array, n_components: int) -> tuple[Array, Array]:
    """Return the top components as unit columns, (n_features, <= n_components), and their explained variance ratios.

    `X` is (n_samples, n_features) of floats whose squares do not overflow. With many features this is randomized
    subspace iteration (Halko, Martinsson and Tropp, SIAM Review 2011), linear in n_features. Its seed is fixed.
    """
    xp = compat.array_namespace(X)
    n_samples, n_features = X.shape
    X = X - X[:1, :]  # otherwise a constant column far from the origin would keep the rounding error of its mean
    X = X - xp.mean(X, axis=0)
    subspace_size = min(n_components + N_OVERSAMPLES, n_features, n_samples)
    random_basis = np.random.default_rng(0).standard_normal((n_features, subspace_size))
    basis = xp.asarray(random_basis, dtype=X.dtype, device=compat.device(X))
    for _ in range(N_POWER_ITERATIONS if subspace_size < n_features else 0):
        basis = matmul(X.T, matmul(X, xp.linalg.qr(basis)[0], xp), xp)
    basis = xp.linalg.qr(basis)[0]
    projected = matmul(X, basis, xp)
    rotation, sums_of_squares, _ = xp.linalg.svd(matmul(projected.T, projected, xp))
    n_components = min(n_components, subspace_size)
    components = matmul(basis, rotation[:, :n_components], xp)
    return components, sums_of_squares[:n_components] / (float(xp.sum(X * X)) or 1.0)
