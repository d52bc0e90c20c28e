"""Execution on the blocks of an array store or a Dask array: one driver, and one shard for each block."""
