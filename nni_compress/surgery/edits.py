"""The typed edits that change a model's structure, and `Surgery`, which applies a list of them.

Every edit leaves a note on the module that it changed (see `history`). From those notes `save`
writes the edits to a file, and `load` applies them again to a freshly built model.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from nni_compress.execution.models import clean_copy
from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.execution.torch_private import child_slots
from nni_compress.layers.adapter import adapter_for, size_attributes
from nni_compress.layers.computed import fold_computed_weight, has_computed_weight
from nni_compress.layers.dropped import DroppedBranch
from nni_compress.layers.per_channel import without_norm
from nni_compress.layers.pretrained import (
    config_of,
    get_key,
    map_ids,
    own_config,
    set_key,
    token_settings,
)
from nni_compress.layers.routers import skip_masked_experts
from nni_compress.surgery import history
from nni_compress.surgery.renumbering import close_gap
from nni_compress.surgery.retired import retire
from nni_compress.surgery.stock_methods import update_stock_methods

Sizes = float | list[int]
_Model = TypeVar("_Model", bound=nn.Module)


class Edit(Protocol):
    """One change to a model. Its names are those that the edits before it have left."""

    @property
    def name(self) -> str: ...

    def apply(self, work: Workpiece) -> None: ...


@dataclass(frozen=True)
class ResizeTensor:
    """Replace a parameter or a buffer by one that may have another shape, or add a missing bias.

    The size attributes of a layer that has an adapter, such as `out_features`, follow by
    themselves.

    Attributes:
        names: All the names that the new tensor takes. By default it takes those of the old one,
            so tied weights stay tied.
    """

    name: str
    value: Tensor
    names: Sequence[str] | None = None

    def apply(self, work: Workpiece) -> None:
        places = [work.locate(name) for name in self.names or work.names_of_tensor(self.name)]
        module, attribute = places[0]
        old, new = getattr(module, attribute), self.value
        if old is None:  # a new bias trains if its weight does
            new = nn.Parameter(new, module.get_parameter("weight").requires_grad)
        elif isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        for module, attribute in places:
            if old is None or old.shape != new.shape:
                history.note_dense(module, attribute, None if old is None else list(old.shape))
                work.resized.add(module)
            setattr(module, attribute, new)


@dataclass(frozen=True)
class SetAttribute:
    """Set a size that a module keeps as a plain attribute, such as `num_heads`, or an epsilon."""

    name: str
    value: Sizes

    def apply(self, work: Workpiece) -> None:
        _set_size(*work.locate(self.name), self.value)


@dataclass(frozen=True)
class SetConfig:
    """Set a size in the config of a transformers model, or of one of its layers.

    The module gets a copy of the config first, so that whatever shared it is unaffected.

    Attributes:
        name: The module that holds the config. It is empty for the whole model.
        key: One in a sub-config is written as `text_config.intermediate_size`, and an item of a
            list as `hidden_sizes.0`.
    """

    name: str
    key: str
    value: float

    def apply(self, work: Workpiece) -> None:
        module = work.model.get_submodule(self.name)
        if get_key(config_of(module), self.key) != self.value:
            set_key(own_config(module), self.key, self.value)
            history.note_config(module, self.key, self.value)


@dataclass(frozen=True)
class SetAlignmentHeads:
    """Set the `[layer, head]` pairs from whose attention Whisper computes the times of words."""

    name: str
    value: list[list[int]]

    def apply(self, work: Workpiece) -> None:
        module: Any = work.model.get_submodule(self.name)
        module.generation_config = copy.deepcopy(module.generation_config)
        module.generation_config.alignment_heads = self.value
        history.ALIGNMENT_HEADS.write(module, self.value)


@dataclass(frozen=True)
class KeepTokens:
    """Renumber the token ids in a transformers model's settings. Its tensors are resized apart.

    Attributes:
        kept: The old ids of the tokens that stay, ascending.
        dense: The size of the old vocabulary.
    """

    name: str
    kept: list[int]
    dense: int

    def apply(self, work: Workpiece) -> None:
        model: Any = work.model.get_submodule(self.name)
        history.note_tokens(model, self.kept, self.dense)
        if model.config.get_text_config().vocab_size != self.dense:
            return  # it was built from the new config
        new_ids = {old: new for new, old in enumerate(self.kept)}
        own_config(model)
        if vars(model).get("generation_config") is not None:
            model.generation_config = copy.deepcopy(model.generation_config)
        for holder, key in token_settings(model):
            holder[key] = map_ids(lambda old: new_ids.get(old, old), holder[key], key)
        configs = [*filter(None, map(config_of, model.modules())), model.config.get_text_config()]
        for holder in (*model.modules(), *configs):
            attributes: Any = vars(holder)
            is_table = attributes.get("num_embeddings") == self.dense
            if is_table and attributes.get("padding_idx") is not None:
                attributes["padding_idx"] = new_ids.get(attributes["padding_idx"])
            sizes = (k for k in ("vocab_size", "num_embeddings") if attributes.get(k) == self.dense)
            attributes.update(dict.fromkeys(sizes, len(self.kept)))


@dataclass(frozen=True)
class DropModule:
    """Remove a module.

    In a container that numbers its children, those after it move up, and a config's depth and the
    indices into the key-value cache follow. Anywhere else the parent's `forward` may still call it
    by name, so an `nn.Identity` takes its place.
    """

    name: str

    def apply(self, work: Workpiece) -> None:
        parent, key = work.locate(self.name)
        children = child_slots(parent)
        history.note_drop(parent, key, len(children))
        if isinstance(parent, nn.ModuleList | nn.Sequential) and all(map(str.isdigit, children)):
            del parent[index := list(children).index(key)]
            close_gap(work.model, self.name.rpartition(".")[0], index)
        else:
            children[key] = nn.Identity().train(parent.training)
        work.forget_names()


@dataclass(frozen=True)
class DropBranch:
    """Remove a module whose output is added to the residual stream, such as a block's attention.

    Attributes:
        outputs: As for `DroppedBranch`.
    """

    name: str
    outputs: int

    def apply(self, work: Workpiece) -> None:
        old = work.model.get_submodule(self.name)
        indices = (vars(module).get("layer_idx") for module in old.modules())
        index = next((each for each in indices if each is not None), None)
        ReplaceModule(self.name, DroppedBranch(self.outputs, index).train(old.training)).apply(work)
        work.forget_names()


@dataclass(frozen=True)
class FoldWeight:
    """Give a layer under weight norm, or the like, its computed weight as a plain parameter."""

    name: str

    def apply(self, work: Workpiece) -> None:
        fold_computed_weight(module := work.model.get_submodule(self.name))
        history.FOLDED_WEIGHT.write(module, True)
        work.forget_names()


@dataclass(frozen=True)
class FoldNorm:
    """Remove a norm whose scale and shift have been taken into the layer before it."""

    name: str

    def apply(self, work: Workpiece) -> None:
        rest = without_norm(work.model.get_submodule(self.name))
        history.FOLDED_NORM.write(rest, True)
        ReplaceModule(self.name, rest).apply(work)
        work.forget_names()


@dataclass(frozen=True)
class ReplaceModule:
    """Put another module in the place of one, under every name that the old one has."""

    name: str
    module: nn.Module

    def apply(self, work: Workpiece) -> None:
        if not self.name:
            work.model = self.module
        for parent, key in work.places_of_module(self.name):
            child_slots(parent)[key] = self.module
        work.forget_tensor_names()


@dataclass(frozen=True)
class Surgery:
    """Edits that are applied in order."""

    edits: Sequence[Edit] = ()

    def on_copy(self, model: _Model) -> _Model:
        """Return an edited copy. The tensors that are replaced aren't copied first."""
        index = index_tensors(model)
        names = [edit.name for edit in self.edits if isinstance(edit, ResizeTensor)]
        if any(isinstance(edit, DropModule | DropBranch) for edit in self.edits):
            names = []  # after a drop, a name may mean another tensor than it does now
        replaced = {id(index[name].tensor): index[name].tensor for name in names if name in index}
        return self.apply(clean_copy(model, replaced))

    def in_place(self, model: _Model) -> _Model:
        """Edit the user's own model. An optimizer that holds a removed parameter won't step."""
        before = list(model.parameters())
        model = self.apply(model)
        present = set(map(id, model.parameters()))
        retire([parameter for parameter in before if id(parameter) not in present])
        return model

    def apply(self, model: _Model) -> _Model:
        """Edit the model and return it, or return its replacement if the root was replaced."""
        work = Workpiece(model)
        for edit in self.edits:
            edit.apply(work)
        work.repair_layers()
        update_stock_methods(work.model)
        return work.model  # type: ignore[return-value]


