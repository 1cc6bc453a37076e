"""References to a model's tensors.

A reference finds its tensor by module and attribute name at each use, because `.to()`, loading and
sharding can replace the tensor object.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor, nn

from nni_compress.execution.torch_private import buffer_slots, parameter_slots


def join(module_name: str, attribute: str) -> str:
    """Return the full name of a module's attribute. The root module's name is empty."""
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
        # During quantisation-aware training, the attribute may be a proxy of the parameter.
        parameter = parameter_slots(self.module).get(self.attribute)
        return getattr(self.module, self.attribute) if parameter is None else parameter


@dataclass(eq=False)
class TensorRef:
    """A parameter or buffer, with every place that holds it. A tied tensor has several places."""

    places: list[Place] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def tensor(self) -> Tensor:
        return self.places[0].tensor

    @property
    def is_tied(self) -> bool:
        """Whether several modules hold it, as an embedding and a language model's head may."""
        return len({place.module for place in self.places}) > 1

    def __repr__(self) -> str:
        return f"TensorRef({self.name!r})"


def index_tensors(model: nn.Module) -> dict[str, TensorRef]:
    """Map each name of each parameter and buffer to a reference. Tied names share a reference."""
    by_identity: dict[int, TensorRef] = {}
    index = {}
    for module_name, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (parameter_slots(module) | buffer_slots(module)).items():
            if tensor is not None:
                place = Place(module, module_name, attribute)
                index[place.name] = by_identity.setdefault(id(tensor), TensorRef())
                index[place.name].places.append(place)
    return index
