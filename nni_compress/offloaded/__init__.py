"""Pruning a model that is on disk."""
