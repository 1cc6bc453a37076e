"""Maskers that need no training: they work layer by layer from unlabelled batches."""
