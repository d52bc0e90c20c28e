"""Kernels for the distances between all pairs of dense rows."""
