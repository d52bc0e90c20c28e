"""Validation of arguments, and conversion of input to the matrix types that the backends read."""
