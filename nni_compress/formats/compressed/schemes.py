"""Which scheme each quantised weight gets in a folder, and which runtimes can then load that."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.tensors import TensorRef, index_tensors, join
from nni_compress.formats.compressed import vllm
from nni_compress.formats.compressed.experts import has_converter
from nni_compress.layers.experts import DOWN, ExpertsAdapter
from nni_compress.number_formats.base import Format
from nni_compress.number_formats.fp8 import Fp8
from nni_compress.number_formats.integer import SymmetricInteger
from nni_compress.quantized.weight import QuantizedWeight


@dataclass(frozen=True)
class Scheme:
    """How a loader is to read a weight, and to round its inputs, which is always by token.

    Attributes:
        may_pack: Whether integers may be packed into int32, the form of kernels that take floats.
    """

    format: Format
    rounds_input: bool
    is_input_symmetric: bool
    may_pack: bool

    @property
    def is_float(self) -> bool:
        return isinstance(self.format, Fp8)

    @property
    def is_packed(self) -> bool:
        takes_bytes = self.format.bits == 8 and self.rounds_input
        return self.may_pack and not (self.is_float or takes_bytes)

    def with_float_input(self) -> Scheme:
        return replace(self, rounds_input=False, is_input_symmetric=False)

    def config(self) -> dict[str, Any]:
        kind, size = "float" if self.is_float else "int", self.format.group_size
        weights = {"num_bits": self.format.bits, "type": kind, "symmetric": True}
        inputs = {"num_bits": 8, "type": kind, "symmetric": self.is_input_symmetric}
        inputs |= {"strategy": "token", "dynamic": True}
        return {
            "format": f"{'pack' if self.is_packed else kind}-quantized",
            "weights": weights | {"strategy": "group" if size else "channel", "group_size": size},
            "input_activations": inputs if self.rounds_input else None,
        }


class Schemes:
    """The schemes of one model's folder.

    Args:
        model: A float model. The values that it has for `weights` aren't read.
        smallest: As for `export_pretrained`.

    Attributes:
        of: By the name of the weight. One that is left out is written as floats.
        unsupported: The weights for which that is only for lack of a layout.
        is_served: Whether the model was made for vLLM.
        stacks: The names of the modules that hold experts.
        experts: Those of them that have a scheme.
        has_own_names: Whether tensors keep the model's names, and not those of its checkpoints.
            Only then does transformers read float experts beside quantised layers.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, QuantizedWeight],
        *,
        may_pack: bool = True,
        smallest: bool = False,
    ) -> None:
        self._model, self._index = model, index_tensors(model)
        self.is_served = any(weight.mode.is_served for weight in weights.values())
        layers = (self._index[name].places[0].module for name in weights)
        is_for_vllm = not smallest and vllm.is_decoder(model) and any(map(vllm.has_layout, layers))
        wanted = [name for name in weights if not (is_for_vllm and vllm.is_read_as_float(name))]
        self.of = {
            name: _scheme(weights[name], self._index[name], may_pack=may_pack)
            for name in wanted
            if all(_has_layout(place.module, place.attribute) for place in self._index[name].places)
        }
        for names in self._fused():
            if not all(self.of[name].rounds_input for name in names if name in self.of):
                self.of |= {n: self.of[n].with_float_input() for n in names if n in self.of}
        self.stacks = [n for n, m in model.named_modules() if ExpertsAdapter(m).has_stacks()]
        self.experts: list[str] = []
        self.has_own_names = False
        self._add_experts(weights)
        self.unsupported = [name for name in wanted if name not in self.of]

    def _fused(self) -> list[list[str]]:
        sets: dict[str, list[str]] = {}
        for name, ref in self._index.items():
            if ref.tensor.ndim > 1:
                sets.setdefault(vllm.fused_name(name), []).append(name)
        return list(sets.values())

    def names_in(self, experts: str) -> list[str]:
        """Return the names of the two weights of a module of experts."""
        adapter = ExpertsAdapter(self._model.get_submodule(experts))
        return [join(experts, adapter.up), join(experts, DOWN)]

    def _add_experts(self, weights: Mapping[str, QuantizedWeight]) -> None:
        """Unless the model was made for vLLM, they must stay readable by transformers."""
        for name in self.stacks:
            own = [weights[each] for each in self.names_in(name) if each in weights]
            is_whole = len(own) == 2 and vllm.has_layout(self._model.get_submodule(name))
            if is_whole and (scheme := _scheme_of_experts(*own)):
                self.of |= dict.fromkeys(self.names_in(name), scheme)
                self.experts.append(name)
        if not self.is_served and self._obstacle_in_experts():
            for name in (each for experts in self.experts for each in self.names_in(experts)):
                del self.of[name]
            self.experts, self.has_own_names = [], has_converter(self._model)

    def _obstacle_in_experts(self) -> str | None:
        schemes = {self.of.get(self.names_in(name)[0]) for name in self.stacks}
        if not (self.of and schemes):
            return None
        if not has_converter(self._model):
            return "it reads this architecture's experts only as floats" if self.experts else None
        if len(schemes) > 1 or (scheme := schemes.pop()) is None:
            return "it needs all experts quantised, and in one scheme"
        if not (scheme.is_packed or scheme.is_float):
            return "it can't read int8 experts that round their inputs"
        return None

    def obstacle_for_transformers(self) -> str | None:
        return self._obstacle_in_experts() if self.is_served else None

    def obstacle_for_vllm(self) -> str | None:
        if not vllm.is_decoder(self._model):
            return "we prepare only causal language models for it"
        if self.has_own_names:
            return "its experts are laid out for transformers"
        for name, scheme in self.of.items():
            size = scheme.format.group_size
            if vllm.is_read_as_float(name) or not vllm.has_layout(
                self._index[name].places[0].module
            ):
                return f"it has no quantised kernel for {name!r}"
            if size is None and scheme.format.bits == 8:
                is_run = scheme.is_packed or scheme.is_float or scheme.rounds_input
            else:
                is_run = size in (None, *vllm.GROUP_SIZES) and scheme.is_packed
                is_run = is_run and not scheme.rounds_input
            if not is_run:
                return f"it has no kernel for the groups or the activations of {name!r}"
        for names in self._fused():
            if len(set(map(self.of.get, names))) > 1:
                return f"it needs one scheme for {listing(names)}"
        return None


