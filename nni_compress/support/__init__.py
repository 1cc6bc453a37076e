"""Plumbing that knows nothing of models: files, optional dependencies, logging and tables."""
