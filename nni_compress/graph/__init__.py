"""Trace a model to find which of its channels and attention heads must be cut together.

`tracer` runs the model and applies one of the `rules` to each operation. A rule describes its
operation through a `Call`, which fills in a `Record`. `analysis` then turns the record into groups
of channels. The terms used throughout are defined in `identities` and `groups`.
"""
