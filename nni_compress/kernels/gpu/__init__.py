"""Quantised linear layers on a CUDA GPU, from the kernels that torch ships."""
