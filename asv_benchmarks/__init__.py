"""Time and peak memory across commits. See docs/benchmarks.md.

Module, class, method and parameter names are keys in asv_results/. asv also hashes the source of each benchmark and of
its `setup`, and discards recorded results when that hash changes.
"""
