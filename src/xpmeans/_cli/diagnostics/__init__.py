"""System information, and correctness checks and benchmarks for a GPU."""
