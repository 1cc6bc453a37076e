"""Giving short blocks to the layers whose inputs have outliers, for llama.cpp.

It rounds a layer's input with one scale for each block of the weight's format. A block of 256
inputs that holds an outlier loses the others, which costs GPT-2's head ten times what all its
weights lose at four bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import nn

from nni_compress.blockwise.shell import hollowed
from nni_compress.calibration.data import Calibration
from nni_compress.config.entries import Entry
from nni_compress.errors import listing
from nni_compress.number_formats.base import Format
from nni_compress.quantizers.divergence import estimate_divergences
from nni_compress.quantizers.recipe import Recipe
from nni_compress.quantizers.targets import Target, base_entries, entries_for

_OTHER_FORMAT = 0.5  # at the same bits, short blocks add less than this share to a weight's error


def avoid_long_blocks(
    model: nn.Module, recipe: Recipe, entries: list[Entry], data: Calibration
) -> tuple[list[Entry], list[str]]:
    """Return the entries with another format where that pays, and any note for the report."""
    if not (formats := _shorter_blocks(model, recipe.targets(hollowed(model), entries), data)):
        return entries, []
    labels = listing(target.layer.label for target in formats)
    note = f"These weights have short blocks, for the outliers in their inputs: {labels}."
    return [*base_entries(entries), *entries, *entries_for(formats)], [note]


def _shorter_blocks(
    model: nn.Module, targets: Sequence[Target], data: Calibration
) -> dict[Target, Format]:
    """One more bit for all weights leaves a quarter of the divergence, which prices a byte."""
    choices = {target: [target.format, *_shorter(target)] for target in targets}
    if all(len(formats) == 1 for formats in choices.values()):
        return {}
    found = estimate_divergences(model, choices, data)
    weights = sum(target.layer.shape.numel() for target in targets)
    price = math.log(4) * sum(each[0].of_weights for each in found.values()) / (weights / 8)

    def pays(target: Target) -> bool:
        own, other = found[target]
        more = target.bytes_in(choices[target][1]) - target.bytes_in(target.format)
        return own.of_inputs - other.of_inputs > max(_OTHER_FORMAT * own.of_weights, price * more)

    return {t: formats[1] for t, formats in choices.items() if len(formats) > 1 and pays(t)}


def _shorter(target: Target) -> list[Format]:
    """Return the first format with shorter blocks and no fewer bits, unless the user named one."""
    if "format" in target.layer.config:
        return []
    kinds, size = target.runtime.own_formats(target.format.bits), target.format.block_size or 0
    return [kind() for kind in kinds if (kind.block_size or size) < size][:1]
