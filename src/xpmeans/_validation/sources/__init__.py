"""Matrix sources that are read one block of rows at a time: array stores and Dask arrays."""
