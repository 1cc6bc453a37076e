"""Giving a model tensors of other shapes, and the size attributes to go with them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn

from nni_compress.execution import steps
from nni_compress.execution.models import clean_copy
from nni_compress.execution.tensors import index_tensors
from nni_compress.layers.adapter import (
    adapter_for,
    size_attributes,
)

# On each changed module: what every changed attribute was in the dense model. For a tensor that
# is its shape, or None if there was none. `save` stores it, so that `load` can tell a shrunk model
# from another architecture.
DENSE = "_shrunk_from"

Sizes = int | list[int]
_Model = TypeVar("_Model", bound=nn.Module)


@dataclass
class Surgery:
    """New tensors and size attributes, by their full names.

    Attributes:
        ties: All the names that a new tensor takes, where they aren't those of the old one.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[str, Sizes] = field(default_factory=dict)
    ties: dict[str, list[str]] = field(default_factory=dict)

    def on_copy(self, model: _Model) -> _Model:
        """A changed copy. The tensors that are replaced aren't copied first."""
        index = index_tensors(model)
        replaced = (index[name].tensor for name in self.tensors if name in index)
        twin = clean_copy(model, {id(tensor): tensor for tensor in replaced})
        self._apply(twin)
        return twin

    def in_place(self, model: nn.Module) -> None:
        """Change the model itself. An optimizer that holds a replaced parameter refuses to step."""
        before = list(model.parameters())
        self._apply(model)
        present = set(map(id, model.parameters()))
        _Retired([parameter for parameter in before if id(parameter) not in present])

    def _apply(self, model: nn.Module) -> None:
        index = index_tensors(model)
        changed: dict[nn.Module, None] = {}
        for name, value in self.tensors.items():
            names = [place.name for place in index[name].places] if name in index else [name]
            places = [locate(model, each) for each in self.ties.get(name, names)]
            module, attribute = places[0]
            old = getattr(module, attribute)
            if old is None:  # a new bias, which trains if its weight does
                value = nn.Parameter(value, module.weight.requires_grad)  # type: ignore[arg-type]
            elif isinstance(old, nn.Parameter):
                value = nn.Parameter(value, old.requires_grad)
            for module, attribute in places:
                if old is None or old.shape != value.shape:
                    remember(module, attribute, None if old is None else list(old.shape))
                    changed[module] = None
                setattr(module, attribute, value)

        for name, size in self.attributes.items():
            resize(*locate(model, name), size)
        for module in changed:
            for attribute, size in size_attributes(module).items():
                resize(module, attribute, size)
        for module in model.modules():
            is_resized = not changed.keys().isdisjoint(module.modules())
            adapter_for(module).after_edit(model, is_resized=is_resized)


def locate(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def remember(module: nn.Module, attribute: str, dense_value: Any) -> None:
    vars(module).setdefault(DENSE, {}).setdefault(attribute, dense_value)


def resize(module: nn.Module, attribute: str, size: Sizes) -> None:
    old = getattr(module, attribute)
    new = tuple(size) if isinstance(old, tuple) and isinstance(size, list) else size
    if old != new:
        remember(module, attribute, old)
        setattr(module, attribute, new)


class _Retired(steps.StepListener):
    """Watches for steps on parameters that the model no longer has, for as long as they live."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        for parameter in parameters:
            vars(parameter)["_retired"] = self
        if parameters:
            steps.listen(self)

    def before_update(self, step: steps.Step) -> None:
        held = (p for group in step.optimizer.param_groups for p in group["params"])
        if any(vars(parameter).get("_retired") is self for parameter in held):
            raise RuntimeError(
                "this optimizer holds parameters from before the model was shrunk or loaded, so it "
                "would train nothing; make a new one from model.parameters()"
            )
