"""Adapters for linear layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nni_compress.layers.adapter import LayerAdapter
from nni_compress.layers.calls import LayerCall, LayerInput, ModuleCall, by_name
from nni_compress.layers.layout import Axis, Kind, WeightLayout


class LinearAdapter(LayerAdapter):
    type_names = ("Linear",)
    function_names = ("linear",)
    kind = Kind.FILTERS
    is_matrix = True
    input_sizes = ("in_features", "in_channels")
    output_sizes = ("out_features", "out_channels")

    @staticmethod
    def parse_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall | None:
        given = by_name("input weight bias", args, kwargs)
        if given["weight"].ndim != 2:
            return None
        return LayerCall(LayerInput(given["input"]), given["weight"], given.get("bias"))


class Conv1DAdapter(LayerAdapter):
    """The `Conv1D` of transformers' GPT-2: a linear layer whose weight is stored transposed."""

    type_names = ("Conv1D",)
    function_names = ("addmm",)
    kind = Kind.FILTERS
    is_matrix = True
    input_sizes = ("nx",)
    output_sizes = ("nf",)

    def weights(self) -> list[WeightLayout]:
        bias = self.present("bias")
        return [WeightLayout("weight", self.kind, bias, outputs=Axis(1), inputs=Axis(0))]

    @staticmethod
    def parse_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall | None:
        given = by_name("input mat1 mat2", args, kwargs)
        if len(given) != 3 or given["input"].ndim != 1:  # it is scaled, or adds more than a bias
            return None
        x, weight, bias = LayerInput(given["mat1"]), given["mat2"], given["input"]
        return LayerCall(x, weight, bias, inputs=Axis(0), outputs=Axis(1))


class BilinearAdapter(LayerAdapter):
    type_names = ("Bilinear",)
    kind = Kind.FILTERS
    input_sizes = ("in1_features",)
    output_sizes = ("out_features",)

    def sizes(self) -> dict[str, int]:
        return super().sizes() | {"in2_features": self.module.weight.shape[-1]}

    def macs(self, call: ModuleCall) -> int:
        """Each output is `x1 @ W @ x2`: a product with a matrix, and then a dot product."""
        _, first, second = self.module.weight.shape
        return int(call.result.numel() * (first * second + second))
