"""Quantised weights in the layout of `compressed-tensors`, which transformers and vLLM read."""
