"""Filling a size with a language model, by choosing a format for each of its weights."""
