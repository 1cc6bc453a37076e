"""What each layer received and what gradient came back to it, from which changes are priced.

A random vector is sent back from the outputs, with the covariance by which their errors are
weighted. If `g` is then the gradient at a layer's output, a change `d` there adds `(g . d)^2` to
the squared error, on average and to second order. That takes one product, where a trial would run
the rest of the model.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nni_compress.calibration.lockstep import LayerMode
from nni_compress.execution.torch_private import base_of
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.calls import LayerInput, Window
from nni_compress.layers.weight import LayerWeight
from nni_compress.quantized.proxy import Run, runner
from nni_compress.support.tensor_store import TensorStore

_IN_MEMORY, _LARGE = 1 << 30, 1 << 17  # bytes


class Sample(NamedTuple):
    """A batch. If its outputs are pooled, the effects of each sample's positions are added up."""

    batch: int
    pooled: int | None  # the number of its samples


@dataclass(eq=False)
class Sighting:
    """One use of a weight, or of one expert's part of it. Its tensors spill to disk.

    Attributes:
        run: Repeats a convolution with another weight.
        is_lookup: Whether the weight was a table, and the input its indices.
        vectors: How many gradients have come back.
    """

    store: TensorStore[Hashable]
    sample: Sample
    window: Window | None = None
    run: Run | None = None
    expert: int | None = None
    is_lookup: bool = False
    vectors: int = 0

    @property
    def input(self) -> LayerInput:
        return LayerInput(self.store[id(self)], self.window)

    def gradients(self) -> Iterator[Tensor]:
        return (self.store[id(self), index].float() for index in range(self.vectors))

    def note(self, gradient: Tensor) -> None:
        self.store[id(self), self.vectors] = gradient.detach().contiguous()
        self.vectors += 1


@dataclass
class Gradients:
    """The sightings of some weights, by their names."""

    sightings: defaultdict[str, list[Sighting]] = field(default_factory=lambda: defaultdict(list))
    store: TensorStore[Hashable] = field(default_factory=partial(TensorStore, _IN_MEMORY))

    def of(self, name: str) -> list[Sighting]:
        return [each for each in self.sightings.get(name, ()) if each.vectors]

    def forget(self, name: str) -> None:
        for each in self.sightings.pop(name, ()):
            for key in (id(each), *((id(each), index) for index in range(each.vectors))):
                del self.store[key]

    def error(self, changes: Iterable[tuple[LayerWeight, Tensor, Tensor | None]]) -> float:
        """Return the error of changes to some layers: one to the weight, and one to the outputs."""
        effects: dict[Hashable, Tensor] = {}
        for layer, change, shift in changes:
            for seen in self.of(layer.ref.name):
                moved, dim = _product(layer, seen, change), seen.input.channel_dim
                if shift is not None:
                    moved += shift.to(moved).view(-1, *[1] * (-1 - dim))
                pooled = None if seen.expert is not None else seen.sample.pooled
                effect = effects_of(moved, seen.gradients(), dim, pooled)
                key = seen.sample, effect.shape, seen.expert
                effects[key] = effects.get(key, 0) + effect
        return mean_square(effects.values())


def effects_of(change: Tensor, gradients: Iterable[Tensor], dim: int, pooled: int | None) -> Tensor:
    """Return `g . d` for each vector, and for each position or each pooled sample."""
    products = torch.stack([(change * each).sum(dim).flatten() for each in gradients])
    is_pooled = pooled is not None and products.shape[1] % pooled == 0
    return products.view(len(products), pooled, -1).sum(2) if pooled and is_pooled else products


def mean_square(effects: Iterable[Tensor]) -> float:
    return sum(float(each.square().sum()) / len(each) for each in effects)


def _product(layer: LayerWeight, seen: Sighting, stored: Tensor) -> Tensor:
    if seen.is_lookup:
        return stored[seen.input.tensor].float()
    x = seen.input.tensor.float()
    if seen.run is not None:
        return seen.run(x, stored.float(), None)
    return x @ layer.as_matrices(layer.outputs_first(stored))[seen.expert or 0].float().T


class Spotter(LayerMode):
    """Adds a zero to the outputs of some weights. Differentiate by `zero` to have them noted.

    Args:
        names: The weights' names, by their ids.
    """

    def __init__(self, gradients: Gradients, names: Mapping[int, str], sample: Sample) -> None:
        super().__init__()
        self._gradients, self._names = gradients, names
        self._new: Callable[..., Sighting] = partial(Sighting, gradients.store, sample)
        self.zero = torch.zeros((), requires_grad=True)

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, output = getattr(func, "__name__", ""), func(*args, **kwargs)
        if not torch.is_grad_enabled():
            return output
        if name == "embedding" and id(whole := args[1]) in self._names:
            seen, x = self._new(is_lookup=True), args[0]
        elif (call := parse_call(name, args, kwargs)) is None:
            return output
        elif id(whole := call.weight) in self._names:
            window, x = call.input.window, call.input.tensor
            seen = self._new(window, window and runner(func, args, kwargs))
        elif id(whole := base_of(whole)) in self._names and call.weight.shape == whole.shape[1:]:
            offset, x = call.weight.storage_offset() - whole.storage_offset(), call.input.tensor
            seen = self._new(expert=offset // call.weight.numel())
        else:
            return output
        self._gradients.sightings[self._names[id(whole)]].append(seen)
        seen.store[id(seen)] = x.detach().clone(memory_format=torch.contiguous_format)
        output = output + self.zero
        output.register_hook(seen.note)
        return output


def random_vectors(output: Tensor, weights: Tensor | None, generator: torch.Generator) -> Tensor:
    """Return signs; or for probabilities `p`, rows with the covariance `diag(p) - p p'`."""
    if weights is None:
        return torch.randint(2, output.shape, generator=generator).to(output) * 2 - 1
    p = weights.flatten(0, -2)
    signs = torch.randint(2, (p.shape[1] + len(p),), generator=generator).to(p) * 2 - 1
    vectors = p.sqrt().mul_(signs.unfold(0, p.shape[1], 1)[: len(p)])
    return vectors.addcmul_(p, vectors.sum(1, keepdim=True), value=-1).view(output.shape)


def spilling_activations(model: nn.Module) -> AbstractContextManager[None]:
    """Inside the block, what autograd saves for a large model goes to disk, beyond 2 GiB."""
    if sum(each.nbytes for each in model.parameters()) < _IN_MEMORY:
        return nullcontext()
    store, keys = TensorStore[int](2 * _IN_MEMORY), itertools.count()
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}

    def pack(tensor: Tensor) -> Tensor | int:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.nbytes < _LARGE or tensor.untyped_storage().data_ptr() in weights:
            return tensor.detach()
        store[key := next(keys)] = tensor.detach()
        return key

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda kept: kept if isinstance(kept, Tensor) else store[kept]
    )
