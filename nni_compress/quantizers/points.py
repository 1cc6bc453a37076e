"""Entries that round only activations, as NNI's configs have for the output of a ReLU."""

from __future__ import annotations

from torch import nn

from nni_compress.config.entries import Entry
from nni_compress.config.resolve import SelectionError, select_modules
from nni_compress.errors import inside
from nni_compress.quantizers.targets import Target, find_targets, is_for_activations


def find_rounded(
    model: nn.Module, entries: list[Entry]
) -> tuple[list[Target], dict[tuple[str, str], int]]:
    """Return the weights to quantise, and the other places to round, each with its first step.

    A place is a module's name and a side. Where that module's weight is quantised too, and from the
    same step, its target does the rounding, so that it can compute with integers.
    """
    places: dict[tuple[str, str], int] = {}
    for index, entry in enumerate(entries):
        with inside("config_list", index):
            if entry.get("exclude") and places and "tensor_fqn" not in entry:
                excluded = select_modules(model, entry)
                places = {key: start for key, start in places.items() if key[0] not in excluded}
            elif is_for_activations(entry):
                for name in _leaves(model, entry):
                    keys = ((name, side) for side in entry["quant_types"])
                    places |= dict.fromkeys(keys, entry.get("quant_start_step", 0))
    for_weights = [entry for entry in entries if not is_for_activations(entry)]
    if len(for_weights) < len(entries) and all(entry.get("exclude") for entry in for_weights):
        return [], places
    targets = find_targets(model, for_weights)
    for target in targets:
        start = target.layer.config.get("quant_start_step", 0)
        for side in ("input", "output"):
            if places.get((target.layer.name, side)) == start and target.layer.is_matrix:
                del places[target.layer.name, side]
                target.types = [*(target.types or ["weight", "input"]), side]
    return targets, places


def _leaves(model: nn.Module, entry: Entry) -> list[str]:
    """Return the selected modules. A pattern leaves out those that only hold others."""
    names = [
        name
        for name in select_modules(model, entry)
        if name in entry.get("op_names", ()) or not list(model.get_submodule(name).children())
    ]
    if not names:
        raise SelectionError("it selects no module whose activations could be rounded")
    return names