def _scheme(weight: QuantizedWeight, ref: TensorRef, *, may_pack: bool) -> Scheme:
    if not isinstance(weight.format, SymmetricInteger | Fp8):
        raise ConfigError(f"the folder has no layout for the format {weight.format.name}; use save")
    # transformers can't load a table or a tied weight that is packed.
    is_table = ref.is_tied or isinstance(ref.places[0].module, nn.Embedding)
    rounds_input = weight.mode.activations is not None and weight.factors is None and not is_table
    is_symmetric = rounds_input and (weight.mode.shares_format or isinstance(weight.format, Fp8))
    return Scheme(weight.format, rounds_input, is_symmetric, may_pack and not is_table)


def _scheme_of_experts(up: QuantizedWeight, down: QuantizedWeight) -> Scheme | None:
    """Both need the same groups, and most kernels need some. Repeating scales gives them that."""
    kind = type(up.format)
    if kind is not type(down.format) or not isinstance(up.format, SymmetricInteger | Fp8):
        return None
    rounds_input = all(each.mode.is_served and each.mode.activations for each in (up, down))
    if rounds_input or kind is Fp8:
        is_by_row = up.group_size is None and down.group_size is None
        return Scheme(up.format, rounds_input, rounds_input, may_pack=True) if is_by_row else None
    size = math.gcd(*(each.group_size or each.inputs for each in (up, down)), max(vllm.GROUP_SIZES))
    return Scheme(kind(size), False, False, may_pack=True) if size in vllm.GROUP_SIZES else None


def _has_layout(module: nn.Module, attribute: str) -> bool:
    """The loader calls a layer with its first argument alone, which some subclasses can't bear."""
    is_unary = len(inspect.signature(module.forward).parameters) == 1
    return isinstance(module, nn.Linear | nn.Embedding) and is_unary and attribute == "weight"
