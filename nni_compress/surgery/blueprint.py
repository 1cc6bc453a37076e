"""Turning a choice of units to keep into the edits that shrink the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nni_compress.execution.tensors import TensorRef, index_tensors, join
from nni_compress.graph.analysis import Graph
from nni_compress.graph.groups import Role, Span
from nni_compress.layers.layout import Axis
from nni_compress.layers.norms import as_if_narrow
from nni_compress.surgery.dead_units import Cut, Fold
from nni_compress.surgery.edits import Edit, ResizeTensor, SetAttribute, Surgery, Workpiece
from nni_compress.surgery.sizes import guessed_configs, guessed_sizes, used_sizes


@dataclass(frozen=True)
class _HideChannels:
    """An edit for checks only, which makes a LayerNorm act as if it had just some channels."""

    name: str
    keep: Tensor
    dim: int

    def apply(self, work: Workpiece) -> None:
        norm = work.model.get_submodule(self.name)
        norm.register_forward_pre_hook(lambda _, args: as_if_narrow(args[0], self.keep, self.dim))


class Blueprint:
    """The edits that remove some units from a model.

    Args:
        folds: For each weight, where it can put the constants that it reads from removed units.
        cuts: The units that stay, by the index of their group. Other groups stay whole.
    """

    def __init__(
        self,
        model: nn.Module,
        graph: Graph,
        folds: Mapping[TensorRef, Fold],
        cuts: Mapping[int, Cut],
    ) -> None:
        self._model, self._record, self._folds = model, graph.record, folds
        # All groups' flags in one array, and after them one for the identities of no group.
        flags = [
            cuts[index].keep.numpy() if index in cuts else np.ones(group.size, dtype=bool)
            for index, group in enumerate(graph.groups)
        ]
        starts = np.cumsum([0, *map(len, flags)])
        places = np.where(graph.group_of < 0, -1, starts[graph.group_of] + graph.unit_of)
        self._kept: NDArray[np.bool_] = np.concatenate([*flags, [True]])[places]

    def surgeries(self) -> Iterator[Surgery]:
        """Yield the edits that remove the cut units: with guessed sizes, and then without them.

        A guessed size may turn out to be part of the maths, as in a scale of `dim ** -0.5`.
        """
        facts = self._model, self._record, self._kept
        resizes, proven = [*self._resizes(), *self._epsilons()], used_sizes(*facts)
        guessed = guessed_sizes(*facts) | proven
        for sizes in (guessed, proven) if guessed != proven else (proven,):
            attributes = [SetAttribute(*item) for item in sizes.items()]
            yield Surgery([*resizes, *attributes, *guessed_configs(*facts)])

    def _narrowed(self) -> list[tuple[Span, Tensor]]:
        """Return each norm that loses channels, once, with a flag for those that it keeps."""
        spans = {span.norm.module: span for span in self._record.spans}.values()
        flagged = ((span, torch.from_numpy(self._kept[span.inputs])) for span in spans)
        return [(span, keep) for span, keep in flagged if not keep.all()]

    def _epsilons(self) -> list[Edit]:
        """A mean over fewer channels is larger, and what is added to it must grow alike."""
        return [
            SetAttribute(join(span.name, attribute), value * len(keep) / int(keep.sum()))
            for span, keep in self._narrowed()
            if not span.behaviour.is_centred
            for attribute, value in span.norm.epsilons().items()
        ]

    def _resizes(self) -> list[Edit]:
        tensors = self._folded()
        for span, flags in self._narrowed():
            ref, share = self._record.refs[id(span.norm.weight)], int(flags.sum()) / len(flags)
            tensors[ref.name] = span.norm.rescaled(ref.tensor.detach(), share, span.behaviour)
        for name, fold in ((f.target, f) for f in self._folds.values() if f.target in tensors):
            if (
                fold.reading.bias is None and fold.sign > 0
            ):  # a new bias, which the trace didn't see
                tensors[name] = tensors[name][
                    self.kept_along(fold.reading.weight, fold.reading.outputs)
                ]
        # A grouped axis is cut first, since its positions count within the other axis's blocks.
        for (ref, _), axis in sorted(
            self._record.axes.items(), key=lambda item: -item[1].axis.groups
        ):
            if not (keep := self._kept[axis.ids]).all():
                tensor = tensors.get(ref.name, ref.tensor.detach())
                tensors[ref.name] = _laid_out_like(
                    axis.axis.take(tensor, torch.from_numpy(keep)), ref.tensor
                )
        return [ResizeTensor(*item) for item in tensors.items()]

    def at_full_size(self) -> Surgery:
        """Return edits that give the shrunk model's function without changing any shape.

        They fold the removed constants into biases, and zero the weights that read those. A
        LayerNorm is given inputs that hide the removed channels from its statistics.
        """
        tensors = self._folded()
        for (ref, _), axis in self._record.axes.items():
            if Role.CONSUMES in axis.roles and not (keep := self._kept[axis.ids]).all():
                tensor = tensors.get(ref.name, ref.tensor.detach())
                mask = axis.axis.spread(torch.from_numpy(keep), tensor.shape)
                tensors[ref.name] = tensor * mask.to(tensor.device)
        edits: list[Edit] = [ResizeTensor(*item) for item in tensors.items()]
        edits += [
            _HideChannels(s.name, k, s.dim) for s, k in self._narrowed() if s.behaviour.is_centred
        ]
        return Surgery(edits)

    def kept_along(self, ref: TensorRef, axis: Axis) -> Tensor:
        """Return which channels along one axis of a tensor stay."""
        known = self._record.axes.get((ref, axis.dim))
        if known is None:
            return torch.ones(axis.size(ref.tensor.shape), dtype=torch.bool)
        return torch.from_numpy(self._kept[known.ids])

    def _folded(self) -> dict[str, Tensor]:
        """Return the biases and running means that absorb removed constants, still at full size."""
        tensors, index = {}, None
        for ref, fold in self._folds.items():
            reading, weight = fold.reading, ref.tensor.detach()
            gone = ~self._kept[reading.ids] & ~reading.varies
            gone &= self._record.nonzero(ref, reading.inputs)
            constants = torch.where(torch.from_numpy(gone), reading.value, 0)
            if fold.target is None or not constants.any():
                continue
            effects = weight.cpu().double() * reading.inputs.spread(constants, weight.shape)
            shift = fold.sign * reading.outputs.first(effects).flatten(1).sum(1) / reading.spread
            index = index or index_tensors(self._model)
            old = index[fold.target].tensor.detach() if fold.target in index else None
            tensors[fold.target] = shift.to(weight) if old is None else (old.cpu() + shift).to(old)
        return tensors


def _laid_out_like(tensor: Tensor, original: Tensor) -> Tensor:
    """Keep the `channels_last` memory format, which indexing loses."""
    is_channels_last = (
        original.ndim == 4 and original.stride(1) == 1 and not original.is_contiguous()
    )
    return tensor.contiguous(memory_format=torch.channels_last) if is_channels_last else tensor
