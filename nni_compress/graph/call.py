"""One operation in a traced run, and the words in which a rule describes it."""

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
from nni_compress.layers.adapter import Axis


class Call:
    """What a rule is given. Any tensor that the rule says nothing about keeps its channels.

    The public members are `args`, `kwargs`, `output`, `module`, and the methods `passes`,
    `consumes`, `produces`, `follows` and `sized_by`.

    Attributes:
        module: The layer that was called; for a function, the module whose `forward` called it.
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
        self.state: list[Tensor] = []  # a layer's own tensors, which count as arguments
        self._described: dict[int, set[int]] = {}  # tensors, and the axes that may change
        self._results: dict[int, tuple[Tensor, Labels | None]] = {}

    # For users' rules

    def passes(self, tensor: Tensor, *, fixed: Sequence[int] = ()) -> None:
        """Each channel of `tensor` goes to the same place in the output, and meets no other.

        Args:
            fixed: The dimensions that the operation works along, such as an image's last two.
        """
        labels = self.held(tensor, fixed)
        if labels is not None and labels.ndim != self.output.ndim:
            raise ConfigError(f"in the rule for {self.name}, the output has other dimensions")
        self.give(self.varying(labels))

    def consumes(self, tensor: Tensor, *, dim: int, weight: Tensor, axis: int) -> None:
        """Channel `i` along `dim` of `tensor` is multiplied by index `i` of `weight`'s `axis`."""
        self.read(tensor, dim, self.parameter(weight), Axis(axis % weight.ndim))

    def produces(self, *, dim: int, weight: Tensor, axis: int, bias: Tensor | None = None) -> None:
        """Index `i` of `weight`'s `axis` makes channel `i` along `dim` of the output."""
        ids = self.make(self.parameter(weight), Axis(axis % weight.ndim), bias)
        self.give(along(self.ids.with_state(ids, State.VARYING), dim, self.output.ndim))

    def follows(self, parameter: Tensor, *, axis: int, tensor: Tensor, dim: int) -> None:
        """A parameter or buffer has a value along `axis` for each channel of `tensor`."""
        own = self.own_ids(self.parameter(parameter), Axis(axis % parameter.ndim), Role.CARRIES)
        self.couple(own, self.channels(tensor, dim))

    def sized_by(self, attribute: str, *, weight: Tensor, axis: int) -> None:
        """The module's attribute holds the length of `weight`'s `axis`, and changes with it."""
        ids = self.own_ids(self.parameter(weight), Axis(axis % weight.ndim), Role.CARRIES)
        size = Size.of(self.scope, attribute, getattr(self.module, attribute))
        self.record.note_size(size, Extent(ids))

    # Arguments

    def arg(self, index: int, name: str, default: Any = None) -> Any:
        if index < len(self.args):
            return self.args[index]
        return self.kwargs.get(name, self.kwargs.get("axis", default) if name == "dim" else default)

    @property
    def input(self) -> Tensor:
        return next(tensors_in((self.args, self.kwargs)))

    @property
    def place(self) -> str:
        return f"{self.name} in {self.scope!r}" if self.scope else self.name

    def ref(self, tensor: Any) -> TensorRef | None:
        """The parameter or buffer that a tensor is, if it is one."""
        return self.record.refs.get(id(tensor))

    def parameter(self, tensor: Tensor) -> TensorRef:
        if (ref := self.ref(tensor)) is None:
            raise ConfigError(f"the rule for {self.name} names a tensor that isn't the model's")
        return ref

    def ignore(self, *tensors: Any) -> None:
        """Only these tensors' dtype, device or shape is used."""
        for tensor in tensors_in(tensors):
            self._described[id(tensor)] = set(range(tensor.ndim))

    # Labels

    def labels(self, tensor: Tensor, prefer: Iterable[int] = ()) -> Labels | None:
        """A tensor's labels.

        A parameter or buffer that no layer's rule covers, such as a layer scale or a table of
        positions, is labelled along one axis: a preferred one if it can be, or else its last.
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
        return self.ids.hold(labels, list(axes), why or f"{self.place} works across them")

    def held(self, tensor: Tensor, axes: Iterable[int], why: str = "") -> Labels | None:
        """A tensor's labels, after making sure that some of its axes keep their size."""
        return self.hold(self.labels(tensor), axes, why)

    def channels(self, tensor: Tensor, dim: int) -> Labels | None:
        """The identities along one axis of a tensor, with all its other axes held."""
        dim %= tensor.ndim
        labels = self.hold(self.labels(tensor, [dim]), set(range(tensor.ndim)) - {dim})
        return None if labels is None else labels.ravel()

    def varying(self, labels: Labels | None) -> Labels | None:
        return None if labels is None else self.ids.with_state(labels, State.VARYING)

    def give(self, labels: Labels | None, output: Tensor | None = None) -> None:
        """Label the output, or one of the outputs."""
        if labels is not None and labels.size == 1:
            self.ids.pin(labels, "it has only one channel or head")
            labels = None
        tensor = self.output if output is None else output
        self._results[id(tensor)] = tensor, labels

    def is_elastic(self, tensor: Tensor, dim: int) -> bool:
        """Whether a tensor without labels can be expected to fit any size along an axis.

        One that is the same all along it was expanded or filled to a size that the code gave.
        """
        if id(tensor) in self.record.given or self.ref(tensor) is not None:
            return False
        return tensor.stride(dim) == 0 or bool((tensor == tensor.narrow(dim, 0, 1)).all())

    # Layers

    def own_ids(self, ref: TensorRef, axis: Axis, role: Role) -> Labels:
        self._described.setdefault(id(ref.tensor), set()).add(axis.dim)
        self.record.used.add(ref)
        return self.record.axis_ids(ref, axis, role)

    def couple(self, ids: Labels, others: Labels | None) -> None:
        """Merge two vectors of identities, or pin the first if the second can't change."""
        if others is None:
            self.ids.pin(ids, f"{self.place} receives them from something of a fixed size")
        else:
            self.ids.merge(ids, others)

    def read(
        self, tensor: Tensor, dim: int, weight: TensorRef, inputs: Axis, outputs: Axis | None = None
    ) -> Reading:
        """A layer multiplies the channels of `tensor` by its weight."""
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
        """As `read`, for channels inside the operation, which are zero where they don't vary."""
        ids = self.own_ids(weight, inputs, Role.CONSUMES)
        self.couple(ids, received)
        everywhere = np.ones(len(ids), dtype=bool)
        varies = everywhere if received is None else self.ids.state(received) == State.VARYING
        value = torch.zeros(len(ids), dtype=torch.float64, device="cpu")
        reading = Reading(weight, inputs, outputs or Axis(0), ids, varies, value, everywhere)
        self.record.readings.append(reading)
        return reading

    def make(self, weight: TensorRef, outputs: Axis, bias: Tensor | None) -> Labels:
        """The channels that a layer's filters make. Those of a zero filter are constant."""
        ids = self.own_ids(weight, outputs, Role.PRODUCES)
        if bias is not None:
            self.attach(bias, ids)
        is_live = self.record.nonzero(weight, outputs)
        return self.ids.with_state(ids, np.where(is_live, State.VARYING, State.CONSTANT))

    def attach(self, vector: Tensor, ids: Labels, role: Role = Role.FOLLOWS) -> None:
        """A vector, stored or computed, has one value for each of the channels."""
        ref = self.ref(vector)
        if vector.numel() == 1 and len(ids) > 1:
            self.ignore(vector)
        elif ref is not None and vector.shape == ids.shape:
            self.ids.merge(ids, self.own_ids(ref, Axis(0), role))
        else:
            self.couple(ids, self.channels(vector, -1))

    # Closing

    def forget(self) -> None:
        """Take back what the rule said, so that everything involved keeps its size."""
        self._described.clear()
        self._results.clear()

    def finish(self, why: str) -> None:
        """Pin what the rule left out, and hand the outputs their labels."""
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
        for tensor in tensors_in(self.output):
            labels = self._results.get(id(tensor), (tensor, None))[1]
            if labels is None:
                record.labels.pop(tensor, None)
                continue
            record.labels[tensor] = labels
            if len(labelled_axes(labels)) > 1:
                self.ids.grids.append(labels)
