"""Rules for a mixture of experts, which can lose whole experts, or neurons from each."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from nni_compress.execution.batches import tensors_in
from nni_compress.graph.call import Call
from nni_compress.graph.groups import EXPERTS, Role
from nni_compress.graph.identities import Labels, State, along
from nni_compress.graph.record import Extent, Size
from nni_compress.graph.rules.registry import adapter_rule
from nni_compress.layers.experts import DOWN, ExpertsAdapter
from nni_compress.layers.layout import Axis, StackedAxis
from nni_compress.layers.pretrained import COUNTS_EXPERTS
from nni_compress.layers.routers import Mixture, RulingOut, is_skipping


@adapter_rule(ExpertsAdapter)
def _experts(call: Call) -> None:
    """All experts read and write the same channels, and each has neurons of its own."""
    adapter = ExpertsAdapter(call.module)
    up, down = adapter.weights()
    count, up_ref = up.outputs.groups, call.parameter(getattr(call.module, up.attribute))
    down_ref = call.parameter(adapter.module.down_proj)
    whole = call.own_ids(down_ref, Axis(0), Role.PRODUCES)
    call.ids.named.append((whole, EXPERTS))
    call.record.routed.setdefault(call.scope, whole)
    made = call.own_ids(up_ref, up.outputs, Role.PRODUCES)
    outputs = call.own_ids(down_ref, down.outputs, Role.PRODUCES)
    call.ids.merge(whole, call.own_ids(up_ref, Axis(0), Role.FOLLOWS))
    for attribute, ids in ((up.attribute, made), (DOWN, outputs)):
        if (bias := call.ref(adapter.bias(attribute))) is not None:
            call.ids.merge(ids, call.own_ids(bias, StackedAxis(1, count), Role.FOLLOWS))
            call.ids.merge(whole, call.own_ids(bias, Axis(0), Role.FOLLOWS))
    _note_counts(call, whole)

    received = call.varying(call.channels(call.input, -1))
    tiled = None if received is None else np.tile(received, count)
    call.read_ids(tiled, up_ref, up.inputs, up.outputs)
    # A neuron's gate is a whole half of the matrix away from it, or else right next to it.
    width = down.inputs.size(down_ref.tensor.shape) // count
    if getattr(call.module, "is_concatenated", True):
        neurons = call.ids.tie(made.reshape(count, -1, width), 1).reshape(count, width)
    else:
        neurons = call.ids.tie(made.reshape(count, width, -1), 2).reshape(count, width)
    call.read_ids(neurons.ravel(), down_ref, down.inputs, down.outputs)
    call.ids.balances.append(neurons)
    summed = call.ids.tie(outputs.reshape(count, -1), 0).ravel()
    # Torch's grouped product needs rows that are a multiple of 16 bytes, even in half precision.
    call.ids.multiples += [(neurons, math.gcd(width, 8)), (summed, math.gcd(len(summed), 8))]
    call.label_output(along(summed, -1, call.output.ndim))


def route(mixture: Mixture, call: Call) -> None:
    """The rule for a router. An expert can go once its row of the router's matrix is zero."""
    weight = call.parameter(mixture.weight)
    whole = call.record.axis_ids(call.parameter(mixture.experts.down_proj), Axis(0), Role.PRODUCES)
    own = {id(tensor) for tensor in (mixture.weight, *mixture.vectors)}
    if own.issuperset(map(id, call.state)):  # with other tensors, it may do more to its input
        call.read(call.input, -1, weight, Axis(1))
    if not _can_rule_out(mixture, call):
        return
    call.read_ids(call.ids.with_state(whole, State.VARYING), weight, Axis(0), Axis(1))
    for vector in mixture.vectors:
        call.ids.merge(
            whole, call.own_ids(call.parameter(vector), Axis(vector.ndim - 1), Role.CARRIES)
        )
    if mixture.groups > 1:
        call.ids.balances.append(whole.reshape(mixture.groups, -1))
    call.ids.minimums.append((whole, mixture.least))
    call.record.routers.add(mixture.experts)
    _note_counts(call, whole)


def _can_rule_out(mixture: Mixture, call: Call) -> bool:
    """Try it on an expert that it has just chosen. One that looks tokens up in a table can't."""

    def choices(outputs: object) -> list[Tensor]:
        return [each for each in tensors_in(outputs) if each.dtype in (torch.int32, torch.int64)]

    is_alive = mixture.weight.any(1)
    if len(chosen := choices(call.output)) != 1:
        return False
    if is_alive.any() and not is_alive.all() and not is_skipping(mixture.router):
        return mixture.has_masked_experts()
    if is_alive.any() and is_alive.sum() <= mixture.least * mixture.groups:
        return bool(is_alive[chosen[0]].all())
    unwanted = torch.zeros_like(is_alive)
    unwanted[chosen[0].flatten()[0]] = True
    with RulingOut(unwanted):
        (others,) = choices(type(call.module).forward(call.module, *call.args, **call.kwargs))
    return not unwanted[others].any()


def _note_counts(call: Call, whole: Labels) -> None:
    for name, value in vars(call.module).items():
        if COUNTS_EXPERTS.search(name) and isinstance(value, Size) and value == len(whole):
            call.record.note_size(value, Extent(whole))
