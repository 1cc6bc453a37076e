"""The adapter for torchvision's deformable convolution."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.layers.calls import LayerCall, LayerInput, ModuleCall, Window, by_name
from nni_compress.layers.convolution import ConvolutionAdapter
from nni_compress.layers.layout import Axis


@dataclass(frozen=True)
class _ShiftedWindow(Window):
    """A kernel whose every tap is moved by an offset, and perhaps scaled by a mask."""

    offset: Tensor | None = None
    mask: Tensor | None = None

    @property
    def reads_padding(self) -> bool:
        return True  # an offset can lead anywhere

    def patches(self, x: Tensor) -> Tensor:
        """Sample the patches by convolving each channel with one kernel for each tap."""
        from torchvision.ops import deform_conv2d  # type: ignore[import-untyped]

        taps, channels = math.prod(self.kernel), x.shape[1]
        kernels = torch.eye(taps).to(x).view(taps, 1, *self.kernel).repeat(channels, 1, 1, 1)
        settings = self.stride, self.padding, self.dilation
        sampled: Tensor = deform_conv2d(x, self.offset, kernels, None, *settings, self.mask)
        return torch.unflatten(sampled.movedim(1, -1), -1, (channels, *self.kernel))


class DeformableConvolutionAdapter(ConvolutionAdapter):
    type_names = ("DeformConv2d",)
    function_names = ("deform_conv2d",)

    def macs(self, call: ModuleCall) -> int:
        """A subclass may compute its own offsets, in layers that are counted by themselves."""
        return int(call.result.numel() * self.module.weight[0].numel())

    def input_of(self, attribute: str, call: ModuleCall) -> LayerInput:
        conv, given = self.module, by_name("input offset mask", call.args, call.kwargs)
        settings = conv.kernel_size, conv.stride, conv.dilation, conv.padding
        window = _ShiftedWindow(*settings, offset=given["offset"], mask=given.get("mask"))
        return LayerInput(given["input"], window)

    @staticmethod
    def parse_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall | None:
        """Read the call of the operator, to which torchvision's function passes every argument."""
        x, weight, offset, mask, bias, *sizes, groups, offset_groups, has_mask = args
        stride, padding, dilation = sizes[:2], sizes[2:4], sizes[4:]
        window = _ShiftedWindow(
            weight.shape[2:], stride, dilation, padding, None, offset, mask if has_mask else None
        )
        if not isinstance(bias, nn.Parameter) and not bias.any():
            bias = None  # the function passes zeros in place of a missing bias
        received, inputs = LayerInput(x, window), Axis(1, groups)
        return LayerCall(received, weight, bias, inputs, groups=groups, input_parts=offset_groups)
