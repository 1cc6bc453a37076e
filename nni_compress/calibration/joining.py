"""Treating linear layers that read one input, such as attention's three, as a single layer.

They have the same Hessian, so it is then summed and factored once, and they take one sweep.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.calibration.lockstep import Pass, Pause
from nni_compress.calibration.survey import Site
from nni_compress.execution.tensors import Place, TensorRef
from nni_compress.layers.weight import LayerWeight

MayJoin = Callable[[LayerWeight, LayerWeight], bool]


@dataclass(eq=False, repr=False)
class JoinedWeight(LayerWeight):
    """The rows of all its `parts`. Its name and its `ref` are those of the first."""

    parts: Sequence[LayerWeight]

    @classmethod
    def from_parts(cls, parts: Sequence[LayerWeight]) -> JoinedWeight:
        first, biases = parts[0], [part.bias_ref.tensor.detach() for part in parts if part.bias_ref]
        holder = nn.ParameterDict({"bias": torch.cat(biases)} if biases else {})
        bias_ref = TensorRef([Place(holder, first.name, "bias")]) if biases else None
        return cls(first.place, first.layout, first.ref, bias_ref, first.config, parts)

    @property
    def stored(self) -> Tensor:
        return torch.cat([part.stored for part in self.parts])

    @property
    def shape(self) -> torch.Size:
        return torch.Size([sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]])

    def as_stored(self, outputs_first: Tensor) -> Tensor:
        return outputs_first

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return torch.split(rows, [part.shape[0] for part in self.parts])

    def split_biases(self, biases: Mapping[TensorRef, Tensor]) -> dict[TensorRef, Tensor]:
        refs = [part.bias_ref for part in self.parts if part.bias_ref]
        if self.bias_ref is None or self.bias_ref not in biases:
            return {}
        return dict(zip(refs, map(torch.clone, self.split(biases[self.bias_ref])), strict=True))

    def widen(self, dense: Pass) -> None:
        """Make a dense pass that waits at the first part give the outputs of all of them."""
        pause = dense.pause
        if pause is None or pause.run is None or dense.paused_at != id(self.ref.tensor):
            return
        x, run_first = pause.call.input.tensor, pause.run

        def run() -> Tensor:
            outputs = [run_first()]
            for part in self.parts[1:]:
                outputs.append(y := F.linear(x, part.ref.tensor, bias := _bias_of(part)))
                dense.computed[id(x), id(part.ref.tensor), id(bias)] = y
            return torch.cat(outputs, -1)

        dense.pause = Pause(replace(pause.call, bias=_bias_of(self)), run)


def _bias_of(layer: LayerWeight) -> Tensor | None:
    return None if layer.bias_ref is None else layer.bias_ref.tensor


def parts_of(layer: LayerWeight) -> Sequence[LayerWeight]:
    return layer.parts if isinstance(layer, JoinedWeight) else [layer]


def join_layers(
    waiting: Mapping[int, LayerWeight], sites: Mapping[int, Site], may_join: MayJoin
) -> dict[int, LayerWeight]:
    """Return the layers by the same keys, with each run of joinable ones under its first key."""
    runs = {key: [layer] for key, layer in waiting.items()}
    firsts: dict[int, int] = {}
    for key in sorted(waiting, key=lambda key: sites[key].time):
        before = sites[key].shares_input_with
        if before is None or before not in waiting:
            continue
        if not (sites[key].is_plain and sites[before].is_plain):
            continue
        if _are_alike(waiting[before], waiting[key]) and may_join(waiting[before], waiting[key]):
            firsts[key] = firsts.get(before, before)
            runs[firsts[key]] += runs.pop(key)
    return {k: JoinedWeight.from_parts(run) if run[1:] else run[0] for k, run in runs.items()}


def _are_alike(*layers: LayerWeight) -> bool:
    biases = [layer.bias_ref for layer in layers if layer.bias_ref is not None]
    are_own = len(biases) in (0, len(layers)) and not any(bias.is_tied for bias in biases)
    return (
        are_own and len({(layer.ref.tensor.dtype, layer.layout.outputs) for layer in layers}) == 1
    )
