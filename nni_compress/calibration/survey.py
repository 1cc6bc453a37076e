"""What becomes of each layer's output, as seen in one forward pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.calibration.lockstep import LayerMode
from nni_compress.execution.batches import tensors_in
from nni_compress.execution.tensors import TensorRef
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.calls import LayerCall

_KEEP_ORDER = {"view", "reshape", "contiguous", "clone", "dropout", "to"}
_ADDITIONS = {"add", "add_", "__add__", "__iadd__"}
_ROUTING = {"topk", "sort", "argsort"}


@dataclass
class Site:
    """The surroundings of a layer.

    Attributes:
        is_routed: Whether it comes after a choice of tokens, as in a mixture of experts. Then the
            pruned model may give it other tokens than the dense one does.
        running_mean: That of the BatchNorm that alone reads its output. It can act as a bias.
        gain: What that norm multiplies each output by.
        shift: What it then adds.
        shortcut: The module whose input is added to its output, as a residual connection.
        projection: The module that this input goes through first, if any.
        is_rectified: Whether a ReLU comes next, after nothing but that norm and that shortcut.
    """

    calls: int = 0
    is_routed: bool = False
    running_mean: TensorRef | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None
    shortcut: nn.Module | None = None
    projection: nn.Module | None = None
    is_rectified: bool = False


def first_tensor(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    return next(tensors_in((args, kwargs)), None)


class _Surveyor(LayerMode):
    def __init__(self, tensors: Mapping[str, TensorRef]) -> None:
        super().__init__()
        self._refs = {id(ref.tensor): ref for ref in tensors.values()}
        self.sites: defaultdict[int, Site] = defaultdict(Site)
        self.readers: defaultdict[int, int] = defaultdict(int)
        self._received_by = WeakIdKeyDictionary()  # a tensor; the first module to get it, and when
        self._outputs = WeakIdKeyDictionary()  # a layer's output, or a reshaped or normalised one
        self._made_by = WeakIdKeyDictionary()  # a tensor; the module that made it, when, from what
        self._entered: dict[nn.Module, int] = {}
        self._clock, self._is_routed = 0, False

    def on_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._entered[module] = self._clock
        if (tensor := first_tensor(args, kwargs)) is not None:
            self._received_by.setdefault(tensor, (module, self._clock))

    def after_module(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        is_unary = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if is_unary and isinstance(output, Tensor) and args[0] in self._received_by:
            self._made_by[output] = module, self._entered[module], self._received_by[args[0]]

    def on_fused(self, operation: LayerCall) -> None:
        self._clock += 1
        site = self.sites[id(operation.weight)]
        site.calls, site.is_routed = site.calls + 1, self._is_routed

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output, name = func(*args, **kwargs), getattr(func, "__name__", "")
        self._is_routed |= name in _ROUTING and args[0].is_floating_point()
        if not isinstance(output, Tensor):
            return output
        tensors = list(tensors_in((args, kwargs)))
        sources = [(tensor, self._outputs[tensor]) for tensor in tensors if tensor in self._outputs]
        self._outputs.pop(output, None)
        if output is next(iter(tensors), None) and name not in _KEEP_ORDER:
            self._received_by.pop(output, None)  # it was changed in place
            self._made_by.pop(output, None)
        for tensor, (key, time, is_raw) in sources:
            self.readers[key] += is_raw
            site = self.sites[key]
            if name in _KEEP_ORDER and tensor is tensors[0]:
                self._outputs[output] = key, time, False
            elif name == "batch_norm" and is_raw and not kwargs.get("training", True):
                scale = 1 if kwargs["weight"] is None else kwargs["weight"]
                site.running_mean = self._refs.get(id(args[1]))
                site.gain = scale * (args[2].float() + kwargs["eps"]).rsqrt()
                site.shift = (0 if kwargs["bias"] is None else kwargs["bias"]) - site.gain * args[1]
                self._outputs[output] = key, time, False
            elif name in _ADDITIONS and len(tensors) == 2 and not kwargs:
                other = tensors[tensors[0] is tensor]
                module, received = self._received_by.get(other, (None, time))
                projection = None
                if received >= time and other in self._made_by:
                    projection, entered, (module, received) = self._made_by[other]
                    received = received if entered >= time else time  # it must come after the layer
                if received < time and other.shape == tensor.shape and site.shortcut is None:
                    site.shortcut, site.projection = module, projection
                    self._outputs[output] = key, time, False
            elif name in ("relu", "relu_"):
                site.is_rectified = self.readers[key] == 1
        if (operation := parse_call(name, args, kwargs)) is not None:
            self.on_fused(operation)
            self._outputs[output] = id(operation.weight), self._clock, True
        return output


def survey(
    model: nn.Module, tensors: Mapping[str, TensorRef], run: Callable[[], Any]
) -> dict[int, Site]:
    """The site of each weight that `run` applies, by the weight's id."""
    surveyor = _Surveyor(tensors)
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.enter_context(
                module.register_forward_pre_hook(surveyor.on_module, with_kwargs=True)
            )
            stack.enter_context(
                module.register_forward_hook(surveyor.after_module, with_kwargs=True)
            )
        with surveyor:
            run()
    means = [id(site.running_mean) for site in surveyor.sites.values()]
    for key, site in surveyor.sites.items():
        if site.running_mean is not None and (
            surveyor.readers[key] > 1 or means.count(id(site.running_mean)) > 1
        ):
            site.running_mean = None
    return dict(surveyor.sites)
