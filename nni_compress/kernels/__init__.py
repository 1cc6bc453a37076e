"""Packed weights, the layers that run them, and their C code."""
