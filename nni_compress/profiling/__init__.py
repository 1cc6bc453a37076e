"""Measuring a model's parameter count, multiply-accumulates (MACs), file size and latency."""
