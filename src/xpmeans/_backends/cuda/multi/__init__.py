"""The CUDA solver for batches of many small problems."""
