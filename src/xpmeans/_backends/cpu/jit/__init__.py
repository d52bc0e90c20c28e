"""A Numba compiler pipeline for kernels, which are loops over scalars and preallocated arrays.

Numba's default pipeline serves general programs, and spends most of a kernel's compile time on reference counts, copies
of array structs, argument checks and repeated optimization. This one keeps Numba's semantics and omits that work.
"""
