"""The adapter for the experts of a mixture, as transformers stores them since version 5.

One module holds the feed-forward networks of all its experts in two tensors: `gate_up_proj` (or
`up_proj`, without a gate) and `down_proj`. It is called with the tokens, the experts that the
router chose for each, and the router's weights. We treat each tensor as a grouped linear layer with
one group for each expert.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from nni_compress.execution.torch_private import parameter_slots
from nni_compress.layers.adapter import LayerAdapter
from nni_compress.layers.calls import LayerInput, ModuleCall
from nni_compress.layers.layout import Kind, StackedAxis, WeightLayout
from nni_compress.layers.pretrained import own_config, use_eager_experts

DOWN = "down_proj"
_WIDTHS = ("intermediate_dim", "intermediate_size", "expert_dim", "moe_intermediate_size")


class Routes(NamedTuple):
    """Where one call sent its tokens. The lists have an item for each expert.

    Attributes:
        real: The indices of the tokens that aren't padding, among which `rows` count.
        gates: The router's weights, as a column.
        inputs: Neurons are multiplied by the gate, as their effect on the output is.
    """

    real: Tensor | None
    rows: list[Tensor]
    gates: list[Tensor]
    inputs: list[Tensor]

    def side_by_side(self) -> LayerInput:
        return LayerInput(_side_by_side(self.inputs))


class ExpertsAdapter(LayerAdapter):
    """Each model has its own class of experts, so they are recognised by their attributes."""

    kind = Kind.FILTERS
    is_matrix = True
    hides_calls = True

    @property
    def up(self) -> str:
        """The name of the tensor that makes the experts' neurons."""
        return "gate_up_proj" if hasattr(self.module, "gate_up_proj") else "up_proj"

    def has_stacks(self) -> bool:
        """Tell whether the module holds experts, as floats or quantised."""
        # transformers gives the first attribute to all its experts.
        return hasattr(self.module, "is_transposed") and hasattr(self.module, DOWN)

    def fits(self) -> bool:
        if not self.has_stacks():
            return False
        tensors = [parameter_slots(self.module).get(name) for name in (self.up, DOWN)]
        return all(tensor is not None and tensor.ndim == 3 for tensor in tensors)

    def weights(self) -> list[WeightLayout]:
        dims = (2, 1) if self.module.is_transposed else (1, 2)
        outputs, inputs = (StackedAxis(dim, len(self.module.down_proj)) for dim in dims)
        return [WeightLayout(name, self.kind, None, outputs, inputs) for name in (self.up, DOWN)]

    def bias(self, attribute: str) -> Tensor | None:
        """Return the bias of one of the two tensors, as `[experts, outputs]`, if it has one."""
        return parameter_slots(self.module).get(f"{attribute}_bias")

    def sizes(self) -> dict[str, int]:
        _, hidden, width = self._matrices(DOWN).shape
        return dict.fromkeys(_WIDTHS, width) | dict.fromkeys(("hidden_dim", "hidden_size"), hidden)

    def expose_products(self, model: nn.Module) -> None:
        """Use transformers' loop over the experts, instead of one grouped product."""
        own_config(self.module)
        use_eager_experts(self.module.config)

    def macs(self, call: ModuleCall) -> int:
        one_expert = sum(self._matrices(name)[0].numel() for name in (self.up, DOWN))
        return _arguments(call)[1].numel() * one_expert

    def input_of(self, attribute: str, call: ModuleCall) -> LayerInput:
        return self.routes(attribute, call).side_by_side()

    def output_of(self, attribute: str, call: ModuleCall) -> Tensor:
        return _side_by_side(self._outputs(attribute, self.routes(attribute, call).inputs))

    def traceable_forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Compute what the module does, but visit every expert, so that no branch needs values."""
        tokens, chosen, weights = _arguments(ModuleCall(args, kwargs, None))
        total = torch.zeros_like(tokens)
        for index in range(len(self.module.down_proj)):
            is_chosen = chosen == index
            rows = is_chosen.any(1).nonzero()[:, 0]
            neurons = self._activate(self._product(self.up, index, tokens.index_select(0, rows)))
            shares = (weights * is_chosen).sum(1, keepdim=True).index_select(0, rows)
            total = total.index_add(0, rows, self._product(DOWN, index, neurons) * shares)
        return total.view_as((*args, *kwargs.values())[0])

    def _product(self, attribute: str, index: int, x: Tensor) -> Tensor:
        weight, bias = getattr(self.module, attribute)[index], self.bias(attribute)
        y = x @ weight if self.module.is_transposed else F.linear(x, weight)
        return y if bias is None else y + bias[index]

    def _activate(self, outputs: Tensor) -> Tensor:
        """A class overrides `_apply_gate` to say how it combines the two halves."""
        name = "act_fn" if self.up == "up_proj" else "_apply_gate"
        return getattr(self.module, name)(outputs)  # type: ignore[no-any-return]

    def _matrices(self, attribute: str) -> Tensor:
        """Return one of the two tensors as `[experts, outputs, inputs]`."""
        tensor: Tensor = getattr(self.module, attribute)
        return tensor.mT if self.module.is_transposed else tensor

    def routes(self, attribute: str, call: ModuleCall) -> Routes:
        """Return what each expert's matrix is applied to."""
        tokens, chosen, weights = _arguments(call)
        if (real := call.real_tokens(tokens.shape[:1])) is not None:
            tokens, chosen, weights = tokens[real], chosen[real], weights[real]
        places = [torch.where(chosen == index) for index in range(len(self._matrices(DOWN)))]
        inputs = [tokens[rows] for rows, _ in places]
        gates = [weights[place][:, None].to(tokens) for place in places]
        if attribute == DOWN:
            neurons = map(self._activate, self._outputs(self.up, inputs))
            inputs = [x * gate for x, gate in zip(neurons, gates, strict=True)]
        return Routes(real, [rows for rows, _ in places], gates, inputs)

    def _outputs(self, attribute: str, inputs: list[Tensor]) -> list[Tensor]:
        matrices, bias = self._matrices(attribute), self.bias(attribute)
        return [
            F.linear(x, matrices[index], None if bias is None else bias[index])
            for index, x in enumerate(inputs)
        ]


def is_output_of_experts(module: nn.Module, attribute: str) -> bool:
    return attribute == DOWN and ExpertsAdapter(module).fits()


def _arguments(call: ModuleCall) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens, the chosen experts and the router's weights, with a row for each token."""
    given = [*call.args, *call.kwargs.values()]
    tokens, chosen, weights = (tensor.flatten(0, -2) for tensor in given[:3])
    return tokens, chosen, weights


def _side_by_side(rows: list[Tensor]) -> Tensor:
    """Join the experts' rows as `[samples, experts * width]`, filling up with zeros."""
    return pad_sequence(rows).flatten(1)
