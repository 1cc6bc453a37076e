"""Rewriting an exported graph so that onnxruntime keeps its activations as bytes.

onnxruntime runs an operation on integers only if each input comes from a `DequantizeLinear` and its
output goes to a `QuantizeLinear`. Our layers round only their own inputs and outputs, so the
operations between them get their rounding here.
"""

from __future__ import annotations

from typing import Any

import numpy as np

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_TAKE_BYTES = {"Add", "MaxPool", "Concat"}


def tidy_integers(model: Any) -> None:
    """Change an `onnx_ir.Model` in place."""
    import onnx_ir as ir

    graph = model.graph
    for node in [each for each in graph if each.op_type == _Q]:
        _share_rounding(graph, node)
    for node in [each for each in graph if each.op_type == _Q]:
        _round_at_source(graph, node)
    for node in graph:
        weight = node.inputs[0] if "block_size" in node.attributes else None
        if node.op_type == _DQ and weight is not None and weight.const_value is not None:
            nibbles = weight.const_value.numpy().astype(ir.DataType.INT4.numpy())
            weight.const_value = ir.Tensor(nibbles, dtype=ir.DataType.INT4, name=weight.name)
            weight.dtype = ir.DataType.INT4
    ir.passes.common.RemoveUnusedNodesPass()(model)
    graph.sort()


def constant(value: Any) -> Any:
    """Return a value as an array, or NaN if it isn't a constant."""
    import onnx_ir as ir

    tensor = ir.convenience.get_const_tensor(value)
    return np.nan if tensor is None else tensor.numpy()


def _range(node: Any) -> list[float]:
    return [float(constant(value)) for value in node.inputs[1:]]


def _dequantizer(quantizer: Any) -> Any:
    readers = quantizer.outputs[0].consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type == _DQ else None


def _share_rounding(graph: Any, quantizer: Any) -> None:
    """Let a tensor's other readers, such as a residual addition, take its rounded form too."""
    if quantizer.graph is None or (dequantizer := _dequantizer(quantizer)) is None:
        return
    for reader, index in list(quantizer.inputs[0].uses()):
        if reader.op_type in _TAKE_BYTES and reader.graph is graph:
            reader.replace_input_with(index, dequantizer.outputs[0])
        elif (
            reader is not quantizer and reader.op_type == _Q and _range(reader) == _range(quantizer)
        ):
            twin = _dequantizer(reader)
            if twin and not twin.outputs[0].is_graph_output():
                twin.outputs[0].replace_all_uses_with(dequantizer.outputs[0])
                graph.remove([twin, reader], safe=True)


def _round_at_source(graph: Any, quantizer: Any) -> None:
    """Make a convolution round its output straight to the range that its next reader wants.

    That passes through a max pool, and through a ReLU, which a range that starts at zero includes.
    """
    import onnx_ir as ir

    def is_private(value: Any) -> bool:
        return len(value.uses()) == 1 and not value.is_graph_output()

    passable = {"MaxPool", "Relu"} if _range(quantizer)[1] == 0 else {"MaxPool"}
    value, between = quantizer.inputs[0], []
    while (source := value.producer()) and is_private(value) and source.op_type in passable:
        between.append(source)
        value = source.inputs[0]
    if source is None or not is_private(value) or source.op_type not in (_DQ, "Conv"):
        return
    if source.op_type == _DQ:
        earlier = source.inputs[0].producer()
        convolution = earlier and earlier.op_type == _Q and earlier.inputs[0].producer()
        if not (convolution and convolution.op_type == "Conv" and is_private(source.inputs[0])):
            return
        value = earlier.inputs[0]
    for pool in reversed([node for node in between if node.op_type == "MaxPool"]):
        pair = [ir.node(_Q, [value, *quantizer.inputs[1:]])]
        pair.append(ir.node(_DQ, [pair[0].outputs[0], *quantizer.inputs[1:]]))
        for node in pair:
            node.outputs[0].name = f"{pool.outputs[0].name}_{node.op_type}"
        graph.insert_before(pool, pair)
        pool.replace_input_with(0, pair[1].outputs[0])
        value = pool.outputs[0]
    quantizer.replace_input_with(0, value)
