"""Utilities that know nothing of models: files, optional dependencies, progress bars and tables."""
