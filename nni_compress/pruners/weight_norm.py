"""Giving the selected layers that are under weight norm a plain weight, which can hold zeros."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from nni_compress.execution.models import structural_copy
from nni_compress.layers.computed import direction_of, is_weight_normed
from nni_compress.pruners.binding import Binding
from nni_compress.surgery.edits import FoldWeight, Surgery


def fold_selected_weight_norms(model: nn.Module, bind: Callable[[nn.Module], Binding]) -> None:
    """Fold them in place. The weight is the old direction's parameter, so optimizers go on.

    Args:
        bind: It is first tried on a folded copy, so that an error leaves the model as it was.
    """
    if not (normed := [name for name, each in model.named_modules() if is_weight_normed(each)]):
        return
    trial = bind(Surgery([FoldWeight(name) for name in normed]).apply(structural_copy(model)))
    for name in {wrapper.name for wrapper in trial.wrappers}.intersection(normed):
        direction = direction_of(layer := model.get_submodule(name))
        Surgery([FoldWeight(name)]).apply(model)
        direction.data = layer.get_parameter("weight").data
        layer.weight = direction
