"""Adapters for convolutions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional as F

from nni_compress.execution.torch_private import explicit_padding
from nni_compress.layers.adapter import LayerAdapter
from nni_compress.layers.calls import LayerCall, LayerInput, ModuleCall, Window, by_name
from nni_compress.layers.layout import Axis, Kind, WeightLayout


class ConvolutionAdapter(LayerAdapter):
    type_names: ClassVar[Sequence[str]] = ("Conv1d", "Conv2d", "Conv3d")
    function_names: ClassVar[Sequence[str]] = ("conv1d", "conv2d", "conv3d")
    kind = Kind.FILTERS
    is_matrix = True
    input_sizes = ("in_channels",)
    output_sizes = ("out_channels",)

    def weights(self) -> list[WeightLayout]:
        inputs = Axis(1, getattr(self.module, "groups", 1))
        return [WeightLayout("weight", self.kind, self.present("bias"), inputs=inputs)]

    def channels_last(self, activation: Tensor) -> Tensor:
        return activation.movedim(-len(self.module.kernel_size) - 1, -1)

    def input_of(self, attribute: str, call: ModuleCall) -> LayerInput:
        conv, x, padding = self.module, call.first_argument, self.module.padding
        if conv.padding_mode != "zeros":
            x, padding = F.pad(x, explicit_padding(conv), conv.padding_mode), "valid"
        extra = conv.output_padding if conv.transposed else None
        return LayerInput(x, Window(conv.kernel_size, conv.stride, conv.dilation, padding, extra))

    @staticmethod
    def parse_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall | None:
        given = by_name("input weight bias stride padding dilation groups", args, kwargs)
        x, groups = LayerInput(given["input"], window_of(given)), given.get("groups", 1)
        inputs = Axis(1, int(groups))
        return LayerCall(x, given["weight"], given.get("bias"), inputs, groups=groups)


class TransposedConvolutionAdapter(ConvolutionAdapter):
    """Its weight is stored with the inputs first."""

    type_names = ("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d")
    function_names = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")

    def weights(self) -> list[WeightLayout]:
        outputs = Axis(1, getattr(self.module, "groups", 1))
        return [WeightLayout("weight", self.kind, self.present("bias"), outputs, inputs=Axis(0))]

    @staticmethod
    def parse_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall | None:
        names = "input weight bias stride padding output_padding groups dilation"
        given: dict[str, Any] = {"output_padding": 0} | by_name(names, args, kwargs)
        x, groups = LayerInput(given["input"], window_of(given)), given.get("groups", 1)
        outputs = Axis(1, int(groups))
        return LayerCall(x, given["weight"], given.get("bias"), Axis(0), outputs, groups)


def window_of(arguments: Mapping[str, Any]) -> Window:
    """Return the window of a convolution, from the arguments of its function by name."""
    kernel = arguments["weight"].shape[2:]

    def per_dimension(name: str, default: int | None) -> Any:
        value = arguments.get(name, default)
        if value is None or isinstance(value, str):
            return value
        listed = [value] if isinstance(value, int) else list(value)
        return listed * (len(kernel) // len(listed))

    stride, dilation = per_dimension("stride", 1), per_dimension("dilation", 1)
    padding, output_padding = per_dimension("padding", 0), per_dimension("output_padding", None)
    return Window(kernel, stride, dilation, padding, output_padding)
