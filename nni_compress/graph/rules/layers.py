"""Rules for operations with weights: linear layers, convolutions, embeddings, BatchNorms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from nni_compress.execution.tensors import TensorRef
from nni_compress.execution.torch_private import NormBase
from nni_compress.graph.call import Call
from nni_compress.graph.groups import Role
from nni_compress.graph.identities import Labels, State, along
from nni_compress.graph.record import Extent, Reading
from nni_compress.graph.rules.registry import rule
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.layout import Axis


def describe_layer(
    call: Call, x: Tensor, dim: int, weight: TensorRef, axes: tuple[Axis, Axis], bias: Tensor | None
) -> Reading:
    """Describe a linear layer or convolution, which reads the channels of `x` and makes new ones.

    Args:
        dim: The channel dimension of both `x` and the output, as a negative index.
        axes: The weight's axes of input channels and of output channels.
    """
    reading = call.read(x, dim, weight, *axes)
    reading.bias = call.ref(bias)
    reading.can_fold = bias is None or reading.bias is not None
    call.record.produced_by[call.output] = reading
    call.label_output(along(call.new_channels(weight, axes[1], bias), dim, call.output.ndim))
    return reading


def weighted_sum(call: Call) -> None:
    """The rule for any function that a layer adapter can parse, such as `linear` or `conv2d`."""
    applied = parse_call(call.name, call.args, call.kwargs)
    if applied is None or (weight := call.ref(applied.weight)) is None:
        return
    x, dim, groups = applied.input.tensor, applied.input.channel_dim, applied.groups
    if applied.input_parts > 1 and (received := call.channels(x, dim)) is not None:
        call.ids.balances.append(received.reshape(applied.input_parts, -1))
    if 1 < groups == x.shape[dim]:
        _depthwise(call, weight, applied.outputs, applied.bias, groups)
        return

    reading = describe_layer(call, x, dim, weight, (applied.inputs, applied.outputs), applied.bias)
    if (window := applied.input.window) is not None:
        reading.is_padded = window.reads_padding
        if window.output_padding is not None:
            reading.spread = math.prod(map(int, window.stride))
    if groups > 1:
        # The number of groups stays, so each must lose as many inputs and outputs as the others.
        call.record.note_size(groups, None)
        made = call.own_ids(weight, applied.outputs, Role.PRODUCES)
        call.ids.balances += [ids.reshape(groups, -1) for ids in (reading.ids, made)]


@rule("bilinear")
def _bilinear(call: Call) -> None:
    if (weight := call.ref(call.arg(2, "weight"))) is not None:
        call.read(call.arg(0, "input1"), -1, weight, Axis(1))
        call.read(call.arg(1, "input2"), -1, weight, Axis(2))
        call.label_output(
            along(call.new_channels(weight, Axis(0), call.arg(3, "bias")), -1, call.output.ndim)
        )


def _depthwise(call: Call, weight: TensorRef, outputs: Axis, bias: Any, groups: int) -> None:
    """Describe a depthwise convolution, in which each input channel is cut with its own filters."""
    dim = 1 - weight.tensor.ndim
    received = call.channels(call.input, dim)
    made = call.new_channels(weight, outputs, bias).reshape(groups, -1)
    call.couple(made, None if received is None else received[:, None])
    call.record.note_size(groups, Extent(made))
    if received is not None:
        state = np.minimum(call.ids.state(made), call.ids.state(received)[:, None])
        made = call.ids.with_state(made, state)
    call.label_output(along(made.ravel(), dim, call.output.ndim))


@rule("embedding embedding_bag")
def _embedding(call: Call) -> None:
    weight = call.ref(call.arg(1, "weight"))
    if weight is not None and call.kwargs.get("max_norm") is None:
        call.label_output(along(call.new_channels(weight, Axis(1), None), -1, call.output.ndim))


def _scale_and_shift(call: Call, ids: Labels | None, scale: Any, shift: Any) -> None:
    """Attach a norm's weight and bias to its channels, and label the output.

    A channel whose scale is zero outputs only its shift, so it is marked as constant.
    """
    if ids is None:
        return
    for vector in (scale, shift):
        if vector is not None:
            call.attach(vector, ids)
    if (ref := call.ref(scale)) is not None:
        is_live = call.record.nonzero(ref, Axis(0))
        ids = call.ids.with_state(ids, np.where(is_live, call.ids.state(ids), State.CONSTANT))
    call.label_output(along(ids, 1, call.output.ndim))


@rule("batch_norm instance_norm")
def _batch_norm(call: Call) -> None:
    # `F.batch_norm` takes the running statistics first. `torch.batch_norm`, which has nine
    # arguments, takes the weight and bias first.
    names = ["running_mean", "running_var", "weight", "bias"]
    if len(call.args) == 9:
        names = names[2:] + names[:2]
    given = {name: call.arg(index, name) for index, name in enumerate(names, start=1)}
    ids = call.channels(call.input, 1)
    if ids is not None and isinstance(call.module, NormBase):  # it may have no tensor to tell it
        call.record.note_size(call.module.num_features, Extent(ids))
    for statistic in (given["running_mean"], given["running_var"]):
        if statistic is not None and ids is not None:
            call.attach(statistic, ids, Role.CARRIES)
    _scale_and_shift(call, ids, given["weight"], given["bias"])
    if call.name == "batch_norm" and (reading := call.record.produced_by.get(call.input)):
        reading.next_mean = call.ref(given["running_mean"])


@rule("group_norm")
def _group_norm(call: Call) -> None:
    """Let only whole normalisation groups be cut, since their channels share statistics."""
    ids, groups = call.channels(call.input, 1), call.arg(1, "num_groups")
    if ids is not None and groups == 1:
        call.ids.pin(ids, f"the GroupNorm {call.scope or 'in forward'!r} spans them")
    elif ids is not None:
        tied = call.ids.tie(ids.reshape(groups, -1), 1)
        call.record.note_size(groups, Extent(tied))
        ids = tied.repeat(len(ids) // groups)
        _scale_and_shift(call, ids, call.arg(2, "weight"), call.arg(3, "bias"))


@rule("prelu")
def _prelu(call: Call) -> None:
    slopes = call.arg(1, "weight")
    if slopes.numel() == 1:
        call.label_output(call.labels(call.input))
    elif (ids := call.channels(call.input, 1)) is not None:
        call.attach(slopes, ids, Role.CARRIES)
        call.label_output(along(ids, 1, call.output.ndim))
