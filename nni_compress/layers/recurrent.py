"""Adapters for recurrent layers. Each weight stacks the filters of all its gates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from torch import nn

from nni_compress.execution.torch_private import recurrent_tensor_names, refresh_recurrent_weights
from nni_compress.layers.adapter import LayerAdapter
from nni_compress.layers.layout import Kind, WeightLayout


class RecurrentCellAdapter(LayerAdapter):
    type_names: ClassVar[Sequence[str]] = ("LSTMCell", "GRUCell", "RNNCell", "RNNCellBase")
    kind = Kind.RECURRENT

    def fits(self) -> bool:
        return isinstance(self.module, nn.RNNCellBase)

    def tensor_names(self) -> list[str]:
        return ["weight_ih", "weight_hh"]

    def weights(self) -> list[WeightLayout]:
        return [
            WeightLayout(name, self.kind, self.present(name.replace("weight", "bias")))
            for name in self.tensor_names()
            if name.startswith("weight")
        ]

    def sizes(self) -> dict[str, int]:
        from_input, from_state = (getattr(self.module, w.attribute) for w in self.weights()[:2])
        if getattr(self.module, "proj_size", 0):  # then the state is as wide as the projection
            return {"input_size": from_input.shape[1]}
        return {"input_size": from_input.shape[1], "hidden_size": from_state.shape[1]}


class RecurrentAdapter(RecurrentCellAdapter):
    """A stack of cells that runs over a whole sequence, perhaps in both directions."""

    type_names = ("LSTM", "GRU", "RNN", "RNNBase")

    def fits(self) -> bool:
        return isinstance(self.module, nn.RNNBase)

    def tensor_names(self) -> list[str]:
        return recurrent_tensor_names(self.module)

    def after_edit(self, model: nn.Module, *, is_resized: bool) -> None:
        refresh_recurrent_weights(self.module)
