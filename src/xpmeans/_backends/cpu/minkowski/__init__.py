"""The backend and the kernels for Minkowski distances other than the Euclidean."""
