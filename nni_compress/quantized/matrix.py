"""A quantised matrix, with the reference computation of its product, and its backends."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nni_compress.execution.modes import is_recording
from nni_compress.layers.calls import LayerCall
from nni_compress.number_formats.base import Format
from nni_compress.quantized.activations import dynamically_rounded, rounded
from nni_compress.quantized.deferred import materialize
from nni_compress.quantized.derived import derived
from nni_compress.quantized.mode import Mode
from nni_compress.quantized.proxy import Run, WeightProxy

TENSORS = ("codes", "scales", "factors", "input_range", "output_range", "next_range")
_SMALL = 1 << 16  # a weight of up to this many elements also keeps its floats, if it needs them

# Takes an input like that of the call that it was prepared for, and returns the layer's output.
Function = Callable[[Tensor], Tensor]
# Returns a function that gives what `reference` does, but faster; or None if it can't.
Backend = Callable[["QuantizedMatrix", LayerCall, Run], Function | None]
BACKENDS: list[Backend] = []  # in the order in which they are tried; `kernels/` adds them


class QuantizedMatrix(WeightProxy):
    """Codes with a row for each output, and all that is needed to apply them.

    Attributes:
        codes, scales: The codes and the parameters, as the `format` packs them.
        factors: The smoothing: what each input of a linear layer is multiplied by.
        input_range: The scale and the zero point of static activations. A layer with dynamic ones
            may have it too, if an earlier release stored it, and doesn't use it.
        output_range: The same for the outputs. Unless the mode `rounds_output`, only files use it.
        next_range: That of the convolution to which it hands bytes, if it isn't `output_range`.
        like: An empty tensor that has the layer's dtype.
    """

    format: Format
    codes: Tensor
    scales: Tensor
    factors: Tensor | None
    input_range: Tensor | None
    output_range: Tensor | None
    next_range: Tensor | None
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
        return self.format.bits

    @property
    def group_size(self) -> int | None:
        return self.format.group_size

    @property
    def static_range(self) -> Tensor | None:
        return self.input_range if self.mode.activations == "static" else None

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for name in TENSORS if (t := getattr(self, name)) is not None)

    def unpacked(self) -> Tensor:
        """Return a code for each weight, as `[outputs, inputs]`."""
        return self.format.unpack(self.codes, self.inputs)

    def in_layout(self, matrix: Tensor) -> Tensor:
        """Rearrange a tensor that has a row for each output to the layer's own layout."""
        shape = self.outputs.first(torch.empty(self.shape, device="meta")).shape
        return self.outputs.restore(matrix.reshape(shape)).contiguous()

    def decoded(self) -> Tensor:
        """Return the rows in float32, without the smoothing."""
        return self._decode(self.codes, self.scales)

    def _decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        parameters = self.format.unpack_parameters(scales)
        return self.format.scaled(self.format.unpack_levels(codes, self.inputs), parameters)

    def smoothed(self, x: Tensor) -> Tensor:
        return x if self.factors is None else x * self.factors

    def dequantized(self) -> Tensor:
        return self.in_layout(self.smoothed(self.decoded())).to(self.dtype)

    def decoded_rows(self, indices: Tensor) -> Tensor:
        return self._decode(*(t.index_select(0, indices) for t in (self.codes, self.scales)))

    def rows(self, indices: Tensor) -> Tensor:
        rows = self.decoded_rows(indices.flatten())
        return self.smoothed(rows).view(*indices.shape, self.inputs).to(self.dtype)

    def part(self, index: int, count: int) -> QuantizedMatrix:
        part, size = self.blank(), self.codes.shape[0] // count
        part.shape, part.outputs = self.shape_of_part(count)
        part.codes = self.codes[index * size : (index + 1) * size]
        part.scales = self.scales[index * size : (index + 1) * size]
        for name in ("format", *TENSORS[2:], "like", "mode", "inputs"):
            setattr(part, name, getattr(self, name))
        return part

    def blank(self) -> QuantizedMatrix:
        """Return an empty object of the class that a part has."""
        return QuantizedMatrix()

    def product(self, call: LayerCall, run: Run) -> Tensor:
        return self.prepare(call, run)(call.input.tensor)

    def prepare(self, call: LayerCall, run: Run) -> Function:
        """Return the function of the first backend that takes the call, or else the reference."""
        for backend in BACKENDS:
            if (function := backend(self, call, run)) is not None:
                break
        else:
            function = self.reference(call, run)
        mode, output_range = self.mode, self.output_range
        if mode.channels_last and not mode.rounds_output:
            return function

        def finished(x: Tensor) -> Tensor:
            y = function(x)
            if mode.rounds_output and output_range is not None:
                y = rounded(y, output_range).to(y.dtype)
            return y if mode.channels_last else y.contiguous()

        return finished

    def rounded_input(self, x: Tensor, dims: int) -> Tensor:
        """Return what the weights are multiplied by. A token or an image has `dims` dimensions."""
        x, static = self.smoothed(x), self.static_range
        if self.mode.activations is None or not x.numel():
            return x
        if static is not None:
            return rounded(x, static)
        return dynamically_rounded(x, dims, self.format if self.mode.shares_format else None)

    def reference(self, call: LayerCall, run: Run, *, rounds_input: bool = True) -> Function:
        """Define the product, in torch's standard operators, on any device and with gradients.

        An export to another program overrides `rounded_input` and `as_argument` with its operators.
        """
        window, bias = call.input.window, call.bias
        dims = 1 if window is None else len(window.kernel) + 1

        def product(x: Tensor) -> Tensor:
            x = materialize(x)
            taken = self.rounded_input(x, dims) if rounds_input else self.smoothed(x)
            taken = taken if taken.dtype == x.dtype else taken.to(x.dtype)
            return run(taken, self.as_argument(x.dtype), bias)

        return product

    def as_argument(self, dtype: torch.dtype) -> Tensor:
        """Return the floats that the reference multiplies by."""

        def expand() -> Tensor:
            weight = self.in_layout(self.decoded()).to(dtype)
            is_image = weight.ndim == 4 and self.mode.channels_last and weight.is_cpu
            return weight.contiguous(memory_format=torch.channels_last) if is_image else weight

        is_kept = self.numel() <= _SMALL and self.codes.is_cpu
        if not is_kept or torch.compiler.is_compiling() or is_recording():
            return expand()
        return derived([self.codes, self.scales], (dtype, self.mode), expand)