class Workpiece:
    """A model while it is being edited. It looks up ties and shared modules once for all edits.

    Attributes:
        resized: The modules in which a tensor has changed its shape.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.resized: set[nn.Module] = set()

    def locate(self, name: str) -> tuple[nn.Module, str]:
        return locate(self.model, name)

    def names_of_tensor(self, name: str) -> list[str]:
        ref = self._tensors.get(name)
        return [name] if ref is None else [place.name for place in ref.places]

    def places_of_module(self, name: str) -> list[tuple[nn.Module, str]]:
        module = self.model.get_submodule(name)
        if name and module not in self._parents:  # an earlier edit put it there
            self.forget_names()
        return self._parents.get(module, [])

    def forget_tensor_names(self) -> None:
        vars(self).pop("_tensors", None)

    def forget_names(self) -> None:
        self.forget_tensor_names()
        vars(self).pop("_parents", None)

    def repair_layers(self) -> None:
        """Bring each layer's size attributes and caches in line with its new tensors."""
        for module in self.resized:
            for attribute, size in size_attributes(module).items():
                _set_size(module, attribute, size)
        for module in self.model.modules():
            is_resized = not self.resized.isdisjoint(module.modules())
            adapter_for(module).after_edit(self.model, is_resized=is_resized)
        if self.resized:
            skip_masked_experts(self.model)

    @cached_property
    def _tensors(self) -> dict[str, TensorRef]:
        return index_tensors(self.model)

    @cached_property
    def _parents(self) -> dict[nn.Module | None, list[tuple[nn.Module, str]]]:
        parents: dict[nn.Module | None, list[tuple[nn.Module, str]]] = {}
        for parent in self.model.modules():
            for key, child in child_slots(parent).items():
                parents.setdefault(child, []).append((parent, key))
        return parents


def weight_folds(model: nn.Module) -> list[FoldWeight]:
    """Return the edits that make every computed weight of the model a plain one."""
    return [FoldWeight(name) for name, layer in model.named_modules() if has_computed_weight(layer)]


def locate(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Split a dotted name into the module that it leads to, and its last part."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _set_size(module: nn.Module, attribute: str, size: Sizes) -> None:
    old = getattr(module, attribute)
    new = tuple(size) if isinstance(old, tuple) and isinstance(size, list) else size
    if old != new:
        history.note_dense(module, attribute, old)
        setattr(module, attribute, new)
