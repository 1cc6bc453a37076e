"""Finding out, from one forward pass, what happens to each layer's output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.calibration.flow import Flow, Operation, Value
from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.layers.experts import ExpertsAdapter

_KEEP_ORDER = {"view", "reshape", "contiguous", "clone", "dropout", "to"}
_ADDITIONS = {"add", "add_", "__add__", "__iadd__"}
_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_ROUTING = {"topk", "sort", "argsort"}


@dataclass
class Site:
    """The operations around a layer that matter when its weights are refitted.

    Attributes:
        calls: How often the layer runs in one pass.
        time: How many layers ran up to its call.
        shares_input_with: The id of the weight that ran just before, if both are of linear layers
            on the same tensor.
        is_routed: Whether it runs after a top-k or a sort, as in a mixture of experts. A pruned
            model may then send it different tokens than the dense model does.
        is_pooled: Whether it is a linear layer on tokens, in a model that returns one vector for
            all the tokens of a sample, as a classifier does.
        running_mean: The running mean of the BatchNorm that follows, if it can act as a bias.
        gain: The factor by which that BatchNorm, or a constant, multiplies each output.
        shift: The offset that the BatchNorm then adds.
        shortcut: The module whose input is added to the layer's output by a residual connection.
        projection: The module that this input goes through on the way, if any.
        is_rectified: Whether a ReLU follows, with at most the BatchNorm and the shortcut between.
    """

    calls: int = 0
    time: int = 0
    shares_input_with: int | None = None
    is_routed: bool = False
    is_pooled: bool = False
    running_mean: TensorRef | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None
    shortcut: nn.Module | None = None
    projection: nn.Module | None = None
    is_rectified: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether its targets are just the dense layer's outputs, which all count alike."""
        return self.calls == 1 and self.shortcut is None and self.gain is None

    def without_shortcut(self) -> Site:
        """Return a copy without the shortcut and the ReLU, to fit only the layer's own output."""
        return replace(self, shortcut=None, is_rectified=False)


def survey(model: nn.Module, run: Callable[[nn.Module], Any]) -> defaultdict[int, Site]:
    """Return the site of each weight, by the weight's id. One that isn't used has an empty site."""
    flow, sites, is_routed = Flow(model, run), defaultdict[int, Site](Site), False
    refs = {id(ref.tensor): ref for ref in index_tensors(model).values()}
    gives_vectors = [len(output.shape) for output in flow.predictions[:1]] == [2]
    previous = Operation("")
    for operation in flow.operations:
        if operation.name in _ROUTING:
            is_routed |= operation.operand.dtype.is_floating_point
        for output, module in _outputs_of_experts(operation):
            is_routed = False  # every token is back in its place
            _follow_experts(output, sites[id(module.down_proj)], operation.time)
        if (call := operation.call) is not None:
            site = sites[id(call.weight)]
            site.calls += 1
            site.time, site.is_routed = operation.time, is_routed
            are_linear = previous.name == operation.name == "linear"
            if are_linear and previous.call and previous.operand is operation.operand:
                site.shares_input_with = id(previous.call.weight)
            previous = operation
            site.is_pooled = gives_vectors and not call.input.window and call.input.tensor.ndim > 2
            for output in operation.results:
                _follow(output, site, operation, refs)
    # A running mean can stand in for a bias only if its BatchNorm gets nothing but that one output.
    for site in sites.values():
        if site.running_mean is not None:
            norms = [use for use in flow.uses[id(site.running_mean.tensor)] if use.results]
            site.running_mean = site.running_mean if len(norms) == site.calls == 1 else None
    return sites


def _outputs_of_experts(operation: Operation) -> Iterator[tuple[Value, Any]]:
    for result in operation.results:
        yield from ((result, m) for m in result.returned_by if ExpertsAdapter(m).has_stacks())


def _follow_experts(value: Value, site: Site, time: int, factor: float = 1) -> None:
    """Find the residual connection, beyond any shared experts that are added on the way."""
    for reader in value.readers:
        others = [operand for operand in reader.operands if operand is not value]
        if reader.name in _ADDITIONS and len(others) == 1:
            source = others[0].received
            if source is not None and source.time < time and others[0].shape == value.shape:
                site.shortcut, site.gain = source.module, torch.tensor(factor)
                return
        elif not (reader.name in _KEEP_ORDER and reader.operand is value) and not _factor(reader):
            continue
        _follow_experts(reader.results[0], site, time, factor * (_factor(reader) or 1))


def _factor(operation: Operation) -> float | None:
    """Return the number by which the operation multiplies a tensor, if that is what it does."""
    is_scaling = operation.name in _PRODUCTS and len(operation.args) == 2
    return operation.args[1] if is_scaling and type(operation.args[1]) is float else None


def _follow(value: Value, site: Site, layer: Operation, refs: Mapping[int, TensorRef]) -> None:
    """Fill in a site from the readers of a layer's output, or of a later form of that."""
    is_private = site.calls == 1 and layer.only_reader is not None
    for reader in value.readers:
        others = [operand for operand in reader.args if operand is not value]
        goes_on = reader.name in _KEEP_ORDER and reader.operand is value
        if reader.name == "batch_norm" and value in layer.results:
            goes_on = _note_norm(site, reader)
            site.running_mean = refs.get(id(others[0])) if goes_on and is_private else None
        elif reader.name in _ADDITIONS and len(others) == 1 and not reader.kwargs:
            is_alike = isinstance(others[0], Value) and others[0].shape == value.shape
            goes_on = is_alike and _note_shortcut(site, others[0], layer.time)
        elif (factor := _factor(reader)) and _is_only_added(reader) and site.gain is None:
            site.gain, goes_on = torch.tensor(factor), True
        elif reader.name in ("relu", "relu_"):
            site.is_rectified = is_private
        if goes_on:
            _follow(reader.results[0], site, layer, refs)


def _is_only_added(operation: Operation) -> bool:
    return operation.only_reader is not None and operation.only_reader.name in _ADDITIONS


def _note_norm(site: Site, norm: Operation) -> bool:
    """Record the gain and the shift of a BatchNorm, if they are constant."""
    (_, mean, variance), given = norm.args[:3], norm.kwargs
    operands = mean, variance, *given.values()
    if given.get("training", True) or any(isinstance(operand, Value) for operand in operands):
        return False
    scale = 1 if given["weight"] is None else given["weight"].detach()
    site.gain = scale * (variance.float() + given["eps"]).rsqrt()
    site.shift = (0 if given["bias"] is None else given["bias"].detach()) - site.gain * mean
    return True


def _note_shortcut(site: Site, added: Value, time: int) -> bool:
    """Record `added` as the shortcut, if it or its source predates the layer's call at `time`."""
    source, projection = added.received, None
    if (source is None or source.time >= time) and added.returned is not None:
        projection, source = added.returned
    # We can only redo a projection that runs after the layer.
    if source is None or source.time >= time or (projection and projection.time < time):
        return False
    if is_first := site.shortcut is None:
        site.shortcut, site.projection = source.module, projection and projection.module
    return is_first
