"""Padding a shrunk transformers model with zeros, up to shapes that its config can express.

A config has one width for all layers. We build the smallest model from it that is wide enough, and
trace that. Its groups show where each unit's channels lie, in fused projections too. The shrunk
model's units become the first of each group, and the others are zero. So is all of a
branch that was dropped.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of
from nni_compress.execution.modes import keeping_random_state
from nni_compress.execution.tensors import TensorRef, index_tensors, join
from nni_compress.graph.analysis import analyse
from nni_compress.graph.groups import EXPERTS, Group
from nni_compress.layers.blocks import is_inside
from nni_compress.layers.config_sizes import Changes, changed_config, shapes_of, skeleton
from nni_compress.layers.dropped import DroppedBranch
from nni_compress.layers.pretrained import config_of
from nni_compress.surgery import history
from nni_compress.surgery.edits import Edit, ResizeTensor, SetAttribute, SetConfig

REMEDY = "compress it with uniform=True, or use save and load"


def padded(model: nn.Module, changes: Changes, example: Any) -> nn.Module:
    """Return a model of the changed config, on the CPU, that holds this one's weights and zeros."""
    with keeping_random_state():
        target = type(model)(changed_config(model.config, changes)).eval()
    ours, tensors = model.state_dict(), index_tensors(target)
    dropped = [name for name, each in model.named_modules() if isinstance(each, DroppedBranch)]
    ours |= {
        name: torch.zeros_like(value, dtype=model.dtype if value.is_floating_point() else None)  # type: ignore[arg-type]
        for name, value in target.state_dict().items()
        if is_inside(name, dropped)
    }
    if other := sorted(ours.keys() ^ shapes_of(target).keys()):
        raise ConfigError(f"the config can't express whether there is a {other[0]!r}; {REMEDY}")

    masks: dict[TensorRef, Tensor] = {}
    for group in analyse(target, example, tensors).groups:
        keep = _first_units(group, ours)
        if group.unit == EXPERTS and not keep.all():
            raise ConfigError(
                "the config has one number of experts for all layers, and the router would choose "
                f"experts of zeros; {REMEDY}"
            )
        if group.spans and not keep.all():
            raise ConfigError(
                f"the config can't express the width of {group.spans[0][0].name!r}, and zeros "
                f"would change that norm's statistics; {REMEDY}"
            )
        for member in group.members if not keep.all() else ():
            flags = member.per_channel(keep, elsewhere=True)
            mask = member.axis.spread(flags, member.ref.tensor.shape)
            masks[member.ref] = masks.get(member.ref, torch.tensor(True)) & mask

    for name, value in ours.items():
        tensor, value = tensors[name].tensor, value.cpu()
        if value.shape != tensor.shape:
            mask = masks.get(tensors[name], torch.tensor(True)).expand(tensor.shape)
            if int(mask.sum()) != value.numel():
                raise ConfigError(f"{name!r} can't be padded to {list(tensor.shape)}; {REMEDY}")
            value = value.new_zeros(tensor.shape).masked_scatter_(mask, value)
        tensor.data = value
    target.config.dtype = model.dtype
    if hasattr(model, "generation_config"):
        target.generation_config = copy.deepcopy(model.generation_config)
    return target


def padding_edits(model: nn.Module, changes: Changes, example: Any) -> list[Edit]:
    """Return edits that pad the model itself, and that `save` records. Dropped branches stay."""
    edits: list[Edit] = [SetConfig("", *change) for change in changes.items()]
    shapes, built = shapes_of(model), skeleton(model, changes)
    if built is not None and shapes.items() <= shapes_of(built).items():
        return edits
    target = padded(model, changes, example)
    for name, value in target.state_dict().items():
        if shapes.get(name, value.shape) != value.shape:
            edits.append(ResizeTensor(name, value.to(device_of(model))))
    widened = dict(target.named_modules())
    for path, module in model.named_modules():
        for key, size in vars(module).items():
            if type(size) is int and (new := vars(widened[path]).get(key, size)) != size:
                edits.append(SetAttribute(join(path, key), new))
        for key in history.CONFIG.of(module) if path else ():  # a layer with a config of its own
            edits.append(SetConfig(path, key, getattr(config_of(widened[path]), key)))
    return edits


def _first_units(group: Group, state: dict[str, Tensor]) -> Tensor:
    """Flag as many units of each part of the group as the shrunk model has."""
    keep = torch.ones(group.size, dtype=torch.bool)
    for member in group.members:
        if member.ref.name in state and (member.units >= 0).all():
            missing = len(member.units) - member.axis.size(state[member.ref.name].shape)
            each = missing // int((member.units == member.units[0]).sum()) // len(group.parts)
            keep[group.parts[:, group.parts.shape[1] - each :]] = False
            break
    return keep
