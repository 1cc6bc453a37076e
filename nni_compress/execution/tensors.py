"""Finding a model's tensors by module and name, since `.to()` and loading can replace them."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor, nn


def join(module_name: str, attribute: str) -> str:
    """The full name of a module's attribute. The root module's name is empty."""
    return f"{module_name}.{attribute}" if module_name else attribute


@dataclass(frozen=True)
class Place:
    """One name under which a model holds a tensor."""

    module: nn.Module
    module_name: str
    attribute: str

    @property
    def name(self) -> str:
        return join(self.module_name, self.attribute)

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.attribute)
        return tensor


@dataclass(eq=False)
class TensorRef:
    """A parameter or buffer, with every place that holds it: several, if it is tied."""

    places: list[Place] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def tensor(self) -> Tensor:
        return self.places[0].tensor

    def __repr__(self) -> str:
        return f"TensorRef({self.name!r})"


def index_tensors(model: nn.Module) -> dict[str, TensorRef]:
    """Every parameter and buffer, under each of its names. Tied names share one reference."""
    by_identity: dict[int, TensorRef] = {}
    index = {}
    for module_name, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                place = Place(module, module_name, attribute)
                index[place.name] = by_identity.setdefault(id(tensor), TensorRef())
                index[place.name].places.append(place)
    return index
