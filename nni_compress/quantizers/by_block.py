"""Quantising a model one block at a time."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from torch import nn

from nni_compress.blockwise.driver import BlockByBlock
from nni_compress.blockwise.pieces import Piece
from nni_compress.calibration.data import Split
from nni_compress.config.entries import Entry
from nni_compress.execution.tensors import index_tensors
from nni_compress.layers.weight import LayerWeight
from nni_compress.profiling.fidelity import Fidelity
from nni_compress.quantized.swapping import make_quantized
from nni_compress.quantizers.recipe import Recipe
from nni_compress.quantizers.report import WeightChoice, choices_of
from nni_compress.quantizers.targets import Target
from nni_compress.support.files import PathLike


def quantize_by_block(
    dense: nn.Module,
    entries: list[Entry],
    example: Any,
    data: Split,
    recipe: Recipe,
    folder: PathLike | None,
) -> tuple[nn.Module, list[WeightChoice], Fidelity]:
    blocks = BlockByBlock(dense, example, data)
    targets = recipe.targets(blocks.hollow, entries)
    selected = {target.layer.tensor_fqn: target.layer.config for target in targets}
    heads = recipe.heads(dense, [_in_model(dense, t) for t in targets if t.is_table], data.fitted)

    def compress(piece: Piece) -> tuple[nn.Module, list[dict[str, Any]]]:
        if not (own := piece.entries(selected)):
            return piece.model, []
        model, targets = recipe.apply(
            piece.model, own, piece.example, piece.calibration, may_copy=piece.is_block, heads=heads
        )
        return model, list(map(asdict, choices_of(targets)))

    model, rows, fidelity = blocks.run(
        compress, folder, recipe.settings() | {"config_list": entries}
    )
    return make_quantized(model, {}), [WeightChoice(**row) for row in rows], fidelity


def _in_model(model: nn.Module, target: Target) -> Target:
    """Return a target with its layer from another copy of the model."""
    tensors, name = index_tensors(model), target.layer.tensor_fqn
    (place,) = (each for each in tensors[name].places if each.name == name)
    return replace(target, layer=LayerWeight.of(place, target.layer.layout, tensors, {}))
