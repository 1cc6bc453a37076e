"""Experiments that are described in YAML, and run from the command line."""
