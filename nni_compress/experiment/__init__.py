"""Experiments that are described in YAML, and run from the command line.

An *experiment* names a model, its data and a list of *stages*, such as `train`, `prune` and
`shrink`, which run in order. Its *spec* is the validated contents of the file, as a plain dict. A
*job* holds the model and the data that were built from a spec. `docs/experiments.md` describes the
file's keys.
"""
