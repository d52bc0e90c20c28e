"""Kernels of the assignment step: nearest-center search, distance bounds and size constraints."""
