"""Changing a model's shapes: typed edits, `shrink`, and the check that the result is right."""
