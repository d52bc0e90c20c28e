"""Numba kernels that override the Array API backend for NumPy and SciPy input."""

from xpmeans._backends.cpu import compile_notice as compile_notice  # registers its listener before any kernel compiles
