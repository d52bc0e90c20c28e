"""The CPU backend and kernels for rows with NaN."""
