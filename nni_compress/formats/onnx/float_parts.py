"""Rewriting the float operations of a transformer that onnxruntime is slow at on a CPU.

Once the products take integers, these two are about a seventh of the time.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nni_compress.formats.onnx.tidying import constant, made_by


def tidy_transformer(graph: Any) -> None:
    """Change an `onnx_ir.Graph` in place. Nodes that become unused stay in it."""
    for node in graph:
        if node.op_type == "IsNaN":
            _drop_guard(node)
        elif node.op_type == "LayerNormalization" and (addition := made_by(node.inputs[0], "Add")):
            # With an `Add` it would be fused into one operation that takes three times as long.
            addition.op_type = "Sum"


def _drop_guard(check: Any) -> None:
    """Attention zeroes the NaN of rows that are wholly masked. A finite mask gives none."""
    weights = check.inputs[0]
    softmax = made_by(weights, "Softmax")
    scores = softmax and made_by(softmax.inputs[0], "Add")
    mask = scores and made_by(scores.inputs[1], "Where")
    if mask and all(np.isfinite(constant(each)).all() for each in mask.inputs[1:]):
        for guard in check.outputs[0].consumers():
            is_guard = guard.op_type == "Where" and guard.inputs[2] is weights
            if is_guard and not guard.outputs[0].is_graph_output():
                guard.outputs[0].replace_all_uses_with(weights)
