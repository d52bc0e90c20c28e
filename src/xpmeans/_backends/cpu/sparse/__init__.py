"""The backend and the kernels for SciPy sparse rows."""
