"""A matrix of integers, and the choice of how to compute with it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from nni_compress.execution.modes import is_tracing
from nni_compress.kernels.integer import operators, packing
from nni_compress.kernels.integer.activations import own_ranges, rounded
from nni_compress.kernels.integer.deferred import Deferred, kept_input, settled
from nni_compress.kernels.integer.proxy import Run, WeightProxy
from nni_compress.kernels.native import is_differentiated
from nni_compress.kernels.sparse import operators as sparse
from nni_compress.layers.calls import LayerCall, Window

TENSORS = ("codes", "scales", "factors", "input_range", "output_range")
_SMALL = 1 << 16  # a weight of up to this many elements also keeps its floats, if it needs them


@dataclass(frozen=True)
class Mode:
    """How a quantised layer treats its activations. These fields are stored in files and pickles.

    Attributes:
        activations: "static" or "dynamic" if the input is rounded to bytes, and otherwise None.
        is_slower: Whether that was measured to be slower than float. Then torch leaves the input
            as it is, and only an ONNX file rounds it.
        rounds_output: Whether the output is rounded to `output_range` too.
        hands_on_bytes: Whether the output is `Deferred`, in `output_range`.
        channels_last: Whether a convolution may return that memory format, which is faster.
        is_sparse: Whether the product skips the blocks of 1x4 weights that are zero.
    """

    activations: str | None = None
    is_slower: bool = False
    rounds_output: bool = False
    hands_on_bytes: bool = False
    channels_last: bool = True
    is_sparse: bool = False

    @property
    def in_torch(self) -> str | None:
        """How the input is rounded when the layer runs in torch."""
        return None if self.is_slower else self.activations


class IntegerMatrix(WeightProxy):
    """Integers with a row for each output, and all that is needed to apply them.

    Attributes:
        codes: The integers, as `packing` describes.
        scales: `[outputs, groups]`. A weight is its integer times the scale of its group.
        factors: What each input of a linear layer is multiplied by, so that none is an outlier.
        input_range: The step and the zero point of static activations. A layer with dynamic ones
            may have it too, if an earlier release stored it, and doesn't use it.
        output_range: The same for the outputs.
        like: An empty tensor that has the layer's dtype.
    """

    codes: Tensor
    scales: Tensor
    factors: Tensor | None
    input_range: Tensor | None
    output_range: Tensor | None
    like: Tensor
    mode: Mode
    inputs: int

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def bits(self) -> int:
        return 8 if self.codes.dtype == torch.int8 else 4

    @property
    def group_size(self) -> int | None:
        return None if self.scales.shape[1] == 1 else self.inputs // self.scales.shape[1]

    @property
    def range_of_bytes(self) -> Tensor | None:
        """The range in which the kernel takes an input that the layer before has rounded."""
        is_taken = self.mode.in_torch == "static" and not self.mode.is_sparse
        return self.input_range if is_taken else None

    def in_layout(self, matrix: Tensor) -> Tensor:
        """Rearrange a tensor that has a row for each output to the layer's own layout."""
        shape = self.outputs.first(torch.empty(self.shape, device="meta")).shape
        return self.outputs.restore(matrix.reshape(shape)).contiguous()

    def dequantized(self) -> Tensor:
        matrix = packing.to_floats(self.codes, self.scales, self.inputs)
        return self.in_layout(matrix if self.factors is None else matrix * self.factors).to(
            self.dtype
        )

    def rows(self, indices: Tensor) -> Tensor:
        codes, scales = (torch.embedding(each, indices) for each in (self.codes, self.scales))
        rows = packing.to_floats(codes, scales, self.inputs)
        return (rows if self.factors is None else rows * self.factors).to(self.dtype)

    def part(self, index: int, count: int) -> IntegerMatrix:
        part, size = self.blank(), self.codes.shape[0] // count
        part.shape, part.outputs = self.shape_of_part(count)
        part.codes = self.codes[index * size : (index + 1) * size]
        part.scales = self.scales[index * size : (index + 1) * size]
        part.factors, part.like, part.inputs = self.factors, self.like, self.inputs
        part.input_range, part.output_range = self.input_range, self.output_range
        part.mode = self.mode
        return part

    def blank(self) -> IntegerMatrix:
        """Return an empty object of the class that a part has."""
        return IntegerMatrix()

    def product(self, call: LayerCall, run: Run) -> Tensor:
        x, window, bias = call.input.tensor, call.input.window, call.bias
        if not self.may_use_kernel(call):
            y = self._in_float(settled(x), window, bias, run)
        elif self.mode.in_torch is not None and has_integer_kernel(call, self.group_size):
            y = self._linear(x, bias) if window is None else self._convolve(x, window, bias)
        elif window is None and not (self.group_size or self.inputs) % operators.GROUP_MULTIPLE:
            is_compiling = torch.compiler.is_compiling()
            multiply = operators.expanded_operator if is_compiling else operators.expanded_product
            y = multiply(self._rounded_input(x, 1), self.codes, self.scales, bias).to(x.dtype)
        else:
            y = self._in_float(settled(x), window, bias, run)
        if self.mode.rounds_output and self.output_range is not None:
            y = rounded(y, self.output_range).to(y.dtype)
        return y if self.mode.channels_last else y.contiguous()

    def may_use_kernel(self, call: LayerCall) -> bool:
        x, window = call.input.tensor, call.input.window
        if isinstance(x, Deferred):
            x = settled(x) if x.rounded is None else x.rounded
        elif not x.is_floating_point() or x.dtype == torch.float64 or x.is_nested:
            return False
        # For an input of the wrong shape, the float path gives torch's own error.
        dims, channels = (1, self.inputs) if window is None else (self.ndim - 1, self.shape[1])
        return (
            (sparse if self.mode.is_sparse else operators).INSTRUCTIONS is not None
            and not is_tracing()
            and x.is_cpu
            and self.codes.is_cpu
            and not is_differentiated(x, call.bias)
            and (x.ndim > 0 if window is None else x.ndim == self.ndim)
            and x.shape[-dims] == channels
            and (window is None or window.fits(x.shape[2:]))
        )

    def _integer_product(
        self, x: Tensor, window: list[int], bias: Tensor | None, output_range: Tensor | None = None
    ) -> Tensor:
        is_compiling = torch.compiler.is_compiling()
        multiply = operators.integer_operator if is_compiling else operators.integer_product
        input_range = self.input_range if self.mode.in_torch == "static" else None
        others = self.scales, bias, self.factors, input_range, self.mode.is_sparse
        return multiply(x, self.codes, window, output_range, *others)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype == torch.float32:
            return self._integer_product(x, [], bias)
        return self._integer_product(x.float(), [], bias).to(x.dtype)

    def _convolve(self, x: Tensor, window: Window, bias: Tensor | None) -> Tensor:
        if len(window.kernel) == 1:
            y = self._integer_product(x.float().mT[:, None], pairs_of(window), bias)
            return y[:, 0].mT.to(x.dtype)
        if isinstance(x, Deferred):
            given = x.bytes_in(self.range_of_bytes)
            x = settled(x) if given is None else given
        dtype = torch.float32 if x.dtype == torch.uint8 else x.dtype
        pixels, pairs = (x if x.dtype != dtype else x.float()).permute(0, 2, 3, 1), pairs_of(window)

        def convolve(output_range: Tensor | None = None) -> Tensor:
            return self._integer_product(pixels, pairs, bias, output_range).permute(0, 3, 1, 2)

        if not self.mode.hands_on_bytes or dtype != torch.float32 or torch.compiler.is_compiling():
            return convolve().to(dtype)
        assert self.output_range is not None
        pixels = kept_input(pixels)
        y = convolve(self.output_range)
        step = self.output_range.tolist()[0]
        return Deferred.of(y, step, convolve) if y.dtype == torch.uint8 else y

    def _rounded_input(self, x: Tensor, dims: int) -> Tensor:
        """Return what the integers are multiplied by. A token or an image has `dims` dimensions."""
        x = x if self.factors is None else x * self.factors
        if self.mode.in_torch is None or not x.numel():
            return x
        is_static = self.mode.in_torch == "static" and self.input_range is not None
        return rounded(x, self.input_range if is_static else own_ranges(x, dims))  # type: ignore[arg-type]

    def _in_float(self, x: Tensor, window: Window | None, bias: Tensor | None, run: Run) -> Tensor:
        """Compute what the kernel would, on any device, and with gradients."""

        def expand() -> Tensor:
            floats = packing.to_floats(self.codes, self.scales, self.inputs)
            weight = self.in_layout(floats).to(x.dtype)
            is_image = weight.ndim == 4 and self.mode.channels_last and weight.is_cpu
            return weight.contiguous(memory_format=torch.channels_last) if is_image else weight

        if (
            self.numel() > _SMALL
            or torch.compiler.is_compiling()
            or is_tracing()
            or not self.codes.is_cpu
        ):
            weight = expand()
        else:
            weight = packing.derived([self.codes, self.scales], (x.dtype, self.mode), expand)
        dims = 1 if window is None else len(window.kernel) + 1
        return run(self._rounded_input(x, dims).to(x.dtype), weight, bias)


def has_integer_kernel(call: LayerCall, group_size: int | None) -> bool:
    """Tell whether the kernel has this kind of layer: linear, or a plain 1-D or 2-D convolution."""
    window = call.input.window
    if group_size is not None or call.weight.numel() > operators.MAX_INPUTS * call.outputs.size(
        call.weight.shape
    ):
        return False
    return window is None or (
        len(window.kernel) <= 2 and call.groups == 1 and window.output_padding is None
    )


def pairs_of(window: Window) -> list[int]:
    """Return a window as `integer_product` takes it. A 1-D input is an image of one line."""
    before, after = zip(*window.sides, strict=True)
    ones, zeros = ([], []) if len(before) == 2 else ([1], [0])
    sizes = [*ones, *window.kernel, *ones, *window.stride, *ones, *window.dilation]
    return [*sizes, *zeros, *before, *zeros, *after]
