"""The interface through which a rule describes one operation of a traced run.

See `identities` for the terms identity, labels, merge, pin and hold.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import tensors_in
from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.groups import Role
from nni_compress.graph.identities import Labels, State, along, labelled_axes
from nni_compress.graph.record import Extent, Reading, Record, Size
from nni_compress.layers.layout import Axis


class Call:
    """One call of an operation or a layer, as it is passed to a rule.

    The rule uses the methods to say how channels get from the arguments to the output. Any argument
    that the rule doesn't mention keeps all its channels.

    The public members are `args`, `kwargs`, `output`, `module`, and the methods `passes`,
    `consumes`, `produces`, `follows` and `sized_by`. The rest are for the built-in rules.

    Attributes:
        module: The layer that was called; for a function, the module whose `forward` called it.
        scope: The name of that module in the model.
    """

    def __init__(
        self,
        record: Record,
        name: str,
        scope: tuple[str, nn.Module],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        output: Any,
    ) -> None:
        self.args, self.kwargs, self.output = args, kwargs, output
        self.scope, self.module = scope
        self.record, self.ids, self.name = record, record.ids, name
        self.state: list[Tensor] = []  # a layer's parameters and buffers, treated as arguments
        # The tensors that the rule has mentioned, by `id`. For a parameter or buffer, the value
        # is the set of axes that may shrink.
        self._described: dict[int, set[int]] = {}
        self._results: dict[int, tuple[Tensor, Labels | None]] = {}

    # For users' rules

    def passes(self, tensor: Tensor, *, fixed: Sequence[int] = ()) -> None:
        """Declare that each channel of `tensor` reaches the same place in the output, unmixed.

        Args:
            fixed: The dimensions that the operation works along, such as an image's last two. They
                keep their size.
        """
        labels = self.held(tensor, fixed)
        if labels is not None and labels.ndim != self.output.ndim:
            raise ConfigError(f"in the rule for {self.name}, the output has other dimensions")
        self.label_output(self.varying(labels))

    def consumes(self, tensor: Tensor, *, dim: int, weight: Tensor, axis: int) -> None:
        """Declare that `weight` takes the channels of `tensor` as its inputs.

        Channel `i` along `dim` of `tensor` is multiplied by index `i` along `axis` of `weight`.
        """
        self.read(tensor, dim, self.parameter(weight), Axis(axis % weight.ndim))

    def produces(self, *, dim: int, weight: Tensor, axis: int, bias: Tensor | None = None) -> None:
        """Declare that `weight`, with an optional `bias`, produces the output's channels.

        Index `i` along `axis` of `weight` produces channel `i` along `dim` of the output.
        """
        ids = self.new_channels(self.parameter(weight), Axis(axis % weight.ndim), bias)
        self.label_output(along(self.ids.with_state(ids, State.VARYING), dim, self.output.ndim))

    def follows(self, parameter: Tensor, *, axis: int, tensor: Tensor, dim: int) -> None:
        """Declare that a parameter or buffer has one value for each channel of `tensor`.

        Index `i` along `axis` of `parameter` is removed with channel `i` along `dim` of `tensor`.
        """
        own = self.own_ids(self.parameter(parameter), Axis(axis % parameter.ndim), Role.CARRIES)
        self.couple(own, self.channels(tensor, dim))

    def sized_by(self, attribute: str, *, weight: Tensor, axis: int) -> None:
        """Declare that the module's `attribute` must stay equal to `weight.shape[axis]`."""
        ids = self.own_ids(self.parameter(weight), Axis(axis % weight.ndim), Role.CARRIES)
        size = Size.of(self.scope, attribute, getattr(self.module, attribute))
        self.record.note_size(size, Extent(ids))

    # Arguments

    def arg(self, index: int, name: str, default: Any = None) -> Any:
        """Return an argument that was passed by position or by name. `axis=` counts as `dim=`."""
        if index < len(self.args):
            return self.args[index]
        return self.kwargs.get(name, self.kwargs.get("axis", default) if name == "dim" else default)

    @property
    def input(self) -> Tensor:
        """The first tensor among the arguments."""
        return next(tensors_in((self.args, self.kwargs)))

    @property
    def place(self) -> str:
        """The operation and its module, for messages, such as `cat in 'encoder.block'`."""
        return f"{self.name} in {self.scope!r}" if self.scope else self.name

    def ref(self, tensor: Any) -> TensorRef | None:
        """Return the `TensorRef` of a parameter or buffer of the model, or None for all else."""
        return self.record.refs.get(id(tensor))

    def parameter(self, tensor: Tensor) -> TensorRef:
        """Like `ref`, but raise if the tensor isn't a parameter or buffer of the model."""
        if (ref := self.ref(tensor)) is None:
            raise ConfigError(f"the rule for {self.name} names a tensor that isn't the model's")
        return ref

    def ignore(self, *tensors: Any) -> None:
        """Declare that only these tensors' dtype, device or shape is used, so they may shrink."""
        for tensor in tensors_in(tensors):
            self._described[id(tensor)] = set(range(tensor.ndim))

    # Labels

    def labels(self, tensor: Tensor, prefer: Iterable[int] = ()) -> Labels | None:
        """Return a tensor's labels, or None if it has none.

        This marks the tensor as handled by the rule, so `finish` won't pin its labels.

        A parameter or buffer that is used directly, such as a layer scale or a table of position
        embeddings, is labelled along one axis that is longer than 1: the first such axis in
        `prefer`, or else its last.
        """
        self._described.setdefault(id(tensor), set())
        ref = self.ref(tensor)
        if ref is None:
            labels: Labels | None = self.record.labels.get(tensor)
            return labels
        dims = [dim for dim, size in enumerate(tensor.shape) if size > 1]
        if not dims or not tensor.is_floating_point():
            return None
        dim = next((axis for axis in prefer if axis in dims), dims[-1])
        ids = self.own_ids(ref, Axis(dim), Role.CARRIES)
        return along(self.ids.with_state(ids, State.CONSTANT), dim, tensor.ndim)

    def hold(self, labels: Labels | None, axes: Iterable[int], why: str = "") -> Labels | None:
        """Apply `Identities.hold`, with a default reason that names this call."""
        return self.ids.hold(labels, list(axes), why or f"{self.place} works across them")

    def held(self, tensor: Tensor, axes: Iterable[int], why: str = "") -> Labels | None:
        """Return a tensor's labels after holding `axes`, so that those keep their size."""
        return self.hold(self.labels(tensor), axes, why)

    def channels(self, tensor: Tensor, dim: int) -> Labels | None:
        """Hold every axis of `tensor` but `dim`, and return the identities along `dim`.

        Return None if the tensor has no channels there that could be cut.
        """
        dim %= tensor.ndim
        labels = self.hold(self.labels(tensor, [dim]), set(range(tensor.ndim)) - {dim})
        return None if labels is None else labels.ravel()

    def varying(self, labels: Labels | None) -> Labels | None:
        """Return labels for the same channels, marked as depending on the model's input."""
        return None if labels is None else self.ids.with_state(labels, State.VARYING)

    def label_output(self, labels: Labels | None, output: Tensor | None = None) -> None:
        """Set the labels of the output, or of `output` if there are several.

        A single channel is pinned instead, since cutting it would leave nothing.
        """
        if labels is not None and labels.size == 1:
            self.ids.pin(labels, "it has only one channel or head")
            labels = None
        tensor = self.output if output is None else output
        self._results[id(tensor)] = tensor, labels

    def is_resizable(self, tensor: Tensor, dim: int) -> bool:
        """Return whether an unlabelled tensor can be expected to follow a cut along `dim`.

        If its values repeat along `dim`, it was presumably expanded or filled to a size that the
        code computes, and will fit the new size too. That is never so for the model's inputs,
        parameters and buffers.
        """
        if id(tensor) in self.record.given or self.ref(tensor) is not None:
            return False
        if tensor in self.record.filled:  # this call may have overwritten it already
            return True
        return tensor.stride(dim) == 0 or bool((tensor == tensor.narrow(dim, 0, 1)).all())

    # Layers

    def own_ids(self, ref: TensorRef, axis: Axis, role: Role) -> Labels:
        """Return the identities along an axis of a parameter or buffer, and let it shrink."""
        self._described.setdefault(id(ref.tensor), set()).add(axis.dim)
        self.record.used.add(ref)
        return self.record.axis_ids(ref, axis, role)

    def couple(self, ids: Labels, others: Labels | None) -> None:
        """Merge `ids` with `others`, or pin `ids` if `others` is None, meaning a fixed size."""
        if others is None:
            self.ids.pin(ids, f"{self.place} receives them from something of a fixed size")
        else:
            self.ids.merge(ids, others)

    def read(
        self, tensor: Tensor, dim: int, weight: TensorRef, inputs: Axis, outputs: Axis | None = None
    ) -> Reading:
        """Record that a layer multiplies the channels along `dim` of `tensor` by `weight`.

        If some channels are constant, the values are measured, so that shrinking can fold them into
        a bias. `inputs` and `outputs` are the weight's axes; `outputs` defaults to the first.
        """
        received = self.channels(tensor, dim)
        reading = self.read_ids(received, weight, inputs, outputs)
        if not reading.varies.all():
            others = [axis for axis in range(tensor.ndim) if axis != dim % tensor.ndim]
            low, high = (tensor.amin(others), tensor.amax(others)) if others else (tensor, tensor)
            noise = 8 * torch.finfo(tensor.dtype).eps * high.abs()
            is_uniform = high - low <= noise
            mean = tensor.mean(others) if others and not is_uniform.all() else high
            reading.value = torch.where(is_uniform, high, mean).cpu().double()
            reading.is_uniform = is_uniform.cpu().numpy()
        return reading

    def read_ids(
        self, received: Labels | None, weight: TensorRef, inputs: Axis, outputs: Axis | None = None
    ) -> Reading:
        """Like `read`, but for channels that exist only inside the operation.

        There is no tensor to measure, so the constant ones among them must be zero.
        """
        ids = self.own_ids(weight, inputs, Role.CONSUMES)
        self.couple(ids, received)
        everywhere = np.ones(len(ids), dtype=bool)
        varies = everywhere if received is None else self.ids.state(received) == State.VARYING
        value = torch.zeros(len(ids), dtype=torch.float64, device="cpu")
        reading = Reading(weight, inputs, outputs or Axis(0), ids, varies, value, everywhere)
        reading.received = received
        self.record.readings.append(reading)
        return reading

    def new_channels(self, weight: TensorRef, outputs: Axis, bias: Tensor | None) -> Labels:
        """Return identities for the output channels of `weight`, and attach `bias` to them.

        The channel of an all-zero filter is marked as constant.
        """
        ids = self.own_ids(weight, outputs, Role.PRODUCES)
        if bias is not None:
            self.attach(bias, ids)
        is_live = self.record.nonzero(weight, outputs)
        return self.ids.with_state(ids, np.where(is_live, State.VARYING, State.CONSTANT))

    def attach(self, vector: Tensor, ids: Labels, role: Role = Role.FOLLOWS) -> None:
        """Record that `vector`, stored or computed, has one value for each channel in `ids`.

        A single value that is broadcast over the channels puts no constraint on them.
        """
        ref = self.ref(vector)
        if vector.numel() == 1 and len(ids) > 1:
            self.ignore(vector)
        elif ref is not None and vector.shape == ids.shape:
            self.ids.merge(ids, self.own_ids(ref, Axis(0), role))
        else:
            self.couple(ids, self.channels(vector, -1))

    # For the tracer, after the rule has run

    def forget(self) -> None:
        """Discard the rule's description, so that `finish` keeps the size of every argument."""
        self._described.clear()
        self._results.clear()

    def finish(self, why: str) -> None:
        """Pin the arguments that the rule didn't mention, and store the outputs' labels.

        Args:
            why: The reason that is reported for those pins.
        """
        record = self.record
        arguments = list(tensors_in((self.args, self.kwargs, self.state)))
        for tensor in {id(tensor): tensor for tensor in arguments}.values():
            if tensor in record.summaries:
                self.ids.pin(*record.summaries[tensor])
            if tensor in record.produced_by:
                record.produced_by[tensor].readers += 1
            if (ref := self.ref(tensor)) is not None:
                record.used.add(ref)
                record.fix(ref, why, but=tuple(self._described.get(id(tensor), ())))
            elif id(tensor) not in self._described and tensor in record.labels:
                self.ids.pin(record.labels[tensor], why)
        outputs = list(tensors_in(self.args[0] if self.name == "__setitem__" else self.output))
        for tensor in outputs:
            if any(tensor is argument for argument in arguments):
                record.filled.pop(tensor, None)
                if self.name == "__setitem__" and id(tensor) not in self._results:
                    continue
            labels = self._results.get(id(tensor), (tensor, None))[1]
            if labels is None:
                record.labels.pop(tensor, None)
                continue
            record.labels[tensor] = labels
            if len(labelled_axes(labels)) > 1:
                self.ids.grids.append(labels)
