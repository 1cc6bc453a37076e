"""Callbacks that drive a pruner from other libraries' trainers."""
