"""The CUDA backends: Triton kernels that override the Array API backend's methods on an NVIDIA GPU."""
