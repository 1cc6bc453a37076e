"""Inference with weights that hold only their non-zeros."""
