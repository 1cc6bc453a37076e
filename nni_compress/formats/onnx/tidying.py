"""Rewriting an exported graph into the forms that onnxruntime is fastest at."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nni_compress.quantized.activations import MIDDLE

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_MIDDLE = np.array(MIDDLE, np.uint8)


def tidy_integers(model: Any, *, is_symmetric: bool) -> None:
    """Change an `onnx_ir.Model` in place."""
    import onnx_ir as ir

    ir.passes.common.RemoveUnusedNodesPass()(model)
    rewrites: dict[str, Callable[[_Editor, Any], None]] = {
        _DQ: _store_weight,
        "MatMul": partial(_round_tokens, {}, np.array(0, "i1") if is_symmetric else _MIDDLE),
        "ReduceMean": _pool,
        "HardSwish": _hard_swish_on_bytes,
    }
    for node in list(model.graph.all_nodes()):
        if rewrite := rewrites.get(node.op_type):
            rewrite(_Editor(node), node)
    ir.passes.common.RemoveUnusedNodesPass()(model)
    model.graph.sort()


def constant(value: Any) -> Any:
    """Return a value as an array, or NaN if it isn't a constant."""
    import onnx_ir as ir

    tensor = ir.convenience.get_const_tensor(value)
    return np.nan if tensor is None else tensor.numpy()


def made_by(value: Any, operation: str) -> Any:
    node = value.producer()
    return node if node is not None and node.op_type == operation else None


def _only_reader(node: Any, operation: str) -> Any:
    readers = node.outputs[0].consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type == operation else None


class _Editor:
    """Adds nodes before one that is being rewritten. Arrays among their inputs become constants."""

    def __init__(self, node: Any) -> None:
        self._node, self._count = node, 0

    def add(self, operation: str, *inputs: Any, **attributes: Any) -> Any:
        import onnx_ir as ir

        new = ir.node(operation, list(map(self._value, inputs)), attributes)
        self._count += 1
        new.outputs[0].name = f"{self._node.outputs[0].name}/{self._count}"
        self._node.graph.insert_before(self._node, new)
        return new.outputs[0]

    def replace(self, operation: str, *inputs: Any) -> None:
        """Make the node another one, with the same output."""
        self._node.op_type = operation
        self._node.attributes.clear()
        self._node.resize_inputs(len(inputs))
        for index, each in enumerate(inputs):
            self._node.replace_input_with(index, self._value(each))

    def _value(self, given: Any) -> Any:
        import onnx_ir as ir

        return (
            given if isinstance(given, ir.Value) else self.add("Constant", value=ir.tensor(given))
        )


def _store_weight(edit: _Editor, node: Any) -> None:
    """Pack four-bit blocks, and let a weight that is applied in float be expanded only once.

    onnxruntime computes a `Cast` of a constant when it loads the file, but never a dequantise.
    """
    import onnx_ir as ir

    codes, scales = node.inputs[:2]
    if len(node.inputs) > 2 or codes.dtype == ir.DataType.INT32:
        return
    if "block_size" not in node.attributes:
        if node.attributes.get_int("axis") == 0:  # or it is a `MatMul`'s, which takes bytes
            column = edit.add("Unsqueeze", scales, np.array([1]))
            edit.replace("Mul", edit.add("Cast", codes, to=ir.DataType.FLOAT), column)
    elif -8 <= (values := constant(codes)).min() <= values.max() <= 7:
        nibbles = values.astype(ir.DataType.INT4.numpy())
        codes.const_value = ir.Tensor(nibbles, dtype=ir.DataType.INT4, name=codes.name)
        codes.dtype = ir.DataType.INT4


def _round_tokens(done: dict[Any, Any], zero_point: Any, edit: _Editor, node: Any) -> None:
    """Give a dynamic layer bytes. ONNX has one range for all tokens, so each is scaled first.

    Args:
        done: The rounded form and the peaks of each input that another layer has read.
    """
    x, weight = node.inputs
    source = made_by(weight, _DQ)
    if source is None or source.attributes.get_int("axis") != 1 or made_by(x, _DQ):
        return
    if x not in done:
        high, low = (edit.add(each, x, np.array([-1])) for each in ("ReduceMax", "ReduceMin"))
        peak = edit.add("Max", high, edit.add("Neg", low), np.array(1e-30, np.float32))
        unit = np.array(1 / 127, np.float32), zero_point
        done[x] = edit.add(_DQ, edit.add(_Q, edit.add("Div", x, peak), *unit), *unit), peak
    edit.replace("Mul", edit.add("MatMul", done[x][0], weight), done[x][1])


def _pool(edit: _Editor, node: Any) -> None:
    """A mean over the pixels has a kernel for bytes, and for blocked channels, only as a pool."""
    x, given = node.inputs[0], node.attributes
    axes = constant(node.inputs[1]) if len(node.inputs) > 1 else given.get_ints("axes", ())
    is_image = x.shape is not None and len(x.shape) == 4
    if is_image and sorted(np.ravel(axes) % 4) == [2, 3] and given.get_int("keepdims", 1):
        edit.replace("GlobalAveragePool", x)


def _hard_swish_on_bytes(edit: _Editor, node: Any) -> None:
    """If 3 is a whole number of steps, the hard sigmoid is just the bytes, clipped."""
    source = made_by(node.inputs[0], _DQ)
    if source is None or not _only_reader(node, _Q):
        return
    integers, (scale, zero_point) = source.inputs[0], map(constant, source.inputs[1:])
    steps, ends = round(3 / float(scale)), np.iinfo(zero_point.dtype)
    if abs(steps * scale - 3) > 1e-4 or int(zero_point) - steps < ends.min:
        return
    limits = (min(int(zero_point) + each, ends.max) for each in (-steps, steps))
    low, high = (np.array(each, zero_point.dtype) for each in limits)
    clipped = edit.add("Clip", integers, low, high)
    gate = edit.add(_DQ, clipped, np.array(1 / (2 * steps), np.float32), low)
    edit.replace("Mul", node.inputs[0], gate)
