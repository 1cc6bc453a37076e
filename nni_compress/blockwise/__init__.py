"""Compressing a model one block at a time, so that it needn't fit in memory."""
