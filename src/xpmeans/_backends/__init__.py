"""The operations that read rows: an Array API backend for any namespace, and CPU and CUDA kernels that override it."""
